"""One column of a model's schema, and its values as cells.

A cell is a float: a number, a date, time or duration in days, or a category's code. A missing value is NaN.
"""

import datetime
import decimal
import math
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from knn_native._columns.categories import UNSEEN, CategoryIndex, format_category, is_declared_marker
from knn_native._columns.column import DATE_DTYPE, DURATION_DTYPE, MAX_MAGNITUDE, CellError, Column, ColumnType
from knn_native._columns.converter import Converter
from knn_native._columns.missing import MISSING_MEASUREMENT_WORDS, MissingMarkers, add_float32_markers
from knn_native._columns.objects import count_microseconds, is_missing, is_zoned, make_object_array
from knn_native._columns.sources import list_values
from knn_native._columns.text import BOOLEAN_WORDS
from knn_native._types import Array, ArrayLike, Booleans, Floats, Integers
from knn_native._utils.text import escape_text

MICROSECONDS_PER_DAY = 86_400e6
MAX_NANOSECOND_DAYS = 100_000  # 64 bits of nanoseconds hold a little more
_EPOCH = np.datetime64(0, "us")
_MICROSECOND = np.timedelta64(1, "us")
_FIELD_KINDS = ("number", "boolean", "date", "time", "duration", "category", "empty")
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]+)?")
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?(Z|[-+][0-9:]{5})?)?")
_REMEDIES = {
    "": "",
    "missing": ". If it stands for a missing value, fit with it in missing_values",
    "category": ". Correct it, or add it to missing_values; or if the column is text, give it a categorical type",
    "decimal_mark": ". Convert the column to numbers; or if it is text, give it a categorical type",
    "date_order": ". Write the dates like 2024-01-31, or convert the column to dates",
}


def describe_cell_error(error: CellError, name: str) -> str:
    if error.expected:
        return f"{escape_text(name)} must be {error.expected}, not {error.value!r}{_REMEDIES[error.remedy]}"
    return f"{escape_text(name)}={error.value!r} {error.problem}{_REMEDIES[error.remedy]}"


def compute_days(column: Column) -> Floats:
    """Return dates or durations in days, whatever the dtype's unit. A date is rounded down to microseconds."""
    values = column.values
    if values.dtype.kind == "M":
        values = values.astype(DATE_DTYPE, copy=False).view(DURATION_DTYPE)
    truncated = values.astype(DURATION_DTYPE, copy=False)
    microseconds = truncated / _MICROSECOND
    if values.dtype == "m8[ns]":
        microseconds += (values - truncated) / _MICROSECOND
    return microseconds / MICROSECONDS_PER_DAY


def _invert_days(days: Floats) -> Array:
    """Return the durations for which `compute_days` gives `days`: whole milliseconds if possible, or else finer."""
    is_nan = np.isnan(days)
    present_days = np.where(is_nan, 0, days)
    whole_days = np.trunc(present_days)
    microseconds = (present_days - whole_days) * MICROSECONDS_PER_DAY
    starts = whole_days.astype(np.int64).view("m8[D]")

    def round_to_unit(unit: str, microseconds_per_unit: float) -> tuple[Array, Booleans]:
        durations = starts + np.rint(microseconds / microseconds_per_unit).astype(np.int64).view(f"m8[{unit}]")
        return durations, compute_days(Column(ColumnType("duration"), durations)) == present_days

    coarse_durations, is_coarse = round_to_unit("ms", 1e3)
    durations, is_exact = round_to_unit("us", 1)
    if not (is_coarse | is_exact).all() and np.abs(present_days).max() < MAX_NANOSECOND_DAYS:
        durations = np.where(is_exact, durations, round_to_unit("ns", 1e-3)[0])
    durations[is_coarse] = coarse_durations[is_coarse]
    durations[is_nan] = np.timedelta64("NaT", "us")
    return durations


def _format_percentage(fraction: float, decimal_mark: str) -> str | None:
    """Return text that is read as exactly `fraction`, or None for a missing value."""
    if math.isnan(fraction):
        return None
    sign, digits, exponent = decimal.Decimal(repr(fraction)).as_tuple()
    percentage = decimal.Decimal((sign, digits, int(exponent) + 2))
    return f"{percentage:f}%".replace(".", decimal_mark)


