# Kriging: the weights that best predict a query's residual from its neighbours'. The covariance of two residuals at the
# distance d is 1 / (1 + d / 4) ** 4, and each has its own noise, the nugget, besides.
#
# Neighbours with equal features are merged into one site, whose precision is the sum of theirs. That gives the same
# weights, and keeps the system small and well conditioned however many rows tie.
# The arithmetic is that of `reference._compute_kriging_weights`, in the same order.
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from regression.elimination cimport compute_quadratic_form, eliminate_upper, substitute_back
from runtime.arena cimport arena_alloc
from runtime.team cimport Team, Worker, team_run, worker_add_work
from simd.vector cimport (
    LANES, count_groups, lanes, lanes_add, lanes_div, lanes_load, lanes_mul, lanes_splat, lanes_sqrt, lanes_store,
    lanes_sub,
)


cdef enum:
    MAX_SITES = 96     # further neighbours are merged into the last site
    DISTANCE_ROWS = 4  # rows accumulated together to hide the latency of each addition; must divide LANES


cdef struct Neighborhoods:
    const double* rows
    const double* queries
    Py_ssize_t n_queries
    Py_ssize_t n_features
    Py_ssize_t k
    const int64_t* indices   # [query][neighbour], into `rows`; -1 pads
    const double* rdist      # [query][neighbour], ascending; used only to find equal rows
    const double* nuggets    # [query][neighbour]: the variance of each neighbour's own noise
    const double* residuals  # [query][neighbour]


# The matrices have `stride` columns: the sites, the query, a column of ones, the residuals, and padding.
cdef struct KrigingSystem:
    Py_ssize_t n_sites
    Py_ssize_t stride
    double* coordinates     # [feature][column]
    double* distances       # [site][column]; only the upper triangle of each matrix is used
    double* covariances
    double* matrix          # the covariances of the active sites, overwritten by the elimination
    double* precisions      # of each site
    double* residuals       # each site's precision-weighted mean
    double* weights         # of each site
    double* solution        # of each active site
    int64_t* active_sites
    int64_t* first_members  # each site's first neighbour
    int64_t* sites          # of each neighbour


cdef inline Py_ssize_t compute_stride(Py_ssize_t n_sites) noexcept nogil:
    return count_groups(LANES, n_sites + 3) * LANES


cdef inline KrigingSystem system_alloc(char** arena, const Neighborhoods* neighborhoods) noexcept nogil:
    cdef KrigingSystem system
    cdef Py_ssize_t max_stride = compute_stride(min(neighborhoods.k, <Py_ssize_t>MAX_SITES))
    cdef size_t row_bytes = max_stride * sizeof(double)
    system.n_sites = 0
    system.stride = max_stride
    system.coordinates = <double*>arena_alloc(arena, neighborhoods.n_features * row_bytes)
    system.distances = <double*>arena_alloc(arena, max_stride * row_bytes)
    system.covariances = <double*>arena_alloc(arena, max_stride * row_bytes)
    system.matrix = <double*>arena_alloc(arena, max_stride * row_bytes)
    system.precisions = <double*>arena_alloc(arena, row_bytes)
    system.residuals = <double*>arena_alloc(arena, row_bytes)
    system.weights = <double*>arena_alloc(arena, row_bytes)
    system.solution = <double*>arena_alloc(arena, row_bytes)
    system.active_sites = <int64_t*>arena_alloc(arena, row_bytes)
    system.first_members = <int64_t*>arena_alloc(arena, row_bytes)
    system.sites = <int64_t*>arena_alloc(arena, neighborhoods.k * sizeof(int64_t))
    return system


cdef inline const double* get_neighbor_row(const Neighborhoods* neighborhoods, Py_ssize_t position) noexcept nogil:
    return neighborhoods.rows + neighborhoods.indices[position] * neighborhoods.n_features


cdef inline Py_ssize_t find_site(
    const KrigingSystem* system, const Neighborhoods* neighborhoods, Py_ssize_t position
) noexcept nogil:
    """Return the site of the neighbour at `position`, which is `n_sites` if it needs a new one."""
    cdef const double* row = get_neighbor_row(neighborhoods, position)
    cdef const double* site_row
    cdef Py_ssize_t site, feature
    for site in range(system.n_sites - 1, -1, -1):
        if neighborhoods.rdist[system.first_members[site]] != neighborhoods.rdist[position]:
            break
        site_row = get_neighbor_row(neighborhoods, system.first_members[site])
        for feature in range(neighborhoods.n_features):
            if site_row[feature] != row[feature]:
                break
        else:
            return site
    return min(system.n_sites, <Py_ssize_t>MAX_SITES - 1)


