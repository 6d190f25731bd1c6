"""Regression and classification from all the training rows within a radius."""

from collections.abc import Mapping
from typing import Literal, cast

from knn_native._aggregate.outlier_labels import read_outlier_labels
from knn_native._aggregate.vote import ClassLabels
from knn_native._estimators.attributes import fitted_attribute
from knn_native._estimators.classifier import ClassifierMixin
from knn_native._estimators.radius_mixin import RadiusNeighborsMixin
from knn_native._estimators.regressor import RegressorMixin
from knn_native._types import Algorithm, ArrayLike, ClassWeight, MetricLike, Scale, Weights


class RadiusNeighborsRegressor(RegressorMixin, RadiusNeighborsMixin):
    """Predicts the mean target of the training rows within a radius. A query with none gets NaN and a warning.

    Parameters
    ----------
    radius : float, default=1.0
        Training rows at this distance from a query, or nearer, are its neighbours.
    weights, distance_power, algorithm, leaf_size, p, metric, metric_params, n_jobs, scale, feature_weights
        As for `KNeighborsRegressor`, except that there are no kernels, and feature weights cannot be "auto".

    Examples
    --------
    >>> from knn_native import RadiusNeighborsRegressor
    >>> RadiusNeighborsRegressor(1.0).fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[1.5]])
    array([0.5])
    """

    __module__ = "knn_native"  # where pickles find it
    _saved_name = "RadiusNeighborsRegressor"
    _predicts_within_radius = True

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: MetricLike = "minkowski",
        metric_params: Mapping[str, ArrayLike] | None = None,
        n_jobs: int | None = None,
        scale: Scale | None = None,
        feature_weights: ArrayLike = None,
        distance_power: float = 1,
    ) -> None:
        self.radius = radius
        self.weights = weights
        self.distance_power = distance_power
        self._set_search_parameters(algorithm, leaf_size, metric, p, metric_params, n_jobs, scale, feature_weights)


class RadiusNeighborsClassifier(ClassifierMixin, RadiusNeighborsMixin):
    """Predicts the most frequent class among the training rows within a radius.

    Parameters
    ----------
    radius : float, default=1.0
        Training rows at this distance from a query, or nearer, are its neighbours.
    outlier_label : None, a label, one for each output, or "most_frequent"
        What to predict for a query with no rows within the radius. With None, such a query is an error.
    class_weight : None, "balanced", dict or list of dicts, default=None
        As for `KNeighborsClassifier`.
    weights, distance_power, algorithm, leaf_size, p, metric, metric_params, n_jobs, scale, feature_weights
        As for `KNeighborsRegressor`, except that there are no kernels, and feature weights cannot be "auto".

    Examples
    --------
    >>> from knn_native import RadiusNeighborsClassifier
    >>> model = RadiusNeighborsClassifier(1.0, outlier_label="b").fit([[0], [1], [5]], ["a", "a", "b"])
    >>> model.predict([[0.5], [3], [5]]).tolist()
    ['a', 'b', 'b']
    """

    __module__ = "knn_native"  # where pickles find it
    _saved_name = "RadiusNeighborsClassifier"
    _predicts_within_radius = True

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: MetricLike = "minkowski",
        outlier_label: ArrayLike | Literal["most_frequent"] = None,
        metric_params: Mapping[str, ArrayLike] | None = None,
        n_jobs: int | None = None,
        scale: Scale | None = None,
        feature_weights: ArrayLike = None,
        distance_power: float = 1,
        class_weight: ClassWeight = None,
    ) -> None:
        self.radius = radius
        self.weights = weights
        self.distance_power = distance_power
        self.class_weight = class_weight
        self.outlier_label = outlier_label
        self._set_search_parameters(algorithm, leaf_size, metric, p, metric_params, n_jobs, scale, feature_weights)

    @fitted_attribute
    def outlier_label_(self) -> list[ArrayLike] | None:
        """For each output, the label of a query with no neighbours."""
        model = self._get_model()
        if self.outlier_label is None:
            return None
        return [label[0] for label in read_outlier_labels(self.outlier_label, cast(ClassLabels, model.targets))]
