"""The training rows as a model holds them. It reads queries, searches for them in chunks, and assembles the results."""

import copy
import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import starmap
from typing import Self, TypeAlias, TypeVar

import numpy as np

from knn_native import _native
from knn_native._columns import frames
from knn_native._columns.frames import Names
from knn_native._columns.matrices import read_small_frame
from knn_native._columns.vectors import unpack_vectors
from knn_native._metrics.space import Space
from knn_native._metrics.storage import is_mostly_zero
from knn_native._native import DistanceKind
from knn_native._native import threads as thread_policy
from knn_native._native.query_plan import FusedQuery
from knn_native._search.costs import IndexConfig
from knn_native._search.equal_rows import find_first_equal
from knn_native._search.filtered import find_allowed_rows
from knn_native._search.index import EXTRA_BUDGET, LocalIndex
from knn_native._search.interface import (
    CountWithinRadius,
    NeighborIndex,
    Neighbors,
    RaggedNeighbors,
    RowFilter,
    Selection,
    TopK,
    WithinRadius,
    list_leaves,
)
from knn_native._search.pairwise import CallableIndex, PrecomputedIndex
from knn_native._search.request import Groups, HeldOut, Request, Results, assemble_results
from knn_native._search.ties import TieSearch, group_frequent_rows
from knn_native._sparse import RowBuffer, Rows, SparseRows, append_rows, as_dense, as_sparse, join_rows, make_row_buffer
from knn_native._types import ArrayLike, Integers
from knn_native._utils import chunks
from knn_native._utils.text import format_count
from knn_native._validation.limits import MAX_MAGNITUDE
from knn_native._validation.rows import as_sliceable, check_names, check_row_limit

RadiusSpecT = TypeVar("RadiusSpecT", WithinRadius, CountWithinRadius)
Chunks: TypeAlias = Iterable[tuple[slice, Rows]]
MIN_TIE_PADDING = 4  # fetched beyond the k-th, so that a short run of ties needs no second search


def _check_where(where: RowFilter | None, n_queries: int) -> None:
    for condition in list_leaves(where.conditions) if where else ():
        if condition.query_count not in (1, n_queries):
            raise ValueError(
                f"{condition.name} has {condition.query_count} values, and X has {format_count(n_queries, 'row')}. "
                "Give one value for all of them or one for each; to allow any of several values, use col(...).is_in"
            )


