"""Estimators whose model is sharded. They share the query methods of the single-machine estimators."""

from typing import TYPE_CHECKING, Self

import dask
import dask.array as da

from knn_native._estimators import classifier, methods, neighbors, regressor, routing
from knn_native._estimators.kneighbors_mixin import KNeighborsMixin
from knn_native._estimators.scores import compute_accuracy, compute_r_squared
from knn_native._metadata.row_metadata import NO_METADATA, MetadataArguments
from knn_native._model.config import ModelConfig
from knn_native._model.model import NeighborsModel
from knn_native._model.serialization import Contents
from knn_native._native import in_default_float_mode
from knn_native._types import ArrayLike
from knn_native._validation.parameters import check_choice
from knn_native.dask import blocks
from knn_native.dask.fitting import (
    check_sharded_config,
    deserialize_sharded_model,
    fit_sharded_model,
    serialize_sharded_model,
)
from knn_native.dask.index import raise_unsupported

_SINGLE_MACHINE_METHODS = (
    "save",
    "partial_fit",
    "remove",
    "get_rows",
    "explain",
    "predict_interval",
    "predict_quantiles",
    "radius_neighbors",
    "radius_neighbors_graph",
)


class _ShardedBase(KNeighborsMixin):
    ids_ = methods.ids_
    set_fit_request = routing.set_fit_request

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike = None,
        *,
        ids: None = None,
        attributes: None = None,
        groups: None = None,
        times: None = None,
        row_weight: None = None,
    ) -> Self:
        """Build an index for each block of X, on Dask's workers.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features), in memory or of Dask's
        y : array or frame of shape (n_samples,) or (n_samples, n_outputs), in memory or of Dask's
            `NearestNeighbors` ignores it.
        ids, attributes, groups, times, row_weight : None
            Row metadata is not supported.

        Returns
        -------
        self

        Examples
        --------
        >>> import dask.array as da
        >>> from knn_native.dask import NearestNeighbors
        >>> NearestNeighbors().fit(da.arange(100, chunks=25)[:, None]).n_samples_fit_
        100
        """
        return self._update_model(self._fit_model, X, y, MetadataArguments(ids, attributes, groups, times, row_weight))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            """Explain the absence of a single-machine method. Otherwise repeat the lookup, to raise its own error."""
            if name in _SINGLE_MACHINE_METHODS:
                raise_unsupported(name)
            return object.__getattribute__(self, name)

    def _make_config(self) -> ModelConfig:
        config = super()._make_config()
        check_choice(config.aggregate, "aggregate, in knn_native.dask,", ("mean", "median"))
        if config.class_weight is not None:
            raise ValueError(f"knn_native.dask does not support class_weight, got {config.class_weight!r}")
        return config

    def _fit_model(self, X: ArrayLike, y: ArrayLike, metadata: MetadataArguments = NO_METADATA) -> NeighborsModel:
        if names := metadata.list_passed_names():
            raise_unsupported(" and ".join(names))
        self._check_parameters()
        config = self._make_config()
        check_sharded_config(config)
        return fit_sharded_model(config, X, y, self._get_index_k(config))

    def _serialize(self, model: NeighborsModel) -> dict[str, object]:
        return serialize_sharded_model(model)

    def _deserialize(self, contents: Contents) -> NeighborsModel:
        return deserialize_sharded_model(contents, super()._make_config())


