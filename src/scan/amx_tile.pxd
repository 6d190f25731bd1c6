# The int8 tile on AMX: scores up to AMX_QUERIES queries against one panel. Its integer sums equal those of tile.pxd,
# whose functions convert them to scores and hits, so the bound is unchanged.
#
# A panel's lines are already the layout of AMX's second operand. One instruction multiplies a chunk of at most
# TMM_WORDS lines, and all chunks have the configured length. So that no load passes the end of a panel, the last chunk
# ends at the last line of codes and overlaps the previous chunk. The queries have zeros in the overlap.
#
# A tile's queries are stored as [chunk][query][TMM_WORDS], followed by the initial sum of each query.
# tmm0 to tmm3 hold 2 x 2 blocks of sums, tmm4 and tmm5 the queries, and tmm6 and tmm7 half of the panel's rows.
from libc.stdint cimport int32_t, int8_t
from libc.string cimport memcpy, memset

from core.enums cimport INT8_DOT
from scan.bound cimport Bound, count_row_words
from scan.panel cimport Panels, count_panel_words
from scan.quantize cimport write_initial_sums
from scan.tile cimport Tile, compute_int8_scores, compute_margins, tile_store_hits
from simd.amx cimport (
    AMX_QUERIES, HAS_AMX, TMM_ROWS, TMM_WORDS, AmxConfig, amx_dot_add, amx_load, amx_load_config, amx_store, amx_zero,
)
from simd.vector cimport (
    PANEL_ROWS, TILE_VECTORS, VF, count_groups, vf, vf_le, vf_splat, vi, vi_add, vi_load, vi_splat,
)


cdef enum:
    # An instruction takes the same time for a partly filled register, so smaller blocks use the vector tile.
    MIN_AMX_QUERIES = 16
    MIN_AMX_FEATURES = 32
    # These replace the sizes in core/block_sizes.pxd. CPUs with AMX have 2 MB of L2 cache per core.
    AMX_MAX_BLOCK_QUERIES = 512
    AMX_QUERY_BLOCK_WORDS = 128 << 10
    AMX_CACHE_BLOCK_WORDS = 48 << 10


cdef inline bint should_use_amx(const Bound* bound, Py_ssize_t n_queries) noexcept nogil:
    return HAS_AMX and bound.kind == INT8_DOT and bound.n_features >= MIN_AMX_FEATURES and n_queries >= MIN_AMX_QUERIES


cdef inline Py_ssize_t count_chunks(const Bound* bound) noexcept nogil:
    return count_groups(TMM_WORDS, count_row_words(bound))


cdef inline Py_ssize_t count_chunk_words(const Bound* bound) noexcept nogil:
    """Return the smallest chunk length that covers a row. The overlap is shorter than one chunk."""
    return count_groups(count_chunks(bound), count_row_words(bound))


cdef inline Py_ssize_t count_amx_query_words(const Bound* bound) noexcept nogil:
    return count_chunks(bound) * TMM_WORDS + 1


cdef inline void amx_store_query(const Bound* bound, const int8_t* codes, float* words, int query) noexcept nogil:
    """Write `codes` as query number `query` of the tile whose input is `words`."""
    cdef Py_ssize_t n_words = count_row_words(bound)
    cdef Py_ssize_t chunk_words = count_chunk_words(bound)
    cdef Py_ssize_t chunk, overlap
    cdef float* output
    for chunk in range(count_chunks(bound)):
        overlap = max(0, (chunk + 1) * chunk_words - n_words)
        output = words + query * TMM_WORDS
        memset(output, 0, 4 * overlap)
        memcpy(output + overlap, codes + 4 * chunk * chunk_words, 4 * (chunk_words - overlap))
        words += AMX_QUERIES * TMM_WORDS
    write_initial_sums(codes, bound.n_features, <int32_t*>words + query)


