"""Turns Dask collections into one task graph, in which the steps that they share run once.

Dask optimises each collection for its own columns. That gives X and y a shuffle each, with different row orders.
"""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias
from uuid import uuid4

import dask.array as da
from dask._task_spec import convert_legacy_graph
from dask.base import collections_to_expr
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

Collection: TypeAlias = Any  # a user's Dask array, frame or series
Expression: TypeAlias = Any  # the query plan of a Dask frame or series
Graph: TypeAlias = dict[Hashable, Any]
Keys: TypeAlias = list[Hashable]


def _find_ordering_steps(expression: Expression) -> set[str]:
    """Return the names of the steps that may select or reorder rows: all but reads and element-wise operations."""
    from dask.dataframe.dask_expr._expr import Elemwise
    from dask.dataframe.dask_expr.io import BlockwiseIO

    return {step._name for step in expression.walk() if not isinstance(step, Elemwise | BlockwiseIO)}


def _plan_frames(frames: Sequence[Collection]) -> list[Expression]:
    """Return an executable expression for each frame or series. Shared steps that order rows stay shared."""
    step_names = [{step._name for step in frame.expr.walk()} for frame in frames]
    are_unrelated = sum(map(len, step_names)) == len(set().union(*step_names))
    if are_unrelated:
        return [frame.optimize().expr for frame in frames]
    # Fusion would copy the shared steps into each frame's own tasks.
    optimized = collections_to_expr(frames).optimize(fuse=False).operands
    first_steps, *other_steps = map(_find_ordering_steps, optimized)
    if all(steps == first_steps for steps in other_steps):
        return list(optimized)
    # Lowering alone never splits a step, but it reads the unused columns too.
    return [frame.expr.lower_completely() for frame in frames]


def merge_graphs(collections: Sequence[Collection]) -> tuple[Graph, list[Keys]]:
    """Return one graph for all `collections`, and the keys of each collection's blocks.

    Optimisation merges Parquet partitions, so the number of a frame's keys need not be its `npartitions`.
    """
    plans = iter(_plan_frames([collection for collection in collections if not isinstance(collection, da.Array)]))
    graph: Graph = {}
    block_keys = []
    for collection in collections:
        source = collection if isinstance(collection, da.Array) else next(plans)
        graph.update(source.__dask_graph__())
        block_keys.append(list(flatten(source.__dask_keys__())))
    return convert_legacy_graph(graph), block_keys


def optimize_arrays(collections: Sequence[Collection]) -> Graph:
    """Return the optimised tasks of the arrays in `collections`. Joint optimisation duplicates no shared task."""
    arrays = [collection for collection in collections if isinstance(collection, da.Array)]
    if not arrays:
        return {}
    graph = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
    return dict(da.optimize(graph, [array.__dask_keys__() for array in arrays]))


def to_delayed(graph: Graph, block_keys: list[Keys]) -> list[list[Delayed]]:
    """Wrap each of `block_keys` in a `Delayed` over `graph`."""
    layer = f"blocks-{uuid4().hex}"
    layered_graph = HighLevelGraph.from_collections(layer, graph, dependencies=())
    return [[Delayed(key, layered_graph, layer=layer) for key in keys] for keys in block_keys]
