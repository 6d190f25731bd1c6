"""The regressor and the classifier for raw tables."""

from collections.abc import Callable, Sequence
from typing import Literal, Self, cast

from knn_native._estimators import routing
from knn_native._estimators.attributes import fitted_attribute
from knn_native._estimators.classifier import KNeighborsClassifier
from knn_native._estimators.regressor import KNeighborsRegressor
from knn_native._estimators.scores import compute_accuracy, compute_r_squared
from knn_native._estimators.tabular_base import TabularBase
from knn_native._metadata.row_metadata import MetadataArguments
from knn_native._model.class_totals import prepare_class_totals
from knn_native._model.serialization import Contents
from knn_native._model.writes import declare_classes, rename_classes
from knn_native._native import in_default_float_mode
from knn_native._tabular.bounds import predict_bounds
from knn_native._tabular.calibration import restore_table_calibration, serialize_table_calibration
from knn_native._tabular.queries import predict_table
from knn_native._tabular.table_model import TableModel
from knn_native._tabular.targets import read_numeric_targets
from knn_native._tuning.conformal import Levels
from knn_native._types import Array, ArrayLike, ClassWeight, Floats, Scale, Ties


class TabularRegressor(TabularBase[KNeighborsRegressor]):
    """Predicts a number from the nearest rows of a raw table, and needs no settings.

    It learns an additive model of the target, and a distance. A prediction is a weighted mean of the nearest rows'
    targets, each adjusted by the additive model for how that row differs from the query. This is regression kriging.

    Parameters
    ----------
    n_neighbors : "auto" or int
        "auto" is 29 distinct rows if the model is tuned, and otherwise the k with the least leave-one-out error.
    tune : bool or None
        Whether to learn the encoding, the distance and the additive model. None means only if `n_neighbors` is "auto".
        Otherwise the prediction is the mean of k rows, with numbers scaled, missing values filled with the median, and
        categories one-hot encoded.
    log_target : bool
        Whether to model the target's logarithm, which suits prices. Predictions are still in the target's own units.
    scale : "standard", "minmax", "robust" or None
        Used only if nothing is tuned.
    feature_weights : None, "auto", or a weight for each column as a dict or an array
        Used only if nothing is tuned.
    ties : "all" or "first"
        Of rows tied with the k-th, all count, or the lowest-numbered.
    n_jobs : int or None
        None is every CPU that the process may use.
    verbose : bool
        Whether `fit` prints its progress, to standard error.
    missing_values : list of text or numbers, or None
        Further markers of a missing value, such as "On request" or -200. An isolated extreme value that many rows
        share is read as missing too, with a warning, unless this is an empty list.

    Attributes
    ----------
    estimator_ : KNeighborsRegressor
        A copy of the ordinary estimator inside, whose parameters are those that were chosen.
    feature_weights_ : ndarray of shape (n_features_in_,)
        Each raw column's weight in the distance, from 0 to 1.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each raw column's influence on the predictions. They sum to 1.
    dropped_columns_ : dict
        The name of each column that predictions do not use, with the reason.
    loo_errors_ : dict
        By k, the mean squared error on held-out rows. A tuned model measures it on first use, by refitting in folds.
    n_neighbors_, n_features_in_, feature_names_in_, n_samples_fit_, ids_
        As for `KNeighborsRegressor`.

    Examples
    --------
    >>> from knn_native import TabularRegressor
    >>> houses = {"town": ["Ely", "Rye", "Ely", "Rye"], "area": [80, None, 120, 95]}
    >>> TabularRegressor(2).fit(houses, [200, 310, 280, 330]).predict_one({"town": "Rye", "area": 100})
    320.0
    """

    __module__ = "knn_native"  # where pickles find it
    _estimator_type = "regressor"
    _saved_name = "TabularRegressor"
    _plain_class = KNeighborsRegressor

    def __init__(
        self,
        n_neighbors: int | Literal["auto"] = "auto",
        *,
        tune: bool | None = None,
        log_target: bool = False,
        scale: Scale | None = "standard",
        feature_weights: ArrayLike = None,
        ties: Ties = "all",
        n_jobs: int | None = None,
        verbose: bool = False,
        missing_values: Sequence[str | float] | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.tune = tune
        self.log_target = log_target
        self.scale = scale
        self.feature_weights = feature_weights
        self.ties = ties
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.missing_values = missing_values

    @in_default_float_mode
    def predict_interval(
        self, X: ArrayLike, coverage: float = 0.9, *, where: ArrayLike = None
    ) -> tuple[Floats, Floats]:
        """For each raw row, a range that holds its target about `coverage` of the time.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or list of dicts
            Its columns are found by name, and any others are ignored.
        coverage, where
            As for `KNeighborsRegressor.predict_interval`.

        Returns
        -------
        lower, upper : ndarrays of shape (n_queries,)
            In the target's own units.

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> areas = list(range(200))
        >>> model = TabularRegressor(10).fit({"area": areas}, [area + area % 7 for area in areas])
        >>> lower, upper = model.predict_interval([{"area": 100}])
        >>> lower.round(), upper.round()
        (array([100.]), array([107.]))
        """
        lower, upper = predict_bounds(self._get_model(), X, Levels.from_coverage(coverage), where).T.copy()
        return lower, upper

    @in_default_float_mode
    def predict_quantiles(self, X: ArrayLike, quantiles: ArrayLike, *, where: ArrayLike = None) -> Floats:
        """For each raw row, the values that its target is below with these probabilities.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or list of dicts
            Its columns are found by name, and any others are ignored.
        quantiles, where
            As for `KNeighborsRegressor.predict_quantiles`.

        Returns
        -------
        values : ndarray of shape (n_queries, n_quantiles)
            In the target's own units. They never cross.

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> areas = list(range(200))
        >>> model = TabularRegressor(10).fit({"area": areas}, [area + area % 7 for area in areas])
        >>> model.predict_quantiles([{"area": 100}], [0.05, 0.95]).round()
        array([[100., 107.]])
        """
        return predict_bounds(self._get_model(), X, Levels.from_quantiles(quantiles), where)

    @in_default_float_mode
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, *, where: ArrayLike = None) -> float:
        """The coefficient of determination, R², of the predictions for X, in the target's own units.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or list of dicts
            Its columns are found by name, and any others are ignored.
        y : array-like of shape (n_queries,)
            The true targets.
        sample_weight : array-like of shape (n_queries,) or None
            The weight of each row.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.

        Returns
        -------
        score : float

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> houses = {"town": ["Ely", "Rye", "Ely", "Rye"], "area": [80, 90, 120, 95]}
        >>> model = TabularRegressor(2).fit(houses, [200, 310, 280, 330])
        >>> round(model.score(houses, [200, 310, 280, 330]), 2)
        0.61
        """
        predicted = self.predict(X, where=where)
        actual = read_numeric_targets(y, len(predicted), type(self).__name__, self._get_model().schema.markers)
        return compute_r_squared(actual, predicted, sample_weight, type(self).__name__)

    def _serialize(self, model: TableModel) -> dict[str, object]:
        return super()._serialize(model) | self._serialize_calibration(model)

    def _serialize_calibration(self, model: TableModel, is_complete: bool = False) -> dict[str, object]:
        return serialize_table_calibration(model, is_complete)

    def _deserialize(self, contents: Contents) -> TableModel:
        return restore_table_calibration(contents, super()._deserialize(contents))


