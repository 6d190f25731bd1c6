"""What kriging's own variance omits: values that are missing, unseen, rare or beyond the training range."""

import math
from collections.abc import Sequence

import numpy as np

from knn_native._native import FeatureKind
from knn_native._tabular.encoding import Encoding, Feature
from knn_native._tabular.learning.additive import FULL_FIT, AdditiveModel
from knn_native._tabular.learning.features import make_sum
from knn_native._tabular.learning.problem import LearningProblem
from knn_native._tabular.learning.terms import Term
from knn_native._types import Array, Floats

PRIOR_MISSING_ROWS = 5  # how many rows' worth of evidence a term's variance has against its missing rows' errors
MIN_TREND_CORRELATION = 0.7
# A linear effect changes over its range by about sqrt(12) standard deviations. A flat curve misses all of that change,
# and an extrapolated one is taken to miss half.
FLAT_SLOPE_ERROR = 12.0
TREND_SLOPE_ERROR = 3.0
DRIFT_RATE = 3.0
# The distances beyond a column's range, as multiples of that range, at which the curves have further knots.
EXCESSES = np.array([1 / 32, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 16, 64])


def _compute_ranks(values: Array) -> Floats:
    """Return centred ranks with a norm of 1, or zeros if all `values` are equal."""
    ordered = np.sort(values)
    ranks = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right") - float(len(values))
    return np.asarray(ranks / (math.sqrt(np.square(ranks).sum()) or 1))


def find_trending_terms(problem: LearningProblem) -> list[bool]:
    """Return whether each term is a number that rises or falls with `times`, and so will leave its range."""
    times = problem.sample.constraints.times

    def is_trending(term: Term) -> bool:
        if times is None or term.knots is None or term.source.period:
            return False
        values = term.source.read_values(problem.sample.cells)
        is_present = ~np.isnan(values)
        correlation = (_compute_ranks(values[is_present]) * _compute_ranks(times.array[is_present])).sum()
        return bool(abs(correlation) >= MIN_TREND_CORRELATION)

    return list(map(is_trending, problem.terms))


def _extend_knots(knots: Floats) -> Floats:
    offsets = (knots[-1] - knots[0]) * EXCESSES
    return np.concatenate([knots[0] - offsets[::-1], knots, knots[-1] + offsets])


def extend_trend(features: Sequence[Feature], model: AdditiveModel, is_trending: Sequence[bool]) -> list[Feature]:
    """Continue each trending term's curve at its mean slope in `model`. Other curves are constant beyond their knots.

    The trend's own slope would be too flat, since it leaves slow changes to kriging, which cannot extrapolate.
    """
    extended = list(features)
    for index, feature in enumerate(features):
        if is_trending[index]:
            assert feature.knots is not None and feature.values is not None
            values = feature.values
            effects = model.effects[index][:-1, FULL_FIT, 0]
            changes = (effects[-1] - effects[0]) * EXCESSES
            values = np.concatenate([values[0] - changes[::-1], values, values[-1] + changes])
            extended[index] = feature._replace(knots=_extend_knots(feature.knots), values=values)
    return extended


def _estimate_missing_variance(term: Term, cells: Floats, squared_errors: Floats, variance: float) -> float:
    """A missing value hides the term's whole effect, unless the training rows show that it is informative."""
    is_missing = np.isnan(cells[:, term.source.column])
    missing_count = np.count_nonzero(is_missing)
    if missing_count in (0, len(cells)):
        return variance
    excess = np.clip(squared_errors[is_missing].mean() - squared_errors[~is_missing].mean(), 0, variance)
    return float((PRIOR_MISSING_ROWS * variance + missing_count * excess) / (PRIOR_MISSING_ROWS + missing_count))


def _make_range_feature(term: Term, slope_variance: float, walk_variance: float, missing_variance: float) -> Feature:
    """Beyond the term's range, the variance from its slope grows quadratically, and a random walk's linearly."""
    assert term.knots is not None
    beyond = EXCESSES * (slope_variance * EXCESSES + walk_variance)
    values = np.concatenate([beyond[::-1], [0, 0], beyond, [missing_variance]])
    return term.source.make_feature(values, _extend_knots(term.knots[[0, -1]]))


def make_uncertainty(
    problem: LearningProblem,
    model: AdditiveModel,
    variances: Floats,
    errors: Floats,
    is_trending: Sequence[bool],
    sill: float,
) -> Encoding:
    """Return an encoding of two variances, as multiples of the `sill`.

    The first is from values that the training rows lack. The second is from rare categories and from drift over time,
    which the calibration rows have too.

    `variances` has that of each term's effect, and `errors` the additive model's held-out errors.
    """
    squared_errors = errors * errors
    noise = float(squared_errors.mean())
    features = []
    calibrated_features = []
    for term, effects, variance, is_trend in zip(
        model.terms, model.effects, variances.tolist(), is_trending, strict=True
    ):
        missing_variance = _estimate_missing_variance(term, problem.sample.cells, squared_errors, variance)
        if term.knots is None:
            seen_effects = effects[term.counts > 0, FULL_FIT, 0]
            unseen_variance = max(variance, float(np.square(seen_effects).mean()))
            # A lookup gives 0 for an unseen category, so the offset supplies its variance.
            values = np.append(np.zeros(len(term.counts) - 1), missing_variance) - unseen_variance
            features.append(term.source.make_feature(values)._replace(offset=-unseen_variance))
            values = unseen_variance * noise / (noise + term.counts * unseen_variance + 1e-300)
            calibrated_features.append(term.source.make_feature(np.append(values[:-1], 0)))
            continue
        if is_trend or term.source.period:
            features.append(term.source.make_feature(np.array([0, missing_variance]), np.zeros(1)))
        else:
            features.append(
                _make_range_feature(term, FLAT_SLOPE_ERROR * variance, DRIFT_RATE * variance, missing_variance)
            )
        if is_trend:
            calibrated_features.append(_make_range_feature(term, TREND_SLOPE_ERROR * variance, DRIFT_RATE * noise, 0.0))
    zero = Feature("(zero)", 0, FeatureKind.INDICATOR, fill_value=0.0)
    return Encoding(make_sum(features, sill) + make_sum(calibrated_features or [zero], sill))
