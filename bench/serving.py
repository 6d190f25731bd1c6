"""Serving metrics: one-row latency, threads, import time, idle CPU and appending."""

import compileall
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import knn_native
from knn_native import KNeighborsRegressor

from . import peers, report, workloads
from .timing import measure_latencies, measure_min_time, time_call, track_progress

ReportRows = list[tuple[str, str]]


def measure_latency(workload: workloads.Workload) -> ReportRows:
    """Report p50 and p99 latency. The peers receive pre-scaled rows, while knn_native's time includes scaling."""
    model = KNeighborsRegressor(workload.k, scale="standard").fit(workload.X, workload.y)
    calls = {"`predict_one`, a list": (model.predict_one, workload.queries.tolist())}
    calls["`predict_one`, an array"] = (model.predict_one, list(workload.queries))
    for name, fit in peers.list_regressors(workload.X.shape[1]).items():
        calls[name] = (fit(workload.X, workload.y, workload.k).call, list(workload.queries[:, None]))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(3):
        for name, (call, rows) in calls.items():
            time.sleep(0.1)
            times[name] += measure_latencies(call, rows, 0.1)
    peer = min(list(calls)[2:], key=lambda name: np.median(times[name]))
    return [
        (f"{name}: p50, p99", ", ".join(map(report.format_duration, np.percentile(times[name], [50, 99]))))
        for name in (*list(calls)[:2], peer)
    ]


def measure_throughput(workload: workloads.Workload) -> ReportRows:
    model = KNeighborsRegressor(workload.k, scale="standard", n_jobs=1).fit(workload.X, workload.y)

    def measure_call_rate(call: Callable[[Any], Any], arguments: list[Any], thread_count: int) -> float:
        with ThreadPoolExecutor(thread_count) as pool:
            return sum(pool.map(lambda _: len(measure_latencies(call, arguments, 0.5)), range(thread_count))) / 0.5

    report_rows = []
    for name, call, arguments in (
        ("`predict_one`", model.predict_one, workload.queries.tolist()),
        ("`predict` on 100 rows", model.predict, [workload.queries[:100], workload.queries[100:200]]),
    ):
        one_thread_rate = measure_call_rate(call, arguments, 1)
        two_thread_rate = measure_call_rate(call, arguments, 2)
        report_rows.append(
            (
                f"{name}: calls a second from one Python thread, and from two",
                f"{one_thread_rate:,.0f}, {two_thread_rate:,.0f}",
            )
        )
    return report_rows


def measure_import_time(_: workloads.Workload) -> ReportRows:
    code = "import numpy, time; start = time.perf_counter(); from knn_native import KNeighborsRegressor"
    code += "; print(time.perf_counter() - start)"
    compileall.compile_dir(Path(knn_native.__file__).parent, quiet=1)  # as installing a wheel does
    seconds = np.median([float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7)])
    return [("Importing `KNeighborsRegressor`, after NumPy", report.format_duration(seconds))]


def measure_idle_cpu(workload: workloads.Workload) -> ReportRows:
    model = KNeighborsRegressor(workload.k).fit(workload.X, workload.y)
    cpu_seconds = 0.0
    time.sleep(0.5)
    for _ in range(400):
        model.predict(workload.queries[:200])
        start = time.process_time()
        time.sleep(0.005)
        cpu_seconds += time.process_time() - start
    return [("CPU used between 200 threaded calls a second", f"{cpu_seconds / 2:.1%} of a core")]


def measure_appends(_: workloads.Workload) -> ReportRows:
    X, y, queries, k = workloads.make_gaussian(1_000_000, 3, 5000)
    model = KNeighborsRegressor(k)
    fit_time = measure_min_time(model.fit, X, y, seconds=0.5)
    single_append_time = sum(
        time_call(model.partial_fit, queries[index : index + 1], y[index : index + 1])[0] for index in range(1000)
    )
    model.fit(X[:1000], y[:1000])
    total_append_time = 0.0
    slowdowns = []
    checkpoints = set(np.geomspace(20, 10_000, 30).astype(int) * 100)
    for end in range(1100, len(X) + 1, 100):
        total_append_time += time_call(model.partial_fit, X[end - 100 : end], y[end - 100 : end])[0]
        if end in checkpoints:
            models = model, KNeighborsRegressor(k).fit(X[:end], y[:end])
            batch_times = [measure_min_time(candidate.predict, queries) for candidate in models]
            latencies = [np.median(measure_latencies(candidate.predict_one, list(queries))) for candidate in models]
            slowdowns.append(max(batch_times[0] / batch_times[1], latencies[0] / latencies[1]))
    return [
        ("Adding 1,000 rows one at a time to 1M x 3", f"{single_append_time / fit_time:.1f} fits"),
        ("Growing from 1,000 to 1M rows, 100 at a time", f"{total_append_time / fit_time:.1f} fits of the final size"),
        (
            "Queries along the way, against a fresh fit's: median, worst",
            f"{np.median(slowdowns):.2f}x, {max(slowdowns):.2f}x",
        ),
    ]


def run_suite(options: Namespace) -> str:
    name = "california" if options.data else "diamonds"
    workload = workloads.list_workloads(options.data)[name]()
    benchmarks = {
        "latency": measure_latency,
        "throughput": measure_throughput,
        "import": measure_import_time,
        "idle": measure_idle_cpu,
        "append": measure_appends,
    }
    report_rows = [
        row
        for benchmark_name in track_progress(benchmarks, options.only)
        for row in benchmarks[benchmark_name](workload)
    ]
    return report.format_table([f"Measure ({name}, k={workload.k})", "Result"], report_rows)
