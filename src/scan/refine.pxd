# Refines the scan's candidates: computes their exact rdists, eight at a time, and offers them to the collector.
#
# Candidates are buffered, and pruned periodically. A TOP_K search refines the highest-scoring candidates first, which
# raises the threshold and discards most of the others without an exact rdist. The remainder are refined at the end.
# The other collectors have fixed limits, so all of their candidates are refined.
from libc.math cimport INFINITY, sqrt
from libc.stdint cimport int32_t, int8_t, uint64_t

from core.block_sizes cimport MIN_CANDIDATE_CAPACITY, MIN_PREFETCHED_VALUES
from core.candidates cimport (
    Candidates, candidates_add, candidates_alloc, candidates_count, candidates_find_cutoff, candidates_get_mask,
    candidates_filter_by_score, candidates_pad,
)
from core.collector cimport (
    Collector, collector_alloc, collector_filter_hits, collector_flush, collector_get_limit, collector_is_full,
    collector_is_top_k, collector_offer,
)
from core.enums cimport CANDIDATE, REFINED_GROUP, RESCREENED
from core.heap cimport SortScratch, heap_lower_limit
from core.matrix cimport matrix_get_row, matrix_prefetch
from core.request cimport Request
from distance.rdist cimport Scattered, compute_rdists
from runtime.arena cimport arena_alloc
from runtime.team cimport Worker, worker_count
from scan.bound cimport compute_product_threshold, compute_threshold
from scan.codes cimport QueryCodes, codes_get_pitch, codes_prefetch, codes_score
from scan.panel cimport Panels
from simd.vector cimport LANES, count_bits, count_groups, find_lowest_bit, lanes, lanes_store


# The state that one thread's queries share while they scan one segment.
cdef struct ScanContext:
    const Request* request
    const Panels* panels
    Worker* worker
    double scanned_fraction  # the fraction of the rows scored so far; 1 if limits must not be estimated


# One query's progress through the scan.
cdef struct QueryState:
    Candidates candidates
    Py_ssize_t prune_count    # the number of candidates at which to prune them
    Collector collector
    const double* query
    double* converted         # a buffer for converting a float32 query to float64
    float* threshold          # the lowest score of a candidate; points into the tile's input
    float likely_score        # the score above which a row will probably enter the heap
    double bias
    double expected_error
    double fraction_at_prune  # `scanned_fraction` at the last pruning
    bint is_limit_estimated   # if so, the result must be verified at the end
    int group_size
    int32_t group[LANES]      # the slots of the rows that will be refined together
    # The second screen of a projected scan, which rows must pass before they join `group`.
    QueryCodes codes
    int n_unscreened
    int32_t unscreened[LANES]


cdef inline Py_ssize_t get_candidate_capacity(const Request* request) noexcept nogil:
    return MIN_CANDIDATE_CAPACITY + 2 * request.k


cdef inline QueryState query_alloc(
    char** arena, const Request* request, SortScratch* sort_scratch, bint is_projected
) noexcept nogil:
    cdef QueryState state
    collector_alloc(&state.collector, arena, request, sort_scratch)
    state.converted = <double*>arena_alloc(arena, request.metric.n_features * sizeof(double))
    state.candidates = candidates_alloc(arena, get_candidate_capacity(request))
    state.codes.codes = <int8_t*>arena_alloc(arena, codes_get_pitch(request.metric.n_features) * is_projected)
    state.group_size = state.n_unscreened = 0
    return state


cdef inline void query_raise_threshold(QueryState* state, const ScanContext* scan) noexcept nogil:
    cdef double limit = collector_get_limit(&state.collector)
    if scan.panels.bound.is_product:
        state.threshold[0] = compute_product_threshold(
            &scan.panels.bound, state.bias, limit, scan.request.query_factors[state.collector.query]
        )
    else:
        state.threshold[0] = compute_threshold(&scan.panels.bound, state.bias, limit)
    state.likely_score = <float>(state.threshold[0] + state.expected_error / 2)


