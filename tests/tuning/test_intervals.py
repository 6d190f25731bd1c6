import numpy as np
import pandas as pd
import pytest
from hard_data import split_train_test

from knn_native import KNeighborsRegressor
from knn_native._tuning.intervals import CalibrationData


def make_heteroscedastic_data(row_count=12_000):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (row_count, 3))
    return X, 5 * X[:, 1] + rng.normal(size=row_count) * (0.1 + 3 * X[:, 0])


def compute_coverage(model, X, y, X_test, y_test):
    lower, upper = model.fit(X, y).predict_interval(X_test)
    return ((lower <= y_test) & (y_test <= upper)).mean(axis=0)


@pytest.mark.parametrize(
    "options", [{"n_neighbors": 1}, {"weights": "distance"}, {"n_neighbors": "auto", "feature_weights": "auto"}]
)
@pytest.mark.parametrize("name", ["heteroscedastic", "california", "diamonds"])
def test_default_interval_coverage_is_near_90_percent(request, name, options):
    if name == "heteroscedastic":
        X, y = make_heteroscedastic_data()
    else:
        with np.load(request.getfixturevalue("data") / "arrays" / f"{name}.npz") as arrays:
            X, y = arrays["X"], arrays["y"]
    assert 0.88 <= compute_coverage(KNeighborsRegressor(scale="standard", **options), *split_train_test(X, y)) <= 0.93


@pytest.mark.parametrize("k", [1, 5])
def test_integer_targets_on_interval_bounds_are_covered(k):
    X, y = make_heteroscedastic_data()
    coverages = compute_coverage(KNeighborsRegressor(k), *split_train_test(X, np.c_[y.round(), 1e6 + (y / 3).round()]))
    assert 0.88 <= coverages[0] <= 0.95
    assert coverages[1] >= 0.88  # no upper limit: with so few distinct targets, coverage is coarse


def test_interval_width_increases_with_local_noise():
    lower, upper = (
        KNeighborsRegressor(30).fit(*make_heteroscedastic_data()).predict_interval([[0.05, 0.5, 0.5], [0.95, 0.5, 0.5]])
    )
    assert upper[1] - lower[1] > 2 * (upper[0] - lower[0])


@pytest.fixture
def known_residual_model():
    """A model whose 20 leave-one-out residuals are -1, 1 to 9, -10 to -90, and -9595."""
    X = np.r_[2.0 ** np.arange(19), 1e7][:, None]  # each row's nearest neighbour is the previous row
    y = np.r_[np.cumsum([0, *range(1, 10), *range(-10, -100, -10)]), -10_000]
    return KNeighborsRegressor(1).fit(X, y)


def test_each_bound_uses_separate_residual_rank(known_residual_model):
    for coverage, lower_margin, upper_margin in (0.9, 9595, 9), (0.8, 90, 8), (0.72, 90, 8), (0.71, 80, 7):
        lower, upper = known_residual_model.predict_interval([[1]], coverage)
        assert (lower[0], upper[0]) == pytest.approx((-lower_margin, upper_margin))


def test_max_supported_coverage_returns_target_range(known_residual_model):
    assert np.ravel(known_residual_model.predict_interval([[1]], 0.95)).tolist() == [-10_000, 45]


def test_too_few_rows_for_coverage_raises(known_residual_model):
    with pytest.raises(ValueError, match="needs 24 rows"):
        known_residual_model.predict_interval([[1]], 0.96)


def test_coverage_outside_unit_interval_raises(known_residual_model):
    for coverage in 0, 1, 90, np.nan:
        with pytest.raises(ValueError, match="between 0 and 1"):
            known_residual_model.predict_interval([[1]], coverage)


def test_partial_fit_and_k_change_recalibrate_intervals():
    X, y = make_heteroscedastic_data(600)
    model = KNeighborsRegressor().fit(X[:300], np.zeros(300))
    assert np.ptp(model.predict_interval(X[:5])) == 0
    model.partial_fit(X[300:], y[300:])
    for model.n_neighbors in 5, 9:
        refitted_model = KNeighborsRegressor(model.n_neighbors).fit(X, np.r_[np.zeros(300), y[300:]])
        np.testing.assert_array_equal(model.predict_interval(X[:5]), refitted_model.predict_interval(X[:5]))


@pytest.mark.parametrize("k", [5, "auto"])
def test_skewed_target_intervals_are_in_range_with_balanced_tails(k):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 3))
    X, y, X_test, y_test = split_train_test(X, np.exp(10 + 0.3 * X[:, 0] + rng.normal(size=8000)))
    lower, upper = KNeighborsRegressor(k).fit(X, y).predict_interval(X_test)
    assert y.min() <= lower.min() <= upper.max() <= y.max()
    assert (np.mean(y_test < lower), np.mean(y_test > upper)) == pytest.approx((0.05, 0.05), abs=0.017)


