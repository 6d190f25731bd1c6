"""The local outlier factor of Breunig, Kriegel, Ng and Sander (2000)."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from knn_native._aggregate.sums import sum_in_order
from knn_native._search.interface import Neighbors, TopK
from knn_native._search.request import Request, Results
from knn_native._search.training_set import TrainingSet
from knn_native._sparse import Rows
from knn_native._types import ArrayLike, Floats, Integers

DISTANCE_FLOOR = 1e-10  # scikit-learn's, which keeps the density finite among more than k equal rows


class LocalDensities(NamedTuple):
    """Of the training rows. A score is minus the outlier factor."""

    k_distances: Floats
    densities: Floats
    scores: Floats
    sorted_scores: Floats

    @classmethod
    def create(cls, training_set: TrainingSet, spec: TopK) -> Self:
        training_set.space.check_nonnegative("LocalOutlierFactor")
        distances, indices = _search_neighbors(training_set, None, spec, lambda *arrays: arrays)
        k_distances = distances[:, -1].copy()
        densities = _compute_densities(k_distances, distances, indices)
        scores = _compute_scores(densities, densities, indices)
        return cls(k_distances, densities, scores, np.sort(scores))

    def score_queries(self, training_set: TrainingSet, X: ArrayLike, spec: TopK) -> Floats:
        def score_chunk(distances: Floats, indices: Integers) -> Results:
            return (_compute_scores(self.densities, _compute_densities(self.k_distances, distances, indices), indices),)

        return _search_neighbors(training_set, X, spec, score_chunk)[0]

    def compute_quantile(self, fraction: float) -> float:
        """Return `np.percentile(scores, 100 * fraction)` with the same rounding, in constant time."""
        position = (len(self.sorted_scores) - 1) * (100.0 * fraction / 100)
        index = int(position)
        low, high = self.sorted_scores[index : index + 2].tolist()
        weight = position - index
        return float(low + (high - low) * weight if weight < 0.5 else high - (high - low) * (1 - weight))


def _search_neighbors(
    training_set: TrainingSet, X: ArrayLike, spec: TopK, reduce: Callable[[Floats, Integers], Results]
) -> Results:
    def reduce_neighbors(_: Rows, neighbors: Neighbors) -> Results:
        if neighbors.indices.min(initial=0) < 0:
            raise ValueError(f"a row of X has a distance from fewer than {spec.k} training rows")
        return reduce(training_set.space.distances(neighbors.rdist), neighbors.indices)

    return training_set.query(X, Request(spec, reduce_neighbors, accepts_padding=True))


def _compute_row_means(values: Floats) -> Floats:
    return np.asarray(sum_in_order(values) / values.shape[1])


def _compute_densities(k_distances: Floats, distances: Floats, indices: Integers) -> Floats:
    """The local reachability density: one over the mean of each neighbour's distance, or its k-th if that is more."""
    return np.reciprocal(_compute_row_means(np.maximum(distances, k_distances[indices])) + DISTANCE_FLOOR)


def _compute_scores(training_densities: Floats, densities: Floats, indices: Integers) -> Floats:
    return -_compute_row_means(training_densities[indices] / densities[:, None])
