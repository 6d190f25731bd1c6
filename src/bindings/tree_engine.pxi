# The binding of the kd-tree. It allocates the memory for each stage of the build, and runs the stages in order.
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from bindings.arrays cimport new_block
from core.block_sizes cimport (
    BUCKET_BYTES, MAX_LEAF_ROWS, MIN_BUCKET_ROWS, MIN_LEAF_ROWS, MIN_PRESORTED_BUCKETS, NODES_PER_TASK,
    SCREEN_STRIP_MULTIPLE,
)
from core.metric cimport Metric
from core.request cimport Request
from distance.rdist cimport has_box_bounds
from kdtree.fill cimport build_node, center_vectors, enclose_nodes, measure_height, run_fill_task
from kdtree.presort cimport (
    Presort, adopt_splits, build_sample_routes, compute_bucket_starts, run_count_task, run_scatter_task,
)
from kdtree.search cimport compute_max_packet_k, tree_search
from kdtree.split cimport Builder, Span, Split, compute_sample_median, compute_split_scratch_size, run_split_task
from kdtree.tree cimport Child, Node, Route, Tree
from kdtree.verify cimport are_nodes_valid, are_routes_valid
from knn_native._native.common cimport Engine
from runtime.team cimport Team, create_team, team_run
from simd.vector cimport LANES, count_groups