cdef inline void query_schedule_prune(QueryState* state, const ScanContext* scan, double n_additional) noexcept nogil:
    """Schedule pruning after `n_additional` new candidates plus the current count, which amortises rereading them."""
    cdef double capacity = get_candidate_capacity(scan.request)
    state.prune_count = <Py_ssize_t>min(2 * state.candidates.count + n_additional, capacity)


cdef inline void query_start(QueryState* state, const ScanContext* scan) noexcept nogil:
    """Start a query. The first pruning is delayed, because full panels cost less to buffer than scattered hits."""
    state.fraction_at_prune = 0
    query_schedule_prune(state, scan, 64 + 2 * scan.request.k + scan.worker.event_costs[<int>REFINED_GROUP] / 4)
    query_raise_threshold(state, scan)


cdef inline void refine_group(QueryState* state, const ScanContext* scan) noexcept nogil:
    """Compute the exact rdists of the rows in `state.group`, and offer them."""
    cdef const Panels* panels = scan.panels
    cdef const char* rows[LANES]
    cdef double rdists[LANES]
    cdef lanes exact_rdists
    cdef int lane
    for lane in range(LANES):
        rows[lane] = matrix_get_row(&panels.rows, state.group[min(lane, state.group_size - 1)])
    if panels.rows.is_float64:
        exact_rdists = compute_rdists(
            <Scattered*>NULL, &scan.request.metric, <const double*>rows, state.query,
            collector_get_limit(&state.collector)
        )
    else:
        exact_rdists = compute_rdists(
            <Scattered*>NULL, &scan.request.metric, <const float*>rows, state.query,
            collector_get_limit(&state.collector)
        )
    lanes_store(rdists, exact_rdists)
    for lane in range(state.group_size):
        collector_offer(&state.collector, rdists[lane], panels.first_index + panels.indices[state.group[lane]])
    state.group_size = 0
    worker_count(scan.worker, REFINED_GROUP, 1)


cdef inline void add_to_group(QueryState* state, const ScanContext* scan, int32_t slot) noexcept nogil:
    if state.group_size == LANES:
        refine_group(state, scan)
        if collector_is_full(&state.collector):
            collector_flush(&state.collector, scan.worker)
            query_raise_threshold(state, scan)
    if scan.panels.rows.n_rows * scan.panels.rows.n_features >= MIN_PREFETCHED_VALUES:
        matrix_prefetch(&scan.panels.rows, slot)
    state.group[state.group_size] = slot
    state.group_size += 1


cdef inline void rescreen_candidates(QueryState* state, const ScanContext* scan) noexcept nogil:
    cdef float threshold = compute_threshold(
        &scan.panels.row_codes.bound, state.codes.bias, collector_get_limit(&state.collector)
    )
    cdef int index
    for index in range(state.n_unscreened):
        if codes_score(&scan.panels.row_codes, state.unscreened[index], &state.codes) >= threshold:
            add_to_group(state, scan, state.unscreened[index])
    worker_count(scan.worker, RESCREENED, state.n_unscreened)
    state.n_unscreened = 0


cdef inline void refine_candidates(QueryState* state, const ScanContext* scan, float min_score) noexcept nogil:
    """Refine the candidates with score >= `min_score`, skipping those that fall below the rising threshold."""
    cdef Candidates* candidates = &state.candidates
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t index
    cdef uint64_t bits
    while start < candidates.count:
        bits = candidates_get_mask(candidates, start, max(min_score, state.threshold[0]))
        while bits:
            index = start + find_lowest_bit(bits)
            bits &= bits - 1
            candidates.scores[index] = -INFINITY
            if not scan.panels.bound.is_projected:
                add_to_group(state, scan, candidates.slots[index])
                continue
            if state.n_unscreened == LANES:
                rescreen_candidates(state, scan)
            codes_prefetch(&scan.panels.row_codes, candidates.slots[index])
            state.unscreened[state.n_unscreened] = candidates.slots[index]
            state.n_unscreened += 1
        start += 64
    if state.n_unscreened:
        rescreen_candidates(state, scan)
    if state.group_size:
        refine_group(state, scan)


