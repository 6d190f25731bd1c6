"""Duplicate rows must not bias tuning or intervals, and coincidentally equal rows must not count as duplicates."""

import numpy as np
import pytest

from knn_native import KNeighborsClassifier, KNeighborsRegressor

BASELINE_SCORES = {}  # (levels, options) -> (RMSE, coverage) without duplicates
DUPLICATION_PATTERNS = {
    "twice": lambda rng, row_count: np.tile(np.arange(row_count), 2),
    "five times": lambda rng, row_count: np.repeat(np.arange(row_count), 5),
    "half repeated": lambda rng, row_count: rng.permutation(np.r_[np.arange(row_count), np.arange(row_count // 2)]),
    "a few often": lambda rng, row_count: np.r_[np.arange(row_count), np.repeat(np.arange(row_count // 20), 3)],
}


def make_noisy_data(rng, row_count, levels=None):
    X = rng.normal(size=(row_count, 3)) if levels is None else rng.integers(levels, size=(row_count, 3)) / levels * 3
    return X, np.sin(X[:, 0]) + X[:, 1] + rng.normal(size=row_count)


def compute_rmse_and_coverage(model, X, y, X_test, y_test):
    lower, upper = model.fit(X, y).predict_interval(X_test)
    return np.sqrt(np.mean((model.predict(X_test) - y_test) ** 2)), np.mean((lower <= y_test) & (y_test <= upper))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"weights": "distance", "scale": "standard"}, {"ties": "all"}, {"feature_weights": "auto"}]
)
@pytest.mark.parametrize("levels", [None, 12], ids=["continuous", "also equal by chance"])
@pytest.mark.parametrize("pattern", DUPLICATION_PATTERNS)
def test_duplicates_preserve_rmse_and_coverage(pattern, levels, options):
    rng = np.random.default_rng(0)
    X, y = make_noisy_data(rng, 2000, levels)
    X_test, y_test = make_noisy_data(rng, 4000, levels)
    row_indices = DUPLICATION_PATTERNS[pattern](rng, 2000)
    cache_key = (levels, repr(options))
    if cache_key not in BASELINE_SCORES:
        baseline_model = KNeighborsRegressor("auto", **options)
        BASELINE_SCORES[cache_key] = compute_rmse_and_coverage(baseline_model, X, y, X_test, y_test)
    baseline_rmse, baseline_coverage = BASELINE_SCORES[cache_key]
    model = KNeighborsRegressor("auto", **options)
    rmse, coverage = compute_rmse_and_coverage(model, X[row_indices], y[row_indices], X_test, y_test)
    assert rmse < 1.03 * baseline_rmse
    assert coverage == pytest.approx(baseline_coverage, abs=0.03)


@pytest.mark.parametrize("pattern", DUPLICATION_PATTERNS)
def test_classifier_auto_k_excludes_duplicate_rows(pattern):
    rng = np.random.default_rng(0)
    X, y = make_noisy_data(rng, 2000)
    X_test, y_test = make_noisy_data(rng, 4000)
    row_indices = DUPLICATION_PATTERNS[pattern](rng, 2000)
    model = KNeighborsClassifier("auto").fit(X[row_indices], y[row_indices] > 0)
    accuracy = model.score(X_test, y_test > 0)
    assert accuracy > KNeighborsClassifier("auto").fit(X, y > 0).score(X_test, y_test > 0) - 0.02
    assert 1 - min(model.loo_errors_.values()) == pytest.approx(accuracy, abs=0.03)


def test_appended_duplicates_are_detected_despite_zero_weight_column():
    rng = np.random.default_rng(0)
    X, y = make_noisy_data(rng, 1000)
    X_test, y_test = make_noisy_data(rng, 3000)
    model = KNeighborsRegressor(1, feature_weights={3: 0}).fit(np.c_[X, np.arange(1000)], y)
    model.partial_fit(np.c_[X, -np.arange(1000)][:900], y[:900])
    lower, upper = model.predict_interval(np.c_[X_test, np.zeros(3000)])
    assert np.mean((lower <= y_test) & (y_test <= upper)) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("target_kind", ["noisy", "rounded", "exact", "classes", "nearly exact classes"])
@pytest.mark.parametrize("shape", [(10,), (3, 4), (5, 5, 4), (10, 10, 10)], ids=str)
@pytest.mark.parametrize("one_hot", [False, True])
def test_equal_categorical_rows_are_not_treated_as_duplicates(one_hot, shape, target_kind):
    rng = np.random.default_rng(0)
    category_codes = [rng.integers(size, size=2000) for size in shape]
    X = np.column_stack(
        [np.eye(size)[codes] if one_hot else codes for size, codes in zip(shape, category_codes, strict=True)]
    )
    category_effect = rng.normal(size=shape)[tuple(category_codes)]
    noise = rng.normal(size=2000)
    y = {
        "noisy": category_effect + noise,
        "rounded": (category_effect + noise).round(),
        "exact": category_effect,
        "classes": 1.0 * (category_effect + noise > 0),
        "nearly exact classes": 1.0 * (category_effect + noise / 20 > 0),
    }[target_kind]
    model = KNeighborsRegressor("auto").fit(X, y)
    assert model.loo_errors_[3] == pytest.approx(np.mean((model.set_params(n_neighbors=3).predict(None) - y) ** 2))


def test_white_wine_loo_error_matches_deduplicated_data(data):
    table = np.loadtxt(data / "csv" / "winequality-white.csv", delimiter=";", skiprows=1)
    models = [KNeighborsClassifier("auto", scale="standard") for _ in range(2)]
    for model, rows in zip(models, (table, np.unique(table, axis=0)), strict=True):
        model.fit(rows[:, :-1], rows[:, -1])
    assert min(models[0].loo_errors_.values()) == pytest.approx(min(models[1].loo_errors_.values()), abs=0.02)


def test_single_duplicate_preserves_interval_width():
    rng = np.random.default_rng(0)
    X, y = make_noisy_data(rng, 2000)
    X_test, _ = make_noisy_data(rng, 50)
    baseline_interval = KNeighborsRegressor().fit(X, y).predict_interval(X_test)
    interval = KNeighborsRegressor().fit(np.r_[X, [[99] * 3] * 2], np.r_[y, 0, 0]).predict_interval(X_test)
    np.testing.assert_allclose(np.ptp(interval, axis=0), np.ptp(baseline_interval, axis=0), rtol=0.005)


def test_frequent_zero_target_row_is_not_treated_as_duplicate():
    X, y = make_noisy_data(np.random.default_rng(0), 2000)
    X[:600] = 9
    y[:600] = 0
    model = KNeighborsRegressor("auto").fit(X, y)
    assert model.loo_errors_[3] == pytest.approx(np.mean((model.set_params(n_neighbors=3).predict(None) - y) ** 2))
