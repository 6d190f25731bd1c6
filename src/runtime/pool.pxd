# The C interface of pool.pyx. Cimport it as knn_native._native.pool.

ctypedef void (*Job)(void* context, int thread_index) noexcept nogil

cdef bint pool_begin_job(int n_helpers, Job job, void* context) noexcept nogil
cdef bint pool_await_helper(int thread_index, long long timeout_microseconds) noexcept nogil
cdef void pool_end_job() noexcept nogil
