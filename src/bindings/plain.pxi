# The fast path for arrays and lists of built-in numbers. The Python layer converts or rejects all other input.
cimport numpy as cnp
from libc.math cimport fabs

from bindings.arrays cimport as_matrix, is_list_or_tuple
from core.matrix cimport Matrix
from knn_native._native.common cimport convert_lists
from simd.vector cimport LANES, lanes, lanes_abs, lanes_le, lanes_read, lanes_splat, prefetch, real


cdef bint is_array_bounded(const real* values, Py_ssize_t n_values, double max_magnitude) noexcept nogil:
    cdef lanes limit = lanes_splat(max_magnitude)
    cdef unsigned bounded_lanes = 0xFF
    cdef Py_ssize_t index
    for index in range(n_values // LANES):
        prefetch(<const void*>(<size_t>(values + index * LANES) + 4096))
        bounded_lanes &= lanes_le(lanes_abs(lanes_read(values + index * LANES)), limit)
    for index in range(n_values // LANES * LANES, n_values):
        bounded_lanes &= 0xFF * (fabs(values[index]) <= max_magnitude)
    return bounded_lanes == 0xFF


cdef bint is_matrix_bounded(Matrix matrix, double max_magnitude) noexcept nogil:
    if matrix.is_float64:
        return is_array_bounded(<const double*>matrix.data, matrix.n_rows * matrix.n_features, max_magnitude)
    return is_array_bounded(<const float*>matrix.data, matrix.n_rows * matrix.n_features, max_magnitude)


cpdef bint is_bounded(rows, double max_magnitude) except -1:
    """Return whether abs(value) <= `max_magnitude` for every value. NaN fails the test."""
    cdef Matrix matrix = as_matrix(rows)
    cdef bint result
    if matrix.n_rows * matrix.n_features < 50_000:
        return is_matrix_bounded(matrix, max_magnitude)
    with nogil:
        result = is_matrix_bounded(matrix, max_magnitude)
    return result


def convert_plain_rows(rows, Py_ssize_t max_rows, Py_ssize_t n_features, double max_magnitude):
    """Return `rows` as a C-contiguous float array, or None if their type, shape or magnitude needs the general path."""
    if is_list_or_tuple(rows) and len(rows) <= max_rows:
        rows = convert_lists(rows)
    if not cnp.PyArray_CheckExact(rows):
        return None
    cdef cnp.ndarray table = <cnp.ndarray>rows
    if cnp.PyArray_NDIM(table) != 2 or table.shape[0] > max_rows or table.shape[1] != n_features:
        return None
    if cnp.PyArray_ISINTEGER(table):  # the dtypes must match those of `as_numbers`
        table = cnp.PyArray_Cast(table, cnp.NPY_FLOAT32 if cnp.PyArray_ITEMSIZE(table) <= 2 else cnp.NPY_FLOAT64)
    if cnp.PyArray_TYPE(table) not in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64) or not cnp.PyArray_ISNOTSWAPPED(table):
        return None
    if not cnp.PyArray_ISCARRAY_RO(table):
        table = cnp.PyArray_NewCopy(table, cnp.NPY_CORDER)
    return table if is_bounded(table, max_magnitude) else None
