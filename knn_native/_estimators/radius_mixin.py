"""The methods that find the training rows within a radius of each query."""

from typing import Literal, overload

from knn_native import _native
from knn_native._estimators.graphs import Graph, make_radius_graph
from knn_native._estimators.neighbors_base import NeighborsBase
from knn_native._native import in_default_float_mode
from knn_native._types import Array, ArrayLike, GraphMode


class RadiusNeighborsMixin(NeighborsBase):
    radius: float

    @overload
    def radius_neighbors(
        self,
        X: ArrayLike = None,
        radius: ArrayLike = None,
        return_distance: Literal[True] = True,
        sort_results: bool = False,
        *,
        where: ArrayLike = None,
        return_ids: bool = False,
    ) -> tuple[Array, Array]: ...
    @overload
    def radius_neighbors(
        self,
        X: ArrayLike = None,
        radius: ArrayLike = None,
        *,
        return_distance: Literal[False],
        sort_results: bool = False,
        where: ArrayLike = None,
        return_ids: bool = False,
    ) -> Array: ...
    @overload
    def radius_neighbors(
        self,
        X: ArrayLike = None,
        radius: ArrayLike = None,
        return_distance: bool = True,
        sort_results: bool = False,
        *,
        where: ArrayLike = None,
        return_ids: bool = False,
    ) -> tuple[Array, Array] | Array: ...
    @in_default_float_mode
    def radius_neighbors(
        self,
        X: ArrayLike = None,
        radius: ArrayLike = None,
        return_distance: bool = True,
        sort_results: bool = False,
        *,
        where: ArrayLike = None,
        return_ids: bool = False,
    ) -> tuple[Array, Array] | Array:
        """Find the training rows whose distance from each query is at most the radius.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            With None, the queries are the training rows, and each is left out of its own neighbours.
        radius : float, array-like of shape (n_queries,), or None
            By default, the model's.
        return_distance : bool, default=True
            Whether to return the distances as well as the indices.
        sort_results : bool
            Accepted for compatibility with scikit-learn. Neighbours always come nearest first.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.
        return_ids : bool
            Whether to return the rows' ids in place of their indices.

        Returns
        -------
        distances, indices : object arrays of shape (n_queries,), holding an array for each query
            The distances come only if `return_distance` is true.

        Examples
        --------
        >>> from knn_native import NearestNeighbors
        >>> distances, indices = NearestNeighbors().fit([[0], [1], [4]]).radius_neighbors([[3], [9]], radius=2)
        >>> indices.tolist()
        [array([2, 1]), array([], dtype=int64)]
        """
        plan = self._get_plan(X).with_parameter("radius", radius)
        distances, indices, counts = plan.find_within_radius(X, where, return_ids)
        split = _native.kernels.split_array
        return (split(distances, counts), split(indices, counts)) if return_distance else split(indices, counts)

    def radius_neighbors_graph(
        self,
        X: ArrayLike = None,
        radius: ArrayLike = None,
        mode: GraphMode = "connectivity",
        sort_results: bool = False,
        *,
        where: ArrayLike = None,
    ) -> Graph:
        """The training rows within a radius of each query, as a sparse matrix. It needs SciPy.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            With None, the queries are the training rows, and each is left out of its own neighbours.
        radius : float, array-like of shape (n_queries,), or None
            By default, the model's.
        mode : "connectivity" or "distance", default="connectivity"
            Whether the matrix holds ones or distances.
        sort_results : bool
            Accepted for compatibility with scikit-learn.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_queries, n_samples_fit)
            Each row's entries are stored nearest first.

        Examples
        --------
        >>> from knn_native import NearestNeighbors
        >>> NearestNeighbors(radius=2).fit([[0], [1], [4]]).radius_neighbors_graph([[3]]).toarray()
        array([[0., 1., 1.]])
        """
        return make_radius_graph(self._get_plan(X), X, radius, mode, where)