@in_default_float_mode
def score(
    self: _ShardedBase, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, *, where: ArrayLike = None
) -> float:
    """The same score as on one machine: a regressor's R², or a classifier's accuracy.

    Parameters
    ----------
    X, y, sample_weight : arrays or frames, in memory or of Dask's
        The predictions, y and the weights are gathered in memory.
    where : None
        Filters are not supported.

    Returns
    -------
    score : float

    Examples
    --------
    >>> import dask.array as da
    >>> from knn_native.dask import KNeighborsRegressor
    >>> X = da.arange(100, chunks=25)[:, None]
    >>> KNeighborsRegressor(1).fit(X, X[:, 0]).score(X, X[:, 0])
    1.0
    """
    lazy_inputs = blocks.split_inputs(X=X, y=y, sample_weight=sample_weight)
    predicted = methods.predict(self, lazy_inputs.pop("X", X), where=where)
    pending = {name: values.blocks for name, values in lazy_inputs.items()}
    if isinstance(predicted, da.Array):
        # Optimising the predictions on their own could duplicate the tasks that they share with y.
        pending["predicted"] = list(predicted.to_delayed(optimize_graph=False).ravel())
    (computed,) = dask.compute(pending)
    arguments = {"predicted": predicted, "y": y, "sample_weight": sample_weight}
    arguments.update({name: blocks.concatenate_blocks(parts, name) for name, parts in computed.items()})
    compute_score = compute_r_squared if self._estimator_type == "regressor" else compute_accuracy
    return compute_score(**arguments, estimator_name=type(self).__name__)


class KNeighborsRegressor(_ShardedBase):
    """`knn_native.KNeighborsRegressor`, with its training rows left on Dask's workers.

    `fit` takes a Dask array or frame, and builds an index for each block. Queries in memory are answered at once, and
    Dask queries get Dask results. The answers equal those of one machine, bit for bit.

    Parameters
    ----------
    The same as for `knn_native.KNeighborsRegressor`
        docs/scaling-out.md lists the few that are refused.

    Examples
    --------
    >>> import dask.array as da
    >>> from knn_native.dask import KNeighborsRegressor
    >>> X = da.arange(100, chunks=25)[:, None]
    >>> KNeighborsRegressor(2).fit(X, 10 * X[:, 0]).predict([[24.5]])
    array([245.])
    """

    _estimator_type = "regressor"
    _saved_name = "KNeighborsRegressor"

    __init__ = regressor.KNeighborsRegressor.__init__
    predict = methods.predict
    predict_one = methods.predict_one
    score = score
    set_predict_request = routing.set_predict_request
    set_score_request = routing.set_score_request


class KNeighborsClassifier(_ShardedBase):
    """`knn_native.KNeighborsClassifier`, with its training rows left on Dask's workers.

    `fit` takes a Dask array or frame, and builds an index for each block. Queries in memory are answered at once, and
    Dask queries get Dask results. The answers equal those of one machine, bit for bit.

    Parameters
    ----------
    The same as for `knn_native.KNeighborsClassifier`
        docs/scaling-out.md lists the few that are refused.

    Examples
    --------
    >>> import dask.array as da
    >>> from knn_native.dask import KNeighborsClassifier
    >>> X = da.arange(100, chunks=25)[:, None]
    >>> KNeighborsClassifier(3).fit(X, X[:, 0] >= 50).predict(X[48:52]).compute().tolist()
    [False, False, True, True]
    """

    _estimator_type = "classifier"
    _saved_name = "KNeighborsClassifier"

    __init__ = classifier.KNeighborsClassifier.__init__
    predict = methods.predict
    predict_one = methods.predict_one
    predict_proba = classifier.ClassifierMixin.predict_proba
    score = score
    classes_ = classifier.ClassifierMixin.classes_
    outputs_2d_ = classifier.ClassifierMixin.outputs_2d_
    set_predict_request = routing.set_predict_request
    set_score_request = routing.set_score_request


class NearestNeighbors(_ShardedBase):
    """`knn_native.NearestNeighbors`, with its training rows left on Dask's workers.

    `fit` takes a Dask array or frame, and builds an index for each block. Queries in memory are answered at once, and
    Dask queries get Dask results. The answers equal those of one machine, bit for bit.

    Parameters
    ----------
    The same as for `knn_native.NearestNeighbors`
        docs/scaling-out.md lists the few that are refused.

    Examples
    --------
    >>> import dask.array as da
    >>> from knn_native.dask import NearestNeighbors
    >>> X = da.arange(100, chunks=25)[:, None]
    >>> NearestNeighbors(2).fit(X).kneighbors([[24.5]], return_distance=False)
    array([[24, 25]])
    """

    _saved_name = "NearestNeighbors"

    __init__ = neighbors.NearestNeighbors.__init__
