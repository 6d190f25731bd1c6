"""The peer libraries. Each uses all cores for a batch, and one thread for one row where that is faster."""

import copy
import logging
import os
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import faiss
import napf
import numpy as np
import pykdtree.kdtree
import scipy.spatial
import sklearn.neighbors

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
Search = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]  # (queries, k) -> (distances, indices)


class FittedModel(NamedTuple):
    call: Callable[[np.ndarray], Any]  # the timed function
    indices: Callable[[np.ndarray], np.ndarray] | None = None


def get_thread_count(queries: np.ndarray) -> int:
    return 1 if len(queries) == 1 else CORE_COUNT


def build_scipy_tree(X: np.ndarray, p: float = 2) -> Search:
    tree = scipy.spatial.cKDTree(X)
    return lambda queries, k: tree.query(queries, k, p=p, workers=get_thread_count(queries))


def build_pykdtree(X: np.ndarray) -> Search:
    tree = pykdtree.kdtree.KDTree(X)
    return lambda queries, k: tree.query(queries, k, sqr_dists=True)


def build_napf_tree(X: np.ndarray, p: int = 2) -> Search:
    if X.dtype.kind != "f":  # napf does not support uint8
        search = build_napf_tree(X.astype(np.float32), p)
        return lambda queries, k: search(queries.astype(np.float32), k)
    tree = napf.KDT(X, metric=p, nthread=CORE_COUNT)
    return lambda queries, k: tree.knn_search(queries, k, get_thread_count(queries))


def build_faiss_index(X: np.ndarray, metric: int = faiss.METRIC_L2, p: float = 0) -> Search:
    index = faiss.IndexFlatL2(X.shape[1]) if metric == faiss.METRIC_L2 else faiss.IndexFlat(X.shape[1], metric)
    index.metric_arg = p
    index.add(X)
    return index.search


def list_search_builders(feature_count: int) -> dict[str, Callable[[np.ndarray], Search]]:
    builders = {"SciPy": build_scipy_tree, "napf": build_napf_tree, "faiss": build_faiss_index}
    if feature_count < 127:  # pykdtree's limit on the number of dimensions
        builders["pykdtree"] = build_pykdtree
    return builders


def fit_mean_regressor(build: Callable[[np.ndarray], Search], X: np.ndarray, y: np.ndarray, k: int) -> FittedModel:
    search = build(X)

    def find_indices(queries: np.ndarray) -> np.ndarray:
        indices = search(queries, k)[1]
        return indices if indices.ndim == 2 else indices[:, None]

    return FittedModel(lambda queries: y[find_indices(queries)].mean(axis=1), find_indices)


def fit_estimator(make_estimator: Callable[..., Any], method: str, X: np.ndarray, y: np.ndarray, k: int) -> FittedModel:
    model = make_estimator(n_neighbors=k, n_jobs=CORE_COUNT).fit(X, y)
    single_threaded = model
    if type(model).__module__.startswith("sklearn."):
        single_threaded = copy.copy(model)
        single_threaded.n_jobs = 1
    return FittedModel(
        lambda queries: getattr(single_threaded if len(queries) == 1 else model, method)(queries),
        lambda queries: model.kneighbors(queries, return_distance=False),
    )


def list_estimators(
    name: str, method: str = "predict", algorithms: tuple[str, ...] = ("kd_tree", "brute"), **parameters: Any
) -> dict[str, Callable[..., FittedModel]]:
    libraries = {"scikit-learn": sklearn.neighbors}
    if find_spec("sklearnex"):
        import sklearnex.neighbors

        logging.getLogger("sklearnex").setLevel(logging.ERROR)
        libraries["intelex"] = sklearnex.neighbors
    return {
        f"{library} {algorithm}": partial(
            fit_estimator, partial(getattr(module, name), algorithm=algorithm, **parameters), method
        )
        for library, module in libraries.items()
        for algorithm in algorithms
    }


def build_estimator_search(fit: Callable[..., FittedModel], X: np.ndarray) -> Search:
    """Return a search that fits one estimator for each k, lazily, because `n_neighbors` is fixed at fit time."""
    get_model = cache(partial(fit, X, None))
    return lambda queries, k: get_model(k).call(queries)


def list_searches_by_algorithm(
    feature_count: int, algorithms: tuple[str, ...]
) -> dict[str, Callable[[np.ndarray], Search]]:
    """Return the peers, including estimators, whose algorithm ("kd_tree" or "brute") is in `algorithms`."""
    search_builders = {
        name: build
        for name, build in list_search_builders(feature_count).items()
        if ("brute" if build is build_faiss_index else "kd_tree") in algorithms
    }
    fit_functions = list_estimators("NearestNeighbors", "kneighbors", algorithms)
    return search_builders | {name: partial(build_estimator_search, fit) for name, fit in fit_functions.items()}


def list_regressors(feature_count: int) -> dict[str, Callable[..., FittedModel]]:
    return list_estimators("KNeighborsRegressor") | {
        name: partial(fit_mean_regressor, build) for name, build in list_search_builders(feature_count).items()
    }
