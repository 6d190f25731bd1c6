import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn
import sklearn.neighbors
from hard_data import assert_same, make_dataset

import knn_native

X, QUERIES = make_dataset("gaussian", 200, 12, 3)


@pytest.mark.parametrize("name", ["KDTree", "BallTree"])
@pytest.mark.parametrize("options", [{}, {"p": 3}, {"metric": "chebyshev", "leaf_size": 2}], ids=str)
def test_tree_queries_match_sklearn(name, options):
    tree = pickle.loads(pickle.dumps(getattr(knn_native, name)(X, **options)))
    sklearn_tree = getattr(sklearn.neighbors, name)(X, **options)
    radii = np.linspace(0.2, 1, 12)
    assert_same([tree.data], [sklearn_tree.data])
    np.testing.assert_allclose(tree.query(QUERIES, 4), sklearn_tree.query(QUERIES, 4))
    for radius in 0.7, radii:
        expected_counts = sklearn_tree.query_radius(QUERIES, radius, count_only=True)
        assert_same([tree.query_radius(QUERIES, radius, count_only=True)], [expected_counts])
        actual = tree.query_radius(QUERIES, radius, return_distance=True, sort_results=True)
        expected = sklearn_tree.query_radius(QUERIES, radius, return_distance=True, sort_results=True)
        for actual_arrays, expected_arrays in zip(actual, expected, strict=True):
            np.testing.assert_allclose(np.concatenate(actual_arrays), np.concatenate(expected_arrays))
    assert_same([tree.two_point_correlation(QUERIES, radii)], [sklearn_tree.two_point_correlation(QUERIES, radii)])


@pytest.mark.parametrize("include_self", [False, True, "auto"])
@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize(("name", "k_or_radius"), [("kneighbors_graph", 4), ("radius_neighbors_graph", 0.6)])
def test_graph_functions_match_sklearn(name, k_or_radius, mode, include_self):
    expected = getattr(sklearn.neighbors, name)(X, k_or_radius, mode=mode, include_self=include_self, p=1)
    for source in X, knn_native.NearestNeighbors(p=1).fit(X):
        graph = getattr(knn_native, name)(source, k_or_radius, mode=mode, include_self=include_self, p=1)
        assert graph.nnz == expected.nnz
        np.testing.assert_allclose(graph.toarray(), expected.toarray())


@pytest.mark.parametrize(("name", "k_or_radius"), [("kneighbors_graph", 4), ("radius_neighbors_graph", 0.6)])
def test_graph_functions_reject_p_differing_from_estimator(name, k_or_radius):
    model = knn_native.NearestNeighbors(p=1).fit(X)
    with pytest.raises(ValueError, match="p is 2, but the fitted estimator has 1"):
        getattr(knn_native, name)(model, k_or_radius)


@pytest.mark.skipif(
    "sparse_interface" not in sklearn.get_config(), reason="requires scikit-learn's sparse_interface option"
)
def test_graph_type_follows_sklearn_sparse_interface():
    for interface, expected_type in ("sparray", scipy.sparse.csr_array), ("spmatrix", scipy.sparse.csr_matrix):
        with sklearn.config_context(sparse_interface=interface):
            assert type(knn_native.kneighbors_graph(X, 2)) is expected_type
            assert type(knn_native.RadiusNeighborsTransformer().fit_transform(X)) is expected_type


def test_callable_metric_preserves_signed_zero_distance():
    tree = knn_native.KDTree([[1], [-1], [2]], metric=lambda query, row: 0.0 * row[0])
    expected = [0.0, -0.0, 0.0]
    assert_same([tree.query([[0]], 3)[0][0], tree.query_radius([[0]], 0, True)[1][0]], [expected, expected])
