"""Recognises the text and the numbers that denote a missing value."""

import datetime
import itertools
import math
import numbers
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from knn_native._columns.column import Column
from knn_native._columns.objects import MAX_EXACT_INTEGER, count_microseconds, is_missing
from knn_native._types import Array, Booleans

SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!")
# Case-sensitive, because other spellings are names: Na is sodium, and Nan is a town.
MISSING_CATEGORY_WORDS = frozenset(
    ["", "?", "NA", "na", "N/A", "N/a", "n/a", "NaN", "NAN", "nan", "NULL", "Null", "null", "<NA>", "<na>"]
).union(SPREADSHEET_ERRORS, map(str.upper, SPREADSHEET_ERRORS))
# In lower case. The additional words are valid categories, but not valid numbers or dates.
MISSING_MEASUREMENT_WORDS = frozenset(map(str.lower, MISSING_CATEGORY_WORDS)) | {"none", "nat", "-", "--", ".", ".."}
BLANK_ONLY = frozenset([""])
MIN_SENTINEL_COUNT = 5
MIN_SENTINEL_FRACTION = 0.002
MIN_OTHER_VALUES = 10  # distinct values; with fewer, isolation alone is weak evidence
_FORMULA = re.compile(r"\s*=[-+(]*\$?[A-Za-z0-9]")
_ALL_NINES = re.compile(r"9{3,}(\.9*|\.0)?|99\.9+")
_SURVEY_CODE = re.compile(r"(-9|-?(7{2,}|8{2,}|9+[789]))\.0")
_REGION_CODE = re.compile("(?!YES$|TRUE$|FALSE$|MALE$)[A-Z]{2,5}")
_INTEGER_LIMITS = (255, 32767, 65535, 2**31 - 1, 2**32 - 1)


class MissingMarkers(NamedTuple):
    """The markers from `missing_values`, which apply in addition to the standard words."""

    words: frozenset[str] = frozenset()  # stripped, in lower case
    numbers: tuple[float, ...] = ()
    instants: tuple[int, ...] = ()  # microseconds since 1970
    detects_sentinels: bool = True

    def is_missing_measurement(self, text: str) -> bool:
        """Return whether `text` is a missing number or date. An exported formula is, because it has no value."""
        word = text.strip().lower()
        return word in MISSING_MEASUREMENT_WORDS or word in self.words or _FORMULA.match(text) is not None


def read_missing_markers(missing_values: object) -> MissingMarkers:
    """Read the parameter `missing_values`. A marker matches as text, and as the number or ISO date that it spells."""
    if missing_values is None:
        return MissingMarkers()
    markers = [missing_values] if isinstance(missing_values, str | numbers.Real) else missing_values
    if not isinstance(markers, Collection) or isinstance(markers, dict):
        raise TypeError(f"missing_values must be a list of text or numbers, got {missing_values!r}")
    words = []
    for marker in markers:
        if not (isinstance(marker, str | numbers.Real) or is_missing(marker)):
            raise TypeError(f"missing_values must hold text or numbers, got {marker!r}")
        words.append(str(marker).strip().lower())
    values = []
    instants = []
    for word in words:
        with suppress(ValueError):
            values.append(float(word))
        with suppress(ValueError):
            instants.append(count_microseconds(datetime.datetime.fromisoformat(word.upper())))
    words += [str(int(value)) for value in values if value % 1 == 0]  # as `format_category` writes them
    return MissingMarkers(frozenset(words), tuple(values), tuple(instants), detects_sentinels=bool(words))


def infer_missing_words(names: Iterable[str], has_blanks: bool = False) -> frozenset[str]:
    """Return the words that are missing values among the categories `names`.

    NA is a category among codes such as EU and APAC, and in a column that writes its missing values as blanks.
    """
    are_codes = (
        bool(has_blanks or _REGION_CODE.fullmatch(name)) for name in names if name not in MISSING_CATEGORY_WORDS
    )
    if next(are_codes, False) and all(are_codes):  # lazy, since one ordinary name settles it
        return MISSING_CATEGORY_WORDS - {"NA", "na"}
    return MISSING_CATEGORY_WORDS


