import math

import numpy as np
import pytest
from hard_data import CASES, assert_same, make_dataset, search_brute_force

from knn_native import reference

HOUSES = [[3, 10], [2, 5], [4, 15], [3, 2]]
PRICES = [300, 250, 400, 350]


def test_reference_matches_precomputed_example():
    assert reference.kneighbors(HOUSES, [[3, 8]], 2) == ([[2.0, math.sqrt(10)]], [[0, 1]])
    assert reference.predict(HOUSES, PRICES, [[3, 8]], 2) == [275.0]


def test_equal_distances_are_ordered_by_squared_distance():
    distances, indices = reference.kneighbors([[1, 2**-26], [1, 0]], [[0, 0]], 2)
    assert (distances, indices) == ([[1.0, 1.0]], [[1, 0]])


def test_targets_use_uncompensated_summation():
    assert reference.predict([[0], [1], [2]], [1e16, 1.0, -1e16], [[0]], 3) == [0.0]


@pytest.mark.parametrize("case", CASES)
def test_numpy_oracle_matches_reference(case):
    rows, queries = make_dataset(case, 60, 4, 9)
    rdists, indices = search_brute_force(rows, queries, 20)
    assert_same((np.sqrt(rdists), indices), reference.kneighbors(rows, queries, 20))
