"""The metric definitions, and the parsing of scikit-learn's metric names and parameters."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from knn_native._metrics.scaling import read_weight_array
from knn_native._native import Conversion, DistanceKind, TransformKind
from knn_native._types import ArrayLike, Floats
from knn_native._validation.parameters import check_real, read_parameter_array


class MetricDefinition(NamedTuple):
    """Transform each row, compute a reduced distance between the results, and convert that to the distance."""

    distance: DistanceKind
    transform: TransformKind = TransformKind.IDENTITY
    conversion: Conversion = Conversion.DIVIDE
    divisor: float | None = 1  # None means n_features
    max_distance: float = math.inf
    parameters: tuple[str, ...] = ()  # the keys that `metric_params` may have


METRICS = {
    "euclidean": MetricDefinition(DistanceKind.L2, conversion=Conversion.SQUARE_ROOT),
    "sqeuclidean": MetricDefinition(DistanceKind.L2),
    "manhattan": MetricDefinition(DistanceKind.L1),
    "chebyshev": MetricDefinition(DistanceKind.LINF),
    "minkowski": MetricDefinition(DistanceKind.LP, parameters=("p", "w")),
    "cosine": MetricDefinition(DistanceKind.COSINE, TransformKind.NORMALIZE, divisor=2, max_distance=2),
    "correlation": MetricDefinition(DistanceKind.COSINE, TransformKind.CENTER_AND_NORMALIZE, divisor=2, max_distance=2),
    "inner_product": MetricDefinition(DistanceKind.INNER_PRODUCT),
    "haversine": MetricDefinition(DistanceKind.L2, TransformKind.TO_SPHERE, Conversion.ARC, max_distance=math.pi),
    "seuclidean": MetricDefinition(DistanceKind.L2, conversion=Conversion.SQUARE_ROOT, parameters=("V",)),
    "mahalanobis": MetricDefinition(
        DistanceKind.L2, TransformKind.WHITEN, Conversion.SQUARE_ROOT, parameters=("V", "VI")
    ),
    "hamming": MetricDefinition(DistanceKind.HAMMING, divisor=None, max_distance=1),
    "canberra": MetricDefinition(DistanceKind.CANBERRA),
    "braycurtis": MetricDefinition(DistanceKind.BRAY_CURTIS),
    "nan_euclidean": MetricDefinition(DistanceKind.NAN_L2, conversion=Conversion.SQUARE_ROOT),
    "jaccard": MetricDefinition(DistanceKind.JACCARD),
    "dice": MetricDefinition(DistanceKind.DICE),
    "matching": MetricDefinition(DistanceKind.MATCHING),
    "rogerstanimoto": MetricDefinition(DistanceKind.ROGERS_TANIMOTO),
    "sokalmichener": MetricDefinition(DistanceKind.ROGERS_TANIMOTO),
    "russellrao": MetricDefinition(DistanceKind.RUSSELL_RAO),
    "sokalsneath": MetricDefinition(DistanceKind.SOKAL_SNEATH),
    "yule": MetricDefinition(DistanceKind.YULE),
    "precomputed": MetricDefinition(DistanceKind.PRECOMPUTED),
    "pyfunc": MetricDefinition(DistanceKind.PRECOMPUTED),  # any callable, or the one in metric_params["func"]
}
BOOLEAN_DISTANCES = frozenset(kind for kind in DistanceKind if DistanceKind.JACCARD <= kind <= DistanceKind.YULE)
ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan", "infinity": "chebyshev", "p": "minkowski"}
NAMED_POWERS = {1.0: "manhattan", 2.0: "euclidean", math.inf: "chebyshev"}


class Metric(NamedTuple):
    """A metric with validated parameters."""

    name: str = "euclidean"
    p: float = 2.0
    factors: Floats | None = None  # multiply the coordinates
    lower: Floats | None = None  # Mahalanobis: VI = lower @ lower.T
    function: Callable[..., float] | None = None  # a callable metric, with metric_params bound


def _unpack_distance_metric(metric: Any) -> tuple[object, dict[str, ArrayLike]]:
    """Return the name and parameters of a scikit-learn `DistanceMetric`, which only `__getstate__` exposes."""
    name = type(metric).__name__.removesuffix("64").removesuffix("32").removesuffix("Distance").lower()
    p, vector, matrix, *function_and_options = metric.__getstate__()
    if name == "pyfunc":
        return function_and_options[0], function_and_options[1]
    parameters = {
        "minkowski": {"p": p, "w": vector if len(vector) else None},
        "seuclidean": {"V": vector},
        "mahalanobis": {"VI": matrix},
    }
    return name, parameters.get(name, {})


def read_metric(metric: object, p: object, parameters: Mapping[str, ArrayLike] | None, n_features: int) -> Metric:
    if parameters is not None and not isinstance(parameters, Mapping):
        raise TypeError(f"metric_params must be a dict or None, not {parameters!r}")
    if hasattr(metric, "rdist_to_dist"):
        metric, parameters = _unpack_distance_metric(metric)
    if isinstance(metric, str) and metric == "pyfunc":
        parameters = dict(parameters or {})
        metric = parameters.pop("func", None)
        if not callable(metric):
            raise ValueError("the pyfunc metric needs metric_params={'func': a callable}")
    if callable(metric):
        return Metric("pyfunc", function=partial(metric, **parameters) if parameters else metric)
    name = ALIASES.get(metric, metric) if isinstance(metric, str) else None
    if name not in METRICS:
        names = ", ".join([*METRICS, *ALIASES])
        raise ValueError(f"metric={metric!r} is not supported. It may be a callable, or one of {names}")
    parameters = {key: value for key, value in parameters.items() if value is not None} if parameters else {}
    if unknown_keys := parameters.keys() - set(METRICS[name].parameters):
        allowed_keys = " and ".join(METRICS[name].parameters) or "none"
        raise ValueError(
            f"metric_params has {sorted(map(str, unknown_keys))}, and the {name} metric takes {allowed_keys}"
        )
    if name == "minkowski":
        return _read_minkowski(parameters.get("p", p), parameters.get("w"), n_features)
    if name == "haversine" and n_features != 2:
        raise ValueError(
            f"the haversine metric takes 2 features, latitude and longitude in radians; X has {n_features}"
        )
    if name == "seuclidean":
        if "V" not in parameters:
            raise ValueError("the seuclidean metric needs metric_params={'V': variances}; or use scale='standard'")
        variances = read_parameter_array(parameters["V"], "metric_params['V']", (n_features,))
        if (variances <= 0).any():
            raise ValueError(f"metric_params['V'] must be positive, and is not for column {np.argmin(variances)}")
        return Metric(name, factors=1 / np.sqrt(variances))
    if name == "mahalanobis":
        return Metric(name, lower=_compute_cholesky(_read_inverse_covariance(parameters, n_features)))
    return Metric(name)


def _read_minkowski(p: object, w: ArrayLike, n_features: int) -> Metric:
    power = check_real(p, "p")
    if not power > 0:
        raise ValueError(f"p must be greater than 0, not {p}")
    min_power = math.log10(n_features) / 150  # a distance can be n_features ** (1 / p) times a difference
    if power < min_power:
        raise ValueError(
            f"with {n_features} features, p must be at least {min_power:.3g}, or distances overflow; not {p}"
        )
    factors = None
    if w is not None:
        weights = read_weight_array(w, "metric_params['w']", n_features)
        try:
            factors = np.array([weight ** (1 / power) if weight else 0.0 for weight in weights.tolist()])
        except OverflowError:
            raise ValueError(f"metric_params['w'] is too large for p={p}; divide it by its maximum") from None
    return Metric(NAMED_POWERS.get(power, "minkowski"), power, factors)


def _read_inverse_covariance(parameters: Mapping[str, ArrayLike], n_features: int) -> Floats:
    key = "VI" if "VI" in parameters else "V"
    if key not in parameters:
        raise ValueError("the mahalanobis metric needs metric_params={'VI': inverse covariance} or {'V': covariance}")
    matrix = read_parameter_array(parameters[key], f"metric_params['{key}']", (n_features, n_features))
    return matrix if key == "VI" else _invert_covariance(matrix)


def _invert_covariance(covariance: Floats) -> Floats:
    """Invert by Gauss-Jordan elimination in the reference's order of operations. LAPACK's result varies by CPU.

    A positive definite matrix needs no row exchanges. Each pivot is the variance of a column that the
    earlier columns leave unexplained, so one that is only rounding error means a singular matrix.
    """
    inverse = covariance.copy()
    with np.errstate(over="ignore", invalid="ignore"):
        for index, variance in enumerate(np.abs(np.diag(covariance))):
            pivot = inverse[index, index]
            multiples = inverse[:, index].copy()
            if pivot < -1e-6 * variance:
                raise ValueError("metric_params['V'] is not positive semi-definite, so it is not a covariance matrix")
            if pivot <= 1e-13 * variance:
                raise ValueError("metric_params['V'] is singular; pass its pseudo-inverse as 'VI'")
            multiples[index] = 0
            inverse[:, index] = 0
            inverse[index, index] = 1
            inverse[index] /= pivot
            inverse -= np.multiply.outer(multiples, inverse[index])
    if not np.isfinite(inverse).all():
        raise ValueError("metric_params['V'] is too small to invert in float64; rescale the columns")
    return inverse


def _compute_cholesky(matrix: Floats) -> Floats:
    """Return the lower factor in the reference's order of operations. A singular matrix gives zero columns."""
    remainder = (matrix + matrix.T) / 2
    lower = np.zeros_like(matrix)
    for index, diagonal in enumerate(np.diag(matrix)):
        pivot = remainder[index, index]
        if pivot > 1e-13 * diagonal:
            column = lower[index:, index] = remainder[index:, index] / math.sqrt(pivot)
            remainder[index:, index:] -= np.multiply.outer(column, column)
    deviations = np.sqrt(np.abs(np.diag(matrix)))
    if not (np.abs(remainder) <= 1e-6 * np.multiply.outer(deviations, deviations)).all():
        raise ValueError("the Mahalanobis matrix in metric_params is not positive semi-definite")
    return lower
