"""The fused path for small batches, and the class structure around the model."""

import gc
import pickle
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
from hard_data import make_dataset

import knn_native
import knn_native.dask
from knn_native import KNeighborsClassifier, KNeighborsRegressor, LocalOutlierFactor, NearestNeighbors, TabularRegressor
from knn_native._estimators.base import get_model
from knn_native._load import SAVED_NAMES
from knn_native._search.training_set import TrainingSet

RNG = np.random.default_rng(0)
# Small integers give runs of ties of every length, and exact matches.
DATASETS = {
    "distinct": make_dataset("gaussian", 200, 40, 3),
    "short ties": (RNG.integers(0, 7, (200, 3)).astype(float), RNG.integers(0, 7, (40, 3)).astype(float)),
    "long ties": (RNG.integers(0, 2, (200, 3)).astype(float), RNG.integers(0, 3, (40, 3)).astype(float)),
}
OPTIONS = [
    {},
    {"weights": "distance", "scale": "standard"},
    {"ties": "all"},
    {"ties": "all", "weights": "distance", "metric": "manhattan"},
    {"ties": "all", "n_neighbors": 200},
    {"ties": "all", "n_neighbors": 198},
    {"ties": "all", "aggregate": "linear", "n_neighbors": 20},
    {"aggregate": "median", "weights": "tricube", "metric": "cosine"},
]
Y = RNG.normal(size=(200, 2))


def predict_with_general_path(model, queries):
    """A mask that allows every row bypasses the fused path."""
    return model.predict(queries, where=np.ones(model.n_samples_fit_, bool))


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("y", [Y[:, 0], Y, np.full(200, 0.1)], ids=["one output", "two outputs", "constant"])
def test_single_row_prediction_equals_general_path(dataset, options, y):
    X, queries = DATASETS[dataset]
    model = KNeighborsRegressor(**options).fit(X, y)
    predictions = np.concatenate([model.predict(query[None]) for query in queries])
    assert predictions.tobytes() == predict_with_general_path(model, queries).tobytes()


@pytest.mark.parametrize("dataset", DATASETS)
def test_single_row_vote_with_ties_excludes_removed_rows(dataset):
    X, queries = DATASETS[dataset]
    labels = np.arange(200) % 3
    model = KNeighborsClassifier(ties="all").fit(X, labels).remove(np.arange(30))
    expected = KNeighborsClassifier(ties="all").fit(X[30:], labels[30:]).predict_proba(queries)
    assert np.concatenate([model.predict_proba(query[None]) for query in queries]).tolist() == expected.tolist()


@pytest.mark.parametrize("options", OPTIONS[:4], ids=str)
def test_single_row_bypasses_general_path(options, monkeypatch):
    X, queries = DATASETS["short ties"]
    model = KNeighborsRegressor(**options).fit(X, Y[:, 0])
    expected = predict_with_general_path(model, queries[:1])
    monkeypatch.delattr(TrainingSet, "query")
    assert model.predict(queries[:1].tolist()) == expected


def test_single_row_that_overflows_when_scaled_is_rejected():
    model = KNeighborsRegressor(1, scale="standard").fit([[0], [1e-100]], [1, 2])
    with pytest.raises(ValueError, match="once scaled"):
        model.predict([[1e100]])


def test_inner_estimator_accepts_arrays_without_warning_after_append_and_pickle():
    inner = TabularRegressor(1).fit({"area": [1.5, 2.5, 4]}, [1, 2, 3]).estimator_
    with warnings.catch_warnings(action="error"):
        assert pickle.loads(pickle.dumps(inner.partial_fit([[9]], [7]))).predict([[9]]) == 7


def test_assigned_parameter_invalidates_plan():
    model = KNeighborsRegressor(1).fit([[0], [1]], [10, 20])
    assert model.predict_one([0]) == 10
    model.n_neighbors = 2
    assert model.predict_one([0]) == 15


def test_cached_override_does_not_accept_equal_value_of_invalid_type():
    model = NearestNeighbors().fit([[0], [1]])
    model.kneighbors([[0]], 1)
    with pytest.raises(TypeError, match="n_neighbors"):
        model.kneighbors([[0]], 1.0)


def test_replaced_model_is_freed_without_garbage_collection():
    model = KNeighborsRegressor(1).fit([[0], [1]], [10, 20])
    model.predict([[0]])
    model.kneighbors([[0]], 2)
    training_set = weakref.ref(get_model(model).training_set)
    gc.disable()
    try:
        model.fit([[2], [3]], [10, 20])
        assert training_set() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("contamination", [1e-9, 0.01, 0.07, 0.1, 1 / 3, 0.5])
@pytest.mark.parametrize("row_count", [3, 11, 101, 200])
def test_outlier_offset_equals_numpy_percentile(contamination, row_count):
    model = LocalOutlierFactor(2, contamination=contamination).fit(DATASETS["distinct"][0][:row_count])
    assert model.offset_ == np.percentile(model.negative_outlier_factor_, 100.0 * contamination)


@pytest.mark.parametrize(
    "estimator_class",
    [getattr(knn_native, name) for name in SAVED_NAMES]
    + [getattr(knn_native.dask, name) for name in knn_native.dask.__all__],
)
def test_estimator_has_at_most_five_library_classes_in_mro(estimator_class):
    assert sum(base.__module__.startswith("knn_native") for base in estimator_class.__mro__) <= 5


@pytest.mark.parametrize("method", ["save", "partial_fit", "remove", "explain", "predict_interval"])
def test_dask_estimator_lacks_single_machine_method(method):
    assert not hasattr(knn_native.dask.KNeighborsRegressor(), method)


def test_encoded_model_pickled_by_version_0_2_0_opens_as_plain_regressor():
    formats = Path(__file__).parents[1] / "formats"
    model = pickle.loads((formats / "0.2.0" / "command-line.pickle").read_bytes())
    expected = knn_native.load(formats / "1-command-line.knn").predict_one([0.5, "Rye"])
    assert (type(model), model.predict_one([0.5, "Rye"])) == (KNeighborsRegressor, expected)
