"""The array types, and the values that string options take."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Floats: TypeAlias = np.ndarray[Any, np.dtype[np.float64]]
Integers: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
Booleans: TypeAlias = np.ndarray[Any, np.dtype[np.bool_]]
ArrayLike: TypeAlias = Any  # any user input: an array, a list, or another library's table

Algorithm: TypeAlias = Literal["auto", "kd_tree", "ball_tree", "brute"]
Scale: TypeAlias = Literal["standard", "minmax", "robust"]
Ties: TypeAlias = Literal["first", "all"]
GraphMode: TypeAlias = Literal["connectivity", "distance"]
Aggregate: TypeAlias = Literal["mean", "median", "linear"]
Kernel: TypeAlias = Literal["tricube", "inverse_square"]
Weights: TypeAlias = Literal["uniform", "distance"] | Kernel | Callable[[Floats], ArrayLike] | None
ClassWeight: TypeAlias = Literal["balanced"] | Mapping[Any, float] | list[dict[Any, float]] | None
MetricName: TypeAlias = Literal[
    "euclidean", "l2", "sqeuclidean", "manhattan", "l1", "cityblock", "chebyshev", "infinity", "minkowski", "p",
    "cosine", "correlation", "haversine", "seuclidean", "mahalanobis", "hamming", "canberra", "braycurtis",
    "nan_euclidean", "precomputed", "pyfunc", "jaccard", "dice", "matching", "rogerstanimoto", "sokalmichener",
    "russellrao", "sokalsneath", "yule", "inner_product",
]  # fmt: skip


class DistanceMetricLike(Protocol):
    """One of scikit-learn's `DistanceMetric` objects."""

    def rdist_to_dist(self, rdist: ArrayLike) -> ArrayLike: ...


MetricLike: TypeAlias = MetricName | Callable[..., float] | DistanceMetricLike


def as_aligned(array: Array) -> Array:
    """Return `array`, copied if unaligned. Out-of-band pickle buffers, which Dask uses, can be unaligned."""
    return array if array.flags.aligned else array.copy()
