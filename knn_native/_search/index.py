"""The index for one machine: one or more segments of rows, each in an engine of the kind that the planner chose."""

import math
from collections.abc import Iterable
from typing import Literal, Self, overload

import numpy as np

from knn_native import _native
from knn_native._metrics.registry import BOOLEAN_DISTANCES
from knn_native._native import DistanceKind, Event
from knn_native._native import threads as thread_policy
from knn_native._native.threads import choose_thread_count
from knn_native._search import costs, engines, planner
from knn_native._search.costs import EngineKind, FilterCosts, IndexConfig, Shape
from knn_native._search.engines import Engine, EngineFactory
from knn_native._search.filtered import FILTER_LISTING, Listing, SearchResult, find_allowed_rows
from knn_native._search.interface import (
    CountWithinRadius,
    Neighbors,
    RaggedNeighbors,
    RowFilter,
    Spec,
    TopK,
    WithinRadius,
    list_leaves,
)
from knn_native._search.planner import UNLIMITED, Budget
from knn_native._search.removed import RemovedRows
from knn_native._sparse import Rows, as_aligned_rows, as_dense, join_rows
from knn_native._types import Array, Floats, Integers

MIN_SEGMENT_ROWS = 256
SEGMENT_RATIO = 4
EXTRA_BUDGET = 2e5  # cycles by which any search may exceed its budget
MAX_PRUNING_LEAVES = 8  # each needs a pass over the rows, and memory for every node of a tree
_new_tuple = tuple.__new__  # makes a named tuple twice as fast as its class does


