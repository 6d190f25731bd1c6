"""The distribution of each column in the rows that a model learned from."""

from typing import NamedTuple

import numpy as np

from knn_native._metrics.scaling import get_grid_step, round_off_grid, summarize_present_values
from knn_native._types import Array, Booleans, Floats


class ColumnSummary(NamedTuple):
    """Each field has one entry per column. Only a constant column's entries are values that a row has."""

    low: Floats  # a value outside [low, high] is novel; the interval is empty if every value was missing
    high: Floats
    mean: Floats
    deviation: Floats  # infinite if the column cannot have outliers
    accepts_missing: Booleans  # whether a missing value is not novel

    def find_novel_values(self, values: Floats) -> Booleans:
        is_outside = (values < self.low) | (values > self.high)
        return np.asarray(is_outside | (np.isnan(values) & ~self.accepts_missing))

    def compute_excess_squares(self, values: Floats) -> Floats:
        """Return each column's sum of squared z-scores, minus its expectation for rows drawn at random.

        Each square is rounded to an integer, so that the sum does not reveal a removed row's value.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            excess = np.rint(np.square((values - self.mean) / self.deviation)) - 1
            excess[np.isnan(excess)] = 0
            return np.asarray(excess.sum(axis=0))


def summarize_numbers(rows: Array, margin: float, accepts_missing: bool, detects_binary: bool) -> ColumnSummary:
    """`margin` widens each range on both sides, as a multiple of its width.

    With `detects_binary`, a column of two values has no outliers, however rare one of the values is.
    """
    low, high, mean, deviation = summarize_present_values(rows)
    is_missing = np.isnan(rows)
    is_empty = is_missing.all(axis=0)
    is_constant = low == high
    has_outliers = deviation > 0
    if detects_binary:
        has_outliers &= ((rows > low) & (rows < high)).any(axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        width = high - low
        padding = margin * width + get_grid_step(width)
        padded_low = np.where(is_constant, low, round_off_grid(low - padding, width))
        padded_high = np.where(is_constant, high, round_off_grid(high + padding, width))
        rounded_mean = np.where(is_constant, 0.0, round_off_grid(mean, deviation))
    return ColumnSummary(
        np.where(is_empty, np.inf, padded_low),
        np.where(is_empty, -np.inf, padded_high),
        rounded_mean,
        np.where(has_outliers & ~is_constant, deviation, np.inf),
        np.asarray(is_missing.any(axis=0) | accepts_missing),
    )


def summarize_cells(cells: Floats, is_category: Booleans) -> ColumnSummary:
    """A new category gets a code above all the learned ones, so it is a value beyond its column's range."""
    summary = summarize_numbers(cells, margin=0, accepts_missing=False, detects_binary=True)
    is_single_valued = summary.low == summary.high
    is_varied = is_category & ((summary.low < summary.high) | (is_single_valued & summary.accepts_missing))
    summary.low[is_varied] = -np.inf
    summary.high[is_varied] = np.fmax.reduce(cells, axis=0)[is_varied]
    summary.deviation[is_category] = np.inf
    return summary


def join_summaries(summaries: list[ColumnSummary]) -> ColumnSummary:
    if not summaries:
        return ColumnSummary(np.empty(0), np.empty(0), np.empty(0), np.empty(0), np.empty(0, bool))
    return ColumnSummary(*map(np.concatenate, zip(*summaries, strict=True)))
