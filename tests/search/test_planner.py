"""The planner's engine choices, and their costs as computed from event counts."""

import math

import numpy as np
import pytest
from engines import build_index, compute_search_cost, count_events, find_nearest
from hard_data import assert_same, make_dataset, search_brute_force

from knn_native import _native
from knn_native._native import DistanceKind, Event
from knn_native._search import costs, planner
from knn_native._search.costs import EngineKind, IndexConfig, Shape
from knn_native._search.index import LocalIndex

TREE, EXACT, FLOAT32, INT8, PROJECTED, _ = EngineKind
needs_int8 = pytest.mark.skipif(not _native.kernels.HAS_INT8_DOT, reason="this CPU has no int8 dot product")


def list_planner_steps(family, config, shape, visited_fraction, relative_costs):
    """Return the planner's steps, given each engine's cost as a multiple of the minimum scan cost."""
    probe_results = planner.ProbeResults()
    steps = []
    scans = planner.list_candidate_scans(costs.COST_TABLES[family], config, shape)
    while (step := planner.choose_next_step(config, shape, scans, probe_results)) is not None:
        steps.append(step)
        if step == "sample":
            probe_results.visited_fraction = visited_fraction
        else:
            probe_results.costs[step] = relative_costs[step] * min(scans.values(), default=1)
    return steps


@pytest.mark.parametrize(
    ("family", "config", "shape", "visited_fraction", "relative_costs", "expected"),
    [
        ("avx2", IndexConfig(), Shape(100_000, 8), 0.3, {TREE: 0.2}, ["sample", TREE]),
        ("avx2", IndexConfig(), Shape(100_000, 128), 1.0, {INT8: 1.1}, ["sample", INT8]),
        ("avx512vnni", IndexConfig(), Shape(100_000, 128), 1.0, {INT8: 1.1}, ["sample", INT8]),
        ("baseline", IndexConfig(), Shape(100_000, 128), 1.0, {FLOAT32: 1.1}, ["sample", FLOAT32]),
        (
            "avx2",
            IndexConfig(),
            Shape(100_000, 128),
            1.0,
            {INT8: 9, FLOAT32: 3, TREE: 0.1},
            ["sample", INT8, FLOAT32, TREE],
        ),
        ("avx2", IndexConfig(), Shape(100_000, 64), 0.4, {TREE: 5, INT8: 1}, ["sample", TREE, INT8]),
        ("avx2", IndexConfig(k=1), Shape(60_000, 784), 1.0, {PROJECTED: 0.3}, ["sample", PROJECTED]),
        (
            "avx2",
            IndexConfig(k=1),
            Shape(60_000, 784),
            1.0,
            {PROJECTED: math.inf, INT8: 1},
            ["sample", PROJECTED, INT8],
        ),
        ("avx2", IndexConfig(k=1), Shape(200, 100), 1.0, {TREE: 0.5}, ["sample", TREE]),
        ("avx2", IndexConfig(k=300), Shape(300, 500), 1.0, {EXACT: 1}, ["sample", EXACT]),
        ("avx2", IndexConfig(DistanceKind.L1), Shape(100_000, 128), 1.0, {FLOAT32: 1}, ["sample", FLOAT32]),
        ("avx2", IndexConfig(algorithm="kd_tree"), Shape(100_000, 128), 1.0, {TREE: 99}, [TREE]),
        ("avx2", IndexConfig(algorithm="brute"), Shape(100_000, 128), 0.1, {INT8: 1}, ["sample", INT8]),
    ],
)
def test_planner_probes_only_engines_that_can_be_cheapest(
    family, config, shape, visited_fraction, relative_costs, expected
):
    assert list_planner_steps(family, config, shape, visited_fraction, relative_costs) == expected


@pytest.mark.parametrize("algorithm", ["auto", "kd_tree", "brute"])
def test_metric_without_bound_selects_exact_scan(monkeypatch, algorithm):
    rows, queries = make_dataset("gaussian", 300, 9, 3)
    expected = find_nearest(LocalIndex.build(IndexConfig(DistanceKind.L1), rows, 1), queries, 5)
    monkeypatch.delitem(costs.FLOAT32_BOUNDS, DistanceKind.L1)
    monkeypatch.setattr(costs, "TREE_DISTANCES", set(costs.FLOAT32_BOUNDS))
    index = LocalIndex.build(IndexConfig(DistanceKind.L1, algorithm=algorithm), rows, 1)
    assert index.factory.kind is EXACT
    assert_same(find_nearest(index, queries, 5), expected)


def test_low_dimensional_rows_select_tree():
    rng = np.random.default_rng(0)
    assert LocalIndex.build(IndexConfig(), rng.normal(size=(50_000, 6)), 1).factory.kind is TREE


