# The bindings of kriging, and of the gradient that its parameters are learned by.
cimport numpy as cnp
from libc.stdint cimport int64_t

from bindings.arrays cimport (
    check_feature_count, check_padded_indices, get_array_data, get_table_data, get_vector_data, new_table,
)
from regression.kriging cimport KrigingJob, Neighborhoods, run_kriging_job
from regression.kriging_gradient cimport COVARIANCE_PARAMETERS, GradientJob, run_gradient_job
from runtime.team cimport Team, create_team


cdef Neighborhoods as_neighborhoods(
    cnp.ndarray rows, cnp.ndarray queries, cnp.ndarray indices, rdist, nuggets, residuals
) except *:
    cdef Neighborhoods view
    view.rows = <double*>get_array_data(rows, cnp.NPY_FLOAT64, 2)
    view.queries = <double*>get_array_data(queries, cnp.NPY_FLOAT64, 2)
    view.n_queries = queries.shape[0]
    view.n_features = queries.shape[1]
    check_feature_count(view.n_features, rows.shape[1])
    check_padded_indices(indices, rows.shape[0])
    view.k = indices.shape[1]
    view.indices = <int64_t*>get_table_data(indices, cnp.NPY_INT64, view.n_queries, view.k, "indices")
    view.rdist = <double*>get_table_data(rdist, cnp.NPY_FLOAT64, view.n_queries, view.k, "rdist")
    view.nuggets = <double*>get_table_data(nuggets, cnp.NPY_FLOAT64, view.n_queries, view.k, "nuggets")
    view.residuals = <double*>get_table_data(residuals, cnp.NPY_FLOAT64, view.n_queries, view.k, "residuals")
    return view


def solve_kriging(rows, queries, indices, rdist, nuggets, residuals, bint is_convex, int threads):
    """Return each neighbour's weight; and each query's variance, squared norm of residuals, and number of sites."""
    cdef KrigingJob job
    cdef Team team = create_team(threads)
    job.neighborhoods = as_neighborhoods(rows, queries, indices, rdist, nuggets, residuals)
    job.is_convex = is_convex
    cdef cnp.ndarray weights = new_table(job.neighborhoods.n_queries, job.neighborhoods.k, cnp.NPY_FLOAT64)
    cdef cnp.ndarray statistics = new_table(job.neighborhoods.n_queries, 3, cnp.NPY_FLOAT64)
    job.weights = <double*>cnp.PyArray_DATA(weights)
    job.statistics = <double*>cnp.PyArray_DATA(statistics)
    run_kriging_job(&team, &job)
    return weights, statistics


def compute_kriging_gradients(
    rows, queries, indices, rdist, nuggets, residuals, query_nuggets not None, query_residuals not None,
    int threads,
):
    """Return each query's gradient by the logarithms of the nuggets, the sill and the feature weights."""
    cdef GradientJob job
    cdef Team team = create_team(threads)
    job.neighborhoods = as_neighborhoods(rows, queries, indices, rdist, nuggets, residuals)
    cdef Py_ssize_t query_count = job.neighborhoods.n_queries
    job.query_nuggets = <double*>get_vector_data(query_nuggets, cnp.NPY_FLOAT64, query_count, "query_nuggets")
    job.query_residuals = <double*>get_vector_data(query_residuals, cnp.NPY_FLOAT64, query_count, "query_residuals")
    cdef cnp.ndarray gradients = new_table(
        query_count, COVARIANCE_PARAMETERS + job.neighborhoods.n_features, cnp.NPY_FLOAT64
    )
    job.gradients = <double*>cnp.PyArray_DATA(gradients)
    run_gradient_job(&team, &job)
    return gradients
