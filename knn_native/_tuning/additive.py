"""An additive model of the targets, which estimates each column's effect while controlling for the other columns.

A column is discretised into levels: its categories, or bins of its numbers. Each level has an effect, and a row's
estimate is the sum of its levels' effects. The effects are fitted by backfitting and shrunk toward 0 by empirical
Bayes, so that a level with few rows, or an uninformative column, has a small effect.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knn_native._aggregate.targets import Targets
from knn_native._types import Array, Floats, Integers

ROUNDS = 8
MAX_BACKFITTED_COLUMNS = 256  # a wider table gets one round
DAMPING = 0.5  # splits an effect between correlated columns, instead of giving it all to the first
MIN_SIGNAL = 0.002  # the minimum prior variance of a column's effects, as a fraction of the residual variance
MAX_OUTCOMES = 8


class Levels(NamedTuple):
    codes: Integers  # of each row
    size: int


def encode_outcomes(targets: Targets) -> Floats:
    """Return one row per outcome: the first outputs, or the most frequent classes. Total variance is 1 or 0."""
    values = targets.values.reshape(len(targets.values), -1).T
    if targets.n_classes:
        counts = np.bincount(values[0])
        common_classes = np.argsort(-counts, kind="stable")[: 1 if np.count_nonzero(counts) <= 2 else MAX_OUTCOMES]
        values = values[0] == common_classes[:, None]
    outcomes = values[:MAX_OUTCOMES].astype(np.float64, order="C")
    outcomes -= outcomes.mean(axis=1, keepdims=True)
    outcomes /= np.abs(outcomes).max() or 1
    return outcomes / (np.sqrt(outcomes.var(axis=1).sum()) or 1)


def bin_values(values: Array) -> Levels:
    """Return equal-frequency bins of `values`, with an extra last bin for NaN."""
    is_missing = np.isnan(values)
    sorted_values = np.sort(values[~is_missing])
    n_bins = next(count for count in range(4, 33) if count == 32 or (count + 1) ** 3 > len(values))
    # Start with every distinct value except the maximum.
    upper_edges = sorted_values[np.flatnonzero(sorted_values[1:] != sorted_values[:-1])]
    if len(upper_edges) >= n_bins:
        upper_edges = np.unique(
            np.minimum(sorted_values[np.arange(1, n_bins) * len(sorted_values) // n_bins], upper_edges[-1])
        )
    return Levels(np.where(is_missing, len(upper_edges) + 1, upper_edges.searchsorted(values)), len(upper_edges) + 2)


def _shrink_means(counts: Floats, means: Floats, within_variance: Floats) -> Floats:
    """Return the level means, centred and shrunk. `within_variance` is the within-level sum of squares."""
    n_rows = np.maximum(counts.sum(axis=-1, keepdims=True), 1)
    n_levels = np.count_nonzero(counts, -1, keepdims=True)
    deviations = means - (counts * means).sum(axis=-1, keepdims=True) / n_rows
    between_sum_of_squares = (counts * deviations * deviations).sum(axis=-1, keepdims=True)
    # The one-way analysis of variance estimates the variance of the noise, and that of the true effects.
    noise = within_variance / np.maximum(n_rows - n_levels, 1)
    effective_size = np.maximum(n_rows - (counts * counts).sum(axis=-1, keepdims=True) / n_rows, 1)
    signal = counts * np.maximum(
        (between_sum_of_squares - (n_levels - 1) * noise) / effective_size,
        MIN_SIGNAL * (within_variance + between_sum_of_squares) / n_rows,
    )
    return deviations * signal / (signal + noise + 1e-300)  # type: ignore[no-any-return]


def fit_effects(
    columns: Sequence[Levels], outcomes: Floats, subsets: Sequence[Integers], n_columns: int = 0
) -> list[Floats]:
    """Return each column's effects, indexed [outcome, subset, level]. Each subset of the rows is fitted separately.

    `n_columns` is the table's total column count, if `columns` is only a block of it.
    """
    n_outcomes = len(outcomes)
    n_fits = len(subsets)
    rows = np.concatenate(subsets)
    fit_indices = np.repeat(np.arange(n_fits), list(map(len, subsets)))
    parts = [outcomes[:, subset] for subset in subsets]
    parts = [part - part.sum(axis=1, keepdims=True) / max(1, part.shape[1]) for part in parts]
    residuals = np.hstack(parts)
    squares = np.stack([np.square(part).sum(axis=1) for part in parts], 1)[..., None]
    keys = [column.codes[rows] + column.size * fit_indices for column in columns]
    counts = [
        np.bincount(column_keys, minlength=n_fits * column.size).reshape(n_fits, -1).astype(np.float64)
        for column_keys, column in zip(keys, columns, strict=True)
    ]
    effects = [np.zeros((n_outcomes, *level_counts.shape)) for level_counts in counts]
    for _ in range(ROUNDS if max(n_columns, len(columns)) <= MAX_BACKFITTED_COLUMNS else 1):
        for column_keys, level_counts, effect in zip(keys, counts, effects, strict=True):
            sums = np.array([np.bincount(column_keys, residual, level_counts.size) for residual in residuals])
            sums = sums.reshape(effect.shape)
            means = sums / np.maximum(level_counts, 1)
            within_variance = np.maximum(squares - (sums * means).sum(axis=-1, keepdims=True), 0)
            step = DAMPING * (_shrink_means(level_counts, effect + means, within_variance) - effect)
            effect += step
            squares += (step * (level_counts * step - 2 * sums)).sum(axis=-1, keepdims=True)
            residuals -= step.reshape(n_outcomes, -1).take(column_keys, axis=1)
    return effects


def compute_effect_sizes(effects: Floats, codes: Integers) -> Floats:
    """Return, for each outcome, the standard deviation of one fit's `effects` over the rows with `codes`."""
    frequencies = np.bincount(codes, minlength=effects.shape[1]) / len(codes)
    deviations = effects - (frequencies * effects).sum(axis=1, keepdims=True)
    return np.sqrt((frequencies * deviations * deviations).sum(axis=1))  # type: ignore[no-any-return]


def compute_total_effect_size(effects: Floats, codes: Integers) -> float:
    """Return the root sum of squares of `compute_effect_sizes` over the outcomes."""
    return math.sqrt(np.square(compute_effect_sizes(effects, codes)).sum())


def compute_importances(columns: Array, outcomes: Floats, n_columns: int) -> Floats:
    """Return the effect size of each numeric column, in standard deviations of the outcomes."""
    levels = [bin_values(column) for column in columns.T]
    effects = fit_effects(levels, outcomes, [np.arange(len(columns), dtype=np.int64)], n_columns)
    pairs = zip(effects, levels, strict=True)
    return np.array([compute_total_effect_size(effect[:, 0], column.codes) for effect, column in pairs])
