import functools
import math

import numpy as np
import pytest
from hard_data import CASES, METRICS, assert_same, make_dataset, make_metric_dataset

from knn_native import KNeighborsRegressor, NearestNeighbors, reference


@functools.cache
def compute_reference_results(name):
    """Return the reference's predictions, distances and indices for the first 8 queries, once per metric."""
    X, y, queries = make_metric_dataset(name, 400, 70)
    predictions = reference.predict(X, y, queries[:8], 9, weights="distance", **METRICS[name])
    return predictions, *reference.kneighbors(X, queries[:8], 9, **METRICS[name])


@functools.cache
def make_solved_case(case, name):
    X, queries = make_dataset(case, 150, 4, 9)
    return X, queries, reference.kneighbors(X, queries, 6, **METRICS[name])


@pytest.mark.parametrize("name", METRICS)
def test_metric_matches_reference(isa, eager_threads, name):
    X, y, queries = make_metric_dataset(name, 400, 70)
    options = METRICS[name]
    expected = compute_reference_results(name)
    first_result = None
    for algorithm, n_jobs in ("kd_tree", 1), ("kd_tree", 3), ("brute", 1), ("brute", 3):
        model = KNeighborsRegressor(9, weights="distance", algorithm=algorithm, n_jobs=n_jobs, **options).fit(X, y)
        for batch_size in 1, 2, 7, 70:
            actual = model.predict(queries[:batch_size]), *model.kneighbors(queries[:batch_size])
            assert_same([array[:8] for array in actual], [array[:batch_size] for array in expected])
        first_result = first_result or actual
        assert_same(actual, first_result)


@pytest.mark.parametrize(
    "name",
    ["manhattan", "chebyshev", "hamming", "p=0.3", "p=1.5", "p=15", "cosine", "correlation", "canberra", "braycurtis"],
)
@pytest.mark.parametrize("case", CASES)
def test_metric_matches_reference_on_edge_cases(isa, case, name):
    X, queries, expected = make_solved_case(case, name)
    for algorithm in "kd_tree", "brute":
        assert_same(NearestNeighbors(6, algorithm=algorithm, **METRICS[name]).fit(X).kneighbors(queries), expected)


@pytest.mark.parametrize("p", [15, 1000, math.inf])
def test_large_p_avoids_overflow_and_underflow(p):
    distances, indices = (
        NearestNeighbors(4, p=p).fit([[3e100, 0], [2e100, 0], [2e-100, 0], [1e-100, 0]]).kneighbors([[0, 0]])
    )
    assert (distances.tolist(), indices.tolist()) == ([[1e-100, 2e-100, 2e100, 3e100]], [[3, 2, 1, 0]])


@pytest.mark.parametrize(("metric", "constant"), [("cosine", 0), ("correlation", 0.1)])
def test_zero_norm_row_has_distance_one(metric, constant):
    X = np.array([[constant] * 3, [1, 2, 4]])
    distances, indices = NearestNeighbors(2, metric=metric).fit(X).kneighbors(X)
    assert distances[0].tolist() == [1, 1]
    assert (distances[1, 0], indices[1, 0]) == (0, 1)


def test_haversine_antipodal_distance_is_pi():
    model = NearestNeighbors(1, metric="haversine").fit([[0, 0]])
    assert model.kneighbors([[0, math.pi]])[0] == math.pi


def test_haversine_rejects_degrees():
    model = NearestNeighbors(1, metric="haversine").fit([[0, 0]])
    with pytest.raises(ValueError, match=r"row 0, column 0.*degrees"):
        model.kneighbors([[48.8, 2.3]])


@pytest.mark.parametrize(
    ("rows", "causes"),
    [
        ([[48.8, 2.3], [35.7, 139.7]], {"degrees"}),
        (np.radians([[2.3, 48.8], [139.7, 35.7]]), {"swapped"}),
        ([[2.3, 48.8], [139.7, 35.7]], {"swapped", "degrees"}),
        ([[5.6, -0.2]], {"swapped", "degrees"}),  # Accra, or a longitude in [0, 2 pi]
        ([[0.8, 0.1], [0.6, 2.4], [-99, 0]], {"drop the row"}),
        ([[5411000, 452000]], {"drop the row"}),
    ],
)
def test_haversine_error_reports_cause_of_invalid_latitude(rows, causes):
    model = NearestNeighbors(1, metric="haversine").fit([[0, 0]])
    for method in model.fit, model.partial_fit, model.kneighbors:
        with pytest.raises(ValueError, match="is no latitude in radians") as exception_info:
            method(rows)
        assert {
            cause for cause in ("swapped", "degrees", "drop the row") if cause in str(exception_info.value)
        } == causes


