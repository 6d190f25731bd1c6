"""Learns a pooled vote: an additive logistic model, and then the metric and the pooling by the held-out log loss."""

from collections.abc import Callable, Sequence

import numpy as np

from knn_native._aggregate.pooled_vote import (
    PooledVote,
    VoteParameters,
    compute_additive_evidence,
    compute_kernel,
    compute_outcome_probabilities,
    compute_priors,
)
from knn_native._aggregate.vote import sum_votes
from knn_native._native.algebra import compute_log, multiply_matrices
from knn_native._tabular.encoding import Encoding
from knn_native._tabular.field import Field
from knn_native._tabular.learning import additive
from knn_native._tabular.learning.additive import AdditiveModel
from knn_native._tabular.learning.features import FeatureSet
from knn_native._tabular.learning.metric import Batch, MetricLearner
from knn_native._tabular.learning.problem import MAX_RARE_LEVEL_VALUES, LearnedMethod, LearningProblem
from knn_native._tabular.learning.ridge import Ridge
from knn_native._tabular.learning.sample import TableSample
from knn_native._tabular.learning.terms import make_design
from knn_native._types import Array, Floats, Integers

MAX_OUTCOMES = 32  # rarer classes share the last outcome
MAX_METRIC_CLASSES = 1024  # while the metric is learned, rarer classes count as one
NEWTON_ITERATIONS = 5
STEP_SIZES = (1, 0.5, 0.25, 0.1, 0.03, 0)
INITIAL_VARIANCE = 2.0  # of all the effects on a logit together
MIN_CURVATURE = 1e-3
INITIAL_WEIGHT_NORM = 3.0
INITIAL_PARAMETERS = VoteParameters(vote_power=0.7, additive_power=0.4, smoothing=0.5, adaptivity=0.5)
KERNEL_POWER = 8  # of `compute_kernel`


def _compute_working_residuals(logits: Floats, indicators: Floats) -> tuple[Floats, Floats]:
    """Return Newton's weights and residuals. Several outcomes share their mean curvature, and so one Gram matrix."""
    logit_count = logits.shape[1]
    probabilities = compute_outcome_probabilities(logits)
    curvatures = (probabilities * (1 - probabilities)).sum(axis=1) / max(2, logit_count - 1)
    curvatures = np.maximum(curvatures, MIN_CURVATURE / logit_count)
    return curvatures, (indicators - probabilities)[:, :logit_count] / curvatures[:, None]


def _fit_logistic(problem: LearningProblem, outcome_priors: Floats, logit_count: int) -> AdditiveModel:
    """Iteratively reweighted ridge regression. Each fold's fit is one Newton step from the full fit."""
    sample, indicators, terms, n_jobs = problem.sample, problem.outcomes, problem.terms, problem.n_jobs
    design = make_design(terms, sample.cells, indicators[:, :logit_count], n_jobs)
    basis, responses = np.split(design, [-logit_count], axis=1)
    weights = sample.weights
    if sample.has_dependent_rows:
        grams = additive.compute_fold_grams(design, weights, problem.folds, n_jobs)
        weights = weights * additive.fit_least_squares(terms, grams, len(design), True, n_jobs).information_fraction
    ridge = Ridge.create(terms, INITIAL_VARIANCE, noise=1.0)
    log_priors = compute_log(outcome_priors)
    coefficients = np.zeros((basis.shape[1], logit_count))
    coefficients[0] = log_priors[:logit_count] - (log_priors[1] if logit_count == 1 else log_priors.mean())
    logits = np.tile(coefficients[0], (len(design), 1))

    def compute_loss(logits: Floats, coefficients: Floats) -> float:
        likelihoods = (compute_outcome_probabilities(logits) * indicators).sum(axis=1)
        return ridge.compute_penalty(coefficients) - float((weights * compute_log(likelihoods)).sum())

    for iteration in range(NEWTON_ITERATIONS + 1):
        curvatures, residuals = _compute_working_residuals(logits, indicators)
        responses[:] = logits + residuals
        grams = additive.compute_fold_grams(design, weights * curvatures, problem.folds, n_jobs)
        if iteration == NEWTON_ITERATIONS:
            break
        solution, degrees_of_freedom = ridge.solve(grams.sum(axis=0), n_jobs)
        step = solution - coefficients
        logit_step = multiply_matrices(basis, step, n_jobs)
        loss = compute_loss(logits, coefficients)
        step_size = next(
            size
            for size in STEP_SIZES
            if not size or compute_loss(logits + size * logit_step, coefficients + size * step) < loss
        )
        coefficients = coefficients + step_size * step
        logits = logits + step_size * logit_step
        ridge = ridge.update_variances(coefficients, degrees_of_freedom)
    solutions = additive.solve_folds(ridge, grams, n_jobs)
    return AdditiveModel.create(terms, [coefficients + solution - solutions[-1] for solution in solutions])


