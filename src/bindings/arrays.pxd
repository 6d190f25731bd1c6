# Conversions between NumPy arrays and pointers. They use the C API, because a memoryview costs four times as much.
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint64_t

from core.matrix cimport Matrix, SparseMatrix
from core.row_filter cimport RemovedRows
from runtime.arena cimport CACHE_LINE, round_up_to_cache_line


cdef inline void* get_array_data(cnp.ndarray array, int dtype, int ndim) except NULL:
    if array is None or cnp.PyArray_NDIM(array) != ndim or not (
        cnp.PyArray_ISCARRAY_RO(array) and cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), dtype)
    ):
        raise_array_type_error(dtype, ndim)
    return cnp.PyArray_DATA(array)


cdef inline int raise_array_type_error(int dtype, int ndim) except -1:
    raise TypeError(f"expected an aligned, C-contiguous {ndim}-D array of {cnp.PyArray_DescrFromType(dtype)}")


cdef inline void* get_vector_data(array, int dtype, Py_ssize_t length, str name) except? NULL:
    """Return the data of a 1-D array of `length` values, or NULL for None. `name` is for the error message."""
    if array is None:
        return NULL
    cdef void* data = get_array_data(array, dtype, 1)
    if cnp.PyArray_DIM(array, 0) != length:
        raise ValueError(f"{name} needs {length} values, got {len(array)}")
    return data


cdef inline void* get_table_data(array, int dtype, Py_ssize_t n_rows, Py_ssize_t n_columns, str name) except NULL:
    """Return the data of an array of shape (n_rows, n_columns). `name` is for the error message."""
    cdef void* data = get_array_data(array, dtype, 2)
    if cnp.PyArray_DIM(array, 0) != n_rows or cnp.PyArray_DIM(array, 1) != n_columns:
        raise ValueError(f"{name} must have the shape ({n_rows}, {n_columns}), got {array.shape}")
    return data


cdef inline int check_feature_count(Py_ssize_t n_features, Py_ssize_t expected) except -1:
    if n_features != expected:
        raise ValueError(f"expected {expected} features, got {n_features}")
    return 0


cdef inline int check_row_index(int64_t index, Py_ssize_t n_rows) except -1:
    if not 0 <= index < n_rows:
        raise ValueError(f"a row index must be in [0, {n_rows}), got {index}")
    return 0


cdef inline int check_padded_indices(cnp.ndarray indices, Py_ssize_t n_rows) except -1:
    """Raise unless `indices` is a 2-D array of row indices, in which -1 is padding."""
    cdef const int64_t* data = <int64_t*>get_array_data(indices, cnp.NPY_INT64, 2)
    cdef Py_ssize_t position
    for position in range(cnp.PyArray_SIZE(indices)):
        if data[position] != -1:
            check_row_index(data[position], n_rows)
    return 0


cdef inline Matrix as_matrix(cnp.ndarray array) except *:
    """Return a view of `array`. On Windows and Apple silicon, long double is float64 with another type number."""
    cdef bint is_float64 = array is not None and cnp.PyArray_TYPE(array) != cnp.NPY_FLOAT32
    cdef const char* data = <char*>get_array_data(array, cnp.NPY_FLOAT64 if is_float64 else cnp.NPY_FLOAT32, 2)
    return Matrix(data, is_float64, cnp.PyArray_DIM(array, 0), cnp.PyArray_DIM(array, 1))


cdef inline SparseMatrix as_sparse_matrix(rows) except *:
    """Return a view of `SparseRows` that `is_canonical` has validated. `rows` must outlive the view."""
    values = rows.values
    starts = rows.starts
    cdef SparseMatrix matrix = SparseMatrix(
        <double*>get_array_data(values, cnp.NPY_FLOAT64, 1),
        <int32_t*>get_vector_data(rows.columns, cnp.NPY_INT32, len(values), "rows.columns"),
        <int64_t*>get_array_data(starts, cnp.NPY_INT64, 1),
        len(starts) - 1,
        rows.n_features,
    )
    if matrix.n_rows < 0 or matrix.starts[0] != 0 or matrix.starts[matrix.n_rows] != len(values):
        raise ValueError(f"invalid sparse matrix: indptr must start at 0 and end at {len(values)}")
    return matrix


cdef inline RemovedRows as_removed_rows(words) except *:
    if words is None:
        return RemovedRows(NULL, 0)
    return RemovedRows(<uint64_t*>get_array_data(words, cnp.NPY_UINT64, 1), len(words))


cdef inline int check_boolean_row_length(Py_ssize_t length) except -1:
    """Raise if a sparse row stores too many values for a boolean metric, whose matches are counted in float32."""
    if length > 1 << 20:
        raise ValueError(f"a boolean metric supports up to 1,048,576 stored values per sparse row, got {length}")
    return 0


cdef inline cnp.ndarray new_vector(cnp.npy_intp length, int dtype):
    return cnp.PyArray_EMPTY(1, &length, dtype, 0)


cdef inline cnp.ndarray new_table(cnp.npy_intp n_rows, cnp.npy_intp n_columns, int dtype):
    cdef cnp.npy_intp[2] shape = [n_rows, n_columns]
    return cnp.PyArray_EMPTY(2, shape, dtype, 0)


cdef inline void* new_block(list buffers, size_t size) except NULL:
    """Allocate `size` bytes, aligned to a cache line. `buffers` owns the allocation."""
    cdef cnp.ndarray block = new_vector(size + CACHE_LINE, cnp.NPY_UINT8)
    buffers.append(block)
    return <void*>round_up_to_cache_line(<size_t>cnp.PyArray_DATA(block))


cdef inline bint is_list_or_tuple(values) noexcept:
    return type(values) is list or type(values) is tuple
