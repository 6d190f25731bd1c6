"""Times implementations on one workload: one screening run each, then interleaved rounds for the competitive ones."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from rich.console import Console
from rich.progress import track

from . import report
from .peers import FittedModel
from .workloads import Workload

KNN_NATIVE = "knn_native"
PAUSE_SECONDS = 0.12  # lets the previous library's spin-waiting threads go idle
MAX_BATCH_SECONDS = 4.0  # a peer whose batch time exceeds this keeps its extrapolated time
MEASURES = ("batch", "total", "one_row")
SPEEDUPS: dict[str, list[float]] = {measure: [] for measure in MEASURES}  # recorded during this process
T = TypeVar("T")


@dataclass
class TimingResult:
    """A fitted model and its minimum times over all rounds, in seconds."""

    model: FittedModel
    fit: float = math.inf
    batch: float = math.inf
    one_row: float = math.inf

    @property
    def total(self) -> float:
        return self.fit + self.batch


def track_progress(names: Iterable[str], name_filters: list[str]) -> Iterator[str]:
    console = Console(stderr=True)
    selected_names = [name for name in names if any(substring in name for substring in name_filters)]
    for name in track(selected_names, "Timing", console=console, auto_refresh=False, transient=True):
        console.print(name, highlight=False)
        yield name


def log_progress(text: str) -> None:
    print(f"    {text}", file=sys.stderr)


def time_call(call: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    start = time.perf_counter()
    value = call(*arguments)
    return time.perf_counter() - start, value


def measure_min_time(call: Callable[..., Any], *arguments: Any, seconds: float = 0.05) -> float:
    """Return the minimum duration of `call`, which is repeated until the durations sum to `seconds`."""
    durations = [time_call(call, *arguments)[0]]
    while sum(durations) < seconds:
        durations.append(time_call(call, *arguments)[0])
    return min(durations)


def measure_latencies(call: Callable[[Any], Any], rows: list[Any], seconds: float = 0.05) -> list[float]:
    durations = []
    deadline = time.perf_counter() + seconds
    while len(durations) < 3 or time.perf_counter() < deadline:
        durations.append(time_call(call, rows[len(durations) % len(rows)])[0])
    return durations


def extrapolate_batch_time(call: Callable[[np.ndarray], Any], queries: np.ndarray) -> float:
    """Return the time for all `queries`, extrapolated from the first prefix that runs long enough to time reliably."""
    time_call(call, queries[:2])
    subset_size = 8
    while True:
        subset = queries[:subset_size]
        seconds = time_call(call, subset)[0]
        if len(subset) == len(queries) or seconds > (0.1 if subset_size > 256 else 0.3):
            return seconds * len(queries) / len(subset)
        subset_size *= 8 if seconds < 0.01 else 3


def run_benchmark(
    implementations: dict[str, Callable[..., FittedModel]],
    workload: Workload,
    rounds: int = 3,
    enabled_measures: tuple[str, ...] = MEASURES,
) -> dict[str, TimingResult]:
    rows = [workload.queries[index : index + 1] for index in range(min(500, len(workload.queries)))]
    results: dict[str, TimingResult] = {}

    @contextmanager
    def isolate_run(name: str) -> Iterator[None]:
        time.sleep(PAUSE_SECONDS if name in results else PAUSE_SECONDS / 4)
        try:
            yield
        except Exception as error:
            if name.startswith(KNN_NATIVE):
                raise
            log_progress(f"{name} failed and is excluded: {type(error).__name__}: {str(error)[:80]}")
            results.pop(name, None)

    for name, fit in implementations.items():
        with isolate_run(name):
            seconds, model = time_call(fit, workload.X, workload.y, workload.k)
            one_row = math.inf
            if "one_row" in enabled_measures:
                one_row = statistics.median(measure_latencies(model.call, rows, 0.01))
            batch = extrapolate_batch_time(model.call, workload.queries)
            results[name] = TimingResult(model, fit=seconds, batch=batch, one_row=one_row)

    def is_competitive(name: str, measure: str) -> bool:
        best = min(getattr(result, measure) for other, result in results.items() if not other.startswith(KNN_NATIVE))
        if name.startswith(KNN_NATIVE):
            best = getattr(results[KNN_NATIVE], measure)
        # A screening run of about a millisecond is dominated by noise.
        tolerance = 0 if measure == "one_row" else 5e-4
        return getattr(results[name], measure) < 2.5 * best + tolerance

    remeasured = {name: {measure for measure in enabled_measures if is_competitive(name, measure)} for name in results}
    for name, measures in remeasured.items():
        if results[name].batch > MAX_BATCH_SECONDS and not name.startswith(KNN_NATIVE):
            measures -= {"batch", "total"}
        if measures - {"one_row"}:
            results[name].batch = math.inf
    for _ in range(rounds):
        for name in [name for name in results if remeasured[name]]:
            result = results[name]
            measures = remeasured[name]
            with isolate_run(name):
                if "total" in measures:
                    result.fit = min(
                        result.fit,
                        measure_min_time(implementations[name], workload.X, workload.y, workload.k, seconds=0.02),
                    )
                if measures - {"one_row"}:
                    result.batch = min(result.batch, measure_min_time(result.model.call, workload.queries))
                if "one_row" in measures:
                    result.one_row = min(result.one_row, statistics.median(measure_latencies(result.model.call, rows)))
    return results


def record_speedup(times: dict[str, float], measure: str) -> tuple[str, float]:
    """Return the fastest peer's name and its time divided by knn_native's, and append that ratio to `SPEEDUPS`."""
    peer = min((name for name in times if not name.startswith(KNN_NATIVE)), key=times.__getitem__)
    speedup = times[peer] / times[KNN_NATIVE]
    SPEEDUPS[measure].append(speedup)
    return peer, speedup


def record_result_speedup(results: dict[str, TimingResult], measure: str) -> tuple[str, float]:
    return record_speedup({name: getattr(result, measure) for name, result in results.items()}, measure)


def format_speedup(times: dict[str, float], measure: str) -> str:
    """Format knn_native's time and, if `times` includes a peer, the speedup over the fastest peer."""
    if len(times) == 1:
        return report.format_duration(times[KNN_NATIVE])
    peer, ratio = record_speedup(times, measure)
    return f"{report.format_duration(times[KNN_NATIVE])}, **{ratio:.1f}x** {peer}"


def measure_after_pause(call: Callable[[], Any]) -> float:
    time.sleep(PAUSE_SECONDS)
    return measure_min_time(call)


def compare_calls(
    calls: dict[str, Callable[[], Any]], measure: str = "batch", extrapolated: dict[str, float] | None = None
) -> str:
    """Time `calls` and format the speedup. A peer is timed again only if it is within 2x of the fastest peer.

    `extrapolated` has estimates for some peers. One above MAX_BATCH_SECONDS is kept in place of a first timing.
    """
    slow_times = {name: seconds for name, seconds in (extrapolated or {}).items() if seconds > MAX_BATCH_SECONDS}
    times = {name: slow_times.get(name) or measure_after_pause(call) for name, call in calls.items()}
    best = min((seconds for name, seconds in times.items() if name != KNN_NATIVE), default=0)
    for name, call in calls.items():
        if name == KNN_NATIVE or times[name] < 2 * best:
            times[name] = min(times[name], measure_after_pause(call))
    return format_speedup(times, measure)
