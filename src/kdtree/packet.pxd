# Walks the tree with a packet of nearby queries, one in each float32 lane, as ray tracers do.
#
# A single query spends most of its time on mispredicted branches and on selection. A packet amortises both. Each node
# and leaf is visited once, with the mask of the lanes that need it. A row within any lane's limit is a *hit*: its
# screened rdists from all the queries are stored and inserted into the keys, which determine each lane's limit.
#
# A lane's limit is `widen_rdists` of its k-th smallest key, and k allowed rows have keys no larger. So by the claim in
# screen.pxd, each of the lane's true k nearest rows is always within its limit, and becomes a hit. resolve.pxd sorts
# the hits.
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from core.block_sizes cimport KEY_SLOT_BITS, MAX_LEAF_ROWS, MAX_PENDING_VISITS
from core.conditions cimport Condition, condition_may_pass
from core.enums cimport KEY_STEP, LEAF_VISIT, NODE_VISIT, SCREENED_STRIP
from core.request cimport Request, request_get_max_duplicates
from core.row_filter cimport RowFilter, row_filter_apply_to_rows, row_filter_is_active
from kdtree.key_bounds cimport get_bounds_offset
from kdtree.keys cimport MAX_KEYS, NO_KEY, compute_key_count, keys_clear, keys_insert
from kdtree.screen cimport (
    FLOOR, EightQueries, Norm, TwoQueries, add_difference, screen_boxes, screen_leaf, widen_rdists,
)
from kdtree.tree cimport Child, Node, Tree
from runtime.arena cimport arena_alloc
from runtime.team cimport Worker, worker_count, worker_must_stop
from simd.vector cimport (
    LANES, PACKET_SIZE, count_bits, count_groups, find_lowest_bit, floats, floats_add, floats_le, floats_load,
    floats_max, floats_min, floats_splat, floats_store, floats_sub, floats_where_le, prefetch,
)


cdef enum:
    MAX_HITS = 1 << KEY_SLOT_BITS
    SEGMENT_SHIFT = 40  # a hit's location is (segment << SEGMENT_SHIFT) + its slot in that segment's strips


# A pending child, identified by LANES * node index + lane, and the mask of the queries that need it.
cdef struct Visit:
    int32_t child
    uint32_t active_mask


cdef inline int32_t get_node_index(int32_t child) noexcept nogil:
    return child >> 3  # floor division by LANES, so that a child of -1 matches no node


cdef inline int get_child_lane(int32_t child) noexcept nogil:
    return child & LANES - 1


cdef struct Packet:
    float limits[PACKET_SIZE]  # negative in a disabled lane
    float margins[PACKET_SIZE]
    float keys[MAX_KEYS * PACKET_SIZE]
    int32_t query_indices[PACKET_SIZE]   # indices into `request.queries`
    int32_t initial_leaves[PACKET_SIZE]  # the leaves that are visited first, or -1
    float gain
    uint32_t enabled_mask
    int k
    int n_hits
    Py_ssize_t n_features
    Py_ssize_t max_duplicates
    bint has_filter
    const float* screened_queries  # converted for the current tree: [feature][lane]
    const Tree* tree
    const int64_t* key_bounds  # of the current tree, or NULL
    int64_t base_location  # the current tree's segment << SEGMENT_SHIFT
    float* rdists          # [hit][lane]
    int64_t* locations     # [hit]
    const Request* request
    Worker* worker


cdef inline void packet_alloc(Packet* packet, char** arena, const Request* request) noexcept nogil:
    packet.rdists = <float*>arena_alloc(arena, (MAX_HITS + LANES) * PACKET_SIZE * sizeof(float))
    packet.locations = <int64_t*>arena_alloc(arena, (MAX_HITS + LANES) * sizeof(int64_t))
    packet.request = request
    packet.k = <int>request.k
    packet.n_features = request.metric.n_features
    packet.has_filter = row_filter_is_active(&request.row_filter)
    packet.max_duplicates = request_get_max_duplicates(request)


