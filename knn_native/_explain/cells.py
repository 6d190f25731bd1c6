"""Formats the values in an explanation as text."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from knn_native._types import Floats
from knn_native._utils.text import escape_text

MAX_CELL_CHARACTERS = 20
MAX_SIGNIFICANT_DIGITS = 12
# Magnitudes outside this range use scientific notation.
MIN_FIXED_MAGNITUDE = 1e-7
MAX_FIXED_MAGNITUDE = 1e15


def format_number(value: float, digits: int) -> str:
    """Format `value` to `digits` significant digits, but keep all integer digits of a magnitude below 1e15."""
    if not MIN_FIXED_MAGNITUDE <= abs(value) < MAX_FIXED_MAGNITUDE:
        return f"{value:.{digits}g}"
    if abs(value) >= 10 ** (digits - 1):
        return f"{value:.0f}"
    return np.format_float_positional(value, digits, unique=False, fractional=False, trim="-")


def format_value(value: Any) -> str:
    if value is None:
        return ""
    return format_number(value, 6) if isinstance(value, float) else escape_text(value)


def truncate_cell(cell: str) -> str:
    return cell if len(cell) <= MAX_CELL_CHARACTERS else cell[: MAX_CELL_CHARACTERS - 3] + "..."


def _compute_exponent(value: float) -> int:
    return math.floor(math.log10(value))


class NumberFormat(NamedTuple):
    """One precision for numbers that are compared or added."""

    decimals: int
    notation: str = "f"  # a format type: "f", "e" or "%"

    @classmethod
    def choose(cls, values: Floats, spread: float, digits: int) -> Self:
        """Return a format for `values` that resolves `spread` to `digits` significant digits."""
        magnitude = float(np.abs(values[np.isfinite(values)]).max(initial=0))
        if not magnitude:
            return cls(0)
        exponent = _compute_exponent(magnitude)
        spread_exponent = _compute_exponent(spread) if 0 < spread < math.inf else exponent
        decimals = min(digits - 1 - spread_exponent, MAX_SIGNIFICANT_DIGITS - 1 - exponent)
        if MIN_FIXED_MAGNITUDE <= magnitude < MAX_FIXED_MAGNITUDE:
            return cls(max(0, decimals))
        return cls(max(0, decimals + exponent), "e")

    def trim_zeros(self, values: Sequence[float]) -> Self:
        """Return the format without the trailing decimals that are 0 in all of `values`."""
        trimmed = self
        while trimmed.decimals and all(trimmed.format_value(value).partition("e")[0].endswith("0") for value in values):
            trimmed = trimmed._replace(decimals=trimmed.decimals - 1)
        return trimmed

    def format_value(self, value: float) -> str:
        return format(value, f"z.{self.decimals}{self.notation}")

    def format_change(self, value: float) -> str:
        """Return `value` with its sign, or "" if it rounds to 0."""
        text = format(value, f"+.{self.decimals}{self.notation}")
        return text if float(text.removesuffix("%")) else ""
