"""The main benchmark: Euclidean regression with default settings."""

from argparse import Namespace
from statistics import geometric_mean
from typing import Any

import numpy as np

from knn_native import KNeighborsRegressor, reference

from . import peers, report, workloads
from .timing import (
    KNN_NATIVE,
    MEASURES,
    TimingResult,
    log_progress,
    record_result_speedup,
    run_benchmark,
    time_call,
    track_progress,
)

QUICK_WORKLOADS = ("diamonds", "letter", "spambase")


def fit_knn_native(X: np.ndarray, y: np.ndarray, k: int, **parameters: Any) -> peers.FittedModel:
    model = KNeighborsRegressor(k, **parameters).fit(X, y)
    return peers.FittedModel(model.predict, lambda queries: model.kneighbors(queries, return_distance=False))


def check_against_reference(workload: workloads.Workload, model: peers.FittedModel) -> float:
    """Raise unless the first predictions equal the reference's. Return the reference's seconds per query."""
    query_count = int(np.clip(3e6 // workload.X.size, 1, 20))
    seconds, expected = time_call(
        reference.predict, workload.X.tolist(), workload.y.tolist(), workload.queries[:query_count].tolist(), workload.k
    )
    if model.call(workload.queries)[:query_count].tolist() != expected:
        raise AssertionError("knn_native's predictions differ from reference.predict")
    return seconds / query_count


def count_wrong_queries(workload: workloads.Workload, results: dict[str, TimingResult]) -> dict[str, int]:
    """Count each peer's queries with a neighbour beyond the exact k-th distance. A different tie-break is not wrong."""
    max_batch_time = max(result.batch for result in results.values())
    queries = workload.queries[: int(np.clip(len(workload.queries) / max_batch_time, 20, 1000))]

    def compute_kth_rdists(result: TimingResult) -> np.ndarray:
        differences = workload.X[result.model.indices(queries)].astype(np.float64) - queries[:, None]
        return np.square(differences).sum(axis=2).max(axis=1)

    expected = compute_kth_rdists(results[KNN_NATIVE])
    kth_rdists = {name: compute_kth_rdists(result) for name, result in results.items()}
    if any((actual < expected * (1 - 1e-12)).any() for actual in kth_rdists.values()):
        raise AssertionError("a peer's k-th distance is smaller than knn_native's")
    counts = {name: int((actual > expected * (1 + 1e-12)).sum()) for name, actual in kth_rdists.items()}
    return {"checked": len(queries)} | {name: count for name, count in counts.items() if count}


def run_suite(options: Namespace) -> str:
    loaders = workloads.list_workloads(options.data)
    rows = []
    details = []
    ratios = {}
    skip_note = ""
    for name in track_progress(QUICK_WORKLOADS if options.quick else loaders, options.only):
        try:
            workload = loaders[name]()
        except FileNotFoundError as error:
            skip_note += f"\nNot run: {name} ({error}).\n"
            continue
        if "k=" not in name:
            workload = workload._replace(k=options.k)
        model = fit_knn_native(workload.X, workload.y, workload.k)
        reference_time = check_against_reference(workload, model) * len(workload.queries)
        del model  # frees its index before the timed runs
        results = run_benchmark(
            {KNN_NATIVE: fit_knn_native} | peers.list_regressors(workload.X.shape[1]),
            workload,
            rounds=2 if options.quick else 3,
        )
        speedups = [record_result_speedup(results, measure) for measure in MEASURES]
        ratios[name] = [ratio for _, ratio in speedups]
        cells = [
            f"{report.format_duration(getattr(results[KNN_NATIVE], measure))}, **{ratio:.1f}x** {peer}"
            for measure, (peer, ratio) in zip(MEASURES, speedups, strict=True)
        ]
        log_progress(" | ".join(cells))
        rows.append([name, workload.shape, f"{len(workload.queries):,}", *cells])
        wrong_counts = count_wrong_queries(workload, results)
        checked_count = wrong_counts.pop("checked")
        wrong_summary = ", ".join(f"{peer} {count}" for peer, count in wrong_counts.items()) or "none"
        details.append(
            [
                name,
                report.format_duration(reference_time),
                f"{reference_time / results[KNN_NATIVE].batch:,.0f}x",
                f"{wrong_summary} of {checked_count:,}",
            ]
        )
    titles = ("Batch predict", "Fit and predict", "One row")
    if ratios:
        means = [f"**{geometric_mean(column):.1f}x**" for column in zip(*ratios.values(), strict=True)]
        rows.append(["Geometric mean", "", "", *means])
        report.plot_speedups(ratios, titles, options.out / "predict.png")
    return (
        report.format_table(["Workload", "Rows x features", "Queries", *titles], rows)
        + "\n"
        + report.format_table(
            ["Workload", "Pure Python (extrapolated)", "Our lead", "Queries that peers got wrong"], details
        )
        + skip_note
    )
