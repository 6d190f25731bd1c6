# Converts lists to arrays, rdists to distances, and concatenated results to one array per query.
from numpy import float64 as numpy_float64

cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE
from libc.math cimport INFINITY, asin, sqrt
from libc.stdint cimport int64_t

from bindings.arrays cimport get_array_data, is_list_or_tuple, new_table
from core.enums cimport ARC, SQUARE_ROOT, Conversion


cdef object float64 = numpy_float64  # a subclass of float


cdef bint copy_numbers(row, double* output, Py_ssize_t n_features) except -1:
    cdef Py_ssize_t feature = 0
    if not is_list_or_tuple(row):
        return False
    for value in row:
        if feature == n_features:  # another thread may resize the row
            return False
        if type(value) is float or type(value) is float64:
            output[feature] = PyFloat_AS_DOUBLE(value)
        elif type(value) is int:
            try:
                output[feature] = value
            except OverflowError:
                return False
        else:
            return False
        feature += 1
    return feature == n_features


cpdef cnp.ndarray convert_lists(rows):
    """Convert equal-length lists or tuples of floats and ints to float64, faster than NumPy. Otherwise return None."""
    cdef Py_ssize_t n_rows = len(rows) if is_list_or_tuple(rows) else 0
    cdef Py_ssize_t n_features = -1
    cdef Py_ssize_t row_index = 0
    if not n_rows:
        return None
    for row in rows:
        if not is_list_or_tuple(row) or n_features not in (-1, len(row)):
            return None
        n_features = len(row)
    cdef cnp.ndarray table = new_table(n_rows, n_features, cnp.NPY_FLOAT64)
    cdef double* output = <double*>cnp.PyArray_DATA(table)
    for row in rows:
        if row_index == n_rows or not copy_numbers(row, output + row_index * n_features, n_features):
            return None
        row_index += 1
    return table if row_index == n_rows else None


def convert_distances(Conversion conversion, double divisor, double max_distance, rdists, bint overwrite=False):
    """Convert rdists to distances. Angles use the C library's `asin`, because NumPy's may round differently.

    Rounding can leave two opposite unit vectors more than 2 apart, so their quotient is capped at `max_distance`.
    """
    cdef cnp.ndarray source = rdists if cnp.PyArray_ISCARRAY_RO(<cnp.ndarray?>rdists) else rdists.copy()
    cdef const double* values = <double*>get_array_data(source, cnp.NPY_FLOAT64, cnp.PyArray_NDIM(source))
    cdef cnp.ndarray distances = source
    if not (overwrite and cnp.PyArray_ISWRITEABLE(source)):
        distances = cnp.PyArray_EMPTY(cnp.PyArray_NDIM(source), source.shape, cnp.NPY_FLOAT64, 0)
    cdef double* output = <double*>cnp.PyArray_DATA(distances)
    cdef Py_ssize_t n_values = cnp.PyArray_SIZE(source)
    cdef Py_ssize_t index
    for index in range(n_values):
        if conversion == SQUARE_ROOT:
            output[index] = sqrt(values[index])
        elif values[index] == INFINITY:  # padding, when fewer than k rows pass the filter
            output[index] = INFINITY
        elif conversion == ARC:
            output[index] = 2 * asin(min(1.0, sqrt(values[index]) / 2))
        else:
            output[index] = min(max_distance, values[index] / divisor)
    return distances


def split_array(cnp.ndarray values, cnp.ndarray counts):
    """Return an object array of consecutive views of `values`, with the lengths in `counts`."""
    cdef char* data = <char*>get_array_data(values, cnp.PyArray_TYPE(values), 1)
    cdef const int64_t* lengths = <int64_t*>get_array_data(counts, cnp.NPY_INT64, 1)
    cdef cnp.npy_intp n_remaining = values.shape[0]
    cdef cnp.npy_intp length
    cdef cnp.ndarray views = cnp.PyArray_SimpleNew(1, counts.shape, cnp.NPY_OBJECT)  # filled with null pointers
    cdef cnp.ndarray view
    cdef Py_ssize_t index
    for index in range(counts.shape[0]):
        length = lengths[index]
        if not 0 <= length <= n_remaining:
            raise ValueError(f"counts[{index}] must be in [0, {n_remaining}], got {length}")
        if length == values.shape[0] and length:
            view = values
        else:
            view = cnp.PyArray_SimpleNewFromData(1, &length, cnp.PyArray_TYPE(values), data)
            cnp.set_array_base(view, values)
        cnp.PyArray_SETITEM(views, cnp.PyArray_GETPTR1(views, index), view)
        data += length * cnp.PyArray_ITEMSIZE(values)
        n_remaining -= length
    return views
