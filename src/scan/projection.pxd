# Projects wide rows to their coordinates along a few directions, followed by the norm of the remainder.
# The scan then bounds the projections instead of the rows. The tile computes the matrix product.
#
# Let c be a centred float32 row, B the m >= 16 directions, with |B B' - I| <= delta, and O the nearest
# orthonormal matrix, so |B - O| <= delta. With g as in bound.pxd for n = d, the computed coordinates p
# are within e |c| of O c, where e = delta + sqrt(m) g (1 + delta); we require e <= 0.01, and g <= e / 4.
# The remainder is taken as r^2 = (1 + 4 e) |c|^2 - |p|^2, which is never below the true one however
# much cancels, so the projection z = (p, r) has |c|^2 <= |z|^2 <= (1 + 4.5 e) |c|^2. By Cauchy-Schwarz on the
# remainders, c1 . c2 <= z1 . z2 + 2.01 e |c1| |c2|. With the inputs' rounding, therefore,
#
#     rdist(x, q) >= |z(x) - z(q)|^2 - 7 e (|z(x)|^2 + |z(q)|^2).
#
# |z|^2 is at most 1.35 of the `size` of bound.pxd, so the bound's slack grows by 10 e.
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, sqrt
from libc.string cimport memset

from core.block_sizes cimport PROJECTED_PER_TASK
from core.matrix cimport Matrix
from runtime.arena cimport arena_alloc
from runtime.team cimport Team, Worker, team_run, worker_add_work
from scan.bound cimport Encoder, encode_row, encoder_alloc, encoder_clear
from scan.panel cimport Panels
from scan.tile cimport Tile, tile_find_hit
from simd.vector cimport PANEL_ROWS, TILE_QUERIES, count_groups, pow2


cdef struct Basis:
    Panels panels  # the directions as FLOAT32_DOT panels with a bias of 0, with no slack
    Py_ssize_t n_directions
    double error   # e in the proof above


cdef struct ProjectionJob:
    const Basis* basis
    Matrix rows
    float* projected


cdef inline Encoder projection_alloc(char** arena, Py_ssize_t n_features, float** words) noexcept nogil:
    words[0] = <float*>arena_alloc(arena, TILE_QUERIES * n_features * sizeof(float))
    return encoder_alloc(arena, n_features)


cdef inline void project_tile(
    const ProjectionJob* job, Py_ssize_t first_row, Py_ssize_t n_rows, Encoder encoder, float* words
) noexcept nogil:
    cdef const Basis* basis = job.basis
    cdef Py_ssize_t width = basis.n_directions + 1
    cdef Py_ssize_t row, index, panel
    cdef float* projected = job.projected + first_row * width
    cdef float thresholds[TILE_QUERIES]
    cdef double square_norms[TILE_QUERIES]
    cdef double residual_square
    cdef Tile tile
    tile.words = words
    tile.thresholds = tile.steps = thresholds
    for row in range(TILE_QUERIES):
        thresholds[row] = -FLT_MAX
    for row in range(n_rows):
        square_norms[row] = encode_row(&basis.panels.bound, &job.rows, first_row + row, encoder).bias
        for index in range(job.rows.n_features):
            words[index * TILE_QUERIES + row] = encoder.values[index]
    for panel in range(basis.panels.n_panels):
        tile_find_hit(&tile, n_rows > 1, &basis.panels, panel, panel + 1)
        for row in range(n_rows):
            for index in range(min(<Py_ssize_t>PANEL_ROWS, basis.n_directions - panel * PANEL_ROWS)):
                projected[row * width + panel * PANEL_ROWS + index] = tile.scores[row][index]
    for row in range(n_rows):
        residual_square = (1 + 4 * basis.error) * square_norms[row]
        for index in range(basis.n_directions):
            residual_square -= <double>projected[row * width + index] * projected[row * width + index]
        # FLT_MAX makes an unbounded row's projection unbounded too. The 2**-100 term covers underflow.
        projected[row * width + basis.n_directions] = (
            FLT_MAX if square_norms[row] == -INFINITY else <float>sqrt(max(residual_square, 0.0) + pow2(-100)))


cdef inline void run_projection_task(void* context, Py_ssize_t task, Worker* worker) noexcept nogil:
    cdef const ProjectionJob* job = <ProjectionJob*>context
    cdef Py_ssize_t first_row = task * PROJECTED_PER_TASK
    cdef Py_ssize_t end = min(first_row + PROJECTED_PER_TASK, job.rows.n_rows)
    cdef char* arena = worker.scratch
    cdef float* words
    cdef Encoder encoder = projection_alloc(&arena, job.rows.n_features, &words)
    encoder_clear(encoder, job.rows.n_features)
    memset(words, 0, TILE_QUERIES * job.rows.n_features * sizeof(float))
    worker_add_work(worker, (end - first_row) * job.rows.n_features * job.basis.n_directions / 12)
    while first_row < end:
        project_tile(job, first_row, min(<Py_ssize_t>TILE_QUERIES, end - first_row), encoder, words)
        first_row += TILE_QUERIES


cdef inline int project_rows(Team* team, const Basis* basis, Matrix rows, float* projected) except -1:
    cdef ProjectionJob job = ProjectionJob(basis, rows, projected)
    cdef char* scratch_size = NULL
    cdef float* words
    projection_alloc(&scratch_size, rows.n_features, &words)
    return team_run(
        team, run_projection_task, &job, count_groups(PROJECTED_PER_TASK, rows.n_rows), <size_t>scratch_size
    )
