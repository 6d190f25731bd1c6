# Matrix products with the same bits on every CPU and thread count, which BLAS does not give.
# Lanes run across the columns of the result, so each entry is one sequential sum.
from libc.stdint cimport int64_t
from libc.string cimport memset

from runtime.team cimport Team, Worker, team_run, worker_add_work
from simd.vector cimport LANES, VD, count_groups, lanes, lanes_add, lanes_load, lanes_mul, lanes_splat, lanes_store


cdef enum:
    PRODUCT_TILE_ROWS = 4
    PRODUCT_TILE_BLOCKS = 2
    PRODUCT_TILE_COLUMNS = 16  # PRODUCT_TILE_BLOCKS * LANES
    PRODUCT_TASK_ROWS = 64     # a multiple of the tile's rows and of its columns
    PRODUCT_DEPTH = 48         # the terms that are added in one pass, so that their panels stay in the cache
    COMBINED_TASK_ROWS = 64


# A matrix with any strides, in elements.
cdef struct StridedMatrix:
    const double* data
    Py_ssize_t n_rows
    Py_ssize_t n_columns
    Py_ssize_t row_stride
    Py_ssize_t column_stride


cdef struct ProductJob:
    StridedMatrix left
    StridedMatrix right
    bint is_upper    # compute only the tiles that touch the upper triangle
    double* product  # zeros on entry, padded to whole tiles
    Py_ssize_t product_stride


