import importlib
import pickle

import numpy as np
import pandas as pd
import pytest
from hard_data import make_dataset, split_train_test
from sklearn.ensemble import HistGradientBoostingRegressor

from knn_native import KNeighborsClassifier, KNeighborsRegressor, _native, load
from knn_native._tuning import leave_one_out

TUNING_OPTIONS = {"scale": "standard", "n_neighbors": "auto"}


def compute_rmse(model, X, y, X_test, y_test):
    return np.sqrt(np.mean((model.fit(X, y).predict(X_test) - y_test) ** 2))


@pytest.mark.parametrize("ties", ["first", "all"])
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: np.exp(-d / (1 + d[:, -1:]))])
@pytest.mark.parametrize("output_shape", [(), (2,)])
@pytest.mark.parametrize("estimator_class", [KNeighborsRegressor, KNeighborsClassifier])
def test_loo_errors_match_leave_one_out_at_each_k(estimator_class, output_shape, weights, ties):
    X = make_dataset("grid", 90, 1, 3)[0]
    y = np.random.default_rng(0).integers(3, size=(90, *output_shape)) * 2
    model = estimator_class("auto", weights=weights, ties=ties).fit(X, y)
    assert list(model.loo_errors_) == list(range(1, 51))
    for k in 1, 2, 3, 17, 50:
        residuals = (estimator_class(k, weights=weights, ties=ties).fit(X, y).predict(None) - y).reshape(90, -1)
        expected = np.mean(residuals**2) if estimator_class is KNeighborsRegressor else residuals.any(axis=1).mean()
        assert model.loo_errors_[k] == pytest.approx(expected, rel=1e-12)
    assert model.n_neighbors_ == min(model.loo_errors_, key=model.loo_errors_.get)
    assert model.kneighbors(X)[1].shape == (90, model.n_neighbors_)


def test_loo_errors_match_r_press_statistic(answers):
    boston = answers("boston_r_fnn_knn_reg")
    errors = KNeighborsRegressor("auto").fit(boston["X"], boston["y"]).loo_errors_
    for k, expected in boston["by_k"].items():
        assert errors[int(k)] * 506 == pytest.approx(expected["PRESS"], rel=1e-12)


def test_tuning_accepts_single_row():
    assert KNeighborsRegressor("auto", feature_weights="auto").fit([[1, 2]], [3]).predict_one([0, 0]) == 3


def test_auto_k_candidates_are_limited_by_row_count():
    assert KNeighborsRegressor("auto").fit([[0], [1], [3]], [0, 0, 3]).loo_errors_ == {1: 3, 2: 4.5}


def test_fixed_k_sets_no_loo_errors():
    assert not hasattr(KNeighborsRegressor(1).fit([[0]], [0]), "loo_errors_")


def test_subsampled_loo_error_approximates_expected_error(monkeypatch):
    X = make_dataset("gaussian", 3000, 1, 2)[0]
    y = np.random.default_rng(1).normal(size=3000)
    monkeypatch.setattr(leave_one_out, "MAX_SCORED_ROWS", 1000)
    assert KNeighborsRegressor("auto").fit(X, y).loo_errors_[1] == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("estimator_class", [KNeighborsRegressor, KNeighborsClassifier])
@pytest.mark.parametrize("n_features", [5, pytest.param(60, marks=pytest.mark.slow)])
def test_learned_weights_select_informative_features_and_persist(estimator_class, n_features, tmp_path):
    X = make_dataset("gaussian", 1200, 1, n_features)[0]
    y = X[:, 1] ** 2 + X[:, 3]
    y = y > 1 if estimator_class is KNeighborsClassifier else y
    model = estimator_class(feature_weights="auto", **TUNING_OPTIONS).fit(X, y)
    weights = model.feature_weights_
    k = model.n_neighbors_
    assert weights[[1, 3]].min() > 2 * np.delete(weights, [1, 3]).max()
    assert (
        estimator_class(feature_weights="auto", n_jobs=1, **TUNING_OPTIONS).fit(X, y).feature_weights_ == weights
    ).all()
    model.partial_fit(X[:500], y[500:1000]).save(tmp_path / "model")
    loaded_model = load(tmp_path / "model")
    assert (loaded_model.n_neighbors_, loaded_model.loo_errors_) == (k, model.loo_errors_)
    assert (loaded_model.feature_weights_ == weights).all()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target", "max_rmse_ratio"), [("ames", "SalePrice", 0.9), ("auto", "mpg", 0.97)])
def test_learned_weights_reduce_rmse_on_real_data(data, name, target, max_rmse_ratio):
    table = pd.read_csv(data / "csv" / f"{name}.csv", na_values="?").drop(columns="name", errors="ignore")
    y = np.log(table.pop(target).to_numpy())
    X = pd.get_dummies(table.fillna(table.median(numeric_only=True)))
    train_test_data = split_train_test(X.to_numpy(float), y)
    weighted_rmse = compute_rmse(KNeighborsRegressor(feature_weights="auto", **TUNING_OPTIONS), *train_test_data)
    assert weighted_rmse < max_rmse_ratio * compute_rmse(KNeighborsRegressor(**TUNING_OPTIONS), *train_test_data)


@pytest.mark.parametrize("row_count", [60, 400, 3000])
@pytest.mark.slow
def test_learned_weights_do_not_overfit_noise(row_count):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        train_test_data = [rng.normal(size=shape) for shape in ((row_count, 6), row_count, (3000, 6), 3000)]
        weighted_rmse = compute_rmse(KNeighborsRegressor(feature_weights="auto", **TUNING_OPTIONS), *train_test_data)
        assert weighted_rmse <= 1.03 * compute_rmse(KNeighborsRegressor(**TUNING_OPTIONS), *train_test_data)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["california", "cities", "diamonds", "embeddings", "flights", "letter", "spambase"])
def test_learned_weights_do_not_degrade_rmse_on_real_data(data, name):
    with np.load(data / "arrays" / f"{name}.npz") as arrays:
        train_test_data = split_train_test(arrays["X"], arrays["y"])
    weighted_rmse = compute_rmse(KNeighborsRegressor(feature_weights="auto", **TUNING_OPTIONS), *train_test_data)
    assert weighted_rmse <= 1.03 * compute_rmse(KNeighborsRegressor(**TUNING_OPTIONS), *train_test_data)
    if name == "california":
        assert weighted_rmse <= compute_rmse(HistGradientBoostingRegressor(random_state=0), *train_test_data)


@pytest.mark.slow
def test_tuning_is_deterministic_across_isas_and_thread_counts(monkeypatch, eager_threads):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 30))
    y = X[:, :8] @ rng.normal(size=8) + rng.normal(size=1500)
    serialized_results = set()
    for isa, n_jobs in (_native.ISA, 1), *((isa, 3) for isa in _native.AVAILABLE_ISAS):
        monkeypatch.setattr(_native, "kernels", importlib.import_module(f"knn_native._native.{isa}"))
        model = KNeighborsRegressor(feature_weights="auto", n_jobs=n_jobs, **TUNING_OPTIONS).fit(X, y)
        serialized_results.add(
            pickle.dumps((model.feature_weights_, model.loo_errors_, model.predict_interval(X[:50])))
        )
    assert len(serialized_results) == 1
    assert np.ptp(model.feature_weights_) > 0