def add_float32_markers(markers: Collection[float]) -> list[float]:
    """Return `markers` and their float32 roundings, so that a float32 cell still matches after widening to float64.

    Integer markers are not rounded, because the result may be data: 999999999 rounds to 1e9.
    """
    inexact_markers = [marker for marker in markers if marker % 1 or abs(marker) > MAX_EXACT_INTEGER]
    return [*markers, *(float(np.float32(marker)) for marker in inexact_markers if abs(marker) < 1e38)]


def mask_values(column: Column, markers: Collection[float]) -> Column:
    """Return a numeric column in which `markers` are missing values. Markers are compared in the column's dtype."""
    if not markers:
        return column
    values = column.values
    dtype = values.dtype if values.dtype.kind == "f" else np.dtype(float)
    with np.errstate(over="ignore"):
        is_marker: Booleans = np.isin(values, np.array(add_float32_markers(markers), dtype))
    if values.dtype.kind == "f":
        return column._replace(values=np.where(is_marker, np.nan, values))
    return column._replace(missing_mask=is_marker | column.find_missing()) if is_marker.any() else column


def find_sentinels(values: Array) -> tuple[float, ...]:
    """Return the nonzero extreme values that are repeated and isolated, such as -200 among readings from 0 to 10."""
    if len(values) < MIN_SENTINEL_COUNT + MIN_OTHER_VALUES:
        return ()
    min_count = max(MIN_SENTINEL_COUNT, MIN_SENTINEL_FRACTION * len(values))
    extremes = np.fmin.reduce(values), np.fmax.reduce(values)
    if not any(extreme != 0 and np.count_nonzero(values == extreme) >= min_count for extreme in extremes):
        return ()
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    is_candidate = (counts >= min_count) & (distinct != 0)
    for are_codes_only in (False, True):
        low_candidates = _list_candidates(distinct, is_candidate, are_codes_only)
        high_candidates = _list_candidates(distinct[::-1], is_candidate[::-1], are_codes_only)
        other_values = distinct[len(low_candidates) : len(distinct) - len(high_candidates)]
        if len(other_values) >= MIN_OTHER_VALUES:
            break
    if len(other_values) < 2:
        return ()
    low = float(other_values[0])
    high = float(other_values[-1])

    def is_isolated(value: float) -> bool:
        distance = max(low - value, value - high) / (high - low)
        min_distance = 10 if are_codes_only else _get_min_distance(value, low)
        return math.isfinite(value) and distance > min_distance

    return (*itertools.takewhile(is_isolated, low_candidates), *itertools.takewhile(is_isolated, high_candidates))


def _list_candidates(distinct: Array, is_candidate: Booleans, are_codes_only: bool) -> list[float]:
    """Return the leading candidates of `distinct`. All but the first must look like codes, as in -999, -888."""
    candidates: list[float] = []
    for entry in itertools.compress(distinct, itertools.takewhile(bool, is_candidate)):
        value = float(str(entry))  # a float32's shortest decimal is the value that the source meant
        is_code = _is_fill_value(value) or _SURVEY_CODE.fullmatch(repr(value))
        if not is_code and (candidates or are_codes_only):
            break
        candidates.append(value)
    return candidates


def _is_fill_value(value: float) -> bool:
    return _ALL_NINES.fullmatch(repr(abs(value))) is not None or value in _INTEGER_LIMITS


def _get_min_distance(value: float, low: float) -> float:
    """Return the distance that makes `value` a sentinel, in ranges of the other values, whose minimum is `low`."""
    if value <= -99 and low >= 0:
        return 0.1
    if _is_fill_value(value):
        return 1
    if value < 0 or _SURVEY_CODE.fullmatch(repr(value)):
        return 3
    return 100
