# Depth-first traversal of one tree for a single query, nearest box first.
#
# A row's rdist is exact, and a box's rdist is a lower bound on its rows', so comparisons with the limit need no margin.
from libc.stdint cimport int32_t, int64_t, uint64_t

from core.block_sizes cimport (
    MAX_LEAF_ROWS, MAX_PREFETCHED_CHILD_BYTES, MIN_PREFETCHED_TREE_BYTES, MIN_SCREENED_FEATURES,
)
from core.collector cimport (
    Collector, collector_accepts_tie, collector_alloc, collector_filter_hits, collector_get_limit, collector_is_top_k,
    collector_needs_flush, collector_offer_hits, collector_prune,
)
from core.conditions cimport Condition, condition_may_pass
from core.enums cimport COSINE, EXACT_STRIP, L2, LEAF_VISIT, NODE_VISIT, OFFER, SCREENED_STRIP
from core.heap cimport Heap, SortScratch, heap_find_upper_bound, heap_set_upper_bound, sort_scratch_alloc
from core.matrix cimport Matrix
from core.metric cimport Metric
from core.request cimport Request, request_get_max_duplicates
from distance.rdist cimport (
    Boxes, Layout, Strip, add_terms, bound_cosine_boxes, compute_non_l2_rdists, refine_cosine_strip,
)
from distance.terms cimport L2Term, has_l2_bounds
from kdtree.key_bounds cimport get_bounds_offset
from kdtree.screen cimport (
    FLOOR, MAX_MARGIN, MAX_SCREENED, add_difference, compute_gain, compute_margins, convert_query, screen_leaf,
    widen_rdists,
)
from kdtree.tree cimport Child, Node, Tree
from runtime.arena cimport CACHE_LINE, arena_alloc
from runtime.team cimport Worker, worker_count, worker_must_stop
from simd.vector cimport (
    LANES, PACKET_SIZE, count_bits, count_groups, find_lowest_bit, floats, floats_splat, floats_store, lanes,
    lanes_count_greater, lanes_keep, lanes_le, lanes_load, lanes_splat, lanes_store, prefetch, real,
)


# Tag types that specialise the traversal on the metric and on the most common feature counts.
cdef struct L2In2D:
    char unused
cdef struct L2In3D:
    char unused
cdef struct L2AnyWidth:
    char unused
cdef struct CosineAnyWidth:
    char unused
cdef struct OtherMetric:
    char unused

ctypedef fused MetricTag:
    L2In2D
    L2In3D
    L2AnyWidth
    CosineAnyWidth
    OtherMetric


cdef struct Walk:
    Collector collector
    SortScratch sort_scratch
    Metric metric
    double* query
    float* screened_query
    float margin  # negative if leaves are not screened
    float gain
    Py_ssize_t max_duplicates  # see `request_get_max_duplicates`
    bint has_cold_cache        # the queries are not sorted, so consecutive ones visit unrelated leaves
    bint prefetches_children
    const Tree* tree
    const int64_t* key_bounds  # of the tree, or NULL
    Worker* worker


cdef inline void walk_alloc(Walk* walk, char** arena, const Request* request) noexcept nogil:
    walk.query = <double*>arena_alloc(arena, request.metric.n_features * sizeof(double))
    walk.screened_query = <float*>arena_alloc(arena, request.metric.n_features * sizeof(float))
    walk.metric = request.metric
    walk.max_duplicates = request_get_max_duplicates(request)
    walk.sort_scratch = sort_scratch_alloc(arena, request.k)
    collector_alloc(&walk.collector, arena, request, &walk.sort_scratch)


cdef inline Py_ssize_t get_feature_count(MetricTag* tag, const Metric* metric) noexcept nogil:
    return 2 if MetricTag is L2In2D else 3 if MetricTag is L2In3D else metric.n_features


