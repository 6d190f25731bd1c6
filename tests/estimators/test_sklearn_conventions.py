"""Warnings, metadata routing and negative radii behave as in scikit-learn."""

import pickle
import warnings
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
import sklearn.impute
import sklearn.neighbors
from hard_data import assert_same, make_dataset
from matplotlib import pyplot
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import knn_native as knn
from knn_native import plot

X, QUERIES = make_dataset("gaussian", 40, 5, 2)
LABELS = (X[:, 0] > 0).astype(int)
FRAME = pd.DataFrame(X, columns=["a", "b"])
MASK = np.arange(40) % 3 == 0
BATCH_METHODS = [
    ("KNeighborsRegressor", "predict"),
    ("KNeighborsRegressor", "score"),
    ("KNeighborsRegressor", "predict_interval"),
    ("KNeighborsRegressor", "partial_fit"),
    ("KNeighborsClassifier", "predict_proba"),
    ("RadiusNeighborsRegressor", "predict"),
    ("RadiusNeighborsClassifier", "score"),
    ("NearestNeighbors", "kneighbors"),
    ("NearestNeighbors", "kneighbors_graph"),
    ("NearestNeighbors", "radius_neighbors"),
    ("NearestNeighbors", "radius_neighbors_graph"),
    ("KNeighborsTransformer", "transform"),
    ("RadiusNeighborsTransformer", "transform"),
    ("LocalOutlierFactor", "predict"),
    ("LocalOutlierFactor", "decision_function"),
    ("KNNImputer", "transform"),
]


def record_warnings(function, *arguments):
    with warnings.catch_warnings(record=True, action="always") as recorded_warnings:
        function(*arguments)
    return recorded_warnings


def fit_estimator(estimator_class, rows):
    options = {"novelty": True} if estimator_class.__name__ == "LocalOutlierFactor" else {}
    return estimator_class(**options).fit(rows, LABELS)


def build_pipeline(model):
    return make_pipeline(FunctionTransformer(), model)


WARNING_CALLS = {
    "radius predict": lambda: knn.RadiusNeighborsRegressor().fit(X, LABELS).predict([[99, 99]]),
    "radius predict_one": lambda: knn.RadiusNeighborsRegressor().fit(X, LABELS).predict_one([99, 99]),
    "radius score": lambda: knn.RadiusNeighborsRegressor().fit(X, LABELS).score([[99, 99]], [0]),
    "outlier label": lambda: knn.RadiusNeighborsClassifier(outlier_label=7).fit(X, LABELS).predict([[99, 99]]),
    "empty filter": lambda: knn.KNeighborsRegressor().fit(X, LABELS).predict_interval(X, where=LABELS > 1),
    "column y in fit": lambda: knn.KNeighborsClassifier().fit(X, LABELS[:, None]),
    "column y in partial_fit": lambda: knn.KNeighborsClassifier().partial_fit(X, LABELS[:, None]),
    "few rows": lambda: knn.LocalOutlierFactor(50).fit_predict(X),
    "duplicate rows": lambda: knn.LocalOutlierFactor(2).fit([[0], [0], [0], [1]]),
    "set_output": lambda: knn.KNeighborsTransformer().set_output(transform="default").fit(FRAME).transform(X),
    "imputer": lambda: knn.KNNImputer().set_output(transform="pandas").fit(FRAME).transform(X),
    "pipeline": lambda: build_pipeline(knn.RadiusNeighborsRegressor()).fit(X, LABELS).predict([[99, 99]]),
}


@pytest.mark.parametrize("name", WARNING_CALLS)
def test_warning_is_attributed_to_caller(name):
    call = WARNING_CALLS[name]
    locations = [(warning.filename, warning.lineno) for warning in record_warnings(call)]
    assert locations == [(call.__code__.co_filename, call.__code__.co_firstlineno)]


@pytest.mark.parametrize("is_fitted_on_frame", [True, False])
@pytest.mark.parametrize(("name", "method"), BATCH_METHODS)
def test_batch_method_emits_sklearn_feature_names_warning(name, method, is_fitted_on_frame):
    rows, queries = (FRAME, X) if is_fitted_on_frame else (X, FRAME)
    sklearn_model = fit_estimator(getattr(sklearn.impute if name == "KNNImputer" else sklearn.neighbors, name), rows)
    sklearn_method = next(
        candidate for candidate in ("kneighbors", "radius_neighbors", "transform") if hasattr(sklearn_model, candidate)
    )
    expected = record_warnings(getattr(sklearn_model, sklearn_method), queries)[0]
    model = fit_estimator(getattr(knn, name), rows)
    targets = [LABELS] if method in ("score", "partial_fit") else []
    recorded_warnings = record_warnings(getattr(model, method), queries, *targets)
    assert [(warning.category, str(warning.message)) for warning in recorded_warnings] == [
        (UserWarning, str(expected.message))
    ]
    assert not record_warnings(getattr(model, method), rows, *targets)


@pytest.mark.parametrize(
    ("queries", "has_names"),
    [
        (X.tolist(), False),
        (pd.DataFrame(X), False),
        (pl.DataFrame(FRAME.to_dict("list")), True),
        (pa.table(FRAME), True),
    ],
    ids=["list", "numbered columns", "polars", "arrow"],
)
def test_feature_names_warning_is_independent_of_container_type(queries, has_names):
    assert len(record_warnings(knn.NearestNeighbors().fit(X).kneighbors, queries)) == has_names
    assert len(record_warnings(knn.NearestNeighbors().fit(FRAME).kneighbors, queries)) == (not has_names)