def test_k_equal_to_n_samples_selects_exact_scan():
    rng = np.random.default_rng(0)
    assert LocalIndex.build(IndexConfig(k=300), rng.normal(size=(300, 500)), 1).factory.kind is EXACT


@pytest.mark.parametrize(("shape", "k"), [((400, 12), 1), ((1500, 10), 10)])
def test_small_dataset_selects_tree_despite_weak_pruning(monkeypatch, shape, k):
    """A packet that screens every row still costs less than a scan, which must refine each query's candidates."""
    monkeypatch.setattr(costs, "get_cost_table", lambda: costs.AVX2)
    assert LocalIndex.build(IndexConfig(k=k), np.random.default_rng(0).normal(size=shape), 1).factory.kind is TREE


@needs_int8
def test_int8_scan_is_selected_only_when_selective():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(20_000, 64))
    config = IndexConfig(algorithm="brute")
    assert LocalIndex.build(config, rows, 1).factory.kind is INT8
    rows += 40 * rng.choice([-1, 1], (len(rows), 1))
    assert LocalIndex.build(config, rows, 1).factory.kind is FLOAT32


@needs_int8
def test_wide_low_rank_rows_select_projected_scan():
    """With this shape and k=1, the projected scan has the lowest cost on every instruction set."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(30_005, 20)) @ rng.normal(size=(20, 400))
    rows += 0.1 * rng.normal(size=rows.shape)
    queries, rows = np.split(rows, [5])
    config = IndexConfig(algorithm="brute", k=1)
    index = LocalIndex.build(config, rows, 2)
    assert index.factory.kind is PROJECTED
    assert index.cost < costs.estimate_min_scan_cost(costs.get_cost_table(), INT8, config, Shape(*rows.shape)) / 2
    assert_same(find_nearest(index, queries, 5, 2), search_brute_force(rows, queries, 5))


def test_out_of_distribution_queries_build_cheaper_fallback_index():
    rng = np.random.default_rng(0)
    rows = np.pad(rng.normal(size=(20_000, 2)), ((0, 0), (0, 30))) + 0.2 * rng.normal(size=(20_000, 32))
    rows[:, :2] *= 20
    queries = np.pad(rng.normal(size=(300, 30)) * 300, ((0, 0), (2, 0)))
    index = LocalIndex.build(IndexConfig(), rows, 1)
    find_nearest(index, rows[:300], 5)
    assert (index.algorithm, index.fallback) == ("kd_tree", None)
    assert_same(find_nearest(index, queries, 5), search_brute_force(rows, queries, 5))
    assert compute_search_cost(index.fallback, queries) < compute_search_cost(index, queries) / 2


@needs_int8
@pytest.mark.parametrize("batch_size", [1, 50])
def test_fallback_index_is_built_once_for_any_batch_size(batch_size):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(40_001, 24))
    queries = 100 * rng.normal(size=(200, 24))
    index = LocalIndex.build(IndexConfig(), rows[:-1], 1)
    fallbacks = []
    for start in range(0, 200, batch_size):
        find_nearest(index, queries[start : start + batch_size], 5)
        fallbacks.append(index.fallback)
    assert len(set(fallbacks) - {None}) == 1
    rows[-1] = queries[0]
    index = index.with_appended(rows[-1:], 1)
    assert index.fallback.n_samples == len(rows)
    assert_same(find_nearest(index, queries[:9], 5), search_brute_force(rows, queries[:9], 5))


def test_tied_one_hot_rows_need_few_exact_strips():
    rows = np.eye(150)[np.random.default_rng(0).integers(150, size=30_000)]
    index = LocalIndex.build(IndexConfig(), rows, 1)
    queries = np.zeros((3, 150))
    assert_same(find_nearest(index, queries, 5), search_brute_force(rows, queries, 5))
    assert count_events(index, queries, 5)[Event.EXACT_STRIP] / 3 < len(rows) / 8 / 5


def test_float32_bound_is_selective_on_wide_rows():
    rows, queries = make_dataset("float32", 100, 6, 60_000)
    index = build_index(rows, "float32")
    assert_same(find_nearest(index, queries, 2), search_brute_force(rows, queries, 2))
    assert count_events(index, queries, 2)[Event.REFINED_GROUP] / 6 < 3


def test_descending_distance_order_does_not_increase_scan_cost():
    rows, queries = make_dataset("approaching", 50_000, 30, 16)
    config = IndexConfig(algorithm="brute")
    sorted_index = LocalIndex.build(config, rows, 1)
    shuffled_index = LocalIndex.build(config, np.random.default_rng(0).permutation(rows), 1)
    assert compute_search_cost(sorted_index, queries) < 1.2 * compute_search_cost(shuffled_index, queries)


def test_duplicates_missed_by_sampling_select_tree():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2000, 40)).astype(np.float32)[rng.integers(2000, size=100_000)]
    assert LocalIndex.build(IndexConfig(), rows, 2).algorithm == "kd_tree"
