# A listing yields the rows that a row filter allows for one query, in blocks of at most LISTING_BLOCK_ROWS.
#
# Its candidates come from a *cover*: a set of leaves, such that every row that passes the condition is in the ranges
# of one of them. The cover of an OR is the union of its operands' covers, and that of an AND is the smallest of them.
# A leaf's candidates are spans of its sorted keys. The rows that are not yet sorted, the tail, are all candidates.
from libc.stdint cimport int16_t, int64_t, uint64_t, uint8_t
from libc.string cimport memmove

from core.block_sizes cimport LISTING_BLOCK_ROWS
from core.conditions cimport (
    ANY_OF, LEAF, MAX_CONDITION_NODES, Condition, apply_ranges, count_keys_below, get_first_range,
)
from core.row_filter cimport RowFilter, row_filter_apply_to_rows, row_filter_is_active
from simd.vector cimport count_bits, find_lowest_bit, find_nonzero_bytes, prefetch


cdef struct Listing:
    const int64_t* rows  # the candidates of every query, or NULL to take them from the condition
    Py_ssize_t n_listed
    Py_ssize_t n_rows    # of the index


# The iteration state of one query.
cdef struct ListingCursor:
    const RowFilter* row_filter
    Py_ssize_t query_index
    Py_ssize_t n_rows
    Py_ssize_t n_candidates
    const int64_t* span  # the unread row indices of the current span
    const int64_t* span_end
    Py_ssize_t cover_index  # the current leaf
    Py_ssize_t next_range   # of that leaf
    Py_ssize_t tail_row     # the first unread row of the tail
    Py_ssize_t cover_size
    int16_t cover[MAX_CONDITION_NODES]  # offsets from the root condition


cdef inline Py_ssize_t get_max_candidates(Py_ssize_t n_rows) noexcept nogil:
    """Return the count from which testing every row in order is cheaper than reading the candidates' keys."""
    return n_rows // 4


cdef inline Py_ssize_t find_span(const Condition* leaf, Py_ssize_t range_index, Py_ssize_t* start) noexcept nogil:
    """Return how many sorted keys are in a range, and write the position of the first."""
    start[0] = count_keys_below(leaf.sorted_keys, leaf.n_sorted, leaf.lows[range_index], False)
    return max(0, count_keys_below(leaf.sorted_keys, leaf.n_sorted, leaf.highs[range_index], True) - start[0])


cdef inline Py_ssize_t count_leaf_candidates(
    const Condition* leaf, Py_ssize_t query_index, Py_ssize_t max_count
) noexcept nogil:
    """Return how many sorted keys are in the leaf's ranges. Counting stops once it reaches `max_count`."""
    cdef Py_ssize_t first_range = get_first_range(leaf, query_index)
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t range_index, start
    if leaf.shared_count >= 0:
        return leaf.shared_count
    for range_index in range(first_range, first_range + leaf.n_ranges):
        count += find_span(leaf, range_index, &start)
        if count >= max_count:
            break
    return count


cdef inline Py_ssize_t append_cover(ListingCursor* cursor, const Condition* condition) noexcept nogil:
    """Append the cover of `condition` to the cursor's, and return its number of candidates."""
    cdef const Condition* operand = condition + 1
    cdef Py_ssize_t first = cursor.cover_size
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t operand_first, operand_count
    if condition.kind == LEAF:
        cursor.cover[first] = <int16_t>(condition - cursor.row_filter.condition)
        cursor.cover_size += 1
        return count_leaf_candidates(condition, cursor.query_index, get_max_candidates(cursor.n_rows))
    while operand < condition + condition.size:
        operand_first = cursor.cover_size
        operand_count = append_cover(cursor, operand)
        if condition.kind == ANY_OF or operand_first == first:
            count += operand_count
        elif operand_count < count:
            count = operand_count
            memmove(cursor.cover + first, cursor.cover + operand_first, 2 * (cursor.cover_size - operand_first))
            cursor.cover_size -= operand_first - first
        else:
            cursor.cover_size = operand_first
        operand += operand.size
    return count


cdef inline const Condition* get_cover_leaf(const ListingCursor* cursor, Py_ssize_t cover_index) noexcept nogil:
    return cursor.row_filter.condition + cursor.cover[cover_index]


cdef inline void listing_start(
    ListingCursor* cursor, const Listing* listing, const RowFilter* row_filter, Py_ssize_t query_index
) noexcept nogil:
    cdef Py_ssize_t cover_index
    cursor.row_filter = row_filter
    cursor.query_index = query_index
    cursor.n_rows = cursor.tail_row = listing.n_rows
    cursor.n_candidates = listing.n_listed
    cursor.span = listing.rows
    cursor.span_end = listing.rows if listing.rows == NULL else listing.rows + listing.n_listed
    cursor.cover_size = cursor.cover_index = cursor.next_range = 0
    if listing.rows != NULL:
        return
    if row_filter.condition != NULL:
        cursor.n_candidates = append_cover(cursor, row_filter.condition)
    for cover_index in range(cursor.cover_size):
        cursor.tail_row = min(cursor.tail_row, get_cover_leaf(cursor, cover_index).n_sorted)
    cursor.n_candidates += listing.n_rows - cursor.tail_row
    if row_filter.condition == NULL or cursor.n_candidates >= get_max_candidates(listing.n_rows):
        cursor.cover_size = cursor.tail_row = 0
        cursor.n_candidates = listing.n_rows


