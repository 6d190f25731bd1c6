# The first stage of building the tree: recursively partition the row indices until each range fits in a leaf.
#
# Boxes are measured afterwards, in fill.pxd, so any split gives correct results and a poor one only costs time.
# But a split whose feature is -1 guarantees that its rows are all equal, and a search relies on that.
# Equal rows stay in ascending order, since every partition is stable and assigns them to the same side, and a
# cut by position does not reorder them.
from libc.math cimport INFINITY, nextafter
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memcpy

from core.block_sizes cimport MAX_LEAF_ROWS, MIN_LEAF_ROWS
from core.matrix cimport Matrix, matrix_get_row, matrix_prefetch
from kdtree.tree cimport Tree
from runtime.team cimport Worker, worker_add_work
from simd.vector cimport prefetch, real


cdef enum:
    MAX_SAMPLE = 128
    MEDIAN_SAMPLE = 32
    NO_SPLIT = -1
    # A split is at the sample's mean up to MEAN_DEPTH, and at its median up to MEDIAN_DEPTH. Deeper than that, no
    # feature divides the rows evenly, as with one-hot columns. Splits then use hash bits, which keep duplicates
    # together, and after HASHED_DEPTH the split is by position.
    MEAN_DEPTH = 40
    MEDIAN_DEPTH = 80
    HASHED_DEPTH = 112


# Cuts are at least MIN_LEAF_ROWS apart, so `cut // MIN_LEAF_ROWS` is a unique split index without a shared counter.
cdef struct Split:
    int32_t cut
    int32_t height
    int32_t halves[2]  # the split index of each half, or NO_SPLIT
    int32_t feature    # -1 if the rows are all equal, and are split by position
    double value


# A range of `Builder.order` that is still to be split.
cdef struct Span:
    Py_ssize_t start
    Py_ssize_t end
    int depth
    int32_t* split    # output: the index of the span's split


cdef struct Builder:
    Matrix rows
    Tree* tree
    int32_t* order    # row indices
    int32_t* spill    # temporary buffer for stable partitioning
    Split* splits
    Span* spans       # the spans of the current round, one per task
    Span* halves      # two per span; their `split` is NULL if the span was split down to leaves
    Py_ssize_t grain_size  # a task splits a span of up to this many rows down to leaves
    bint copies_rows  # whether a task first copies the span's rows, because the matrix exceeds the cache
    bint is_in_cache  # whether `rows` is a copy of one span
    Py_ssize_t n_nodes
    Py_ssize_t n_strips
    Py_ssize_t n_routes


cdef inline Py_ssize_t find_max_variance_feature(
    const real* rows, const Builder* builder, Span span, Py_ssize_t sample_size, double* scratch, double* mean
) noexcept nogil:
    """Return the feature of maximum variance over `sample_size` evenly spaced rows, or -1 if all are constant."""
    cdef Py_ssize_t n_features = builder.rows.n_features
    cdef Py_ssize_t stride = (span.end - span.start) // sample_size
    cdef Py_ssize_t best_feature = -1
    cdef Py_ssize_t i, feature
    cdef double* sums = scratch
    cdef double* squares = scratch + n_features
    cdef const real* first_row = rows + builder.order[span.start] * n_features
    cdef const real* row
    cdef double difference, scatter
    cdef double max_scatter = 0
    cdef double inverse_size = 1.0 / sample_size
    for feature in range(2 * n_features):
        scratch[feature] = 0
    for i in range(1, sample_size):
        row = rows + builder.order[span.start + i * stride] * n_features
        for feature in range(n_features):
            difference = <double>row[feature] - first_row[feature]
            sums[feature] += difference
            squares[feature] += difference * difference
    for feature in range(n_features):
        scatter = squares[feature] - sums[feature] * inverse_size * sums[feature]
        best_feature = feature if scatter > max_scatter else best_feature
        max_scatter = max(scatter, max_scatter)
    if best_feature >= 0:
        mean[0] = first_row[best_feature] + sums[best_feature] * inverse_size
    return best_feature


cdef inline Py_ssize_t find_differing_feature(
    const real* rows, const Builder* builder, Span span, double* threshold
) noexcept nogil:
    """Return a feature in which two rows differ and write a separating `threshold`, or return -1 if all are equal."""
    cdef Py_ssize_t n_features = builder.rows.n_features
    cdef Py_ssize_t i, feature
    cdef const real* first_row = rows + builder.order[span.start] * n_features
    cdef const real* row
    for i in range(span.start + 1, span.end):
        row = rows + builder.order[i] * n_features
        for feature in range(n_features):
            if row[feature] != first_row[feature]:
                threshold[0] = min(row[feature], first_row[feature])
                return feature
    return -1


