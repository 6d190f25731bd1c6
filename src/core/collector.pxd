# A collector accumulates one query's result: the k nearest rows, every row within a radius, or the count of those rows.
#
# A traversal reads the collector's limit, which is the largest rdist that it accepts, and offers rows to it:
#
#     collector_start
#     any number of times: collector_filter_hits, up to MAX_OFFERS offers, and collector_flush if collector_needs_flush
#     collector_flush
#     collector_finish
#
# A traversal that does not need the exact k-th rdist between offers may use `collector_prune` for the repeated flush.
#
# Every kind appends offers to the heap's queue, so the kind matters only when the queue is flushed, and the traversals
# are compiled once for all three. TOP_K flushes into the heap, which lowers the limit. RADIUS and COUNT leave the heap
# empty and the limit fixed. An optimisation that assumes only k rows are kept may use `heap` directly, but must first
# check `collector_is_top_k`.
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc

from core.enums cimport NEIGHBOR, QUERY
from core.heap cimport (
    Heap, SortScratch, heap_alloc, heap_flush, heap_get_queue_end, heap_needs_flush, heap_offer, heap_prune, heap_reset,
)
from core.request cimport NO_INDEX, RADIUS, TOP_K, CollectorKind, RadiusResult, Request
from core.row_filter cimport row_filter_apply, row_filter_is_active
from core.sort cimport SORT_SCRATCH, Pairs, pairs_copy, pairs_free, pairs_new, pairs_slice, sort_pairs
from runtime.team cimport Worker, worker_count, worker_report_out_of_memory
from simd.vector cimport LANES, count_bits, find_lowest_bit, prefetch


cdef struct Collector:
    Heap heap
    CollectorKind kind
    bint has_filter
    Py_ssize_t query  # index into `request.queries`
    const Request* request


cdef inline void collector_alloc(
    Collector* collector, char** arena, const Request* request, SortScratch* sort_scratch
) noexcept nogil:
    collector.heap = heap_alloc(arena, request.k, sort_scratch)
    collector.kind = request.collector
    collector.request = request
    collector.has_filter = row_filter_is_active(&request.row_filter)


cdef inline bint collector_is_top_k(const Collector* collector) noexcept nogil:
    return collector.kind == TOP_K


cdef inline void collector_start(Collector* collector, Py_ssize_t query_index) noexcept nogil:
    """Start a query. Only a TOP_K collector may restart the same query."""
    collector.query = query_index
    heap_reset(&collector.heap, INFINITY if collector.kind == TOP_K else collector.request.max_rdist[query_index])


cdef inline void collector_start_with_estimate(
    Collector* collector, Py_ssize_t query_index, double limit
) noexcept nogil:
    """Start a TOP_K query with `limit` as an estimate of its k-th rdist. Validate the result by `heap_is_complete`."""
    collector.query = query_index
    heap_reset(&collector.heap, limit)


cdef inline double collector_get_limit(const Collector* collector) noexcept nogil:
    return collector.heap.limit


cdef inline bint collector_accepts_tie(const Collector* collector, int64_t index) noexcept nogil:
    """Return whether row `index` is accepted if its rdist equals the limit. If not, no higher index is accepted."""
    return index < collector.heap.limit_index


cdef inline uint64_t collector_filter_hits(
    const Collector* collector, uint64_t hits, const int32_t* indices, int64_t first_index
) noexcept nogil:
    """Return the mask of the `hits` that pass the row filter. Bit i represents row first_index + indices[i]."""
    if not collector.has_filter:
        return hits
    return row_filter_apply(&collector.request.row_filter, collector.query, hits, indices, first_index)


cdef inline void collector_offer(Collector* collector, double rdist, int64_t index) noexcept nogil:
    """Offer a row that passed the row filter. `rdist` may exceed the limit."""
    heap_offer(&collector.heap, rdist, index)


cdef inline void collector_offer_hits(
    Collector* collector, uint64_t hits, const double* rdists, const int32_t* indices, int64_t first_index
) noexcept nogil:
    """Offer the rows in the mask `hits`. They must have passed the row filter, and be within the limit."""
    cdef Pairs queue = heap_get_queue_end(&collector.heap)
    cdef Py_ssize_t offer_count = count_bits(hits)
    cdef Py_ssize_t i
    cdef int bit
    collector.heap.count += offer_count
    for i in range(offer_count):
        bit = find_lowest_bit(hits)
        hits &= hits - 1
        queue.rdists[i] = rdists[bit]
        queue.indices[i] = first_index + indices[bit]


cdef inline bint collector_needs_flush(const Collector* collector) noexcept nogil:
    return heap_needs_flush(&collector.heap)


cdef inline bint collector_is_full(const Collector* collector) noexcept nogil:
    """Test a higher threshold than `collector_needs_flush`. The caller may offer at most LANES rows between calls."""
    return collector.heap.count >= 2 * collector.heap.k + LANES


