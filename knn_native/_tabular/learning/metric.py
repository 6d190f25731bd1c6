"""Learns the feature weights and a predictor's parameters, by stochastic gradient descent on an out-of-fold loss."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from knn_native._metrics.registry import Metric
from knn_native._metrics.space import Space
from knn_native._native.algebra import compute_exp, compute_log
from knn_native._search.interface import TopK
from knn_native._search.request import HeldOut, Request
from knn_native._tabular.learning.problem import LearningProblem
from knn_native._tuning.adam import Adam
from knn_native._tuning.descent import build_weighted_set
from knn_native._types import Floats, Integers

ROUNDS = 3  # each searches again, with the current weights
STEPS_PER_ROUND = 20
MIN_BATCH_SIZE = 64
MAX_BATCH_SIZE = 128
MIN_BATCHES = 16  # in the rows, for a batch to be larger than the minimum
LEARNING_RATE = 0.2
WEIGHT_PRECISION = 10.0  # of the prior on each log weight, relative to the others
PARAMETER_PRECISION = 0.5  # of the prior on each other log parameter


class Batch(NamedTuple):
    """Queries and their neighbours. Each query is seen through the additive model that excludes its fold."""

    query_indices: Integers
    folds: Integers
    indices: Integers  # [query, neighbour]; -1 pads
    rdist: Floats

    def take(self, selection: Integers) -> "Batch":
        return Batch(*(values[selection] for values in self))  # type: ignore[arg-type]


# Takes a batch, its queries' and neighbours' weighted features, and the parameters. Returns the mean gradient by the
# logarithm of each parameter, and then of each feature weight.
ComputeGradient: TypeAlias = Callable[[Batch, Floats, Floats, Floats], Floats]


def find_neighbors(rows: Floats, queries: HeldOut | Floats, k: int, n_jobs: int | None) -> tuple[Integers, Floats]:
    """Return the indices and squared distances of each query's k nearest `rows`, padded with -1 and infinity."""
    spec = TopK(k=k, n_jobs=n_jobs)
    request = Request(spec, lambda _, neighbors: (neighbors.indices, neighbors.rdist), accepts_padding=True)
    training_set = build_weighted_set(Space(rows.shape[1], Metric("euclidean")), rows, None, spec.k, n_jobs)
    indices, rdist = training_set.query(queries, request)
    return indices, rdist


class MetricLearner(NamedTuple):
    problem: LearningProblem
    features: Floats  # [fold, row, feature]
    k: int

    def _search_folds(self, query_indices: Integers, weights: Floats) -> Batch:
        folds = self.problem.folds
        k = min(self.k, len(folds) - 1)
        batches = []
        for fold, features in enumerate(self.features):
            indices = np.sort(query_indices[folds[query_indices] == fold])
            if len(indices):
                rows = features * weights
                queries = self.problem.sample.constraints.make_held_out(rows, indices)
                batches.append(Batch(indices, folds[indices], *find_neighbors(rows, queries, k, self.problem.n_jobs)))
        return Batch(*map(np.concatenate, zip(*batches, strict=True)))

    def _gather_features(self, batch: Batch, weights: Floats) -> tuple[Floats, Floats]:
        _, row_count, feature_count = self.features.shape
        rows = self.features.reshape(-1, feature_count)
        neighbors = rows.take(batch.indices + (batch.folds * row_count)[:, None], axis=0)
        neighbors *= weights
        return self.features[batch.folds, batch.query_indices] * weights, neighbors

    def minimize_loss(
        self, parameters: Floats, weights: Floats, compute_gradient: ComputeGradient
    ) -> tuple[Floats, Floats]:
        """Return the parameters and the weights. The initial values are also the modes of log-normal priors."""
        row_indices = np.arange(len(self.problem.folds), dtype=np.int64)
        scorable_indices = self.problem.sample.constraints.select_scorable(row_indices)
        if len(scorable_indices) < 2:
            return parameters, weights
        count = len(parameters)
        initial_logs = compute_log(np.append(parameters, weights))
        drift = np.zeros(len(initial_logs))
        rng = np.random.default_rng(0)
        batch_size = min(
            MAX_BATCH_SIZE, max(MIN_BATCH_SIZE, len(scorable_indices) // MIN_BATCHES), len(scorable_indices)
        )
        round_count = ROUNDS if len(scorable_indices) >= MIN_BATCH_SIZE else 1  # so few rows support little learning
        adam = Adam(LEARNING_RATE, round_count * STEPS_PER_ROUND, decay=0.9, damping=0.1, weights=slice(count, None))
        for _ in range(round_count):
            query_indices = rng.permutation(scorable_indices)[: STEPS_PER_ROUND * batch_size]
            neighborhoods = self._search_folds(query_indices, weights)
            order = np.resize(rng.permutation(len(query_indices)), (STEPS_PER_ROUND, batch_size))
            for batch in map(neighborhoods.take, order):
                gradient = compute_gradient(batch, *self._gather_features(batch, weights), parameters)
                gradient *= len(scorable_indices)
                gradient[:count] += PARAMETER_PRECISION * drift[:count]
                gradient[count:] += WEIGHT_PRECISION * (drift[count:] - drift[count:].mean())
                drift += adam.compute_step(gradient)
                values = compute_exp(initial_logs + drift)
                parameters = values[:count]
                weights = values[count:]
            self.problem.on_step()
        return parameters, weights
