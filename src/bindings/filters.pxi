# Reads row filters and listings from their Python tuples, and has the filter functions that need vectors or popcnt.
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t, uint8_t
from libc.string cimport memcpy, memset

from bindings.arrays cimport (
    as_removed_rows, check_row_index, get_array_data, get_table_data, get_vector_data, new_block, new_vector,
)
from core.block_sizes cimport LISTING_BLOCK_ROWS
from core.conditions cimport ALL_OF, ANY_OF, LEAF, MAX_CONDITION_NODES, Condition
from core.disc cimport Disc
from core.listing cimport (
    Listing, ListingCursor, count_leaf_candidates, get_max_candidates, listing_has_next, listing_read_next,
    listing_start,
)
from core.row_filter cimport RemovedRows, RowFilter
from core.selectivity cimport estimate_allowed_count
from simd.vector cimport count_bits, find_lowest_bit


cdef class FilterReader:
    """Converts a `RowFilter` of knn_native/_search/interface.py, and owns the memory that the result points to."""

    cdef RowFilter row_filter
    cdef list buffers
    cdef Py_ssize_t n_samples, n_queries
    cdef bint is_listed

    def __cinit__(self, row_filter, Py_ssize_t n_samples, Py_ssize_t n_queries, bint is_listed):
        """With `is_listed`, the keys are sorted if they are not yet."""
        mask, groups, excluded, conditions = row_filter
        self.buffers = [row_filter]
        self.n_samples = n_samples
        self.n_queries = n_queries
        self.is_listed = is_listed
        self.row_filter.mask = <uint8_t*>get_vector_data(mask, cnp.NPY_BOOL, n_samples, "mask")
        self.row_filter.groups = <int64_t*>get_vector_data(groups, cnp.NPY_INT64, n_samples, "groups")
        self.row_filter.excluded = <int64_t*>get_vector_data(excluded, cnp.NPY_INT64, n_queries, "excluded")
        self.row_filter.is_per_query = excluded is not None
        if not conditions:
            return
        root = conditions[0] if len(conditions) == 1 else (False, conditions)
        cdef Py_ssize_t node_count = count_condition_nodes(root)
        if node_count > MAX_CONDITION_NODES:
            raise ValueError(f"expected at most {<int>MAX_CONDITION_NODES} conditions, got {node_count}")
        cdef Condition* nodes = <Condition*>new_block(self.buffers, node_count * sizeof(Condition))
        memset(nodes, 0, node_count * sizeof(Condition))
        self.read_condition(nodes, root)
        self.row_filter.condition = nodes

    cdef int read_condition(self, Condition* output, condition) except -1:
        output.size = 1
        if not is_junction(condition):
            return self.read_leaf(output, condition)
        is_any, operands = condition
        if not operands:
            raise ValueError("a junction must have at least one operand")
        output.kind = ANY_OF if is_any else ALL_OF
        for operand in operands:
            self.read_condition(output + output.size, operand)
            output.size += output[output.size].size
        return 0

    cdef int read_ranges(self, Condition* leaf, cnp.ndarray lows, cnp.ndarray highs) except -1:
        cdef int ndim = 2 if lows.ndim == 2 else 1
        leaf.lows = <int64_t*>get_array_data(lows, cnp.NPY_INT64, ndim)
        leaf.highs = <int64_t*>get_array_data(highs, cnp.NPY_INT64, ndim)
        leaf.n_ranges = lows.shape[1] if ndim == 2 else 1
        if not (cnp.PyArray_SAMESHAPE(lows, highs) and leaf.n_ranges and lows.shape[0] in (1, self.n_queries)):
            raise ValueError(f"lows and highs must both have ranges for 1 or {self.n_queries} queries")
        leaf.stride = lows.shape[0] != 1
        self.row_filter.is_per_query |= leaf.stride
        return 0

    cdef int read_leaf(self, Condition* leaf, condition) except -1:
        column, lows, highs, _, discs = condition
        leaf.kind = LEAF
        leaf.keys = <int64_t*>get_vector_data(column.array, cnp.NPY_INT64, self.n_samples, "a condition's key column")
        if isinstance(lows, int):
            leaf.single_range[0] = lows
            leaf.single_range[1] = highs
            leaf.lows = leaf.single_range
            leaf.highs = leaf.single_range + 1
            leaf.n_ranges = 1
        else:
            self.read_ranges(leaf, lows, highs)
        cdef Py_ssize_t n_discs = self.n_queries if leaf.stride else 1
        if discs is not None:
            longitudes, table, leaf.has_float_latitudes, leaf.has_float_longitudes, leaf.is_outside = discs
            leaf.longitude_keys = <int64_t*>get_vector_data(
                longitudes.array, cnp.NPY_INT64, self.n_samples, "the longitudes"
            )
            leaf.discs = <Disc*>get_table_data(table, cnp.NPY_FLOAT64, n_discs, sizeof(Disc) // 8, "discs")
        if self.is_listed:
            self.read_sorted_keys(leaf, column.get_sorted())
        return 0

    cdef int read_sorted_keys(self, Condition* leaf, tuple sorted_keys) except -1:
        keys, order = sorted_keys
        self.buffers.append(sorted_keys)
        leaf.n_sorted = len(order)
        if leaf.n_sorted > self.n_samples:
            raise ValueError(f"expected at most {self.n_samples} sorted keys, got {leaf.n_sorted}")
        leaf.sorted_keys = <int64_t*>get_vector_data(keys, cnp.NPY_INT64, leaf.n_sorted, "the sorted keys")
        leaf.order = <int64_t*>get_array_data(order, cnp.NPY_INT64, 1)
        leaf.shared_count = -1
        if not leaf.stride:
            leaf.shared_count = count_leaf_candidates(leaf, 0, get_max_candidates(self.n_samples))
        return 0


cdef inline bint is_junction(condition) except -1:
    return len(condition) == 2


cdef Py_ssize_t count_condition_nodes(condition) except -1:
    cdef Py_ssize_t count = 1
    if is_junction(condition):
        for operand in condition[1]:
            count += count_condition_nodes(operand)
    return count


cdef Listing read_listing(rows, Py_ssize_t n_samples) except *:
    """`rows` is the candidates of every query, or None to take them from the row filter."""
    cdef Listing listing = Listing(NULL, 0, n_samples)
    cdef Py_ssize_t position
    if rows is not None:
        listing.rows = <int64_t*>get_array_data(rows, cnp.NPY_INT64, 1)
        listing.n_listed = len(rows)
    for position in range(listing.n_listed):
        check_row_index(listing.rows[position], n_samples)
    return listing


def estimate_selectivity(row_filter, Py_ssize_t n_samples, Py_ssize_t n_queries):
    """Return the number of candidates that a listing tests, and an estimate of how many are allowed.

    Each is a float if the queries share the conditions, and otherwise an array with an entry for each query.
    """
    cdef FilterReader reader = FilterReader((row_filter[0], None, None, row_filter[3]), n_samples, n_queries, True)
    cdef Listing listing = Listing(NULL, 0, n_samples)
    cdef ListingCursor cursor
    cdef Py_ssize_t query_index
    if not reader.row_filter.is_per_query:
        listing_start(&cursor, &listing, &reader.row_filter, 0)
        return <double>cursor.n_candidates, estimate_allowed_count(&cursor)
    cdef cnp.ndarray candidate_counts = new_vector(n_queries, cnp.NPY_FLOAT64)
    cdef cnp.ndarray allowed_counts = new_vector(n_queries, cnp.NPY_FLOAT64)
    for query_index in range(n_queries):
        listing_start(&cursor, &listing, &reader.row_filter, query_index)
        (<double*>cnp.PyArray_DATA(candidate_counts))[query_index] = cursor.n_candidates
        (<double*>cnp.PyArray_DATA(allowed_counts))[query_index] = estimate_allowed_count(&cursor)
    return candidate_counts, allowed_counts


def find_allowed_rows(removed, row_filter, Py_ssize_t n_samples, Py_ssize_t min_count):
    """Return the rows that `row_filter` allows for one query, unordered. May stop early after `min_count` rows."""
    cdef FilterReader reader = FilterReader(row_filter, n_samples, 1, True)
    cdef Listing listing = Listing(NULL, 0, n_samples)
    cdef ListingCursor cursor
    cdef Py_ssize_t n_allowed = 0
    reader.row_filter.removed = as_removed_rows(removed)
    listing_start(&cursor, &listing, &reader.row_filter, 0)
    min_count = min(min_count, cursor.n_candidates)
    cdef cnp.ndarray rows = new_vector(min_count + LISTING_BLOCK_ROWS + 1, cnp.NPY_INT64)
    while n_allowed < min_count and listing_has_next(&cursor):
        n_allowed += listing_read_next(&cursor, <int64_t*>cnp.PyArray_DATA(rows) + n_allowed)
    return rows[:n_allowed]


def expand_mask(words, mask, Py_ssize_t n_samples):
    """Convert a mask of the active rows to one of all `n_samples` rows, in which a removed row is False."""
    cdef RemovedRows removed = as_removed_rows(words)
    cdef Py_ssize_t n_active = n_samples
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t word, row
    cdef uint64_t bits
    for word in range(removed.n_words):
        n_active -= count_bits(removed.words[word])
    cdef const uint8_t* source = <uint8_t*>get_vector_data(mask, cnp.NPY_BOOL, n_active, "mask")
    cdef cnp.ndarray result = new_vector(n_samples, cnp.NPY_BOOL)
    cdef uint8_t* output = <uint8_t*>cnp.PyArray_DATA(result)
    for word in range(removed.n_words):
        bits = removed.words[word]
        while bits:
            row = 64 * word + find_lowest_bit(bits)
            bits &= bits - 1
            memcpy(output + start, source, row - start)
            source += row - start
            output[row] = 0
            start = row + 1
    memcpy(output + start, source, n_samples - start)
    return result


def count_removed_before(words):
    """Return the exclusive prefix sums of the removed rows per word, followed by the total."""
    cdef RemovedRows removed = as_removed_rows(words)
    cdef cnp.ndarray result = new_vector(removed.n_words + 1, cnp.NPY_INT64)
    cdef int64_t* counts = <int64_t*>cnp.PyArray_DATA(result)
    cdef Py_ssize_t word
    counts[0] = 0
    for word in range(removed.n_words):
        counts[word + 1] = counts[word] + count_bits(removed.words[word])
    return result


def to_active_positions(words, removed_counts, cnp.ndarray indices):
    """Return each row's position among the active rows, or -1 for -1. See `count_removed_before`."""
    cdef RemovedRows removed = as_removed_rows(words)
    cdef const int64_t* counts = <int64_t*>get_vector_data(
        removed_counts, cnp.NPY_INT64, removed.n_words + 1, "removed_counts"
    )
    cdef cnp.ndarray result = cnp.PyArray_NewCopy(indices, cnp.NPY_CORDER)
    cdef int64_t* rows = <int64_t*>get_array_data(result, cnp.NPY_INT64, cnp.PyArray_NDIM(result))
    cdef Py_ssize_t index, word
    for index in range(cnp.PyArray_SIZE(result)):
        word = rows[index] >> 6
        if word >= removed.n_words:
            rows[index] -= counts[removed.n_words]
        elif word >= 0:
            rows[index] -= counts[word] + count_bits(removed.words[word] & (<uint64_t>1 << (rows[index] & 63)) - 1)
    return result
