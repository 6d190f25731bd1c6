# Searches for a packet of queries: starts its traversal, and converts its keys and hits into exact results.
#
# If a key exceeds `widen_rdists` of the preceding key, the claim in screen.pxd proves the order of their rows. If that
# holds for all of a lane's k + 1 smallest keys, its neighbours are determined without exact arithmetic. Otherwise its
# candidates are sorted by exact rdist. The candidates are the rows of the first k keys or, if key k + 1 is also within
# the limit (a boundary tie), all hits within the limit.
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from core.collector cimport write_table_row
from core.enums cimport COSINE, NEIGHBOR, QUERY, REFINED_GROUP
from core.matrix cimport Matrix, matrix_read
from core.request cimport Request
from core.sort cimport SORT_SCRATCH, Pairs, sort_pairs
from distance.rdist cimport StripRows, add_terms
from distance.terms cimport CosineTerm, L2Term
from kdtree.keys cimport keys_clear
from kdtree.packet cimport MAX_HITS, SEGMENT_SHIFT, Packet, packet_walk, remove_hits_over_limits
from kdtree.screen cimport (
    FLOOR, MAX_MARGIN, MAX_SCREENED, Norm, add_difference, compute_gain, compute_margins, convert_query, widen_rdists,
)
from kdtree.tree cimport Tree
from runtime.arena cimport arena_alloc
from runtime.team cimport worker_count
from simd.vector cimport (
    LANES, PACKET_SIZE, count_bits, count_groups, find_lowest_bit, floats, floats_le, floats_load, floats_max,
    floats_splat, floats_store, lanes_store, prefetch, real,
)


# Per-thread buffers for resolving packets.
cdef struct Resolver:
    const Tree* trees
    Py_ssize_t n_segments
    int64_t** key_bounds     # of each tree, or NULL
    float* screened_queries  # converted for each segment: [segment][feature][lane]
    double* query            # the query being resolved, in float64
    # The candidates, and the buffers for `sort_pairs`.
    int64_t* locations
    int64_t* indices
    double* rdists
    Pairs sorted_pairs
    uint32_t* sort_scratch


cdef inline void resolver_alloc(
    Resolver* resolver, char** arena, const Tree* trees, Py_ssize_t n_segments, Py_ssize_t n_features
) noexcept nogil:
    cdef size_t array_bytes = (MAX_HITS + LANES) * 8  # `compute_max_packet_k` keeps PACKET_SIZE * k within MAX_HITS too
    resolver.trees = trees
    resolver.n_segments = n_segments
    resolver.screened_queries = <float*>arena_alloc(arena, n_segments * n_features * PACKET_SIZE * sizeof(float))
    resolver.query = <double*>arena_alloc(arena, n_features * sizeof(double))
    resolver.locations = <int64_t*>arena_alloc(arena, array_bytes)
    resolver.indices = <int64_t*>arena_alloc(arena, array_bytes)
    resolver.rdists = <double*>arena_alloc(arena, array_bytes)
    resolver.sorted_pairs.rdists = <double*>arena_alloc(arena, array_bytes)
    resolver.sorted_pairs.indices = <int64_t*>arena_alloc(arena, array_bytes)
    resolver.sort_scratch = <uint32_t*>arena_alloc(arena, SORT_SCRATCH * MAX_HITS * sizeof(uint32_t))


cdef inline void packet_start(Norm* norm, Packet* packet, Resolver* resolver, int n_queries) noexcept nogil:
    """Convert the queries. A lane's margin is the maximum over the segments, so keys are comparable across segments."""
    cdef const Matrix* queries = &packet.request.queries
    cdef Py_ssize_t n_values = packet.n_features * PACKET_SIZE
    cdef Py_ssize_t segment, feature
    cdef floats margins = floats_splat(0)
    cdef floats center_rdists, segment_margins
    cdef float* values
    cdef int lane
    packet.enabled_mask = (1 << n_queries) - 1
    packet.n_hits = 0
    keys_clear(packet.keys, packet.k)
    for segment in range(resolver.n_segments):
        values = resolver.screened_queries + segment * n_values
        center_rdists = floats_splat(FLOOR)
        for lane in range(PACKET_SIZE):
            convert_query(resolver.trees + segment, queries, packet.query_indices[lane], values + lane, PACKET_SIZE)
        for feature in range(packet.n_features):
            center_rdists = add_difference(norm, center_rdists, floats_load(values + feature * PACKET_SIZE))
        segment_margins = compute_margins(norm, resolver.trees + segment, queries, center_rdists)
        margins = floats_max(margins, segment_margins)
        packet.enabled_mask &= floats_le(segment_margins, floats_splat(MAX_MARGIN))
    floats_store(packet.margins, margins)
    floats_store(packet.limits, floats_splat(MAX_SCREENED))
    if count_bits(packet.enabled_mask) == PACKET_SIZE:
        return
    for lane in range(PACKET_SIZE):
        if not packet.enabled_mask >> lane & 1:  # a disabled lane must accept no row and produce no NaN
            packet.limits[lane] = -1
            packet.margins[lane] = 0
            for feature in range(resolver.n_segments * packet.n_features):
                resolver.screened_queries[feature * PACKET_SIZE + lane] = 0


