"""Prevents leakage in validation, by excluding a row's duplicates, its group and later rows from its neighbours."""

from typing import NamedTuple

import numpy as np

from knn_native._search.interface import Condition
from knn_native._search.keys import MIN_KEY, Keys, exclude_ranges
from knn_native._search.request import HeldOut
from knn_native._sparse import Rows
from knn_native._types import Floats, Integers

# The start of each period, as a quantile of the times. Rows before the first period are never scored.
PERIOD_STARTS = (0.3, 0.44, 0.58, 0.72, 0.86)


def make_group_condition(groups: Keys, indices: Integers) -> Condition:
    query_groups = groups.array[indices]
    return Condition(groups, *exclude_ranges(query_groups, query_groups))


def make_time_condition(times: Keys, stops: Integers) -> Condition:
    return Condition(times, np.full(len(stops), MIN_KEY), stops - 1)


def sample_indices(row_count: int, max_count: int) -> Integers:
    if row_count <= max_count:
        return np.arange(row_count, dtype=np.int64)
    return np.sort(np.random.default_rng(0).choice(row_count, max_count, replace=False))


class ValidationConstraints(NamedTuple):
    """Each field has one entry per training row.

    With `times`, validation uses forward chaining: a row is predicted from the rows before its period. The immediately
    preceding row often overlaps its window and outcome, which would leak information that a future query does not have.
    """

    duplicates: Integers | None = None
    groups: Keys | None = None
    times: Keys | None = None
    weights: Floats | None = None  # of each row's loss, and of the row as a neighbour; None means equal weights

    def take(self, indices: Integers) -> "ValidationConstraints":
        duplicates = None if self.duplicates is None else self.duplicates[indices]
        groups = self.groups and Keys.create(self.groups.array[indices])
        times = self.times and Keys.create(self.times.array[indices])
        return ValidationConstraints(duplicates, groups, times, self.take_weights(indices))

    def take_weights(self, indices: Integers) -> Floats | None:
        return None if self.weights is None else self.weights[indices]

    def _compute_period_starts(self, times: Keys) -> Integers:
        sorted_times = np.sort(times.array)
        starts = sorted_times[(np.array(PERIOD_STARTS) * len(sorted_times)).astype(np.int64)]
        later_times = sorted_times[sorted_times > sorted_times[0]]  # rows at the earliest time have no predecessors
        return np.unique(np.maximum(starts, later_times[0])) if len(later_times) else later_times

    def assign_periods(self) -> Integers:
        """Return each row's period. Period 0 has no earlier rows to be predicted from."""
        assert self.times is not None
        return np.searchsorted(self._compute_period_starts(self.times), self.times.array, "right")

    def select_scorable(self, indices: Integers) -> Integers:
        """Return the subset of `indices` whose rows have at least one other group or earlier period."""
        if self.groups and np.ptp(self.groups.array) == 0:
            return indices[:0]
        if self.times is None:
            return indices
        return indices[self.assign_periods()[indices] > 0]

    def sample(self, row_count: int, max_count: int) -> Integers:
        """Return the indices of at most `max_count` scorable rows out of `row_count`."""
        indices = self.select_scorable(np.arange(row_count, dtype=np.int64))
        return indices[sample_indices(len(indices), max_count)]

    def make_held_out(self, rows: Rows, indices: Integers) -> HeldOut:
        """Return the scorable training rows at `indices`, which must ascend, as held-out queries."""
        conditions = [make_group_condition(self.groups, indices)] if self.groups else []
        if self.times:
            starts = self._compute_period_starts(self.times)
            stops = starts[np.searchsorted(starts, self.times.array[indices], "right") - 1]
            conditions.append(make_time_condition(self.times, stops))
        return HeldOut(
            indices, rows if len(indices) == len(rows) else rows[indices], self.duplicates, tuple(conditions)
        )
