"""Converts a comparison on a `KeyColumn` to inclusive ranges of its keys. No range contains a missing value."""

import datetime
import math
import struct
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from knn_native._columns.column import Column
from knn_native._columns.objects import MAX_EXACT_INTEGER, count_microseconds, is_zoned
from knn_native._metadata.key_column import UNTYPED, KeyColumn, compute_keys, flip_negative_bits
from knn_native._metadata.values import read_values
from knn_native._search.keys import MAX_KEY, MIN_KEY, exclude_ranges
from knn_native._types import Booleans, Integers
from knn_native._validation.limits import MAX_FLOAT

Operator: TypeAlias = Literal["==", "!=", "<", "<=", ">", ">="]
Ranges: TypeAlias = tuple[Integers, Integers] | tuple[int, int]  # the `lows` and `highs` of a `Condition`
_INT64 = struct.Struct("q")
_FLOAT32 = struct.Struct("f")
_FLOAT64 = struct.Struct("d")
_NUMPY_NUMBERS = (np.int64, np.int32, np.float64, np.float32, np.bool_)


class _Positions(NamedTuple):
    """Where each value is among the keys. A row equals the value if ceiling <= its key <= floor."""

    floors: Integers  # no row with a greater key has a value <= this one
    ceilings: Integers  # no row with a smaller key has a value >= this one
    is_missing: Booleans
    is_below: Booleans | bool = False  # every key, so the floor is unspecified
    is_above: Booleans | bool = False


def _find_scalar_keys(column: KeyColumn, value: Any, name: object) -> tuple[int, int] | None:
    """Return the floor and ceiling of a scalar of the column's own type, as a fast path; or None for other values."""
    kind = column.type.kind
    if column.texts:
        return column.texts.find_adjacent_keys(str(value)) if type(value) in (str, np.str_) else None
    if type(value) in _NUMPY_NUMBERS:
        value = value.item()
    if kind == "integer" and type(value) in (int, bool) and MIN_KEY < value < MAX_KEY:
        return int(value), int(value)
    if kind == "number" and type(value) in (int, float) and abs(value) < MAX_EXACT_INTEGER:
        if column.dtype.itemsize == 4:
            value = _FLOAT32.unpack(_FLOAT32.pack(value))[0]
        key = flip_negative_bits(_INT64.unpack(_FLOAT64.pack(value + 0.0))[0])
        return key, key
    if (
        kind == "date" and isinstance(value, datetime.date | np.datetime64) and value == value
    ):  # NaT is unequal to itself
        column.check_zone(is_zoned(value), name)
        key = count_microseconds(value)
        return key, key
    return None


def _read_scalar(column: KeyColumn, value: Any, name: str) -> Column:
    if isinstance(value, int) and not MIN_KEY <= value <= MAX_KEY:
        is_convertible = column.type.kind != "integer" and abs(value) <= MAX_FLOAT
        if not is_convertible and column.type.kind == "number":
            raise ValueError(f"{name} is compared with an integer beyond the range of float64")
        value = float(value) if is_convertible else -math.inf if value < 0 else math.inf
    values = np.reshape(value, 1) if isinstance(value, np.generic | np.ndarray) else [value]
    return read_values(values, name, allows_missing=True)


def _find_positions(column: KeyColumn, values: Column, name: str) -> _Positions:
    is_missing = values.find_missing()
    if column.type == UNTYPED or is_missing.all():
        keys = np.zeros(len(is_missing), np.int64)
        return _Positions(keys, keys, np.ones(len(keys), bool))
    values = column.make_comparable(values, name)
    if column.texts:
        floors, ceilings = column.texts.find_key_bounds(values.dictionary)
        return _Positions(floors[values.values], ceilings[values.values], is_missing)
    if column.type.kind == "integer" and values.kind == "number":
        floats = np.where(is_missing, 0, values.to_floats())
        clipped = floats.clip(-(2.0**63), 2.0**63 - 1024)
        floors, ceilings = np.floor(clipped).astype(np.int64), np.ceil(clipped).astype(np.int64)
        is_below, is_above = floats < -(2.0**63), floats >= 2.0**63
        for index, original in enumerate(values.dictionary):  # see `read_operands`
            if isinstance(original, int | np.integer):
                integer = int(original)
                floors[index] = ceilings[index] = min(max(integer, MIN_KEY), MAX_KEY)
                is_below[index], is_above[index] = integer < MIN_KEY, integer > MAX_KEY
        return _Positions(floors, ceilings, is_missing, is_below, is_above)
    keys = compute_keys(values)
    return _Positions(keys, keys, is_missing)


