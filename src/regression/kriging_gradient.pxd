# The gradient of the Gaussian log loss of a query's residual, as simple kriging predicts it from its neighbours.
#
# Let C be the covariance of the sites and the query, w the weights, v the predictive variance, and s the error over v.
# With the contrast u = (-w, 1) and the dual d = (inverse(C) residuals, 0), the loss's derivative by C[i, j] is
# u[i] * t[j], where t = (1 / v - s * s) / 2 * u - s * d. The chain rule gives the rest.
from libc.string cimport memset

from regression.elimination cimport substitute_back
from regression.kriging cimport (
    KrigingSystem, Neighborhoods, compute_decay, estimate_system_cost, lanes_square, reduce_system,
    system_alloc,
)
from runtime.arena cimport arena_alloc
from runtime.team cimport Team, Worker, team_run, worker_add_work
from simd.vector cimport (
    LANES, count_groups, lanes, lanes_add, lanes_div, lanes_load, lanes_max, lanes_mul, lanes_splat,
    lanes_store, lanes_sub,
)


# Residuals are in units of the square root of the sill, which scales the whole covariance, with the nuggets.
# A gradient has the derivative by the logarithm of each of these, and then by that of each feature's weight.
cdef enum:
    NUGGET, SILL, COVARIANCE_PARAMETERS

cdef enum:
    QUERIES_PER_GRADIENT_TASK = 4


cdef struct GradientJob:
    Neighborhoods neighborhoods
    const double* query_nuggets
    const double* query_residuals
    double* gradients  # [query][COVARIANCE_PARAMETERS + n_features]


cdef inline double sum_lanes(lanes values) noexcept nogil:
    cdef double parts[LANES]
    cdef double total = 0
    cdef Py_ssize_t lane
    lanes_store(parts, values)
    for lane in range(LANES):
        total += parts[lane]
    return total


cdef inline void compute_pair_derivatives(
    KrigingSystem* system, const double* contrast, const double* factor
) noexcept nogil:
    """Overwrite the matrix with -2 times the derivative by each pair's squared distance, and 0 below the diagonal."""
    cdef Py_ssize_t site, block, column
    cdef lanes derivative, distance, decay, slope
    cdef double* row
    for site in range(system.n_sites):
        row = system.matrix + site * system.stride
        for block in range(site // LANES, system.n_sites // LANES + 1):
            column = block * LANES
            derivative = lanes_add(
                lanes_mul(lanes_splat(contrast[site]), lanes_load(factor + column)),
                lanes_mul(lanes_splat(factor[site]), lanes_load(contrast + column)),
            )
            distance = lanes_load(system.distances + site * system.stride + column)
            decay = compute_decay(distance)
            slope = lanes_mul(decay, lanes_square(lanes_square(decay)))
            slope = lanes_div(slope, lanes_max(distance, lanes_splat(1e-100)))
            lanes_store(row + column, lanes_mul(derivative, slope))
        memset(row, 0, (site + 1) * sizeof(double))


cdef inline double compute_weight_derivative(const KrigingSystem* system, Py_ssize_t feature) noexcept nogil:
    cdef const double* coordinates = system.coordinates + feature * system.stride
    cdef lanes total = lanes_splat(0)
    cdef lanes values, squares, block_total
    cdef Py_ssize_t site, block
    for block in range(system.n_sites // LANES + 1):
        values = lanes_load(coordinates + block * LANES)
        block_total = lanes_splat(0)
        for site in range(min(system.n_sites, (block + 1) * LANES)):
            squares = lanes_square(lanes_sub(values, lanes_splat(coordinates[site])))
            squares = lanes_mul(squares, lanes_load(system.matrix + site * system.stride + block * LANES))
            block_total = lanes_add(block_total, squares)
        total = lanes_add(total, block_total)
    return -sum_lanes(total)


cdef inline void compute_gradient(
    KrigingSystem* system, const GradientJob* job, Py_ssize_t query_index, double* factor
) noexcept nogil:
    cdef const Neighborhoods* neighborhoods = &job.neighborhoods
    cdef double* gradient = job.gradients + query_index * (COVARIANCE_PARAMETERS + neighborhoods.n_features)
    cdef double variance = reduce_system(system, neighborhoods, query_index) + job.query_nuggets[query_index]
    cdef Py_ssize_t n_sites = system.n_sites
    cdef Py_ssize_t site, feature
    cdef double* contrast = system.weights
    memset(contrast, 0, system.stride * sizeof(double))
    memset(factor, 0, system.stride * sizeof(double))
    substitute_back(system.matrix, n_sites, system.stride, n_sites, contrast)
    substitute_back(system.matrix, n_sites, system.stride, n_sites + 2, factor)

    cdef double error = job.query_residuals[query_index]
    for site in range(n_sites):
        contrast[site] = -contrast[site]
        error += contrast[site] * system.residuals[site]
    contrast[n_sites] = 1
    cdef double score = error / variance
    for site in range(n_sites + 1):
        factor[site] = 0.5 * (1 / variance - score * score) * contrast[site] - score * factor[site]

    gradient[NUGGET] = factor[n_sites] * job.query_nuggets[query_index]
    for site in range(n_sites):
        gradient[NUGGET] += contrast[site] * factor[site] / system.precisions[site]
    gradient[SILL] = 0.5 * (1 - error * score)
    compute_pair_derivatives(system, contrast, factor)
    for feature in range(neighborhoods.n_features):
        gradient[COVARIANCE_PARAMETERS + feature] = compute_weight_derivative(system, feature)


cdef inline void run_gradient_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const GradientJob* job = <GradientJob*>context
    cdef char* arena = worker.scratch
    cdef KrigingSystem system = system_alloc(&arena, &job.neighborhoods)
    cdef double* factor = <double*>arena_alloc(&arena, system.stride * sizeof(double))
    cdef Py_ssize_t query_index
    cdef Py_ssize_t start = task_index * QUERIES_PER_GRADIENT_TASK
    for query_index in range(start, min(start + QUERIES_PER_GRADIENT_TASK, job.neighborhoods.n_queries)):
        compute_gradient(&system, job, query_index, factor)
        if worker_add_work(worker, 2 * estimate_system_cost(&job.neighborhoods)):
            return


cdef inline int run_gradient_job(Team* team, GradientJob* job) except -1:
    cdef char* scratch_size = NULL
    cdef KrigingSystem system = system_alloc(&scratch_size, &job.neighborhoods)
    arena_alloc(&scratch_size, system.stride * sizeof(double))
    cdef Py_ssize_t task_count = count_groups(QUERIES_PER_GRADIENT_TASK, job.neighborhoods.n_queries)
    return team_run(team, run_gradient_task, job, task_count, <size_t>scratch_size)
