"""Worst-case inputs for a search that is tuned to typical data."""

from argparse import Namespace
from collections.abc import Callable

import numpy as np

from knn_native import KNeighborsClassifier, KNeighborsRegressor

from . import peers, report
from .predict import fit_knn_native
from .timing import KNN_NATIVE, format_speedup, log_progress, measure_min_time, run_benchmark, track_progress
from .workloads import Workload


def sample_normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape)


def make_workload(X: np.ndarray, queries: np.ndarray, k: int = 5) -> Workload:
    return Workload(X, sample_normal(len(X)), queries, k)


def make_low_rank() -> Workload:
    rows = sample_normal(62_000, 25) @ sample_normal(25, 784)
    return make_workload(rows[2000:], rows[:2000], 15)


def make_outlier_queries() -> Workload:
    queries = sample_normal(50, 16)
    queries[:, 3] = 999
    return make_workload(sample_normal(200_000, 16), queries)


def make_two_clusters() -> Workload:
    rows = sample_normal(101_000, 50) + 1000 * (sample_normal(101_000, 1) > 0)
    return make_workload(rows[1000:], rows[:1000])


def make_one_hot() -> Workload:
    return make_workload(np.eye(100)[np.random.default_rng(0).integers(100, size=100_000)], np.zeros((200, 100)))


def make_small_integers() -> Workload:
    rows = np.random.default_rng(0).integers(4, size=(220_000, 5)).astype(float)
    return make_workload(rows[20_000:], rows[:20_000])


def make_skewed() -> Workload:
    rows = np.exp(2 * sample_normal(220_000, 6)).round(1)
    return make_workload(rows[20_000:], rows[:20_000])


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "Rank 25 in 784 columns": make_low_rank,
    "Queries 100 times too large": lambda: make_workload(sample_normal(200_000, 16), 100 * sample_normal(50, 16)),
    "Queries with a cell of 999": make_outlier_queries,
    "Two clusters 1,000 deviations apart": make_two_clusters,
    "One-hot rows, queries of zeros": make_one_hot,
    "Few, very wide rows": lambda: make_workload(sample_normal(300, 100_000), sample_normal(100, 100_000)),
    "Small integers, many equal rows": make_small_integers,
    "Skewed and rounded": make_skewed,
}


def measure_distant_append_slowdown() -> float:
    """Return the query time after appending distant rows, divided by the query time after a refit on all rows."""
    initial_rows = sample_normal(100_000, 32)
    distant_rows = sample_normal(15_000, 32) + 1e4
    queries = sample_normal(1000, 32) + 1e4
    appended = KNeighborsRegressor().fit(initial_rows, initial_rows[:, 0]).partial_fit(distant_rows, distant_rows[:, 0])
    refitted = KNeighborsRegressor().fit(
        np.r_[initial_rows, distant_rows], np.r_[initial_rows[:, 0], distant_rows[:, 0]]
    )
    appended_time = measure_min_time(appended.predict, queries, seconds=0.3)
    return appended_time / measure_min_time(refitted.predict, queries, seconds=0.3)


def measure_time_growth(call: Callable[[int], object], size: int) -> float:
    """Return the time of `call(10 * size)` divided by the time of `call(size)`."""
    return measure_min_time(call, 10 * size, seconds=0.3) / measure_min_time(call, size, seconds=0.3)


def predict_with_all_ties(size: int, k: int | str) -> None:
    X = (sample_normal(size, 3) > 0).astype(float)
    KNeighborsRegressor(k, ties="all").fit(X, X.sum(axis=1) + sample_normal(size)).predict(X)


def append_new_classes(size: int) -> None:
    model = KNeighborsClassifier(1)
    for label in range(size):
        model.partial_fit([[float(label)]], [label])
    model.predict([[0.0]])


RATIOS: dict[str, Callable[[], float]] = {
    "Rows appended far away, over a fresh fit": measure_distant_append_slowdown,
    'Ten times the rows and queries, ties="all" on 3 binary columns': lambda: measure_time_growth(
        lambda size: predict_with_all_ties(size, 5), 10_000
    ),
    "The same with automatic k": lambda: measure_time_growth(lambda size: predict_with_all_ties(size, "auto"), 10_000),
    "Ten times the one-row appends, each with a new class": lambda: measure_time_growth(append_new_classes, 1000),
}


def run_suite(options: Namespace) -> str:
    rows = []
    for name in track_progress(WORKLOADS, options.only):
        workload = WORKLOADS[name]()
        results = run_benchmark(
            {KNN_NATIVE: fit_knn_native} | peers.list_regressors(workload.X.shape[1]),
            workload,
            rounds=2,
            enabled_measures=("batch", "one_row"),
        )
        cells = [
            format_speedup({name: getattr(result, measure) for name, result in results.items()}, measure)
            for measure in ("batch", "one_row")
        ]
        log_progress(" | ".join(cells))
        rows.append([name, workload.shape, f"{len(workload.queries):,}", *cells])
    ratios = [[name, f"{RATIOS[name]():.1f}x"] for name in track_progress(RATIOS, options.only)]
    return (
        report.format_table(["Input", "Rows x features", "Queries", "Batch predict", "One row"], rows)
        + "\n"
        + report.format_table(["Input", "Time"], ratios)
    )
