"""Every engine, with every collector and row filter, against a brute-force oracle."""

import math
import os
import pickle
import subprocess
import sys
import zlib
from itertools import pairwise

import numpy as np
import pytest
from engines import normalize_rows
from hard_data import CASES, make_dataset

from knn_native import _native
from knn_native._native import BoundKind, Conversion, DistanceKind, Event, TransformKind
from knn_native._search.costs import FLOAT32_BOUNDS, INT8_DISTANCES
from knn_native._search.interface import RowFilter

ENGINES = ["tree", "screened tree", "exact scan", "float32 scan", "int8 scan", "projected scan"]
ANY_METRIC_ENGINES = ["tree", "exact scan", "float32 scan"]
FILTERS = ["none", "own row", "groups", "half", "few", "no rows", "mask and groups"]
ENUMS = [BoundKind, Conversion, DistanceKind, Event, TransformKind]
MINKOWSKI_P = 2.5  # for DistanceKind.LP
DIRECTION_COUNT = 16  # the minimum for a projection
EVENT_COSTS = np.full(len(Event), 50.0)


def make_rng(*names):
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


def make_contiguous_case(case, n_rows, n_queries, n_features):
    arrays = make_dataset(case, n_rows, n_queries, n_features)
    return [np.ascontiguousarray(array, np.float32 if array.dtype == np.float32 else np.float64) for array in arrays]


def build_engines(engine, rows, kind=DistanceKind.L2, boundaries=(), thread_count=1):
    """Return one engine for each segment of `rows`, split at the row indices in `boundaries`."""
    kernels = _native.kernels
    segments = [rows[start:end] for start, end in pairwise([0, *boundaries, len(rows)])]
    if engine.endswith("tree"):
        return tuple(kernels.TreeEngine(segment, engine == "screened tree", thread_count) for segment in segments)
    if engine == "exact scan":
        return tuple(kernels.ExactScanEngine(segment, thread_count) for segment in segments)
    center = np.median(rows, axis=0).astype(np.float64)
    scale = 2.0 ** -np.clip(math.frexp(np.median(np.abs(rows - center)))[1], -400, 400)
    bound = FLOAT32_BOUNDS[kind] if engine == "float32 scan" else BoundKind.INT8_DOT
    projection = None
    if engine == "projected scan":
        projection = kernels.Projection(np.eye(DIRECTION_COUNT, rows.shape[1], dtype=np.float32), 0.0, center, scale)
        center = np.zeros(DIRECTION_COUNT + 1)
        scale = 1.0
    return tuple(
        kernels.ScanEngine(segment, bound, center, scale, 0.5, 0.01, thread_count, projection) for segment in segments
    )


def build_searcher(engine, rows, kind=DistanceKind.L2, boundaries=(), thread_count=1):
    return _native.kernels.Searcher(
        build_engines(engine, rows, kind, boundaries, thread_count), kind, MINKOWSKI_P, EVENT_COSTS
    )


def compute_rdists(rows, queries, kind=DistanceKind.L2):
    """Return the (n_queries, n_rows) reduced distances, accumulated in feature order."""
    differences = [
        np.abs(column - query_values[:, None])
        for column, query_values in zip(rows.T.astype(float), queries.T, strict=True)
    ]
    if kind == DistanceKind.L2:
        return sum(difference * difference for difference in differences)
    if kind == DistanceKind.COSINE:
        squared_differences = compute_rdists(rows, queries)
        return 4 * squared_differences / (squared_differences + compute_rdists(rows, -queries))
    if kind == DistanceKind.L1:
        return sum(differences)
    if kind == DistanceKind.HAMMING:
        return sum((difference != 0) * 1.0 for difference in differences)
    max_difference = np.max(differences, axis=0)
    if kind == DistanceKind.LINF:
        return max_difference
    power = np.vectorize(math.pow)  # np.power may round differently
    divisor = np.where(max_difference, max_difference, 1)
    power_sum = sum(power(difference / divisor, MINKOWSKI_P) for difference in differences)
    return max_difference * power(power_sum, 1 / MINKOWSKI_P)


