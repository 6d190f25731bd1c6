# Local linear regression: a weighted ridge fit of each query's neighbours' targets on their offsets from the query.
# A neighbour's adjustment is the change in its target that the slopes predict between the neighbour and the query.
#
# The arithmetic is that of `reference._compute_adjustments`, in the same order. Lanes run across the columns of a
# matrix, so each entry is a separate sequential sum, and has the same bits on every CPU.
from libc.math cimport fabs
from libc.string cimport memcpy

from core.matrix cimport Matrix, matrix_as_doubles
from regression.elimination cimport eliminate_upper, substitute_back
from runtime.arena cimport arena_alloc
from runtime.team cimport Team, Worker, team_run, worker_add_work
from simd.vector cimport (
    LANES, count_groups, lanes, lanes_add, lanes_load, lanes_mul, lanes_splat, lanes_store, lanes_sub,
)


cdef enum:
    GRAM_ROWS = 4  # rows accumulated together to hide the latency of each addition; must divide LANES


cdef struct LinearJob:
    Matrix rows                # `rows_per_query` for each query, of which the first k are used
    Py_ssize_t rows_per_query
    Matrix queries
    Py_ssize_t k
    const double* factors      # the multiplier of each feature's offset
    const double* prior        # the slopes that the ridge shrinks toward
    const double* weights      # [query][neighbour]; NULL for uniform weights
    const double* targets      # [query][neighbour]
    const double* alphas
    Py_ssize_t n_alphas
    double* adjustments        # [alpha][query][neighbour]
    Py_ssize_t queries_per_task


# Every matrix has `stride` columns: the features, then the target, then zeros.
cdef struct LinearFit:
    Py_ssize_t k
    Py_ssize_t n_features
    Py_ssize_t stride
    double* weights   # normalised to sum to 1
    double* offsets   # [neighbour][column]
    double* centred   # `offsets` minus `centre`
    double* weighted  # `centred` times the neighbour's weight
    double* centre
    double* gram      # [feature][column], of which only the upper triangle is used
    double* system    # `gram` plus the ridge, overwritten by the elimination
    double* slopes
    double* query
    double* row


cdef inline double* allocate_doubles(char** arena, Py_ssize_t count) noexcept nogil:
    return <double*>arena_alloc(arena, count * sizeof(double))


cdef inline LinearFit fit_alloc(char** arena, Py_ssize_t k, Py_ssize_t n_features) noexcept nogil:
    cdef LinearFit fit
    fit.k = k
    fit.n_features = n_features
    fit.stride = count_groups(LANES, n_features + 1) * LANES
    fit.weights = allocate_doubles(arena, k)
    fit.offsets = allocate_doubles(arena, k * fit.stride)
    fit.centred = allocate_doubles(arena, k * fit.stride)
    fit.weighted = allocate_doubles(arena, k * fit.stride)
    fit.gram = allocate_doubles(arena, fit.stride * fit.stride)
    fit.system = allocate_doubles(arena, fit.stride * fit.stride)
    fit.centre = allocate_doubles(arena, fit.stride)
    fit.slopes = allocate_doubles(arena, fit.stride)
    fit.query = allocate_doubles(arena, fit.stride)
    fit.row = allocate_doubles(arena, fit.stride)
    return fit


cdef inline void read_neighbors(LinearFit* fit, const LinearJob* job, Py_ssize_t query_index) noexcept nogil:
    cdef Py_ssize_t k = fit.k
    cdef Py_ssize_t n_features = fit.n_features
    cdef Py_ssize_t neighbor, feature
    cdef const double* query = matrix_as_doubles(&job.queries, query_index, fit.query)
    cdef const double* factors = job.factors
    cdef const double* row
    cdef double* offsets
    cdef double total = 0
    for neighbor in range(k):
        fit.weights[neighbor] = 1 if job.weights == NULL else job.weights[query_index * k + neighbor]
        total += fit.weights[neighbor]
    for neighbor in range(k):
        fit.weights[neighbor] /= total
    for neighbor in range(k):
        row = matrix_as_doubles(&job.rows, query_index * job.rows_per_query + neighbor, fit.row)
        offsets = fit.offsets + neighbor * fit.stride
        lanes_store(offsets + fit.stride - LANES, lanes_splat(0))
        for feature in range(n_features):
            offsets[feature] = (row[feature] - query[feature]) * factors[feature]
        offsets[n_features] = job.targets[query_index * k + neighbor]


