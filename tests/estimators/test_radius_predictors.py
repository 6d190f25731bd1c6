import numpy as np
import pytest
from hard_data import assert_same, make_dataset

from knn_native import RadiusNeighborsClassifier, RadiusNeighborsRegressor, load, reference
from knn_native._utils import chunks

X, QUERIES = (array.round(1) for array in make_dataset("gaussian", 300, 40, 2))
QUERIES[:3] = X[:3]
Y = np.c_[X[:, 0] * X[:, 1], X[:, 0]]
WEIGHTS = ["uniform", "distance", lambda distances: 1 / (1 + np.asarray(distances))]


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("y", [Y[:, 0], Y], ids=["one", "two"])
def test_radius_regressor_matches_reference(weights, y, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 16)
    model = RadiusNeighborsRegressor(0.3, weights=weights).fit(X, y)
    queries = np.vstack([QUERIES, [9, 9]])
    with pytest.warns(UserWarning, match="no neighbors within specified radius"):
        assert_same([model.predict(queries)], [reference.predict(X, y, queries, radius=0.3, weights=weights)])
    assert model.predict_one(X[0]) == reference.predict(X, y, X[:1], radius=0.3, weights=weights)[0]
    assert model.predict(QUERIES[:0]).shape == (0, *y.shape[1:])


@pytest.mark.parametrize("weights", WEIGHTS)
def test_radius_classifier_matches_reference(weights, tmp_path):
    labels = np.array(["low", "middle", "high"])[np.digitize(Y[:, 0], [-0.2, 0.2])]
    options = {"weights": weights}
    model = RadiusNeighborsClassifier(1.5, **options).fit(X, labels)
    if not callable(weights):
        model.save(tmp_path / "model")
        model = load(tmp_path / "model", expected=RadiusNeighborsClassifier)
    assert_same([model.predict_proba(QUERIES)], [reference.predict_proba(X, labels, QUERIES, radius=1.5, **options)])
    assert model.predict(QUERIES).tolist() == reference.classify(X, labels, QUERIES, radius=1.5, **options)


def fit_classifier(outlier_label=None):
    return RadiusNeighborsClassifier(0.5, outlier_label=outlier_label).fit([[0], [1], [2]], ["a", "b", "b"])


def test_outlier_without_outlier_label_raises_value_error():
    with pytest.raises(ValueError, match=r"rows 0\).*outlier_label"):
        fit_classifier().predict([[9], [0]])


def test_most_frequent_outlier_label_predicts_majority_class():
    model = fit_classifier().set_params(outlier_label="most_frequent")
    assert model.predict([[9], [0]]).tolist() == ["b", "a"]
    assert model.predict_proba([[9], [0]]).tolist() == [[0, 1], [1, 0]]


def test_unseen_outlier_label_is_not_truncated_and_has_zero_probabilities():
    model = fit_classifier().set_params(outlier_label="unknown")
    with pytest.warns(UserWarning, match="not in training classes"):
        assert model.predict([[9], [0]]).tolist() == ["unknown", "a"]
        assert model.predict_proba([[9], [0]])[0].tolist() == [0, 0]


def test_numeric_outlier_label_with_string_classes_raises_type_error():
    with pytest.raises(TypeError, match="mixes text with numbers"):
        fit_classifier(outlier_label=-1)
