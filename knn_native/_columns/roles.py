"""Classifies a training column as a feature, or as an id, a row counter or free text, which are dropped."""

import re
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from knn_native._columns.categories import has_repeats, is_free_text, to_categories
from knn_native._columns.column import Column
from knn_native._columns.converter import Converter
from knn_native._columns.inference import infer_column
from knn_native._columns.missing import find_sentinels, mask_values
from knn_native._columns.objects import MAX_EXACT_INTEGER, has_fractions, narrow_floats
from knn_native._columns.sources import read_column
from knn_native._columns.text import is_polars_text, sample_texts
from knn_native._types import ArrayLike

DropReason: TypeAlias = Literal["id", "row counter", "free text"]
MIN_COUNTER_ROWS = 20  # with fewer rows, measurements may be distinct and consecutive by chance
MIN_NONCONSECUTIVE_COUNTER_ROWS = 60
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$)|[a-z]I[dD]$")
_COUNTER_NAME = re.compile(
    r"^[CPSU]ID$|[a-z](No|Nr|Key)$"
    r"|(?i:^(unnamed: 0|__index_level_0__|rownames|case|record|index|num|number)\W*$"
    r"|(^|[\W_])(idx|row|no|nr|serial|seq|obs|key)\W*$"
    r"|(row|record|line|case|serial|invoice|order|ticket|account|customer|user|patient)[\W_]?(id|index|num|number)\W*$)"
)
# These also match measurements, such as AMOUNT_PAID, reynolds_number and price_index.
_POSSIBLE_COUNTER_NAME = re.compile(r"ID$|[a-z](Num|Number|Index)$|(?i:[\W_](index|num|number)\W*$)")
_TIME_NAME = re.compile(
    r"(?i:(^|[\W_])(year|yr|quarter|month|week|day|hour|minute|second|time|timestamp|date|period|age)s?($|[\W_]))"
)
_POSTCODE_NAME = re.compile(r"(?i)(^|[\W_])(zip|(zip|post|postal)[\W_]?code)$")
_LEADING_ZERO = r"^\s*0[0-9]{2,}\s*$"
_LONG_INTEGER = r"^\s*-?[0-9]{16,}\s*$"


class FeatureColumn(NamedTuple):
    column: Column
    drop_reason: DropReason | None = None


def infer_feature(
    source: ArrayLike, name: str, converter: Converter, max_categories: int | None, is_required: bool = False
) -> FeatureColumn:
    """Infer a column's type, and whether to drop it. It is never dropped if `is_required`.

    `max_categories` is the model's limit on the number of categories, or None.
    """
    if not is_polars_text(source):
        source = read_column(source)
    is_declared = type(source) is Column and source.kind == "category"
    if is_id_name(name) and not is_declared and _may_be_key(source):
        column = to_categories(read_column(source), converter.markers)
        if has_repeats(column) and len(column.dictionary) <= (max_categories or len(column.values)):
            return FeatureColumn(column)
        if len(column.values) > 3 and not is_required:
            return FeatureColumn(column, "id")
    column = infer_column(source, name, converter)
    if column.has_numbers and _is_code(source, column, name):
        codes = to_categories(read_column(source), converter.markers)
        if not is_free_text(codes) and len(codes.dictionary) <= (max_categories or len(codes.values)):
            return FeatureColumn(codes)
    if not (is_required or is_declared):
        if column.kind == "category" and is_free_text(column):
            return FeatureColumn(column, "free text")
        if column.has_numbers and _is_counter(column, name):
            return FeatureColumn(column, "row counter")
    return FeatureColumn(mask_sentinels(column, converter))


def mask_sentinels(column: Column, converter: Converter) -> Column:
    """Return the column with its sentinels missing, and recorded in its type."""
    if not column.has_numbers or not converter.markers.detects_sentinels:
        return column
    sentinels = find_sentinels(column.values if column.kind == "number" else column.to_floats())
    return mask_values(column, sentinels)._replace(type=column.type._replace(sentinels=sentinels))


def is_id_name(name: str) -> bool:
    return _ID_NAME.search(name) is not None


def _may_be_key(source: ArrayLike) -> bool:
    """Return False for fractional values, which are measurements, such as an inner diameter named ID."""
    if type(source) is not Column:
        return not source.head(1000).str.contains(r"^\s*-?[0-9]*\.[0-9]*[1-9]").any()
    if source.kind == "object":
        return not any(
            re.fullmatch(r"\s*-?\d*\.\d*[1-9]\d*\s*", str(entry)) for entry in sample_texts(source.dictionary)
        )
    return source.kind == "integer" or (source.kind == "number" and not has_fractions(source.values))


def _is_code(source: ArrayLike, column: Column, name: str) -> bool:
    """Return whether these numbers are postcodes, or have leading zeros or more digits than a float64 keeps."""
    if column.kind == "integer" and _POSTCODE_NAME.search(name):
        return True
    is_typed = type(source) is Column and source.kind != "object"
    if column.kind == "number" or is_typed:
        floats = column.to_floats()[~column.find_missing()]
        # Long integers that stay distinct as floats, such as nanosecond timestamps, are measurements.
        if np.abs(floats).max() < MAX_EXACT_INTEGER or len(np.unique(floats)) == len(floats):
            return False
    if is_typed:
        return bool(source.kind == "integer")
    pattern = _LEADING_ZERO if column.kind == "integer" else _LONG_INTEGER
    if type(source) is Column:
        return re.search(pattern, "\n".join(map(str, source.dictionary)), re.MULTILINE) is not None
    return bool(source.str.contains(pattern).any())


def _is_counter(column: Column, name: str) -> bool:
    """Return whether these are distinct integers that are named as a counter, or are nearly consecutive.

    Independent measurements that fill half of their range are almost never all distinct. A shuffled or split table
    still has such a counter. Years and other times are features, and so are floats without a counter's name.
    """
    has_unambiguous_name = _COUNTER_NAME.search(name) is not None
    has_counter_name = has_unambiguous_name or _POSSIBLE_COUNTER_NAME.search(name) is not None
    if has_counter_name and column.kind == "number":
        column = narrow_floats(column)
    if column.kind != "integer" or _TIME_NAME.search(name):
        return False
    values = column.values if column.missing_mask is None else column.values[~column.missing_mask]
    value_count = len(values)
    if value_count < (4 if has_counter_name else MIN_COUNTER_ROWS):
        return False
    low = int(values.min())
    high = int(values.max())
    if high - low + 1 < value_count:
        return False
    is_dense = high - low < value_count * (1 if value_count < MIN_NONCONSECUTIVE_COUNTER_ROWS else 2)
    if is_dense:
        are_years = low >= 1600 and high <= 2200
        may_be_counter = has_counter_name or not are_years
    else:
        is_monotonic = bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())
        may_be_counter = value_count >= MIN_COUNTER_ROWS and (
            has_unambiguous_name or (has_counter_name and is_monotonic)
        )
    return may_be_counter and bool(np.diff(np.sort(values)).all())
