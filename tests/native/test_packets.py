"""The tree's packets and presorted build, and the projected scan's second screen, against a brute-force oracle."""

import functools
from itertools import pairwise

import numpy as np
import pytest
from engines import as_valid_rows, build_index, count_events, find_nearest
from hard_data import CASES, assert_same, make_dataset, search_brute_force

from knn_native import _native
from knn_native._native import BoundKind, DistanceKind, Event
from knn_native._search.interface import RowFilter

L2, L1, LINF = DistanceKind.L2, DistanceKind.L1, DistanceKind.LINF
EVENT_COSTS = np.full(len(Event), 50.0)
MAX_HITS = 1024  # the capacity of a packet's hit buffer
MAX_K = 128
PRESORTED_BYTES = 24 * 256 * 1024  # the presort threshold, counting each row's bytes plus 12

parametrize_norms = pytest.mark.parametrize("kind", [L2, L1, LINF], ids=lambda kind: kind.name)


def compute_rdists(rows, queries, kind):
    """Return the (n_queries, n_rows) reduced distances, accumulated in feature order."""
    rdists = np.zeros((len(queries), len(rows)))
    for column, values in zip(rows.T.astype(np.float64), queries.T.astype(np.float64), strict=True):
        differences = np.abs(column - values[:, None])
        if kind == LINF:
            rdists = np.maximum(rdists, differences)
        else:
            rdists += differences * differences if kind == L2 else differences
    return rdists


def rank_neighbors(rdists):
    """Return each query's MAX_K smallest rdists and their row indices. An infinite rdist marks an excluded row."""
    order = np.argsort(rdists, axis=1, kind="stable")[:, :MAX_K]
    nearest_rdists = np.take_along_axis(rdists, order, axis=1)
    return nearest_rdists, np.where(nearest_rdists < np.inf, order, -1)


@functools.cache
def make_solved_case(case, n_rows, n_queries, n_features, kind):
    rows, queries = map(as_valid_rows, make_dataset(case, n_rows, n_queries, n_features))
    return rows, queries, rank_neighbors(compute_rdists(rows, queries, kind))


def build_tree_searcher(rows, kind, boundaries=(), thread_count=1, **slacks):
    segments = [rows[start:end] for start, end in pairwise([0, *boundaries, len(rows)])]
    trees = tuple(_native.kernels.TreeEngine(segment, True, thread_count, **slacks) for segment in segments)
    return _native.kernels.Searcher(trees, kind, 2.0, EVENT_COSTS)


def check_search(searcher, queries, expected, k, thread_count=1, row_filter=None):
    """Check a search with and without `with_rdist`, and return the event counts of the latter.

    With `with_rdist=False`, the kernel may order the neighbours by their float32 bounds only.
    """
    rdists, indices = (array[:, :k] for array in expected)
    events = np.zeros(len(Event))
    assert_same(searcher.find_nearest(queries, k, thread_count, row_filter=row_filter), (rdists, indices))
    actual = searcher.find_nearest(queries, k, thread_count, with_rdist=False, row_filter=row_filter, events=events)
    assert actual[0] is None
    assert np.array_equal(actual[1], indices)
    return events


def has_packet_events(events):
    return events[Event.KEY_STEP] > 0


def has_single_query_events(events):
    return events[Event.EXACT_STRIP] > 0


@parametrize_norms
def test_packets_match_oracle_for_every_k(isa, kind):
    rows, queries, expected = make_solved_case("gaussian", 700, 21, 8, kind)
    searcher = build_tree_searcher(rows, kind)
    for k in range(1, MAX_K + 1):
        events = check_search(searcher, queries, expected, k)
        if k <= 64 or _native.kernels.FLOATS_PER_VECTOR < 16:  # 16-query packets require k <= 64
            assert has_packet_events(events)
            assert not has_single_query_events(events)


@parametrize_norms
def test_well_separated_rows_skip_exact_rdists(isa, kind):
    rows = 1.1 ** np.arange(200.0)[::-1, None] * np.ones(3)
    queries = np.random.default_rng(0).uniform(-1, 0, (16, 3))
    expected = rank_neighbors(compute_rdists(rows, queries, kind))
    events = check_search(build_tree_searcher(rows, kind), queries, expected, 10)
    assert has_packet_events(events)
    assert not has_single_query_events(events)
    assert events[Event.REFINED_GROUP] == 0


