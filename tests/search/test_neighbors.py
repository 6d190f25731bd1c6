import numpy as np
import pytest
import sklearn.neighbors
from hard_data import METRICS, assert_same, make_dataset, make_metric_dataset

from knn_native import NearestNeighbors, reference
from knn_native._utils import chunks

ALGORITHMS = ["kd_tree", "brute"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("name", METRICS)
def test_radius_search_matches_thresholded_kneighbors(isa, name, algorithm):
    X, _, queries = make_metric_dataset(name, 200, 5)
    model = NearestNeighbors(algorithm=algorithm, **METRICS[name]).fit(X)
    distances, indices = model.kneighbors(queries, 200)
    for radius in 0, *distances[0, ::37], np.nextafter(distances[0, 9], 0), np.inf:
        for query_index, actual in enumerate(zip(*model.radius_neighbors(queries, radius), strict=True)):
            is_within = distances[query_index] <= radius
            assert_same(actual, (distances[query_index, is_within], indices[query_index, is_within]))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_radius_results_are_sorted_with_skewed_neighbor_counts(eager_threads, monkeypatch, algorithm):
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 100)
    X, queries = make_dataset("heavy tails", 12_000, 350, 1)
    neighbor_indices = (
        NearestNeighbors(radius=2.5, algorithm=algorithm, n_jobs=3)
        .fit(X)
        .radius_neighbors(queries, return_distance=False)
    )
    all_distances = np.abs(X[:, 0] - queries)
    assert min(map(len, neighbor_indices)) < 10 < 8192 < max(map(len, neighbor_indices))
    for indices, query_distances in zip(neighbor_indices, all_distances, strict=True):
        assert_same([indices], [np.argsort(query_distances, kind="stable")[: (query_distances <= 2.5).sum()]])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("case", ["gaussian", "duplicates"])
def test_leave_one_out_excludes_own_index_and_keeps_duplicates(monkeypatch, algorithm, case):
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 16)
    X = make_dataset(case, 60, 1, 3)[0]
    model = NearestNeighbors(4, algorithm=algorithm).fit(X)
    distances, indices = model.kneighbors()
    duplicate_indices = model.radius_neighbors(radius=0, return_distance=False)
    for row_index in range(60):
        other_indices = np.delete(np.arange(60), row_index)
        expected = reference.kneighbors(X[other_indices], X[[row_index]], 4)
        assert_same((distances[row_index], indices[row_index]), (expected[0][0], other_indices[expected[1][0]]))
        assert (
            duplicate_indices[row_index].tolist()
            == other_indices[(X[other_indices] == X[row_index]).all(axis=1)].tolist()
        )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_leave_one_out_rejects_n_neighbors_equal_to_n_samples(algorithm):
    model = NearestNeighbors(4, algorithm=algorithm).fit(make_dataset("gaussian", 60, 1, 3)[0])
    with pytest.raises(ValueError, match="n_neighbors = 60"):
        model.kneighbors(n_neighbors=60)


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("method", ["kneighbors_graph", "radius_neighbors_graph"])
def test_graph_matches_sklearn(method, mode):
    X, queries = make_dataset("gaussian", 100, 9, 3)
    for query_rows in queries, None:
        actual, expected = (
            getattr(estimator_class().fit(X), method)(query_rows, mode=mode)
            for estimator_class in (NearestNeighbors, sklearn.neighbors.NearestNeighbors)
        )
        assert actual.format == "csr"
        np.testing.assert_allclose(actual.toarray(), expected.toarray(), rtol=0, atol=1e-12)


def test_empty_queries_return_empty_results():
    model = NearestNeighbors(1).fit([[0.0], [1.0]])
    assert [len(array) for array in model.radius_neighbors(np.empty((0, 1)))] == [0, 0]
    assert model.radius_neighbors_graph(np.empty((0, 1))).shape == model.kneighbors_graph([]).shape == (0, 2)


def test_negative_or_nan_radius_raises():
    model = NearestNeighbors(1).fit([[0.0], [1.0]])
    for radius in -1, np.nan:
        with pytest.raises(ValueError, match="radius"):
            model.radius_neighbors([[0]], radius)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("name", ["euclidean", "manhattan", "cosine", "haversine"])
def test_radius_accepts_one_value_per_query(monkeypatch, name, algorithm):
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 16)
    X, _, queries = make_metric_dataset(name, 200, 40)
    model = NearestNeighbors(algorithm=algorithm, **METRICS[name]).fit(X)
    distances, indices = model.kneighbors(queries, 40)
    neighbor_indices = model.radius_neighbors(queries, distances.diagonal(), return_distance=False)
    assert_same(neighbor_indices, [indices[query_index, : query_index + 1] for query_index in range(40)])
    with pytest.raises(ValueError, match="radius has 3 values, and X has 40 rows"):
        model.radius_neighbors(queries, [1, 2, 3])
