# The driver of the scan with a lower bound. A task scans the panels for a block of queries, one cache block at a
# time. The tile finds each query's candidates, and refine.pxd computes their exact rdists.
from libc.float cimport FLT_MAX
from libc.stdint cimport int32_t, int8_t, uint64_t
from libc.string cimport memcpy, memset

from core.block_sizes cimport CACHE_BLOCK_WORDS, MAX_BLOCK_QUERIES, MIN_FULL_TILE, QUERY_BLOCK_WORDS
from core.collector cimport collector_finish, collector_start
from core.enums cimport INT8_DOT, PANEL, PANEL_HIT
from core.heap cimport SortScratch, heap_is_complete, sort_scratch_alloc
from core.matrix cimport matrix_as_doubles
from core.request cimport TOP_K, Request
from runtime.arena cimport arena_alloc
from runtime.team cimport Team, Worker, worker_count, worker_must_stop
from scan.amx_tile cimport (
    AMX_CACHE_BLOCK_WORDS, AMX_MAX_BLOCK_QUERIES, AMX_QUERY_BLOCK_WORDS, amx_configure, amx_find_hit, amx_store_query,
    count_amx_query_words, should_use_amx,
)
from scan.bound cimport (
    Bound, Encoded, Encoder, compute_query_step, count_row_words, encode_row, encoder_alloc, encoder_clear,
)
from scan.codes cimport codes_set_query
from scan.panel cimport Panels, count_panel_words
from scan.quantize cimport write_initial_sums
from scan.refine cimport QueryState, ScanContext, query_add_candidates, query_alloc, query_finish, query_start
from scan.schedule cimport (
    Assignment, Schedule, create_schedule, get_section_start, schedule_get_assignment, schedule_run,
)
from scan.tile cimport Tile, count_query_words, tile_find_hit
from simd.amx cimport AMX_QUERIES, HAS_AMX, TMM_ROWS, amx_release
from simd.vector cimport PANEL_ROWS, TILE_QUERIES, count_groups, find_lowest_bit


cdef struct ScanJob:
    Schedule schedule
    const Panels* segments  # all with the same kind of bound
    Py_ssize_t n_segments


# One thread's scratch memory for a block of queries.
cdef struct Block:
    SortScratch sort_scratch
    Encoder encoder
    Encoder row_encoder  # for the second screen
    QueryState* states
    float* words         # the input of each tile
    float* thresholds
    float* steps
    int32_t* initial_sums
    int32_t* products    # of the AMX tile


# The tile that scans a block of queries, and the size of its input.
cdef struct TileLayout:
    bint is_amx
    Py_ssize_t n_queries
    Py_ssize_t n_query_words


cdef inline TileLayout choose_tile_layout(const Bound* bound, Py_ssize_t n_queries) noexcept nogil:
    """Return the layout for a block of `n_queries`. A smaller block never needs more memory."""
    if should_use_amx(bound, n_queries):
        return TileLayout(True, AMX_QUERIES, count_amx_query_words(bound))
    return TileLayout(False, TILE_QUERIES, count_query_words(bound))


cdef inline void block_alloc(Block* block, char** arena, const ScanJob* job, bint is_sizing) noexcept nogil:
    cdef TileLayout layout = choose_tile_layout(&job.segments.bound, job.schedule.block_size)
    cdef Py_ssize_t n_padded_queries = count_groups(layout.n_queries, job.schedule.block_size) * layout.n_queries
    cdef Py_ssize_t query_index
    cdef Py_ssize_t n_words = layout.n_query_words
    cdef QueryState state
    block.sort_scratch = sort_scratch_alloc(arena, job.schedule.request.k)
    block.encoder = encoder_alloc(arena, job.segments.bound.n_features)
    block.row_encoder = encoder_alloc(arena, job.segments.rows.n_features * job.segments.bound.is_projected)
    block.states = <QueryState*>arena_alloc(arena, job.schedule.block_size * sizeof(QueryState))
    block.words = <float*>arena_alloc(arena, n_padded_queries * n_words * sizeof(float))
    block.thresholds = <float*>arena_alloc(arena, n_padded_queries * sizeof(float))
    block.steps = <float*>arena_alloc(arena, n_padded_queries * sizeof(float))
    block.initial_sums = <int32_t*>arena_alloc(arena, n_words * sizeof(int32_t))
    if layout.is_amx:
        block.products = <int32_t*>arena_alloc(arena, AMX_QUERIES * PANEL_ROWS * sizeof(int32_t))
    for query_index in range(job.schedule.block_size):
        state = query_alloc(arena, job.schedule.request, &block.sort_scratch, job.segments.bound.is_projected)
        if not is_sizing:
            block.states[query_index] = state


