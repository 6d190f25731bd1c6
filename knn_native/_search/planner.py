"""Chooses the engine for a set of rows.

The pruning rate of a tree or a bound depends on the data, not only on its shape. So the planner builds the candidate
engines, probes each with a few queries, and keeps the cheapest. `choose_next_step` is a pure function of the scans'
minimum costs and the probe results so far. `choose_engine` executes its decisions.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from knn_native import _native
from knn_native._native import Event
from knn_native._native.threads import choose_thread_count
from knn_native._search import costs, engines
from knn_native._search.bound_tuning import find_principal_directions, sample_rows
from knn_native._search.costs import CostTable, EngineKind, IndexConfig, Shape
from knn_native._search.engines import Engine, EngineFactory
from knn_native._sparse import Rows, SparseRows
from knn_native._types import Array

ALWAYS_TREE_FEATURES = 4
ALWAYS_TREE_VALUES = 2048
ALWAYS_TRIED_TREE_VALUES = 1 << 16
PRUNING_SAMPLE_ROWS = 1024
MAX_PROBES = 12
SPARSE_PROBES = 3


class Choice(NamedTuple):
    factory: EngineFactory
    engine: Engine
    cost: float  # of a single query


class Budget(NamedTuple):
    """The cost limits above which an index is replaced by a fallback, for queries unlike the training rows."""

    per_query: float  # above this cost, the float32 scan is cheaper
    excess_budget: float  # the total excess over `per_query`, across calls, that justifies building a fallback


UNLIMITED = Budget(1e200, 1e200)  # finite, because 0 queries times infinity is NaN


@dataclass
class ProbeResults:
    """The planner's measurements so far."""

    visited_fraction: float | None = None  # the fraction of a sample's rows that a query visits in a tree
    typical_rdist: float = math.inf  # between a query and its k-th neighbour
    costs: dict[EngineKind, float] = field(default_factory=dict)  # per query, for each engine probed


def list_candidate_scans(table: CostTable, config: IndexConfig, shape: Shape) -> dict[EngineKind, float]:
    """Return the minimum cost of each candidate scan, cheapest first."""
    if config.algorithm in ("kd_tree", "ball_tree") and config.distance in costs.TREE_DISTANCES:
        return {}
    if config.distance not in costs.FLOAT32_BOUNDS:
        return {EngineKind.EXACT_SCAN: costs.estimate_min_scan_cost(table, EngineKind.EXACT_SCAN, config, shape)}
    kinds = EngineKind.INT8_SCAN, EngineKind.FLOAT32_SCAN, EngineKind.EXACT_SCAN
    min_costs = {kind: costs.estimate_min_scan_cost(table, kind, config, shape) for kind in kinds}
    has_int8 = config.distance in costs.INT8_DISTANCES and shape.n_features <= _native.kernels.MAX_INT8_FEATURES
    if not has_int8 or min_costs[EngineKind.INT8_SCAN] >= 0.85 * min_costs[EngineKind.FLOAT32_SCAN]:
        del min_costs[EngineKind.INT8_SCAN]
    return dict(sorted(min_costs.items(), key=lambda pair: pair[1]))


