"""Reads a column of ids, attributes or conditions: numbers, dates, durations or text."""

import datetime
from contextlib import suppress

import numpy as np

from knn_native._columns.categories import is_declared_marker
from knn_native._columns.column import CellError, Column, ColumnType
from knn_native._columns.converter import Converter
from knn_native._columns.inference import infer_column
from knn_native._columns.missing import MissingMarkers, mask_values
from knn_native._columns.objects import (
    INTEGER,
    MAX_EXACT_INTEGER,
    OBJECT,
    get_kind,
    make_object_array,
    narrow_column,
    to_microseconds,
)
from knn_native._columns.sources import read_column, read_distinct_texts
from knn_native._types import Array, ArrayLike
from knn_native._validation.arrays import raise_cell_error

KIND_NAMES = {
    "boolean": "booleans",
    "integer": "integers",
    "number": "floats",
    "date": "dates",
    "duration": "durations",
    "object": "text",
}


def _check_no_missing_values(column: Column, name: str) -> None:
    is_missing = column.find_missing()
    if np.count_nonzero(is_missing):
        raise_cell_error(name, (int(is_missing.argmax()),), "the value is missing; fill it or drop the row")


def read_values(
    source: ArrayLike, name: str, row_count: int | None = None, are_distinct: bool = False, allows_missing: bool = False
) -> Column:
    """Return booleans, int64, float32, float64, dates or durations in microseconds, or an object column of text.

    The values are copied. If `row_count` is not None, the length must equal it. `are_distinct` skips the
    deduplication of text.
    """
    try:
        column = (read_distinct_texts(source) if are_distinct else None) or read_column(source)
        if column.kind == "category":
            column = narrow_column(column._replace(type=OBJECT))._replace(is_ordered=column.is_ordered)
    except TypeError as error:
        raise TypeError(f"{name} must be a list or a 1-D array of numbers, dates or text: {error}") from None
    except CellError as error:
        raise_cell_error(name, (error.row,), f"{error.value!r} {error.problem}")
    if row_count is not None and len(column.values) != row_count:
        raise ValueError(f"X has {row_count} rows and {name} has {len(column.values)} values")
    if not allows_missing:
        _check_no_missing_values(column, name)
    values = column.values
    if column.kind == "object":
        return column._replace(dictionary=_read_texts(column, name))
    if column.kind == "integer":
        if values.dtype.kind == "u" and values.max(initial=0) >= 2**63:
            raise ValueError(f"{name} has an integer beyond 64 bits; pass such values as text")
        return column._replace(values=values.astype(np.int64))
    if column.kind in ("time", "duration"):
        return Column(ColumnType("duration"), to_microseconds(values))
    if column.kind == "number":
        return column._replace(values=values.astype(np.float32 if values.itemsize <= 4 else np.float64))
    return column._replace(values=to_microseconds(values) if column.kind == "date" else values.astype(bool))


def mask_declared_markers(source: ArrayLike, markers: MissingMarkers) -> ArrayLike:
    """Return `source` with `markers` as missing values. An unreadable source is left for `read_values` to report."""
    if not markers.words:
        return source
    try:
        column = read_column(source)
    except (TypeError, CellError):
        return source
    if column.has_numbers:
        return mask_values(column, markers.numbers)
    if column.kind == "date":
        dates = to_microseconds(column.values)
        dates[np.isin(dates.view(np.int64), markers.instants)] = None
        return column._replace(values=dates)
    if not column.has_dictionary:
        return column
    is_marker = np.array([*(is_declared_marker(str(entry).strip(), markers) for entry in column.dictionary), True])
    column = column._replace(values=np.where(is_marker[column.values], -1, column.values)).drop_unused_entries()
    return column._replace(type=ColumnType("category"))  # so that `read_values` infers the remaining entries' type


