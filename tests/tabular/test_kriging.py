"""The kriging solve against the reference, its gradient, and the explanation of a kriged prediction."""

import copy
import importlib

import numpy as np
import pandas as pd
import pytest
from hard_data import assert_same

from knn_native import TabularRegressor, _native, load, reference


def make_table(kind, row_count, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"a": rng.normal(size=row_count), "b": rng.normal(size=row_count)})
    if kind == "ties":
        X = (X * 0.7).round()
    X["town"] = rng.choice(list("pqr"), row_count)
    noise = rng.normal(0, 0.01 if kind == "smooth" else 0.5, row_count)
    return X, (np.sin(2 * X.a) * X.b + (X.town == "q") + noise).to_numpy()


def krige_with_reference(model, X, y, queries, row_weight):
    kriging = model._get_model().model.predictor
    rows = model.encode(X)
    points = model.encode(queries)
    relative_weights = row_weight / kriging.mean_weight
    predictions = reference.krige(
        rows.tolist(),
        y.tolist(),
        points.tolist(),
        model.n_neighbors_,
        trends=(rows[:, -1] * kriging.trend_scale).tolist(),
        query_trends=(points[:, -1] * kriging.trend_scale).tolist(),
        nuggets=(kriging.noise.evaluate(rows[:, -2]) * (kriging.nugget / relative_weights)).tolist(),
        ties=model.ties,
    )
    return np.clip(predictions, y.min(), y.max())


@pytest.mark.parametrize(
    ("kind", "k", "ties", "is_weighted"),
    [
        ("smooth", "auto", "all", False),
        ("noisy", 1, "all", False),
        ("noisy", 110, "all", True),
        ("ties", "auto", "all", True),
        ("ties", 6, "first", False),
    ],
)
def test_predictions_equal_reference_on_every_isa(monkeypatch, eager_threads, kind, k, ties, is_weighted):
    X, y = make_table(kind, 150, 0)
    queries, _ = make_table(kind, 3 if k == 110 else 12, 1)
    row_weight = np.random.default_rng(2).uniform(0.2, 5, len(y)) if is_weighted else None
    model = TabularRegressor(k, tune=True, ties=ties).fit(X, y, row_weight=row_weight)
    expected = krige_with_reference(model, X, y, queries, row_weight if is_weighted else np.ones(len(y)))
    assert_same([np.array([model.predict_one(row) for row in queries.to_dict("records")])], [expected])
    assert_same([model.estimator_.predict(model.encode(queries))], [expected])
    for isa in _native.AVAILABLE_ISAS:
        kernels = importlib.import_module(f"knn_native._native.{isa}")
        monkeypatch.setattr(_native.kernels, "solve_kriging", kernels.solve_kriging)
        assert_same([model.predict(queries)], [expected])
        monkeypatch.undo()


def test_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(11, 3))
    residuals = rng.normal(size=11)
    nuggets = rng.uniform(0.1, 1, 11)

    def compute_loss(logs):
        nugget, sill, *weights = np.exp(logs)
        distances = np.linalg.norm((points[:, None] - points) * weights, axis=2)
        covariance = sill * ((1 + distances / 4) ** -4 + np.diag(nugget * nuggets))
        solved = np.linalg.solve(covariance[:10, :10], covariance[:10, 10])
        variance = covariance[10, 10] - solved @ covariance[:10, 10]
        return 0.5 * np.log(variance) + 0.5 * (residuals[10] - solved @ residuals[:10]) ** 2 / variance

    expected = [(compute_loss(step) - compute_loss(-step)) / 2e-5 for step in 1e-5 * np.eye(5)]
    ranks = np.arange(10)[None]
    gradient = _native.kernels.compute_kriging_gradients(
        points,
        points[10:],
        ranks,
        1.0 * ranks,
        nuggets[None, :10],
        residuals[None, :10],
        nuggets[10:],
        residuals[10:],
        1,
    )
    assert gradient[0] == pytest.approx(expected, abs=1e-6)


@pytest.fixture(scope="module")
def fitted():
    X, y = make_table("noisy", 300, 0)
    return X, y + 10, TabularRegressor().fit(X, y + 10)


@pytest.mark.parametrize("log_target", [False, True])
def test_explanation_sums_to_prediction(fitted, log_target):
    X, y, model = fitted
    model = TabularRegressor(log_target=True).fit(X, y) if log_target else model
    explanation = model.explain({"a": 0.3, "b": None, "town": "q"})
    transform = np.log if log_target else np.asarray
    adjusted = transform(explanation.targets + explanation.adjustments)
    assert explanation.weights.min() >= 0
    assert explanation.weights @ adjusted == pytest.approx(transform(explanation.prediction), abs=1e-12)
    assert explanation.column_adjustments.sum(axis=1) == pytest.approx(adjusted - transform(explanation.targets))


def test_equal_category_has_no_column_adjustment(fitted):
    explanation = fitted[2].explain({"a": 0.3, "b": 1, "town": "q"}, where=(fitted[0].index % 20 == 0))
    column = explanation.feature_names.index("town")
    is_equal = np.array([row[column] == "q" for row in explanation.rows])
    assert ((explanation.column_adjustments[:, column] == 0) == is_equal).all()


def test_filter_uses_only_allowed_rows(fitted):
    X, y, model = fitted
    is_allowed = np.arange(len(y)) % 7 == 0
    expected = krige_with_reference(model, X[is_allowed], y[is_allowed], X[:5], np.ones(is_allowed.sum()))
    assert_same([model.predict(X[:5], where=is_allowed)], [expected])


def test_loaded_model_has_equal_predictions_and_calibration(fitted, tmp_path):
    X, _, model = fitted
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.loo_errors_ == model.loo_errors_
    assert_same([loaded.predict(X), *loaded.predict_interval(X)], [model.predict(X), *model.predict_interval(X)])
    assert_same([loaded.feature_importances_], [model.feature_importances_])


def test_quantiles_are_ordered_and_match_intervals(fitted):
    X, _, model = fitted
    quantiles = model.predict_quantiles(X, [0.95, 0.05, 0.5])
    assert (np.diff(quantiles[:, [1, 2, 0]]) >= 0).all()
    assert pytest.approx(np.array(model.predict_interval(X, 0.9))) == quantiles[:, [1, 0]].T


def test_calibration_does_not_depend_on_when_it_is_computed(fitted):
    X, y, model = fitted
    written = TabularRegressor().fit(X, y).partial_fit(X[:3], y[:3])
    assert written.loo_errors_ == model.loo_errors_


def test_filtered_interval_ignores_excluded_targets(fitted):
    X, y, model = fitted
    is_allowed = np.append(np.arange(len(y)) % 7 == 0, False)
    intervals = [
        copy.copy(model).partial_fit(X[1:2], [target]).predict_interval(X[1:2], where=is_allowed)
        for target in (y[1], y.mean() + 1)
    ]
    assert_same(*intervals)
