"""Each engine, on each instruction set, against a brute-force oracle."""

import functools
import tracemalloc

import numpy as np
import pytest
from engines import (
    ENGINES,
    MIN_PROJECTED_FEATURES,
    as_valid_rows,
    build_index,
    compute_search_cost,
    count_events,
    find_nearest,
)
from hard_data import CASES, assert_same, make_dataset, search_brute_force

from knn_native import _native
from knn_native._native import BoundKind, DistanceKind, Event
from knn_native._search.bound_tuning import MAX_PROJECTED_FEATURES
from knn_native._search.index import LocalIndex


def get_feature_count(engine, n_features):
    """Return `n_features`, increased for the projected engine, which requires MIN_PROJECTED_FEATURES."""
    return n_features + MIN_PROJECTED_FEATURES - 1 if engine == "projected" else n_features


@functools.cache
def make_solved_case(case, n_rows, n_queries, n_features):
    rows, queries = make_dataset(case, n_rows, n_queries, n_features)
    return rows, as_valid_rows(queries), search_brute_force(rows, queries, min(n_rows, 200))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", CASES)
def test_engine_matches_oracle_on_edge_cases(isa, eager_threads, case, engine):
    for n_rows, n_queries, n_features in (1500, 80, 2), (700, 70, 7), (400, 15, 70), (37, 9, 1), (300, 8, 16):
        if engine == "projected" and n_features < MIN_PROJECTED_FEATURES:
            continue
        rows, queries, (rdist, indices) = make_solved_case(case, n_rows, n_queries, n_features)
        for k, thread_count in (1, 1), (5, 3), (min(n_rows, 200), 2):
            assert_same(
                find_nearest(build_index(rows, engine, thread_count), queries, k, thread_count),
                (rdist[:, :k], indices[:, :k]),
            )


@pytest.mark.parametrize("engine", ENGINES)
def test_engine_matches_oracle_on_random_shapes(isa, eager_threads, engine):
    rng = np.random.default_rng(1)
    for seed in range(60):
        n_rows, n_queries, n_features = (int(2 ** rng.uniform(0, max_exponent)) for max_exponent in (11, 8, 8))
        k = int(n_rows ** rng.random()) if seed % 5 else n_rows
        thread_count = int(rng.integers(1, 5))
        rows, queries = make_dataset(
            rng.choice(list(CASES)), n_rows, n_queries, get_feature_count(engine, n_features), seed
        )
        actual = find_nearest(build_index(rows, engine, thread_count), as_valid_rows(queries), k, thread_count)
        assert_same(actual, search_brute_force(rows, queries, k))


@pytest.mark.parametrize("engine", ENGINES)
def test_results_are_independent_of_batch_size_and_thread_count(isa, eager_threads, engine):
    rows, queries, (rdist, indices) = make_solved_case("gaussian", 2000, 1024, get_feature_count(engine, 5))
    index = build_index(rows, engine)
    for batch_size in 1, 2, 7, 1024:
        for thread_count in 1, 2, 5:
            assert_same(
                find_nearest(index, queries[:batch_size], 10, thread_count),
                (rdist[:batch_size, :10], indices[:batch_size, :10]),
            )


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gaussian", "signs"])
def test_projection_supports_max_projected_features(isa, case):
    rows, queries, (rdist, indices) = make_solved_case(case, 130, 3, MAX_PROJECTED_FEATURES)
    assert_same(find_nearest(build_index(rows, "projected"), queries, 3, 1), (rdist[:, :3], indices[:, :3]))


@pytest.mark.parametrize("engine", ["tree", "exact", "float32", "int8"])
@pytest.mark.parametrize("case", ["gaussian", "signs"])
def test_engine_supports_20000_features(isa, engine, case):
    rows, queries, (rdist, indices) = make_solved_case(case, 70, 3, 20_000)
    assert_same(find_nearest(build_index(rows, engine), queries, 3, 1), (rdist[:, :3], indices[:, :3]))


@pytest.mark.parametrize("engine", ["float32", "int8"])
def test_underestimated_limit_triggers_second_scan(isa, engine):
    """The scan estimates its limit from the first rows that it visits. Here those rows are the nearest ones."""
    row_count = 3001
    rows = np.random.default_rng(0).normal(size=(row_count, 4)) + 10
    rows[np.arange(8) * int(row_count * 0.6180339887498949) % row_count] -= 10
    queries = np.zeros((7, 4))
    assert_same(find_nearest(build_index(rows, engine), queries, 10, 1), search_brute_force(rows, queries, 10))


@pytest.mark.parametrize("engine", ["float32", "int8"])
@pytest.mark.parametrize("case", CASES)
def test_candidate_buffer_overflow_preserves_results(isa, engine, case):
    rows, queries, (rdist, indices) = make_solved_case(case, 6000, 7, 6)
    for k in 1, 10, 200:
        assert_same(find_nearest(build_index(rows, engine), queries, k, 1), (rdist[:, :k], indices[:, :k]))


