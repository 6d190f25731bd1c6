"""Fits the cost table to this CPU, and reports the slowdown of the planner's choices against the fastest engine.

Each engine is timed on one thread over a range of shapes, while it counts its events. The costs are the non-negative
least-squares fit of those times, by relative error. To adopt them, copy the printed table into
knn_native/_search/costs.py and the JSON file into bench/measurements/. The tests check that the two agree.
"""

import json
import math
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from knn_native import _native
from knn_native._native import Event
from knn_native._search import costs, engines, planner
from knn_native._search.bound_tuning import sample_rows
from knn_native._search.costs import CostTable, EngineKind, IndexConfig, Shape

CYCLES_PER_SECOND = 3e9
SECONDS_PER_CASE = 0.04
ENGINES = (EngineKind.TREE, EngineKind.EXACT_SCAN, EngineKind.FLOAT32_SCAN, EngineKind.INT8_SCAN)


class Case(NamedTuple):
    """Gaussian rows that span `rank` dimensions."""

    n_samples: int
    n_features: int
    rank: int
    k: int

    def generate_data(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        rows = rng.standard_normal((self.n_samples + 4000, self.rank))
        if self.rank < self.n_features:
            rows = rows @ rng.standard_normal((self.rank, self.n_features))
        return rows[4000:], rows[:4000]


CASES = [
    Case(n_samples, n_features, rank, k)
    for n_samples, n_features, rank in [
        (300, 8, 8), (300, 200, 200), (3000, 3, 3), (3000, 8, 8), (3000, 32, 32), (3000, 32, 4), (3000, 400, 400),
        (40_000, 5, 5), (40_000, 10, 10), (40_000, 16, 16), (40_000, 64, 6), (40_000, 128, 128), (20_000, 500, 500),
        (600_000, 8, 8),
    ]
    for k in (1, 10, 50, 200)
]  # fmt: skip


class Measurement(NamedTuple):
    case: Case
    engine: str
    events: dict[str, float]  # per query; PANEL is counted in rows, since the panel size depends on the build
    cycles: float

    def estimate_cost(self, table: CostTable) -> float:
        shape = Shape(self.case.n_samples, self.case.n_features)
        config = IndexConfig(k=self.case.k)
        event_costs = costs.compute_event_costs(table, EngineKind[self.engine], config, shape)
        event_costs[Event.PANEL] /= _native.kernels.ROWS_PER_PANEL
        return sum(count * event_costs[Event[name]] for name, count in self.events.items())


def measure_engine(case: Case, kind: EngineKind, rows: np.ndarray, queries: np.ndarray) -> Measurement:
    config = IndexConfig(k=case.k)
    _, typical_rdist = planner.estimate_pruning(config, rows, sample_rows(rows, 12))
    factory = engines.make_engine_factory(kind, config, rows, typical_rdist)
    searcher = engines.make_searcher(config, factory, (factory.build(rows, 1),))

    def time_queries(query_count: int) -> tuple[float, np.ndarray]:
        events = np.zeros(len(Event))
        start = time.perf_counter()
        searcher.find_nearest(queries[:query_count], case.k, 1, events=events)
        return (time.perf_counter() - start) / query_count, events / query_count

    query_count = int(np.clip(SECONDS_PER_CASE / time_queries(12)[0], 24, len(queries)))
    seconds, events = min((time_queries(query_count) for _ in range(3)), key=lambda pair: pair[0])
    events[Event.PANEL] *= _native.kernels.ROWS_PER_PANEL
    event_counts = {event.name: float(f"{events[event]:.4g}") for event in Event if events[event]}
    return Measurement(case, kind.name, event_counts, round(seconds * CYCLES_PER_SECOND))


def fit_cost_table(measurements: list[Measurement]) -> CostTable:
    """Return the least-squares cost table. A cost whose events occur in no measurement is 0."""
    unit_tables = [CostTable(*unit_table) for unit_table in np.eye(len(CostTable._fields))]
    relative_costs = np.array(
        [
            [measurement.estimate_cost(unit_table) / measurement.cycles for unit_table in unit_tables]
            for measurement in measurements
        ]
    )
    column_norms = np.linalg.norm(relative_costs, axis=0)
    column_norms[column_norms == 0] = 1
    solution, _ = nnls(relative_costs / column_norms, np.ones(len(relative_costs)))
    return CostTable(*(float(f"{cost:.2g}") for cost in solution / column_norms))


def compute_regrets(table: CostTable, measurements: list[Measurement]) -> Iterator[float]:
    """Yield, for each case, the time of the engine with the lowest cost under `table`, divided by the minimum time."""
    for case in dict.fromkeys(measurement.case for measurement in measurements):
        case_measurements = [measurement for measurement in measurements if measurement.case == case]
        selected_measurement = min(case_measurements, key=lambda measurement: measurement.estimate_cost(table))
        yield selected_measurement.cycles / min(measurement.cycles for measurement in case_measurements)


def read_measurements(text: str) -> list[Measurement]:
    return [Measurement(Case(*case), *fields) for case, *fields in json.loads(text)]


def run_suite(options: Namespace) -> str:
    from . import report

    measurements = []
    table_rows = []
    for case in CASES[:: 4 if options.quick else 1]:
        rows, queries = case.generate_data()
        case_measurements = [measure_engine(case, kind, rows, queries) for kind in ENGINES]
        measurements += case_measurements
        fastest = min(case_measurements, key=lambda measurement: measurement.cycles)
        selected_measurement = planner.choose_engine(IndexConfig(k=case.k), rows, 1).factory.kind
        cycles = next(
            (
                measurement.cycles
                for measurement in case_measurements
                if measurement.engine == selected_measurement.name
            ),
            math.nan,
        )
        table_rows.append([*case, fastest.engine, selected_measurement.name, f"{cycles / fastest.cycles:.2f}"])
    path = options.out / f"{_native.ISA}.json"
    path.write_text("[\n" + ",\n".join(map(json.dumps, measurements)) + "\n]\n")
    fitted = fit_cost_table(measurements)
    current_table = costs.get_cost_table()
    errors = np.array([measurement.estimate_cost(fitted) / measurement.cycles for measurement in measurements])
    return (
        report.format_table(["Rows", "Features", "Rank", "k", "Fastest engine", "Chosen", "Time lost"], table_rows)
        + f"\nThe current costs lose at most {max(compute_regrets(current_table, measurements)):.2f}x on the counted "
        f"events, and the fitted ones {max(compute_regrets(fitted, measurements)):.2f}x. "
        "Nine in ten fitted costs are between "
        f"{np.quantile(errors, 0.05):.2f} and {np.quantile(errors, 0.95):.2f} times the measured.\n\n"
        f"    {fitted}\n\nThe measurements are in {path}.\n"
        "A cost of 0 may be one that no case exercised, so do not adopt the table of a --quick run.\n"
    )
