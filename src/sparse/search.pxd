# Searches the inverted index, one query at a time.
#
# For L2, COSINE, INNER_PRODUCT and L1 it is filter and refine: rows whose score passes the bound are candidates.
# The bound holds both ways, so the best k scores give a limit, and only the final candidates get exact rdists.
# Under COSINE all the rows that share no feature with the query tie. So the rows with a positive match are searched
# first, and the others only if they can still be within the limit.
#
# A boolean metric's matches are exact counts, which give its rdists directly. Any other metric scans every row.
from libc.float cimport FLT_MAX, FLT_MIN
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memset

from core.block_sizes cimport ACCUMULATED_ROWS, SPARSE_CANDIDATES, SPARSE_QUERIES_PER_TASK
from core.candidates cimport (
    Candidates, candidates_alloc, candidates_filter_by_score, candidates_find_cutoff, candidates_pad,
)
from core.collector cimport (
    Collector, collector_alloc, collector_filter_hits, collector_finish, collector_flush, collector_get_limit,
    collector_is_top_k, collector_needs_flush, collector_offer, collector_offer_hits, collector_start,
)
from core.enums cimport CANDIDATE, MERGED_VALUE, OFFER, POSTING, SCANNED_STRIP
from core.heap cimport SortScratch, heap_set_upper_bound, sort_scratch_alloc
from core.matrix cimport SparseRow, sparse_get_max_row_length, sparse_get_row
from core.request cimport Request
from distance.sparse cimport compute_sparse_rdist
from distance.terms cimport compute_boolean_rdists, is_boolean
from runtime.arena cimport arena_alloc
from runtime.team cimport Team, Worker, team_run, worker_count, worker_must_stop
from simd.vector cimport (
    LANES, VF, count_bits, count_groups, find_lowest_bit, lanes, lanes_le, lanes_splat, lanes_store, lanes_widen,
    prefetch, vf, vf_le, vf_load, vf_max, vf_splat, vf_store,
)
from sparse.accumulate cimport (
    Accumulation, Cursor, accumulate_block, accumulation_start, compute_rdist_limit, compute_score_threshold,
)
from sparse.inverted cimport GROUP_ROWS, Inverted, count_padded_rows, has_postings


cdef struct SparseJob:
    const Request* request
    const Inverted* segments
    Py_ssize_t n_segments
    Py_ssize_t queries_per_task
    Py_ssize_t max_query_length
    Py_ssize_t block_rows  # the maximum number of rows in a cache block


# One thread's scratch state.
cdef struct SparseSearch:
    Collector collector
    SortScratch sort_scratch
    Accumulation accumulation
    Candidates candidates
    SparseRow query
    Py_ssize_t prune_trigger  # the candidate count that triggers `prune_candidates`
    float threshold  # the minimum score of a candidate
    float* matches   # one for each row of a cache block; all zeros between blocks
    Worker* worker


cdef inline Py_ssize_t get_candidate_capacity(const Request* request) noexcept nogil:
    return SPARSE_CANDIDATES + 4 * request.k


cdef inline Py_ssize_t get_initial_prune_trigger(const Request* request) noexcept nogil:
    return 32 + 2 * request.k


cdef inline void sparse_alloc(SparseSearch* state, char** arena, const SparseJob* job) noexcept nogil:
    state.sort_scratch = sort_scratch_alloc(arena, job.request.k)
    collector_alloc(&state.collector, arena, job.request, &state.sort_scratch)
    state.accumulation.cursors = <Cursor*>arena_alloc(arena, job.max_query_length * sizeof(Cursor))
    state.candidates = candidates_alloc(arena, get_candidate_capacity(job.request) + GROUP_ROWS)
    state.matches = <float*>arena_alloc(arena, job.block_rows * sizeof(float))


cdef inline uint64_t filter_hits(
    const SparseSearch* state, const Inverted* index, uint64_t hits, Py_ssize_t first_slot
) noexcept nogil:
    """Return the bitmask `hits` without padding slots and without the rows that the row filter excludes."""
    hits &= ~<uint64_t>0 >> (GROUP_ROWS - min(<Py_ssize_t>GROUP_ROWS, index.rows.n_rows - first_slot))
    return collector_filter_hits(&state.collector, hits, index.indices + first_slot, index.first_index)


cdef inline void offer_row(SparseSearch* state, const Inverted* index, Py_ssize_t slot) noexcept nogil:
    cdef Collector* collector = &state.collector
    cdef SparseRow row = sparse_get_row(&index.rows, slot)
    cdef double rdist = compute_sparse_rdist(
        &collector.request.metric, &row, &state.query, collector_get_limit(collector)
    )
    collector_offer(collector, rdist, index.first_index + index.indices[slot])
    worker_count(state.worker, MERGED_VALUE, 4 + row.count + state.query.count)
    if collector_needs_flush(collector):
        collector_flush(collector, state.worker)


