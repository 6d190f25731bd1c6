# The scan with a lower bound. It is the only code that depends on the int8 dot product and its code range, so it is
# all that the VNNI and dotprod modules compile.
from math import gcd

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint32_t, uint8_t
from libc.string cimport memcpy, memset

from bindings.arrays cimport as_matrix, check_feature_count, get_array_data, new_block, new_table, new_vector
from core.enums cimport FLOAT32_DOT, INT8_DOT, BoundKind
from core.matrix cimport Matrix, matrix_get_row
from core.metric cimport Metric
from core.request cimport Request
from knn_native._native.common cimport Engine
from runtime.team cimport Team, create_team
from scan.bound cimport Bound, get_summation_depth, is_bound_valid
from scan.codes cimport codes_get_pitch
from scan.panel cimport Panels, count_panel_words, panels_pack
from scan.product cimport ProductBound, create_product_bound, rescale_queries
from scan.projection cimport Basis, project_rows
from scan.quantize cimport INT8_FEATURE_LIMIT
from scan.search cimport search_panels
from scan.segment_rows cimport SegmentRows
from simd.vector cimport BYTE_MAX, BYTE_OFFSET, HALF_SUM_FEATURES, NATIVE_INT8_DOT, PANEL_ROWS, VF, count_groups, pow2

cnp.import_array()

FLOATS_PER_VECTOR = <int>VF
ROWS_PER_PANEL = <int>PANEL_ROWS
HAS_INT8_DOT = bool(NATIVE_INT8_DOT)
MAX_INT8_CODE = <int>BYTE_MAX
MAX_INT8_FEATURES = <int>INT8_FEATURE_LIMIT
# The constants of this instruction set that a scan's saved blocks depend on.
SCAN_LAYOUT = (<int>PANEL_ROWS, <int>BYTE_MAX, <int>BYTE_OFFSET, <int>HALF_SUM_FEATURES)


cdef Bound create_bound(BoundKind bound_kind, center, double scale) except *:
    cdef Py_ssize_t n_features = len(center)
    cdef const double* center_data = <double*>get_array_data(center, cnp.NPY_FLOAT64, 1)
    return Bound(
        kind=bound_kind, n_features=n_features, center=center_data, scale=scale, slack=0, alignment=0, balance=0,
        rdist_features=n_features, rdist_scale=scale, is_projected=False, is_product=False,
        product=ProductBound(NULL, 0, 0, 0, 0, 0),
    )


cdef Bound create_tuned_bound(BoundKind bound_kind, center, double scale, double alignment, double balance) except *:
    cdef Bound bound = create_bound(bound_kind, center, scale)
    if not (0 <= alignment <= 1 and pow2(-20) <= balance <= 0.25):
        raise ValueError(f"alignment must be in [0, 1] and balance in [2**-20, 0.25], got {alignment} and {balance}")
    if bound_kind == INT8_DOT and bound.n_features > INT8_FEATURE_LIMIT:
        raise ValueError(f"INT8_DOT supports up to {<int>INT8_FEATURE_LIMIT} features, got {bound.n_features}")
    bound.slack = 6 * (get_summation_depth(bound_kind, bound.n_features) + 8) * pow2(-24)
    bound.alignment = alignment
    bound.balance = balance
    return bound


