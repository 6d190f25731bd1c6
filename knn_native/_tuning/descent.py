"""Gradient descent on feature weights, in the manner of neighbourhood components analysis.

Each round finds the neighbours of a sample of training rows under the current weights. The rows are predicted with a
smooth kernel of the distance, so the leave-one-out error is differentiable, and Adam takes a few steps. One gradient
updates every feature, which makes this efficient on wide tables.

Only arithmetic and square roots are used, without BLAS, so the weights are bit-identical on every CPU.
"""

import math
from typing import NamedTuple

import numpy as np

from knn_native._aggregate.rule import NeighborRule
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.weights import compute_weights, normalize_weights
from knn_native._metrics.space import Space
from knn_native._search.costs import IndexConfig
from knn_native._search.interface import Neighbors, TopK
from knn_native._search.request import Request
from knn_native._search.training_set import TrainingSet
from knn_native._sparse import Rows
from knn_native._tuning.adam import Adam
from knn_native._tuning.constraints import ValidationConstraints
from knn_native._types import Array, Floats, Integers

ROUNDS = 6
STEPS_PER_ROUND = 12
QUERIES_PER_ROUND = 2048
QUERIES_PER_STEP = 256
CANDIDATES = 40  # the neighbours that each query is predicted from
LEARNING_RATE = 0.15  # the typical relative change of a squared weight per step
FULL_RATE_ROWS = 2000  # with fewer rows the learning rate is reduced, to avoid overfitting
MAX_SHARPNESS = 20.0
# The ridge penalties for a linear fit, since alpha is tuned only afterwards.
ALPHA = 0.2
ALPHA_WITH_PRIOR = 3.0
MAX_OUTPUTS = 8


def build_weighted_set(space: Space, rows: Rows, weights: Floats | None, k: int, n_jobs: int | None) -> TrainingSet:
    config = IndexConfig(space.distance_kind, space.metric.p, "auto", k)
    return TrainingSet.build(space.with_weights(weights), rows, config, n_jobs)


class Neighborhoods(NamedTuple):
    """Each field has one row per query."""

    query_indices: Integers
    indices: Integers
    is_found: Array
    query_weights: Floats  # of each query's loss
    multipliers: Floats  # of each neighbour's kernel weight
    residuals: Floats  # [query, neighbour, output]: neighbour's target minus query's, or 1 for a different class

    def take(self, selection: Integers) -> "Neighborhoods":
        return Neighborhoods._make(field[selection] for field in self)


def _compute_gradient(columns: Floats, squared_weights: Floats, sharpness: float, batch: Neighborhoods) -> Floats:
    """Return the squared error's gradient, up to a factor, by each log squared weight and lastly by log sharpness.

    A neighbour's kernel weight is (1 + sharpness * u) ** -4, where u is its squared distance divided by the mean one.
    """
    terms = columns.take(batch.indices, axis=1)  # [feature, query, neighbour]
    terms -= columns.take(batch.query_indices, axis=1)[:, :, None]
    terms *= terms
    terms *= squared_weights[:, None, None]
    rdist = terms.sum(axis=0) * batch.is_found
    counts = batch.is_found.sum(axis=1, keepdims=True)
    mean_rdist = rdist.sum(axis=1, keepdims=True) / counts + 1e-30
    relative_rdist = rdist / mean_rdist
    base = batch.is_found / (1 + sharpness * relative_rdist)
    kernel_weights = np.square(np.square(base)) * batch.multipliers
    kernel_weights /= kernel_weights.sum(axis=1, keepdims=True)
    errors = (kernel_weights[:, :, None] * batch.residuals).sum(axis=1, keepdims=True)
    relative_gradient = (errors * (errors - batch.residuals)).sum(axis=2) * kernel_weights * base
    relative_gradient *= batch.query_weights[:, None]
    scale_gradient = (relative_gradient * relative_rdist).sum(axis=1, keepdims=True)
    terms *= (relative_gradient - scale_gradient / counts) * batch.is_found / mean_rdist
    return np.append(terms.reshape(len(terms), -1).sum(axis=1) * sharpness, scale_gradient.sum() * sharpness)


