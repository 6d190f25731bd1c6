"""The tabular models against default gradient boosting: error and time."""

import statistics
import tracemalloc
import warnings
from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from knn_native import TabularClassifier, TabularRegressor

from . import boosting, report, tables
from .tables import Loaders, Table
from .timing import log_progress, measure_latencies, time_call, track_progress

SPLIT_COUNT = 3
MIN_PROBABILITY = 1e-15  # for a class that is absent from the training rows


class Comparison(NamedTuple):
    """Errors are divided by CatBoost's. A speedup is CatBoost's time divided by ours."""

    error: float
    lightgbm_error: float
    histogram_error: float
    fit_speedup: float
    batch_speedup: float
    one_row_speedup: float
    fit_seconds: float
    one_row_seconds: float

    def format_cells(self) -> list[str]:
        errors = [f"{error:.3f}" for error in (self.error, self.lightgbm_error, self.histogram_error)]
        return [
            *errors,
            f"{report.format_duration(self.fit_seconds)}, {self.fit_speedup:.1f}x",
            f"{self.batch_speedup:.2f}x",
            f"{report.format_duration(self.one_row_seconds)}, {self.one_row_speedup:.1f}x",
        ]


def measure_model(model: Any, train: Table, test: Table, is_regression: bool) -> tuple[float, float, float]:
    """Return the RMSE or the log loss, and the seconds of `fit` and of the batch of predictions."""
    queries, actual = test
    fit_seconds = time_call(model.fit, *train)[0]
    batch_seconds, predicted = time_call(model.predict if is_regression else model.predict_proba, queries)
    if is_regression:
        return np.sqrt(np.mean((predicted - actual) ** 2)), fit_seconds, batch_seconds
    likelihoods = (predicted * (model.classes_ == actual[:, None])).sum(axis=1)
    return -np.log(np.maximum(likelihoods, MIN_PROBABILITY)).mean(), fit_seconds, batch_seconds


def measure_peer(peer: boosting.Peer, train: Table, test: Table, is_regression: bool) -> tuple[float, float, float]:
    return measure_model(
        peer.model, (peer.convert(train[0]), train[1]), (peer.convert(test[0]), test[1]), is_regression
    )


def compare_models(train: Table, test: Table, is_regression: bool) -> Comparison:
    model = TabularRegressor() if is_regression else TabularClassifier()
    error, fit_seconds, batch_seconds = measure_model(model, train, test, is_regression)
    catboost = boosting.make_catboost(train[0], is_regression)
    peer_error, peer_fit_seconds, peer_batch_seconds = measure_peer(catboost, train, test, is_regression)
    queries = test[0][:100]
    row_seconds = statistics.median(measure_latencies(model.predict_one, queries.to_dict("records")))
    peer_rows = [list(row.values()) for row in catboost.convert(queries).to_dict("records")]  # its fastest input
    peer_row_seconds = statistics.median(measure_latencies(catboost.model.predict, peer_rows))
    lightgbm_error, histogram_error = (
        measure_peer(make_peer(train[0], is_regression), train, test, is_regression)[0]
        for make_peer in (boosting.make_lightgbm, boosting.make_histogram_boosting)
    )
    return Comparison(
        error=error / peer_error,
        lightgbm_error=lightgbm_error / peer_error,
        histogram_error=histogram_error / peer_error,
        fit_speedup=peer_fit_seconds / fit_seconds,
        batch_speedup=peer_batch_seconds / batch_seconds,
        one_row_speedup=peer_row_seconds / row_seconds,
        fit_seconds=fit_seconds,
        one_row_seconds=row_seconds,
    )


def evaluate_tables(
    title: str, loaders: Loaders, is_regression: bool, options: Namespace
) -> tuple[str, dict[str, float]]:
    """Return the Markdown table for `loaders`, and the error ratio of each data set."""
    rows = []
    results = {}
    for name in track_progress(loaders, options.only):
        pairs = tables.make_splits(loaders[name](), 1 if options.quick else SPLIT_COUNT)
        result = Comparison(*np.mean([compare_models(*pair, is_regression) for pair in pairs], axis=0))
        (X, _), (queries, _) = pairs[0]
        size = f"{len(X) + len(queries):,} x {X.shape[1]}"
        results[f"{name} ({size})"] = result
        rows.append([name, size, *result.format_cells()])
        log_progress(" | ".join(rows[-1]))
    if not results:
        return "", {}
    means = Comparison(*np.exp(np.log(list(results.values())).mean(axis=0)))
    rows.append(["Geometric mean", "", *means.format_cells()])
    error_title = "RMSE over CatBoost's" if is_regression else "Log loss over CatBoost's"
    header = [title, "Size", error_title, "LightGBM's", "scikit-learn's", "`fit`, speedup", "Batch", "One row"]
    return report.format_table(header, rows), {label: result.error for label, result in results.items()}


