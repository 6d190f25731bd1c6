# Random access to the rows of one segment, for the search among listed rows.
from libc.stdint cimport int64_t, uint32_t

from core.matrix cimport SparseMatrix


cdef struct SegmentRows:
    const void* values     # [slot][feature]; NULL if the rows are sparse
    bint is_float64
    SparseMatrix sparse
    const uint32_t* slots  # each row's slot; NULL if the slot equals the row index
    int64_t first_index
    Py_ssize_t n_rows
