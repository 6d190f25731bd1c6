# The kd-tree's layout. A node has up to eight children, whose minimal bounding boxes are measured in one vector.
# A leaf is up to eight strips of eight rows, each strip stored feature by feature.
from libc.stdint cimport int32_t, int64_t, uint16_t

from simd.vector cimport LANES


cdef struct Child:
    int32_t start      # a leaf's first strip, or a node's index in `Tree.nodes`
    int32_t size       # a leaf's row count; 0 for a node
    int32_t min_index  # the minimum row index in the subtree, used to skip subtrees that lose a tie


cdef struct Node:
    Child children[LANES]
    uint16_t child_mask      # the children that exist
    uint16_t all_equal_mask  # the leaves whose rows are all equal; their indices ascend
    uint16_t redundant_mask  # the children whose rows all duplicate at least MAX_LEAF_ROWS / 2 rows of lower index


# One of the binary splits that the nodes were collapsed from. Routes only select the initial leaf of a search. Route 0
# is the root. A row continues to route `next`, or to `next + 1` if row[feature] > value. A leaf's `next` is itself.
cdef struct Route:
    double value
    int32_t feature
    int32_t next


cdef struct Tree:
    bint is_float64      # float64 values, else float32
    Node* nodes          # node 0 is the root
    void* boxes          # [node][feature][low, high][lane]
    void* strips         # [strip][feature][lane]
    int32_t* indices     # [strip][lane]: row indices, -1 in unused lanes
    Py_ssize_t n_strips
    Route* routes
    int32_t* route_ends  # for each route that is a leaf: LANES * node index + lane
    int64_t first_index  # added to every row index, when the tree is one of several segments

    # The strips and boxes in float32, minus `center`; NULL for a tree that is not screened. See screen.pxd.
    float* screened
    float* screened_boxes
    double* center
    double gain_slack    # both slack factors are 1, except in tests that show that the error bound is necessary
    double margin_slack
