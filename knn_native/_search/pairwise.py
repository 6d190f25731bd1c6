"""Indexes for distances that the kernels do not compute: precomputed distances and callable metrics.

The kernels still select the neighbours, with the same collectors and row filter as for other metrics.
"""

from collections.abc import Callable
from typing import Literal, NoReturn, overload

import numpy as np

from knn_native import _native
from knn_native._native import DistanceKind
from knn_native._search import costs
from knn_native._search.costs import EngineKind, IndexConfig, Shape
from knn_native._search.engines import EngineFactory
from knn_native._search.filtered import SearchResult
from knn_native._search.index import LocalIndex
from knn_native._search.interface import CountWithinRadius, Neighbors, RaggedNeighbors, Spec, TopK, WithinRadius
from knn_native._search.removed import RemovedRows
from knn_native._sparse import RowBuffer, Rows, SparseRows, append_rows
from knn_native._types import ArrayLike, Floats, Integers


def _raise_immutable_error(*_: object) -> NoReturn:
    raise ValueError(
        "metric='precomputed' cannot take more rows or remove rows, since each is also a column of X; call fit again"
    )


class PrecomputedIndex:
    """A `NeighborIndex` whose queries are their distances from the training rows, dense or as a sparse graph."""

    algorithm: Literal["kd_tree", "brute"] = "brute"

    def __init__(self, buffer: RowBuffer) -> None:
        """`buffer` holds the distances between the training rows, which are the queries when X is None."""
        self.buffer = buffer
        self.n_samples = len(buffer.array)
        self.is_sparse = isinstance(buffer.array, SparseRows)
        self.removed: RemovedRows | None = None
        config = IndexConfig(DistanceKind.PRECOMPUTED)
        shape = Shape(self.n_samples, 1)
        table = costs.get_cost_table()
        event_costs = costs.compute_event_costs(table, EngineKind.EXACT_SCAN, config, shape)
        self._selector = LocalIndex(
            config,
            EngineFactory(EngineKind.EXACT_SCAN, _raise_immutable_error, event_costs),
            [_native.kernels.PrecomputedEngine(self.n_samples)],
            costs.estimate_min_scan_cost(table, EngineKind.EXACT_SCAN, config, shape),
        )

    @overload
    def search(self, queries: Rows, spec: TopK) -> Neighbors: ...
    @overload
    def search(self, queries: Rows, spec: WithinRadius) -> RaggedNeighbors: ...
    @overload
    def search(self, queries: Rows, spec: CountWithinRadius) -> Integers: ...
    def search(self, queries: Rows, spec: Spec) -> SearchResult:
        return self._search(queries, spec)

    def _search(self, queries: Rows, spec: Spec) -> SearchResult:
        if isinstance(queries, SparseRows) and isinstance(spec, TopK):
            # In leave-one-out, a row's stored entry for itself does not count.
            required_count = spec.k + bool(spec.row_filter and spec.row_filter.excluded is not None)
            min_count = np.diff(queries.starts).min(initial=required_count)
            if min_count < required_count:
                raise ValueError(
                    f"{required_count} neighbors per samples are required, but some samples have only {min_count} "
                    "in the precomputed graph; build the graph with more neighbours, or decrease n_neighbors"
                )
        return self._selector.search(queries, spec)

    def get_rows(self) -> Rows:
        return self.buffer.array

    def take(self, indices: Integers) -> Rows:
        return self.buffer.array[indices]

    def with_appended(self, rows: Rows, n_jobs: int | None) -> "PrecomputedIndex":
        _raise_immutable_error()

    def with_removed(self, indices: Integers) -> "PrecomputedIndex":
        _raise_immutable_error()


def _split_rows(rows: Rows) -> list[ArrayLike]:
    """Return each row as a float64 array or a 1 x n_features SciPy matrix."""
    if not isinstance(rows, SparseRows):
        return list(rows.astype(np.float64))
    from scipy.sparse import csr_matrix

    return list(csr_matrix((rows.values, rows.columns, rows.starts), rows.shape, copy=True))


class CallableIndex(PrecomputedIndex):
    """Calls `function(query, row)` for every pair. A row at an infinite distance is not a neighbour."""

    def __init__(self, buffer: RowBuffer, function: Callable[..., float], removed: RemovedRows | None = None) -> None:
        super().__init__(buffer)
        self.function = function
        self.removed = removed
        self._selector = self._selector.with_removed_rows(removed)

    def _compute_distances(self, queries: Rows) -> Floats:
        function = self.function
        rows = _split_rows(self.get_rows())
        distances = np.empty((len(queries), self.n_samples))
        for query_index, query in enumerate(_split_rows(queries)):
            # Pass copies, because the callable may modify its arguments.
            values = np.array([function(query.copy(), row.copy()) for row in rows])
            if values.dtype.kind not in "biuf" or values.size != len(rows):
                raise TypeError(f"the metric callable must return one real number, not {values[0]!r}")
            distances[query_index] = values.ravel()
        is_valid = distances > -np.inf
        if not is_valid.all():
            query_index, row = np.argwhere(~is_valid)[0]
            distance = distances[query_index, row]
            raise ValueError(f"the metric callable returned {distance} for a query and training row {row}")
        return distances

    def _search(self, queries: Rows, spec: Spec) -> SearchResult:
        """Select by distance rank, because a callable may return negative values, which the kernels do not accept."""
        distances = self._compute_distances(queries)
        distinct_distances, inverse = np.unique(distances + 0.0, return_inverse=True)
        ranks = np.where(distances < np.inf, inverse.reshape(distances.shape), np.nan)
        # The distances are then looked up by index, since 0.0 and -0.0 have the same rank.
        if isinstance(spec, TopK):
            indices = self._selector.search(ranks, spec.replace(payload=None)).indices
            rdist = np.where(indices < 0, np.inf, np.take_along_axis(distances, indices, axis=1))
            return Neighbors(rdist, indices).with_payload(spec.payload)
        max_rank = np.searchsorted(distinct_distances, spec.max_rdist, "right") - 1.0
        result = self._selector.search(ranks, spec.replace(max_rdist=max_rank))
        if isinstance(result, RaggedNeighbors):
            result.rdist[:] = distances[np.repeat(np.arange(len(queries)), result.counts), result.indices]
        return result

    def with_appended(self, rows: Rows, n_jobs: int | None) -> "CallableIndex":
        return CallableIndex(append_rows(self.buffer, rows), self.function, self.removed)

    def with_removed(self, indices: Integers) -> "CallableIndex":
        return CallableIndex(self.buffer, self.function, RemovedRows.create(self.removed, indices, self.n_samples))
