# The tree's search driver: sorts a batch so that nearby queries are consecutive, and divides it among threads.
#
# A sorted batch is searched in packets if the metric and k allow. A query is searched singly, in exact arithmetic, if
# the batch is too small for packets or if float32 screening could not determine its neighbours.
from libc.math cimport INFINITY, sqrt
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.stdlib cimport calloc, free

from core.block_sizes cimport (
    MAX_PACKET_K, MAX_QUERIES_PER_TASK, MIN_PACKED_QUERIES, MIN_SORTED_QUERIES, ROUTED_PER_TASK,
)
from core.collector cimport (
    collector_finish, collector_flush, collector_prefetch_payload, collector_prune, collector_start,
    collector_start_with_estimate,
)
from core.conditions cimport Condition
from core.enums cimport L1
from core.heap cimport Heap, heap_is_complete, heap_should_prune
from core.matrix cimport matrix_read
from core.request cimport TOP_K, Request, request_prefetch
from distance.terms cimport L1Term, L2Term, LinfTerm, has_l2_bounds
from kdtree.key_bounds cimport compute_key_bounds, count_tree_nodes, get_bounds_offset
from kdtree.packet cimport MAX_HITS, Packet, packet_alloc
from kdtree.resolve cimport Resolver, packet_search, resolver_alloc
from kdtree.route cimport find_leaves
from kdtree.screen cimport can_screen
from kdtree.tree cimport Tree
from kdtree.walk cimport Walk, walk_alloc, walk_tree
from runtime.team cimport Team, Worker, team_run, worker_check, worker_must_stop
from simd.vector cimport LANES, PACKET_SIZE, count_bits, count_groups, prefetch


cdef enum:
    # After this many consecutive packets resolve no query, a task assumes that the ties are too close for float32.
    MAX_PACKET_FAILURES = 2


cdef struct TreeJob:
    const Request* request
    const Tree* trees
    Py_ssize_t n_segments
    Py_ssize_t queries_per_task
    bint uses_packets
    int bucket_shift         # a query's bucket is the first strip of its initial leaf, shifted right by this
    int32_t* initial_leaves  # the leaf of the first tree that contains each query
    int32_t* buckets
    int32_t* order           # query indices in search order; NULL if the batch is not sorted
    int64_t** key_bounds     # of each tree, or NULL


# Per-thread search state.
cdef struct TreeSearchState:
    Walk walk
    Packet packet
    Resolver resolver
    double mean_kth_rdist   # moving average over the preceding single queries, or 0
    double estimate_margin  # the estimated limit is mean_kth_rdist * (1 + estimate_margin)


cdef inline void tree_state_alloc(TreeSearchState* state, char** arena, const TreeJob* job) noexcept nogil:
    walk_alloc(&state.walk, arena, job.request)
    if job.uses_packets:
        packet_alloc(&state.packet, arena, job.request)
        resolver_alloc(&state.resolver, arena, job.trees, job.n_segments, job.request.metric.n_features)
        state.resolver.key_bounds = job.key_bounds


cdef inline void walk_trees(const TreeJob* job, Walk* walk) noexcept nogil:
    cdef Py_ssize_t segment
    for segment in range(job.n_segments):
        walk.key_bounds = NULL if job.key_bounds == NULL else job.key_bounds[segment]
        walk_tree(walk, job.trees + segment)
    if heap_should_prune(&walk.collector.heap):
        collector_prune(&walk.collector, walk.worker)
    if walk.has_cold_cache:
        collector_prefetch_payload(&walk.collector)
    collector_flush(&walk.collector, walk.worker)


cdef inline void search_single_query(const TreeJob* job, TreeSearchState* state, Py_ssize_t query_index) noexcept nogil:
    """Search for one query without a packet, and write its result.

    In a sorted TOP_K batch, the initial limit is estimated from the k-th rdists of the preceding queries, which avoids
    most offers. If fewer than k rows are within the estimate, the search is repeated with an infinite limit.
    """
    cdef Walk* walk = &state.walk
    cdef Heap* heap = &walk.collector.heap
    matrix_read(&job.request.queries, query_index, walk.query)
    if state.mean_kth_rdist > 0:
        collector_start_with_estimate(&walk.collector, query_index, state.mean_kth_rdist * (1 + state.estimate_margin))
        walk_trees(job, walk)
        state.estimate_margin *= 0.985 if heap_is_complete(heap) else 1.2
    if state.mean_kth_rdist == 0 or not heap_is_complete(heap):
        collector_start(&walk.collector, query_index)
        walk_trees(job, walk)
    walk.worker.n_completed_queries += 1
    if worker_must_stop(walk.worker):
        return
    # The limit is infinite when fewer than k rows are allowed.
    if job.order != NULL and job.request.collector == TOP_K and heap.limit < INFINITY:
        if state.mean_kth_rdist == 0:
            state.mean_kth_rdist = heap.limit
        else:
            state.mean_kth_rdist = (min(state.mean_kth_rdist, 2 * heap.limit) + heap.limit) / 2
    collector_finish(&walk.collector, query_index, walk.worker)


