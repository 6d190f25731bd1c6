import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
import sklearn.neighbors
from hard_data import METRICS, assert_same, make_dataset, make_metric_dataset
from sklearn import ensemble, model_selection
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_class_weight_classifiers,
    check_dataframe_column_names_consistency,
    check_estimator,
)

import knn_native
from knn_native import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from knn_native._load import SAVED_NAMES
from knn_native._tuning import descent

X, QUERIES = make_dataset("gaussian", 200, 9, 4)
TARGETS = {"Regressor": X[:, 0] + X[:, 1] ** 2, "Classifier": np.where(X[:, 0] > X[:, 1], "up", "down")}


@pytest.mark.filterwarnings("ignore:.*does not inherit from", "ignore:X has only", "ignore:One or more samples")
@pytest.mark.parametrize(
    "model",
    [
        *(getattr(knn_native, name)() for name in (*SAVED_NAMES, "KNNImputer")),
        knn_native.LocalOutlierFactor(novelty=True),
    ],
    ids=repr,
)
def test_sklearn_estimator_checks_pass(model, monkeypatch):
    monkeypatch.setattr(descent, "ROUNDS", 1)  # the checks call `fit` about 100 times
    results = check_estimator(model, on_skip=None, on_fail=None)
    if isinstance(model, knn_native.RadiusNeighborsClassifier):  # this check's queries have no rows within radius=1
        results = [result for result in results if result["check_name"] != "check_class_weight_classifiers"]
        check_class_weight_classifiers(type(model).__name__, type(model)(radius=50))
    failures = [result for result in results if result["status"] not in ("passed", "skipped")]
    assert {failure["check_name"]: failure["exception"] for failure in failures} == {}
    assert sum(result["status"] == "passed" for result in results) > 35
    if not type(model).__name__.startswith("Tabular"):  # tabular models accept columns in any order
        check_dataframe_column_names_consistency(type(model).__name__, model)


@pytest.mark.slow
@pytest.mark.parametrize("estimator_type", TARGETS)
def test_meta_estimators_match_sklearn(estimator_type):
    def compute_scores(library):
        make_model = getattr(library, f"KNeighbors{estimator_type}")
        y = TARGETS[estimator_type]
        search = model_selection.GridSearchCV(
            make_model(), {"n_neighbors": [1, 7], "weights": ["uniform", "distance"]}, n_jobs=2
        )
        bagging = getattr(ensemble, f"Bagging{estimator_type}")(make_model(), random_state=0)
        stacking = getattr(ensemble, f"Stacking{estimator_type}")([("near", make_model(3)), ("far", make_model(15))])
        return np.r_[
            model_selection.cross_val_score(make_pipeline(StandardScaler(), make_model()), X, y),
            search.fit(X, y).cv_results_["mean_test_score"],
            [model.fit(X[:150], y[:150]).score(X[150:], y[150:]) for model in (bagging, stacking)],
        ]

    np.testing.assert_allclose(compute_scores(knn_native), compute_scores(sklearn.neighbors), rtol=1e-9)


def test_sample_weights_can_be_routed_to_score():
    weights = np.arange(200.0)
    y = TARGETS["Regressor"]
    with sklearn.config_context(enable_metadata_routing=True):
        scores = [
            model_selection.cross_val_score(
                library.KNeighborsRegressor().set_score_request(sample_weight=True),
                X,
                y,
                params={"sample_weight": weights},
            )
            for library in (knn_native, sklearn.neighbors)
        ]
    np.testing.assert_allclose(*scores)


def test_classes_can_be_routed_to_partial_fit():
    model = knn_native.KNeighborsClassifier()
    assert not model.get_metadata_routing().consumes("partial_fit", ["classes"])
    model = sklearn.clone(model.set_partial_fit_request(classes=True))
    assert model.get_metadata_routing().consumes("partial_fit", ["classes"]) == {"classes"}


@pytest.fixture(scope="module")
def regressors():
    option_sets = {}, {"algorithm": "brute"}, {"scale": "robust", "metric": "cosine"}
    return [KNeighborsRegressor(**options).fit(X, TARGETS["Regressor"]) for options in option_sets]


def test_deep_copy_predicts_identically(regressors):
    for model in regressors:
        assert_same([copy.deepcopy(model).predict(QUERIES)], [model.predict(QUERIES)])


def test_pickle_predicts_identically_on_baseline_isa(regressors):
    code = """
import pickle, sys
models, queries = pickle.load(sys.stdin.buffer)
for model in models:
    sys.stdout.buffer.write(model.predict(queries).tobytes())
"""
    environment = os.environ | {"KNN_NATIVE_ISA": "baseline"}
    payload = pickle.dumps((regressors, QUERIES))
    output = subprocess.check_output([sys.executable, "-c", code], input=payload, env=environment)
    assert output == b"".join(model.predict(QUERIES).tobytes() for model in regressors)


