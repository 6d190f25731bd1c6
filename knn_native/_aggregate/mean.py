"""The weighted mean of the neighbours' targets."""

from itertools import repeat

import numpy as np

from knn_native._aggregate.block_ranges import BlockRanges
from knn_native._aggregate.sums import sum_in_order
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.weighting import Weighting
from knn_native._aggregate.weights import MIN_INVERTIBLE_DISTANCE, UNIFORM
from knn_native._search.interface import Neighbors
from knn_native._search.removed import RemovedRows
from knn_native._search.request import AllowedRows, Results, RowReducer
from knn_native._types import Array, Floats, Integers
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._utils.warnings import warn_caller

MAX_FAST_PATH_VALUES = 128  # for so few, a Python loop costs less than NumPy's calls
MAX_FAST_PATH_ROWS = 10


def _compute_row_mean(weights: list[float] | None, targets: list[float]) -> float:
    total = 0.0
    if weights is None:
        for target in targets:
            total += target
        return total / len(targets)
    total_weight = 0.0
    for index, weight in enumerate(weights):
        total += weight * targets[index]
        total_weight += weight
    return total / total_weight


def compute_weighted_mean(weights: Floats | None, targets: Floats, low: float | Floats, high: float | Floats) -> Floats:
    """Rounding alone can take a mean outside the targets' range, so it is clamped unless a weight is negative."""
    if targets.size <= MAX_FAST_PATH_VALUES and len(targets) <= MAX_FAST_PATH_ROWS and targets.ndim == 2:
        weight_rows = repeat(None) if weights is None else weights.tolist()
        means = list(map(_compute_row_mean, weight_rows, targets.tolist()))
        for row_mean in means:
            if not low <= row_mean <= high:  # rare, and left to the general rule below
                break
        else:
            return np.array(means)
    if weights is None:
        mean = sum_in_order(targets)
        mean /= targets.shape[1]
    else:
        weights = weights if targets.ndim == 2 else weights[:, :, None]
        mean = sum_in_order(weights * targets) / sum_in_order(weights)
        if weights.min(initial=0) < 0:
            return np.where((weights < 0).any(axis=1), mean, np.clip(mean, low, high))
    np.maximum(mean, low, out=mean)
    np.minimum(mean, high, out=mean)
    return mean


class RegressionTargets(Targets):
    n_classes = 0

    def __init__(
        self, buffer: AppendBuffer, extremes: Floats | None = None, block_ranges: BlockRanges | None = None
    ) -> None:
        """`extremes` are a few rows with the same range as all of them, if those are known."""
        super().__init__(buffer)
        self._block_ranges = block_ranges
        extremes = self.values if extremes is None else extremes
        low, high = np.minimum.reduce(extremes), np.maximum.reduce(extremes)
        self.low: float | Floats = float(low) if self.values.ndim == 1 else low
        self.high: float | Floats = float(high) if self.values.ndim == 1 else high

    def __reduce__(self) -> tuple[object, ...]:
        return RegressionTargets, (self.buffer,)

    def handle_empty_queries(self, reason: str, positions: Integers, results: tuple[Array, ...]) -> tuple[Array, ...]:
        warn_caller(f"One or more samples have no neighbors {reason}; predicting NaN.")
        return results

    def estimate(self, weights: Floats | None, neighbors: Array) -> Floats:
        return compute_weighted_mean(weights, neighbors, self.low, self.high)

    def predict(self, weights: Floats | None, neighbors: Array) -> tuple[Array]:
        return (compute_weighted_mean(weights, neighbors, self.low, self.high),)

    def make_row_reducer(self, weighting: Weighting) -> RowReducer | None:
        """Return `predict` for one query in plain Python, if there is one output and the weights allow it."""
        is_inverse_distance = weighting.weights == "distance" and weighting.distance_power == 1
        has_simple_weights = weighting.multipliers is None and (weighting.weights in UNIFORM or is_inverse_distance)
        if self.values.ndim > 1 or not has_simple_weights:
            return None
        low, high = float(self.low), float(self.high)

        def reduce_row(distances: list[float] | None, targets: list[float]) -> float | None:
            if distances is None:
                mean = _compute_row_mean(None, targets)
            elif distances[0] == 0:  # exact matches share all the weight
                mean = _compute_row_mean(None, targets[: distances.count(0.0)])
            elif distances[0] >= MIN_INVERTIBLE_DISTANCE:
                total = total_weight = 0.0
                for index, distance in enumerate(distances):
                    weight = 1.0 / distance
                    total += weight * targets[index]
                    total_weight += weight
                mean = total / total_weight
            else:
                return None
            return mean if low <= mean <= high else None

        return reduce_row

    def decode(self, values: Array) -> Array:
        return values

    def compute_losses(self, estimates: Array, indices: Integers) -> Floats:
        """Squared errors, averaged over the outputs."""
        squares = np.square(estimates - self.values[indices, None])
        return np.asarray(squares if squares.ndim == 2 else squares.mean(axis=2))

    def with_appended(self, other: "RegressionTargets") -> "RegressionTargets":
        self.check_outputs(other)
        extremes = np.array([self.low, self.high, other.low, other.high])
        return RegressionTargets(self.buffer.with_appended(other.values), extremes, self._block_ranges)

    def with_removed(self, indices: Integers, removed: RemovedRows, kept_classes: object = None) -> "RegressionTargets":
        removed_values = self.values[indices]
        if not np.count_nonzero((removed_values == self.low) | (removed_values == self.high)):
            return self
        block_ranges = self._block_ranges or BlockRanges.create_empty(self.row_shape)
        block_ranges, extremes = block_ranges.find_extremes(self.values, removed)
        return RegressionTargets(self.buffer, extremes, block_ranges)

    def take(self, indices: Integers) -> "RegressionTargets":
        return RegressionTargets(AppendBuffer(self.values[indices]))

    def summarize(self) -> "RegressionTargets":
        return RegressionTargets(AppendBuffer(np.array([self.low, self.high])))

    def recode(self, other: "RegressionTargets", values: Array) -> Array:
        return values

    def serialize(self) -> dict[str, object]:
        return {"targets": self.values}


def clamp_to_allowed(
    values: Floats,
    weighting: Weighting,
    results: Results,
    found: Neighbors,
    allowed: AllowedRows,
) -> None:
    """Keep each mean within the range of the rows that its query may use, as a fit on only those rows would.

    That range includes the neighbours' own, so only a mean that rounding took outside theirs can need it.
    """
    means = results[0]
    if means.shape == (1,) and found.indices.item(-1) >= 0:  # for one row, NumPy's calls would take most of the time
        own_targets = values[found.indices[0]].tolist()
        if min(own_targets) <= means.item() <= max(own_targets):
            return
    neighbors = values[np.where(found.indices < 0, found.indices[:, :1], found.indices)]
    is_outside = (means < np.minimum.reduce(neighbors, 1)) | (means > np.maximum.reduce(neighbors, 1))
    for query_index in set(is_outside.nonzero()[0].tolist()):
        weights = None
        if callable(weighting.weights):  # no other weights can be negative
            weights = weighting.compute_weights(Neighbors(found.rdist[[query_index]], found.indices[[query_index]]))
        for needs_all in (False, True) if weights is None or weights.min() >= 0 else ():
            allowed_targets = values[allowed(query_index, needs_all)]
            clamped = np.clip(means[query_index], allowed_targets.min(axis=0), allowed_targets.max(axis=0))
            if (clamped == means[query_index]).all():
                break
            if needs_all:
                means[query_index] = clamped