cdef class Projection:
    """A projection onto the rows of `basis`. `skew` bounds the norm of basis @ basis.T - I.

    `center`, `scale`, `alignment` and `balance` configure the int8 bound on unprojected rows, as in ScanEngine.
    """

    cdef Basis basis
    cdef Bound row_bound  # for the second screen
    cdef list buffers
    cdef readonly tuple arguments  # of the constructor

    def __cinit__(self, cnp.ndarray basis, double skew, center, double scale, double alignment=0, double balance=0.01):
        cdef Matrix directions = as_matrix(basis)
        cdef Panels* panels = &self.basis.panels
        cdef Py_ssize_t row, feature
        cdef float* column
        self.buffers = [center]
        self.arguments = (basis, skew, center, scale, alignment, balance)
        self.basis.n_directions = directions.n_rows
        self.basis.error = skew + (
            directions.n_rows ** 0.5 * 1.07 * (directions.n_features + 1) * pow2(-24) * (1 + skew)
        )
        check_feature_count(directions.n_features, len(center))
        if directions.is_float64 or directions.n_rows < 16:
            raise ValueError(f"basis must be float32 with at least 16 rows, got {basis.dtype} with {directions.n_rows}")
        if not self.basis.error <= 0.01:
            raise ValueError(f"the projection's error bound must be at most 0.01, got {self.basis.error}")
        panels.bound = create_bound(FLOAT32_DOT, center, scale)
        panels.n_panels = count_groups(PANEL_ROWS, directions.n_rows)
        self.row_bound = create_tuned_bound(INT8_DOT, center, scale, alignment, balance)
        cdef Py_ssize_t pitch = count_panel_words(&panels.bound)
        panels.lines = <float*>new_block(self.buffers, 4 * panels.n_panels * pitch)
        memset(panels.lines, 0, 4 * panels.n_panels * pitch)
        for row in range(directions.n_rows):
            column = panels.lines + row // PANEL_ROWS * pitch + row % PANEL_ROWS
            for feature in range(directions.n_features):
                column[feature * PANEL_ROWS] = (<const float*>matrix_get_row(&directions, row))[feature]

    cpdef cnp.ndarray apply(self, rows, int threads):
        cdef Team team = create_team(threads)
        cdef Matrix source = as_matrix(rows)
        check_feature_count(source.n_features, self.basis.panels.bound.n_features)
        cdef cnp.ndarray projected = new_table(source.n_rows, self.basis.n_directions + 1, cnp.NPY_FLOAT32)
        project_rows(&team, &self.basis, source, <float*>cnp.PyArray_DATA(projected))
        return projected