class WeightDescent:
    """Optimises feature weights. `rule` sets the thread count, and whether a linear fit adjusts the targets."""

    def __init__(
        self, space: Space, rows: Rows, targets: Targets, rule: NeighborRule, constraints: ValidationConstraints
    ) -> None:
        self.space = space
        self.rows = rows
        self.constraints = constraints
        self.rule = rule
        self.row_weights = np.ones(len(rows)) if constraints.weights is None else constraints.weights
        self.is_vote = targets.n_classes > 0
        self.k = max(1, min(CANDIDATES, len(rows) // 4))
        self.values = targets.values.reshape(len(rows), -1)[:, :MAX_OUTPUTS]
        # Residuals are divided by the range, so that their powers cannot overflow.
        self.target_range = float(np.ptp(self.values)) or 1.0
        self.scorable_indices = constraints.select_scorable(np.arange(len(rows), dtype=np.int64))

    def _find_neighborhoods(self, weights: Floats, query_indices: Integers, is_linear: bool) -> Neighborhoods:
        training_set = build_weighted_set(self.space, self.rows, weights, self.k, self.rule.n_jobs)
        linear = self.rule.make_local_linear(training_set) if is_linear else None
        alpha = ALPHA if self.rule.prior_slopes is None else ALPHA_WITH_PRIOR

        def pad_neighbors(queries: Rows, result: Neighbors) -> tuple[Array, ...]:
            values = self.values[result.indices]
            if linear:
                multipliers = self.constraints.take_weights(result.indices)
                kernel_weights = compute_weights("tricube", training_set.space, result.rdist, multipliers=multipliers)
                values = values + linear.compute_adjustments(queries, result.indices, kernel_weights, values, alpha)
            parts = (result.indices, np.ones(values.shape[:2], bool), values)
            pad_widths = [(0, 0), (0, self.k - values.shape[1]), (0, 0)]
            return tuple(np.pad(part, pad_widths[: part.ndim]) for part in parts)

        request = Request(TopK(k=self.k, n_jobs=self.rule.n_jobs), pad_neighbors)
        indices, is_found, values = training_set.query(
            self.constraints.make_held_out(self.rows, query_indices), request
        )
        actual = self.values[query_indices, None]
        residuals = (values != actual).astype(np.float64) if self.is_vote else (values - actual) / self.target_range
        query_weights = normalize_weights(self.row_weights[query_indices])
        multipliers = normalize_weights(self.row_weights[indices] * is_found)
        neighborhoods = Neighborhoods(query_indices, indices, is_found, query_weights, multipliers, residuals)
        return neighborhoods.take(np.flatnonzero(is_found[:, 0]))

    def run(self, initial_weights: Floats, learned_features: Integers, columns: Floats) -> Floats:
        """Return weights with a maximum of 1. Only the ratios of `learned_features` change.

        `columns` has one row per learned feature: its values times its initial weight, at any common scale.
        """
        weights = initial_weights.copy()
        squared_weights = np.ones(len(learned_features))
        sharpness = 1.0
        rng = np.random.default_rng(0)
        rate = LEARNING_RATE * math.sqrt(min(1, len(self.rows) / FULL_RATE_ROWS))
        adam = Adam(rate, ROUNDS * STEPS_PER_ROUND, decay=0.7, damping=0.3, weights=slice(-1))
        variances = columns.var(axis=1)
        columns = columns / math.sqrt(variances.sum())
        for round_index in range(ROUNDS):
            query_indices = np.sort(rng.permutation(self.scorable_indices)[:QUERIES_PER_ROUND])
            is_linear = round_index > 0 and self.rule.aggregate == "linear"
            neighborhoods = self._find_neighborhoods(weights, query_indices, is_linear)
            order = rng.permutation(len(neighborhoods.query_indices))
            for step in range(STEPS_PER_ROUND if len(order) else 0):
                positions = np.arange(step * QUERIES_PER_STEP, (step + 1) * QUERIES_PER_STEP) % len(order)
                batch = neighborhoods if len(order) < 2 * QUERIES_PER_STEP else neighborhoods.take(order[positions])
                change = adam.compute_step(_compute_gradient(columns, squared_weights, sharpness, batch))
                factors = change + np.sqrt(1 + change * change)  # close to exp(change), and always positive
                squared_weights = squared_weights * factors[:-1]
                sharpness = min(MAX_SHARPNESS, sharpness * float(factors[-1]))
                squared_weights *= variances.sum() / (variances * squared_weights).sum()
            weights[learned_features] = initial_weights[learned_features] * np.sqrt(squared_weights)
        return weights / float(weights.max())