cdef inline void pack_panel(
    const double* source, Py_ssize_t depth, Py_ssize_t depth_stride, Py_ssize_t count, Py_ssize_t stride,
    Py_ssize_t width, double* panel,
) noexcept nogil:
    """Copy `count` values of each of `depth` terms to `panel`, and pad each to `width` with zeros."""
    cdef Py_ssize_t term, index
    cdef const double* values
    if count == width and stride == 1:
        for term in range(depth):
            values = source + term * depth_stride
            for index in range(width // LANES):
                lanes_store(panel + term * width + index * LANES, lanes_load(values + index * LANES))
        return
    memset(panel, 0, depth * width * sizeof(double))
    for index in range(count):
        for term in range(depth):
            panel[term * width + index] = source[term * depth_stride + index * stride]


cdef inline void add_blocks(
    const double* left, const double* right, Py_ssize_t depth, Py_ssize_t block_count, double* output, Py_ssize_t stride
) noexcept nogil:
    cdef lanes totals[PRODUCT_TILE_ROWS][PRODUCT_TILE_BLOCKS]
    cdef lanes product
    cdef Py_ssize_t term, row, block
    for row in range(PRODUCT_TILE_ROWS):
        for block in range(block_count):
            totals[row][block] = lanes_load(output + row * stride + block * LANES)
    for term in range(depth):
        for row in range(PRODUCT_TILE_ROWS):
            for block in range(block_count):
                product = lanes_load(right + term * PRODUCT_TILE_COLUMNS + block * LANES)
                product = lanes_mul(lanes_splat(left[term * PRODUCT_TASK_ROWS + row]), product)
                totals[row][block] = lanes_add(totals[row][block], product)
    for row in range(PRODUCT_TILE_ROWS):
        for block in range(block_count):
            lanes_store(output + row * stride + block * LANES, totals[row][block])


cdef inline void add_tile(
    const double* left, const double* right, Py_ssize_t depth, double* output, Py_ssize_t stride
) noexcept nogil:
    """With narrow vectors the whole tile would not fit in the registers, so it is added one block at a time."""
    cdef Py_ssize_t block
    if <int>VD == <int>LANES:
        add_blocks(left, right, depth, PRODUCT_TILE_BLOCKS, output, stride)
    else:
        for block in range(PRODUCT_TILE_BLOCKS):
            add_blocks(left, right + block * LANES, depth, 1, output + block * LANES, stride)


cdef inline void run_product_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const ProductJob* job = <ProductJob*>context
    cdef const StridedMatrix* left = &job.left
    cdef const StridedMatrix* right = &job.right
    cdef double* left_panel = <double*>worker.scratch
    cdef double* right_panel = left_panel + PRODUCT_DEPTH * PRODUCT_TASK_ROWS
    cdef Py_ssize_t first_row = task_index * PRODUCT_TASK_ROWS
    cdef Py_ssize_t row_count = min(<Py_ssize_t>PRODUCT_TASK_ROWS, left.n_rows - first_row)
    cdef Py_ssize_t first_tile = first_row // PRODUCT_TILE_COLUMNS if job.is_upper else 0
    cdef Py_ssize_t pass_index, first_term, depth, tile, column, group, row
    for pass_index in range(count_groups(PRODUCT_DEPTH, left.n_columns)):
        first_term = pass_index * PRODUCT_DEPTH
        depth = min(<Py_ssize_t>PRODUCT_DEPTH, left.n_columns - first_term)
        pack_panel(
            left.data + first_row * left.row_stride + first_term * left.column_stride, depth, left.column_stride,
            row_count, left.row_stride, PRODUCT_TASK_ROWS, left_panel,
        )
        for tile in range(first_tile, count_groups(PRODUCT_TILE_COLUMNS, right.n_columns)):
            column = tile * PRODUCT_TILE_COLUMNS
            pack_panel(
                right.data + first_term * right.row_stride + column * right.column_stride, depth, right.row_stride,
                min(<Py_ssize_t>PRODUCT_TILE_COLUMNS, right.n_columns - column), right.column_stride,
                PRODUCT_TILE_COLUMNS, right_panel,
            )
            for group in range(count_groups(PRODUCT_TILE_ROWS, row_count)):
                row = group * PRODUCT_TILE_ROWS
                add_tile(
                    left_panel + row, right_panel, depth, job.product + (first_row + row) * job.product_stride + column,
                    job.product_stride,
                )
        if worker_add_work(worker, row_count * depth * right.n_columns / 4.0):
            return


cdef inline int run_product_job(Team* team, ProductJob* job) except -1:
    cdef size_t scratch_size = PRODUCT_DEPTH * (PRODUCT_TASK_ROWS + PRODUCT_TILE_COLUMNS) * sizeof(double)
    return team_run(team, run_product_task, job, count_groups(PRODUCT_TASK_ROWS, job.left.n_rows), scratch_size)


# The product of a sparse matrix, with `count` entries in each row, and a dense one.
cdef struct CombinationJob:
    const double* rows
    Py_ssize_t n_columns
    const int64_t* indices  # [output row][entry], into `rows`; -1 pads
    const double* weights   # [output row][entry]
    Py_ssize_t count
    Py_ssize_t n_outputs
    double* outputs
    Py_ssize_t output_stride


cdef inline void run_combination_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const CombinationJob* job = <CombinationJob*>context
    cdef Py_ssize_t n_columns = job.n_columns
    cdef Py_ssize_t start = task_index * COMBINED_TASK_ROWS
    cdef Py_ssize_t output_index, position, column
    cdef const double* row
    cdef double* output
    cdef double weight
    for output_index in range(start, min(start + COMBINED_TASK_ROWS, job.n_outputs)):
        output = job.outputs + output_index * job.output_stride
        memset(output, 0, n_columns * sizeof(double))
        for position in range(output_index * job.count, (output_index + 1) * job.count):
            if job.indices[position] >= 0:
                row = job.rows + job.indices[position] * n_columns
                weight = job.weights[position]
                for column in range(n_columns):
                    output[column] += weight * row[column]
    worker_add_work(worker, COMBINED_TASK_ROWS * job.count * (10 + n_columns))


cdef inline int run_combination_job(Team* team, CombinationJob* job) except -1:
    return team_run(team, run_combination_task, job, count_groups(COMBINED_TASK_ROWS, job.n_outputs), 0)
