# The scan's lower bounds on the rdist, and the proof that they never discard a neighbour.
#
# Rows and queries are centred, scaled by a power of two and rounded to float32. Every kind of bound
# then has one form, in scaled units:
#
#     rdist(x, q) >= bias(x) + bias(q) - 2 * match(x, q)
#
#     kind              match                     bias before slack    size
#     FLOAT32_DOT       x . q                     |x|^2                |x|^2
#     FLOAT32_MIN       sum of min(x, q)          sum of x             sum of |x|
#     FLOAT32_MAX       -max |x - q| / 2          0                    max |x|
#     FLOAT32_MISMATCH  -(count of x != q) / 2    0                    0
#     INT8_DOT          see `encode_int8`
#
# product.pxd converts the two DOT kinds into bounds for INNER_PRODUCT.
#
# The tile computes score = match - bias(x) / 2, and a row is a candidate if score >= `compute_threshold`.
#
# Rounding. Let u = 2**-24, d the features, S = size(x) + size(q), and n the summation depth: no term of a float32 sum
# goes through more than n + 1 roundings. That is d, except that a wide FLOAT32_DOT is summed in runs, both in the
# tile and for the bias, which keeps it selective. Then g = (n + 1) u / (1 - (n + 1) u) bounds a sum's error relative to
# the sum of its terms' magnitudes.
#
# In units of the rdist, rounding the inputs costs at most 4 u S, the biases (g + u) S and the score 3.5 g S. With
# n <= 2**20, g <= 1.07 (n + 1) u and a computed size is at least 0.93 of the true one, so the total is under
# 5.2 (n + 2) u S. Each bias is reduced by slack = 6 (n + 8) u size. FLOAT32_MISMATCH needs none: values that
# differ after rounding differed before, and the count is exact. A row or query with a coordinate over
# 2**40 always passes the bound, so nothing overflows, and underflow costs less than d * 2**-90.
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, fabs
from libc.stdint cimport int8_t

from core.enums cimport (
    FLOAT32_DOT, FLOAT32_MAX, FLOAT32_MIN, FLOAT32_MISMATCH, HAMMING, INNER_PRODUCT, INT8_DOT, L1, LINF, LP, BoundKind,
    DistanceKind,
)
from core.matrix cimport Matrix, matrix_get_row
from distance.terms cimport get_rdist_error, has_l2_bounds
from runtime.arena cimport arena_alloc
from scan.product cimport ProductBound, bound_offset, scale_product_limit
from scan.quantize cimport (
    FLOAT_RUN, MAX_MAGNITUDE, PADDING, SUM_MAGNITUDES, SUM_SQUARES, SUM_VALUES, choose_step, compute_dot_products,
    quantize_row, reduce_floats,
)
from simd.vector cimport count_groups, pow2, real


cdef struct Bound:
    BoundKind kind
    Py_ssize_t n_features
    const double* center
    double scale
    double slack      # 6 (n + 8) u
    double alignment  # alpha and lambda of `encode_int8`
    double balance
    # The width and scale of the original rows. They differ from `n_features` and `scale` if `is_projected`.
    Py_ssize_t rdist_features
    double rdist_scale
    bint is_projected
    bint is_product
    ProductBound product  # set only if `is_product`


cdef struct Encoder:
    float* values
    float* decoded
    int8_t* codes


cdef struct Encoded:
    const void* words      # four bytes each: one float, or four codes
    double bias            # -infinity for a row that is too large to bound
    double expected_error  # an estimate of rdist minus the bound; used only by heuristics
    float step             # the value of one unit of an int8 code


cdef inline bint is_bound_valid(const Bound* bound, DistanceKind distance_kind) noexcept nogil:
    if bound.kind == FLOAT32_DOT or bound.kind == INT8_DOT:
        return distance_kind == INNER_PRODUCT if bound.is_product else has_l2_bounds(distance_kind)
    if bound.kind == FLOAT32_MIN:
        return distance_kind == L1
    if bound.kind == FLOAT32_MAX:
        return distance_kind in (LINF, LP, L1)
    return bound.kind == FLOAT32_MISMATCH and distance_kind == HAMMING


cdef inline Py_ssize_t get_summation_depth(BoundKind kind, Py_ssize_t n_features) noexcept nogil:
    if kind == FLOAT32_DOT:
        return min(n_features, FLOAT_RUN + count_groups(FLOAT_RUN, n_features))
    return n_features


cdef inline Py_ssize_t count_row_words(const Bound* bound) noexcept nogil:
    return count_groups(4, bound.n_features) if bound.kind == INT8_DOT else bound.n_features


cdef inline Encoder encoder_alloc(char** arena, Py_ssize_t n_features) noexcept nogil:
    cdef Py_ssize_t padded = count_groups(PADDING, n_features) * PADDING
    cdef float* floats = <float*>arena_alloc(arena, 2 * padded * sizeof(float))
    return Encoder(floats, <float*>(<size_t>floats + padded * sizeof(float)), <int8_t*>arena_alloc(arena, padded))


cdef inline void encoder_clear(Encoder encoder, Py_ssize_t n_features) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(count_groups(PADDING, n_features) * PADDING):
        encoder.values[index] = 0


