# The exact scan: computes the rdist of every row to every query. It needs no bound, so it supports any metric.
#
# Rows keep their order, in strips of eight that are stored feature by feature. A batch is the INTERLEAVED_STRIPS strips
# that are processed together. A task scans one cache block of batches at a time, for its whole block of queries.
# For a boolean metric, rows and queries are packed into bits, and each 64-bit word is treated as a feature.
from libc.math cimport INFINITY, nextafter
from libc.stdint cimport int32_t, int64_t, uint64_t

from core.block_sizes cimport (
    EXACT_CACHE_BLOCK_BYTES, EXACT_QUERY_BLOCK_BYTES, INTERLEAVED_STRIPS, MAX_BLOCK_QUERIES, PACKED_PER_TASK,
)
from core.collector cimport (
    Collector, collector_accepts_tie, collector_alloc, collector_filter_hits, collector_finish, collector_flush,
    collector_get_limit, collector_needs_flush, collector_offer_hits, collector_start,
)
from core.enums cimport BRAY_CURTIS, CANBERRA, COSINE, L1, L2, LINF, LP, NAN_L2, OFFER, SCANNED_STRIP, DistanceKind
from core.heap cimport SortScratch, sort_scratch_alloc
from core.matrix cimport Matrix, matrix_read
from core.metric cimport Metric
from core.request cimport Request
from distance.bits cimport count_packed_words, find_packed_hits, pack_bits
from distance.rdist cimport find_strip_hits
from distance.terms cimport (
    BrayCurtisTerm, CanberraTerm, CosineTerm, GeneralTerm, L1Term, L2Term, LinfTerm, NanL2Term, Term,
)
from runtime.arena cimport arena_alloc
from runtime.team cimport Team, Worker, team_run, worker_add_work, worker_count, worker_must_stop
from scan.schedule cimport (
    Assignment, Schedule, create_schedule, get_section_start, schedule_get_assignment, schedule_run,
)
from simd.vector cimport LANES, count_bits, count_groups, real


cdef enum:
    BATCH_ROWS = INTERLEAVED_STRIPS * LANES  # at most MAX_OFFERS


cdef struct Strips:
    bint is_float64
    bint is_bits
    Py_ssize_t row_bytes
    void* values         # [strip][feature][lane], padded to a multiple of BATCH_ROWS by repeating the last row
    int32_t* indices     # [strip][lane]: row indices, -1 in unused lanes
    Py_ssize_t n_rows
    int64_t first_index  # added to every row index, in an index of several segments


cdef struct StripPackingJob:
    Strips* strips
    Matrix source
    Py_ssize_t batches_per_task


cdef struct ExactJob:
    Schedule schedule
    const Strips* segments
    Py_ssize_t n_segments


cdef struct ExactQuery:
    Collector collector
    double* values


cdef inline void pack_batch(const real* rows, const StripPackingJob* job, Py_ssize_t batch) noexcept nogil:
    cdef Py_ssize_t n_rows = job.source.n_rows
    cdef Py_ssize_t n_features = job.source.n_features
    cdef Py_ssize_t slot, feature
    cdef const real* row
    cdef real* output
    cdef uint64_t* words
    for slot in range(batch * BATCH_ROWS, (batch + 1) * BATCH_ROWS):
        job.strips.indices[slot] = <int32_t>slot if slot < n_rows else -1
        row = rows + min(slot, n_rows - 1) * n_features
        if job.strips.is_bits:
            words = <uint64_t*>job.strips.values + slot // LANES * count_packed_words(n_features) * LANES + slot % LANES
            pack_bits(row, n_features, words, LANES)
            continue
        output = <real*>job.strips.values + slot // LANES * n_features * LANES + slot % LANES
        for feature in range(n_features):
            output[feature * LANES] = row[feature]


cdef inline void run_strip_packing_task(void* context, Py_ssize_t task, Worker* worker) noexcept nogil:
    cdef const StripPackingJob* job = <StripPackingJob*>context
    cdef Py_ssize_t end = min((task + 1) * job.batches_per_task, count_groups(BATCH_ROWS, job.source.n_rows))
    cdef Py_ssize_t batch
    for batch in range(task * job.batches_per_task, end):
        if job.source.is_float64:
            pack_batch(<const double*>job.source.data, job, batch)
        else:
            pack_batch(<const float*>job.source.data, job, batch)
        if worker_add_work(worker, BATCH_ROWS * (4 + 2 * job.source.n_features)):
            return


