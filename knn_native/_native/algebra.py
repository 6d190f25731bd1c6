"""Linear algebra and elementary functions with the same bits on every CPU and thread count, which BLAS lacks."""

import numpy as np

from knn_native import _native
from knn_native._native.threads import choose_thread_count
from knn_native._types import ArrayLike, Floats, Integers

MAX_ELIMINATED_SIZE = 48  # a larger matrix is split, so that most of the work is in matrix products
_LANES = 8


def compute_exp(values: ArrayLike) -> Floats:
    return _native.kernels.compute_exponentials(values)


def compute_log(values: ArrayLike) -> Floats:
    return _native.kernels.compute_logarithms(values)


def compute_softmax(scores: Floats) -> Floats:
    """Return the probabilities of each row of `scores`. None is 0."""
    exponentials = compute_exp(scores - np.maximum.reduce(scores, axis=1, keepdims=True))
    exponentials /= np.add.reduce(exponentials, axis=1, keepdims=True)
    return exponentials


def multiply_matrices(left: Floats, right: Floats, n_jobs: int | None = 1) -> Floats:
    thread_count = choose_thread_count(n_jobs, left.size * max(16, right.shape[1]) / 4)
    return _native.kernels.multiply_matrices(left, right, False, thread_count)


def compute_gram(matrix: Floats, n_jobs: int | None = 1) -> Floats:
    """Return matrix.T @ matrix."""
    thread_count = choose_thread_count(n_jobs, matrix.size * matrix.shape[1] / 8)
    upper = _native.kernels.multiply_matrices(matrix.T, matrix, True, thread_count)
    return np.where(np.tri(len(upper), dtype=bool), upper.T, upper)


def combine_rows(
    rows: Floats, indices: Integers, weights: Floats, n_jobs: int | None = 1, out: Floats | None = None
) -> Floats:
    """Return, for each i, the sum over j of weights[i, j] * rows[indices[i, j]]. The index -1 is skipped."""
    if out is None:
        out = np.empty((len(indices), rows.shape[1]))
    thread_count = choose_thread_count(n_jobs, indices.size * (10 + rows.shape[1]))
    _native.kernels.combine_rows(np.ascontiguousarray(rows), indices, weights, out, thread_count)
    return out


def invert_cholesky(matrix: Floats, n_jobs: int | None = 1) -> Floats:
    """Return the lower triangular F for which F.T @ F is the inverse of the positive definite `matrix`."""
    size = len(matrix)
    if size <= MAX_ELIMINATED_SIZE:
        system = np.zeros((size + 1, -(-2 * size // _LANES) * _LANES))
        system[:size, :size] = matrix
        system[:size, size : 2 * size] = np.eye(size)
        _native.kernels.eliminate_system(system)
        return system[:size, size : 2 * size] / np.sqrt(system.diagonal()[:size])[:, None]
    half = size // 2
    first = invert_cholesky(matrix[:half, :half], n_jobs)
    coupling = multiply_matrices(first, matrix[:half, half:], n_jobs)
    second = invert_cholesky(matrix[half:, half:] - compute_gram(coupling, n_jobs), n_jobs)
    factor = np.zeros((size, size))
    factor[:half, :half] = first
    factor[half:, half:] = second
    factor[half:, :half] = -multiply_matrices(second, multiply_matrices(coupling.T, first, n_jobs), n_jobs)
    return factor
