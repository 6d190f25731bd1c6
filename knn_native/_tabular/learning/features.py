"""The features of the learned distance.

- A number is placed by its rank, its value and its effect, so the scale stretches where the target changes fastest.
  It has an indicator too if it is often missing.
- A category has its effects on the target. It also has up to three arbitrary coordinates, since categories with equal
  effects may differ in their interactions.
- The additive model's estimates come last.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from knn_native._native.algebra import combine_rows
from knn_native._tabular.encoding import N_FOLDS, Encoding, Feature, make_missing_indicator
from knn_native._tabular.learning.additive import FULL_FIT, AdditiveModel
from knn_native._tabular.learning.terms import (
    MAX_SEGMENTS,
    Term,
    choose_knots,
    compute_moments,
    compute_scales,
    count_levels,
    locate_values,
    standardize_levels,
)
from knn_native._types import Floats

MAX_FEATURES = 96  # besides the estimates; the columns with the least effect are left to the additive model
MAX_FEATURES_WITH_COORDINATES = 48
MAX_EFFECT_FEATURES = 3  # for one column, if there are several outcomes
MIN_MISSING_VALUES = 5  # for a column to get a missing indicator
MIN_SPREAD = 1e-3  # so that a negligible effect is not magnified by standardising it
MIN_INITIAL_WEIGHT = 0.25  # a column with no main effect may still have interactions
COORDINATE_WEIGHT = 0.4
ESTIMATE_WEIGHT = 0.6  # relative to all the other features together
_TETRAHEDRON = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]], np.float64)


class Candidate(NamedTuple):
    feature: Feature  # standardised
    term_index: int
    relative_weight: float = 1.0
    outcome: int | None = None  # if the feature is the term's effect on one


def _make_lookup(term: Term, values: Floats, suffix: str) -> Feature:
    """Return a standardised feature that has `values` at the term's categories."""
    mean, variance = compute_moments(values, term.counts)
    feature = term.source.make_feature(values)
    return feature._replace(name=feature.name + suffix, offset=float(mean), spread=max(MIN_SPREAD, math.sqrt(variance)))


def _iterate_number_features(term: Term, effects: Floats, cells: Floats) -> Iterator[Feature]:
    """`effects` is indexed [knot, outcome]."""
    assert term.knots is not None
    source = term.source
    values = source.read_values(cells)
    knots = choose_knots(values, MAX_SEGMENTS)
    counts, (missing_count,) = np.split(count_levels(knots, values), [len(knots)])
    arc_lengths = np.append(0, np.sqrt(np.square(np.diff(effects, axis=0)).sum(axis=1)).cumsum())
    arc_lengths = combine_rows(arc_lengths[:, None], *locate_values(term.knots, knots))[:, 0]
    curve = 2 * standardize_levels(arc_lengths, counts)
    for scale in compute_scales(knots, counts):
        curve += standardize_levels(scale, counts)
    yield source.make_feature(np.append(standardize_levels(curve, counts), 0), knots)
    if min(missing_count, len(values) - missing_count) >= MIN_MISSING_VALUES and not source.period:
        yield make_missing_indicator(f"{source.name} (missing)", source.column)._replace(spread=0.5)


def _list_coordinates(term: Term) -> list[Feature]:
    """The four most frequent categories are equidistant, and any others are at random points between them."""
    level_count = np.count_nonzero(term.counts)
    points = np.vstack([_TETRAHEDRON, 2 * np.random.default_rng(0).random((level_count, 3)) - 1])
    coordinates = np.zeros((len(term.counts), 3))
    coordinates[np.argsort(-term.counts, kind="stable")[:level_count]] = points[:level_count]
    if level_count <= 2:
        return [_make_lookup(term, coordinates[:, 1], "")]
    return [_make_lookup(term, values, f" (code {axis})") for axis, values in enumerate(coordinates.T, 1)]


def _list_candidates(model: AdditiveModel, term_index: int, cells: Floats) -> list[Candidate]:
    term = model.terms[term_index]
    effects = model.effects[term_index][:, FULL_FIT]
    if term.knots is not None:
        return [Candidate(feature, term_index) for feature in _iterate_number_features(term, effects[:-1], cells)]
    if np.count_nonzero(term.counts) <= 2:
        return [Candidate(feature, term_index) for feature in _list_coordinates(term)]
    count = min(effects.shape[1], MAX_EFFECT_FEATURES)
    candidates = []
    for outcome in range(count):
        feature = _make_lookup(term, effects[:, outcome], f" ({outcome + 1})" if count > 1 else "")
        candidates.append(Candidate(feature, term_index, 1 / math.sqrt(count), outcome))
    return candidates