@pytest.mark.parametrize("algorithm", ["kd_tree", "brute"])
@pytest.mark.parametrize(
    ("metric", "max_distance"), [("cosine", 2), ("correlation", 2), ("haversine", math.pi), ("hamming", 1)]
)
def test_opposite_rows_have_max_distance(isa, algorithm, metric, max_distance):
    X = np.vstack([[1, 1, 1], np.random.default_rng(0).uniform(-1.5, 1.5, (59, 3))])
    X, opposite_rows = (X[:, :2], X[:, :2] * [-1, 1] + [0, math.pi]) if metric == "haversine" else (X, -X)
    model = NearestNeighbors(len(X), metric=metric, algorithm=algorithm).fit(X)
    distances, indices = model.kneighbors(opposite_rows)
    assert distances.max() == max_distance
    assert_same([distances, indices], reference.kneighbors(X, opposite_rows, len(X), metric=metric))
    assert_same(model.radius_neighbors(opposite_rows, max_distance)[1], indices)
    radius_below_max = np.nextafter(max_distance, 0)
    assert_same(
        map(len, model.radius_neighbors(opposite_rows, radius_below_max)[1]),
        (distances <= radius_below_max).sum(axis=1),
    )


@pytest.mark.parametrize("n_features", [1, 2, 7, 40])
def test_covariance_inversion_matches_reference(n_features):
    rng = np.random.default_rng(n_features)
    X = rng.normal(size=(100, n_features)) @ rng.normal(size=(n_features, n_features)) * np.logspace(-6, 6, n_features)
    covariance = np.atleast_2d(np.cov(X.T))
    options = {"metric": "mahalanobis", "metric_params": {"V": covariance}}
    actual = NearestNeighbors(4, **options).fit(X[5:]).kneighbors(X[:5])
    assert_same(actual, reference.kneighbors(X[5:], X[:5], 4, **options))
    differences = X[5:][actual[1][:, 0]] - X[:5]
    assert actual[0][:, 0] ** 2 == pytest.approx(
        (differences * np.linalg.solve(covariance, differences.T).T).sum(axis=1), rel=1e-6
    )


@pytest.mark.parametrize("seed", range(10))
def test_numerically_singular_covariance_raises(seed):
    X = np.random.default_rng(seed).normal(size=(50, 4))
    X[:, 3] = 0.3 * X[:, 0] - 1.7 * X[:, 2]
    options = {"metric": "mahalanobis", "metric_params": {"V": np.cov(X.T)}}
    with pytest.raises(ValueError, match="singular"):
        NearestNeighbors(**options).fit(X)
    with pytest.raises(ValueError, match="singular"):
        reference.kneighbors(X, X, 1, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "levenshtein"}, "euclidean, sqeuclidean, manhattan"),
        ({"metric": 3}, "not supported"),
        ({"p": 0.001}, "at least 0.002"),
        ({"metric": "jaccard", "feature_weights": [1, 2]}, "true and false"),
        ({"metric": "pyfunc"}, "needs"),
        ({"p": math.nan}, "greater than 0"),
        ({"metric_params": {"w": [1, -1]}}, "negative for column 1"),
        ({"metric_params": {"w": [1]}}, "shape"),
        ({"metric": "cosine", "metric_params": {"w": [1, 1]}}, "takes none"),
        ({"metric": "seuclidean"}, "needs"),
        ({"metric": "seuclidean", "metric_params": {"V": [1, 0]}}, "positive"),
        ({"metric": "mahalanobis", "metric_params": {"VI": [[1, 2], [2, 1]]}}, "semi-definite"),
        ({"metric": "mahalanobis", "metric_params": {"V": [[1, 1], [1, 1]]}}, "singular"),
        ({"metric": "mahalanobis", "metric_params": {"V": [[1, 2], [2, 1]]}}, "semi-definite"),
        ({"metric": "mahalanobis", "metric_params": {"V": [[1e-320, 0], [0, 1]]}}, "too small"),
        ({"metric": "haversine", "scale": "standard"}, "neither scale"),
        ({"feature_weights": [1e100, 1], "metric_params": {"w": [1e150, 1]}}, "row 1, column 0.*1e\\+150"),
    ],
)
def test_invalid_metric_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(**options).fit([[0, 1], [1, 0]])
