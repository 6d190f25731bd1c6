# Accumulates each row's match with a query from the postings of the query's features, one cache block at a time.
# The matches bound the rdists from below. In the index's scaled units,
#
#     rdist(x, q) = size(x) + size(q) - 2 * match(x, q)
#
#     kind    match, over the features that both have
#     L2      the sum of x q; COSINE is bounded as L2
#     L1      the sum of min(|x|, |q|) where the signs agree
#
# Rounding. Let u = 2**-24, m the query's stored values, and S = size(x) + size(q). The magnitudes of the match's terms
# add up to at most S / 2. A term is rounded at most three times before the m additions, so with m <= 2**20 twice the
# match is off by at most 1.07 (m + 3) u S. The sizes are added up in float64, which costs at most 2**31 * 2**-53 = 4 u.
# Rounding a size to float32 and shrinking it costs 3 u size(x). The score, or the equivalent minimum match, is
# one more rounding of a number under S, which counts twice. That is under 1.07 (m + 12) u S in all, and both sizes
# are reduced by the fraction slack = 1.1 (m + 16) u.
#
# A row's values are under 2**30 and a query's at most 2**60, so nothing overflows, and underflow costs less than
# 2**-88 for each of the m terms and for the size. A query outside these limits falls back to a full scan.
#
# INNER_PRODUCT has L2's match. Its rdist is -match, and its score the match. The magnitudes of the terms add up to at
# most |x| |q|, so the match is off by at most 1.07 (m + 3) u |x| |q|. The reference's sum of at most m non-zero terms,
# and all other float64 roundings, cost under u |x| |q|. The stored sizes give |x| |q| to a relative 5 u. So a margin
# of slack * |q| * max |x|, plus the underflow terms, encloses the reference's rdist on both sides.
from libc.float cimport FLT_MAX
from libc.math cimport fabs, sqrt
from libc.stdint cimport int32_t

from core.enums cimport INNER_PRODUCT, L1
from core.matrix cimport SparseRow
from distance.terms cimport get_rdist_error, has_l2_bounds
from simd.vector cimport pow2, prefetch
from sparse.inverted cimport Feature, Inverted, Posting, compute_row_size, find_feature, is_common, to_indexed_value


cdef struct Product:
    char unused
cdef struct Overlap:
    char unused

ctypedef fused Match:
    Product
    Overlap


# A query's position in the posting list of one of its features.
cdef struct Cursor:
    const Posting* next
    const Posting* end  # NULL for a common feature
    float value


# One query, prepared for one segment.
cdef struct Accumulation:
    const Inverted* index
    Cursor* cursors
    Py_ssize_t n_cursors
    Py_ssize_t n_values
    double size
    double slack
    float row_factor  # (1 - slack) / 2, or 0 for INNER_PRODUCT: a row's score is match - row_factor * size
    double product_margin  # for INNER_PRODUCT


cdef inline bint accumulation_start(Accumulation* state, const Inverted* index, SparseRow query) noexcept nogil:
    """Initialise `state` for `query`. Return False if the query is outside the limits of the error bound."""
    cdef const Feature* feature
    cdef const Posting* start
    cdef Py_ssize_t entry
    cdef double value
    state.index = index
    state.n_cursors = 0
    state.n_values = query.count
    if query.count > 1 << 20:
        return False
    for entry in range(query.count):
        value = to_indexed_value(index.kind, index.scale, query.values[entry])
        if not fabs(value) <= pow2(60):
            return False
        feature = find_feature(index, query.columns[entry])
        start = index.postings + feature.start
        state.cursors[state.n_cursors] = Cursor(start, start + feature.count, <float>value)
        if is_common(index, feature):
            state.cursors[state.n_cursors].end = NULL
        prefetch(start)
        state.n_cursors += feature.count > 0
    state.size = compute_row_size(index.kind, index.scale, query)
    state.slack = 1.1 * (query.count + 16) * pow2(-24) * index.slack
    state.row_factor = <float>((1 - state.slack) / 2)
    if index.kind == INNER_PRODUCT:
        state.row_factor = 0
        state.product_margin = (query.count + 1) * pow2(-88) + state.slack * sqrt(
            state.size * (index.sizes[index.rows.n_rows - 1] + pow2(-120))  # the size may have underflowed
        )
    return True


