"""A tabular model's held-out errors, which `loo_errors_` reports and its intervals are calibrated on."""

from collections.abc import Callable
from typing import NamedTuple

from knn_native._native import in_default_float_mode
from knn_native._types import Floats


class ValidationResults(NamedTuple):
    errors: dict[int, float]  # by k: the mean squared error or the error rate
    scores: Floats | None  # kriging's signed errors in units of their predicted deviations, sorted


class Validation:
    """Results that are computed on first use, from the rows as they were learned, so later writes do not affect them.

    Threads that race compute equal values, so there is no lock.
    """

    def __init__(self, source: ValidationResults | Callable[[], ValidationResults]) -> None:
        self._source = source

    @in_default_float_mode
    def get_results(self) -> ValidationResults:
        source = self._source
        if not isinstance(source, ValidationResults):
            source = self._source = source()
        return source
