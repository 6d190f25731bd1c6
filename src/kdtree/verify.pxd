# Validates the links of a tree that was read from a file, so that no traversal leaves its arrays or its stack.
#
# fill.pxd numbers nodes and strips in depth-first order. A tree is accepted only in that order, so each node and each
# strip is reached exactly once.
from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from core.block_sizes cimport MAX_LEAF_ROWS, MAX_PENDING_VISITS
from kdtree.tree cimport Child, Node, Route, Tree
from simd.vector cimport LANES, count_bits, count_groups


cdef struct TreeCheck:
    const Tree* tree
    Py_ssize_t n_nodes
    Py_ssize_t next_node
    Py_ssize_t next_strip


cdef inline bint is_leaf_valid(TreeCheck* check, Child leaf) noexcept nogil:
    """Return whether `leaf` has the next strips, and exactly its first `leaf.size` slots are in use."""
    cdef Py_ssize_t slot
    if leaf.start != check.next_strip or not 0 < leaf.size <= MAX_LEAF_ROWS:
        return False
    cdef Py_ssize_t strip_count = count_groups(LANES, leaf.size)
    check.next_strip += strip_count
    if check.next_strip > check.tree.n_strips:
        return False
    cdef const int32_t* indices = check.tree.indices + <Py_ssize_t>leaf.start * LANES
    for slot in range(strip_count * LANES):
        if (indices[slot] >= 0) != (slot < leaf.size):
            return False
    return True


cdef inline bint is_subtree_valid(TreeCheck* check, Py_ssize_t node_index, int depth) noexcept nogil:
    """The root has a `depth` of 1. Each level adds at most LANES entries to a packet's stack."""
    cdef Child child
    cdef int lane
    if node_index != check.next_node or node_index >= check.n_nodes or depth * LANES > MAX_PENDING_VISITS:
        return False
    check.next_node += 1
    cdef const Node* node = check.tree.nodes + node_index
    cdef int child_count = count_bits(node.child_mask)
    if not 0 < child_count <= LANES or node.child_mask != (1 << child_count) - 1:
        return False
    for lane in range(child_count):
        child = node.children[lane]
        if not (is_leaf_valid(check, child) if child.size else is_subtree_valid(check, child.start, depth + 1)):
            return False
    return True


cdef inline bint are_nodes_valid(const Tree* tree, Py_ssize_t n_nodes) noexcept nogil:
    cdef TreeCheck check = TreeCheck(tree, n_nodes, 0, 0)
    return is_subtree_valid(&check, 0, 1) and check.next_node == n_nodes and check.next_strip == tree.n_strips


cdef inline bint is_leaf_id(const Tree* tree, Py_ssize_t n_nodes, int32_t child_id) noexcept nogil:
    if not 0 <= child_id < n_nodes * LANES:
        return False
    cdef const Node* node = tree.nodes + child_id // LANES
    cdef int lane = child_id % LANES
    return node.child_mask >> lane & 1 and node.children[lane].size > 0


cdef inline bint are_routes_valid(
    const Tree* tree, Py_ssize_t n_routes, Py_ssize_t n_nodes, Py_ssize_t n_features
) noexcept nogil:
    """Return whether each route leads to two later routes, or is final and names a leaf."""
    cdef Py_ssize_t index
    cdef Route route
    for index in range(n_routes):
        route = tree.routes[index]
        if not 0 <= route.feature < n_features:
            return False
        if route.next == index:
            if route.value != INFINITY or not is_leaf_id(tree, n_nodes, tree.route_ends[index]):
                return False
        elif not index < route.next < n_routes - 1:
            return False
    return n_routes > 0