cdef inline uint32_t search_query_packet(
    const TreeJob* job, TreeSearchState* state, Py_ssize_t start, int n_queries
) noexcept nogil:
    """Search for job.order[start:start + n_queries] as one packet, and return the mask of the resolved lanes."""
    cdef Packet* packet = &state.packet
    cdef int lane
    for lane in range(PACKET_SIZE):
        packet.query_indices[lane] = job.order[start + min(lane, n_queries - 1)]
        packet.initial_leaves[lane] = job.initial_leaves[packet.query_indices[lane]]
    if has_l2_bounds(job.request.metric.kind):
        return packet_search(<L2Term*>NULL, packet, &state.resolver, n_queries)
    if job.request.metric.kind == L1:
        return packet_search(<L1Term*>NULL, packet, &state.resolver, n_queries)
    return packet_search(<LinfTerm*>NULL, packet, &state.resolver, n_queries)


cdef inline void run_tree_search_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const TreeJob* job = <TreeJob*>context
    cdef const Request* request = job.request
    cdef Py_ssize_t start = task_index * job.queries_per_task
    cdef Py_ssize_t end = min(start + job.queries_per_task, request.queries.n_rows)
    cdef Py_ssize_t position
    cdef int n_queries, lane
    cdef int n_failures = 0
    cdef uint32_t resolved_mask
    cdef char* arena = worker.scratch
    cdef TreeSearchState state
    tree_state_alloc(&state, &arena, job)
    state.walk.worker = state.packet.worker = worker
    state.walk.has_cold_cache = job.order == NULL
    state.mean_kth_rdist = 0
    state.estimate_margin = 2 / sqrt(request.k)
    while start < end:
        n_queries = <int>min(<Py_ssize_t>PACKET_SIZE, end - start)
        resolved_mask = 0
        if job.order != NULL:
            for position in range(start + n_queries, min(start + 2 * n_queries, end)):
                request_prefetch(request, job.order[position])
                prefetch(job.initial_leaves + job.order[position])
        if job.uses_packets and n_failures < MAX_PACKET_FAILURES:
            resolved_mask = search_query_packet(job, &state, start, n_queries)
            n_failures = 0 if resolved_mask else n_failures + 1
            worker.n_completed_queries += count_bits(resolved_mask)
        for lane in range(n_queries):
            if worker_must_stop(worker):
                return
            if not resolved_mask >> lane & 1:
                search_single_query(job, &state, start + lane if job.order == NULL else job.order[start + lane])
        start += n_queries


