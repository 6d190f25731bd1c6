"""metric="inner_product", whose distances may be negative."""

import pickle

import numpy as np
import pytest
from engines import ENGINES, as_valid_rows, count_events, find_nearest
from hard_data import CASES, assert_same, make_dataset

import knn_native
from knn_native import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, _native, reference
from knn_native._native import BoundKind, DistanceKind, Event
from knn_native._search.bound_tuning import tune_product_bound
from knn_native._search.costs import IndexConfig
from knn_native._search.engines import make_engine_factory
from knn_native._search.index import LocalIndex
from knn_native._search.interface import WithinRadius
from knn_native._sparse import as_sparse

PRODUCT = {"metric": "inner_product"}
CONFIG = IndexConfig(DistanceKind.INNER_PRODUCT)


def build_scan(rows, engine):
    factory = make_engine_factory(ENGINES[engine], CONFIG, rows)
    return LocalIndex(CONFIG, factory, [factory.build(rows, 1)], 1000)


def search_brute_force(rows, queries, k):
    rdists = np.zeros((len(queries), len(rows)))
    for column, query_values in zip(rows.T.astype(float), queries.T.astype(float), strict=True):
        rdists -= column * query_values[:, None]
    indices = np.argsort(rdists, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(rdists, indices, axis=1), indices


def check_engines(rows, queries, k):
    """Check a top-k search, and a radius search at exactly the k-th rdist, on every engine."""
    rows, queries = as_valid_rows(rows), as_valid_rows(queries)
    rdists, indices = search_brute_force(rows, queries, len(rows))
    is_within = rdists <= rdists[:, k - 1 : k]
    indexes = [build_scan(rows, engine) for engine in ("exact", "float32", "int8")]
    for index in [*indexes, LocalIndex.build(CONFIG, as_sparse(rows), 1)]:
        index_queries = as_sparse(queries) if index.is_sparse else queries
        assert_same(index.searcher.find_nearest(index_queries, k, 1), (rdists[:, :k], indices[:, :k]))
        within = index.search(index_queries, WithinRadius(max_rdist=rdists[:, k - 1].copy()))
        assert_same(within[:2], (rdists[is_within], indices[is_within]))


def make_near_ties(rng, row_count, feature_count):
    """Return rows whose products with the queries nearly tie, at any scale, and may nearly cancel."""
    query = rng.normal(size=feature_count)
    rows = rng.normal(size=(row_count, feature_count)) * 10 ** rng.uniform(-rng.choice([0, 16]), 0)
    rows *= 10 ** rng.uniform(-rng.choice([0, 0, 8]), 0, (row_count, 1))
    rows += rng.normal(size=feature_count) * rng.choice([0, 1, 1000])
    products = rng.choice([-1, 0, 1]) + rng.normal(size=row_count) * 10 ** rng.uniform(-17, -2)
    rows += np.outer(products - rows @ query, query) / (query @ query)
    rows[rng.random(row_count) < rng.choice([0, 0, 0.2])] = 0
    queries = query + rng.normal(size=(5, feature_count)) * 10 ** rng.uniform(-17, -3, (5, 1))
    if rng.random() < 0.3:
        return rows * 10 ** rng.uniform(-300, 140), queries * 10 ** rng.uniform(-300, 140, (5, 1))
    return rows.astype(rng.choice([np.float32, np.float64])), queries * 10 ** rng.uniform(-3, 3)


def check_near_ties(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(2, 400))
    check_engines(*make_near_ties(rng, row_count, int(2 ** rng.uniform(0, 7))), int(row_count ** rng.random()))


def test_reference_reports_minus_the_product():
    result = reference.kneighbors([[1, 0], [3, 1], [0, 0], [-2, 0]], [[2, 1]], 4, **PRODUCT)
    assert_same(result, ([[-7.0, -2.0, 0.0, 4.0]], [[1, 0, 2, 3]]))


def test_brute_force_oracle_matches_reference():
    rows, queries = make_near_ties(np.random.default_rng(0), 50, 20)
    assert_same(search_brute_force(rows, queries, 50), reference.kneighbors(rows, queries, 50, **PRODUCT))


@pytest.mark.parametrize("case", CASES)
def test_engines_are_exact_on_hard_data(isa, case):
    for feature_count, k in (3, 60), (37, 7):
        check_engines(*make_dataset(case, 300, 9, feature_count), k)


def test_engines_are_exact_on_near_ties(isa):
    for seed in range(100):
        check_near_ties(seed)


@pytest.mark.slow
def test_engines_are_exact_on_many_near_ties(isa):
    for seed in range(100, 600):
        check_near_ties(seed)


def test_zero_query_ties_with_every_row(isa):
    check_engines(np.random.default_rng(0).normal(size=(200, 20)), np.zeros((2, 20)), 5)


@pytest.mark.parametrize("radius", [-np.inf, -1e308, np.inf])
def test_extreme_radius_is_exact_for_unbounded_rows(isa, radius):
    rows, queries = make_dataset("every magnitude", 200, 9, 20)
    for engine in "float32", "int8":
        counts = build_scan(rows, engine).search(queries, WithinRadius(max_rdist=radius)).counts
        assert counts.tolist() == [200 * (radius > 0)] * 9


def make_cancelling_rows(rng):
    """Return rows whose products are far smaller than the float32 rounding of their terms."""
    query = rng.normal(size=70)
    rows = rng.normal(size=(300, 70))
    return rows - np.outer(rows @ query, query) / (query @ query), query[None]


def make_nearly_equal_rows(rng):
    """Return rows whose products differ by less than the reference's float64 rounding, which equal terms compound."""
    center = np.full(500, rng.uniform(1, 2))
    return center * (1 + rng.normal(size=(30, 500)) * 1e-16), center[None]


@pytest.mark.parametrize(
    ("bound_kind", "make_rows"),
    [
        (BoundKind.FLOAT32_DOT, make_cancelling_rows),
        (BoundKind.FLOAT32_DOT, make_nearly_equal_rows),
        (BoundKind.INT8_DOT, make_nearly_equal_rows),
    ],
)
def test_scan_misses_rows_without_its_margin(isa, bound_kind, make_rows):
    missed_counts = {0: 0, 1: 0}
    for seed in range(10):
        rows, queries = make_rows(np.random.default_rng(seed))
        rdists = search_brute_force(rows, queries, len(rows))[0]
        for slack in missed_counts:
            engine = _native.kernels.ScanEngine(
                rows, bound_kind, *tune_product_bound(rows), 1, slack=slack, is_product=True
            )
            searcher = _native.kernels.Searcher((engine,), DistanceKind.INNER_PRODUCT, 2, np.ones(len(Event)))
            for radius in rdists[0, ::30].tolist():
                missed_counts[slack] += (rdists <= radius).sum() - searcher.count_within(queries, radius, 1)[0]
    assert missed_counts[1] == 0
    assert missed_counts[0] > 0


def test_inverted_index_misses_rows_without_its_margin(isa):
    rows, queries = make_cancelling_rows(np.random.default_rng(0))
    expected_indices = search_brute_force(rows, queries, 10)[1]
    for slack in 0, 1:
        engine = _native.kernels.SparseEngine(as_sparse(rows), DistanceKind.INNER_PRODUCT, slack)
        searcher = _native.kernels.Searcher((engine,), DistanceKind.INNER_PRODUCT, 2, np.ones(len(Event)))
        assert np.array_equal(searcher.find_nearest(as_sparse(queries), 10, 1)[1], expected_indices) == bool(slack)


@pytest.mark.parametrize("engine", ["float32", "int8"])
@pytest.mark.parametrize(("offset", "query_scale"), [(0, 1), (0, 1e-6), (0, 1e6), (100, 7)])
def test_bound_discards_most_rows_at_any_query_scale(isa, engine, offset, query_scale):
    rows, queries = make_dataset("gaussian", 4000, 10, 64)
    events = count_events(build_scan(rows + offset, engine), (queries + offset) * query_scale)
    assert 8 * events[Event.REFINED_GROUP] < 0.05 * 4000 * 10


def test_sections_merge_negative_distances(eager_threads):
    rows, queries = make_dataset("gaussian", 2000, 2, 20)
    assert_same(find_nearest(build_scan(rows, "int8"), queries, 9, n_jobs=2), search_brute_force(rows, queries, 9))


@pytest.fixture(params=["dense", "sparse"])
def dataset(request):
    """Return (X, the same rows dense, y, queries). The values are tenths, so products tie up to rounding."""
    rng = np.random.default_rng(0)
    rows = rng.integers(-2, 4, (312, 24)) / 10 * (rng.random((312, 24)) < (0.1 if request.param == "sparse" else 0.6))
    X = pytest.importorskip("scipy.sparse").csr_matrix(rows[12:]) if request.param == "sparse" else rows[12:]
    return X, rows[12:], rng.normal(size=300), rows[:12]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ties": "all"},
        {"aggregate": "median"},
        {"aggregate": "linear"},
        {"weights": lambda distances: 9 - np.asarray(distances)},
    ],
)
def test_regressor_matches_reference(dataset, options):
    X, rows, y, queries = dataset
    model = KNeighborsRegressor(7, **PRODUCT, **options).fit(X, y)
    expected = reference.predict(rows, y, queries, 7, **PRODUCT, **options)
    assert_same([model.predict(queries), list(map(model.predict_one, queries))], [expected, expected])


