# Encodes a table's cells as features. A cell is a number, a date in days, a category code, or NaN if it is missing.
# `knn_native._tabular.encoding.Feature` describes each kind of feature.
from libc.math cimport floor, isnan
from libc.stdint cimport int64_t

from core.enums cimport CURVE, INDICATOR, LOOKUP, FeatureKind
from runtime.team cimport Team, Worker, team_run, worker_add_work
from simd.vector cimport count_groups


cdef struct FeatureRule:
    FeatureKind kind
    Py_ssize_t column
    double fill_value
    double level
    double period
    Py_ssize_t size        # the number of knots of a curve, or of entries in each row of a lookup table
    const double* knots
    const double* values
    Py_ssize_t fold_stride  # `size` if the table has a row for each fold, and otherwise 0
    double offset
    double spread
    Py_ssize_t output  # the index of the encoded feature
    bint is_addend     # added to the earlier rules' result for the same output


cdef struct EncodingJob:
    const FeatureRule* rules
    Py_ssize_t n_rules
    Py_ssize_t n_features
    const double* cells
    Py_ssize_t n_rows
    Py_ssize_t n_columns
    const int64_t* folds  # the fold index of each row; NULL means 0 for every row
    double* features
    Py_ssize_t rows_per_task


cdef inline double interpolate_curve(const FeatureRule* rule, double x) noexcept nogil:
    cdef const double* knots = rule.knots
    cdef Py_ssize_t low = 0
    cdef Py_ssize_t count = rule.size - 1
    cdef Py_ssize_t half
    if rule.period:
        x -= rule.period * floor(x / rule.period)
    if not knots[0] < x < knots[count]:
        return rule.values[0 if x <= knots[0] else count]
    while count > 1:
        half = count // 2
        low = low + half * (knots[low + half] <= x)
        count = count - half
    return rule.values[low] + (x - knots[low]) / (knots[low + 1] - knots[low]) * (
        rule.values[low + 1] - rule.values[low]
    )


cdef inline double encode_cell(const FeatureRule* rule, double cell, int64_t fold) noexcept nogil:
    if rule.kind == LOOKUP:
        if isnan(cell):
            return rule.values[fold * rule.fold_stride + rule.size - 1]
        return rule.values[fold * rule.fold_stride + <Py_ssize_t>cell] if 0 <= cell < rule.size - 1 else 0
    if isnan(cell):
        return rule.fill_value
    if rule.kind == INDICATOR:
        return cell == rule.level
    return interpolate_curve(rule, cell) if rule.kind == CURVE else cell


cdef inline void run_encoding_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const EncodingJob* job = <EncodingJob*>context
    cdef const FeatureRule* rule
    cdef Py_ssize_t row, rule_index
    cdef Py_ssize_t start = task_index * job.rows_per_task
    cdef int64_t fold
    cdef double value
    cdef double* output
    for row in range(start, min(start + job.rows_per_task, job.n_rows)):
        fold = 0 if job.folds == NULL else job.folds[row]
        for rule_index in range(job.n_rules):
            rule = job.rules + rule_index
            value = encode_cell(rule, job.cells[row * job.n_columns + rule.column], fold)
            value = (value - rule.offset) / rule.spread
            output = job.features + row * job.n_features + rule.output
            output[0] = output[0] + value if rule.is_addend else value
    worker_add_work(worker, 20 * min(job.rows_per_task, job.n_rows) * job.n_rules)


cdef inline int encode_rows(Team* team, EncodingJob* job) except -1:
    job.rows_per_task = 1 + 16384 // job.n_rules
    return team_run(team, run_encoding_task, job, count_groups(job.rows_per_task, job.n_rows), 0)
