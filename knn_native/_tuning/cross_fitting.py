"""Relearns feature weights without each fold of a small table, so that no row is scored under weights fitted to it.

A fold's rows are still predicted from all the other rows, as in leave-one-out. Only the weights differ between folds.
"""

from collections.abc import Iterator

import numpy as np

from knn_native._aggregate.rule import NeighborRule
from knn_native._metrics.space import Space
from knn_native._tuning.constraints import ValidationConstraints
from knn_native._tuning.descent import build_weighted_set
from knn_native._tuning.feature_weights import Sample, learn_weights
from knn_native._tuning.leave_one_out import Fold
from knn_native._types import Booleans, Integers

FOLD_COUNT = 5
GROUP_FOLDS_PER_PERIOD = 3
# With more distinct rows than either limit, the weights overfit too little to justify relearning them.
MAX_ROWS = 2000
MAX_ROWS_PER_FEATURE = 20


def _assign_folds(group_ids: Integers, fold_count: int) -> Integers:
    """Return a random fold index for each row, which is equal for equal `group_ids`."""
    _, first_indices, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
    # Numbering groups by first occurrence makes the folds independent of the ids, which removals and loading change.
    group_ranks = np.sort(first_indices).searchsorted(first_indices)
    fold_indices = np.random.default_rng(0).permutation(len(first_indices)) % fold_count
    return np.asarray(fold_indices[group_ranks][group_indices], np.int64)


def iterate_splits(row_count: int, constraints: ValidationConstraints) -> Iterator[tuple[Booleans, Booleans]]:
    """Yield masks of the rows to score and the rows to learn from. Each scorable row is scored exactly once."""
    duplicates = np.arange(row_count, dtype=np.int64) if constraints.duplicates is None else constraints.duplicates
    group_ids = constraints.groups.array if constraints.groups else duplicates
    if constraints.times:
        periods = constraints.assign_periods()
        period_splits = [(periods == period, periods < period) for period in range(1, int(periods.max()) + 1)]
        fold_count = GROUP_FOLDS_PER_PERIOD if constraints.groups else 1
    else:
        period_splits = [(np.ones(row_count, bool), np.ones(row_count, bool))]
        fold_count = FOLD_COUNT
    fold_indices = _assign_folds(group_ids, fold_count)
    for is_in_period, is_available in period_splits:
        for fold_index in range(fold_count):
            is_scored = is_in_period & (fold_indices == fold_index)
            is_related = np.isin(group_ids, group_ids[is_scored]) | np.isin(duplicates, duplicates[is_scored])
            if is_scored.any():
                yield is_scored, is_available & ~is_related


def fit_folds(space: Space, sample: Sample, rule: NeighborRule) -> list[Fold]:
    """Return the folds of `sample`, or an empty list if it is large. `space` has the weights learned from `sample`."""
    row_count, feature_count = sample.rows.shape
    duplicates = sample.constraints.duplicates
    distinct_count = row_count if duplicates is None else len(np.unique(duplicates))
    if distinct_count > min(MAX_ROWS, MAX_ROWS_PER_FEATURE * feature_count):
        return []
    unweighted_space = space.with_weights(None)
    folds = []
    for is_scored, is_learned in iterate_splits(row_count, sample.constraints):
        weights = None
        if np.count_nonzero(is_learned) > 1:
            fold_sample = sample.take(np.flatnonzero(is_learned)).drop_duplicates()
            weights = learn_weights(unweighted_space, fold_sample.subsample_for_search(), rule)
        folds.append(Fold(is_scored, build_weighted_set(space, sample.rows, weights, rule.k, rule.n_jobs)))
    return folds
