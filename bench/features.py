"""Each feature beyond plain regression, against the fastest peer that has it."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import faiss
import napf
import numpy as np
import scipy.spatial
import sklearn.neighbors
from sklearn.preprocessing import StandardScaler

import knn_native

from . import peers, report
from .peers import CORE_COUNT, FittedModel, get_thread_count
from .timing import KNN_NATIVE, log_progress, record_result_speedup, run_benchmark, track_progress
from .workloads import Workload

Implementations = dict[str, Callable[..., FittedModel]]
Transform = Callable[[np.ndarray], np.ndarray]
SIZES = {"small": (2000, 6, 500), "long": (100_000, 4, 20_000), "wide": (20_000, 64, 500)}


def make_native_implementation(
    class_name: str = "KNeighborsRegressor", method: str = "predict", **parameters: Any
) -> Implementations:
    def fit(X: Any, y: np.ndarray, k: int) -> FittedModel:
        return FittedModel(getattr(getattr(knn_native, class_name)(k, **parameters).fit(X, y), method))

    return {KNN_NATIVE: fit}


def wrap_searches(
    builders: dict[str, Any], aggregate: Callable[..., Any], make_transform: Callable[..., Transform] | None = None
) -> Implementations:
    """Wrap search-only peers in NumPy preprocessing (`make_transform`) and postprocessing (`aggregate`)."""

    def fit(build: Any, X: np.ndarray, y: np.ndarray, k: int) -> FittedModel:
        if make_transform is None:
            search = build(X)
            return FittedModel(lambda queries: aggregate(y, *search(queries, k)))
        transform = make_transform(X)
        search = build(transform(X))
        return FittedModel(lambda queries: aggregate(y, *search(transform(queries), k)))

    return {name: partial(fit, build) for name, build in builders.items()}


def compute_mean(y: np.ndarray, _: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return y[indices].mean(axis=1)


def compute_weighted_mean(y: np.ndarray, squared_distances: np.ndarray, indices: np.ndarray) -> np.ndarray:
    weights = 1 / np.sqrt(squared_distances)
    return (y[indices] * weights).sum(axis=1) / weights.sum(axis=1)


def compute_median(y: np.ndarray, _: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.median(y[indices], axis=1)


def compute_tricube_mean(y: np.ndarray, squared_distances: np.ndarray, indices: np.ndarray) -> np.ndarray:
    scaled = np.sqrt(squared_distances / (1.2 * squared_distances[:, -1:]))
    complement = 1 - scaled * scaled * scaled
    weights = complement * complement * complement
    return (y[indices] * weights).sum(axis=1) / weights.sum(axis=1)


def fit_local_linear(build: Any, X: np.ndarray, y: np.ndarray, k: int) -> FittedModel:
    """Return a model that fits a ridge regression to each query's neighbours with NumPy's batched solver."""
    search = build(X)
    ridge = 0.03 * np.eye(X.shape[1])

    def predict(queries: np.ndarray) -> np.ndarray:
        indices = search(queries, k)[1]
        rows = X[indices]
        targets = y[indices]
        centres = rows.mean(axis=1, keepdims=True)
        rows -= centres
        slopes = np.linalg.solve(rows.mT @ rows + ridge, rows.mT @ targets[:, :, None])
        return targets.mean(axis=1) + ((queries[:, None] - centres) @ slopes).ravel()

    return FittedModel(predict)


def count_votes(y: np.ndarray, _: np.ndarray, indices: np.ndarray) -> np.ndarray:
    keys = y[indices] + 5 * np.arange(len(indices))[:, None]
    return np.bincount(keys.ravel(), minlength=5 * len(indices)).reshape(-1, 5)


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]


def fit_standardizer(X: np.ndarray) -> Transform:
    scaler = StandardScaler().fit(X)
    return lambda rows: (rows - scaler.mean_) / scaler.scale_


def list_metric_implementations(
    builders: dict[str, Any],
    make_transform: Callable[..., Transform] | None = None,
    tree_algorithm: str = "",
    **parameters: Any,
) -> Implementations:
    algorithms = (tree_algorithm, "brute") if tree_algorithm else ("brute",)
    peer_implementations = peers.list_estimators("KNeighborsRegressor", algorithms=algorithms, **parameters)
    return (
        make_native_implementation(**parameters)
        | peer_implementations
        | wrap_searches(builders, compute_mean, make_transform)
    )


def list_radius_implementations(workload: Workload, radius: float) -> Implementations:
    def fit_scipy(X: np.ndarray, *_: Any) -> FittedModel:
        tree = scipy.spatial.cKDTree(X)
        return FittedModel(lambda queries: tree.query_ball_point(queries, radius, workers=get_thread_count(queries)))

    def fit_napf(X: np.ndarray, *_: Any) -> FittedModel:
        tree = napf.KDT(X, nthread=CORE_COUNT)
        return FittedModel(lambda queries: tree.radius_search(queries, radius**2, True, get_thread_count(queries)))

    def fit_faiss(X: np.ndarray, *_: Any) -> FittedModel:
        index = faiss.IndexFlatL2(workload.X.shape[1])
        index.add(X)
        return FittedModel(lambda queries: index.range_search(queries, radius**2))

    peer_implementations = peers.list_estimators("NearestNeighbors", "radius_neighbors", radius=radius)
    return (
        make_native_implementation("NearestNeighbors", "radius_neighbors", radius=radius)
        | peer_implementations
        | {"SciPy": fit_scipy, "napf": fit_napf, "faiss": fit_faiss}
    )


def fit_all_ties(X: np.ndarray, y: np.ndarray, k: int) -> FittedModel:
    """Emulate ties="all" (R's rule), which no Python peer has, by a top-k and a radius query on scikit-learn's tree."""
    tree = sklearn.neighbors.KDTree(X)

    def predict(queries: np.ndarray) -> list[float]:
        return [y[rows].mean() for rows in tree.query_radius(queries, tree.query(queries, k)[0][:, -1] * (1 + 1e-12))]

    return FittedModel(predict)


def list_cases(workload: Workload) -> dict[str, Callable[[], tuple[Implementations, Workload]]]:
    X = workload.X
    queries = workload.queries
    n_features = X.shape[1]
    decimals = 1 if n_features < 10 else 0
    searches = peers.list_search_builders(n_features)
    labelled = workload._replace(y=np.random.default_rng(0).integers(5, size=len(X)))
    weights = np.linspace(0.5, 2, n_features)
    cholesky_factor = np.linalg.cholesky(np.eye(n_features) + 0.5)
    rounded = workload._replace(X=X.round(decimals), queries=queries.round(decimals))
    angles = workload._replace(X=np.tanh(X[:, :2]) * [1.5, 3], queries=np.tanh(queries[:, :2]) * [1.5, 3])
    radius = float(np.median(knn_native.NearestNeighbors(20).fit(X).kneighbors(queries)[0][:, -1]))

    def to_unit_sphere(rows: np.ndarray) -> np.ndarray:
        latitude, longitude = rows.T
        return np.column_stack(
            [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
        )

    def list_minkowski_builders(p: float, faiss_metric: int) -> dict[str, Any]:
        builders = {
            "SciPy": partial(peers.build_scipy_tree, p=p),
            "faiss": partial(peers.build_faiss_index, metric=faiss_metric, p=p),
        }
        return builders | ({"napf": partial(peers.build_napf_tree, p=1)} if p == 1 else {})

    def make_classifier_case(method: str, aggregate: Callable[..., Any]) -> tuple[Implementations, Workload]:
        estimators = peers.list_estimators("KNeighborsClassifier", method)
        native = make_native_implementation("KNeighborsClassifier", method)
        return native | estimators | wrap_searches(searches, aggregate), labelled

    def make_search_case(method: str, search_only_peers: Implementations) -> tuple[Implementations, Workload]:
        estimators = peers.list_estimators("NearestNeighbors", method)
        native = make_native_implementation("NearestNeighbors", method)
        return native | estimators | search_only_peers, workload

    distance_weighted = make_native_implementation(weights="distance")
    distance_weighted |= peers.list_estimators("KNeighborsRegressor", weights="distance")
    return {
        "classify": lambda: make_classifier_case(
            "predict", lambda *search_result: count_votes(*search_result).argmax(axis=1)
        ),
        "predict_proba": lambda: make_classifier_case(
            "predict_proba", lambda *search_result: count_votes(*search_result) / workload.k
        ),
        "kneighbors": lambda: make_search_case(
            "kneighbors", wrap_searches(searches, lambda _, *search_result: search_result)
        ),
        "kneighbors_graph": lambda: make_search_case("kneighbors_graph", {}),
        "radius_neighbors": lambda: (list_radius_implementations(workload, radius), workload),
        "distance weights": lambda: (distance_weighted | wrap_searches(searches, compute_weighted_mean), workload),
        "tricube weights": lambda: (
            make_native_implementation(weights="tricube") | wrap_searches(searches, compute_tricube_mean),
            workload,
        ),
        "median": lambda: (
            make_native_implementation(aggregate="median") | wrap_searches(searches, compute_median),
            workload,
        ),
        "linear fit, k=50": lambda: (
            make_native_implementation(aggregate="linear")
            | {name: partial(fit_local_linear, build) for name, build in searches.items()},
            workload._replace(k=50),
        ),
        "all ties": lambda: (make_native_implementation(ties="all") | {"scikit-learn KDTree": fit_all_ties}, rounded),
        "scale": lambda: (
            make_native_implementation(scale="standard") | wrap_searches(searches, compute_mean, fit_standardizer),
            workload,
        ),
        "feature weights": lambda: (
            make_native_implementation(feature_weights=weights)
            | wrap_searches(searches, compute_mean, lambda _: weights.__mul__),
            workload,
        ),
        "manhattan": lambda: (
            list_metric_implementations(list_minkowski_builders(1, faiss.METRIC_L1), tree_algorithm="kd_tree", p=1),
            workload,
        ),
        "chebyshev": lambda: (
            list_metric_implementations(
                list_minkowski_builders(np.inf, faiss.METRIC_Linf), tree_algorithm="kd_tree", metric="chebyshev"
            ),
            workload,
        ),
        "minkowski, p=3": lambda: (
            list_metric_implementations(list_minkowski_builders(3, faiss.METRIC_Lp), tree_algorithm="kd_tree", p=3),
            workload,
        ),
        "hamming": lambda: (list_metric_implementations({}, tree_algorithm="ball_tree", metric="hamming"), rounded),
        "cosine": lambda: (list_metric_implementations(searches, lambda _: normalize_rows, metric="cosine"), workload),
        "correlation": lambda: (
            list_metric_implementations(
                searches, lambda _: lambda rows: normalize_rows(rows - rows.mean(axis=1)[:, None]), metric="correlation"
            ),
            workload,
        ),
        "haversine": lambda: (
            list_metric_implementations(searches, lambda _: to_unit_sphere, "ball_tree", metric="haversine"),
            angles,
        ),
        "seuclidean": lambda: (
            list_metric_implementations(
                searches, lambda _: weights.__mul__, metric="seuclidean", metric_params={"V": weights**-2}
            ),
            workload,
        ),
        "mahalanobis": lambda: (
            list_metric_implementations(
                searches,
                lambda _: cholesky_factor.__rmatmul__,
                metric="mahalanobis",
                metric_params={"VI": cholesky_factor @ cholesky_factor.T},
            ),
            workload,
        ),
    }


def run_suite(options: Namespace) -> str:
    cases_by_size = {}
    for size in ["small"] if options.quick else SIZES:
        row_count, feature_count, query_count = SIZES[size]
        rng = np.random.default_rng(0)
        cases_by_size[size] = list_cases(
            Workload(
                rng.normal(size=(row_count, feature_count)),
                rng.normal(size=row_count),
                rng.normal(size=(query_count, feature_count)),
            )
        )
    table = []
    for name in track_progress(cases_by_size["small"], options.only):
        table.append([name])
        for cases in cases_by_size.values():
            results = run_benchmark(
                *cases[name](), rounds=1 if options.quick else 2, enabled_measures=("batch", "one_row")
            )
            peer, batch_speedup = record_result_speedup(results, "batch")
            _, one_row_speedup = record_result_speedup(results, "one_row")
            table[-1].append(f"**{batch_speedup:.1f}x** {peer}; {one_row_speedup:.1f}x")
        log_progress(" | ".join(table[-1]))
    header = [f"{size}: {SIZES[size][0]:,} x {SIZES[size][1]}, {SIZES[size][2]:,} queries" for size in cases_by_size]
    return (
        "Each cell is the speedup on a batch, the fastest peer on it, and the speedup on one row.\n\n"
        + report.format_table(["Feature", *header], table)
    )
