# The bounded max-heap that selects the k nearest rows, ordered by (rdist, index).
#
# The heap is kept fully sorted. Read from its last entry, the root, it is a valid max-heap, and it needs no sort when
# the search ends. Sifting each offer would mispredict a branch at every level, so offers are appended to a queue that
# follows the heap in the same arrays, and `heap_flush` inserts them as a batch. For a large k, `heap_prune`
# lowers the limit by counting instead, so that most offers are discarded without being sorted.
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, int64_t, uint32_t

from core.block_sizes cimport MAX_OFFERS
from core.sort cimport MAX_RANK_SORT_SIZE, SORT_SCRATCH, Pairs, pairs_slice, sort_by_insertion, sort_pairs
from runtime.arena cimport arena_alloc
from simd.vector cimport (
    LANES, count_bits, count_groups, lanes, lanes_le, lanes_load, lanes_max, lanes_splat, lanes_store, lanes_where_le,
)


cdef enum:
    MAX_BOUND_PROBES = 5  # iterations of the interpolation search in `heap_find_upper_bound`


# Scratch buffers for `sort_pairs`, shared by the heaps of one thread.
cdef struct SortScratch:
    Pairs pairs
    uint32_t* buckets


cdef struct Heap:
    Pairs pairs
    SortScratch* sort_scratch
    Py_ssize_t k
    Py_ssize_t size             # number of entries in the heap, at most k
    Py_ssize_t count            # `size` plus the number of queued offers
    Py_ssize_t flush_threshold  # the `count` at which the queue must be flushed
    # Only pairs less than (limit, limit_index) are accepted. That pair is the root of a full heap,
    # unless the search has set a lower limit.
    double limit
    int64_t limit_index


cdef inline Py_ssize_t heap_get_capacity(Py_ssize_t k) noexcept nogil:
    return 2 * k + MAX_OFFERS + 3 * LANES


cdef inline Pairs pairs_alloc(char** arena, Py_ssize_t k) noexcept nogil:
    cdef double* rdists = <double*>arena_alloc(arena, heap_get_capacity(k) * sizeof(double))
    cdef int64_t* indices = <int64_t*>arena_alloc(arena, heap_get_capacity(k) * sizeof(int64_t))
    return Pairs(rdists, indices)


cdef inline SortScratch sort_scratch_alloc(char** arena, Py_ssize_t k) noexcept nogil:
    cdef Pairs pairs = pairs_alloc(arena, k)
    cdef uint32_t* buckets = <uint32_t*>arena_alloc(arena, SORT_SCRATCH * heap_get_capacity(k) * sizeof(uint32_t))
    return SortScratch(pairs, buckets)


cdef inline Heap heap_alloc(char** arena, Py_ssize_t k, SortScratch* sort_scratch) noexcept nogil:
    cdef Heap heap
    heap.pairs = pairs_alloc(arena, k)
    heap.sort_scratch = sort_scratch
    heap.k = k
    heap_reset(&heap, INFINITY)
    return heap


cdef inline void heap_reset(Heap* heap, double limit) noexcept nogil:
    heap.size = heap.count = 0
    heap.flush_threshold = heap.k if limit == INFINITY else 2 * heap.k
    heap.limit = limit
    heap.limit_index = INT64_MAX


cdef inline bint heap_accepts_pair(const Heap* heap, double rdist, int64_t index) noexcept nogil:
    return (rdist < heap.limit) | ((rdist == heap.limit) & (index < heap.limit_index))


cdef inline void heap_offer(Heap* heap, double rdist, int64_t index) noexcept nogil:
    cdef Py_ssize_t count = heap.count
    heap.pairs.rdists[count] = rdist
    heap.pairs.indices[count] = index
    heap.count = count + heap_accepts_pair(heap, rdist, index)


cdef inline Pairs heap_get_queue_end(const Heap* heap) noexcept nogil:
    """Return the write position for the next offers. The caller must add their number to `heap.count`."""
    return pairs_slice(heap.pairs, heap.count)


cdef inline bint heap_needs_flush(const Heap* heap) noexcept nogil:
    return heap.count >= heap.flush_threshold


cdef inline void heap_lower_limit(Heap* heap, Py_ssize_t entry) noexcept nogil:
    """Accept only pairs that are less than the pair at index `entry`."""
    if heap_accepts_pair(heap, heap.pairs.rdists[entry], heap.pairs.indices[entry]):
        heap.limit = heap.pairs.rdists[entry]
        heap.limit_index = heap.pairs.indices[entry]


cdef inline void heap_set_upper_bound(Heap* heap, double limit) noexcept nogil:
    """Lower the limit to an upper bound on the k-th rdist. The caller must then offer at least k rows within it."""
    if limit < heap.limit:
        heap.limit = limit
        heap.limit_index = INT64_MAX
        heap.flush_threshold = 2 * heap.k