cdef inline void remove_hits_over_limits(Packet* packet) noexcept nogil:
    """Keep the hits that are within some lane's limit. This invalidates the hit indices stored in the keys."""
    cdef floats limits = floats_load(packet.limits)
    cdef float* rdists = packet.rdists
    cdef int64_t* locations = packet.locations
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t kept_count = 0
    cdef Py_ssize_t hit
    cdef uint64_t keep_mask
    while start < packet.n_hits:
        keep_mask = 0
        for hit in range(min(64, packet.n_hits - start)):
            keep_mask |= <uint64_t>(floats_le(floats_load(rdists + (start + hit) * PACKET_SIZE), limits) != 0) << hit
        while keep_mask:
            hit = start + find_lowest_bit(keep_mask)
            keep_mask &= keep_mask - 1
            floats_store(rdists + kept_count * PACKET_SIZE, floats_load(rdists + hit * PACKET_SIZE))
            locations[kept_count] = locations[hit]
            kept_count += 1
        start += 64
    packet.n_hits = <int>kept_count


cdef inline bint compact_hits(Packet* packet) noexcept nogil:
    """Free capacity for one more leaf's hits. If near ties prevent that, disable all lanes and return False."""
    cdef int block, first
    remove_hits_over_limits(packet)
    if packet.n_hits > MAX_HITS * 3 // 4:
        packet.enabled_mask = 0
        return False
    keys_clear(packet.keys, packet.k)
    for block in range(count_groups(MAX_LEAF_ROWS, packet.n_hits)):
        first = block * MAX_LEAF_ROWS
        keys_insert(packet.keys, packet.k, packet.rdists, first, min(first + MAX_LEAF_ROWS, packet.n_hits))
    worker_count(packet.worker, KEY_STEP, packet.n_hits * compute_key_count(packet.k))
    return True


cdef inline uint64_t filter_hits_by_lane(Packet* packet, int first, int end, const int64_t* rows) noexcept nogil:
    """Return the mask of the hits that some query may use, and set each excluded rdist to NO_KEY.

    A hit beyond a lane's limit is not among its neighbours and is excluded without a test.
    """
    cdef float* rdists = packet.rdists + first * PACKET_SIZE
    cdef floats limits = floats_load(packet.limits)
    cdef floats hit_rdists, penalties
    cdef uint64_t lane_hits[PACKET_SIZE]
    cdef uint64_t allowed = 0
    cdef uint64_t passed, excluded
    cdef uint32_t lane_mask
    cdef uint32_t hit_lanes = 0
    cdef int hit, lane
    for lane in range(PACKET_SIZE):
        lane_hits[lane] = 0
    for hit in range(end - first):
        hit_rdists = floats_load(rdists + hit * PACKET_SIZE)
        lane_mask = floats_le(hit_rdists, limits)
        penalties = floats_sub(floats_splat(NO_KEY), floats_where_le(hit_rdists, limits, floats_splat(NO_KEY)))
        floats_store(rdists + hit * PACKET_SIZE, floats_max(hit_rdists, penalties))
        hit_lanes |= lane_mask
        for lane in range(PACKET_SIZE):
            lane_hits[lane] |= <uint64_t>(lane_mask >> lane & 1) << hit
    while hit_lanes:
        lane = find_lowest_bit(hit_lanes)
        hit_lanes &= hit_lanes - 1
        passed = row_filter_apply_to_rows(
            &packet.request.row_filter, packet.query_indices[lane], rows, lane_hits[lane], NULL
        )
        worker_count(packet.worker, KEY_STEP, 3 * count_bits(lane_hits[lane]))  # a test costs about three steps
        allowed |= passed
        excluded = lane_hits[lane] & ~passed
        while excluded:
            rdists[find_lowest_bit(excluded) * PACKET_SIZE + lane] = NO_KEY
            excluded &= excluded - 1
    return allowed


