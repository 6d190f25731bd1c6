"""Writes and queries whose cost must not grow with the model, each beside the ordinary case that it should match.

It uses only the public API of version 0.2.0, so that it also runs against that version.
"""

import statistics
import tempfile
import tracemalloc
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from knn_native import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, TabularClassifier, TabularRegressor

from . import report
from .timing import time_call, track_progress

ReportRows = list[tuple[str, str, str, str]]
Step = Callable[[int], Any]
STEP_COUNT = 15
CATEGORY_COUNT = 20_000
MAX_SPARSE_FITS = 8  # the appends stop once they have taken as long as this many fits
MAX_SPARSE_WIDTH = 2**31 - 3


def measure_steps(call: Step, prepare: Step = lambda _: None) -> float:
    """Return the median duration of `call(step)`. `prepare(step)` runs before each call, and is not timed."""
    durations = []
    for step in range(STEP_COUNT):
        prepare(step)
        durations.append(time_call(call, step)[0])
    return statistics.median(durations)


def compare_durations(name: str, seconds: float, baseline_name: str, baseline_seconds: float) -> ReportRows:
    baseline = f"{report.format_duration(baseline_seconds)}, {baseline_name}"
    return [(name, report.format_duration(seconds), baseline, f"{seconds / baseline_seconds:.1f}x")]


def make_rows(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 4))
    return X, X[:, 0] + rng.normal(size=row_count)


def measure_interval_after_write(row_count: int) -> ReportRows:
    X, y = make_rows(row_count)
    model = KNeighborsRegressor().fit(X, y)

    def predict_interval(step: int) -> object:
        return model.predict_interval(X[[step]])

    warm_seconds = measure_steps(predict_interval)
    seconds = measure_steps(predict_interval, lambda step: model.partial_fit(X[[step]] + 0.5, y[[step]]))
    return compare_durations("`predict_interval` after an append", seconds, "with no write", warm_seconds)