cdef inline void center_neighbors(LinearFit* fit) noexcept nogil:
    cdef Py_ssize_t k = fit.k
    cdef Py_ssize_t stride = fit.stride
    cdef Py_ssize_t block, neighbor, index
    cdef lanes centre, centred
    for block in range(stride // LANES):
        centre = lanes_splat(0)
        for neighbor in range(k):
            index = neighbor * stride + block * LANES
            centre = lanes_add(centre, lanes_mul(lanes_splat(fit.weights[neighbor]), lanes_load(fit.offsets + index)))
        lanes_store(fit.centre + block * LANES, centre)
        for neighbor in range(k):
            index = neighbor * stride + block * LANES
            centred = lanes_sub(lanes_load(fit.offsets + index), centre)
            lanes_store(fit.centred + index, centred)
            lanes_store(fit.weighted + index, lanes_mul(lanes_splat(fit.weights[neighbor]), centred))


cdef inline void sum_gram(LinearFit* fit) noexcept nogil:
    cdef Py_ssize_t k = fit.k
    cdef Py_ssize_t stride = fit.stride
    cdef Py_ssize_t group, first_row, block, neighbor, row
    cdef lanes totals[GRAM_ROWS]
    cdef lanes centred
    cdef const double* weighted
    for group in range(count_groups(GRAM_ROWS, fit.n_features)):
        first_row = group * GRAM_ROWS
        for block in range(first_row // LANES, stride // LANES):
            for row in range(GRAM_ROWS):
                totals[row] = lanes_splat(0)
            for neighbor in range(k):
                centred = lanes_load(fit.centred + neighbor * stride + block * LANES)
                weighted = fit.weighted + neighbor * stride
                for row in range(GRAM_ROWS):
                    totals[row] = lanes_add(totals[row], lanes_mul(lanes_splat(weighted[first_row + row]), centred))
            for row in range(GRAM_ROWS):
                lanes_store(fit.gram + (first_row + row) * stride + block * LANES, totals[row])


cdef inline double compute_ridge(const LinearFit* fit, double alpha) noexcept nogil:
    """Return the ridge penalty, which grows with the mean square offset and with the sum of the squared weights."""
    cdef double sum_of_squares = 0
    cdef double n_varying = 0
    cdef double concentration = 0
    cdef double mean_square
    cdef Py_ssize_t index
    for index in range(fit.n_features):
        mean_square = fit.gram[index * fit.stride + index] + fit.centre[index] * fit.centre[index]
        sum_of_squares = sum_of_squares + mean_square
        n_varying = n_varying + (mean_square > 0)
    for index in range(fit.k):
        concentration += fit.weights[index] * fit.weights[index]
    return (alpha / max(n_varying, 1.0) + concentration * concentration) * sum_of_squares


cdef inline void solve_slopes(LinearFit* fit, double ridge, const double* prior) noexcept nogil:
    cdef Py_ssize_t n_features = fit.n_features
    cdef Py_ssize_t stride = fit.stride
    cdef Py_ssize_t row, index
    for row in range(n_features):
        index = row * stride + row // LANES * LANES
        memcpy(fit.system + index, fit.gram + index, ((row + 1) * stride - index) * sizeof(double))
        fit.system[row * stride + row] += ridge
        fit.system[row * stride + n_features] += ridge * prior[row]
    eliminate_upper(fit.system, n_features, stride)
    substitute_back(fit.system, n_features, stride, n_features, fit.slopes)


cdef inline bint write_adjustments(const LinearFit* fit, double* adjustments) noexcept nogil:
    """Write the k `adjustments`. Return False if any is NaN or exceeds 1e150 in magnitude."""
    cdef Py_ssize_t neighbor, feature
    cdef bint in_range = True
    cdef double total
    for neighbor in range(fit.k):
        total = 0
        for feature in range(fit.n_features):
            total += fit.slopes[feature] * fit.offsets[neighbor * fit.stride + feature]
        adjustments[neighbor] = 0 - total
        in_range &= fabs(total) <= 1e150
    return in_range


cdef inline double estimate_query_cost(const LinearJob* job) noexcept nogil:
    """Return the approximate cost of one query, in cycles."""
    cdef double width = job.queries.n_features + 8
    return job.k * width * (width / 10 + 2 + job.n_alphas) + job.n_alphas * width * width * width / 12


cdef inline void run_linear_task(void* context, Py_ssize_t task_index, Worker* worker) noexcept nogil:
    cdef const LinearJob* job = <LinearJob*>context
    cdef char* arena = worker.scratch
    cdef LinearFit fit = fit_alloc(&arena, job.k, job.queries.n_features)
    cdef Py_ssize_t query_index, alpha_index, neighbor
    cdef double* adjustments
    cdef double ridge
    cdef Py_ssize_t start = task_index * job.queries_per_task
    for query_index in range(start, min(start + job.queries_per_task, job.queries.n_rows)):
        read_neighbors(&fit, job, query_index)
        center_neighbors(&fit)
        sum_gram(&fit)
        for alpha_index in range(job.n_alphas):
            adjustments = job.adjustments + (alpha_index * job.queries.n_rows + query_index) * job.k
            ridge = compute_ridge(&fit, job.alphas[alpha_index])
            if 1e-300 < ridge < 1e300:
                solve_slopes(&fit, ridge, job.prior)
                if write_adjustments(&fit, adjustments):
                    continue
            for neighbor in range(job.k):
                adjustments[neighbor] = 0
        if worker_add_work(worker, estimate_query_cost(job)):
            return


cdef inline int run_linear_job(Team* team, LinearJob* job) except -1:
    cdef char* scratch_size = NULL
    fit_alloc(&scratch_size, job.k, job.queries.n_features)
    job.queries_per_task = min(16, 1 + job.queries.n_rows // (8 * team.threads))
    cdef Py_ssize_t task_count = count_groups(job.queries_per_task, job.queries.n_rows)
    return team_run(team, run_linear_task, job, task_count, <size_t>scratch_size)
