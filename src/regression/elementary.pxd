# exp and log from IEEE arithmetic alone, to a relative 1e-13. The C library's and NumPy's differ between CPUs.
from libc.math cimport M_LN2, M_SQRT1_2, floor, frexp

from simd.vector cimport pow2


cdef inline double compute_exp(double x) noexcept nogil:
    """`x` is clipped to [-700, 700], and NaN gives exp(-700)."""
    x = min(x, 700.0) if x > -700 else -700.0
    cdef double exponent = floor(x * (1 / M_LN2) + 0.5)
    cdef double remainder = x - exponent * M_LN2
    cdef double total = 1
    cdef int order
    for order in range(12, 0, -1):
        total = 1 + total * (remainder * (1.0 / order))
    return total * pow2(<int>exponent)


cdef inline double compute_log(double x) noexcept nogil:
    """`x` must be positive and finite."""
    cdef int exponent, order
    cdef double mantissa = frexp(x, &exponent)
    if mantissa < M_SQRT1_2:
        mantissa *= 2
        exponent -= 1
    cdef double ratio = (mantissa - 1) / (mantissa + 1)
    cdef double square = ratio * ratio
    cdef double total = 0
    for order in range(9, -1, -1):
        total = 1.0 / (2 * order + 1) + total * square
    return exponent * M_LN2 + 2 * ratio * total