cdef inline int strips_pack(Team* team, Strips* strips, Matrix source) except -1:
    cdef StripPackingJob job = StripPackingJob(strips, source, 1 + PACKED_PER_TASK // (BATCH_ROWS * source.n_features))
    return team_run(
        team, run_strip_packing_task, &job, count_groups(job.batches_per_task * BATCH_ROWS, source.n_rows), 0
    )


cdef inline double get_limit_from_index(const Collector* collector, int64_t index) noexcept nogil:
    """Return the largest acceptable rdist for rows from `index` on, excluding ties that a lower index wins."""
    cdef double limit = collector_get_limit(collector)
    return limit if collector_accepts_tie(collector, index) else nextafter(limit, -INFINITY)


cdef inline void scan_batches(
    Term* term, const real* values, const Strips* strips, ExactQuery* query, Py_ssize_t start, Py_ssize_t end,
    Worker* worker,
) noexcept nogil:
    """Offer the rows of batches [start, end) that are within the limit to one query's collector."""
    cdef Collector* collector = &query.collector
    cdef Metric metric = collector.request.metric
    cdef double limit = get_limit_from_index(collector, strips.first_index + start * BATCH_ROWS)
    cdef double rdists[BATCH_ROWS]
    cdef Py_ssize_t batch, first_slot
    cdef uint64_t hits
    for batch in range(start, end):
        first_slot = batch * BATCH_ROWS
        if Term is GeneralTerm and strips.is_bits:
            hits = find_packed_hits(
                &metric, <const uint64_t*>strips.values + first_slot * count_packed_words(metric.n_features),
                <const uint64_t*>query.values, limit, rdists,
            )
        else:
            hits = find_strip_hits(term, &metric, values + first_slot * metric.n_features, query.values, limit, rdists)
        if not hits:
            continue
        hits &= ~<uint64_t>0 >> (64 - min(<Py_ssize_t>BATCH_ROWS, strips.n_rows - first_slot))
        hits = collector_filter_hits(collector, hits, strips.indices + first_slot, strips.first_index)
        worker_count(worker, OFFER, count_bits(hits))
        collector_offer_hits(collector, hits, rdists, strips.indices + first_slot, strips.first_index)
        if collector_needs_flush(collector):
            collector_flush(collector, worker)
            limit = get_limit_from_index(collector, strips.first_index + first_slot + BATCH_ROWS)


cdef inline void scan_cache_block(
    const real* values, const Strips* strips, ExactQuery* query, Py_ssize_t start, Py_ssize_t end, Worker* worker
) noexcept nogil:
    cdef DistanceKind kind = query.collector.request.metric.kind
    if kind == L2:
        scan_batches(<L2Term*>NULL, values, strips, query, start, end, worker)
    elif kind == COSINE:
        scan_batches(<CosineTerm*>NULL, values, strips, query, start, end, worker)
    elif kind == L1:
        scan_batches(<L1Term*>NULL, values, strips, query, start, end, worker)
    elif kind == LINF or kind == LP:
        scan_batches(<LinfTerm*>NULL, values, strips, query, start, end, worker)
    elif kind == NAN_L2:
        scan_batches(<NanL2Term*>NULL, values, strips, query, start, end, worker)
    elif kind == CANBERRA:
        scan_batches(<CanberraTerm*>NULL, values, strips, query, start, end, worker)
    elif kind == BRAY_CURTIS:
        scan_batches(<BrayCurtisTerm*>NULL, values, strips, query, start, end, worker)
    else:
        scan_batches(<GeneralTerm*>NULL, values, strips, query, start, end, worker)
    worker_count(worker, SCANNED_STRIP, (end - start) * INTERLEAVED_STRIPS)


cdef inline bint scan_segment(
    const ExactJob* job, const Strips* strips, Assignment assignment, ExactQuery* queries, Worker* worker
) noexcept nogil:
    """Scan the assigned section of one segment for a block of queries. Return whether the search must stop."""
    cdef const Schedule* schedule = &job.schedule
    cdef Py_ssize_t cache_block = max(1, EXACT_CACHE_BLOCK_BYTES // (BATCH_ROWS * strips.row_bytes))
    cdef Py_ssize_t n_batches = count_groups(BATCH_ROWS, strips.n_rows)
    cdef Py_ssize_t end, query_index
    cdef Py_ssize_t start = get_section_start(schedule, assignment.section, n_batches)
    cdef Py_ssize_t section_end = get_section_start(schedule, assignment.section + 1, n_batches)
    cdef const Strips* last_segment = job.segments + job.n_segments - 1
    cdef double progress_per_batch = <double>BATCH_ROWS / (last_segment.first_index + last_segment.n_rows)
    while start < section_end:
        end = min(start + cache_block, section_end)
        for query_index in range(assignment.n_queries):
            if strips.is_float64:
                scan_cache_block(<const double*>strips.values, strips, queries + query_index, start, end, worker)
            else:
                scan_cache_block(<const float*>strips.values, strips, queries + query_index, start, end, worker)
            worker.n_completed_queries += (end - start) * progress_per_batch
            if worker_must_stop(worker):
                return True
        start = end
    return False


cdef inline ExactQuery* allocate_exact_queries(
    char** arena, const Schedule* schedule, SortScratch* sort_scratch, bint is_sizing
) noexcept nogil:
    cdef ExactQuery* queries = <ExactQuery*>arena_alloc(arena, schedule.block_size * sizeof(ExactQuery))
    cdef ExactQuery query
    cdef Py_ssize_t query_index
    sort_scratch[0] = sort_scratch_alloc(arena, schedule.request.k)
    for query_index in range(schedule.block_size):
        collector_alloc(&query.collector, arena, schedule.request, sort_scratch)
        query.values = <double*>arena_alloc(arena, (schedule.request.metric.n_features + 1) * sizeof(double))
        if not is_sizing:
            queries[query_index] = query
    return queries


cdef inline void run_exact_task(void* context, Py_ssize_t task, Worker* worker) noexcept nogil:
    cdef const ExactJob* job = <ExactJob*>context
    cdef Assignment assignment = schedule_get_assignment(&job.schedule, task)
    cdef char* arena = worker.scratch
    cdef SortScratch sort_scratch
    cdef ExactQuery* queries = allocate_exact_queries(&arena, &job.schedule, &sort_scratch, is_sizing=False)
    cdef Py_ssize_t query_index, segment
    cdef double* values
    for query_index in range(assignment.n_queries):
        matrix_read(&job.schedule.request.queries, assignment.first_query + query_index, queries[query_index].values)
        if job.segments.is_bits:  # in place, since each word is written after its features are read
            values = queries[query_index].values
            pack_bits(values, job.schedule.request.metric.n_features, <uint64_t*>values, 1)
        collector_start(&queries[query_index].collector, assignment.first_query + query_index)
    for segment in range(job.n_segments):
        if scan_segment(job, job.segments + segment, assignment, queries, worker):
            return
    for query_index in range(assignment.n_queries):
        collector_flush(&queries[query_index].collector, worker)
        collector_finish(&queries[query_index].collector, assignment.first_table_row + query_index, worker)
        if worker_must_stop(worker):
            return


cdef inline int search_exact(
    Team* team, const Request* request, const Strips* segments, Py_ssize_t n_segments
) except -1:
    cdef Py_ssize_t max_block_size = min(
        <Py_ssize_t>MAX_BLOCK_QUERIES, max(8, EXACT_QUERY_BLOCK_BYTES // (8 * request.metric.n_features))
    )
    cdef ExactJob job = ExactJob(
        create_schedule(request, team.threads, segments.n_rows, max_block_size, 1), segments, n_segments
    )
    cdef char* scratch_size = NULL
    cdef SortScratch sort_scratch
    allocate_exact_queries(&scratch_size, &job.schedule, &sort_scratch, is_sizing=True)
    return schedule_run(team, &job.schedule, run_exact_task, &job, <size_t>scratch_size)
