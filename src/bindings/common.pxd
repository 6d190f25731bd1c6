# The C interface of common.pyx. Cimport it as knn_native._native.common.
# It crosses module boundaries, so no struct in it may depend on the instruction set.
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from core.matrix cimport Matrix
from core.metric cimport Metric
from core.request cimport Request
from runtime.team cimport Team
from scan.segment_rows cimport SegmentRows


cdef class Engine:
    cdef list buffers  # owns the memory that the engine's structs point to
    cdef dict blocks   # the parts of that memory that a saved index holds, as uint8 arrays by name
    cdef dict cache    # a dict, because `setdefault` is atomic
    cdef readonly Py_ssize_t n_samples, n_features
    cdef bint is_float64
    cdef bint is_sparse
    cdef const int32_t* indices  # the row index in each slot, or -1
    cdef Py_ssize_t n_slots
    cdef size_t segment_size     # the size of the struct that `write_segment` writes

    cdef int set_shape(self, Py_ssize_t n_samples, Py_ssize_t n_features) except -1
    cdef Matrix init_dense(self, cnp.ndarray rows) except *
    cdef size_t get_row_bytes(self) noexcept nogil
    cdef void* allocate_block(self, str name, size_t size) except NULL
    cdef void* adopt_block(self, saved, str name, size_t size) except NULL
    cdef void* acquire_block(self, saved, str name, size_t size) except NULL
    cdef int adopt_slots(self, saved) except -1
    cdef void copy_row(self, Py_ssize_t slot, char* output) noexcept nogil
    cdef void copy_from_strips(self, const void* strips, Py_ssize_t slot, char* output) noexcept nogil
    cdef void copy_rows(self, char* output) noexcept nogil
    cdef cnp.ndarray allocate_rows(self, Py_ssize_t n_rows)
    cdef cnp.ndarray allocate_aligned_rows(self)
    cdef cnp.ndarray compute_slots(self)
    cdef cnp.ndarray get_slots(self)
    cdef cnp.ndarray get_row_major_copy(self)
    cdef int locate_rows(self, SegmentRows* segment) except -1
    cdef int write_segment(self, void* segment, int64_t first_index, const Metric* metric, Engine first) except -1
    cdef int search(self, Team* team, Request* request, queries, const void* segments, Py_ssize_t n_segments) except -1


cpdef cnp.ndarray convert_lists(rows)
