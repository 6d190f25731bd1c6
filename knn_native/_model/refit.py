"""Decides when a model learns again, from what the writes since its last fit have changed.

A row is *learned* if the last fit or refit used it. Writes keep the order of the rows, so the learned ones come first.

The cost is amortised. Turnover and shrinkage need a constant fraction of the rows to be written. Novel values and
outliers in features are rate-limited by `recent_refit_count`. An outlier in the target is not, but each such refit
divides the target's sum of squares by a constant, so there are only logarithmically many.
"""

from typing import NamedTuple

import numpy as np

from knn_native._model.column_summary import ColumnSummary
from knn_native._types import Floats, Integers, Scale

MAX_SHRINKAGE = 4  # the factor by which removals may reduce the learned rows
SUSTAINED_REFIT_RATE = 16  # refits for each `row_count` rows written
# The fraction of novel rows that causes a refit starts here, and doubles with each recent refit.
MIN_NOVEL_FRACTION = 1 / 128
MAX_NOVEL_FRACTION = 1 / SUSTAINED_REFIT_RATE
# The fraction of a sum of squares that removed rows may have, beyond their fraction of the rows.
MAX_FEATURE_EXCESS = 1 / 2
MAX_TARGET_EXCESS = 1 / 4
# The limits on `recent_refit_count`, below which a single row can cause a refit.
CONSTANT_COLUMN_BURST = 4
FEATURE_OUTLIER_BURST = 16
MAX_EXACT_ERASURES = 1  # further refits round the order statistics that they store


class Drift(NamedTuple):
    """How the written rows differ from the learned ones. The columns are the features, and then the targets."""

    summary: ColumnSummary
    feature_count: int  # 0 if the features are not summarised
    novel_counts: Integers  # by column, the appended rows that have a novel value
    excess_squares: Floats  # by column, of the learned rows that were removed
    other_novel_count: int = 0  # appended rows with a new class, or a value in one sparse feature of weight 0

    def with_appended(self, values: Floats, other_novel_count: int) -> "Drift":
        is_novel = self.summary.find_novel_values(values)
        if not (other_novel_count or np.count_nonzero(is_novel)):
            return self
        return self._replace(
            novel_counts=self.novel_counts + is_novel.sum(axis=0),
            other_novel_count=self.other_novel_count + other_novel_count,
        )

    def with_removed(self, values: Floats) -> "Drift":
        return self._replace(excess_squares=self.excess_squares + self.summary.compute_excess_squares(values))


class RefitPolicy(NamedTuple):
    """What `fit` learned from the rows, and the state that decides when a write learns it again."""

    row_count: int  # at the last fit or refit
    scale: Scale | None
    learns_feature_weights: bool
    learns_k: bool
    removed_count: int = 0  # of the learned rows
    recent_refit_count: float = 0.0  # a leaky bucket: a refit adds 1, and writes drain it at `SUSTAINED_REFIT_RATE`
    erasure_count: int = 0  # the refits, since `fit`, that only erased a stored value
    drift: Drift | None = None  # created by the first write, so that `fit` does not pay for it

    @property
    def learned_count(self) -> int:
        """The number of learned rows that are still active."""
        return self.row_count - self.removed_count

    @property
    def learns_from_targets(self) -> bool:
        return self.learns_feature_weights or self.learns_k

    @property
    def rounds_statistics(self) -> bool:
        """Whether a refit must store no row's exact value. A sliding window would remove a minimum at every step."""
        return self.erasure_count > MAX_EXACT_ERASURES

    @property
    def max_novel_count(self) -> float:
        """The number of appended rows with a novel value in one column that causes a refit."""
        return min(MIN_NOVEL_FRACTION * (1 << int(self.recent_refit_count)), MAX_NOVEL_FRACTION) * self.row_count

    def with_counts(self, written_count: int, removed_count: int) -> "RefitPolicy":
        """Record a write of `written_count` rows, which removed `removed_count` learned ones."""
        drained = SUSTAINED_REFIT_RATE * written_count / self.row_count
        return self._replace(
            removed_count=self.removed_count + removed_count,
            recent_refit_count=max(0.0, self.recent_refit_count - drained),
        )

    def with_erasure(self) -> "RefitPolicy":
        return self._replace(erasure_count=self.erasure_count + 1)

    def with_refit(self, row_count: int) -> "RefitPolicy":
        """Return the state after a refit on `row_count` rows."""
        recent_refit_count = min(self.recent_refit_count, FEATURE_OUTLIER_BURST) + 1.0
        return self._replace(row_count=row_count, removed_count=0, recent_refit_count=recent_refit_count, drift=None)

    def has_turned_over(self, active_count: int) -> bool:
        """Return whether at most half of the `active_count` rows are learned, or few of the learned rows remain."""
        learned_count = self.learned_count
        return active_count >= 2 * learned_count or MAX_SHRINKAGE * learned_count <= self.row_count

    def needs_refit(self, active_count: int) -> bool:
        if self.has_turned_over(active_count):
            return True
        drift = self.drift
        return drift is not None and (self._has_novel_rows(drift) or self._has_removed_outliers(drift))

    def _has_novel_rows(self, drift: Drift) -> bool:
        max_count = self.max_novel_count
        if drift.other_novel_count >= max_count:
            return True
        if not np.count_nonzero(drift.novel_counts):
            return False
        if self.recent_refit_count < CONSTANT_COLUMN_BURST:
            is_constant = drift.summary.low >= drift.summary.high
            if np.count_nonzero(drift.novel_counts[: drift.feature_count][is_constant[: drift.feature_count]]):
                return True
        return bool(np.count_nonzero(drift.novel_counts >= max_count))

    def _has_removed_outliers(self, drift: Drift) -> bool:
        if not self.removed_count:
            return False
        if np.count_nonzero(drift.excess_squares[drift.feature_count :] >= MAX_TARGET_EXCESS * self.row_count):
            return True
        if self.recent_refit_count >= FEATURE_OUTLIER_BURST:
            return False
        feature_squares = drift.excess_squares[: drift.feature_count]
        return bool(np.count_nonzero(feature_squares >= MAX_FEATURE_EXCESS * self.row_count))