def test_scan_refines_few_extra_candidates(isa):
    rows, queries = make_dataset("gaussian", 500, 50, 200)
    index = build_index(rows, "float32")
    index.factory.event_costs[Event.REFINED_GROUP] = 1e6  # a higher cost makes the scan defer refinement longer
    index = LocalIndex(index.config, index.factory, index.segments, index.cost)
    assert 2 <= count_events(index, queries)[Event.REFINED_GROUP] / len(queries) < 2.5


def test_reduced_error_bound_misses_neighbors(isa):
    rows, queries, (_, indices) = make_solved_case("far clusters", 1500, 80, 70)

    def find_indices(slack):
        engine = _native.kernels.ScanEngine(rows, BoundKind.FLOAT32_DOT, np.zeros(70), 1.0, 0.0, 0.01, 1, None, slack)
        searcher = _native.kernels.Searcher((engine,), DistanceKind.L2, 2.0, np.ones(len(Event)))
        return searcher.find_nearest(queries, 5, 1)[1]

    assert (find_indices(1) == indices[:, :5]).all()
    assert (find_indices(0.001) != indices[:, :5]).any()


def test_error_bound_covers_worst_case_rounding_of_wide_sum(isa):
    """After a product above 2**25, float32 absorbs each 1 in the same partial sum. A single sum would absorb all."""
    rows = np.ones((200, 60_000), np.float32)
    rows[:-3, :1000] = 1.001  # more distant rows, whose products round up instead
    rows[:, 0] = 6000
    queries = np.tile(rows[-1], (9, 1))

    def find_indices(slack):
        center = np.zeros(rows.shape[1])
        engine = _native.kernels.ScanEngine(rows, BoundKind.FLOAT32_DOT, center, 1.0, 0.0, 0.01, 1, None, slack)
        searcher = _native.kernels.Searcher((engine,), DistanceKind.L2, 2.0, np.ones(len(Event)))
        return searcher.find_nearest(queries, 3, 1)[1]

    assert (find_indices(1) == [197, 198, 199]).all()
    if _native.kernels.FLOATS_PER_VECTOR > 1:  # otherwise the biases absorb the same terms, and the errors cancel
        assert (find_indices(0.001) != [197, 198, 199]).any()


@pytest.mark.parametrize("engine", ENGINES)
def test_index_returns_original_and_appended_rows(engine):
    for case in "gaussian", "float32":
        rows = make_dataset(case, 333, 1, get_feature_count(engine, 6))[0]
        index = build_index(rows, engine).with_appended(rows[:9], 1)
        row_indices = np.array([335, 7, 332, 0, 7], np.int64)
        np.testing.assert_array_equal(index.get_rows(), np.concatenate([rows, rows[:9]]), strict=True)
        np.testing.assert_array_equal(index.take(row_indices), rows[row_indices % 333])


@pytest.mark.parametrize("distribution", ["identical", "sorted", "rounded", "exponential"])
def test_degenerate_rows_cost_under_twice_gaussian_rows(distribution):
    rng = np.random.default_rng(0)
    gaussian_rows = rng.normal(size=(200_000, 3))
    rows = {
        "identical": np.ones_like(gaussian_rows),
        "sorted": np.sort(gaussian_rows, axis=0),
        "rounded": gaussian_rows.round(),
        "exponential": 2.0 ** rng.uniform(-400, 400, (len(gaussian_rows), 1)) * [1, 1, 1],
    }[distribution]

    def compute_costs(rows):
        queries = rows[::1000] * 1.01
        index = build_index(rows, "tree")
        assert_same(find_nearest(index, queries[:5], 10, 1), search_brute_force(rows, queries[:5], 10))
        return sum(compute_search_cost(index, query[None]) for query in queries), compute_search_cost(index, queries)

    assert max(compute_costs(rows)) < 2 * compute_costs(gaussian_rows)[0]  # both the single-query and the batch cost


@pytest.mark.parametrize("engine", ["tree", "exact", "float32", "int8"])
@pytest.mark.parametrize(
    ("case", "n_rows", "n_features"),
    [
        ("float32", 300_000, 1),
        ("float32", 20_000, 16),
        ("gaussian", 3000, 60),
        ("one-hot", 2000, 200),
        ("float32", 321, 5000),
    ],
)
def test_index_memory_is_bounded_by_input_size(isa, engine, case, n_rows, n_features):
    rows = make_dataset(case, n_rows, 1, n_features)[0]
    tracemalloc.start()
    index = build_index(rows, engine)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert index.n_samples == n_rows
    assert rows.nbytes <= allocated_bytes <= 2.25 * rows.nbytes + 24 * n_rows
