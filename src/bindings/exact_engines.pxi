# The engines that need no bound: the exact scan, and selection from precomputed distances.
from libc.stdint cimport int32_t, int64_t, uint64_t

from core.matrix cimport Matrix
from core.metric cimport Metric
from core.request cimport Request
from distance.bits cimport count_packed_words, unpack_bits
from distance.terms cimport is_boolean
from knn_native._native.common cimport Engine
from runtime.team cimport Team, create_team
from scan.exact cimport BATCH_ROWS, Strips, search_exact, strips_pack
from scan.precomputed cimport search_precomputed
from simd.vector cimport LANES, count_groups


cdef class ExactScanEngine(Engine):
    """A scan that computes the exact rdist of every row. `as_bits` packs the rows for a boolean metric."""

    cdef Strips strips

    def __cinit__(self, rows, int threads, bint as_bits=False, saved=None):
        cdef Team team = create_team(threads)
        cdef Matrix source = self.init_dense(rows)
        self.segment_size = sizeof(Strips)
        self.n_slots = count_groups(BATCH_ROWS, self.n_samples) * BATCH_ROWS
        self.is_float64 &= not as_bits
        self.strips.is_float64 = self.is_float64
        self.strips.is_bits = as_bits
        self.strips.n_rows = self.n_samples
        self.strips.row_bytes = 8 * count_packed_words(self.n_features) if as_bits else self.get_row_bytes()
        cdef size_t value_bytes = self.n_slots * self.strips.row_bytes
        cdef size_t index_bytes = self.n_slots * sizeof(int32_t)
        if saved is None or not saved.is_trusted:  # packing the rows again is the cheapest check of saved blocks
            self.strips.values = self.allocate_block("strips", value_bytes)
            self.indices = self.strips.indices = <int32_t*>self.allocate_block("indices", index_bytes)
            strips_pack(&team, &self.strips, source)
        if saved is not None:
            self.strips.values = self.adopt_block(saved, "strips", value_bytes)
            self.indices = self.strips.indices = <int32_t*>self.adopt_block(saved, "indices", index_bytes)
            self.adopt_slots(saved)
            if not as_bits:
                self.cache["rows"] = rows

    cdef void copy_row(self, Py_ssize_t slot, char* output) noexcept nogil:
        cdef Py_ssize_t first_word = slot // LANES * count_packed_words(self.n_features) * LANES + slot % LANES
        if self.strips.is_bits:
            unpack_bits(<const uint64_t*>self.strips.values + first_word, LANES, self.n_features, <float*>output)
        else:
            self.copy_from_strips(self.strips.values, slot, output)

    cdef int write_segment(self, void* segment, int64_t first_index, const Metric* metric, Engine first) except -1:
        cdef Strips* strips = <Strips*>segment
        if self.strips.is_bits != is_boolean(metric.kind):
            raise ValueError(f"as_bits={self.strips.is_bits} does not support distance_kind={<int>metric.kind}")
        strips[0] = self.strips
        strips.first_index = first_index
        return 0

    cdef int search(self, Team* team, Request* request, queries, const void* segments, Py_ssize_t n_segments) except -1:
        return search_exact(team, request, <const Strips*>segments, n_segments)


cdef class PrecomputedEngine(Engine):
    """An engine that stores no rows, because each query is a row of a distance matrix."""

    def __cinit__(self, Py_ssize_t n_samples):
        self.set_shape(n_samples, n_samples)

    cdef int write_segment(self, void* segment, int64_t first_index, const Metric* metric, Engine first) except -1:
        return 0

    cdef int search(self, Team* team, Request* request, queries, const void* segments, Py_ssize_t n_segments) except -1:
        return search_precomputed(team, request)
