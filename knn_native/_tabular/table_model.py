"""The fitted state of a tabular estimator."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import numpy as np

from knn_native._aggregate.kriging import Kriging
from knn_native._aggregate.targets import Targets
from knn_native._metadata.row_metadata import RowMetadata
from knn_native._model.config import DEFAULT_K, ModelConfig
from knn_native._model.erasure import StoredValues
from knn_native._model.fitting import fit_model, read_training_rows
from knn_native._model.model import NeighborsModel
from knn_native._model.plan import QueryPlan
from knn_native._model.refit import RefitPolicy
from knn_native._tabular.category_counts import CategoryCounts
from knn_native._tabular.encoding import Encoding, Feature
from knn_native._tabular.schema import Schema
from knn_native._tabular.validation import Validation
from knn_native._types import Array, ArrayLike, Floats, Integers
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._validation.labels import as_objects
from knn_native._validation.parameters import is_auto

if TYPE_CHECKING:
    from knn_native._explain.explanation import Explanation

MAX_LOGARITHM = 709.0  # of a float; an extrapolated bound may exceed it
Progress: TypeAlias = Callable[[float, str], None]  # takes the completed fraction, and the name of the next stage


class TableModel(NamedTuple):
    """Immutable. `plan` has the model of the encoded rows, and the parameters that were chosen for it."""

    schema: Schema
    encoding: Encoding
    plan: QueryPlan
    is_log: bool = False  # the model's targets are logarithms
    refit_policy: RefitPolicy | None = None  # None if this is a view of a plain model
    constant_fields: tuple[int, ...] = ()  # the indices of the fields that did not vary in the learned rows
    validation: Validation | None = None  # None unless the encoding or k was learned
    effect_sizes: list[float] | None = None  # of each field; None unless the encoding was learned
    field_weights: list[float] | None = None  # in the distance, if they are part of the encoding
    uncertainty: Encoding | None = None  # of kriging: see `LearnedMethod`
    chosen_k: int | None = None
    metadata_columns: dict[str, Any] | None = None  # the column names that `fit` got as `ids`, `groups` and so on
    conventions: dict[str, Any] | None = None  # the format of the command line's training file
    # Caches that the first removal creates. They are not saved.
    category_counts: CategoryCounts | None = None
    stored_values: list[StoredValues] | None = None

    @property
    def model(self) -> NeighborsModel:
        return self.plan.model

    @property
    def loo_errors(self) -> dict[int, float] | None:
        return None if self.validation is None else self.validation.get_results().errors

    def with_model(self, model: NeighborsModel) -> Self:
        """An automatic k is clamped, so that leave-one-out queries have enough rows."""
        config = self.plan.config
        if self.chosen_k:
            config = config._replace(n_neighbors=max(1, min(self.chosen_k, model.training_set.n_samples - 1)))
        return self._replace(plan=QueryPlan(model, config))

    def list_features(self) -> list[Feature]:
        """Return every `Feature` that the model stores."""
        return [*self.encoding.features, *(self.uncertainty.features if self.uncertainty else ())]

    def map_features(self, function: Callable[[Feature], Feature]) -> Self:
        """Return a model with each of `list_features` replaced by the result of `function`, and the same rows."""
        encoding = Encoding([function(feature) for feature in self.encoding.features])
        model = self.model._replace(training_set=self.model.training_set.with_names(encoding.names))
        uncertainty = self.uncertainty and Encoding([function(feature) for feature in self.uncertainty.features])
        return self._replace(encoding=encoding, uncertainty=uncertainty, stored_values=None).with_model(model)

    def list_required_columns(self) -> list[str]:
        """Return the columns in which a missing value is an error. Only a model of plain numbers has any."""
        if self.refit_policy or self.model.training_set.space.allows_nan:
            return []
        return [feature.name for feature in self.encoding.features if math.isnan(feature.fill_value)]

    def get_targets(self, field_index: int, cell: float) -> Array:
        """Return the targets of the training rows that have this cell in a field."""
        model = self.model
        assert model.cells and model.targets
        rows = model.training_set.get_active_indices()
        return get_comparable_values(model.targets, rows[model.cells.array[rows, field_index] == cell])

    def compute_field_weights(self) -> Floats:
        """Learned features are standardised, so their weights add in squares. One-hot ones count as their largest."""
        weights = self.model.get_feature_weights()
        totals = np.zeros(len(self.schema.fields))
        if self.field_weights is not None:
            totals = np.array(self.field_weights)
        elif self.effect_sizes is None:
            np.maximum.at(totals, [feature.column for feature in self.encoding.features], weights)
        else:
            totals = self.encoding.sum_by_column(weights, len(totals))
        return totals / float(totals.max())

    def compute_importances(self) -> Floats:
        """Return each field's fraction of the influence on predictions."""
        sizes = np.array(self.effect_sizes or np.zeros(len(self.schema.fields)))
        if self.field_weights is None or not sizes.any():  # the effect sizes do not include the distance
            sizes = self.compute_field_weights() + 2 * sizes / (sizes.max() or 1)
        squares = np.square(sizes)
        return np.asarray(squares / squares.sum())

    def encode_table(self, X: ArrayLike) -> Floats | None:
        return None if X is None else self.encoding.apply(self.schema.read_queries(X), self.plan.config.n_jobs)

    def encode_row(self, row: ArrayLike) -> tuple[list[float], Floats]:
        """Return the row's cells, and its features as a table of one row."""
        cells = self.schema.read_row(row)
        return cells, self.encoding.encoder.apply(np.array([cells], np.float64), None, 1)

    def to_target_units(self, values: Array) -> Array:
        if not self.is_log:
            return values
        return _apply_with_libm(math.exp, np.minimum(values, MAX_LOGARITHM).ravel()).reshape(values.shape)

    def _compute_field_adjustments(self, query_cells: list[float], rows: Floats) -> Floats | None:
        """Return each field's part of each row's adjustment: its effect in the query, minus that in the row."""
        kriging = self.model.predictor
        if not isinstance(kriging, Kriging):
            return None
        terms = self.encoding.list_last_addends()
        effects = Encoding(terms).encoder.apply(np.vstack([query_cells, rows[:, : len(query_cells)]]), None, 1)
        adjustments = np.zeros((len(rows), len(query_cells)))
        for term, term_effects in zip(terms, effects.T, strict=True):
            adjustments[:, term.column] += (term_effects[0] - term_effects[1:]) * kriging.trend_scale
        return adjustments

    def explain(self, row: ArrayLike, where: ArrayLike, field_indices: list[int]) -> "Explanation":
        """Display these fields, in this order."""
        from knn_native._explain.neighbors import DisplayedColumns, explain_prediction

        query_cells, query = self.encode_row(row)
        fields, model = self.schema.fields, self.model

        def decode_cells(cells: list[float]) -> list[Any]:
            return [fields[index].decode_cell(float(cells[index])) for index in field_indices]

        def get_columns(indices: Integers) -> DisplayedColumns:
            if model.cells:
                rows = model.cells.array[indices]
            else:
                rows = self.encoding.decode(np.asarray(model.training_set.take(indices)), len(fields))
            names = tuple(fields[index].name for index in field_indices)
            adjustments = self._compute_field_adjustments(query_cells, rows)
            return DisplayedColumns(
                names,
                decode_cells(query_cells),
                list(map(decode_cells, rows.tolist())),
                None if adjustments is None else adjustments[:, field_indices],
            )

        explanation = explain_prediction(self.plan, query, where, get_columns)
        if not self.is_log:
            return explanation
        targets = self.to_target_units(explanation.targets)
        adjustments = None if explanation.adjustments is None else targets * np.expm1(explanation.adjustments)
        prediction = math.exp(explanation.prediction)
        return replace(explanation, targets=targets, adjustments=adjustments, prediction=prediction, is_geometric=True)


