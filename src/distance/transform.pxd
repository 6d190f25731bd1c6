# Transforms rows into the coordinates that are searched. Each row is transformed independently, in float64, in
# knn_native.reference's order of operations, so its bits do not depend on its batch.
from libc.math cimport cos, fabs, sin, sqrt
from libc.stdint cimport int32_t

from core.block_sizes cimport TRANSFORMED_PER_TASK
from core.enums cimport CENTER_AND_NORMALIZE, IDENTITY, NORMALIZE, TO_SPHERE, WHITEN, TransformKind
from core.matrix cimport Matrix, SparseRow, matrix_read
from runtime.team cimport Team, Worker, team_run, worker_add_work
from simd.vector cimport count_groups, pow2


# The steps, in order of application. A step is skipped if its array is NULL.
cdef struct Transform:
    const double* offset
    const double* spread
    const double* weights
    const double* factors
    TransformKind kind
    const double* lower  # WHITEN: a lower-triangular matrix


cdef struct TransformJob:
    const Transform* transform
    Matrix rows
    bint are_queries
    double* transformed
    Py_ssize_t rows_per_task


cdef inline Py_ssize_t count_output_features(const Transform* transform, Py_ssize_t n_features) noexcept nogil:
    if transform.kind == TO_SPHERE:
        return 3
    return n_features + 2 if transform.kind in (NORMALIZE, CENTER_AND_NORMALIZE) else n_features


cdef inline void multiply_row(double* row, const double* factors, Py_ssize_t n_features) noexcept nogil:
    cdef Py_ssize_t feature
    if factors != NULL:
        for feature in range(n_features):
            row[feature] *= factors[feature]


cdef inline void normalize(double* row, Py_ssize_t n_features, bint should_center, bint is_query) noexcept nogil:
    """Scale `row` to unit length. A zero vector is mapped to an extra axis, orthogonal to every other row."""
    cdef double low = row[0]
    cdef double high = low
    cdef double total = 0
    cdef double scale
    cdef Py_ssize_t feature
    for feature in range(n_features):
        low = min(low, row[feature])
        high = max(high, row[feature])
    row[n_features] = row[n_features + 1] = 0
    if low == high and (should_center or low == 0):
        for feature in range(n_features):
            row[feature] = 0
        row[n_features + is_query] = 1
        return
    high = max(fabs(low), fabs(high))
    if not 1e-100 <= high <= 1e100:  # prevents overflow and underflow of the squares
        scale = pow2(600) if high < 1 else pow2(-600)
        for feature in range(n_features):
            row[feature] *= scale
    if should_center:
        for feature in range(n_features):
            total += row[feature]
        total /= n_features
        for feature in range(n_features):
            row[feature] -= total
        total = 0
    for feature in range(n_features):
        total += row[feature] * row[feature]
    total = sqrt(total)
    for feature in range(n_features):
        row[feature] /= total


cdef inline void transform_row(
    const TransformJob* job, Py_ssize_t row_index, double* row, double* scratch
) noexcept nogil:
    cdef const Transform* transform = job.transform
    cdef Py_ssize_t n_features = job.rows.n_features
    cdef Py_ssize_t feature, column
    cdef double latitude, longitude
    matrix_read(&job.rows, row_index, row)
    if transform.offset != NULL:
        for feature in range(n_features):
            row[feature] = (row[feature] - transform.offset[feature]) / transform.spread[feature]
    multiply_row(row, transform.weights, n_features)
    multiply_row(row, transform.factors, n_features)
    if transform.kind == WHITEN:
        for feature in range(n_features):
            scratch[feature] = row[feature]
            row[feature] = 0
        for feature in range(n_features):
            for column in range(feature + 1):
                row[column] += scratch[feature] * transform.lower[feature * n_features + column]
    elif transform.kind == TO_SPHERE:
        latitude = row[0]
        longitude = row[1]
        row[0] = cos(latitude) * cos(longitude)
        row[1] = cos(latitude) * sin(longitude)
        row[2] = sin(latitude)
    elif transform.kind != IDENTITY:
        normalize(row, n_features, transform.kind == CENTER_AND_NORMALIZE, job.are_queries)


cdef inline Py_ssize_t transform_sparse_row(
    const Transform* transform, SparseRow row, Py_ssize_t n_features, bint is_query, double* values, int32_t* columns
) noexcept nogil:
    """Apply the zero-preserving steps, and return the number of non-zero values written.

    `values` and `columns` must have capacity for row.count + 2 entries.
    """
    cdef Py_ssize_t value_count = row.count
    cdef Py_ssize_t nonzero_count = 0
    cdef Py_ssize_t entry
    values[0] = 0
    for entry in range(value_count):
        values[entry] = row.values[entry]
        columns[entry] = row.columns[entry]
        if transform.weights != NULL:
            values[entry] *= transform.weights[row.columns[entry]]
        if transform.factors != NULL:
            values[entry] *= transform.factors[row.columns[entry]]
    if transform.kind == NORMALIZE:
        normalize(values, value_count, should_center=False, is_query=is_query)
        columns[value_count] = <int32_t>n_features
        columns[value_count + 1] = <int32_t>(n_features + 1)
        value_count += 2
    for entry in range(value_count):
        values[nonzero_count] = values[entry]
        columns[nonzero_count] = columns[entry]
        nonzero_count += values[nonzero_count] != 0
    return nonzero_count


cdef inline void run_transform_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const TransformJob* job = <TransformJob*>context
    cdef Py_ssize_t n_features = job.rows.n_features
    cdef Py_ssize_t width = count_output_features(job.transform, n_features)
    cdef Py_ssize_t row_index
    cdef Py_ssize_t start = task_index * job.rows_per_task
    for row_index in range(start, min(start + job.rows_per_task, job.rows.n_rows)):
        transform_row(job, row_index, job.transformed + row_index * width, <double*>worker.scratch)
        if worker_add_work(worker, n_features * (8 + (n_features // 4 if job.transform.kind == WHITEN else 0))):
            return


cdef inline int transform_rows(
    Team* team, const Transform* transform, Matrix rows, bint are_queries, double* transformed
) except -1:
    cdef TransformJob job = TransformJob(
        transform, rows, are_queries, transformed, 1 + TRANSFORMED_PER_TASK // rows.n_features
    )
    cdef Py_ssize_t task_count = count_groups(job.rows_per_task, rows.n_rows)
    return team_run(team, run_transform_task, &job, task_count, rows.n_features * sizeof(double))