cdef class ScanEngine(Engine):
    """A scan that computes a lower bound for every row, and the exact rdist only of the rows that pass it.

    With a `projection`, `center` and `scale` apply to the projected rows, and must be zeros and 1.
    `slack` multiplies the rounding margin, so that a test can show that the margin is necessary.
    With `saved`, `rows` are in slot order, as `serialize` returns them.
    `is_product` selects the bound for INNER_PRODUCT.
    """

    cdef Panels panels
    cdef Projection projection
    cdef cnp.ndarray rows_by_slot

    def __cinit__(
        self, rows, BoundKind bound_kind, center, double scale, double alignment, double balance, int threads,
        Projection projection=None, double slack=1, saved=None, bint is_product=False,
    ):
        cdef Team team = create_team(threads)
        cdef Matrix source = self.init_dense(rows)
        cdef Bound* bound = &self.panels.bound
        if projection is None:
            check_feature_count(self.n_features, len(center))
        else:
            check_feature_count(self.n_features, projection.row_bound.n_features)
            check_feature_count(projection.basis.n_directions + 1, len(center))
        self.segment_size = sizeof(Panels)
        self.buffers.append(center)
        self.projection = projection
        bound[0] = create_tuned_bound(bound_kind, center, scale, alignment, balance)
        if projection is not None:
            bound.is_projected = True
            bound.slack += 10 * projection.basis.error
            bound.rdist_features = self.n_features
            bound.rdist_scale = projection.basis.panels.bound.scale
            self.panels.row_codes.bound = projection.row_bound
            self.panels.row_codes.bound.slack *= slack
        if is_product:
            self.init_product_bound(slack)
        bound.slack *= slack
        self.panels.n_panels = count_groups(PANEL_ROWS, self.n_samples)
        self.n_slots = self.n_samples
        self.acquire_blocks(saved)
        if saved is not None:
            self.set_rows(rows)
            self.adopt_slots(saved)
            return
        self.set_rows(self.allocate_aligned_rows())
        bound_rows = rows if projection is None else projection.apply(rows, threads)
        stride = int(self.n_samples * 0.6180339887498949)
        while gcd(stride, self.n_samples) != 1:
            stride += 1
        panels_pack(&team, &self.panels, source, as_matrix(bound_rows), stride)

    cdef int init_product_bound(self, double slack) except -1:
        cdef Bound* bound = &self.panels.bound
        if bound.is_projected or bound.kind not in (FLOAT32_DOT, INT8_DOT):
            raise ValueError("is_product requires bound_kind FLOAT32_DOT or INT8_DOT, and projection=None")
        bound.is_product = True
        bound.product = create_product_bound(bound.center, bound.scale, bound.n_features, bound.slack, slack)
        if not bound.product.center_square <= pow2(80):
            raise ValueError(f"the norm of center * scale must be at most 2**40, got scale={bound.scale}")
        return 0

    cdef int acquire_blocks(self, saved) except -1:
        cdef Panels* panels = &self.panels
        cdef size_t code_bytes = self.n_samples * codes_get_pitch(self.n_features)
        cdef size_t line_bytes = 4 * panels.n_panels * count_panel_words(&panels.bound)
        if self.projection is not None:
            panels.row_codes.codes = <uint8_t*>self.acquire_block(saved, "codes", code_bytes)
        panels.lines = <float*>self.acquire_block(saved, "lines", line_bytes)
        panels.indices = <int32_t*>self.acquire_block(saved, "indices", self.n_samples * sizeof(int32_t))
        self.indices = panels.indices
        return 0

    cdef int set_rows(self, cnp.ndarray rows_by_slot) except -1:
        self.rows_by_slot = rows_by_slot
        self.panels.rows = as_matrix(rows_by_slot)
        return 0

    def serialize(self):
        """Return the rows in slot order, and the `slots` and `blocks` that restore this engine."""
        return self.rows_by_slot, self.get_slots(), self.blocks.copy()

    cdef void copy_row(self, Py_ssize_t slot, char* output) noexcept nogil:
        memcpy(output, matrix_get_row(&self.panels.rows, slot), self.get_row_bytes())

    cdef int locate_rows(self, SegmentRows* segment) except -1:
        segment.values = self.panels.rows.data
        segment.slots = <uint32_t*>cnp.PyArray_DATA(self.get_slots())
        return 0

    cdef int write_segment(self, void* segment, int64_t first_index, const Metric* metric, Engine first) except -1:
        cdef Panels* panels = <Panels*>segment
        cdef ScanEngine first_scan = <ScanEngine>first
        cdef BoundKind bound_kind = self.panels.bound.kind
        if bound_kind != first_scan.panels.bound.kind or self.projection is not first_scan.projection:
            raise ValueError("all engines must have the same bound_kind and projection")
        if not is_bound_valid(&self.panels.bound, metric.kind):
            raise ValueError(f"bound_kind={<int>bound_kind} does not hold for distance_kind={<int>metric.kind}")
        panels[0] = self.panels
        panels.first_index = first_index
        return 0

    cdef int search(self, Team* team, Request* request, queries, const void* segments, Py_ssize_t n_segments) except -1:
        if self.projection is not None:
            queries = self.projection.apply(queries, team.threads)
        if self.panels.bound.is_product:
            queries = new_table(request.queries.n_rows, self.n_features, cnp.NPY_FLOAT64)
            factors = new_vector(request.queries.n_rows, cnp.NPY_FLOAT64)
            request.query_factors = <double*>cnp.PyArray_DATA(factors)
            rescale_queries(
                &self.panels.bound.product, &request.queries, <double*>cnp.PyArray_DATA(queries),
                <double*>cnp.PyArray_DATA(factors),
            )
        request.bound_queries = as_matrix(queries)
        return search_panels(team, request, <const Panels*>segments, n_segments)
