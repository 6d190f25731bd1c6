"""Compiles a filter expression, or the dict that is its shorthand, to conditions on one model's keys."""

import math
from collections.abc import Hashable, Mapping, Set
from typing import Any

import numpy as np

from knn_native import _native
from knn_native._columns.column import Column
from knn_native._columns.objects import NUMBER
from knn_native._metadata.expressions import (
    ColumnReference,
    Combination,
    Comparison,
    Expression,
    IsNull,
    Membership,
    Negation,
    WithinDistance,
)
from knn_native._metadata.key_column import UNTYPED, KeyColumn
from knn_native._metadata.key_ranges import Operator, find_member_ranges, find_missing_range, find_ranges
from knn_native._metadata.row_metadata import RowMetadata
from knn_native._metadata.values import KIND_NAMES
from knn_native._search.interface import Condition, Conditions, Discs, Junction
from knn_native._validation.limits import MAX_COMPARISONS

EARTH_RADIUS_KM = 6371.0088
_DEGREES_PER_KM = math.degrees(1 / EARTH_RADIUS_KM)
_LEAF_CLASSES = Comparison, Membership, IsNull
_NEGATED_OPERATORS: dict[Operator, Operator] = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


def compile_where(where: Expression | Mapping[Hashable, Any], metadata: RowMetadata) -> Conditions:
    """Return conditions that must all hold."""
    if isinstance(where, Expression):
        condition = _compile_expression(where, False, metadata)
        return condition.operands if type(condition) is Junction and not condition.is_any else (condition,)
    if len(where) > MAX_COMPARISONS:
        raise ValueError(f"where has {len(where):,} conditions, and the limit is {MAX_COMPARISONS:,}")
    conditions = []
    for name, value in where.items():
        column = ColumnReference(name, False, "where[{!r}]")
        key_column = _get_key_column(column, metadata)
        leaves = [_compile_leaf(term, False, key_column) for term in _read_item(column, value, key_column)]
        conditions += [_intersect_ranges(*leaves)] if len(leaves) == 2 else leaves
    return tuple(conditions)


def _read_item(column: ColumnReference, value: Any, key_column: KeyColumn) -> list[Comparison | Membership]:
    """Return the expressions that one item of a dict requires."""
    if type(value) not in (str, int, tuple) and isinstance(value, Set):
        return [Membership(column, value)]
    if isinstance(value, list) and len(value) > 1:
        raise TypeError(
            f"{column!r} is a list, which could mean any of these values, or one for each query. Pass a set for the "
            "first, or a NumPy array for the second"
        )
    if not isinstance(value, tuple):
        return [Comparison(column, "==", value)]
    if len(value) != 2:
        raise ValueError(f"{column!r} is a tuple, which means (start, stop), and has {len(value)} values")
    start, stop = value
    if isinstance(start, str) and isinstance(stop, str) and key_column.texts:
        raise TypeError(
            f"{column!r} is a tuple of text, which could mean either of these values, or the range between them. Pass "
            f"a set for the first, or ([{start!r}], [{stop!r}]) for the second"
        )
    terms: list[Comparison | Membership] = [] if start is None else [Comparison(column, ">=", start)]
    if stop is not None:
        terms.append(Comparison(column, "<", stop))
    return terms


def _get_key_column(column: ColumnReference, metadata: RowMetadata) -> KeyColumn:
    if column.is_id:
        return metadata.ids.get_column()
    key_column = metadata.attributes.get(column.name)
    if key_column is None:
        description = f"has {list(metadata.attributes)}" if metadata.attributes else "was fitted without attributes"
        raise ValueError(f"where has the unknown attribute {column.name!r}; the model {description}")
    return key_column


