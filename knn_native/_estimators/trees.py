"""scikit-learn's tree classes, as thin wrappers of `NearestNeighbors`."""

from typing import ClassVar

import numpy as np

from knn_native import _native
from knn_native._estimators.neighbors import NearestNeighbors
from knn_native._metrics.registry import ALIASES, METRICS
from knn_native._native import in_default_float_mode
from knn_native._sparse import SparseRows, as_dense
from knn_native._types import Array, ArrayLike, Floats, Integers, MetricLike
from knn_native._validation.limits import MAX_ENCODED_VALUES


def _clamp_radius(radius: ArrayLike) -> tuple[ArrayLike, slice | Integers | None]:
    """The radius with 0 for each negative value, and the queries that had one, if any. Those find no rows."""
    if isinstance(radius, float) and radius >= 0:
        return radius, None
    values = np.asarray(radius)
    if values.dtype.kind not in "if" or not (values < 0).any():
        return radius, None
    return np.maximum(values, 0), np.flatnonzero(values < 0) if values.ndim else slice(None)


class KDTree:
    """An index for exact neighbour queries, with the interface of scikit-learn's `KDTree`.

    It takes the metrics of `NearestNeighbors` except "inner_product", and uses whichever engine suits the rows.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
    leaf_size : int
        Accepted for compatibility with scikit-learn, and not used.
    metric : str, callable or DistanceMetric
    sample_weight : None
        Accepted for compatibility with scikit-learn, which uses it only for kernel density.
    **metric_params
        The metric's parameters, such as `p`.

    Examples
    --------
    >>> from knn_native import KDTree
    >>> distances, indices = KDTree([[0, 0], [3, 4], [9, 9]]).query([[0, 0]], k=2)
    >>> distances.tolist(), indices.tolist()
    ([[0.0, 5.0]], [[0, 1]])
    """

    __module__ = "knn_native"  # where pickles find it

    valid_metrics: ClassVar[list[str]] = [
        name for name in (*METRICS, *ALIASES) if name not in ("precomputed", "inner_product")
    ]

    def __init__(
        self,
        X: ArrayLike,
        leaf_size: int = 40,
        metric: MetricLike = "minkowski",
        sample_weight: ArrayLike = None,
        **metric_params: ArrayLike,
    ) -> None:
        if isinstance(metric, str) and metric == "inner_product":
            raise ValueError(f"{type(self).__name__} does not support metric='inner_product'; use NearestNeighbors")
        # The attribute's name is part of the pickle format.
        self._model = NearestNeighbors(leaf_size=leaf_size, metric=metric, metric_params=metric_params).fit(X)

    def __repr__(self) -> str:
        model = self._model
        return f"<{type(self).__name__} of shape ({model.n_samples_fit_}, {model.n_features_in_})>"

    @property
    def data(self) -> Floats:
        """A copy of the rows."""
        rows = self._model._get_model().training_set.get_rows()
        value_count = len(rows) * rows.shape[1]
        if isinstance(rows, SparseRows) and value_count > MAX_ENCODED_VALUES:
            raise ValueError(
                f"data would have {value_count:,} values, and the limit for a sparse X is {MAX_ENCODED_VALUES:,}"
            )
        return as_dense(rows).astype(np.float64)

    @in_default_float_mode
    def query(
        self,
        X: ArrayLike,
        k: int = 1,
        return_distance: bool = True,
        dualtree: bool = False,
        breadth_first: bool = False,
        sort_results: bool = True,
    ) -> tuple[Floats, Integers] | Integers:
        """Find each query's k nearest rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
        k : int, default=1
        return_distance : bool, default=True
            Whether to return the distances as well as the indices.
        dualtree, breadth_first, sort_results : bool
            Accepted for compatibility with scikit-learn. Neighbours always come nearest first.

        Returns
        -------
        distances : ndarray of shape (n_queries, k)
            Only if `return_distance` is true.
        indices : ndarray of shape (n_queries, k)

        Examples
        --------
        >>> from knn_native import KDTree
        >>> KDTree([[0], [1], [4]]).query([[3]], k=2, return_distance=False)
        array([[2, 1]])
        """
        return self._model._get_plan().find_nearest(X, k, return_distance, None)

    @in_default_float_mode
    def query_radius(
        self,
        X: ArrayLike,
        r: ArrayLike,
        return_distance: bool = False,
        count_only: bool = False,
        sort_results: bool = False,
    ) -> tuple[Array, Array] | Array:
        """Find the rows within a radius of each query.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
        r : float or array-like of shape (n_queries,)
            One radius, or one for each query. No row is within a negative radius.
        return_distance : bool, default=False
            Whether to return the distances as well as the indices.
        count_only : bool, default=False
            Whether to return only the number of rows for each query.
        sort_results : bool
            Accepted for compatibility with scikit-learn. Neighbours always come nearest first.

        Returns
        -------
        indices, distances : object arrays of shape (n_queries,), holding an array for each query
            The distances come only if `return_distance` is true.

        Examples
        --------
        >>> from knn_native import KDTree
        >>> KDTree([[0], [1], [4]]).query_radius([[3], [9]], r=2, count_only=True)
        array([2, 0])
        """
        if count_only and return_distance:
            raise ValueError("count_only and return_distance cannot both be true")
        radius = r if isinstance(r, float) or np.size(r) != 1 else np.ravel(r)[0]
        radius, negative_queries = _clamp_radius(radius)
        plan = self._model._get_plan().with_parameter("radius", radius)
        if count_only:
            counts = plan.count_within_radius(X)
            if negative_queries is not None:
                counts[negative_queries] = 0
            return counts
        distances, indices, counts = plan.find_within_radius(X, None)
        arrays = (indices, distances) if return_distance else (indices,)
        results = [_native.kernels.split_array(array, counts) for array in arrays]
        if negative_queries is not None:
            for result in results:
                for query_index in np.arange(len(result))[negative_queries]:
                    result[query_index] = result[query_index][:0]
        return (results[0], results[1]) if return_distance else results[0]

    def two_point_correlation(self, X: ArrayLike, r: ArrayLike, dualtree: bool = False) -> Integers:
        """Count the pairs of a query and a row that are within each of several radii.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
        r : array-like of shape (n_radii,)
        dualtree : bool
            Accepted for compatibility with scikit-learn, and not used.

        Returns
        -------
        counts : ndarray of shape (n_radii,)

        Examples
        --------
        >>> from knn_native import KDTree
        >>> KDTree([[0], [1], [4]]).two_point_correlation([[3]], r=[1, 3])
        array([1, 3])
        """
        return np.array([np.sum(self.query_radius(X, radius, count_only=True)) for radius in np.ravel(r)], np.int64)


class BallTree(KDTree):
    """The same as `KDTree`, under the name of scikit-learn's other tree.

    Parameters
    ----------
    X, leaf_size, metric, sample_weight, **metric_params
        As for `KDTree`.

    Examples
    --------
    >>> from knn_native import BallTree
    >>> BallTree([[0, 0], [3, 4]], metric="manhattan").query([[3, 3]])
    (array([[1.]]), array([[1]]))
    """

    __module__ = "knn_native"  # where pickles find it
