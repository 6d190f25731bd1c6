# The bindings of the column statistics, which take two passes over the rows.
cimport numpy as cnp
from libc.math cimport INFINITY, sqrt

from bindings.arrays cimport as_matrix, get_array_data, new_table
from core.matrix cimport Matrix
from distance.statistics cimport (
    COLUMN_COUNT, COLUMN_MAX, COLUMN_MIN, TOTALS_ROWS, add_squares, add_totals, find_means_and_units,
)


cdef cnp.ndarray copy_accumulator(cnp.ndarray table, cnp.npy_intp n_rows, cnp.npy_intp n_features):
    """Return a copy of `table`, or zeros for None. Dask may run a task twice, so inputs are never modified."""
    cdef cnp.npy_intp[2] shape = [n_rows, n_features]
    if table is None:
        return cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, 0)
    cdef cnp.ndarray copy = cnp.PyArray_NewCopy(table, cnp.NPY_CORDER)
    get_array_data(copy, cnp.NPY_FLOAT64, 2)  # validates the dtype and ndim
    if copy.shape[0] != n_rows or copy.shape[1] != n_features:
        raise ValueError(f"the accumulator must have shape ({n_rows}, {n_features}), got {(<object>copy).shape}")
    return copy


cdef inline double* get_table_row(cnp.ndarray table, Py_ssize_t row) noexcept:
    return <double*>cnp.PyArray_GETPTR2(table, row, 0)


cdef cnp.ndarray compute_centering(cnp.ndarray totals):
    """Return a table of two rows: each column's mean, and the scale factor for its deviations."""
    cdef Py_ssize_t n_features = totals.shape[1]
    cdef cnp.ndarray centering = new_table(2, n_features, cnp.NPY_FLOAT64)
    if n_features and not get_table_row(totals, COLUMN_COUNT)[0]:
        raise ValueError("cannot compute column means: totals has a count of 0")
    find_means_and_units(get_table_row(totals, 0), n_features, get_table_row(centering, 0), get_table_row(centering, 1))
    return centering


def compute_column_totals(rows, previous=None):
    """Return each column's minimum, maximum, sum and count, accumulated onto `previous`, a previous result."""
    cdef Matrix source = as_matrix(rows)
    cdef cnp.ndarray totals = copy_accumulator(previous, TOTALS_ROWS, source.n_features)
    cdef double* output = get_table_row(totals, 0)
    cdef Py_ssize_t feature
    if previous is None:
        for feature in range(source.n_features):
            get_table_row(totals, COLUMN_MIN)[feature] = INFINITY
            get_table_row(totals, COLUMN_MAX)[feature] = -INFINITY
    with nogil:
        if source.is_float64:
            add_totals(<const double*>source.data, source.n_rows, source.n_features, output)
        else:
            add_totals(<const float*>source.data, source.n_rows, source.n_features, output)
    return totals


def compute_column_squares(rows, totals, previous=None):
    """Return the sums of squared deviations, accumulated onto `previous`. `totals` must cover all the rows."""
    cdef Matrix source = as_matrix(rows)
    cdef cnp.ndarray centering = compute_centering(copy_accumulator(totals, TOTALS_ROWS, source.n_features))
    cdef cnp.ndarray squares = copy_accumulator(previous, 1, source.n_features)
    cdef const double* means = get_table_row(centering, 0)
    cdef const double* scales = get_table_row(centering, 1)
    cdef double* output = get_table_row(squares, 0)
    with nogil:
        if source.is_float64:
            add_squares(<const double*>source.data, source.n_rows, source.n_features, means, scales, output)
        else:
            add_squares(<const float*>source.data, source.n_rows, source.n_features, means, scales, output)
    return squares


def finish_summary(cnp.ndarray totals not None, cnp.ndarray squares not None):
    """Return each column's minimum, maximum, mean and standard deviation, from the results of the two passes."""
    cdef Py_ssize_t n_features = cnp.PyArray_SIZE(squares)
    totals = copy_accumulator(totals, TOTALS_ROWS, n_features)
    squares = copy_accumulator(squares, 1, n_features)
    cdef cnp.ndarray centering = compute_centering(totals)
    cdef cnp.ndarray summary = new_table(4, n_features, cnp.NPY_FLOAT64)
    cdef const double* means = get_table_row(centering, 0)
    cdef const double* scales = get_table_row(centering, 1)
    cdef Py_ssize_t feature
    cdef double scaled_variance
    for feature in range(n_features):
        scaled_variance = get_table_row(squares, 0)[feature] / get_table_row(totals, COLUMN_COUNT)[feature]
        get_table_row(summary, 0)[feature] = get_table_row(totals, COLUMN_MIN)[feature]
        get_table_row(summary, 1)[feature] = get_table_row(totals, COLUMN_MAX)[feature]
        get_table_row(summary, 2)[feature] = means[feature]
        get_table_row(summary, 3)[feature] = sqrt(scaled_variance) / scales[feature]
    return summary


def summarize_columns(rows):
    """Run both passes over one array, which must have at least one row."""
    totals = compute_column_totals(rows)
    return finish_summary(totals, compute_column_squares(rows, totals))