class LocalIndex:
    """A `NeighborIndex`. Appended rows go into segments of their own, which one kernel call searches together."""

    def __init__(
        self,
        config: IndexConfig,
        factory: EngineFactory,
        segments: Iterable[Engine],
        cost: float,
        budget: Budget = UNLIMITED,
        removed: RemovedRows | None = None,
    ) -> None:
        """`cost` is that of a typical query. Queries that go over the `budget` get a fallback index, which is kept."""
        self.config = config
        self.factory = factory
        self.segments = tuple(segments)
        self.cost = cost
        self.n_samples = sum(segment.n_samples for segment in self.segments)
        self.n_features = self.segments[0].n_features
        self.algorithm: Literal["kd_tree", "brute"] = "kd_tree" if factory.kind is EngineKind.TREE else "brute"
        self.is_sparse = factory.kind is EngineKind.INVERTED_INDEX
        self.removed = removed
        self.searcher = engines.make_searcher(config, factory, self.segments, removed.words if removed else None)
        self.can_list = config.distance not in BOOLEAN_DISTANCES and config.distance != DistanceKind.PRECOMPUTED
        self._budget = budget
        # These two affect only speed, so threads may race to change them.
        self._credit = budget.excess_budget
        self.fallback: LocalIndex | None = None
        self._filter_costs: FilterCosts | None = None
        self._neighbor_cost = float(factory.event_costs[Event.NEIGHBOR] + factory.event_costs[Event.OFFER])
        self._neighbor_cost += 0 if self.is_sparse else self.n_features

    @classmethod
    def build(cls, config: IndexConfig, rows: Rows, n_jobs: int | None, queries: Array | None = None) -> Self:
        """An index for these queries, or by default for queries like the rows."""
        choice = planner.choose_engine(config, as_aligned_rows(rows), n_jobs, queries)
        return cls(config, choice.factory, [choice.engine], choice.cost, planner.compute_budget(config, choice))

    def get_filter_costs(self) -> FilterCosts:
        """Computed on first use with no lock, which a forked child could inherit held. Racing threads agree."""
        if self._filter_costs is None:
            shape = Shape(self.n_samples, *self.factory.shape[1:])
            self._filter_costs = FilterCosts(self.factory.kind, self.config, shape, self.cost)
        return self._filter_costs

    def with_appended(self, rows: Rows, n_jobs: int | None) -> Self:
        """The new segment absorbs the last ones, until the one before it is several times its size.

        This is the logarithmic method: there are few segments, and a row is rebuilt only a logarithmic number of times.
        """
        segments = list(self.segments)
        parts = [rows]
        count = len(rows)
        while segments and segments[-1].n_samples < max(MIN_SEGMENT_ROWS, SEGMENT_RATIO * count):
            parts.insert(0, segments.pop().get_rows())
            count += len(parts[0])
        rows = join_rows(parts)
        if not segments:
            return self.build(self.config, rows, n_jobs).with_removed_rows(self.removed)
        segments.append(self.factory.build(rows, choose_thread_count(n_jobs, costs.estimate_build_cost(*rows.shape))))
        index = type(self)(self.config, self.factory, segments, self.cost, self._budget, self.removed)
        fallback = self.fallback  # read once, since a query may replace it
        index._credit = self._credit
        index.fallback = fallback and fallback.with_appended(parts[-1], n_jobs)
        return index

    def prepare_like(self, previous: "LocalIndex") -> None:
        """Build the caches that queries made `previous` build, so that a write leaves no pass over its rows to a query.

        The first segment is the oldest, so it has every cache that the others have.
        """
        names = previous.segments[0].list_caches()
        for segment in self.segments:
            segment.build_caches(names)

    def with_removed(self, indices: Integers) -> Self:
        return self.with_removed_rows(RemovedRows.create(self.removed, indices, self.n_samples))

    def with_removed_rows(self, removed: RemovedRows | None) -> Self:
        if removed is self.removed:
            return self
        index = type(self)(self.config, self.factory, self.segments, self.cost, self._budget, removed)
        fallback = self.fallback
        index._credit = self._credit
        index.fallback = fallback and fallback.with_removed_rows(removed)
        return index

    def get_rows(self) -> Rows:
        return join_rows([segment.get_rows() for segment in self.segments])

    def take(self, indices: Integers) -> Rows:
        if len(self.segments) == 1:
            return self.segments[0].take(indices)  # type: ignore[no-any-return]
        parts, positions, start = [], [], 0
        for segment in self.segments:
            positions.append(np.flatnonzero((start <= indices) & (indices < start + segment.n_samples)))
            parts.append(segment.take(indices[positions[-1]] - start))
            start += segment.n_samples
        return join_rows(parts)[np.concatenate(positions).argsort()]

    @overload
    def search(self, queries: Rows, spec: TopK) -> Neighbors: ...
    @overload
    def search(self, queries: Rows, spec: WithinRadius) -> RaggedNeighbors: ...
    @overload
    def search(self, queries: Rows, spec: CountWithinRadius) -> Integers: ...
    def search(self, queries: Rows, spec: Spec) -> SearchResult:
        if spec.row_filter is not None and spec.row_filter.is_selective:
            return _search_filtered(self, queries, spec)
        if type(spec) is TopK:
            return self._find_nearest(queries, spec, EXTRA_BUDGET) or self.search_fallback(queries, spec)
        # In so small a search, the overhead of each further call is measurable.
        if type(spec) is WithinRadius and len(queries) * self.cost < thread_policy.WORK_PER_THREAD:
            return _new_tuple(RaggedNeighbors, self.searcher.find_within(queries, spec.max_rdist, 1, spec.row_filter))
        return self.run_kernel(queries, spec, self.cost)

    @overload
    def run_kernel(
        self, queries: Rows, spec: Spec, cost: float, listing: Listing | None = None, *, prunes_subtrees: bool = False
    ) -> SearchResult: ...
    @overload
    def run_kernel(
        self,
        queries: Rows,
        spec: Spec,
        cost: float,
        *,
        budget: float,
        extra_budget: float,
        prunes_subtrees: bool = False,
    ) -> SearchResult | None: ...
    def run_kernel(
        self,
        queries: Rows,
        spec: Spec,
        cost: float,
        listing: Listing | None = None,
        *,
        budget: float = 0,
        extra_budget: float = math.inf,
        prunes_subtrees: bool = False,
    ) -> SearchResult | None:
        """Search with no fallback index, among the rows of `listing` if given. `cost` is the estimate for one query.

        Return None if a `TopK` search exceeds `budget` per query by more than `extra_budget`.
        """
        row_filter = spec.row_filter
        threads = choose_thread_count(spec.n_jobs, len(queries) * cost)
        if type(spec) is WithinRadius:
            return RaggedNeighbors(
                *self.searcher.find_within(queries, spec.max_rdist, threads, row_filter, None, listing)
            )
        if not isinstance(spec, TopK):
            return self.searcher.count_within(queries, spec.max_rdist, threads, row_filter, None, listing)
        result = self.searcher.find_nearest(
            queries,
            spec.k,
            threads,
            spec.with_rdist,
            None,
            row_filter,
            budget,
            extra_budget,
            None,
            listing,
            prunes_subtrees,
        )
        return result and Neighbors(*result)

    def estimate_query_costs(self, k: int) -> tuple[float, float]:
        """Return the expected cost of one top-k query, and its budget."""
        selection_cost = k * self._neighbor_cost
        return self.cost + selection_cost, self._budget.per_query + 5.0 * selection_cost

    def _find_nearest(
        self, queries: Rows, spec: TopK, extra_budget: float, events: Floats | None = None
    ) -> Neighbors | None:
        """Return None if the search exceeds its budget by more than `extra_budget`."""
        payload, query_count = spec.payload, len(queries)
        kernel_payload = payload if payload is None or payload.ndim == 1 else None  # kernels gather one value per row
        cost_per_query, budget_per_query = self.estimate_query_costs(spec.k)
        threads = choose_thread_count(spec.n_jobs, query_count * cost_per_query)
        # A scan starts a whole block of queries at once, and their first panels cost the most. A tree starts only a
        # packet, so one that has exceeded its budget before can be aborted sooner.
        block_size = 16 if self.fallback and self.algorithm == "kd_tree" else 200
        extra_budget += min(query_count, block_size) * cost_per_query + budget_per_query
        result = self.searcher.find_nearest(
            queries,
            spec.k,
            threads,
            spec.with_rdist,
            kernel_payload,
            spec.row_filter,
            budget_per_query,
            extra_budget,
            events,
        )
        if result is None:
            return None
        rdist, values = result
        if payload is not None and kernel_payload is None:
            values = payload.take(values, axis=0)
        return Neighbors(rdist, values, payload is not None)

    def search_fallback(self, queries: Rows, spec: TopK) -> Neighbors:
        """Search for queries that exceeded the budget.

        Use the current index until its excess cost exceeds `_credit`, the cost of a rebuild. Then build a fallback
        index for these queries.
        """
        index = self.fallback or self
        events = np.zeros(len(Event))
        if neighbors := index._find_nearest(queries, spec, self._credit, events):
            excess_cost = float((events * index.factory.event_costs).sum()) - len(queries) * index._budget.per_query
            self._credit = max(0.0, self._credit - max(0.0, excess_cost))
            return neighbors
        self.fallback = None  # frees its memory before the next is built
        index = self.build(self.config._replace(k=spec.k), self.get_rows(), spec.n_jobs, as_dense(queries))
        self.fallback = index = index.with_removed_rows(self.removed)
        self._credit = self._budget.excess_budget
        neighbors = index._find_nearest(queries, spec, math.inf)
        assert neighbors is not None
        return neighbors


