# Makes the top splits of a large tree in one pass over the rows, as a sample sort does.
#
# Recursive binary splitting would fetch every row from memory at each level. Here a sample is split instead.
# Every row then follows the sample's splits to a bucket, and a stable counting sort groups the rows by bucket.
# A bucket is small enough to be split entirely in the cache. Every step runs in parallel.
from libc.stdint cimport int32_t

from core.block_sizes cimport MAX_LEAF_ROWS, MIN_LEAF_ROWS, ROUTED_PER_TASK
from kdtree.route cimport find_leaves, make_leaf_route
from kdtree.split cimport NO_SPLIT, Builder, Span, Split, span_record_split
from kdtree.tree cimport Route
from runtime.team cimport Worker, worker_add_work


cdef struct Presort:
    Builder* builder   # `builder.spill` stores each row's bucket
    Route* routes
    int32_t* buckets   # [route]: the first bucket in its subtree
    int32_t n_routes
    int32_t n_buckets
    Py_ssize_t n_tasks
    int32_t* counts    # [task][bucket]: the row count, and then the write offset in `builder.order`
    int32_t* starts    # [bucket]
    Py_ssize_t n_spans


cdef inline void build_sample_routes(Presort* job, const Split* splits, int32_t split, int32_t route) noexcept nogil:
    """Create a bucket for each leaf of the sample, and for each run of duplicates, which no threshold can split."""
    cdef int32_t next_route = job.n_routes
    job.buckets[route] = job.n_buckets
    if split == NO_SPLIT or splits[split].feature < 0:
        job.routes[route] = make_leaf_route(route)
        job.n_buckets += 1
        return
    job.n_routes += 2
    job.routes[route] = Route(splits[split].value, splits[split].feature, next_route)
    build_sample_routes(job, splits, splits[split].halves[0], next_route)
    build_sample_routes(job, splits, splits[split].halves[1], next_route + 1)


cdef inline Py_ssize_t get_task_start(const Presort* job, Py_ssize_t task_index) noexcept nogil:
    return job.builder.rows.n_rows * task_index // job.n_tasks


cdef inline void run_count_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const Presort* job = <Presort*>context
    cdef Py_ssize_t start = get_task_start(job, task_index)
    cdef Py_ssize_t end = get_task_start(job, task_index + 1)
    cdef Py_ssize_t row
    cdef int32_t* buckets = job.builder.spill
    cdef int32_t* counts = job.counts + task_index * job.n_buckets
    cdef int row_count
    while start < end and not worker_add_work(worker, 60 * ROUTED_PER_TASK):
        row_count = <int>min(<Py_ssize_t>ROUTED_PER_TASK, end - start)
        find_leaves(&job.builder.rows, job.routes, job.buckets, start, row_count, buckets + start)
        for row in range(start, start + row_count):
            counts[buckets[row]] += 1
        start += row_count


cdef inline void compute_bucket_starts(Presort* job) noexcept nogil:
    cdef int32_t prefix_sum = 0
    cdef int32_t row_count
    cdef Py_ssize_t bucket, task_index
    for bucket in range(job.n_buckets):
        job.starts[bucket] = prefix_sum
        for task_index in range(job.n_tasks):
            row_count = job.counts[task_index * job.n_buckets + bucket]
            job.counts[task_index * job.n_buckets + bucket] = prefix_sum
            prefix_sum += row_count


cdef inline void run_scatter_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const Presort* job = <Presort*>context
    cdef const int32_t* buckets = job.builder.spill
    cdef int32_t* order = job.builder.order
    cdef int32_t* write_offsets = job.counts + task_index * job.n_buckets
    cdef Py_ssize_t row
    for row in range(get_task_start(job, task_index), get_task_start(job, task_index + 1)):
        order[write_offsets[buckets[row]]] = <int32_t>row
        write_offsets[buckets[row]] += 1
    worker_add_work(worker, 10 * (get_task_start(job, task_index + 1) - get_task_start(job, task_index)))


cdef inline void adopt_splits(Presort* job, int32_t route, Span span) noexcept nogil:
    """Record the sample's splits that leave MIN_LEAF_ROWS on each side, and append the unsplit spans to `spans`."""
    cdef Span halves[2]
    cdef int32_t next_route = job.routes[route].next
    cdef Py_ssize_t split_position = span.start if next_route == route else job.starts[job.buckets[next_route + 1]]
    cdef Py_ssize_t smaller_size = min(split_position - span.start, span.end - split_position)
    if smaller_size < MIN_LEAF_ROWS or span.end - span.start <= MAX_LEAF_ROWS:
        job.builder.spans[job.n_spans] = span
        job.n_spans += 1
        return
    span_record_split(job.builder, span, split_position, job.routes[route].feature, job.routes[route].value, halves)
    adopt_splits(job, next_route, halves[0])
    adopt_splits(job, next_route + 1, halves[1])
