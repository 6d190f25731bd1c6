# Estimates how many rows a row filter allows, by testing a sample of a listing's candidates.
# Unlike a product of the conditions' selectivities, this holds for correlated attributes too.
from libc.stdint cimport int64_t

from core.conditions cimport LEAF, Condition
from core.listing cimport ListingCursor, advance_span, keep_allowed_rows


cdef enum:
    SAMPLE_BLOCK_ROWS = 32
    MAX_SAMPLED_ROWS = 1024
    CANDIDATES_PER_SAMPLED_ROW = 16  # so that sampling costs a small fraction of listing
    SUFFICIENT_HITS = 6


cdef inline double sample_all_rows(const ListingCursor* cursor) noexcept nogil:
    """Return the allowed fraction. Steps of the golden ratio keep every prefix of the sample evenly spread."""
    cdef Py_ssize_t max_sampled = min(<Py_ssize_t>MAX_SAMPLED_ROWS, cursor.n_rows // CANDIDATES_PER_SAMPLED_ROW)
    cdef Py_ssize_t step = <Py_ssize_t>(cursor.n_rows * 0.6180339887498949)
    cdef Py_ssize_t n_sampled = 0
    cdef Py_ssize_t n_allowed = 0
    cdef Py_ssize_t row = 0
    cdef Py_ssize_t position
    cdef int64_t rows[SAMPLE_BLOCK_ROWS]
    while n_sampled < max_sampled and n_allowed < SUFFICIENT_HITS:
        for position in range(SAMPLE_BLOCK_ROWS):
            row += step + 1 - cursor.n_rows * (row + step + 1 >= cursor.n_rows)
            rows[position] = row
        n_allowed += keep_allowed_rows(cursor, cursor.row_filter, rows, SAMPLE_BLOCK_ROWS, -1)
        n_sampled += SAMPLE_BLOCK_ROWS
    return (n_allowed + 0.5) / (n_sampled + 0.5)


cdef inline double sample_spans(ListingCursor* cursor) noexcept nogil:
    """Return the allowed fraction of evenly spaced candidates. This consumes the cursor's spans."""
    cdef Py_ssize_t step = cursor.n_candidates // SAMPLE_BLOCK_ROWS + 1
    cdef Py_ssize_t offset = step // 2
    cdef Py_ssize_t n_sampled = 0
    cdef Py_ssize_t n_allowed = 0
    cdef Py_ssize_t count
    cdef int64_t rows[SAMPLE_BLOCK_ROWS]
    while advance_span(cursor):
        count = 0
        while offset < cursor.span_end - cursor.span and count < SAMPLE_BLOCK_ROWS:
            rows[count] = cursor.span[offset]
            count += 1
            offset += step
        n_allowed += keep_allowed_rows(cursor, cursor.row_filter, rows, count, cursor.cover_index)
        n_sampled += count
        offset = max(0, offset - (cursor.span_end - cursor.span))
        cursor.span = cursor.span_end
    return (n_allowed + 0.5) / (n_sampled + 0.5)


cdef inline double estimate_allowed_count(ListingCursor* cursor) noexcept nogil:
    """`cursor` must be at its start, and cannot be read afterwards."""
    cdef const Condition* condition = cursor.row_filter.condition
    cdef Py_ssize_t n_tail_rows = cursor.n_rows - cursor.tail_row
    cdef Py_ssize_t n_covered = cursor.n_candidates - n_tail_rows
    if not cursor.cover_size:
        return cursor.n_rows * sample_all_rows(cursor)
    cdef bint is_exact = condition.kind == LEAF and condition.discs == NULL and cursor.row_filter.mask == NULL
    if is_exact or n_covered < SAMPLE_BLOCK_ROWS * CANDIDATES_PER_SAMPLED_ROW:
        return n_covered
    return n_covered * sample_spans(cursor)
