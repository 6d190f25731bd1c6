"""The columns that a tabular model reads. `fit` infers them once, and every later table or row is converted to them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np

from knn_native._columns import frames
from knn_native._columns.categories import UNSEEN
from knn_native._columns.column import CellError, Column
from knn_native._columns.converter import Converter
from knn_native._columns.inference import propagate_number_format
from knn_native._columns.missing import read_missing_markers
from knn_native._columns.names import normalize_name
from knn_native._columns.roles import FeatureColumn, infer_feature
from knn_native._columns.tables import Table, describe_absent_columns, is_scalar, match_keys, read_table
from knn_native._tabular.field import Field, describe_cell_error
from knn_native._types import Array, ArrayLike, Floats
from knn_native._utils.text import escape_text, format_count
from knn_native._utils.warnings import warn_caller
from knn_native._validation.feature_names import warn_of_missing_names
from knn_native._validation.limits import MAX_ONE_HOT_CATEGORIES, MAX_TABLE_COLUMNS

MAX_LISTED_COLUMNS = 20
_DROP_REMEDIES = {
    "id": "give it a categorical type",
    "free text": "give it a categorical type",
    "row counter": "convert it to floats under another name, or name it as times",
}


@contextmanager
def _annotate_errors(name: str, source: ArrayLike) -> Iterator[None]:
    if is_scalar(source):
        raise TypeError(f"X's column {name!r} must have one value for each row; predict_one takes a single row")
    try:
        yield
    except CellError as error:
        raise ValueError(f"X at row {error.row}: {describe_cell_error(error, name)}") from None
    except TypeError as error:
        raise TypeError(f"X's column {name!r} must hold numbers, text or dates: {error}") from None


def check_training_table(table: Table) -> None:
    if len(table.sources) > MAX_TABLE_COLUMNS:
        raise ValueError(f"X has {len(table.sources):,} columns, and the limit is {MAX_TABLE_COLUMNS:,}")
    if not table.sources:
        raise ValueError(f"X has 0 feature(s) (shape=({table.row_count}, 0)) while a minimum of 1 is required.")
    if not table.row_count:
        raise ValueError("X has no rows")


def _infer_features(
    sources: Mapping[str, ArrayLike], converter: Converter, time_name: str | None, is_tuned: bool
) -> dict[str, FeatureColumn]:
    """Infer each source's type and drop reason. A `Column` is already typed, and is always kept."""
    features = {}
    max_categories = None if is_tuned else MAX_ONE_HOT_CATEGORIES
    for name, source in sources.items():
        with _annotate_errors(name, source):
            if type(source) is Column:
                features[name] = FeatureColumn(source)
            else:
                features[name] = infer_feature(source, name, converter, max_categories, is_required=name == time_name)
    if all(feature.drop_reason for feature in features.values()):  # keep row counters if nothing else remains
        return {
            name: FeatureColumn(feature.column) if feature.drop_reason == "row counter" else feature
            for name, feature in features.items()
        }
    return features


def _warn_of_inference(features: Mapping[str, FeatureColumn], silent_names: Collection[str]) -> None:
    for name, (column, reason) in features.items():
        if name in silent_names:
            continue
        if reason:
            warn_caller(f"X's column {name!r} is not used as a feature ({reason}). To use it, {_DROP_REMEDIES[reason]}")
        elif column.type.sentinels:
            values = " and ".join(f"{sentinel:g}" for sentinel in column.type.sentinels)
            warn_caller(
                f"X's column {name!r} has many cells of {values}, far from its other values, so they are read as "
                "missing. If they are data, pass missing_values=[]"
            )


def _warn_of_fallbacks(converter: Converter) -> None:
    for name, error in converter.fallback_errors.items():
        warn_caller(
            f"X's column {name!r} is read as categories, because {error.value!r} {error.problem}. If that is a missing "
            "value, add it to missing_values; if the column is text, give it a categorical type"
        )