def _fit_rare_levels(model: AdditiveModel, sample: TableSample, indicators: Floats, weights: Floats) -> AdditiveModel:
    """`weights` is indexed [row, fit, outcome]."""
    estimates = model.predict(sample.cells)
    logit_count = estimates.shape[2]
    probabilities = np.stack([compute_outcome_probabilities(logits) for logits in estimates.swapaxes(0, 1)], axis=1)
    probabilities = probabilities[:, :, :logit_count]
    # The mean curvature keeps one Newton step from overshooting where the model is confidently wrong.
    curvatures = np.maximum((probabilities * (1 - probabilities)).mean(axis=0), MIN_CURVATURE)
    residuals = (indicators[:, None, :logit_count] - probabilities) / curvatures
    return model.fit_rare_levels(sample.cells, residuals, weights * curvatures)


def _learn_pooling(
    learner: MetricLearner, initial_weights: Floats, codes: Integers, compute_evidence: Callable[[Integers], Floats]
) -> tuple[VoteParameters, Floats]:
    """`compute_evidence` returns the additive model's held-out evidence for each class, given the rows' indices."""
    row_weights = learner.problem.sample.weights
    priors = compute_priors(np.bincount(codes, row_weights, compute_evidence(codes[:0]).shape[1]))
    log_priors = compute_log(priors)

    def compute_gradient(batch: Batch, queries: Floats, neighbors: Floats, values: Floats) -> Floats:
        parameters = VoteParameters(*values.tolist())
        is_found = batch.indices >= 0
        squares = np.square(np.subtract(neighbors, queries[:, None], out=neighbors), out=neighbors)
        rdist = squares.sum(axis=2) * is_found
        bandwidths = parameters.compute_bandwidths(rdist)
        decays = is_found / (1 + rdist / bandwidths)
        weights = compute_kernel(decays) * row_weights[batch.indices]
        neighbor_codes = codes[batch.indices]
        ratios = sum_votes(weights, neighbor_codes, len(priors)) / priors + parameters.smoothing
        vote_evidence = compute_log(ratios)
        additive_evidence = compute_evidence(batch.query_indices)

        # Each of these is the loss's derivative by the named quantity.
        by_score = parameters.pool_scores(log_priors, vote_evidence, additive_evidence)
        by_score[np.arange(len(queries)), codes[batch.query_indices]] -= 1
        by_score *= row_weights[batch.query_indices, None]
        by_ratio = parameters.vote_power * by_score / ratios
        by_weight = np.take_along_axis(by_ratio / priors, neighbor_codes, axis=1)
        by_rdist = -KERNEL_POWER * by_weight * weights * decays / bandwidths
        by_bandwidth = -(by_rdist * rdist).sum(axis=1, keepdims=True) / bandwidths
        by_rdist += by_bandwidth * parameters.adaptivity / rdist.shape[1] * is_found
        by_log_parameters = [
            parameters.vote_power * (by_score * vote_evidence).sum(),
            parameters.additive_power * (by_score * additive_evidence).sum(),
            parameters.smoothing * by_ratio.sum(),
            (by_bandwidth * (bandwidths - 1)).sum(),
        ]
        by_log_weights = 2 * multiply_matrices(by_rdist.reshape(1, -1), squares.reshape(by_rdist.size, -1))
        return np.append(by_log_parameters, by_log_weights) / len(queries)

    values, weights = learner.minimize_loss(np.array(INITIAL_PARAMETERS), initial_weights, compute_gradient)
    return VoteParameters(*values.tolist()), weights