def test_optional_dependencies_are_not_imported():
    code = """
import sys, numpy
initial_modules = set(sys.modules)
import knn_native
try:
    knn_native.KNeighborsClassifier().predict([[0]])
except ValueError as error:
    print(type(error).__name__)
model = knn_native.KNeighborsClassifier(1, scale="standard").fit([[0], [1]], ["a", "b"])
model.predict([[0]]), repr(model)
packages = {name.partition(".")[0] for name in set(sys.modules) - initial_modules} - set(sys.stdlib_module_names)
print(sorted(name for name in packages - {"numpy"} if "cython" not in name))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "NotFittedError",
        "['knn_native']",
    ]


@pytest.mark.filterwarnings("ignore:Mind that for 0 < p < 1")
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: np.exp(-distances)])
@pytest.mark.parametrize("name", [name for name in METRICS if name not in ("hamming", "p=1000", "p=5000")])
def test_metric_results_match_sklearn(name, weights):
    X, y, queries = make_metric_dataset(name, 300, 20)
    options = METRICS[name] | {"weights": weights}
    sklearn_options = copy.deepcopy(options) | {"algorithm": "brute"}
    if name == "w, p=inf":  # scikit-learn has no weighted Chebyshev metric, so zero the column whose weight is 0
        X[:, 0] = queries[:, 0] = 0
        sklearn_options["metric_params"] = None
    model = KNeighborsRegressor(**options).fit(X, y)
    sklearn_model = sklearn.neighbors.KNeighborsRegressor(**copy.deepcopy(sklearn_options)).fit(X, y)
    np.testing.assert_allclose(model.kneighbors(queries), sklearn_model.kneighbors(queries), rtol=0, atol=1e-9)
    np.testing.assert_allclose(model.predict(queries), sklearn_model.predict(queries), rtol=0, atol=1e-9)
    labels = y.round().astype(int)
    model = KNeighborsClassifier(**options).fit(X, labels)
    sklearn_model = sklearn.neighbors.KNeighborsClassifier(**sklearn_options).fit(X, labels)
    np.testing.assert_allclose(model.predict_proba(queries), sklearn_model.predict_proba(queries), rtol=0, atol=1e-9)
    assert (model.predict(queries) == sklearn_model.predict(queries)).all()


def test_hamming_distances_match_sklearn():
    X, _, queries = make_metric_dataset("hamming", 300, 20)
    distances = [
        estimator_class(metric="hamming").fit(X).kneighbors(queries)[0]
        for estimator_class in (NearestNeighbors, sklearn.neighbors.NearestNeighbors)
    ]
    np.testing.assert_allclose(*distances, rtol=0, atol=1e-9)


@pytest.mark.parametrize("estimator_class", [KNeighborsRegressor, KNeighborsClassifier, NearestNeighbors])
def test_fitted_attributes_are_settable_and_deletable_per_copy(estimator_class):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = estimator_class().fit(frame, X[:, 0] > 0)
    for name in (name for name in dir(model) if name.endswith("_") and name[0] != "_" and hasattr(model, name)):
        model_copy = copy.copy(model)
        setattr(model_copy, name, None)
        assert getattr(pickle.loads(pickle.dumps(model_copy)), name) is None
        delattr(model_copy, name)
        assert not hasattr(model_copy, name)
        assert getattr(model, name) is not None
        assert getattr(model_copy.fit(frame, X[:, 0] > 0), name) is not None


@pytest.mark.parametrize("estimator_class", [KNeighborsRegressor, KNeighborsClassifier, NearestNeighbors])
def test_assigned_feature_names_are_used_for_validation(estimator_class):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = estimator_class().fit(frame, X[:, 0] > 0)
    model.feature_names_in_ = list("wxyz")
    with pytest.raises(ValueError, match="feature names"):
        model.kneighbors(frame)
    model.feature_names_in_ = None
    with pytest.warns(UserWarning, match="fitted without feature names"):
        assert_same(model.kneighbors(frame), model.kneighbors(X))


def test_assigning_classes_renames_labels():
    model = KNeighborsClassifier(1).fit([[0], [1]], [0, 1])
    model.classes_ = np.array(["yes", "no"])
    assert model.predict([[0], [1]]).tolist() == ["yes", "no"]
    assert model.partial_fit([[2]], ["no"]).partial_fit([[3]], ["maybe"]).predict(None).tolist()[2:] == ["no", "no"]


def test_html_repr_shows_parameters_and_fit_status():
    model = KNeighborsRegressor("auto", feature_weights={"<b>": 2})
    assert "Not fitted" in model._repr_html_()
    html = model.fit(pd.DataFrame(X[:, :2], columns=["<b>", "c"]), TARGETS["Regressor"])._repr_html_()
    assert f"Fitted on 200 rows of 2 features. Tuning chose k = {model.n_neighbors_}." in html
    assert "<b>" not in html
    assert all(f"<td>{name}</td>" in html for name in model.get_params())


@pytest.mark.parametrize("name", [*SAVED_NAMES, "KNNImputer"])
def test_html_repr_names_estimator_standalone_and_in_pipeline(name):
    model = getattr(knn_native, name)()
    assert name in model._repr_html_()
    model.fit(X, X[:, 0] > 0)
    assert name in model._repr_html_()
    assert name in make_pipeline(StandardScaler(), model)._repr_mimebundle_()["text/html"]
    if hasattr(model, "_repr_mimebundle_"):  # Jupyter prefers this method to `_repr_html_`
        assert name in model._repr_mimebundle_()["text/html"]


def test_repr_truncates_long_parameter():
    assert len(repr(KNeighborsRegressor(feature_weights=[0.5] * 1000))) < 300
