# Each metric's arithmetic, written once for one row and for eight lanes of rows.
#
# A metric accumulates the features in order into `total`, and some metrics also into `auxiliary_sum`. `finish_rdist`
# computes the rdist from the sums. A pair of zeros must change neither sum, so that sparse rows can skip it.
#
# To add a metric, add a DistanceKind and a branch for it under GeneralTerm in `add_term`. The exact scans can then
# search with it. A dedicated Term tag makes it faster.
#
# COSINE is R = 4 S / (S + T), where S is the sum of (x - q)^2 and T the sum of (x + q)^2. Equal rows have S = 0. If no
# feature is non-zero in both rows, S and T add the same terms, so R is exactly 2. The rounded S + T is at least S, so
# R <= 4. For unit rows R is S up to `get_rdist_error`, so COSINE shares the bounds of L2.
from libc.math cimport INFINITY, NAN, fabs

from core.enums cimport (
    COSINE, DICE, HAMMING, INNER_PRODUCT, JACCARD, L2, MATCHING, ROGERS_TANIMOTO, RUSSELL_RAO, SOKAL_SNEATH, YULE,
    DistanceKind,
)
from simd.vector cimport (
    lanes, lanes_abs, lanes_add, lanes_div, lanes_max, lanes_min, lanes_mul, lanes_splat, lanes_sub, lanes_where_le,
    pow2,
)


ctypedef fused Value:
    double
    lanes


# Tags that specialise each loop for a common metric at compile time.
cdef struct L2Term:
    char unused
cdef struct L1Term:
    char unused
cdef struct LinfTerm:
    char unused
cdef struct NanL2Term:
    char unused
cdef struct CanberraTerm:
    char unused
cdef struct BrayCurtisTerm:
    char unused
cdef struct CosineTerm:
    char unused
cdef struct GeneralTerm:  # any other metric, dispatched at run time
    char unused

ctypedef fused Term:
    L2Term
    L1Term
    LinfTerm
    NanL2Term
    CanberraTerm
    BrayCurtisTerm
    CosineTerm
    GeneralTerm


cdef inline Value value_broadcast(Value prototype, double x) noexcept nogil:
    if Value is double:
        return x
    else:
        return lanes_splat(x)


cdef inline Value value_add(Value a, Value b) noexcept nogil:
    if Value is double:
        return a + b
    else:
        return lanes_add(a, b)


cdef inline Value value_sub(Value a, Value b) noexcept nogil:
    if Value is double:
        return a - b
    else:
        return lanes_sub(a, b)


cdef inline Value value_mul(Value a, Value b) noexcept nogil:
    if Value is double:
        return a * b
    else:
        return lanes_mul(a, b)


cdef inline Value value_div(Value a, Value b) noexcept nogil:
    if Value is double:
        return a / b
    else:
        return lanes_div(a, b)


cdef inline Value value_abs(Value a) noexcept nogil:
    if Value is double:
        return fabs(a)
    else:
        return lanes_abs(a)


cdef inline Value value_max(Value a, Value b) noexcept nogil:
    if Value is double:
        return max(a, b)
    else:
        return lanes_max(a, b)


cdef inline Value value_min(Value a, Value b) noexcept nogil:
    if Value is double:
        return min(a, b)
    else:
        return lanes_min(a, b)


cdef inline Value mask_nan(Value probe, Value a) noexcept nogil:
    """Return 0 where `probe` is NaN, and `a` elsewhere."""
    if Value is double:
        return a if probe <= INFINITY else 0
    else:
        return lanes_where_le(probe, lanes_splat(INFINITY), a)


cdef inline Value divide_or_zero(Value a, Value b) noexcept nogil:
    """Return a / b, with 0 / 0 defined as 0."""
    cdef Value quotient = value_div(a, b)
    return mask_nan(quotient, quotient)


