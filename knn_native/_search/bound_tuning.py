"""Fits the scan's lower bounds to a sample of the rows. The settings affect a bound's tightness, never its validity.

BLAS rounding varies with the CPU, which here can change the speed of a search but never its result.
"""

import math
from typing import NamedTuple

import numpy as np

from knn_native import _native
from knn_native._types import Array, Floats

PROJECTED_WIDTHS = (32, 64, 128)
MAX_PROJECTED_FEATURES = 8192  # the range for which the projection's rounding error bound is proved
# The assumed cosine between a centred query and its neighbours. The bound is nearly as tight for any in [0, 0.8].
PRODUCT_ALIGNMENT = 0.5


class BoundTuning(NamedTuple):
    """The settings of the bounds in src/scan/, where each is explained."""

    center: Floats
    scale: float
    alignment: float
    balance: float


def sample_rows(rows: Array, sample_size: int) -> Array:
    """Return at most `sample_size` evenly spaced rows."""
    return np.ascontiguousarray(rows[:: max(1, len(rows) // sample_size)][:sample_size])


def tune_bound(rows: Array, typical_rdist: float, center: Floats | None = None) -> BoundTuning:
    """Fit the bound to `rows`, which are sampled unless `center` is given. `typical_rdist` is between neighbours."""
    if center is None:  # use the interquartile mean, which is robust to outliers
        rows = sample_rows(rows, min(64, 16 + len(rows) // 32)).astype(np.float64)
        quarter = len(rows) // 4
        center = np.sort(rows, axis=0)[quarter : len(rows) - quarter].mean(axis=0)
    sample = np.abs(rows - center)
    peaks = sample.max(axis=1)
    sample = sample[peaks > 0]
    peaks = peaks[peaks > 0]
    if not len(peaks):
        return BoundTuning(center, 1.0, 0.0, 0.01)
    median_index = int(np.argsort(peaks)[len(peaks) // 2])
    peak = float(peaks[median_index])
    mean_squares = np.square(sample / peaks[:, None]).mean(axis=1)
    # The cosine between a typical centred row and its neighbour.
    cosine = 1 - typical_rdist / peak / peak / (2 * rows.shape[1] * float(mean_squares[median_index]))
    alignment = min(max(cosine, 0.0), 0.999)
    relative_error = (12 * float(mean_squares.mean())) ** -0.5 / _native.kernels.MAX_INT8_CODE
    balance = min(0.25, relative_error / math.sqrt(1 - alignment**2))
    return BoundTuning(center, 2.0 ** min(480, -math.frexp(peak)[1]), alignment, balance)


def tune_product_bound(rows: Array) -> BoundTuning:
    """Fit the inner product's bound. src/scan/product.pxd takes 1 / scale as the length of a typical centred row."""
    center, _, _, balance = tune_bound(rows, math.inf)
    sample = sample_rows(rows, 64) - center
    peaks = np.abs(sample).max(axis=1, keepdims=True) + 5e-324
    lengths = np.sort(peaks[:, 0] * np.linalg.norm(sample / peaks, axis=1))
    typical_length = float(lengths[3 * len(lengths) // 4] or lengths[-1])  # longer rows are likelier neighbours
    min_length = float(np.abs(center).max()) * math.sqrt(len(center)) * 2.0**-38  # so that |center * scale| < 2**40
    exponent = round(math.log2(max(typical_length, min_length, 2.0**-480)))
    balance = min(0.25, balance / math.sqrt(1 - PRODUCT_ALIGNMENT**2))
    return BoundTuning(center, 2.0**-exponent, PRODUCT_ALIGNMENT, balance)


def find_principal_directions(rows: Array, typical_rdist: float) -> Array | None:
    """Return a small orthonormal basis that explains most of `typical_rdist`, or None. Uses randomised PCA."""
    center, scale, _, _ = tune_bound(rows, typical_rdist)

    def sample_centered_rows(sample_size: int) -> Array:
        return np.clip((sample_rows(rows, sample_size) - center) * scale, -1e3, 1e3).astype(np.float32)

    # If the variance is spread over many directions, the rows are nearly orthogonal.
    unit_rows = sample_centered_rows(48)
    unit_rows /= np.linalg.norm(unit_rows, axis=1, keepdims=True) + 1e-30
    cosines = np.einsum("if,jf->ij", unit_rows[:24], unit_rows[24:])
    if rows.shape[1] > MAX_PROJECTED_FEATURES or np.square(cosines).mean() < 1 / 48:
        return None

    sample = sample_centered_rows(1600)
    held_out_rows = np.s_[:: len(sample) // 32]
    held_out = sample[held_out_rows]
    sample = np.delete(sample, held_out_rows, axis=0)
    widths = [width for width in PROJECTED_WIDTHS if 3 * width <= min(rows.shape[1], len(sample))]
    rng = np.random.default_rng(0)
    basis = sample.T @ rng.standard_normal((len(sample), widths[-1] - 1), np.float32)
    basis = np.linalg.qr(sample.T @ (sample @ basis))[0].T  # a step of subspace iteration
    residuals = np.square(held_out).sum(axis=1, keepdims=True) - np.cumsum(np.square(held_out @ basis.T), axis=1)
    for width in widths:
        max_residual = typical_rdist * scale * scale * (0.3 if width == widths[-1] else 0.05)
        if np.sort(residuals[:, width - 2])[len(residuals) // 2] < max_residual:
            # A random rotation equalises the variances, since all of a row's codes use one quantisation step.
            rotation = np.linalg.qr(rng.standard_normal((width - 1, width - 1)))[0]
            return np.asarray(rotation @ basis[: width - 1], np.float32)
    return None


def tune_projection(
    rows: Array, basis: Array, typical_rdist: float
) -> tuple["_native.kernels.Projection", BoundTuning]:
    row_tuning = tune_bound(rows, typical_rdist)
    scale = row_tuning.scale
    basis_float64 = basis.astype(np.float64)
    # The 1e-9 covers the rounding error in computing the norm.
    skew = float(np.linalg.norm(basis_float64 @ basis_float64.T - np.eye(len(basis)))) + 1e-9
    projection = _native.kernels.Projection(basis, skew, *row_tuning)
    tuning = tune_bound(
        projection.apply(sample_rows(rows, 64), 1), typical_rdist * scale * scale, np.zeros(len(basis) + 1)
    )
    return projection, tuning._replace(scale=1.0)
