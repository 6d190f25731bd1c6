"""Public methods that several estimators share. A class binds those that it supports, so it inherits no others."""

import os
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from knn_native._aggregate.class_weights import check_class_weight_keys
from knn_native._aggregate.vote import ClassLabels
from knn_native._estimators.attributes import fitted_attribute
from knn_native._estimators.base import BaseEstimator
from knn_native._estimators.neighbors_base import NeighborsBase
from knn_native._metadata.row_metadata import MetadataArguments
from knn_native._model.model import NeighborsModel
from knn_native._model.serialization import serialize_indexed_model
from knn_native._model.writes import remove_rows
from knn_native._native import in_default_float_mode
from knn_native._types import Array, ArrayLike
from knn_native._validation.labels import get_first_prediction
from knn_native._validation.parameters import check_boolean
from knn_native._validation.rows import read_single_row

if TYPE_CHECKING:
    from knn_native._explain.explanation import Explanation

NeighborsT = TypeVar("NeighborsT", bound=NeighborsBase)


def fit(
    self: NeighborsT,
    X: ArrayLike,
    y: ArrayLike,
    *,
    ids: ArrayLike = None,
    attributes: ArrayLike = None,
    groups: ArrayLike = None,
    times: ArrayLike = None,
    row_weight: ArrayLike = None,
) -> NeighborsT:
    """Index a copy of the training rows, and learn whatever the parameters leave open.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        A regressor's targets, or a classifier's labels.
    ids : array-like of integers or text, or None
        A unique id for each row, by which to `remove` or replace it. By default rows are counted as they arrive.
    attributes : dict of columns, data frame, or None
        Numbers, dates or text to filter on with `where`. They are not features.
    groups : array-like of shape (n_samples,) or None
        Tuning, intervals and X=None never predict a row from the other rows of its group.
    times : array-like of shape (n_samples,) or None
        Tuning, intervals and X=None predict a row only from earlier ones.
    row_weight : array-like of shape (n_samples,) or None
        A positive number for each row, which multiplies its weight as a neighbour and in tuning. It does not change
        which rows are neighbours, so it is not a repeat count.

    Returns
    -------
    self

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor
    >>> KNeighborsRegressor(2).fit([[0], [1], [2]], [10, 20, 30]).n_samples_fit_
    3
    """

    def fit_and_check_model() -> NeighborsModel:
        model = self._fit_model(X, y, MetadataArguments(ids, attributes, groups, times, row_weight))
        if isinstance(model.targets, ClassLabels):
            check_class_weight_keys(self._make_config().class_weight, model.targets)
        return model

    return self._update_model(fit_and_check_model)


def remove(self: NeighborsT, ids: ArrayLike) -> NeighborsT:
    """Remove the training rows with these ids, while other threads may search.

    Every answer is then that of a fit on the rows that are left, with the same scaling, k and weights. Those that
    the model learns are learned again if an outlier or most of the rows are removed, or if the scaling holds a value
    that only the removed rows had.

    Parameters
    ----------
    ids : an id, or a list or array of them
        An unknown or repeated id is an error, and then no row is removed.

    Returns
    -------
    self

    Examples
    --------
    >>> from knn_native import NearestNeighbors
    >>> NearestNeighbors().fit([[0], [1], [2]], ids=["a", "b", "c"]).remove("b").ids_.tolist()
    ['a', 'c']
    """
    return self._update_model(lambda: remove_rows(self._get_model(), self._make_config(), ids))


@in_default_float_mode
def predict(self: NeighborsBase, X: ArrayLike, *, where: ArrayLike = None) -> Array:
    """Predict each row of X.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_queries, n_features), or None
        With None, each training row is predicted from the others.
    where : Expression, dict, boolean mask or None
        The training rows that may be neighbours. An expression of `col`, `row_id` and `within_km` tests their
        attributes and ids. A dict is shorthand for one: a value means equal, a set any of its values, and a tuple
        start <= value < stop, with None for an open end. Each value, start or stop is one for all the queries, or an
        array with one for each. A mask has a boolean for each training row.

    Returns
    -------
    predictions : ndarray of shape (n_queries,) or (n_queries, n_outputs)

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor
    >>> model = KNeighborsRegressor(2).fit([[0], [1], [2]], [10, 20, 30], attributes={"year": [2021, 2024, 2022]})
    >>> model.predict([[0.2]])
    array([15.])
    >>> model.predict([[0.2]], where={"year": (None, 2023)})
    array([20.])
    """
    cached = self._fitted and self._fitted.cached_plan
    if cached and where is None and (results := cached.run_fused(self, "predict", X)):  # saves two Python frames
        return results[0]
    return self._get_plan(X).run("predict", X, where)[0]


