"""The graph of a table's own rows, in one call."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from knn_native._estimators.graphs import Graph, make_kneighbors_graph, make_radius_graph
from knn_native._estimators.neighbors import NearestNeighbors
from knn_native._estimators.neighbors_base import NeighborsBase
from knn_native._model.config import DEFAULT_K
from knn_native._model.plan import QueryPlan
from knn_native._types import ArrayLike, GraphMode, MetricLike


def _are_equal(first: ArrayLike, second: ArrayLike) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_are_equal(first[key], second[key]) for key in first)
    return np.array_equal(first, second)


def _get_plan_and_queries(
    X: ArrayLike, method: str, mode: GraphMode, include_self: object, n_jobs: int | None, k: int, **metric: ArrayLike
) -> tuple[QueryPlan, ArrayLike]:
    if include_self not in (True, False, "auto"):
        raise ValueError(f"include_self must be True, False or 'auto', not {include_self!r}")
    if isinstance(X, NeighborsBase):
        if not hasattr(X, method):
            raise TypeError(f"X is a {type(X).__name__}, which has no {method}; pass its rows instead")
        for name, value in metric.items():
            if not _are_equal(value, getattr(X, name)):
                raise ValueError(f"{name} is {value!r}, but the fitted estimator has {getattr(X, name)!r}")
        plan = X._get_plan()
    else:
        plan = NearestNeighbors(k, n_jobs=n_jobs, **metric).fit(X)._get_plan()
    includes_self = mode == "connectivity" if include_self == "auto" else include_self
    return plan, plan.model.training_set.get_rows() if includes_self else None


def kneighbors_graph(
    X: ArrayLike,
    n_neighbors: int,
    *,
    mode: GraphMode = "connectivity",
    metric: MetricLike = "minkowski",
    p: float = 2,
    metric_params: Mapping[str, ArrayLike] | None = None,
    include_self: bool | Literal["auto"] = False,
    n_jobs: int | None = None,
) -> Graph:
    """Link each row of X to its nearest rows.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features), or a fitted estimator
    n_neighbors : int
        The number of links from each row.
    mode : "connectivity" or "distance"
        Whether the matrix holds ones or distances.
    metric, p, metric_params, n_jobs
        As for `NearestNeighbors`.
    include_self : bool or "auto"
        Whether a row may be its own neighbour. "auto" means that it may in a connectivity graph.

    Returns
    -------
    graph : SciPy CSR matrix of shape (n_samples, n_samples)

    Examples
    --------
    >>> from knn_native import kneighbors_graph
    >>> kneighbors_graph([[0], [3], [1]], 1).indices.tolist()
    [2, 2, 0]
    """
    options = {"metric": metric, "p": p, "metric_params": metric_params}
    plan, queries = _get_plan_and_queries(X, "kneighbors_graph", mode, include_self, n_jobs, n_neighbors, **options)
    return make_kneighbors_graph(plan, queries, n_neighbors, mode)


def radius_neighbors_graph(
    X: ArrayLike,
    radius: float,
    *,
    mode: GraphMode = "connectivity",
    metric: MetricLike = "minkowski",
    p: float = 2,
    metric_params: Mapping[str, ArrayLike] | None = None,
    include_self: bool | Literal["auto"] = False,
    n_jobs: int | None = None,
) -> Graph:
    """Link each row of X to the rows within a radius of it.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features), or a fitted estimator
    radius : float
        Rows at this distance, or nearer, are linked.
    mode, metric, p, metric_params, include_self, n_jobs
        As for `kneighbors_graph`.

    Returns
    -------
    graph : SciPy CSR matrix of shape (n_samples, n_samples)

    Examples
    --------
    >>> from knn_native import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [3], [1]], 1.5).toarray().tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0], [1.0, 0.0, 0.0]]
    """
    options = {"metric": metric, "p": p, "metric_params": metric_params}
    plan, queries = _get_plan_and_queries(X, "radius_neighbors_graph", mode, include_self, n_jobs, DEFAULT_K, **options)
    return make_radius_graph(plan, queries, radius, mode)
