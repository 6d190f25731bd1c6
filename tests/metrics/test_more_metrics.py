"""Boolean metrics, missing values, precomputed distances and callables."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn.neighbors
from hard_data import assert_same, make_dataset
from scipy.spatial.distance import cdist
from sklearn.metrics import DistanceMetric

from knn_native import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, load, reference

X, QUERIES = make_dataset("gaussian", 120, 9, 4)
Y = X[:, 0] + X[:, 1] ** 2


def with_missing_values(rows, fraction=0.3):
    return np.where(np.random.default_rng(len(rows)).random(rows.shape) < fraction, np.nan, rows)


@pytest.mark.parametrize("metric", reference._BOOLEAN)
def test_boolean_metric_matches_reference_and_sklearn(isa, metric):
    for n_features in 1, 64, 131:
        rows, queries = make_dataset("binary", 70, 4, n_features)
        rows[0] = queries[0] = False
        model = NearestNeighbors(30, metric=metric).fit(rows[:60] * -2.5).partial_fit(rows[60:])
        assert_same(model.kneighbors(queries), reference.kneighbors(rows, queries, 30, metric=metric))
        assert_same(pickle.loads(pickle.dumps(model)).kneighbors(), model.kneighbors())
    # "matching" equals "hamming" on booleans, and scikit-learn 1.10 supports only the latter name.
    name = "hamming" if metric == "matching" else metric
    expected_distances = (
        cdist(queries, rows, name) if name == "yule" else DistanceMetric.get_metric(name).pairwise(queries, rows)
    )
    np.testing.assert_allclose(model.kneighbors(queries[1:])[0], np.sort(expected_distances[1:])[:, :30], rtol=1e-14)


@pytest.mark.parametrize("options", [{}, {"weights": "distance"}, {"ties": "all"}], ids=str)
def test_nan_euclidean_skips_missing_values(isa, options):
    rows = with_missing_values(X.round(1))
    queries = with_missing_values(QUERIES.round(1))
    queries[0] = [0.5, np.nan, np.nan, np.nan]
    for k in 5, 100:  # the first query has fewer than 100 neighbours
        model = KNeighborsRegressor(k, metric="nan_euclidean", **options).fit(rows, Y)
        expected = reference.predict(rows, Y, queries, k, metric="nan_euclidean", **options)
        assert_same([model.predict(queries)], [expected])
    assert model.predict_one([0.5, None, None, None]) == expected[0]
    distances, indices = model.kneighbors(queries[:1])
    assert (indices == -1).sum() == np.isinf(distances).sum() == 100 - np.isfinite(rows[:, 0]).sum() > 0


def test_nan_euclidean_matches_sklearn():
    rows = with_missing_values(X, 0.1)
    queries = with_missing_values(QUERIES, 0.1)
    results = [
        estimator_class(metric="nan_euclidean").fit(rows).kneighbors(queries)
        for estimator_class in (NearestNeighbors, sklearn.neighbors.NearestNeighbors)
    ]
    np.testing.assert_allclose(*results, atol=1e-9)


def test_nan_euclidean_equals_euclidean_without_missing_values():
    assert_same(NearestNeighbors(metric="nan_euclidean").fit(X).kneighbors(), NearestNeighbors().fit(X).kneighbors())


def test_regressor_predicts_nan_for_query_without_neighbors():
    with pytest.warns(UserWarning, match="no neighbors"):
        predictions = KNeighborsRegressor(metric="nan_euclidean").fit(X, Y).predict([[1, 1, 1, 1], [np.nan] * 4])
    assert np.isnan(predictions).tolist() == [False, True]


def test_classifier_raises_for_query_without_neighbors():
    with pytest.raises(ValueError, match=r"No neighbors found.*rows 1"):
        KNeighborsClassifier(metric="nan_euclidean").fit(X, Y > 0).predict([[1, 1, 1, 1], [np.nan] * 4])


@pytest.mark.parametrize("scale", ["standard", "minmax", "robust"])
def test_tuned_scaled_model_supports_missing_values(scale, tmp_path):
    rows = with_missing_values(make_dataset("gaussian", 900, 1, 4)[0], 0.1)
    y = np.nan_to_num(rows[:, 0])
    rows[:, 1] *= 1000
    rows[5] = np.nan
    model = KNeighborsRegressor("auto", metric="nan_euclidean", scale=scale, feature_weights="auto")
    model.fit(rows[:600], y[:600]).save(tmp_path / "model")
    assert load(tmp_path / "model").score(rows[600:], y[600:]) > 0.5
    assert np.isfinite([*model.loo_errors_.values(), *np.ravel(model.predict_interval(rows[600:]))]).all()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_precomputed_distances_match_reference(isa, dtype, tmp_path):
    training_distances = cdist(X, X).round(1).astype(dtype)
    query_distances = cdist(QUERIES, X).round(1).astype(dtype)
    model = KNeighborsRegressor(7, metric="precomputed", weights="distance", ties="all").fit(training_distances, Y)
    model.save(tmp_path / "model")
    expected = reference.predict(
        training_distances, Y, query_distances, 7, metric="precomputed", weights="distance", ties="all"
    )
    assert_same([load(tmp_path / "model").predict(query_distances)], [expected])
    assert_same(
        model.kneighbors(query_distances),
        reference.kneighbors(training_distances, query_distances, 7, metric="precomputed"),
    )
    assert (model.kneighbors()[1] != np.arange(len(X))[:, None]).all()


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil"])
def test_precomputed_sparse_graph_keeps_explicit_zeros(sparse_format):
    rows = np.vstack([X, X[:9]])
    search_model = NearestNeighbors(8).fit(rows)
    graph = search_model.kneighbors_graph(rows, mode="distance").asformat(sparse_format)
    model = NearestNeighbors(7, metric="precomputed").fit(graph)
    assert_same(model.kneighbors(), search_model.kneighbors(None, 7))
    assert_same(model.radius_neighbors(graph, 0.3)[1], search_model.radius_neighbors(rows, 0.3)[1])
    with pytest.raises(ValueError, match=r"9 neighbors.*only 8"):
        model.kneighbors(graph, 9)


def test_invalid_precomputed_input_raises():
    model = NearestNeighbors(1, metric="precomputed").fit(1 - np.eye(3))
    for call, message in [
        (lambda: model.fit(np.ones((3, 4))), "must be square"),
        (lambda: model.fit(scipy.sparse.csr_matrix(np.ones((3, 4)))), "must be square"),
        (lambda: model.kneighbors([[1, -1, 0]]), "row 0, column 1: Negative"),
        (lambda: model.kneighbors([[1, 1]]), "expecting 3 features"),
        (lambda: model.partial_fit([[1, 1, 1]]), "cannot take more rows"),
        (lambda: NearestNeighbors(metric="precomputed", scale="standard").fit(np.eye(3)), "neither scale"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="explicit zeros"):
        model.kneighbors(scipy.sparse.dok_matrix(np.ones((1, 3))))


def compute_negative_dot(query, row, shift=0):
    """Return a dissimilarity that is asymmetric and often negative."""
    return round(shift + row[0] - sum(a * b for a, b in zip(query, row, strict=True)), 1)


def test_callable_metric_matches_reference():
    options = {"metric": compute_negative_dot, "metric_params": {"shift": 2}}
    model = KNeighborsRegressor(6, ties="all", **options).fit(X[:100], Y[:100]).partial_fit(X[100:], Y[100:])
    assert_same(
        [pickle.loads(pickle.dumps(model)).predict(QUERIES)],
        [reference.predict(X, Y, QUERIES, 6, ties="all", **options)],
    )
    assert_same(model.kneighbors(QUERIES), reference.kneighbors(X, QUERIES, 6, **options))
    actual = NearestNeighbors(**options).fit(X).radius_neighbors(QUERIES, 0.5)
    assert_same(actual[1], reference.radius_neighbors(X, QUERIES, 0.5, **options)[1])


@pytest.mark.parametrize(
    ("metric", "error", "message"),
    [
        (lambda a, b: {}["mine"], KeyError, "mine"),
        (lambda a, b: np.nan, ValueError, "returned nan"),
        (lambda a, b: a - b, TypeError, "one real number"),
        (lambda a, b: None, TypeError, "one real number"),
    ],
)
def test_callable_metric_errors_propagate(metric, error, message):
    with pytest.raises(error, match=message):
        NearestNeighbors(metric=metric).fit(X).kneighbors(QUERIES)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("euclidean", {}),
        ("canberra", {}),
        ("minkowski", {"p": 3, "w": [1.0, 2, 3, 4]}),
        ("minkowski", {"p": 1.5}),
        ("seuclidean", {"V": [1.0, 2, 3, 4]}),
        ("mahalanobis", {"V": np.cov(X.T)}),
        ("pyfunc", {"func": compute_negative_dot, "shift": 50}),
    ],
)
def test_distance_metric_object_matches_its_pairwise(name, parameters):
    metric = DistanceMetric.get_metric(name, **parameters)
    distances = NearestNeighbors(metric=metric).fit(X).kneighbors(QUERIES)[0]
    np.testing.assert_allclose(distances, np.sort(metric.pairwise(QUERIES, X))[:, :5], rtol=1e-12)


def test_callable_metric_may_mutate_arguments_and_round_below_zero():
    model = KNeighborsRegressor(2, weights="distance", metric=lambda a, b: np.abs(a.__isub__(b)).sum() - 1e-16)
    assert_same([model.fit(X, Y).predict(X[:3])], [Y[:3]])


def test_distance_weights_reject_negative_distances():
    model = KNeighborsRegressor(2, weights="distance", metric=compute_negative_dot)
    with pytest.raises(ValueError, match="needs distances of 0 or more"):
        model.fit(X, Y).predict(QUERIES)


def test_auto_k_is_limited_by_sparse_graph_degree():
    graph = NearestNeighbors(9).fit(X).kneighbors_graph(X, mode="distance")
    assert list(KNeighborsRegressor("auto", metric="precomputed").fit(graph, Y).loo_errors_) == list(range(1, 9))


@pytest.mark.parametrize("algorithm", ["kd_tree", "brute"])
def test_small_p_radius_search_handles_subnormal_difference(isa, algorithm):
    model = NearestNeighbors(p=1 / 128, algorithm=algorithm).fit([[1, 5e-324]])
    assert model.radius_neighbors([[0, 0]], 1.4636487, return_distance=False)[0].tolist() == [0]