cdef inline void amx_configure(const Bound* bound) noexcept nogil:
    """Set the calling thread's register shapes for `amx_find_hit`. The caller must call `amx_release` afterwards."""
    cdef Py_ssize_t chunk_words = count_chunk_words(bound)
    cdef int tmm
    cdef AmxConfig config
    memset(&config, 0, sizeof(config))
    config.palette = 1
    for tmm in range(8):
        config.row_counts[tmm] = chunk_words if tmm in (6, 7) else TMM_ROWS
        config.row_bytes[tmm] = 4 * (chunk_words if tmm in (4, 5) else TMM_WORDS)
    amx_load_config(&config)


cdef inline void multiply_half_panel(
    const float* queries, bint has_two_registers, const float* lines, Py_ssize_t n_words, Py_ssize_t chunk_words,
    int32_t* products,
) noexcept nogil:
    """Write the queries' products with 2 * TMM_WORDS rows. `lines` and `products` have a pitch of PANEL_ROWS."""
    cdef Py_ssize_t word = 0
    cdef const float* chunk
    amx_zero(0)
    amx_zero(1)
    amx_zero(2)
    amx_zero(3)
    while word < n_words:
        chunk = lines + min(word, n_words - chunk_words) * PANEL_ROWS
        amx_load(4, queries, 4 * TMM_WORDS)
        amx_load(6, chunk, 4 * PANEL_ROWS)
        amx_dot_add(0, 4, 6)
        amx_load(7, chunk + TMM_WORDS, 4 * PANEL_ROWS)
        amx_dot_add(1, 4, 7)
        if has_two_registers:
            amx_load(5, queries + TMM_ROWS * TMM_WORDS, 4 * TMM_WORDS)
            amx_dot_add(2, 5, 6)
            amx_dot_add(3, 5, 7)
        queries += AMX_QUERIES * TMM_WORDS
        word += chunk_words
    amx_store(0, products, 4 * PANEL_ROWS)
    amx_store(1, products + TMM_WORDS, 4 * PANEL_ROWS)
    if has_two_registers:
        amx_store(2, products + TMM_ROWS * PANEL_ROWS, 4 * PANEL_ROWS)
        amx_store(3, products + TMM_ROWS * PANEL_ROWS + TMM_WORDS, 4 * PANEL_ROWS)


cdef inline Py_ssize_t amx_find_hit(
    Tile* tile, Py_ssize_t n_queries, int32_t* products, const Panels* panels, Py_ssize_t panel, Py_ssize_t end
) noexcept nogil:
    """Like `tile_find_hit`, but write only the queries with a hit. `products` is [AMX_QUERIES][PANEL_ROWS] scratch."""
    cdef Py_ssize_t n_words = count_row_words(&panels.bound)
    cdef Py_ssize_t chunk_words = count_chunk_words(&panels.bound)
    cdef Py_ssize_t pitch = count_panel_words(&panels.bound)
    cdef const float* queries = tile.words
    cdef const int32_t* initial_sums = <const int32_t*>queries + count_chunks(&panels.bound) * AMX_QUERIES * TMM_WORDS
    cdef const float* lines
    cdef int half, query, vector
    cdef vi sums
    cdef vf scores[TILE_VECTORS]
    tile.queries_hit = 0
    while panel < end:
        lines = panels.lines + panel * pitch
        for half in range(2):
            multiply_half_panel(
                queries, n_queries > TMM_ROWS, lines + half * 2 * TMM_WORDS, n_words, chunk_words,
                products + half * 2 * TMM_WORDS,
            )
        for query in range(n_queries):
            for vector in range(TILE_VECTORS):
                sums = vi_add(vi_load(products + query * PANEL_ROWS + vector * VF), vi_splat(initial_sums[query]))
                scores[vector] = compute_int8_scores(
                    sums, lines + n_words * PANEL_ROWS + vector * VF, tile.steps[query]
                )
            if vf_le(vf_splat(0), compute_margins(scores, tile.thresholds[query])):
                tile_store_hits(tile, query, scores)
        if tile.queries_hit:
            break
        panel += 1
    return panel
