"""Pipeline steps that turn rows into their graph of neighbours, for a later step with metric="precomputed"."""

from collections.abc import Mapping
from typing import Self

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, TransformerTags

from knn_native._estimators import methods
from knn_native._estimators.graphs import Graph, check_graph_mode
from knn_native._estimators.kneighbors_mixin import KNeighborsMixin
from knn_native._estimators.neighbors_base import NeighborsBase
from knn_native._estimators.radius_mixin import RadiusNeighborsMixin
from knn_native._model.config import ModelConfig
from knn_native._types import Algorithm, ArrayLike, GraphMode, MetricLike, Scale
from knn_native._validation.parameters import check_integer


class _GraphTransformer(NeighborsBase, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    mode: GraphMode

    save = methods.save

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Index a copy of the training rows, each of which is a column of the graph.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import KNeighborsTransformer
        >>> KNeighborsTransformer().fit([[0], [3], [1]]).n_samples_fit_
        3
        """
        return self._update_model(self._fit_model, X, y)

    def partial_fit(self, X: ArrayLike, y: object = None) -> Self:
        """Append training rows, each of which adds a column to the graph.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import KNeighborsTransformer
        >>> KNeighborsTransformer(n_neighbors=1).fit([[0], [3]]).partial_fit([[1]]).transform([[0]]).shape
        (1, 3)
        """
        return self._update_model(self._append_rows, X, y)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_graph_mode(self.mode)

    @property
    def _n_features_out(self) -> int:
        """scikit-learn's mixin names this many columns."""
        return self._get_model().training_set.n_samples

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = TransformerTags()
        return tags


class KNeighborsTransformer(KNeighborsMixin, _GraphTransformer):
    """Turns rows into the sparse graph of their nearest training rows.

    Parameters
    ----------
    mode : "distance" or "connectivity"
        Whether the graph holds distances or ones.
    n_neighbors : int
        With mode="distance" each row gets one more, since a training row is its own first neighbour.
    algorithm, leaf_size, metric, p, metric_params, n_jobs, scale, feature_weights
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from knn_native import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [3], [1]]).toarray().tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 2.0], [1.0, 0.0, 0.0]]
    """

    _saved_name = "KNeighborsTransformer"

    def __init__(
        self,
        *,
        mode: GraphMode = "distance",
        n_neighbors: int = 5,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricLike = "minkowski",
        p: float = 2,
        metric_params: Mapping[str, ArrayLike] | None = None,
        n_jobs: int | None = None,
        scale: Scale | None = None,
        feature_weights: ArrayLike = None,
    ) -> None:
        self.mode = mode
        self.n_neighbors = n_neighbors
        self._set_search_parameters(algorithm, leaf_size, metric, p, metric_params, n_jobs, scale, feature_weights)

    def _get_graph_k(self) -> int:
        return check_integer(self.n_neighbors, "n_neighbors") + (self.mode == "distance")

    def _get_index_k(self, config: ModelConfig) -> int:
        return self._get_graph_k()

    def transform(self, X: ArrayLike) -> Graph:
        """Link each row of X to its nearest training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_queries, n_samples_fit)
            Each row's entries are stored nearest first.

        Examples
        --------
        >>> from knn_native import KNeighborsTransformer
        >>> KNeighborsTransformer(n_neighbors=1).fit([[0], [1], [4]]).transform([[3]]).toarray()
        array([[0., 2., 1.]])
        """
        return self.kneighbors_graph(X, self._get_graph_k(), self.mode)


class RadiusNeighborsTransformer(RadiusNeighborsMixin, _GraphTransformer):
    """Turns rows into the sparse graph of the training rows within a radius of them.

    Parameters
    ----------
    mode : "distance" or "connectivity"
        Whether the graph holds distances or ones.
    radius : float, default=1.0
        Training rows at this distance, or nearer, are linked.
    algorithm, leaf_size, metric, p, metric_params, n_jobs, scale, feature_weights
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from knn_native import RadiusNeighborsTransformer
    >>> RadiusNeighborsTransformer(radius=1.5).fit_transform([[0], [3], [1]]).toarray().tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0], [1.0, 0.0, 0.0]]
    """

    _saved_name = "RadiusNeighborsTransformer"

    def __init__(
        self,
        *,
        mode: GraphMode = "distance",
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
        self.mode = mode
        self.radius = radius
        self._set_search_parameters(algorithm, leaf_size, metric, p, metric_params, n_jobs, scale, feature_weights)

    def transform(self, X: ArrayLike) -> Graph:
        """Link each row of X to the training rows within the radius.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_queries, n_samples_fit)
            Each row's entries are stored nearest first.

        Examples
        --------
        >>> from knn_native import RadiusNeighborsTransformer
        >>> RadiusNeighborsTransformer(radius=2).fit([[0], [1], [4]]).transform([[3]]).toarray()
        array([[0., 2., 1.]])
        """
        return self.radius_neighbors_graph(X, mode=self.mode)


KNeighborsTransformer.__module__ = RadiusNeighborsTransformer.__module__ = "knn_native"  # where pickles find them
