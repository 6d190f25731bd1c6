# The scan's micro-kernel: the scores of a few queries against one panel, held in registers and compared with
# each query's threshold. Nothing is written unless a row passes.
from libc.stdint cimport int32_t, uint64_t

from core.enums cimport FLOAT32_MAX, FLOAT32_MIN, FLOAT32_MISMATCH, INT8_DOT
from scan.bound cimport Bound, count_row_words
from scan.panel cimport Panels, count_panel_words
from scan.quantize cimport FLOAT_RUN, get_run_length
from simd.amx cimport MAX_TILE_QUERIES
from simd.vector cimport (
    HALF_SUM_FEATURES, PANEL_ROWS, TILE_QUERIES, TILE_VECTORS, VF, count_groups, vdot, vdot_add, vdot_splat, vdot_total,
    vf, vf_abs, vf_add, vf_differ, vf_fma, vf_le, vf_load, vf_max, vf_min, vf_mul, vf_splat, vf_store, vf_sub, vi,
    vi_add, vi_load, vi_splat, vi_to_vf,
)


# Tag types, which make the kind of bound and the number of queries compile-time constants of each loop.
cdef struct Float32Dot:
    char unused
cdef struct Float32DotInRuns:
    char unused
cdef struct Float32Min:
    char unused
cdef struct Float32Max:
    char unused
cdef struct Float32Mismatch:
    char unused
cdef struct Int8DotInRuns:
    char unused
cdef struct Int8Dot:
    char unused
cdef struct OneQuery:
    char unused
cdef struct FullTile:
    char unused

ctypedef fused Scoring:
    Float32Dot
    Float32DotInRuns
    Float32Min
    Float32Max
    Float32Mismatch
    Int8DotInRuns
    Int8Dot

ctypedef fused Height:
    OneQuery
    FullTile


cdef struct Tile:
    # Input: TILE_QUERIES queries, their words interleaved; for int8, the output of `write_initial_sums` follows.
    # amx_tile.pxd has its own layout.
    const float* words
    const float* thresholds  # finite
    const float* steps
    # Output, for the panel with a hit.
    unsigned queries_hit
    uint64_t rows_hit[MAX_TILE_QUERIES]
    float scores[MAX_TILE_QUERIES][PANEL_ROWS]


cdef inline Py_ssize_t count_query_words(const Bound* bound) noexcept nogil:
    if bound.kind == INT8_DOT:
        return count_row_words(bound) + count_groups(get_run_length(bound.n_features), bound.n_features)
    return bound.n_features


cdef inline vf accumulate_score(Scoring* scoring, vf total, vf row, vf query) noexcept nogil:
    if Scoring is Float32Min:
        return vf_add(total, vf_min(row, query))
    elif Scoring is Float32Max:
        return vf_max(total, vf_abs(vf_sub(row, query)))
    elif Scoring is Float32Mismatch:
        return vf_add(total, vf_differ(row, query))
    else:
        return vf_fma(row, query, total)


cdef inline vf compute_int8_scores(vi sums, const float* biases, float query_step) noexcept nogil:
    """Return the scores of VF rows. `biases` points into a panel, in which the next line has the rows' steps."""
    return vf_fma(vf_mul(vi_to_vf(sums), vf_load(biases + PANEL_ROWS)), vf_splat(query_step), vf_load(biases))


cdef inline vf compute_margins(const vf* scores, float threshold) noexcept nogil:
    """Return a vector that has a non-negative lane if one of a query's `scores` reaches `threshold`."""
    cdef vf best = scores[0]
    cdef int vector
    for vector in range(1, TILE_VECTORS):
        best = vf_max(best, scores[vector])
    return vf_sub(best, vf_splat(threshold))


cdef inline void tile_store_hits(Tile* tile, int query, const vf* scores) noexcept nogil:
    cdef uint64_t bits = 0
    cdef int vector
    for vector in range(TILE_VECTORS):
        vf_store(&tile.scores[query][vector * VF], scores[vector])
        bits |= <uint64_t>vf_le(vf_splat(tile.thresholds[query]), scores[vector]) << vector * VF
    tile.rows_hit[query] = bits
    tile.queries_hit |= <unsigned>(bits != 0) << query