def _search_filtered(index: LocalIndex, queries: Rows, spec: Spec) -> SearchResult:
    """Pick the cheapest of three strategies, which apply the same row filter and return the same result.

    - Index search: the full index skips excluded rows. Its cost grows as fewer rows are allowed.
    - List search: exact distances to the allowed rows, which are found through the conditions' sorted keys or the mask.
    - Subset search: a temporary index of the allowed rows, if many queries share the filter.
    """
    row_filter = spec.row_filter
    query_count = len(queries)
    assert row_filter is not None
    if not query_count:
        return index.run_kernel(queries, spec, 0.0)
    candidate_count, allowed_count = _native.kernels.estimate_selectivity(row_filter, index.n_samples, query_count)
    if row_filter.mask is not None:  # reading a mask is far cheaper than evaluating the filter for each row
        candidate_count = allowed_count + candidate_count / 200
    filter_costs = index.get_filter_costs()
    k = spec.k if type(spec) is TopK else None
    index_cost = filter_costs.estimate_index_search(allowed_count, k, query_count)
    list_cost = filter_costs.estimate_list_search(candidate_count, allowed_count)
    if not index.can_list:
        return index.run_kernel(queries, spec, float(np.max(index_cost)))
    if type(allowed_count) is float:
        if query_count > 1:
            result = _search_with_shared_filter(index, queries, spec, allowed_count, index_cost)
            if result is not None:
                return result
        return _search_index_or_list(index, queries, spec, index_cost, list_cost)
    index_cost, list_cost = np.broadcast_arrays(index_cost, list_cost)
    is_listed = list_cost < index_cost
    if not isinstance(spec, TopK) or is_listed.all() or not is_listed.any():
        return _search_index_or_list(index, queries, spec, index_cost.mean(), list_cost.mean())
    merged = Neighbors(
        np.empty((query_count, spec.k)) if spec.with_rdist else None, np.empty((query_count, spec.k), np.int64)
    )
    for selection in np.flatnonzero(is_listed), np.flatnonzero(~is_listed):
        result = _search_index_or_list(
            index,
            queries[selection],
            spec.select_queries(selection),
            index_cost[selection].mean(),
            list_cost[selection].mean(),
        )
        assert isinstance(result, Neighbors)
        merged.indices[selection] = result.indices
        if spec.with_rdist:
            merged.rdist[selection] = result.rdist
    return merged


