"""The coverage of a tuned regressor's intervals, and the probabilities of a tuned classifier."""

import pickle

import numpy as np
import pandas as pd
import pytest

from knn_native import TabularClassifier, TabularRegressor

pytestmark = pytest.mark.filterwarnings("ignore:.* not seen in training")


def compute_coverage(model, X, y, **options):
    lower, upper = model.predict_interval(X, **options)
    return np.mean((lower <= y) & (y <= upper))


@pytest.fixture(scope="module")
def sales():
    """The first 60 of 160 shops are in the training rows."""
    rng = np.random.default_rng(0)
    shops = np.append(rng.integers(60, size=1400), rng.integers(60, 160, 600))
    X = pd.DataFrame({"shop": pd.Categorical(shops), "area": rng.uniform(0, 1, 2000), "age": rng.uniform(-1, 1, 2000)})
    y = (rng.normal(0, 3, 160)[shops] + 20 * X.area + 8 * X.age * np.sin(6 * X.area) + rng.normal(size=2000)).to_numpy()
    return X, y, TabularRegressor().fit(X[:800], y[:800], attributes={"zone": np.arange(800) % 40})


@pytest.mark.parametrize("case", ["complete", "missing number", "missing category", "unseen category", "filter"])
def test_intervals_cover_about_ninety_percent(sales, case):
    X, y, model = sales
    rows = slice(1400, None) if case == "unseen category" else slice(800, 1400)
    missing_values = {"missing number": {"area": None}, "missing category": {"shop": None}}.get(case, {})
    where = {"zone": np.arange(600) % 40} if case == "filter" else None
    assert 0.85 <= compute_coverage(model, X[rows].assign(**missing_values), y[rows], where=where) <= 0.98


def test_importances_rank_columns_and_sum_to_one(sales):
    X, y, _ = sales
    model = TabularRegressor().fit(X[:800].assign(noise=np.random.default_rng(1).normal(size=800), fixed=1), y[:800])
    shop, area, age, noise, fixed = model.feature_importances_
    assert shop + area + age + noise == pytest.approx(1)
    assert area > max(shop, age) > min(shop, age) > 3 * noise > fixed == 0


def test_trend_is_extrapolated_under_times():
    days = np.arange(360.0)
    y = 2 * days + np.random.default_rng(0).normal(0, 5, 360)
    model = TabularRegressor().fit({"day": days[:300]}, y[:300], times="day")
    assert np.abs(model.predict({"day": days[300:]}) - y[300:]).mean() < 8
    assert compute_coverage(model, {"day": days[300:]}, y[300:]) >= 0.85
    lower, upper = model.predict_interval({"day": [300, 400, 800]})
    assert (np.diff(upper - lower) > 0).all()


def test_row_weights_favor_heavy_rows_in_learning():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.uniform(-1, 1, 300), "weight": np.tile([1000, 1], 150)})
    y = np.where(X.weight > 1, 1, -1) * X.x + rng.normal(0, 0.1, 300)
    model = TabularRegressor().fit(X, y, row_weight="weight")
    assert model.dropped_columns_ == {"weight": "row_weight"}
    assert model.predict({"x": [-0.8, 0.8]}) == pytest.approx([-0.8, 0.8], abs=0.1)


def test_untuned_automatic_k_has_least_leave_one_out_error(sales):
    X, y, _ = sales
    model = pickle.loads(pickle.dumps(TabularRegressor(tune=False).fit(X[["area", "age"]], y)))
    assert model.n_neighbors_ == min(model.loo_errors_, key=model.loo_errors_.get)
    assert (
        model.predict(X[:9]).tolist()
        == TabularRegressor(model.n_neighbors_).fit(X[["area", "age"]], y).predict(X[:9]).tolist()
    )


@pytest.mark.slow
def test_validation_error_of_random_labels_is_one_half():
    tables = np.random.default_rng(0).normal(size=(4, 100, 50))
    models = [TabularClassifier().fit(X, np.arange(100) % 2) for X in tables]
    assert np.mean([model.loo_errors_[model.n_neighbors_] for model in models]) == pytest.approx(0.5, abs=0.08)


@pytest.fixture(scope="module")
def defaults():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(2500, 2)), columns=["debt", "age"])
    probabilities = 1 / (1 + np.exp(3 - 1.5 * X.debt.to_numpy()))
    y = np.where(rng.random(2500) < probabilities, "yes", "no")
    return X, y, probabilities, TabularClassifier().fit(X[:500], y[:500])


def test_probabilities_are_positive_and_calibrated(defaults):
    X, _, expected, model = defaults
    probabilities = model.predict_proba(X[500:])
    assert probabilities.min() > 1e-6
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert np.abs(probabilities[:, 1] - expected[500:]).mean() < 0.03


def test_class_weights_multiply_odds(defaults):
    X, y, _, model = defaults
    weighted = TabularClassifier(class_weight={"yes": 4}).fit(X[:500], y[:500])
    odds, weighted_odds = (np.divide(*fitted.predict_proba(X[:9]).T[::-1]) for fitted in (model, weighted))
    assert weighted_odds == pytest.approx(4 * odds)


def test_explanation_has_pooled_probabilities(defaults):
    X, _, _, model = defaults
    assert list(model.explain(X.iloc[0]).probabilities.values()) == model.predict_proba(X[:1])[0].tolist()


def test_new_class_does_not_shift_learned_classes(defaults):
    X, _, _, model = defaults
    written = pickle.loads(pickle.dumps(model)).partial_fit(X[:1], ["maybe"])
    for candidate in written, pickle.loads(pickle.dumps(written)):
        assert candidate.predict_proba(X[500:])[:, 1:] == pytest.approx(model.predict_proba(X[500:]), abs=0.1)
        assert candidate.predict_proba(X[500:]).min() > 0


def test_renamed_classes_keep_their_probabilities(defaults):
    X, _, _, model = defaults
    renamed = pickle.loads(pickle.dumps(model))
    renamed.classes_ = [1, 0]
    assert renamed.predict_proba(X[:9]).tolist() == model.predict_proba(X[:9]).tolist()
