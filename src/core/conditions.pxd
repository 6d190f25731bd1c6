# The conditions of a row filter: a tree of AND and OR, stored in prefix order, whose leaves test a row's integer key.
#
# There is no NOT. The caller moves it into the leaves, where it also decides how a missing value compares.
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint64_t

from core.disc cimport Disc, disc_contains, disc_may_contain, key_to_double
from simd.vector cimport find_lowest_bit, prefetch


cdef enum:
    MAX_CONDITION_NODES = 4096


cdef enum ConditionKind:
    LEAF
    ALL_OF
    ANY_OF


cdef struct Condition:
    ConditionKind kind
    Py_ssize_t size  # the nodes in this subtree, so the next sibling is `size` elements on

    # A leaf requires low <= keys[row] <= high for one of the query's `n_ranges` disjoint ranges. If there are more than
    # two, they ascend and none is empty.
    const int64_t* keys
    const int64_t* lows
    const int64_t* highs
    int64_t single_range[2]  # `lows` and `highs` may point here
    Py_ssize_t n_ranges
    Py_ssize_t stride  # 1 if each query has its own ranges and disc, 0 if all use those of query 0

    # If `discs` is not NULL, the keys are latitudes, and the row must also be inside the query's disc, or outside it.
    const Disc* discs
    const int64_t* longitude_keys
    bint has_float_latitudes
    bint has_float_longitudes
    bint is_outside

    # Set only for a listing: the sorted keys of the rows before `n_sorted`, and their row indices.
    const int64_t* sorted_keys
    const int64_t* order
    Py_ssize_t n_sorted
    Py_ssize_t shared_count  # the cached `count_leaf_candidates` if `stride` is 0, or else -1


cdef inline Py_ssize_t count_keys_below(
    const int64_t* keys, Py_ssize_t n_keys, int64_t key, bint inclusive
) noexcept nogil:
    """Return how many of the sorted `keys` are less than `key`, or also equal to it if `inclusive`."""
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t half
    if not n_keys:
        return 0
    while n_keys > 1:
        half = n_keys >> 1
        start += half * (keys[start + half] <= key if inclusive else keys[start + half] < key)
        n_keys -= half
    return start + (keys[start] <= key if inclusive else keys[start] < key)


cdef inline Py_ssize_t get_first_range(const Condition* leaf, Py_ssize_t query_index) noexcept nogil:
    return query_index * leaf.stride * leaf.n_ranges


cdef inline uint64_t apply_ranges(
    const Condition* leaf, Py_ssize_t query_index, const int64_t* rows, uint64_t hits
) noexcept nogil:
    """Return the `hits` whose key is in range. No branch depends on a key, so that the cache misses overlap."""
    cdef const int64_t* keys = leaf.keys
    cdef const int64_t* lows = leaf.lows + get_first_range(leaf, query_index)
    cdef const int64_t* highs = leaf.highs + get_first_range(leaf, query_index)
    cdef Py_ssize_t n_ranges = leaf.n_ranges
    cdef Py_ssize_t index
    cdef int64_t key
    cdef uint64_t passed = 0
    cdef int bit
    cdef bint is_inside
    while hits:
        bit = find_lowest_bit(hits)
        hits &= hits - 1
        key = keys[rows[bit]]
        if n_ranges == 1:
            is_inside = (lows[0] <= key) & (key <= highs[0])
        elif n_ranges == 2:
            is_inside = ((lows[0] <= key) & (key <= highs[0])) | ((lows[1] <= key) & (key <= highs[1]))
        else:
            index = count_keys_below(lows + 1, n_ranges - 1, key, True)
            is_inside = (lows[index] <= key) & (key <= highs[index])
        passed |= <uint64_t>is_inside << bit
    return passed


cdef inline void prefetch_keys(const int64_t* keys, const int64_t* rows, uint64_t hits) noexcept nogil:
    while hits:
        prefetch(keys + rows[find_lowest_bit(hits)])
        hits &= hits - 1


cdef inline uint64_t apply_disc(
    const Condition* leaf, Py_ssize_t query_index, const int64_t* rows, uint64_t hits
) noexcept nogil:
    cdef const Disc* disc = leaf.discs + query_index * leaf.stride
    cdef double longitudes[64]
    cdef double latitude
    cdef uint64_t valid = 0
    cdef uint64_t near = 0
    cdef uint64_t inside = 0
    cdef int bit
    prefetch_keys(leaf.longitude_keys, rows, hits)
    while hits:
        bit = find_lowest_bit(hits)
        hits &= hits - 1
        longitudes[bit] = key_to_double(leaf.longitude_keys[rows[bit]], leaf.has_float_longitudes)
        valid |= <uint64_t>(fabs(longitudes[bit]) <= 360) << bit
        near |= <uint64_t>disc_may_contain(disc, longitudes[bit]) << bit
    near &= valid
    prefetch_keys(leaf.keys, rows, near)
    while near:
        bit = find_lowest_bit(near)
        near &= near - 1
        latitude = key_to_double(leaf.keys[rows[bit]], leaf.has_float_latitudes)
        inside |= <uint64_t>disc_contains(disc, latitude, longitudes[bit]) << bit
    return valid & ~inside if leaf.is_outside else inside


cdef inline uint64_t apply_condition(
    const Condition* condition, Py_ssize_t query_index, const int64_t* rows, uint64_t hits, const Condition* implied
) noexcept nogil:
    """Return the mask of the `hits` that pass. Bit i represents rows[i].

    `implied` is NULL, or a leaf whose ranges are known to contain the keys of all the hits.
    """
    cdef const Condition* operand = condition + 1
    cdef uint64_t undecided = hits
    cdef uint64_t passed
    if condition.kind == LEAF:
        if condition != implied:
            hits = apply_ranges(condition, query_index, rows, hits)
        return hits if condition.discs == NULL else apply_disc(condition, query_index, rows, hits)
    while undecided and operand < condition + condition.size:
        passed = apply_condition(operand, query_index, rows, undecided, implied)
        undecided = passed if condition.kind == ALL_OF else undecided & ~passed
        operand += operand.size
    return undecided if condition.kind == ALL_OF else hits & ~undecided


cdef inline bint condition_may_pass(
    const Condition* condition, Py_ssize_t query_index, const int64_t* key_bounds
) noexcept nogil:
    """Return False only if no row of a set passes. `key_bounds` has its least and greatest key for each node."""
    cdef const Condition* operand = condition + 1
    cdef Py_ssize_t first_range = get_first_range(condition, query_index)
    cdef Py_ssize_t index
    cdef bint may_pass
    if condition.kind == LEAF:
        if condition.n_ranges > 2:  # they ascend, so only the first that ends at or above the least key can overlap
            index = first_range + count_keys_below(
                condition.highs + first_range, condition.n_ranges - 1, key_bounds[0], False
            )
            return condition.lows[index] <= key_bounds[1] and key_bounds[0] <= condition.highs[index]
        for index in range(first_range, first_range + condition.n_ranges):
            if condition.lows[index] <= key_bounds[1] and key_bounds[0] <= condition.highs[index]:
                return True
        return False
    while operand < condition + condition.size:
        may_pass = condition_may_pass(operand, query_index, key_bounds + 2 * (operand - condition))
        if may_pass == (condition.kind == ANY_OF):
            return may_pass
        operand += operand.size
    return condition.kind == ALL_OF