def learn_pooled_vote(
    fields: Sequence[Field],
    full_sample: TableSample,
    classes: Array,
    k: int,
    n_jobs: int | None,
    on_step: Callable[[], None],
) -> LearnedMethod:
    counts = np.bincount(full_sample.targets, full_sample.weights, len(classes))
    present_count = int(np.count_nonzero(counts))
    ranks = np.argsort(np.argsort(-counts, kind="stable"), kind="stable").astype(np.int64)
    outcome_count = min(max(2, present_count), MAX_OUTCOMES)
    logit_count = 1 if outcome_count == 2 else outcome_count
    outcomes = np.where(counts > 0, np.minimum(ranks, outcome_count - 1), -1)
    outcome_priors = compute_priors(np.bincount(outcomes[full_sample.targets], full_sample.weights, outcome_count))

    def encode_indicators(sample: TableSample) -> Floats:
        return np.eye(outcome_count)[outcomes[sample.targets]]

    problem = LearningProblem.create(fields, full_sample, encode_indicators, n_jobs, on_step)
    sample = problem.sample
    base_model = model = _fit_logistic(problem, outcome_priors, logit_count)
    if model.has_rare_levels:
        fold_weights = additive.mask_fold_weights(sample.weights, problem.folds)
        model = _fit_rare_levels(model, sample, problem.outcomes, fold_weights)
    estimates = model.predict(sample.cells)
    on_step()

    metric_outcomes = np.minimum(np.arange(min(max(2, present_count), MAX_METRIC_CLASSES)), outcome_count - 1)
    outcome_indices = np.arange(outcome_count, dtype=np.int64)
    evidence = compute_additive_evidence(problem.select_held_out(estimates), outcome_priors, outcome_indices)
    feature_set = FeatureSet.create(model, sample.cells, estimates)
    parameters, weights = _learn_pooling(
        MetricLearner(problem, feature_set.encode_folds(model, sample.cells, estimates, n_jobs), k),
        INITIAL_WEIGHT_NORM * feature_set.initial_weights,
        np.minimum(ranks[sample.targets], len(metric_outcomes) - 1),
        lambda indices: evidence[indices][:, metric_outcomes],
    )
    if model.has_rare_levels and len(sample.cells) < len(full_sample.cells):
        rare_sample = full_sample.subsample(MAX_RARE_LEVEL_VALUES // outcome_count)
        rare_weights = rare_sample.weights[:, None, None]
        model = _fit_rare_levels(
            base_model.select_full_fit(), rare_sample, encode_indicators(rare_sample), rare_weights
        )
    on_step()

    squared_weights = feature_set.sum_squared_weights(weights, len(problem.terms))
    variances = model.compute_effect_variances()
    vote_fraction = parameters.vote_power / (parameters.vote_power + parameters.additive_power)
    importances = variances / (variances.sum() or 1) + vote_fraction * squared_weights / np.square(weights).sum()
    vote = PooledVote(parameters, feature_set.compute_estimate_scales(weights), outcome_priors, classes, outcomes, 1.0)
    encoding = Encoding(feature_set.list_weighted_features(model, weights))
    return LearnedMethod(encoding, vote, problem.sum_by_field(squared_weights), problem.sum_by_field(importances))
