# Finds the leaf that contains each row of a matrix, by following the tree's binary splits.
from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from core.matrix cimport Matrix
from kdtree.tree cimport Route
from simd.vector cimport real


cdef enum:
    ROUTE_GROUP_SIZE = 8


cdef inline Route make_leaf_route(int32_t route_index) noexcept nogil:
    return Route(INFINITY, 0, route_index)


cdef inline void route_rows(
    const real* rows, Py_ssize_t n_features, const Route* routes, const int32_t* leaf_ids, int n_rows, int32_t* leaves
) noexcept nogil:
    """Route the rows in groups of ROUTE_GROUP_SIZE, so that their loads overlap."""
    cdef Py_ssize_t route_indices[ROUTE_GROUP_SIZE]
    cdef const real* group_rows[ROUTE_GROUP_SIZE]
    cdef const Route* route
    cdef Py_ssize_t previous_sum, index_sum
    cdef int start = 0
    cdef int i
    while start < n_rows:
        for i in range(ROUTE_GROUP_SIZE):
            group_rows[i] = rows + min(start + i, n_rows - 1) * n_features
            route_indices[i] = 0
        previous_sum = -1
        index_sum = 0
        while index_sum != previous_sum:  # route indices never decrease, so an equal sum means all are leaves
            previous_sum = index_sum
            index_sum = 0
            for i in range(ROUTE_GROUP_SIZE):
                route = routes + route_indices[i]
                route_indices[i] = route.next + <Py_ssize_t>(group_rows[i][route.feature] > route.value)
                index_sum += route_indices[i]
        for i in range(min(<int>ROUTE_GROUP_SIZE, n_rows - start)):
            leaves[start + i] = leaf_ids[route_indices[i]]
        start += ROUTE_GROUP_SIZE


cdef inline void find_leaves(
    const Matrix* matrix, const Route* routes, const int32_t* leaf_ids, Py_ssize_t start, int n_rows, int32_t* leaves
) noexcept nogil:
    """Write leaf_ids[final route index] to `leaves` for each row in [start, start + n_rows)."""
    cdef Py_ssize_t n_features = matrix.n_features
    if matrix.is_float64:
        route_rows(<const double*>matrix.data + start * n_features, n_features, routes, leaf_ids, n_rows, leaves)
    else:
        route_rows(<const float*>matrix.data + start * n_features, n_features, routes, leaf_ids, n_rows, leaves)