SILENT_CALLS = {
    "predict_one": lambda model: model.predict_one([0, 0]),
    "filtered predict_one": lambda model: model.predict_one(X[0], where=MASK),
    "explain": lambda model: model.explain([0, 0]),
    "leave-one-out": lambda model: model.predict_interval(None),
    "tuning": lambda model: model.set_params(n_neighbors="auto", feature_weights="auto").fit(FRAME, LABELS),
    "graph function": lambda model: knn.kneighbors_graph(FRAME, 2, include_self=True),
    "graph function of a model": lambda model: knn.kneighbors_graph(model, 2, include_self=True),
    "tree": lambda model: knn.KDTree(FRAME).query(X),
    "precomputed": lambda model: (
        knn.NearestNeighbors(1, metric="precomputed").fit(FRAME[:2].abs()).kneighbors([[0, 1]])
    ),
}


@pytest.mark.parametrize("name", SILENT_CALLS)
def test_single_rows_and_internal_calls_give_no_feature_names_warning(name):
    assert not record_warnings(SILENT_CALLS[name], knn.KNeighborsRegressor().fit(FRAME, LABELS))


def test_released_tree_pickle_gives_no_feature_names_warning():
    tree = pickle.loads((Path(__file__).parents[1] / "formats" / "0.2.0" / "tree.pickle").read_bytes())
    assert not record_warnings(tree.query, pd.DataFrame({"a": [0], "b": [0], "c": [0]}))


def test_decision_boundary_gives_no_feature_names_warning():
    matplotlib.use("agg")
    recorded_warnings = record_warnings(
        plot.decision_boundary, knn.KNeighborsClassifier().fit(FRAME, LABELS), FRAME, LABELS
    )
    pyplot.close("all")
    assert not [warning for warning in recorded_warnings if "feature names" in str(warning.message)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("estimator_class", [knn.TabularRegressor, knn.TabularClassifier])
def test_tabular_inner_estimator_accepts_arrays_without_warning(estimator_class):
    model = estimator_class(3).fit(FRAME[:30], LABELS[:30]).partial_fit(FRAME[30:], LABELS[30:]).remove(0)
    for restored in model, pickle.loads(pickle.dumps(model)):
        assert_same([restored.estimator_.predict(restored.encode(FRAME))], [restored.predict(FRAME)])


@pytest.mark.parametrize(
    ("estimator_class", "method"),
    [
        (knn.KNeighborsRegressor, "predict"),
        (knn.KNeighborsRegressor, "score"),
        (knn.KNeighborsClassifier, "score"),
        (knn.KNeighborsClassifier, "predict_proba"),
        (lambda: knn.RadiusNeighborsClassifier(2.0, outlier_label=0), "predict_proba"),
    ],
)
def test_where_is_routed_through_pipeline(estimator_class, method):
    arguments = (X, LABELS) if method == "score" else (X,)
    mask = X[:, 0] < 0.1
    model = estimator_class().fit(X, LABELS)
    expected = getattr(model, method)(*arguments, where=mask)
    assert not np.array_equal(expected, getattr(model, method)(*arguments))
    with sklearn.config_context(enable_metadata_routing=True):
        requesting_model = getattr(estimator_class(), f"set_{method}_request")(where=True)
        pipeline = sklearn.clone(build_pipeline(requesting_model)).fit(X, LABELS)
        assert_same([getattr(pipeline, method)(*arguments, where=mask)], [expected])


def test_set_score_request_preserves_omitted_aliases():
    model = knn.KNeighborsRegressor().set_score_request(sample_weight="mass").set_score_request(where=True)
    assert model.get_metadata_routing().score.requests == {"sample_weight": "mass", "where": True}


def test_partial_fit_request_accepts_only_partial_fit_keywords():
    model = knn.KNeighborsRegressor().set_partial_fit_request(ids=True)
    assert model.get_metadata_routing().consumes("partial_fit", ["ids", "groups"]) == {"ids"}
    with pytest.raises(TypeError, match="partial_fit takes no 'classes'"):
        model.set_partial_fit_request(classes=True)


@pytest.mark.parametrize("radius", [-1, -0.5, -np.inf, [-1.0, 0.0, 0.5], [-1.0]], ids=str)
@pytest.mark.parametrize("name", ["KDTree", "BallTree"])
def test_negative_radius_finds_no_rows(name, radius):
    tree = getattr(knn, name)(X)
    sklearn_tree = getattr(sklearn.neighbors, name)(X)
    queries = X[:3]
    expected_indices, expected_distances = sklearn_tree.query_radius(queries, radius, True, sort_results=True)
    indices, distances = tree.query_radius(queries, radius, True)
    assert_same([*indices, *tree.query_radius(queries, radius)], [*expected_indices] * 2)
    np.testing.assert_allclose(np.concatenate(distances), np.concatenate(expected_distances))
    assert tree.query_radius(queries, radius, count_only=True).tolist() == list(map(len, expected_indices))
    assert (
        tree.two_point_correlation(queries, radius).tolist()
        == sklearn_tree.two_point_correlation(queries, radius).tolist()
    )