cdef int builder_allocate(Builder* builder, Py_ssize_t n_rows, int threads, list temporaries) except -1:
    """Allocate the builder's arrays for splitting `n_rows` rows."""
    builder.grain_size = n_rows if threads == 1 else max(1024, n_rows // (8 * threads))
    builder.copies_rows = builder.is_in_cache = False
    builder.order = <int32_t*>new_block(temporaries, n_rows * sizeof(int32_t))
    builder.spill = <int32_t*>new_block(temporaries, n_rows * sizeof(int32_t))
    builder.splits = <Split*>new_block(temporaries, (n_rows // MIN_LEAF_ROWS + 1) * sizeof(Split))
    return 0


cdef int split_spans(Team* team, Builder* builder, Py_ssize_t n_spans, list temporaries) except -1:
    """Split `builder.spans` in rounds. Each round completes the small spans, and halves the others."""
    cdef Py_ssize_t index, n_halves
    while n_spans:
        n_halves = 2 * n_spans
        builder.halves = <Span*>new_block(temporaries, n_halves * sizeof(Span))
        team_run(team, run_split_task, builder, n_spans, compute_split_scratch_size(builder))
        builder.spans = builder.halves
        n_spans = 0
        for index in range(n_halves):
            if builder.halves[index].split != NULL:
                builder.spans[n_spans] = builder.halves[index]
                n_spans += 1
    return 0


cdef int32_t split_strided_sample(Team* team, Builder* builder, Py_ssize_t n_rows, list temporaries) except -2:
    """Split `n_rows` evenly spaced rows, which may be all of them. Return the index of the root split."""
    cdef int32_t root
    cdef Span root_span = Span(0, n_rows, 0, &root)
    cdef Py_ssize_t stride = builder.rows.n_rows // n_rows
    cdef Py_ssize_t index
    builder_allocate(builder, n_rows, team.threads, temporaries)
    for index in range(n_rows):
        builder.order[index] = <int32_t>(index * stride)
    builder.spans = &root_span
    split_spans(team, builder, 1, temporaries)
    return root


cdef int32_t split_with_presort(Team* team, Builder* builder, Py_ssize_t bucket_rows, list temporaries) except -2:
    cdef Py_ssize_t n_rows = builder.rows.n_rows
    cdef Py_ssize_t n_sampled = n_rows // bucket_rows * MAX_LEAF_ROWS
    cdef int32_t root = split_strided_sample(team, builder, n_sampled, temporaries)
    cdef Presort job
    job.builder = builder
    job.n_routes = 1
    job.n_buckets = 0
    job.n_spans = 0
    job.n_tasks = 4 * team.threads
    cdef Py_ssize_t max_routes = 2 * (n_sampled // MIN_LEAF_ROWS)
    job.routes = <Route*>new_block(temporaries, max_routes * sizeof(Route))
    job.buckets = <int32_t*>new_block(temporaries, max_routes * sizeof(int32_t))
    build_sample_routes(&job, builder.splits, root, 0)
    cdef size_t size = job.n_tasks * job.n_buckets * sizeof(int32_t)
    job.counts = <int32_t*>memset(new_block(temporaries, size), 0, size)
    job.starts = <int32_t*>new_block(temporaries, job.n_buckets * sizeof(int32_t))
    builder_allocate(builder, n_rows, team.threads, temporaries)
    team_run(team, run_count_task, &job, job.n_tasks, 0)
    compute_bucket_starts(&job)
    team_run(team, run_scatter_task, &job, job.n_tasks, 0)
    builder.spans = <Span*>new_block(temporaries, job.n_buckets * sizeof(Span))
    adopt_splits(&job, 0, Span(0, n_rows, 0, &root))
    builder.grain_size = 2 * bucket_rows
    builder.copies_rows = True
    split_spans(team, builder, job.n_spans, temporaries)
    return root


cdef void clear_unused_bytes(Node* node) noexcept nogil:
    """Zero the absent children and the struct's padding, which the builder leaves uninitialised."""
    cdef char* padding = <char*>(&node.redundant_mask + 1)
    cdef int lane
    memset(padding, 0, <char*>(node + 1) - padding)
    for lane in range(LANES):
        if not node.child_mask >> lane & 1:
            node.children[lane] = Child(0, 0, 0)


cdef class TreeEngine(Engine):
    """A kd-tree. If `screened`, it also stores the float32 rows that packet search needs.

    `gain_slack` and `margin_slack` multiply the two terms of the screen's error bound, so that a test can show that
    each is necessary.
    """

    cdef Tree tree

    def __cinit__(self, rows, bint screened, int threads, double gain_slack=1, double margin_slack=1, saved=None):
        cdef Team team = create_team(threads)
        cdef Builder builder
        cdef list temporaries = []
        cdef int32_t root
        builder.rows = self.init_dense(rows)
        builder.tree = &self.tree
        self.segment_size = sizeof(Tree)
        self.tree.is_float64 = self.is_float64
        self.tree.gain_slack = gain_slack
        self.tree.margin_slack = margin_slack
        if saved is not None:
            self.restore(rows, screened, saved)
            return
        cdef Py_ssize_t bucket_rows = BUCKET_BYTES // (self.get_row_bytes() + 12)
        if bucket_rows >= MIN_BUCKET_ROWS and self.n_samples >= MIN_PRESORTED_BUCKETS * bucket_rows:
            root = split_with_presort(&team, &builder, bucket_rows, temporaries)
        else:
            root = split_strided_sample(&team, &builder, self.n_samples, temporaries)
        self.fill_nodes(&team, &builder, root, screened)

    cdef void* acquire_strips(self, saved, str name, size_t row_bytes) except NULL:
        cdef size_t size = self.n_slots * row_bytes
        cdef size_t overrun = (SCREEN_STRIP_MULTIPLE - 1) * LANES * self.n_features * sizeof(float)
        cdef char* strips = <char*>self.acquire_block(saved, name, size + overrun)
        if saved is None:
            memset(strips + size, 0, overrun)
        return strips

    cdef int acquire_blocks(
        self, saved, Py_ssize_t n_nodes, Py_ssize_t n_strips, Py_ssize_t n_routes, bint screened
    ) except -1:
        """Point the tree to the blocks in `saved`, or to new ones if that is None."""
        cdef Tree* tree = &self.tree
        cdef size_t screened_row_bytes = self.n_features * sizeof(float)
        self.n_slots = n_strips * LANES
        tree.n_strips = n_strips
        tree.nodes = <Node*>self.acquire_block(saved, "nodes", n_nodes * sizeof(Node))
        tree.boxes = self.acquire_block(saved, "boxes", n_nodes * 2 * LANES * self.get_row_bytes())
        tree.strips = self.acquire_strips(saved, "strips", self.get_row_bytes())
        tree.routes = <Route*>self.acquire_block(saved, "routes", n_routes * sizeof(Route))
        tree.route_ends = <int32_t*>self.acquire_block(saved, "route_ends", n_routes * sizeof(int32_t))
        tree.indices = <int32_t*>self.acquire_block(saved, "indices", self.n_slots * sizeof(int32_t))
        self.indices = tree.indices
        if not screened:
            return 0
        tree.center = <double*>self.acquire_block(saved, "center", self.n_features * sizeof(double))
        if self.is_float64:
            tree.screened = <float*>self.acquire_strips(saved, "screened", screened_row_bytes)
            tree.screened_boxes = <float*>self.acquire_block(
                saved, "screened_boxes", n_nodes * 2 * LANES * screened_row_bytes
            )
        else:
            tree.screened = <float*>tree.strips
            tree.screened_boxes = <float*>tree.boxes
        return 0

    cdef int restore(self, rows, bint screened, saved) except -1:
        cdef Py_ssize_t n_nodes = len(saved.blocks["nodes"]) // <Py_ssize_t>sizeof(Node)
        cdef Py_ssize_t n_strips = len(saved.blocks["indices"]) // <Py_ssize_t>(LANES * sizeof(int32_t))
        cdef Py_ssize_t n_routes = len(saved.blocks["routes"]) // <Py_ssize_t>sizeof(Route)
        self.acquire_blocks(saved, n_nodes, n_strips, n_routes, screened)
        self.adopt_slots(saved)
        self.cache["rows"] = rows
        if saved.is_trusted:
            return 0
        if not are_nodes_valid(&self.tree, n_nodes):
            raise ValueError("the index block 'nodes' is not a tree of the index's rows")
        if not are_routes_valid(&self.tree, n_routes, n_nodes, self.n_features):
            raise ValueError("the index block 'routes' has a route that does not end in a leaf")
        return 0

    cdef void fill_center(self, Builder* builder) noexcept:
        cdef Py_ssize_t feature
        cdef double max_magnitude
        cdef Span root_span = Span(0, self.n_samples, 0, NULL)
        for feature in range(self.n_features):
            self.tree.center[feature] = (
                compute_sample_median(<const double*>builder.rows.data + feature, builder, root_span, &max_magnitude)
                if self.is_float64 else 0
            )

    cdef int fill_nodes(self, Team* team, Builder* builder, int32_t root, bint screened) except -1:
        cdef Py_ssize_t node_index
        measure_height(builder.splits, root)
        builder.n_nodes = 0
        builder.n_strips = 0
        builder.n_routes = 1
        build_node(builder, root, 0, self.n_samples, 0)
        self.acquire_blocks(None, builder.n_nodes, builder.n_strips, builder.n_routes, screened)
        memset(self.tree.route_ends, 0, builder.n_routes * sizeof(int32_t))  # only a leaf's is written
        if screened:
            self.fill_center(builder)
        builder.n_nodes = 0
        builder.n_strips = 0
        builder.n_routes = 1
        build_node(builder, root, 0, self.n_samples, 0)
        for node_index in range(builder.n_nodes):
            clear_unused_bytes(self.tree.nodes + node_index)
        team_run(team, run_fill_task, builder, count_groups(NODES_PER_TASK, builder.n_nodes), 0)
        if self.is_float64:
            enclose_nodes(<double*>self.tree.boxes, builder)
            if screened:
                center_vectors(<double*>self.tree.boxes, self.tree.screened_boxes, builder, builder.n_nodes, 2)
        else:
            enclose_nodes(<float*>self.tree.boxes, builder)
        return 0

    cdef void copy_row(self, Py_ssize_t slot, char* output) noexcept nogil:
        self.copy_from_strips(self.tree.strips, slot, output)

    cdef int write_segment(self, void* segment, int64_t first_index, const Metric* metric, Engine first) except -1:
        cdef Tree* tree = <Tree*>segment
        if not has_box_bounds(metric.kind):
            raise ValueError(f"TreeEngine does not support distance_kind={<int>metric.kind}")
        tree[0] = self.tree
        tree.first_index = first_index
        return 0

    cdef int search(self, Team* team, Request* request, queries, const void* segments, Py_ssize_t n_segments) except -1:
        return tree_search(team, request, <const Tree*>segments, n_segments)


def get_max_packet_k(Py_ssize_t n_features):
    """Return the largest k for which a tree searches a batch in packets."""
    return compute_max_packet_k(n_features)
