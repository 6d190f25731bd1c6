# The search among listed rows, for selective filters. It computes the exact rdist of each row that passes the filter.
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t

from core.block_sizes cimport LISTING_BLOCK_ROWS, MIN_LISTED_SCREEN_FEATURES
from core.collector cimport (
    Collector, collector_alloc, collector_finish, collector_flush, collector_get_limit, collector_needs_flush,
    collector_offer, collector_start,
)
from core.enums cimport L1, L2
from core.heap cimport SortScratch, sort_scratch_alloc
from core.listing cimport Listing, ListingCursor, listing_has_next, listing_read_next, listing_start
from core.matrix cimport SparseRow, matrix_as_doubles, sparse_get_row
from core.metric cimport Metric
from core.request cimport Request
from distance.rdist cimport Scattered, bound_row_rdist, compute_rdists
from distance.sparse cimport compute_sparse_rdist
from distance.terms cimport L1Term, L2Term, has_l2_bounds
from runtime.arena cimport CACHE_LINE, arena_alloc
from runtime.team cimport Team, Worker, team_run, worker_add_work
from scan.segment_rows cimport SegmentRows
from simd.vector cimport LANES, count_groups, find_lowest_bit, lanes, lanes_le, lanes_splat, lanes_store, prefetch, real


cdef struct ListedJob:
    const Request* request
    const Listing* listing
    const SegmentRows* segments
    Py_ssize_t n_segments
    Py_ssize_t task_size


cdef struct ListedQuery:
    Collector collector
    SortScratch sort_scratch
    double* converted  # a buffer for converting a float32 query to float64
    const double* values
    Worker* worker


cdef inline void offer_row(ListedQuery* query, double rdist, int64_t index) noexcept nogil:
    collector_offer(&query.collector, rdist, index)
    if collector_needs_flush(&query.collector):
        collector_flush(&query.collector, query.worker)


cdef inline Py_ssize_t get_slot(const SegmentRows* segment, int64_t index) noexcept nogil:
    return index - segment.first_index if segment.slots == NULL else segment.slots[index - segment.first_index]


cdef inline void refine_listed_group(
    ListedQuery* query, const real** rows, const int64_t* indices, Py_ssize_t count
) noexcept nogil:
    """Compute the rdists of LANES rows, and offer the first `count`."""
    cdef double limit = collector_get_limit(&query.collector)
    cdef double rdists[LANES]
    cdef lanes exact_rdists = compute_rdists(
        <Scattered*>NULL, &query.collector.request.metric, <const real*>rows, query.values, limit
    )
    cdef unsigned hits = lanes_le(exact_rdists, lanes_splat(limit)) & ((1 << count) - 1)
    cdef int index
    lanes_store(rdists, exact_rdists)
    while hits:
        index = find_lowest_bit(hits)
        hits &= hits - 1
        offer_row(query, rdists[index], indices[index])


cdef inline bint is_beyond_limit(
    const Metric* metric, const real* row, const double* query, double limit
) noexcept nogil:
    if has_l2_bounds(metric.kind):
        return bound_row_rdist(<L2Term*>NULL, L2, row, query, metric.n_features) > limit
    return bound_row_rdist(<L1Term*>NULL, L1, row, query, metric.n_features) > limit