def test_quantiles_are_calibrated():
    X, y, X_test, y_test = split_train_test(*make_heteroscedastic_data())
    quantiles = [0.02, 0.25, 0.5, 0.6, 0.9]
    values = KNeighborsRegressor(10).fit(X, y).predict_quantiles(X_test, quantiles)
    assert (y_test[:, None] <= values).mean(axis=0) == pytest.approx(quantiles, abs=0.025)


@pytest.mark.parametrize("where", [None, np.arange(600) % 20 == 0, np.arange(600) < 3], ids=["all", "30", "3"])
@pytest.mark.parametrize("times", [None, np.arange(600)], ids=["no times", "times"])
def test_unordered_quantiles_never_cross(where, times):
    X, y = make_heteroscedastic_data(600)
    quantiles = np.random.default_rng(0).permutation(np.arange(1, 100) / 100)
    values = KNeighborsRegressor().fit(X, y, times=times).predict_quantiles(X[:50] + 0.01, quantiles, where=where)
    assert (np.diff(values[:, quantiles.argsort()]) >= 0).all()


@pytest.mark.parametrize("where", [None, np.arange(600) % 20 == 0], ids=["all", "30"])
def test_quantiles_of_each_output_equal_its_interval(where):
    X, y = make_heteroscedastic_data(600)
    outputs = np.c_[y, np.square(y)]
    values = KNeighborsRegressor().fit(X, outputs).predict_quantiles(X[:7], [0.05, 0.95], where=where)
    assert values.shape == (7, 2, 2)
    for index, output in enumerate(outputs.T):
        interval = KNeighborsRegressor().fit(X, output).predict_interval(X[:7], where=where)
        np.testing.assert_allclose(values[:, :, index].T, interval)


@pytest.mark.parametrize(
    ("quantiles", "error", "message"),
    [
        (0.5, ValueError, "non-empty 1-D sequence"),
        ([], ValueError, "non-empty 1-D sequence"),
        ([[0.5]], ValueError, "non-empty 1-D sequence"),
        ([0.5, 1], ValueError, r"in \(0, 1\), such as 0.9, got 1"),
        ([np.nan], ValueError, "got nan"),
        (["0.5"], TypeError, "must be a number"),
        ([0.02], ValueError, "the quantile 0.02 needs 24 rows"),
    ],
)
def test_invalid_quantiles_raise(known_residual_model, quantiles, error, message):
    with pytest.raises(error, match=message):
        known_residual_model.predict_quantiles([[1]], quantiles)


def compute_filtered_coverage(model, X, y, where):
    """Return the coverage among the queries that have neighbours."""
    lower, upper = model.predict_interval(X, where=where)
    return ((lower <= y) & (y <= upper))[~np.isnan(lower)].mean()


@pytest.mark.filterwarnings("ignore:One or more samples have no neighbors")
@pytest.mark.parametrize("kind", ["mask", "attribute", "range", "fewer than k", "excluded region"])
def test_filtered_interval_coverage_is_near_90_percent(kind):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(3000, 2))
    y = 100 * np.sin(6 * X[:, 0]) + rng.normal(0, 10, 3000)
    day = rng.integers(600, size=3000)
    model = KNeighborsRegressor(10).fit(X[:2000], y[:2000], attributes={"day": day[:2000], "shop": day[:2000] % 60})
    where = {
        "mask": day[:2000] < 30,
        "attribute": {"shop": day[2000:] % 60},
        "range": {"day": (day[2000:] - 10, day[2000:])},
        "fewer than k": {"day": day[2000:]},
        "excluded region": X[:2000, 0] > 0.5,
    }[kind]
    assert 0.85 <= compute_filtered_coverage(model, X[2000:], y[2000:], where) <= 0.96


@pytest.mark.filterwarnings("ignore:One or more samples have no neighbors")
def test_interval_coverage_on_ames_by_neighborhood_and_year(data):
    sales = pd.read_csv(data / "csv" / "ames.csv").sample(frac=1, random_state=0)
    X = sales.filter(regex="Gr.Liv.Area|Overall.Qual|Year.Built|Lot.Area").to_numpy()
    y = sales.SalePrice.to_numpy()
    attributes = sales.filter(regex="Neighborhood|Yr.Sold")
    model = KNeighborsRegressor(15, scale="standard").fit(X[:2000], y[:2000], attributes=attributes[:2000])
    assert 0.87 <= compute_filtered_coverage(model, X[2000:], y[2000:], dict(attributes[2000:])) <= 0.95


@pytest.fixture
def shop_model():
    return KNeighborsRegressor().fit(*make_heteroscedastic_data(600), attributes={"shop": np.arange(600) % 30})


