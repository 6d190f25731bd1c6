"""The methods that find each query's k nearest training rows."""

from typing import Literal, overload

from knn_native._estimators.attributes import fitted_attribute
from knn_native._estimators.graphs import Graph, make_kneighbors_graph
from knn_native._estimators.neighbors_base import NeighborsBase
from knn_native._model.requests import read_k
from knn_native._native import in_default_float_mode
from knn_native._types import Array, ArrayLike, Floats, GraphMode


class KNeighborsMixin(NeighborsBase):
    n_neighbors: int | Literal["auto"]

    @overload
    def kneighbors(
        self,
        X: ArrayLike = None,
        n_neighbors: int | None = None,
        return_distance: Literal[True] = True,
        *,
        where: ArrayLike = None,
        return_ids: bool = False,
    ) -> tuple[Floats, Array]: ...
    @overload
    def kneighbors(
        self,
        X: ArrayLike,
        n_neighbors: int | None,
        return_distance: Literal[False],
        *,
        where: ArrayLike = None,
        return_ids: bool = False,
    ) -> Array: ...
    @overload
    def kneighbors(
        self,
        X: ArrayLike = None,
        n_neighbors: int | None = None,
        *,
        return_distance: Literal[False],
        where: ArrayLike = None,
        return_ids: bool = False,
    ) -> Array: ...
    @overload
    def kneighbors(
        self,
        X: ArrayLike = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        where: ArrayLike = None,
        return_ids: bool = False,
    ) -> tuple[Floats, Array] | Array: ...
    @in_default_float_mode
    def kneighbors(
        self,
        X: ArrayLike = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        where: ArrayLike = None,
        return_ids: bool = False,
    ) -> tuple[Array, ...] | Array:
        """Find each query's nearest training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            With None, the queries are the training rows, and each is left out of its own neighbours.
        n_neighbors : int or None
            By default, the model's.
        return_distance : bool, default=True
            Whether to return the distances as well as the indices.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.
        return_ids : bool
            Whether to return the rows' ids in place of their indices.

        Returns
        -------
        distances : ndarray of shape (n_queries, n_neighbors)
            Only if `return_distance` is true.
        indices : ndarray of shape (n_queries, n_neighbors)
            Nearest first. Among rows at the same distance, the lowest index is first. Where a query has too few
            neighbours, the rest have an infinite distance and the index -1.

        Examples
        --------
        >>> from knn_native import NearestNeighbors
        >>> model = NearestNeighbors(n_neighbors=2).fit([[0], [1], [4]])
        >>> model.kneighbors([[3]])
        (array([[1., 2.]]), array([[2, 1]]))
        """
        return self._get_plan(X).find_nearest(X, n_neighbors, return_distance, where, return_ids)

    @in_default_float_mode
    def kneighbors_graph(
        self,
        X: ArrayLike = None,
        n_neighbors: int | None = None,
        mode: GraphMode = "connectivity",
        *,
        where: ArrayLike = None,
    ) -> Graph:
        """Each query's nearest training rows, as a sparse matrix. It needs SciPy.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            With None, the queries are the training rows, and each is left out of its own neighbours.
        n_neighbors : int or None
            By default, the model's.
        mode : "connectivity" or "distance", default="connectivity"
            Whether the matrix holds ones or distances.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_queries, n_samples_fit)
            Each row's entries are stored nearest first.

        Examples
        --------
        >>> from knn_native import NearestNeighbors
        >>> model = NearestNeighbors(n_neighbors=2).fit([[0], [1], [4]])
        >>> model.kneighbors_graph([[3]], mode="distance").toarray()
        array([[0., 2., 1.]])
        """
        return make_kneighbors_graph(self._get_plan(X), X, n_neighbors, mode, where)

    @fitted_attribute
    def n_neighbors_(self) -> int:
        return read_k(self._get_model(), self.n_neighbors)
