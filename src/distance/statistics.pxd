# Column statistics take two passes over the rows. Each pass adds one row at a time to running totals, so
# rows that come in consecutive blocks give the same bits as the same rows in one array.
from libc.math cimport frexp, ldexp

from simd.vector cimport real


cdef enum:  # row indices of the `totals` array, which has one column for each feature
    COLUMN_MIN, COLUMN_MAX, COLUMN_SUM, COLUMN_COUNT, TOTALS_ROWS


cdef inline void add_totals(
    const real* rows, Py_ssize_t row_count, Py_ssize_t n_features, double* totals
) noexcept nogil:
    """Update each column's minimum, maximum, sum and count in `totals` (the first pass)."""
    cdef double* minima = totals + COLUMN_MIN * n_features
    cdef double* maxima = totals + COLUMN_MAX * n_features
    cdef double* sums = totals + COLUMN_SUM * n_features
    cdef double value
    cdef Py_ssize_t row, feature
    for row in range(row_count):
        for feature in range(n_features):
            value = rows[row * n_features + feature]
            minima[feature] = min(minima[feature], value)
            maxima[feature] = max(maxima[feature], value)
            sums[feature] += value
    for feature in range(n_features):
        totals[COLUMN_COUNT * n_features + feature] += row_count


cdef inline void find_means_and_units(
    const double* totals, Py_ssize_t n_features, double* mean, double* unit
) noexcept nogil:
    """Write each column's `mean` and `unit`, a power of two that keeps its squared deviations in float64's range."""
    cdef Py_ssize_t feature
    cdef int exponent
    for feature in range(n_features):
        mean[feature] = totals[COLUMN_SUM * n_features + feature] / totals[COLUMN_COUNT * n_features + feature]
        frexp(totals[COLUMN_MAX * n_features + feature] - totals[COLUMN_MIN * n_features + feature], &exponent)
        unit[feature] = ldexp(1, min(-exponent, 1000))


cdef inline void add_squares(
    const real* rows, Py_ssize_t row_count, Py_ssize_t n_features, const double* mean, const double* unit,
    double* squares,
) noexcept nogil:
    """Add ((value - mean) * unit) ** 2 of each row to `squares` (the second pass)."""
    cdef double value
    cdef Py_ssize_t row, feature
    for row in range(row_count):
        for feature in range(n_features):
            value = (rows[row * n_features + feature] - mean[feature]) * unit[feature]
            squares[feature] += value * value
