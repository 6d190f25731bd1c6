# The search calls, which take and return arrays.
cimport numpy as cnp
from libc.math cimport INFINITY, isnan
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from bindings.arrays cimport (
    as_matrix, as_removed_rows, as_sparse_matrix, check_boolean_row_length, check_feature_count, get_array_data,
    get_vector_data, new_block, new_table, new_vector,
)
from core.block_sizes cimport RADIUS_BATCH
from core.enums cimport N_EVENTS, OFFER, PRECOMPUTED, DistanceKind
from core.listing cimport Listing
from core.matrix cimport sparse_get_max_row_length
from core.merge cimport merge_lists
from core.metric cimport Metric, make_metric
from core.request cimport COUNT, RADIUS, TOP_K, CollectorKind, RadiusResult, Request
from core.row_filter cimport RemovedRows
from core.sort cimport Pairs, pairs_copy, pairs_free, pairs_slice
from distance.terms cimport is_boolean
from knn_native._native.common cimport Engine
from runtime.team cimport RUNNING, Team, create_team
from scan.listed cimport search_listed
from scan.segment_rows cimport SegmentRows


cdef class Searcher:
    """Searches `engines`, all of one type, as the segments of one index with consecutive row indices.

    `prices` is the cost of each Event in approximate CPU cycles. The accumulated cost triggers the release of the GIL
    and the signal and budget checks, so at least one event of the engine must have a positive cost. `removed` is a
    bitset of the rows to exclude from every search.

    Every search takes `row_filter`, which is None or (mask, groups, excluded, conditions) as in core/row_filter.pxd,
    and `events`, which is None or an array that accumulates the count of each Event. With a `listing`, which is
    (rows or None,) as in core/listing.pxd, only the listed rows are measured.
    """

    cdef list buffers
    cdef tuple engines
    cdef Engine first_engine
    cdef char* segments  # one struct per engine, written by `Engine.write_segment`
    cdef Py_ssize_t n_segments, n_samples
    cdef RemovedRows removed
    cdef Metric metric
    cdef double event_costs[N_EVENTS]

    def __cinit__(self, tuple engines not None, DistanceKind distance_kind, double p, prices not None, removed=None):
        if not engines or engines[0] is None:
            raise ValueError("engines must contain at least one Engine")
        cdef Engine first = engines[0]
        cdef Engine engine
        self.buffers = [removed]
        self.engines = engines
        self.first_engine = first
        self.n_segments = len(engines)
        self.removed = as_removed_rows(removed)
        self.metric = make_metric(distance_kind, p, first.n_features)
        self.set_event_costs(prices)
        if isinstance(first, PrecomputedEngine) != (distance_kind == PRECOMPUTED):
            raise ValueError(f"{type(first).__name__} does not support distance_kind={<int>distance_kind}")
        self.segments = <char*>new_block(self.buffers, self.n_segments * first.segment_size)
        cdef char* segment = self.segments
        for engine in engines:
            if type(engine) is not type(first) or engine.n_features != first.n_features:
                raise ValueError("the engines are not alike: all must have the same type and n_features")
            engine.write_segment(segment, self.n_samples, &self.metric, first)
            segment += first.segment_size
            self.n_samples += engine.n_samples

    cdef int set_event_costs(self, prices) except -1:
        cdef const double* costs = <double*>get_vector_data(prices, cnp.NPY_FLOAT64, N_EVENTS, "prices")
        cdef int event
        for event in range(N_EVENTS):
            if not 0 <= costs[event] < INFINITY:
                raise ValueError(f"prices[{event}] must be finite and non-negative, got {costs[event]}")
            self.event_costs[event] = costs[event]
        return 0

    cdef FilterReader init_request(self, Request* request, CollectorKind collector, queries, row_filter, listing):
        """Set the fields of `request` that all collectors use. The result must be kept until the search ends."""
        cdef FilterReader reader = None
        memset(request, 0, sizeof(Request))
        request.collector = collector
        request.metric = self.metric
        if self.first_engine.is_sparse or (self.metric.kind == PRECOMPUTED and not cnp.PyArray_Check(queries)):
            request.sparse_queries = as_sparse_matrix(queries)
            request.queries.n_rows = request.sparse_queries.n_rows
            request.queries.n_features = request.sparse_queries.n_features
            if is_boolean(self.metric.kind):
                check_boolean_row_length(sparse_get_max_row_length(&request.sparse_queries))
        else:
            request.queries = as_matrix(queries)
        check_feature_count(request.queries.n_features, self.metric.n_features)
        if row_filter is not None:
            reader = FilterReader(row_filter, self.n_samples, request.queries.n_rows, listing is not None)
            request.row_filter = reader.row_filter
        request.row_filter.removed = self.removed
        return reader

    cdef int search_listing(self, Team* team, const Request* request, listing) except -1:
        cdef Listing listed = read_listing(listing[0], self.n_samples)
        cdef list temporaries = []
        cdef SegmentRows* segments = <SegmentRows*>new_block(temporaries, self.n_segments * sizeof(SegmentRows))
        cdef SegmentRows* segment = segments
        cdef int64_t first_index = 0
        cdef Engine engine
        if is_boolean(self.metric.kind) or self.metric.kind == PRECOMPUTED:
            raise ValueError(f"listing must be None for distance_kind={<int>self.metric.kind}")
        for engine in self.engines:
            segment.is_float64 = engine.is_float64
            segment.first_index = first_index
            segment.n_rows = engine.n_samples
            engine.locate_rows(segment)
            segment += 1
            first_index += engine.n_samples
        return search_listed(team, request, &listed, segments, self.n_segments)

    cdef bint run_request(self, Team* team, Request* request, queries, events, listing) except -1:
        """Run the search. Return False if it exceeded its budget."""
        team.event_costs = self.event_costs
        team.event_totals = <double*>get_vector_data(events, cnp.NPY_FLOAT64, N_EVENTS, "events")
        team.n_event_totals = 0 if events is None else N_EVENTS
        if events is not None and not cnp.PyArray_ISWRITEABLE(events):
            raise ValueError("events must be writeable")
        if request.queries.n_rows == 0:
            return True
        if listing is None:
            self.first_engine.search(team, request, queries, self.segments, self.n_segments)
        else:
            self.search_listing(team, request, listing)
        return team.status == RUNNING

    def find_nearest(
        self, queries, Py_ssize_t k, int threads, bint with_rdist=True, cnp.ndarray payload=None, row_filter=None,
        double budget_per_query=0, double extra_budget=INFINITY, events=None, listing=None,
        bint prunes_subtrees=False,
    ):
        """Return each query's k nearest rows as (rdists or None, indices), sorted by (rdist, index).

        With a float64 or int64 `payload`, payload[index] replaces each index. If fewer than k rows are allowed,
        rdists are padded with infinity, indices with -1 and payload values with 0.

        Return None if a thread's work exceeds `extra_budget` plus `budget_per_query` per completed query.
        `prunes_subtrees` costs a pass over the rows: see kdtree/key_bounds.pxd.
        """
        cdef Request request
        cdef Team team = create_team(threads)
        team.budget_per_query = budget_per_query
        team.extra_budget = extra_budget
        _reader = self.init_request(&request, TOP_K, queries, row_filter, listing)
        request.row_filter.prunes_subtrees = prunes_subtrees and request.row_filter.condition != NULL
        if not 0 < k <= self.n_samples:
            raise ValueError(f"k must be in [1, {self.n_samples}], got {k}")
        request.k = k
        cdef bint has_float_payload = payload is not None and cnp.PyArray_TYPE(payload) == cnp.NPY_FLOAT64
        cdef int dtype = cnp.NPY_FLOAT64 if has_float_payload else cnp.NPY_INT64
        rdists = None
        indices = new_table(request.queries.n_rows, k, dtype)
        request.table.indices = <int64_t*>cnp.PyArray_DATA(indices)
        if with_rdist:
            rdists = new_table(request.queries.n_rows, k, cnp.NPY_FLOAT64)
            request.table.rdists = <double*>cnp.PyArray_DATA(rdists)
        if payload is not None:
            request.payload = <int64_t*>get_array_data(payload, dtype, 1)
            if len(payload) < self.n_samples:
                raise ValueError(f"payload needs at least {self.n_samples} values, got {len(payload)}")
        if not self.run_request(&team, &request, queries, events, listing):
            return None
        return rdists, indices

    def find_within(self, queries, max_rdist, int threads, row_filter=None, events=None, listing=None):
        """Return (rdists, indices, counts) of the rows with rdist <= `max_rdist`, a scalar or one value per query.

        The queries' results are concatenated, and each is sorted by (rdist, index).
        """
        return self.search_radius(RADIUS, queries, max_rdist, threads, row_filter, events, listing)

    def count_within(self, queries, max_rdist, int threads, row_filter=None, events=None, listing=None):
        """Return the counts of `find_within`, without allocating memory for the rows."""
        return self.search_radius(COUNT, queries, max_rdist, threads, row_filter, events, listing)

    cdef search_radius(self, CollectorKind collector, queries, max_rdist, int threads, row_filter, events, listing):
        cdef Request request
        cdef Team team = create_team(threads)
        _reader = self.init_request(&request, collector, queries, row_filter, listing)
        cdef Py_ssize_t n_queries = request.queries.n_rows
        cdef Py_ssize_t query_index
        cdef double single_limit
        if n_queries == 1 and type(max_rdist) is float and not isnan(<double>max_rdist):
            single_limit = max_rdist
            request.max_rdist = &single_limit
        else:
            max_rdist = broadcast_limits(max_rdist, n_queries)
            request.max_rdist = <double*>cnp.PyArray_DATA(max_rdist)
        request.k = RADIUS_BATCH
        cdef RadiusResult single_result = RadiusResult(Pairs(NULL, NULL), 0, 0)
        cdef RadiusResult* results = &single_result
        if n_queries > 1:
            results = <RadiusResult*>calloc(n_queries, sizeof(RadiusResult))
        if results == NULL:
            raise MemoryError(f"cannot allocate the results of {n_queries} queries")
        request.radius_results = results
        try:
            self.run_request(&team, &request, queries, events, listing)
            if collector == RADIUS:
                return concatenate_results(results, n_queries)
            return gather_result_counts(results, n_queries)
        finally:
            for query_index in range(n_queries):
                pairs_free(results[query_index].pairs)
            if n_queries > 1:
                free(results)


