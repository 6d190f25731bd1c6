"""The latency of filtered queries and intervals while rows are appended, corrected and removed.

The stream runs twice from the same model. The work of each call is deterministic, so the lesser of its two times
removes most of the machine's noise. The table gives the worst time both with and without that.
"""

import copy
import gc
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from knn_native import KNeighborsRegressor, col, row_id, within_km

from . import report
from .filtering import SHAPES, K, Listings
from .timing import log_progress, time_call, track_progress
from .workloads import make_gaussian

QUERY_COUNT = 50
RUN_COUNT = 2
ACTIONS = "replace", "append", "remove"
BULK_WRITE_COUNT = 4  # together they cause segment merges, recalibrations and a compaction


def list_queries(listings: Listings) -> dict[str, Callable[[Any, np.ndarray], Any]]:
    district = listings.districts[3]
    own_ids = listings.ids[:50].tolist()
    disc = within_km("lat", "lon", center=(51.5, -0.1), km=2)
    return {
        "district and days": lambda model, row: model.predict(row, where={"district": district, "day": (100, 350)}),
        "text range": lambda model, row: model.predict(
            row, where=(col("seller") >= "seller 10") & (col("seller") < "seller 101")
        ),
        "`~is_in` 50 ids": lambda model, row: model.predict(row, where=~row_id().is_in(own_ids)),
        "`within_km`": lambda model, row: model.predict(row, where=disc),
        "interval": lambda model, row: model.predict_interval(row),
        "interval in a district": lambda model, row: model.predict_interval(row, where=col("district") == district),
    }


def benchmark_stream(shape: str, step_count: int) -> list[list[str]]:
    row_count, feature_count, dtype = SHAPES[shape]
    workload = make_gaussian(row_count, feature_count, QUERY_COUNT, dtype)
    listings = Listings(row_count)
    attributes = listings.get_attributes()
    fitted = KNeighborsRegressor(K).fit(workload.X, workload.y, ids=listings.ids, attributes=attributes)
    queries = list_queries(listings)
    rows = workload.queries[:, None]
    warm_times = {}
    for name, query in queries.items():
        for row in rows:
            query(fitted, row)
        warm_times[name] = np.median([time_call(query, fitted, row)[0] for row in rows])
    gc.collect()
    gc.freeze()  # as a service does, so that no collection walks the million ids that this benchmark holds

    def run_stream() -> dict[str, list[float]]:
        model = copy.copy(fitted)
        rng = np.random.default_rng(0)
        old_ids = rng.permutation(listings.ids)
        bulk_interval = step_count // (BULK_WRITE_COUNT + 1) + 1
        times: dict[str, list[float]] = {name: [] for name in ("one-row write", "bulk write", *queries)}
        used_count = 0
        for step in range(step_count):
            is_bulk = step % bulk_interval == bulk_interval - 1
            count = row_count // 8 if is_bulk else 1
            ids = old_ids[used_count : used_count + count]
            used_count += count
            action = ACTIONS[(step // bulk_interval if is_bulk else step) % len(ACTIONS)]
            if action == "append":
                ids = np.array([f"new {row_id}" for row_id in ids], object)
            source = rng.integers(row_count, size=count)
            new_attributes = {name: values[source] for name, values in attributes.items()}
            new_attributes["seller"] = [f"new seller {step}"] * count
            X = rng.standard_normal((count, feature_count), dtype)
            if action == "remove":
                seconds = time_call(model.remove, ids)[0]
            else:
                options = {"ids": ids, "attributes": new_attributes}
                seconds = time_call(partial(model.partial_fit, X, workload.y[source], **options))[0]
            times["bulk write" if is_bulk else "one-row write"].append(seconds)
            for name in np.roll(list(queries), step).tolist():  # each is the first after a write in turn
                times[name].append(time_call(queries[name], model, rows[step % QUERY_COUNT])[0])
        return times

    runs = [run_stream() for _ in range(RUN_COUNT)]
    table = []
    for name in runs[0]:
        times = np.min([run[name] for run in runs], axis=0)
        durations = [*np.percentile(times, [50, 99]), times.max(), max(max(run[name]) for run in runs)]
        warm_time = warm_times.get(name)
        warm_cells = (
            [report.format_duration(warm_time), f"**{times.max() / warm_time:.1f}x**"] if warm_time else ["", ""]
        )
        table.append([shape, name, *map(report.format_duration, durations), *warm_cells])
        log_progress(" | ".join(table[-1]))
    return table


def run_suite(options: Namespace) -> str:
    step_counts = {"100,000 x 128": 300} if options.quick else {"1M x 8": 6000, "200,000 x 384": 600}
    rows = [
        row
        for shape in track_progress(step_counts, options.only)
        for row in benchmark_stream(shape, step_counts[shape])
    ]
    header = ["Rows", "Call", "p50", "p99", "Worst", "Worst with noise", "Warm median", "Worst over warm"]
    return report.format_table(header, rows)
