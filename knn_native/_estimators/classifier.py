"""k-nearest-neighbour classification."""

from collections.abc import Callable, Mapping
from typing import Literal, Self

from knn_native._estimators import methods, routing, training_rows
from knn_native._estimators.attributes import fitted_attribute
from knn_native._estimators.kneighbors_mixin import KNeighborsMixin
from knn_native._estimators.neighbors_base import NeighborsBase
from knn_native._estimators.scores import compute_accuracy
from knn_native._metadata.row_metadata import MetadataArguments
from knn_native._model.class_totals import prepare_class_totals
from knn_native._model.model import NeighborsModel
from knn_native._model.writes import declare_classes
from knn_native._native import in_default_float_mode
from knn_native._types import Algorithm, Array, ArrayLike, ClassWeight, Floats, MetricLike, Scale, Ties, Weights


class ClassifierMixin(NeighborsBase):
    _estimator_type = "classifier"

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
    set_predict_proba_request = routing.set_predict_proba_request

    def _update_model(self, make_model: Callable[..., NeighborsModel], *arguments: ArrayLike) -> Self:
        return super()._update_model(lambda: prepare_class_totals(make_model(*arguments), self._make_config()))

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike = None,
        *,
        ids: ArrayLike = None,
        attributes: ArrayLike = None,
        groups: ArrayLike = None,
        times: ArrayLike = None,
        row_weight: ArrayLike = None,
    ) -> Self:
        """Append training rows, or replace those whose ids are known, as `KNeighborsRegressor.partial_fit` does.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            A new label extends `classes_`.
        classes : list of labels, a list of those for each output, or None
            Classes to keep in `classes_` even while they have no rows. Any other goes when its last row is removed.
        ids, attributes, groups, times
            As for `fit`. Give each one that `fit` was given.
        row_weight : array-like of shape (n_samples,) or None
            As for `fit`. Rows that are written without it have the weight 1, whether or not other rows have weights.

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import KNeighborsClassifier
        >>> model = KNeighborsClassifier(1).partial_fit([[0]], ["cat"], classes=["cat", "emu"])
        >>> model.partial_fit([[5]], ["dog"]).classes_.tolist()
        ['cat', 'dog', 'emu']
        """
        metadata = MetadataArguments(ids, attributes, groups, times, row_weight)
        return self._update_model(
            lambda: declare_classes(self._append_rows(X, y, metadata), self._make_config(), classes)
        )

    @in_default_float_mode
    def predict_proba(self, X: ArrayLike, *, where: ArrayLike = None) -> Floats | list[Floats]:
        """Each class's fraction of the vote, for each row of X.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            With None, the queries are the training rows, and each is left out of its own neighbours.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes), or a list of them if there are several outputs
            The columns are in the order of `classes_`.

        Examples
        --------
        >>> from knn_native import KNeighborsClassifier
        >>> model = KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["cat", "cat", "dog", "dog"])
        >>> model.predict_proba([[0.5]]).round(2)
        array([[0.67, 0.33]])
        """
        return self._get_plan(X).predict_proba(X, where)

    @in_default_float_mode
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, *, where: ArrayLike = None) -> float:
        """The accuracy of the predictions for X.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            With None, each training row is predicted from the others.
        y : array-like of shape (n_queries,) or (n_queries, n_outputs)
            The true labels.
        sample_weight : array-like of shape (n_queries,) or None
            The weight of each row.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.

        Returns
        -------
        score : float
            The fraction of the rows for which every output is predicted correctly.

        Examples
        --------
        >>> from knn_native import KNeighborsClassifier
        >>> model = KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["cat", "cat", "dog", "dog"])
        >>> model.score([[0.5], [2.9]], ["cat", "cat"])
        0.5
        """
        # A subclass may override `predict` without the `where` parameter.
        predicted = self.predict(X) if where is None else self.predict(X, where=where)
        return compute_accuracy(y, predicted, sample_weight, type(self).__name__)

    @fitted_attribute
    def classes_(self) -> Array | list[Array]:
        return self._get_model().get_classes()

    @fitted_attribute
    def outputs_2d_(self) -> bool:
        return isinstance(self._get_model().get_classes(), list)


class KNeighborsClassifier(ClassifierMixin, KNeighborsMixin):
    """Predicts the most frequent class among the k nearest training rows.

    It replaces scikit-learn's class of the same name. Labels may be numbers, text or dates, and come back as
    they were given. A tied vote goes to the class that comes first in `classes_`.

    Parameters
    ----------
    n_neighbors : int or "auto", default=5
        The number of neighbours, k. "auto" chooses the k up to 50 that has the least leave-one-out error rate.
    weights : "uniform", "distance", "tricube", "inverse_square", None or callable, default="uniform"
        How much each neighbour's vote counts, as for `KNeighborsRegressor`.
    algorithm : "auto", "kd_tree", "ball_tree" or "brute", default="auto"
        Changes the speed, never the answer.
    leaf_size : int, default=30
        Accepted for compatibility with scikit-learn, and not used.
    p, metric, metric_params
        The distance, as in scikit-learn. The default is Euclidean.
    n_jobs : int or None, default=None
        The number of threads. Unlike in scikit-learn, None means every CPU that the process may use.
    scale : None, "standard", "minmax" or "robust", default=None
        How to scale each feature. The scaling is learned from the training rows, and applied to queries too.
    feature_weights : None, array-like, dict or "auto", default=None
        Multiplies each feature after scaling. "auto" learns the weights from the leave-one-out error.
    ties : "first" or "all", default="first"
        Which rows vote when several are as near as the k-th: those with the lowest indices, or all of them, as in R.
    distance_power : float, default=1
        With weights="distance", the weight is 1 / distance ** distance_power.
    class_weight : None, "balanced", dict or list of dicts, default=None
        Multiplies each neighbour's vote, and each row's weight in tuning, by a positive weight for its class. A dict
        maps labels to weights, and other labels get 1. "balanced" gives every class the same total weight over the
        current training rows. For several outputs, give one dict for each; a row's weights are then multiplied.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,), or a list of them
        The sorted labels of each output.
    loo_errors_ : dict
        With n_neighbors="auto", the leave-one-out error rate at each k that was tried, with row and class weights.
    n_neighbors_, feature_weights_, algorithm_, ids_
        As for `KNeighborsRegressor`.
    n_features_in_, feature_names_in_, n_samples_fit_, effective_metric_, effective_metric_params_, outputs_2d_
        As in scikit-learn.

    Examples
    --------
    >>> from knn_native import KNeighborsClassifier
    >>> model = KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["cat", "cat", "dog", "dog"])
    >>> model.predict([[0.5], [2.9]]).tolist()
    ['cat', 'dog']
    """

    __module__ = "knn_native"  # where pickles find it
    _saved_name = "KNeighborsClassifier"

    explain = methods.explain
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
        distance_power: float = 1,
        class_weight: ClassWeight = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.distance_power = distance_power
        self.class_weight = class_weight
        self.ties = ties
        self._set_search_parameters(algorithm, leaf_size, metric, p, metric_params, n_jobs, scale, feature_weights)