class Schema:
    def __init__(
        self,
        fields: Sequence[Field],
        input_names: Sequence[str],
        has_names: bool = True,
        missing_values: list[Any] | None = None,
        drop_reasons: Mapping[str, str] | None = None,
        unused_names: frozenset[str] = frozenset(),
        owner: str = "the model",
    ) -> None:
        """`input_names` are all those of the training table, and `drop_reasons` has those that are not fields.

        A table may lack `unused_names`, which the encoding does not read. `owner` names the model in errors.
        """
        self.fields = list(fields)
        self.input_names = tuple(input_names)
        self.has_names = has_names
        self.missing_values = missing_values
        self.drop_reasons = dict(drop_reasons or {})
        self.unused_names = unused_names
        self.owner = owner
        self.names = tuple(field.name for field in fields)
        self.required_names = [name for name in self.names if name not in unused_names]
        self.is_category = [field.kind == "category" for field in fields]
        self.markers = read_missing_markers(missing_values)
        self._readers = [(field.name, field.read_value) for field in fields]

    @classmethod
    def learn(
        cls, table: Table, targets: Array, record_names: Mapping[str, Any], missing_values: Any, is_tuned: bool
    ) -> tuple[Self, Floats]:
        """Return the schema and the table's cells. `record_names` maps `fit`'s metadata arguments to column names."""
        markers = read_missing_markers(missing_values)
        drop_reasons = {str(record_names[key]): key for key in ("ids", "groups", "row_weight") if key in record_names}
        sources = {name: source for name, source in table.sources.items() if name not in drop_reasons}
        converter = Converter(markers, evidence_sources=sources.values())
        time_name = str(record_names["times"]) if "times" in record_names else None
        features = _infer_features(sources, converter, time_name, is_tuned)
        _warn_of_fallbacks(converter)
        drop_reasons |= {name: feature.drop_reason for name, feature in features.items() if feature.drop_reason}
        columns = propagate_number_format({name: column for name, (column, reason) in features.items() if not reason})
        if not columns:
            raise ValueError("X has no column to predict from; ids, groups and free text are not used")
        typed_names = [name for name, source in sources.items() if type(source) is Column]
        _warn_of_inference(features, {*map(str, record_names.get("attributes", ())), *typed_names})
        # Sorted, so that what is learned does not depend on the order of the columns.
        names = sorted(columns, key=lambda name: (normalize_name(name), name)) if is_tuned else list(columns)
        fields = [_add_categories(Field(name, columns[name].type, markers), columns[name], targets) for name in names]
        stored_values = None if missing_values is None else sorted(markers.words)
        schema = cls(fields, list(table.sources), table.has_names, stored_values, drop_reasons)
        return schema, schema.to_cells([columns[name] for name in names], table.row_count)

    def _replace(self, fields: Sequence[Field], unused_names: frozenset[str], owner: str) -> "Schema":
        return Schema(
            fields, self.input_names, self.has_names, self.missing_values, self.drop_reasons, unused_names, owner
        )

    def with_fields(self, fields: Sequence[Field]) -> "Schema":
        return self._replace(fields, self.unused_names, self.owner)

    def with_used_fields(self, used_indices: Collection[int], owner: str) -> "Schema":
        """Return the schema for an encoding that reads only these fields."""
        unused_names = frozenset(name for index, name in enumerate(self.names) if index not in used_indices)
        return self._replace(self.fields, unused_names, owner)

    def serialize(self) -> dict[str, object]:
        return {
            "columns": [field.serialize() for field in self.fields],
            "given": self.input_names,
            "has_names": self.has_names,
            "missing_values": self.missing_values,
            "drop_reasons": self.drop_reasons,
        }

    @classmethod
    def deserialize(cls, saved: Mapping[str, Any]) -> Self:
        markers = read_missing_markers(saved["missing_values"])
        fields = [Field.deserialize(column, markers) for column in saved["columns"]]
        input_names = saved["given"]
        names = [*(field.name for field in fields), *saved["drop_reasons"]]
        if not all(isinstance(name, str) for name in input_names) or Counter(names) != Counter(set(input_names)):
            raise ValueError("the schema's columns do not match the names of the training table")
        return cls(fields, input_names, bool(saved["has_names"]), saved["missing_values"], saved["drop_reasons"])

    def to_input_order(self, field_values: Floats) -> Floats:
        """Return a value for each column of the training table, which is 0 if it is not a field."""
        values_by_name = dict(zip(self.names, field_values.tolist(), strict=True))
        return np.array([values_by_name.get(name, 0.0) for name in self.input_names])

    def read_table(self, X: ArrayLike) -> Table:
        return read_table(X, self.input_names, self.required_names)

    def _name_by_position(self, values: Sequence[Any]) -> dict[str, Any]:
        if len(values) != len(self.input_names):
            raise ValueError(
                f"X has {len(values)} features, but {self.owner} is expecting {len(self.input_names)} features as "
                f"input: {escape_text(', '.join(self.input_names[:MAX_LISTED_COLUMNS]))}"
            )
        return dict(zip(self.input_names, values, strict=True))

    def _select_values(self, values_by_name: Mapping[Any, Any], owner: str, default: object) -> list[Any]:
        """Return the value for each field, which is the default for an unused one that is absent."""
        if all(map(values_by_name.__contains__, self.names)):
            return [values_by_name[name] for name in self.names]
        keys = match_keys(values_by_name, self.input_names, owner)
        if absent_names := [name for name in self.required_names if name not in keys]:
            raise ValueError(describe_absent_columns(owner, absent_names))
        return [values_by_name[keys[name]] if name in keys else default for name in self.names]

    def _select_sources(self, table: Table) -> list[ArrayLike]:
        sources = table.sources
        if not table.has_names or not (self.has_names or sources.keys() >= set(self.names)):
            sources = self._name_by_position(list(sources.values()))
        return self._select_values(sources, "X", np.broadcast_to(np.nan, table.row_count))

    def convert(self, table: Table) -> list[Column]:
        """Return a column of each field's type."""
        converter = Converter(self.markers)
        columns = []
        for field, source in zip(self.fields, self._select_sources(table), strict=True):
            with _annotate_errors(field.name, source):
                columns.append(converter.convert(source, field.name, field.type))
        return columns

    def to_cells(self, columns: Sequence[Column], row_count: int) -> Floats:
        """Return the cell matrix. Its last column is zero, and is reserved for each training row's fold."""
        cells_by_field = np.zeros((len(columns) + 1, row_count))
        for index, (field, column) in enumerate(zip(self.fields, columns, strict=True)):
            cells_by_field[index] = field.to_cells(column)
        return np.ascontiguousarray(cells_by_field.T)

    def count_unseen(self, columns: Sequence[Column]) -> dict[str, Counter[str]]:
        """Return, for each used field that has any, the number of rows with each unseen value."""
        unseen_by_column = {}
        for field, column in zip(self.fields, columns, strict=True):
            if field.kind == "category" and field.name not in self.unused_names:
                pairs = zip(column.dictionary, column.count_entries().tolist(), strict=True)
                counts = {name: count for name, count in pairs if count and field.categories.find_code(name) == UNSEEN}
                if counts:
                    unseen_by_column[field.name] = Counter(counts)
        return unseen_by_column

    def read_queries(self, X: ArrayLike) -> Floats:
        """Return the cells of a table of queries, with one warning for all its unseen values."""
        table = self.read_table(X)
        if self.has_names and not table.has_names:
            warn_of_missing_names(self.owner)
        columns = self.convert(table)
        cells = self.to_cells(columns, table.row_count)
        is_converted = all(type(source) is Column for source in table.sources.values())  # the caller reports those
        indices = [index for index, column in enumerate(columns) if column.kind == "category"]
        if not is_converted and any((cells[:, index] == UNSEEN).any() for index in indices):
            _warn_of_unseen(self.count_unseen(columns))
        return cells

    def extend(
        self, table: Table, targets: Array, get_stored_targets: Callable[[int, float], Array]
    ) -> tuple["Schema", Floats]:
        """Return the schema and the cells for further training rows, whose new categories get codes.

        `get_stored_targets` returns the targets of the earlier rows, given a field index and a cell value.
        """
        converter = Converter(self.markers)
        fields = []
        columns = []
        for index, (field, source) in enumerate(zip(self.fields, self._select_sources(table), strict=True)):
            with _annotate_errors(field.name, source):
                if field.kind == "empty":
                    column = infer_feature(source, field.name, converter, None, is_required=True).column
                    field = field if column.kind == "empty" else Field(field.name, column.type, self.markers)
                else:
                    column = converter.convert(source, field.name, field.type)
            fields.append(_add_categories(field, column, targets, partial(get_stored_targets, index)))
            columns.append(column)
        _warn_of_fallbacks(converter)
        schema = self if fields == self.fields else self.with_fields(fields)
        return schema, schema.to_cells(columns, table.row_count)

    def _get_row_values(self, row: ArrayLike) -> list[Any]:
        """Return each field's value: by name from a dict, Series or named tuple, or by position from a list."""
        if hasattr(row, "_asdict") and set(map(normalize_name, row._fields)) >= set(map(normalize_name, self.names)):
            row = row._asdict()
        elif frames.detect_container(row) == "pandas series":
            values_by_label = dict(zip(map(str, row.index.tolist()), row.tolist(), strict=True))
            row = (
                values_by_label if values_by_label.keys() & set(self.names) else frames.get_labelled_values(row) or row
            )
        values_by_name = row if isinstance(row, Mapping) else self._name_by_position(list(row))
        return self._select_values(values_by_name, "the row", None)

    def read_row(self, row: ArrayLike) -> list[float]:
        """Return the cells of one query, with a warning if it has unseen values."""
        if type(row) is dict:
            try:
                cells = [read_value(row[name]) for name, read_value in self._readers]
                if UNSEEN not in cells:
                    return cells
            except KeyError:
                pass
        row = frames.load_stream(row)
        if frames.is_frame(row) or type(row) is Table:
            table = read_table(row)
            if table.row_count != 1:
                raise ValueError(f"expected one row, not {table.row_count}; `predict` takes tables")
            return self.read_queries(table)[0, :-1].tolist()  # type: ignore[no-any-return]
        values = self._get_row_values(row)
        cells = [field.read_value(value) for field, value in zip(self.fields, values, strict=True)]
        _warn_of_unseen(
            {
                field.name: Counter([value])
                for field, cell, value in zip(self.fields, cells, values, strict=True)
                if cell == UNSEEN and field.kind == "category" and field.name not in self.unused_names
            }
        )
        return cells


def _add_categories(
    field: Field, column: Column, targets: Array, get_stored_targets: Callable[[float], Array] | None = None
) -> Field:
    if field.kind != "category":
        return field
    categories = field.categories.extend(column, targets, get_stored_targets or (lambda _: targets[:0]))
    return field if categories is field.categories else field.with_categories(categories)


def _warn_of_unseen(unseen_by_column: Mapping[str, Counter[Any]]) -> None:
    parts = []
    for name, counts in list(unseen_by_column.items())[:MAX_LISTED_COLUMNS]:
        predicate = f" and {format_count(len(counts) - 1, 'other value')} were" if len(counts) > 1 else " was"
        example = counts.most_common(1)[0][0]
        parts.append(
            f"{escape_text(name)}={example!r}{predicate} not seen in training ({format_count(counts.total(), 'row')})"
        )
    if parts:
        warn_caller(f"{'; '.join(parts)}. An unseen value matches no category")