cdef inline int apply_row_filter(Packet* packet, int first, int end) noexcept nogil:
    """Keep the hits in [first, end) that some query may use, and return the new end. They are from one leaf."""
    cdef const RowFilter* row_filter = &packet.request.row_filter
    cdef int64_t rows[MAX_LEAF_ROWS]
    cdef uint64_t allowed
    cdef int kept_count = first
    cdef int hit
    for hit in range(first, end):
        rows[hit - first] = packet.tree.first_index + packet.tree.indices[packet.locations[hit] - packet.base_location]
    if row_filter.is_per_query:
        allowed = filter_hits_by_lane(packet, first, end, rows)
    else:
        allowed = row_filter_apply_to_rows(row_filter, 0, rows, ~<uint64_t>0 >> (64 - (end - first)), NULL)
    while allowed:
        hit = first + find_lowest_bit(allowed)
        allowed &= allowed - 1
        floats_store(packet.rdists + kept_count * PACKET_SIZE, floats_load(packet.rdists + hit * PACKET_SIZE))
        packet.locations[kept_count] = packet.locations[hit]
        kept_count += 1
    return kept_count


cdef inline int append_hits_dense(
    Norm* norm, Packet* packet, const float* strip, int64_t location, int row_count
) noexcept nogil:
    """Compute every row's rdist from every query, append the hits, and return the new hit count."""
    cdef floats limits = floats_load(packet.limits)
    cdef floats query
    cdef floats rdists[LANES]
    cdef const float* values = packet.screened_queries
    cdef float* hit_rdists = packet.rdists
    cdef int64_t* locations = packet.locations
    cdef Py_ssize_t n_features = packet.n_features
    cdef Py_ssize_t n_hits = packet.n_hits
    cdef Py_ssize_t feature
    cdef int row
    while row_count > 0:
        for row in range(LANES):
            rdists[row] = floats_splat(FLOOR)
        for feature in range(n_features):
            query = floats_load(values + feature * PACKET_SIZE)
            for row in range(LANES):
                rdists[row] = add_difference(norm, rdists[row], floats_sub(query, floats_splat(strip[row])))
            strip += LANES
        for row in range(LANES):
            floats_store(hit_rdists + n_hits * PACKET_SIZE, rdists[row])
            locations[n_hits] = location + row
            n_hits += (floats_le(rdists[row], limits) != 0) & (row < row_count)
        location += LANES
        row_count -= LANES
    return <int>n_hits


cdef inline int append_hits_screened(
    Norm* norm, Packet* packet, const float* strips, int64_t location, int row_count, uint32_t active_mask
) noexcept nogil:
    """Screen the rows for the queries in `active_mask`, append those that pass, and return the new hit count."""
    cdef const float* values = packet.screened_queries
    cdef const float* column
    cdef Py_ssize_t n_features = packet.n_features
    cdef Py_ssize_t feature
    cdef int n_hits = packet.n_hits
    cdef int row
    cdef uint64_t hit_mask = screen_leaf(
        norm, strips, row_count, values, PACKET_SIZE, n_features, packet.limits, active_mask
    )
    cdef floats rdists, query
    while hit_mask:
        row = find_lowest_bit(hit_mask)
        hit_mask &= hit_mask - 1
        column = strips + (row & -LANES) * n_features + (row & LANES - 1)
        rdists = floats_splat(FLOOR)
        for feature in range(n_features):
            query = floats_load(values + feature * PACKET_SIZE)
            rdists = add_difference(norm, rdists, floats_sub(query, floats_splat(column[feature * LANES])))
        floats_store(packet.rdists + n_hits * PACKET_SIZE, rdists)
        packet.locations[n_hits] = location + row
        n_hits += 1
    return n_hits


