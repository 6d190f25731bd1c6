"""The median, the local linear fit and the kernel weights."""

import numpy as np
import pytest
import scipy.sparse
from hard_data import CASES, assert_same, make_dataset
from sklearn.linear_model import Ridge

from knn_native import KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsRegressor, load, reference

WEIGHTS = ["uniform", "distance", "tricube", "inverse_square", lambda distances: 1 / (1 + np.asarray(distances))]
METRICS = ["euclidean", "euclidean", "manhattan", "cosine", "chebyshev"]


def test_aggregates_and_kernels_match_reference(isa, eager_threads):
    for seed, case in enumerate(list(CASES) * 3):
        rng = np.random.default_rng(seed)
        feature_count = int(rng.choice([1, 3, 7, 8, 17]))
        k = int(rng.choice([1, 2, 9, 24]))
        X, queries = make_dataset(case, 50, 3, feature_count, seed)
        y = rng.integers(9, size=(50, 2) if seed % 4 == 0 else 50) / 10
        options = {
            "aggregate": ["linear", "median", "linear", "mean", "linear"][seed % 5],
            "weights": WEIGHTS[rng.integers(len(WEIGHTS))],
            "metric": METRICS[rng.integers(len(METRICS))],
            "ties": ["first", "all"][rng.integers(2)],
            "alpha": float(rng.choice([0, 0.03, 5])),
            "feature_weights": np.r_[1, rng.choice([0, 0.01, 0.7], feature_count - 1)].tolist()
            if seed % 3 == 0
            else None,
        }
        if y.ndim == 1 and options["metric"] != "cosine" and seed % 2:
            options["prior_slopes"] = rng.normal(size=feature_count).tolist()
        model = KNeighborsRegressor(k, **options).fit(X[:40], y[:40]).partial_fit(X[40:], y[40:])
        expected = reference.predict(X.tolist(), y.tolist(), queries.tolist(), k, **options)
        assert model.predict(queries).tolist() == expected, (case, options)
        assert model.predict_one(queries[0]) == expected[0]


@pytest.mark.parametrize("kernel", ["tricube", "inverse_square"])
def test_classifier_kernel_weights_match_reference(kernel):
    X, queries = make_dataset("grid", 200, 20, 2)
    y = np.random.default_rng(0).integers(3, size=200)
    options = {"weights": kernel, "ties": "all"}
    expected = reference.predict_proba(X.tolist(), y.tolist(), queries.tolist(), 30, **options)
    assert KNeighborsClassifier(30, **options).fit(X, y).predict_proba(queries).tolist() == expected


@pytest.mark.parametrize("kernel", ["tricube", "inverse_square"])
def test_radius_regressor_rejects_kernel_weights(kernel):
    with pytest.raises(ValueError, match="must be one of"):
        RadiusNeighborsRegressor(weights=kernel).fit([[0], [1]], [0, 1])


@pytest.mark.parametrize("k", [4, 7])
def test_median_matches_numpy(k):
    X, queries = make_dataset("gaussian", 200, 30, 3)
    y = np.random.default_rng(0).standard_cauchy(200)
    for weights in "uniform", np.ones_like:
        model = KNeighborsRegressor(k, aggregate="median", weights=weights).fit(X, y)
        assert_same(model.predict(queries), np.median(y[model.kneighbors(queries)[1]], axis=1))


def test_linear_aggregate_matches_ridge_on_neighbors():
    X, queries = make_dataset("gaussian", 500, 5, 4)
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2]
    model = KNeighborsRegressor(40, aggregate="linear", alpha=0.1).fit(X, y)
    for query, neighbor_indices, prediction in zip(
        queries, model.kneighbors(queries)[1], model.predict(queries), strict=True
    ):
        penalty = (0.1 + 4 / 40**2) * np.square(X[neighbor_indices] - query).mean()
        assert prediction == pytest.approx(
            Ridge(40 * penalty).fit(X[neighbor_indices], y[neighbor_indices]).predict([query])[0], abs=1e-12
        )


def test_large_alpha_uses_prior_slopes_regardless_of_feature_weights():
    X, queries = make_dataset("gaussian", 500, 5, 3)
    options = {"aggregate": "linear", "alpha": 1e12, "prior_slopes": [2, -1, 0.5], "feature_weights": [3, 0.01, 1]}
    model = KNeighborsRegressor(4, **options).fit(X, X @ [2, -1, 0.5])
    assert model.predict(queries / 2) == pytest.approx(queries / 2 @ [2, -1, 0.5])


def test_linear_aggregate_converges_to_mean_as_spread_vanishes():
    y = np.arange(6.0)
    noise = np.random.default_rng(0).normal(size=(6, 2))
    model = KNeighborsRegressor(6, aggregate="linear", alpha=0)
    errors = [abs(model.fit(noise * spread, y).predict_one([1, 1]) - 2.5) for spread in (1e-2, 1e-5, 1e-8, 0)]
    assert errors == sorted(errors, reverse=True)
    assert errors[0] < 0.5
    assert errors[-1] < 1e-15
    assert model.fit(np.zeros((6, 2)), y).predict_one([0, 0]) == 2.5


