"""Checks that the rows of X, y and sample_weight can be paired by position.

A disk or peer-to-peer shuffle returns each partition's rows in order of arrival, which differs between runs. Inputs
that read the same shuffle tasks agree with each other. Any other input must not depend on that order.

Task shuffles, broadcast joins and grouped reductions are deterministic, but their order depends on the partitioning.
They count as shuffles if Parquet partitions were merged, because Dask merges more of them the fewer columns it reads.
"""

from collections.abc import Hashable
from uuid import uuid4

import dask
from dask._task_spec import Task, TaskRef
from dask.core import reverse_dict
from dask.utils import key_split

from knn_native._columns import frames
from knn_native._types import ArrayLike
from knn_native.dask.graphs import Graph, Keys, to_delayed

# The functions that return a shuffled partition. Key names are unreliable, since persisted partitions keep theirs.
_SHUFFLE_FUNCTIONS = {
    ("dask.dataframe.shuffle", "collect"),
    ("distributed.shuffle._shuffle", "shuffle_unpack"),
    ("distributed.shuffle._merge", "merge_unpack"),
}
_REGROUPING_PREFIXES = ("taskshuffle", "simpleshuffle", "broadcastjoin")


def _is_shuffle_output(task: object) -> bool:
    function = getattr(task, "func", None)
    return (getattr(function, "__module__", None), getattr(function, "__name__", None)) in _SHUFFLE_FUNCTIONS


def _is_regrouping_output(task: object) -> bool:
    """Return whether the order of this task's rows depends on how its input was partitioned."""
    if not isinstance(task, Task):
        return False
    prefix = key_split(task.key)
    if prefix.endswith("-tree") and task.args:
        reduction_class = getattr(task.args[0], "__self__", None)  # a tree reduction applies a class method
        return getattr(reduction_class, "__module__", None) == "dask.dataframe.dask_expr._groupby"
    return prefix in _REGROUPING_PREFIXES


def _reads_merged_partitions(task: object) -> bool:
    if not isinstance(task, Task):
        return False
    if task.has_subgraph():
        return any(map(_reads_merged_partitions, task.args[0].values()))
    return bool(key_split(task.key) == "read_parquet-fused")


def find_shuffle_keys(graph: Graph) -> set[Hashable]:
    """Return the keys of the partitions whose row order is not reproducible."""
    keys = {key for key, task in graph.items() if _is_shuffle_output(task)}
    if any(map(_reads_merged_partitions, graph.values())):
        keys.update(key for key, task in graph.items() if _is_regrouping_output(task))
    return keys


def _trace_to_shuffles(graph: Graph, keys: Keys, shuffle_keys: set[Hashable]) -> dict[Hashable, set[Hashable]]:
    """Return the dependencies of each task that `keys` need, stopping upstream at `shuffle_keys`."""
    dependencies: dict[Hashable, set[Hashable]] = {}
    pending = list(keys)
    while pending:
        key = pending.pop()
        if key not in dependencies:
            is_source = key in shuffle_keys or key not in graph
            dependencies[key] = set() if is_source else set(graph[key].dependencies)
            pending.extend(dependencies[key])
    return dependencies


def _reverse_rows(partition: ArrayLike) -> ArrayLike:
    return partition.iloc[::-1]


def _have_equal_rows(block: ArrayLike, other: ArrayLike) -> bool:
    # Only frames are shuffled, so pandas is installed.
    import pandas as pd  # type: ignore[import-untyped]

    if frames.detect_container(block) == "sparse":
        return bool(block.shape == other.shape and not (block != other).nnz)
    return bool(pd.DataFrame(block).reset_index(drop=True).equals(pd.DataFrame(other).reset_index(drop=True)))


def _depends_on_order(
    graph: Graph, keys: Keys, dependencies: dict[Hashable, set[Hashable]], shuffle_keys: set[Hashable]
) -> bool:
    """Return whether reversing the partitions `shuffle_keys` changes the blocks. A later unique sort undoes it."""
    dependents = reverse_dict(dependencies)
    token = uuid4().hex
    copy_keys: dict[Hashable, Hashable] = {}
    pending = list(shuffle_keys)
    while pending:
        key = pending.pop()
        if key not in copy_keys:
            copy_keys[key] = (f"reversed-{token}", len(copy_keys))
            pending.extend(dependents[key])
    copied_tasks = {}
    for key, copy_key in copy_keys.items():
        if key in shuffle_keys:
            copied_tasks[copy_key] = Task(copy_key, _reverse_rows, TaskRef(key))
        else:
            substitutions = {source: copy_keys[source] for source in dependencies[key] if source in copy_keys}
            copied_tasks[copy_key] = graph[key].substitute(substitutions, key=copy_key)
    blocks, reversed_blocks = to_delayed(graph | copied_tasks, [keys, [copy_keys.get(key, key) for key in keys]])
    return not all(dask.compute(*map(dask.delayed(_have_equal_rows), blocks, reversed_blocks)))


def check_row_order(graph: Graph, block_keys: dict[str, Keys], shuffle_keys: set[Hashable]) -> None:
    """Raise if an input's row order comes from a shuffle that another input does not read.

    `block_keys` maps each input's name to the keys of its blocks in `graph`. An input in memory has none.
    """
    traces = {name: _trace_to_shuffles(graph, keys, shuffle_keys) for name, keys in block_keys.items()}
    shared_keys = shuffle_keys.intersection(*traces.values())
    for name, dependencies in traces.items():
        unshared_keys = shuffle_keys.intersection(dependencies) - shared_keys
        if unshared_keys and _depends_on_order(graph, block_keys[name], dependencies, unshared_keys):
            other_names = " and ".join(other for other, trace in traces.items() if not unshared_keys <= trace.keys())
            raise ValueError(
                f"cannot pair the rows of {name} with {other_names}: {name} comes from a Dask shuffle (as in merge, "
                "groupby, set_index or sort_values) whose row order can differ between computations, and that "
                f"shuffle is not shared with {other_names}. Pass columns of one Dask frame, without .values, "
                "to_dask_array() or compute(); or call frame = frame.persist() first, and take every argument from "
                "that frame"
            )
