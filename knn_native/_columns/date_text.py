"""Parses dates, with or without a time of day. 01/02/2024 is valid in two orders, so the caller chooses the order."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knn_native._columns.column import DATE_DTYPE
from knn_native._columns.shapes import ShapeGroup, match_shapes
from knn_native._types import Array, Booleans, Integers

DATE_ORDERS = ("dmy", "mdy", "ymd")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_ORDINAL = "(?:st|nd|rd|th)?"
_ZONE = r"(?P<zone>Z|UTC|(?P<zone_sign>[-+])(?P<zone_hour>11):?(?P<zone_minute>11)?)?"
_FRACTION = "(?:[.,](?P<fraction>1+))?"
_CLOCK = (
    rf"(?:(?:T|,? )(?P<hour>11?)(?::(?P<minute>11)(?::(?P<second>11){_FRACTION})?)?\s?(?P<meridiem>[ap]m)?\s?{_ZONE})?"
)
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_WEEKDAY}(?P<first>1111|11?|{_MONTH}){_ORDINAL}(?P<separator>[-/.]|\.? )(?P<middle>11?|{_MONTH}){_ORDINAL}"
        rf"(?:[-/.]|[.,]? )(?P<last>1111|11?){_CLOCK}",
        rf"(?P<day>11)(?P<month>{_MONTH})(?P<year>1111)",
        rf"(?P<year>1111)(?P<month>11)(?P<day>11)T(?P<hour>11)(?P<minute>11)(?P<second>11){_FRACTION}{_ZONE}",
        # A month or a quarter is converted to its first day.
        r"(?P<year>1111)-(?P<month>11)",
        rf"(?P<month>11?|{_MONTH})[-/. ](?P<year>1111)",
        r"(?P<year>1111)[- ]?Q(?P<quarter>1)",
    )
]
_MICROSECONDS_PER_MINUTE = 60 * 10**6
_FIRST_MIDDLE_YEAR = 1941  # by default, the midpoint of a column's years is in the 100 years from this one


class DateFields(NamedTuple):
    """The fields of each text in one order. The month is 0 if the text does not have that order."""

    year: Integers
    month: Integers
    day: Integers
    has_short_year: Booleans


class ParsedDates(NamedTuple):
    """Each array has an entry for each text."""

    fields: dict[str, DateFields]  # by order; a text that shows its own order has the same fields in each
    time: Array  # since midnight, less the zone's offset; NaT if the text is not shaped like a date
    is_zoned: Booleans

    def find_date_like(self) -> Booleans:
        return ~np.isnat(self.time)

    def compute_dates(self, order: str, year_range: tuple[int, int] | None) -> Array:
        """Return NaT for a text that is not a date in this order. `year_range` is that of the training rows."""
        year, month, day, has_short_year = self.fields[order]
        is_valid = (month >= 1) & (month <= 12) & (day >= 1)
        short_years = year[is_valid & has_short_year]
        if len(short_years):
            first_year = _choose_first_year(short_years, year[is_valid & ~has_short_year], year_range)
            year = np.where(has_short_year, first_year + (year - first_year) % 100, year)
        months = ((year - 1970) * 12 + month - 1).view("M8[M]")
        days = months.astype("M8[D]") + (day - 1).view("m8[D]")
        is_valid &= days < (months + 1).astype("M8[D]")
        return np.where(is_valid, days.astype(DATE_DTYPE) + self.time, np.array(None, DATE_DTYPE))


def _choose_first_year(short_years: Integers, full_years: Integers, year_range: tuple[int, int] | None) -> int:
    """Return the first of the hundred years that two digits can denote."""
    if year_range is None and len(full_years):
        year_range = int(full_years.min()), int(full_years.max())
    if year_range is not None:  # centred on the known years, or ending with them if they span over a century
        return max(sum(year_range) // 2 - 49, year_range[1] - 99)
    # The years are made contiguous by starting after the longest run that does not occur.
    distinct_years = np.unique(short_years)
    run_lengths = np.diff(distinct_years, prepend=distinct_years[-1] - 100)
    start = int(distinct_years[np.lexsort((np.abs(distinct_years - 30), -run_lengths))[0]])
    half_span = (100 - int(run_lengths.max())) // 2
    return _FIRST_MIDDLE_YEAR + (start + half_span - _FIRST_MIDDLE_YEAR) % 100 - half_span


def parse_dates(texts: Sequence[str], is_order_given: bool = False) -> ParsedDates:
    """Parse `texts` in every order. Unless `is_order_given`, points imply dmy, and only dashes allow yy-mm-dd."""
    text_count = len(texts)
    time = np.full(text_count, None, "m8[us]")
    is_zoned = np.zeros(text_count, bool)
    groups = list(match_shapes(texts, _PATTERNS))
    field_names = [_get_field_names(group.match, is_order_given) for group in groups]
    for group in groups:
        time[group.indices] = _read_time(group)
        is_zoned[group.indices] = bool(group.match.groupdict().get("zone"))
    fields: dict[str, DateFields] = {}
    for order in DATE_ORDERS:
        if fields and all(names.get(order) == names.get("dmy") for names in field_names):
            fields[order] = fields["dmy"]
            continue
        year, month, day = np.zeros((3, text_count), np.int64)
        fields[order] = DateFields(year, month, day, np.zeros(text_count, bool))
        for group, names in zip(groups, field_names, strict=True):
            if order in names:
                _write_fields(group, *names[order], fields[order])
    return ParsedDates(fields, time, is_zoned)


def _get_field_names(match: re.Match[str], is_order_given: bool) -> dict[str, tuple[str, str, str]]:
    """Return, for each order that the shape allows, the pattern's groups that hold the year, month and day."""
    if "first" not in match.re.groupindex:
        return dict.fromkeys(DATE_ORDERS, ("year", "month", "day"))
    names = {"dmy": ("last", "middle", "first"), "mdy": ("last", "first", "middle"), "ymd": ("first", "middle", "last")}
    if match["first"] == "1111":
        return dict.fromkeys(DATE_ORDERS, names["ymd"])
    if match["first"].isalpha():
        return dict.fromkeys(DATE_ORDERS, names["mdy"])
    if match["middle"].isalpha() or (match["separator"] == "." and not is_order_given):
        return dict.fromkeys(DATE_ORDERS, names["dmy"])
    if match["separator"] != "-" and not is_order_given:
        del names["ymd"]
    return names


