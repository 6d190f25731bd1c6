# The search among precomputed distances: each query is a row of a distance matrix, so only selection is needed.
# A dense row has a distance for every training row, and a sparse one only for those that it stores.
from libc.stdint cimport int32_t, int64_t, uint64_t

from core.block_sizes cimport MAX_OFFERS, SELECTED_PER_TASK
from core.collector cimport (
    Collector, collector_alloc, collector_filter_hits, collector_finish, collector_flush, collector_get_limit,
    collector_needs_flush, collector_offer, collector_start,
)
from core.enums cimport OFFER, SCANNED_STRIP
from core.heap cimport SortScratch, sort_scratch_alloc
from core.matrix cimport SparseRow, matrix_get_row, sparse_get_row
from core.request cimport Request
from runtime.team cimport Team, Worker, team_run, worker_count, worker_must_stop
from simd.vector cimport LANES, count_bits, count_groups, find_lowest_bit, lanes_le, lanes_read, lanes_splat, real


cdef struct SelectionJob:
    const Request* request
    Py_ssize_t task_size
    int32_t identity_indices[MAX_OFFERS]  # 0, 1, 2...


cdef inline void select_neighbors(
    const SelectionJob* job, Collector* collector, const real* rdists, const int32_t* columns, Py_ssize_t n_rdists,
    Worker* worker,
) noexcept nogil:
    """Offer the rdists that are within the limit. `columns` has their row indices, or is NULL for a dense query."""
    cdef const int32_t* indices
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t block_length, index
    cdef int64_t first_index
    cdef uint64_t hits
    while start < n_rdists:
        block_length = min(<Py_ssize_t>MAX_OFFERS, n_rdists - start)
        hits = 0
        for index in range(block_length // LANES):
            hits |= <uint64_t>lanes_le(
                lanes_read(rdists + start + index * LANES), lanes_splat(collector_get_limit(collector))
            ) << index * LANES
        for index in range(block_length // LANES * LANES, block_length):
            hits |= <uint64_t>(rdists[start + index] <= collector_get_limit(collector)) << index
        indices = <const int32_t*>job.identity_indices
        first_index = start
        if columns != NULL:
            indices = columns + start
            first_index = 0
        hits = collector_filter_hits(collector, hits, indices, first_index)
        worker_count(worker, OFFER, count_bits(hits))
        while hits:
            index = find_lowest_bit(hits)
            hits &= hits - 1
            # Adding 0.0 converts -0.0 to 0.0: sorting compares rdists by their bits, and requires a clear sign bit.
            collector_offer(collector, rdists[start + index] + 0.0, first_index + indices[index])
        if collector_needs_flush(collector):
            collector_flush(collector, worker)
        start += block_length
    worker_count(worker, SCANNED_STRIP, count_groups(LANES, n_rdists))


cdef inline void selection_alloc(
    Collector* collector, SortScratch* sort_scratch, char** arena, const Request* request
) noexcept nogil:
    sort_scratch[0] = sort_scratch_alloc(arena, request.k)
    collector_alloc(collector, arena, request, sort_scratch)


cdef inline void run_selection_task(void* context, Py_ssize_t task, Worker* worker) noexcept nogil:
    cdef const SelectionJob* job = <SelectionJob*>context
    cdef const Request* request = job.request
    cdef Py_ssize_t n_rdists = request.queries.n_features
    cdef Py_ssize_t query_index
    cdef char* arena = worker.scratch
    cdef SortScratch sort_scratch
    cdef Collector collector
    cdef SparseRow row
    selection_alloc(&collector, &sort_scratch, &arena, request)
    for query_index in range(task * job.task_size, min((task + 1) * job.task_size, request.queries.n_rows)):
        collector_start(&collector, query_index)
        if request.sparse_queries.starts != NULL:
            row = sparse_get_row(&request.sparse_queries, query_index)
            select_neighbors(job, &collector, row.values, row.columns, row.count, worker)
        elif request.queries.is_float64:
            select_neighbors(
                job, &collector, <const double*>matrix_get_row(&request.queries, query_index), NULL, n_rdists, worker
            )
        else:
            select_neighbors(
                job, &collector, <const float*>matrix_get_row(&request.queries, query_index), NULL, n_rdists, worker
            )
        collector_flush(&collector, worker)
        collector_finish(&collector, query_index, worker)
        worker.n_completed_queries += 1
        if worker_must_stop(worker):
            return


cdef inline int search_precomputed(Team* team, const Request* request) except -1:
    cdef SelectionJob job
    cdef char* scratch_size = NULL
    cdef SortScratch sort_scratch
    cdef Collector collector
    cdef int index
    job.request = request
    job.task_size = 1 + SELECTED_PER_TASK // request.queries.n_features
    for index in range(MAX_OFFERS):
        job.identity_indices[index] = index
    selection_alloc(&collector, &sort_scratch, &scratch_size, request)
    cdef Py_ssize_t n_tasks = count_groups(job.task_size, request.queries.n_rows)
    return team_run(team, run_selection_task, &job, n_tasks, <size_t>scratch_size)