cdef cnp.ndarray broadcast_limits(max_rdist, Py_ssize_t n_queries):
    cdef Py_ssize_t query_index
    cdef double limit
    if not cnp.PyArray_Check(max_rdist):
        limit = max_rdist
        max_rdist = new_vector(n_queries, cnp.NPY_FLOAT64)
        for query_index in range(n_queries):
            (<double*>cnp.PyArray_DATA(max_rdist))[query_index] = limit
    cdef const double* limits = <double*>get_vector_data(max_rdist, cnp.NPY_FLOAT64, n_queries, "max_rdist")
    for query_index in range(n_queries):
        if isnan(limits[query_index]):
            raise ValueError("max_rdist must not be NaN")
    return max_rdist


cdef cnp.ndarray gather_result_counts(const RadiusResult* results, Py_ssize_t n_queries):
    cdef cnp.ndarray counts = new_vector(n_queries, cnp.NPY_INT64)
    cdef Py_ssize_t query_index
    for query_index in range(n_queries):
        (<int64_t*>cnp.PyArray_DATA(counts))[query_index] = results[query_index].count
    return counts


cdef tuple concatenate_results(const RadiusResult* results, Py_ssize_t n_queries):
    cdef Py_ssize_t query_index
    cdef Py_ssize_t total_count = 0
    for query_index in range(n_queries):
        total_count += results[query_index].count
    rdists = new_vector(total_count, cnp.NPY_FLOAT64)
    indices = new_vector(total_count, cnp.NPY_INT64)
    cdef Pairs output = Pairs(<double*>cnp.PyArray_DATA(rdists), <int64_t*>cnp.PyArray_DATA(indices))
    for query_index in range(n_queries):
        if results[query_index].count:
            pairs_copy(results[query_index].pairs, output, results[query_index].count)
            output = pairs_slice(output, results[query_index].count)
    return rdists, indices, gather_result_counts(results, n_queries)


