"""The tasks that run on Dask's workers: one plain function of arrays for each step."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from knn_native import _native
from knn_native._aggregate.targets import Targets
from knn_native._metrics.space import Space
from knn_native._metrics.storage import is_mostly_zero
from knn_native._model.serialization import Contents, deserialize_targets
from knn_native._native import DistanceKind, in_default_float_mode
from knn_native._native.threads import choose_thread_count
from knn_native._search.costs import IndexConfig
from knn_native._search.index import LocalIndex
from knn_native._search.interface import Neighbors, Reducer, TopK
from knn_native._sparse import Rows, SparseRows, as_dense
from knn_native._types import Array, ArrayLike, Floats, as_aligned
from knn_native._validation.limits import MAX_DENSIFIED_VALUES, MAX_FLOAT
from knn_native._validation.rows import check_row_limit, read_rows


class Shard:
    """One block's index and targets."""

    __module__ = "knn_native.dask"  # the module path stored in pickles

    def __init__(self, index: LocalIndex, targets: Targets | None) -> None:
        self.index = index
        self.targets = targets

    def __sizeof__(self) -> int:
        """Return the approximate size, which Dask uses to decide whether to move a task or its data."""
        return self.index.n_samples * (10 * self.index.n_features + 12)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the rows instead of the index, whose layout is specific to one CPU."""
        config = self.index.config
        targets = self.targets.serialize() if self.targets else {}
        return self.restore, ((int(config.distance), *config[1:]), self.index.get_rows(), targets)

    @classmethod
    @in_default_float_mode
    def restore(cls, config: tuple[Any, ...], rows: Array, targets: Contents) -> Self:
        return cls(
            LocalIndex.build(IndexConfig(DistanceKind(config[0]), *config[1:]), rows, 1), deserialize_targets(targets)
        )


class ShardNeighbors(NamedTuple):
    """For each query, up to k neighbours in order."""

    rdist: Floats
    values: Array  # their global row indices, or their targets


class MisalignedBlocksError(ValueError):
    """A block of X and the block of y that was paired with it differ in length."""


@contextmanager
def _annotate_errors(block_index: int) -> Iterator[None]:
    """Prefix errors with `block_index`, since the readers number rows from the start of the block."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"in block {block_index}, {error}") from None


def densify_rows(rows: Rows) -> Array:
    if isinstance(rows, SparseRows) and is_mostly_zero(rows) and math.prod(rows.shape) > MAX_DENSIFIED_VALUES:
        raise TypeError(
            f"knn_native.dask keeps its rows dense, and a sparse block of shape {rows.shape} is too large to densify"
        )
    return as_dense(rows)


@in_default_float_mode
def read_block(block: ArrayLike, block_index: int, n_features: int, max_value: float = MAX_FLOAT) -> Array:
    with _annotate_errors(block_index):
        return densify_rows(read_rows(block, n_features, "the model", max_value))


@in_default_float_mode
def add_totals(rows: Array, partial_sums: Floats | None) -> Floats:
    return _native.kernels.compute_column_totals(as_aligned(rows), partial_sums)


@in_default_float_mode
def add_squares(rows: Array, totals: Floats, partial_sums: Floats | None) -> Floats | None:
    return _native.kernels.compute_column_squares(as_aligned(rows), totals, partial_sums) if len(rows) else partial_sums


def count_rows(block: ArrayLike) -> int:
    """Return the row count. A sparse block does not support `len`."""
    return int(block.shape[0])


@in_default_float_mode
def read_target_block(
    read_targets: Callable[[ArrayLike, int], Targets], block: ArrayLike, block_index: int
) -> Targets | None:
    row_count = count_rows(block)
    with _annotate_errors(block_index):
        return read_targets(block, row_count) if row_count else None


def concatenate_targets(parts: Iterable[Targets]) -> Targets:
    """Concatenate `parts` losslessly. Each may have its own classes and dtype."""
    return reduce(lambda joined, part: joined.with_appended(part), parts)


