# Builds the arrays of a row filter: discs on a sphere, and the bitset of removed rows.
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t, uint8_t
from libc.string cimport memcpy

from bindings.arrays cimport as_removed_rows, check_row_index, get_array_data, get_vector_data, new_table, new_vector
from core.disc cimport Disc, make_disc
from core.row_filter cimport RemovedRows, is_removed
from simd.vector cimport count_groups


def make_discs(latitudes, longitudes, radii):
    """Return a table with a `Disc` in each row, whose first two columns are its least and greatest latitude."""
    cdef Py_ssize_t count = len(latitudes)
    cdef const double* latitude_data = <double*>get_array_data(latitudes, cnp.NPY_FLOAT64, 1)
    cdef const double* longitude_data = <double*>get_vector_data(longitudes, cnp.NPY_FLOAT64, count, "longitudes")
    cdef const double* radius_data = <double*>get_vector_data(radii, cnp.NPY_FLOAT64, count, "radii")
    cdef cnp.ndarray table = new_table(count, sizeof(Disc) // sizeof(double), cnp.NPY_FLOAT64)
    cdef Disc* discs = <Disc*>cnp.PyArray_DATA(table)
    cdef Py_ssize_t index
    for index in range(count):
        discs[index] = make_disc(latitude_data[index], longitude_data[index], radius_data[index])
    return table


def mark_removed(words, indices, Py_ssize_t n_samples):
    """Return a copy of the bitset `words` with the bits at `indices` set."""
    cdef RemovedRows removed = as_removed_rows(words)
    cdef const int64_t* rows = <int64_t*>get_array_data(indices, cnp.NPY_INT64, 1)
    cdef Py_ssize_t n_words = max(removed.n_words, count_groups(64, n_samples))
    cdef cnp.ndarray result = new_vector(n_words, cnp.NPY_UINT64)
    cdef uint64_t* output = <uint64_t*>cnp.PyArray_DATA(result)
    cdef Py_ssize_t index
    if removed.n_words:
        memcpy(output, removed.words, 8 * removed.n_words)
    for index in range(removed.n_words, n_words):
        output[index] = 0
    for index in range(len(indices)):
        check_row_index(rows[index], n_samples)
        output[rows[index] >> 6] |= <uint64_t>1 << (rows[index] & 63)
    return result


def are_active(words, indices):
    """Return a mask of the `indices` that are non-negative and not set in the bitset `words`."""
    cdef RemovedRows removed = as_removed_rows(words)
    cdef const int64_t* rows = <int64_t*>get_array_data(indices, cnp.NPY_INT64, 1)
    cdef cnp.ndarray result = new_vector(len(indices), cnp.NPY_BOOL)
    cdef Py_ssize_t index
    for index in range(result.shape[0]):
        (<uint8_t*>cnp.PyArray_DATA(result))[index] = rows[index] >= 0 and not is_removed(&removed, rows[index])
    return result