def test_linear_aggregate_handles_collinear_neighbors():
    y = np.arange(6.0)
    model = KNeighborsRegressor(6, aggregate="linear", alpha=0).fit(np.c_[y, 2 * y], y)
    # This query is far from the line, and its projection onto the line is the row with y = 1.
    assert model.predict_one([1 + 20, 2 - 10]) == pytest.approx(2.5, abs=1.5)
    assert model.predict_one([1, 2]) == pytest.approx(1, abs=0.1)
    assert model.set_params(n_neighbors=1).predict_one([1.4, 2.8]) == 1


def test_queries_with_identical_tied_neighbors_get_separate_slopes():
    rng = np.random.default_rng(0)
    X = np.c_[rng.choice([-1.0, 1.0], 3000), rng.choice([-1.0, 1.0], 3000)]
    queries = np.c_[np.repeat(rng.uniform(0.01, 1, 10), 10), np.zeros(100)]
    model = KNeighborsRegressor(2000, aggregate="linear", ties="all").fit(X, X[:, 0])
    assert_same(model.predict(queries), np.array([model.predict_one(query) for query in queries]))
    assert model.predict(queries) == pytest.approx(queries[:, 0], abs=0.05)


@pytest.fixture(scope="module")
def linear_data():
    """Training rows, their targets, queries and their targets, for a linear function with Gaussian noise."""
    rng = np.random.default_rng(0)
    X, queries = rng.normal(size=(2, 600, 3))
    y, query_targets = (rows @ [3, 1, -2] + rng.normal(size=600) / 4 for rows in (X, queries))
    return X, y, queries, query_targets


@pytest.fixture(scope="module", params=["median", "linear"])
def tuned_model(request, linear_data):
    X, y, _, _ = linear_data
    return KNeighborsRegressor("auto", aggregate=request.param, weights="tricube").fit(X, y)


def make_fixed_k_model(tuned_model):
    return KNeighborsRegressor(tuned_model.n_neighbors_, aggregate=tuned_model.aggregate, weights="tricube")


def test_loo_errors_use_aggregate(tuned_model, linear_data):
    _, y, _, _ = linear_data
    loo_error = tuned_model.loo_errors_[tuned_model.n_neighbors_]
    assert loo_error == pytest.approx(np.mean((tuned_model.predict(None) - y) ** 2), rel=1e-12)
    assert (loo_error < 0.1) == (tuned_model.aggregate == "linear")


def test_filtered_aggregate_matches_fresh_fit(tuned_model, linear_data):
    X, y, queries, _ = linear_data
    mask = y < 1
    expected = make_fixed_k_model(tuned_model).fit(X[mask], y[mask]).predict(queries)
    assert_same(tuned_model.predict(queries, where=mask), expected)


def test_aggregate_intervals_have_nominal_coverage(tuned_model, linear_data):
    _, _, queries, query_targets = linear_data
    lower, upper = tuned_model.predict_interval(queries)
    assert np.mean((lower <= query_targets) & (query_targets <= upper)) == pytest.approx(0.9, abs=0.05)


def test_save_preserves_aggregate(tuned_model, linear_data, tmp_path):
    _, _, queries, _ = linear_data
    tuned_model.save(tmp_path / "model")
    assert_same(load(tmp_path / "model").predict(queries), tuned_model.predict(queries))


def test_sparse_aggregate_matches_dense(tuned_model, linear_data):
    _, y, _, _ = linear_data
    sparse_rows = scipy.sparse.random(200, 40, 0.08, "csr", random_state=0)
    dense_rows = sparse_rows.toarray()
    model = make_fixed_k_model(tuned_model)
    expected = model.fit(dense_rows, y[:200]).predict(dense_rows[:20])
    assert_same(model.fit(sparse_rows, y[:200]).predict(sparse_rows[:20]), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregate": "mode"}, "aggregate must be one of"),
        ({"alpha": -1}, "alpha must be 0 or more"),
        ({"aggregate": "linear", "metric": "jaccard"}, "cannot do with the jaccard metric"),
        ({"aggregate": "linear", "prior_slopes": [1, 2]}, "has 2 values, and X has 1"),
        ({"aggregate": "linear", "prior_slopes": [1], "metric": "cosine"}, "transforms the features"),
        ({"aggregate": "median", "weights": lambda distances: distances - 0.7}, "negative weight"),
        ({"aggregate": "linear", "weights": lambda distances: distances - 0.7}, "negative weight"),
    ],
)
def test_invalid_aggregate_options_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsRegressor(2, **options).fit([[0], [1]], [0, 1]).predict([[0]])