cdef inline Py_ssize_t find_hit(
    Scoring* scoring, Height* height, Tile* tile, const Panels* panels, Py_ssize_t panel, Py_ssize_t end
) noexcept nogil:
    cdef int n_queries = 1 if Height is OneQuery else TILE_QUERIES
    cdef int query, vector
    cdef Py_ssize_t n_words = count_row_words(&panels.bound)
    cdef Py_ssize_t pitch = count_panel_words(&panels.bound)
    cdef Py_ssize_t run_words = get_run_length(panels.bound.n_features) // 4
    cdef const float* line
    cdef const float* stop
    cdef const float* biases
    cdef const float* query_word
    cdef const int32_t* initial_sums
    cdef vf scores[TILE_QUERIES][TILE_VECTORS]
    cdef vf completed_runs[TILE_QUERIES][TILE_VECTORS]  # the sum of the previous runs
    cdef vdot sums[TILE_QUERIES][TILE_VECTORS]
    cdef vi totals[TILE_QUERIES][TILE_VECTORS]
    cdef vi total
    cdef vf max_margin
    while panel < end:
        line = panels.lines + panel * pitch
        query_word = tile.words
        biases = line + n_words * PANEL_ROWS
        if Scoring is Int8Dot or Scoring is Int8DotInRuns:
            initial_sums = <const int32_t*>query_word + n_words * TILE_QUERIES
            for query in range(n_queries):
                for vector in range(TILE_VECTORS):
                    totals[query][vector] = vi_splat(0)
            while True:
                stop = biases if Scoring is Int8Dot else line + min(run_words * PANEL_ROWS, biases - line)
                for query in range(n_queries):
                    for vector in range(TILE_VECTORS):
                        sums[query][vector] = vdot_splat(initial_sums[query])
                while True:
                    for query in range(n_queries):
                        for vector in range(TILE_VECTORS):
                            sums[query][vector] = vdot_add(
                                sums[query][vector], vi_load(line + vector * VF),
                                vi_splat((<const int32_t*>query_word)[query]),
                            )
                    line += PANEL_ROWS
                    query_word += TILE_QUERIES
                    if line == stop:
                        break
                if stop == biases:
                    break
                initial_sums += TILE_QUERIES
                for query in range(n_queries):
                    for vector in range(TILE_VECTORS):
                        totals[query][vector] = vi_add(totals[query][vector], vdot_total(sums[query][vector]))
            for query in range(n_queries):
                for vector in range(TILE_VECTORS):
                    total = vi_add(totals[query][vector], vdot_total(sums[query][vector]))
                    scores[query][vector] = compute_int8_scores(total, biases + vector * VF, tile.steps[query])
        else:
            for query in range(n_queries):
                for vector in range(TILE_VECTORS):
                    if Scoring is Float32Max or Scoring is Float32Mismatch:
                        scores[query][vector] = vf_splat(0)
                    else:
                        scores[query][vector] = vf_load(biases + vector * VF)
                    completed_runs[query][vector] = vf_splat(0)
            while True:
                stop = line + min(FLOAT_RUN * PANEL_ROWS, biases - line) if Scoring is Float32DotInRuns else biases
                while True:
                    for query in range(n_queries):
                        for vector in range(TILE_VECTORS):
                            scores[query][vector] = accumulate_score(
                                scoring, scores[query][vector], vf_load(line + vector * VF), vf_splat(query_word[query])
                            )
                    line += PANEL_ROWS
                    query_word += TILE_QUERIES
                    if line == stop:
                        break
                if stop == biases:
                    break
                for query in range(n_queries):
                    for vector in range(TILE_VECTORS):
                        completed_runs[query][vector] = vf_add(completed_runs[query][vector], scores[query][vector])
                        scores[query][vector] = vf_splat(0)
            if Scoring is Float32DotInRuns:
                for query in range(n_queries):
                    for vector in range(TILE_VECTORS):
                        scores[query][vector] = vf_add(completed_runs[query][vector], scores[query][vector])
            if Scoring is Float32Max or Scoring is Float32Mismatch:
                for query in range(n_queries):
                    for vector in range(TILE_VECTORS):
                        scores[query][vector] = vf_fma(
                            scores[query][vector], vf_splat(-0.5), vf_load(biases + vector * VF)
                        )

        max_margin = vf_splat(-1)
        for query in range(n_queries):
            max_margin = vf_max(max_margin, compute_margins(scores[query], tile.thresholds[query]))
        if vf_le(vf_splat(0), max_margin):
            tile.queries_hit = 0
            for query in range(n_queries):
                tile_store_hits(tile, query, scores[query])
            break
        panel += 1
    return panel


cdef inline Py_ssize_t dispatch_scoring(
    Height* height, Tile* tile, const Panels* panels, Py_ssize_t panel, Py_ssize_t end
) noexcept nogil:
    if panels.bound.kind == INT8_DOT:
        if HALF_SUM_FEATURES and panels.bound.n_features > HALF_SUM_FEATURES:
            return find_hit(<Int8DotInRuns*>NULL, height, tile, panels, panel, end)
        return find_hit(<Int8Dot*>NULL, height, tile, panels, panel, end)
    if panels.bound.kind == FLOAT32_MIN:
        return find_hit(<Float32Min*>NULL, height, tile, panels, panel, end)
    if panels.bound.kind == FLOAT32_MAX:
        return find_hit(<Float32Max*>NULL, height, tile, panels, panel, end)
    if panels.bound.kind == FLOAT32_MISMATCH:
        return find_hit(<Float32Mismatch*>NULL, height, tile, panels, panel, end)
    if panels.bound.n_features > FLOAT_RUN:
        return find_hit(<Float32DotInRuns*>NULL, height, tile, panels, panel, end)
    return find_hit(<Float32Dot*>NULL, height, tile, panels, panel, end)


cdef inline Py_ssize_t tile_find_hit(
    Tile* tile, bint is_full_tile, const Panels* panels, Py_ssize_t panel, Py_ssize_t end
) noexcept nogil:
    """Return the first panel in [panel, end) in which a row reaches a query's threshold, or `end`."""
    if is_full_tile:
        return dispatch_scoring(<FullTile*>NULL, tile, panels, panel, end)
    return dispatch_scoring(<OneQuery*>NULL, tile, panels, panel, end)
