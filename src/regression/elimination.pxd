# Gaussian elimination on the upper triangle of a positive definite matrix, which needs no pivoting.
#
# A matrix has `stride` columns, a multiple of LANES: first the square part, then any right-hand sides. Lanes run across
# the columns, so each entry is a separate sequential sum, and has the same bits on every CPU.
from simd.vector cimport LANES, lanes, lanes_div, lanes_load, lanes_mul, lanes_splat, lanes_store, lanes_sub


cdef inline void eliminate_upper(double* system, Py_ssize_t size, Py_ssize_t stride) noexcept nogil:
    """Reduce the first `size` rows to upper triangular form. Entries below the diagonal are left undefined.

    `system` must have one further row, which is scratch space.
    """
    cdef double* multipliers = system + size * stride
    cdef Py_ssize_t pivot, row, block, column
    cdef double* target
    cdef lanes values, divisor
    for pivot in range(size - 1):
        divisor = lanes_splat(system[pivot * stride + pivot])
        for block in range((pivot + 1) // LANES, stride // LANES):
            column = block * LANES
            values = lanes_load(system + pivot * stride + column)
            lanes_store(multipliers + column, lanes_div(values, divisor))
            for row in range(pivot + 1, min(size, column + LANES)):
                target = system + row * stride + column
                lanes_store(target, lanes_sub(lanes_load(target), lanes_mul(lanes_splat(multipliers[row]), values)))


cdef inline void substitute_back(
    const double* system, Py_ssize_t size, Py_ssize_t stride, Py_ssize_t column, double* solution
) noexcept nogil:
    """Solve the reduced system for the right-hand side in `column`."""
    cdef Py_ssize_t pivot, index
    cdef const double* pivot_row
    cdef double total
    for pivot in range(size - 1, -1, -1):
        pivot_row = system + pivot * stride
        total = 0
        for index in range(pivot + 1, size):
            total += pivot_row[index] * solution[index]
        solution[pivot] = (pivot_row[column] - total) / pivot_row[pivot]


cdef inline double compute_quadratic_form(
    const double* system, Py_ssize_t size, Py_ssize_t stride, Py_ssize_t first, Py_ssize_t second
) noexcept nogil:
    """Return a' inverse(A) b from the reduced system, where a and b were the columns `first` and `second`."""
    cdef Py_ssize_t pivot
    cdef const double* pivot_row
    cdef double total = 0
    for pivot in range(size):
        pivot_row = system + pivot * stride
        total += pivot_row[first] / pivot_row[pivot] * pivot_row[second]
    return total