@parametrize_norms
@pytest.mark.parametrize("case", ["gaussian", "float32", "grid"])
def test_packets_return_payload_values(isa, kind, case):
    rows, queries, (rdists, indices) = make_solved_case(case, 700, 21, 8, kind)
    searcher = build_tree_searcher(rows, kind, boundaries=[500])
    events = np.zeros(len(Event))
    for payload in np.arange(len(rows), dtype=np.int64) * -7, np.arange(len(rows)) / 3:
        for k in 1, 12, 64:
            values = payload[indices[:, :k]]
            assert_same(searcher.find_nearest(queries, k, 1, payload=payload, events=events), (rdists[:, :k], values))
            assert np.array_equal(searcher.find_nearest(queries, k, 1, with_rdist=False, payload=payload)[1], values)
    assert has_packet_events(events)


@parametrize_norms
@pytest.mark.parametrize("case", CASES)
def test_packets_match_oracle_on_edge_cases(isa, kind, case):
    for n_rows, n_queries, n_features, boundaries, thread_count in (
        (700, 35, 2, (), 1),
        (500, 17, 9, (400, 499), 2),
        (40, 16, 1, (), 1),
    ):
        rows, queries, expected = make_solved_case(case, n_rows, n_queries, n_features, kind)
        searcher = build_tree_searcher(rows, kind, boundaries, thread_count)
        for k in 1, 7, 33:
            check_search(searcher, queries, expected, k, thread_count)


@parametrize_norms
@pytest.mark.parametrize("case", ["own rows", "duplicates", "far clusters"])
@pytest.mark.parametrize("boundaries", [(), (600, 890)], ids=["one segment", "three segments"])
def test_packets_apply_row_filter(isa, kind, case, boundaries):
    rng = np.random.default_rng(0)
    rows, queries, (_, indices) = make_solved_case(case, 900, 27, 3, kind)
    searcher = build_tree_searcher(rows, kind, boundaries)
    rdists = compute_rdists(rows, queries, kind)
    nearest_indices = indices[:, 0].copy()
    half_mask = rng.random(900) < 0.5
    sparse_mask = rng.random(900) < 0.01
    groups = rng.integers(3, size=900)
    for row_filter, is_allowed in [
        (RowFilter(None, None, nearest_indices), np.arange(900) != nearest_indices[:, None]),
        (RowFilter(half_mask, None, None), half_mask),
        (RowFilter(sparse_mask, None, None), sparse_mask),
        (RowFilter(half_mask, groups, groups[nearest_indices]), half_mask & (groups != groups[nearest_indices, None])),
    ]:
        expected = rank_neighbors(np.where(is_allowed, rdists, np.inf))
        for k in 1, 31, 32:
            assert has_packet_events(check_search(searcher, queries, expected, k, row_filter=row_filter))


@parametrize_norms
def test_segments_are_centered_independently(isa, kind):
    """Every segment has rows near the queries. The middle segment's distant center rounds those rows coarsely."""
    rng = np.random.default_rng(0)
    rows, queries = rng.normal(size=(900, 3)), rng.normal(size=(40, 3))
    rows[300:500] += 1e6
    searcher = build_tree_searcher(rows, kind, (300, 600))
    expected = rank_neighbors(compute_rdists(rows, queries, kind))
    for k in 1, 5, 20:
        assert not has_single_query_events(check_search(searcher, queries, expected, k))


@parametrize_norms
def test_packet_handles_more_hits_than_buffer_capacity(isa, kind):
    """Distant queries have few hits in common, so a packet's total exceeds MAX_HITS."""
    rows, queries, expected = make_solved_case("gaussian", 20_000, 16, 12, kind)
    n_packets, k = (1, 32) if _native.kernels.FLOATS_PER_VECTOR == 16 else (2, 65)
    events = check_search(build_tree_searcher(rows, kind), queries, expected, k)
    assert events[Event.KEY_STEP] > n_packets * MAX_HITS * (k + 1)
    assert not has_single_query_events(events)


@parametrize_norms
@pytest.mark.parametrize("n_tied", [100, 700, 3 * MAX_HITS])
def test_near_ties_beyond_max_hits_fall_back_to_single_queries(isa, kind, n_tied):
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.vstack([1 + rng.normal(size=(n_tied, 3)) * 1e-13, 9 + rng.normal(size=(500, 3))]))
    queries = rng.normal(size=(70, 3)) * 0.1
    searcher = build_tree_searcher(rows, kind)
    expected = rank_neighbors(compute_rdists(rows, queries, kind))
    for k in 1, 10, 64:
        events = check_search(searcher, queries, expected, k)
        assert has_packet_events(events)
        assert has_single_query_events(events) == (n_tied > MAX_HITS)