cdef inline double compute_sample_median(
    const real* column, const Builder* builder, Span span, double* max_value
) noexcept nogil:
    cdef double values[MEDIAN_SAMPLE]
    cdef Py_ssize_t sample_size = min(MEDIAN_SAMPLE, span.end - span.start)
    cdef Py_ssize_t i, j, row
    cdef double value
    for i in range(sample_size):
        row = builder.order[span.start + i * (span.end - span.start) // sample_size]
        value = column[row * builder.rows.n_features]
        j = i
        while j and values[j - 1] > value:
            values[j] = values[j - 1]
            j -= 1
        values[j] = value
    max_value[0] = values[sample_size - 1]
    return values[sample_size // 2]


cdef inline double compute_median_threshold(const real* column, const Builder* builder, Span span) noexcept nogil:
    """Return the median of a sample, lowered if necessary to be less than the sample's maximum."""
    cdef double max_value
    cdef double median = compute_sample_median(column, builder, span, &max_value)
    return nextafter(median, -INFINITY) if median == max_value else median


cdef inline Py_ssize_t partition_by_value(
    const real* column, const Builder* builder, Span span, double value
) noexcept nogil:
    cdef int32_t* order = builder.order
    cdef int32_t* spill = builder.spill + span.start
    cdef Py_ssize_t n_features = builder.rows.n_features
    cdef Py_ssize_t left_end = span.start
    cdef Py_ssize_t right_count = 0
    cdef Py_ssize_t i = span.start
    cdef int32_t rows[4]
    cdef Py_ssize_t is_above[4]
    cdef bint should_prefetch = span.end - span.start > 2048 and not builder.is_in_cache
    cdef int j
    while i + 4 <= span.end:  # four loads precede the stores, so that no load stalls on a store address
        for j in range(4):
            if should_prefetch:
                prefetch(column + order[min(i + j + 48, span.end - 1)] * n_features)
            rows[j] = order[i + j]
            is_above[j] = column[rows[j] * n_features] > value
        for j in range(4):
            order[left_end] = spill[right_count] = rows[j]
            left_end += 1 - is_above[j]
            right_count += is_above[j]
        i += 4
    for i in range(i, span.end):
        rows[0] = order[i]
        is_above[0] = column[rows[0] * n_features] > value
        order[left_end] = spill[right_count] = rows[0]
        left_end += 1 - is_above[0]
        right_count += is_above[0]
    memcpy(order + left_end, spill, right_count * sizeof(int32_t))
    return left_end


cdef inline Py_ssize_t partition_by_hash(const real* rows, const Builder* builder, Span span) noexcept nogil:
    cdef Py_ssize_t n_features = builder.rows.n_features
    cdef Py_ssize_t left_end = span.start
    cdef Py_ssize_t right_count = 0
    cdef Py_ssize_t i, feature
    cdef int32_t* spill = builder.spill + span.start
    cdef int32_t row
    cdef uint64_t bits, row_hash, hash_bit
    cdef double value
    for i in range(span.start, span.end):
        row = builder.order[i]
        row_hash = 0
        for feature in range(n_features):
            value = rows[row * n_features + feature] + 0.0  # adding 0.0 normalises -0.0 to 0.0
            memcpy(&bits, &value, sizeof(bits))
            bits = (bits ^ bits >> 32) * (2 * feature + 1) * 0x9E3779B97F4A7C15ULL
            row_hash += bits ^ bits >> 32  # not linear in the feature, or several one-hot columns would collide
        row_hash = (row_hash ^ row_hash >> 29) * 0x9E3779B97F4A7C15ULL
        hash_bit = row_hash >> (span.depth - MEDIAN_DEPTH + 32) & 1
        builder.order[left_end] = spill[right_count] = row
        left_end += 1 - hash_bit
        right_count += hash_bit
    memcpy(builder.order + left_end, spill, right_count * sizeof(int32_t))
    return left_end


cdef inline void span_record_split(
    Builder* builder, Span span, Py_ssize_t cut, Py_ssize_t feature, double value, Span* halves
) noexcept nogil:
    span.split[0] = <int32_t>(cut // MIN_LEAF_ROWS)
    cdef Split* split = builder.splits + span.split[0]
    split.cut = <int32_t>cut
    split.feature = <int32_t>feature
    split.value = value
    halves[0] = Span(span.start, cut, span.depth + 1, &split.halves[0])
    halves[1] = Span(cut, span.end, span.depth + 1, &split.halves[1])


cdef inline bint span_split(const real* rows, Builder* builder, Span span, Span* halves, Worker* worker) noexcept nogil:
    """Split the span in two, or return False if it is a leaf or the build is interrupted."""
    cdef Py_ssize_t row_count = span.end - span.start
    cdef Py_ssize_t cut = span.start + row_count // 2
    cdef Py_ssize_t feature = -1
    cdef Py_ssize_t best_feature = -1
    cdef double* scratch = <double*>worker.scratch
    cdef Py_ssize_t sample_size = min(row_count, min(MAX_SAMPLE, 16 + row_count // 32))
    cdef double value = INFINITY
    span.split[0] = NO_SPLIT
    if row_count <= MAX_LEAF_ROWS or worker_add_work(worker, 8 * row_count + sample_size * builder.rows.n_features):
        return False
    if span.depth < HASHED_DEPTH:
        feature = find_max_variance_feature(rows, builder, span, sample_size, scratch, &value)
        if feature < 0:  # the sample missed the differences, or they are so small that their squares underflow
            feature = find_differing_feature(rows, builder, span, &value)
            if feature >= 0:
                best_feature = find_max_variance_feature(rows, builder, span, row_count, scratch, &value)
            feature = feature if best_feature < 0 else best_feature
    if feature >= 0 and span.depth >= MEDIAN_DEPTH:
        cut = partition_by_hash(rows, builder, span)
        worker_add_work(worker, row_count * builder.rows.n_features)
    elif feature >= 0:
        if span.depth >= MEAN_DEPTH:
            value = compute_median_threshold(rows + feature, builder, span)
        cut = partition_by_value(rows + feature, builder, span, value)
    if min(cut - span.start, span.end - cut) < MIN_LEAF_ROWS:
        cut = min(max(cut, span.start + MIN_LEAF_ROWS), span.end - MIN_LEAF_ROWS)
    span_record_split(builder, span, cut, feature if span.depth < HASHED_DEPTH else 0, value, halves)
    return True


cdef inline bint span_halve(Builder* builder, Span span, Span* halves, Worker* worker) noexcept nogil:
    if builder.rows.is_float64:
        return span_split(<const double*>builder.rows.data, builder, span, halves, worker)
    return span_split(<const float*>builder.rows.data, builder, span, halves, worker)


cdef inline void span_split_recursively(Builder* builder, Span span, Worker* worker) noexcept nogil:
    cdef Span halves[2]
    if span_halve(builder, span, halves, worker):
        span_split_recursively(builder, halves[0], worker)
        span_split_recursively(builder, halves[1], worker)


cdef inline size_t compute_split_scratch_size(const Builder* builder) noexcept nogil:
    """Return the scratch bytes for two sums per feature and, if `copies_rows`, a span's rows and indices."""
    cdef size_t row_bytes = matrix_get_row(&builder.rows, 1) - builder.rows.data
    return 2 * builder.rows.n_features * sizeof(double) + builder.copies_rows * builder.grain_size * (row_bytes + 4)


cdef inline void span_split_in_cache(const Builder* builder, Span span, Worker* worker) noexcept nogil:
    cdef Py_ssize_t row_count = span.end - span.start
    cdef Py_ssize_t row_bytes = matrix_get_row(&builder.rows, 1) - builder.rows.data
    cdef Py_ssize_t i
    cdef char* rows = worker.scratch + 2 * builder.rows.n_features * sizeof(double)
    cdef int32_t* indices = <int32_t*>(rows + row_count * row_bytes)
    cdef int32_t* order = builder.order + span.start
    cdef Builder local_builder = builder[0]
    memcpy(indices, order, row_count * sizeof(int32_t))
    for i in range(row_count):
        matrix_prefetch(&builder.rows, indices[min(i + 24, row_count - 1)])
        memcpy(rows + i * row_bytes, matrix_get_row(&builder.rows, indices[i]), row_bytes)
        order[i] = <int32_t>i
    local_builder.rows.data = rows
    local_builder.is_in_cache = True
    span_split_recursively(&local_builder, span, worker)
    for i in range(row_count):
        order[i] = indices[order[i]]


cdef inline void run_split_task(void* job, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef Builder* builder = <Builder*>job
    cdef Span span = builder.spans[task_index]
    cdef Span* halves = builder.halves + 2 * task_index
    halves[0].split = halves[1].split = NULL
    if span.end - span.start > builder.grain_size:
        span_halve(builder, span, halves, worker)
    elif builder.copies_rows:
        span_split_in_cache(builder, span, worker)
    else:
        span_split_recursively(builder, span, worker)