def test_classifier_matches_reference(dataset):
    X, rows, y, queries = dataset
    probabilities = KNeighborsClassifier(7, ties="all", **PRODUCT).fit(X, y > 0).predict_proba(queries)
    assert_same([probabilities], [reference.predict_proba(rows, y > 0, queries, 7, ties="all", **PRODUCT)])


def test_negative_distances_tie_within_the_tolerance():
    model = KNeighborsRegressor(1, ties="all", **PRODUCT).fit([[0.1 + 0.2], [0.3], [0.2]], [1, 3, 9])
    assert model.predict([[1], [1]]).tolist() == [2, 2]
    assert model.predict_one([1]) == 2


@pytest.mark.parametrize("radius", [-0.1, 0.0, 0.05])
def test_radius_neighbors_match_reference(dataset, radius):
    X, rows, _, queries = dataset
    result = NearestNeighbors(radius=radius, **PRODUCT).fit(X).radius_neighbors(queries)
    expected = reference.radius_neighbors(rows, queries, radius, **PRODUCT)
    for actual_arrays, expected_lists in zip(result, expected, strict=True):
        assert_same(actual_arrays, expected_lists)


def test_radius_regressor_matches_reference():
    rows, queries = make_dataset("gaussian", 200, 9, 6)
    model = knn_native.RadiusNeighborsRegressor(radius=-1.0, **PRODUCT).fit(rows, rows[:, 0])
    assert_same([model.predict(queries)], [reference.predict(rows, rows[:, 0], queries, radius=-1.0, **PRODUCT)])