@parametrize_norms
def test_duplicate_rows_do_not_overflow_hit_buffer(isa, kind):
    rows, queries, expected = make_solved_case("identical", 3 * MAX_HITS, 16, 3, kind)
    searcher = build_tree_searcher(rows, kind)
    for k in 1, 32:
        assert not has_single_query_events(check_search(searcher, queries, expected, k))
    check_search(searcher, queries, expected, 33)


@parametrize_norms
def test_underflowing_squared_differences_are_not_treated_as_duplicates(isa, kind):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 2)) * 1e-163
    queries = rng.normal(size=(32, 2)) * 1e-155
    expected = rank_neighbors(compute_rdists(rows, queries, kind))
    assert has_packet_events(check_search(build_tree_searcher(rows, kind), queries, expected, 3))


@parametrize_norms
@pytest.mark.parametrize(
    ("row_dtype", "query_dtype", "magnitude"),
    [(np.float64, np.float64, 1e25), (np.float32, np.float64, 1e150), (np.float32, np.float32, 3e38)],
)
def test_float32_overflow_falls_back_to_single_queries(isa, kind, row_dtype, query_dtype, magnitude):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, 7)).astype(row_dtype)
    queries = rng.normal(size=(37, 7)).astype(query_dtype)
    queries[::5] = rng.choice([-magnitude, magnitude], (8, 7))
    expected = rank_neighbors(compute_rdists(rows, queries, kind))
    events = check_search(build_tree_searcher(rows, kind), queries, expected, 5)
    assert has_packet_events(events)
    assert has_single_query_events(events)
    assert events[Event.QUERY] == len(queries)


@parametrize_norms
def test_rows_overflowing_float32_match_oracle(isa, kind):
    rng = np.random.default_rng(0)
    rows, queries = rng.normal(size=(100, 7)), rng.normal(size=(16, 7))
    rows[:45] *= 10.0 ** rng.uniform(38, 60, (45, 1))
    searcher = build_tree_searcher(rows, kind)
    expected = rank_neighbors(compute_rdists(rows, queries, kind))
    assert not has_single_query_events(check_search(searcher, queries, expected, 55))
    assert has_single_query_events(check_search(searcher, queries, expected, 56))


def has_expected_indices(searcher, queries, expected, k):
    return np.array_equal(searcher.find_nearest(queries, k, 1, with_rdist=False)[1], expected[1][:, :k])


@parametrize_norms
def test_reduced_gain_slack_misses_neighbors(isa, kind):
    """Float32 rows and queries are not rounded, so their error bound consists of the gain term only."""
    rows, queries, expected = make_solved_case("float32", 600, 200, 8, kind)
    assert has_expected_indices(build_tree_searcher(rows, kind, margin_slack=0), queries, expected, 30)
    assert has_expected_indices(build_tree_searcher(rows, kind, gain_slack=1), queries, expected, 30)
    assert not has_expected_indices(build_tree_searcher(rows, kind, gain_slack=0.01), queries, expected, 30)


@parametrize_norms
@pytest.mark.parametrize("row_dtype", [np.float64, np.float32])
def test_reduced_margin_slack_misses_neighbors(isa, kind, row_dtype):
    """The queries are far from the center, so their float32 rounding error is large."""
    rng = np.random.default_rng(0)
    offset = np.array([1e5, 2e4, 1e3])
    rows = rng.normal(size=(900, 3))
    queries = rng.normal(size=(200, 3)) + offset
    rows[:200] += offset
    rows = rows.astype(row_dtype)
    expected = rank_neighbors(compute_rdists(rows, queries, kind))
    assert has_expected_indices(build_tree_searcher(rows, kind, margin_slack=1), queries, expected, 3)
    assert not has_expected_indices(build_tree_searcher(rows, kind, margin_slack=0.01), queries, expected, 3)