class TrainingSet:
    """Immutable. The index holds the transformed rows, and `raw` the rows as given if those differ."""

    def __init__(
        self, space: Space, index: NeighborIndex, raw: RowBuffer | None, names: Names | None, owner: str
    ) -> None:
        """`owner` is what error messages call the model."""
        self.space, self.index, self.raw, self.names, self.owner = space, index, raw, names, owner
        self.n_samples = index.n_samples - (index.removed.count if index.removed else 0)  # excluding removed rows
        self.n_features = space.n_features
        query_width = self.n_features // 2
        if space.metric.function:  # each query also has a distance to every row
            query_width = index.n_samples if index.is_sparse else max(index.n_samples, query_width)
        self._chunk_rows = chunks.compute_chunk_rows(query_width)
        self._accepts_plain_rows = not (index.is_sparse or space.is_precomputed or space.may_lack_distances)

    @staticmethod
    def build(
        space: Space, rows: Rows, config: IndexConfig, n_jobs: int | None, names: Names | None = None, owner: str = ""
    ) -> "TrainingSet":
        transformed = space.transform(rows, False, n_jobs)
        index: NeighborIndex
        if space.metric.function:
            index = CallableIndex(make_row_buffer(transformed), space.metric.function)
        elif space.is_precomputed:
            index = PrecomputedIndex(make_row_buffer(transformed))
        else:
            index = LocalIndex.build(config, transformed, n_jobs)
        return TrainingSet(space, index, make_row_buffer(rows) if space.has_transform else None, names, owner)

    def with_names(self, names: Names | None) -> Self:
        renamed = copy.copy(self)
        renamed.names = names
        return renamed

    def check_filter_support(self) -> None:
        """Raise if row filters are unsupported. Local indexes support them."""

    def read_appended_rows(self, X: ArrayLike) -> Rows:
        """Validate X, and return raw rows for `with_appended`."""
        X = frames.load_stream(X)
        check_names(frames.get_column_names(X), self.names)
        X = unpack_vectors(X)
        check_row_limit(X, self.n_samples)
        return self.space.read(X, self.owner)

    def should_become_sparse(self, new_rows: Rows) -> bool:
        """Return whether the dense rows and the sparse `new_rows` should be stored sparse together.

        Without this, a dense first batch would densify all later ones. The check reads every row, so it runs only
        when the row count has doubled.
        """
        has_doubled = (self.n_samples + len(new_rows)).bit_length() > self.n_samples.bit_length()
        may_change = not self.index.is_sparse and self.space.scaling is None and self.space.takes_sparse
        if not (isinstance(new_rows, SparseRows) and has_doubled and may_change):
            return False
        return self.space.distance_kind != DistanceKind.PRECOMPUTED and is_mostly_zero(
            join_rows([self.get_rows(), new_rows])
        )

    def with_appended(self, rows: Rows, n_jobs: int | None) -> "TrainingSet":
        rows = self._conform_storage(rows)
        index = self.index.with_appended(self.space.transform(rows, False, n_jobs), n_jobs)
        return TrainingSet(self.space, index, self.raw and append_rows(self.raw, rows), self.names, self.owner)

    def prepare_like(self, previous: "TrainingSet") -> None:
        """Call `LocalIndex.prepare_like`. Other kinds of index have no caches."""
        if isinstance(self.index, LocalIndex) and isinstance(previous.index, LocalIndex):
            self.index.prepare_like(previous.index)

    def with_removed(self, indices: Integers) -> "TrainingSet":
        return TrainingSet(self.space, self.index.with_removed(indices), self.raw, self.names, self.owner)

    def get_active_indices(self) -> Integers:
        """The indices of the rows that have not been removed."""
        count, removed = self.index.n_samples, self.index.removed
        return removed.get_active_indices(0, count) if removed else np.arange(count, dtype=np.int64)

    def get_rows(self) -> Rows:
        """Return the raw rows that have not been removed."""
        rows = self.index.get_rows() if self.raw is None else self.raw.array
        return rows[self.get_active_indices()] if self.index.removed else rows

    def take(self, indices: Integers) -> Rows:
        return self.index.take(indices) if self.raw is None else self.raw.array[indices]

    def make_fused_query(self, request: Request) -> FusedQuery | None:
        """Return a compiled equivalent of `query` for a few unfiltered dense rows.

        There is none if the request or the space needs a step in Python, or if even one query is worth threads.
        """
        space, index, spec = self.space, self.index, request.spec
        if not (self._accepts_plain_rows and isinstance(index, LocalIndex)) or space.is_on_sphere:
            return None
        if not isinstance(spec, TopK):
            return None
        fetch_count = spec.k
        if request.all_ties:
            fetch_count = min(spec.k + max(MIN_TIE_PADDING, spec.k // 4), self.n_samples)
        cost_per_query, budget_per_query = index.estimate_query_costs(fetch_count)
        max_rows = 1 if request.all_ties else min(request.chunk_rows, self._chunk_rows)
        max_rows = min(max_rows, int(thread_policy.WORK_PER_THREAD / cost_per_query))
        if not max_rows:
            return None
        return FusedQuery(
            kernels=_native.kernels,
            searcher=index.searcher,
            transform=space.row_transform if space.has_transform else None,
            neighbors_class=Neighbors,
            max_rows=max_rows,
            feature_count=self.n_features,
            max_raw_value=space.max_value,
            max_value=MAX_MAGNITUDE,
            spec=spec,
            fetch_count=fetch_count,
            tie_factor=space.tie_factor if request.all_ties else 0.0,
            cost_per_query=cost_per_query,
            budget_per_query=budget_per_query,
            extra_budget=EXTRA_BUDGET + budget_per_query,
            search_over_budget=partial(index.search_fallback, spec=spec),
            reducer=request.reducer,
            row_reducer=request.row_reducer,
            to_distances=space.distances,
        )

    def query(self, X: ArrayLike, request: Request, where: RowFilter | None = None) -> Results:
        """The reducer's results for every row of X, from the rows that `where` allows."""
        spec = request.spec
        max_rows = min(request.chunk_rows, self._chunk_rows)
        if (queries := self._read_plain_rows(X, max_rows, spec.n_jobs)) is not None:
            if where is None and not request.is_ragged:
                return request.reducer(queries, self.index.search(queries, spec))  # type: ignore[arg-type]
            count = len(queries)
            _check_where(where, count)
            if where is not None and request.accepts_padding and type(spec) is TopK and not request.is_ragged:
                return request.reducer(queries, self.index.search(queries, spec.with_filter(where)))
            return self._query_chunks(count, [(slice(0, count), queries)], request, where, where)
        if X is None and request.all_ties and request.is_vote and where is None:
            X = HeldOut(self.get_active_indices(), self.get_rows())
            if (duplicate_groups := group_frequent_rows(self.space, X.rows, spec.n_jobs)) is not None:
                # Leaving out either of two rows with the same features and class leaves the same votes.
                assert request.payload is not None
                return self.query_with_duplicates(
                    X, find_first_equal(np.column_stack([duplicate_groups, request.payload[X.indices]])), request
                )
        X, row_filter = self._read_query_source(X, where)
        return self._query_chunks(
            len(X), self._read_chunks(X, spec.n_jobs, request.chunk_rows), request, row_filter, where
        )

    def query_with_duplicates(self, queries: HeldOut, positions: Integers, request: Request) -> Results:
        """The results for the queries at these positions. One that is listed many times is searched for once."""
        distinct, inverse = np.unique(positions, return_inverse=True)
        return tuple(result[inverse] for result in self.query(queries.take(distinct), request))

    def _query_chunks(
        self,
        n_queries: int,
        query_chunks: Chunks,
        request: Request,
        row_filter: RowFilter | None,
        where: RowFilter | None,
    ) -> Results:
        """`row_filter` is the whole filter, and `where` the part of it that the user asked for."""
        spec = request.spec if row_filter is None else request.spec.replace(row_filter=row_filter)
        may_lack_distances = self.space.may_lack_distances or (row_filter is not None and row_filter.is_selective)
        if request.is_ragged or (may_lack_distances and not request.accepts_padding):
            return self._query_by_count(n_queries, query_chunks, spec, request, where)

        def reduce_chunk(chunk: slice, queries: Rows) -> tuple[slice, Results]:
            chunk_spec = spec if len(queries) == n_queries else spec.select_queries(chunk)
            assert isinstance(chunk_spec, TopK)
            return chunk, request.reducer(queries, self.index.search(queries, chunk_spec))

        return assemble_results(n_queries, starmap(reduce_chunk, query_chunks))

    def _query_by_count(
        self, n_queries: int, query_chunks: Chunks, spec: TopK | WithinRadius, request: Request, where: RowFilter | None
    ) -> Results:
        """For queries whose numbers of neighbours differ. The reducer gets those that have equally many together."""
        ties = TieSearch(self.index, self.space, request.uses_queries)
        empty_positions: list[Integers] = []

        def search_groups(queries: Rows, spec: TopK | WithinRadius, start: int) -> Groups:
            if isinstance(spec, WithinRadius):
                return self._search_radius_groups(queries, spec, request.accepts_padding)
            if request.all_ties:
                return ties.search(queries, spec, start)
            return self.index.search(queries, spec.replace(payload=None)).group_by_count()

        def iterate_results() -> Iterator[tuple[Selection, Results]]:
            for chunk, queries in query_chunks:
                chunk_spec = spec if len(queries) == n_queries else spec.select_queries(chunk)
                for selection, neighbors in search_groups(queries, chunk_spec, chunk.start):
                    positions = chunk if isinstance(selection, slice) else chunk.start + selection
                    if neighbors.indices.shape[1]:
                        results = request.reducer(queries[selection], neighbors.with_payload(request.payload))
                        if where is not None and request.on_filtered:
                            request.on_filtered(results, neighbors, partial(self._find_allowed_rows, where, positions))
                        yield positions, results
                    else:
                        assert not isinstance(positions, slice)
                        empty_positions.append(positions)
                        yield positions, request.make_blank_results(queries[selection])

        results = assemble_results(n_queries, iterate_results()) or request.make_blank_results(
            np.empty((0, self.n_features))
        )
        for positions, representatives in ties.shared:
            for result in results:
                result[positions] = result[representatives]
        if empty_positions and request.on_empty:
            return request.on_empty(np.sort(np.hstack(empty_positions)), results)
        return results

    def _find_allowed_rows(self, where: RowFilter, positions: Selection, offset: int, needs_all: bool) -> Integers:
        position = positions.start + offset if isinstance(positions, slice) else positions[offset]
        return find_allowed_rows(
            self.index, where.select_queries(slice(position, position + 1)), None if needs_all else 64
        )

    def _search_radius_groups(self, queries: Rows, spec: WithinRadius, is_padded: bool) -> Groups:
        """The result size is unbounded, so each batch of queries is sized from the previous batch's result count."""
        start = 0
        size = chunks.compute_chunk_rows(self.n_samples)
        while start < len(queries):
            batch = slice(start, start + size)
            neighbors = self.index.search(queries[batch], spec.select_queries(batch))
            groups = (
                neighbors.group_by_similar_count() if is_padded and len(queries) > 1 else neighbors.group_by_count()
            )
            for group, group_neighbors in groups:
                yield start + group, group_neighbors
            start += size
            size = min(16 * size, chunks.compute_chunk_rows(2 * math.ceil(len(neighbors.indices) / size)))

    def query_radius(self, X: ArrayLike, spec: WithinRadius, where: RowFilter | None = None) -> RaggedNeighbors:
        """The neighbours of each row of X."""
        if where is None and type(spec.max_rdist) is float:
            queries = self._read_plain_rows(X, self._chunk_rows, spec.n_jobs)
            if queries is not None:
                return self.index.search(queries, spec)
        batches = [
            self.index.search(queries, chunk_spec) for queries, chunk_spec in self._read_with_radii(X, spec, where)
        ]
        if len(batches) == 1:
            return batches[0]
        return RaggedNeighbors(*map(np.concatenate, zip(*batches, strict=True)))

    def count_within(self, X: ArrayLike, spec: CountWithinRadius) -> Integers:
        return np.concatenate(
            [self.index.search(queries, chunk_spec) for queries, chunk_spec in self._read_with_radii(X, spec)]
        )

    def _read_with_radii(
        self, X: ArrayLike, spec: RadiusSpecT, where: RowFilter | None = None
    ) -> Iterator[tuple[Rows, RadiusSpecT]]:
        X, row_filter = self._read_query_source(X, where)
        if not isinstance(spec.max_rdist, float) and len(spec.max_rdist) != len(X):
            raise ValueError(f"radius has {len(spec.max_rdist)} values, and X has {format_count(len(X), 'row')}")
        spec = spec if row_filter is None else spec.replace(row_filter=row_filter)
        return ((queries, spec.select_queries(chunk)) for chunk, queries in self._read_chunks(X, spec.n_jobs))

    def _read_plain_rows(self, X: ArrayLike, max_rows: int, n_jobs: int | None) -> Rows | None:
        """Fast path of `_read_chunks` for one chunk of plain numbers. Return None for any other X."""
        if not self._accepts_plain_rows:
            return None
        space = self.space
        if type(X) is not np.ndarray and type(X) is not list:
            X = read_small_frame(X, self.names, max_rows)
        queries = _native.kernels.convert_plain_rows(X, max_rows, self.n_features, space.max_value)
        return space.transform(queries, True, n_jobs) if space.has_transform and queries is not None else queries

    def _read_query_source(self, X: ArrayLike, where: RowFilter | None) -> tuple[ArrayLike, RowFilter | None]:
        """The queries in a form that can be sliced, and their whole filter: held-out rows may not use themselves."""
        if X is None:
            X = HeldOut(self.get_active_indices(), self.get_rows())
        if type(X) is HeldOut:
            _check_where(where, len(X.rows))
            where, excluded = where or RowFilter(), X.indices if X.groups is None else X.groups[X.indices]
            return X.rows, RowFilter(where.mask, X.groups, excluded, where.conditions + X.conditions)
        X = frames.load_stream(X)
        if self.names:
            check_names(frames.get_column_names(X), self.names)
        X = as_sliceable(unpack_vectors(X), self.space.is_precomputed)
        _check_where(where, len(X))
        return X, where

    def _conform_storage(self, rows: Rows) -> Rows:
        """Dense or sparse, as the index is. Precomputed distances mean different things in each, and stay."""
        if self.space.is_precomputed:
            return rows
        return as_sparse(rows) if self.index.is_sparse else as_dense(rows)

    def _read_chunks(
        self, X: ArrayLike, n_jobs: int | None, max_rows: int = chunks.MAX_CHUNK_ROWS
    ) -> Iterator[tuple[slice, Rows]]:
        """Yield each chunk's slice of X, and its checked and transformed rows."""
        space, count = self.space, len(X)
        stays_sparse = type(X) is SparseRows and (self.index.is_sparse or space.is_precomputed)
        if stays_sparse and not space.metric.function:
            max_rows = min(max_rows, chunks.compute_chunk_rows(len(X.values) // max(1, count)))
        else:
            max_rows = min(max_rows, self._chunk_rows)
        for chunk in chunks.iterate_chunks(count, max_rows):
            rows = space.read(X if count <= max_rows else frames.slice_rows(X, chunk), self.owner, chunk.start)
            yield chunk, space.transform(self._conform_storage(rows), True, n_jobs, chunk.start)
