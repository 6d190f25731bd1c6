"""Learns regression kriging. Targets are standardised throughout.

1. Fit the additive model by least squares, and the noise curve to its held-out errors.
2. Learn the feature weights, the sill and the nugget by the Gaussian log loss of the held-out rows.
3. Fit the additive model again by generalised least squares, so that it leaves to kriging what kriging can predict.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from knn_native import _native
from knn_native._aggregate.kriging import Kriging, NoiseCurve, choose_solve_threads
from knn_native._native.algebra import combine_rows, compute_gram, compute_log, invert_cholesky
from knn_native._tabular.encoding import N_FOLDS, Encoding
from knn_native._tabular.field import Field
from knn_native._tabular.learning import additive
from knn_native._tabular.learning.additive import FULL_FIT, AdditiveModel, LeastSquaresFit
from knn_native._tabular.learning.features import FeatureSet, make_sum
from knn_native._tabular.learning.metric import Batch, MetricLearner, find_neighbors
from knn_native._tabular.learning.problem import MAX_RARE_LEVEL_VALUES, LearnedMethod, LearningProblem
from knn_native._tabular.learning.sample import TableSample
from knn_native._tabular.learning.terms import make_design
from knn_native._tabular.learning.uncertainty import extend_trend, find_trending_terms, make_uncertainty
from knn_native._types import Floats, Integers

# The neighbours of a row while learning the metric, and while whitening. With three more columns, they fill vectors.
METRIC_K = 21
WHITENING_K = 13
BLOCK_GROWTH_DIVISOR = 3
INITIAL_WEIGHT_NORM = 1.1
INITIAL_NUGGET = 0.7
INITIAL_SILL = 0.7  # relative to the additive model's mean squared error
MIN_SQUARED_ERROR = 1e-8
NOISE_ITERATIONS = 12
NOISE_PRECISIONS = np.array([1e-6, 10.0, 10.0])  # of the prior on each coefficient of the noise curve
MAX_NOISE_RATIO = 30.0  # limits an outlier's influence on the noise curve
WHITENED_ITERATIONS = 3
TREND_WEIGHT = 1e-3  # the trend is a feature so that the predictor can read it, and hardly affects the distance
OUTLIER_RATIO = 30.0  # of an outlier's distance from the median target, to that of every other target
MAX_OUTLIER_RATIO = 1e200  # keeps an outlier finite in units of the other targets' spread
MAX_OUTLIERS = 2  # or one in ROWS_PER_OUTLIER, if that is more. More rows than that may be a pattern to learn.
ROWS_PER_OUTLIER = 1000
MIN_ROWS_FOR_OUTLIERS = 20


class Covariance(NamedTuple):
    weights: Floats  # of the features
    sill: float
    nugget: float  # relative to the sill


def _clip_outliers(targets: Floats) -> Floats:
    """Clip a few isolated extreme targets to the range of the others.

    Least squares would spread their error over every prediction. The model keeps the original targets, so an outlier
    still affects the queries that have it as a neighbour.
    """
    if len(targets) < MIN_ROWS_FOR_OUTLIERS:
        return targets
    deviations = np.abs(targets - np.median(targets))
    max_count = max(MAX_OUTLIERS, len(targets) // ROWS_PER_OUTLIER)
    largest = np.sort(deviations)[-max_count - 1 :]
    precedes_outlier = largest[1:] > OUTLIER_RATIO * largest[:-1]
    limits = largest[:-1][precedes_outlier & (largest[:-1] > largest[-1] / MAX_OUTLIER_RATIO)]
    if not len(limits):
        return targets
    inliers = targets[deviations <= limits[0]]
    return np.asarray(targets.clip(inliers.min(), inliers.max()))


def _fit_noise_curve(estimates: Floats, errors: Floats, weights: Floats) -> NoiseCurve:
    """A gamma regression of the squared errors, by Fisher scoring. The curve's mean over the rows is about 1."""
    squares = errors * errors / max(np.square(errors).mean(), MIN_SQUARED_ERROR)
    powers = np.array([np.ones(len(errors)), estimates, estimates * estimates])
    inverse = compute_gram(invert_cholesky(compute_gram((powers * np.sqrt(weights)).T) + np.diag(NOISE_PRECISIONS)))
    curve = NoiseCurve(0.0, 0.0, 0.0, float(estimates.min()), float(estimates.max()))
    coefficients = np.zeros(len(powers))
    for _ in range(NOISE_ITERATIONS):
        ratios = np.minimum(squares / curve.evaluate(estimates), MAX_NOISE_RATIO)
        gradient = (powers * (weights * (ratios - 1))).sum(axis=1) - NOISE_PRECISIONS * coefficients
        coefficients = coefficients + 0.5 * (inverse * gradient).sum(axis=1)
        constant, linear, quadratic = coefficients.tolist()
        curve = curve._replace(constant=max(-1.0, constant), linear=linear, quadratic=quadratic)
        coefficients[0] = curve.constant
    return curve._replace(constant=curve.constant - float(compute_log(curve.evaluate(estimates).mean())))