cdef inline void block_store_query(
    Block* block, const Bound* bound, TileLayout layout, Py_ssize_t query_index, const void* query_words
) noexcept nogil:
    cdef Py_ssize_t n_words = count_row_words(bound)
    cdef Py_ssize_t index_in_tile = query_index % layout.n_queries
    cdef Py_ssize_t index
    cdef float* tile_words = block.words + (query_index - index_in_tile) * layout.n_query_words
    cdef float* column = tile_words + index_in_tile
    if layout.is_amx:
        amx_store_query(bound, <const int8_t*>query_words, tile_words, index_in_tile)
        return
    for index in range(n_words):
        memcpy(column + index * TILE_QUERIES, <const char*>query_words + 4 * index, 4)
    if bound.kind == INT8_DOT:
        write_initial_sums(<const int8_t*>query_words, bound.n_features, block.initial_sums)
        for index in range(n_words, layout.n_query_words):
            memcpy(column + index * TILE_QUERIES, block.initial_sums + index - n_words, 4)


cdef inline void block_encode(
    Block* block, const ScanContext* scan, QueryState* states, Py_ssize_t first, Py_ssize_t n_queries
) noexcept nogil:
    cdef const Bound* bound = &scan.panels.bound
    cdef TileLayout layout = choose_tile_layout(bound, n_queries)
    cdef Py_ssize_t query_index
    cdef Py_ssize_t last_tile = (n_queries - 1) // layout.n_queries * layout.n_queries
    cdef Encoded query
    encoder_clear(block.encoder, bound.n_features)
    memset(block.words + last_tile * layout.n_query_words, 0, layout.n_queries * layout.n_query_words * sizeof(float))
    for query_index in range(n_queries, last_tile + layout.n_queries):
        block.thresholds[query_index] = FLT_MAX
        block.steps[query_index] = 0
    for query_index in range(n_queries):
        query = encode_row(bound, &scan.request.bound_queries, first + query_index, block.encoder)
        block_store_query(block, bound, layout, query_index, query.words)
        block.steps[query_index] = compute_query_step(bound, query)
        states[query_index].bias = query.bias
        states[query_index].expected_error = query.expected_error
        if bound.is_projected:
            encoder_clear(block.row_encoder, scan.request.queries.n_features)
            codes_set_query(
                &states[query_index].codes, &scan.panels.row_codes, &scan.request.queries, first + query_index,
                block.row_encoder,
            )
        states[query_index].threshold = block.thresholds + query_index
        query_start(states + query_index, scan)


cdef inline void collect_hits(
    const Tile* tile, ScanContext* scan, QueryState* states, Py_ssize_t n_queries, Py_ssize_t panel
) noexcept nogil:
    cdef Py_ssize_t first = panel * PANEL_ROWS
    cdef Py_ssize_t n_rows = min(<Py_ssize_t>PANEL_ROWS, scan.panels.rows.n_rows - first)
    cdef unsigned query_mask = tile.queries_hit & <unsigned>((<uint64_t>1 << n_queries) - 1)
    cdef uint64_t hits
    cdef int query
    while query_mask:
        query = find_lowest_bit(query_mask)
        query_mask &= query_mask - 1
        hits = tile.rows_hit[query] & ~<uint64_t>0 >> (64 - n_rows)
        worker_count(scan.worker, PANEL_HIT, 1)
        query_add_candidates(states + query, scan, tile.scores[query], hits, first)


cdef inline Py_ssize_t block_find_hit(
    Block* block, Tile* tile, bint is_amx, Py_ssize_t tile_height, const Panels* panels, Py_ssize_t panel,
    Py_ssize_t end,
) noexcept nogil:
    if HAS_AMX and is_amx:
        return amx_find_hit(tile, tile_height, block.products, panels, panel, end)
    return tile_find_hit(tile, tile_height > 1, panels, panel, end)


cdef inline bint block_scan(
    Block* block, ScanContext* scan, QueryState* states, Py_ssize_t n_queries,
    Py_ssize_t first, Py_ssize_t last, bint estimates_limit, double progress,
) noexcept nogil:
    """Scan panels [first, last) for the encoded queries. Return whether the search must stop.

    `progress` is the fraction of each query that this call completes, for the budget.
    """
    cdef const Panels* panels = scan.panels
    cdef TileLayout layout = choose_tile_layout(&panels.bound, n_queries)
    cdef Py_ssize_t cache_words = <Py_ssize_t>AMX_CACHE_BLOCK_WORDS if layout.is_amx else <Py_ssize_t>CACHE_BLOCK_WORDS
    cdef Py_ssize_t cache_block = 1 + cache_words // count_panel_words(&panels.bound)
    cdef Py_ssize_t start = first
    cdef Py_ssize_t end, query_index, index_in_tile, tile_height, panel
    cdef double fraction_per_panel = 1.0 / max(1, last - first)
    cdef Tile tile
    memset(&tile, 0, sizeof(Tile))
    while start < last:
        end = min(start + cache_block, last)
        query_index = 0
        while query_index < n_queries:
            tile_height = min(n_queries - query_index, layout.n_queries)
            if tile_height < MIN_FULL_TILE and not layout.is_amx:
                tile_height = 1
            index_in_tile = query_index % layout.n_queries
            tile.words = block.words + (query_index - index_in_tile) * layout.n_query_words + index_in_tile
            tile.thresholds = block.thresholds + query_index
            tile.steps = block.steps + query_index
            # The AMX configuration must not span `worker_must_stop`, whose signal handlers may also use AMX.
            if layout.is_amx:
                amx_configure(&panels.bound)
            panel = block_find_hit(block, &tile, layout.is_amx, tile_height, panels, start, end)
            while panel < end:
                scan.scanned_fraction = min(1.0, (panel + 1 - first) * fraction_per_panel) if estimates_limit else 1
                collect_hits(&tile, scan, states + query_index, tile_height, panel)
                panel = block_find_hit(block, &tile, layout.is_amx, tile_height, panels, panel + 1, end)
            if layout.is_amx:
                amx_release()
            query_index += tile_height
            scan.worker.n_completed_queries += progress * tile_height * (end - start) * fraction_per_panel
            worker_count(scan.worker, PANEL, tile_height * (end - start))
            if worker_must_stop(scan.worker):
                return True
        start = end
    scan.scanned_fraction = 1
    for query_index in range(n_queries):
        query_finish(states + query_index, scan)
    return False


