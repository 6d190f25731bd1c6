"""Accuracy of the tabular models, and absence of target leakage in their validation errors."""

import importlib
import pickle

import numpy as np
import pandas as pd
import pytest
from hard_data import make_house_table
from sklearn.ensemble import HistGradientBoostingRegressor

from knn_native import TabularClassifier, TabularRegressor, _native


def compute_rmse(predicted, actual):
    return np.sqrt(np.mean((predicted - actual) ** 2))


def get_validation_rmse(model):
    return np.sqrt(model.loo_errors_[model.n_neighbors_])


def compute_coverage(model, X, y):
    lower, upper = model.predict_interval(X)
    return np.mean((lower <= y) & (y <= upper))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* is not used as a feature", "ignore:.* not seen in training")
@pytest.mark.parametrize(("name", "target"), [("ames", "SalePrice"), ("auto", "mpg")])
def test_accuracy_is_comparable_to_gradient_boosting(data, name, target):
    table = pd.read_csv(data / "csv" / f"{name}.csv", na_values="?").sample(frac=1, random_state=0)
    y = np.log(table.pop(target).to_numpy())
    test_count = len(table) // 4
    categorical_table = table.drop(columns="name", errors="ignore")
    categorical_table = categorical_table.astype(
        dict.fromkeys(categorical_table.select_dtypes(exclude="number"), "category")
    )
    boosting_predictions = (
        HistGradientBoostingRegressor(random_state=0)
        .fit(categorical_table[test_count:], y[test_count:])
        .predict(categorical_table[:test_count])
    )
    predictions = TabularRegressor().fit(table[test_count:], y[test_count:]).predict(table[:test_count])
    assert compute_rmse(predictions, y[:test_count]) < 1.1 * compute_rmse(boosting_predictions, y[:test_count])
    assert np.abs(predictions - y[:test_count]).mean() < 1.03 * np.abs(boosting_predictions - y[:test_count]).mean()


@pytest.fixture(scope="module")
def shop_data():
    """X and y with a random effect for each of 300 shops, and a model fitted on the first 1500 rows."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"shop": pd.Categorical(rng.integers(300, size=3000)), "x": rng.normal(size=3000)})
    y = rng.normal(size=300)[X.shop] + rng.normal(size=3000)
    return X, y, TabularRegressor().fit(X[:1500], y[:1500])


@pytest.mark.filterwarnings("ignore:shop=.* not seen in training")
def test_target_encoding_validation_error_matches_holdout_error(shop_data):
    X, y, model = shop_data
    holdout_rmse = compute_rmse(model.predict(X[1500:]), y[1500:])
    assert holdout_rmse < 1.2  # the RMSE without the shop column is 1.41
    assert get_validation_rmse(model) == pytest.approx(holdout_rmse, rel=0.07)
    assert compute_coverage(model, X[1500:], y[1500:]) == pytest.approx(0.9, abs=0.035)


@pytest.mark.slow
def test_training_row_predictions_exclude_their_own_targets(shop_data):
    X, y, model = shop_data
    perturbed_targets = y[:1500].copy()
    perturbed_targets[0] += 5
    predicted = model.predict(None)
    assert TabularRegressor().fit(X[:1500], perturbed_targets).predict(None)[0] == pytest.approx(predicted[0], abs=1e-9)
    assert compute_rmse(predicted, y[:1500]) == pytest.approx(get_validation_rmse(model), rel=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:X's column 'row' is not used", "ignore:.* not seen in training")
@pytest.mark.parametrize("dependence", ["duplicates", "numbered duplicates", "groups", "times"])
def test_dependent_rows_do_not_bias_validation_error(dependence):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(750), 4)
    X = pd.DataFrame(rng.normal(size=(750, 3))[groups]).assign(tag=pd.Categorical(rng.integers(150, size=750)[groups]))
    y = (X[0] + rng.normal(size=750)[groups]).to_numpy()
    if dependence == "numbered duplicates":
        X["row"] = range(3000)
    elif dependence != "duplicates":
        X[1], y = X[1] + rng.normal(0, 0.01, 3000), y + rng.normal(0, 0.01, 3000)
    metadata = {"groups": {"groups": groups[:2000]}, "times": {"times": np.arange(2000)}}.get(dependence, {})
    model = TabularRegressor().fit(X[:2000], y[:2000], **metadata)
    holdout_rmse = compute_rmse(model.predict(X[2000:]), y[2000:])
    assert get_validation_rmse(model) == pytest.approx(holdout_rmse, rel=0.15)
    assert holdout_rmse < 1.15
    assert compute_coverage(model, X[2000:], y[2000:]) == pytest.approx(0.9, abs=0.06)


@pytest.mark.slow
def test_learns_date_cycles_missingness_and_category_interactions():
    rng = np.random.default_rng(0)
    day = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1200, size=3000), "D"))
    X = pd.DataFrame({"day": day, "x": np.where(rng.random(3000) < 0.2, np.nan, rng.normal(size=3000))})
    X["kind"], X["z"] = rng.choice(list("abc"), 3000), rng.uniform(-2, 2, 3000)
    y = 2 * (day.dt.day_of_week >= 5) + 2 * X.x.isna() + X.z * X.kind.map({"a": 1, "b": -1, "c": 0})
    assert TabularRegressor().fit(X[:2000], y[:2000]).score(X[2000:], y[2000:]) > 0.9


@pytest.mark.filterwarnings("ignore:X's column 'listing' is not used")
@pytest.mark.slow
def test_results_are_bitwise_identical_across_isas_and_thread_counts(monkeypatch, eager_threads):
    X, y = make_house_table(400)
    serialized_results = set()
    for isa, n_jobs in (_native.ISA, 1), *((isa, 3) for isa in _native.AVAILABLE_ISAS):
        monkeypatch.setattr(_native, "kernels", importlib.import_module(f"knn_native._native.{isa}"))
        regressor = TabularRegressor(log_target=True, n_jobs=n_jobs).fit(X, y)
        classifier = TabularClassifier(n_jobs=n_jobs).fit(X, y // 200)
        serialized_results.add(
            pickle.dumps((regressor.predict_interval(X), regressor.loo_errors_, classifier.predict_proba(X)))
        )
    assert len(serialized_results) == 1


@pytest.mark.filterwarnings("ignore:No row has others")
@pytest.mark.parametrize("n_rows", [1, 2, 3, 30, 60])
def test_degenerate_tables_predict_within_target_range(n_rows):
    rng = np.random.default_rng(n_rows)
    tables = [
        {"a": np.ones(n_rows), "b": ["x"] * n_rows, "c": [None] * n_rows},
        {"a": rng.normal(size=n_rows) * 1e149, "b": rng.normal(size=n_rows) * 1e-310, "c": rng.random(n_rows) < 0.5},
    ]
    for X in tables:
        for y in np.full(n_rows, 0.1), rng.normal(size=n_rows) * 1e149, rng.normal(size=n_rows):
            for metadata in {}, {"groups": np.zeros(n_rows)}, {"times": np.arange(n_rows) // 20}:
                predicted = TabularRegressor().fit(X, y, **metadata).predict(X)
                margin = np.ptp(y) if "times" in metadata else 0  # a trend may leave the range
                assert y.min() - margin <= predicted.min() <= predicted.max() <= y.max() + margin
        assert set(TabularClassifier().fit(X, np.arange(n_rows) % 7).predict(X)) <= set(range(7))