def _select_range(operator: Operator, floor: Any, ceiling: Any) -> tuple[Any, Any]:
    """Return the inclusive limits, for integers or arrays. None is unbounded. For "!=" they are those of "=="."""
    if operator in ("==", "!="):
        return ceiling, floor
    if operator in ("<", "<="):
        return None, ceiling - 1 if operator == "<" else floor
    return floor + 1 if operator == ">" else ceiling, None


def _find_array_ranges(column: KeyColumn, operator: Operator, positions: _Positions) -> Ranges:
    floors, ceilings, is_missing, is_below, is_above = positions
    lows, highs = _select_range(operator, floors, ceilings)
    is_empty = is_missing
    if lows is None:
        lows = np.full(len(floors), MIN_KEY)
    else:
        is_empty = is_empty | is_above | ((operator == ">") & (floors == MAX_KEY))
        lows = np.where(is_below, MIN_KEY, lows)
    if highs is None:
        highs = np.full(len(floors), MAX_KEY)
    else:
        is_empty = is_empty | is_below | ((operator == "<") & (ceilings == MIN_KEY))
        highs = np.where(is_above, MAX_KEY, highs)
    lows = np.where(is_empty, 1, np.maximum(lows, column.min_key))
    highs = np.where(is_empty, 0, highs)
    if operator != "!=":
        return lows, highs
    is_absent = lows > highs  # any key but that of a missing value differs from the value
    lows = np.where(is_missing, MIN_KEY, np.where(is_absent, 1, lows))
    highs = np.where(is_missing, MAX_KEY, np.where(is_absent, 0, highs))
    return exclude_ranges(lows, highs, column.min_key)


def find_ranges(column: KeyColumn, operator: Operator, value: object, name: object) -> Ranges:
    """`value` is a scalar for all the queries, or a `Column` with one for each. A missing one gives an empty range."""
    if column.is_ordered and operator not in ("==", "!="):
        raise ValueError(f"{name} is a range of ordered categories; for that, fit with their codes instead")
    if not isinstance(value, Column):
        if keys := _find_scalar_keys(column, value, name):
            low, high = _select_range(operator, *keys)
            if operator != "!=":
                return (column.min_key if low is None else low, MAX_KEY if high is None else high)
            lows = [[column.min_key, max(low, high + 1)]]
            return np.array(lows, np.int64), np.array([[low - 1, MAX_KEY]], np.int64)
        value = _read_scalar(column, value, str(name))
    return _find_array_ranges(column, operator, _find_positions(column, value, str(name)))


def find_member_keys(column: KeyColumn, members: Column, name: str) -> Integers:
    """Return the sorted, distinct keys that equal any of `members`, whose dictionary has no unused entry."""
    keys: Integers
    if column.texts and members.kind == "object":
        floors, ceilings = column.texts.find_key_bounds(members.dictionary)
        keys = floors[floors == ceilings]
    else:
        floors, ceilings, is_missing, is_below, is_above = _find_positions(column, members, name)
        keys = floors[(floors == ceilings) & (floors >= column.min_key) & ~(is_missing | is_below | is_above)]
    keys.sort()
    is_repeated = keys[1:] == keys[:-1]
    return np.delete(keys, is_repeated.nonzero()[0]) if np.count_nonzero(is_repeated) else keys


def find_member_ranges(column: KeyColumn, members: Column, is_negated: bool, name: object) -> Ranges:
    """Return the ranges of the keys that equal any of `members`, or none of them."""
    lows = highs = keys = find_member_keys(column, members, str(name))
    if is_negated:
        lows = np.concatenate([[column.min_key], keys + 1])
        highs = np.concatenate([keys - 1, [MAX_KEY]])
        is_kept = lows <= highs
        is_kept[0] &= highs[0] != MAX_KEY or not len(keys)  # MIN_KEY - 1 has wrapped
        is_kept[-1] &= lows[-1] != MIN_KEY or not len(keys)
        lows, highs = lows[is_kept], highs[is_kept]
    return (lows[None], highs[None]) if len(lows) else (1, 0)


def find_missing_range(column: KeyColumn, is_negated: bool) -> Ranges:
    if is_negated:
        return (column.min_key, MAX_KEY)
    return (MIN_KEY, MIN_KEY) if column.has_missing else (1, 0)