class TabularClassifier(TabularBase[KNeighborsClassifier]):
    """Predicts a class from the nearest rows of a raw table, and needs no settings.

    It learns an additive logistic model and a distance, and pools that model with a smoothed vote of the nearest rows.

    Parameters
    ----------
    n_neighbors, tune
        As for `TabularRegressor`. If nothing is tuned, the prediction is the plain vote of k rows.
    class_weight : None, "balanced" or dict
        Multiplies each class's probability, or its vote if nothing is tuned.
    scale, feature_weights, ties, n_jobs, verbose, missing_values
        As for `TabularRegressor`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    estimator_ : KNeighborsClassifier
        A copy of the ordinary estimator inside, whose parameters are those that were chosen.
    feature_weights_ : ndarray of shape (n_features_in_,)
        Each raw column's weight in the distance, from 0 to 1.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each raw column's influence on the predictions. They sum to 1.
    dropped_columns_ : dict
        The name of each column that predictions do not use, with the reason.
    loo_errors_ : dict
        By k, the error rate on held-out rows. A tuned model measures it on first use, by refitting in folds.
    n_neighbors_, n_features_in_, feature_names_in_, n_samples_fit_, ids_
        As for `KNeighborsRegressor`.

    Examples
    --------
    >>> from knn_native import TabularClassifier
    >>> birds = {"island": ["Dream", "Biscoe", "Dream", "Biscoe"], "mass": [3700, 5100, 3500, None]}
    >>> model = TabularClassifier(1).fit(birds, ["Adelie", "Gentoo", "Adelie", "Gentoo"])
    >>> model.predict_one({"island": "Biscoe", "mass": 4900})
    'Gentoo'
    """

    __module__ = "knn_native"  # where pickles find it
    _estimator_type = "classifier"
    _saved_name = "TabularClassifier"
    _plain_class = KNeighborsClassifier

    set_predict_proba_request = routing.set_predict_proba_request

    def __init__(
        self,
        n_neighbors: int | Literal["auto"] = "auto",
        *,
        tune: bool | None = None,
        class_weight: ClassWeight = None,
        scale: Scale | None = "standard",
        feature_weights: ArrayLike = None,
        ties: Ties = "all",
        n_jobs: int | None = None,
        verbose: bool = False,
        missing_values: Sequence[str | float] | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.tune = tune
        self.class_weight = class_weight
        self.scale = scale
        self.feature_weights = feature_weights
        self.ties = ties
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.missing_values = missing_values

    def _update_model(self, make_model: Callable[..., TableModel], *arguments: ArrayLike) -> Self:
        def make_prepared_model() -> TableModel:
            table_model = make_model(*arguments)
            prepare_class_totals(table_model.model, table_model.plan.config)
            return table_model

        return super()._update_model(make_prepared_model)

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
        """Append raw rows, or replace those whose ids are known, as `TabularRegressor.partial_fit` does.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or list of dicts
        y : array-like of shape (n_samples,)
            A new label extends `classes_`.
        classes : list of labels, or None
            Classes to keep in `classes_` even while they have no rows.
        ids, attributes, groups, times, row_weight
            As for `fit`. Columns that `fit` was given by name need not be named again.

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import TabularClassifier
        >>> birds = {"island": ["Dream", "Biscoe", "Dream", "Biscoe"], "mass": [3700, 5100, 3500, 4800]}
        >>> model = TabularClassifier(3).fit(birds, ["Adelie", "Gentoo", "Adelie", "Gentoo"])
        >>> model.partial_fit([{"island": "Dream", "mass": 3900}], ["Chinstrap"]).classes_.tolist()
        ['Adelie', 'Chinstrap', 'Gentoo']
        """

        def append_and_declare() -> TableModel:
            table_model = self._append_rows(X, y, MetadataArguments(ids, attributes, groups, times, row_weight))
            return table_model.with_model(declare_classes(table_model.model, table_model.plan.config, classes))

        return self._update_model(append_and_declare)

    @in_default_float_mode
    def predict_proba(self, X: ArrayLike, *, where: ArrayLike = None) -> Floats:
        """Each class's probability for each raw row. If nothing is tuned, that is its fraction of the vote.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or list of dicts
            Its columns are found by name, and any others are ignored.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            The columns are in the order of `classes_`.

        Examples
        --------
        >>> from knn_native import TabularClassifier
        >>> birds = {"island": ["Dream", "Biscoe", "Dream", "Biscoe"], "mass": [3700, 5100, 3500, 4800]}
        >>> model = TabularClassifier(3).fit(birds, ["Adelie", "Gentoo", "Adelie", "Gentoo"])
        >>> model.predict_proba([{"island": "Dream", "mass": 3600}]).round(2)
        array([[0.67, 0.33]])
        """
        return predict_table(self._get_model(), "predict_proba", X, where)

    @in_default_float_mode
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, *, where: ArrayLike = None) -> float:
        """The accuracy of the predictions for X.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or list of dicts
            Its columns are found by name, and any others are ignored.
        y : array-like of shape (n_queries,)
            The true labels.
        sample_weight : array-like of shape (n_queries,) or None
            The weight of each row.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.

        Returns
        -------
        score : float

        Examples
        --------
        >>> from knn_native import TabularClassifier
        >>> birds = {"island": ["Dream", "Biscoe", "Dream", "Biscoe"], "mass": [3700, 5100, 3500, 4800]}
        >>> model = TabularClassifier(3).fit(birds, ["Adelie", "Gentoo", "Adelie", "Gentoo"])
        >>> model.score([{"island": "Dream", "mass": 3600}], ["Adelie"])
        1.0
        """
        return compute_accuracy(y, self.predict(X, where=where), sample_weight, type(self).__name__)

    @fitted_attribute
    def classes_(self) -> Array:
        return cast(Array, self._get_model().model.get_classes())

    def _with_attribute(self, model: TableModel, name: str, value: ArrayLike) -> TableModel:
        """As in scikit-learn, setting `classes_` renames the predicted classes."""
        if name != "classes_" or value is None:
            return model
        return model.with_model(rename_classes(model.model, model.plan.config, value))