@pytest.mark.parametrize("fraction", [0.05, 0.9])
def test_filter_matches_reference(dataset, fraction):
    X, rows, y, queries = dataset
    mask = y < np.quantile(y, fraction)
    distances, indices = reference.kneighbors(rows[mask], queries, 5, **PRODUCT)
    result = NearestNeighbors(5, **PRODUCT).fit(X).kneighbors(queries, where=mask)
    assert_same(result, (distances, np.flatnonzero(mask)[indices]))


def test_writes_match_reference():
    rows, queries = make_dataset("gaussian", 2100, 5, 40)
    rows[2000:] *= 1.5
    model = NearestNeighbors(9, **PRODUCT).fit(rows[:2000]).partial_fit(rows[2000:])
    model.remove(list(range(100)))
    assert_same(model.kneighbors(queries), search_brute_force(rows[100:], queries, 9))


@pytest.mark.parametrize("has_times", [False, True])
@pytest.mark.parametrize("has_index", [False, True])
def test_saved_model_matches_reference(dataset, tmp_path, has_index, has_times):
    X, rows, y, queries = dataset
    model = KNeighborsRegressor(5, **PRODUCT).fit(X, y, times=np.arange(300) if has_times else None)
    model.save(tmp_path / "model.knn", index=has_index)
    for restored in knn_native.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(model)):
        assert_same(restored.kneighbors(queries), search_brute_force(rows, queries, 5))


