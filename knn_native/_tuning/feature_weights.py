"""Learns feature weights: initialises them from an additive model, optimises them, and validates on held-out rows."""

import math
from typing import NamedTuple

import numpy as np

from knn_native._aggregate.multipliers import RowMultipliers
from knn_native._aggregate.rule import NeighborRule
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.weights import normalize_weights
from knn_native._metrics.scaling import learn_scaling
from knn_native._metrics.space import Space
from knn_native._sparse import Rows, as_dense, iterate_column_blocks, take_columns
from knn_native._tuning import additive
from knn_native._tuning.constraints import ValidationConstraints
from knn_native._tuning.descent import WeightDescent, build_weighted_set
from knn_native._tuning.leave_one_out import (
    MAX_SCORED_ROWS,
    compute_losses_by_k,
    compute_mean_losses,
    list_candidate_ks,
)
from knn_native._types import Floats, Integers
from knn_native._utils.append_buffer import AppendBuffer

MIN_ROWS = 40
# Limits on the rows that gradient descent indexes.
SEARCH_VALUES = 2_000_000
MIN_SEARCH_ROWS = 2000
MAX_SEARCH_ROWS = 30_000
MAX_LEARNED_FEATURES = 256  # less important features keep their initial weights
MIN_INITIAL_WEIGHT = 0.15  # a feature with no main effect may still have interactions
VALIDATION_ROWS = 4000
MIN_Z_SCORE = 0.5


