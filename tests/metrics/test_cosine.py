"""The exact values of the cosine and correlation distances, and the L2 bounds that their search relies on."""

import functools

import numpy as np
import pytest
import scipy.sparse
from engines import ENGINES, FILTER_STRATEGIES, build_index, count_events, normalize_rows, prefer_filter_strategy
from hard_data import assert_same

from knn_native import KNeighborsRegressor, NearestNeighbors, reference
from knn_native._native import DistanceKind, Event
from knn_native._search.costs import IndexConfig
from knn_native._search.index import LocalIndex
from knn_native._sparse import as_sparse

COSINE_CONFIG = IndexConfig(DistanceKind.COSINE)
ROW_COUNT = 40
DISJOINT_ROWS = scipy.sparse.block_diag(np.random.default_rng(0).uniform(-9, 9, (ROW_COUNT, 1, 5)), "csr")

parametrize_storage = pytest.mark.parametrize(
    ("rows", "algorithm"),
    [(DISJOINT_ROWS, "auto"), (DISJOINT_ROWS.toarray(), "kd_tree"), (DISJOINT_ROWS.toarray(), "brute")],
    ids=["sparse", "kd_tree", "brute"],
)


def list_expected_indices():
    """Return, for each row of DISJOINT_ROWS, its index followed by the other indices in ascending order."""
    return [[row, *range(row), *range(row + 1, ROW_COUNT)] for row in range(ROW_COUNT)]


def compute_rdists(rows, queries):
    """Return the (n_queries, n_rows) cosine rdists of unit rows. `cumsum` adds the features in order."""
    squared_differences = np.square(rows - queries[:, None]).cumsum(axis=2)[:, :, -1]
    squared_sums = np.square(rows + queries[:, None]).cumsum(axis=2)[:, :, -1]
    return 4 * squared_differences / (squared_differences + squared_sums)


def check_search(searcher, queries, rdists, k):
    """Compare a top-k search, and a radius search at exactly the k-th rdist, with the expected `rdists`."""
    indices = np.argsort(rdists, axis=1, kind="stable")[:, :k]
    nearest_rdists = np.take_along_axis(rdists, indices, axis=1)
    assert_same(searcher.find_nearest(queries, k, 1), (nearest_rdists, indices))
    assert_same([searcher.find_nearest(queries, k, 1, with_rdist=False)[1]], [indices])
    limits = nearest_rdists[:, -1].copy()
    assert_same([searcher.count_within(queries, limits, 1)], [(rdists <= limits[:, None]).sum(axis=1)])


@functools.cache
def make_near_ties(n_features):
    """Return permutations of one row (some duplicated), constant queries, and rdists that differ only by rounding."""
    rng = np.random.default_rng(n_features)
    permutations = rng.permuted(np.tile(rng.normal(size=n_features), (200, 1)), axis=1)
    rows = normalize_rows(permutations[rng.integers(200, size=600)])
    queries = normalize_rows(rng.normal(size=(20, 1)) * np.ones(n_features), are_queries=True)
    return rows, queries, compute_rdists(rows, queries)


@parametrize_storage
def test_disjoint_rows_have_distance_one_in_index_order(isa, rows, algorithm):
    distances, indices = NearestNeighbors(ROW_COUNT, metric="cosine", algorithm=algorithm).fit(rows).kneighbors(rows)
    assert distances.tolist() == [[0] + [1] * (ROW_COUNT - 1)] * ROW_COUNT
    assert indices.tolist() == list_expected_indices()


def test_reference_gives_disjoint_rows_distance_one():
    rows = DISJOINT_ROWS.toarray()
    distances, indices = reference.kneighbors(rows, rows[:5], ROW_COUNT, metric="cosine")
    assert distances == [[0] + [1] * (ROW_COUNT - 1)] * 5
    assert indices == list_expected_indices()[:5]


@parametrize_storage
def test_default_radius_includes_disjoint_rows(rows, algorithm):
    model = NearestNeighbors(metric="cosine", algorithm=algorithm).fit(rows)
    assert_same(model.radius_neighbors(rows)[1], list_expected_indices())


@parametrize_storage
def test_radius_below_one_excludes_disjoint_rows(rows, algorithm):
    model = NearestNeighbors(metric="cosine", algorithm=algorithm).fit(rows)
    assert_same(model.radius_neighbors(rows, np.nextafter(1, 0))[1], np.arange(ROW_COUNT)[:, None])