cdef inline const Tree* get_hit_tree(const Resolver* resolver, int64_t location) noexcept nogil:
    return resolver.trees + (location >> SEGMENT_SHIFT)


cdef inline int64_t get_hit_slot(int64_t location) noexcept nogil:
    return location & (<int64_t>1 << SEGMENT_SHIFT) - 1


cdef inline int64_t get_hit_row_index(const Resolver* resolver, int64_t location) noexcept nogil:
    cdef const Tree* tree = get_hit_tree(resolver, location)
    return tree.first_index + tree.indices[get_hit_slot(location)]


cdef inline void measure_rows(
    Norm* norm, const real* dtype_tag, const Packet* packet, const Resolver* resolver, const int64_t* locations,
    int count, double* rdists,
) noexcept nogil:
    """Write the exact rdists of the first min(count, LANES) candidates."""
    cdef const real* rows[LANES]
    cdef int64_t location, slot
    cdef int i
    for i in range(LANES):
        location = locations[min(i, count - 1)]
        slot = get_hit_slot(location)
        rows[i] = <const real*>get_hit_tree(resolver, location).strips + (
            (slot & -LANES) * packet.n_features + (slot & LANES - 1)
        )
    if Norm is L2Term and packet.request.metric.kind == COSINE:
        lanes_store(rdists, add_terms(
            <CosineTerm*>NULL, COSINE, <StripRows*>NULL, <const real*>rows, resolver.query, packet.n_features
        ))
        return
    lanes_store(rdists, add_terms(
        norm, packet.request.metric.kind, <StripRows*>NULL, <const real*>rows, resolver.query, packet.n_features
    ))


cdef inline void measure_candidates(
    Norm* norm, const Packet* packet, Resolver* resolver, int lane, const int64_t* locations, int count
) noexcept nogil:
    """Write the exact rdists of a lane's candidates to `resolver.rdists`."""
    cdef double* rdists = resolver.rdists
    cdef int start = 0
    matrix_read(&packet.request.queries, packet.query_indices[lane], resolver.query)
    worker_count(packet.worker, REFINED_GROUP, count_groups(LANES, count))
    while start < count:
        if resolver.trees.is_float64:
            measure_rows(norm, <const double*>NULL, packet, resolver, locations + start, count - start, rdists + start)
        else:
            measure_rows(norm, <const float*>NULL, packet, resolver, locations + start, count - start, rdists + start)
        start += LANES


cdef inline void resolve_lane(
    Norm* norm, Packet* packet, Resolver* resolver, int lane, const int64_t* locations, int64_t* indices, int count,
    bint is_ordered,
) noexcept nogil:
    """Write a lane's result from `count` >= k candidates. May overwrite `indices`."""
    cdef const Request* request = packet.request
    cdef Pairs pairs = Pairs(resolver.rdists, indices)
    if not is_ordered or request.table.rdists != NULL:
        measure_candidates(norm, packet, resolver, lane, locations, count)
    if not is_ordered:
        sort_pairs(pairs, resolver.sorted_pairs, count, resolver.sort_scratch)
        pairs = resolver.sorted_pairs
    write_table_row(request, packet.query_indices[lane], pairs, packet.k)


