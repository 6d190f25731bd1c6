# Views of the rows of an array and of a sparse matrix.
from libc.stdint cimport int32_t, int64_t

from runtime.arena cimport CACHE_LINE
from simd.vector cimport prefetch


# A C-ordered array of float32 or float64 rows.
cdef struct Matrix:
    const char* data
    bint is_float64
    Py_ssize_t n_rows
    Py_ssize_t n_features


# Compressed sparse rows (CSR). Column indices ascend within each row.
cdef struct SparseMatrix:
    const double* values
    const int32_t* columns
    const int64_t* starts  # n_rows + 1 offsets into `values` and `columns`
    Py_ssize_t n_rows
    Py_ssize_t n_features


cdef struct SparseRow:
    const double* values
    const int32_t* columns
    Py_ssize_t count


cdef inline SparseRow sparse_get_row(const SparseMatrix* matrix, Py_ssize_t row) noexcept nogil:
    cdef int64_t start = matrix.starts[row]
    return SparseRow(matrix.values + start, matrix.columns + start, matrix.starts[row + 1] - start)


cdef inline Py_ssize_t sparse_get_max_row_length(const SparseMatrix* matrix) noexcept nogil:
    """Return the maximum number of stored values in a row."""
    cdef Py_ssize_t max_length = 0
    cdef Py_ssize_t row
    for row in range(matrix.n_rows):
        max_length = max(max_length, sparse_get_row(matrix, row).count)
    return max_length


cdef inline const char* matrix_get_row(const Matrix* matrix, Py_ssize_t row) noexcept nogil:
    return matrix.data + (row * matrix.n_features << (3 if matrix.is_float64 else 2))


cdef inline void matrix_prefetch(const Matrix* matrix, Py_ssize_t row) noexcept nogil:
    cdef const char* start = matrix_get_row(matrix, row)
    cdef Py_ssize_t row_bytes = matrix_get_row(matrix, row + 1) - start
    cdef Py_ssize_t line
    for line in range(min(row_bytes // CACHE_LINE + 1, 16)):
        prefetch(start + line * CACHE_LINE)
    prefetch(start + row_bytes - 1)


cdef inline void matrix_read(const Matrix* matrix, Py_ssize_t row, double* output) noexcept nogil:
    cdef const char* source = matrix_get_row(matrix, row)
    cdef Py_ssize_t n_features = matrix.n_features
    cdef Py_ssize_t feature
    cdef bint is_float64 = matrix.is_float64  # a local, so that the compiler unswitches and vectorises the loop
    for feature in range(n_features):
        output[feature] = (<const double*>source)[feature] if is_float64 else (<const float*>source)[feature]


cdef inline const double* matrix_as_doubles(const Matrix* matrix, Py_ssize_t row, double* scratch) noexcept nogil:
    """Return a row as float64: a pointer into a float64 matrix, or a converted copy in `scratch`."""
    if matrix.is_float64:
        return <const double*>matrix_get_row(matrix, row)
    matrix_read(matrix, row, scratch)
    return scratch
