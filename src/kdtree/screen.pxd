# Distances in float32, and the error bound that lets them replace exact distances.
#
# A screened tree keeps each row as x' = float32(x - c), for a centre c that lies among the rows. (Float32 rows are kept
# as they are, with c = 0.) Queries are rounded likewise. The *screened* rdist S of a row is its L2, L1 or LINF rdist
# from q' computed in float32, starting from FLOOR and not 0, so that it is never subnormal. That takes half the bytes
# and a quarter of the arithmetic of the exact rdist. COSINE is screened as L2.
#
# Claim: if the reference ranks row y no later than row x, then S(y) <= widen_rdists(S(x)).
#
# Proof. Let | | be the metric's norm, root( ) the square root for L2 and otherwise nothing, u = 2**-24, and
# r = |x - q|.
#
# 1. Rounding moves q by at most 1.001 u |q - c|, and a row by at most 1.001 u |x - c| <= 1.001 u (|q - c| + r).
#    Float32 rows are not moved, nor is a float32 query beside them. So with m of the two moved, and
#    e = 1.001 m u |q - c|, |x' - q'| is within 1.001 u r + e of r.
# 2. Computing S takes at most d + 3 roundings of each term, and d <= 2**20, so S is within a factor 1 + g of its true
#    value, with g = 1.07 (d + 3) u. Underflow and FLOOR move root(S) by at most t = 2**-59.
# 3. The reference's rdists are within a relative (3 d + 10) 2**-53 < 2**-31 (see `get_rdist_error`), and their
#    underflow is far below t. So r(y) exceeds r(x) by less than u r(x) / 64 + t.
#
# Going from S(x) to r(x), to r(y), and to S(y) gives
#
#     root(S(y)) <= root((1 + g)^2 (1 + 4.2 u)) (root(S(x)) + (1 + g) (2.001 e + 3.1 t)).
#
# `widen_rdists` uses the margin 2.5 m u |q - c| + 4 t, where |q - c| is computed in float32 and so may be 7% too low.
# Its gain is (1 + 2.5 (d + 12) u) (1 + KEY_ERROR)^2, which leaves 9 u for its own roundings. The last factor lets both
# S(x) and S(y) be replaced by their keys (see keys.pxd). The same steps show S(y) <= widen_rdists(limit) for any limit
# that y's exact rdist is within, which is how a single query is screened.
#
# A query is screened only if its margin is at most MAX_MARGIN, which an infinite or NaN one is not. So all of q' is
# finite, and overflow can only make S infinite. That happens only to rows whose S would be over MAX_SCREENED, so a
# widened limit below that is safe, and no other is relied on.
#
# Rounding is monotonic, so a box's nearest point has an S no larger than that of any row inside it.
from libc.stdint cimport uint32_t, uint64_t

from core.block_sizes cimport KEY_SLOT_BITS
from core.enums cimport COSINE, L1, L2, LINF, DistanceKind
from core.matrix cimport Matrix, matrix_get_row
from distance.terms cimport L1Term, L2Term, LinfTerm
from kdtree.tree cimport Tree
from simd.vector cimport (
    LANES, PACKET_SIZE, find_lowest_bit, floats, floats_abs, floats_add, floats_fma, floats_le, floats_load_strips,
    floats_max, floats_min, floats_mul, floats_splat, floats_sqrt, floats_sub,
)

ctypedef fused Norm:
    L2Term
    L1Term
    LinfTerm


cdef extern from *:
    const float FLOOR "0x1p-120f"
    const float UNDERFLOW "0x1p-59f"  # t in the proof
    const float MAX_MARGIN "0x1p40f"
    const float MAX_SCREENED "0x1p120f"


# Tag types for the number of leaf rows to screen. A fixed-length loop saves more than the extra rows cost.
cdef struct Rows16:
    char unused
cdef struct Rows32:
    char unused
cdef struct Rows48:
    char unused
cdef struct Rows64:
    char unused

ctypedef fused RowTag:
    Rows16
    Rows32
    Rows48
    Rows64

cdef struct TwoQueries:  # two arbitrary lanes
    char unused
cdef struct EightQueries:  # eight consecutive lanes
    char unused

ctypedef fused QueryCountTag:
    TwoQueries
    EightQueries


cdef inline bint can_screen(DistanceKind kind) noexcept nogil:
    return kind in (L2, L1, LINF, COSINE)


cdef inline float compute_gain(const Tree* tree, Py_ssize_t n_features) noexcept nogil:
    cdef double key_error = 1.001 / (1 << 23 - KEY_SLOT_BITS)
    cdef double gain = (1 + 2.5 * (n_features + 12) / (1 << 24)) * (1 + key_error) * (1 + key_error)
    return <float>(1 + (gain - 1) * tree.gain_slack)


cdef inline void convert_query(
    const Tree* tree, const Matrix* queries, Py_ssize_t query_index, float* output, Py_ssize_t stride
) noexcept nogil:
    """Write the query minus `tree.center` to `output` as float32, with `stride` elements between features."""
    cdef const char* row = matrix_get_row(queries, query_index)
    cdef const double* center = tree.center
    cdef Py_ssize_t feature
    cdef double value
    cdef bint is_float64 = queries.is_float64
    for feature in range(queries.n_features):
        value = (<const double*>row)[feature] if is_float64 else (<const float*>row)[feature]
        output[feature * stride] = <float>(value - center[feature])


