"""The matrix products and elementary functions that learning uses in place of BLAS and the C library."""

import numpy as np
import pytest
from hard_data import assert_same

from knn_native._native import algebra


def multiply_in_order(left, right):
    product = np.zeros((len(left), right.shape[1]))
    for column, row in zip(left.T, right, strict=True):
        product += column[:, None] * row
    return product


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 0, 2), (5, 49, 17), (130, 97, 33), (64, 48, 16), (300, 70, 70)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_matrix_product_equals_sequential_sums(shape, order):
    rng = np.random.default_rng(0)
    left = np.asarray(rng.normal(size=shape[:2]), order=order)
    right = np.asarray(rng.normal(size=shape[1:]), order=order)
    assert_same([algebra.multiply_matrices(left, right, 3)], [multiply_in_order(left, right)])


def test_gram_matrix_equals_sequential_sums():
    matrix = np.random.default_rng(0).normal(size=(160, 150))[:, 3:]
    assert_same([algebra.compute_gram(matrix, 3)], [multiply_in_order(matrix.T, matrix)])


@pytest.mark.parametrize("size", [1, 4, 48, 49, 200])
def test_inverse_cholesky_factor_matches_lapack(size):
    matrix = np.cov(np.random.default_rng(size).normal(size=(size + 1, 3 * size + 3)))[:size, :size]
    assert algebra.invert_cholesky(matrix) == pytest.approx(np.linalg.inv(np.linalg.cholesky(matrix)), abs=1e-11)


def test_row_combination_skips_padding():
    rows = np.array([[1.0, 2], [10, 20]])
    combined = algebra.combine_rows(rows, np.array([[0, 1], [-1, 1]]), np.array([[2.0, 3], [np.nan, 1]]))
    assert combined.tolist() == [[32, 64], [10, 20]]


def test_row_combination_rejects_out_of_range_index():
    with pytest.raises(ValueError, match="row index"):
        algebra.combine_rows(np.ones((2, 1)), np.array([[2]]), np.ones((1, 1)))


def test_exp_and_log_match_numpy():
    values = np.append(np.linspace(-699, 699, 2001), np.linspace(-1, 1, 101))
    assert algebra.compute_exp(values) == pytest.approx(np.exp(values), rel=2e-13, abs=0)
    assert algebra.compute_log(np.exp(values)) == pytest.approx(values, rel=1e-13, abs=1e-15)
