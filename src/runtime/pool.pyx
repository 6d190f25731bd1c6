# The extension knn_native._native.pool: the helper threads that run a job together with the calling thread.
# All kernel modules share this one pool and its fork handler. No other module links to OpenMP.
#
# The helpers are an OpenMP team, opened by a manager thread and never by a caller. The OpenMP runtime may be shared
# with other libraries, and keeps a set of threads for each thread that opens a team. With a manager thread, a forked
# child never waits for its parent's threads, no OpenMP setting has to change for other libraries, and the caller can
# poll for signals. Helpers sleep between jobs, and exit after at most 2 * IDLE_MICROSECONDS without one.
#
# A build without OpenMP, as on macOS, starts the helpers through Python's thread API.
from cpython.time cimport monotonic
from cython.parallel cimport prange
from libc.stdlib cimport calloc, free

from runtime.system cimport (
    HAS_OPENMP, PYTHREAD_INVALID_THREAD_ID, Lock, atomic_compare_swap, atomic_increment, atomic_read, atomic_swap,
    can_start_threads, lock_acquire, lock_free, lock_new, lock_release, omp_get_max_threads, omp_get_num_procs,
    register_fork_handler, spin_pause, start_thread,
)


cdef enum:
    NO_TIMEOUT = -1
    SPIN_MICROSECONDS = 50  # about the latency of waking a sleeping thread
    IDLE_MICROSECONDS = 250_000


cdef enum HelperState:
    SPINNING, SLEEPING, ASSIGNED, WORKING, AWAITED, TERMINATED


cdef enum PoolState:
    IN_USE, RECENTLY_USED, UNUSED, CLOSED


# The locks are binary semaphores: each is created locked, and one thread releases it to wake another.
cdef struct Helper:
    long state
    Lock wakeup      # released once each time that the helper is SLEEPING
    Lock finished    # released once each time that the helper is AWAITED
    bint is_awaited  # accessed only by the caller; stays set after `state` changes
    char padding[64]


cdef struct Pool:
    long state
    long n_references  # the process, the manager thread, and any helpers outside an OpenMP team
    long n_released    # the pool is freed when this reaches `n_references`
    long last_thread_index  # a helper outside an OpenMP team increments this to get its index
    int size
    bint is_new
    bint has_threads
    Lock opened
    Lock closed
    Job job
    void* context
    Helper* helpers


cdef Pool* current_pool = NULL
cdef long is_pool_busy = False  # whether a caller is using `current_pool`


cdef bint spin_while_equal(long* state, long value) noexcept nogil:
    """Spin for up to SPIN_MICROSECONDS while `state` equals `value`. Return whether it changed."""
    cdef double deadline = monotonic() + SPIN_MICROSECONDS * 1e-6
    while atomic_read(state) == value:
        if monotonic() > deadline:
            return False
        spin_pause()
    return True


cdef void helper_run_jobs(Pool* pool, int thread_index) noexcept nogil:
    cdef Helper* helper = pool.helpers + thread_index - 1
    while atomic_read(&helper.state) != TERMINATED:
        if atomic_compare_swap(&helper.state, ASSIGNED, WORKING):
            pool.job(pool.context, thread_index)
            if atomic_swap(&helper.state, SPINNING) == AWAITED:
                lock_release(helper.finished)
        elif not spin_while_equal(&helper.state, SPINNING) and atomic_compare_swap(&helper.state, SPINNING, SLEEPING):
            lock_acquire(helper.wakeup, NO_TIMEOUT, False)


cdef void helper_set_state(Helper* helper, HelperState state) noexcept nogil:
    if atomic_swap(&helper.state, state) == SLEEPING:
        lock_release(helper.wakeup)


cdef bint semaphore_init(Lock* lock) noexcept nogil:
    lock[0] = lock_new()
    return lock[0] != NULL and lock_acquire(lock[0], NO_TIMEOUT, False)


cdef void semaphore_free(Lock lock) noexcept nogil:
    if lock != NULL:
        lock_free(lock)


cdef void pool_free(Pool* pool) noexcept nogil:
    cdef int index
    for index in range(pool.size):
        semaphore_free(pool.helpers[index].wakeup)
        semaphore_free(pool.helpers[index].finished)
    semaphore_free(pool.opened)
    semaphore_free(pool.closed)
    free(pool)


cdef void pool_release_reference(Pool* pool) noexcept nogil:
    cdef long n_references = pool.n_references  # read first: after the increment, another thread may free the pool
    if atomic_increment(&pool.n_released) == n_references:
        pool_free(pool)


cdef void pool_close_when_idle(Pool* pool) noexcept nogil:
    cdef int index
    lock_release(pool.opened)
    while not lock_acquire(pool.closed, IDLE_MICROSECONDS, False):
        if atomic_compare_swap(&pool.state, UNUSED, CLOSED):
            break
        atomic_compare_swap(&pool.state, RECENTLY_USED, UNUSED)
    for index in range(pool.size):
        helper_set_state(pool.helpers + index, TERMINATED)


