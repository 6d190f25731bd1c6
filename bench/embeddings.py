"""Inner product and cosine search on embeddings, against faiss's flat index."""

from argparse import Namespace
from functools import partial

import faiss
import numpy as np

import knn_native

from . import report
from .peers import FittedModel
from .timing import KNN_NATIVE, format_speedup, log_progress, run_benchmark, track_progress
from .workloads import Workload, list_workloads, make_gaussian

METRICS = ("inner_product", "cosine")
MEASURES = {"batch": "Batch", "total": "Fit and batch", "one_row": "One row"}


def fit_native(metric: str, X: np.ndarray, _: np.ndarray, k: int) -> FittedModel:
    return FittedModel(knn_native.NearestNeighbors(k, metric=metric).fit(X).kneighbors)


def fit_faiss(metric: str, X: np.ndarray, _: np.ndarray, k: int) -> FittedModel:
    def prepare_rows(rows: np.ndarray) -> np.ndarray:
        if metric == "cosine":
            rows = rows.copy()
            faiss.normalize_L2(rows)
        return rows

    index = faiss.IndexFlatIP(X.shape[1])
    index.add(prepare_rows(X))
    return FittedModel(lambda queries: index.search(prepare_rows(queries), k))


def vary_norms(workload: Workload) -> Workload:
    """Give the rows log-normal lengths and the queries another scale, as the factors of a recommender have."""
    lengths = np.random.default_rng(0).lognormal(0, 0.3, (len(workload.X), 1)).astype(np.float32)
    return workload._replace(X=workload.X * lengths, queries=workload.queries * 20)


def run_suite(options: Namespace) -> str:
    workloads = {"Gaussian 128": make_gaussian(10_000 if options.quick else 100_000, 128, 2000, np.float32)}
    if options.data:
        embeddings = list_workloads(options.data)["embeddings"]()
        workloads |= {"embeddings": embeddings, "embeddings, varied norms": vary_norms(embeddings)}
    cases = {f"{name}, {metric}": (workload, metric) for name, workload in workloads.items() for metric in METRICS}
    table = []
    for name in track_progress(cases, options.only):
        workload, metric = cases[name]
        implementations = {KNN_NATIVE: partial(fit_native, metric), "faiss": partial(fit_faiss, metric)}
        results = run_benchmark({**implementations}, workload, rounds=1 if options.quick else 3)
        table.append([name, workload.shape])
        for measure in MEASURES:
            times = {implementation: getattr(result, measure) for implementation, result in results.items()}
            table[-1].append(format_speedup(times, measure))
        log_progress(" | ".join(table[-1]))
    return report.format_table(["Workload", "Shape", *MEASURES.values()], table)