cdef inline floats compute_margins(
    Norm* norm, const Tree* tree, const Matrix* queries, floats center_rdists
) noexcept nogil:
    """Return the queries' margins, from their screened rdists to the centre. A margin over MAX_MARGIN is invalid."""
    cdef int n_roundings = 2 if tree.is_float64 else 1 if queries.is_float64 else 0
    cdef floats factor = floats_splat(<float>(2.5 * n_roundings / (1 << 24) * tree.margin_slack))
    cdef floats center_distances = floats_sqrt(center_rdists) if Norm is L2Term else center_rdists
    return floats_fma(center_distances, factor, floats_splat(4 * UNDERFLOW))


cdef inline floats widen_rdists(Norm* norm, floats rdists, floats margins, floats gain) noexcept nogil:
    if Norm is L2Term:
        rdists = floats_add(floats_sqrt(rdists), margins)
        return floats_mul(floats_mul(rdists, rdists), gain)
    else:
        return floats_mul(floats_add(rdists, margins), gain)


cdef inline floats add_difference(Norm* norm, floats total, floats difference) noexcept nogil:
    if Norm is L2Term:
        return floats_fma(difference, difference, total)
    elif Norm is L1Term:
        return floats_add(total, floats_abs(difference))
    else:
        return floats_max(total, floats_abs(difference))


cdef inline uint64_t screen_rows(
    Norm* norm, RowTag* row_tag, const float* strips, const float* queries, Py_ssize_t stride,
    Py_ssize_t n_features, const float* limits, uint32_t active_mask,
) noexcept nogil:
    cdef int n_rows = 16 if RowTag is Rows16 else 32 if RowTag is Rows32 else 48 if RowTag is Rows48 else 64
    cdef int n_vectors = n_rows // PACKET_SIZE
    cdef floats rdists[8]
    cdef floats value, column
    cdef Py_ssize_t pitch = n_features * LANES
    cdef Py_ssize_t lane, feature, i
    cdef uint64_t passed_mask = 0
    while active_mask:
        lane = find_lowest_bit(active_mask)
        active_mask &= active_mask - 1
        for i in range(n_vectors):
            rdists[i] = floats_splat(FLOOR)
        for feature in range(n_features):
            value = floats_splat(queries[feature * stride + lane])
            for i in range(n_vectors):
                column = floats_load_strips(strips + i * PACKET_SIZE * n_features + feature * LANES, pitch)
                rdists[i] = add_difference(norm, rdists[i], floats_sub(value, column))
        for i in range(n_vectors):
            passed_mask |= <uint64_t>floats_le(rdists[i], floats_splat(limits[lane])) << i * PACKET_SIZE
    return passed_mask


cdef inline uint64_t screen_leaf(
    Norm* norm, const float* strips, int row_count, const float* queries, Py_ssize_t stride, Py_ssize_t n_features,
    const float* limits, uint32_t active_mask,
) noexcept nogil:
    """Return the mask of a leaf's rows that are within the limit of any query in `active_mask`. Each lane is a row."""
    cdef uint64_t passed_mask
    if row_count > 48:
        passed_mask = screen_rows(norm, <Rows64*>NULL, strips, queries, stride, n_features, limits, active_mask)
    elif row_count > 32:
        passed_mask = screen_rows(norm, <Rows48*>NULL, strips, queries, stride, n_features, limits, active_mask)
    elif row_count > 16:
        passed_mask = screen_rows(norm, <Rows32*>NULL, strips, queries, stride, n_features, limits, active_mask)
    else:
        passed_mask = screen_rows(norm, <Rows16*>NULL, strips, queries, stride, n_features, limits, active_mask)
    return passed_mask & ~<uint64_t>0 >> (64 - row_count)


cdef inline void screen_boxes(
    Norm* norm, QueryCountTag* count_tag, const float* boxes, const float* queries, const int* query_lanes,
    Py_ssize_t n_features, floats* box_rdists,
) noexcept nogil:
    """Write the screened rdists from several queries to a node's boxes. Interleaving the sums hides their latency."""
    cdef int n_lanes = 2 if QueryCountTag is TwoQueries else LANES
    cdef int i
    cdef floats low, high, value, nearest_point
    cdef Py_ssize_t feature
    for i in range(n_lanes):
        box_rdists[i] = floats_splat(FLOOR)
    for feature in range(n_features):
        low = floats_load_strips(boxes + 2 * feature * LANES, 0)
        high = floats_load_strips(boxes + (2 * feature + 1) * LANES, 0)
        for i in range(n_lanes):
            value = floats_splat(
                queries[feature * PACKET_SIZE + (query_lanes[i] if QueryCountTag is TwoQueries else i)]
            )
            nearest_point = floats_min(floats_max(value, low), high)
            box_rdists[i] = add_difference(norm, box_rdists[i], floats_sub(value, nearest_point))