cdef inline uint32_t packet_resolve(Norm* norm, Packet* packet, Resolver* resolver) noexcept nogil:
    """Write the results of the lanes whose limit is below MAX_SCREENED, and return their mask."""
    cdef floats limits = floats_load(packet.limits)
    cdef floats margins = floats_load(packet.margins)
    cdef floats gain = floats_splat(packet.gain)
    cdef uint32_t resolved_mask = packet.enabled_mask & ~floats_le(floats_splat(MAX_SCREENED), limits)
    cdef uint32_t near_tie_mask = 0
    cdef uint32_t remaining_mask, key
    cdef uint32_t boundary_tie_mask = resolved_mask & floats_le(
        floats_load(packet.keys + packet.k * PACKET_SIZE), limits
    )
    cdef const int64_t* payload = packet.request.payload
    cdef int64_t* locations = resolver.locations
    cdef int64_t* indices = resolver.indices
    cdef Py_ssize_t k = packet.k
    cdef Py_ssize_t start, i, count
    cdef uint64_t hit_mask
    cdef floats tie_limits
    cdef bint is_ordered
    cdef int lane
    for i in range(1, k):
        tie_limits = widen_rdists(norm, floats_load(packet.keys + (i - 1) * PACKET_SIZE), margins, gain)
        near_tie_mask |= floats_le(floats_load(packet.keys + i * PACKET_SIZE), tie_limits)
    remaining_mask = resolved_mask & ~boundary_tie_mask
    while remaining_mask:  # a separate pass, so that the cache misses of all lanes overlap
        lane = find_lowest_bit(remaining_mask)
        remaining_mask &= remaining_mask - 1
        for i in range(k):
            memcpy(&key, packet.keys + i * PACKET_SIZE + lane, 4)
            locations[lane * k + i] = packet.locations[key & MAX_HITS - 1]
            indices[lane * k + i] = get_hit_row_index(resolver, locations[lane * k + i])
            if payload != NULL:
                prefetch(payload + indices[lane * k + i])
    remaining_mask = resolved_mask & ~boundary_tie_mask
    while remaining_mask:
        lane = find_lowest_bit(remaining_mask)
        remaining_mask &= remaining_mask - 1
        is_ordered = not near_tie_mask >> lane & 1
        resolve_lane(norm, packet, resolver, lane, locations + lane * k, indices + lane * k, packet.k, is_ordered)
    if boundary_tie_mask:
        for lane in range(PACKET_SIZE):
            packet.limits[lane] = packet.limits[lane] if boundary_tie_mask >> lane & 1 else -1
        remove_hits_over_limits(packet)
    while boundary_tie_mask:
        lane = find_lowest_bit(boundary_tie_mask)
        boundary_tie_mask &= boundary_tie_mask - 1
        count = 0
        start = 0
        while start < packet.n_hits:
            hit_mask = 0
            for i in range(min(64, packet.n_hits - start)):
                hit_mask |= <uint64_t>(packet.rdists[(start + i) * PACKET_SIZE + lane] <= packet.limits[lane]) << i
            while hit_mask:
                locations[count] = packet.locations[start + find_lowest_bit(hit_mask)]
                hit_mask &= hit_mask - 1
                indices[count] = get_hit_row_index(resolver, locations[count])
                count += 1
            start += 64
        resolve_lane(norm, packet, resolver, lane, locations, indices, <int>count, False)
    worker_count(packet.worker, QUERY, count_bits(resolved_mask))
    worker_count(packet.worker, NEIGHBOR, count_bits(resolved_mask) * k)
    return resolved_mask


cdef inline uint32_t packet_search(Norm* norm, Packet* packet, Resolver* resolver, int n_queries) noexcept nogil:
    """Search for `packet.query_indices` from their `initial_leaves`, and return the mask of the resolved lanes."""
    cdef Py_ssize_t segment
    cdef int lane
    packet.gain = compute_gain(resolver.trees, packet.n_features)
    packet_start(norm, packet, resolver, n_queries)
    for segment in range(resolver.n_segments):
        packet.tree = resolver.trees + segment
        packet.key_bounds = NULL if resolver.key_bounds == NULL else resolver.key_bounds[segment]
        packet.base_location = <int64_t>segment << SEGMENT_SHIFT
        packet.screened_queries = resolver.screened_queries + segment * packet.n_features * PACKET_SIZE
        packet_walk(norm, packet)
        for lane in range(PACKET_SIZE):  # initial leaves apply only to the first tree
            packet.initial_leaves[lane] = -1
    return packet_resolve(norm, packet, resolver)
