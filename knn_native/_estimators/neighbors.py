"""Neighbour search without targets."""

from collections.abc import Mapping
from typing import Self

from knn_native._estimators import methods, routing, training_rows
from knn_native._estimators.kneighbors_mixin import KNeighborsMixin
from knn_native._estimators.radius_mixin import RadiusNeighborsMixin
from knn_native._metadata.row_metadata import MetadataArguments
from knn_native._types import Algorithm, ArrayLike, MetricLike, Scale


class NearestNeighbors(KNeighborsMixin, RadiusNeighborsMixin):
    """Finds the training rows that are nearest to each query, or within a radius of it.

    It replaces scikit-learn's class of the same name. Among rows at the same distance, the one with the
    lowest index comes first.

    Parameters
    ----------
    n_neighbors : int, default=5
        The default number of neighbours for `kneighbors`.
    radius : float, default=1.0
        The default radius for `radius_neighbors`.
    algorithm, leaf_size, metric, p, metric_params, n_jobs, scale, feature_weights
        As for `KNeighborsRegressor`, except that feature weights cannot be "auto".

    Attributes
    ----------
    feature_weights_, algorithm_, ids_
        As for `KNeighborsRegressor`.
    n_features_in_, feature_names_in_, n_samples_fit_, effective_metric_, effective_metric_params_
        As in scikit-learn.

    Examples
    --------
    >>> from knn_native import NearestNeighbors
    >>> model = NearestNeighbors(n_neighbors=1).fit([[0, 0], [3, 4]], ids=["home", "work"])
    >>> model.kneighbors([[3, 3]], return_ids=True)
    (array([[1.]]), array([['work']], dtype=object))
    """

    __module__ = "knn_native"  # where pickles find it
    _saved_name = "NearestNeighbors"

    remove = methods.remove
    get_rows = training_rows.get_rows
    save = methods.save
    ids_ = methods.ids_
    set_fit_request = routing.set_fit_request
    set_partial_fit_request = routing.set_partial_fit_request

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        radius: float = 1.0,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricLike = "minkowski",
        p: float = 2,
        metric_params: Mapping[str, ArrayLike] | None = None,
        n_jobs: int | None = None,
        scale: Scale | None = None,
        feature_weights: ArrayLike = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.radius = radius
        self._set_search_parameters(algorithm, leaf_size, metric, p, metric_params, n_jobs, scale, feature_weights)

    def fit(
        self,
        X: ArrayLike,
        y: object = None,
        *,
        ids: ArrayLike = None,
        attributes: ArrayLike = None,
        groups: ArrayLike = None,
        times: ArrayLike = None,
    ) -> Self:
        """Index a copy of the training rows.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        y : ignored
        ids, attributes, groups, times
            As for `KNeighborsRegressor.fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import NearestNeighbors
        >>> NearestNeighbors().fit([[0], [1], [4]]).n_samples_fit_
        3
        """
        return self._update_model(self._fit_model, X, y, MetadataArguments(ids, attributes, groups, times))

    def partial_fit(
        self,
        X: ArrayLike,
        y: object = None,
        *,
        ids: ArrayLike = None,
        attributes: ArrayLike = None,
        groups: ArrayLike = None,
        times: ArrayLike = None,
    ) -> Self:
        """Append training rows, or replace those whose ids are known. Other threads may search meanwhile.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        y : ignored
        ids, attributes, groups, times
            As for `KNeighborsRegressor.partial_fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import NearestNeighbors
        >>> NearestNeighbors().fit([[0], [1]]).partial_fit([[4]]).ids_
        array([0, 1, 2])
        """
        return self._update_model(self._append_rows, X, y, MetadataArguments(ids, attributes, groups, times))