cdef inline void merge_sites(
    KrigingSystem* system, const Neighborhoods* neighborhoods, Py_ssize_t query_index
) noexcept nogil:
    cdef Py_ssize_t neighbor, position, site
    cdef double precision
    system.n_sites = 0
    for neighbor in range(neighborhoods.k):
        position = query_index * neighborhoods.k + neighbor
        if neighborhoods.indices[position] < 0:
            system.sites[neighbor] = -1
            continue
        site = find_site(system, neighborhoods, position)
        if site == system.n_sites:
            system.n_sites += 1
            system.first_members[site] = position
            system.precisions[site] = 0
            system.residuals[site] = 0
        system.sites[neighbor] = site
        precision = 1 / neighborhoods.nuggets[position]
        system.precisions[site] += precision
        system.residuals[site] += precision * neighborhoods.residuals[position]
    for site in range(system.n_sites):
        system.residuals[site] /= system.precisions[site]
    system.stride = compute_stride(system.n_sites)


cdef inline void read_coordinates(
    KrigingSystem* system, const Neighborhoods* neighborhoods, Py_ssize_t query_index
) noexcept nogil:
    cdef Py_ssize_t n_features = neighborhoods.n_features
    cdef Py_ssize_t stride = system.stride
    cdef Py_ssize_t site, feature
    cdef const double* row
    cdef double* coordinates = system.coordinates
    memset(coordinates, 0, n_features * stride * sizeof(double))
    for site in range(system.n_sites + 1):
        if site < system.n_sites:
            row = get_neighbor_row(neighborhoods, system.first_members[site])
        else:
            row = neighborhoods.queries + query_index * n_features
        for feature in range(n_features):
            coordinates[feature * stride + site] = row[feature]