def _search_index_or_list(
    index: LocalIndex, queries: Rows, spec: Spec, index_cost: float, list_cost: float
) -> SearchResult:
    """Run the cheaper search. The index search has a budget, since distant allowed rows can exceed `index_cost`."""
    if (
        index_cost < list_cost
        and (result := _search_index(index, queries, spec, index_cost, 2 * list_cost)) is not None
    ):
        return result
    return index.run_kernel(queries, spec, list_cost, FILTER_LISTING)


def _search_index(index: LocalIndex, queries: Rows, spec: Spec, cost: float, budget: float) -> SearchResult | None:
    """Return None if the search exceeds `budget` for each query.

    A tree whose nearest rows are excluded costs far more than `cost`. Once the excess equals the cost of computing its
    key bounds, it is searched again with them.
    """
    assert spec.row_filter is not None
    extra_budget = budget * min(len(queries), 8)
    prunes_subtrees = False
    if index.algorithm == "kd_tree" and len(queries) * budget > costs.KEY_BOUND_COST * index.n_samples:
        leaf_count = len(list_leaves(spec.row_filter.conditions))
        prunes_subtrees = 0 < leaf_count <= MAX_PRUNING_LEAVES
    if prunes_subtrees:
        bounds_cost = costs.KEY_BOUND_COST * index.n_samples * leaf_count
        result = index.run_kernel(queries, spec, cost, budget=min(budget, 4 * cost), extra_budget=bounds_cost)
        if result is not None:
            return result
    return index.run_kernel(
        queries, spec, cost, budget=budget, extra_budget=extra_budget, prunes_subtrees=prunes_subtrees
    )


def _search_with_shared_filter(
    index: LocalIndex, queries: Rows, spec: Spec, allowed_count: float, index_cost: float
) -> SearchResult | None:
    """Search queries that share one mask and conditions. Return None if the index search is the cheapest."""
    row_filter = spec.row_filter
    query_count = len(queries)
    filter_costs = index.get_filter_costs()
    assert row_filter is not None

    def estimate_costs(allowed_count: float) -> tuple[float, float]:
        list_cost = query_count * filter_costs.estimate_list_search(allowed_count, allowed_count, are_cached=True)
        return list_cost, filter_costs.estimate_subset_search(allowed_count, query_count)

    if min(estimate_costs(allowed_count)) > query_count * index_cost:
        return None
    rows = find_allowed_rows(index, row_filter._replace(groups=None, excluded=None))
    list_cost, subset_cost = estimate_costs(len(rows))
    group_filter = RowFilter(groups=row_filter.groups, excluded=row_filter.excluded)
    if list_cost <= subset_cost or len(rows) < getattr(spec, "k", 1):
        return index.run_kernel(queries, spec.replace(row_filter=group_filter), list_cost / query_count, Listing(rows))
    rows.sort()  # preserves tie-breaking by row index
    if group_filter.excluded is not None:
        group_filter = group_filter._replace(groups=rows if group_filter.groups is None else group_filter.groups[rows])
    subset_config = index.config._replace(k=getattr(spec, "k", index.config.k))
    if len(rows) < index.n_features and index.n_features > 32:  # no tree prunes so few rows of that width
        subset_config = subset_config._replace(algorithm="brute")
    subset_index = index.build(subset_config, index.take(rows), spec.n_jobs)
    result = subset_index.search(
        queries, spec.replace(row_filter=None if group_filter.excluded is None else group_filter)
    )
    if isinstance(result, RaggedNeighbors):
        return result._replace(indices=rows[result.indices])
    if isinstance(result, Neighbors):
        result.indices = np.append(rows, -1)[result.indices]
    return result
