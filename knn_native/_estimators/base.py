"""scikit-learn's estimator protocol, and the ownership of a fitted model.

scikit-learn is imported only inside the methods that it alone calls.
"""

import copy
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, Self, TypeVar, cast

from knn_native._estimators.attributes import ASSIGNED
from knn_native._estimators.display import format_call, format_html
from knn_native._model.config import EstimatorType
from knn_native._model.model import NeighborsModel
from knn_native._model.plan import QueryPlan
from knn_native._model.saved_fields import check_target_keys
from knn_native._model.serialization import Contents
from knn_native._native import in_default_float_mode
from knn_native._native.query_plan import CachedPlan
from knn_native._types import ArrayLike
from knn_native._utils.sklearn_exceptions import raise_not_fitted

if TYPE_CHECKING:
    from sklearn.utils import Tags
    from sklearn.utils.metadata_routing import MetadataRequest

ModelT = TypeVar("ModelT")
# Keyed by process id and `id(estimator)`: a subclass may define `__eq__`, which also makes it unhashable.
_WRITE_LOCKS: dict[tuple[int, int], threading.Lock] = {}


@dataclass(slots=True, eq=False)
class FittedState(Generic[ModelT]):
    """A model and its cached plan. A write replaces both in one assignment, so a plan cannot outlive its model."""

    model: ModelT
    cached_plan: "CachedPlan[QueryPlan] | None" = None