cdef inline Encoded encode_int8(const Bound* bound, Encoder encoder, float max_magnitude) noexcept nogil:
    """Quantise a row to int8, and compute the bias that compensates for the quantisation error.

    Write x = a + e and q = b + f, where a and b are the decoded values. For any alpha,

        x . q = a . b + (a - alpha b) . f + (b - alpha a) . e + alpha (a . e + b . f) + e . f.

    Use 2 v . w <= lambda |v|^2 + |w|^2 / lambda on the second and third terms, and with lambda = 1
    on the last. Then match = (1 - 2 alpha lambda) a . b, an exact integer times two steps, and

        bias(x) = (1 - lambda (1 + alpha^2)) |a|^2 + 2 (1 - alpha) a . e - |e|^2 / lambda.

    It is tightest with alpha the cosine between neighbours. With 0 <= alpha <= 1, 2**-20 <= lambda <= 1/4
    and size = |a|^2 + |e|^2 / lambda, the three dot products cost 2 g size, and all other roundings,
    those of the inputs and of a and e among them, 40 u size. Underflow grows by 1 / lambda at most.
    """
    cdef Py_ssize_t n_features = bound.n_features
    cdef double remainder = encoder.values[n_features - 1] if bound.is_projected else 0
    cdef float step = choose_step(encoder.values, n_features, max_magnitude)
    quantize_row(encoder.values, n_features, step, encoder.codes, encoder.decoded)
    cdef float products[3]
    compute_dot_products(encoder.decoded, encoder.values, n_features, products)
    cdef double decoded_square = products[0]
    cdef double cross_product = products[1]
    cdef double error_square = products[2] / bound.balance
    cdef double alpha = bound.alignment
    cdef double decoded_weight = 1 - bound.balance * (1 + alpha * alpha)
    cdef double bias = decoded_weight * decoded_square + 2 * (1 - alpha) * cross_product - error_square
    cdef double quantization_error = 2 * (error_square + bound.balance * (1 - alpha * alpha) * decoded_square)
    cdef double expected_error = quantization_error + 0.7 * remainder * remainder
    return Encoded(encoder.codes, bias - bound.slack * (decoded_square + error_square), expected_error, step)


cdef inline void center_row(const Bound* bound, const real* row, float* values) noexcept nogil:
    cdef const double* center = bound.center
    cdef double scale = bound.scale
    cdef Py_ssize_t feature
    for feature in range(bound.n_features):
        values[feature] = <float>((row[feature] - center[feature]) * scale)


cdef inline Encoded encode_centered_row(
    const Bound* bound, const Matrix* matrix, Py_ssize_t row, Encoder encoder
) noexcept nogil:
    cdef Py_ssize_t n_features = bound.n_features
    cdef float* values = encoder.values
    cdef double bias = 0
    cdef double size = 0
    if matrix.is_float64:
        center_row(bound, <const double*>matrix_get_row(matrix, row), values)
    else:
        center_row(bound, <const float*>matrix_get_row(matrix, row), values)
    cdef float max_magnitude = reduce_floats(MAX_MAGNITUDE, values, n_features)
    if max_magnitude > pow2(40):
        encoder_clear(encoder, n_features)
        return Encoded(values, -INFINITY, 0, 0)
    if bound.kind == INT8_DOT:
        return encode_int8(bound, encoder, max_magnitude)
    if bound.kind == FLOAT32_DOT:
        bias = size = reduce_floats(SUM_SQUARES, values, n_features)
    elif bound.kind == FLOAT32_MIN:
        bias = reduce_floats(SUM_VALUES, values, n_features)
        size = reduce_floats(SUM_MAGNITUDES, values, n_features)
    elif bound.kind == FLOAT32_MAX:
        size = max_magnitude
    return Encoded(values, bias - bound.slack * size, 0, 1)


cdef inline Encoded encode_row(
    const Bound* bound, const Matrix* matrix, Py_ssize_t row, Encoder encoder
) noexcept nogil:
    cdef Encoded encoded = encode_centered_row(bound, matrix, row, encoder)
    if bound.is_product and encoded.bias > -INFINITY:
        if matrix.is_float64:
            encoded.bias -= bound_offset(&bound.product, <const double*>matrix_get_row(matrix, row))
        else:
            encoded.bias -= bound_offset(&bound.product, <const float*>matrix_get_row(matrix, row))
    return encoded


cdef inline float compute_query_step(const Bound* bound, Encoded query) noexcept nogil:
    return query.step * (1 - 2 * bound.alignment * bound.balance)


cdef inline float compute_scaled_threshold(const Bound* bound, double bias, double scaled_limit) noexcept nogil:
    """Return the lowest score of a row whose lower bound is within `scaled_limit`, rounded down."""
    cdef double threshold = (bias - scaled_limit - bound.rdist_features * pow2(-90)) / 2
    return <float>max(threshold - fabs(threshold) * pow2(-23) - pow2(-120), -FLT_MAX)


cdef inline float compute_product_threshold(
    const Bound* bound, double bias, double limit, double query_factor
) noexcept nogil:
    """Return the lowest score of a row whose rounded float64 INNER_PRODUCT rdist could be within `limit`."""
    return compute_scaled_threshold(bound, bias, scale_product_limit(&bound.product, limit, query_factor))


cdef inline float compute_threshold(const Bound* bound, double bias, double limit) noexcept nogil:
    """Return the lowest score of a row whose rounded float64 rdist could be within `limit`.

    That rdist is below the true one by at most a relative `get_rdist_error`, and by 2**-1022 for each
    square that underflows.
    """
    cdef double n_features = bound.rdist_features
    limit = max(limit, 0.0) * (1 + get_rdist_error(n_features)) + n_features * pow2(-1022)
    if bound.kind != FLOAT32_MISMATCH:
        limit *= bound.rdist_scale
    if bound.kind == FLOAT32_DOT or bound.kind == INT8_DOT:
        limit *= bound.rdist_scale
    return compute_scaled_threshold(bound, bias, limit)