@in_default_float_mode
def join_targets(spans: list[slice], *blocks: Targets | None) -> Targets | None:
    """Return the targets for one block of X, from `spans` of the `blocks` of y."""
    parts = []
    for targets, span in zip(blocks, spans, strict=True):
        if targets is not None and span.start < span.stop:
            indices = np.arange(*span.indices(len(targets.values)), dtype=np.int64)
            parts.append(targets.take(indices))
    return concatenate_targets(parts) if parts else None


@in_default_float_mode
def build_shard(
    block: ArrayLike,
    targets: Targets | None,
    block_index: int,
    space: Space,
    config: IndexConfig,
    has_targets: bool,
    n_jobs: int | None,
) -> Shard | None:
    """Return the shard for `block`, or None if it is empty. `targets` is also None for an empty block of y."""
    rows = read_block(block, block_index, space.n_features, space.max_value)
    target_count = 0 if targets is None else len(targets.values)
    if has_targets and target_count != len(rows):
        raise MisalignedBlocksError(f"block {block_index} has {len(rows)} rows of X and {target_count} of y")
    with _annotate_errors(block_index):
        check_row_limit(rows, 0)
        transformed = space.transform(rows, are_queries=False, n_jobs=n_jobs)
    return Shard(LocalIndex.build(config, transformed, n_jobs), targets) if len(rows) else None


def describe_shard(shard: Shard | None) -> tuple[int, Literal["kd_tree", "brute"], Targets | None] | None:
    if shard is None:
        return None
    return shard.index.n_samples, shard.index.algorithm, shard.targets and shard.targets.summarize()


@in_default_float_mode
def read_queries(block: ArrayLike, block_index: int, space: Space, n_jobs: int | None) -> Array:
    rows = read_block(block, block_index, space.n_features, space.max_value)
    with _annotate_errors(block_index):
        return as_dense(space.transform(rows, are_queries=True, n_jobs=n_jobs))


@in_default_float_mode
def search_shard(
    shard: Shard, queries: Array, k: int, first_row: int, summary: Targets | None, n_jobs: int | None
) -> ShardNeighbors:
    """Return global row indices; or, if `summary` of all targets is given, targets in the summary's encoding."""
    targets = summary and shard.targets
    spec = TopK(k=min(k, shard.index.n_samples), payload=targets.values if targets else None, n_jobs=n_jobs)
    result = shard.index.search(as_aligned(queries), spec)
    values = summary.recode(targets, result.values) if summary and targets else result.indices + first_row
    return ShardNeighbors(result.rdist, values)


@in_default_float_mode
def merge_neighbors(k: int, n_jobs: int | None, *shard_results: ShardNeighbors) -> ShardNeighbors:
    """Return the k nearest of consecutive shards' neighbours.

    Among equal distances, an earlier position in the concatenated results means a lower row index. So the merge breaks
    ties by position, and the positions then select the values.
    """
    values = np.concatenate([shard_result.values for shard_result in shard_results], axis=1)
    query_count = len(values)
    k = min(k, values.shape[1])
    rdist = np.zeros((len(shard_results), query_count, k))
    positions = np.full(rdist.shape, -1, np.int64)
    start = 0
    for index, shard_result in enumerate(shard_results):
        width = shard_result.rdist.shape[1]
        rdist[index, :, :width] = shard_result.rdist
        positions[index, :, :width] = np.arange(start, start + width)
        start += width
    best_rdist, best_positions = _native.kernels.merge_neighbors(
        rdist, positions, choose_thread_count(n_jobs, 20 * rdist.size)
    )
    return ShardNeighbors(best_rdist, values[np.arange(query_count)[:, None], best_positions])


@in_default_float_mode
def reduce_neighbors(reducer: Reducer, is_payload: bool, queries: Array, result: ShardNeighbors) -> tuple[Array, ...]:
    """Apply a request's `reducer` to a block of `queries` and their merged neighbours."""
    return reducer(queries, Neighbors(as_aligned(result.rdist), result.values, is_payload))