cdef inline void refine_and_prune(
    QueryState* state, const ScanContext* scan, float min_score, Py_ssize_t heap_rank
) noexcept nogil:
    """Refine the candidates with score >= `min_score`, lower the limit to the rdist at `heap_rank`, and prune."""
    refine_candidates(state, scan, min_score)
    collector_flush(&state.collector, scan.worker)
    if heap_rank < state.collector.heap.size:
        heap_lower_limit(&state.collector.heap, heap_rank)
        state.is_limit_estimated = True
    query_raise_threshold(state, scan)
    candidates_filter_by_score(&state.candidates, state.threshold[0])


cdef inline void query_prune(QueryState* state, const ScanContext* scan) noexcept nogil:
    """Refine enough of the best candidates to estimate a limit below the heap's, and prune the others.

    The scanned rows are a uniform sample, so the number of final neighbours among them is binomial. An rdist whose rank
    is far above the expected count almost surely exceeds the final k-th rdist. The scan verifies the estimate.
    """
    cdef Candidates* candidates = &state.candidates
    cdef Py_ssize_t k = state.collector.heap.k
    cdef Py_ssize_t capacity = get_candidate_capacity(scan.request)
    cdef double expected_count = k * scan.scanned_fraction
    cdef double standard_deviation = sqrt(expected_count * (1 - scan.scanned_fraction))
    cdef Py_ssize_t heap_rank = <Py_ssize_t>(expected_count + 3.2 * standard_deviation + 1.5)
    cdef Py_ssize_t min_count = max(1, min(heap_rank + 1, k) - <Py_ssize_t>(k * state.fraction_at_prune))
    cdef Py_ssize_t max_count = count_groups(LANES, min_count + min_count // 16) * LANES
    candidates_pad(candidates)
    refine_and_prune(
        state, scan, candidates_find_cutoff(candidates, state.threshold[0], min_count, max_count), heap_rank
    )
    if candidates_count(candidates, state.likely_score) >= LANES:  # the scores predicted the rdists poorly
        refine_and_prune(state, scan, state.likely_score, heap_rank)
    if candidates.count > capacity * 3 // 4:
        refine_and_prune(
            state, scan,
            candidates_find_cutoff(candidates, state.threshold[0], capacity // 2, capacity * 5 // 8), heap_rank
        )
    state.fraction_at_prune = scan.scanned_fraction if scan.scanned_fraction < 1 else 0
    query_schedule_prune(state, scan, 8 + 3 * min(heap_rank, k) + scan.worker.event_costs[<int>REFINED_GROUP] / 50)


cdef inline void refine_all_candidates(QueryState* state, const ScanContext* scan) noexcept nogil:
    candidates_pad(&state.candidates)
    refine_candidates(state, scan, state.threshold[0])
    state.candidates.count = 0
    collector_flush(&state.collector, scan.worker)


cdef inline void query_add_candidates(
    QueryState* state, const ScanContext* scan, const float* scores, uint64_t hits, Py_ssize_t first_slot
) noexcept nogil:
    """Add the rows that passed the bound, from the panel that starts at slot `first_slot`."""
    hits = collector_filter_hits(&state.collector, hits, scan.panels.indices + first_slot, scan.panels.first_index)
    worker_count(scan.worker, CANDIDATE, count_bits(hits))
    candidates_add(&state.candidates, scores, hits, first_slot)
    if state.candidates.count >= state.prune_count:
        if collector_is_top_k(&state.collector):
            query_prune(state, scan)
        else:
            refine_all_candidates(state, scan)


cdef inline void query_finish(QueryState* state, const ScanContext* scan) noexcept nogil:
    if state.candidates.count > LANES and collector_is_top_k(&state.collector):
        query_prune(state, scan)
    refine_all_candidates(state, scan)