def measure_text_range_after_write(row_count: int) -> ReportRows:
    X, y = make_rows(row_count)
    codes = np.array([f"{code:07d}" for code in np.random.default_rng(0).integers(row_count // 10, size=row_count)])
    model = KNeighborsRegressor().fit(X, y, attributes={"code": codes})

    def predict_in_range(step: int) -> object:
        return model.predict(X[[step]], where={"code": (f"{row_count // 20:07d}", None)})

    def append_row(step: int) -> object:
        return model.partial_fit(X[[step]], y[[step]], attributes={"code": [f"{codes[step]}a"]})

    warm_seconds = measure_steps(predict_in_range)
    seconds = measure_steps(predict_in_range, append_row)
    return compare_durations("A text range filter after an append", seconds, "with no write", warm_seconds)


def measure_clustered_groups(row_count: int) -> ReportRows:
    def measure_fit_and_predict(size: int) -> tuple[float, float]:
        X, y = make_rows(size)
        groups = np.arange(size) % 8
        X[:, 0] += 100 * groups
        model = KNeighborsRegressor("auto")
        return time_call(lambda: model.fit(X, y, groups=groups))[0], time_call(model.predict, None)[0]

    size = row_count // 200
    small_durations = measure_fit_and_predict(size)
    large_durations = measure_fit_and_predict(16 * size)
    names = '`fit` with `n_neighbors="auto"`', "`predict(None)`"
    return [
        row
        for name, small, large in zip(names, small_durations, large_durations, strict=True)
        for row in compare_durations(f"{name}, {16 * size:,} rows in clustered groups", large, f"{size:,} rows", small)
    ]


def measure_class_writes(row_count: int) -> ReportRows:
    X, _ = make_rows(row_count)
    sorted_labels = 10 * np.arange(row_count) // row_count
    rare_labels = sorted_labels.copy()
    rare_labels[:STEP_COUNT] = -1 - np.arange(STEP_COUNT)

    def measure_classifier(name: str, model: Any, labels: np.ndarray) -> ReportRows:
        model.fit(X, labels)

        def append_and_predict(step: int, label: np.ndarray) -> object:
            return model.partial_fit(X[[step]], label).predict(X[[step]])

        append_seconds = measure_steps(lambda step: append_and_predict(step, labels[-1:]))
        removal_seconds = measure_steps(lambda step: model.remove(step).predict(X[[step]]))
        new_class_seconds = measure_steps(lambda step: append_and_predict(step, labels[-1:] - 100 - step))
        baseline = "an append and a query", append_seconds
        return [
            *compare_durations(f"{name}: `remove` and a query", removal_seconds, *baseline),
            *compare_durations(f"{name}: a new class and a query", new_class_seconds, *baseline),
        ]

    return [
        *measure_classifier("Sorted classes", KNeighborsClassifier(), sorted_labels),
        *measure_classifier("Rare classes", KNeighborsClassifier(), rare_labels),
        *measure_classifier("Two outputs", KNeighborsClassifier(), np.column_stack([sorted_labels, rare_labels])),
        *measure_classifier("Tabular, rare classes", TabularClassifier(5), rare_labels),
    ]


def fit_category_model(category_count: int) -> TabularRegressor:
    X, y = make_rows(3 * category_count)
    codes = np.arange(len(y)) // 3
    effects = np.random.default_rng(1).normal(size=category_count)
    return TabularRegressor().fit({"shop": [f"shop {code}" for code in codes], "size": X[:, 0]}, y + effects[codes])


def measure_new_categories() -> ReportRows:
    model = fit_category_model(CATEGORY_COUNT)
    known_seconds = measure_steps(lambda step: model.partial_fit([{"shop": f"shop {step}", "size": 0.0}], [0.0]))
    seconds = measure_steps(lambda step: model.partial_fit([{"shop": f"new {step}", "size": 0.0}], [0.0]))
    return compare_durations(
        f"Appending a new category among {CATEGORY_COUNT:,}", seconds, "a known one", known_seconds
    )


def measure_window_file() -> ReportRows:
    model = fit_category_model(200)
    window_size = model.n_samples_fit_
    X, y = make_rows(4 * window_size)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.knn"
        model.save(path)
        initial_size = path.stat().st_size
        for start in range(0, len(y), 30):
            ids = np.arange(start, start + 30)
            model.partial_fit({"shop": [f"new {row_id // 3}" for row_id in ids], "size": X[ids, 0]}, y[ids]).remove(ids)
        model.save(path)
        size = path.stat().st_size
    name = "The file of a sliding window of new categories, after 4 turnovers"
    return [(name, f"{size:,} bytes", f"{initial_size:,} bytes, at first", f"{size / initial_size:.1f}x")]


def measure_sparse_appends() -> ReportRows:
    rng = np.random.default_rng(0)
    fitted_count = 1000
    appended_count = 100
    total_count = fitted_count + appended_count
    y = rng.random(total_count)
    columns = np.column_stack([np.zeros(total_count, int), rng.integers(1, 5000, (total_count, 4))])
    values = np.column_stack([y, rng.random((total_count, 4))])
    X = scipy.sparse.csr_matrix((values.ravel(), (np.arange(total_count).repeat(5), columns.ravel())))
    model = KNeighborsRegressor(feature_weights="auto")
    fit_seconds = time_call(model.fit, X[:fitted_count], y[:fitted_count])[0]
    durations: list[float] = []
    for row in range(fitted_count, total_count):
        durations.append(time_call(model.partial_fit, X[[row]], y[[row]])[0])
        if sum(durations) > MAX_SPARSE_FITS * fit_seconds:
            break
    seconds = statistics.mean(durations)
    name = 'Appending a sparse row with `feature_weights="auto"`, mean'
    return [
        (
            name,
            report.format_duration(seconds),
            f"{report.format_duration(fit_seconds)}, `fit`",
            f"{seconds / fit_seconds:.2g}x",
        )
    ]


def measure_wide_save() -> ReportRows:
    def measure_save(column_count: int) -> float:
        X = np.random.default_rng(0).normal(size=(100, column_count))
        model = TabularRegressor().fit({f"x{index}": column for index, column in enumerate(X.T)}, X.sum(axis=1))
        with tempfile.TemporaryDirectory() as directory:
            return min(time_call(model.save, Path(directory) / "model.knn")[0] for _ in range(3))

    return compare_durations("Tabular `save`, 3,000 columns", measure_save(3000), "300 columns", measure_save(300))


def measure_wide_feature_weights() -> ReportRows:
    """The weights are not read at the full width if they are allocated at a smaller one, since that takes 16 GiB."""

    def measure_peak_bytes(width: int) -> int:
        model = NearestNeighbors().fit(scipy.sparse.csr_matrix((np.ones(9), np.arange(9), np.arange(10)), (9, width)))
        tracemalloc.start()
        try:
            assert len(model.feature_weights_) == width
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    probe_width = 2**24
    width = probe_width if measure_peak_bytes(probe_width) > probe_width else MAX_SPARSE_WIDTH
    return [(f"`feature_weights_` of {width:,} sparse features", f"{measure_peak_bytes(width):,} bytes", "", "")]


def run_suite(options: Namespace) -> str:
    row_count = 100_000 if options.quick else 1_000_000
    benchmarks = {
        "interval": lambda: measure_interval_after_write(row_count),
        "text range": lambda: measure_text_range_after_write(row_count),
        "groups": lambda: measure_clustered_groups(row_count),
        "classes": lambda: measure_class_writes(row_count),
        "categories": measure_new_categories,
        "window": measure_window_file,
        "sparse": measure_sparse_appends,
        "save": measure_wide_save,
        "feature weights": measure_wide_feature_weights,
    }
    report_rows = [row for name in track_progress(benchmarks, options.only) for row in benchmarks[name]()]
    return report.format_table(
        [f"Measure ({row_count:,} rows unless stated)", "Result", "Baseline", "Ratio"], report_rows
    )
