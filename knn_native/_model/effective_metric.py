"""The metric and its parameters as `fit` read them, which later edits of the estimator's parameters do not change."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from knn_native._columns import frames
from knn_native._metrics.registry import Metric
from knn_native._types import ArrayLike


class EffectiveMetric(NamedTuple):
    """The values of `effective_metric_` and `effective_metric_params_`."""

    metric: str | Callable[..., float]
    parameters: dict[str, ArrayLike]


def copy_containers(value: Any) -> Any:
    """Copy arrays, Series, lists and dicts recursively. Other objects are shared, since they may not be copyable."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copy_containers, value))
    if type(value) is np.ndarray or frames.detect_container(value) in ("pandas series", "pandas frame"):
        return value.copy()
    return value


def describe_metric(metric: Metric, metric_argument: object, metric_params: object) -> EffectiveMetric:
    """`metric` is what `read_metric` returned for the other two arguments."""
    parameters = copy_containers(dict(metric_params)) if isinstance(metric_params, Mapping) else {}
    if metric.function and callable(metric_argument):
        return EffectiveMetric(metric_argument, parameters)
    if metric.name == "minkowski" or (metric.factors is not None and metric.name != "seuclidean"):
        return EffectiveMetric("minkowski", {"w": None, **parameters, "p": metric.p})
    other_parameters = {key: value for key, value in parameters.items() if key not in ("p", "w")}
    return EffectiveMetric(metric.function or metric.name, other_parameters)
