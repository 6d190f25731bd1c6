"""Fits an additive model to all the rows of a sample, and again without each fold.

A row is scored by the fit that excludes its fold, so that nothing learned later sees the row's own target.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from knn_native._native.algebra import combine_rows, compute_gram, multiply_matrices
from knn_native._tabular.encoding import N_FOLDS, Feature
from knn_native._tabular.learning.ridge import Ridge, compute_squared_error
from knn_native._tabular.learning.terms import Term, compute_moments
from knn_native._types import Floats, Integers

FULL_FIT = -1  # fits are indexed by the fold that they exclude, and the last excludes none
MIN_WITHIN_DEGREES_OF_FREEDOM = 10
INITIAL_VARIANCE = 0.3  # of all the effects together, and of the noise, for standardised outcomes
VARIANCE_ITERATIONS = 6
INFORMATION_FRACTIONS = (1, 1 / 4, 1 / 16)


class AdditiveModel(NamedTuple):
    terms: Sequence[Term]
    intercepts: Floats  # [fit, outcome]
    effects: Sequence[Floats]  # for each term, indexed [level, fit, outcome]

    @classmethod
    def create(cls, terms: Sequence[Term], coefficients: Sequence[Floats]) -> Self:
        """`coefficients` has a matrix for each fit."""
        stacked = np.stack(coefficients, axis=1)
        effects = []
        start = 1
        for term in terms:
            stop = start + len(term.priors)
            products = multiply_matrices(term.basis, stacked[start:stop].reshape(stop - start, -1))
            effects.append(products[term.basis_rows].reshape(-1, *stacked.shape[1:]))
            start = stop
        return cls(terms, stacked[0], effects)

    def select_full_fit(self) -> Self:
        effects = [term_effects[:, FULL_FIT:] for term_effects in self.effects]
        return self._replace(intercepts=self.intercepts[FULL_FIT:], effects=effects)

    def predict(self, cells: Floats) -> Floats:
        """Return the estimates, indexed [row, fit, outcome]."""
        estimates = np.tile(self.intercepts.ravel(), (len(cells), 1))
        for term, effects in zip(self.terms, self.effects, strict=True):
            estimates += combine_rows(effects.reshape(len(effects), -1), *term.locate_rows(cells))
        return estimates.reshape(len(cells), *self.intercepts.shape)

    def list_features(self, outcome: int, name: str) -> list[Feature]:
        """Return a feature for each term. They sum to the full fit's estimate of `outcome`, which is called `name`."""
        pairs = zip(self.terms, self.effects, strict=True)
        features = [term.source.make_feature(effects[:, FULL_FIT, outcome], term.knots) for term, effects in pairs]
        features[0] = features[0]._replace(name=name, offset=-float(self.intercepts[FULL_FIT, outcome]))
        return features

    def compute_effect_variances(self) -> Floats:
        """Return the variance of each term's effect over the rows, summed over the outcomes."""
        pairs = zip(self.terms, self.effects, strict=True)
        return np.array([compute_moments(effects[:, FULL_FIT], term.counts)[1].sum() for term, effects in pairs])

    @property
    def has_rare_levels(self) -> bool:
        """Whether some category has no coefficient."""
        return any(term.knots is None and not term.basis_rows[:-1].all() for term in self.terms)

    def fit_rare_levels(self, cells: Floats, residuals: Floats, weights: Floats) -> Self:
        """Add the shrunken mean residual of each category that has no coefficient.

        `residuals` and `weights` are indexed [row, fit, outcome].
        """
        all_effects = list(self.effects)
        weights = np.broadcast_to(weights, residuals.shape)
        for index, term in enumerate(self.terms):
            if term.knots is not None or term.basis_rows[:-1].all():
                continue
            codes = term.source.read_values(cells)
            rows = np.flatnonzero(term.basis_rows[codes] == 0)
            updates = np.zeros_like(all_effects[index])
            for fit, outcome in np.ndindex(residuals.shape[1:]):
                updates[:, fit, outcome] = _shrink_level_means(
                    codes[rows], residuals[rows, fit, outcome], weights[rows, fit, outcome], len(updates)
                )
            all_effects[index] = all_effects[index] + updates
            residuals = residuals - updates[codes]
        return self._replace(effects=all_effects)


def _shrink_level_means(codes: Integers, residuals: Floats, weights: Floats, level_count: int) -> Floats:
    """A one-way analysis of variance estimates the variance of the noise, and that of the true effects."""
    totals = np.bincount(codes, weights, level_count)
    sums = np.bincount(codes, weights * residuals, level_count)
    present_count = np.count_nonzero(totals)
    degrees_of_freedom = np.count_nonzero(weights) - present_count
    if degrees_of_freedom < MIN_WITHIN_DEGREES_OF_FREEDOM:
        return np.zeros(level_count)
    between = (sums * sums / np.maximum(totals, 1e-300)).sum()
    noise = max(1e-12, ((weights * residuals * residuals).sum() - between) / degrees_of_freedom)
    signal = max(0.0, (between - present_count * noise) / totals.sum())
    return np.asarray(signal * sums / (signal * totals + noise))


def compute_fold_grams(design: Floats, weights: Floats, folds: Integers, n_jobs: int | None) -> Floats:
    """Return the weighted Gram matrix of each fold's rows. `folds` must ascend."""
    starts = folds.searchsorted(np.arange(1, N_FOLDS))
    pairs = zip(np.split(design, starts), np.split(np.sqrt(weights), starts), strict=True)
    return np.stack([compute_gram(rows * factors[:, None], n_jobs) for rows, factors in pairs])


def solve_folds(ridge: Ridge, grams: Floats, n_jobs: int | None) -> list[Floats]:
    """Return the coefficients without each fold, and then with all."""
    subsets = [np.delete(grams, fold, axis=0).sum(axis=0) for fold in range(N_FOLDS)]
    return [ridge.solve(gram, n_jobs)[0] for gram in [*subsets, grams.sum(axis=0)]]


def mask_fold_weights(weights: Floats, folds: Integers) -> Floats:
    """Return each row's weight in each fit, indexed [row, fit, outcome]."""
    return np.asarray(weights[:, None] * (folds[:, None] != np.arange(N_FOLDS + 1)))[:, :, None]


class LeastSquaresFit(NamedTuple):
    ridge: Ridge
    coefficients: list[Floats]  # from `solve_folds`
    information_fraction: float  # what a row is worth, relative to an independent one


def fit_least_squares(
    terms: Sequence[Term], grams: Floats, row_count: int, has_dependent_rows: bool, n_jobs: int | None
) -> LeastSquaresFit:
    """Rows of one group or time may share their noise, so their worth is chosen by the error on the held-out folds."""
    fits = []
    errors = []
    for fraction in INFORMATION_FRACTIONS if has_dependent_rows else INFORMATION_FRACTIONS[:1]:
        ridge = Ridge.create(terms, INITIAL_VARIANCE, INITIAL_VARIANCE)
        ridge = ridge.estimate_variances(
            fraction * grams.sum(axis=0), fraction * row_count, VARIANCE_ITERATIONS, n_jobs
        )
        coefficients = solve_folds(ridge, fraction * grams, n_jobs)
        fits.append(LeastSquaresFit(ridge, coefficients, fraction))
        errors.append(math.fsum(map(compute_squared_error, grams, coefficients)))
    return fits[errors.index(min(errors))]
