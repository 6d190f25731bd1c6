"""Creates a `TableModel`."""

import sys
import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from knn_native._aggregate.class_weights import check_class_weight, check_class_weight_keys
from knn_native._aggregate.mean import RegressionTargets
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.vote import ClassLabels
from knn_native._columns import frames
from knn_native._columns.missing import MissingMarkers, read_missing_markers
from knn_native._columns.tables import Table, match_keys, read_table
from knn_native._metadata.row_metadata import MetadataArguments, RowMetadata
from knn_native._metadata.values import mask_declared_markers
from knn_native._metrics.scaling import read_feature_weights
from knn_native._model.config import EstimatorType, ModelConfig
from knn_native._model.fitting import read_model_targets
from knn_native._model.plan import QueryPlan
from knn_native._model.refit import RefitPolicy
from knn_native._model.row_labels import extend_row_labels
from knn_native._native.threads import check_n_jobs
from knn_native._tabular.encoding import Encoding, make_plain_encoding
from knn_native._tabular.log_targets import LogTargets
from knn_native._tabular.schema import Schema, check_training_table
from knn_native._tabular.table_model import Progress, TableModel, compute_logarithms, fit_encoded_model
from knn_native._tabular.targets import check_labels, read_numeric_targets
from knn_native._tabular.validation import Validation, ValidationResults
from knn_native._types import Array, ArrayLike, ClassWeight, Floats, Scale, Ties
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._utils.sklearn_exceptions import warn_of_column_vector
from knn_native._validation.parameters import check_choice, check_integer, is_auto
from knn_native._validation.targets import as_targets


class TableConfig(NamedTuple):
    """A tabular estimator's parameters."""

    estimator_name: str  # for messages
    estimator_type: EstimatorType
    n_neighbors: int | Literal["auto"]
    scale: Scale | None
    feature_weights: ArrayLike
    ties: Ties
    n_jobs: int | None
    verbose: bool
    missing_values: Sequence[str | float] | None
    tune: bool | None = None
    log_target: bool = False
    class_weight: ClassWeight = None

    @property
    def is_tuned(self) -> bool:
        return is_auto(self.n_neighbors) if self.tune is None else bool(self.tune)

    def check(self) -> None:
        check_choice(self.scale, "scale", (None, *get_args(Scale)))
        check_choice(self.ties, "ties", get_args(Ties))
        check_n_jobs(self.n_jobs)
        read_missing_markers(self.missing_values)
        if not is_auto(self.n_neighbors):
            check_integer(self.n_neighbors, "n_neighbors, if it is not 'auto',")
        if not (self.tune is None or isinstance(self.tune, bool | np.bool_)):
            raise TypeError(f"tune must be True, False or None, not {self.tune!r}")
        check_class_weight(self.class_weight)
        if self.is_tuned and not (self.feature_weights is None or is_auto(self.feature_weights)):
            raise ValueError("the feature weights are learned; to set them, give a number for k or pass tune=False")
        if self.is_tuned and self.scale != "standard":
            raise ValueError("each column's scale is learned; to set it, give a number for k or pass tune=False")

    def make_model_config(self) -> ModelConfig:
        """Return the configuration of the model of encoded rows, before any tuning."""
        name = "KNeighborsRegressor" if self.estimator_type == "regressor" else "KNeighborsClassifier"
        return ModelConfig(
            name,
            self.estimator_type,
            n_neighbors=self.n_neighbors,
            ties=self.ties,
            n_jobs=self.n_jobs,
            class_weight=self.class_weight,
        )


def fit_table(
    config: TableConfig, X: ArrayLike, y: ArrayLike, arguments: MetadataArguments, progress: Progress | None = None
) -> TableModel:
    config.check()
    if isinstance(y, str):
        raise TypeError(f"y must hold the targets, not name their column: pass X[{y!r}], and X without it")
    table = read_table(X)
    check_training_table(table)
    metadata_columns = get_column_names(arguments)
    markers = read_missing_markers(config.missing_values)
    arguments = resolve_column_names(table, arguments, metadata_columns, markers)
    y = read_y(config, y, table.row_count, markers)
    targets = read_model_targets(config.make_model_config(), y, table.row_count)
    if isinstance(targets, ClassLabels):
        check_class_weight_keys(config.class_weight, targets)
    schema, cells = Schema.learn(table, targets.values, metadata_columns, config.missing_values, config.is_tuned)
    labels = extend_row_labels(None, X, 0, len(cells)) if arguments.ids is None else None
    metadata = RowMetadata.create(arguments, len(cells))
    table_model = fit_cells(config, schema, cells, targets, metadata, labels, progress)
    return table_model._replace(metadata_columns=metadata_columns)