def test_saved_scan_index_matches_reference(isa, tmp_path):
    rows, queries = make_dataset("float32", 5000, 9, 96)
    model = NearestNeighbors(**PRODUCT).fit(rows)
    assert model._get_model().training_set.index.factory.tuning is not None
    model.save(tmp_path / "model.knn", index=True)
    assert_same(knn_native.load(tmp_path / "model.knn").kneighbors(queries), search_brute_force(rows, queries, 5))


@pytest.mark.parametrize("algorithm", ["auto", "kd_tree", "brute"])
def test_every_algorithm_scans_narrow_rows(algorithm):
    rows, queries = make_dataset("gaussian", 500, 9, 2)
    model = NearestNeighbors(algorithm=algorithm, **PRODUCT).fit(rows)
    assert model.algorithm_ == "brute"
    assert_same(model.kneighbors(queries), search_brute_force(rows, queries, 5))


def test_auto_k_with_all_ties_equals_first_when_nothing_ties():
    rows = make_dataset("gaussian", 200, 1, 6)[0] * 10
    models = [KNeighborsRegressor("auto", ties=ties, **PRODUCT).fit(rows, rows[:, 0]) for ties in ("all", "first")]
    assert_same([models[0]._get_model().loo_errors], [models[1]._get_model().loo_errors])


def test_unfiltered_intervals_have_their_coverage():
    rows, queries = make_dataset("gaussian", 1000, 1000, 4)
    low, high = KNeighborsRegressor(10, **PRODUCT).fit(rows, rows[:, 0]).predict_interval(queries, 0.8)
    assert 0.74 < np.mean((low <= queries[:, 0]) & (queries[:, 0] <= high)) < 0.86


def test_dask_shards_merge_negative_distances():
    da = pytest.importorskip("dask.array")
    from knn_native.dask import NearestNeighbors as ShardedNeighbors

    rows, queries = make_dataset("gaussian", 300, 9, 6)
    model = ShardedNeighbors(7, **PRODUCT).fit(da.from_array(rows, (100, -1)))
    assert_same(map(np.asarray, model.kneighbors(queries)), search_brute_force(rows, queries, 7))


ROWS = make_dataset("gaussian", 50, 1, 3)[0]
TARGETS = ROWS[:, 0]
UNSUPPORTED_CALLS = {
    "distance weights": lambda: KNeighborsRegressor(weights="distance", **PRODUCT).fit(ROWS, TARGETS),
    "kernel": lambda: KNeighborsClassifier(weights="tricube", **PRODUCT).fit(ROWS, TARGETS > 0),
    "weights set after fit": lambda: (
        KNeighborsRegressor(**PRODUCT).fit(ROWS, TARGETS).set_params(weights="distance").predict(ROWS[:1])
    ),
    "radius weights set after fit": lambda: (
        knn_native.RadiusNeighborsRegressor(**PRODUCT).fit(ROWS, TARGETS).set_params(weights="distance").predict(ROWS)
    ),
    "learned weights": lambda: KNeighborsRegressor(feature_weights="auto", **PRODUCT).fit(ROWS, TARGETS),
    "filtered interval": lambda: (
        KNeighborsRegressor(**PRODUCT).fit(ROWS, TARGETS).predict_interval(ROWS, where=TARGETS > 0)
    ),
    "interval with times": lambda: (
        KNeighborsRegressor(**PRODUCT).fit(ROWS, TARGETS, times=np.arange(50)).predict_interval(ROWS)
    ),
    "outlier factor": lambda: knn_native.LocalOutlierFactor(**PRODUCT).fit(ROWS),
    "tree": lambda: knn_native.BallTree(ROWS, **PRODUCT),
}


@pytest.mark.parametrize("name", UNSUPPORTED_CALLS)
def test_feature_that_requires_a_true_distance_raises(name):
    with pytest.raises(ValueError, match="metric='inner_product'"):
        UNSUPPORTED_CALLS[name]()


def test_nan_radius_raises():
    with pytest.raises(ValueError, match="radius must not be NaN"):
        NearestNeighbors(radius=np.nan, **PRODUCT).fit(ROWS)