cdef inline lanes compute_lane_rdists(
    MetricTag* tag, Layout* layout, const Metric* metric, const real* values, const double* query, double limit
) noexcept nogil:
    cdef lanes l2_rdists
    if MetricTag is OtherMetric:
        return compute_non_l2_rdists(layout, metric, values, query, limit)
    elif MetricTag is CosineAnyWidth:
        l2_rdists = add_terms(<L2Term*>NULL, L2, layout, values, query, metric.n_features)
        if Layout is Boxes:
            return bound_cosine_boxes(values, query, metric.n_features, limit, l2_rdists)
        else:
            return refine_cosine_strip(values, query, metric.n_features, limit, l2_rdists)
    else:
        return add_terms(<L2Term*>NULL, L2, layout, values, query, get_feature_count(tag, metric))


cdef inline uint64_t prune_leaf_hits(double* rdists, int n_strips, uint64_t hits, Heap* heap) noexcept nogil:
    """Lower the limit until slightly more than k of a leaf's `hits` are within it, and return the mask of those."""
    cdef uint64_t passed_mask = 0
    cdef int strip, row
    for strip in range(n_strips):
        row = strip * LANES
        lanes_store(rdists + row, lanes_keep(lanes_load(rdists + row), hits >> row & 0xFF))
    heap_set_upper_bound(heap, heap_find_upper_bound(heap, rdists, n_strips, count_bits(hits)))
    for strip in range(n_strips):
        row = strip * LANES
        passed_mask |= <uint64_t>lanes_le(lanes_load(rdists + row), lanes_splat(heap.limit)) << row
    return hits & passed_mask


cdef inline uint64_t find_strip_hits(
    MetricTag* tag, const real* strips, const Metric* metric, const double* query, double limit, int first_row,
    double* rdists,
) noexcept nogil:
    """Write the rdists of the strip at `first_row` of a leaf, and return the mask of its rows within `limit`."""
    cdef const real* strip = strips + first_row * get_feature_count(tag, metric)
    cdef lanes strip_rdists = compute_lane_rdists(tag, <Strip*>NULL, metric, strip, query, limit)
    lanes_store(rdists + first_row, strip_rdists)
    return <uint64_t>lanes_le(strip_rdists, lanes_splat(limit)) << first_row


cdef inline uint64_t find_leaf_candidates(
    const Walk* walk, const float* strips, int row_count, double limit
) noexcept nogil:
    """Return the mask of a leaf's rows that float32 screening cannot prove to exceed `limit`."""
    cdef float limits[PACKET_SIZE]
    floats_store(
        limits,
        widen_rdists(<L2Term*>NULL, floats_splat(<float>limit), floats_splat(walk.margin), floats_splat(walk.gain))
    )
    if not <double>walk.margin * walk.margin < limit < MAX_SCREENED / 16:  # `limit` is under the error, or too large
        return ~<uint64_t>0 >> (64 - row_count)
    return screen_leaf(<L2Term*>NULL, strips, row_count, walk.screened_query, 1, walk.metric.n_features, limits, 1)


cdef inline void walk_leaf(MetricTag* tag, const real* strips, Walk* walk, Child leaf) noexcept nogil:
    cdef Metric metric = walk.metric
    cdef Collector* collector = &walk.collector
    cdef const int32_t* indices = walk.tree.indices + <Py_ssize_t>leaf.start * LANES
    cdef int64_t first_index = walk.tree.first_index
    cdef Py_ssize_t offset = leaf.start * get_feature_count(tag, &metric) * LANES
    cdef double limit = collector_get_limit(collector)
    cdef double rdists[MAX_LEAF_ROWS]
    cdef uint64_t hits = 0
    cdef uint64_t candidate_mask
    cdef int n_strips = count_groups(LANES, leaf.size)
    cdef int strip, first_row
    worker_count(walk.worker, LEAF_VISIT, 1)
    if not (MetricTag is L2AnyWidth or MetricTag is CosineAnyWidth) or walk.margin < 0:
        prefetch(indices)
        for strip in range(n_strips):
            hits |= find_strip_hits(tag, strips + offset, &metric, walk.query, limit, strip * LANES, rdists)
        worker_count(walk.worker, EXACT_STRIP, n_strips)
    else:
        candidate_mask = find_leaf_candidates(walk, walk.tree.screened + offset, leaf.size, limit)
        worker_count(walk.worker, SCREENED_STRIP, n_strips)
        while candidate_mask:
            first_row = find_lowest_bit(candidate_mask) & -LANES
            candidate_mask &= ~(<uint64_t>0xFF << first_row)
            prefetch(indices + first_row)
            hits |= find_strip_hits(tag, strips + offset, &metric, walk.query, limit, first_row, rdists)
            worker_count(walk.worker, EXACT_STRIP, 1)
    hits &= ~<uint64_t>0 >> (64 - leaf.size)
    if not hits:
        return
    hits = collector_filter_hits(collector, hits, indices, first_index)
    if count_bits(hits) > collector.heap.k + 8 and collector_is_top_k(collector):
        hits = prune_leaf_hits(rdists, n_strips, hits, &collector.heap)
    worker_count(walk.worker, OFFER, count_bits(hits))
    collector_offer_hits(collector, hits, rdists, indices, first_index)
    if collector_needs_flush(collector):
        collector_prune(collector, walk.worker)


