# The binding of the local linear fit.
cimport numpy as cnp

from bindings.arrays cimport as_matrix, check_feature_count, get_array_data
from regression.local_linear cimport LinearJob, run_linear_job
from runtime.team cimport Team, create_team


def compute_linear_adjustments(
    rows, queries, factors, prior, cnp.ndarray weights, cnp.ndarray targets, alphas, int threads
):
    """Return the local linear fit's adjustment to each neighbour's target, indexed [alpha][query][neighbour].

    `targets`, and `weights` unless None, have k values per query. `rows` has at least k rows per query.
    """
    cdef LinearJob job
    cdef Team team = create_team(threads)
    job.rows = as_matrix(rows)
    job.queries = as_matrix(queries)
    job.targets = <double*>get_array_data(targets, cnp.NPY_FLOAT64, 2)
    job.k = targets.shape[1]
    job.weights = NULL if weights is None else <double*>get_array_data(weights, cnp.NPY_FLOAT64, 2)
    job.factors = <double*>get_array_data(factors, cnp.NPY_FLOAT64, 1)
    job.prior = <double*>get_array_data(prior, cnp.NPY_FLOAT64, 1)
    job.alphas = <double*>get_array_data(alphas, cnp.NPY_FLOAT64, 1)
    job.n_alphas = len(alphas)
    job.rows_per_query = job.rows.n_rows // job.queries.n_rows if job.queries.n_rows else job.k
    check_feature_count(job.queries.n_features, job.rows.n_features)
    check_feature_count(len(factors), job.rows.n_features)
    check_feature_count(len(prior), job.rows.n_features)
    if targets.shape[0] != job.queries.n_rows or job.k > job.rows_per_query:
        raise ValueError(f"targets must have {job.queries.n_rows} rows and at most {job.rows_per_query} columns")
    if weights is not None and not cnp.PyArray_SAMESHAPE(weights, targets):
        raise ValueError("weights and targets must have the same shape")
    cdef cnp.npy_intp[3] shape = [job.n_alphas, job.queries.n_rows, job.k]
    cdef cnp.ndarray adjustments = cnp.PyArray_EMPTY(3, shape, cnp.NPY_FLOAT64, 0)
    job.adjustments = <double*>cnp.PyArray_DATA(adjustments)
    run_linear_job(&team, &job)
    return adjustments
