"""The set of rows removed from an index.

A removed row keeps its index and is excluded by the row filter, until enough are removed to rebuild the model. So a
row's internal *index* counts removed rows too. Users see its *position* among the active rows.
"""

import numpy as np

from knn_native import _native
from knn_native._types import Array, Booleans, Integers


class RemovedRows:
    """An immutable bitset with one bit per row, which is cheap to copy."""

    def __init__(self, words: Array, count: int) -> None:
        self.words = words
        self.count = count
        self._prefix_counts: Integers | None = None  # computed on first use

    @staticmethod
    def create(previous: "RemovedRows | None", indices: Integers, n_rows: int) -> "RemovedRows":
        """Return `previous` with `indices` added, which must be distinct and not yet removed."""
        words = _native.kernels.mark_removed(previous.words if previous else None, indices, n_rows)
        return RemovedRows(words, len(indices) + (previous.count if previous else 0))

    def are_active(self, indices: Integers) -> Booleans:
        return _native.kernels.are_active(self.words, indices)

    def get_active_indices(self, start: int, stop: int) -> Integers:
        """Return the indices of the active rows in [start, stop)."""
        indices = np.arange(start, stop, dtype=np.int64)
        return indices[self.are_active(indices)]

    def expand_mask(self, active_mask: Booleans, row_count: int) -> Booleans:
        """Convert a mask of the active rows to a mask of all `row_count` rows."""
        return _native.kernels.expand_mask(self.words, active_mask, row_count)

    def to_positions(self, indices: Integers) -> Integers:
        if self._prefix_counts is None:
            self._prefix_counts = _native.kernels.count_removed_before(self.words)
        return _native.kernels.to_active_positions(self.words, self._prefix_counts, indices)
