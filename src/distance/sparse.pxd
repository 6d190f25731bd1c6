# The exact rdist between two sparse rows. Their stored values are merged in feature order. A feature that is zero in
# both rows would add 0, so the result is bit-identical to that of the dense rows.
from libc.math cimport INFINITY, fabs, pow
from libc.stdint cimport int32_t

from core.enums cimport BRAY_CURTIS, CANBERRA, COSINE, L1, L2, LINF, LP
from core.matrix cimport SparseRow
from core.metric cimport Metric
from distance.terms cimport (
    BrayCurtisTerm, CanberraTerm, CosineTerm, GeneralTerm, L1Term, L2Term, LinfTerm, Term, add_term, finish_rdist,
)


cdef inline double add_sparse_term(
    Term* term, const Metric* metric, double total, double* auxiliary_sum, double row, double query
) noexcept nogil:
    if Term is GeneralTerm and metric.kind == LP:  # `auxiliary_sum` holds the maximum absolute difference
        return total + pow(fabs(row - query) / auxiliary_sum[0], metric.p)
    return add_term(term, metric.kind, total, auxiliary_sum, row, query)


cdef inline double merge_rows(
    Term* term, const Metric* metric, const SparseRow* row, const SparseRow* query, double* auxiliary_sum
) noexcept nogil:
    """Return the rdist, accumulated over the union of the two rows' stored columns."""
    cdef Py_ssize_t row_entry = 0
    cdef Py_ssize_t query_entry
    cdef double total = 0
    cdef double value
    cdef int32_t column
    for query_entry in range(query.count):
        column = query.columns[query_entry]
        value = 0
        while row_entry < row.count and row.columns[row_entry] < column:
            total = add_sparse_term(term, metric, total, auxiliary_sum, row.values[row_entry], 0)
            row_entry += 1
        if row_entry < row.count and row.columns[row_entry] == column:
            value = row.values[row_entry]
            row_entry += 1
        total = add_sparse_term(term, metric, total, auxiliary_sum, value, query.values[query_entry])
    while row_entry < row.count:
        total = add_sparse_term(term, metric, total, auxiliary_sum, row.values[row_entry], 0)
        row_entry += 1
    return finish_rdist(term, total, auxiliary_sum[0], metric.n_features)


cdef inline double compute_sparse_rdist(
    const Metric* metric, const SparseRow* row, const SparseRow* query, double limit
) noexcept nogil:
    """Return the rdist of `row` and `query`. An rdist that exceeds `limit` may be returned as infinity."""
    cdef double auxiliary_sum = 0
    cdef double total
    if metric.kind == L2:
        return merge_rows(<L2Term*>NULL, metric, row, query, &auxiliary_sum)
    if metric.kind == COSINE:
        return merge_rows(<CosineTerm*>NULL, metric, row, query, &auxiliary_sum)
    if metric.kind == L1:
        return merge_rows(<L1Term*>NULL, metric, row, query, &auxiliary_sum)
    if metric.kind == CANBERRA:
        return merge_rows(<CanberraTerm*>NULL, metric, row, query, &auxiliary_sum)
    if metric.kind == BRAY_CURTIS:
        return merge_rows(<BrayCurtisTerm*>NULL, metric, row, query, &auxiliary_sum)
    if metric.kind == LINF or metric.kind == LP:
        auxiliary_sum = merge_rows(<LinfTerm*>NULL, metric, row, query, &auxiliary_sum)
        if metric.kind == LINF or auxiliary_sum == 0:
            return auxiliary_sum
        if auxiliary_sum > limit:
            return INFINITY
    total = merge_rows(<GeneralTerm*>NULL, metric, row, query, &auxiliary_sum)
    return auxiliary_sum * pow(total, 1 / metric.p) if metric.kind == LP else total