def choose_next_step(
    config: IndexConfig, shape: Shape, scans: dict[EngineKind, float], probe_results: ProbeResults
) -> EngineKind | Literal["sample"] | None:
    """Return the engine to probe next, "sample" to run `estimate_pruning`, or None to keep the best so far."""
    probed_costs = probe_results.costs
    visited_fraction = probe_results.visited_fraction
    best_cost = min(probed_costs.values(), default=math.inf)
    min_scan_cost = min(scans.values(), default=math.inf)
    has_bound = config.distance in costs.TREE_DISTANCES
    may_try_tree = has_bound and config.algorithm != "brute" and EngineKind.TREE not in probed_costs
    is_large = shape.n_samples > 4 * PRUNING_SAMPLE_ROWS or shape.n_features > 32
    if visited_fraction is None and scans and has_bound and (is_large or config.algorithm == "brute"):
        return "sample"
    # Even if the sample shows no structure, a tree prunes well when n_samples is large relative to 2 ** n_features.
    is_dense = 2.0 ** min(shape.n_features, 64) < 4 * shape.n_samples
    max_fraction = 0.8 if shape.n_samples > 8 * PRUNING_SAMPLE_ROWS else 0.6
    has_structure = visited_fraction is None or visited_fraction < max_fraction
    # A small table's sample has too few leaves to show structure, and its full tree is cheap to build.
    is_small = (
        shape.n_samples < costs.SMALL_TREE_ROWS and shape.n_samples * shape.n_features <= ALWAYS_TRIED_TREE_VALUES
    )
    if may_try_tree and (has_structure or is_dense or is_small):
        return EngineKind.TREE
    may_try_projection = EngineKind.INT8_SCAN in scans and EngineKind.PROJECTED_SCAN not in probed_costs
    if may_try_projection and best_cost > min_scan_cost / 4 and costs.is_projection_worthwhile(config, shape):
        return EngineKind.PROJECTED_SCAN
    for kind, min_cost in scans.items():
        if kind not in probed_costs and min_cost < best_cost:
            return kind
    # Duplicates or tight clusters can be too small a fraction of the rows to appear in the sample.
    if may_try_tree and (probe_results.typical_rdist == 0 or best_cost > 2 * min_scan_cost):
        return EngineKind.TREE
    return None


def should_skip_probing(config: IndexConfig, shape: Shape) -> bool:
    """Return whether the table is so small or low-dimensional that probing would cost more than it can save."""
    is_small = shape.n_samples * shape.n_features <= ALWAYS_TREE_VALUES or shape.n_features <= ALWAYS_TREE_FEATURES
    return is_small and config.algorithm == "auto" and config.distance in costs.TREE_DISTANCES


