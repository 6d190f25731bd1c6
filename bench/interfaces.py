"""Times each method on lists, arrays and frames, with clustered rows of seeded random shapes."""

import pickle
import tempfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import sklearn.neighbors

import knn_native

from . import peers, report
from .features import Implementations, compute_mean, count_votes, make_native_implementation, wrap_searches
from .peers import FittedModel
from .sweep import make_clustered
from .timing import (
    KNN_NATIVE,
    MEASURES,
    compare_calls,
    log_progress,
    record_result_speedup,
    run_benchmark,
    track_progress,
)
from .workloads import Workload

SIZES = {"tiny": (50, 200), "small": (2000, 8000), "large": (100_000, 300_000)}  # row count ranges
CLASSES = np.array(["amber", "blue", "green", "red", "white"], dtype=object)


def to_columns(rows: np.ndarray) -> dict[str, np.ndarray]:
    return {f"x{index}": column for index, column in enumerate(rows.T)}


# For each container: converters of X and of y to it, and the fastest conversion of X back to an array.
CONTAINERS: dict[str, tuple[Callable[..., Any], ...]] = {
    "list": (np.ndarray.tolist, np.ndarray.tolist, np.array),
    "array": (np.array, np.array, np.asarray),
    "pandas": (lambda rows: pd.DataFrame(to_columns(rows)), pd.Series, lambda X: np.ascontiguousarray(X.to_numpy())),
    "Polars": (
        lambda rows: pl.DataFrame(to_columns(rows)),
        lambda y: pl.Series(y.tolist()),
        lambda X: X.to_numpy(order="c"),
    ),
}


