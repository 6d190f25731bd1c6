"""How time and memory scale with the thread count and the row count."""

import tracemalloc
from argparse import Namespace

import numpy as np

from knn_native import KNeighborsRegressor

from . import report
from .timing import measure_min_time, track_progress
from .workloads import make_gaussian

SHAPES = {"tree": (1_000_000, 3, 500_000, np.float64), "scan": (100_000, 128, 2000, np.float32)}


def run_suite(options: Namespace) -> str:
    rows = []
    for name in track_progress(SHAPES, options.only):
        base_row_count, feature_count, query_count, dtype = SHAPES[name]
        min_row_count = base_row_count // 10 if options.quick else base_row_count
        for row_count in min_row_count, 10 * min_row_count:
            workload = make_gaussian(row_count, feature_count, query_count, dtype)
            tracemalloc.start()
            model = KNeighborsRegressor(workload.k).fit(workload.X, workload.y)
            model_bytes = tracemalloc.get_traced_memory()[0] - workload.y.nbytes
            tracemalloc.stop()
            fit_time = measure_min_time(model.fit, workload.X, workload.y, seconds=1)
            times = {1: np.inf, 2: np.inf}
            for thread_count in (1, 2) * 3:
                model.n_jobs = thread_count
                times[thread_count] = min(times[thread_count], measure_min_time(model.predict, workload.queries))
            rate = f"{workload.X.size * query_count / times[2] / 1e9:.0f}" if name == "scan" else ""
            cells = [report.format_duration(fit_time), report.format_duration(times[2]), f"{times[1] / times[2]:.2f}x"]
            rows.append(
                [name, workload.shape, f"{query_count:,}", *cells, f"{model_bytes / workload.X.nbytes:.2f}", rate]
            )
    header = [
        "Engine",
        "Rows x features",
        "Queries",
        "Fit",
        "Predict",
        "2 threads / 1",
        "Memory / X",
        "G multiply-adds/s",
    ]
    return report.format_table(header, rows)