cdef inline Value add_term(
    Term* term, DistanceKind kind, Value total, Value* auxiliary_sum, Value row, Value query
) noexcept nogil:
    """Accumulate one feature, given its `row` and `query` values, and return the new `total`.

    `total` and `auxiliary_sum` start at 0, and must stay finite. Only INNER_PRODUCT's `total` may be negative.
    """
    cdef Value difference = value_sub(row, query)
    cdef Value pair_sum
    if Term is L2Term:
        return value_add(total, value_mul(difference, difference))
    elif Term is L1Term:
        return value_add(total, value_abs(difference))
    elif Term is LinfTerm:
        return value_max(total, value_abs(difference))
    elif Term is NanL2Term:  # a pair of zeros changes the count, so sparse rows are unsupported
        auxiliary_sum[0] = value_add(auxiliary_sum[0], mask_nan(difference, value_broadcast(difference, 1)))
        return value_add(total, mask_nan(difference, value_mul(difference, difference)))
    elif Term is CanberraTerm:
        pair_sum = value_add(value_abs(row), value_abs(query))
        return value_add(total, divide_or_zero(value_abs(difference), pair_sum))
    elif Term is BrayCurtisTerm:
        auxiliary_sum[0] = value_add(auxiliary_sum[0], value_add(value_abs(row), value_abs(query)))
        return value_add(total, value_abs(difference))
    elif Term is CosineTerm:
        pair_sum = value_add(row, query)
        auxiliary_sum[0] = value_add(auxiliary_sum[0], value_mul(pair_sum, pair_sum))
        return value_add(total, value_mul(difference, difference))
    else:
        if kind == INNER_PRODUCT:  # subtracting from 0.0 never gives -0.0
            return value_sub(total, value_mul(row, query))
        if kind == HAMMING:  # two multiplications raise even the smallest subnormal difference above 1
            difference = value_mul(value_abs(difference), value_broadcast(difference, 1e300))
            difference = value_mul(difference, value_broadcast(difference, 1e300))
            return value_add(total, value_min(difference, value_broadcast(difference, 1)))
        return value_broadcast(difference, NAN)  # a kind with no branch finds no neighbours


cdef inline Value finish_rdist(Term* term, Value total, Value auxiliary_sum, Py_ssize_t n_features) noexcept nogil:
    """Return the rdist, or NaN if the distance is undefined. A row with a NaN rdist is never a neighbour."""
    if Term is NanL2Term:
        return value_mul(total, value_div(value_broadcast(total, n_features), auxiliary_sum))
    elif Term is BrayCurtisTerm:
        return divide_or_zero(total, auxiliary_sum)
    elif Term is CosineTerm:
        return value_div(value_mul(total, value_broadcast(total, 4)), value_add(total, auxiliary_sum))
    else:
        return total


cdef inline bint has_l2_bounds(DistanceKind kind) noexcept nogil:
    """Return whether the rdist is the sum of squared differences, up to `get_rdist_error`."""
    return kind == L2 or kind == COSINE


cdef inline double get_rdist_error(double n_terms) noexcept nogil:
    """Return a bound on the relative error of a computed rdist, excluding underflow, with a 16 u margin for callers.

    Let u = 2**-53, and n = `n_terms` <= 2**32 count the features that are non-zero in either row. To first order:

    1. A sum of n squared or absolute differences is within (n + 2) u of its true value, and so is COSINE's T.
    2. `normalize` rounds the squared length by n u, and its root and each quotient by u. So |x|^2 and |q|^2 are within
       (n + 4) u of 1, and the true S + T = 2 |x|^2 + 2 |q|^2 is within a relative (n + 4) u of 4.
    3. So the computed S + T is within a relative (2 n + 7) u of 4. With the division, COSINE's rdist is within
       (2 n + 8) u of the computed S, and within (3 n + 10) u of the true S.

    The result is (4 n + 32) u, and the terms of higher order are under (n + 6) u.
    """
    return (n_terms + 8) * pow2(-51)


cdef inline bint is_boolean(DistanceKind kind) noexcept nogil:
    return JACCARD <= kind <= YULE


cdef inline lanes compute_boolean_rdists(
    DistanceKind kind, lanes intersection, lanes row_true_count, double query_true_count, double n_features
) noexcept nogil:
    """Return the rdists from the counts of features that are true in both rows, in the row and in the query.

    The counts are integers, so nothing is rounded before the division, except YULE's products beyond 2**53.
    """
    cdef lanes row_only = value_sub(row_true_count, intersection)
    cdef lanes query_only = value_sub(lanes_splat(query_true_count), intersection)
    cdef lanes mismatches = value_add(row_only, query_only)
    cdef lanes feature_count = lanes_splat(n_features)
    cdef lanes cross_product
    if kind == JACCARD:
        return divide_or_zero(mismatches, value_add(mismatches, intersection))
    if kind == DICE:
        return divide_or_zero(mismatches, value_add(mismatches, value_add(intersection, intersection)))
    if kind == MATCHING:
        return value_div(mismatches, feature_count)
    if kind == ROGERS_TANIMOTO:
        return value_div(value_add(mismatches, mismatches), value_add(feature_count, mismatches))
    if kind == RUSSELL_RAO:
        return value_div(value_sub(feature_count, intersection), feature_count)
    if kind == SOKAL_SNEATH:
        return divide_or_zero(mismatches, value_add(mismatches, value_mul(intersection, lanes_splat(0.5))))
    cross_product = value_mul(row_only, query_only)
    cdef lanes both_false = value_sub(feature_count, value_add(mismatches, intersection))
    cdef lanes denominator = value_add(value_mul(intersection, both_false), cross_product)
    return divide_or_zero(value_add(cross_product, cross_product), denominator)