def _write_fields(group: ShapeGroup, year_name: str, month_name: str, day_name: str, fields: DateFields) -> None:
    shapes = group.match.groupdict()
    day_shape = shapes.get(day_name, "1")
    if len(shapes[year_name]) not in (2, 4) or day_shape not in ("1", "11"):
        return
    month: Integers | int
    if "quarter" in shapes:
        month = 3 * group.read_integers("quarter") - 2
    elif shapes[month_name].isalpha():
        month = _MONTHS.index(shapes[month_name][:3].casefold()) + 1
    else:
        month = group.read_integers(month_name)
    year = group.read_integers(year_name)
    if day_name not in shapes:  # codes such as 12-3456 have the same shape as a month
        month = np.where((year >= 1600) & (year < 2200), month, 0)
    fields.year[group.indices] = year
    fields.month[group.indices] = month
    fields.day[group.indices] = group.read_integers(day_name) if day_name in shapes else 1
    fields.has_short_year[group.indices] = len(shapes[year_name]) == 2


def _read_time(group: ShapeGroup) -> Array:
    shapes = group.match.groupdict("")
    if not shapes.get("hour"):
        return np.zeros(len(group.indices), "m8[us]")
    time = read_clock(group)
    offset = 60 * group.read_integers("zone_hour") + group.read_integers("zone_minute")
    time -= (_MICROSECONDS_PER_MINUTE * (-offset if shapes["zone_sign"] == "-" else offset)).view("m8[us]")
    time[group.read_integers("hour") > 23] = None
    return time


def read_clock(group: ShapeGroup) -> Array:
    """Return the time in the groups hour, minute, second, fraction and meridiem, or NaT if one is out of range."""
    hour, minute, second = map(group.read_integers, ("hour", "minute", "second"))
    is_invalid = (minute > 59) | (second > 59)
    if meridiem := group.match.groupdict().get("meridiem"):
        is_invalid |= hour > 12
        hour = hour % 12 + 12 * (meridiem.lower() == "pm")
    time = compute_time(hour, minute, second, group.read_microseconds("fraction"))
    time[is_invalid] = None
    return time


def compute_time(hours: Integers, minutes: Integers, seconds: Integers, microseconds: Integers) -> Array:
    return (((hours * 60 + minutes) * 60 + seconds) * 10**6 + microseconds).view("m8[us]")
