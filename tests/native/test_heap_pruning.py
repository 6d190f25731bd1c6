"""Selection of a large k in the kd-tree, which lowers its limit by counting the queued offers."""

import numpy as np
import pytest

from knn_native import _native
from knn_native._native import DistanceKind, Event

ROW_COUNT = 3000
EVENT_COSTS = np.full(len(Event), 50.0)
DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "ties": lambda rng, shape: rng.integers(0, 4, shape).astype(float),
    "wide exponent range": lambda rng, shape: 10 ** rng.uniform(-100, 100, shape),
    "subnormal rdists": lambda rng, shape: 1e-161 * rng.normal(size=shape),
}


def check_tree_search(rows, queries, k):
    engine = _native.kernels.TreeEngine(rows, False, 1)
    searcher = _native.kernels.Searcher((engine,), DistanceKind.L2, 2.0, EVENT_COSTS)
    all_rdists = sum((rows[:, feature] - queries[:, [feature]]) ** 2 for feature in range(rows.shape[1]))
    expected_indices = np.argsort(all_rdists, axis=1, kind="stable")[:, :k]

    rdists, indices = searcher.find_nearest(queries, k, 1)

    np.testing.assert_array_equal(indices, expected_indices)
    np.testing.assert_array_equal(rdists, np.take_along_axis(all_rdists, expected_indices, axis=1))


@pytest.mark.parametrize("query_count", [10, 70], ids=["unsorted batch", "sorted batch"])
@pytest.mark.parametrize("k", [1, 27, 41, 100, 700])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_pruned_selection_matches_full_sort(distribution, k, query_count):
    points = DISTRIBUTIONS[distribution](np.random.default_rng(k), (ROW_COUNT + query_count, 3))
    check_tree_search(points[:ROW_COUNT], points[ROW_COUNT:], k)


def test_prefetching_traversal_matches_full_sort():
    points = np.random.default_rng(0).normal(size=(50_010, 3))  # larger than MIN_PREFETCHED_TREE_BYTES
    check_tree_search(points[10:], points[:10], k=100)
