"""Learns how to scale each column, and reads feature weights."""

import math
import numbers
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from knn_native import _native
from knn_native._columns import frames
from knn_native._types import Array, ArrayLike, Floats, Scale
from knn_native._validation.parameters import read_parameter_array

MAX_EXPANDED_WEIGHTS = 2**26  # of sparse rows; learning them allocates several arrays of this length
GRID_BITS = 8  # `round_off_grid` keeps this many bits of a width


class Scaling(NamedTuple):
    """(x - offset) / spread. A constant column has an infinite spread, so it does not affect distances."""

    offset: Floats
    spread: Floats


def make_scaling(scale: Scale, summary: Floats) -> Scaling:
    """Build a scaling from `summary`: each column's minimum, maximum, mean and standard deviation."""
    low, high, mean, deviation = summary
    with np.errstate(over="ignore"):
        offset, spread = (low, high - low) if scale == "minmax" else (mean, deviation)
    if not np.isfinite(spread).all():
        raise ValueError(f"column {np.argmin(np.isfinite(spread))} of X is too large to scale in float64")
    return Scaling(offset.copy(), np.where(low == high, np.inf, spread))


def _list_present_values(rows: Array) -> list[Array]:
    """Return each column without NaN, as a table of one column. An empty column becomes a single 0."""
    present_values = (column[~np.isnan(column)] for column in rows.T)
    return [values[:, None] if len(values) else np.zeros((1, 1)) for values in present_values]


def summarize_present_values(rows: Array) -> Floats:
    """Return each column's minimum, maximum, mean and standard deviation, ignoring NaN."""
    rows = np.ascontiguousarray(rows)
    parts = [rows] if _native.kernels.is_bounded(rows, math.inf) else _list_present_values(rows)
    return np.hstack([_native.kernels.summarize_columns(part) for part in parts])


def learn_scaling(scale: Scale, rows: Array) -> Scaling:
    if not _native.kernels.is_bounded(rows, math.inf):  # has NaN: scale each column by its non-missing values
        parts = [learn_scaling(scale, values) for values in _list_present_values(rows)]
        return Scaling(*map(np.concatenate, zip(*parts, strict=True)))
    scaling = make_scaling(scale, _native.kernels.summarize_columns(rows))
    if scale != "robust":
        return scaling
    columns = rows.T.astype(np.float64, order="C")
    columns.sort(axis=1)  # a vectorised sort is faster than `quantile`'s own partitioning
    lower, median, upper = np.quantile(columns, [0.25, 0.5, 0.75], axis=1, overwrite_input=True)
    return Scaling(median, np.where(upper > lower, upper - lower, scaling.spread))


def get_grid_step(widths: Floats) -> Floats:
    """Return the power of two that is 1/256 to 1/128 of each width."""
    return np.asarray(np.maximum(np.ldexp(1.0, np.frexp(widths)[1] - GRID_BITS), math.ulp(0)))


def round_off_grid(values: Floats, widths: Floats) -> Floats:
    """Round down to a coarse grid, and add a third of a step, so that the result is not an integer or a decimal."""
    step = get_grid_step(widths)
    return np.asarray((np.floor(values / step) + 1 / 3) * step)


def round_scaling(scale: Scale | None, scaling: Scaling) -> Scaling:
    """Return nearly the same scaling, but with no order statistic of a column that varies."""
    if scale not in ("minmax", "robust"):
        return scaling
    is_varied = np.isfinite(scaling.spread)
    offset = scaling.offset.copy()
    spread = scaling.spread.copy()
    widths = spread[is_varied]
    offset[is_varied] = round_off_grid(offset[is_varied], widths)
    spread[is_varied] = round_off_grid(widths, widths)
    return Scaling(offset, spread)


def check_weight_count(n_features: int, setting: str) -> None:
    """Raise if `setting`, a value of `feature_weights`, would be expanded to too many weights."""
    if n_features > MAX_EXPANDED_WEIGHTS:
        raise ValueError(
            f"feature_weights as {setting} needs a weight for each of X's {n_features:,} features, and the limit is "
            f"{MAX_EXPANDED_WEIGHTS:,}; drop X's empty columns, or multiply the columns by their weights"
        )


def read_weight_array(source: ArrayLike, name: str, n_features: int) -> Floats:
    """Read one non-negative weight per feature. `name` is the parameter's name in error messages."""
    weights = read_parameter_array(source, name, (n_features,))
    if (weights < 0).any():
        raise ValueError(f"{name} is negative for column {np.argmin(weights)}")
    return weights


def read_feature_weights(source: ArrayLike, names: frames.Names | None, n_features: int) -> Floats | None:
    """Read weights from an array, or from a mapping by column name or index in which the default is 1."""
    if source is None:
        return None
    if isinstance(source, str):
        raise ValueError(f"feature_weights must be an array, a dict, None or (given targets) 'auto', not {source!r}")
    source = (names and frames.get_labelled_values(source)) or source
    if isinstance(source, Mapping):
        check_weight_count(n_features, "a dict")
        weight_list: list[object] = [1.0] * n_features
        for column, weight in source.items():
            if names and column in names:
                weight_list[names.index(column)] = weight
            elif isinstance(column, numbers.Integral) and 0 <= int(column) < n_features:
                weight_list[column] = weight
            else:
                raise ValueError(
                    f"feature_weights has the column {column!r}; X has {names or f'0 to {n_features - 1}'}"
                )
        source = weight_list
    weights = read_weight_array(source, "feature_weights", n_features)
    if not weights.any():
        raise ValueError("feature_weights sums to zero, so all distances would be equal; at least one must be positive")
    return weights
