# Declarations of the Python, OpenMP and operating-system functions that the runtime calls.
from cpython.pystate cimport PyThreadState


cdef extern from "Python.h" nogil:
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state)
    int check_signals "PyErr_CheckSignals"()

    ctypedef void* Lock "PyThread_type_lock"
    Lock lock_new "PyThread_allocate_lock"()
    void lock_free "PyThread_free_lock"(Lock lock)
    int lock_acquire "PyThread_acquire_lock_timed"(Lock lock, long long timeout_microseconds, int interruptible)
    void lock_release "PyThread_release_lock"(Lock lock)
    unsigned long start_thread "PyThread_start_new_thread"(void (*run)(void*) noexcept nogil, void* argument)
    unsigned long PYTHREAD_INVALID_THREAD_ID


cdef extern from "runtime/system.h" nogil:
    enum:
        HAS_OPENMP
        RED_ZONE
    void poison_memory(char* start, size_t size)
    int omp_get_max_threads()
    int omp_get_num_procs()
    long atomic_increment(long* value)
    bint can_start_threads(int count)
    long atomic_swap(long* value, long desired)
    bint atomic_compare_swap(long* value, long expected, long desired)
    long atomic_read(long* value)
    void spin_pause()
    void register_fork_handler(void (*child_handler)() noexcept nogil)

    ctypedef struct fenv_t:
        pass
    int fegetenv(fenv_t* mode)
    int fesetenv(const fenv_t* mode)
    int set_default_float_mode()
    bint is_float_mode_default()
