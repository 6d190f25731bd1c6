# The parameters of one search call, common to all engines: the queries, the collector kind and the output buffers.
from libc.stdint cimport INT32_MAX, int64_t

from core.matrix cimport Matrix, SparseMatrix, matrix_get_row
from core.metric cimport Metric
from core.row_filter cimport RowFilter, row_filter_get_max_excluded
from core.sort cimport Pairs
from simd.vector cimport prefetch


cdef enum:
    NO_INDEX = -1  # pads a list of fewer than k neighbours


cdef enum CollectorKind:
    TOP_K   # the k nearest rows
    RADIUS  # every row within the query's `max_rdist`
    COUNT   # the number of those rows


# One query's result in a RADIUS or COUNT search.
cdef struct RadiusResult:
    Pairs pairs  # from `pairs_new`, or NULL. The creator of the request frees it, even if the search fails.
    Py_ssize_t count
    Py_ssize_t capacity


cdef struct Request:
    Matrix queries        # only the shape is set if the queries are sparse
    SparseMatrix sparse_queries
    Matrix bound_queries  # input of the scan's lower bound: the queries, or their projections or multiples
    const double* query_factors  # for INNER_PRODUCT, each query's t in scan/product.pxd
    Metric metric
    RowFilter row_filter
    CollectorKind collector
    Py_ssize_t k          # RADIUS_BATCH unless the collector is TOP_K

    # TOP_K writes a table of k neighbours for each query. Its `rdists` may be NULL.
    Pairs table
    const int64_t* payload  # if not NULL, payload[index] is written in location of each index
    bint is_partial  # `table` will be merged with other tables, so QUERY and NEIGHBOR events are not counted

    # RADIUS and COUNT only. Both arrays have one element per query.
    const double* max_rdist
    RadiusResult* radius_results


cdef inline void request_prefetch(const Request* request, Py_ssize_t query_index) noexcept nogil:
    prefetch(matrix_get_row(&request.queries, query_index))
    if request.collector == TOP_K:
        prefetch(request.table.indices + query_index * request.k)
        prefetch(request.table.indices + (query_index + 1) * request.k - 1)


cdef inline Py_ssize_t request_get_max_duplicates(const Request* request) noexcept nogil:
    """Return how many rows of a set of duplicates, in index order, can be neighbours of one query."""
    if request.collector != TOP_K:
        return INT32_MAX
    return request.k + min(row_filter_get_max_excluded(&request.row_filter), INT32_MAX - request.k)
