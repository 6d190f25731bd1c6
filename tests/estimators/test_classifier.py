import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hard_data import assert_same, make_dataset

from knn_native import KNeighborsClassifier, reference
from knn_native._utils import chunks


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: np.asarray(distances) - 9])
@pytest.mark.parametrize("ties", ["first", "all"])
@pytest.mark.parametrize("class_count", [2, 150])
def test_predictions_and_probabilities_match_reference(weights, ties, class_count):
    X, queries = make_dataset("grid", 400, 25, 2)
    queries[::2] = queries[::2].round()
    y = np.random.default_rng(0).integers(class_count, size=400)
    options = {"weights": weights, "ties": ties}
    model = KNeighborsClassifier(6, **options).fit(X, y)
    expected_labels = reference.classify(X, y, queries, 6, **options)
    expected_probabilities = reference.predict_proba(X, y, queries, 6, **options)
    for batch_size in 1, 25:
        assert_same([model.predict(queries[:batch_size])], [expected_labels[:batch_size]])
        assert_same([model.predict_proba(queries[:batch_size])], [expected_probabilities[:batch_size]])


@pytest.mark.parametrize(
    "y",
    [
        ["b", "a", "b"],
        [True, False, True],
        [2.0, -1.0, 2.0],
        pd.Series(["b", "a", "b"], dtype="category"),
        pd.Series(["b", "a", "b"], dtype="string"),
        pd.Series([2**62 + 1, 2**62, 2**62 + 1], dtype="Int64"),
        pl.Series(["b", "a", "b"], dtype=pl.Categorical),
        np.array(["2021", "2020", "2021"], "datetime64[Y]"),
    ],
)
def test_label_types_round_trip(y):
    model = KNeighborsClassifier(1).fit([[0], [1], [2]], y)
    assert list(model.predict([[0], [1], [2]])) == list(y)
    assert list(model.classes_) == [y[1], y[0]]
    assert model.set_params(n_neighbors=2).predict([[0]])[0] == y[1]  # the first class wins a tied vote


@pytest.mark.parametrize(
    "y", [["a", None], ["a", np.nan], [1, np.nan], pd.array([1, None]), pl.Series(["a", None]), [1, 0.5]]
)
def test_invalid_label_error_reports_row(y):
    with pytest.raises(ValueError, match="y at row 1"):
        KNeighborsClassifier(1).fit([[0], [1]], y)


def test_multioutput_matches_single_output_models():
    X, queries = make_dataset("gaussian", 100, 9, 2)
    y = np.random.default_rng(0).choice(list("abc"), (100, 2))
    model = KNeighborsClassifier().fit(X, y)
    for output in 0, 1:
        single_output_model = KNeighborsClassifier().fit(X, y[:, output])
        actual = model.predict(queries)[:, output], model.predict_proba(queries)[output], model.classes_[output]
        assert_same(
            actual,
            (
                single_output_model.predict(queries),
                single_output_model.predict_proba(queries),
                single_output_model.classes_,
            ),
        )


def test_predict_memory_is_independent_of_class_count():
    X = np.arange(70_000.0)[:, None]
    model = KNeighborsClassifier(3).fit(X, np.arange(70_000))
    tracemalloc.start()
    predicted = model.predict(X[1:5001])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert predicted.tolist() == list(range(5000))
    assert peak_bytes < 5000 * 1000


@pytest.mark.parametrize("scaling", ["test_scaled_on_its_own", "test_scaled_with_training_stats"])
def test_all_ties_probabilities_match_r(answers, scaling):
    r_results = answers("advertisement_r_class_knn")
    expected = r_results[scaling]
    model = KNeighborsClassifier(5, ties="all").fit(r_results["X_train_scaled"], r_results["y_train"])
    probabilities = model.predict_proba(expected["X_test_scaled"]).max(axis=1)
    np.testing.assert_allclose(probabilities, expected["winning_share"], rtol=0, atol=1e-12)
    mismatch_indices = np.flatnonzero(model.predict(expected["X_test_scaled"]) != expected["predictions"])
    assert set(mismatch_indices) <= set(expected["rows_with_random_vote_tie"])


@pytest.mark.parametrize("k", ["1", "3"])
def test_smarket_predictions_match_published_results(answers, k):
    dataset = answers("smarket_islp")
    model = KNeighborsClassifier(int(k)).fit(dataset["X_train"], dataset["y_train"])
    assert model.predict(dataset["X_test"]).tolist() == dataset["sklearn"][k]["predictions"]
    assert model.score(dataset["X_test"], dataset["y_test"]) == dataset["published"][k]["accuracy"]


def test_votes_differing_by_one_ulp_are_tied():
    model = KNeighborsClassifier(3, weights="distance").fit([[1.3, 0], [1.6, 0.3], [1.1, 0]], [2, 1, 0])
    assert model.predict([[1.3, 0.3]]).tolist() == [model.predict_one([1.3, 0.3])] == [1]
    assert "a tie" in repr(model.explain([1.3, 0.3]))


@pytest.mark.parametrize("class_count", [3, 300])
@pytest.mark.parametrize("ties", ["first", "all"])
def test_predict_equals_argmax_of_predict_proba_on_decimal_data(class_count, ties):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = rng.integers(0, 25, (300, 2)) / 10
        queries = rng.integers(0, 25, (2000, 2)) / 10
        model = KNeighborsClassifier(2 + seed, weights="distance", ties=ties).fit(
            X, rng.integers(class_count, size=300)
        )
        assert_same([model.predict(queries)], [model.classes_[model.predict_proba(queries).argmax(axis=1)]])


@pytest.mark.parametrize(("query_count", "class_count"), [(3000, 500), (20_000, 300), (1_000_000, 2)])
def test_predict_proba_peak_memory_is_near_result_size(query_count, class_count):
    X, queries = make_dataset("gaussian", 5000, query_count, 2)
    model = KNeighborsClassifier().fit(X, np.arange(5000) % class_count)
    tracemalloc.start()
    probabilities = model.predict_proba(queries)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    chunk_neighbor_bytes = 8 * model.n_neighbors * min(len(queries), chunks.compute_chunk_rows(8 * class_count))
    assert peak_bytes < 1.2 * probabilities.nbytes + 8e6 + chunk_neighbor_bytes


def test_labels_unpickled_from_unaligned_buffers_are_aligned():
    labels = KNeighborsClassifier(1).fit([[0], [1]], ["a", "b"])._get_model().targets
    buffers = []
    data = pickle.dumps(labels, protocol=5, buffer_callback=buffers.append)
    restored = pickle.loads(data, buffers=[memoryview(b"\0" + bytes(buffer))[1:] for buffer in buffers])
    assert restored.values.flags.aligned
    assert restored.values.tolist() == [0, 1]