cdef inline unsigned argsort_lanes(lanes box_rdists) noexcept nogil:
    """Return the lane indices in ascending order of `box_rdists`, packed in four bits each from the lowest bit."""
    cdef int64_t ranks[LANES]
    cdef double rdists[LANES]
    cdef lanes smaller_counts = lanes_splat(0)
    cdef unsigned order = 0
    cdef unsigned lane
    for lane in range(LANES):
        ranks[lane] = lane
    cdef lanes lane_indices = lanes_load(ranks)
    lanes_store(rdists, box_rdists)
    for lane in range(LANES):
        smaller_counts = lanes_count_greater(smaller_counts, box_rdists, lane_indices, rdists[lane], lane)
    lanes_store(ranks, smaller_counts)
    for lane in range(LANES):
        order |= lane << 4 * ranks[lane]
    return order


cdef inline void prefetch_range(const void* start, size_t n_bytes) noexcept nogil:
    """Prefetch in groups of four cache lines, which makes the iteration count more predictable."""
    cdef size_t offset = 0
    cdef int line
    while offset < min(n_bytes, <size_t>MAX_PREFETCHED_CHILD_BYTES):
        for line in range(4):
            prefetch(<const char*>start + offset + line * CACHE_LINE)
        offset += 4 * CACHE_LINE


cdef inline void walk_prefetch_child(MetricTag* tag, const real* boxes, const Walk* walk, Child child) noexcept nogil:
    cdef const Tree* tree = walk.tree
    cdef Py_ssize_t strip_size = LANES * get_feature_count(tag, &walk.metric)
    cdef size_t strip_bytes = strip_size * sizeof(real)
    if child.size:
        prefetch_range(
            <const real*>tree.strips + child.start * strip_size, count_groups(LANES, child.size) * strip_bytes
        )
        prefetch_range(tree.indices + <Py_ssize_t>child.start * LANES, child.size * sizeof(int32_t))
    else:
        prefetch_range(boxes + 2 * strip_size * child.start, 2 * strip_bytes)
        prefetch_range(tree.nodes + child.start, sizeof(Node))


cdef inline unsigned remove_excluded_children(const Walk* walk, Py_ssize_t node_index, unsigned mask) noexcept nogil:
    cdef const Condition* condition = walk.collector.request.row_filter.condition
    cdef const int64_t* key_bounds
    cdef unsigned remaining = mask
    cdef int lane
    while remaining:
        lane = find_lowest_bit(remaining)
        remaining &= remaining - 1
        key_bounds = walk.key_bounds + get_bounds_offset(condition, node_index, lane)
        mask ^= <unsigned>(not condition_may_pass(condition, walk.collector.query, key_bounds)) << lane
    return mask


