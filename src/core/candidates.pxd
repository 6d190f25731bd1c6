# One query's candidates: the rows that passed the lower bound and have no exact rdist yet, with their scores.
# A higher score indicates a smaller estimated rdist.
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint64_t

from runtime.arena cimport arena_alloc
from simd.vector cimport (
    PANEL_ROWS, TILE_VECTORS, VF, count_bits, count_groups, find_lowest_bit, vf, vf_le, vf_load, vf_max, vf_min,
    vf_splat, vf_store,
)


cdef struct Candidates:
    float* scores   # -infinity marks a candidate that has been refined
    int32_t* slots  # row positions in the panels
    Py_ssize_t count


cdef inline Candidates candidates_alloc(char** arena, Py_ssize_t capacity) noexcept nogil:
    """Allocate `capacity` + PANEL_ROWS candidates, and one vector of score padding."""
    cdef float* scores = <float*>arena_alloc(arena, (capacity + PANEL_ROWS + VF) * sizeof(float))
    cdef int32_t* slots = <int32_t*>arena_alloc(arena, (capacity + PANEL_ROWS) * sizeof(int32_t))
    return Candidates(scores, slots, 0)


cdef inline void candidates_add(
    Candidates* candidates, const float* scores, uint64_t hits, Py_ssize_t first_slot
) noexcept nogil:
    """Append the rows in the mask `hits`, from the panel that starts at `first_slot`."""
    cdef float* output_scores = candidates.scores + candidates.count
    cdef int32_t* output_slots = candidates.slots + candidates.count
    cdef int hit_count = count_bits(hits)
    cdef int i, row
    candidates.count += hit_count
    if hit_count == PANEL_ROWS:
        for i in range(TILE_VECTORS):
            vf_store(output_scores + i * VF, vf_load(scores + i * VF))
        for row in range(PANEL_ROWS):
            output_slots[row] = <int32_t>first_slot + row
        return
    for i in range(hit_count):
        row = find_lowest_bit(hits)
        hits &= hits - 1
        output_scores[i] = scores[row]
        output_slots[i] = <int32_t>(first_slot + row)


cdef inline void candidates_pad(Candidates* candidates) noexcept nogil:
    """Pad the last vector of scores with -infinity. The functions below require this after `candidates_add`."""
    vf_store(candidates.scores + candidates.count, vf_splat(-INFINITY))


cdef inline uint64_t candidates_get_mask(
    const Candidates* candidates, Py_ssize_t start, float min_score
) noexcept nogil:
    """Return the mask of the candidates in [start, start + 64) whose score is at least `min_score`."""
    cdef uint64_t mask = 0
    cdef Py_ssize_t i
    for i in range(count_groups(VF, min(64, candidates.count - start))):
        mask |= <uint64_t>vf_le(vf_splat(min_score), vf_load(candidates.scores + start + i * VF)) << i * VF
    return mask


cdef inline Py_ssize_t candidates_count(const Candidates* candidates, float min_score) noexcept nogil:
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t i
    for i in range(count_groups(VF, candidates.count)):
        count += count_bits(vf_le(vf_splat(min_score), vf_load(candidates.scores + i * VF)))
    return count


cdef inline float candidates_find_cutoff(
    const Candidates* candidates, float low, Py_ssize_t min_count, Py_ssize_t max_count
) noexcept nogil:
    """Return a score threshold that keeps at least `min_count` candidates and, if possible, at most `max_count`.

    Returns `low` if bisection finds no higher threshold. The first probe is the minimum of the per-lane maxima over a
    few interleaved groups of candidates, which is robust to outliers.
    """
    cdef Py_ssize_t n_vectors = candidates.count // VF
    cdef Py_ssize_t n_groups = count_groups(VF, min_count)
    cdef Py_ssize_t group, vector_index, lane, count
    cdef vf group_max
    cdef vf min_group_max = vf_splat(INFINITY)
    cdef vf overall_max = vf_load(candidates.scores + n_vectors * VF)
    cdef float lane_lows[VF]
    cdef float lane_highs[VF]
    cdef float middle = INFINITY
    cdef float high = low
    cdef int _iteration
    if candidates.count <= max_count or n_vectors < n_groups:
        return low
    for group in range(n_groups):
        group_max = vf_splat(low)
        vector_index = group
        while vector_index < n_vectors:
            group_max = vf_max(group_max, vf_load(candidates.scores + vector_index * VF))
            vector_index += n_groups
        min_group_max = vf_min(min_group_max, group_max)
        overall_max = vf_max(overall_max, group_max)
    vf_store(lane_lows, min_group_max)
    vf_store(lane_highs, overall_max)
    for lane in range(VF):
        middle = min(middle, lane_lows[lane])
        high = max(high, lane_highs[lane])
    for _iteration in range(12):
        count = candidates_count(candidates, middle)
        low = middle if count >= min_count else low
        high = high if count >= min_count else middle
        if min_count <= count <= max_count or low == high:
            break
        middle = low / 2 + high / 2
    return low


cdef inline void candidates_filter_by_score(Candidates* candidates, float min_score) noexcept nogil:
    """Remove the candidates whose score is less than `min_score`."""
    cdef Py_ssize_t kept_count = 0
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t index
    cdef uint64_t mask
    while start < candidates.count:
        mask = candidates_get_mask(candidates, start, min_score)
        while mask:
            index = start + find_lowest_bit(mask)
            mask &= mask - 1
            candidates.scores[kept_count] = candidates.scores[index]
            candidates.slots[kept_count] = candidates.slots[index]
            kept_count += 1
        start += 64
    candidates.count = kept_count
    candidates_pad(candidates)