class Sample(NamedTuple):
    """Training rows to learn from."""

    rows: Rows
    targets: Targets
    constraints: ValidationConstraints

    def take(self, indices: Integers) -> "Sample":
        return Sample(self.rows[indices], self.targets.take(indices), self.constraints.take(indices))

    def drop_duplicates(self) -> "Sample":
        duplicates = self.constraints.duplicates
        if duplicates is None:
            return self
        distinct_indices = np.sort(np.unique(duplicates, return_index=True)[1]).astype(np.int64)
        weights = self.constraints.weights
        if weights is not None:  # the row that is kept gets the mean weight of its duplicates
            weights = np.bincount(duplicates, weights)[duplicates] / np.bincount(duplicates)[duplicates]
        constraints = self.constraints._replace(duplicates=None, weights=weights)
        return self._replace(constraints=constraints).take(distinct_indices)

    def subsample(self, max_rows: int) -> "Sample":
        return self.take(np.random.default_rng(0).permutation(len(self.rows))[:max_rows].astype(np.int64))

    def subsample_for_search(self) -> "Sample":
        max_rows = min(MAX_SEARCH_ROWS, max(MIN_SEARCH_ROWS, SEARCH_VALUES // self.rows.shape[1]))
        return self.subsample(max_rows)


def compute_initial_weights(importances: Floats) -> Floats:
    """Return the initial weights of standardised features."""
    return MIN_INITIAL_WEIGHT + importances / (importances.max() or 1)


def _resample_by_weight(row_weights: Floats) -> Integers:
    """Return a systematic sample of row indices, in proportion to `row_weights`. Equal weights give each row once.

    Its size is Kish's effective sample size, so that the additive model does not take repeated rows for more evidence.
    """
    relative_weights = row_weights / row_weights.max()
    cumulative_weights = relative_weights.cumsum()
    total = float(cumulative_weights[-1])
    effective_size = round(total * total / float(np.square(relative_weights).sum()))
    sample_size = max(effective_size, min(MIN_ROWS, len(row_weights)))
    positions = (np.arange(sample_size) + 0.5) * (total / sample_size)
    return np.asarray(cumulative_weights.searchsorted(positions), np.int64)


def _initialize_weights(space: Space, sample: Sample) -> tuple[Floats, Floats]:
    """Return each feature's initial weight and importance. Both are 0 for a constant feature."""
    deviations = np.zeros(space.n_features)
    importances = np.zeros(space.n_features)
    n_nonzero = 0
    row_weights = sample.constraints.weights
    resampled_indices = None if row_weights is None else _resample_by_weight(row_weights)
    targets = sample.targets if resampled_indices is None else sample.targets.take(resampled_indices)
    outcomes = additive.encode_outcomes(targets)
    for columns, block in iterate_column_blocks(sample.rows):
        n_nonzero += int(np.count_nonzero(block))
        spread = learn_scaling("standard", block).spread
        is_varying = np.isfinite(spread) & (spread > 0)
        if is_varying.any():
            deviations[columns[is_varying]] = spread[is_varying]
            values = block if resampled_indices is None else block[resampled_indices]
            importances[columns[is_varying]] = additive.compute_importances(
                values[:, is_varying], outcomes, space.n_features
            )
    deviations /= space.scaling.spread if space.scaling else 1
    is_varying = deviations > 0
    weights = compute_initial_weights(importances) * is_varying
    # Standardising a mostly zero table, such as word counts, would favour its rarest columns.
    if is_varying.any() and 8 * n_nonzero > len(sample.rows) * np.count_nonzero(is_varying):
        weights[is_varying] *= deviations[is_varying].min() / deviations[is_varying]
    return weights, importances


def optimize_weights(
    space: Space,
    sample: Sample,
    rule: NeighborRule,
    initial_weights: Floats,
    importances: Floats,
) -> Floats:
    """Return weights optimised from `initial_weights`. An initial weight of 0 stays 0."""
    priority_order = np.lexsort((-importances, initial_weights == 0))
    learned_features = np.sort(priority_order[: min(MAX_LEARNED_FEATURES, np.count_nonzero(initial_weights))])
    columns = as_dense(take_columns(sample.rows, learned_features)).T.astype(np.float64, order="C")
    if space.scaling:
        columns -= space.scaling.offset[learned_features, None]
        columns /= space.scaling.spread[learned_features, None]
    columns *= initial_weights[learned_features, None]
    columns = np.nan_to_num(columns - np.nanmean(columns, axis=1, keepdims=True))
    descent = WeightDescent(space, sample.rows, sample.targets, rule, sample.constraints)
    if (
        len(learned_features) < 2
        or len(sample.rows) < MIN_ROWS // 2
        or not len(descent.scorable_indices)
        or not columns.any()
    ):
        return initial_weights / float(initial_weights.max())
    return descent.run(initial_weights, learned_features, columns / np.abs(columns).max())


def learn_weights(space: Space, sample: Sample, rule: NeighborRule) -> Floats | None:
    """Return weights without validating them, or None if every feature is constant."""
    initial_weights, importances = _initialize_weights(space, sample)
    return optimize_weights(space, sample, rule, initial_weights, importances) if initial_weights.any() else None


def _improves_validation(
    space: Space, sample: Sample, validation_indices: Integers, weights: Floats, rule: NeighborRule, tunes_k: bool
) -> bool:
    """Return whether `weights` significantly reduce the loss on the rows at `validation_indices`."""
    rows = sample.rows
    ks = list_candidate_ks(len(rows), None, rule.aggregate) if tunes_k else [min(rule.k, len(rows) - 1)]
    validation_indices = sample.constraints.select_scorable(validation_indices)
    if not len(validation_indices):
        return False
    row_weights = sample.constraints.weights
    rule = rule._replace(multipliers=None if row_weights is None else RowMultipliers(AppendBuffer(row_weights)))
    loss_weights = sample.constraints.take_weights(validation_indices)

    def compute_losses_at_best_k(weights: Floats | None) -> Floats:
        training_set = build_weighted_set(space, rows, weights, ks[-1], rule.n_jobs)
        losses = compute_losses_by_k(
            training_set, sample.targets, sample.constraints.make_held_out(rows, validation_indices), ks, rule
        )
        return losses[:, compute_mean_losses(losses, loss_weights).argmin()]

    gains = compute_losses_at_best_k(None) - compute_losses_at_best_k(weights)
    if loss_weights is not None:
        gains *= normalize_weights(loss_weights)
    gains = gains[~np.isnan(gains)]
    if len(gains) < 2:
        return False
    gains /= np.abs(gains).max() or 1
    return bool(gains.mean() > MIN_Z_SCORE * gains.std(ddof=1) / math.sqrt(len(gains)))


def learn_feature_weights(space: Space, full_sample: Sample, rule: NeighborRule, tunes_k: bool) -> Space:
    """Return `space` with learned weights, or unchanged if they do not improve validation."""
    sample = full_sample.drop_duplicates()
    n_samples, n_features = sample.rows.shape
    if n_samples < MIN_ROWS or n_features == 1:
        return space
    # On shuffled rows, ties="first" approximates ties="all" at a far lower cost.
    rule = rule._replace(k=max(1, rule.k * n_samples // len(full_sample.rows)), all_ties=False)
    max_rows = min(MAX_SCORED_ROWS, max(MIN_SEARCH_ROWS + VALIDATION_ROWS, 5 * SEARCH_VALUES // n_features))
    sample = sample.subsample(max_rows)
    validation_indices, training_indices = np.split(
        np.arange(len(sample.rows), dtype=np.int64), [min(VALIDATION_ROWS, len(sample.rows) // 3)]
    )
    weights = learn_weights(space, sample.take(training_indices).subsample_for_search(), rule)
    if weights is None or not _improves_validation(space, sample, validation_indices, weights, rule, tunes_k):
        return space
    if len(training_indices) < 2 * VALIDATION_ROWS:  # refit a small table with its validation rows included
        search_sample = sample.subsample_for_search()
        if len(training_indices) < len(search_sample.rows):
            weights = learn_weights(space, search_sample, rule)
    return space.with_weights(weights)