cdef inline void heap_flush(Heap* heap) noexcept nogil:
    """Insert the queued offers, and keep the k smallest pairs."""
    if (heap.count - heap.size) * heap.count <= 32:
        sort_by_insertion(heap.pairs, heap.size, heap.count)
    else:
        sort_pairs(heap.pairs, heap.sort_scratch.pairs, heap.count, heap.sort_scratch.buckets)
        heap.pairs, heap.sort_scratch.pairs = heap.sort_scratch.pairs, heap.pairs
    heap.size = heap.count = min(heap.count, heap.k)
    if heap.size == heap.k:
        heap_lower_limit(heap, heap.k - 1)
        heap.flush_threshold = heap.k + (heap.k + 1) // 2


cdef inline double find_max_finite(const double* rdists, Py_ssize_t n_vectors) noexcept nogil:
    cdef lanes maxima = lanes_splat(0)
    cdef lanes values
    cdef double lane_maxima[LANES]
    cdef double maximum = 0
    cdef Py_ssize_t i
    for i in range(n_vectors):
        values = lanes_load(rdists + i * LANES)
        maxima = lanes_max(maxima, lanes_where_le(values, lanes_splat(DBL_MAX), values))
    lanes_store(lane_maxima, maxima)
    for i in range(LANES):
        maximum = max(maximum, lane_maxima[i])
    return maximum


cdef inline double heap_find_upper_bound(
    const Heap* heap, const double* rdists, Py_ssize_t n_vectors, Py_ssize_t count
) noexcept nogil:
    """Return an upper bound on the k-th rdist, from the `rdists` of `count` distinct allowed rows.

    The other elements of the `n_vectors` vectors must be infinite. The result is `heap.limit`, or a finite probe that
    at least k of `rdists` were counted to be within. So the interpolation affects only how tight the bound is.
    """
    cdef Py_ssize_t tolerance = 4 + heap.k // 16
    cdef double target_count = heap.k + (tolerance - 1) / 2.0
    cdef double bound = heap.limit
    cdef double low = 0
    cdef double high = bound if bound < INFINITY else find_max_finite(rdists, n_vectors)
    cdef double probe
    cdef Py_ssize_t low_count = 0
    cdef Py_ssize_t high_count = count
    cdef Py_ssize_t probe_count, i, _iteration
    for _iteration in range(MAX_BOUND_PROBES):
        probe = min(high, low + (high - low) * ((target_count - low_count) / (high_count - low_count + 1.0)))
        probe_count = 0
        for i in range(n_vectors):
            probe_count += count_bits(lanes_le(lanes_load(rdists + i * LANES), lanes_splat(probe)))
        if probe_count >= heap.k:
            bound = high = probe
            high_count = probe_count
            if probe_count <= heap.k + tolerance:
                break
        else:
            low = probe
            low_count = probe_count
    return bound


cdef inline bint heap_should_prune(const Heap* heap) noexcept nogil:
    """Return whether `heap_prune` would save more time in a following `heap_flush` than it costs."""
    return heap.count > max(<Py_ssize_t>MAX_RANK_SORT_SIZE, heap.k + heap.k // 4)


cdef inline void heap_prune(Heap* heap) noexcept nogil:
    """Lower the limit and shorten the queue, like `heap_flush`, but sort only if that is cheap or necessary.

    A pair above an upper bound on the k-th rdist is not among the k smallest, so removing it preserves the result.
    """
    if heap.count <= MAX_RANK_SORT_SIZE:
        heap_flush(heap)
        return
    cdef Pairs pairs = heap.pairs
    cdef Py_ssize_t kept_count = 0
    cdef Py_ssize_t i
    cdef double rdist
    lanes_store(pairs.rdists + heap.count, lanes_splat(INFINITY))
    heap_set_upper_bound(heap, heap_find_upper_bound(heap, pairs.rdists, count_groups(LANES, heap.count), heap.count))
    cdef double limit = heap.limit
    cdef Pairs kept = heap.sort_scratch.pairs
    for i in range(heap.count):
        rdist = pairs.rdists[i]
        kept.rdists[kept_count] = rdist
        kept.indices[kept_count] = pairs.indices[i]
        kept_count += rdist <= limit
    heap.pairs = kept
    heap.sort_scratch.pairs = pairs
    heap.size = 0  # all kept pairs are now queued offers
    heap.count = kept_count
    heap.flush_threshold = kept_count + heap.k // 2
    if heap.flush_threshold > 2 * heap.k:  # too many ties, or a loose bound; `heap_get_capacity` assumes at most 2 * k
        heap_flush(heap)


cdef inline bint heap_is_complete(const Heap* heap) noexcept nogil:
    """Return whether the heap contains the true k nearest rows, despite an estimated limit. Call after `heap_flush`."""
    cdef Py_ssize_t root = heap.k - 1
    return heap.size == heap.k and heap.pairs.indices[root] == heap.limit_index
