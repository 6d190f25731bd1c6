# The description of a metric. Its arithmetic is in distance/.
from libc.math cimport ceil, log, pow

from core.enums cimport LP, DistanceKind


cdef struct Metric:
    DistanceKind kind
    double p
    Py_ssize_t n_features
    # For LP, a power at or just above p that needs no `pow`: `power_steps` / 2 ** `power_bits`.
    int power_steps
    int power_bits
    double max_approximate_sum  # upper bound on the sum of `approximate_power` values whose exact powers sum to 1


cdef inline Metric make_metric(DistanceKind kind, double p, Py_ssize_t n_features) noexcept nogil:
    """Build a Metric. For LP, use the fewest `power_bits` that keep the approximate norm within 5% of the p-norm.

    Each bit costs one square root per term.
    """
    cdef int power_bits = 0
    if kind != LP:
        return Metric(kind, p, n_features, 0, 0, 0)
    while power_bits < 10 and p < 100:
        if (1 / p - (1 << power_bits) / ceil(p * (1 << power_bits))) * log(n_features) <= 0.05:
            break
        power_bits += 1
    cdef double max_approximate_sum = 1.0625 * (1 + n_features * pow(2, -1022 * p))
    return Metric(kind, p, n_features, <int>ceil(min(p, 1024) * (1 << power_bits)), power_bits, max_approximate_sum)
