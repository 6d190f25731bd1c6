# The parallel loop: runs a job's tasks on the calling thread, and on helper threads if `threads` > 1.
#
# Each thread accumulates its work, in approximate CPU cycles. The total determines when to release the GIL, when
# to check for signals, and when to abort a search that exceeds its budget. A search counts events with
# `worker_count`, and its work is the sum of the counts times `event_costs`. Jobs without a budget, such as
# building an engine, pass an estimate to `worker_add_work`.
from cpython.exc cimport PyErr_Occurred
from cpython.pystate cimport PyThreadState
from cpython.time cimport monotonic
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from knn_native._native.pool cimport pool_await_helper, pool_begin_job, pool_end_job
from runtime.arena cimport CACHE_LINE, round_up_to_cache_line
from runtime.system cimport (
    PyEval_RestoreThread, PyEval_SaveThread, atomic_compare_swap, atomic_increment, atomic_read, atomic_swap,
    check_signals,
)


cdef enum:
    # Reacquiring the GIL can take milliseconds, so a call that takes microseconds does not release it.
    WORK_HOLDING_GIL = 40_000
    WORK_BETWEEN_CHECKS = 200_000
    SIGNAL_INTERVAL_MICROSECONDS = 100_000
    MAX_EVENTS = 16  # the number of event types that a job can count


cdef enum JobStatus:
    RUNNING, INTERRUPTED, OUT_OF_MEMORY, OVER_BUDGET


cdef struct Team:
    int threads
    double budget_per_query    # work allowed per completed query
    double extra_budget        # additional work allowed per thread
    const double* event_costs  # NULL for a job that counts no events
    double* event_totals       # the threads' counts are added to the first `n_event_totals` elements
    int n_event_totals
    long status
    PyThreadState* saved_thread_state  # not NULL while the caller has released the GIL
    double next_signal_time            # when the caller next checks for signals


cdef struct Worker:
    Team* team
    char* scratch
    const double* event_costs
    double work
    double n_completed_queries       # completed queries, including fractions
    double next_check_work  # the value of `work` at which to call `worker_check`
    bint is_caller
    int64_t event_counts[MAX_EVENTS]


ctypedef void (*Task)(void* job, Py_ssize_t task, Worker* worker) noexcept nogil


cdef inline Team create_team(int thread_count) noexcept nogil:
    """Return a team with an unlimited budget and no event costs."""
    return Team(
        threads=max(1, thread_count), budget_per_query=0, extra_budget=INFINITY, event_costs=NULL, event_totals=NULL,
        n_event_totals=0, status=RUNNING, saved_thread_state=NULL, next_signal_time=0,
    )


cdef inline void team_release_gil(Team* team) noexcept nogil:
    team.saved_thread_state = PyEval_SaveThread()
    team.next_signal_time = monotonic() + SIGNAL_INTERVAL_MICROSECONDS * 1e-6


cdef inline void team_check_signals(Team* team) noexcept nogil:
    """Run pending signal handlers on the calling thread. Python runs them only if that is the main thread."""
    if atomic_read(&team.status) == RUNNING and monotonic() > team.next_signal_time:
        PyEval_RestoreThread(team.saved_thread_state)
        if check_signals():
            atomic_swap(&team.status, INTERRUPTED)
        team_release_gil(team)


cdef inline bint worker_check(Worker* worker) noexcept nogil:
    """Check the budget, release the GIL and check for signals. Return whether the job must stop."""
    cdef Team* team = worker.team
    if worker.work > team.extra_budget + team.budget_per_query * worker.n_completed_queries:
        atomic_compare_swap(&team.status, RUNNING, OVER_BUDGET)
    if worker.is_caller and team.saved_thread_state == NULL:
        team_release_gil(team)
    elif worker.is_caller:
        team_check_signals(team)
    if atomic_read(&team.status) != RUNNING:
        return True
    worker.next_check_work = worker.work + WORK_BETWEEN_CHECKS
    return False