def plot_errors(groups: dict[str, tuple[dict[str, float], dict[str, float]]]) -> Figure:
    """`groups` has, by title, the error ratios of the tables that were used in tuning and of the others."""
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    for axes, (title, (tuned, untuned)) in zip(figure.subplots(1, 2), groups.items(), strict=True):
        errors = tuned | untuned
        colors = ["#e09f3e" if name in untuned else report.BAR_COLOR for name in errors]
        bars = axes.barh(list(errors), [error - 1 for error in errors.values()], left=1, color=colors)
        axes.bar_label(bars, [f"{error:.2f}" for error in errors.values()], padding=3, fontsize=8)
        axes.use_sticky_edges = False
        axes.margins(x=0.25, y=0.02)
        axes.invert_yaxis()
        report.draw_parity_line(axes, 1)
        axes.set(title=title, xlabel="Lower is better. Orange: not used in tuning.")
    return figure


def make_large_table(row_count: int, number_count: int) -> Table:
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(row_count, number_count))).add_prefix("x")
    codes = rng.integers(200, size=row_count)
    y = np.sin(X.x0 * X.x1) + X.x2**2 / 2 + X.x3 + rng.normal(size=200)[codes] + rng.normal(size=row_count) / 2
    shops = pd.Categorical.from_codes(codes, [f"shop {index}" for index in range(200)])
    return X.assign(shop=shops), y.to_numpy()


def benchmark_large_tables(options: Namespace) -> str:
    """LightGBM is the peer here, because CatBoost takes many minutes."""
    shapes = {"large: 1,000,000 x 9": (1_000_000, 8), "large: 10,000 x 1,000": (10_000, 999)}
    rows = []
    for name in track_progress(shapes, options.only):
        row_count, number_count = shapes[name]
        X, y = make_large_table(row_count + 5000, number_count)
        train = X[:row_count], y[:row_count]
        test = X[row_count:], y[row_count:]
        model = TabularRegressor()
        error, fit_seconds, _ = measure_model(model, train, test, is_regression=True)
        interval_seconds = time_call(model.predict_interval, test[0][:1])[0]
        peer_error, peer_seconds, _ = measure_peer(boosting.make_lightgbm(X, True), train, test, is_regression=True)
        tracemalloc.start()
        TabularRegressor().fit(*train)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        durations = map(report.format_duration, (fit_seconds, peer_seconds, interval_seconds))
        rows.append(
            [name.removeprefix("large: "), f"{error / peer_error:.2f}", *durations, f"{peak_bytes / 1e6:.0f} MB"]
        )
    header = [
        "Synthetic table",
        "RMSE over LightGBM's",
        "`fit`",
        "LightGBM's",
        "First interval",
        "Peak memory of `fit`",
    ]
    return report.format_table(header, rows) if rows else ""


def run_suite(options: Namespace) -> str:
    warnings.filterwarnings("ignore", ".* (not seen in training|is not used as a feature)")
    regression = tables.list_regression_tables(options.data, options.tables)
    if options.quick:
        small_tables = {name: regression[name] for name in ("diabetes", "concrete", "Wage")}
        return evaluate_tables("Regression", small_tables, is_regression=True, options=options)[0]
    classification = tables.list_classification_tables(options.data, options.tables)
    sections, errors = zip(
        evaluate_tables("Regression", regression, is_regression=True, options=options),
        evaluate_tables("Not used in tuning", tables.UNTUNED_REGRESSION, is_regression=True, options=options),
        evaluate_tables("Classification", classification, is_regression=False, options=options),
        evaluate_tables("Not used in tuning", tables.UNTUNED_CLASSIFICATION, is_regression=False, options=options),
        strict=True,
    )
    figure = plot_errors({"RMSE over CatBoost's": errors[:2], "Log loss over CatBoost's": errors[2:]})
    figure.savefig(options.out / "accuracy.png", dpi=100)
    return "\n".join([*sections, benchmark_large_tables(options)])
