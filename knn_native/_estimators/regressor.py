"""k-nearest-neighbour regression."""

from collections.abc import Mapping
from typing import Literal, Self

from knn_native._estimators import intervals, methods, routing, training_rows
from knn_native._estimators.kneighbors_mixin import KNeighborsMixin
from knn_native._estimators.neighbors_base import NeighborsBase
from knn_native._estimators.scores import compute_r_squared
from knn_native._metadata.row_metadata import MetadataArguments
from knn_native._native import in_default_float_mode
from knn_native._types import Aggregate, Algorithm, ArrayLike, MetricLike, Scale, Ties, Weights


class RegressorMixin(NeighborsBase):
    _estimator_type = "regressor"

    fit = methods.fit
    predict = methods.predict
    predict_one = methods.predict_one
    remove = methods.remove
    get_rows = training_rows.get_rows
    save = methods.save
    ids_ = methods.ids_
    set_fit_request = routing.set_fit_request
    set_partial_fit_request = routing.set_partial_fit_request
    set_predict_request = routing.set_predict_request
    set_score_request = routing.set_score_request

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        ids: ArrayLike = None,
        attributes: ArrayLike = None,
        groups: ArrayLike = None,
        times: ArrayLike = None,
        row_weight: ArrayLike = None,
    ) -> Self:
        """Append training rows, or replace those whose ids are known. Other threads may predict meanwhile.

        Scaling, and k or feature weights that are "auto", are learned again from all the rows once half of those
        are new, a column that was constant begins to vary, many values are far beyond a column's range, or an outlier
        is replaced. On a model that is not fitted, this is `fit`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        ids, attributes, groups, times
            As for `fit`. Give each one that `fit` was given. A row with a known id replaces the old row, and goes last.
        row_weight : array-like of shape (n_samples,) or None
            As for `fit`. Rows that are written without it have the weight 1, whether or not other rows have weights.

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import KNeighborsRegressor
        >>> model = KNeighborsRegressor(1).fit([[0], [5]], [10, 20], ids=["a", "b"])
        >>> model.partial_fit([[0], [9]], [11, 30], ids=["a", "c"]).predict([[0], [9]])
        array([11., 30.])
        """
        metadata = MetadataArguments(ids, attributes, groups, times, row_weight)
        return self._update_model(self._append_rows, X, y, metadata)

    @in_default_float_mode
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, *, where: ArrayLike = None) -> float:
        """The coefficient of determination, R², of the predictions for X.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            With None, each training row is predicted from the others.
        y : array-like of shape (n_queries,) or (n_queries, n_outputs)
            The true targets.
        sample_weight : array-like of shape (n_queries,) or None
            The weight of each row.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.

        Returns
        -------
        score : float
            1 is perfect, and 0 is as good as the mean of y. With several outputs, it is the average of theirs.

        Examples
        --------
        >>> from knn_native import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [10, 20, 30, 40])
        >>> model.score([[0.4], [2.6]], [10, 40])  # doctest: +ELLIPSIS
        0.888...
        """
        # A subclass may override `predict` without the `where` parameter.
        predicted = self.predict(X) if where is None else self.predict(X, where=where)
        return compute_r_squared(y, predicted, sample_weight, type(self).__name__)


