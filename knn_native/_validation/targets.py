"""Reads a regressor's y, row weights and sample weights."""

import numpy as np

from knn_native import _native
from knn_native._types import Array, ArrayLike
from knn_native._validation.arrays import as_array, as_numbers, find_first_true, raise_cell_error
from knn_native._validation.limits import MAX_FLOAT, MAX_MAGNITUDE, MAX_WEIGHT, MIN_WEIGHT
from knn_native._validation.parameters import read_parameter_array


def as_targets(y: ArrayLike, row_count: int, owner: str) -> Array:
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None")
    array = as_array(y, "y")
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise ValueError(f"y must have one value or one row of values for each row of X, not the shape {array.shape}")
    if len(array) != row_count:
        raise ValueError(f"X has {row_count} rows and y has {len(array)}: inconsistent numbers of samples")
    return array


def read_targets(y: ArrayLike, row_count: int, owner: str) -> Array:
    """Return regression targets as a validated float64 copy."""
    converted = _native.kernels.convert_lists([y])
    targets = as_targets(y if converted is None else converted[0], row_count, owner)
    return as_numbers(targets, "y", y, MAX_MAGNITUDE).astype(np.float64)


def read_row_weights(row_weight: ArrayLike, row_count: int) -> Array:
    """Return `row_weight` as a validated float64 copy."""
    array = as_array(row_weight, "row_weight")
    if array.shape != (row_count,):
        raise ValueError(f"row_weight must have the shape ({row_count},), one value per row of X, not {array.shape}")
    weights = as_numbers(array, "row_weight", row_weight, MAX_FLOAT).astype(np.float64)
    is_invalid = (weights < MIN_WEIGHT) | (weights > MAX_WEIGHT)
    if is_invalid.any():
        index = find_first_true(is_invalid)
        problem = f"the weight must be positive, in [{MIN_WEIGHT:g}, {MAX_WEIGHT:g}], not {weights[index]:g}"
        raise_cell_error("row_weight", index, problem)
    return weights


def read_sample_weight(sample_weight: ArrayLike, row_count: int) -> Array | None:
    if sample_weight is None:
        return None
    weights = read_parameter_array(sample_weight, "sample_weight", (row_count,))
    if not weights.sum():
        raise ValueError("sample_weight sums to zero")
    return weights
