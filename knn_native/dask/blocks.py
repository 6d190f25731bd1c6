"""Reads Dask arrays and frames as blocks of whole rows."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from knn_native import _native
from knn_native._aggregate.targets import Targets
from knn_native._columns import frames
from knn_native._metrics.scaling import Scaling, make_scaling
from knn_native._types import Array, ArrayLike, Scale
from knn_native._validation.arrays import as_array
from knn_native._validation.labels import concatenate_labels
from knn_native._validation.rows import as_training_table
from knn_native.dask import graphs, tasks
from knn_native.dask.graphs import Collection
from knn_native.dask.row_order import check_row_order, find_shuffle_keys


@dataclass(frozen=True)
class RowBlocks:
    """A Dask array or frame as one task per block. It is never re-optimised, so its partitioning is fixed."""

    blocks: list[Delayed]
    lengths: tuple[float, ...]  # NaN where unknown
    row_shape: tuple[int, ...]
    columns: frames.Names | None

    @property
    def shape(self) -> tuple[float, ...]:
        return (sum(self.lengths), *self.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def has_known_lengths(self) -> bool:
        return not math.isnan(sum(self.lengths))

    def get_starts(self) -> list[int]:
        """Return each block's first row index, followed by the row count. The lengths must be known."""
        return [0, *accumulate(map(int, self.lengths))]


def is_lazy(values: ArrayLike) -> bool:
    """Return whether `values` is a Dask array or frame. Other inputs go to the in-memory readers unchanged."""
    return isinstance(values, da.Array | RowBlocks) or hasattr(type(values), "to_dask_array")


def merge_column_chunks(values: Collection) -> Collection:
    """Return `values` with a known column count and a single chunk along the columns."""
    if not isinstance(values, da.Array):
        return values
    if math.isnan(sum(values.shape[1:])):
        values = values.copy().compute_chunk_sizes()
    return values.rechunk({1: -1}) if values.ndim == 2 and values.numblocks[1] > 1 else values


def make_placeholder(values: Collection, row_count: int) -> Array:
    """Return `row_count` zero rows with the row shape of `values`, for shape validation."""
    return np.broadcast_to(np.float32(0), (row_count, *values.shape[1:])[: values.ndim])


def check_training_shape(X: Collection, row_count: int) -> None:
    """Validate the shape of X as the in-memory `fit` does. The row limit applies per block, and is not checked."""
    as_training_table(make_placeholder(X, min(row_count, 1)))


def split_inputs(**inputs: ArrayLike) -> dict[str, RowBlocks]:
    """Return the blocks of each Dask input, by name. Their rows correspond if computed in one call to Dask.

    In-memory inputs are passed too, because they require the other inputs' row order to be reproducible.
    """
    lazy_inputs = {name: merge_column_chunks(values) for name, values in inputs.items() if is_lazy(values)}
    collections = list(lazy_inputs.values())
    graph, block_keys = graphs.merge_graphs(collections)
    keys_by_name: dict[str, graphs.Keys] = {name: [] for name, values in inputs.items() if values is not None}
    keys_by_name.update(zip(lazy_inputs, block_keys, strict=True))
    if shuffle_keys := find_shuffle_keys(graph):
        # This may compute part of the graph. It is left unfused, since a scheduler expects a key to keep its task.
        check_row_order(graph, keys_by_name, shuffle_keys)
    else:
        graph |= graphs.optimize_arrays(collections)
    blocks_by_name = {}
    for (name, values), blocks in zip(lazy_inputs.items(), graphs.to_delayed(graph, block_keys), strict=True):
        has_chunks = isinstance(values, da.Array) and values.ndim > 0
        lengths = values.chunks[0] if has_chunks else (np.nan,) * len(blocks)
        blocks_by_name[name] = RowBlocks(blocks, lengths, tuple(values.shape[1:]), frames.get_column_names(values))
    return blocks_by_name


def as_row_blocks(X: Collection) -> RowBlocks:
    return X if isinstance(X, RowBlocks) else split_inputs(X=X)["X"]


def persist_inputs(*inputs: RowBlocks) -> list[RowBlocks]:
    """Compute the inputs together and count their rows. Another pass over their sources could give other rows."""
    persisted = dask.persist(*(values.blocks for values in inputs))
    lengths = dask.compute(*([dask.delayed(tasks.count_rows)(block) for block in blocks] for blocks in persisted))
    return [
        replace(values, blocks=blocks, lengths=tuple(block_lengths))
        for values, blocks, block_lengths in zip(inputs, persisted, lengths, strict=True)
    ]


def may_be_aligned(X: RowBlocks, y: RowBlocks) -> bool:
    if X.has_known_lengths and y.has_known_lengths:
        return X.lengths == y.lengths
    return len(X.blocks) == len(y.blocks)


def read_target_blocks(y: RowBlocks, read_targets: Callable[[ArrayLike, int], Targets]) -> list[Delayed]:
    """Return tasks that produce the `Targets` of each block of y, or None for an empty block."""
    read = dask.delayed(partial(tasks.read_target_block, read_targets), name=f"read-targets-{uuid4().hex}")
    return [read(block, block_index) for block_index, block in enumerate(y.blocks)]


def align_targets(targets: list[Delayed], y_starts: list[int], x_starts: list[int]) -> list[Delayed]:
    """Regroup the `targets` of y's blocks, which begin at the rows `y_starts`, into blocks that begin at `x_starts`."""
    aligned = []
    for start, end in pairwise(x_starts):
        first = bisect_right(y_starts, start) - 1
        last = bisect_left(y_starts, end)
        spans = [slice(max(0, start - offset), end - offset) for offset in y_starts[first:last]]
        aligned.append(dask.delayed(tasks.join_targets)(spans, *targets[first:last]))
    return aligned


def concatenate_blocks(blocks: list[ArrayLike], name: str) -> ArrayLike:
    """Join the computed blocks of the argument `name`. Unlike Dask's concatenation, it never converts lossily."""
    if len(blocks) == 1:
        return blocks[0]
    arrays: list[Array] = []
    row_count = 0
    for block in filter(tasks.count_rows, blocks):  # an empty block's dtype is arbitrary
        if columns := frames.list_columns(block):
            array = concatenate_labels([as_array(column, name)[:, None] for column in columns], axis=1)
        else:
            array = as_array(block, name, row_count)
        arrays.append(array)
        row_count += len(array)
    return concatenate_labels(arrays) if arrays else blocks[0]


def learn_scaling(scale: Scale, X: RowBlocks) -> Scaling:
    """Learn the scaling in two sequential passes over the blocks, since floating-point sums depend on order."""
    read = dask.delayed(tasks.read_block)
    blocks = [read(block, block_index, X.shape[1]) for block_index, block in enumerate(X.blocks)]
    totals = squares = None
    for rows in blocks:
        totals = dask.delayed(tasks.add_totals)(rows, totals)
    for rows in blocks:
        squares = dask.delayed(tasks.add_squares)(rows, totals, squares)
    results = dask.compute(totals, squares)
    if results[1] is None:  # every block is empty
        check_training_shape(X, 0)
    return make_scaling(scale, _native.kernels.finish_summary(*results))
