"""The base class of the estimators that have a `NeighborsModel`."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from knn_native._estimators.attributes import fitted_attribute
from knn_native._estimators.base import BaseEstimator, FittedState
from knn_native._metadata.row_metadata import NO_METADATA, MetadataArguments
from knn_native._model.calibration import CalibrationState
from knn_native._model.config import DEFAULT_K, QUERY_PARAMETERS, ModelConfig
from knn_native._model.effective_metric import copy_containers
from knn_native._model.fitting import FitInput, check_config_for_data, fit_model, has_intervals, read_fit_input
from knn_native._model.model import NeighborsModel
from knn_native._model.plan import QueryPlan
from knn_native._model.saved_calibration import restore_neighbor_calibration, serialize_neighbor_calibration
from knn_native._model.saved_fields import check_metric_parameters
from knn_native._model.serialization import Contents, deserialize_model, serialize_model, serialize_rows
from knn_native._model.writes import append_rows, rename_classes
from knn_native._native.query_plan import CachedPlan
from knn_native._tuning.leave_one_out import MAX_K
from knn_native._types import Algorithm, Array, ArrayLike, Floats, MetricLike, Scale
from knn_native._validation.feature_names import UNNAMED_TYPES, warn_of_feature_names
from knn_native._validation.parameters import check_integer, is_auto

if TYPE_CHECKING:
    from sklearn.utils import Tags


class NeighborsBase(BaseEstimator[NeighborsModel]):
    _predicts_within_radius: ClassVar[bool] = False
    _config_names: ClassVar[tuple[str, ...]]  # the parameters that are fields of `ModelConfig`
    _query_names: ClassVar[tuple[str, ...]]  # those of them that a query plan depends on

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_saved_name" in vars(cls):
            cls._config_names = tuple(name for name in cls._saved_defaults if name in ModelConfig._fields)
            cls._query_names = tuple(name for name in cls._config_names if name in QUERY_PARAMETERS)

    def _set_search_parameters(
        self,
        algorithm: Algorithm,
        leaf_size: int,
        metric: MetricLike,
        p: float,
        metric_params: Mapping[str, ArrayLike] | None,
        n_jobs: int | None,
        scale: Scale | None,
        feature_weights: ArrayLike,
    ) -> None:
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.scale = scale
        self.feature_weights = feature_weights

    @fitted_attribute
    def n_features_in_(self) -> int:
        return self._get_model().training_set.n_features

    @fitted_attribute
    def feature_names_in_(self) -> Array:
        names = self._get_model().training_set.names
        if names is None:
            raise AttributeError("feature_names_in_ exists only after a fit on a data frame with named columns")
        return np.array(names, dtype=object)

    @fitted_attribute
    def n_samples_fit_(self) -> int:
        return self._get_model().training_set.n_samples

    @fitted_attribute
    def feature_weights_(self) -> Floats:
        return self._get_model().get_feature_weights()

    @fitted_attribute
    def algorithm_(self) -> Literal["kd_tree", "brute"]:
        return self._get_model().training_set.index.algorithm

    @fitted_attribute
    def effective_metric_(self) -> str | Callable[..., float]:
        return self._get_model().effective_metric.metric

    @fitted_attribute
    def effective_metric_params_(self) -> dict[str, ArrayLike]:
        parameters: dict[str, ArrayLike] = copy_containers(self._get_model().effective_metric.parameters)
        return parameters

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        metric = self.metric if isinstance(self.metric, str) else None
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = metric == "nan_euclidean"
        tags.input_tags.pairwise = tags.input_tags.positive_only = metric == "precomputed"
        return tags

    def _make_config(self) -> ModelConfig:
        parameters = {name: getattr(self, name) for name in self._config_names}
        return ModelConfig(type(self).__name__, self._estimator_type, self._predicts_within_radius, **parameters)

    def _get_plan(self, X: ArrayLike = None) -> QueryPlan:
        """Return the plan for the current model and parameters, and warn if X's feature names are inconsistent."""
        fitted = self._fitted or self._raise_not_fitted()
        cached = fitted.cached_plan
        if cached is None or not cached.matches(self):
            cached = self._cache_plan(fitted)
        if X is not None and (type(X) not in UNNAMED_TYPES or fitted.model.training_set.names):
            self._warn_of_feature_names(fitted.model, X)
        return cached.plan

    def _cache_plan(self, fitted: FittedState[NeighborsModel]) -> "CachedPlan[QueryPlan]":
        cached = CachedPlan(self, self._query_names, lambda: QueryPlan(fitted.model, self._make_config()))
        fitted.cached_plan = cached
        return cached

    def _warn_of_feature_names(self, model: NeighborsModel, X: ArrayLike) -> None:
        """Encoded rows are passed as arrays, and the columns of precomputed distances are not features."""
        if not (model.is_encoded or model.training_set.space.is_precomputed):
            warn_of_feature_names(X, model.training_set.names, model.training_set.n_features, type(self).__name__)

    def _get_index_k(self, config: ModelConfig) -> int:
        """Validate `n_neighbors`, and return the k that the index is optimised for."""
        if config.is_tunable and is_auto(config.n_neighbors):
            return MAX_K // 2
        if config.n_neighbors is None and "radius" in self._config_names:  # for radius queries only
            return DEFAULT_K
        return check_integer(config.n_neighbors, "n_neighbors")

    def _check_parameters(self) -> None:
        config = self._make_config()
        self._get_index_k(config)
        config.check()

    def _check_saved_parameters(self, model: NeighborsModel) -> None:
        self._check_parameters()
        check_metric_parameters(self.metric, self.p, self.metric_params, self.feature_weights)
        check_config_for_data(self._make_config(), model.training_set.space, model.targets)

    def _read_fit_input(self, config: ModelConfig, X: ArrayLike, y: ArrayLike, metadata: MetadataArguments) -> FitInput:
        self._check_parameters()
        if isinstance(X, NeighborsBase):  # scikit-learn accepts an estimator or a tree in place of its rows
            X = X._get_model().training_set.get_rows()
        elif hasattr(type(X), "query_radius"):
            X = X.data
        return read_fit_input(config, X, y, metadata, self._get_index_k(config))

    def _fit_model(self, X: ArrayLike, y: ArrayLike, metadata: MetadataArguments = NO_METADATA) -> NeighborsModel:
        config = self._make_config()
        return fit_model(config, self._read_fit_input(config, X, y, metadata))

    def _append_rows(self, X: ArrayLike, y: ArrayLike, metadata: MetadataArguments = NO_METADATA) -> NeighborsModel:
        if self._fitted is None:
            return self._fit_model(X, y, metadata)
        self._warn_of_feature_names(self._fitted.model, X)
        return append_rows(self._fitted.model, self._make_config(), X, y, metadata)

    def _with_attribute(self, model: NeighborsModel, name: str, value: ArrayLike) -> NeighborsModel:
        """As in scikit-learn, setting `classes_` renames the predicted classes."""
        if name == "classes_" and value is not None:
            return rename_classes(model, self._make_config(), value)
        if name != "feature_names_in_":
            return model
        names = None if value is None else tuple(map(str, value))
        feature_count = model.training_set.n_features
        if names is not None and len(names) != feature_count:
            raise ValueError(f"{name} must have {feature_count} names, not {len(names)}")
        return model._replace(training_set=model.training_set.with_names(names))

    def _serialize(self, model: NeighborsModel) -> dict[str, object]:
        rows = serialize_rows(model.training_set.get_rows())
        return self._make_header() | {"rows": rows} | serialize_model(model) | self._serialize_calibration(model)

    def _serialize_calibration(self, model: NeighborsModel, is_complete: bool = False) -> dict[str, object]:
        return serialize_neighbor_calibration(model, self._make_config(), is_complete) if model.calibration else {}

    def _deserialize(self, contents: Contents) -> NeighborsModel:
        config = self._make_config()
        model = deserialize_model(contents, config)
        return restore_neighbor_calibration(contents, model) if has_intervals(config) else model

    def _discard_caches(self) -> None:
        with self._get_write_lock():
            model = self._get_model()
            state = model.calibration and CalibrationState(model.calibration.usage)
            self._fitted = FittedState(model._replace(calibration=state))


def get_plan(estimator: NeighborsBase) -> QueryPlan:
    return estimator._get_plan()
