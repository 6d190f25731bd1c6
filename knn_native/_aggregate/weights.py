"""Neighbour weights."""

import math
from collections.abc import Callable
from typing import TypeAlias, get_args

import numpy as np

from knn_native._aggregate.sums import sum_in_order
from knn_native._metrics.space import Space
from knn_native._types import Array, ArrayLike, Floats, Kernel, Weights
from knn_native._validation.limits import MAX_MAGNITUDE
from knn_native._validation.parameters import check_choice, check_real

ROUNDING_TOLERANCE = 1e-6  # a callable such as 1 - cosine can put an exact match this far below 0
MIN_INVERTIBLE_DISTANCE = 1e-100  # below it, 1 / distance times a target may overflow
UNIFORM = ("uniform", None)
# Makes results from the neighbours' weights, which are None if they are equal, and the neighbours' targets.
Combine: TypeAlias = Callable[[Floats | None, Array], tuple[Array, ...]]
KERNELS: tuple[Kernel, ...] = get_args(Kernel)


def check_weights(weights: Weights, takes_kernels: bool = False) -> None:
    if not callable(weights):
        check_choice(weights, "weights, if it is not a callable,", ("distance", *KERNELS * takes_kernels, *UNIFORM))


def check_weights_for_space(weights: Weights, space: Space) -> None:
    if isinstance(weights, str) and weights not in UNIFORM:
        space.check_nonnegative(f"weights={weights!r}")


def read_distance_power(distance_power: object) -> float:
    power = check_real(distance_power, "distance_power")
    if not 0 < power < math.inf:
        raise ValueError(f"distance_power must be positive and finite, not {distance_power}")
    return power


def _compute_kernel_weights(kernel: Kernel, distances: Floats) -> Floats:
    """u is distance / bandwidth. The bandwidth exceeds the last neighbour's distance, so every weight is positive."""
    count = distances.shape[1]
    distances = np.maximum(distances, 0)
    u: Floats = distances / np.maximum(distances[:, -1:], 5e-324) * (count / (count + 1))
    if kernel == "inverse_square":
        u += 0.05
        return np.reciprocal(u * u)
    complement: Floats = 1 - u * u * u
    return complement * complement * complement


def _clamp_negative_distances(distances: Floats) -> Floats:
    min_distance = distances[:, 0].min()
    if min_distance < -ROUNDING_TOLERANCE:
        raise ValueError(f"weights='distance' needs distances of 0 or more, and the metric gave {min_distance:g}")
    return np.maximum(distances, 0) if min_distance < 0 else distances


def _compute_inverse_distances(distances: Floats) -> Floats:
    if (distances.item(0) if len(distances) == 1 else distances[:, 0].min(initial=1)) >= MIN_INVERTIBLE_DISTANCE:
        return np.reciprocal(distances)
    distances = _clamp_negative_distances(distances)
    nearest = distances[:, :1]
    # Exact matches share all the weight. A power of two keeps near matches' weights finite.
    with np.errstate(divide="ignore"):
        return np.where(
            nearest == 0, distances == 0, np.where(nearest < MIN_INVERTIBLE_DISTANCE, 2.0**-600, 1.0) / distances
        )


def _compute_power(bases: Floats, exponent: float) -> Floats:
    """Return `bases ** exponent`, as a product of one repeated square or square root for each set bit of `exponent`.

    Those operations are correctly rounded, so unlike `np.power` the result has the same bits on every CPU.
    """
    result = np.ones(bases.shape)
    integer_part = int(exponent)
    fraction = exponent - integer_part
    square = bases
    while integer_part:
        if integer_part & 1:
            result *= square
        square = square * square
        integer_part >>= 1
    root = bases
    while fraction:
        root = np.sqrt(root)
        fraction *= 2
        if fraction >= 1:
            result *= root
            fraction -= 1
    return result


def _compute_inverse_powers(distances: Floats, power: float) -> Floats:
    """Return (nearest distance / distance) ** power. The nearest neighbour gets 1, so the sum is in [1, k]."""
    distances = _clamp_negative_distances(distances)
    ratios = np.ones(distances.shape)  # exact matches keep 1, and so share all the weight
    np.divide(distances[:, :1], distances, out=ratios, where=distances > 0)
    return _compute_power(ratios, power)


def _call_weight_function(weights: Callable[[Floats], ArrayLike], distances: Floats) -> Floats:
    values = np.asarray(weights(distances), dtype=np.float64)
    if values.shape != distances.shape:
        raise ValueError(f"the weights callable returned the shape {values.shape} for distances of {distances.shape}")
    if not (np.abs(values) <= MAX_MAGNITUDE).all():
        is_infinite = values == np.inf  # as 1 / distance ** 2 is at an exact match. Those share all the weight.
        values = np.where(is_infinite.any(axis=1, keepdims=True), is_infinite, values)
        if not (np.abs(values) <= MAX_MAGNITUDE).all():
            raise ValueError("the weights callable returned NaN, minus infinity, or a finite weight beyond 1e150")
    return values


def normalize_weights(weights: Floats) -> Floats:
    """Scale along the last axis to a maximum magnitude in [0.5, 1). The factor is a power of two, so it is exact."""
    max_magnitudes = np.maximum.reduce(np.abs(weights), axis=-1, keepdims=True, initial=0.0)
    _, exponents = np.frexp(max_magnitudes)
    normalized: Floats = np.ldexp(weights, -exponents)
    return normalized


def apply_multipliers(weights: Floats | None, multipliers: Floats) -> Floats:
    """The first normalisation keeps the products in range, and the second keeps their products with the targets."""
    return normalize_weights(multipliers if weights is None else normalize_weights(weights) * multipliers)


def compute_weights(
    weights: Weights, space: Space, rdist: Floats, distance_power: float = 1.0, multipliers: Floats | None = None
) -> Floats | None:
    """The weights of neighbours at these reduced distances, or None if they are equal and have no `multipliers`."""
    if not len(rdist):
        return None
    values: Floats | None
    if weights in UNIFORM:
        values = None
    elif weights == "distance" and distance_power == 1:
        values = _compute_inverse_distances(space.distances(rdist))
    elif weights == "distance":
        values = _compute_inverse_powers(space.distances(rdist), distance_power)
    elif callable(weights):
        values = _call_weight_function(weights, space.distances(rdist))
    else:
        values = _compute_kernel_weights(weights, space.distances(rdist))  # type: ignore[arg-type]
    if multipliers is not None:
        values = apply_multipliers(values, multipliers)
    if callable(weights) and values is not None and not sum_in_order(values).all():
        raise ValueError("the weights callable gave a query's neighbours weights that sum to zero")
    return values
