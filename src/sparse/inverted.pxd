# The inverted index: for each feature, the rows that have it.
#
# A row's *size* is the sum of its squares for L2, COSINE and INNER_PRODUCT, the sum of its magnitudes for L1, and for
# a boolean metric its number of stored values. Rows are kept in slots in ascending order of size. Features are found
# through a hash table, so memory is proportional to the number of stored values, not to n_features.
from libc.math cimport fabs
from libc.stdint cimport int32_t, int64_t, uint32_t

from core.block_sizes cimport DENSE_FEATURE_RATIO
from core.enums cimport INNER_PRODUCT, L1, DistanceKind
from core.matrix cimport SparseMatrix, SparseRow, sparse_get_row
from distance.terms cimport has_l2_bounds, is_boolean
from simd.vector cimport count_groups


cdef enum:
    GROUP_ROWS = 64  # rows whose accumulators are tested together; at most MAX_OFFERS
    NO_FEATURE = -1


cdef struct Posting:
    int32_t slot
    float value


cdef struct Feature:
    int32_t column
    int32_t count  # the number of rows with a stored value in `column`
    int64_t start  # an offset into `Inverted.postings`


cdef struct Inverted:
    SparseMatrix rows    # by slot
    int32_t* indices     # the index of the row in each slot
    int64_t first_index  # added to every row index, when the index is one of several segments
    DistanceKind kind

    # The remaining fields are set only if `has_postings`. Values are multiplied by `scale`, and rounded to float32.
    double scale         # a power of two that brings the largest value just under 2**30
    float* sizes         # [slot], padded to a multiple of GROUP_ROWS
    Feature* features
    int hash_shift
    # Each feature's postings, by ascending slot. A common feature stores a dense float for every slot instead.
    Posting* postings
    double slack         # multiplier of the bound's error margin; 1 except in tests of that margin
    Py_ssize_t max_row_length  # the maximum number of stored values in a row


cdef inline bint has_postings(DistanceKind kind) noexcept nogil:
    """Return whether the rdist is determined by the two rows' sizes and their common features."""
    return has_l2_bounds(kind) or kind in (L1, INNER_PRODUCT) or is_boolean(kind)


cdef inline double to_indexed_value(DistanceKind kind, double scale, double value) noexcept nogil:
    return 1 if is_boolean(kind) else value * scale


cdef inline double compute_row_size(DistanceKind kind, double scale, SparseRow row) noexcept nogil:
    cdef double size = 0
    cdef double value
    cdef bint is_squared = has_l2_bounds(kind) or kind == INNER_PRODUCT
    cdef Py_ssize_t entry
    for entry in range(row.count):
        value = to_indexed_value(kind, scale, row.values[entry])
        size += value * value if is_squared else fabs(value)
    return size


cdef inline Py_ssize_t count_padded_rows(const Inverted* index) noexcept nogil:
    return count_groups(GROUP_ROWS, index.rows.n_rows) * GROUP_ROWS


cdef inline bint is_common(const Inverted* index, const Feature* feature) noexcept nogil:
    return <Py_ssize_t>feature.count * DENSE_FEATURE_RATIO >= count_padded_rows(index)


cdef inline Py_ssize_t get_table_size(const Inverted* index) noexcept nogil:
    return <Py_ssize_t>1 << 32 - index.hash_shift


cdef inline Feature* find_feature(const Inverted* index, int32_t column) noexcept nogil:
    """Return the entry of `column`, or the empty entry for inserting it (Fibonacci hashing with linear probing)."""
    cdef Py_ssize_t bucket = <uint32_t>(<uint32_t>column * 2654435769u) >> index.hash_shift
    while index.features[bucket].column != column and index.features[bucket].column != NO_FEATURE:
        bucket = (bucket + 1) & (get_table_size(index) - 1)
    return index.features + bucket


cdef inline Py_ssize_t count_features(Inverted* index) noexcept nogil:
    """Fill the hash table, with each `start` at the end of its postings. Return the capacity that `postings` needs."""
    cdef Py_ssize_t capacity = 0
    cdef Py_ssize_t entry
    cdef Feature* feature
    for entry in range(get_table_size(index)):
        index.features[entry] = Feature(NO_FEATURE, 0, 0)
    for entry in range(index.rows.starts[index.rows.n_rows]):
        feature = find_feature(index, index.rows.columns[entry])
        feature.column = index.rows.columns[entry]
        feature.count += 1
    for entry in range(get_table_size(index)):
        feature = index.features + entry
        if is_common(index, feature):
            feature.start = count_groups(8, capacity) * 8  # aligned to a cache line
            capacity = feature.start + count_padded_rows(index) // 2
        else:
            capacity += feature.count
            feature.start = capacity
    return capacity


cdef inline void fill_postings(Inverted* index) noexcept nogil:
    """Fill the zero-initialised `postings`. Visiting slots in reverse moves each `start` to its first posting."""
    cdef Py_ssize_t slot, entry
    cdef Feature* feature
    cdef SparseRow row
    cdef float value
    for slot in reversed(range(index.rows.n_rows)):
        row = sparse_get_row(&index.rows, slot)
        for entry in range(row.count):
            feature = find_feature(index, row.columns[entry])
            value = <float>to_indexed_value(index.kind, index.scale, row.values[entry])
            if is_common(index, feature):
                (<float*>(index.postings + feature.start))[slot] = value
            else:
                feature.start -= 1
                index.postings[feature.start] = Posting(<int32_t>slot, value)