def choose_engine(config: IndexConfig, rows: Rows, n_jobs: int | None, queries: Array | None = None) -> Choice:
    """Build the cheapest engine for `queries`, or by default for queries distributed like `rows`."""
    if isinstance(rows, SparseRows):
        factory = engines.make_engine_factory(EngineKind.INVERTED_INDEX, config, rows)
        engine = factory.build(rows, 1)
        sample = rows[:: 1 + len(rows) // SPARSE_PROBES]
        return Choice(factory, engine, probe_engine(config, factory, engine, sample, math.inf, 1)[0])
    table = costs.get_cost_table()
    shape = Shape(len(rows), rows.shape[1], rows.itemsize)
    thread_count = choose_thread_count(n_jobs, costs.estimate_build_cost(shape.n_samples, shape.n_features))
    if queries is None and should_skip_probing(config, shape):
        factory = engines.make_engine_factory(EngineKind.TREE, config, rows)
        return Choice(factory, factory.build(rows, thread_count), costs.estimate_tree_cost(table, config, shape))

    probes = sample_rows(rows if queries is None else queries, min(MAX_PROBES, 4 + shape.n_samples // 256))
    scans = list_candidate_scans(table, config, shape)
    probe_results = ProbeResults()
    best_choice = None
    while (step := choose_next_step(config, shape, scans, probe_results)) is not None:
        if step == "sample":
            probe_results.visited_fraction, probe_results.typical_rdist = estimate_pruning(config, rows, probes)
            continue
        probe_results.costs[step] = math.inf
        basis = None
        if step is EngineKind.PROJECTED_SCAN:
            basis = find_principal_directions(rows, probe_results.typical_rdist)
            if basis is None:
                continue
        factory = engines.make_engine_factory(step, config, rows, probe_results.typical_rdist, basis)
        engine = factory.build(rows, thread_count)
        # A probe aborts once it costs far more than an alternative. The float32 scan's estimate is the most reliable.
        fallback_kinds = {EngineKind.FLOAT32_SCAN, EngineKind.EXACT_SCAN} - probe_results.costs.keys()
        min_cost = min(probe_results.costs.values())
        best_cost = min([min_cost, *(scans[kind] for kind in fallback_kinds if kind in scans)])
        is_tree = step is EngineKind.TREE
        if is_tree:
            best_cost *= costs.estimate_packet_speedup(config, shape)
        single_query_cost, rdist = probe_engine(config, factory, engine, probes, best_cost, n_jobs)
        probe_results.costs[step] = (
            costs.estimate_batch_cost(table, config, shape, single_query_cost) if is_tree else single_query_cost
        )
        probe_results.typical_rdist = min(probe_results.typical_rdist, rdist)
        if best_choice is None or probe_results.costs[step] < min_cost:
            best_choice = Choice(factory, engine, single_query_cost)
    assert best_choice is not None
    return best_choice


def probe_engine(
    config: IndexConfig, factory: EngineFactory, engine: Engine, queries: Rows, best_cost: float, n_jobs: int | None
) -> tuple[float, float]:
    """Return the mean cost and median k-th rdist of `queries`, or infinities if the cost far exceeds `best_cost`."""
    k = min(config.k + 1, engine.n_samples)  # a training row finds itself
    thread_count = 1
    extra_budget = 4 * best_cost
    if factory.kind is not EngineKind.TREE:  # a scan starts all queries at once, and its first panels cost the most
        thread_count = choose_thread_count(n_jobs, engine.n_samples * factory.event_costs[Event.PANEL] / 4)
        extra_budget *= len(queries)
    events = np.zeros(len(Event))
    searcher = engines.make_searcher(config, factory, (engine,))
    result = searcher.find_nearest(
        queries, k, thread_count, budget_per_query=2 * best_cost, extra_budget=extra_budget, events=events
    )
    if result is None:
        return math.inf, math.inf
    cost = float((events * factory.event_costs).sum()) / len(queries)
    kth_rdists = sorted(result[0][:, -1].tolist())
    return cost, kth_rdists[len(queries) // 2]


def estimate_pruning(config: IndexConfig, rows: Array, probes: Array) -> tuple[float, float]:
    """Return the fraction of rows that a query visits in a tree on a sample, and the typical neighbour rdist."""
    sample = sample_rows(rows, min(PRUNING_SAMPLE_ROWS, max(64, len(rows) // 4)))
    rows_visited = np.zeros(len(Event))
    rows_visited[Event.EXACT_STRIP] = costs.STRIP_ROWS
    factory = EngineFactory(
        EngineKind.TREE, lambda rows, thread_count: _native.kernels.TreeEngine(rows, False, thread_count), rows_visited
    )
    visited_count, rdist = probe_engine(config._replace(k=1), factory, factory.build(sample, 1), probes, math.inf, 1)
    return visited_count / len(sample), rdist


def compute_budget(config: IndexConfig, choice: Choice) -> Budget:
    """Return the budget relative to the float32 scan, since atypical queries can make a tree or a bound slower."""
    n_samples, n_features = choice.engine.n_samples, choice.engine.n_features
    is_int8 = choice.factory.kind in (EngineKind.INT8_SCAN, EngineKind.PROJECTED_SCAN)
    has_fallback = is_int8 or (config.algorithm == "auto" and config.distance in costs.FLOAT32_BOUNDS)
    if (
        not has_fallback
        or choice.factory.kind is EngineKind.INVERTED_INDEX
        or n_samples * n_features <= ALWAYS_TREE_VALUES
    ):
        return UNLIMITED
    scan_cost = costs.estimate_min_scan_cost(
        costs.get_cost_table(), EngineKind.FLOAT32_SCAN, config._replace(k=1), Shape(n_samples, n_features)
    )
    return Budget(max(1.3 * scan_cost, 2 * choice.cost), 1e6 + costs.estimate_build_cost(n_samples, n_features))