def merge_neighbors(cnp.ndarray rdists, cnp.ndarray indices, int threads):
    """Merge [list][query][k] neighbours into each query's best k by (rdist, index). An index of -1 is padding."""
    cdef Pairs lists = Pairs(
        <double*>get_array_data(rdists, cnp.NPY_FLOAT64, 3), <int64_t*>get_array_data(indices, cnp.NPY_INT64, 3)
    )
    if not cnp.PyArray_SAMESHAPE(rdists, indices) or rdists.shape[2] == 0:
        raise ValueError("rdists and indices must have the same shape, with k >= 1")
    cdef double event_costs[N_EVENTS]
    memset(event_costs, 0, sizeof(event_costs))
    event_costs[<int>OFFER] = 30  # a merge has no budget, so this only schedules the GIL release and signal checks
    cdef Team team = create_team(threads)
    team.event_costs = event_costs
    cdef Request request
    memset(&request, 0, sizeof(Request))
    request.collector = TOP_K
    request.queries.n_rows = rdists.shape[1]
    request.k = rdists.shape[2]
    best_rdists = new_table(request.queries.n_rows, request.k, cnp.NPY_FLOAT64)
    best_indices = new_table(request.queries.n_rows, request.k, cnp.NPY_INT64)
    request.table = Pairs(<double*>cnp.PyArray_DATA(best_rdists), <int64_t*>cnp.PyArray_DATA(best_indices))
    merge_lists(&team, &request, lists, rdists.shape[0])
    return best_rdists, best_indices
