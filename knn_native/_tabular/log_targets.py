"""The targets of a model with `log_target`. Several floats have the same logarithm, so the originals are kept too."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from knn_native._aggregate.mean import RegressionTargets
from knn_native._aggregate.targets import Targets
from knn_native._search.removed import RemovedRows
from knn_native._types import Floats, Integers
from knn_native._utils.append_buffer import AppendBuffer

SAVED_KEY = "original_targets"
MAX_FLOAT_DIGITS = 17


class LogTargets(RegressionTargets):
    """Acts as `logarithms`, and applies each write to `originals` too."""

    def __init__(self, logarithms: RegressionTargets, originals: AppendBuffer) -> None:
        vars(self).update(vars(logarithms))
        self.logarithms = logarithms
        self.originals = originals

    def __reduce__(self) -> tuple[object, ...]:
        return LogTargets, (self.logarithms, self.originals)

    def with_appended(self, other: RegressionTargets) -> RegressionTargets:
        logarithms = self.logarithms.with_appended(other)
        if not isinstance(other, LogTargets):  # a tabular model's `estimator_` is given only logarithms
            return logarithms
        return LogTargets(logarithms, self.originals.with_appended(other.originals.array))

    def with_removed(self, indices: Integers, removed: RemovedRows, kept_classes: object = None) -> RegressionTargets:
        return LogTargets(self.logarithms.with_removed(indices, removed), self.originals)

    def take(self, indices: Integers) -> RegressionTargets:
        return LogTargets(self.logarithms.take(indices), AppendBuffer(self.originals.array[indices]))

    def serialize(self) -> dict[str, object]:
        return self.logarithms.serialize() | {SAVED_KEY: self.originals.array}


def restore_originals(targets: Targets | None, contents: Mapping[str, Any]) -> Targets | None:
    """Return `targets` with the originals in a saved file's `contents`. Versions up to 0.2.0 did not save them."""
    originals = contents.get(SAVED_KEY)
    if originals is None or not isinstance(targets, RegressionTargets):
        return targets
    if (
        not (isinstance(originals, np.ndarray) and originals.dtype == np.float64)
        or originals.shape != targets.values.shape
    ):
        raise ValueError(f"{SAVED_KEY} must be a float64 array of shape {targets.values.shape}")
    return LogTargets(targets, AppendBuffer(originals))


def _invert_logarithm(logarithm: float) -> float:
    """Return the shortest decimal that has this logarithm, which is the original if that had up to 12 digits."""
    estimate = math.exp(logarithm)
    candidates = (float(f"{estimate:.{digits}g}") for digits in range(1, MAX_FLOAT_DIGITS))
    return next((candidate for candidate in candidates if math.log(candidate) == logarithm), estimate)


def take_originals(targets: Targets, indices: Integers) -> Floats:
    """Return the targets at `indices` as they were before their logarithms were taken."""
    if isinstance(targets, LogTargets):
        return targets.originals.array[indices]
    return np.array(list(map(_invert_logarithm, targets.values[indices].tolist())), np.float64)