def make_filter(name, rdists, rng):
    """Return a row filter and its (n_queries, n_rows) mask. An exclusion always covers the query's nearest row."""
    n_rows = rdists.shape[1]
    nearest_indices = rdists.argmin(axis=1)
    fraction = {"half": 0.5, "mask and groups": 0.7, "few": 4 / n_rows, "no rows": 0}.get(name)
    mask = None if fraction is None else rng.random(n_rows) < fraction
    groups = rng.integers(-1, 3, n_rows) if "groups" in name else None
    labels = np.arange(n_rows) if groups is None else groups
    excluded = labels[nearest_indices].astype(np.int64) if groups is not None or name == "own row" else None
    is_allowed = np.ones(rdists.shape, bool)
    if mask is not None:
        is_allowed &= mask
    if excluded is not None:
        is_allowed &= labels != excluded[:, None]
    return None if name == "none" else RowFilter(mask, groups, excluded), is_allowed


def assert_equal(actual, expected):
    assert actual.dtype == expected.dtype
    assert np.array_equal(actual, expected)


def check_collectors(searcher, queries, rdists, filter_name, k, thread_count, rng):
    row_filter, is_allowed = make_filter(filter_name, rdists, rng)
    masked_rdists = np.where(is_allowed, rdists, np.inf)
    order = np.argsort(masked_rdists, axis=1, kind="stable").astype(np.int64)
    sorted_rdists = np.take_along_axis(masked_rdists, order, axis=1)
    is_valid = sorted_rdists < np.inf

    actual = searcher.find_nearest(queries, k, thread_count, row_filter=row_filter)
    assert_equal(actual[0], sorted_rdists[:, :k])
    assert_equal(actual[1], np.where(is_valid, order, -1)[:, :k])

    payload = rng.integers(1, 1000, rdists.shape[1]).astype(rng.choice(["int64", "float64"]))
    actual = searcher.find_nearest(queries, k, thread_count, with_rdist=False, payload=payload, row_filter=row_filter)
    assert actual[0] is None
    assert_equal(actual[1], np.where(is_valid, payload[order], 0)[:, :k])

    # Each limit equals some row's rdist or is one ULP below it. About 15% are replaced with -inf, 0 or inf.
    ranks = (rdists.shape[1] ** rng.random(len(queries))).astype(int) - 1
    limits = np.sort(rdists, axis=1)[np.arange(len(queries)), ranks]
    limits = np.where(rng.random(len(queries)) < 0.3, np.nextafter(limits, -1), limits)
    limits = np.where(rng.random(len(queries)) < 0.15, rng.choice([-np.inf, 0, np.inf], len(queries)), limits)
    for max_rdist in limits, float(limits[0]):
        is_within = is_valid & (sorted_rdists <= np.reshape(max_rdist, (-1, 1)))
        counts = is_within.sum(axis=1, dtype=np.int64)
        actual = searcher.find_within(queries, max_rdist, thread_count, row_filter)
        for actual_array, expected_array in zip(
            actual, (sorted_rdists[is_within], order[is_within], counts), strict=True
        ):
            assert_equal(actual_array, expected_array)
        assert_equal(searcher.count_within(queries, max_rdist, thread_count, row_filter), counts)