def make_workload(rng: np.random.Generator, size: str) -> Workload:
    row_count = int(rng.integers(*SIZES[size]))
    feature_count = int(rng.integers(3, 13))
    rows = make_clustered(rng, row_count + row_count // 4, feature_count)
    return Workload(rows[:row_count], rng.normal(size=row_count), rows[row_count:], int(rng.integers(3, 16)))


def list_container_cases(workload: Workload, container: str) -> dict[str, tuple[Implementations, Workload]]:
    to_table, to_column, to_array = CONTAINERS[container]
    converted = workload._replace(X=to_table(workload.X), y=to_column(workload.y), queries=to_table(workload.queries))
    labels = to_column(CLASSES[np.argsort(workload.y) % len(CLASSES)])

    def list_implementations(
        class_name: str, method: str, aggregate: Callable[..., Any], read_y: Callable[[Any], Any]
    ) -> Implementations:
        def fit(build: Callable[..., FittedModel], X: Any, y: Any, k: int) -> FittedModel:
            return build(X, read_y(y), k)

        make_transform = None if container == "array" else lambda _: to_array
        searches = wrap_searches(peers.list_search_builders(workload.X.shape[1]), aggregate, make_transform)
        searches = {name: partial(fit, build) for name, build in searches.items()}
        return make_native_implementation(class_name, method) | peers.list_estimators(class_name, method) | searches

    def predict_labels(*search_result: np.ndarray) -> np.ndarray:
        return CLASSES[count_votes(*search_result).argmax(axis=1)]

    def encode_labels(y: Any) -> np.ndarray:
        return pd.factorize(np.asarray(y, dtype=object), sort=True)[0]

    return {
        "regress": (list_implementations("KNeighborsRegressor", "predict", compute_mean, np.asarray), converted),
        "classify text": (
            list_implementations("KNeighborsClassifier", "predict", predict_labels, encode_labels),
            converted._replace(y=labels),
        ),
        "search": (
            list_implementations(
                "NearestNeighbors", "kneighbors", lambda _, *search_result: search_result, lambda y: y
            ),
            converted,
        ),
    }


def benchmark_containers(workloads: list[Workload], options: Namespace) -> list[list[str]]:
    rows = []
    for container in track_progress(CONTAINERS, options.only):
        cases = [list_container_cases(workload, container) for workload in workloads]
        for name in cases[0]:
            case_results = [run_benchmark(*case[name], rounds=1 if options.quick else 2) for case in cases]
            rows.append([f"{name}: {container}"])
            rows[-1] += [
                ", ".join(f"{record_result_speedup(results, measure)[1]:.1f}x" for measure in MEASURES)
                for results in case_results
            ]
            log_progress(" | ".join(rows[-1]))
    return rows


def list_method_calls(workload: Workload, path: Path) -> dict[str, dict[str, Callable[[], Any]]]:
    """Return each method's calls by library. `load` includes one prediction, so that any index build is timed."""
    X, y, queries, k = workload
    model = knn_native.KNeighborsRegressor(k).fit(X, y)
    actual = y[: len(queries)]
    first_query = queries[:1]
    algorithms = ("kd_tree", "brute") if len(X) < 10_000 else ("kd_tree",)
    searches = {name: build(X) for name, build in peers.list_searches_by_algorithm(X.shape[1], algorithms).items()}
    sklearn_model = sklearn.neighbors.KNeighborsRegressor(k).fit(X, y)
    frame = pd.DataFrame(to_columns(X))
    frame_model = knn_native.KNeighborsRegressor(k).fit(frame, y)
    record = frame.iloc[0].to_dict()
    series = frame.iloc[0]
    appended_model = knn_native.KNeighborsRegressor(k).fit(X, y)
    names = list(frame)

    def make_calls(call: Callable[[], Any], peer_call: Callable[[peers.Search], Any]) -> dict[str, Callable[[], Any]]:
        return {KNN_NATIVE: call} | {name: partial(peer_call, search) for name, search in searches.items()}

    def predict_one(search: peers.Search, row: Any) -> float:
        return float(y[search(np.array([row]), k)[1]].mean())

    def compute_r_squared(search: peers.Search) -> float:
        return 1 - np.square(compute_mean(y, *search(queries, k)) - actual).mean() / actual.var()

    def pickle_to_file() -> None:
        path.with_suffix(".pickle").write_bytes(pickle.dumps(sklearn_model))

    model.save(path)
    pickle_to_file()
    return {
        "`score`": make_calls(lambda: model.score(queries, actual), compute_r_squared),
        "`predict(None)`": make_calls(
            lambda: model.predict(None), lambda search: y[search(X, k + 1)[1][:, 1:]].mean(axis=1)
        ),
        "`predict_one`: list": make_calls(
            partial(model.predict_one, first_query[0].tolist()), partial(predict_one, row=first_query[0].tolist())
        ),
        "`predict_one`: dict": make_calls(
            lambda: frame_model.predict_one(record),
            lambda search: predict_one(search, [record[name] for name in names]),
        ),
        "`predict_one`: Series": make_calls(
            lambda: frame_model.predict_one(series), lambda search: predict_one(search, series.to_numpy())
        ),
        "`save`": {KNN_NATIVE: lambda: model.save(path), "scikit-learn": pickle_to_file},
        "`load`": {
            KNN_NATIVE: lambda: knn_native.load(path).predict(first_query),
            "scikit-learn": lambda: pickle.loads(path.with_suffix(".pickle").read_bytes()).predict(first_query),
        },
        "`partial_fit`: one row": {KNN_NATIVE: lambda: appended_model.partial_fit(first_query, y[:1])},
        "`predict_interval`": {KNN_NATIVE: lambda: model.predict_interval(queries)},
        "`explain`": {KNN_NATIVE: lambda: model.explain(first_query[0])},
    }


def run_suite(options: Namespace) -> str:
    rng = np.random.default_rng(options.seed)
    workloads = [make_workload(rng, size) for size in (["tiny"] if options.quick else SIZES)]
    header = [f"{workload.shape}, {len(workload.queries):,} queries, k={workload.k}" for workload in workloads]
    with tempfile.TemporaryDirectory() as directory:
        cases = [
            list_method_calls(workload, Path(directory, f"{index}.knn")) for index, workload in enumerate(workloads)
        ]
        method_rows = [
            [name, *(compare_calls(case[name], "one_row" if "predict_one" in name else "batch") for case in cases)]
            for name in track_progress(cases[0], options.only)
        ]
    return (
        f"Seed {options.seed}. Each cell is the speedup on a batch, on `fit` and that batch, and on one row.\n\n"
        + report.format_table(["Call", *header], benchmark_containers(workloads, options))
        + "\n"
        + report.format_table(["Call", *header], method_rows)
    )