cdef inline float compute_score_threshold(const Accumulation* state, double limit) noexcept nogil:
    """Return the minimum score of a row whose rounded float64 rdist could be within `limit`.

    That rdist is below the true one by at most a relative `get_rdist_error`, and by 2**-1022 for each
    square that underflows. The threshold is rounded down.
    """
    cdef double n_terms = state.index.max_row_length + state.n_values
    cdef double threshold
    if state.index.kind == INNER_PRODUCT:  # no match reaches 2**120, so the clamp only keeps the threshold finite
        limit = (limit + n_terms * pow2(-1022)) * state.index.scale * state.index.scale
        threshold = min(-limit, pow2(120)) - state.product_margin
    else:
        limit = (limit * (1 + get_rdist_error(n_terms)) + n_terms * pow2(-1022)) * state.index.scale
        if has_l2_bounds(state.index.kind):
            limit *= state.index.scale
        threshold = state.size * state.row_factor - (limit + (state.n_values + 1) * pow2(-88)) / 2
    return <float>max(threshold - fabs(threshold) * pow2(-23) - pow2(-120), -FLT_MAX)


cdef inline double compute_rdist_limit(const Accumulation* state, float score, double size) noexcept nogil:
    """Return the maximum rounded float64 rdist of a row with a score >= `score` and a size <= `size`.

    The lower bound subtracts slack * S, and its rounding error is under slack * S too. The other terms are those of
    `compute_score_threshold`.
    """
    cdef double n_terms = state.index.max_row_length + state.n_values
    if state.index.kind == INNER_PRODUCT:
        return (state.product_margin - score) / state.index.scale / state.index.scale + (n_terms + 1) * pow2(-1022)
    cdef double limit = 2 * (state.size * state.row_factor - score) + 2.1 * state.slack * (state.size + size)
    limit = (limit + (state.n_values + 1) * pow2(-88)) / state.index.scale
    if has_l2_bounds(state.index.kind):
        limit /= state.index.scale
    return limit * (1 + get_rdist_error(n_terms)) + (n_terms + 1) * pow2(-1022)


cdef inline float compute_match_term(Match* match, float row, float query) noexcept nogil:
    if Match is Product:
        return row * query
    else:
        return max(min(row if query > 0 else -row, query if query > 0 else -query), 0)


cdef inline Py_ssize_t add_postings(
    Match* match, Cursor* cursor, float* matches, int32_t first_slot, Py_ssize_t slot_count
) noexcept nogil:
    """Add one feature's terms to `matches`, and advance `cursor`. Return the cost, in postings."""
    cdef const Posting* posting = cursor.next
    cdef const Posting* end = cursor.end
    cdef const float* column = <const float*>posting + first_slot
    cdef float value = cursor.value
    cdef float term
    cdef Py_ssize_t stop = first_slot + slot_count
    cdef Py_ssize_t offset
    if end == NULL:
        for offset in range(slot_count):
            matches[offset] += compute_match_term(match, column[offset], value)
        return slot_count // 6
    while end - posting >= 8 and posting[7].slot < stop:
        for offset in range(8):
            term = compute_match_term(match, posting[offset].value, value)
            matches[<Py_ssize_t>posting[offset].slot - first_slot] += term
        posting += 8
    while posting != end and posting.slot < stop:
        matches[<Py_ssize_t>posting.slot - first_slot] += compute_match_term(match, posting.value, value)
        posting += 1
    for offset in range(4):  # the hardware prefetcher cannot track this many short streams
        prefetch(posting + 8 * (offset + 1))
    cdef Py_ssize_t posting_count = posting - cursor.next
    cursor.next = posting
    return posting_count


cdef inline Py_ssize_t accumulate_block(
    Accumulation* state, float* matches, Py_ssize_t first_slot, Py_ssize_t slot_count
) noexcept nogil:
    """Add to `matches` for `slot_count` slots starting at `first_slot`. Return the cost, in postings."""
    cdef Py_ssize_t work = 8 * state.n_cursors
    cdef Py_ssize_t cursor_index
    for cursor_index in range(state.n_cursors):
        if state.index.kind == L1:
            work += add_postings(<Overlap*>NULL, state.cursors + cursor_index, matches, <int32_t>first_slot, slot_count)
        else:
            work += add_postings(<Product*>NULL, state.cursors + cursor_index, matches, <int32_t>first_slot, slot_count)
    return work
