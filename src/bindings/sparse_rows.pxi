# Validates and gathers sparse rows.
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from bindings.arrays cimport as_sparse_matrix, get_array_data, new_vector
from core.matrix cimport SparseMatrix, SparseRow, sparse_get_row


def is_canonical(rows):
    """Return whether each row's columns are strictly increasing. Raise ValueError for invalid CSR arrays."""
    cdef SparseMatrix matrix = as_sparse_matrix(rows)
    cdef Py_ssize_t row_index, entry
    cdef bint is_increasing = True
    cdef bint is_in_range = True
    cdef SparseRow row
    for row_index in range(matrix.n_rows):
        if not 0 <= matrix.starts[row_index] <= matrix.starts[row_index + 1] <= matrix.starts[matrix.n_rows]:
            raise ValueError(f"invalid sparse matrix: indptr is not monotonic at row {row_index}")
        row = sparse_get_row(&matrix, row_index)
        for entry in range(row.count):
            is_in_range &= 0 <= row.columns[entry] < matrix.n_features
            is_increasing &= entry == 0 or row.columns[entry - 1] < row.columns[entry]
        if not is_in_range:
            raise ValueError(
                f"invalid sparse matrix: row {row_index} has a column index outside [0, {matrix.n_features})"
            )
    return is_increasing


def gather_sparse(rows, indices):
    """Return (values, columns, starts) of the rows at `indices`."""
    cdef SparseMatrix matrix = as_sparse_matrix(rows)
    cdef const int64_t* row_indices = <int64_t*>get_array_data(indices, cnp.NPY_INT64, 1)
    cdef Py_ssize_t n_rows = len(indices)
    cdef cnp.ndarray new_starts = new_vector(n_rows + 1, cnp.NPY_INT64)
    cdef int64_t* starts = <int64_t*>cnp.PyArray_DATA(new_starts)
    cdef Py_ssize_t index
    cdef SparseRow row
    starts[0] = 0
    for index in range(n_rows):
        if not 0 <= row_indices[index] < matrix.n_rows:
            raise IndexError(f"a row index must be in [0, {matrix.n_rows}), got {row_indices[index]}")
        starts[index + 1] = starts[index] + sparse_get_row(&matrix, row_indices[index]).count
    values = new_vector(starts[n_rows], cnp.NPY_FLOAT64)
    columns = new_vector(starts[n_rows], cnp.NPY_INT32)
    for index in range(n_rows):
        row = sparse_get_row(&matrix, row_indices[index])
        memcpy(<double*>cnp.PyArray_DATA(values) + starts[index], row.values, row.count * sizeof(double))
        memcpy(<int32_t*>cnp.PyArray_DATA(columns) + starts[index], row.columns, row.count * sizeof(int32_t))
    return values, columns, new_starts
