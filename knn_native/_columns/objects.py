"""Reads a sequence of Python objects into a column, in the narrowest type that represents all of them exactly."""

import datetime
import decimal
import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from knn_native._columns.column import DATE_DTYPE, DURATION_DTYPE, Column, ColumnType, Kind, make_entry_error
from knn_native._types import Array, Integers

OBJECT = ColumnType("object")
NUMBER = ColumnType("number")
INTEGER = ColumnType("integer")
BOOLEAN = ColumnType("boolean")
MAX_EXACT_INTEGER = 2**53  # float64 holds every integer up to this magnitude
_NULL_TYPE_NAMES = ("NoneType", "NAType", "NaTType", "MaskedConstant")
_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
_MAX_MICROSECONDS = 2**62  # 146,000 years. Larger dates and durations, such as timedelta.max, saturate at it.


def is_missing(value: object) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    if isinstance(value, decimal.Decimal):
        return value.is_nan()
    return type(value).__name__ in _NULL_TYPE_NAMES


def _classify_type(value_type: type) -> Kind:
    if issubclass(value_type, bool | np.bool_):
        return "boolean"
    if issubclass(value_type, datetime.timedelta | np.timedelta64):  # the latter is registered as an integer
        return "duration"
    if issubclass(value_type, numbers.Integral):
        return "integer"
    if issubclass(value_type, numbers.Real | decimal.Decimal):
        return "number"
    if issubclass(value_type, datetime.date | np.datetime64) or hasattr(value_type, "start_time"):  # a pandas Period
        return "date"
    return "time" if issubclass(value_type, datetime.time) else "object"


# The logical type of a Python type's instances.
get_kind: Callable[[type], Kind] = lru_cache(maxsize=256)(_classify_type)


def is_zoned(value: object) -> bool:
    return getattr(value, "tzinfo", None) is not None


@lru_cache(maxsize=64)
def _compute_temporal_limits(dtype: np.dtype[Any]) -> Array | None:
    """Return the limits of `_MAX_MICROSECONDS` in `dtype`, or None if its values cannot overflow as microseconds."""
    if np.datetime_data(dtype)[0] not in ("Y", "M", "W", "D", "h", "m", "s", "ms"):
        return None
    return np.array([-_MAX_MICROSECONDS, _MAX_MICROSECONDS], f"{dtype.kind}8[us]").astype(dtype)


def to_microseconds(values: Any) -> Any:
    """Convert NumPy dates or durations to microseconds. They saturate, where `astype` would overflow."""
    limits = _compute_temporal_limits(values.dtype)
    if limits is not None:
        values = np.minimum(np.maximum(values, limits[0]), limits[1])
    return values.astype(DATE_DTYPE if values.dtype.kind == "M" else DURATION_DTYPE)


