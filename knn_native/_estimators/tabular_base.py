"""The base class of the estimators that have a `TableModel`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np

from knn_native._estimators import methods, routing, training_rows
from knn_native._estimators.attributes import fitted_attribute
from knn_native._estimators.base import BaseEstimator, FittedState, set_model
from knn_native._estimators.graphs import Graph, make_kneighbors_graph
from knn_native._estimators.neighbors_base import NeighborsBase
from knn_native._metadata.row_metadata import MetadataArguments
from knn_native._model.calibration import CalibrationState
from knn_native._model.model import NeighborsModel
from knn_native._model.plan import QueryPlan
from knn_native._model.requests import read_k
from knn_native._model.saved_fields import check_metric_parameters
from knn_native._model.serialization import Contents
from knn_native._native import in_default_float_mode
from knn_native._tabular.fitting import TableConfig, fit_table
from knn_native._tabular.queries import predict_table
from knn_native._tabular.saved_tables import deserialize_table, serialize_table
from knn_native._tabular.table_model import Progress, TableModel
from knn_native._tabular.writes import append_table, remove_table_rows
from knn_native._types import Array, ArrayLike, Floats, GraphMode
from knn_native._validation.labels import get_first_prediction

if TYPE_CHECKING:
    from sklearn.utils import Tags

    from knn_native._explain.explanation import Explanation

PlainT = TypeVar("PlainT", bound=NeighborsBase)


class TabularBase(BaseEstimator[TableModel], Generic[PlainT]):
    _plain_class: ClassVar[type[NeighborsBase]]  # of `estimator_`
    n_jobs: int | None

    save = methods.save
    get_rows = training_rows.get_rows
    loo_errors_ = methods.loo_errors_
    set_fit_request = routing.set_fit_request
    set_partial_fit_request = routing.set_partial_fit_request
    set_predict_request = routing.set_predict_request
    set_score_request = routing.set_score_request

    def set_params(self, **params: object) -> Self:
        """Set constructor arguments. `n_jobs` takes effect at once, and the others at the next `fit`.

        Parameters
        ----------
        **params
            Any of the constructor's arguments.

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> TabularRegressor().set_params(log_target=True)
        TabularRegressor(log_target=True)
        """
        super().set_params(**params)
        if "n_jobs" in params and self._fitted:
            with self._get_write_lock():
                table_model = self._get_model()
                plan = QueryPlan(table_model.model, table_model.plan.config._replace(n_jobs=self.n_jobs))
                self._fitted = FittedState(table_model._replace(plan=plan))
        return self

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        ids: ArrayLike = None,
        attributes: ArrayLike = None,
        groups: ArrayLike = None,
        times: ArrayLike = None,
        row_weight: ArrayLike = None,
        progress: Progress | None = None,
    ) -> Self:
        """Learn everything from these rows, and keep a copy of them.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or list of dicts
            Numbers, text, categories, booleans, dates, durations and missing values. Ids, row counters and free text
            are dropped, with a warning.
        y : array-like of shape (n_samples,)
        ids, attributes, groups, times, row_weight
            As for `KNeighborsRegressor.fit`, or the name of a column of X (for attributes, a list of names). A column
            that is named as the ids, the groups or the weights is not a feature.
        progress : callable or None
            Called now and then with the fraction of the work that is done, and a few words on what comes next.

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> houses = {"town": ["Ely", "Rye", "Ely", "Rye"], "area": [80, 90, 120, 95]}
        >>> model = TabularRegressor(2).fit(houses | {"listing": [7, 8, 9, 10]}, [200, 310, 280, 330], ids="listing")
        >>> model.ids_.tolist()
        [7, 8, 9, 10]
        """
        metadata = MetadataArguments(ids, attributes, groups, times, row_weight)
        return self._update_model(fit_table, self._make_config(), X, y, metadata, progress)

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
        """Append raw rows, or replace those whose ids are known. Other threads may predict meanwhile.

        Everything is learned again once half of the rows are new, or 1% to 6% of them have a new category or a value
        beyond a column's range. Until then, a new category counts as an unseen one. A column that was constant and
        begins to vary is learned at once. A replaced row is erased, as by `remove`.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or list of dicts
        y : array-like of shape (n_samples,)
        ids, attributes, groups, times, row_weight
            As for `fit`. Columns that `fit` was given by name need not be named again.

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> houses = {"town": ["Ely", "Rye", "Ely", "Rye"], "area": [80, 90, 120, 95]}
        >>> model = TabularRegressor(2).fit(houses, [200, 310, 280, 330])
        >>> model.partial_fit([{"town": "Ely", "area": 100}], [240]).n_samples_fit_
        5
        """
        return self._update_model(
            self._append_rows, X, y, MetadataArguments(ids, attributes, groups, times, row_weight)
        )

    def remove(self, ids: ArrayLike) -> Self:
        """Remove the training rows with these ids, and erase the categories and values that only they had.

        Everything is learned again if an outlier or most of the rows are removed, or if the encoding holds a number
        that only the removed rows had.

        Parameters
        ----------
        ids : an id, or a list or array of them
            An unknown or repeated id is an error, and then no row is removed.

        Returns
        -------
        self

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> houses = {"town": ["Ely", "Rye", "Ely", "Rye"], "area": [80, 90, 120, 95]}
        >>> model = TabularRegressor(2).fit(houses, [200, 310, 280, 330])
        >>> model.remove([0, 2]).ids_.tolist()
        [1, 3]
        """
        return self._update_model(self._remove_rows, ids)

    @in_default_float_mode
    def predict(self, X: ArrayLike, *, where: ArrayLike = None) -> Array:
        """Predict each row of a raw table.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or list of dicts, or None
            Its columns are found by name. With None, the queries are the training rows, each left out of its own
            neighbours. A tuned model is then learned again without each of five folds, so no row's target leaks.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.

        Returns
        -------
        predictions : ndarray of shape (n_queries,)

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> houses = {"town": ["Ely", "Rye", "Ely", "Rye"], "area": [80, 90, 120, 95]}
        >>> model = TabularRegressor(2).fit(houses, [200, 310, 280, 330])
        >>> model.predict({"area": [100, 100], "town": ["Ely", "Rye"]})
        array([240., 320.])
        """
        table_model = self._get_model()
        return table_model.to_target_units(predict_table(table_model, "predict", X, where))

    @in_default_float_mode
    def predict_one(self, row: ArrayLike, *, where: ArrayLike = None) -> Any:
        """Predict one raw row. It warns of a category that the training rows did not have.

        Parameters
        ----------
        row : dict or Series
            The raw values, by column name.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.

        Returns
        -------
        prediction : Python scalar

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> houses = {"town": ["Ely", "Rye", "Ely", "Rye"], "area": [80, 90, 120, 95]}
        >>> model = TabularRegressor(2).fit(houses, [200, 310, 280, 330])
        >>> model.predict_one({"town": "Rye", "area": None})
        320.0
        """
        table_model = self._get_model()
        _, query = table_model.encode_row(row)
        return get_first_prediction(table_model.to_target_units(table_model.plan.run("predict", query, where)[0]))

    @in_default_float_mode
    def explain(self, row: ArrayLike, *, where: ArrayLike = None) -> "Explanation":
        """The neighbours behind `predict_one(row)`, in the table's own columns, with those that matter most first.

        Parameters
        ----------
        row : dict or Series
            The raw values, by column name.
        where : Expression, dict, boolean mask or None
            The training rows that may be neighbours, as for `KNeighborsRegressor.predict`.

        Returns
        -------
        explanation : Explanation
            It prints as a grid, with a column for each neighbour.

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> houses = {"town": ["Ely", "Rye", "Ely", "Rye"], "area": [80, 90, 120, 95]}
        >>> model = TabularRegressor(2).fit(houses, [200, 310, 280, 330])
        >>> model.explain({"town": "Rye", "area": 100}).rows
        [['Rye', 95.0], ['Rye', 90.0]]
        """
        table_model = self._get_model()
        importances = table_model.compute_importances()
        field_indices = np.argsort(-importances, kind="stable")[: np.count_nonzero(importances)].tolist()
        explanation = table_model.explain(row, where, field_indices)
        method = explanation.method if table_model.effect_sizes is None else "a distance that was learned from them"
        return replace(explanation, as_grid=True, method=method)

    @in_default_float_mode
    def kneighbors(
        self,
        X: ArrayLike = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        where: ArrayLike = None,
        return_ids: bool = False,
    ) -> tuple[Floats, Array] | Array:
        """Find each raw row's nearest training rows, by the distance that the model uses.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or list of dicts, or None
            Its columns are found by name. With None, the queries are the training rows, each left out of its own
            neighbours.
        n_neighbors, return_distance, where, return_ids
            As for `KNeighborsRegressor.kneighbors`.

        Returns
        -------
        distances : ndarray of shape (n_queries, n_neighbors)
            Only if `return_distance` is true.
        indices : ndarray of shape (n_queries, n_neighbors)

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> houses = {"town": ["Ely", "Rye", "Ely", "Rye"], "area": [80, 90, 120, 95]}
        >>> model = TabularRegressor(2).fit(houses, [200, 310, 280, 330])
        >>> model.kneighbors([{"town": "Rye", "area": 100}], return_distance=False)
        array([[3, 1]])
        """
        table_model = self._get_model()
        return table_model.plan.find_nearest(
            table_model.encode_table(X), n_neighbors, return_distance, where, return_ids
        )

    @in_default_float_mode
    def kneighbors_graph(
        self,
        X: ArrayLike = None,
        n_neighbors: int | None = None,
        mode: GraphMode = "connectivity",
        *,
        where: ArrayLike = None,
    ) -> Graph:
        """Each raw row's nearest training rows, as a sparse matrix. It needs SciPy.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or list of dicts, or None
            Its columns are found by name. With None, the queries are the training rows, each left out of its own
            neighbours.
        n_neighbors, mode, where
            As for `KNeighborsRegressor.kneighbors_graph`.

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_queries, n_samples_fit)
            Each row's entries are stored nearest first.

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> houses = {"town": ["Ely", "Rye", "Ely", "Rye"], "area": [80, 90, 120, 95]}
        >>> model = TabularRegressor(2).fit(houses, [200, 310, 280, 330])
        >>> model.kneighbors_graph([{"town": "Rye", "area": 100}]).toarray()
        array([[0., 1., 0., 1.]])
        """
        table_model = self._get_model()
        return make_kneighbors_graph(table_model.plan, table_model.encode_table(X), n_neighbors, mode, where)

    @in_default_float_mode
    def encode(self, X: ArrayLike) -> Floats:
        """Turn raw rows into the features that `estimator_` takes.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or list of dicts
            Its columns are found by name, and any others are ignored.

        Returns
        -------
        features : ndarray of shape (n_queries, n_encoded_features)

        Examples
        --------
        >>> from knn_native import TabularRegressor
        >>> houses = {"town": ["Ely", "Rye", "Ely", "Rye"], "area": [80, 90, 120, 95]}
        >>> model = TabularRegressor(2).fit(houses, [200, 310, 280, 330])
        >>> model.estimator_.predict(model.encode([{"town": "Rye", "area": 100}]))
        array([320.])
        """
        table_model = self._get_model()
        return table_model.encoding.apply(table_model.schema.read_queries(X), self.n_jobs)

    @fitted_attribute
    def estimator_(self) -> PlainT:
        """A new plain estimator of the encoded rows, with the parameters that were chosen."""
        table_model = self._get_model()
        estimator = self._plain_class(**self._get_plain_parameters(table_model))
        model = table_model.model._replace(cells=None)
        if table_model.uncertainty:  # kriging's calibration needs the cells
            model = model._replace(calibration=CalibrationState.create())
        return cast(PlainT, set_model(estimator, model))

    @fitted_attribute
    def feature_names_in_(self) -> Array:
        schema = self._get_model().schema
        if not schema.has_names:
            raise AttributeError("feature_names_in_ exists only after a fit on a table with named columns")
        return np.array(schema.input_names, dtype=object)

    @fitted_attribute
    def n_features_in_(self) -> int:
        return len(self._get_model().schema.input_names)

    @fitted_attribute
    def feature_weights_(self) -> Floats:
        """Each column's weight in the distance, in the order of `feature_names_in_`. It is 0 if it is unused."""
        table_model = self._get_model()
        return table_model.schema.to_input_order(table_model.compute_field_weights())

    @fitted_attribute
    def feature_importances_(self) -> Floats:
        """Each column's fraction of the influence on predictions, in the order of `feature_names_in_`."""
        table_model = self._get_model()
        return table_model.schema.to_input_order(table_model.compute_importances())

    @fitted_attribute
    def dropped_columns_(self) -> dict[str, str]:
        """The name of each column that predictions do not use, with the reason."""
        table_model = self._get_model()
        schema = table_model.schema
        reasons = schema.drop_reasons | dict.fromkeys(schema.unused_names, "no effect")
        for index in table_model.constant_fields:
            reasons[schema.names[index]] = "empty" if schema.fields[index].kind == "empty" else "constant"
        return {name: reasons[name] for name in schema.input_names if name in reasons}

    @fitted_attribute
    def n_neighbors_(self) -> int:
        plan = self._get_model().plan
        return read_k(plan.model, plan.config.n_neighbors)

    @fitted_attribute
    def n_samples_fit_(self) -> int:
        return self._get_model().model.training_set.n_samples

    @fitted_attribute
    def ids_(self) -> Array:
        return self._get_model().model.get_active_ids()

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        tags.target_tags.multi_output = False
        if tags.classifier_tags:
            tags.classifier_tags.multi_label = False
        return tags

    def _make_config(self) -> TableConfig:
        parameters = {name: getattr(self, name) for name in self._saved_defaults}
        return TableConfig(type(self).__name__, self._estimator_type, **parameters)

    def _check_parameters(self) -> None:
        self._make_config().check()

    def _get_plain_parameters(self, table_model: TableModel) -> dict[str, object]:
        return {name: getattr(table_model.plan.config, name) for name in self._plain_class._config_names}

    def _append_rows(self, X: ArrayLike, y: ArrayLike, metadata: MetadataArguments) -> TableModel:
        if self._fitted is None:
            return fit_table(self._make_config(), X, y, metadata)
        return append_table(self._fitted.model, self._make_config(), X, y, metadata)

    def _remove_rows(self, ids: ArrayLike) -> TableModel:
        return remove_table_rows(self._get_model(), self._make_config(), ids)

    def _serialize(self, model: TableModel) -> dict[str, object]:
        return self._make_header() | serialize_table(model, self._get_plain_parameters(model))

    def _get_neighbors_model(self, model: TableModel) -> NeighborsModel:
        return model.model

    def _deserialize(self, contents: Contents) -> TableModel:
        plain_estimator = self._plain_class(**contents["table"]["estimator_parameters"] | {"n_jobs": self.n_jobs})
        plain_estimator._check_parameters()
        check_metric_parameters(
            plain_estimator.metric, plain_estimator.p, plain_estimator.metric_params, plain_estimator.feature_weights
        )
        return deserialize_table(contents, plain_estimator._make_config(), type(self).__name__)
