"""Selects the rows and columns of a training file, and fits models on them."""

from argparse import Namespace
from contextlib import ExitStack
from typing import Any

import numpy as np
import polars as pl

from knn_native import TabularClassifier, TabularRegressor
from knn_native._columns.categories import has_repeats, normalize_category, to_categories
from knn_native._columns.column import Column, ColumnType
from knn_native._columns.inference import infer_column, propagate_number_format
from knn_native._columns.missing import MissingMarkers, infer_missing_words
from knn_native._columns.objects import NUMBER, encode_values
from knn_native._columns.roles import infer_feature, is_id_name
from knn_native._tabular.schema import Schema
from knn_native._tabular.table_model import Progress
from knn_native._types import Array, Floats, Integers
from knn_native._validation.limits import MAX_ONE_HOT_CATEGORIES
from knn_native.cli.batch import Batch, format_column, take_rows
from knn_native.cli.models import Conventions, Model, store_conventions
from knn_native.cli.notices import add_notice, format_list
from knn_native.cli.reader import Reader, report_spellings
from knn_native.cli.table import Table
from knn_native.cli.target import Target
from knn_native.cli.totals import check_total_labels

MAX_ONE_HOT_BY_DEFAULT = 100
_KIND_TITLES = {"category": "categories", "date": "dates", "time": "times of day", "duration": "durations"}


def _is_constant(column: Column) -> bool:
    return column.kind == "empty" or bool((column.values == column.values[0]).all() and column.missing_mask is None)


def _merge_group_spellings(column: Column) -> Column:
    """Return a column of text in which spellings of one group are the same, and a missing value is a group too."""
    codes, keys = encode_values([*map(normalize_category, column.dictionary), ""])
    return column._replace(values=codes[column.values], dictionary=keys).drop_unused_entries()


