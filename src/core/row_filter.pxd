# The row filter: which rows a query may have as neighbours.
#
# One mechanism implements the user's conditions and the exclusion of removed rows, of the query's training row, and of
# its duplicates, its group or later rows. Every engine filters its hit mask before any other use, so an excluded row
# never lowers a limit, and the result equals that of a search over only the allowed rows.
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint64_t, uint8_t

from core.conditions cimport Condition, apply_condition
from simd.vector cimport find_lowest_bit


# A bit for each removed row. Rows beyond the last word are not removed.
cdef struct RemovedRows:
    const uint64_t* words
    Py_ssize_t n_words


# A row is allowed for query q unless it is removed, mask[row] is false, its group equals excluded[q], or it fails the
# condition. Rows are numbered across all segments. Any pointer may be NULL; without `groups`, each row's group is
# its own index.
cdef struct RowFilter:
    RemovedRows removed
    const uint8_t* mask
    const int64_t* groups
    const int64_t* excluded
    const Condition* condition
    bint is_per_query     # the set of allowed rows can differ between queries
    bint prunes_subtrees  # a tree first computes each subtree's key bounds, and skips those that `condition` excludes


cdef inline bint is_removed(const RemovedRows* removed, int64_t index) noexcept nogil:
    return index >> 6 < removed.n_words and removed.words[index >> 6] >> (index & 63) & 1


cdef inline bint row_filter_is_selective(const RowFilter* row_filter) noexcept nogil:
    return row_filter.mask != NULL or row_filter.removed.n_words or row_filter.condition != NULL


cdef inline bint row_filter_is_active(const RowFilter* row_filter) noexcept nogil:
    return row_filter_is_selective(row_filter) or row_filter.excluded != NULL


cdef inline bint is_allowed_by_arrays(
    const RowFilter* row_filter, Py_ssize_t query_index, int64_t index
) noexcept nogil:
    """Test everything except `condition`."""
    cdef bint allowed = row_filter.mask == NULL or row_filter.mask[index] != 0
    cdef int64_t group
    if row_filter.excluded != NULL:
        group = index if row_filter.groups == NULL else row_filter.groups[index]
        allowed &= group != row_filter.excluded[query_index]
    return allowed & (not is_removed(&row_filter.removed, index))


cdef inline uint64_t row_filter_apply_to_rows(
    const RowFilter* row_filter, Py_ssize_t query_index, const int64_t* rows, uint64_t hits, const Condition* implied
) noexcept nogil:
    """Return the mask of the allowed `hits`. Bit i represents rows[i]. `implied` is as in `apply_condition`."""
    cdef uint64_t remaining
    cdef int bit
    if row_filter.condition != NULL:
        hits = apply_condition(row_filter.condition, query_index, rows, hits, implied)
    if row_filter.mask == NULL and row_filter.excluded == NULL and not row_filter.removed.n_words:
        return hits
    remaining = hits
    while remaining:
        bit = find_lowest_bit(remaining)
        remaining &= remaining - 1
        hits ^= <uint64_t>(not is_allowed_by_arrays(row_filter, query_index, rows[bit])) << bit
    return hits


cdef inline uint64_t row_filter_apply(
    const RowFilter* row_filter, Py_ssize_t query_index, uint64_t hits, const int32_t* indices, int64_t first_index
) noexcept nogil:
    """Return the mask of the allowed `hits`. Bit i represents row first_index + indices[i]."""
    cdef int64_t rows[64]
    cdef uint64_t allowed = 0
    cdef int bit
    while hits:
        bit = find_lowest_bit(hits)
        hits &= hits - 1
        rows[bit] = first_index + indices[bit]
        allowed |= <uint64_t>is_allowed_by_arrays(row_filter, query_index, rows[bit]) << bit
    if row_filter.condition == NULL:
        return allowed
    return apply_condition(row_filter.condition, query_index, rows, allowed, NULL)


cdef inline Py_ssize_t row_filter_get_max_excluded(const RowFilter* row_filter) noexcept nogil:
    """Return an upper bound on the number of rows that the filter excludes for one query."""
    if row_filter_is_selective(row_filter) or row_filter.groups != NULL:
        return INT32_MAX
    return row_filter.excluded != NULL