def test_reduced_second_screen_slack_misses_neighbors(isa):
    """Int8 codes represent these rows exactly, so the tightest tuning leaves only the slack to cover rounding.

    The first screen has the loosest tuning, which passes every row for any `slack`.
    """
    rng = np.random.default_rng(0)
    kernels = _native.kernels
    n_features = 2048
    is_nonzero = np.arange(n_features) % 64 == 63
    rows = (1000 + rng.normal(size=(100, 1)) / 10) * is_nonzero
    queries = (1000 + rng.normal(size=(20, 1)) / 10) * is_nonzero
    expected = search_brute_force(rows[:, is_nonzero], queries[:, is_nonzero], 5)[1]
    tightest_tuning = (1.0, 2.0**-20)
    loosest_tuning = (0.0, 0.25)

    def has_expected_indices_with(tuning, slack):
        projection = kernels.Projection(
            np.eye(16, n_features, dtype=np.float32), 0.0, np.zeros(n_features), 1.0, *tuning
        )
        engine = kernels.ScanEngine(rows, BoundKind.INT8_DOT, np.zeros(17), 1.0, *loosest_tuning, 1, projection, slack)
        events = np.zeros(len(Event))
        actual = kernels.Searcher((engine,), L2, 2.0, EVENT_COSTS).find_nearest(queries, 5, 1, events=events)
        assert events[Event.RESCREENED] >= len(rows) * len(queries)
        return np.array_equal(actual[1], expected)

    assert has_expected_indices_with(tightest_tuning, 1)
    assert has_expected_indices_with(loosest_tuning, 0)
    assert not has_expected_indices_with(tightest_tuning, 0)


@pytest.mark.parametrize("n_features", [55, 56, 57, 64, 121])
def test_second_screen_skips_most_exact_rdists(isa, n_features):
    """Depending on `n_features`, a row's step and bias fit in its last 64-byte code block or need an extra block.

    The last 3 rows are too large for the bound.
    """
    rows, queries = make_dataset("gaussian", 400, 9, n_features)
    rows[-3:] *= 1e30
    index = build_index(rows, "projected")
    events = count_events(index, queries)
    assert 0 < 8 * events[Event.REFINED_GROUP] < events[Event.RESCREENED] / 2
    queries[:2] = rows[-2:] * 1.01
    assert_same(find_nearest(index, queries, 10), search_brute_force(rows, queries, 10))


def _make_skewed_rows(rng, shape):
    return 2.0 ** rng.uniform(-400, 400, (shape[0], 1)) * (1 + rng.random(shape))


def _make_mostly_zero_rows(rng, shape):
    return rng.normal(size=shape) * (rng.random((shape[0], 1)) < 0.002)


def _make_periodic_rows(rng, shape):
    """Return rows whose cluster period equals the presort's sampling stride, so the sample covers one cluster."""
    stride = 256 * 1024 // (8 * shape[1] + 12) // 64
    return rng.normal(size=shape) + 100.0 * (np.arange(shape[0]) % stride)[:, None]


LARGE_TABLES = {
    "gaussian": lambda rng, shape: rng.normal(size=shape),
    "sorted": lambda rng, shape: np.sort(rng.normal(size=shape), axis=0),
    "skewed": _make_skewed_rows,
    "duplicates": lambda rng, shape: rng.normal(size=(300, shape[1]))[rng.geometric(0.05, shape[0]) % 300],
    "mostly one row": _make_mostly_zero_rows,
    "identical": lambda rng, shape: np.full(shape, 0.1),
    "unlike the sample": _make_periodic_rows,
}


@functools.cache
def make_large_case(name, dtype, n_features):
    rng = np.random.default_rng(0)
    n_rows = PRESORTED_BYTES // (n_features * np.dtype(dtype).itemsize + 12) + 77
    rows = LARGE_TABLES[name](rng, (n_rows, n_features)).astype(dtype)
    queries = rows[[0, n_rows - 1, *rng.integers(n_rows, size=2)]] * np.array([[1], [1], [1.01], [0.9]], dtype)
    return rows, np.tile(queries, (4, 1)), [np.tile(array, (4, 1)) for array in search_brute_force(rows, queries, 70)]


@pytest.mark.parametrize(
    ("name", "dtype", "n_features"),
    [
        *((name, np.float64, 12) for name in LARGE_TABLES),
        ("gaussian", np.float32, 3),
        ("duplicates", np.float32, 125),  # the maximum n_features for presorting
    ],
)
def test_presorted_tree_matches_oracle(isa, name, dtype, n_features):
    rows, queries, expected = make_large_case(name, dtype, n_features)
    for thread_count in 1, 3:
        tree = _native.kernels.TreeEngine(rows, True, thread_count)
        assert np.array_equal(tree.get_rows(), rows)
        for k in 1, 32, 70:
            check_search(_native.kernels.Searcher((tree,), L2, 2.0, EVENT_COSTS), queries, expected, k)
