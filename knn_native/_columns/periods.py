"""Converts pandas' periods and intervals from the form in which Arrow, Polars and Parquet store them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from knn_native._columns.column import DATE_DTYPE
from knn_native._types import Array, Integers

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
_MONTHS_PER_PERIOD = {"Y": 12, "A": 12, "Q": 3}
_NUMPY_UNITS = {"min": "m", "T": "m", "H": "h", "S": "s"}


def compute_period_starts(ordinals: Integers, frequency: str) -> Array:
    """Return the first instant of each period. Ordinal 0 is the period that holds or precedes 1970-01-01."""
    unit, _, anchor = frequency.lstrip("0123456789").partition("-")
    if unit in _MONTHS_PER_PERIOD:  # a fiscal year is numbered by the calendar year in which it ends
        starts = (ordinals * _MONTHS_PER_PERIOD[unit] + _MONTHS.index(anchor or "DEC") - 11).view("M8[M]")
    elif unit == "W":
        starts = (ordinals * 7 + (_WEEKDAYS.index(anchor or "SUN") + 1) % 7 - 10).view("M8[D]")
    elif unit == "B":
        weeks, weekdays = np.divmod(ordinals + 3, 5)
        starts = (weeks * 7 + weekdays - 3).view("M8[D]")
    else:
        starts = ordinals.view(f"M8[{_NUMPY_UNITS.get(unit, unit)}]")
    return starts.astype(DATE_DTYPE)


def format_intervals(intervals: Sequence[Mapping[str, Any] | None], closed: str) -> list[str | None]:
    """Return each interval as pandas prints it."""
    opening = "[" if closed in ("left", "both") else "("
    closing = "]" if closed in ("right", "both") else ")"
    return [f"{opening}{ends['left']}, {ends['right']}{closing}" if ends else None for ends in intervals]
