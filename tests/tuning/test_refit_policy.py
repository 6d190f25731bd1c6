"""When a write learns again, and how often."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from hard_data import assert_same

from knn_native import KNeighborsRegressor, NearestNeighbors, TabularClassifier, TabularRegressor, load
from knn_native._estimators.base import get_model
from knn_native._model import writes as plain_writes
from knn_native._tabular import encoding
from knn_native._tabular import writes as tabular_writes
from knn_native._tuning import descent

MODEL_FACTORIES = {
    "scaled": lambda: KNeighborsRegressor(scale="standard"),
    "automatic": lambda: KNeighborsRegressor("auto", scale="standard", feature_weights="auto"),
    "tabular": lambda: TabularRegressor(5),
    "tuned tabular": TabularRegressor,
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def refits(monkeypatch):
    """A list that gets one entry for each refit."""
    calls = []

    def count_calls(function):
        def call(*arguments):
            calls.append(function)
            return function(*arguments)

        return call

    monkeypatch.setattr(descent, "ROUNDS", 1)  # shortens feature weight optimization
    monkeypatch.setattr(plain_writes, "fit_model", count_calls(plain_writes.fit_model))
    monkeypatch.setattr(tabular_writes, "fit_cells", count_calls(tabular_writes.fit_cells))
    return calls


def make_regression(rng, row_count):
    X = rng.normal(size=(row_count, 3))
    return X, 100 + 10 * X[:, 0] + 5 * X[:, 1] + rng.normal(0, 2, row_count)


def slide_window(model, X, y, size):
    model.fit(X[:size], y[:size])
    for start in range(len(X) - size):
        new_row = slice(start + size, start + size + 1)
        model.partial_fit(X[new_row], y[new_row]).remove(start)


@pytest.mark.parametrize("operation", ["remove", "replace"])
@pytest.mark.parametrize(
    ("name", "location"),
    [*((name, "feature") for name in MODEL_FACTORIES), ("automatic", "target"), ("tuned tabular", "target")],
)
def test_removed_outlier_has_no_effect(name, location, operation, rng):
    X, y = make_regression(rng, 200)
    corrupted_X, corrupted_y = X.copy(), y.copy()
    (corrupted_y if location == "target" else corrupted_X[:, 0])[-1] = 1e5
    model = MODEL_FACTORIES[name]().fit(corrupted_X, corrupted_y)
    if operation == "remove":
        model.remove(199)
        expected_model = MODEL_FACTORIES[name]().fit(X[:-1], y[:-1])
    else:
        model.partial_fit(X[-1:], y[-1:], ids=[199])
        expected_model = MODEL_FACTORIES[name]().fit(X, y)
    assert_same([model.predict(X + 0.1)], [expected_model.predict(X + 0.1)])


def test_outliers_removed_one_by_one_have_no_effect(rng):
    X, y = make_regression(rng, 500)
    X[:12, 0] = rng.uniform(1, 9, 12) * 10 ** rng.uniform(2, 5, 12)
    model = KNeighborsRegressor(scale="standard").fit(X, y)
    for row_id in np.argsort(-X[:12, 0]).tolist():
        model.remove(row_id)
    assert_same([model.predict(X[12:])], [KNeighborsRegressor(scale="standard").fit(X[12:], y[12:]).predict(X[12:])])


def test_outlier_that_was_never_learned_causes_no_refit(rng, refits):
    X, y = make_regression(rng, 500)
    model = KNeighborsRegressor("auto", scale="standard").fit(X, y).remove(range(50))
    model.partial_fit([[1e5, 0, 0]], [1e5]).remove(500)
    assert not refits


@pytest.mark.parametrize("n_neighbors", [5, "auto"])
def test_new_categories_are_learned_before_rows_double(n_neighbors, rng):
    y = np.tile([0, 100, 200, 300], 100) + rng.normal(0, 5, 400)
    model = TabularRegressor(n_neighbors).fit({"town": list("abcd") * 100}, y)
    model.partial_fit({"town": ["e", "f"] * 30}, np.tile([250, 20], 30) + rng.normal(0, 5, 60))
    assert model.predict({"town": ["e", "f"]}) == pytest.approx([250, 20], abs=30)


def test_new_range_is_learned_before_rows_double(rng):
    day = np.arange(500) + rng.uniform(0, 0.5, 500)
    y = 50 * np.sin(day / 25) + rng.normal(0, 2, 500)
    model = TabularRegressor().fit({"day": day[:400]}, y[:400]).partial_fit({"day": day[400::2]}, y[400::2])
    assert model.score({"day": day[401::2]}, y[401::2]) > 0.9


def test_first_missing_values_cause_refit(rng, refits):
    X, y = make_regression(rng, 200)
    model = TabularRegressor(5).fit(X, y)
    model.partial_fit(X[:20] * [np.nan, 1, 1], y[:20])
    assert len(refits) == 1


@pytest.mark.parametrize(("label", "expected_count"), [("a", 0), ("new", 1)])
def test_only_rows_of_new_class_cause_refit(label, expected_count, rng, refits):
    X = rng.normal(size=(100, 2))
    TabularClassifier().fit(X, np.where(X[:, 0] > 0, "a", "z")).partial_fit(X[:10], [label] * 10)
    assert len(refits) == expected_count


def test_plain_scaling_is_refitted_for_values_far_beyond_range(rng):
    X, y = make_regression(rng, 500)
    X[400:, 2] *= 1000
    model = KNeighborsRegressor(scale="standard").fit(X[:400], y[:400]).partial_fit(X[400:], y[400:])
    assert_same([model.predict(X)], [KNeighborsRegressor(scale="standard").fit(X, y).predict(X)])


@pytest.mark.parametrize("name", ["scaled", "automatic"])
def test_ordinary_appends_refit_plain_model_only_when_rows_double(name, rng, refits):
    X, y = make_regression(rng, 200)
    model = MODEL_FACTORIES[name]().fit(X[:100], y[:100])
    for index in range(100, 200):
        assert not refits
        model.partial_fit(X[index : index + 1], y[index : index + 1])
    assert len(refits) == 1


def test_stationary_window_is_refitted_twice_per_turnover(rng, refits):
    slide_window(KNeighborsRegressor(scale="standard"), *make_regression(rng, 400), size=200)
    assert len(refits) == 2


def test_removing_most_rows_causes_refit(rng):
    X, y = make_regression(rng, 400)
    model = KNeighborsRegressor("auto").fit(X, y).remove(range(40, 400))
    assert model.loo_errors_ == KNeighborsRegressor("auto").fit(X[:40], y[:40]).loo_errors_


@pytest.mark.parametrize("scale", ["standard", "minmax", "robust"])
@pytest.mark.parametrize(("estimator_class", "max_count"), [(KNeighborsRegressor, 4), (TabularRegressor, 20)])
def test_window_over_time_has_amortised_refits(estimator_class, max_count, scale, rng, refits):
    X = np.c_[np.arange(450.0) * 3, rng.normal(size=(450, 5))]
    slide_window(estimator_class(5, scale=scale), X, rng.normal(size=450), size=300)
    assert 1 <= len(refits) <= max_count


def test_stream_of_new_categories_has_amortised_refits(rng, refits):
    model = TabularRegressor(5).fit({"shop": [f"s{index // 4}" for index in range(400)]}, rng.normal(size=400))
    for index in range(400, 600):
        model.partial_fit({"shop": [f"s{index // 4}"]}, [0.0]).remove(index - 400)
    assert 4 <= len(refits) <= 20


def test_sparse_appends_under_automatic_weights_have_amortised_refits(rng, refits):
    X = scipy.sparse.random(130, 60, 0.008, format="lil", random_state=0)
    X[:, 0] = rng.uniform(size=(130, 1))
    X = X.tocsr()
    y = X[:, 0].toarray().ravel()
    model = KNeighborsRegressor(feature_weights="auto").fit(X[:100], y[:100])
    assert not model.feature_weights_.all()
    for index in range(100, 130):
        model.partial_fit(X[index], y[index : index + 1])
    assert 1 <= len(refits) <= 7


def test_many_constant_columns_that_vary_have_amortised_refits(refits):
    model = NearestNeighbors(scale="standard").fit(np.zeros((1000, 100)))
    for row in np.eye(100):
        model.partial_fit([row])
    assert 4 <= len(refits) <= 7


def test_removals_from_rare_indicator_columns_cause_no_refit(refits):
    model = NearestNeighbors(scale="standard").fit(np.eye(100))
    for row_id in range(30):
        model.remove(row_id)
    assert not refits


@pytest.mark.parametrize("name", ["scaled", "tabular"])
def test_restored_model_refits_at_same_writes(name, rng, refits, tmp_path):
    X, y = make_regression(rng, 240)
    X[:, 2] = np.arange(240) / 7
    model = MODEL_FACTORIES[name]().fit(X[:200], y[:200]).remove(range(10, 90))
    restored = copy.copy(model)
    for index in range(200, 240):
        restored.save(tmp_path / "model")
        restored = pickle.loads(pickle.dumps(load(tmp_path / "model")))
        for writer in model, restored:
            writer.partial_fit(X[index : index + 1], y[index : index + 1]).remove(index - 110)
        assert_same([restored.predict(X[:3])], [model.predict(X[:3])])
    assert get_model(restored).refit_policy[:-1] == get_model(model).refit_policy[:-1]


def test_released_tabular_model_refits_after_most_rows_are_removed(refits):
    model = load(Path(__file__).parents[1] / "formats" / "0.2.0" / "tabular-regressor.knn")
    model.remove(model.ids_[model.n_samples_fit_ // 5 :])
    assert len(refits) == 1


def test_failed_refit_leaves_model_unchanged(monkeypatch):
    monkeypatch.setattr(encoding, "MAX_ONE_HOT_CATEGORIES", 3)
    model = TabularRegressor(2).fit({"town": list("bcd") * 5}, range(15))
    expected = pickle.dumps(model)
    with pytest.raises(ValueError, match="the limit is 3"):
        model.partial_fit({"town": ["a"]}, [7], ids=[0])
    assert pickle.dumps(model) == expected
