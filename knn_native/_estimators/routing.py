"""The `set_*_request` methods of scikit-learn's metadata routing. A class binds those for the methods that it has."""

from collections.abc import Mapping
from typing import TypeAlias

from knn_native._estimators.base import EstimatorT
from knn_native._metadata.row_metadata import MetadataArguments

Alias: TypeAlias = bool | str | None
UNCHANGED = "$UNCHANGED$"  # scikit-learn's sentinel for a request that keeps its current alias


def _add_requests(estimator: EstimatorT, method: str, aliases: Mapping[str, Alias]) -> EstimatorT:
    request = estimator.get_metadata_routing()
    for name, alias in aliases.items():
        if alias != UNCHANGED:
            getattr(request, method).add_request(param=name, alias=alias)
    estimator._metadata_request = request
    return estimator


def _list_metadata_keywords(estimator: EstimatorT) -> tuple[str, ...]:
    """Only regressors and classifiers take `row_weight`."""
    return tuple(name for name in MetadataArguments._fields if name != "row_weight" or estimator._estimator_type)


def _check_keywords(method: str, aliases: Mapping[str, Alias], keywords: tuple[str, ...]) -> None:
    for name in aliases:
        if name not in keywords:
            raise TypeError(f"{method} takes no {name!r}")


def set_fit_request(self: EstimatorT, **aliases: Alias) -> EstimatorT:
    """Set which keywords scikit-learn's metadata routing should pass to `fit`.

    Parameters
    ----------
    **aliases : bool, str or None, for `ids`, `attributes`, `groups`, `times` or a predictor's `row_weight`
        True to pass it, False not to, None to raise if it is given, or the alias that the meta-estimator gets.

    Returns
    -------
    self

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor
    >>> KNeighborsRegressor().set_fit_request(groups=True).get_metadata_routing().fit.requests
    {'groups': True}
    """
    _check_keywords("fit", aliases, _list_metadata_keywords(self))
    return _add_requests(self, "fit", aliases)


def set_partial_fit_request(self: EstimatorT, **aliases: Alias) -> EstimatorT:
    """Set which keywords scikit-learn's metadata routing should pass to `partial_fit`.

    Parameters
    ----------
    **aliases : bool, str or None, for any keyword that `set_fit_request` takes, or a classifier's `classes`
        True to pass it, False not to, None to raise if it is given, or the alias that the meta-estimator gets.

    Returns
    -------
    self

    Examples
    --------
    >>> from knn_native import KNeighborsClassifier
    >>> KNeighborsClassifier().set_partial_fit_request(classes=True).get_metadata_routing().partial_fit.requests
    {'classes': True}
    """
    classifier_keywords = ("classes",) if self._estimator_type == "classifier" else ()
    _check_keywords("partial_fit", aliases, _list_metadata_keywords(self) + classifier_keywords)
    return _add_requests(self, "partial_fit", aliases)


def set_predict_request(self: EstimatorT, *, where: Alias = UNCHANGED) -> EstimatorT:
    """Set whether scikit-learn's metadata routing should pass `where` to `predict`.

    Parameters
    ----------
    where : bool, str or None
        True to pass it, False not to, None to raise if it is given, or the alias that the meta-estimator gets.

    Returns
    -------
    self

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor
    >>> KNeighborsRegressor().set_predict_request(where=True).get_metadata_routing().predict.requests
    {'where': True}
    """
    return _add_requests(self, "predict", {"where": where})


def set_score_request(self: EstimatorT, *, sample_weight: Alias = UNCHANGED, where: Alias = UNCHANGED) -> EstimatorT:
    """Set whether scikit-learn's metadata routing should pass `sample_weight` or `where` to `score`.

    Parameters
    ----------
    sample_weight, where : bool, str or None
        True to pass it, False not to, None to raise if it is given, or the alias that the meta-estimator gets.

    Returns
    -------
    self

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor
    >>> KNeighborsRegressor().set_score_request(sample_weight=True).get_metadata_routing().score.requests
    {'sample_weight': True}
    """
    return _add_requests(self, "score", {"sample_weight": sample_weight, "where": where})


def set_predict_proba_request(self: EstimatorT, *, where: Alias = UNCHANGED) -> EstimatorT:
    """Set whether scikit-learn's metadata routing should pass `where` to `predict_proba`.

    Parameters
    ----------
    where : bool, str or None
        True to pass it, False not to, None to raise if it is given, or the alias that the meta-estimator gets.

    Returns
    -------
    self

    Examples
    --------
    >>> from knn_native import KNeighborsClassifier
    >>> KNeighborsClassifier().set_predict_proba_request(where=True).get_metadata_routing().predict_proba.requests
    {'where': True}
    """
    return _add_requests(self, "predict_proba", {"where": where})
