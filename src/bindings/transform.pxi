# The binding of the row transforms. It is compiled per instruction set, because the compiler vectorises their loops.
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from bindings.arrays cimport as_matrix, as_sparse_matrix, check_feature_count, get_vector_data, new_table, new_vector
from core.enums cimport IDENTITY, NORMALIZE, TO_SPHERE, WHITEN, TransformKind
from core.matrix cimport Matrix, SparseMatrix, sparse_get_row
from distance.transform cimport Transform, count_output_features, transform_rows, transform_sparse_row
from runtime.team cimport Team, create_team


cdef class RowTransform:
    """Computes (row - offset) / spread * weights * factors, then `transform_kind`. Operands of None are skipped."""

    cdef Transform transform
    cdef Py_ssize_t n_features
    cdef tuple buffers

    def __cinit__(self, Py_ssize_t n_features, offset, spread, weights, factors, TransformKind transform_kind, lower):
        self.n_features = n_features
        self.buffers = (offset, spread, weights, factors, lower)
        self.transform = Transform(
            <double*>get_vector_data(offset, cnp.NPY_FLOAT64, n_features, "offset"),
            <double*>get_vector_data(spread, cnp.NPY_FLOAT64, n_features, "spread"),
            <double*>get_vector_data(weights, cnp.NPY_FLOAT64, n_features, "weights"),
            <double*>get_vector_data(factors, cnp.NPY_FLOAT64, n_features, "factors"),
            transform_kind,
            <double*>get_vector_data(lower, cnp.NPY_FLOAT64, n_features * n_features, "lower"),
        )
        if (offset is None) != (spread is None):
            raise ValueError("offset and spread must both be arrays or both be None")
        if (transform_kind == WHITEN) == (lower is None):
            raise ValueError("lower must be an array if transform_kind is WHITEN, and None otherwise")
        if transform_kind == TO_SPHERE:
            check_feature_count(n_features, 2)

    def apply(self, rows, bint are_queries, int threads):
        cdef Team team = create_team(threads)
        cdef Matrix source = as_matrix(rows)
        check_feature_count(source.n_features, self.n_features)
        cdef Py_ssize_t n_output_features = count_output_features(&self.transform, self.n_features)
        cdef cnp.ndarray transformed = new_table(source.n_rows, n_output_features, cnp.NPY_FLOAT64)
        transform_rows(&team, &self.transform, source, are_queries, <double*>cnp.PyArray_DATA(transformed))
        return transformed

    def apply_sparse(self, rows, bint are_queries):
        """Return (values, columns, starts, n_features) of the transformed rows."""
        cdef SparseMatrix source = as_sparse_matrix(rows)
        check_feature_count(source.n_features, self.n_features)
        if self.transform.offset != NULL or self.transform.kind not in (IDENTITY, NORMALIZE):
            raise ValueError("sparse rows require offset=None and a transform_kind of IDENTITY or NORMALIZE")
        cdef Py_ssize_t capacity = source.starts[source.n_rows] + source.n_rows + 2
        cdef Py_ssize_t row
        values = new_vector(capacity, cnp.NPY_FLOAT64)
        columns = new_vector(capacity, cnp.NPY_INT32)
        cdef cnp.ndarray new_starts = new_vector(source.n_rows + 1, cnp.NPY_INT64)
        cdef int64_t* starts = <int64_t*>cnp.PyArray_DATA(new_starts)
        starts[0] = 0
        for row in range(source.n_rows):
            starts[row + 1] = starts[row] + transform_sparse_row(
                &self.transform, sparse_get_row(&source, row), self.n_features, are_queries,
                <double*>cnp.PyArray_DATA(values) + starts[row], <int32_t*>cnp.PyArray_DATA(columns) + starts[row],
            )
        cdef Py_ssize_t n_values = starts[source.n_rows]
        cdef Py_ssize_t n_output_features = count_output_features(&self.transform, self.n_features)
        return values[:n_values], columns[:n_values], new_starts, n_output_features
