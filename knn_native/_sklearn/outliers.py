"""Outlier detection by the local outlier factor."""

from collections.abc import Callable, Mapping
from typing import Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from knn_native._aggregate.densities import LocalDensities
from knn_native._estimators import methods
from knn_native._estimators.attributes import fitted_attribute
from knn_native._estimators.kneighbors_mixin import KNeighborsMixin
from knn_native._metadata.row_metadata import NO_METADATA, MetadataArguments
from knn_native._model.fitting import fit_model
from knn_native._model.model import NeighborsModel
from knn_native._model.serialization import Contents
from knn_native._native import in_default_float_mode
from knn_native._search.interface import TopK
from knn_native._types import Algorithm, ArrayLike, Floats, Integers, MetricLike, Scale
from knn_native._utils.warnings import warn_caller
from knn_native._validation.parameters import check_real, is_auto

AUTO_OFFSET = -1.5  # the paper's threshold
_NOVELTY_REMEDY = (
    "use novelty=True to score new rows, or fit_predict and negative_outlier_factor_ for the training rows"
)


def _require_novelty(expected: bool, method: str, remedy: str) -> Callable[["LocalOutlierFactor"], bool]:
    def check_novelty(estimator: "LocalOutlierFactor") -> bool:
        if bool(estimator.novelty) != expected:
            raise AttributeError(f"{method} is not available when novelty={not expected}: {remedy}")
        return True

    return check_novelty


def _get_densities(model: NeighborsModel) -> LocalDensities:
    assert model.densities is not None
    return model.densities