class KNeighborsRegressor(RegressorMixin, KNeighborsMixin):
    """Predicts the mean target of the k nearest training rows.

    It replaces scikit-learn's class of the same name. The search is exact, and the result equals
    `knn_native.reference.predict` bit for bit.

    Parameters
    ----------
    n_neighbors : int or "auto", default=5
        The number of neighbours, k. "auto" chooses the k up to 50 that has the least leave-one-out error.
    weights : "uniform", "distance", "tricube", "inverse_square", None or callable, default="uniform"
        How much each neighbour counts. "distance" is 1 / distance. "tricube" and "inverse_square" are kernels of the
        distance relative to the k-th neighbour's. A callable takes a 2-D array of distances and returns weights of the
        same shape.
    algorithm : "auto", "kd_tree", "ball_tree" or "brute", default="auto"
        Changes the speed, never the answer. "ball_tree" means the kd-tree.
    leaf_size : int, default=30
        Accepted for compatibility with scikit-learn, and not used.
    p : float, default=2
        The power of the Minkowski metric: 1 is Manhattan distance, and 2 is Euclidean.
    metric : str, callable or DistanceMetric, default="minkowski"
        Any of scikit-learn's names for a metric, "precomputed", or a function of two rows.
        With "inner_product" the distance is minus the product, and `weights` must be "uniform" or a callable.
    metric_params : dict or None, default=None
        The metric's own parameters, such as `VI` for "mahalanobis".
    n_jobs : int or None, default=None
        The number of threads. Unlike in scikit-learn, None means every CPU that the process may use.
    scale : None, "standard", "minmax" or "robust", default=None
        How to scale each feature. The scaling is learned from the training rows, and applied to queries too.
    feature_weights : None, array-like, dict or "auto", default=None
        Multiplies each feature after scaling. "auto" learns the weights from the leave-one-out error.
    ties : "first" or "all", default="first"
        Which rows count when several are as near as the k-th: those with the lowest indices, or all of them.
    aggregate : "mean", "median" or "linear", default="mean"
        How to combine the neighbours' targets. "linear" is local linear regression: it fits a plane to the neighbours,
        and gives its value at the query. It suits a k of 20 to 200.
    alpha : float, default=0.03
        The ridge penalty of the linear fit, as a fraction of the neighbours' spread. A larger one gives a result
        closer to the mean.
    prior_slopes : array-like of shape (n_features,) or None, default=None
        Slopes for the ridge to shrink toward in place of 0, such as those of a linear regression on all the rows.
    distance_power : float, default=1
        With weights="distance", the weight is 1 / distance ** distance_power. It must be positive, and 2 is the usual
        inverse distance weighting. Other `weights` ignore it.

    Attributes
    ----------
    n_neighbors_ : int
        The k in use.
    loo_errors_ : dict
        With n_neighbors="auto", the leave-one-out mean squared error at each k that was tried, with row weights.
    feature_weights_ : ndarray of shape (n_features,)
        The weights in use.
    algorithm_ : "kd_tree" or "brute"
        The kind of index that was built.
    ids_ : ndarray of shape (n_samples,)
        The id of each training row.
    n_features_in_, feature_names_in_, n_samples_fit_, effective_metric_, effective_metric_params_
        As in scikit-learn.

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor
    >>> houses = [[3, 10], [2, 5], [4, 15], [3, 2]]  # bedrooms, age
    >>> model = KNeighborsRegressor(n_neighbors=2).fit(houses, [300, 250, 400, 350])
    >>> model.predict([[3, 8], [4, 12]])
    array([275., 350.])
    """

    __module__ = "knn_native"  # where pickles find it
    _saved_name = "KNeighborsRegressor"

    explain = methods.explain
    predict_interval = intervals.predict_interval
    predict_quantiles = intervals.predict_quantiles
    loo_errors_ = methods.loo_errors_

    def __init__(
        self,
        n_neighbors: int | Literal["auto"] = 5,
        *,
        weights: Weights = "uniform",
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: MetricLike = "minkowski",
        metric_params: Mapping[str, ArrayLike] | None = None,
        n_jobs: int | None = None,
        scale: Scale | None = None,
        feature_weights: ArrayLike = None,
        ties: Ties = "first",
        aggregate: Aggregate = "mean",
        alpha: float = 0.03,
        prior_slopes: ArrayLike = None,
        distance_power: float = 1,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.distance_power = distance_power
        self.ties = ties
        self.aggregate = aggregate
        self.alpha = alpha
        self.prior_slopes = prior_slopes
        self._set_search_parameters(algorithm, leaf_size, metric, p, metric_params, n_jobs, scale, feature_weights)