@parametrize_storage
def test_ties_all_includes_every_disjoint_row(rows, algorithm):
    targets = np.arange(ROW_COUNT)
    model = KNeighborsRegressor(2, metric="cosine", ties="all", algorithm=algorithm).fit(rows, targets)
    assert model.predict(rows).tolist() == [targets.mean()] * ROW_COUNT


@pytest.mark.parametrize("algorithm", ["kd_tree", "brute"])
@pytest.mark.parametrize(("metric", "constant"), [("cosine", 0), ("correlation", 0.1)])
def test_zero_norm_row_has_distance_one_to_every_row(isa, metric, constant, algorithm):
    rows = np.random.default_rng(0).normal(size=(ROW_COUNT, 7))
    rows[0] = constant
    distances, indices = NearestNeighbors(ROW_COUNT, metric=metric, algorithm=algorithm).fit(rows).kneighbors(rows)
    assert distances[0].tolist() == [1] * ROW_COUNT
    assert indices[0].tolist() == list(range(ROW_COUNT))
    assert distances[indices == 0].tolist() == [1] * ROW_COUNT


@pytest.mark.parametrize("n_features", [16, 100])
@pytest.mark.parametrize("engine", ENGINES)
def test_dense_engine_orders_near_ties_exactly(isa, engine, n_features):
    rows, queries, rdists = make_near_ties(n_features)
    searcher = build_index(rows, engine, config=COSINE_CONFIG).searcher
    for k in 1, 9, 100:
        check_search(searcher, queries, rdists, k)  # enough queries for packets
        check_search(searcher, queries[:2], rdists[:2], k)


def test_inverted_index_orders_near_ties_exactly(isa):
    rows, queries, rdists = make_near_ties(100)
    searcher = LocalIndex.build(COSINE_CONFIG, as_sparse(rows), 1).searcher
    for k in 1, 9, 100:
        check_search(searcher, as_sparse(queries), rdists, k)


@pytest.mark.parametrize("strategy", FILTER_STRATEGIES)
def test_filtered_search_orders_near_ties_exactly(isa, strategy, monkeypatch):
    prefer_filter_strategy(monkeypatch, strategy)
    rng = np.random.default_rng(0)
    rows = rng.permuted(np.tile(rng.normal(size=62), (300, 1)), axis=1)
    queries = np.ones((1, 62))
    mask = rng.random(len(rows)) < 0.9
    distances, indices = reference.kneighbors(rows[mask], queries, 9, metric="cosine")
    actual = NearestNeighbors(9, metric="cosine").fit(rows).kneighbors(queries, where=mask)
    assert_same(actual, (distances, np.flatnonzero(mask)[indices]))


@pytest.mark.parametrize("engine", ["tree", "exact", "float32", "sparse"])
def test_bounds_cover_normalization_error_of_wide_rows(engine):
    """Adding many equal squares biases the rounding, so these rows' norms are far from 1, in both directions.

    Each row has a separate index, so that no other row in its box or strip can pass the bound for it.
    """
    rng = np.random.default_rng(0)
    n_features = 20_000
    query = normalize_rows(rng.choice([-1.0, 1.0, 1.0], (1, n_features)), are_queries=True)
    for value in rng.uniform(1, 2, 6):
        row = normalize_rows(np.full((1, n_features), value))
        rdists = compute_rdists(row, query)
        if engine == "sparse":
            check_search(LocalIndex.build(COSINE_CONFIG, as_sparse(row), 1).searcher, as_sparse(query), rdists, 1)
        else:
            check_search(build_index(row, engine, config=COSINE_CONFIG).searcher, query, rdists, 1)


def test_tree_prunes_tied_duplicates_with_higher_indices():
    rng = np.random.default_rng(0)
    rows = normalize_rows(rng.normal(size=(2, 3))[rng.integers(2, size=40_000)])
    query = normalize_rows(rng.normal(size=(1, 3)), are_queries=True)
    events = count_events(build_index(rows, "tree", config=COSINE_CONFIG), query, k=50)
    assert events[Event.LEAF_VISIT] <= 16


def test_tree_searches_cosine_batch_in_packets():
    rows = normalize_rows(np.random.default_rng(0).normal(size=(500, 6)))
    events = count_events(build_index(rows, "tree", config=COSINE_CONFIG), rows[:32])
    assert events[Event.KEY_STEP] > 0
    assert events[Event.EXACT_STRIP] == 0