cdef inline bint worker_must_stop(Worker* worker) noexcept nogil:
    """Return whether the task must return early. Once true, it stays true. The common case is one comparison."""
    return worker.work > worker.next_check_work and worker_check(worker)


cdef inline void worker_count(Worker* worker, int event, Py_ssize_t count) noexcept nogil:
    worker.event_counts[event] += count
    worker.work += count * worker.event_costs[event]


cdef inline bint worker_add_work(Worker* worker, double work) noexcept nogil:
    """Add `work` to the worker's total, and return `worker_must_stop`."""
    worker.work += work
    return worker_must_stop(worker)


cdef inline void worker_report_out_of_memory(Worker* worker) noexcept nogil:
    """Stop the job, and make `team_run` raise MemoryError."""
    atomic_swap(&worker.team.status, OUT_OF_MEMORY)
    worker.next_check_work = -1


cdef struct TaskQueue:
    Task run_task
    void* job
    Py_ssize_t n_tasks
    long n_claimed
    char* workers
    size_t worker_pitch


cdef inline void queue_drain(void* context, int thread_index) noexcept nogil:
    cdef TaskQueue* queue = <TaskQueue*>context
    cdef Worker* worker = <Worker*>(queue.workers + thread_index * queue.worker_pitch)
    cdef Py_ssize_t task = atomic_increment(&queue.n_claimed) - 1
    while task < queue.n_tasks and atomic_read(&worker.team.status) == RUNNING:
        queue.run_task(queue.job, task, worker)
        task = atomic_increment(&queue.n_claimed) - 1


cdef inline int team_run(Team* team, Task run_task, void* job, Py_ssize_t n_tasks, size_t scratch_size) except -1:
    """Call `run_task` once per task, with `scratch_size` bytes per thread. The caller must hold the GIL."""
    cdef int event, thread_index
    cdef int thread_count = <int>max(1, min(<Py_ssize_t>team.threads, n_tasks))
    cdef size_t worker_pitch = round_up_to_cache_line(sizeof(Worker)) + round_up_to_cache_line(scratch_size)
    cdef char* allocation = <char*>malloc(thread_count * worker_pitch + CACHE_LINE)
    if allocation == NULL:
        raise MemoryError(f"cannot allocate {scratch_size} bytes of scratch memory for each of {thread_count} threads")
    cdef char* workers = <char*>round_up_to_cache_line(<size_t>allocation)
    cdef TaskQueue queue = TaskQueue(run_task, job, n_tasks, 0, workers, worker_pitch)
    cdef Worker* worker
    for thread_index in range(thread_count):
        worker = <Worker*>memset(workers + thread_index * worker_pitch, 0, sizeof(Worker))
        worker.team = team
        worker.event_costs = team.event_costs
        worker.is_caller = thread_index == 0
        worker.scratch = <char*>worker + round_up_to_cache_line(sizeof(Worker))
        worker.next_check_work = WORK_HOLDING_GIL

    if thread_count > 1 and pool_begin_job(thread_count - 1, queue_drain, &queue):
        team_release_gil(team)
        queue_drain(&queue, 0)
        for thread_index in range(1, thread_count):
            while not pool_await_helper(thread_index, SIGNAL_INTERVAL_MICROSECONDS // 4):
                team_check_signals(team)
        pool_end_job()
    else:
        queue_drain(&queue, 0)
    if team.saved_thread_state != NULL:
        PyEval_RestoreThread(team.saved_thread_state)
        team.saved_thread_state = NULL

    for thread_index in range(thread_count):
        worker = <Worker*>(workers + thread_index * worker_pitch)
        for event in range(team.n_event_totals):
            team.event_totals[event] += worker.event_counts[event]
    free(allocation)
    if PyErr_Occurred() != NULL:  # raised by a signal handler
        return -1
    if team.status == OUT_OF_MEMORY:
        raise MemoryError("cannot allocate memory for the search results")
    return 0
