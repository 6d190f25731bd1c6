import tracemalloc

import numpy as np
import pytest
from hard_data import assert_same, make_dataset

from knn_native import KNeighborsClassifier, KNeighborsRegressor, reference
from knn_native._search import equal_rows
from knn_native._search import ties as tie_search
from knn_native._search.index import LocalIndex
from knn_native._search.interface import RaggedNeighbors
from knn_native._utils import chunks


def compute_decaying_weights(distances):
    return 1 / (1 + np.asarray(distances))


@pytest.mark.parametrize("weights", ["uniform", "distance", compute_decaying_weights, None])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("case", ["grid", "duplicates", "identical", "sphere", "own rows", "squares underflow"])
def test_predictions_match_reference_for_ties_and_weights(eager_threads, case, metric, weights):
    X, queries = make_dataset(case, 620, 7, 3)
    y = np.random.default_rng(0).normal(size=(620, 2))
    for ties, targets in ("all", y[:, 0]), ("all", y), ("first", y):
        options = {"weights": weights, "ties": ties, "metric": metric}
        expected = reference.predict(X, targets, queries, 4, **options)
        for algorithm in "kd_tree", "brute":
            model = KNeighborsRegressor(4, algorithm=algorithm, **options).fit(X, targets)
            assert_same([model.predict(queries), model.predict(queries[:1])], [expected, expected[:1]])
            assert model.kneighbors(queries)[1].shape == (7, 4)


def test_ties_all_is_invariant_to_row_order():
    X, queries = make_dataset("grid", 500, 40, 3)
    y = np.arange(500.0)
    order = np.random.default_rng(0).permutation(500)
    predictions = [
        KNeighborsRegressor(ties="all", scale="standard").fit(X[row_indices], y[row_indices]).predict(queries)
        for row_indices in (order, np.arange(500))
    ]
    np.testing.assert_allclose(*predictions, rtol=1e-13)


@pytest.mark.parametrize("ties", ["first", "all"])
def test_leave_one_out_matches_fit_without_row(ties):
    X, y = make_dataset("grid", 50, 1, 2)[0], np.arange(50.0)
    expected = [
        reference.predict(np.delete(X, row_index, 0), np.delete(y, row_index), X[[row_index]], 3, ties=ties)[0]
        for row_index in range(50)
    ]
    assert KNeighborsRegressor(3, ties=ties).fit(X, y).predict(None).tolist() == expected


def test_large_tie_sets_are_processed_in_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 50_000)
    model = KNeighborsRegressor(ties="all").fit(np.zeros((10_000, 1)), np.arange(10_000))
    tracemalloc.start()
    predictions = model.set_params(weights=compute_decaying_weights).predict(np.arange(500.0)[:, None])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(predictions, 4999.5)
    assert peak_bytes < 500 * 10_000 * 16 / 10


def make_categorical_data(row_count, n_features=3):
    """Return binary features, noisy regression targets and noisy class labels."""
    rng = np.random.default_rng(row_count)
    X = rng.integers(0, 2, (row_count, n_features)).astype(float)
    y = X[:, 0] + rng.normal(size=row_count)
    return X, y, np.digitize(y, [0, 1])


def compute_rank_weights(distances):
    return np.ones_like(distances) / np.arange(1, np.shape(distances)[1] + 1)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["uniform", "distance", compute_rank_weights])
@pytest.mark.parametrize("metric", ["euclidean", "chebyshev", "cosine"])
def test_shared_tie_searches_match_reference(monkeypatch, metric, weights):
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 70)
    monkeypatch.setattr(tie_search, "MIN_SHARING_QUERIES", 1)
    X, y, labels = make_categorical_data(600, 2)
    # Some queries equal a row, some are midway between rows, and some are midway only to within the tolerance.
    queries = np.random.default_rng(0).choice([0, 1, 0.2, 0.3, 0.5, 0.5 - 1e-14, 0.5 + 1e-14], (140, 2))
    options = {"weights": weights, "ties": "all", "metric": metric}
    for k in 3, 200:
        regressor = KNeighborsRegressor(k, **options).fit(X[:500], y[:500]).partial_fit(X[500:], y[500:])
        assert regressor.predict(queries).tolist() == reference.predict(X, y, queries, k, **options)
    probabilities = KNeighborsClassifier(**options).fit(X, labels).predict_proba(queries)
    assert probabilities.tolist() == reference.predict_proba(X, labels, queries, 5, **options)