QUERIES = np.random.default_rng(1).uniform(size=(20, 3))


def test_filter_that_keeps_all_neighbors_leaves_interval_unchanged(shop_model):
    interval = shop_model.predict_interval(QUERIES, where={"shop": (0, None)})
    np.testing.assert_array_equal(interval, shop_model.predict_interval(QUERIES))


def test_filtered_interval_is_independent_of_batch_and_filter_form(shop_model):
    intervals = np.transpose(shop_model.predict_interval(QUERIES, where={"shop": np.arange(20)}))
    for shop, query in enumerate(QUERIES):
        interval = shop_model.predict_interval([query], where=np.arange(600) % 30 == shop)
        np.testing.assert_array_equal(np.ravel(interval), intervals[shop])


def test_filtered_interval_after_remove_that_ends_epoch_equals_fresh_fit(shop_model):
    X, y = make_heteroscedastic_data(600)
    shop_model.predict_interval(QUERIES, where={"shop": 3})
    expected_model = KNeighborsRegressor().fit(X[10:], y[10:], attributes={"shop": np.arange(10, 600) % 30})
    np.testing.assert_array_equal(
        shop_model.remove(range(10)).predict_interval(QUERIES, where={"shop": 3}),
        expected_model.predict_interval(QUERIES, where={"shop": 3}),
    )


def test_new_filter_value_reuses_calibration(shop_model, monkeypatch):
    shop_model.predict_interval(QUERIES, where={"shop": 3})
    monkeypatch.delattr(CalibrationData, "create")
    assert np.isfinite(shop_model.predict_interval(QUERIES, where={"shop": 4})).all()


def test_query_with_no_allowed_rows_gets_nan_quantiles(shop_model):
    with pytest.warns(UserWarning, match="no neighbors") as warnings:
        values = shop_model.predict_quantiles(QUERIES[:2], [0.1, 0.9], where={"shop": np.array([3, 99])})
    assert np.isnan(values).tolist() == [[False, False], [True, True]]
    assert len(warnings) == 1


@pytest.mark.parametrize("slope", [1, -1])
@pytest.mark.parametrize("where", [None, np.arange(500) % 5 == 0], ids=["all", "filtered"])
def test_interval_with_times_covers_later_rows_of_trend(slope, where):
    day = np.arange(650.0)[:, None]
    y = slope * day[:, 0] + np.random.default_rng(0).normal(0, 3, 650)
    model = KNeighborsRegressor().fit(day[:500], y[:500], times=range(500))
    assert compute_filtered_coverage(model, day[500:], y[500:], where) >= 0.8


def test_interval_with_times_is_finite_with_few_rows():
    X, y = make_heteroscedastic_data(20)
    assert np.isfinite(KNeighborsRegressor().fit(X, y, times=range(20)).predict_interval(QUERIES)).all()


def test_filtered_interval_covers_queries_larger_than_all_allowed_rows():
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(0, 0.5, 3000)
    X = np.c_[sizes, rng.normal(0, 0.5, (3000, 4))]
    y = sizes**2 * rng.lognormal(0, 0.1, 3000)
    model = KNeighborsRegressor().fit(X[:2000], y[:2000])
    assert 0.85 <= compute_filtered_coverage(model, X[2000:], y[2000:], sizes[:2000] < 1.1) <= 0.96


def test_interval_coverage_on_diamonds_from_only_small_diamonds(data):
    with np.load(data / "arrays" / "diamonds.npz") as arrays:
        indices = np.random.default_rng(0).permutation(len(arrays["y"]))[:4000]
        X, y = arrays["X"][indices], arrays["y"][indices]
    model = KNeighborsRegressor(scale="standard").fit(X[:3000], y[:3000])
    assert 0.85 <= compute_filtered_coverage(model, X[3000:], y[3000:], X[:3000, 0] < 0.8) <= 0.96


def test_filtered_interval_uses_excluded_targets_only_through_calibration(monkeypatch):
    X, y = make_heteroscedastic_data(600)
    is_allowed = X[:, 1] < 0.5
    model = KNeighborsRegressor().fit(X, y)
    expected = model.predict_interval(QUERIES, where=is_allowed)
    create_data = CalibrationData.create
    original_targets = model._get_model().targets
    monkeypatch.setattr(
        CalibrationData, "create", lambda rows, _, *arguments: create_data(rows, original_targets, *arguments)
    )
    y_permuted = y.copy()
    y_permuted[~is_allowed] = y[~is_allowed][::-1]
    interval = KNeighborsRegressor().fit(X, y_permuted).predict_interval(QUERIES, where=is_allowed)
    np.testing.assert_array_equal(interval, expected)
