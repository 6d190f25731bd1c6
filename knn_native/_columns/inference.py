"""Infers the logical type of a training column."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import compress
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from knn_native._columns.categories import is_free_text, to_categories
from knn_native._columns.column import CellError, Column, ColumnType
from knn_native._columns.converter import Converter
from knn_native._columns.date_text import DATE_ORDERS, ParsedDates, parse_dates
from knn_native._columns.duration_text import parse_durations
from knn_native._columns.number_text import ParsedNumbers, parse_numbers
from knn_native._columns.objects import BOOLEAN, narrow_floats
from knn_native._columns.sources import read_column
from knn_native._columns.text import find_invalid_texts, get_texts, sample_texts
from knn_native._types import ArrayLike, Booleans

MAX_LEVELS = 20  # a few repeated values such as 1, 2 and 3+ are categories, though most of them are numbers
MAX_UNITS = 5  # with more, the words after the numbers are names, such as those of streets
ExpectedKind: TypeAlias = Literal["number", "date"] | None
K = TypeVar("K", bound=Hashable)
_DIGIT = re.compile("[0-9]")
_INFINITY = re.compile(r"\s*[-+]?inf(inity)?\s*", re.IGNORECASE)
_VERSION = re.compile(r"\s*(\d\.\d\d?|\d\d\.\d)\.\d\d?\s*")
_YEAR_AND_MONTH = re.compile(r"\s*(\d{4})-(\d\d)\s*")
_MINUTES_AND_SECONDS = re.compile(r"\s*\d+:\d\d\.\d+\s*")


def infer_column(source: ArrayLike, name: Hashable, converter: Converter, expected: ExpectedKind = None) -> Column:
    """Return the column in its logical type. Text that no parser accepts becomes categories.

    If numbers are `expected`, text is parsed as nothing else. If dates are, 02.2024 is a month and not a number.
    """
    column = None if expected == "date" else converter.cast_numbers(source, name)
    column = read_column(source) if column is None else narrow_floats(column)
    if column.kind == "object":
        column = _infer_text(column, name, converter, expected)
    if column.has_dictionary:
        column = to_categories(column, converter.markers)
    column = converter.mask_markers(column)
    is_missing = column.find_missing()
    if is_missing.all():
        return Column(ColumnType("empty"), np.full(len(is_missing), np.nan))
    if column.kind == "date":
        extremes = np.array([np.fmin.reduce(column.values), np.fmax.reduce(column.values)])
        first_year, last_year = (extremes.astype("M8[Y]").view(np.int64) + 1970).tolist()
        return column._replace(type=column.type._replace(year_range=(first_year, last_year)))
    return column


def propagate_number_format(columns: Mapping[K, Column]) -> dict[K, Column]:
    """Copy the table's decimal mark to the numeric columns that have none, for parsing query text."""
    types = [column.type for column in columns.values() if column.type.decimal_mark]
    marks = Counter(column_type.decimal_mark for column_type in types)
    updated_columns = dict(columns)
    for key, column in columns.items() if marks else ():
        if column.has_numbers:
            mark = column.type.decimal_mark or marks.most_common(1)[0][0]
            has_grouping = any(column_type.has_grouping and column_type.decimal_mark == mark for column_type in types)
            updated_columns[key] = column._replace(
                type=column.type._replace(decimal_mark=mark, has_grouping=has_grouping)
            )
    return updated_columns


def _infer_text(column: Column, name: Hashable, converter: Converter, expected: ExpectedKind) -> Column:
    """Return the column unchanged if it is plain text."""
    texts = get_texts(column, converter.markers)
    sample = [text for text in sample_texts(texts) if not converter.markers.is_missing_measurement(text)]
    if {text.strip().lower() for text in sample} <= {"true", "false"}:
        return _read_booleans(column, texts, converter)
    if not any(map(_DIGIT.search, sample)):
        return column
    if expected != "date" and not converter.date_order and _are_versions_or_seasons(sample):
        return column
    try:
        return _parse_measurements(column, texts, sample, name, converter, expected)
    except CellError as error:
        if error.remedy != "category" or converter.is_file or any(map(_INFINITY.fullmatch, texts)):
            raise
        if len(texts) > MAX_LEVELS and (expected or is_free_text(to_categories(column, converter.markers))):
            raise
        converter.fallback_errors[name] = error
        return column


