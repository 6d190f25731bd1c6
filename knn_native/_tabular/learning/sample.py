"""The rows that a model is learned from, and their folds."""

import math
from typing import NamedTuple

import numpy as np

from knn_native._metrics.registry import Metric
from knn_native._metrics.space import Space
from knn_native._tabular.encoding import N_FOLDS
from knn_native._tuning.constraints import ValidationConstraints
from knn_native._tuning.duplicates import find_duplicates
from knn_native._types import Array, Floats, Integers

MAX_FOLD_FRACTION = 0.8  # of the rows


class TableSample(NamedTuple):
    cells: Floats
    targets: Array  # numbers, or class codes
    weights: Floats  # with a mean of about 1
    constraints: ValidationConstraints

    @property
    def has_dependent_rows(self) -> bool:
        return bool(self.constraints.groups or self.constraints.times)

    def take(self, indices: Integers) -> "TableSample":
        return TableSample(
            self.cells[indices], self.targets[indices], self.weights[indices], self.constraints.take(indices)
        )

    def subsample(self, max_rows: int) -> "TableSample":
        """Return up to `max_rows` rows in random order."""
        return self.take(np.random.default_rng(0).permutation(len(self.cells))[:max_rows].astype(np.int64))

    def drop_duplicates(self) -> "TableSample":
        duplicates = self.constraints.duplicates
        if duplicates is None:
            return self
        distinct_indices = np.sort(np.unique(duplicates, return_index=True)[1]).astype(np.int64)
        return self._replace(constraints=self.constraints._replace(duplicates=None)).take(distinct_indices)

    def assign_folds(self) -> Integers:
        """Return each row's fold, from 0. A group, a time period or duplicates share one, so no target leaks."""
        constraints = self.constraints
        row_count = len(self.cells)
        if constraints.groups is None and constraints.times is not None:
            times = constraints.times.array
            return np.sort(times).searchsorted(times) * N_FOLDS // row_count
        keys = constraints.groups.array if constraints.groups else constraints.duplicates
        keys = np.arange(row_count) if keys is None else np.unique(keys, return_inverse=True)[1]
        return (np.random.default_rng(0).permutation(int(keys.max()) + 1) % N_FOLDS)[keys].astype(np.int64)

    def assign_learning_folds(self) -> Integers:
        """Return `assign_folds`, or random folds if one group or time has most of the rows.

        The fit without such a fold has too few rows, so its errors would be mistaken for the noise of the targets.
        """
        folds = self.assign_folds()
        if np.bincount(folds).max() <= MAX_FOLD_FRACTION * len(folds):
            return folds
        return self._replace(constraints=self.constraints._replace(groups=None, times=None)).assign_folds()


def find_duplicate_cells(cells: Floats, targets: Array) -> Integers | None:
    """Run `find_duplicates` with missing values treated as equal, ignoring unique integer id columns."""
    sorted_head = np.sort(cells[:1000], axis=0)
    is_integer = (sorted_head % 1 == 0).all(axis=0)
    is_unique = (sorted_head[1:] > sorted_head[:-1]).all(axis=0)
    candidate_columns = np.flatnonzero(is_integer & is_unique).tolist()
    id_columns = [index for index in candidate_columns if len(np.unique(cells[:, index])) == len(cells)]
    cells = np.delete(cells, id_columns, axis=1) if 0 < len(id_columns) < cells.shape[1] else cells
    return find_duplicates(
        Space(cells.shape[1], Metric("euclidean")), np.where(np.isnan(cells), math.inf, cells), targets
    )
