"""Measures a learned model's errors by learning it again without some rows, so that nothing learned has seen them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from knn_native._tabular.encoding import N_FOLDS
from knn_native._tabular.learning.sample import TableSample
from knn_native._tabular.validation import ValidationResults
from knn_native._tuning.constraints import sample_indices
from knn_native._types import Booleans, Floats

MIN_SCORED_ROWS = 2000  # no further fold is refitted once this many rows are scored
MAX_FOLD_ROWS = 4000
MAX_PERIOD_ROWS = 2000


class FoldResults(NamedTuple):
    losses: dict[int, Floats]  # of each row, by k
    scores: Floats


def _iterate_splits(sample: TableSample) -> Iterator[tuple[Booleans, Booleans]]:
    """Yield masks of the training and test rows. With times, each period is predicted from the earlier rows."""
    constraints = sample.constraints
    folds = sample.assign_folds()
    if constraints.times is None:
        yield from ((folds != fold, folds == fold) for fold in range(N_FOLDS))
        return
    periods = constraints.assign_periods()
    for period in range(1, int(periods.max()) + 1):
        is_training = periods < period
        is_test = periods == period
        if constraints.groups:
            is_test &= folds == period % N_FOLDS
            is_training &= folds != period % N_FOLDS
        yield is_training, is_test


def validate_in_folds(
    sample: TableSample, score_fold: Callable[[TableSample, TableSample], FoldResults]
) -> ValidationResults:
    """`score_fold` learns from its first sample, and scores the second."""
    has_times = sample.constraints.times is not None
    folds = []
    weights = []
    for is_training, is_test in _iterate_splits(sample):
        if not (is_training.any() and is_test.any()):
            continue
        test_indices = np.flatnonzero(is_test)
        test = sample.take(
            test_indices[sample_indices(len(test_indices), MAX_PERIOD_ROWS if has_times else MAX_FOLD_ROWS)]
        )
        folds.append(score_fold(sample.take(np.flatnonzero(is_training)), test))
        weights.append(test.weights)
        if not has_times and sum(map(len, weights)) >= MIN_SCORED_ROWS:
            break
    if not folds:
        return ValidationResults({}, np.empty(0))
    fractions = np.concatenate(weights)
    fractions /= fractions.sum()
    errors = {k: float((np.concatenate([fold.losses[k] for fold in folds]) * fractions).sum()) for k in folds[0].losses}
    scores = np.concatenate([fold.scores for fold in folds])
    if has_times:  # a period's errors mostly share one sign, which says little about the next period's
        scores = np.append(scores, -scores)
    return ValidationResults(errors, np.sort(scores))