@in_default_float_mode
def predict_one(self: NeighborsBase, row: ArrayLike, *, where: ArrayLike = None) -> Any:
    """Predict one row, and return a Python value.

    Parameters
    ----------
    row : list, 1-D array, Series or dict
        A dict or a Series is matched to the training columns by name.
    where : Expression, dict, boolean mask or None
        The training rows that may be neighbours, as for `predict`.

    Returns
    -------
    prediction : Python scalar, or a list if the model has several outputs

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor
    >>> model = KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [10, 20, 30, 40])
    >>> model.predict_one([0.4])
    15.0
    """
    plan = self._get_plan()
    if plan.model.raw_columns:
        from knn_native._tabular.plain_models import view_as_table

        query = view_as_table(plan).encode_row(row)[1]
    else:
        training_set = plan.model.training_set
        query = read_single_row(row, training_set.names, training_set.space.allows_nan)
    return get_first_prediction(plan.run("predict", query, where)[0])


@in_default_float_mode
def explain(self: NeighborsBase, row: ArrayLike, *, where: ArrayLike = None) -> "Explanation":
    """Return the neighbours and the formula that produce `predict_one(row)`.

    Parameters
    ----------
    row : list, 1-D array, Series or dict
        A dict or a Series is matched to the training columns by name.
    where : Expression, dict, boolean mask or None
        The training rows that may be neighbours, as for `predict`.

    Returns
    -------
    explanation : Explanation
        Print it, show it in a notebook, or read its attributes.

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor
    >>> model = KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [10, 20, 30, 40])
    >>> explanation = model.explain([0.4])
    >>> explanation.indices.tolist(), explanation.weights.tolist(), explanation.prediction
    ([0, 1], [0.5, 0.5], 15.0)
    """
    from knn_native._explain.neighbors import explain_prediction

    plan = self._get_plan()
    if plan.model.raw_columns:
        from knn_native._tabular.plain_models import view_as_table

        return view_as_table(plan).explain(row, where, list(range(len(plan.model.raw_columns))))
    training_set = plan.model.training_set
    return explain_prediction(plan, read_single_row(row, training_set.names, training_set.space.allows_nan), where)


@in_default_float_mode
def save(self: BaseEstimator[Any], path: str | os.PathLike[str] | BinaryIO, *, index: bool = False) -> None:
    """Write the fitted model to a file that `knn_native.load` opens, in this version or any later one.

    The file holds only numbers and text, so opening it runs no code. An existing file is left untouched until the
    new one is complete. A model that has a callable parameter cannot be saved, but can be pickled.

    Parameters
    ----------
    path : str, path-like or binary file object
        A path is used exactly as given, with no extension added. A file object is written from its position, and is
        left open. Never open a file that may be mapped for writing: pass its path, which replaces it safely.
    index : bool, default=False
        Whether to save the search index, the sorted ids and attributes, and a regressor's interval calibration too.
        Saving takes longer and the file is larger, but `load` builds nothing, and can map it.

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor, load
    >>> KNeighborsRegressor(1).fit([[0], [1]], [10, 20]).save("model.knn")
    >>> load("model.knn").predict_one([0.9])
    20.0
    """
    from knn_native._io import archive

    check_boolean(index, "index")
    model = self._get_model()
    archive.check_destination(path)
    self._check_saved_parameters(model)
    contents = self._serialize(model)
    if index:
        contents |= self._serialize_calibration(model, is_complete=True)
        contents |= serialize_indexed_model(self._get_neighbors_model(model), getattr(self, "n_jobs", None))
    archive.write(path, contents)


@fitted_attribute
def ids_(self: NeighborsBase) -> Array:
    """The id of each training row, in order."""
    return self._get_model().get_active_ids()


@fitted_attribute
def loo_errors_(self: BaseEstimator[Any]) -> dict[int, float]:
    """For each k that was tried, the leave-one-out mean squared error or error rate."""
    errors = self._get_model().loo_errors
    if errors is None:
        raise AttributeError("loo_errors_ exists only after a fit with n_neighbors='auto'")
    return dict(errors)