def _are_versions_or_seasons(sample: Sequence[str]) -> bool:
    """Return whether the texts only resemble dates, as the version 3.9.18 and the season 2009-10 do."""
    if 10 * sum(_VERSION.fullmatch(text) is not None for text in sample) > len(sample):
        return True
    matches = list(filter(None, map(_YEAR_AND_MONTH.fullmatch, sample)))
    return 2 * len(matches) > len(sample) and all((int(match[1]) + 1) % 100 == int(match[2]) for match in matches)


def _read_booleans(column: Column, texts: Sequence[str], converter: Converter) -> Column:
    words = np.array([text.strip().lower()[:6] for text in texts])
    is_boolean = (words == "true") | (words == "false")
    if not is_boolean.any() or find_invalid_texts(texts, is_boolean, converter.markers).any():
        return column
    return column.expand(Column(BOOLEAN, words == "true", ~is_boolean))


def _parse_measurements(
    column: Column,
    texts: Sequence[str],
    sample: Sequence[str],
    name: Hashable,
    converter: Converter,
    expected: ExpectedKind,
) -> Column:
    """Parse dates, durations or numbers. A parser runs on all of `texts` only if it accepts a tenth of `sample`."""
    min_count = max(1, len(sample) // 10)
    numbers = parse_numbers(sample)
    is_number = numbers.find_valid()
    # Precedence: 1.2024 is a number and not a month, and JAN 2024 is a month and not a currency amount.
    is_unitless_number = is_number & (numbers.unit_codes == 0) & (expected != "date")
    if expected != "number" and not is_unitless_number.all():
        if np.count_nonzero(parse_dates(sample).find_date_like() & ~is_unitless_number) >= min_count:
            dates = parse_dates(texts, bool(converter.date_order))
            if _is_date_column(column, texts, dates, converter):
                return converter.resolve_dates(column, texts, dates, name, None)
        # 00:34.9 shows that the two fields of the other cells are not hours and minutes.
        has_minutes_first = any(map(_MINUTES_AND_SECONDS.fullmatch, sample))
        if not has_minutes_first and np.count_nonzero(~np.isnat(parse_durations(sample).values)) >= min_count:
            is_duration = ~np.isnat(parse_durations(texts).values)
            if _compute_parsed_fraction(column, texts, is_duration, converter) > 0.9:
                return converter.resolve_durations(column, texts, None)
    if np.count_nonzero(is_number) >= min_count:
        numbers = parse_numbers(texts)
        if _is_number_column(column, texts, numbers, converter):
            # Text does not distinguish integers from floats.
            return narrow_floats(converter.resolve_numbers(column, texts, numbers, name, None))
    return column


def _compute_parsed_fraction(column: Column, texts: Sequence[str], is_parsed: Booleans, converter: Converter) -> float:
    """Return the fraction of the non-missing rows that were parsed."""
    counts = column.count_entries()
    parsed_count = int(counts[is_parsed].sum())
    invalid_count = int(counts[find_invalid_texts(texts, is_parsed, converter.markers)].sum())
    return parsed_count / max(1, parsed_count + invalid_count)


def _is_date_column(column: Column, texts: Sequence[str], parsed: ParsedDates, converter: Converter) -> bool:
    is_date_like = parsed.find_date_like()
    if _compute_parsed_fraction(column, texts, is_date_like, converter) <= 0.9:
        return False
    valid_counts = (np.count_nonzero(~np.isnat(parsed.compute_dates(order, None))) for order in DATE_ORDERS)
    return any(2 * count > np.count_nonzero(is_date_like) for count in valid_counts)


def _is_number_column(column: Column, texts: Sequence[str], parsed: ParsedNumbers, converter: Converter) -> bool:
    """Return whether most cells are numbers, and the other cells do not suggest categories."""
    is_number = parsed.find_valid()
    unit_count = np.count_nonzero(np.bincount(parsed.unit_codes[is_number])[1:])
    if unit_count > MAX_UNITS:
        is_number &= parsed.unit_codes == 0
    elif unit_count > 1:  # such as 1st and 2nd
        is_number &= ~(parsed.has_attached_unit & (parsed.unit_codes > 0))
    fraction = _compute_parsed_fraction(column, texts, is_number, converter)
    if 0.5 < fraction < 0.9:  # many different words among the numbers are codes, such as those of tickets
        return len(set(compress(texts, find_invalid_texts(texts, is_number, converter.markers)))) <= 10
    return fraction > 0.5
