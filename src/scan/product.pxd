# Converts the Euclidean bounds of bound.pxd into lower bounds on INNER_PRODUCT's rdist, which is -x . q.
#
# A query's length does not change its neighbours, but the Euclidean bounds are tight only for queries near the rows. So
# the bound gets p = t q, for a factor t > 0 that makes p as long as a typical row. In scaled units, with the centre c,
#
#     -2 x . p = |x - p|^2 - offset(x) - offset(p) - 2 |c|^2,    offset(v) = |v|^2 - |c|^2 = (v - c) . (v - c + 2 c).
#
# So each bias is reduced by its offset, and the limit becomes 2 t limit + 2 |c|^2. The tile is unchanged.
#
# Rounding in float32, with u, n and g as in bound.pxd. The offset is part of one term of the score, so storing and
# summing it costs at most (g + 2 u) |offset|. Each bias is reduced by a further 6 (n + 8) u |offset|.
#
# Rounding in float64. Let w = 2**-53, d <= 2**20 the features, and size(v) = |v - c|^2 + |c|^2, so |v|^2 <= 2 size(v).
# Let S = size(x) + size(p). The magnitudes of the terms of 2 x . p add up to at most 2 S. To first order:
#
# 1. The reference's sum rounds each term at most d times, which costs 2 d w S. Rounding t q costs 2 w S.
# 2. The magnitudes of an offset's terms add up to at most 2 size, so the two offsets cost 2 (d + 4) w S.
# 3. Computing 2 |c|^2 costs d w S, and adding it to the limit at most 4 w S beyond a relative error of the limit.
#
# That is (5 d + 14) w S. Each bias is reduced by 8 (d + 8) w size, of which at least 0.93 remains after the float32
# sum. `scale_product_limit` covers the limit's own rounding, and the reference's products that underflow.
#
# Range. |c| <= 2**40, and bound.pxd bounds only rows within 2**40 of c in each coordinate, so |offset| < 2**101.
# With a scale of at most 2**480, underflow in t q, t limit and the offsets costs less than d * 2**-110.
from libc.float cimport DBL_MAX
from libc.math cimport fabs, sqrt

from core.matrix cimport Matrix, matrix_read
from distance.terms cimport get_rdist_error
from simd.vector cimport (
    LANES, lanes, lanes_add, lanes_load, lanes_mul, lanes_read, lanes_splat, lanes_store, lanes_sub, pow2, real,
)


cdef struct ProductBound:
    const double* center
    double scale
    Py_ssize_t n_features
    double center_square  # |c|^2
    double offset_slack   # 6 (n + 8) u
    double size_slack     # 8 (d + 8) w


cdef inline double sum_lanes(lanes values) noexcept nogil:
    cdef double parts[LANES]
    cdef double total = 0
    cdef int lane
    lanes_store(parts, values)
    for lane in range(LANES):
        total += parts[lane]
    return total


cdef inline double sum_scaled_squares(const double* values, Py_ssize_t count, double scale) noexcept nogil:
    cdef lanes squares = lanes_splat(0)
    cdef lanes scaled
    cdef Py_ssize_t index
    for index in range(count // LANES):
        scaled = lanes_mul(lanes_load(values + index * LANES), lanes_splat(scale))
        squares = lanes_add(squares, lanes_mul(scaled, scaled))
    cdef double total = sum_lanes(squares)
    for index in range(count - count % LANES, count):
        total += (values[index] * scale) * (values[index] * scale)
    return total


cdef inline ProductBound create_product_bound(
    const double* center, double scale, Py_ssize_t n_features, double offset_slack, double slack_multiplier
) noexcept nogil:
    return ProductBound(
        center, scale, n_features, sum_scaled_squares(center, n_features, scale), offset_slack * slack_multiplier,
        2 * get_rdist_error(n_features) * slack_multiplier,
    )


cdef inline double bound_offset(const ProductBound* bound, const real* row) noexcept nogil:
    """Return the row's offset plus both of its rounding margins."""
    cdef Py_ssize_t n_features = bound.n_features
    cdef lanes scale = lanes_splat(bound.scale)
    cdef lanes squares = lanes_splat(0)
    cdef lanes products = squares
    cdef lanes centers, differences
    cdef double difference
    cdef Py_ssize_t index
    for index in range(n_features // LANES):
        centers = lanes_load(bound.center + index * LANES)
        differences = lanes_mul(lanes_sub(lanes_read(row + index * LANES), centers), scale)
        squares = lanes_add(squares, lanes_mul(differences, differences))
        products = lanes_add(products, lanes_mul(differences, lanes_mul(centers, scale)))
    cdef double square = sum_lanes(squares)
    cdef double product = sum_lanes(products)
    for index in range(n_features - n_features % LANES, n_features):
        difference = (row[index] - bound.center[index]) * bound.scale
        square += difference * difference
        product += difference * (bound.center[index] * bound.scale)
    cdef double offset = square + 2 * product
    return offset + bound.offset_slack * fabs(offset) + bound.size_slack * (square + bound.center_square)


cdef inline void rescale_queries(
    const ProductBound* bound, const Matrix* queries, double* rescaled, double* factors
) noexcept nogil:
    """Write each query's p and t. Any t > 0 is valid, and the scale is tuned so that a typical |x - c| is about 1."""
    cdef double row_length = sqrt(bound.center_square + 1) / bound.scale
    cdef double factor
    cdef double* query
    cdef Py_ssize_t query_index, feature
    for query_index in range(queries.n_rows):
        query = rescaled + query_index * queries.n_features
        matrix_read(queries, query_index, query)
        factor = row_length / sqrt(sum_scaled_squares(query, queries.n_features, 1))
        if not 0 < factor <= DBL_MAX:
            factor = 1
        factors[query_index] = factor
        for feature in range(queries.n_features):
            query[feature] *= factor


cdef inline double scale_product_limit(const ProductBound* bound, double limit, double factor) noexcept nogil:
    """Return 2 t `limit` + 2 |c|^2, rounded up. Raising a limit is safe, so a very negative one is clamped."""
    limit = max((limit + bound.n_features * pow2(-1022)) * factor, -DBL_MAX)
    limit = max(limit * bound.scale * bound.scale * 2, -pow2(120))
    return limit + fabs(limit) * pow2(-50) + 2 * bound.center_square + bound.n_features * pow2(-110)