def count_microseconds(value: Any) -> int:
    """Return a date's microseconds since 1970, in UTC if it has a zone; a time's since midnight; or a duration's."""
    if type(value) is datetime.datetime:
        return (value - (_EPOCH if value.tzinfo is None else _UTC_EPOCH)) // _MICROSECOND
    if type(value) is datetime.date:
        return (value.toordinal() - _EPOCH.toordinal()) * 86_400 * 10**6
    if type(value).__name__ == "Timestamp":
        with suppress(OverflowError):  # nanoseconds reach only from 1677 to 2262
            return int(value.value) // 1000
    if isinstance(value, datetime.time):
        return ((value.hour * 60 + value.minute) * 60 + value.second) * 10**6 + value.microsecond
    value = getattr(value, "start_time", value)
    value = getattr(value, "asm8", value)  # a pandas Timedelta, or a Timestamp in UTC
    if isinstance(value, datetime.timedelta):
        return min(max(value // _MICROSECOND, -_MAX_MICROSECONDS), _MAX_MICROSECONDS)
    if isinstance(value, datetime.datetime) and is_zoned(value):
        return (value - _UTC_EPOCH) // _MICROSECOND
    return int(to_microseconds(value if isinstance(value, np.timedelta64) else np.datetime64(value)).view(np.int64))


def _count_extra_nanoseconds(duration: Any) -> int:
    """Return the part of a duration that is below a microsecond."""
    duration = getattr(duration, "asm8", duration)
    return int(duration.view(np.int64)) % 1000 if getattr(duration, "dtype", None) == "m8[ns]" else 0


def encode_values(values: Collection[Any]) -> tuple[Integers, list[Any]]:
    """Return each value's index among the distinct values, and those in order of first occurrence."""
    codes: defaultdict[Any, int] = defaultdict(itertools.count().__next__)
    return np.fromiter(map(codes.__getitem__, values), np.int64, len(values)), list(codes)


def make_object_array(values: Collection[Any]) -> Array:
    """Return a 1-D array of `values`, even if they are sequences."""
    return np.fromiter(values, object, len(values))


def read_objects(values: Sequence[Any] | Array) -> Column:
    value_types = set(map(type, values))
    if value_types <= {float, np.float64, type(None)}:
        return Column(NUMBER, np.array(values, np.float64))
    if value_types == {bool}:
        return Column(BOOLEAN, np.array(values, bool))
    with suppress(OverflowError):
        if value_types == {int}:
            return Column(INTEGER, np.array(values, np.int64))
        if value_types <= {int, float, type(None)}:
            column = Column(NUMBER, np.array(values, np.float64))
            if not (np.abs(column.values) >= MAX_EXACT_INTEGER).any():
                return column if float in value_types else narrow_floats(column)
    if all(value_type.__name__ in ("date", "datetime", "Timestamp") for value_type in value_types):
        # Dates rarely repeat, so dictionary encoding is skipped.
        return narrow_column(Column(OBJECT, np.arange(len(values), dtype=np.int64), dictionary=list(values)))
    return narrow_column(encode_objects(values, value_types))


def has_fractions(values: Array) -> np.bool_:
    return (np.floor(values) < values).any()


def narrow_floats(column: Column) -> Column:
    """Return a number column as integers if all its values are integral, and otherwise unchanged."""
    if has_fractions(column.values[:64]):
        return column
    missing_mask = np.isnan(column.values)
    filled_values = np.where(missing_mask, 0, column.values)
    if missing_mask.all() or np.abs(filled_values).max() >= MAX_EXACT_INTEGER or has_fractions(filled_values):
        return column
    return Column(
        column.type._replace(kind="integer"),
        filled_values.astype(np.int64),
        missing_mask if missing_mask.any() else None,
    )


def encode_objects(values: Sequence[Any] | Array, value_types: set[type]) -> Column:
    """Return an object column. Values that compare equal and yet read differently get separate entries."""
    present_types = {value_type for value_type in value_types if value_type.__name__ not in _NULL_TYPE_NAMES}
    if present_types <= {str, float} or present_types <= {str, int}:
        codes, dictionary = encode_values(values)
    else:
        # 1 equals True, and the two occurrences of an hour that daylight saving repeats are equal within a zone.
        codes, keys = encode_values([(type(value), value, getattr(value, "fold", 0)) for value in values])
        dictionary = [key[1] for key in keys]
    column = Column(OBJECT, codes, dictionary=dictionary)
    if value_types <= {str}:
        return column
    missing_mask = np.array([type(entry) is not str and is_missing(entry) for entry in dictionary], bool)
    return column._replace(values=np.where(missing_mask[codes], -1, codes)).drop_unused_entries()


def narrow_column(column: Column) -> Column:
    """Return an object column as a typed one, if its entries are all of one logical type other than text."""
    entries = column.dictionary
    if not len(entries):
        return Column(NUMBER, np.full(len(column.values), np.nan))
    if isinstance(entries[0], str):
        return column
    kinds = set(map(get_kind, set(map(type, entries))))
    if kinds == {"boolean"}:
        return column.expand(Column(BOOLEAN, np.array(entries, bool)))
    if kinds <= {"boolean", "integer", "number"}:
        numeric_column = _narrow_numbers(entries)
        return column if numeric_column is None else column.expand(numeric_column)
    if kinds not in ({"date"}, {"time"}, {"duration"}, {"time", "duration"}):
        return column
    kind = kinds.pop() if len(kinds) == 1 else "duration"
    zones = list(map(is_zoned, entries)) if kind == "date" else [False]
    if len(set(zones)) > 1:
        problem = describe_zone_mismatch(not zones[0], "the other dates")
        raise make_entry_error(column, np.array(zones) != zones[0], problem)
    microseconds = np.array(list(map(count_microseconds, entries)), np.int64)
    values = microseconds.view(DATE_DTYPE if kind == "date" else DURATION_DTYPE)
    if kind == "duration":
        nanoseconds = np.array(list(map(_count_extra_nanoseconds, entries)))
        if nanoseconds.any():
            values = values + nanoseconds.astype("m8[ns]")
    return column.expand(Column(ColumnType(kind, zones[0]), values))


def _narrow_numbers(entries: Sequence[Any]) -> Column | None:
    """Return None if neither int64 nor float64 keeps the entries distinct."""
    is_exact = not any(isinstance(entry, float | np.floating) for entry in entries)
    try:
        floats = np.array(entries, np.float64)
        is_large = np.abs(floats) >= MAX_EXACT_INTEGER
        if np.isfinite(floats).all() and (is_exact or is_large.any()) and all(entry == int(entry) for entry in entries):
            return Column(INTEGER, np.array(list(map(int, entries)), np.int64))
    except OverflowError:
        return None
    if len(np.unique(floats)) < len(set(entries)):
        return None
    is_float32 = all(type(entry) is np.float32 for entry in entries)
    return Column(NUMBER, floats.astype(np.float32) if is_float32 else floats)


def describe_zone_mismatch(has_zone: bool, other_description: str) -> str:
    """Describe a mix of naive and zoned dates, which are not comparable: a naive date could be local or UTC."""
    if has_zone:
        return f"has a time zone, and {other_description} have none. Give a time zone to all of them or to none"
    return f"has no time zone, and {other_description} have one. Give a time zone to all of them or to none"