def _learn_covariance(
    problem: LearningProblem, features: Floats, initial_weights: Floats, residuals: Floats, noises: Floats
) -> Covariance:
    """`residuals` is indexed [fold, row], and has each row's residual under the fit without that fold."""
    row_weights = problem.sample.weights
    neighbor_noises = noises / row_weights
    squared_error = max(MIN_SQUARED_ERROR, float(np.square(residuals[problem.folds, np.arange(len(noises))]).mean()))

    def compute_gradient(batch: Batch, queries: Floats, neighbors: Floats, parameters: Floats) -> Floats:
        nugget, sill = parameters.tolist()
        positions = np.arange(batch.indices.size, dtype=np.int64).reshape(batch.indices.shape)
        gradients = _native.kernels.compute_kriging_gradients(
            neighbors.reshape(-1, queries.shape[1]),
            queries,
            np.where(batch.indices < 0, -1, positions),
            batch.rdist,
            nugget / sill * neighbor_noises[batch.indices],
            residuals[batch.folds[:, None], batch.indices] / math.sqrt(sill),
            nugget / sill * noises[batch.query_indices],
            residuals[batch.folds, batch.query_indices] / math.sqrt(sill),
            choose_solve_threads(positions, queries.shape[1], problem.n_jobs),
        )
        gradients[:, 1] -= gradients[:, 0]  # here the nugget is absolute, so it does not grow with the sill
        return np.asarray((gradients * row_weights[batch.query_indices, None]).mean(axis=0))

    initial_parameters = squared_error * np.array([INITIAL_NUGGET * INITIAL_SILL, INITIAL_SILL])
    learner = MetricLearner(problem, features, METRIC_K)
    parameters, weights = learner.minimize_loss(initial_parameters, initial_weights, compute_gradient)
    nugget, sill = parameters.tolist()
    return Covariance(weights, sill, nugget / sill)