def fit_cells(
    config: TableConfig,
    schema: Schema,
    cells: Floats,
    targets: Targets,
    metadata: RowMetadata,
    labels: AppendBuffer | None,
    progress: Progress | None = None,
) -> TableModel:
    report_progress = _make_progress_reporter(config, progress)
    model_config = config.make_model_config()

    if config.is_tuned:
        from knn_native._tabular.tuning import tune_table

        method, k, validation = tune_table(schema.fields, cells, targets, metadata, model_config, report_progress)
        model_config = model_config._replace(n_neighbors=k)
        report_progress(0.9, "indexing the rows")
        model = fit_encoded_model(model_config, method.encoding, cells, targets, metadata)
        model = model._replace(predictor=method.predictor)
        table_model = TableModel(
            schema,
            method.encoding,
            QueryPlan(model, model_config),
            validation=validation,
            effect_sizes=np.sqrt(method.importances).tolist(),
            field_weights=np.sqrt(method.squared_weights).tolist(),
            uncertainty=method.uncertainty,
            chosen_k=k if is_auto(config.n_neighbors) else None,
        )
    else:
        encoding = make_plain_encoding(schema.fields, cells, config.scale, config.n_jobs)
        weights = _expand_weights(config.feature_weights, schema, encoding)
        model_config = model_config._replace(feature_weights=weights)
        report_progress(0.1, "indexing the rows")
        model = fit_encoded_model(model_config, encoding, cells, targets, metadata)
        model_config = model_config._replace(feature_weights=model.training_set.space.weights)
        table_model = TableModel(
            schema,
            encoding,
            QueryPlan(model._replace(loo_errors=None), model_config),
            validation=None if model.loo_errors is None else Validation(ValidationResults(model.loo_errors, None)),
            chosen_k=model.chosen_k,
        )
    report_progress(1.0, "done")
    learns_weights = config.is_tuned or is_auto(config.feature_weights)
    return table_model._replace(
        schema=schema.with_used_fields(table_model.encoding.columns, config.estimator_name),
        is_log=bool(config.log_target),
        refit_policy=RefitPolicy(len(cells), config.scale, learns_weights, is_auto(config.n_neighbors)),
        constant_fields=_find_constant_fields(cells),
    ).with_model(table_model.model._replace(row_labels=labels))


def read_y(
    config: TableConfig, y: ArrayLike, row_count: int, markers: MissingMarkers, fitted_targets: Targets | None = None
) -> ArrayLike:
    """Return the targets for the model of encoded rows."""
    name = config.estimator_name
    if config.estimator_type == "classifier":
        y = frames.load_stream(y)
        check_labels(_as_single_column(as_targets(y, row_count, name), name), markers)
        return y
    values = read_numeric_targets(y, row_count, name, markers, fitted_targets)
    targets = _as_single_column(values, name)
    if values.ndim == 2:
        warn_of_column_vector()
    if not (config.log_target and row_count):
        return targets
    return LogTargets(RegressionTargets(AppendBuffer(compute_logarithms(targets))), AppendBuffer(targets.copy()))


def _as_single_column(targets: Array, estimator_name: str) -> Array:
    if targets.ndim == 2 and targets.shape[1] != 1:
        raise ValueError(f"{estimator_name} predicts one column, and y has {targets.shape[1]}; fit a model for each")
    return targets.ravel()


def get_column_names(arguments: MetadataArguments) -> dict[str, Any]:
    """Return the arguments that name columns of X, by keyword."""
    names: dict[str, Any] = {key: value for key, value in arguments._asdict().items() if isinstance(value, str | int)}
    if isinstance(arguments.attributes, list | tuple):
        names["attributes"] = list(arguments.attributes)
    elif "attributes" in names:
        names["attributes"] = [arguments.attributes]
    return names


def resolve_column_names(
    table: Table,
    arguments: MetadataArguments,
    names: dict[str, Any],
    markers: MissingMarkers,
    fitted_names: Sequence[str] = (),
) -> MetadataArguments:
    def get_column(name: object, keyword: str) -> ArrayLike:
        key = str(name) if str(name) in table.sources else match_keys(table.sources, fitted_names, "X").get(str(name))
        if key is None:
            raise ValueError(f"{keyword} names the column {name!r}, which X does not have")
        return table.sources[str(key)]

    columns = {keyword: get_column(name, keyword) for keyword, name in names.items() if keyword != "attributes"}
    if "attributes" in names:
        columns["attributes"] = {
            name: mask_declared_markers(get_column(name, "attributes"), markers) for name in names["attributes"]
        }
    return arguments._replace(**columns)


def _expand_weights(column_weights: ArrayLike, schema: Schema, encoding: Encoding) -> ArrayLike:
    """Give each encoded feature the weight of its input column."""
    if column_weights is None or is_auto(column_weights):
        return column_weights
    weights = read_feature_weights(column_weights, schema.input_names, len(schema.input_names))
    weights_by_name = dict(zip(schema.input_names, np.asarray(weights).tolist(), strict=True))
    return np.array([weights_by_name[schema.names[feature.column]] for feature in encoding.features])


def _find_constant_fields(cells: Floats) -> tuple[int, ...]:
    sample = cells[:: 1 + len(cells) // 64, :-1]
    candidates = np.flatnonzero(_compare_cells(sample, cells[0, :-1]).all(axis=0)).tolist()
    return tuple(index for index in candidates if _compare_cells(cells[:, index], cells[0, index]).all())


def _compare_cells(cells: Floats, others: Floats | float) -> Array:
    """Elementwise equality, with NaN equal to NaN."""
    return np.asarray((cells == others) | (np.isnan(cells) & np.isnan(others)))


def _make_progress_reporter(config: TableConfig, progress: Progress | None) -> Progress:
    start_time = time.monotonic()

    def report_progress(fraction: float, stage: str) -> None:
        if config.verbose:
            elapsed = time.monotonic() - start_time
            print(f"[{config.estimator_name}] {fraction:4.0%} {elapsed:6.1f} s  {stage}", file=sys.stderr)
        if progress:
            progress(fraction, stage)

    return report_progress
