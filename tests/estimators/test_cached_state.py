"""A model matches a fresh fit and its unpickled copy, regardless of earlier calls and in-place parameter edits."""

import copy
import gc
import os
import pickle
import signal
import threading

import numpy as np
import pandas as pd
import pytest
from hard_data import assert_same, make_dataset

import knn_native
from knn_native import KNeighborsClassifier, KNeighborsRegressor, KNNImputer, NearestNeighbors, load
from knn_native._estimators import base
from knn_native._load import SAVED_NAMES
from knn_native._search import index

X, QUERIES = make_dataset("gaussian", 60, 5, 3)
Y = X[:, 0] + X[:, 1] ** 2


def copy_by_pickle(model):
    return pickle.loads(pickle.dumps(model))


def compute_scaled_manhattan(query, row, factors):
    return float(np.abs((query - row) * factors).sum())


def compute_first_column_distance(query, row, missing_values):
    return abs(query[0] - row[0])


class PowerWeights:
    def __init__(self, power):
        self.power = power

    def __call__(self, distances):
        return (distances + 0.1) ** -self.power


@pytest.mark.parametrize(
    ("estimator_class", "method"),
    [
        (KNeighborsRegressor, "predict"),
        (KNeighborsRegressor, "kneighbors"),
        (KNeighborsClassifier, "predict_proba"),
    ],
)
def test_leave_one_out_query_does_not_lower_automatic_k_of_later_queries(estimator_class, method):
    labels = np.random.default_rng(3).integers(2, size=12)
    model = estimator_class("auto").fit(X[:12], labels).remove(range(4, 12))  # too few removals to cause a refit
    assert model.n_neighbors_ >= 4
    expected = getattr(estimator_class(4).fit(X[:4], labels[:4]), method)(QUERIES)
    getattr(model, method)(None)
    assert_same(getattr(model, method)(QUERIES), expected)


@pytest.mark.parametrize("operation", ["remove", "replace"])
def test_most_frequent_outlier_label_excludes_removed_rows(operation):
    model = knn_native.RadiusNeighborsClassifier(outlier_label="most_frequent")
    model.fit(np.arange(21)[:, None], list("a" * 11 + "b" * 10), ids=range(21))
    if operation == "remove":
        model.remove([0, 1])
    else:
        model.partial_fit([[0], [1]], ["a", "c"], ids=[0, 1]).partial_fit([[2]], ["c"], ids=[2])
    assert model.outlier_label_ == ["b"]
    assert model.predict([[99]]).tolist() == ["b"]
    assert model.predict_proba([[99]])[0, :2].tolist() == [0, 1]


def test_outlier_label_edited_in_place_takes_effect():
    labels = [0]
    model = knn_native.RadiusNeighborsClassifier(outlier_label=labels).fit([[0], [1]], [0, 1])
    assert model.predict_one([99]) == 0
    labels[0] = 1
    assert model.predict_one([99]) == copy_by_pickle(model).predict_one([99]) == 1


@pytest.mark.parametrize("is_list", [False, True])
def test_class_weight_edited_in_place_takes_effect(is_list):
    weights = {0: 1}
    model = knn_native.KNeighborsClassifier(2, class_weight=[weights] if is_list else weights).fit([[0], [1]], [0, 1])
    assert model.predict_proba([[0]]).tolist() == [[0.5, 0.5]]
    weights[0] = 3
    assert model.predict_proba([[0]]).tolist() == [[0.75, 0.25]]


@pytest.mark.parametrize("calls_set_params", [False, True])
@pytest.mark.parametrize("container", [np.array, list, pd.Series])
def test_prior_slopes_edited_in_place_take_effect(container, calls_set_params):
    slopes = container([0.0, 0.0, 0.0])
    model = KNeighborsRegressor(aggregate="linear", alpha=10, prior_slopes=slopes).fit(X, Y)
    model.predict(QUERIES)
    model.predict_interval(QUERIES)
    slopes[0] = 3.0
    if calls_set_params:
        model.set_params(prior_slopes=slopes)
    reference_model = KNeighborsRegressor(aggregate="linear", alpha=10, prior_slopes=[3, 0, 0]).fit(X, Y)
    assert_same([model.predict(QUERIES)], [reference_model.predict(QUERIES)])
    assert_same(model.predict_interval(QUERIES), reference_model.predict_interval(QUERIES))


def test_invalid_alpha_is_rejected_after_cached_query():
    model = KNeighborsRegressor().fit(X, Y)
    model.predict(QUERIES)
    with pytest.raises(ValueError, match="alpha"):
        model.set_params(alpha=-1).predict(QUERIES)


