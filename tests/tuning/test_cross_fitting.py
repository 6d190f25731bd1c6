import numpy as np
import pytest

from knn_native import KNeighborsClassifier, KNeighborsRegressor, load
from knn_native._search.keys import Keys
from knn_native._tuning import additive, cross_fitting, descent, feature_weights
from knn_native._tuning.constraints import ValidationConstraints


@pytest.fixture(autouse=True)
def shorten_tuning(monkeypatch):
    monkeypatch.setattr(additive, "ROUNDS", 1)
    monkeypatch.setattr(descent, "ROUNDS", 1)
    monkeypatch.setattr(descent, "STEPS_PER_ROUND", 4)
    monkeypatch.setattr(descent, "LEARNING_RATE", 3.0)


@pytest.fixture
def accept_all_weights(monkeypatch):
    monkeypatch.setattr(feature_weights, "_improves_validation", lambda *arguments: True)


def make_wide_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 50))
    return X, X[:, :3].sum(axis=1) + rng.normal(size=row_count)


@pytest.mark.usefixtures("accept_all_weights")
def test_loo_errors_on_random_labels_are_near_one_half():
    errors = []
    for seed in range(4):
        labels = np.random.default_rng(100 + seed).integers(2, size=100)
        model = KNeighborsClassifier("auto", feature_weights="auto").fit(make_wide_data(100, seed)[0], labels)
        errors += model.loo_errors_.values()
    assert np.mean(errors) == pytest.approx(0.5, abs=0.05)


@pytest.mark.usefixtures("accept_all_weights")
def test_interval_coverage_with_learned_weights_on_small_wide_table():
    coverages = []
    for seed in range(5):
        X, y = make_wide_data(560, seed)
        lower, upper = KNeighborsRegressor(feature_weights="auto").fit(X[:60], y[:60]).predict_interval(X[60:])
        coverages.append(np.mean((lower <= y[60:]) & (y[60:] <= upper)))
    assert 0.87 <= np.mean(coverages) <= 0.96


@pytest.mark.usefixtures("accept_all_weights")
@pytest.mark.parametrize("where", [None, np.arange(78) % 3 == 0], ids=["all", "filtered"])
def test_cross_fitted_intervals_survive_save_and_load(where, tmp_path):
    X, y = make_wide_data(90)
    metadata = {"groups": [f"group {index % 23}" for index in range(80)], "row_weight": 1 + np.arange(80) % 3}
    X = X[:, :6]
    model = KNeighborsRegressor(feature_weights="auto").fit(X[:80], y[:80], **metadata).remove([0, 7])
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(
        load(tmp_path / "model").predict_interval(X[80:], where=where), model.predict_interval(X[80:], where=where)
    )


@pytest.mark.usefixtures("accept_all_weights")
def test_large_table_does_not_relearn_weights(monkeypatch):
    monkeypatch.delattr(cross_fitting, "learn_weights")
    X, y = make_wide_data(3 * cross_fitting.MAX_ROWS_PER_FEATURE + 1)
    model = KNeighborsRegressor("auto", feature_weights="auto").fit(X[:, :3], y)
    expected_model = KNeighborsRegressor("auto", feature_weights=model.feature_weights_).fit(X[:, :3], y)
    assert model.loo_errors_ == expected_model.loo_errors_
    np.testing.assert_array_equal(model.predict_interval(X[:, :3]), expected_model.predict_interval(X[:, :3]))


@pytest.mark.parametrize("has_times", [False, True])
@pytest.mark.parametrize("has_groups", [False, True])
def test_splits_exclude_duplicates_groups_and_later_rows(has_groups, has_times):
    duplicates, groups, times = np.random.default_rng(0).integers(150, size=(3, 200))
    constraints = ValidationConstraints(
        duplicates, Keys.create(groups) if has_groups else None, Keys.create(times) if has_times else None
    )
    score_counts = np.zeros(200, int)
    for is_scored, is_learned in cross_fitting.iterate_splits(200, constraints):
        score_counts += is_scored
        assert is_learned.any()
        assert not np.isin(duplicates[is_learned], duplicates[is_scored]).any()
        assert not (has_groups and np.isin(groups[is_learned], groups[is_scored]).any())
        assert not has_times or times[is_learned].max() < times[is_scored].min()
    np.testing.assert_array_equal(score_counts, np.isin(np.arange(200), constraints.sample(200, 200)))