class LocalOutlierFactor(KNeighborsMixin, OutlierMixin, BaseEstimator):  # type: ignore[misc]
    """Finds the rows whose local density is much lower than their neighbours' densities.

    Parameters
    ----------
    n_neighbors : int
        If there are not that many other rows, all of them are used.
    contamination : "auto" or float
        The fraction of the training rows that are outliers, up to 0.5. With "auto", it is those with a factor over 1.5.
    novelty : bool
        True offers `predict`, `decision_function` and `score_samples`, for new rows. False offers `fit_predict`.
    algorithm, leaf_size, metric, p, metric_params, n_jobs, scale, feature_weights
        As for `NearestNeighbors`.

    Attributes
    ----------
    negative_outlier_factor_ : ndarray of shape (n_samples,)
        Minus each training row's outlier factor: about -1 for an inlier, and lower for an outlier.
    offset_ : float
        The score below which a row is an outlier.
    n_neighbors_ : int
        The number of neighbours in use.

    Examples
    --------
    >>> from knn_native import LocalOutlierFactor
    >>> LocalOutlierFactor(2).fit_predict([[0], [1], [2], [50]]).tolist()
    [1, 1, 1, -1]
    """

    _saved_name = "LocalOutlierFactor"

    save = methods.save

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricLike = "minkowski",
        p: float = 2,
        metric_params: Mapping[str, ArrayLike] | None = None,
        contamination: float | Literal["auto"] = "auto",
        novelty: bool = False,
        n_jobs: int | None = None,
        scale: Scale | None = None,
        feature_weights: ArrayLike = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.contamination = contamination
        self.novelty = novelty
        self._set_search_parameters(algorithm, leaf_size, metric, p, metric_params, n_jobs, scale, feature_weights)

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Index a copy of the training rows, and score each of them against the others.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import LocalOutlierFactor
        >>> LocalOutlierFactor(2).fit([[0], [1], [2], [50]]).negative_outlier_factor_.round()
        array([ -1.,  -1.,  -1., -28.])
        """
        return self._update_model(self._fit_model, X, y)

    @available_if(_require_novelty(False, "fit_predict", "use novelty=False to label the training rows"))  # type: ignore[untyped-decorator]
    def fit_predict(self, X: ArrayLike, y: object = None) -> Integers:
        """Fit, and predict which training rows are outliers. It needs novelty=False.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        y : ignored

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            1 for an inlier and -1 for an outlier.

        Examples
        --------
        >>> from knn_native import LocalOutlierFactor
        >>> LocalOutlierFactor(2).fit_predict([[0], [1], [2], [50]]).tolist()
        [1, 1, 1, -1]
        """
        return self.fit(X)._to_labels(self.negative_outlier_factor_)

    @available_if(_require_novelty(True, "predict", _NOVELTY_REMEDY))  # type: ignore[untyped-decorator]
    def predict(self, X: ArrayLike = None) -> Integers:
        """Predict which new rows are outliers. It needs novelty=True.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            With None, the queries are the training rows, and each is left out of its own neighbours.

        Returns
        -------
        labels : ndarray of shape (n_queries,)
            1 for an inlier and -1 for an outlier.

        Examples
        --------
        >>> from knn_native import LocalOutlierFactor
        >>> model = LocalOutlierFactor(2, novelty=True).fit([[0], [1], [2], [3]])
        >>> model.predict([[1.5], [50]]).tolist()
        [1, -1]
        """
        return self._to_labels(self._score_samples(X))

    @available_if(_require_novelty(True, "decision_function", _NOVELTY_REMEDY))  # type: ignore[untyped-decorator]
    def decision_function(self, X: ArrayLike) -> Floats:
        """Score new rows so that outliers are negative. It needs novelty=True.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)

        Returns
        -------
        scores : ndarray of shape (n_queries,)
            `score_samples(X)` minus `offset_`.

        Examples
        --------
        >>> from knn_native import LocalOutlierFactor
        >>> model = LocalOutlierFactor(2, novelty=True).fit([[0], [1], [2], [3]])
        >>> model.decision_function([[1.5], [50]]).round(1)
        array([  0.8, -30.2])
        """
        return self._score_samples(X) - self.offset_

    @available_if(_require_novelty(True, "score_samples", _NOVELTY_REMEDY))  # type: ignore[untyped-decorator]
    def score_samples(self, X: ArrayLike) -> Floats:
        """Minus each new row's local outlier factor. It needs novelty=True.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)

        Returns
        -------
        scores : ndarray of shape (n_queries,)
            About -1 for an inlier, and lower for an outlier.

        Examples
        --------
        >>> from knn_native import LocalOutlierFactor
        >>> model = LocalOutlierFactor(2, novelty=True).fit([[0], [1], [2], [3]])
        >>> model.score_samples([[1.5], [50]]).round(1)
        array([ -0.7, -31.7])
        """
        return self._score_samples(X)

    @fitted_attribute
    def n_neighbors_(self) -> int:
        return self._get_model().index_config.k

    @fitted_attribute
    def negative_outlier_factor_(self) -> Floats:
        return _get_densities(self._get_model()).scores.copy()

    @fitted_attribute
    def offset_(self) -> float:
        """The score below which a row is an outlier."""
        densities = _get_densities(self._get_model())
        contamination = self._read_contamination()
        return AUTO_OFFSET if contamination is None else densities.compute_quantile(contamination)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "outlier_detector"
        return tags

    def _to_labels(self, scores: Floats) -> Integers:
        return np.where(scores < self.offset_, -1, 1)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not isinstance(self.novelty, int | np.bool_):
            raise TypeError(f"novelty must be True or False, not {self.novelty!r}")
        self._read_contamination()

    def _read_contamination(self) -> float | None:
        """Return None for "auto"."""
        if is_auto(self.contamination):
            return None
        contamination = check_real(self.contamination, "contamination")
        if not 0 < contamination <= 0.5:
            raise ValueError(f"contamination must be 'auto', or above 0 and at most 0.5, not {self.contamination}")
        return contamination

    def _fit_model(self, X: ArrayLike, y: ArrayLike, metadata: MetadataArguments = NO_METADATA) -> NeighborsModel:
        config = self._make_config()
        fit_input = self._read_fit_input(config, X, y, metadata)
        row_count = len(fit_input.rows)
        if row_count == 1:
            raise ValueError("X has 1 sample, and an outlier factor compares a row with others")
        if fit_input.index_config.k > row_count:
            warn_caller(f"X has only {row_count} rows, so n_neighbors will be set to (n_samples - 1).")
        index_config = fit_input.index_config._replace(k=min(fit_input.index_config.k, row_count - 1))
        model = self._with_densities(fit_model(config, fit_input._replace(index_config=index_config)))
        if _get_densities(model).sorted_scores[0] < -1e7:
            message = "X has more equal rows than n_neighbors, so the rows beside them get huge outlier factors."
            warn_caller(f"{message} Raise n_neighbors, or drop the duplicates.")
        return model

    def _deserialize(self, contents: Contents) -> NeighborsModel:
        model = super()._deserialize(contents)
        return model if model.densities else self._with_densities(model)

    def _with_densities(self, model: NeighborsModel) -> NeighborsModel:
        spec = TopK(k=model.index_config.k, n_jobs=self.n_jobs)
        return model._replace(densities=LocalDensities.create(model.training_set, spec))

    @in_default_float_mode
    def _score_samples(self, X: ArrayLike) -> Floats:
        model = self._get_plan(X).model
        spec = TopK(k=model.index_config.k, n_jobs=self.n_jobs)
        return _get_densities(model).score_queries(model.training_set, X, spec)


LocalOutlierFactor.__module__ = "knn_native"  # where pickles find it