def read_operands(source: ArrayLike, name: str) -> Column:
    """Read the values that a column is compared with.

    Python integers beside floats, as in [2**53 + 1, inf], are read as floats. If that may have rounded any, the
    result's `dictionary` has the original values, so that a comparison with an integer column stays exact.
    """
    column = read_values(source, name, allows_missing=True)
    if column.kind != "number" or len(column.values) < 2:
        return column
    has_objects = isinstance(source, list | tuple) or getattr(getattr(source, "dtype", None), "kind", "") == "O"
    if has_objects and (np.abs(column.values) >= MAX_EXACT_INTEGER).any():
        return column._replace(dictionary=list(source))
    return column


def _read_texts(column: Column, name: str) -> list[str]:
    """Return the dictionary as strings: a UUID in canonical form, and an interval as pandas prints it."""
    entry_types = set(map(type, column.dictionary))
    if entry_types <= {str}:
        return list(column.dictionary)
    if all(issubclass(entry_type, str) or entry_type.__name__ in ("UUID", "Interval") for entry_type in entry_types):
        return [str.__str__(entry) if isinstance(entry, str) else str(entry) for entry in column.dictionary]
    if set(map(get_kind, entry_types)) <= {"integer", "number"}:
        raise ValueError(f"{name} has a number with more digits than 64 bits hold; pass such values as text")
    type_names = " and ".join(sorted(entry_type.__name__ for entry_type in entry_types))
    raise TypeError(f"{name} must be all numbers, all dates or all text, not {type_names}")


def to_array(column: Column) -> Array:
    """Return the result of `read_values` as one array. Text, and integers with missing values, are objects."""
    if column.kind == "object":
        return make_object_array([*column.dictionary, None])[column.values]
    if column.missing_mask is None:
        return column.values
    values = column.values.astype(object)
    values[column.missing_mask] = None
    return values


def promote_booleans(column: Column) -> Column:
    return column._replace(type=INTEGER, values=column.values.astype(np.int64)) if column.kind == "boolean" else column


def parse_text(column: Column, name: str, expected_type: ColumnType | None) -> Column:
    """Parse text as dates or durations of `expected_type`. If that is None, infer any ordered type."""
    if expected_type is None or expected_type.kind == "date":
        with suppress(ValueError):  # fromisoformat also reads ISO 8601's compact forms, such as 20240531
            dates = list(map(datetime.datetime.fromisoformat, column.dictionary))
            return read_values(narrow_column(column._replace(dictionary=dates)), name, allows_missing=True)
    is_duration = expected_type is not None and expected_type.kind == "duration"
    expected = "durations, such as '1:30'" if is_duration else "dates, such as '2024-05-31'"
    try:
        if expected_type is None:
            parsed = infer_column(column, name, Converter(), "date")
        else:
            parsed = Converter().parse_text(column, name, expected_type)
    except CellError as error:
        raise ValueError(f"{name} must be {expected}: {error.value!r} {error.problem}") from None
    if parsed.kind == "category":
        raise ValueError(f"{name} must be {expected}, not {parsed.dictionary[0]!r}")
    _check_no_missing_values(parsed.take(np.flatnonzero(column.values >= 0)), name)  # such as the text "NA"
    return read_values(parsed, name, allows_missing=True)


def read_mask(source: ArrayLike, row_count: int) -> Array:
    mask = source
    if not (type(source) is np.ndarray and source.dtype.kind == "b" and source.ndim == 1):
        with suppress(TypeError, CellError):
            column = read_column(source)
            _check_no_missing_values(column, "where")
            mask = column.values if column.kind == "boolean" else None
    if not isinstance(mask, np.ndarray) or mask.dtype.kind != "b" or mask.ndim != 1:
        raise TypeError(
            "where must be an expression, a dict of conditions, or a mask with True or False for each active row"
        )
    if len(mask) != row_count:
        raise ValueError(f"where has {len(mask)} values, and the model holds {row_count} rows")
    return np.ascontiguousarray(mask)
