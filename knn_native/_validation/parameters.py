"""Checks the estimators' parameters."""

import numbers

import numpy as np

from knn_native._types import Array, ArrayLike
from knn_native._validation.arrays import as_array, as_numbers
from knn_native._validation.limits import MAX_MAGNITUDE


def read_parameter_array(source: ArrayLike, name: str, shape: tuple[int, ...]) -> Array:
    """Return `source` as a validated float64 copy of the expected `shape`."""
    array = as_array(source, name)
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}")
    return as_numbers(array, name, source, MAX_MAGNITUDE).astype(np.float64)


def check_integer(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return int(value)


def check_real(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def check_choice(value: object, name: str, choices: tuple[str | None, ...]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_boolean(value: object, name: str) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"
