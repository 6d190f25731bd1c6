"""Tests of the shared `eager_threads` fixture and of `assert_same`."""

import numpy as np
import pytest
from hard_data import assert_same, make_dataset

from knn_native import KDTree, KNeighborsRegressor, NearestNeighbors

X, QUERIES = make_dataset("gaussian", 20, 4, 2)
SEARCHES = {
    "kneighbors": ("find_nearest", lambda: NearestNeighbors().fit(X).kneighbors(QUERIES)),
    "predict": ("find_nearest", lambda: KNeighborsRegressor().fit(X, X[:, 0]).predict(QUERIES)),
    "filtered": ("find_nearest", lambda: NearestNeighbors().fit(X).kneighbors(QUERIES, where=np.arange(20) < 6)),
    "radius": ("find_within", lambda: NearestNeighbors().fit(X).radius_neighbors(QUERIES)),
    "count": ("count_within", lambda: KDTree(X).query_radius(QUERIES, 1.0, count_only=True)),
}


def build_ragged_array(*arrays):
    return np.fromiter(arrays, object, len(arrays))


@pytest.mark.parametrize("name", SEARCHES)
def test_eager_threads_parallelizes_small_search(eager_threads, name):
    kernel_method, search = SEARCHES[name]
    search()
    assert set(eager_threads) == {(kernel_method, True)}


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.array([0.0]), np.array([-0.0])),
        (np.array([1.0], np.float32), np.array([1.0])),
        (np.array([1], np.int32), [1]),
        (np.array([1]), [1.0]),
        (np.array(["a"], object), np.array(["a"])),
        (np.empty(0, np.int64), np.empty(0)),
        (np.ones((1, 2)), np.ones(2)),
        (build_ragged_array(np.zeros(1)), build_ragged_array(-np.zeros(1))),
    ],
)
def test_assert_same_rejects_dtype_shape_and_zero_sign_mismatches(actual, expected):
    assert_same([actual], [actual.copy()])
    with pytest.raises(AssertionError):
        assert_same([actual], [expected])