cdef inline void collector_flush(Collector* collector, Worker* worker) noexcept nogil:
    """Update the limit, and free queue capacity for further offers."""
    if collector.kind == TOP_K:
        heap_flush(&collector.heap)
    elif collector_needs_flush(collector):  # a shorter queue is kept, so that most results are sorted without a copy
        move_queue_to_result(collector, worker)


cdef inline void collector_prune(Collector* collector, Worker* worker) noexcept nogil:
    """Free queue capacity, like `collector_flush`. For a large k this is faster, but the limit is less tight."""
    if collector.kind == TOP_K:
        heap_prune(&collector.heap)
    else:
        collector_flush(collector, worker)


cdef inline void collector_prefetch_payload(const Collector* collector) noexcept nogil:
    """Prefetch the payload of the remaining rows, so that its cache misses overlap the last `collector_flush`."""
    cdef const int64_t* payload = collector.request.payload
    cdef Py_ssize_t i
    if payload != NULL:
        for i in range(collector.heap.count):
            prefetch(payload + collector.heap.pairs.indices[i])


cdef inline void collector_finish(Collector* collector, Py_ssize_t table_row, Worker* worker) noexcept nogil:
    """Write the query's result. TOP_K writes it to row `table_row` of `request.table`."""
    cdef Py_ssize_t n_returned = 0
    if collector.kind == TOP_K:
        n_returned = collector.heap.size
        write_table_row(collector.request, table_row, collector.heap.pairs, n_returned)
    elif collector.kind == RADIUS:
        n_returned = sort_radius_result(collector, worker)
    else:
        move_queue_to_result(collector, worker)
    if not collector.request.is_partial:
        worker_count(worker, QUERY, 1)
        worker_count(worker, NEIGHBOR, n_returned)


cdef inline void write_table_row(
    const Request* request, Py_ssize_t table_row, Pairs pairs, Py_ssize_t n_neighbors
) noexcept nogil:
    """Write the first `n_neighbors` pairs to row `table_row` of `request.table`, and pad the row to k entries."""
    cdef Py_ssize_t k = request.k
    cdef Py_ssize_t i
    cdef int64_t* output = request.table.indices + table_row * k
    cdef const int64_t* payload = request.payload
    for i in range(n_neighbors):
        output[i] = pairs.indices[i] if payload == NULL else payload[pairs.indices[i]]
    for i in range(n_neighbors, k):
        output[i] = NO_INDEX if payload == NULL else 0  # 0 is also the bit pattern of 0.0
    if request.table.rdists != NULL:
        for i in range(k):
            request.table.rdists[table_row * k + i] = pairs.rdists[i] if i < n_neighbors else INFINITY


cdef inline bint reserve_result(RadiusResult* result, Py_ssize_t capacity) noexcept nogil:
    """Grow `result` to at least `capacity` pairs. If allocation fails, return False and leave `result` unchanged."""
    if capacity <= result.capacity:
        return True
    cdef Pairs resized = pairs_new(2 * capacity)
    if resized.rdists == NULL:
        return False
    if result.count:
        pairs_copy(result.pairs, resized, result.count)
    pairs_free(result.pairs)
    result.pairs = resized
    result.capacity = 2 * capacity
    return True


cdef inline void move_queue_to_result(Collector* collector, Worker* worker) noexcept nogil:
    """Empty the queue of a RADIUS or COUNT collector into the query's result."""
    cdef RadiusResult* result = collector.request.radius_results + collector.query
    cdef Py_ssize_t queued_count = collector.heap.count
    collector.heap.count = 0
    if collector.kind == RADIUS:
        if not reserve_result(result, result.count + queued_count):
            worker_report_out_of_memory(worker)
            return
        pairs_copy(collector.heap.pairs, pairs_slice(result.pairs, result.count), queued_count)
    result.count += queued_count


cdef inline Py_ssize_t sort_radius_result(Collector* collector, Worker* worker) noexcept nogil:
    """Sort a RADIUS collector's rows into an allocation of exactly their size, and return the row count."""
    cdef RadiusResult* result = collector.request.radius_results + collector.query
    cdef Pairs unsorted_pairs = collector.heap.pairs
    cdef Py_ssize_t count = collector.heap.count
    cdef uint32_t* bucket_scratch = collector.heap.sort_scratch.buckets
    cdef bint has_overflowed_queue = result.count > 0
    if has_overflowed_queue:
        move_queue_to_result(collector, worker)
        unsorted_pairs = result.pairs
        count = result.count
        bucket_scratch = <uint32_t*>malloc(SORT_SCRATCH * count * sizeof(uint32_t))
    elif count == 0:
        return 0
    cdef Pairs sorted_pairs = pairs_new(count)
    if sorted_pairs.rdists == NULL or bucket_scratch == NULL:
        pairs_free(sorted_pairs)
        worker_report_out_of_memory(worker)
    else:
        sort_pairs(unsorted_pairs, sorted_pairs, count, bucket_scratch)
        pairs_free(result.pairs)
        result[0] = RadiusResult(sorted_pairs, count, count)
    if has_overflowed_queue:
        free(bucket_scratch)
    return count
