# Divides a scan among threads. A task scans the rows for one block of queries.
#
# With too few queries to occupy the threads, a TOP_K search also divides the rows into sections.
# Each section's neighbours go to a separate table, and the tables are merged.
from core.block_sizes cimport MAX_BLOCK_ENTRIES
from core.heap cimport heap_get_capacity
from core.merge cimport merge_lists
from core.request cimport TOP_K, Request
from core.sort cimport pairs_free, pairs_new
from runtime.team cimport RUNNING, Task, Team, team_run
from simd.vector cimport count_groups


cdef struct Schedule:
    const Request* request  # has `is_partial` set if there are several sections
    Py_ssize_t block_size   # queries per task
    Py_ssize_t n_sections


# One task's part of the schedule.
cdef struct Assignment:
    Py_ssize_t first_query
    Py_ssize_t n_queries
    Py_ssize_t section
    Py_ssize_t first_table_row


cdef inline Schedule create_schedule(
    const Request* request, Py_ssize_t threads, Py_ssize_t n_rows, Py_ssize_t max_block_size, Py_ssize_t block_multiple
) noexcept nogil:
    """Divide the queries into equal blocks, equally many per thread. Large blocks round up to `block_multiple`."""
    cdef Py_ssize_t n_queries = request.queries.n_rows
    cdef Py_ssize_t n_sections = 1
    # With sections each row is read only once, but every section encodes each query and selects k neighbours.
    if request.collector == TOP_K and n_queries < 4 * block_multiple * threads:
        n_sections = max(1, min(threads, n_rows // (16 * (request.k + n_queries))))
    threads = count_groups(n_sections, threads)
    max_block_size = min(max_block_size, 1 + MAX_BLOCK_ENTRIES // heap_get_capacity(request.k))
    cdef Py_ssize_t n_blocks = count_groups(max_block_size * threads, n_queries) * threads
    cdef Py_ssize_t block_size = count_groups(n_blocks, n_queries)
    if block_size >= block_multiple:
        block_size = count_groups(block_multiple, block_size) * block_multiple
    return Schedule(request, block_size, n_sections)


cdef inline Assignment schedule_get_assignment(const Schedule* schedule, Py_ssize_t task) noexcept nogil:
    cdef Py_ssize_t section = task % schedule.n_sections
    cdef Py_ssize_t first_query = task // schedule.n_sections * schedule.block_size
    cdef Py_ssize_t n_queries = schedule.request.queries.n_rows
    cdef Py_ssize_t n_assigned = min(schedule.block_size, n_queries - first_query)
    return Assignment(first_query, n_assigned, section, section * n_queries + first_query)


cdef inline Py_ssize_t get_section_start(
    const Schedule* schedule, Py_ssize_t section, Py_ssize_t n_items
) noexcept nogil:
    """Return the index at which `section` starts among `n_items` items, and the previous section ends."""
    return n_items * section // schedule.n_sections


cdef inline int schedule_run(Team* team, Schedule* schedule, Task run_task, void* job, size_t scratch_size) except -1:
    """Run the tasks, and merge their sections. Tasks must read their request from `schedule`."""
    cdef const Request* request = schedule.request
    cdef Py_ssize_t n_tasks = count_groups(schedule.block_size, request.queries.n_rows) * schedule.n_sections
    if schedule.n_sections == 1:
        return team_run(team, run_task, job, n_tasks, scratch_size)

    cdef Request partial_request = request[0]
    partial_request.table = pairs_new(schedule.n_sections * request.queries.n_rows * request.k)
    if partial_request.table.rdists == NULL:
        raise MemoryError(f"cannot allocate the results of {schedule.n_sections} sections")
    partial_request.payload = NULL
    partial_request.is_partial = True
    schedule.request = &partial_request
    try:
        team_run(team, run_task, job, n_tasks, scratch_size)
        return merge_lists(team, request, partial_request.table, schedule.n_sections) if team.status == RUNNING else 0
    finally:
        schedule.request = request
        pairs_free(partial_request.table)