cdef inline void sum_distances(KrigingSystem* system, Py_ssize_t n_features) noexcept nogil:
    cdef Py_ssize_t stride = system.stride
    cdef Py_ssize_t group, first_row, block, feature, row
    cdef lanes totals[DISTANCE_ROWS]
    cdef lanes values, difference
    cdef const double* coordinates
    for group in range(count_groups(DISTANCE_ROWS, system.n_sites)):
        first_row = group * DISTANCE_ROWS
        for block in range(first_row // LANES, system.n_sites // LANES + 1):
            for row in range(DISTANCE_ROWS):
                totals[row] = lanes_splat(0)
            for feature in range(n_features):
                coordinates = system.coordinates + feature * stride
                values = lanes_load(coordinates + block * LANES)
                for row in range(DISTANCE_ROWS):
                    difference = lanes_sub(values, lanes_splat(coordinates[first_row + row]))
                    totals[row] = lanes_add(totals[row], lanes_mul(difference, difference))
            for row in range(DISTANCE_ROWS):
                lanes_store(system.distances + (first_row + row) * stride + block * LANES, lanes_sqrt(totals[row]))


cdef inline lanes lanes_square(lanes values) noexcept nogil:
    return lanes_mul(values, values)


cdef inline lanes compute_decay(lanes distances) noexcept nogil:
    """Return the fourth root of the covariance."""
    return lanes_div(lanes_splat(1), lanes_add(lanes_splat(1), lanes_mul(lanes_splat(0.25), distances)))


cdef inline void fill_covariances(KrigingSystem* system) noexcept nogil:
    cdef Py_ssize_t n_sites = system.n_sites
    cdef Py_ssize_t stride = system.stride
    cdef Py_ssize_t site, block
    cdef lanes decay
    cdef double* row
    memset(system.covariances, 0, n_sites * stride * sizeof(double))
    for site in range(n_sites):
        row = system.covariances + site * stride
        for block in range(site // LANES, n_sites // LANES + 1):
            decay = compute_decay(lanes_load(system.distances + site * stride + block * LANES))
            lanes_store(row + block * LANES, lanes_square(lanes_square(decay)))
        row[site] = 1 + 1e-7 + 1 / system.precisions[site]  # the 1e-7 keeps it positive definite despite rounding
        row[n_sites + 1] = 1
        row[n_sites + 2] = system.residuals[site]


cdef inline double compute_simple_variance(const double* matrix, Py_ssize_t size, Py_ssize_t stride) noexcept nogil:
    """Return the variance of simple kriging, without the query's own noise."""
    return max(1 - compute_quadratic_form(matrix, size, stride, size, size), 0.0)


cdef inline double reduce_system(
    KrigingSystem* system, const Neighborhoods* neighborhoods, Py_ssize_t query_index
) noexcept nogil:
    """Build and eliminate a query's system, and return `compute_simple_variance`."""
    merge_sites(system, neighborhoods, query_index)
    read_coordinates(system, neighborhoods, query_index)
    sum_distances(system, neighborhoods.n_features)
    fill_covariances(system)
    memcpy(system.matrix, system.covariances, system.n_sites * system.stride * sizeof(double))
    eliminate_upper(system.matrix, system.n_sites, system.stride)
    return compute_simple_variance(system.matrix, system.n_sites, system.stride)


cdef inline double solve_ordinary(double* matrix, Py_ssize_t size, Py_ssize_t stride, double* weights) noexcept nogil:
    """Solve a reduced system for the best weights that sum to 1, as in ordinary kriging. Return their variance."""
    cdef double variance = compute_simple_variance(matrix, size, stride)
    cdef double deficit = 1 - compute_quadratic_form(matrix, size, stride, size + 1, size)
    cdef double multiplier = deficit / compute_quadratic_form(matrix, size, stride, size + 1, size + 1)
    cdef Py_ssize_t row
    for row in range(size):
        matrix[row * stride + size] += multiplier * matrix[row * stride + size + 1]
    substitute_back(matrix, size, stride, size, weights)
    return variance + multiplier * deficit


cdef inline void select_active_sites(KrigingSystem* system, Py_ssize_t size, Py_ssize_t stride) noexcept nogil:
    """Copy the covariances of the first `size` active sites to the matrix."""
    cdef Py_ssize_t row, column
    cdef const double* source
    cdef double* target
    memset(system.matrix, 0, size * stride * sizeof(double))
    for row in range(size):
        source = system.covariances + system.active_sites[row] * system.stride
        target = system.matrix + row * stride
        for column in range(row, size):
            target[column] = source[system.active_sites[column]]
        target[size] = source[system.n_sites]
        target[size + 1] = 1


cdef inline double solve_convex_weights(KrigingSystem* system) noexcept nogil:
    """Drop the sites with negative weights and solve again, until there are none. Return the variance.

    The weights sum to 1, so at least one site remains.
    """
    cdef Py_ssize_t size = system.n_sites
    cdef Py_ssize_t stride = system.stride
    cdef Py_ssize_t site, position, kept_count
    cdef double variance
    for site in range(size):
        system.active_sites[site] = site
        system.weights[site] = 0
    while True:
        variance = solve_ordinary(system.matrix, size, stride, system.solution)
        kept_count = 0
        for position in range(size):
            system.active_sites[kept_count] = system.active_sites[position]
            kept_count += not system.solution[position] < 0
        if kept_count == size:
            break
        size = kept_count
        stride = compute_stride(size)
        select_active_sites(system, size, stride)
        eliminate_upper(system.matrix, size, stride)
    for position in range(size):
        system.weights[system.active_sites[position]] = system.solution[position]
    return variance


cdef struct KrigingJob:
    Neighborhoods neighborhoods
    bint is_convex       # the weights are non-negative and sum to 1; otherwise the residuals' mean is taken to be 0
    double* weights      # [query][neighbour]
    double* statistics   # [query]: the variance, the residuals' squared Mahalanobis norm, and the number of sites
    Py_ssize_t queries_per_task


cdef inline double estimate_system_cost(const Neighborhoods* neighborhoods) noexcept nogil:
    """Return the approximate cost of one query, in cycles."""
    cdef double width = min(neighborhoods.k, <Py_ssize_t>MAX_SITES) + 8
    return width * width * (4 + neighborhoods.n_features / 8.0 + width / 16) + 20 * neighborhoods.k


cdef inline void run_kriging_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const KrigingJob* job = <KrigingJob*>context
    cdef const Neighborhoods* neighborhoods = &job.neighborhoods
    cdef char* arena = worker.scratch
    cdef KrigingSystem system = system_alloc(&arena, neighborhoods)
    cdef Py_ssize_t query_index, neighbor, position, site, n_sites
    cdef Py_ssize_t start = task_index * job.queries_per_task
    cdef double* statistics
    for query_index in range(start, min(start + job.queries_per_task, neighborhoods.n_queries)):
        statistics = job.statistics + 3 * query_index
        statistics[0] = reduce_system(&system, neighborhoods, query_index)
        n_sites = system.n_sites
        statistics[1] = compute_quadratic_form(system.matrix, n_sites, system.stride, n_sites + 2, n_sites + 2)
        statistics[2] = n_sites
        if job.is_convex and n_sites:
            statistics[0] = solve_convex_weights(&system)
        else:
            substitute_back(system.matrix, n_sites, system.stride, n_sites, system.weights)
        for neighbor in range(neighborhoods.k):
            position = query_index * neighborhoods.k + neighbor
            site = system.sites[neighbor]
            if site < 0:
                job.weights[position] = 0
            else:
                job.weights[position] = system.weights[site] / neighborhoods.nuggets[position] / system.precisions[site]
        if worker_add_work(worker, estimate_system_cost(neighborhoods)):
            return


cdef inline int run_kriging_job(Team* team, KrigingJob* job) except -1:
    cdef char* scratch_size = NULL
    system_alloc(&scratch_size, &job.neighborhoods)
    job.queries_per_task = min(16, 1 + job.neighborhoods.n_queries // (8 * team.threads))
    cdef Py_ssize_t task_count = count_groups(job.queries_per_task, job.neighborhoods.n_queries)
    return team_run(team, run_kriging_task, job, task_count, <size_t>scratch_size)