cdef void run_python_helper(void* context) noexcept nogil:
    cdef Pool* pool = <Pool*>context
    helper_run_jobs(pool, <int>atomic_increment(&pool.last_thread_index))
    pool_release_reference(pool)


cdef void manage_python_threads(void* context) noexcept nogil:
    """Run the manager thread without OpenMP. If a helper fails to start, the other threads run its tasks."""
    cdef Pool* pool = <Pool*>context
    cdef int _index
    for _index in range(pool.size):
        if start_thread(run_python_helper, pool) == PYTHREAD_INVALID_THREAD_ID:
            pool_release_reference(pool)
        else:
            pool.has_threads = True
    pool_close_when_idle(pool)
    pool_release_reference(pool)


cdef void manage_openmp_team(void* context) noexcept nogil:
    """Run the manager thread with OpenMP. It runs no tasks, because OpenMP may have pinned it to the caller's CPU."""
    cdef Pool* pool = <Pool*>context
    cdef int thread_index
    cdef int thread_count = 1 + pool.size
    pool.has_threads = can_start_threads(pool.size)  # libgomp terminates the process if a thread fails to start
    if pool.has_threads:
        for thread_index in prange(thread_count, schedule="static", chunksize=1, num_threads=thread_count):
            if thread_index == 0:
                pool_close_when_idle(pool)
            else:
                helper_run_jobs(pool, thread_index)
    else:
        pool_close_when_idle(pool)
    pool_release_reference(pool)


cdef bint pool_init_semaphores(Pool* pool) noexcept nogil:
    cdef int index
    for index in range(pool.size):
        if not (semaphore_init(&pool.helpers[index].wakeup) and semaphore_init(&pool.helpers[index].finished)):
            return False
    return semaphore_init(&pool.opened) and semaphore_init(&pool.closed)


cdef Pool* pool_new(int size) noexcept nogil:
    cdef Pool* pool = <Pool*>calloc(1, sizeof(Pool) + size * sizeof(Helper))
    if pool == NULL:
        return NULL
    pool.size = size
    pool.is_new = True
    pool.helpers = <Helper*>(pool + 1)
    pool.n_references = 2 if HAS_OPENMP else 2 + size
    if pool_init_semaphores(pool):
        if start_thread(manage_openmp_team if HAS_OPENMP else manage_python_threads, pool) != (
            PYTHREAD_INVALID_THREAD_ID
        ):
            return pool
    pool_free(pool)
    return NULL


cdef void pool_discard() noexcept nogil:
    global current_pool
    lock_release(current_pool.closed)
    pool_release_reference(current_pool)
    current_pool = NULL


cdef bint pool_begin_job(int n_helpers, Job job, void* context) noexcept nogil:
    """Assign `job` to helpers 1 to `n_helpers`. Return False if the pool is busy or cannot be created."""
    global current_pool
    cdef int index
    if atomic_swap(&is_pool_busy, True):
        return False
    if current_pool != NULL and (atomic_swap(&current_pool.state, IN_USE) == CLOSED or current_pool.size < n_helpers):
        pool_discard()
    if current_pool == NULL:
        current_pool = pool_new(n_helpers)
    if current_pool == NULL:
        atomic_swap(&is_pool_busy, False)
        return False
    current_pool.job = job
    current_pool.context = context
    for index in range(n_helpers):
        helper_set_state(current_pool.helpers + index, ASSIGNED)
    return True


cdef bint pool_await_helper(int thread_index, long long timeout_microseconds) noexcept nogil:
    """Return whether the helper finished the job within the timeout. A helper that has not started is unassigned."""
    cdef Helper* helper = current_pool.helpers + thread_index - 1
    if atomic_compare_swap(&helper.state, ASSIGNED, SPINNING):
        return True
    if not helper.is_awaited:
        if spin_while_equal(&helper.state, WORKING) or not atomic_compare_swap(&helper.state, WORKING, AWAITED):
            return True
    helper.is_awaited = not lock_acquire(helper.finished, timeout_microseconds, False)
    return not helper.is_awaited


cdef void pool_end_job() noexcept nogil:
    """Release the pool. `pool_await_helper` must have returned True for every assigned helper."""
    # Wait for a new pool to open, or the caller could consume the resources that `can_start_threads` found available.
    if current_pool.is_new:
        lock_acquire(current_pool.opened, NO_TIMEOUT, False)
        current_pool.is_new = False
    if current_pool.has_threads:
        atomic_swap(&current_pool.state, RECENTLY_USED)
    else:
        pool_discard()
    atomic_swap(&is_pool_busy, False)


cdef void pool_reset_after_fork() noexcept nogil:
    """Drop the pool, because a forked child inherits none of its threads."""
    global current_pool, is_pool_busy
    is_pool_busy = False
    current_pool = NULL


register_fork_handler(pool_reset_after_fork)

OPENMP = bool(HAS_OPENMP)


def get_openmp_thread_count():
    """Return OpenMP's default thread count, which follows OMP_NUM_THREADS and threadpoolctl."""
    return omp_get_max_threads()


def get_openmp_cpu_count():
    """Return the number of CPUs in the process's affinity mask, even if OpenMP has pinned the calling thread."""
    return omp_get_num_procs()