def _compute_years(days: Floats) -> Integers:
    """Return the year of each date cell that is not missing."""
    dates = np.floor(days[~np.isnan(days)]).astype(np.int64).view("M8[D]")
    return dates.astype("M8[Y]").view(np.int64) + 1970


def compute_year_range(days: Floats) -> tuple[int, int] | None:
    years = _compute_years(days)
    return (int(years.min()), int(years.max())) if len(years) else None


class Field:
    def __init__(
        self,
        name: str,
        column_type: ColumnType,
        markers: MissingMarkers = MissingMarkers(),  # noqa: B008
        categories: CategoryIndex | None = None,
    ) -> None:
        self.name = name
        self.type = column_type._replace(kind="number") if column_type.kind == "integer" else column_type
        self.kind = self.type.kind
        self.markers = markers
        self.categories = categories or CategoryIndex()
        self._accepts_plain_numbers = self.kind in ("number", "boolean") and column_type.unit != "%"
        self._marker_numbers = frozenset(add_float32_markers(markers.numbers + column_type.sentinels))

    def with_categories(self, categories: CategoryIndex) -> "Field":
        return Field(self.name, self.type, self.markers, categories)

    def with_year_range(self, year_range: tuple[int, int] | None) -> "Field":
        return Field(self.name, self.type._replace(year_range=year_range), self.markers, self.categories)

    def find_boundary_years(self, days: Floats) -> set[int]:
        """Return the ends of the year range that are the year of any of these cells."""
        return set(self.type.year_range or ()).intersection(_compute_years(days).tolist())

    def to_cells(self, column: Column) -> Floats:
        """Return the cells of `column`, which must already have this field's type."""
        if column.kind == "category":
            return self.categories.encode(column)
        return compute_days(column) if column.values.dtype.kind in "mM" else column.to_floats()

    def read_value(self, value: Any) -> float:
        """Return one value's cell. The fast paths for JSON types give the same result as the converter."""
        if self._accepts_plain_numbers:
            is_plain = type(value) is float or type(value) is int
            if is_plain and -MAX_MAGNITUDE <= value <= MAX_MAGNITUDE and value not in self._marker_numbers:
                return value  # type: ignore[no-any-return]
        elif type(value) is str and (code := self.categories.codes.get(value)) is not None:
            return code
        if self.kind == "empty" or is_missing(value) or (type(value) is str and not value):
            return math.nan
        if self.kind == "category" and isinstance(value, str | int | float | np.number):
            name = format_category(value)
            return math.nan if is_declared_marker(name, self.markers) else self.categories.find_code(name)
        if self.kind != "category" and type(value) is str and value.lower() in MISSING_MEASUREMENT_WORDS:
            return math.nan
        cell = None if self.markers.words or self._marker_numbers else self._read_common_value(value)
        return self._convert_value(value) if cell is None else cell

    def _read_common_value(self, value: Any) -> float | None:
        if self._accepts_plain_numbers:
            if type(value) is str:
                if self.kind == "boolean":
                    value = BOOLEAN_WORDS.get(value.lower(), value)
                match = _PLAIN_NUMBER.fullmatch(value)
                return float(value) if match and not (match[1] and self.type.decimal_mark == ",") else None
            is_number = isinstance(value, bool | np.bool_ | np.floating) or (
                isinstance(value, np.integer) and value.dtype.kind != "m"
            )
            return float(value) if is_number and abs(float(value)) <= MAX_MAGNITUDE else None
        if self.kind != "date":
            return None
        if type(value) is str and _ISO_DATE.fullmatch(value):
            try:
                value = datetime.datetime.fromisoformat(value)
            except ValueError:
                return None
        if isinstance(value, datetime.date | np.datetime64) and self.type.is_zoned in (None, is_zoned(value)):
            return float(count_microseconds(value)) / MICROSECONDS_PER_DAY
        return None

    def _convert_value(self, value: Any) -> float:
        try:
            return float(self.to_cells(Converter(self.markers).convert([value], self.name, self.type))[0])
        except CellError as error:
            raise ValueError(describe_cell_error(error, self.name)) from None
        except TypeError:
            raise TypeError(f"{escape_text(self.name)} must be a number, text or a date, not {value!r}") from None

    def _decode_category(self, cell: float) -> str | None:
        return self.categories.get_name(cell) if cell >= 0 else None

    def decode_cell(self, cell: float) -> Any:
        """Return a cell as a Python value to display, or None for a missing value."""
        if math.isnan(cell):
            return None
        if self.kind == "category":
            return "(unseen)" if cell == UNSEEN else self._decode_category(cell)
        if self.kind in ("date", "time", "duration"):
            duration = _invert_days(np.array([cell])).astype(DURATION_DTYPE)[0]
            if self.kind == "duration":
                return duration.item()
            instant = _EPOCH + duration
            if self.kind == "time":
                return instant.item().time()
            return (instant.astype("M8[D]") if cell % 1 == 0 else instant).item()
        return bool(cell) if self.kind == "boolean" and cell in (0, 1) else cell

    def decode_column(self, cells: Floats) -> Array:
        """Return a new array that converts to `cells` again. A missing value is NaN, NaT, or None among objects."""
        if self.kind == "category":
            return make_object_array(list(map(self._decode_category, cells.tolist())))
        if self.kind == "boolean" and np.isin(cells, (0, 1)).all():
            return cells.astype(bool)
        if self.kind in ("boolean", "time"):
            return make_object_array(list(map(self.decode_cell, cells.tolist())))
        if self.kind == "duration":
            return _invert_days(cells)
        if self.kind == "date":
            dates = _EPOCH + _invert_days(cells).astype(DURATION_DTYPE)
            return make_object_array(list_values(Column(self.type, dates))) if self.type.is_zoned else dates
        if self.type.unit == "%" and (np.abs(cells) > 1).any():  # the converter rejects such a fraction as ambiguous
            mark = self.type.decimal_mark or "."
            return make_object_array([_format_percentage(cell, mark) for cell in cells.tolist()])
        return cells.copy()

    def serialize(self) -> dict[str, object]:
        return {
            "name": self.name,
            "kind": self.kind,
            "categories": self.categories.names,
            "aliases": self.categories.aliases,
            "merges_thousands": self.categories.merges_thousands,
            "is_zoned": self.type.is_zoned,
            "decimal_mark": self.type.decimal_mark,
            "has_grouping": self.type.has_grouping,
            "unit": self.type.unit,
            "date_order": self.type.date_order,
            "year_range": self.type.year_range,
            "sentinels": self.type.sentinels,
            "accepts_durations": self.type.accepts_durations,
        }

    @classmethod
    def deserialize(cls, saved: Mapping[str, ArrayLike], markers: MissingMarkers) -> Self:
        year_range = saved["year_range"]
        column_type = ColumnType(
            kind=saved["kind"],
            is_zoned=saved["is_zoned"],
            decimal_mark=saved["decimal_mark"],
            has_grouping=bool(saved["has_grouping"]),
            unit=saved["unit"],
            date_order=saved["date_order"],
            year_range=None if year_range is None else (int(year_range[0]), int(year_range[1])),
            sentinels=tuple(map(float, saved["sentinels"])),
            accepts_durations=bool(saved["accepts_durations"]),
        )
        names = saved["categories"]
        aliases = saved["aliases"]
        is_valid = (
            column_type.kind in _FIELD_KINDS
            and column_type.is_zoned in (None, False, True)
            and column_type.decimal_mark in (None, ".", ",")
            and column_type.date_order in (None, "dmy", "mdy", "ymd")
            and all(abs(year) < 10**6 for year in column_type.year_range or ())
            and all(isinstance(text, str) for text in (saved["name"], column_type.unit, *names, *aliases))
            and all(type(code) is int and 0 <= code < len(names) for code in aliases.values())
        )
        if not is_valid:
            raise ValueError(f"the schema's column {saved['name']!r} has an invalid type or category")
        return cls(saved["name"], column_type, markers, CategoryIndex(names, aliases, bool(saved["merges_thousands"])))
