"""Prepares a column of text, or of mixed objects, for the parsers."""

import datetime
import decimal
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from knn_native._columns import frames
from knn_native._columns.column import DATE_DTYPE, Column, ColumnType
from knn_native._columns.missing import MissingMarkers
from knn_native._columns.objects import count_microseconds, get_kind, is_zoned
from knn_native._types import ArrayLike, Booleans

BOOLEAN_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
MAX_SAMPLED_ENTRIES = 300
_MAX_MISSING_SPELLINGS = 50
_MAY_BE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")


def format_entry(value: Any) -> str:
    """Return a text that the parsers read as exactly this value, under any decimal mark or date order."""
    kind = get_kind(type(value))
    if kind in ("boolean", "integer"):
        return str(int(value))
    if kind == "number":
        number = value if isinstance(value, decimal.Decimal) else decimal.Decimal(repr(float(value)))
        is_negative, digits, exponent = number.as_tuple()
        return f"{'-' * is_negative}{''.join(map(str, digits))}e{exponent}" if number.is_finite() else str(value)
    if kind == "date":
        return str(np.array(count_microseconds(value)).view(DATE_DTYPE)) + "Z" * is_zoned(value)
    if kind == "duration":
        return str(datetime.timedelta(microseconds=count_microseconds(value)))
    return str(value)


def get_texts(column: Column, markers: MissingMarkers) -> Sequence[str]:
    """Return a text for each entry of the dictionary, which is empty for a declared marker."""
    texts = column.dictionary
    if set(map(type, texts)) - {str}:
        texts = ["" if entry is None else format_entry(entry) for entry in texts]
    return ["" if text.strip().lower() in markers.words else text for text in texts] if markers.words else texts


def find_invalid_texts(texts: Sequence[str], is_parsed: Booleans, markers: MissingMarkers) -> Booleans:
    """Return which texts are neither parsed nor missing."""
    is_invalid = ~is_parsed
    is_invalid[is_invalid] = [
        not markers.is_missing_measurement(texts[index]) for index in np.flatnonzero(is_invalid).tolist()
    ]
    return is_invalid


def sample_texts(texts: Sequence[str]) -> Sequence[str]:
    return texts[:: 1 + len(texts) // MAX_SAMPLED_ENTRIES]


def is_polars_text(source: ArrayLike) -> bool:
    return frames.detect_container(source) == "polars series" and type(source.dtype).__name__ == "String"


def cast_plain_numbers(source: ArrayLike, markers: MissingMarkers) -> Column | None:
    """Cast Polars text in which every value is missing or a plain number. Otherwise return None.

    This is a fast path for `parse_numbers`, so it returns None if a point may separate thousands.
    """
    if not is_polars_text(source):
        return None
    head = source.head(8).to_list()
    if not all(text is None or _is_float(text) or markers.is_missing_measurement(text) for text in head):
        return None
    numbers = source.cast(float, strict=False).to_numpy()
    is_unparsed = ~np.isfinite(numbers)
    if np.count_nonzero(is_unparsed) > source.null_count():
        unparsed_texts = source.filter(is_unparsed).drop_nulls().unique()
        if len(unparsed_texts) > _MAX_MISSING_SPELLINGS or not all(map(markers.is_missing_measurement, unparsed_texts)):
            return None
    texts_with_point = [text for text in head if text and "." in text and _is_float(text)]
    if not texts_with_point or all(map(_MAY_BE_GROUPED.fullmatch, texts_with_point)):
        texts_with_point = source.filter(source.str.contains(r"[0-9]\.|\.[0-9]")).head(200).to_list()
        if texts_with_point and all(map(_MAY_BE_GROUPED.fullmatch, texts_with_point)):
            return None
    return Column(ColumnType("number", decimal_mark="." if texts_with_point else None), numbers)


def _is_float(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