cdef inline void offer_all_rows(SparseSearch* state, const Inverted* index) noexcept nogil:
    cdef Py_ssize_t group
    cdef uint64_t hits
    for group in range(count_groups(GROUP_ROWS, index.rows.n_rows)):
        hits = filter_hits(state, index, ~<uint64_t>0, group * GROUP_ROWS)
        while hits:
            offer_row(state, index, group * GROUP_ROWS + find_lowest_bit(hits))
            hits &= hits - 1
        if worker_must_stop(state.worker):
            return


cdef inline void update_threshold(SparseSearch* state) noexcept nogil:
    state.threshold = compute_score_threshold(&state.accumulation, collector_get_limit(&state.collector))


cdef inline void refine_candidates(SparseSearch* state) noexcept nogil:
    cdef const Inverted* index = state.accumulation.index
    cdef Py_ssize_t candidate
    cdef SparseRow row
    for candidate in range(state.candidates.count):
        row = sparse_get_row(&index.rows, state.candidates.slots[candidate])
        prefetch(row.columns)
        prefetch(row.values)
    for candidate in range(state.candidates.count):
        offer_row(state, index, state.candidates.slots[candidate])
    state.candidates.count = 0
    collector_flush(&state.collector, state.worker)
    update_threshold(state)


cdef inline void prune_candidates(SparseSearch* state, Py_ssize_t max_remaining) noexcept nogil:
    """Drop the candidates that are provably outside the top k. If more than `max_remaining` remain, refine them."""
    cdef Candidates* candidates = &state.candidates
    cdef Py_ssize_t k = state.collector.heap.k
    cdef Py_ssize_t tolerance
    cdef float largest_size = state.accumulation.index.sizes[candidates.slots[candidates.count - 1]]
    cdef float cutoff
    if collector_is_top_k(&state.collector) and candidates.count > k:
        candidates_pad(candidates)
        # A tight cutoff is worth its cost only in the final call.
        tolerance = k // 8 + 1 if max_remaining == 0 else k // 2 + 2
        cutoff = candidates_find_cutoff(candidates, state.threshold, k, k + tolerance)
        if cutoff > state.threshold:
            heap_set_upper_bound(&state.collector.heap, compute_rdist_limit(&state.accumulation, cutoff, largest_size))
            update_threshold(state)
            candidates_filter_by_score(candidates, state.threshold)
    if candidates.count > max_remaining:
        refine_candidates(state)


