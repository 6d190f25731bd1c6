"""Times `fit` plus one query call for the other sklearn.neighbors estimators, and the metrics not in features.py."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import faiss
import numpy as np
import scipy.sparse
import sklearn.impute
import sklearn.neighbors
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

import knn_native

from . import report
from .timing import KNN_NATIVE, compare_calls, log_progress, track_progress

K = 10
SHAPES = {"small": (2000, 6, 500), "long": (50_000, 4, 5000), "wide": (20_000, 64, 500)}
Calls = dict[str, Callable[[], object]]


class Dataset(NamedTuple):
    X: np.ndarray
    queries: np.ndarray
    radius: float  # the median distance to the 30th neighbour


def with_missing_values(rows: np.ndarray) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(rows.shape) < 0.1, np.nan, rows)


def make_library_calls(fit_and_query: Callable[..., object], algorithms: tuple[str, ...] = ("auto", "brute")) -> Calls:
    """Bind `fit_and_query` to knn_native, and to scikit-learn with all cores for each of `algorithms`."""
    peer_calls = {
        f"scikit-learn {algorithm}": partial(fit_and_query, sklearn.neighbors, algorithm=algorithm, n_jobs=-1)
        for algorithm in algorithms
    }
    return {KNN_NATIVE: partial(fit_and_query, knn_native)} | peer_calls


def make_search_calls(X: np.ndarray, queries: np.ndarray, algorithms: tuple[str, ...], **metric: object) -> Calls:
    def fit_and_query(library: ModuleType, **options: object) -> object:
        return library.NearestNeighbors(n_neighbors=K, **metric, **options).fit(X).kneighbors(queries)

    return make_library_calls(fit_and_query, algorithms)


def make_faiss_calls(X: np.ndarray, queries: np.ndarray, metric: int, metric_arg: float = 0) -> Calls:
    def fit_and_query() -> object:
        index = faiss.IndexFlat(X.shape[1], metric)
        index.metric_arg = metric_arg
        index.add(X.astype(np.float32))
        return index.search(queries.astype(np.float32), K)

    return {"faiss": fit_and_query}


def make_quotient_metric_calls(name: str, metric: int, dataset: Dataset) -> Calls:
    X, queries = np.abs(dataset.X), np.abs(dataset.queries)
    return make_search_calls(X, queries, ("ball_tree", "brute"), metric=name) | make_faiss_calls(X, queries, metric)


def make_boolean_metric_calls(name: str, dataset: Dataset) -> Calls:
    """Return calls on boolean rows with 16 bits for each feature of `dataset`, each set with probability 0.2."""
    rng = np.random.default_rng(0)
    X, queries = (rng.random((len(rows), 16 * rows.shape[1])) < 0.2 for rows in (dataset.X, dataset.queries[:500]))
    calls = make_search_calls(X, queries, ("brute",), metric=name)
    if name == "jaccard":
        calls |= make_faiss_calls(X, queries, faiss.METRIC_Jaccard)
    return calls


def make_fractional_p_calls(p: float, dataset: Dataset) -> Calls:
    X, queries = dataset.X, dataset.queries[:500]
    return make_search_calls(X, queries, ("brute",), p=p) | make_faiss_calls(X, queries, faiss.METRIC_Lp, p)


def make_nan_euclidean_calls(dataset: Dataset) -> Calls:
    X, queries = with_missing_values(dataset.X), with_missing_values(dataset.queries[:500])
    calls = make_search_calls(X, queries, ("brute",), metric="nan_euclidean")
    return calls | make_faiss_calls(X, queries, faiss.METRIC_NaNEuclidean)


def make_precomputed_calls(dataset: Dataset) -> Calls:
    X = dataset.X[:4000]
    return make_search_calls(cdist(X, X), cdist(dataset.queries, X), ("brute",), metric="precomputed")


def make_sparse_calls(metric: str, dataset: Dataset) -> Calls:
    """Return calls on sparse rows with 2,000 columns and an average of 20 stored values."""
    X = scipy.sparse.random(len(dataset.X) + 500, 2000, 0.01, "csr", random_state=np.random.default_rng(0))
    return make_search_calls(X[500:], X[:500], ("brute",), metric=metric)


def make_radius_predictor_calls(name: str, dataset: Dataset) -> Calls:
    y = (dataset.X[:, 0] > 0).astype(int)
    parameters = {"outlier_label": 0} if "Classifier" in name else {}

    def fit_and_query(library: ModuleType, **options: object) -> object:
        return (
            getattr(library, name)(dataset.radius, **parameters, **options).fit(dataset.X, y).predict(dataset.queries)
        )

    return make_library_calls(fit_and_query)


def make_transformer_calls(name: str, dataset: Dataset) -> Calls:
    parameters = {"radius": dataset.radius} if "Radius" in name else {"n_neighbors": K}
    return make_library_calls(
        lambda library, **options: (
            getattr(library, name)(**parameters, **options).fit(dataset.X).transform(dataset.queries)
        )
    )


def make_outlier_calls(dataset: Dataset) -> Calls:
    return make_library_calls(
        lambda library, **options: library.LocalOutlierFactor(**options).fit_predict(dataset.X), ("auto",)
    )


def make_imputer_calls(dataset: Dataset) -> Calls:
    X = with_missing_values(dataset.X)
    return {
        name: lambda library=library: library.KNNImputer().fit(X).transform(X[:2000])
        for name, library in ((KNN_NATIVE, knn_native), ("scikit-learn", sklearn.impute))
    }


def make_tree_calls(dataset: Dataset) -> Calls:
    calls = {KNN_NATIVE: lambda: knn_native.KDTree(dataset.X).query(dataset.queries, K)}
    calls["scikit-learn"] = lambda: sklearn.neighbors.KDTree(dataset.X).query(dataset.queries, K)
    calls["SciPy"] = lambda: cKDTree(dataset.X).query(dataset.queries, K, workers=-1)
    return calls


CASES: dict[str, Callable[[Dataset], Calls]] = {
    "RadiusNeighborsRegressor": partial(make_radius_predictor_calls, "RadiusNeighborsRegressor"),
    "RadiusNeighborsClassifier": partial(make_radius_predictor_calls, "RadiusNeighborsClassifier"),
    "KNeighborsTransformer": partial(make_transformer_calls, "KNeighborsTransformer"),
    "RadiusNeighborsTransformer": partial(make_transformer_calls, "RadiusNeighborsTransformer"),
    "LocalOutlierFactor": make_outlier_calls,
    "KNNImputer": make_imputer_calls,
    "KDTree": make_tree_calls,
    "canberra": partial(make_quotient_metric_calls, "canberra", faiss.METRIC_Canberra),
    "braycurtis": partial(make_quotient_metric_calls, "braycurtis", faiss.METRIC_BrayCurtis),
    "jaccard": partial(make_boolean_metric_calls, "jaccard"),
    "dice": partial(make_boolean_metric_calls, "dice"),
    "minkowski, p=0.5": partial(make_fractional_p_calls, 0.5),
    "minkowski, p=0.3": partial(make_fractional_p_calls, 0.3),
    "nan_euclidean": make_nan_euclidean_calls,
    "precomputed": make_precomputed_calls,
    "sparse euclidean": partial(make_sparse_calls, "euclidean"),
    "sparse manhattan": partial(make_sparse_calls, "manhattan"),
}


def make_dataset(n_samples: int, n_features: int, n_queries: int) -> Dataset:
    rows = np.random.default_rng(0).normal(size=(n_samples + n_queries, n_features))
    X, queries = rows[n_queries:], rows[:n_queries]
    distances, _ = knn_native.NearestNeighbors(30).fit(X).kneighbors(queries)
    return Dataset(X, queries, radius=float(np.median(distances[:, -1])))


def run_suite(options: Namespace) -> str:
    warnings.simplefilter("ignore")  # empty neighbourhoods and scikit-learn's p < 1 both emit warnings
    shapes = {"small": SHAPES["small"]} if options.quick else SHAPES
    datasets = [make_dataset(*shape) for shape in shapes.values()]
    rows = []
    for name in track_progress(CASES, options.only):
        rows.append([name, *(compare_calls(CASES[name](dataset)) for dataset in datasets)])
        log_progress(" | ".join(rows[-1]))
    titles = [
        f"{name}: {n_samples:,} x {n_features}, {n_queries:,} queries"
        for name, (n_samples, n_features, n_queries) in shapes.items()
    ]
    return report.format_table(["Estimator or metric", *titles], rows)
