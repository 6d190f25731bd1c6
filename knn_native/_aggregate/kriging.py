"""Regression kriging: a weighted mean of the neighbours' targets, each adjusted by an additive model, the trend.

A neighbour's adjustment is the query's trend minus its own. The weights come from src/regression/kriging.pxd.
The last feature is the trend, and the one before it is the estimate that a row's noise depends on.
"""

from typing import NamedTuple

import numpy as np

from knn_native import _native
from knn_native._aggregate.mean import RegressionTargets
from knn_native._aggregate.multipliers import RowMultipliers
from knn_native._aggregate.sums import sum_in_order
from knn_native._native.algebra import compute_exp
from knn_native._native.threads import choose_thread_count
from knn_native._search.interface import NeighborIndex, Neighbors
from knn_native._sparse import Rows
from knn_native._types import Floats, Integers
from knn_native._utils import chunks

MAX_LOG_NOISE = 3.0
MAX_RELATIVE_WEIGHT = 1e9  # of a row, over the mean; also the limit on its reciprocal
PRIOR_SITES = 16.0  # how many neighbours' worth of evidence the fitted variance has against the local one


class NoiseCurve(NamedTuple):
    """A row's relative noise variance: the exponential of a quadratic in its estimate."""

    constant: float
    linear: float
    quadratic: float
    low: float  # the estimate is clipped to [low, high]
    high: float

    def evaluate(self, estimates: Floats) -> Floats:
        estimates = np.minimum(np.maximum(estimates, self.low), self.high)
        logs = self.constant + estimates * (self.linear + estimates * self.quadratic)
        return compute_exp(np.minimum(np.maximum(logs, -MAX_LOG_NOISE), MAX_LOG_NOISE))

    def for_scaled_estimates(self, scale: float) -> "NoiseCurve":
        """Return the same curve as a function of the estimates divided by `scale`."""
        return NoiseCurve(
            self.constant, self.linear * scale, self.quadratic * scale * scale, self.low / scale, self.high / scale
        )


def choose_solve_threads(indices: Integers, feature_count: int, n_jobs: int | None) -> int:
    return choose_thread_count(n_jobs, indices.size * (1000 + 10 * feature_count))


def to_relative_weights(weights: Floats, mean_weight: float) -> Floats:
    return np.clip(weights / mean_weight, 1 / MAX_RELATIVE_WEIGHT, MAX_RELATIVE_WEIGHT)


class KrigingTerms(NamedTuple):
    """Each field has one row per query."""

    weights: Floats  # non-negative, and summing to 1
    adjustments: Floats
    statistics: Floats  # from `solve_kriging`


class Kriging(NamedTuple):
    unit: float  # the square root of the sill, in the target's units. Variances are multiples of its square.
    nugget: float  # the noise variance of an average row
    noise: NoiseCurve
    trend_scale: float  # the trend is `trend_offset` plus this times the last feature
    trend_offset: float
    mean_weight: float  # the total weight of an average row and its duplicates
    extrapolates: bool  # predictions may leave the targets' range

    def compute_terms(
        self,
        index: NeighborIndex,
        targets: RegressionTargets,
        multipliers: RowMultipliers | None,
        queries: Rows,
        neighbors: Neighbors,
        n_jobs: int | None,
    ) -> KrigingTerms:
        indices = neighbors.indices
        max_rows = max(1, chunks.CHUNK_VALUES // 4 // (indices.shape[1] * queries.shape[1]))
        if len(indices) > max_rows:  # bounds the memory of the gathered rows
            parts = [
                self.compute_terms(
                    index,
                    targets,
                    multipliers,
                    queries[chunk],
                    Neighbors(neighbors.rdist[chunk], indices[chunk]),
                    n_jobs,
                )
                for chunk in chunks.iterate_chunks(len(indices), max_rows)
            ]
            return KrigingTerms(*map(np.concatenate, zip(*parts, strict=True)))
        points = np.ascontiguousarray(queries, np.float64)
        rows = np.asarray(index.take(indices.ravel()))
        trends = rows[:, -1].reshape(indices.shape) * self.trend_scale
        nuggets = self.noise.evaluate(rows[:, -2].reshape(indices.shape))
        if multipliers is None:
            nuggets *= self.nugget * self.mean_weight
        else:
            nuggets *= self.nugget / to_relative_weights(multipliers.take(indices), self.mean_weight)
        weights, statistics = _native.kernels.solve_kriging(
            rows,
            points,
            np.arange(indices.size, dtype=np.int64).reshape(indices.shape),
            np.ascontiguousarray(neighbors.rdist),
            nuggets,
            (targets.values.take(indices) - self.trend_offset - trends) / self.unit,
            True,
            choose_solve_threads(indices, rows.shape[1], n_jobs),
        )
        return KrigingTerms(weights, points[:, -1:] * self.trend_scale - trends, statistics)

    def compute_estimates(self, targets: RegressionTargets, indices: Integers, terms: KrigingTerms) -> Floats:
        estimates = sum_in_order(terms.weights * (targets.values.take(indices) + terms.adjustments))
        return estimates if self.extrapolates else np.minimum(np.maximum(estimates, targets.low), targets.high)

    def compute_variances(self, queries: Rows, terms: KrigingTerms) -> tuple[Floats, Floats]:
        """Return each query's error variance, and a factor for how much its neighbours' residuals really vary."""
        variances, squared_norms, site_counts = terms.statistics.T
        local_factors = (PRIOR_SITES + np.minimum(squared_norms, 1e100)) / (PRIOR_SITES + site_counts)
        return variances + self.nugget * self.noise.evaluate(np.asarray(queries)[:, -2]), local_factors
