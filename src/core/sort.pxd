# Sorts neighbours by (rdist, index), with few data-dependent branches: a rank sort for short lists, and a bucket sort
# for long ones.
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from simd.vector cimport LANES, lanes, lanes_count_greater, lanes_le, lanes_load, lanes_splat, lanes_store


cdef enum:
    SORT_SCRATCH = 3  # uint32 scratch elements per pair
    MAX_RANK_SORT_SIZE = 40
    MAX_INSERTION_SORT_SIZE = 8


# Two parallel arrays, each readable for LANES entries past the last in use. No pair occurs twice.
cdef struct Pairs:
    double* rdists
    int64_t* indices


# A monotonic map from pairs to buckets: by rdist, or by index if all rdists are equal.
cdef struct BucketMap:
    bint by_index
    double min_key
    double prescale
    double scale


cdef inline Pairs pairs_new(Py_ssize_t capacity) noexcept nogil:
    """Allocate both arrays in one block, to be released by `pairs_free`. `rdists` is NULL if allocation fails."""
    cdef double* rdists = <double*>malloc((2 * capacity + LANES) * sizeof(double))
    if rdists == NULL:
        return Pairs(NULL, NULL)
    return Pairs(rdists, <int64_t*>(rdists + capacity))


cdef inline void pairs_free(Pairs pairs) noexcept nogil:
    free(pairs.rdists)


cdef inline Pairs pairs_slice(Pairs pairs, Py_ssize_t start) noexcept nogil:
    return Pairs(pairs.rdists + start, pairs.indices + start)


cdef inline void pairs_copy(Pairs source, Pairs destination, Py_ssize_t count) noexcept nogil:
    memcpy(destination.rdists, source.rdists, count * sizeof(double))
    memcpy(destination.indices, source.indices, count * sizeof(int64_t))


cdef inline bint sort_by_rank(Pairs source, Pairs destination, Py_ssize_t count) noexcept nogil:
    """Write each pair at its rank, which is the number of smaller pairs.

    `lanes_count_greater` compares bit patterns, so if an rdist is negative, write nothing and return False.
    """
    cdef int64_t ranks[MAX_RANK_SORT_SIZE + LANES]
    cdef lanes rdists, indices, smaller_counts
    cdef uint64_t nonnegative_mask = 0
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t i
    while start < count:
        rdists = lanes_load(source.rdists + start)
        indices = lanes_load(source.indices + start)
        nonnegative_mask |= <uint64_t>lanes_le(lanes_splat(0), rdists) << start
        smaller_counts = lanes_splat(0)
        for i in range(count):
            smaller_counts = lanes_count_greater(smaller_counts, rdists, indices, source.rdists[i], source.indices[i])
        lanes_store(ranks + start, smaller_counts)
        start += LANES
    if ~nonnegative_mask & ((<uint64_t>1 << count) - 1):
        return False
    for i in range(count):
        destination.rdists[ranks[i]] = source.rdists[i]
        destination.indices[ranks[i]] = source.indices[i]
    return True


