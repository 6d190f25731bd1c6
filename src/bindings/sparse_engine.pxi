# The binding of the inverted index.
cimport numpy as cnp
from libc.math cimport fabs, frexp, ldexp
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcpy, memset

from bindings.arrays cimport as_sparse_matrix, check_boolean_row_length, new_vector
from core.enums cimport DistanceKind
from core.matrix cimport SparseMatrix, SparseRow, sparse_get_max_row_length, sparse_get_row
from core.metric cimport Metric
from core.request cimport Request
from distance.terms cimport is_boolean
from knn_native._native.common cimport Engine
from runtime.team cimport Team
from scan.segment_rows cimport SegmentRows
from sparse.inverted cimport (
    Feature, Inverted, Posting, compute_row_size, count_features, count_padded_rows, fill_postings, get_table_size,
    has_postings,
)
from sparse.search cimport sparse_search


# The fields of `Inverted` that take a pass over the rows to compute.
cdef struct SparseSummary:
    double scale
    int64_t max_row_length


cdef double choose_sparse_scale(const SparseMatrix* rows) noexcept nogil:
    cdef double max_magnitude = 0
    cdef Py_ssize_t entry
    cdef int exponent
    for entry in range(rows.starts[rows.n_rows]):
        max_magnitude = max(max_magnitude, fabs(rows.values[entry]))
    frexp(max_magnitude, &exponent)
    return ldexp(1, min(30 - exponent, 480))


cdef class SparseEngine(Engine):
    """An inverted index of `SparseRows`, for one DistanceKind.

    `slack` multiplies the rounding margin, so that a test can show that the margin is necessary.
    With `saved`, `rows` are in slot order, as `serialize` returns them.
    """

    cdef Inverted index
    cdef object rows_by_slot

    def __cinit__(self, rows, DistanceKind kind, double slack=1, saved=None):
        cdef SparseMatrix source = as_sparse_matrix(rows)
        self.set_shape(source.n_rows, source.n_features)
        self.is_sparse = True
        self.segment_size = sizeof(Inverted)
        self.n_slots = source.n_rows
        self.index.kind = kind
        self.index.slack = slack
        self.index.hash_shift = 31
        cdef Py_ssize_t max_used_features = min(self.n_features, source.starts[self.n_samples])
        while self.index.hash_shift and get_table_size(&self.index) <= max_used_features + max_used_features // 2:
            self.index.hash_shift -= 1
        self.indices = self.index.indices = <int32_t*>self.acquire_block(saved, "indices", 4 * self.n_samples)
        cdef bint is_built = saved is None or not saved.is_trusted  # untrusted blocks are compared with new ones
        if is_built:
            self.measure_rows(&source)
        self.rows_by_slot = self.sort_rows(rows, &source) if saved is None else rows
        self.index.rows = as_sparse_matrix(self.rows_by_slot)
        if is_built and has_postings(kind):
            self.fill_sizes()
            self.build_postings()
        if saved is not None:
            self.restore(saved)

    cdef int measure_rows(self, const SparseMatrix* rows) except -1:
        cdef SparseSummary* summary = <SparseSummary*>self.allocate_block("summary", sizeof(SparseSummary))
        self.index.scale = summary.scale = choose_sparse_scale(rows)
        self.index.max_row_length = summary.max_row_length = sparse_get_max_row_length(rows)
        if is_boolean(self.index.kind):
            check_boolean_row_length(self.index.max_row_length)
        return 0

    cdef object sort_rows(self, rows, const SparseMatrix* source):
        """Sort by `compute_row_size`, then by length, so that loops over consecutive rows branch predictably."""
        cdef cnp.ndarray sort_keys = new_vector(self.n_samples, cnp.NPY_INT64)
        cdef int64_t* key_data = <int64_t*>cnp.PyArray_DATA(sort_keys)
        cdef Py_ssize_t row_index, slot
        cdef SparseRow row
        cdef int32_t size_bits = 0
        cdef float size
        for row_index in range(self.n_samples):
            row = sparse_get_row(source, row_index)
            size = 0
            if has_postings(self.index.kind):
                size = <float>compute_row_size(self.index.kind, self.index.scale, row)
            memcpy(&size_bits, &size, 4)  # non-negative floats have the same order as their bit patterns
            key_data[row_index] = <int64_t>size_bits << 32 | row.count
        order = sort_keys.argsort().astype("int64", copy=False)
        for slot in range(self.n_samples):
            self.index.indices[slot] = <int32_t>(<int64_t*>cnp.PyArray_DATA(order))[slot]
        return rows[order]

    cdef int fill_sizes(self) except -1:
        cdef Inverted* index = &self.index
        cdef Py_ssize_t slot
        cdef float size = 0
        index.sizes = <float*>self.allocate_block("sizes", count_padded_rows(index) * sizeof(float))
        for slot in range(count_padded_rows(index)):
            if slot < self.n_samples:
                size = <float>compute_row_size(index.kind, index.scale, sparse_get_row(&index.rows, slot))
            if slot and size < index.sizes[slot - 1]:
                raise ValueError(f"the index's rows must be in ascending order of size, and slot {slot} is not")
            index.sizes[slot] = size
        return 0

    cdef int build_postings(self) except -1:
        cdef Inverted* index = &self.index
        cdef Py_ssize_t n_postings
        index.features = <Feature*>self.allocate_block("features", get_table_size(index) * sizeof(Feature))
        with nogil:
            n_postings = count_features(index)
        index.postings = <Posting*>self.allocate_block("postings", n_postings * sizeof(Posting))
        with nogil:
            memset(index.postings, 0, n_postings * sizeof(Posting))
            fill_postings(index)
        return 0

    cdef int restore(self, saved) except -1:
        cdef Inverted* index = &self.index
        cdef const SparseSummary* summary = <SparseSummary*>self.adopt_block(saved, "summary", sizeof(SparseSummary))
        index.scale = summary.scale
        index.max_row_length = summary.max_row_length
        self.adopt_slots(saved)
        if has_postings(index.kind):
            index.sizes = <float*>self.adopt_block(saved, "sizes", count_padded_rows(index) * sizeof(float))
            index.features = <Feature*>self.adopt_block(saved, "features", get_table_size(index) * sizeof(Feature))
            index.postings = <Posting*>self.adopt_block(saved, "postings", len(saved.blocks["postings"]))
        return 0

    def serialize(self):
        """Return the rows in slot order, and the `slots` and `blocks` that restore this engine."""
        return self.rows_by_slot, self.get_slots(), self.blocks.copy()

    cdef int locate_rows(self, SegmentRows* segment) except -1:
        segment.values = NULL
        segment.sparse = self.index.rows
        segment.slots = <uint32_t*>cnp.PyArray_DATA(self.get_slots())
        return 0

    cdef int write_segment(self, void* segment, int64_t first_index, const Metric* metric, Engine first) except -1:
        cdef Inverted* index = <Inverted*>segment
        if self.index.kind != metric.kind:
            raise ValueError(f"distance_kind must be the engine's, {<int>self.index.kind}, got {<int>metric.kind}")
        index[0] = self.index
        index.first_index = first_index
        return 0

    cdef int search(self, Team* team, Request* request, queries, const void* segments, Py_ssize_t n_segments) except -1:
        return sparse_search(team, request, <const Inverted*>segments, n_segments)

    def get_rows(self):
        return self.rows_by_slot[self.compute_slots()]

    def take(self, indices):
        return self.rows_by_slot[self.get_slots()[indices]]