def test_set_params_with_mutated_weights_callable_recalibrates_intervals():
    weights = PowerWeights(0)
    model = KNeighborsRegressor(weights=weights).fit(X, Y)
    model.predict_interval(QUERIES)
    weights.power = 4
    expected = KNeighborsRegressor(weights=PowerWeights(4)).fit(X, Y).predict_interval(QUERIES)
    assert_same(model.set_params(weights=weights).predict_interval(QUERIES), expected)


@pytest.mark.parametrize("name", ["NearestNeighbors", "LocalOutlierFactor", "KNeighborsTransformer"])
def test_callable_metric_uses_fit_time_metric_params(name):
    factors = np.ones(3)
    model = getattr(knn_native, name)(metric=compute_scaled_manhattan, metric_params={"factors": factors}).fit(X[:25])
    expected = model.kneighbors(QUERIES)
    factors[0] = 100
    assert_same(model.kneighbors(QUERIES), expected)
    assert_same(copy_by_pickle(model).kneighbors(QUERIES), expected)


def test_effective_metric_params_are_fit_time_values(tmp_path):
    variances = np.ones(3)
    model = NearestNeighbors(metric="seuclidean", metric_params={"V": variances}, scale="standard").fit(X[:10])
    variances[0] = 100
    model.effective_metric_params_["V"][1] = 100
    model.set_params(metric="cosine", metric_params=None).partial_fit(X[10:]).save(tmp_path / "model")
    for restored in model, copy_by_pickle(model), load(tmp_path / "model"):
        assert restored.effective_metric_ == "seuclidean"
        assert restored.effective_metric_params_["V"].tolist() == [1, 1, 1]


def test_effective_metric_is_fit_time_callable():
    model = NearestNeighbors(metric=compute_scaled_manhattan, metric_params={"factors": 1}).fit(X)
    assert model.set_params(metric=compute_first_column_distance).effective_metric_ is compute_scaled_manhattan


def test_in_place_feature_weights_edit_is_ignored_until_refit(tmp_path):
    weights = np.array([1.0, 2.0, 3.0])
    expected = NearestNeighbors(scale="minmax", feature_weights=weights).fit(X).kneighbors(QUERIES)
    model = NearestNeighbors(scale="minmax", feature_weights=weights).fit(X[:10])
    weights[0] = 100
    model.partial_fit(X[10:]).save(tmp_path / "model")
    for restored in model, copy_by_pickle(model), load(tmp_path / "model"):
        assert_same(restored.kneighbors(QUERIES), expected)


def test_imputer_uses_metric_set_after_fit():
    queries = np.c_[QUERIES[:, :2], np.full(5, np.nan)]
    expected = KNNImputer(metric=compute_first_column_distance).fit(X).transform(queries)
    model = KNNImputer().fit(X).set_params(metric=compute_first_column_distance)
    assert_same([copy_by_pickle(model).transform(queries), model.transform(queries)], [expected, expected])


def test_copies_do_not_share_metadata_requests():
    model = KNeighborsRegressor().set_fit_request(groups=True)
    copy.copy(model).set_fit_request(groups=False)
    model.get_metadata_routing().fit.add_request(param="ids", alias=True)
    assert model.get_metadata_routing().fit.requests == {"groups": True}


@pytest.mark.parametrize("name", SAVED_NAMES)
def test_subclass_that_defines_equality_can_fit(name):
    class Comparable(getattr(knn_native, name)):
        def __eq__(self, other):
            return self.get_params() == other.get_params()

    assert Comparable().fit(X[:25], Y[:25] > 1).n_samples_fit_ == 25


def test_write_lock_is_freed_with_estimator():
    model = NearestNeighbors().fit(X)
    key = os.getpid(), id(model)
    assert key in base._WRITE_LOCKS
    del model
    gc.collect(0)
    assert key not in base._WRITE_LOCKS


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_fork_during_filter_cost_computation_does_not_deadlock_child(monkeypatch):
    model = NearestNeighbors(1).fit(X)
    mask = np.arange(60) == 7
    has_entered = threading.Event()
    may_continue = threading.Event()
    parent_id = os.getpid()
    filter_costs_class = index.FilterCosts

    def block_in_parent(*arguments):
        if os.getpid() == parent_id:
            has_entered.set()
            may_continue.wait()
        return filter_costs_class(*arguments)

    monkeypatch.setattr(index, "FilterCosts", block_in_parent)
    reader = threading.Thread(target=model.kneighbors, args=(QUERIES,), kwargs={"where": mask})
    reader.start()
    try:
        assert has_entered.wait(30)
        child_id = os.fork()
        if not child_id:
            exit_status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                exit_status = int(model.kneighbors(QUERIES[:1], where=mask)[1].item() != 7)
            finally:
                os._exit(exit_status)
    finally:
        may_continue.set()
        reader.join()
    assert os.waitpid(child_id, 0)[1] == 0
