"""An estimator's parameters as an immutable value, and their validation."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from knn_native._aggregate.class_weights import check_class_weight
from knn_native._aggregate.multipliers import RowMultipliers
from knn_native._aggregate.rule import NeighborRule
from knn_native._aggregate.weights import check_weights, read_distance_power
from knn_native._native.threads import check_n_jobs
from knn_native._types import Aggregate, Algorithm, ArrayLike, ClassWeight, Floats, MetricLike, Scale, Ties, Weights
from knn_native._validation.arrays import as_array
from knn_native._validation.parameters import check_choice, check_integer, check_real, read_parameter_array

EstimatorType: TypeAlias = Literal["regressor", "classifier"] | None
DEFAULT_K = 5
# Queries read these parameters, so a change takes effect at once. Only `fit` reads the others.
QUERY_PARAMETERS = (
    "n_neighbors",
    "radius",
    "weights",
    "distance_power",
    "class_weight",
    "ties",
    "aggregate",
    "alpha",
    "prior_slopes",
    "outlier_label",
    "n_jobs",
)
_ALGORITHMS = get_args(Algorithm)
_SCALES = (None, *get_args(Scale))
_TIES = get_args(Ties)
_AGGREGATES = get_args(Aggregate)


class ModelConfig(NamedTuple):
    """Values are validated when they are used, as in scikit-learn. A parameter that an estimator lacks is a default."""

    estimator_name: str  # for error messages
    estimator_type: EstimatorType = None
    predicts_within_radius: bool = False
    n_neighbors: int | Literal["auto"] = DEFAULT_K
    radius: ArrayLike = None
    weights: Weights = "uniform"
    ties: Ties = "first"
    aggregate: Aggregate = "mean"
    alpha: float = 0.03
    prior_slopes: ArrayLike = None
    outlier_label: ArrayLike = None
    n_jobs: int | None = None
    algorithm: Algorithm = "auto"
    leaf_size: int = 30
    metric: MetricLike = "minkowski"
    p: float = 2
    metric_params: Mapping[str, ArrayLike] | None = None
    scale: Scale | None = None
    feature_weights: ArrayLike = None
    distance_power: float = 1
    class_weight: ClassWeight = None

    @property
    def is_tunable(self) -> bool:
        """Whether `n_neighbors` and `feature_weights` can be "auto"."""
        return self.estimator_type is not None and not self.predicts_within_radius

    def check(self) -> None:
        """Raise if a parameter other than `n_neighbors` is invalid for any data."""
        if self.predicts_within_radius:
            check_weights(self.weights)
            read_distance_power(self.distance_power)
            check_real(self.radius, "radius")
        elif self.estimator_type:
            self.make_rule(DEFAULT_K)
        check_class_weight(self.class_weight)
        if self.radius is not None:
            read_radius(self.radius, isinstance(self.metric, str) and self.metric == "inner_product")
        check_choice(self.algorithm, "algorithm", _ALGORITHMS)
        check_choice(self.scale, "scale", _SCALES)
        check_integer(self.leaf_size, "leaf_size")
        check_n_jobs(self.n_jobs)

    def make_rule(self, k: int, multipliers: RowMultipliers | None = None) -> NeighborRule:
        """Return the validated parameters of a prediction from the k nearest rows."""
        check_choice(self.aggregate, "aggregate", _AGGREGATES)
        alpha = check_real(self.alpha, "alpha")
        if not 0 <= alpha < math.inf:
            raise ValueError(f"alpha must be 0 or more, and finite, not {alpha}")
        slopes = self.prior_slopes
        if slopes is not None:
            slopes = tuple(read_parameter_array(slopes, "prior_slopes", (np.size(slopes),)).tolist())
        check_weights(self.weights, takes_kernels=True)
        check_choice(self.ties, "ties", _TIES)
        power = read_distance_power(self.distance_power)
        all_ties = self.ties == "all"
        return NeighborRule(k, self.weights, all_ties, self.n_jobs, self.aggregate, alpha, slopes, power, multipliers)


def read_radius(radius: ArrayLike, allows_negative: bool) -> float | Floats:
    if type(radius) is float and radius >= 0:
        return radius
    if np.ndim(radius) == 0:
        radii: float | Floats = check_real(radius, "radius")
    else:
        array = as_array(radius, "radius")
        if array.ndim != 1 or array.dtype.kind not in "iuf":
            raise TypeError("radius must be a number, or have one number for each query")
        radii = array.astype(np.float64)
    if allows_negative:
        if np.isnan(radii).any():
            raise ValueError("radius must not be NaN")
    elif not np.all(radii >= 0):
        raise ValueError(f"radius must be 0 or more, not {np.min(radii)}")
    return radii
