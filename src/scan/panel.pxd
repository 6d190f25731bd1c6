# Packs the training rows into panels, the layout that the scan's tile reads.
#
# Rows are shuffled into slots by a golden-ratio stride, so that any prefix of the slots is a uniform sample of
# the rows, whatever their order. A panel holds PANEL_ROWS slots, as lines of one four-byte word from each:
# first the encoded words, then -bias / 2, then (for int8) the steps.
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy

from core.block_sizes cimport PACKED_PER_TASK
from core.enums cimport INT8_DOT
from core.matrix cimport Matrix, matrix_get_row, matrix_prefetch
from runtime.team cimport Team, Worker, team_run, worker_add_work
from scan.bound cimport Bound, Encoded, Encoder, count_row_words, encode_row, encoder_alloc, encoder_clear
from scan.codes cimport RowCodes, codes_store_row
from simd.vector cimport BYTE_OFFSET, PANEL_ROWS, count_groups


cdef struct Panels:
    Bound bound
    float* lines
    Py_ssize_t n_panels
    RowCodes row_codes   # used only by a projected scan
    Matrix rows          # the exact rows, by slot
    int32_t* indices     # the index of the row in each slot
    int64_t first_index  # added to every row index, in an index of several segments


cdef struct PackingJob:
    Panels* panels
    Matrix source
    Matrix bound_rows  # the same rows, or their projections
    Py_ssize_t stride  # coprime with the number of rows
    Py_ssize_t task_size


cdef inline Py_ssize_t count_panel_words(const Bound* bound) noexcept nogil:
    return (count_row_words(bound) + (2 if bound.kind == INT8_DOT else 1)) * PANEL_ROWS


cdef inline void panel_store(const Bound* bound, Encoded row, Encoder encoder, float* column) noexcept nogil:
    cdef Py_ssize_t n_words = count_row_words(bound)
    cdef Py_ssize_t index
    cdef uint8_t* codes = <uint8_t*>encoder.codes
    if bound.kind == INT8_DOT:
        for index in range(4 * n_words):
            codes[index] = <uint8_t>((<const uint8_t*>row.words)[index] + BYTE_OFFSET)
        row.words = codes
        column[(n_words + 1) * PANEL_ROWS] = row.step
    for index in range(n_words):
        memcpy(column + index * PANEL_ROWS, <const char*>row.words + 4 * index, 4)
    column[n_words * PANEL_ROWS] = <float>(-row.bias / 2)


cdef inline void run_panel_packing_task(void* job, Py_ssize_t task, Worker* worker) noexcept nogil:
    cdef const PackingJob* packing = <PackingJob*>job
    cdef Panels* panels = packing.panels
    cdef const Bound* bound = &panels.bound
    cdef Py_ssize_t n_rows = panels.rows.n_rows
    cdef Py_ssize_t start = task * packing.task_size * PANEL_ROWS
    cdef Py_ssize_t slot
    cdef Py_ssize_t end = min((task + 1) * packing.task_size, panels.n_panels) * PANEL_ROWS
    cdef Py_ssize_t row_bytes = matrix_get_row(&panels.rows, 1) - panels.rows.data
    cdef Py_ssize_t row = start * packing.stride % n_rows
    cdef Py_ssize_t prefetch_row = (start + 1 + 512 // row_bytes) * packing.stride % n_rows
    cdef char* arena = worker.scratch
    cdef Encoder encoder = encoder_alloc(&arena, bound.n_features)
    cdef Encoder row_encoder = encoder_alloc(&arena, panels.rows.n_features * bound.is_projected)
    cdef Encoded encoded
    encoder_clear(encoder, bound.n_features)
    encoder_clear(row_encoder, panels.rows.n_features * bound.is_projected)
    for slot in range(start, end):
        if slot < n_rows:
            matrix_prefetch(&packing.source, prefetch_row)
            memcpy(<char*>matrix_get_row(&panels.rows, slot), matrix_get_row(&packing.source, row), row_bytes)
            panels.indices[slot] = <int32_t>row
            if bound.is_projected:
                codes_store_row(&panels.row_codes, slot, &packing.source, row, row_encoder)
            encoded = encode_row(bound, &packing.bound_rows, row, encoder)
            row += packing.stride - (n_rows if row + packing.stride >= n_rows else 0)
            prefetch_row += packing.stride - (n_rows if prefetch_row + packing.stride >= n_rows else 0)
        else:
            encoder_clear(encoder, bound.n_features)
            encoded = Encoded(encoder.values, INFINITY, 0, 0)
        panel_store(
            bound, encoded, encoder, panels.lines + slot // PANEL_ROWS * count_panel_words(bound) + slot % PANEL_ROWS
        )
    worker_add_work(worker, (end - start) * (100 + 3 * panels.rows.n_features))


cdef inline int panels_pack(Team* team, Panels* panels, Matrix source, Matrix bound_rows, Py_ssize_t stride) except -1:
    cdef Py_ssize_t task_size = 1 + min(panels.n_panels // 16, PACKED_PER_TASK // count_panel_words(&panels.bound))
    cdef PackingJob packing = PackingJob(panels, source, bound_rows, stride, task_size)
    cdef char* scratch_size = NULL
    encoder_alloc(&scratch_size, bound_rows.n_features)
    encoder_alloc(&scratch_size, source.n_features * panels.bound.is_projected)
    cdef Py_ssize_t n_tasks = count_groups(task_size, panels.n_panels)
    return team_run(team, run_panel_packing_task, &packing, n_tasks, <size_t>scratch_size)