def _find_predecessors(rows: Floats, order: Integers, n_jobs: int | None) -> tuple[Integers, Floats]:
    """Split `order` into growing blocks, and return each row's nearest rows in the earlier blocks, padded with -1.

    Unfiltered searches of a few prefixes are several times faster than one search with a filter for each row.
    """
    indices = np.full((len(rows), WHITENING_K), -1, np.int64)
    rdist = np.zeros(indices.shape)
    start = 1
    while start < len(rows):
        block = order[start : start + 1 + start // BLOCK_GROWTH_DIVISOR]
        k = min(start, WHITENING_K)
        positions, rdist[block, :k] = find_neighbors(rows[order[:start]], rows[block], k, n_jobs)
        indices[block, :k] = order[positions]
        start += len(block)
    return indices, rdist


def _fit_whitened(
    problem: LearningProblem, fit: LeastSquaresFit, design: Floats, rows: Floats, nuggets: Floats, sill: float
) -> AdditiveModel:
    """Vecchia's approximation: whiten each row by kriging it from its nearest predecessors in a random order."""
    n_jobs = problem.n_jobs
    row_indices = np.arange(len(rows), dtype=np.int64)
    indices, rdist = _find_predecessors(rows, np.argsort(problem.ranks, kind="stable"), n_jobs)
    thread_count = choose_solve_threads(indices, rows.shape[1], n_jobs)
    weights, statistics = _native.kernels.solve_kriging(
        rows, rows, indices, rdist, nuggets[indices], np.zeros(indices.shape), False, thread_count
    )
    variances = sill * (statistics[:, 0] + nuggets)
    contrasts = np.column_stack([np.ones(len(rows)), -weights]) / np.sqrt(variances)[:, None]
    gram = compute_gram(combine_rows(design, np.column_stack([row_indices, indices]), contrasts, n_jobs), n_jobs)
    gram *= fit.information_fraction
    row_count = fit.information_fraction * len(rows)
    ridge = fit.ridge._replace(noise=1.0).estimate_variances(gram, row_count, WHITENED_ITERATIONS, n_jobs)
    return AdditiveModel.create(problem.terms, [ridge.solve(gram, n_jobs)[0]])


def learn_kriging(
    fields: Sequence[Field], full_sample: TableSample, n_jobs: int | None, on_step: Callable[[], None]
) -> LearnedMethod:
    full_sample = full_sample._replace(targets=_clip_outliers(full_sample.targets))
    magnitude = float(np.abs(full_sample.targets).max()) or 1.0  # dividing by it keeps the squares finite
    target_mean = magnitude * float((full_sample.targets / magnitude).mean())
    target_scale = max(1e-290, magnitude * (float((full_sample.targets / magnitude).std()) or 1.0))

    def standardize_targets(sample: TableSample) -> Floats:
        return np.asarray((sample.targets[:, None] - target_mean) / target_scale)

    problem = LearningProblem.create(fields, full_sample, standardize_targets, n_jobs, on_step)
    sample, outcomes, terms = problem.sample, problem.outcomes, problem.terms
    cells = sample.cells
    design = make_design(terms, cells, outcomes, n_jobs)
    grams = additive.compute_fold_grams(design, sample.weights, problem.folds, n_jobs)
    fit = additive.fit_least_squares(terms, grams, len(cells), sample.has_dependent_rows, n_jobs)
    model = AdditiveModel.create(terms, fit.coefficients)
    estimates = model.predict(cells)
    if model.has_rare_levels:
        fold_weights = additive.mask_fold_weights(sample.weights, problem.folds)
        model = model.fit_rare_levels(cells, outcomes[:, None] - estimates, fold_weights)
        design[:, -1] += estimates[:, FULL_FIT, 0]
        estimates = model.predict(cells)
        design[:, -1] -= estimates[:, FULL_FIT, 0]  # the outcome without the rare categories' effects
    held_out_estimates = problem.select_held_out(estimates)[:, 0]
    errors = outcomes[:, 0] - held_out_estimates
    noise = _fit_noise_curve(held_out_estimates, errors, sample.weights)
    noises = noise.evaluate(held_out_estimates)
    on_step()

    feature_set = FeatureSet.create(model, cells, estimates)
    covariance = _learn_covariance(
        problem,
        feature_set.encode_folds(model, cells, estimates, n_jobs),
        INITIAL_WEIGHT_NORM * feature_set.initial_weights,
        outcomes[:, 0] - estimates[:, :N_FOLDS, 0].T,
        noises,
    )
    features = feature_set.list_weighted_features(model, covariance.weights)

    rows = Encoding(features).apply(cells, n_jobs)
    trend = _fit_whitened(problem, fit, design, rows, covariance.nugget * noises / sample.weights, covariance.sill)
    if model.has_rare_levels:
        rare_sample = full_sample.subsample(MAX_RARE_LEVEL_VALUES)
        residuals = standardize_targets(rare_sample)[:, None] - trend.predict(rare_sample.cells)
        trend = trend.fit_rare_levels(rare_sample.cells, residuals, rare_sample.weights[:, None, None])
    is_trending = find_trending_terms(problem)
    features += make_sum(extend_trend(trend.list_features(0, "(trend)"), model, is_trending), 1 / TREND_WEIGHT)
    on_step()

    squared_weights = feature_set.sum_squared_weights(covariance.weights, len(terms))
    correlations = np.square(np.square(1 / (1 + np.sqrt(2 * squared_weights) / 4)))  # across a typical difference
    variances = np.maximum(model.compute_effect_variances(), trend.compute_effect_variances())
    variances += 2 * covariance.sill * (1 - correlations)  # of the difference between two residuals
    estimate_scale = float(feature_set.compute_estimate_scales(covariance.weights)[0])
    kriging = Kriging(
        unit=target_scale * math.sqrt(covariance.sill),
        nugget=covariance.nugget,
        noise=noise.for_scaled_estimates(estimate_scale),
        trend_scale=target_scale / TREND_WEIGHT,
        trend_offset=target_mean,
        mean_weight=1.0,
        extrapolates=sample.constraints.times is not None and bool(outcomes.any()),
    )
    uncertainty = make_uncertainty(problem, model, variances, errors, is_trending, covariance.sill)
    return LearnedMethod(
        Encoding(features), kriging, problem.sum_by_field(squared_weights), problem.sum_by_field(variances), uncertainty
    )