class BaseEstimator(Generic[ModelT]):
    _estimator_type: ClassVar[EstimatorType] = None
    _saved_name: ClassVar[str]  # the name of the class, and of any subclass of it, in a saved file
    _saved_defaults: ClassVar[dict[str, object]]  # of the library's own class; a subclass may have other parameters
    _fitted: FittedState[ModelT] | None = None
    _metadata_request: "MetadataRequest"  # set by the `set_*_request` methods; `clone` copies it by this name

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_saved_name" in vars(cls):
            cls._saved_defaults = cls._get_defaults()

    @classmethod
    def _get_defaults(cls) -> dict[str, object]:
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        return {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }

    def get_params(self, deep: bool = True) -> dict[str, ArrayLike]:
        """The constructor's arguments.

        Parameters
        ----------
        deep : bool, default=True
            Accepted for compatibility with scikit-learn. No parameter is itself an estimator.

        Returns
        -------
        params : dict

        Examples
        --------
        >>> from knn_native import KNeighborsRegressor
        >>> KNeighborsRegressor(3).get_params()["n_neighbors"]
        3
        """
        return {name: getattr(self, name) for name in sorted(self._get_defaults())}

    def set_params(self, **params: object) -> Self:
        """Set constructor arguments. Their values are checked when they are next used.

        Those that shape the index, such as `metric` and `scale`, wait for the next `fit`. Others take effect at once.

        Parameters
        ----------
        **params
            Any of the constructor's arguments.

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import KNeighborsRegressor
        >>> KNeighborsRegressor().set_params(weights="distance")
        KNeighborsRegressor(weights='distance')
        """
        valid_names = sorted(self._get_defaults())
        if unknown_names := sorted(params.keys() - valid_names):
            raise ValueError(
                f"Invalid parameter {unknown_names[0]!r} for {self!r}. Valid parameters are: {valid_names}."
            )
        vars(self).update(params)
        # A callable is compared by identity, so this call is the only sign that its attributes were edited.
        if self._fitted and callable(params.get("weights")):
            self._discard_caches()
        return self

    def _discard_caches(self) -> None:
        """Discard everything that was computed from the query parameters."""
        raise NotImplementedError

    def get_metadata_routing(self) -> "MetadataRequest":
        """What scikit-learn's meta-estimators should pass to each method. It needs scikit-learn.

        Returns
        -------
        routing : sklearn.utils.metadata_routing.MetadataRequest

        Examples
        --------
        >>> from knn_native import KNeighborsRegressor
        >>> KNeighborsRegressor().get_metadata_routing().score.requests
        {'sample_weight': None}
        """
        from sklearn.utils.metadata_routing import MetadataRequest

        if hasattr(self, "_metadata_request"):
            return copy.deepcopy(self._metadata_request)  # shallow copies of the estimator share the stored one
        request = MetadataRequest(owner=type(self).__name__)
        if self._estimator_type:
            request.score.add_request(param="sample_weight", alias=None)
        if self._estimator_type == "classifier":
            request.partial_fit.add_request(param="classes", alias=None)
        return request

    def __repr__(self) -> str:
        return format_call(type(self).__name__, self.get_params(), self._get_defaults())

    def _repr_html_(self) -> str:
        return format_html(self, self.get_params(), self._get_defaults())

    def __sklearn_tags__(self) -> "Tags":
        from sklearn.utils import ClassifierTags, RegressorTags, Tags, TargetTags

        estimator_type = self._estimator_type
        return Tags(
            estimator_type=estimator_type,
            target_tags=TargetTags(required=estimator_type is not None, multi_output=True),
            classifier_tags=ClassifierTags(multi_label=True) if estimator_type == "classifier" else None,
            regressor_tags=RegressorTags() if estimator_type == "regressor" else None,
        )

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    def _raise_not_fitted(self) -> NoReturn:
        raise_not_fitted(type(self).__name__)

    def _get_model(self) -> ModelT:
        return (self._fitted or self._raise_not_fitted()).model

    def _get_write_lock(self) -> threading.Lock:
        """Each process has its own, since a fork may copy a lock that is acquired."""
        key = os.getpid(), id(self)
        if key not in _WRITE_LOCKS:
            weakref.finalize(self, _WRITE_LOCKS.pop, key, None)
        return _WRITE_LOCKS.setdefault(key, threading.Lock())

    @in_default_float_mode
    def _update_model(self, make_model: Callable[..., ModelT], *arguments: ArrayLike) -> Self:
        """Replace the model atomically, so that readers need no lock. Writers are serialised."""
        with self._get_write_lock():
            self._fitted = FittedState(make_model(*arguments))
            vars(self).pop(ASSIGNED, None)
        return self

    def _assign_attribute(self, name: str, value: tuple[ArrayLike, ...]) -> None:
        """Record that the user has set a fitted attribute to `value[0]`, or has deleted it."""
        with self._get_write_lock():
            if self._fitted is not None:
                self._fitted = FittedState(self._with_attribute(self._fitted.model, name, value[0] if value else None))
            vars(self)[ASSIGNED] = vars(self).get(ASSIGNED, {}) | {name: value}

    def _with_attribute(self, model: ModelT, name: str, value: ArrayLike) -> ModelT:
        """Return the model after the user sets a fitted attribute. Most attributes do not affect it."""
        return model

    def _check_parameters(self) -> None:
        """Raise if a parameter is invalid for any data."""
        raise NotImplementedError

    def _check_saved_parameters(self, model: ModelT) -> None:
        """Raise if a parameter is invalid for this model. `load` checks it, and `save` too, so that its file opens."""
        self._check_parameters()

    def _serialize(self, model: ModelT) -> dict[str, object]:
        raise NotImplementedError

    def _serialize_calibration(self, model: ModelT, is_complete: bool = False) -> dict[str, object]:
        """Return the saved entries for intervals. With `is_complete`, no interval needs O(n) work after a load."""
        return {}

    def _get_neighbors_model(self, model: ModelT) -> NeighborsModel:
        """Return the part of `model` that has the index."""
        return cast(NeighborsModel, model)

    def _deserialize(self, contents: Contents) -> ModelT:
        raise NotImplementedError

    def _make_header(self) -> dict[str, object]:
        parameters = {name: getattr(self, name) for name in self._saved_defaults}
        return {"estimator": self._saved_name, "parameters": parameters}

    def __getstate__(self) -> dict[str, object]:
        """A pickle has the contents of a saved file, since an index's layout is specific to one CPU."""
        state = vars(self).copy()
        fitted = state.get("_fitted")
        return state | {"_fitted": fitted and self._serialize(fitted.model)}

    @in_default_float_mode
    def __setstate__(self, state: Mapping[str, Any]) -> None:
        # The defaults supply any parameter that was added after the pickle was written.
        vars(self).update({**self._saved_defaults, **state, "_fitted": None})
        contents = state.get("_fitted")
        if contents is not None:
            contents = contents if isinstance(contents, dict) else contents.migrate(self)  # see knn_native._migration
            self._fitted = FittedState(self._deserialize(contents))

    def __copy__(self) -> Self:
        """The model is immutable, so copies share it."""
        duplicate = type(self).__new__(type(self))
        vars(duplicate).update(vars(self))
        if fitted := duplicate._fitted:
            duplicate._fitted = FittedState(fitted.model, fitted.cached_plan)
        return duplicate


EstimatorT = TypeVar("EstimatorT", bound=BaseEstimator[Any])


def get_model(estimator: BaseEstimator[ModelT]) -> ModelT:
    return estimator._get_model()


def set_model(estimator: EstimatorT, model: object) -> EstimatorT:
    """Make `estimator` a fitted estimator of `model`, and return it."""
    return estimator._update_model(lambda: model)


def restore_estimator(estimator_class: type[EstimatorT], contents: Contents) -> EstimatorT:
    """Validate the contents of a saved file, and return its estimator."""
    estimator = estimator_class(**contents["parameters"])
    check_target_keys(contents, estimator._estimator_type)
    estimator._check_parameters()  # building the index uses some of them
    model = estimator._deserialize(contents)
    estimator._check_saved_parameters(model)
    return set_model(estimator, model)