def check_random_problem(engine, case, filter_name, kind, rng, max_rows):
    n_rows = int(rng.choice([rng.integers(1, 70), rng.integers(max_rows // 4, max_rows)], p=[0.2, 0.8]))
    # With 70 queries, the tree sorts the batch and estimates each query's initial limit.
    n_queries = int(rng.choice([1, 2, 7, 70], p=[0.25, 0.25, 0.3, 0.2]))
    n_features = int(rng.choice([1, 2, 3, 9]))
    if engine == "projected scan":
        n_features += DIRECTION_COUNT
    rows, queries = make_contiguous_case(case, n_rows, n_queries, n_features)
    if kind == DistanceKind.COSINE:
        rows = normalize_rows(rows)
        queries = normalize_rows(queries, are_queries=True)
    boundaries = np.unique(rng.integers(1, n_rows, rng.integers(4))) if n_rows > 1 else ()
    k = int(n_rows ** rng.random() ** 2)
    thread_count = int(rng.integers(1, 4))
    searcher = build_searcher(engine, rows, kind, boundaries, thread_count)
    check_collectors(searcher, queries, compute_rdists(rows, queries, kind), filter_name, k, thread_count, rng)


@pytest.mark.parametrize("filter_name", FILTERS)
@pytest.mark.parametrize("engine", ENGINES)
def test_l2_collectors_match_oracle(isa, engine, filter_name):
    rng = make_rng(isa, engine, filter_name)
    for case in CASES:
        check_random_problem(engine, case, filter_name, DistanceKind.L2, rng, 600)


@pytest.mark.parametrize(
    "kind", [kind for kind in FLOAT32_BOUNDS if kind not in INT8_DISTANCES], ids=lambda kind: kind.name
)
@pytest.mark.parametrize("engine", ANY_METRIC_ENGINES)
def test_non_l2_collectors_match_oracle(isa, engine, kind):
    rng = make_rng(isa, engine, kind.name)
    for case in CASES:
        check_random_problem(engine, case, rng.choice(FILTERS), kind, rng, 150 if kind == DistanceKind.LP else 500)


@pytest.mark.parametrize("engine", ENGINES)
def test_cosine_collectors_match_oracle(isa, engine):
    rng = make_rng(isa, engine, "cosine")
    for case in CASES:
        check_random_problem(engine, case, rng.choice(FILTERS), DistanceKind.COSINE, rng, 500)


@pytest.mark.parametrize("case", ["gaussian", "grid", "identical"])
@pytest.mark.parametrize("engine", ENGINES)
def test_large_result_sets_match_oracle(isa, engine, case):
    rng = make_rng(isa, engine, case)
    rows, queries = make_contiguous_case(case, 9000, 4, DIRECTION_COUNT if engine == "projected scan" else 3)
    searcher = build_searcher(engine, rows, boundaries=[8000], thread_count=2)
    rdists = compute_rdists(rows, queries)
    for filter_name, k in ("none", 1500), ("groups", 10):
        check_collectors(searcher, queries, rdists, filter_name, k, 2, rng)
    actual = searcher.find_within(queries, math.inf, 2)
    assert_equal(actual[1], np.argsort(rdists, axis=1, kind="stable").astype(np.int64).ravel())


@pytest.mark.parametrize("engine", ENGINES)
def test_filtered_out_duplicates_do_not_displace_allowed_rows(isa, engine):
    rows = np.ones((300, DIRECTION_COUNT))
    row_filter = RowFilter(np.arange(300) % 30 == 29, None, None)
    _, indices = build_searcher(engine, rows).find_nearest(rows[:1], 2, 1, row_filter=row_filter)
    assert indices.tolist() == [[29, 59]]


@pytest.mark.parametrize("engine", ENGINES)
def test_empty_batch_returns_empty_results(engine):
    rows, queries = make_contiguous_case("gaussian", 50, 0, DIRECTION_COUNT)
    searcher = build_searcher(engine, rows)
    row_filter = RowFilter(None, None, np.zeros(0, np.int64))
    assert searcher.find_nearest(queries, 3, 2, row_filter=row_filter)[1].shape == (0, 3)
    assert [len(array) for array in searcher.find_within(queries, 1.0, 2)] == [0, 0, 0]
    assert len(searcher.count_within(queries, np.zeros(0), 2)) == 0


@pytest.mark.parametrize("case", ["gaussian", "float32"])
@pytest.mark.parametrize("engine", ENGINES)
def test_engine_returns_stored_rows(engine, case):
    rows = make_contiguous_case(case, 333, 1, DIRECTION_COUNT)[0]
    row_indices = np.array([332, 0, 7, 7], np.int64)
    (segment,) = build_engines(engine, rows, thread_count=2)
    assert (segment.n_samples, segment.n_features) == rows.shape
    assert_equal(segment.get_rows(), rows)
    assert_equal(segment.take(row_indices), rows[row_indices])


@pytest.mark.parametrize("engine", ENGINES)
def test_search_records_only_its_engine_events(engine):
    rows, queries = make_contiguous_case("gaussian", 2048, 5, DIRECTION_COUNT)
    searcher = build_searcher(engine, rows)
    events = np.zeros(len(Event))
    searcher.find_nearest(queries, 3, 1, events=events)
    expected_events = {
        "tree": {Event.NODE_VISIT, Event.LEAF_VISIT, Event.EXACT_STRIP, Event.OFFER},
        "screened tree": {Event.NODE_VISIT, Event.LEAF_VISIT, Event.SCREENED_STRIP, Event.EXACT_STRIP, Event.OFFER},
        "exact scan": {Event.SCANNED_STRIP, Event.OFFER},
    }.get(engine, {Event.PANEL, Event.PANEL_HIT, Event.CANDIDATE, Event.REFINED_GROUP})
    expected_events |= {Event.RESCREENED} if engine == "projected scan" else set()
    assert {event for event in Event if events[event]} == expected_events | {Event.QUERY, Event.NEIGHBOR}


@pytest.mark.parametrize("engine", ENGINES)
def test_event_counts_accumulate_across_calls_and_threads(engine):
    rows, queries = make_contiguous_case("gaussian", 2048, 5, DIRECTION_COUNT)
    searcher = build_searcher(engine, rows)
    events = np.zeros(len(Event))
    searcher.find_nearest(queries, 3, 1, events=events)
    searcher.find_nearest(queries, 3, 3, events=events)  # the scans partition their rows among the 3 threads
    n_within = len(searcher.find_within(queries, 15.0, 2, events=events)[0])
    searcher.count_within(queries, 15.0, 2, events=events)
    assert (events[Event.QUERY], events[Event.NEIGHBOR]) == (4 * 5, 2 * 15 + n_within)
    assert events[Event.SCANNED_STRIP] in (0, 4 * 5 * 2048 / 8)


@pytest.mark.parametrize("engine", ENGINES)
def test_budget_limits_cost_weighted_event_count(engine):
    rows, queries = make_contiguous_case("gaussian", 2000, 600, DIRECTION_COUNT)
    searcher = build_searcher(engine, rows)
    complete_events = np.zeros(len(Event))
    partial_events = np.zeros(len(Event))
    searcher.find_nearest(queries, 3, 1, events=complete_events)
    total_cost = complete_events @ EVENT_COSTS
    assert searcher.find_nearest(queries, 3, 1, extra_budget=total_cost) is not None
    assert searcher.find_nearest(queries, 3, 1, extra_budget=total_cost / 2, events=partial_events) is None
    assert total_cost / 2 < partial_events @ EVENT_COSTS < 0.75 * total_cost
    assert (
        searcher.find_nearest(queries, 3, 1, budget_per_query=2 * total_cost / 600, extra_budget=total_cost / 4)
        is not None
    )


def test_merge_neighbors_pads_short_lists():
    rdists = np.array([[[2.0, np.inf, np.inf]], [[1.0, np.inf, np.inf]]])
    merged = _native.kernels.merge_neighbors(rdists, np.array([[[4, -1, -1]], [[9, -1, -1]]], np.int64), 1)
    assert [array.tolist() for array in merged] == [[[1, 2, np.inf]], [[9, 4, -1]]]


SMALL_ROWS, SMALL_QUERIES = make_contiguous_case("gaussian", 50, 4, 3)


@pytest.fixture
def small_searcher():
    return build_searcher("tree", SMALL_ROWS)


def test_row_filter_of_wrong_length_raises(small_searcher):
    short_labels = np.zeros(3, np.int64)
    for row_filter in (
        RowFilter(np.ones(49, bool), None, None),
        RowFilter(None, short_labels, np.zeros(4, np.int64)),
        RowFilter(None, None, short_labels),
    ):
        with pytest.raises(ValueError, match="needs"):
            small_searcher.find_nearest(SMALL_QUERIES, 1, 1, row_filter=row_filter)


def test_non_boolean_mask_raises(small_searcher):
    with pytest.raises(TypeError):
        small_searcher.count_within(SMALL_QUERIES, 1.0, 1, RowFilter(np.ones(50), None, None))


def test_invalid_max_rdist_raises(small_searcher):
    for max_rdist in np.ones(3), math.nan:
        with pytest.raises(ValueError, match="max_rdist"):
            small_searcher.find_within(SMALL_QUERIES, max_rdist, 1)


def test_events_of_wrong_length_raise(small_searcher):
    with pytest.raises(ValueError, match="event"):
        small_searcher.count_within(SMALL_QUERIES, 1.0, 1, events=np.zeros(3))


def test_invalid_searcher_arguments_raise():
    trees = build_engines("tree", SMALL_ROWS)
    scans = build_engines("float32 scan", SMALL_ROWS)
    for engines, kind, event_costs, message in [
        (trees + scans, DistanceKind.L2, EVENT_COSTS, "not alike"),
        (scans, DistanceKind.L1, EVENT_COSTS, "does not hold"),
        (trees, DistanceKind.L2, EVENT_COSTS[1:], "price"),
        (trees, DistanceKind.L2, -EVENT_COSTS, "price"),
    ]:
        with pytest.raises(ValueError, match=message):
            _native.kernels.Searcher(engines, kind, MINKOWSKI_P, event_costs)


@pytest.mark.parametrize("enum", ENUMS)
def test_enum_values_are_consecutive_from_zero(enum):
    assert list(enum) == list(range(len(enum.__members__)))


@pytest.mark.parametrize("enum", ENUMS)
def test_enum_members_unpickle_as_singletons(enum):
    assert all(pickle.loads(pickle.dumps(member)) is member for member in enum)


def test_distance_kind_values_match_released_shard_pickles():
    released_names = ["L2", "L1", "LINF", "HAMMING", "LP", "CANBERRA", "BRAY_CURTIS", "NAN_L2", "PRECOMPUTED"]
    released_names += ["JACCARD", "DICE", "MATCHING", "ROGERS_TANIMOTO", "RUSSELL_RAO", "SOKAL_SNEATH", "YULE"]
    assert [DistanceKind(value).name for value in range(len(released_names))] == released_names


OUT_OF_MEMORY_SCRIPT = """
import resource, numpy as np
from knn_native._native import DistanceKind, Event, kernels

rows = np.random.default_rng(0).normal(size=(100_000, 2))
searcher = kernels.Searcher((kernels.ExactScanEngine(rows, 1),), DistanceKind.L2, 2, np.ones(len(Event)))
mapped_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + (64 << 20),) * 2)
try:
    searcher.find_within(rows[:500], np.inf, 1)
except MemoryError:
    print(len(searcher.find_within(rows[:5], np.inf, 1)[0]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's RLIMIT_AS")
def test_out_of_memory_raises_and_frees_partial_results():
    if "asan" in os.environ.get("LD_PRELOAD", "") or os.environ.get("KNN_NATIVE_EMULATED"):
        pytest.skip("a sanitizer or an emulator manages the address space")
    process = subprocess.run([sys.executable, "-c", OUT_OF_MEMORY_SCRIPT], capture_output=True, text=True, timeout=50)
    assert process.stdout.strip() == "500000", process.stderr
