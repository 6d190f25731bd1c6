"""Frequent equal rows share leave-one-out estimates, which must approximate the results of per-row searches."""

import numpy as np
import pytest

from knn_native import KNeighborsClassifier, KNeighborsRegressor
from knn_native._tuning import leave_one_out


def make_frequent_row_data():
    """Return rows with 4 frequent values and 100 rare rows, and a skewed target."""
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (900, 2)).astype(float)
    X[:100] = rng.integers(2, 9, (100, 2))
    return X, X[:, 0] + rng.lognormal(size=900)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize(("target_kind", "tolerance"), [("numbers", 2e-3), ("grades", 1e-12), ("classes", 0)])
def test_grouped_loo_errors_match_per_row_search(monkeypatch, target_kind, tolerance, weights):
    X, y = make_frequent_row_data()
    y = y if target_kind == "numbers" else y.round()
    estimator_class = KNeighborsClassifier if target_kind == "classes" else KNeighborsRegressor
    grouped_model = estimator_class("auto", weights=weights, ties="all").fit(X, y)
    monkeypatch.setattr(leave_one_out, "group_frequent_rows", lambda *_: None)
    per_row_model = estimator_class("auto", weights=weights, ties="all").fit(X, y)
    assert grouped_model.n_neighbors_ == per_row_model.n_neighbors_
    assert grouped_model.loo_errors_ == pytest.approx(per_row_model.loo_errors_, rel=tolerance, abs=0)


def test_grouped_intervals_match_per_row_search(monkeypatch):
    X, y = make_frequent_row_data()
    grouped_interval = KNeighborsRegressor(ties="all").fit(X, y).predict_interval(X)
    monkeypatch.setattr(leave_one_out, "group_frequent_rows", lambda *_: None)
    lower, upper = KNeighborsRegressor(ties="all").fit(X, y).predict_interval(X)
    assert (np.abs(np.subtract(grouped_interval, (lower, upper))) <= 0.005 * (upper - lower)).all()
