# The bindings of the algebra that learning uses in place of BLAS and the C library, whose rounding varies by CPU.
cimport numpy as cnp
from libc.stdint cimport int64_t

from bindings.arrays cimport check_padded_indices, get_array_data, get_table_data
from regression.elementary cimport compute_exp, compute_log
from regression.elimination cimport eliminate_upper
from regression.products cimport (
    PRODUCT_TILE_COLUMNS, PRODUCT_TILE_ROWS, CombinationJob, ProductJob, StridedMatrix, run_combination_job,
    run_product_job,
)
from runtime.team cimport Team, create_team
from simd.vector cimport LANES, count_groups


cdef StridedMatrix as_strided_matrix(cnp.ndarray array) except *:
    cdef Py_ssize_t item_size = sizeof(double)
    is_matrix = array is not None and array.ndim == 2 and cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64
    if not (is_matrix and cnp.PyArray_ISBEHAVED_RO(array)):
        raise TypeError("expected an aligned 2-D float64 array")
    return StridedMatrix(
        <double*>cnp.PyArray_DATA(array), array.shape[0], array.shape[1], array.strides[0] // item_size,
        array.strides[1] // item_size,
    )


def multiply_matrices(left, right, bint is_upper, int threads):
    """Return left @ right, as a view. With `is_upper`, entries below the diagonal may be 0 instead."""
    cdef ProductJob job
    cdef Team team = create_team(threads)
    job.left = as_strided_matrix(left)
    job.right = as_strided_matrix(right)
    if job.left.n_columns != job.right.n_rows:
        raise ValueError(f"left has {job.left.n_columns} columns, and right has {job.right.n_rows} rows")
    job.is_upper = is_upper
    job.product_stride = count_groups(PRODUCT_TILE_COLUMNS, job.right.n_columns) * PRODUCT_TILE_COLUMNS
    cdef Py_ssize_t padded_row_count = count_groups(PRODUCT_TILE_ROWS, job.left.n_rows) * PRODUCT_TILE_ROWS
    cdef cnp.npy_intp[2] shape = [padded_row_count, job.product_stride]
    cdef cnp.ndarray product = cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, 0)
    job.product = <double*>cnp.PyArray_DATA(product)
    run_product_job(&team, &job)
    return product[:job.left.n_rows, :job.right.n_columns]


def combine_rows(cnp.ndarray rows, cnp.ndarray indices, weights, cnp.ndarray outputs, int threads):
    """Set outputs[i] to the sum over j of weights[i, j] * rows[indices[i, j]]. Its rows may be apart in memory."""
    cdef CombinationJob job
    cdef Team team = create_team(threads)
    cdef StridedMatrix view = as_strided_matrix(outputs)
    job.rows = <double*>get_array_data(rows, cnp.NPY_FLOAT64, 2)
    job.n_columns = rows.shape[1]
    is_contiguous = view.column_stride == 1 or view.n_columns <= 1
    if view.n_columns != job.n_columns or not is_contiguous or not cnp.PyArray_ISWRITEABLE(outputs):
        raise ValueError(f"outputs must be writable, with {job.n_columns} contiguous columns")
    check_padded_indices(indices, rows.shape[0])
    job.count = indices.shape[1]
    job.n_outputs = view.n_rows
    job.indices = <int64_t*>get_table_data(indices, cnp.NPY_INT64, job.n_outputs, job.count, "indices")
    job.weights = <double*>get_table_data(weights, cnp.NPY_FLOAT64, job.n_outputs, job.count, "weights")
    job.outputs = <double*>view.data
    job.output_stride = view.row_stride
    run_combination_job(&team, &job)


def eliminate_system(cnp.ndarray system):
    """Reduce a small positive definite matrix and its right-hand sides to upper triangular form, in place.

    The last row of `system` is scratch space.
    """
    cdef double* data = <double*>get_array_data(system, cnp.NPY_FLOAT64, 2)
    if system.shape[1] % LANES or not 0 < system.shape[0] <= system.shape[1] or not cnp.PyArray_ISWRITEABLE(system):
        raise ValueError(f"system must be writable, with a multiple of {LANES} columns and no more rows than that")
    eliminate_upper(data, system.shape[0] - 1, system.shape[1])


cdef cnp.ndarray copy_as_doubles(values):
    return cnp.PyArray_FROM_OTF(values, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_CARRAY | cnp.NPY_ARRAY_ENSURECOPY)


def compute_exponentials(values):
    cdef cnp.ndarray results = copy_as_doubles(values)
    cdef double* data = <double*>cnp.PyArray_DATA(results)
    cdef Py_ssize_t index
    for index in range(cnp.PyArray_SIZE(results)):
        data[index] = compute_exp(data[index])
    return results


def compute_logarithms(values):
    cdef cnp.ndarray results = copy_as_doubles(values)
    cdef double* data = <double*>cnp.PyArray_DATA(results)
    cdef Py_ssize_t index
    for index in range(cnp.PyArray_SIZE(results)):
        data[index] = compute_log(data[index])
    return results