def fit_encoded_model(
    config: ModelConfig, encoding: Encoding, cells: Floats, targets: Targets, metadata: RowMetadata
) -> NeighborsModel:
    """Return the model of the encoded `cells`. It has no refit policy, since the `TableModel` refits as a whole."""
    index_k = DEFAULT_K if is_auto(config.n_neighbors) else int(config.n_neighbors)
    fit_input = read_training_rows(config, encoding.apply(cells, config.n_jobs), index_k)
    fit_input = fit_input._replace(names=encoding.names, targets=targets, metadata=metadata)
    return fit_model(config, fit_input)._replace(refit_policy=None, is_encoded=True, cells=AppendBuffer(cells))


def get_comparable_values(targets: Targets, rows: Integers | slice = slice(None)) -> Array:
    """Return a regressor's targets as floats, and a classifier's as labels, since `partial_fit` changes codes."""
    values = targets.decode(targets.values[rows])
    return as_objects(values) if targets.n_classes else values


def _apply_with_libm(function: Callable[[float], float], values: Floats) -> Floats:
    """NumPy's own logarithm and exponential round differently from one CPU to another."""
    return np.fromiter(map(function, values.tolist()), np.float64, len(values))


def compute_logarithms(targets: Floats) -> Floats:
    if len(targets) and targets.min() <= 0:
        raise ValueError(f"log_target needs targets above 0, and y at row {targets.argmin()} is {targets.min():g}")
    return _apply_with_libm(math.log, targets)
