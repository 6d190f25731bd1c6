# Merges neighbour lists from disjoint row sets, keeping each query's nearest k.
from core.block_sizes cimport MERGES_PER_TASK
from core.collector cimport (
    Collector, collector_alloc, collector_finish, collector_flush, collector_needs_flush, collector_offer,
    collector_start,
)
from core.enums cimport OFFER
from core.heap cimport SortScratch, sort_scratch_alloc
from core.request cimport NO_INDEX, Request
from core.sort cimport Pairs
from runtime.team cimport Team, Worker, team_run, worker_count, worker_must_stop
from simd.vector cimport count_groups


cdef struct MergeJob:
    const Request* request  # for the TOP_K collector
    Pairs lists             # [list][query][k], padded with NO_INDEX
    Py_ssize_t n_lists


cdef inline void merge_alloc(
    Collector* collector, char** arena, const Request* request, SortScratch* sort_scratch
) noexcept nogil:
    sort_scratch[0] = sort_scratch_alloc(arena, request.k)
    collector_alloc(collector, arena, request, sort_scratch)


cdef inline void run_merge_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const MergeJob* job = <MergeJob*>context
    cdef Py_ssize_t k = job.request.k
    cdef Py_ssize_t n_queries = job.request.queries.n_rows
    cdef Py_ssize_t query_index, list_index, start, entry
    cdef char* arena = worker.scratch
    cdef SortScratch sort_scratch
    cdef Collector collector
    merge_alloc(&collector, &arena, job.request, &sort_scratch)
    for query_index in range(task_index * MERGES_PER_TASK, min((task_index + 1) * MERGES_PER_TASK, n_queries)):
        collector_start(&collector, query_index)
        for list_index in range(job.n_lists):
            start = (list_index * n_queries + query_index) * k
            for entry in range(start, start + k):
                if job.lists.indices[entry] != NO_INDEX:
                    collector_offer(&collector, job.lists.rdists[entry], job.lists.indices[entry])
                if collector_needs_flush(&collector):
                    collector_flush(&collector, worker)
        collector_flush(&collector, worker)
        collector_finish(&collector, query_index, worker)
        worker_count(worker, OFFER, k * job.n_lists)
        worker.n_completed_queries += 1
        if worker_must_stop(worker):
            return


cdef inline int merge_lists(Team* team, const Request* request, Pairs lists, Py_ssize_t n_lists) except -1:
    cdef MergeJob job = MergeJob(request, lists, n_lists)
    cdef char* scratch_size = NULL
    cdef SortScratch sort_scratch
    cdef Collector collector
    merge_alloc(&collector, &scratch_size, request, &sort_scratch)
    cdef Py_ssize_t n_tasks = count_groups(MERGES_PER_TASK, request.queries.n_rows)
    return team_run(team, run_merge_task, &job, n_tasks, <size_t>scratch_size)