class TrainingData:
    """The converted columns of `options.data`, without the rows whose target is missing."""

    def __init__(self, options: Namespace, stack: ExitStack) -> None:
        self.options = options
        self.is_tuned = options.k == "auto" or options.tune
        self.table = table = Table(options.data, options, [options.target, *(options.features or ())], stack)
        self.reader = Reader(table, options)
        target_index = table.find_column(options.target)
        self._categorical_indices = set(map(table.find_column, options.categorical))
        self._role_indices = {
            key: table.find_column(name)
            for key in ("id", "group", "time", "weight")
            if (name := getattr(options, key)) is not None
        }
        requested_indices = list(map(table.find_column, options.features or ()))
        if target_index in (*requested_indices, *self._role_indices.values()):
            raise ValueError(
                f"{table.names[target_index]!r} is the target, so it cannot be a feature, the id, the group, the time "
                "or the weight"
            )
        weight_index = self._role_indices.get("weight")
        if weight_index in requested_indices:
            raise ValueError(f"{options.weight!r} is the --weight column, so it cannot be in --features")
        reserved_indices = {target_index, weight_index, self._role_indices.get("id"), self._role_indices.get("group")}
        excluded_indices = set(map(table.find_column, options.exclude))
        unreserved_indices = [index for index in range(len(table.names)) if index not in reserved_indices]
        candidates = [
            index for index in dict.fromkeys(requested_indices or unreserved_indices) if index not in excluded_indices
        ]

        batch = table.read_all_rows()
        check_total_labels(table, batch)
        self.reader.converter.evidence_sources = [
            batch.columns[index] for index in (target_index, *candidates) if index not in self._categorical_indices
        ]
        self.target = Target(self.reader, batch, target_index, options, target_index in self._categorical_indices)
        if options.balanced and self.target.is_regression:
            raise ValueError("--balanced requires --task classification")
        self.y, self._rows = self.target.select_present(self.reader, batch, self.target.column)
        self.lines = batch.lines[self._rows]
        self.ids = self._read_ids(batch, self._role_indices["id"]) if "id" in self._role_indices else None
        self.groups = self._read_groups(batch, self._role_indices["group"]) if "group" in self._role_indices else None
        self.times = self._read_times(batch, self._role_indices["time"]) if "time" in self._role_indices else None
        self.row_weights = None if weight_index is None else self._read_row_weights(batch, weight_index)
        self.features = self._read_features(batch, candidates, are_required=bool(requested_indices))
        self._report_formats()

    def _read_features(self, batch: Batch, indices: list[int], are_required: bool) -> dict[str, Column]:
        features: dict[str, Column] = {}
        dropped_columns = []
        for index in indices:
            name = self.table.names[index]
            column, reason = self._read_feature(batch, index, are_required)
            if reason is None:
                self.table.find_column(name)  # raises for a duplicate name
                features[name] = column
            elif name or reason != "constant":  # a trailing separator does not count as a column
                dropped_columns.append(f"{name or f'column {index + 1}'} ({reason})")
        if not features:
            raise ValueError(
                f"{self.table.path} has no feature columns. Dropped: {format_list(dropped_columns) or 'none'}; see "
                f"--features{self.table.describe_empty_cells()}"
            )
        if dropped_columns:
            add_notice(f"Dropped: {format_list(dropped_columns)}.")
        columns = propagate_number_format({**features, self.target.name: self.target.column})
        self.target.column = columns.pop(self.target.name)
        return columns

    def _read_feature(self, batch: Batch, index: int, is_required: bool) -> tuple[Column, str | None]:
        """Return a column's rows that have a target, and the reason to drop it, if any."""
        name = self.table.names[index]
        if index in self._categorical_indices or not (name or is_required):
            column = self._read_categories(batch, index).take(self._rows)
            if name:
                return column, None
            return column, "unnamed" if len(column.dictionary) else "constant"
        if self.times is not None and index == self._role_indices["time"]:
            return self.times, None
        with self.reader.locate_errors(batch, index):
            column, reason = infer_feature(
                batch.columns[index],
                name,
                self.reader.converter,
                None if self.is_tuned else MAX_ONE_HOT_CATEGORIES,
                is_required,
            )
        self.reader.count_spreadsheet_errors(batch, index, column)
        if self.table.is_typed and column.kind == "number" and not column.type.decimal_mark:
            column = column._replace(type=column.type._replace(decimal_mark=self.reader.decimal_mark))
        is_constant = _is_constant(column)
        has_too_many_categories = not self.is_tuned and len(column.dictionary) > MAX_ONE_HOT_BY_DEFAULT
        column = column if len(self._rows) == len(batch.lines) else column.take(self._rows)
        if is_required or not (reason or is_constant or has_too_many_categories):
            return column, None
        if (
            is_id_name(name)
            and has_too_many_categories
            and has_repeats(column)
            and self.groups is None
            and self.times is None
        ):
            # Otherwise rows with the same id would leak across the split.
            add_notice(f"{name} repeats, and has too many values for -k N, so it is used as --group.")
            self.groups = _merge_group_spellings(column)
        return column, reason or ("constant" if is_constant else "too many categories for -k N")

    def _read_categories(self, batch: Batch, index: int) -> Column:
        markers = self.reader.converter.markers
        column = batch.read_categories(index, markers)
        has_blanks = bool(column.find_missing().any())
        return to_categories(column, markers, infer_missing_words(column.dictionary, has_blanks))

    def _report_formats(self) -> None:
        for kind, title in _KIND_TITLES.items():
            if names := [name for name, column in self.features.items() if column.kind == kind]:
                add_notice(f"Read as {title}: {format_list(names)}.")
        types = {name: column.type for name, column in {self.target.name: self.target.column, **self.features}.items()}
        if units := [f"{name} ({column_type.unit})" for name, column_type in types.items() if column_type.unit]:
            add_notice(f"Read without units: {format_list(units)}.")
        sentinels = [f"{value:g} in {name}" for name in types for value in types[name].sentinels]
        if sentinels:
            add_notice(
                f"Read as missing, because they are repeated outliers: {format_list(sentinels)}. If they are data, "
                "pass --missing with no value."
            )
        if self.is_tuned and self.options.scale != "standard":
            add_notice("--scale applies only with -k N and no --tune. Otherwise each column's scale is learned.")

    def _check_present(self, is_missing: Array, index: int, option: str) -> None:
        if is_missing.any():
            self.table.raise_cell_error(
                self.lines[is_missing.argmax()], index, f"--{option} requires a value in every row"
            )

    def _read_ids(self, batch: Batch, index: int) -> Array:
        """Return the ids as integers if that preserves their text, and otherwise as text."""
        texts = format_column(batch.columns[index][self._rows]).str.strip_chars()
        self._check_present((texts == "").fill_null(True).to_numpy(), index, "id")
        if not (is_first := texts.is_first_distinct()).all():
            row = int((~is_first).arg_true()[0])
            self.table.raise_cell_error(self.lines[row], index, f"the id {texts[row]!r} is a duplicate; see --group")
        numbers = texts.cast(pl.Int64, strict=False)
        are_integers = (numbers.cast(pl.String).eq_missing(texts) & (numbers != -1)).all()
        return (numbers if are_integers else texts).to_numpy()

    def _read_groups(self, batch: Batch, index: int) -> Column:
        column = batch.read_categories(index, MissingMarkers()).take(self._rows)
        self._check_present(column.find_missing(), index, "group")
        return _merge_group_spellings(column)

    def _read_times(self, batch: Batch, index: int) -> Column:
        batch = batch.take(self._rows)
        with self.reader.locate_errors(batch, index):
            column = infer_column(batch.columns[index], self.table.names[index], self.reader.converter, "date")
        if column.kind == "category":  # the conversion raises for the first cell that is not a date
            column = self.reader.convert_column(batch, index, ColumnType("date", is_zoned=None))
        self._check_present(column.find_missing(), index, "time")
        return column

    def _read_row_weights(self, batch: Batch, index: int) -> Floats:
        batch = batch.take(self._rows)
        with self.reader.locate_errors(batch, index):
            column = infer_column(batch.columns[index], self.table.names[index], self.reader.converter, "number")
        if column.kind not in ("number", "integer"):  # the conversion raises for the first cell that is not a number
            column = self.reader.convert_column(batch, index, NUMBER)
        self._check_present(column.find_missing(), index, "weight")
        weights = column.to_floats()
        is_invalid = ~np.isfinite(weights) | (weights <= 0)
        if is_invalid.any():
            row = is_invalid.argmax()
            problem = f"--weight requires a finite number > 0, got {weights[row]:g}"
            self.table.raise_cell_error(self.lines[row], index, problem)
        return weights

    def take_features(self, rows: Integers) -> dict[str, Column]:
        """Return the feature columns at `rows`, which must be ascending."""
        return self.features if len(rows) == len(self.y) else take_rows(self.features, rows)

    def report_values(self, schema: Schema) -> None:
        """Add the notices about merged spellings, missing values and unseen categories under `schema`."""
        report_spellings(schema, self.features)
        self.reader.report_columns(schema, self.features)

    def fit_model(self, rows: Integers, progress: Progress) -> Model:
        """Return a model fitted only on `rows`."""
        options = self.options
        if options.k != "auto" and options.k > len(rows):
            raise ValueError(f"-k is {options.k}, and there are only {len(rows)} training rows")
        scale = "standard" if self.is_tuned else options.scale
        parameters: dict[str, Any] = {
            "scale": None if scale == "none" else scale,
            "feature_weights": "auto" if options.learn_weights else None,
            "ties": options.ties,
            "missing_values": options.missing,
        }
        if options.tune:
            parameters["tune"] = True
        if options.balanced:
            parameters["class_weight"] = "balanced"
        weight_arguments: dict[str, Any] = {} if self.row_weights is None else {"row_weight": self.row_weights[rows]}
        model: Model
        if self.target.is_regression:
            model = TabularRegressor(options.k, log_target=options.log_target, **parameters)
        else:
            model = TabularClassifier(options.k, **parameters)
        y = self.y[rows]
        model.fit(
            self.take_features(rows),
            Column(NUMBER, y) if self.target.is_regression else y,
            ids=None if self.ids is None else self.ids[rows],
            groups=self.groups and self.groups.take(rows),
            times=self.times and self.times.take(rows),
            progress=progress,
            **weight_arguments,
        )
        decimal_marks = (column.type.decimal_mark for column in (self.target.column, *self.features.values()))
        conventions = Conventions(self.reader.decimal_mark if any(decimal_marks) else None, self.table.line_title)
        store_conventions(model, conventions, self.lines[rows] if self.ids is None else None)
        return model
