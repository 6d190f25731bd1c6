# The last stages of building the tree: collapse every three levels of splits into one node, then copy the rows into
# strips and compute the bounding boxes.
from libc.stdint cimport int32_t

from core.block_sizes cimport NODES_PER_TASK
from kdtree.route cimport make_leaf_route
from kdtree.split cimport NO_SPLIT, Builder, Split
from kdtree.tree cimport Child, Node, Route
from runtime.team cimport Worker, worker_add_work
from simd.vector cimport (
    LANES, count_bits, count_groups, lanes, lanes_max, lanes_min, lanes_read, lanes_store, prefetch, real,
)


cdef enum:
    LEVELS_PER_NODE = 3


cdef inline int measure_height(Split* splits, int32_t split) noexcept nogil:
    if split == NO_SPLIT:
        return 0
    cdef int left_height = measure_height(splits, splits[split].halves[0])
    cdef int right_height = measure_height(splits, splits[split].halves[1])
    splits[split].height = 1 + max(left_height, right_height)
    return splits[split].height


cdef inline void add_children(
    Builder* builder, Node* node, int32_t node_index, int max_height, int32_t split, Py_ssize_t start,
    Py_ssize_t end, int32_t route, bint is_redundant,
) noexcept nogil:
    """Add each subtree of `split` with a height up to `max_height` as a child of `node`, and write its route."""
    cdef const Split* record
    cdef int32_t next_route = <int32_t>builder.n_routes
    cdef bint is_storing = builder.tree.nodes != NULL
    if split != NO_SPLIT and builder.splits[split].height > max_height:
        record = builder.splits + split
        builder.n_routes += 2
        if is_storing:
            builder.tree.routes[route] = Route(record.value, max(0, record.feature), next_route)
        add_children(
            builder, node, node_index, max_height, record.halves[0], start, record.cut, next_route, is_redundant
        )
        is_redundant = is_redundant or record.feature < 0
        add_children(
            builder, node, node_index, max_height, record.halves[1], record.cut, end, next_route + 1, is_redundant
        )
        return
    cdef int lane = count_bits(node.child_mask)
    node.child_mask |= 1 << lane
    node.redundant_mask |= is_redundant << lane
    if split == NO_SPLIT:
        # Until the leaf is filled, `min_index` is its start offset in `builder.order`.
        node.children[lane] = Child(<int32_t>builder.n_strips, <int32_t>(end - start), <int32_t>start)
        builder.n_strips += count_groups(LANES, end - start)
        if is_storing:
            builder.tree.routes[route] = make_leaf_route(route)
            builder.tree.route_ends[route] = node_index * LANES + lane
    else:
        node.children[lane] = Child(<int32_t>builder.n_nodes, 0, 0)
        build_node(builder, split, start, end, route)


cdef inline void build_node(
    Builder* builder, int32_t split, Py_ssize_t start, Py_ssize_t end, int32_t route
) noexcept nogil:
    """Assign a node index to the subtree of `split`, and store the node unless `tree.nodes` is NULL (counting pass).

    Levels are grouped in threes from the bottom, where most nodes are, so that those nodes are full.
    """
    cdef int32_t node_index = <int32_t>builder.n_nodes
    cdef int height = 1 if split == NO_SPLIT else builder.splits[split].height
    cdef int max_height = (height - 1) // LEVELS_PER_NODE * LEVELS_PER_NODE
    cdef Node node
    node.child_mask = node.all_equal_mask = node.redundant_mask = 0
    builder.n_nodes += 1
    add_children(builder, &node, node_index, max_height, split, start, end, route, False)
    if builder.tree.nodes != NULL:
        builder.tree.nodes[node_index] = node


cdef inline void box_enclose(real* box, const real* child_boxes, Py_ssize_t n_features, int n_children) noexcept nogil:
    """Set one lane of a node's boxes to enclose the first `n_children` lanes of `child_boxes`."""
    cdef Py_ssize_t side, i
    cdef real bound
    for side in range(2 * n_features):
        bound = child_boxes[side * LANES]
        for i in range(side * LANES + 1, side * LANES + n_children):
            bound = max(bound, child_boxes[i]) if side & 1 else min(bound, child_boxes[i])
        box[side * LANES] = bound


cdef inline void center_vectors(
    const double* vectors, float* output, const Builder* builder, Py_ssize_t n_groups, int vectors_per_feature
) noexcept nogil:
    """Write the screened copy of `n_groups` strips (one vector per feature) or nodes' boxes (two per feature)."""
    cdef Py_ssize_t _group, feature, i
    cdef double center
    for _group in range(n_groups):
        for feature in range(builder.rows.n_features):
            center = builder.tree.center[feature]
            for i in range(vectors_per_feature * LANES):
                output[i] = <float>(vectors[i] - center)
            vectors += vectors_per_feature * LANES
            output += vectors_per_feature * LANES


