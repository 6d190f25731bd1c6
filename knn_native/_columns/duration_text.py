"""Parses times of day, and durations as pandas, Python, spreadsheets and ISO 8601 write them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knn_native._columns.date_text import compute_time, read_clock
from knn_native._columns.shapes import ShapeGroup, match_shapes
from knn_native._types import Array, Booleans

ONE_DAY = np.timedelta64(86_400 * 10**6, "us")
_CLOCK = r"(?P<hour>1{1,6}):(?P<minute>11)(?::(?P<second>11)(?:[.,](?P<fraction>1+))?)?"
_PATTERNS = [
    re.compile(rf"(?P<sign>-?){_CLOCK}\s?(?P<meridiem>[ap]m)?", re.IGNORECASE),
    re.compile(rf"(?P<day_sign>-?)(?P<day>1{{1,6}}) days?,? \+?{_CLOCK}"),
    re.compile(
        r"(?P<sign>-?)P(?=-?1|T1)(?:(?P<day_sign>-?)(?P<day>1{1,6})D)?"
        r"(?P<iso_time>T(?:(?P<hour>1{1,6})H)?(?:(?P<minute>1{1,9})M)?(?:(?P<second>1{1,12})(?:\.(?P<fraction>1+))?S)?)?"
    ),
]


class ParsedDurations(NamedTuple):
    """Each array has an entry for each text."""

    values: Array  # NaT if the text is neither a duration nor a time of day
    is_time_of_day: Booleans
    has_two_fields: Booleans  # as in 12:30, which is read as hours and minutes
    has_unpadded_hour: Booleans  # as in 1:02:00, whose format may omit an hour of 0


def parse_durations(texts: Sequence[str]) -> ParsedDurations:
    text_count = len(texts)
    parsed = ParsedDurations(
        values=np.full(text_count, None, "m8[us]"),
        is_time_of_day=np.zeros(text_count, bool),
        has_two_fields=np.zeros(text_count, bool),
        has_unpadded_hour=np.zeros(text_count, bool),
    )
    for group in match_shapes(texts, _PATTERNS):
        shapes = group.match.groupdict("")
        values = _read_iso_time(group) if "iso_time" in shapes else read_clock(group)
        if "day" in shapes:
            values += group.read_integers("day") * (-ONE_DAY if shapes.get("day_sign") else ONE_DAY)
        else:
            if not shapes["sign"]:
                parsed.is_time_of_day[group.indices] = values < ONE_DAY
            if not shapes["meridiem"]:
                parsed.has_two_fields[group.indices] = not shapes["second"]
                parsed.has_unpadded_hour[group.indices] = bool(shapes["second"]) and len(shapes["hour"]) == 1
        parsed.values[group.indices] = -values if shapes.get("sign") else values
    return parsed


def _read_iso_time(group: ShapeGroup) -> Array:
    hours, minutes, seconds = map(group.read_integers, ("hour", "minute", "second"))
    return compute_time(hours, minutes, seconds, group.read_microseconds("fraction"))