cdef inline bint advance_span(ListingCursor* cursor) noexcept nogil:
    """Move to the next span that is not empty, unless the current one has unread rows. Return False if none is left."""
    cdef const Condition* leaf
    cdef Py_ssize_t start, length
    while cursor.span == cursor.span_end and cursor.cover_index < cursor.cover_size:
        leaf = get_cover_leaf(cursor, cursor.cover_index)
        if cursor.next_range == leaf.n_ranges:
            cursor.cover_index += 1
            cursor.next_range = 0
            continue
        length = find_span(leaf, get_first_range(leaf, cursor.query_index) + cursor.next_range, &start)
        cursor.next_range += 1
        cursor.span = leaf.order + start
        cursor.span_end = cursor.span + length
    return cursor.span != cursor.span_end


cdef inline bint listing_has_next(ListingCursor* cursor) noexcept nogil:
    return advance_span(cursor) or cursor.tail_row < cursor.n_rows


cdef inline Py_ssize_t keep_allowed_rows(
    const ListingCursor* cursor, const RowFilter* row_filter, int64_t* rows, Py_ssize_t count, Py_ssize_t cover_index
) noexcept nogil:
    """Compact the allowed `rows` in place, and return their count. They are from that leaf of the cover, unless -1.

    A row that is also in an earlier leaf or in the tail is dropped, so that each is listed once.
    """
    cdef const Condition* implied = NULL if cover_index < 0 else get_cover_leaf(cursor, cover_index)
    cdef Py_ssize_t end_row = cursor.n_rows if cover_index < 0 else cursor.tail_row
    cdef Py_ssize_t kept_count = 0
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t earlier_index
    cdef uint64_t hits
    while start < count:
        hits = ~<uint64_t>0 >> max(0, start + 64 - count)
        hits = row_filter_apply_to_rows(row_filter, cursor.query_index, rows + start, hits, implied)
        for earlier_index in range(cover_index):
            hits &= ~apply_ranges(get_cover_leaf(cursor, earlier_index), cursor.query_index, rows + start, hits)
        while hits:
            rows[kept_count] = rows[start + find_lowest_bit(hits)]
            kept_count += rows[kept_count] < end_row
            hits &= hits - 1
        start += 64
    return kept_count


cdef inline Py_ssize_t read_spans(ListingCursor* cursor, int64_t* rows) noexcept nogil:
    """Write the allowed rows among the next candidates of the current leaf, and return their count."""
    cdef Py_ssize_t cover_index = cursor.cover_index
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t length, position
    while count < LISTING_BLOCK_ROWS and advance_span(cursor) and cursor.cover_index == cover_index:
        length = min(LISTING_BLOCK_ROWS - count, <Py_ssize_t>(cursor.span_end - cursor.span))
        for position in range(length):
            rows[count + position] = cursor.span[position]
        cursor.span += length
        count += length
    if not row_filter_is_active(cursor.row_filter):
        return count
    return keep_allowed_rows(cursor, cursor.row_filter, rows, count, cover_index if cursor.cover_size else -1)


cdef inline Py_ssize_t read_mask(
    const uint8_t* mask, Py_ssize_t* position, Py_ssize_t end, int64_t* rows
) noexcept nogil:
    """Write the next rows that `mask` allows, reading complete 64-row words, and return their count.

    A branch on whether a word is zero would be unpredictable, so the nonzero words are first collected without one.
    """
    cdef uint64_t words[LISTING_BLOCK_ROWS]
    cdef int64_t word_starts[LISTING_BLOCK_ROWS]
    cdef Py_ssize_t start = position[0]
    cdef Py_ssize_t n_words = 0
    cdef Py_ssize_t row_count = 0
    cdef Py_ssize_t word_index
    cdef uint64_t bits
    while start + 64 <= end and row_count + 64 <= LISTING_BLOCK_ROWS:
        prefetch(mask + min(start + 2048, end))
        bits = find_nonzero_bytes(mask + start)
        words[n_words] = bits
        word_starts[n_words] = start
        n_words += bits != 0
        row_count += count_bits(bits)
        start += 64
    position[0] = start
    row_count = 0
    for word_index in range(n_words):
        bits = words[word_index]
        while bits:  # two bits per iteration, so that most words of a sparse mask need one iteration
            rows[row_count] = word_starts[word_index] + find_lowest_bit(bits)
            bits &= bits - 1
            rows[row_count + 1] = word_starts[word_index] + find_lowest_bit(bits | <uint64_t>1 << 63)
            row_count += 1 + (bits != 0)
            bits &= bits - 1
    return row_count


cdef inline Py_ssize_t listing_read_next(ListingCursor* cursor, int64_t* rows) noexcept nogil:
    """Write the allowed rows of the next block of candidates, and return their count. Requires `listing_has_next`.

    The count is at most LISTING_BLOCK_ROWS. `rows` must have capacity for LISTING_BLOCK_ROWS + 1 elements.
    """
    cdef Py_ssize_t start = cursor.tail_row
    cdef Py_ssize_t count, position
    cdef RowFilter residual_filter = cursor.row_filter[0]
    if cursor.span != cursor.span_end:
        return read_spans(cursor, rows)
    if residual_filter.mask != NULL and start + 64 <= cursor.n_rows:
        count = read_mask(residual_filter.mask, &cursor.tail_row, cursor.n_rows, rows)
        residual_filter.mask = NULL
        if not row_filter_is_active(&residual_filter):
            return count
    else:
        count = min(<Py_ssize_t>LISTING_BLOCK_ROWS, cursor.n_rows - start)
        cursor.tail_row += count
        for position in range(count):
            rows[position] = start + position
    return keep_allowed_rows(cursor, &residual_filter, rows, count, -1)