def _compile_expression(expression: Expression, is_negated: bool, metadata: RowMetadata) -> Condition | Junction:
    """Negations move to the leaves by De Morgan's laws, which also hold in SQL's three-valued logic."""
    if isinstance(expression, Combination):
        operands = [_compile_expression(operand, is_negated, metadata) for operand in expression.operands]
        return _join_conditions(expression.is_any != is_negated, operands)
    if isinstance(expression, Negation):
        return _compile_expression(expression.operand, not is_negated, metadata)
    if isinstance(expression, WithinDistance):
        return _compile_distance(expression, is_negated, metadata)
    assert isinstance(expression, _LEAF_CLASSES)
    return _compile_leaf(expression, is_negated, _get_key_column(expression.column, metadata))


def _compile_leaf(expression: Comparison | Membership | IsNull, is_negated: bool, column: KeyColumn) -> Condition:
    name = expression.column
    if isinstance(expression, Comparison):
        operator = _NEGATED_OPERATORS[expression.operator] if is_negated else expression.operator
        lows, highs = find_ranges(column, operator, expression.value, name)
    elif isinstance(expression, Membership):
        lows, highs = find_member_ranges(column, expression.members, is_negated, name)
    else:
        lows, highs = find_missing_range(column, is_negated)
    return Condition(column.keys, lows, highs, name)


def _join_conditions(is_any: bool, operands: list[Condition | Junction]) -> Condition | Junction:
    """Within an AND, the ranges on one column are intersected, so that a listing sees how few rows they keep."""
    if len(operands) == 1:
        return operands[0]
    joined: list[Condition | Junction] = []
    ranges: dict[object, Condition] = {}
    for operand in operands:
        if isinstance(operand, Junction):
            joined += operand.operands if operand.is_any == is_any else [operand]
        elif is_any or operand.discs or getattr(operand.lows, "ndim", 0) > 1:
            joined.append(operand)
        else:
            previous = ranges.get(operand.column)
            ranges[operand.column] = operand if previous is None else _intersect_ranges(previous, operand)
    joined[:0] = ranges.values()  # they are the cheapest to test
    return joined[0] if len(joined) == 1 else Junction(is_any, tuple(joined))


def _intersect_ranges(first: Condition, second: Condition) -> Condition:
    if isinstance(first.lows, int) and isinstance(second.lows, int):
        return Condition(first.column, max(first.lows, second.lows), min(first.highs, second.highs), first.name)
    lengths = first.query_count, second.query_count
    if lengths[0] != lengths[1] and 1 not in lengths:
        raise ValueError(f"{first.name} is compared with {lengths[0]} values and with {lengths[1]}; they must match")
    return Condition(
        first.column, np.maximum(first.lows, second.lows), np.minimum(first.highs, second.highs), first.name
    )


def _get_coordinate_column(column: ColumnReference, metadata: RowMetadata) -> KeyColumn:
    key_column = _get_key_column(column, metadata)
    if key_column.type != UNTYPED and key_column.type.kind not in ("number", "integer"):
        raise TypeError(f"within_km needs degrees, and {column!r} has {KIND_NAMES[key_column.type.kind]}")
    return key_column


def _compile_distance(expression: WithinDistance, is_negated: bool, metadata: RowMetadata) -> Condition:
    """The ranges are the discs' latitudes, which a listing can use, or all valid latitudes if it is negated."""
    latitudes = _get_coordinate_column(expression.latitude, metadata)
    longitudes = _get_coordinate_column(expression.longitude, metadata)
    center_latitudes, center_longitudes, km = expression.center_latitudes, expression.center_longitudes, expression.km
    table = _native.kernels.make_discs(center_latitudes, center_longitudes, km * _DEGREES_PER_KM)
    name = "within_km"
    is_missing = np.isnan(center_latitudes + center_longitudes + km)
    bounds = np.where(is_missing[:, None], np.nan, (-90.0, 90.0) if is_negated else table[:, :2]).T
    start, stop = bounds[:, 0].tolist() if len(table) == 1 else (Column(NUMBER, bound) for bound in bounds)
    lows = find_ranges(latitudes, ">=", start, name)[0]
    highs = find_ranges(latitudes, "<=", stop, name)[1]
    are_floats = latitudes.type.kind != "integer", longitudes.type.kind != "integer"
    return Condition(latitudes.keys, lows, highs, name, Discs(longitudes.keys, table, *are_floats, is_negated))