cdef inline void run_route_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const TreeJob* job = <TreeJob*>context
    cdef const Tree* tree = job.trees
    cdef Py_ssize_t start = task_index * ROUTED_PER_TASK
    cdef Py_ssize_t end = min(start + ROUTED_PER_TASK, job.request.queries.n_rows)
    cdef Py_ssize_t query_index
    cdef int32_t leaf
    find_leaves(
        &job.request.queries, tree.routes, tree.route_ends, start, <int>(end - start), job.initial_leaves + start
    )
    for query_index in range(start, end):
        leaf = job.initial_leaves[query_index]
        job.buckets[query_index] = tree.nodes[leaf // LANES].children[leaf % LANES].start >> job.bucket_shift
    if task_index:  # the QUERY event includes the cost of routing, so no work is counted here to trigger a check
        worker_check(worker)


cdef inline int sort_queries(Team* team, TreeJob* job) except -1:
    """Fill `job.order` by a counting sort of the queries on their initial leaves."""
    cdef Py_ssize_t n_queries = job.request.queries.n_rows
    cdef Py_ssize_t query_index, bucket
    while job.trees.n_strips >> job.bucket_shift > 2 * n_queries:
        job.bucket_shift += 1
    cdef Py_ssize_t n_buckets = (job.trees.n_strips >> job.bucket_shift) + 1
    job.order = <int32_t*>calloc(3 * n_queries + n_buckets + 1, sizeof(int32_t))
    if job.order == NULL:
        raise MemoryError(f"cannot allocate memory to sort {n_queries} queries")
    job.initial_leaves = job.order + n_queries
    job.buckets = job.order + 2 * n_queries
    cdef int32_t* order = job.order
    cdef const int32_t* buckets = job.buckets
    cdef int32_t* bucket_starts = job.buckets + n_queries
    team_run(team, run_route_task, job, count_groups(ROUTED_PER_TASK, n_queries), 0)
    for query_index in range(n_queries):
        bucket_starts[buckets[query_index] + 1] += 1
    for bucket in range(1, n_buckets):
        bucket_starts[bucket] += bucket_starts[bucket - 1]
    for query_index in range(n_queries):
        order[bucket_starts[buckets[query_index]]] = <int32_t>query_index
        bucket_starts[buckets[query_index]] += 1
    return 0


cdef inline int prepare_key_bounds(TreeJob* job) except -1:
    cdef const Condition* condition = job.request.row_filter.condition
    cdef Py_ssize_t segment, size
    job.key_bounds = <int64_t**>calloc(job.n_segments, sizeof(int64_t*))
    if job.key_bounds == NULL:
        raise MemoryError(f"cannot allocate the key bounds of {job.n_segments} trees")
    for segment in range(job.n_segments):
        size = get_bounds_offset(condition, count_tree_nodes(job.trees + segment, 0), 0)
        job.key_bounds[segment] = <int64_t*>calloc(size, sizeof(int64_t))
        if job.key_bounds[segment] == NULL:
            raise MemoryError(f"cannot allocate {size} key bounds")
        with nogil:
            compute_key_bounds(job.trees + segment, condition, job.key_bounds[segment])
    return 0


cdef inline void free_tree_job(TreeJob* job) noexcept nogil:
    cdef Py_ssize_t segment
    for segment in range(0 if job.key_bounds == NULL else job.n_segments):
        free(job.key_bounds[segment])
    free(job.key_bounds)
    free(job.order)


cdef inline Py_ssize_t compute_max_packet_k(Py_ssize_t n_features) noexcept nogil:
    """Return the largest k for packets. Inserting a hit costs O(k), which only a large `n_features` amortises."""
    return min(<Py_ssize_t>MAX_PACKET_K, MAX_HITS // PACKET_SIZE, max(64, 16 * n_features))


cdef inline bint can_use_packets(const Request* request, const Tree* trees, Py_ssize_t n_segments) noexcept nogil:
    cdef Py_ssize_t segment
    for segment in range(n_segments):
        if trees[segment].screened == NULL or trees[segment].is_float64 != trees.is_float64:
            return False
    return (
        request.collector == TOP_K and request.k <= compute_max_packet_k(request.metric.n_features)
        and can_screen(request.metric.kind) and request.queries.n_rows >= MIN_PACKED_QUERIES
    )


cdef inline int tree_search(Team* team, const Request* request, const Tree* trees, Py_ssize_t n_segments) except -1:
    cdef Py_ssize_t n_queries = request.queries.n_rows
    cdef Py_ssize_t task_size = max(1 + n_queries // (16 * team.threads), min(32, n_queries // (4 * team.threads)))
    cdef TreeJob job
    job.request = request
    job.trees = trees
    job.n_segments = n_segments
    job.queries_per_task = min(<Py_ssize_t>MAX_QUERIES_PER_TASK, task_size)
    job.uses_packets = can_use_packets(request, trees, n_segments)
    job.bucket_shift = 0
    job.initial_leaves = job.buckets = job.order = NULL
    job.key_bounds = NULL
    if job.uses_packets:
        job.queries_per_task = count_groups(PACKET_SIZE, job.queries_per_task) * PACKET_SIZE
    cdef Py_ssize_t n_tasks = count_groups(job.queries_per_task, n_queries)
    cdef char* scratch_size = NULL
    cdef TreeSearchState state
    tree_state_alloc(&state, &scratch_size, &job)
    try:
        if request.row_filter.prunes_subtrees:
            prepare_key_bounds(&job)
        if job.uses_packets or n_queries >= MIN_SORTED_QUERIES:
            sort_queries(team, &job)
        return team_run(team, run_tree_search_task, &job, n_tasks, <size_t>scratch_size)
    finally:
        free_tree_job(&job)