cdef inline uint64_t compare_matches(const float* matches, float min_match) noexcept nogil:
    cdef uint64_t bits = 0
    cdef int vector
    for vector in range(GROUP_ROWS // VF):
        bits |= <uint64_t>vf_le(vf_splat(min_match), vf_load(matches + vector * VF)) << vector * VF
    return bits


cdef inline void add_candidates(
    SparseSearch* state, const float* matches, Py_ssize_t first_slot, uint64_t hits
) noexcept nogil:
    cdef const Inverted* index = state.accumulation.index
    cdef Candidates* candidates = &state.candidates
    cdef Py_ssize_t capacity = get_candidate_capacity(state.collector.request)
    cdef Py_ssize_t count = candidates.count
    cdef float* scores = candidates.scores
    cdef int32_t* slots = candidates.slots
    cdef const float* sizes = index.sizes + first_slot
    cdef float row_factor = state.accumulation.row_factor
    cdef float threshold = state.threshold
    cdef float score
    cdef int offset
    hits = filter_hits(state, index, hits, first_slot)
    worker_count(state.worker, CANDIDATE, count_bits(hits))
    while hits:
        offset = find_lowest_bit(hits)
        hits &= hits - 1
        score = matches[offset] - row_factor * sizes[offset]
        scores[count] = score
        slots[count] = <int32_t>(first_slot + offset)
        count += score >= threshold
    candidates.count = count
    if count >= state.prune_trigger:
        prune_candidates(state, capacity // 2)
        state.prune_trigger = min(capacity, 2 * candidates.count + get_initial_prune_trigger(state.collector.request))


cdef inline float compute_min_match(const SparseSearch* state, Py_ssize_t slot) noexcept nogil:
    """Return the minimum match of a candidate in `slot` or any later slot."""
    return state.threshold + state.accumulation.row_factor * state.accumulation.index.sizes[slot]


cdef inline void screen_block(
    SparseSearch* state, Py_ssize_t first_slot, Py_ssize_t count, bint is_positive
) noexcept nogil:
    """Add the candidates whose match is positive (if `is_positive`) or non-positive, and clear the matches."""
    cdef float* matches = state.matches
    cdef float floor = FLT_MIN if is_positive else -FLT_MAX
    cdef float min_match = max(compute_min_match(state, first_slot), floor)
    cdef Py_ssize_t end = first_slot + count
    cdef uint64_t hits
    cdef vf max_matches
    cdef int vector
    while first_slot < end:
        max_matches = vf_load(matches)
        for vector in range(1, GROUP_ROWS // VF):
            max_matches = vf_max(max_matches, vf_load(matches + vector * VF))
        if vf_le(vf_splat(min_match), max_matches):
            hits = compare_matches(matches, min_match)
            if not is_positive:
                hits &= ~compare_matches(matches, FLT_MIN)
            add_candidates(state, matches, first_slot, hits)
            min_match = max(compute_min_match(state, first_slot), floor)
        for vector in range(GROUP_ROWS // VF):
            vf_store(matches + vector * VF, vf_splat(0))
        first_slot += GROUP_ROWS
        matches += GROUP_ROWS


cdef inline void offer_counted_block(SparseSearch* state, Py_ssize_t first_slot, Py_ssize_t count) noexcept nogil:
    """Offer a block's rows under a boolean metric, whose matches are exact counts, and clear the matches."""
    cdef const Inverted* index = state.accumulation.index
    cdef Collector* collector = &state.collector
    cdef double rdists[GROUP_ROWS]
    cdef Py_ssize_t group, start, strip
    cdef uint64_t hits
    cdef lanes lane_rdists
    for group in range(count // GROUP_ROWS):
        start = group * GROUP_ROWS
        hits = 0
        for strip in range(GROUP_ROWS // LANES):
            lane_rdists = compute_boolean_rdists(
                index.kind, lanes_widen(state.matches + start + strip * LANES),
                lanes_widen(index.sizes + first_slot + start + strip * LANES), state.query.count, index.rows.n_features,
            )
            lanes_store(rdists + strip * LANES, lane_rdists)
            hits |= <uint64_t>lanes_le(lane_rdists, lanes_splat(collector_get_limit(collector))) << strip * LANES
        if hits:
            hits = filter_hits(state, index, hits, first_slot + start)
            worker_count(state.worker, OFFER, count_bits(hits))
            collector_offer_hits(collector, hits, rdists, index.indices + first_slot + start, index.first_index)
            if collector_needs_flush(collector):
                collector_flush(collector, state.worker)
    memset(state.matches, 0, count * sizeof(float))


cdef inline void search_segment(SparseSearch* state, const Inverted* index, bint is_positive) noexcept nogil:
    """Run the pass over positive or non-positive matches. Without a bound, the positive pass scans every row."""
    cdef bint is_counted = is_boolean(index.kind)
    cdef Py_ssize_t first_slot = 0
    cdef Py_ssize_t end = count_padded_rows(index)
    cdef Py_ssize_t count
    if not (has_postings(index.kind) and accumulation_start(&state.accumulation, index, state.query)):
        if is_positive:
            offer_all_rows(state, index)
        return
    if not is_positive and is_counted:
        return
    collector_flush(&state.collector, state.worker)
    update_threshold(state)
    state.prune_trigger = get_initial_prune_trigger(state.collector.request)
    while first_slot < end:
        if not (is_positive or compute_min_match(state, first_slot) < FLT_MIN) or worker_must_stop(state.worker):
            break
        count = min(<Py_ssize_t>ACCUMULATED_ROWS, end - first_slot)
        worker_count(state.worker, POSTING, accumulate_block(&state.accumulation, state.matches, first_slot, count))
        worker_count(state.worker, SCANNED_STRIP, count // LANES)
        if is_counted:
            offer_counted_block(state, first_slot, count)
        else:
            screen_block(state, first_slot, count, is_positive)
        first_slot += count
    if state.candidates.count:
        prune_candidates(state, 0)


cdef inline void run_sparse_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const SparseJob* job = <SparseJob*>context
    cdef Py_ssize_t query, step
    cdef char* arena = worker.scratch
    cdef SparseSearch state
    sparse_alloc(&state, &arena, job)
    state.worker = worker
    memset(state.matches, 0, job.block_rows * sizeof(float))
    cdef Py_ssize_t start = task_index * job.queries_per_task
    for query in range(start, min(start + job.queries_per_task, job.request.queries.n_rows)):
        state.query = sparse_get_row(&job.request.sparse_queries, query)
        collector_start(&state.collector, query)
        for step in range(2 * job.n_segments):
            search_segment(&state, job.segments + step % job.n_segments, step < job.n_segments)
        worker.n_completed_queries += 1
        if worker_must_stop(worker):
            return
        collector_flush(&state.collector, worker)
        collector_finish(&state.collector, query, worker)


cdef inline int sparse_search(
    Team* team, const Request* request, const Inverted* segments, Py_ssize_t n_segments
) except -1:
    cdef Py_ssize_t query_count = request.queries.n_rows
    cdef Py_ssize_t queries_per_task = min(<Py_ssize_t>SPARSE_QUERIES_PER_TASK, 1 + query_count // (8 * team.threads))
    cdef Py_ssize_t max_query_length = sparse_get_max_row_length(&request.sparse_queries)
    cdef SparseJob job = SparseJob(request, segments, n_segments, queries_per_task, max_query_length, 0)
    cdef Py_ssize_t segment
    for segment in range(n_segments):
        job.block_rows = max(job.block_rows, min(<Py_ssize_t>ACCUMULATED_ROWS, count_padded_rows(segments + segment)))
    cdef char* scratch_size = NULL
    cdef SparseSearch state
    sparse_alloc(&state, &scratch_size, &job)
    return team_run(team, run_sparse_task, &job, count_groups(queries_per_task, query_count), <size_t>scratch_size)
