"""Shards on Dask's workers as one index, and the training set that can also answer lazily."""

from functools import partial
from typing import Literal, NoReturn, overload

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from knn_native._aggregate.targets import Targets
from knn_native._columns import frames
from knn_native._metrics.space import Space
from knn_native._search.interface import CountWithinRadius, Neighbors, RaggedNeighbors, RowFilter, TopK, WithinRadius
from knn_native._search.removed import RemovedRows
from knn_native._search.request import Request
from knn_native._search.training_set import TrainingSet
from knn_native._sparse import Rows
from knn_native._types import Array, ArrayLike, Integers
from knn_native._utils import chunks
from knn_native._validation.rows import check_names, read_rows
from knn_native.dask import blocks, tasks

MERGE_FAN_IN = 8


class UnsupportedError(NotImplementedError, AttributeError):
    """It is also an `AttributeError`, so that `hasattr` is false for a method that Dask estimators lack."""


def raise_unsupported(feature: str) -> NoReturn:
    raise UnsupportedError(
        f"knn_native.dask does not support {feature}: it has fit, predict, predict_proba, score and the k nearest "
        "neighbours only"
    )


class ShardedIndex:
    """A `NeighborIndex` for the k nearest rows. Each shard finds its own best k, and a tree of tasks merges those.

    The targets stay with their shards. So a spec's payload stands for them, and need only be their summary.
    """

    def __init__(
        self, shards: list[Delayed], starts: list[int], algorithm: Literal["kd_tree", "brute"], summary: Targets | None
    ) -> None:
        """`starts` has the index of each shard's first row, and then the number of rows in all."""
        self.shards = shards
        self.starts = starts
        self.algorithm = algorithm
        self.summary = summary
        self.n_samples = starts[-1]
        self.is_sparse = False
        self.removed: RemovedRows | None = None

    def make_search_task(self, queries: Array | Delayed, spec: TopK) -> Delayed:
        """A task whose result is the `tasks.ShardNeighbors` for these queries."""
        summary = None if spec.payload is None else dask.delayed(self.summary)
        level = [
            dask.delayed(tasks.search_shard)(shard, queries, spec.k, start, summary, spec.n_jobs)
            for shard, start in zip(self.shards, self.starts, strict=False)
        ]
        while len(level) > 1:
            groups = (level[start : start + MERGE_FAN_IN] for start in range(0, len(level), MERGE_FAN_IN))
            level = [dask.delayed(tasks.merge_neighbors)(spec.k, spec.n_jobs, *group) for group in groups]
        return level[0]

    @overload
    def search(self, queries: Rows, spec: TopK) -> Neighbors: ...
    @overload
    def search(self, queries: Rows, spec: WithinRadius) -> RaggedNeighbors: ...
    @overload
    def search(self, queries: Rows, spec: CountWithinRadius) -> Integers: ...
    def search(
        self, queries: Rows, spec: TopK | WithinRadius | CountWithinRadius
    ) -> Neighbors | RaggedNeighbors | Integers:
        if not isinstance(spec, TopK) or spec.row_filter:
            raise_unsupported("where" if isinstance(spec, TopK) else "radius queries")
        slices = chunks.iterate_chunks(len(queries), chunks.compute_chunk_rows(MERGE_FAN_IN * spec.k))
        parts = dask.compute(*(self.make_search_task(dask.delayed(queries[chunk]), spec) for chunk in slices))
        rdist, values = map(np.concatenate, zip(*parts, strict=True))
        return Neighbors(rdist, values, spec.payload is not None)

    def _raise_remote_rows(self, *arguments: object) -> NoReturn:
        raise_unsupported("reading or changing the rows of a fitted model")

    get_rows = take = with_appended = with_removed = _raise_remote_rows


class ShardedTrainingSet(TrainingSet):
    """Queries in memory are answered at once, as on one machine. Dask queries get Dask results."""

    index: ShardedIndex

    def __init__(self, space: Space, index: ShardedIndex, names: frames.Names | None) -> None:
        super().__init__(space, index, None, names, "the model")

    def check_filter_support(self) -> NoReturn:
        raise_unsupported("where")

    def query(self, X: ArrayLike, request: Request, where: RowFilter | None = None) -> tuple[Array, ...]:
        if X is None or request.all_ties:
            raise ValueError("knn_native.dask supports neither leave-one-out (X=None) nor ties='all'")
        if not blocks.is_lazy(X):
            return super().query(X, request)
        check_names(frames.get_column_names(X), self.names)
        X, spec = blocks.merge_column_chunks(X), request.spec
        assert isinstance(spec, TopK)
        no_queries = read_rows(blocks.make_placeholder(X, 0), self.n_features, self.owner, self.space.max_value)
        reduce = dask.delayed(partial(tasks.reduce_neighbors, request.reducer, spec.payload is not None))
        X = blocks.as_row_blocks(X)
        results = []
        for number, block in enumerate(X.blocks):
            queries = dask.delayed(tasks.read_queries)(block, number, self.space, spec.n_jobs)
            results.append(reduce(queries, self.index.make_search_task(queries, spec)))
        # Dask has to be told each result's type and shape.
        return tuple(
            da.concatenate(
                [
                    da.from_delayed(result[output_index], (length, *empty_result.shape[1:]), meta=empty_result)
                    for result, length in zip(results, X.lengths, strict=True)
                ]
            )
            for output_index, empty_result in enumerate(request.make_blank_results(no_queries))
        )
