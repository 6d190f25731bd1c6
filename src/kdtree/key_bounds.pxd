# The least and greatest key of each subtree, for each node of a row filter's condition.
#
# A search skips the subtrees that the condition excludes. That matters when the excluded rows are the nearest ones, as
# when a query's group is its cluster: the search would otherwise measure every one of them.
from libc.stdint cimport INT64_MAX, INT64_MIN, int32_t, int64_t

from core.conditions cimport LEAF, Condition
from kdtree.tree cimport Child, Node, Tree
from simd.vector cimport LANES, count_bits


cdef inline Py_ssize_t count_tree_nodes(const Tree* tree, Py_ssize_t node_index) noexcept nogil:
    """Return one more than the greatest node index in the subtree."""
    cdef const Node* node = tree.nodes + node_index
    cdef Py_ssize_t count = node_index + 1
    cdef int lane
    for lane in range(count_bits(node.child_mask)):
        if not node.children[lane].size:
            count = max(count, count_tree_nodes(tree, node.children[lane].start))
    return count


cdef inline Py_ssize_t get_bounds_offset(const Condition* condition, Py_ssize_t node_index, int lane) noexcept nogil:
    """The layout is [node][lane][condition node][least, greatest]."""
    return (node_index * LANES + lane) * 2 * condition.size


cdef inline void fill_key_bounds(
    const Tree* tree, const Condition* root, const Condition* leaf, Py_ssize_t node_index, int64_t* key_bounds,
    int64_t* parent_bounds,
) noexcept nogil:
    """Write the bounds of a node's children for one `leaf` of `root`, and extend `parent_bounds` to enclose them."""
    cdef const Node* node = tree.nodes + node_index
    cdef const int64_t* keys = leaf.keys + tree.first_index
    cdef const int32_t* indices
    cdef int64_t* bounds
    cdef int64_t least, greatest
    cdef Child child
    cdef int lane, row
    for lane in range(count_bits(node.child_mask)):
        child = node.children[lane]
        bounds = key_bounds + get_bounds_offset(root, node_index, lane) + 2 * (leaf - root)
        least = INT64_MAX
        greatest = INT64_MIN
        for row in range(child.size):
            indices = tree.indices + <Py_ssize_t>child.start * LANES
            least = min(least, keys[indices[row]])
            greatest = max(greatest, keys[indices[row]])
        bounds[0] = least
        bounds[1] = greatest
        if not child.size:
            fill_key_bounds(tree, root, leaf, child.start, key_bounds, bounds)
        parent_bounds[0] = min(parent_bounds[0], bounds[0])
        parent_bounds[1] = max(parent_bounds[1], bounds[1])


cdef inline void compute_key_bounds(const Tree* tree, const Condition* root, int64_t* key_bounds) noexcept nogil:
    cdef int64_t root_bounds[2]
    cdef Py_ssize_t index
    root_bounds[0] = root_bounds[1] = 0
    for index in range(root.size):
        if root[index].kind == LEAF:
            fill_key_bounds(tree, root, root + index, 0, key_bounds, root_bounds)