cdef inline void refine_dense_rows(
    const real* values, const SegmentRows* segment, ListedQuery* query, int64_t* indices, Py_ssize_t count
) noexcept nogil:
    """Refine rows in groups of LANES. Wide rows are first screened individually, and compacted in place."""
    cdef const Metric* metric = &query.collector.request.metric
    cdef Py_ssize_t n_features = metric.n_features
    cdef Py_ssize_t n_kept = 0
    cdef Py_ssize_t n_refined = 0
    cdef Py_ssize_t n_prefetched = 0
    cdef Py_ssize_t index, line
    cdef Py_ssize_t n_lines = min(16, count_groups(CACHE_LINE, n_features * sizeof(real)))
    cdef Py_ssize_t prefetch_distance = max(4, 32 // n_lines)
    cdef bint has_lower_bound = has_l2_bounds(metric.kind) or metric.kind == L1
    cdef bint is_screened = has_lower_bound and n_features >= MIN_LISTED_SCREEN_FEATURES
    cdef const real* rows[LISTING_BLOCK_ROWS + LANES]
    cdef double limit
    for index in range(count):
        rows[index] = values + get_slot(segment, indices[index]) * n_features
    index = 0
    while index < count:
        while n_prefetched < min(count, index + prefetch_distance + (0 if is_screened else LANES)):
            for line in range(n_lines):
                prefetch(<const char*>rows[n_prefetched] + line * CACHE_LINE)
            n_prefetched += 1
        if is_screened:
            limit = collector_get_limit(&query.collector)
            rows[n_kept] = rows[index]
            indices[n_kept] = indices[index]
            n_kept += limit == INFINITY or not is_beyond_limit(metric, rows[index], query.values, limit)
            index += 1
        else:
            n_kept = index = min(count, index + LANES)
        if n_kept - n_refined == LANES:
            refine_listed_group(query, rows + n_refined, indices + n_refined, LANES)
            n_refined = n_kept
    if n_kept > n_refined:
        for index in range(n_kept, n_refined + LANES):
            rows[index] = rows[n_refined]
        refine_listed_group(query, rows + n_refined, indices + n_refined, n_kept - n_refined)


cdef inline void refine_sparse_rows(
    const SegmentRows* segment, ListedQuery* query, const int64_t* indices, Py_ssize_t count
) noexcept nogil:
    cdef Collector* collector = &query.collector
    cdef SparseRow sparse_query = sparse_get_row(&collector.request.sparse_queries, collector.query)
    cdef SparseRow row
    cdef double rdist
    cdef Py_ssize_t index
    for index in range(count):
        row = sparse_get_row(&segment.sparse, get_slot(segment, indices[index]))
        rdist = compute_sparse_rdist(&collector.request.metric, &row, &sparse_query, collector_get_limit(collector))
        offer_row(query, rdist, indices[index])


cdef inline void refine_segment_rows(
    const SegmentRows* segment, ListedQuery* query, const int64_t* allowed_indices, Py_ssize_t count
) noexcept nogil:
    """Refine the rows of `allowed_indices` that belong to `segment`."""
    cdef int64_t segment_indices[LISTING_BLOCK_ROWS + 1]
    cdef Py_ssize_t n_segment_rows = 0
    cdef Py_ssize_t index
    for index in range(count):
        segment_indices[n_segment_rows] = allowed_indices[index]
        n_segment_rows += <uint64_t>(allowed_indices[index] - segment.first_index) < <uint64_t>segment.n_rows
    if not n_segment_rows:
        return
    if segment.values == NULL:
        refine_sparse_rows(segment, query, segment_indices, n_segment_rows)
    elif segment.is_float64:
        refine_dense_rows(<const double*>segment.values, segment, query, segment_indices, n_segment_rows)
    else:
        refine_dense_rows(<const float*>segment.values, segment, query, segment_indices, n_segment_rows)


cdef inline Py_ssize_t count_dense_features(const ListedJob* job) noexcept nogil:
    return 0 if job.segments.values == NULL else job.request.metric.n_features


cdef inline void allocate_listed_query(ListedQuery* query, char** arena, const ListedJob* job) noexcept nogil:
    query.sort_scratch = sort_scratch_alloc(arena, job.request.k)
    collector_alloc(&query.collector, arena, job.request, &query.sort_scratch)
    query.converted = <double*>arena_alloc(arena, count_dense_features(job) * sizeof(double))


cdef inline void run_listed_task(void* context, Py_ssize_t task, Worker* worker) noexcept nogil:
    cdef const ListedJob* job = <ListedJob*>context
    cdef const Request* request = job.request
    cdef int64_t allowed_indices[LISTING_BLOCK_ROWS + 1]
    cdef Py_ssize_t query_index, count, segment
    cdef char* arena = worker.scratch
    cdef ListingCursor cursor
    cdef ListedQuery query
    allocate_listed_query(&query, &arena, job)
    query.worker = worker
    for query_index in range(task * job.task_size, min((task + 1) * job.task_size, request.queries.n_rows)):
        collector_start(&query.collector, query_index)
        if count_dense_features(job):
            query.values = matrix_as_doubles(&request.queries, query_index, query.converted)
        listing_start(&cursor, job.listing, &request.row_filter, query_index)
        while listing_has_next(&cursor):
            count = listing_read_next(&cursor, allowed_indices)
            for segment in range(job.n_segments):
                refine_segment_rows(job.segments + segment, &query, allowed_indices, count)
            if worker_add_work(worker, 4 * LISTING_BLOCK_ROWS + count * (40 + count_dense_features(job))):
                return
        collector_flush(&query.collector, worker)
        collector_finish(&query.collector, query_index, worker)


cdef inline int search_listed(
    Team* team, const Request* request, const Listing* listing, const SegmentRows* segments, Py_ssize_t n_segments
) except -1:
    cdef Py_ssize_t n_queries = request.queries.n_rows
    cdef Py_ssize_t task_size = min(32, 1 + n_queries // (8 * team.threads))
    cdef ListedJob job = ListedJob(request, listing, segments, n_segments, task_size)
    cdef char* scratch_size = NULL
    cdef ListedQuery query
    allocate_listed_query(&query, &scratch_size, &job)
    return team_run(team, run_listed_task, &job, count_groups(job.task_size, n_queries), <size_t>scratch_size)
