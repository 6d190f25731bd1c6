"""Serializes a `TableModel`, and validates a saved one. docs/format.md defines the keys."""

import math
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from knn_native._aggregate.kriging import Kriging
from knn_native._columns.column import MAX_MAGNITUDE
from knn_native._columns.names import normalize_name
from knn_native._columns.number_text import normalize_unit
from knn_native._model.config import ModelConfig
from knn_native._model.fitting import check_config_for_data
from knn_native._model.plan import QueryPlan
from knn_native._model.saved_fields import check_learned_parameters
from knn_native._model.saved_policy import deserialize_policy, serialize_policy
from knn_native._model.serialization import Contents, deserialize_model, is_trusted, serialize_model
from knn_native._tabular.encoding import N_FOLDS, Encoding
from knn_native._tabular.log_targets import restore_originals
from knn_native._tabular.schema import Schema
from knn_native._tabular.table_model import TableModel
from knn_native._tabular.validation import Validation, ValidationResults
from knn_native._types import Floats, Scale
from knn_native._utils import chunks
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._validation.parameters import is_auto

MIN_CHECKED_ROWS = 4096  # per NumPy call, to amortise its overhead
_DAYS_PER_YEAR = 365.2425
_KEYS_AFTER_0_2: dict[str, Any] = dict.fromkeys(["scores", "uncertainty", "field_weights"])
_METADATA_KEYWORDS = {"ids", "attributes", "groups", "times", "row_weight"}


def serialize_table(table_model: TableModel, estimator_parameters: dict[str, object]) -> dict[str, object]:
    """The encoded rows are omitted, since they are computed from the cells. A file with an index adds them."""
    validation = None if table_model.validation is None else table_model.validation.get_results()
    table = {
        "schema": table_model.schema.serialize(),
        "features": table_model.encoding.serialize(),
        "estimator_parameters": estimator_parameters,
        "is_log": table_model.is_log,
        "learning": table_model.refit_policy and serialize_policy(table_model.refit_policy),
        "constant_columns": table_model.constant_fields,
        "loo_errors": None if validation is None else validation.errors,
        "scores": None if validation is None else validation.scores,
        "uncertainty": table_model.uncertainty and table_model.uncertainty.serialize(),
        "field_weights": table_model.field_weights,
        "effect_sizes": table_model.effect_sizes,
        "chosen_k": table_model.chosen_k,
        "record_columns": table_model.metadata_columns,
        "conventions": table_model.conventions,
    }
    return serialize_model(table_model.model) | {"table": table}


def deserialize_table(contents: Contents, config: ModelConfig, estimator_name: str) -> TableModel:
    """`config` has the saved `estimator_parameters`."""
    table = _KEYS_AFTER_0_2 | dict(_upgrade_policy(contents["table"], contents["parameters"]))
    cells = contents["cells"]
    if not isinstance(cells, np.ndarray) or cells.ndim != 2 or cells.dtype != np.float64:
        raise ValueError("cells must be a 2-D float64 array")
    schema = Schema.deserialize(_upgrade_schema(table, cells))
    if cells.shape[1] != len(schema.fields) + 1:
        raise ValueError(f"cells must have {len(schema.fields)} columns and then a fold, got {cells.shape[1]} columns")
    if not is_trusted(contents):
        _check_cells(cells, schema)
    _check_table(table, len(schema.fields))
    check_learned_parameters(table["learning"], (None, *get_args(Scale)), is_tunable=True)
    encoding = Encoding.deserialize(table["features"])
    rows = contents["rows"] if "index" in contents else encoding.apply(cells, config.n_jobs)
    model = deserialize_model({**contents, "rows": rows, "estimator": config.estimator_name}, config)
    model = model._replace(
        cells=AppendBuffer(cells), raw_columns=None, targets=restore_originals(model.targets, contents)
    )
    expected_shape = len(cells), encoding.apply(cells[:1]).shape[1]
    if (model.training_set.n_samples, model.training_set.n_features) != expected_shape:
        raise ValueError(f"rows must have the shape {expected_shape} of the encoded cells")
    check_config_for_data(config, model.training_set.space, model.targets)
    has_calibration = table["uncertainty"] and table["scores"] is not None and table["loo_errors"] is not None
    if isinstance(model.predictor, Kriging) != bool(has_calibration) or (table["uncertainty"] and not has_calibration):
        raise ValueError(
            "table['uncertainty'] and table['scores'] must exist if, and only if, the predictor is kriging"
        )
    if (model.predictor is None) != (table["field_weights"] is None):
        raise ValueError("table['field_weights'] must exist if, and only if, there is a predictor")
    uncertainty = Encoding.deserialize(table["uncertainty"]) if table["uncertainty"] else None
    if uncertainty and len(uncertainty.names) != 2:
        raise ValueError(f"table['uncertainty'] must encode 2 variances, got {len(uncertainty.names)}")
    errors = table["loo_errors"]
    return TableModel(
        schema.with_used_fields(encoding.columns, estimator_name),
        encoding,
        QueryPlan(model, config),
        is_log=table["is_log"],
        refit_policy=deserialize_policy(table["learning"], (len(cells), len(schema.fields)), model.targets),
        constant_fields=tuple(table["constant_columns"]),
        validation=None if errors is None else Validation(ValidationResults(errors, table["scores"])),
        field_weights=table["field_weights"],
        uncertainty=uncertainty,
        effect_sizes=table["effect_sizes"],
        chosen_k=table["chosen_k"],
        metadata_columns=table["record_columns"],
        conventions=table["conventions"],
    ).with_model(model)


