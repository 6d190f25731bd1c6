"""Sparse input through the public classes."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from hard_data import assert_same

import knn_native
from knn_native import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, load
from knn_native._metrics import storage

rng = np.random.default_rng(0)
X = (rng.normal(size=(260, 60)) * (rng.random((260, 60)) < 0.05)).round(1)
X, QUERIES = X[20:], X[:20]
Y = X[:, :30].sum(axis=1) + 0.1 * rng.normal(size=len(X))
csr = scipy.sparse.csr_matrix
OPTIONS = [
    {},
    {"metric": "cosine", "weights": "distance"},
    {"p": 1, "ties": "all"},
    {"p": 0.5, "metric_params": {"w": np.arange(60) / 9}},
    {"metric": "jaccard"},
    {"metric": "braycurtis", "feature_weights": np.arange(60) % 3},
    {"metric": "seuclidean", "metric_params": {"V": np.arange(1, 61)}},
    {"metric": "correlation"},
    {"scale": "standard"},
    {"n_neighbors": "auto", "metric": "cosine", "ties": "all"},
]


def is_sparse(model):
    return model._get_model().training_set.index.is_sparse


def compute_results(model, queries):
    return model.predict(queries), *model.kneighbors(queries), model.predict(None), *model.predict_interval(queries)


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: " ".join(options))
def test_mixed_sparse_and_dense_input_gives_identical_results(options, tmp_path):
    def fit_model(convert_fit_rows, convert_appended_rows):
        return (
            KNeighborsRegressor(**options)
            .fit(convert_fit_rows(X[:200]), Y[:200])
            .partial_fit(convert_appended_rows(X[200:]), Y[200:])
        )

    expected = compute_results(fit_model(np.asarray, np.asarray), QUERIES)
    model = fit_model(csr, csr)
    assert is_sparse(model) == ("scale" not in options and options.get("metric") != "correlation")
    model.save(tmp_path / "model")
    other_models = (
        fit_model(csr, np.asarray),
        fit_model(np.asarray, csr),
        load(tmp_path / "model"),
        pickle.loads(pickle.dumps(model)),
    )
    for variant in model, *other_models:
        assert_same(compute_results(variant, csr(QUERIES)), expected)
    assert_same(compute_results(model, QUERIES), expected)
    assert model.predict_one(csr(QUERIES)[3]) == model.explain(QUERIES[3]).prediction == expected[0][3]


@pytest.mark.slow
def test_tuning_on_sparse_rows_matches_dense_rows():
    rows = np.tile(np.c_[np.linspace(0, 0.3, len(X)), X[:, :20], 0 * X[:, :9]], (2, 1))
    y = rows[:, 0]
    dense, sparse = (
        KNeighborsRegressor("auto", feature_weights="auto").fit(convert_rows(rows), y)
        for convert_rows in (np.array, csr)
    )
    assert is_sparse(sparse)
    assert (sparse.feature_weights_ != 1).any()
    assert sparse.loo_errors_ == dense.loo_errors_
    assert_same([sparse.feature_weights_], [dense.feature_weights_])


@pytest.mark.parametrize("container", ["matrix", "array"])
@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("dtype", [np.float32, bool, np.int64])
def test_every_scipy_format_matches_dense_input(container, sparse_format, dtype):
    rows = (10 * X[:40]).astype(dtype)
    matrix = getattr(scipy.sparse, f"{sparse_format}_{container}")(rows)
    assert_same(NearestNeighbors().fit(matrix).kneighbors(matrix), NearestNeighbors().fit(rows).kneighbors(rows))


def test_non_canonical_csr_is_read_without_mutation():
    matrix = csr(([1.0, 2, 3, 0, 5, -5, 4], [50, 7, 50, 9, 1, 1, 0], [0, 4, 6, 7]), shape=(3, 60))
    matrix.has_canonical_format = True  # stale, as it is after a user edits the arrays
    dense = matrix.toarray()
    original_indices = matrix.indices.copy()
    for metric in "euclidean", "jaccard":
        actual = NearestNeighbors(3, metric=metric).fit(matrix).kneighbors(matrix)
        assert_same(actual, NearestNeighbors(3, metric=metric).fit(dense).kneighbors(dense))
    assert_same([matrix.indices], [original_indices])


def test_fit_copies_sparse_input():
    matrix = csr(X)
    models = [NearestNeighbors(metric=metric).fit(matrix) for metric in ("euclidean", "cosine")]
    expected_results = [model.kneighbors() for model in models]
    matrix.data[:] = 7
    matrix.indices[:] = 0
    for model, expected in zip(models, expected_results, strict=True):
        assert_same(model.kneighbors(), expected)


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("data", np.nan, "row 2, column 2: the value is missing"),
        ("data", 1e200, "row 2, column 2: 1e\\+200 is beyond"),
        ("indices", 99, "row 2 has a column index outside"),
        ("indices", -1, "row 2 has a column index outside"),
        ("indptr", 1000, "indptr"),
    ],
)
def test_invalid_sparse_input_raises(attribute, value, message):
    model = NearestNeighbors(1).fit(csr(np.eye(60)))
    matrix = csr(np.eye(60))
    getattr(matrix, attribute)[2] = value
    for method in model.fit, model.partial_fit, model.kneighbors:
        with pytest.raises(ValueError, match=message):
            method(matrix)
    assert model.n_samples_fit_ == 60


@pytest.mark.parametrize("options", [{"scale": "standard"}, {"metric": "correlation"}, {"metric": "nan_euclidean"}])
def test_options_requiring_dense_rows_raise_above_densify_limit(options, monkeypatch):
    monkeypatch.setattr(storage, "MAX_DENSIFIED_VALUES", 1000)
    with pytest.raises(ValueError, match=f"{next(iter(options.values()))}' needs dense rows"):
        NearestNeighbors(**options).fit(csr(X))


def test_memory_is_proportional_to_nonzero_count():
    row_count = 2000
    n_features = 2**30
    columns = rng.integers(500, size=5 * row_count) * (n_features // 500)
    matrix = csr((rng.random(5 * row_count), columns, np.arange(0, 5 * row_count + 1, 5)), (row_count, n_features))
    tracemalloc.start()
    model = KNeighborsClassifier("auto", metric="cosine").fit(matrix[:1500], np.arange(1500) % 3)
    model.partial_fit(matrix[1500:], np.arange(500) % 3).predict(matrix)
    assert len(model.explain(matrix[0]).feature_names) <= 5 * (1 + model.n_neighbors_)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6
    assert model.kneighbors(matrix[:50], 1)[1].ravel().tolist() == list(range(50))


def test_sparse_append_converts_small_dense_model_to_sparse():
    model = NearestNeighbors().fit(X[:1]).partial_fit(csr(X[1:]))
    assert is_sparse(model)
    assert_same(model.kneighbors(QUERIES), NearestNeighbors().fit(X).kneighbors(QUERIES))


@pytest.mark.parametrize(
    ("name", "options", "method"),
    [
        ("RadiusNeighborsRegressor", {"radius": 4}, "predict"),
        ("RadiusNeighborsClassifier", {"radius": 4}, "predict_proba"),
        ("LocalOutlierFactor", {"novelty": True}, "score_samples"),
    ],
)
def test_radius_and_outlier_estimators_accept_sparse_rows(name, options, method):
    def compute_result(convert_rows):
        return getattr(getattr(knn_native, name)(**options).fit(convert_rows(X), Y > 0), method)(convert_rows(QUERIES))

    assert_same([compute_result(csr)], [compute_result(np.asarray)])
