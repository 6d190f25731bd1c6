"""Neighbours as a SciPy matrix of queries by training rows."""

import sys
from typing import TYPE_CHECKING, TypeAlias, get_args

import numpy as np

from knn_native._model.plan import QueryPlan
from knn_native._native import in_default_float_mode
from knn_native._types import ArrayLike, Floats, GraphMode, Integers
from knn_native._validation.parameters import check_choice

if TYPE_CHECKING:
    from scipy.sparse import csr_array, csr_matrix

Graph: TypeAlias = "csr_matrix | csr_array"


def check_graph_mode(mode: GraphMode) -> None:
    check_choice(mode, "mode", get_args(GraphMode))


def _make_sparse_graph(
    mode: GraphMode, distances: Floats, indices: Integers, counts: Integers, n_samples: int
) -> Graph:
    """A `csr_matrix`, or a `csr_array` if scikit-learn's `sparse_interface` setting asks for that."""
    try:
        from scipy.sparse import csr_array, csr_matrix
    except ImportError:
        raise ImportError("neighbour graphs are SciPy matrices: pip install scipy") from None
    settings = sys.modules["sklearn"].get_config() if "sklearn" in sys.modules else {}
    matrix_class = csr_array if settings.get("sparse_interface") == "sparray" else csr_matrix
    values = distances if mode == "distance" else np.ones(len(indices))
    starts = np.append(0, counts.cumsum())
    # Some of SciPy's and scikit-learn's graph routines take only 32-bit indices.
    dtype = np.int32 if len(indices) < 2**31 else np.int64
    return matrix_class((values, indices.astype(dtype), starts.astype(dtype)), shape=(len(counts), n_samples))


@in_default_float_mode
def make_kneighbors_graph(
    plan: QueryPlan, X: ArrayLike, n_neighbors: int | None, mode: GraphMode, where: ArrayLike = None
) -> Graph:
    check_graph_mode(mode)
    distances, indices = map(np.asarray, plan.find_nearest(X, n_neighbors, True, where))  # Dask's results are lazy
    is_neighbor = indices >= 0
    row_count = plan.model.training_set.n_samples
    if is_neighbor.all():
        return _make_sparse_graph(mode, distances.ravel(), indices.ravel(), np.full(*indices.shape), row_count)
    return _make_sparse_graph(mode, distances[is_neighbor], indices[is_neighbor], is_neighbor.sum(axis=1), row_count)


@in_default_float_mode
def make_radius_graph(
    plan: QueryPlan, X: ArrayLike, radius: ArrayLike, mode: GraphMode, where: ArrayLike = None
) -> Graph:
    check_graph_mode(mode)
    plan = plan.with_parameter("radius", radius)
    return _make_sparse_graph(mode, *plan.find_within_radius(X, where), plan.model.training_set.n_samples)