cdef inline void visit_leaf(
    Norm* norm, Packet* packet, const Node* node, int lane, uint32_t active_mask
) noexcept nogil:
    cdef Child leaf = node.children[lane]
    cdef Py_ssize_t slot = <Py_ssize_t>leaf.start * LANES
    cdef const float* strips = packet.tree.screened + slot * packet.n_features
    cdef int row_count = leaf.size
    cdef int n_active = count_bits(active_mask)
    cdef int first, end, line
    if node.all_equal_mask >> lane & 1:
        row_count = <int>min(<Py_ssize_t>row_count, packet.max_duplicates)
    if packet.n_hits > MAX_HITS - MAX_LEAF_ROWS and not compact_hits(packet):
        return
    first = packet.n_hits
    if 2 * n_active > PACKET_SIZE:
        end = append_hits_dense(norm, packet, strips, packet.base_location + slot, row_count)
        n_active = LANES
    else:
        end = append_hits_screened(norm, packet, strips, packet.base_location + slot, row_count, active_mask)
    worker_count(packet.worker, LEAF_VISIT, 1)
    worker_count(packet.worker, SCREENED_STRIP, n_active * count_groups(LANES, row_count))
    if packet.has_filter and end > first:
        end = apply_row_filter(packet, first, end)
    if end == first:
        return
    packet.n_hits = end
    for line in range(MAX_LEAF_ROWS // 16):  # `packet_resolve` reads these row indices
        prefetch(packet.tree.indices + slot + 16 * line)
    keys_insert(packet.keys, packet.k, packet.rdists, first, end)
    worker_count(packet.worker, KEY_STEP, (end - first) * compute_key_count(packet.k))
    cdef floats kth_keys = floats_load(packet.keys + (packet.k - 1) * PACKET_SIZE)
    cdef floats limits = widen_rdists(norm, kth_keys, floats_load(packet.margins), floats_splat(packet.gain))
    floats_store(packet.limits, floats_min(limits, floats_load(packet.limits)))


cdef inline void record_box_rdists(
    const Packet* packet, int lane, int bit, floats box_rdists, floats* lane_masks, floats* min_rdists
) noexcept nogil:
    """Add `bit` to the lane mask of each child within the limit of `lane`, and update the children's minimum rdists."""
    cdef floats bits = floats_where_le(box_rdists, floats_splat(packet.limits[lane]), floats_splat(bit))
    lane_masks[0] = floats_add(lane_masks[0], bits)
    min_rdists[0] = floats_min(min_rdists[0], box_rdists)


cdef inline int visit_node(
    Norm* norm, Packet* packet, int32_t node_index, uint32_t active_mask, Visit* stack
) noexcept nogil:
    """Push the children that any query in `active_mask` needs, with the nearest on top, and return their count."""
    cdef const Node* node = packet.tree.nodes + node_index
    cdef const float* boxes = packet.tree.screened_boxes + node_index * packet.n_features * 2 * LANES
    cdef floats min_rdists = floats_splat(NO_KEY)
    cdef floats box_rdists[LANES]
    cdef floats lane_masks = floats_splat(0)  # each child's mask of lanes, as a sum of powers of two
    cdef float child_lane_masks[PACKET_SIZE]
    cdef float child_rdists[PACKET_SIZE]
    cdef const float* queries = packet.screened_queries
    cdef uint32_t initial_leaf_mask = 0
    cdef uint32_t push_mask, remaining_mask, second_bit, not_nearer_mask, not_further_mask
    cdef int lane, group, query_lane, stack_index
    cdef int32_t leaf
    cdef int lane_pair[2]
    worker_count(packet.worker, NODE_VISIT, 1)
    worker_count(packet.worker, SCREENED_STRIP, 2 * count_bits(active_mask))
    prefetch(node)
    if 2 * count_bits(active_mask) > PACKET_SIZE:  # a lane that excluded this node also excludes its children
        for group in range(PACKET_SIZE // LANES):
            screen_boxes(norm, <EightQueries*>NULL, boxes, queries + group * LANES, NULL, packet.n_features, box_rdists)
            for lane in range(LANES):
                query_lane = group * LANES + lane
                record_box_rdists(packet, query_lane, 1 << query_lane, box_rdists[lane], &lane_masks, &min_rdists)
    else:
        while active_mask:
            lane_pair[0] = find_lowest_bit(active_mask)
            active_mask &= active_mask - 1
            second_bit = active_mask & -active_mask  # if 0, the first lane is measured twice and recorded once
            lane_pair[1] = find_lowest_bit(active_mask | (active_mask == 0) << lane_pair[0])
            active_mask ^= second_bit
            screen_boxes(norm, <TwoQueries*>NULL, boxes, queries, lane_pair, packet.n_features, box_rdists)
            record_box_rdists(packet, lane_pair[0], 1 << lane_pair[0], box_rdists[0], &lane_masks, &min_rdists)
            record_box_rdists(packet, lane_pair[1], second_bit, box_rdists[1], &lane_masks, &min_rdists)
    for lane in range(PACKET_SIZE):
        leaf = packet.initial_leaves[lane]
        initial_leaf_mask |= (get_node_index(leaf) == node_index) << get_child_lane(leaf)
    push_mask = floats_le(floats_splat(1), lane_masks) & node.child_mask & ~initial_leaf_mask
    if packet.max_duplicates <= MAX_LEAF_ROWS // 2:
        push_mask &= ~<uint32_t>node.redundant_mask
    floats_store(child_lane_masks, lane_masks)
    floats_store(child_rdists, min_rdists)
    remaining_mask = push_mask
    while remaining_mask:
        lane = find_lowest_bit(remaining_mask)
        remaining_mask &= remaining_mask - 1
        not_nearer_mask = floats_le(floats_splat(child_rdists[lane]), min_rdists)
        not_further_mask = floats_le(min_rdists, floats_splat(child_rdists[lane]))
        # Children with a larger rdist, or with an equal rdist and a higher lane, are lower on the stack.
        stack_index = count_bits((push_mask & ~not_further_mask) | (remaining_mask & not_nearer_mask))
        stack[stack_index] = Visit(node_index * LANES + lane, <uint32_t><int>child_lane_masks[lane])
    return count_bits(push_mask)


cdef inline void prefetch_child(const Packet* packet, int32_t child_id) noexcept nogil:
    """Prefetch a node's boxes, or the same number of bytes from the start of a leaf."""
    cdef const Child* child = packet.tree.nodes[get_node_index(child_id)].children + get_child_lane(child_id)
    cdef Py_ssize_t start = child.start * packet.n_features * LANES
    cdef Py_ssize_t line
    cdef const float* values = packet.tree.screened + start if child.size else packet.tree.screened_boxes + 2 * start
    for line in range(min(packet.n_features, 32)):
        prefetch(values + 16 * line)


cdef inline uint32_t remove_excluded_lanes(const Packet* packet, int32_t child, uint32_t mask) noexcept nogil:
    """Return the lanes of `mask` whose condition some row of `child` may pass."""
    cdef const Condition* condition = packet.request.row_filter.condition
    cdef const int64_t* key_bounds
    cdef uint32_t remaining = mask
    cdef int lane
    if packet.key_bounds == NULL:
        return mask
    key_bounds = packet.key_bounds + get_bounds_offset(condition, get_node_index(child), get_child_lane(child))
    while remaining:
        lane = find_lowest_bit(remaining)
        remaining &= remaining - 1
        mask ^= <uint32_t>(not condition_may_pass(condition, packet.query_indices[lane], key_bounds)) << lane
    return mask


cdef inline void packet_walk(Norm* norm, Packet* packet) noexcept nogil:
    """Visit the initial leaves, so that every lane has a limit, and then the rest of the current tree."""
    cdef Visit stack[MAX_PENDING_VISITS]
    cdef const Node* nodes = packet.tree.nodes
    cdef const Node* node
    cdef Visit visit
    cdef int lane, previous_lane, stack_size
    cdef int32_t leaf
    cdef bint is_unvisited
    for lane in range(PACKET_SIZE):
        leaf = packet.initial_leaves[lane]
        is_unvisited = leaf >= 0 and packet.enabled_mask != 0
        for previous_lane in range(lane):
            is_unvisited &= packet.initial_leaves[previous_lane] != leaf
        if is_unvisited and remove_excluded_lanes(packet, leaf, packet.enabled_mask):
            visit_leaf(norm, packet, nodes + get_node_index(leaf), get_child_lane(leaf), packet.enabled_mask)
    stack_size = visit_node(norm, packet, 0, packet.enabled_mask, stack)
    while stack_size and packet.enabled_mask:
        stack_size -= 1
        visit = stack[stack_size]
        prefetch_child(packet, stack[max(0, stack_size - 1)].child)
        node = nodes + get_node_index(visit.child)
        lane = get_child_lane(visit.child)
        visit.active_mask = remove_excluded_lanes(packet, visit.child, visit.active_mask)
        if not visit.active_mask:
            continue
        if node.children[lane].size:
            visit_leaf(norm, packet, node, lane, visit.active_mask)
        elif worker_must_stop(packet.worker):
            packet.enabled_mask = 0
        else:
            stack_size += visit_node(norm, packet, node.children[lane].start, visit.active_mask, stack + stack_size)