def _upgrade_policy(table: Mapping[str, Any], parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `table` with the keys that replace version 0.2.0's `learned_rows` and `constants`."""
    if "learning" in table:
        return table
    learning = {
        "rows": table["learned_rows"],
        "scale": parameters["scale"],
        "feature_weights": is_auto(parameters["feature_weights"]),
        "n_neighbors": table["chosen_k"] is not None,
    }
    return {**table, "learning": learning, "constant_columns": tuple(table["constants"])}


def _upgrade_schema(table: Mapping[str, Any], cells: Floats) -> Mapping[str, Any]:
    """Return the saved schema with the keys that version 0.2.0 lacked, or kept in the command line's `conventions`."""
    schema = table["schema"]
    if "drop_reasons" in schema:
        return schema  # type: ignore[no-any-return]
    conventions = table["conventions"] or {}
    units, date_orders = (
        {normalize_name(name): value for name, value in conventions.get(key, {}).items()}
        for key in ("units", "date_orders")
    )
    columns = []
    for column, column_cells in zip(schema["columns"], cells.T, strict=False):
        days = column_cells[~np.isnan(column_cells)] if column["kind"] == "date" else column_cells[:0]
        years = [1970 + math.floor(extreme(days) / _DAYS_PER_YEAR) for extreme in (np.min, np.max) if len(days)]
        additions = {
            "aliases": {},
            "is_zoned": None,
            "decimal_mark": conventions.get("decimal"),
            "has_grouping": conventions.get("has_groups", False),
            "unit": normalize_unit(units.get(normalize_name(column["name"]), "")),
            "date_order": date_orders.get(normalize_name(column["name"])),
            "year_range": years or None,
            "sentinels": (),
            "accepts_durations": column["kind"] == "number",
        }
        columns.append(column | additions)
    field_names = {column["name"] for column in columns}
    roles = {str(name): key for key, name in (table["record_columns"] or {}).items() if key in ("ids", "groups")}
    drop_reasons = {name: roles.get(name, "free text") for name in schema["given"] if name not in field_names}
    return {**schema, "columns": columns, "missing_values": None, "drop_reasons": drop_reasons}


def _check_cells(cells: Any, schema: Schema) -> None:
    """Check a chunk of rows at a time, so that its columns are read from the cache."""
    chunk_rows = max(MIN_CHECKED_ROWS, chunks.compute_chunk_rows(cells.shape[1], chunks.CACHE_VALUES))
    for chunk in chunks.iterate_chunks(len(cells), chunk_rows):
        _check_cell_columns(cells[chunk].T, schema)


def _check_cell_columns(columns: Floats, schema: Schema) -> None:
    folds = columns[-1]
    if not ((folds >= 0) & (folds <= N_FOLDS) & (np.floor(folds) == folds)).all():
        raise ValueError(f"cells must have {len(schema.fields)} columns, and then a fold from 0 to {N_FOLDS}")
    for field, column in zip(schema.fields, columns, strict=False):
        if field.kind == "category":  # a spelling that fits several categories is stored as -1
            is_invalid = (column < -1) | (column >= len(field.categories.names)) | (np.floor(column) < column)
        else:  # the limit for other kinds is that of microseconds in 64 bits
            is_invalid = np.abs(column) > (MAX_MAGNITUDE if field.kind in ("number", "boolean") else 1.06e8)
        if is_invalid.any():
            raise ValueError(f"cells has the invalid value {column[is_invalid][0]} for the column {field.name!r}")


def _check_table(table: Mapping[str, Any], field_count: int) -> None:
    """Check the entries beside the schema. The encoder checks its own arrays."""

    def is_count(value: object) -> bool:
        return type(value) is int and 1 <= value < 2**31

    def is_field_index(value: object) -> bool:
        return type(value) is int and 0 <= value < field_count

    def are_field_sizes(sizes: Any) -> bool:
        return sizes is None or (len(sizes) == field_count and all(0 <= size < MAX_MAGNITUDE for size in sizes))

    def is_feature(feature: Any) -> bool:
        return (
            is_field_index(feature["column"])
            and isinstance(feature["name"], str)
            and type(feature.get("is_addend", False)) is bool
            and math.isfinite(feature.get("offset", 0.0))
            and feature.get("spread", 1.0) > 0  # a constant column has an infinite spread
        )

    def are_scores(scores: Any) -> bool:
        is_vector = scores.dtype == np.float64 and scores.ndim == 1
        return bool(is_vector and not np.isnan(scores).any() and (scores[:-1] <= scores[1:]).all())

    conventions = table["conventions"] or {}
    metadata_columns = dict(table["record_columns"] or {})
    validity = {
        "features": all(map(is_feature, table["features"])),
        "uncertainty": all(map(is_feature, table["uncertainty"] or ())),
        "scores": table["scores"] is None or are_scores(table["scores"]),
        "is_log": type(table["is_log"]) is bool,
        "constant_columns": all(map(is_field_index, table["constant_columns"])),
        "loo_errors": all(is_count(k) and error >= 0 for k, error in (table["loo_errors"] or {}).items()),
        "effect_sizes": are_field_sizes(table["effect_sizes"]),
        "field_weights": are_field_sizes(table["field_weights"]) and any(table["field_weights"] or [1]),
        "chosen_k": table["chosen_k"] is None or is_count(table["chosen_k"]),
        "record_columns": metadata_columns.keys() <= _METADATA_KEYWORDS
        and isinstance(metadata_columns.get("attributes", []), list),
        "conventions": conventions.get("decimal") in (None, ".", ",")
        and conventions.get("line_title") in (None, "line", "row"),
    }
    for key, is_valid in validity.items():
        if not is_valid:
            raise ValueError(f"table[{key!r}] is invalid")