cdef inline void walk_node(MetricTag* tag, const real* boxes, Walk* walk, Py_ssize_t node_index) noexcept nogil:
    cdef const Node* node = walk.tree.nodes + node_index
    cdef const Collector* collector = &walk.collector
    cdef const real* node_boxes = boxes + node_index * 2 * LANES * get_feature_count(tag, &walk.metric)
    cdef double limit = collector_get_limit(collector)
    cdef double rdists[LANES]
    cdef unsigned order, lane
    cdef Child child
    prefetch(node)
    cdef lanes box_rdists = compute_lane_rdists(tag, <Boxes*>NULL, &walk.metric, node_boxes, walk.query, limit)
    cdef unsigned pending_mask = node.child_mask & lanes_le(box_rdists, lanes_splat(limit))
    worker_count(walk.worker, NODE_VISIT, 1)
    worker_count(walk.worker, EXACT_STRIP, 2)
    if walk.key_bounds != NULL:
        pending_mask = remove_excluded_children(walk, node_index, pending_mask)
    if worker_must_stop(walk.worker) or not pending_mask:
        return
    lanes_store(rdists, box_rdists)
    if pending_mask & (pending_mask - 1):
        order = argsort_lanes(lanes_keep(box_rdists, pending_mask))
    else:
        order = find_lowest_bit(pending_mask)
    if walk.prefetches_children:
        walk_prefetch_child(tag, boxes, walk, node.children[order & 7])
    while pending_mask:
        lane = order & 7
        order >>= 4
        pending_mask &= pending_mask - 1  # only the number of set bits matters from here on
        child = node.children[lane]
        limit = collector_get_limit(collector)
        if rdists[lane] > limit:
            return
        if walk.prefetches_children and pending_mask and rdists[order & 7] <= limit:
            walk_prefetch_child(tag, boxes, walk, node.children[order & 7])
        if rdists[lane] < limit or collector_accepts_tie(collector, walk.tree.first_index + child.min_index):
            if node.all_equal_mask >> lane & 1:
                child.size = <int32_t>min(<Py_ssize_t>child.size, walk.max_duplicates)
            if child.size:
                walk_leaf(tag, <const real*>walk.tree.strips, walk, child)
            else:
                walk_node(tag, boxes, walk, child.start)


cdef inline void walk_root(const real* boxes, Walk* walk) noexcept nogil:
    if walk.metric.kind == COSINE:
        walk_node(<CosineAnyWidth*>NULL, boxes, walk, 0)
    elif walk.metric.kind != L2:
        walk_node(<OtherMetric*>NULL, boxes, walk, 0)
    elif walk.metric.n_features == 2:
        walk_node(<L2In2D*>NULL, boxes, walk, 0)
    elif walk.metric.n_features == 3:
        walk_node(<L2In3D*>NULL, boxes, walk, 0)
    else:
        walk_node(<L2AnyWidth*>NULL, boxes, walk, 0)


cdef inline void prepare_screen(Walk* walk) noexcept nogil:
    cdef const Matrix* queries = &walk.collector.request.queries
    cdef floats center_rdist = floats_splat(FLOOR)
    cdef float margins[PACKET_SIZE]
    cdef Py_ssize_t feature
    convert_query(walk.tree, queries, walk.collector.query, walk.screened_query, 1)
    for feature in range(queries.n_features):
        center_rdist = add_difference(<L2Term*>NULL, center_rdist, floats_splat(walk.screened_query[feature]))
    floats_store(margins, compute_margins(<L2Term*>NULL, walk.tree, queries, center_rdist))
    walk.margin = margins[0] if margins[0] <= MAX_MARGIN else -1
    walk.gain = compute_gain(walk.tree, queries.n_features)


cdef inline void walk_tree(Walk* walk, const Tree* tree) noexcept nogil:
    cdef Py_ssize_t value_bytes = sizeof(double) if tree.is_float64 else sizeof(float)
    cdef Py_ssize_t tree_bytes = tree.n_strips * LANES * walk.metric.n_features * value_bytes
    walk.tree = tree
    walk.margin = -1
    if tree.screened != NULL and has_l2_bounds(walk.metric.kind) and walk.metric.n_features >= MIN_SCREENED_FEATURES:
        prepare_screen(walk)
    # A screened leaf reads only a few of its exact strips, so prefetching them would waste memory bandwidth.
    walk.prefetches_children = walk.has_cold_cache and walk.margin < 0 and tree_bytes >= MIN_PREFETCHED_TREE_BYTES
    if tree.is_float64:
        walk_root(<const double*>tree.boxes, walk)
    else:
        walk_root(<const float*>tree.boxes, walk)
