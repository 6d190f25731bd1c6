"""Extends a search for the k nearest rows to every row that ties with the k-th.

In a table of a few categories, each query ties with a fixed fraction of all the rows, so the work would be quadratic.
Queries that are certain to get the same result therefore share one search. The query that is searched for is called
the representative of the others.
"""

from collections.abc import Iterator

import numpy as np

from knn_native._metrics.space import Space
from knn_native._native import DistanceKind
from knn_native._search.costs import IndexConfig
from knn_native._search.equal_rows import are_distinct, find_first_equal, hash_rows, split_by_key
from knn_native._search.index import LocalIndex
from knn_native._search.interface import CountWithinRadius, NeighborIndex, Neighbors, Selection, TopK, WithinRadius
from knn_native._sparse import Rows, as_aligned_rows, as_dense
from knn_native._types import Floats, Integers
from knn_native._utils import chunks

MIN_SHARED_TIES = 128  # for fewer rows than this, a search costs too little to be worth sharing
MIN_TIES_PER_ROW = 8  # indexing the distinct rows costs about as much as fetching every row this many times
MIN_SHARING_QUERIES = 64
PROBED_QUERIES = 8
PROBE_STRIDE = 13  # a prime, so that a table's period is unlikely to hide its repeated rows


class TieSearch:
    """The searches for one call's queries, which may come in several chunks."""

    def __init__(self, index: NeighborIndex, space: Space, uses_queries: bool) -> None:
        self.index, self.space, self._uses_queries = index, space, uses_queries
        # The positions of queries that were not searched for, and of their representatives.
        self.shared: list[tuple[Integers, Integers]] = []
        self._distinct: tuple[LocalIndex, Integers] | None = None  # the distinct rows, and how often each occurs
        self._representatives: dict[bytes, int] = {}

    def search(self, queries: Rows, spec: TopK, start: int = 0) -> Iterator[tuple[Selection, Neighbors]]:
        """Yields groups of queries that have equally many neighbours: their positions, and those neighbours.

        The spec's payload is not looked up. Queries that have a representative go into `shared` instead. There,
        positions count from `start`.
        """
        index, k = self.index, spec.k
        extended_spec = TopK(k=min(k + 1, index.n_samples), n_jobs=spec.n_jobs, row_filter=spec.row_filter)
        nearest = index.search(queries, extended_spec)
        max_rdist = self.space.compute_tie_limits(nearest.rdist[:, k - 1])
        # A query with fewer than k neighbours counts as tied, at an infinite radius, which drops its padding.
        is_tied = nearest.rdist[:, k] <= max_rdist if extended_spec.k > k else max_rdist == np.inf
        if not np.count_nonzero(is_tied):
            yield slice(None), Neighbors(nearest.rdist[:, :k], nearest.indices[:, :k])
            return
        tied, untied = is_tied.nonzero()[0], (~is_tied).nonzero()[0]
        if len(untied):
            yield untied, Neighbors(nearest.rdist[untied, :k], nearest.indices[untied, :k])
        may_share = spec.row_filter is None and self.space.distance_kind != DistanceKind.PRECOMPUTED
        if may_share and len(tied) >= MIN_SHARING_QUERIES:
            tied = self._select_representatives(queries, spec, tied, max_rdist, start)
        yield from _search_within(index, queries, spec, tied, max_rdist)

    def _select_representatives(
        self, queries: Rows, spec: TopK, tied: Integers, max_rdist: Floats, start: int
    ) -> Integers:
        """Finds representatives, and returns the tied queries that still need a search.

        A query's neighbours and their order follow from its neighbours among the distinct rows, and from which of
        those are equally far. Queries that agree on that, and on the distances if those are requested, share a result.
        """
        # These queries are used only to estimate the gain of sharing.
        probe_positions = tied[:: chunks.ceil_div(len(tied), PROBED_QUERIES)]
        count_spec = CountWithinRadius(max_rdist=max_rdist[probe_positions], n_jobs=spec.n_jobs)
        if (mean_ties := self.index.search(queries[probe_positions], count_spec).mean()) <= MIN_SHARED_TIES:
            return tied
        if self._distinct is None:
            if mean_ties * len(tied) <= MIN_TIES_PER_ROW * self.index.n_samples:
                return tied
            rows = self.index.get_rows()
            first, sizes = np.unique(find_first_equal(rows), return_counts=True)
            config = IndexConfig(self.space.distance_kind, self.space.metric.p, "auto", 1)
            self._distinct = LocalIndex.build(config, rows[first], spec.n_jobs), sizes
        distinct, sizes = self._distinct
        if 2 * distinct.search(queries[probe_positions], count_spec).mean() > mean_ties:  # most tied rows are distinct
            return tied
        representatives = start + np.arange(len(queries), dtype=np.int64)
        for selection, neighbors in _search_within(distinct, queries, spec, tied, max_rdist):
            spacing = neighbors.rdist if spec.with_rdist else neighbors.rdist[:, 1:] > neighbors.rdist[:, :-1]
            query_keys = [as_dense(queries[selection])] if self._uses_queries else []
            keys = np.hstack([neighbors.indices, spacing, *query_keys], dtype=np.float64)
            if len(self._representatives) * keys.shape[1] > chunks.CHUNK_VALUES // 4:  # which bounds their memory
                self._representatives.clear()
            if not (has_many_ties := sizes[neighbors.indices].sum(axis=1) > MIN_SHARED_TIES).any():
                continue
            selection, keys = selection[has_many_ties], keys[has_many_ties].view(f"V{keys[0].nbytes}").ravel()
            representatives[selection] = list(
                map(self._representatives.setdefault, keys.tolist(), (start + selection).tolist())
            )
        is_representative = representatives[tied] == start + tied
        self.shared.append((start + tied[~is_representative], representatives[tied[~is_representative]]))
        return np.extract(is_representative, tied)


def _search_within(
    index: NeighborIndex, queries: Rows, spec: TopK, tied: Integers, max_rdist: Floats
) -> Iterator[tuple[Integers, Neighbors]]:
    """Groups of the tied queries that have equally many rows within their radii: their positions, and those rows."""
    batches = [tied]
    if len(tied) * index.n_samples > chunks.CHUNK_VALUES:  # any number of rows may tie, so count them to bound memory
        count_spec = CountWithinRadius(
            max_rdist=max_rdist[tied], n_jobs=spec.n_jobs, row_filter=spec.select_queries(tied).row_filter
        )
        batches = split_by_key(tied, np.cumsum(index.search(queries[tied], count_spec)) // chunks.CHUNK_VALUES)
    for batch in batches:
        radius_spec = WithinRadius(
            max_rdist=max_rdist[batch], n_jobs=spec.n_jobs, row_filter=spec.select_queries(batch).row_filter
        )
        for group, neighbors in index.search(queries[batch], radius_spec).group_by_count():
            yield batch[group], neighbors


def group_frequent_rows(space: Space, rows: Rows, n_jobs: int | None) -> Integers | None:
    """For each raw row, a number that it shares with its equals if those are many. None if no row has many."""
    if len(rows) <= MIN_SHARED_TIES:
        return None
    if are_distinct(hash_rows(space.transform(rows[::PROBE_STRIDE].copy(), False, n_jobs))):
        return None
    first = find_first_equal(space.transform(as_aligned_rows(rows), False, n_jobs))
    is_common = np.bincount(first)[first] > MIN_SHARED_TIES
    return np.where(is_common, first, np.arange(len(rows))) if is_common.any() else None