@pytest.mark.parametrize("weights", ["uniform", "distance", compute_rank_weights])
@pytest.mark.parametrize(("k", "metric"), [(3, "euclidean"), (200, "euclidean"), (200, "cosine")])
def test_shared_leave_one_out_votes_match_reference(k, metric, weights):
    X, _, labels = make_categorical_data(600, 2)
    X[::40] += 0.25
    options = {"weights": weights, "ties": "all", "metric": metric}
    probabilities = KNeighborsClassifier(k, **options).fit(X, labels).predict_proba(None)
    for row_index in range(0, 600, 24):
        expected = reference.predict_proba(
            np.delete(X, row_index, 0), np.delete(labels, row_index), X[[row_index]], k, **options
        )
        assert probabilities[[row_index]].tolist() == expected


def test_find_first_equal_resolves_hash_collisions(monkeypatch):
    monkeypatch.setattr(equal_rows, "hash_rows", lambda table: np.zeros(len(table), np.uint64))
    assert equal_rows.find_first_equal(np.array([[1.0], [2.0], [1.0], [3.0]])).tolist() == [0, 1, 0, 3]


CALLS = {
    "predict": lambda X, y, _: KNeighborsRegressor(ties="all", weights="distance").fit(X, y).predict(X),
    "distinct queries": lambda X, y, _: KNeighborsRegressor(ties="all").fit(X, y).predict(X + y[:, None] / 99),
    "predict_proba": lambda X, _, labels: KNeighborsClassifier(ties="all").fit(X, labels).predict_proba(X),
    "held-out votes": lambda X, _, labels: KNeighborsClassifier(ties="all").fit(X, labels).predict(None),
    "predict_interval": lambda X, y, _: KNeighborsRegressor(ties="all").fit(X, y).predict_interval(X),
    "k for means": lambda X, y, _: KNeighborsRegressor("auto", ties="all").fit(X, y),
    "k for votes": lambda X, _, labels: KNeighborsClassifier("auto", ties="all").fit(X, labels),
    "feature weights": lambda X, y, _: KNeighborsRegressor(ties="all", feature_weights="auto").fit(X * [1, 9, 9], y),
}


@pytest.mark.parametrize("call", CALLS)
def test_fetched_tie_count_is_linear_on_categorical_data(monkeypatch, call):
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 2000)  # equal queries in different chunks must share a search
    fetched_counts = []
    search = LocalIndex.search

    def record_search(index, queries, spec):
        neighbors = search(index, queries, spec)
        fetched_counts.append(len(neighbors.indices) if isinstance(neighbors, RaggedNeighbors) else 0)
        return neighbors

    monkeypatch.setattr(LocalIndex, "search", record_search)
    CALLS[call](*make_categorical_data(2000))
    small_input_total = sum(fetched_counts)
    fetched_counts.clear()
    CALLS[call](*make_categorical_data(20_000))
    assert sum(fetched_counts) <= min(15 * small_input_total, 25 * 20_000)


def test_zero_distance_neighbors_get_all_weight():
    model = KNeighborsRegressor(3, weights="distance").fit([[0], [0], [1]], [1, 2, 100])
    assert model.predict([[0], [0.5]]).tolist() == [1.5, 103 / 3]


@pytest.mark.parametrize(
    ("weights", "message"),
    [(np.zeros_like, "sum to zero"), (np.ravel, "shape"), (lambda d: d * np.nan, "NaN"), ("cubic", "weights")],
)
def test_invalid_weights_raise(weights, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsRegressor(2, weights=weights).fit([[0], [1]], [0, 1]).predict([[3]])


def test_leave_one_out_matches_r(answers):
    boston = answers("boston_r_fnn_knn_reg")
    for k, expected in boston["by_k"].items():
        predictions = KNeighborsRegressor(int(k)).fit(boston["X"], boston["y"]).predict(None)
        np.testing.assert_allclose(predictions, expected["loo_pred"], rtol=0, atol=1e-12)