def make_sum(terms: Sequence[Feature], spread: float) -> list[Feature]:
    """Return features that encode the sum of `terms`, divided by `spread`, as one."""
    return [term._replace(spread=spread, is_addend=index > 0) for index, term in enumerate(terms)]


class FeatureSet(NamedTuple):
    """The features before weighting: the candidates, and then each outcome's estimate divided by `estimate_scale`."""

    candidates: Sequence[Candidate]
    estimate_scale: float
    initial_weights: Floats  # with a norm of 1

    @classmethod
    def create(cls, model: AdditiveModel, cells: Floats, estimates: Floats) -> Self:
        sizes = np.sqrt(model.compute_effect_variances())
        order = np.argsort(-sizes, kind="stable")[:MAX_FEATURES].tolist()
        candidates = [candidate for index in order for candidate in _list_candidates(model, index, cells)]
        del candidates[MAX_FEATURES:]
        for index in order:
            term = model.terms[index]
            has_capacity = len(candidates) + _TETRAHEDRON.shape[1] <= MAX_FEATURES_WITH_COORDINATES
            if has_capacity and term.knots is None and np.count_nonzero(term.counts) > 2:
                candidates += [Candidate(feature, index, COORDINATE_WEIGHT) for feature in _list_coordinates(term)]
        candidates.sort(key=lambda candidate: candidate.term_index)
        term_weights = MIN_INITIAL_WEIGHT + np.sqrt(sizes / (sizes.max() or 1))
        weights = np.array([term_weights[candidate.term_index] * candidate.relative_weight for candidate in candidates])
        weights /= math.sqrt(np.square(weights).sum())
        outcome_count = estimates.shape[2]
        weights = np.append(weights, np.full(outcome_count, ESTIMATE_WEIGHT / math.sqrt(outcome_count)))
        estimate_scale = max(MIN_SPREAD, math.sqrt(estimates[:, FULL_FIT].var(axis=0).mean()))
        return cls(candidates, estimate_scale, weights / math.sqrt(np.square(weights).sum()))

    def encode_folds(self, model: AdditiveModel, cells: Floats, estimates: Floats, n_jobs: int | None) -> Floats:
        """Return the features under the fit without each fold, indexed [fold, row, feature]."""
        features = np.empty((N_FOLDS, len(cells), len(self.initial_weights)))
        count = len(self.candidates)
        features[:, :, :count] = Encoding([candidate.feature for candidate in self.candidates]).apply(cells, n_jobs)
        features[:, :, count:] = estimates[:, :N_FOLDS].swapaxes(0, 1) / self.estimate_scale
        for index, (feature, term_index, _, outcome) in enumerate(self.candidates):
            if outcome is not None:
                codes = model.terms[term_index].source.read_values(cells)
                effects = model.effects[term_index][:, :N_FOLDS, outcome]
                features[:, :, index] = ((effects - feature.offset) / feature.spread)[codes].T
        return features

    def compute_estimate_scales(self, weights: Floats) -> Floats:
        """Return the factors that convert the last weighted features back to estimates."""
        return self.estimate_scale / weights[len(self.candidates) :]

    def list_weighted_features(self, model: AdditiveModel, weights: Floats) -> list[Feature]:
        features = [
            candidate.feature._replace(spread=candidate.feature.spread / weight)
            for candidate, weight in zip(self.candidates, weights.tolist(), strict=False)
        ]
        for outcome, scale in enumerate(self.compute_estimate_scales(weights).tolist()):
            features += make_sum(model.list_features(outcome, f"(estimate {outcome + 1})"), scale)
        return features

    def sum_squared_weights(self, weights: Floats, term_count: int) -> Floats:
        """Return the sum over each term's features."""
        term_indices = [candidate.term_index for candidate in self.candidates]
        return np.asarray(np.bincount(term_indices, np.square(weights[: len(term_indices)]), term_count), np.float64)