cdef inline void sort_by_insertion(Pairs pairs, Py_ssize_t sorted_count, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef double rdist
    cdef int64_t index
    for i in range(max(sorted_count, 1), count):
        rdist = pairs.rdists[i]
        index = pairs.indices[i]
        j = i
        while j and pairs.rdists[j - 1] >= rdist and (pairs.rdists[j - 1] > rdist or pairs.indices[j - 1] > index):
            pairs.rdists[j] = pairs.rdists[j - 1]
            pairs.indices[j] = pairs.indices[j - 1]
            j -= 1
        pairs.rdists[j] = rdist
        pairs.indices[j] = index


cdef inline double get_sort_key(bint by_index, Pairs pairs, Py_ssize_t i) noexcept nogil:
    return <double>pairs.indices[i] if by_index else pairs.rdists[i]


cdef inline Py_ssize_t compute_bucket(BucketMap bucket_map, Pairs pairs, Py_ssize_t i) noexcept nogil:
    cdef double offset = get_sort_key(bucket_map.by_index, pairs, i) - bucket_map.min_key
    return <Py_ssize_t>(offset * bucket_map.prescale * bucket_map.scale)


cdef inline BucketMap make_bucket_map(
    Pairs pairs, Py_ssize_t count, bint by_index, Py_ssize_t n_buckets
) noexcept nogil:
    cdef double min_key = get_sort_key(by_index, pairs, 0)
    cdef double max_key = min_key
    cdef double key
    cdef Py_ssize_t i
    for i in range(count):
        key = get_sort_key(by_index, pairs, i)
        min_key = min(min_key, key)
        max_key = max(max_key, key)
    if min_key == max_key:
        return make_bucket_map(pairs, count, True, n_buckets)
    cdef double prescale = 1e200 if max_key - min_key < 1e-200 else 1  # keeps `scale` finite
    return BucketMap(by_index, min_key, prescale, (n_buckets - 1) / ((max_key - min_key) * prescale))


cdef inline void sort_by_buckets(Pairs source, Pairs destination, Py_ssize_t count, uint32_t* scratch) noexcept nogil:
    cdef Py_ssize_t n_buckets = 2 * count
    cdef BucketMap bucket_map = make_bucket_map(source, count, False, n_buckets)
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t i, position
    cdef uint32_t bucket_size
    cdef uint32_t max_bucket_size = 0
    cdef uint32_t prefix_sum = 0
    cdef uint32_t* bucket_starts = scratch  # the bucket sizes, until the prefix sum
    cdef uint32_t* positions = scratch + n_buckets  # each pair's bucket, and then its index in `destination`
    cdef uint32_t* bucket_ranks = <uint32_t*>destination.indices  # each pair's offset within its bucket
    # Separate passes make store addresses available early. An unresolved store address would stall later loads.
    memset(bucket_starts, 0, n_buckets * sizeof(uint32_t))
    for i in range(count):
        positions[i] = <uint32_t>compute_bucket(bucket_map, source, i)
    for i in range(count):
        bucket_size = bucket_starts[positions[i]]
        bucket_ranks[i] = bucket_size
        bucket_starts[positions[i]] = bucket_size + 1
        max_bucket_size = max(max_bucket_size, bucket_size + 1)
    for i in range(n_buckets):
        bucket_size = bucket_starts[i]
        bucket_starts[i] = prefix_sum
        prefix_sum += bucket_size
    for i in range(count):
        positions[i] = bucket_starts[positions[i]] + bucket_ranks[i]
    for i in range(count):
        position = positions[i]
        destination.rdists[position] = source.rdists[i]
        destination.indices[position] = source.indices[i]
    if max_bucket_size > MAX_INSERTION_SORT_SIZE:
        # The minimum and maximum keys are in different buckets, so the recursion terminates.
        for i in range(1, count + 1):
            if i < count and (
                compute_bucket(bucket_map, destination, i) == compute_bucket(bucket_map, destination, start)
            ):
                continue
            if i - start > MAX_INSERTION_SORT_SIZE:
                sort_pairs(pairs_slice(destination, start), source, i - start, scratch)
                pairs_copy(source, pairs_slice(destination, start), i - start)
            start = i
    sort_by_insertion(destination, 1, count)


cdef inline void sort_pairs(Pairs source, Pairs destination, Py_ssize_t count, uint32_t* scratch) noexcept nogil:
    """Sort `source` into `destination`, overwriting `source`. `scratch` must have SORT_SCRATCH * count elements."""
    if count > MAX_RANK_SORT_SIZE:
        sort_by_buckets(source, destination, count, scratch)
    elif not sort_by_rank(source, destination, count):
        pairs_copy(source, destination, count)
        sort_by_insertion(destination, 1, count)
