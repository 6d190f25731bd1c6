"""Converts an explanation's fields to JSON-compatible values, or to a pandas frame."""

import datetime
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def to_json_value(value: Any) -> Any:
    """Missing and infinite values become None, dates become ISO 8601 text, and any other object becomes its `str`."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # the missing values of pandas
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):  # first, since timedelta64 is a subclass of np.integer
        return None if np.isnat(value) else str(value)
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, float | np.floating):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {str(to_json_value(key)): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(to_json_value, value))
    return str(value)


def split_outputs(name: str, values: Any) -> dict[str, Any]:
    """Return `values` as one named column, or as one for each output, numbered from 1."""
    if values.ndim == 1:
        return {name: values}
    return {f"{name}_{number}": column for number, column in enumerate(values.T, 1)}


def make_unique_names(feature_names: Iterable[str], reserved_names: Iterable[str]) -> list[str]:
    """Append "_feature" to each feature name until it differs from `reserved_names` and the earlier names."""
    used_names = set(reserved_names)
    names = []
    for name in feature_names:
        while name in used_names:
            name += "_feature"
        used_names.add(name)
        names.append(name)
    return names
