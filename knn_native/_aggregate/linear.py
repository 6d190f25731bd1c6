"""Local linear regression, as an adjustment of each neighbour's target for how the neighbour differs from the query.

The weighted mean of the adjusted targets is the fitted plane's value at the query. The fit is implemented in
src/regression/local_linear.pxd.
"""

import math
from typing import TypeAlias

import numpy as np

from knn_native import _native
from knn_native._metrics.registry import BOOLEAN_DISTANCES, METRICS
from knn_native._metrics.space import Space
from knn_native._native import TransformKind
from knn_native._native.threads import choose_thread_count
from knn_native._search.interface import NeighborIndex
from knn_native._sparse import Rows, as_dense
from knn_native._types import Array, Floats, Integers
from knn_native._utils import chunks
from knn_native._validation.limits import MAX_LINEAR_FEATURES

MIN_RELATIVE_WEIGHT = 0.05
Slopes: TypeAlias = tuple[float, ...]  # the target's change for one unit of each scaled feature


def check_linear(space: Space, prior_slopes: Slopes | None) -> None:
    """Raise unless `space` has numeric coordinates without missing values, and `prior_slopes` matches it."""
    if space.may_lack_distances or space.is_precomputed or space.distance_kind in BOOLEAN_DISTANCES:
        metric = "a callable metric" if space.metric.function else f"the {space.metric.name} metric"
        raise ValueError(f"aggregate='linear' fits slopes to the features, which it cannot do with {metric}")
    if space.n_features > MAX_LINEAR_FEATURES:
        raise ValueError(
            f"aggregate='linear' takes up to {MAX_LINEAR_FEATURES:,} features, and X has {space.n_features:,}"
        )
    if prior_slopes is not None:
        if METRICS[space.metric.name].transform != TransformKind.IDENTITY or space.metric.factors is not None:
            raise ValueError("prior_slopes cannot be used with a metric that transforms the features")
        if len(prior_slopes) != space.n_features:
            raise ValueError(f"prior_slopes has {len(prior_slopes)} values, and X has {space.n_features} features")


def estimate_linear_cost(k: int, n_features: int) -> float:
    """Return the approximate cost of one query, in cycles on any CPU."""
    width = n_features + 8
    return k * width * (width / 10 + 3) + width * width * width / 12


def _compute_slope_factors(space: Space, n_coordinates: int) -> Floats:
    """Return factors that replace each feature weight by its square root, floored at `MIN_RELATIVE_WEIGHT`.

    A feature with a small weight can then still have a slope. A feature with weight 0 has none.
    """
    if space.weights is None or n_coordinates != space.n_features:
        return np.ones(n_coordinates)
    relative_weights = (space.weights / space.weights.max()).tolist()
    return np.array(
        [
            math.sqrt(max(weight, MIN_RELATIVE_WEIGHT)) / weight if weight > 1e-100 else 0.0
            for weight in relative_weights
        ]
    )


class LocalLinear:
    """Fits planes to neighbours in one index."""

    def __init__(self, space: Space, index: NeighborIndex, n_jobs: int | None, prior_slopes: Slopes | None) -> None:
        check_linear(space, prior_slopes)
        self._index = index
        self._n_jobs = n_jobs
        self._factors = _compute_slope_factors(space, index.take(np.zeros(1, np.int64)).shape[1])
        self._prior = np.zeros(len(self._factors))
        self._has_prior = prior_slopes is not None
        if prior_slopes is not None:
            units = self._factors * (1.0 if space.weights is None else space.weights)
            np.divide(prior_slopes, units, out=self._prior, where=units > 0)

    def _solve(self, rows: Array, queries: Rows, weights: Floats | None, targets: Floats, alpha: float) -> Floats:
        """`rows` has the concatenated coordinates of each query's neighbours."""
        if targets.ndim == 3:
            if self._has_prior and targets.shape[2] > 1:
                raise ValueError(f"prior_slopes requires a single output, but y has {targets.shape[2]} columns")
            outputs = np.moveaxis(targets, 2, 0)
            return np.stack([self._solve(rows, queries, weights, output, alpha) for output in outputs], axis=-1)
        work = len(targets) * estimate_linear_cost(targets.shape[1], len(self._factors))
        adjustments = _native.kernels.compute_linear_adjustments(
            rows,
            as_dense(queries),
            self._factors,
            self._prior,
            None if weights is None else np.ascontiguousarray(weights, np.float64),
            np.ascontiguousarray(targets),
            np.array([alpha], np.float64),
            choose_thread_count(self._n_jobs, work),
        )
        return np.asarray(adjustments[0])

    def compute_adjustments(
        self, queries: Rows, indices: Integers, weights: Floats | None, targets: Floats, alpha: float
    ) -> Floats:
        """Return the adjustment to add to each neighbour's target."""
        max_rows = max(1, chunks.CHUNK_VALUES // 4 // (indices.shape[1] * len(self._factors)))
        if len(indices) <= max_rows:
            return self._solve(as_dense(self._index.take(indices.ravel())), queries, weights, targets, alpha)
        return np.concatenate(
            [
                self.compute_adjustments(
                    queries[chunk], indices[chunk], None if weights is None else weights[chunk], targets[chunk], alpha
                )
                for chunk in chunks.iterate_chunks(len(indices), max_rows)
            ]
        )