cdef inline bint block_search(
    const ScanJob* job, Block* block, Worker* worker, QueryState* states,
    Py_ssize_t first, Py_ssize_t n_queries, Py_ssize_t section, bint estimates_limit,
) noexcept nogil:
    """Scan `section` of every segment for `n_queries` queries. Return whether the search must stop."""
    cdef const Schedule* schedule = &job.schedule
    cdef ScanContext scan = ScanContext(schedule.request, NULL, worker, 1)
    cdef Py_ssize_t query_index, segment
    cdef QueryState* state
    for query_index in range(n_queries):
        state = states + query_index
        state.query = matrix_as_doubles(&scan.request.queries, first + query_index, state.converted)
        collector_start(&state.collector, first + query_index)
        state.is_limit_estimated = False
    for segment in range(job.n_segments):
        scan.panels = job.segments + segment
        block_encode(block, &scan, states, first, n_queries)
        if block_scan(
            block, &scan, states, n_queries,
            get_section_start(schedule, section, scan.panels.n_panels),
            get_section_start(schedule, section + 1, scan.panels.n_panels),
            estimates_limit and segment == 0, 1.0 / schedule.n_sections if segment == 0 else 0,
        ):
            return True
    return False


cdef inline void run_scan_task(void* context, Py_ssize_t task, Worker* worker) noexcept nogil:
    cdef const ScanJob* job = <ScanJob*>context
    cdef Assignment assignment = schedule_get_assignment(&job.schedule, task)
    cdef bint estimates_limit = job.schedule.request.collector == TOP_K
    cdef char* arena = worker.scratch
    cdef Py_ssize_t query_index
    cdef QueryState* state
    cdef Block block
    block_alloc(&block, &arena, job, is_sizing=False)
    if block_search(
        job, &block, worker, block.states, assignment.first_query, assignment.n_queries, assignment.section,
        estimates_limit,
    ):
        return
    for query_index in range(assignment.n_queries):
        state = block.states + query_index
        if state.is_limit_estimated and not heap_is_complete(&state.collector.heap):
            if block_search(
                job, &block, worker, state, assignment.first_query + query_index, 1, assignment.section,
                estimates_limit=False,
            ):
                return
        collector_finish(&state.collector, assignment.first_table_row + query_index, worker)
        if not estimates_limit and worker_must_stop(worker):  # sorting a radius result can be slow
            return


cdef inline Schedule create_scan_schedule(const Request* request, int threads, const Panels* panels) noexcept nogil:
    cdef TileLayout layout = choose_tile_layout(&panels.bound, request.queries.n_rows)
    cdef Py_ssize_t block_multiple = TILE_QUERIES
    cdef Py_ssize_t max_queries = MAX_BLOCK_QUERIES
    cdef Py_ssize_t max_words = QUERY_BLOCK_WORDS
    if layout.is_amx:
        block_multiple = TMM_ROWS
        max_queries = AMX_MAX_BLOCK_QUERIES
        max_words = AMX_QUERY_BLOCK_WORDS
    cdef Py_ssize_t max_block_size = min(max_queries, max(4 * block_multiple, max_words // layout.n_query_words))
    return create_schedule(request, threads, panels.rows.n_rows, max_block_size, block_multiple)


cdef inline int search_panels(
    Team* team, const Request* request, const Panels* segments, Py_ssize_t n_segments
) except -1:
    cdef ScanJob job = ScanJob(create_scan_schedule(request, team.threads, segments), segments, n_segments)
    cdef char* scratch_size = NULL
    cdef Block block
    block_alloc(&block, &scratch_size, &job, is_sizing=True)
    return schedule_run(team, &job.schedule, run_scan_task, &job, <size_t>scratch_size)