cdef inline bint leaf_fill(const real* rows, const Builder* builder, Child* leaf, real* box) noexcept nogil:
    """Copy a leaf's rows into its strips and compute its bounding box. Return whether the rows are all equal."""
    cdef Py_ssize_t n_features = builder.rows.n_features
    cdef Py_ssize_t n_strips = count_groups(LANES, leaf.size)
    cdef Py_ssize_t row, strip, feature
    cdef const int32_t* order = builder.order + leaf.min_index
    cdef Py_ssize_t row_count = leaf.size
    cdef Py_ssize_t max_prefetch_offset = builder.rows.n_rows - leaf.min_index - 1
    cdef int32_t* indices = builder.tree.indices + <Py_ssize_t>leaf.start * LANES
    cdef real* strips = <real*>builder.tree.strips + leaf.start * n_features * LANES
    cdef const real* strip_rows[LANES]
    cdef double bounds[2 * LANES]
    cdef lanes low, high
    cdef int32_t min_index = order[0]
    cdef bint all_equal = True
    cdef int lane
    for row in range(row_count):
        indices[row] = order[row]
        min_index = min(min_index, order[row])
    for row in range(row_count, n_strips * LANES):
        indices[row] = -1
    leaf.min_index = min_index
    for strip in range(n_strips):
        for lane in range(LANES):
            strip_rows[lane] = rows + order[min(strip * LANES + lane, row_count - 1)] * n_features
            prefetch(rows + order[min(strip * LANES + lane + 32, max_prefetch_offset)] * n_features)
        for feature in range(n_features):
            for lane in range(LANES):
                strips[(strip * n_features + feature) * LANES + lane] = strip_rows[lane][feature]
    for feature in range(n_features):
        low = high = lanes_read(strips + feature * LANES)
        for strip in range(1, n_strips):
            low = lanes_min(low, lanes_read(strips + (strip * n_features + feature) * LANES))
            high = lanes_max(high, lanes_read(strips + (strip * n_features + feature) * LANES))
        lanes_store(bounds, low)
        lanes_store(bounds + LANES, high)
        for lane in range(1, LANES):
            bounds[0] = min(bounds[0], bounds[lane])
            bounds[LANES] = max(bounds[LANES], bounds[LANES + lane])
        box[2 * feature * LANES] = <real>bounds[0]
        box[(2 * feature + 1) * LANES] = <real>bounds[LANES]
        all_equal &= bounds[0] == bounds[LANES]
    if real is double and builder.tree.screened != NULL:
        center_vectors(strips, builder.tree.screened + leaf.start * n_features * LANES, builder, n_strips, 1)
    return all_equal


cdef inline void node_fill(
    const real* rows, const Builder* builder, Py_ssize_t node_index, Worker* worker
) noexcept nogil:
    cdef Node* node = builder.tree.nodes + node_index
    cdef Py_ssize_t boxes_size = 2 * LANES * builder.rows.n_features
    cdef Py_ssize_t i
    cdef real* boxes = <real*>builder.tree.boxes + node_index * boxes_size
    cdef int lane
    for i in range(boxes_size):
        boxes[i] = 0
    for lane in range(LANES):
        if node.child_mask >> lane & 1 and node.children[lane].size:
            node.all_equal_mask |= leaf_fill(rows, builder, node.children + lane, boxes + lane) << lane
            worker_add_work(worker, node.children[lane].size * (20 + 4 * builder.rows.n_features))


cdef inline void run_fill_task(void* job, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef Builder* builder = <Builder*>job
    cdef Py_ssize_t node_index
    for node_index in range(task_index * NODES_PER_TASK, min((task_index + 1) * NODES_PER_TASK, builder.n_nodes)):
        if builder.rows.is_float64:
            node_fill(<const double*>builder.rows.data, builder, node_index, worker)
        else:
            node_fill(<const float*>builder.rows.data, builder, node_index, worker)


cdef inline void enclose_nodes(real* boxes, const Builder* builder) noexcept nogil:
    """Compute the box and `min_index` of each non-root node, bottom-up. A child's index exceeds its parent's."""
    cdef Py_ssize_t boxes_size = 2 * LANES * builder.rows.n_features
    cdef Py_ssize_t node_index
    cdef Node* nodes = builder.tree.nodes
    cdef Child* child
    cdef real* box
    cdef int lane, n_children
    for node_index in range(builder.n_nodes - 1, -1, -1):
        for lane in range(LANES):
            child = nodes[node_index].children + lane
            if nodes[node_index].child_mask >> lane & 1 and not child.size:
                child.min_index = nodes[child.start].children[0].min_index
                n_children = 1
                while nodes[child.start].child_mask >> n_children:
                    child.min_index = min(child.min_index, nodes[child.start].children[n_children].min_index)
                    n_children += 1
                box = boxes + node_index * boxes_size + lane
                box_enclose(box, boxes + child.start * boxes_size, builder.rows.n_features, n_children)
