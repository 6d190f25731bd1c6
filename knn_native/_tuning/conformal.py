"""Converts sorted conformal scores to intervals and quantiles, for any model that has a prediction and a scale.

A score is a signed held-out error divided by its scale. A multiplier is the score at a quantile, so the same quantile
of a query's target is its prediction plus the multiplier times its scale. Scores are sorted along axis 0.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from knn_native._types import ArrayLike, Floats
from knn_native._validation.arrays import as_array
from knn_native._validation.parameters import check_real

MAX_CALIBRATION_ROWS = 10_000
ROUNDED_BITS = 8
MAX_CACHED_LEVELS = 16
RANK_TOLERANCE = 1e-9  # absorbs rounding: float(0.9) is slightly greater than 9/10
ResultT = TypeVar("ResultT")


def try_calibrate(calibrate: Callable[[], ResultT]) -> ResultT | None:
    """Return None if `calibrate` fails. For calibrations that no query has asked for yet, and so cannot report."""
    try:
        return calibrate()
    except MemoryError:  # it is not a property of the rows, so it must not decide later answers
        raise
    except Exception:  # a callable metric or weight function may raise any type
        return None


def _compute_rank(score_count: int, quantile: float) -> int:
    return max(1, math.ceil((score_count + 1) * quantile - RANK_TOLERANCE))


def _check_score_count(score_count: int, coverage: float, subject: str, value: float, remedy: str) -> None:
    if _compute_rank(score_count, coverage) <= score_count:
        return
    required_count = math.ceil(coverage / max(1 - coverage, 2**-53) - RANK_TOLERANCE)
    raise ValueError(
        f"{subject}{value} needs {required_count:,} rows to calibrate on, and there are {score_count:,} "
        f"(at most {MAX_CALIBRATION_ROWS:,} are used); {remedy}"
    )


def _select_score(scores: Floats, quantile: float) -> Floats:
    """The rank is rounded away from the median. A rank beyond the last score gives an infinite score."""
    is_lower = quantile < 0.5
    rank = _compute_rank(len(scores), 1 - quantile if is_lower else quantile)
    if rank > len(scores):
        return np.full(scores.shape[1:], -math.inf if is_lower else math.inf)
    return np.asarray(scores[-rank if is_lower else rank - 1])


class Levels(NamedTuple):
    """The requested quantiles. If they are the ends of an interval, `coverage` is not None."""

    quantiles: tuple[float, ...]
    coverage: float | None = None

    @classmethod
    def from_coverage(cls, coverage: float) -> "Levels":
        if not 0 < check_real(coverage, "coverage") < 1:
            raise ValueError(f"coverage must be between 0 and 1, such as 0.9, not {coverage}")
        coverage = float(coverage)
        return cls(((1 - coverage) / 2, (1 + coverage) / 2), coverage)

    @classmethod
    def from_quantiles(cls, quantiles: ArrayLike) -> "Levels":
        array = as_array(quantiles, "quantiles")
        if array.ndim != 1 or not len(array):
            raise ValueError(f"quantiles must be a non-empty 1-D sequence, such as [0.1, 0.5, 0.9], got {quantiles!r}")
        values = [check_real(value, "each value in quantiles") for value in array.tolist()]
        for value in values:
            if not 0 < value < 1:
                raise ValueError(f"each value in quantiles must be in (0, 1), such as 0.9, got {value:g}")
        return cls(tuple(values))

    def check_support(self, score_count: int) -> None:
        """Raise if `score_count` scores are too few for the coverage, or for an interval that ends at a quantile."""
        if self.coverage is not None:
            _check_score_count(score_count, self.coverage, "coverage=", self.coverage, "decrease coverage")
            return
        for quantile in self.quantiles:
            _check_score_count(score_count, abs(2 * quantile - 1), "the quantile ", quantile, "use one closer to 0.5")


def round_outward(values: Floats) -> Floats:
    """Round away from 0 to `ROUNDED_BITS` significant bits, which can only widen an interval."""
    mantissas, exponents = np.frexp(values)
    rounded = np.copysign(np.ceil(np.abs(mantissas) * 2**ROUNDED_BITS), mantissas)
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(rounded, exponents - ROUNDED_BITS))


class SortedScores:
    """Scores, and the multipliers that were last selected from them."""

    __slots__ = ("_multipliers", "count", "values")

    def __init__(self, values: Floats) -> None:
        self.values = values
        self.count = len(values)
        self._multipliers: dict[tuple[Levels, bool], Floats] = {}

    @classmethod
    def create(cls, scores: Floats) -> "SortedScores":
        if np.isnan(scores).any():
            raise ValueError("intervals cannot be calibrated, since a training row's held-out error is NaN")
        return cls(np.sort(scores, axis=0))

    def round_values(self) -> "SortedScores":
        return SortedScores(round_outward(self.values))

    def get_multipliers(self, levels: Levels, is_finite: bool) -> Floats:
        """Return the multiplier of each quantile, along axis 0. They never decrease as the quantile increases.

        `is_finite` replaces infinite ones by the largest score magnitude, for bounds that are not clamped to a range.
        """
        multipliers = self._multipliers.get((levels, is_finite))
        if multipliers is None:
            multipliers = self._select_multipliers(levels, is_finite)
            if len(self._multipliers) >= MAX_CACHED_LEVELS:
                self._multipliers = {}
            self._multipliers[levels, is_finite] = multipliers
        return multipliers

    def _select_multipliers(self, levels: Levels, is_finite: bool) -> Floats:
        scores = self.values
        multipliers = np.array([_select_score(scores, quantile) for quantile in levels.quantiles])
        if levels.coverage is not None:  # an interval contains the prediction
            multipliers = np.array([np.minimum(multipliers[0], 0), np.maximum(multipliers[1], 0)])
        if not is_finite:
            return multipliers
        max_magnitude = np.maximum(-scores[0], scores[-1])
        return np.asarray(np.clip(multipliers, -max_magnitude, max_magnitude))


def apply_multipliers(predictions: Floats, scales: Floats, multipliers: Floats) -> Floats:
    """Return the bounds, with the queries on axis 0 and the multipliers on axis 1. `scales` must be positive."""
    # Integer targets often lie exactly on an endpoint, which rounding must not move inward.
    padded_scales = scales * (1 + 1e-12)
    with np.errstate(over="ignore"):
        return predictions[:, None] + multipliers * padded_scales[:, None]
