"""A typed column, and the error for a cell that cannot be converted to its type."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from knn_native._types import Array, Booleans, Integers

# "object" is text, or a mix of Python types, whose logical type has not been inferred.
Kind: TypeAlias = Literal["number", "integer", "boolean", "date", "time", "duration", "category", "empty", "object"]
Remedy: TypeAlias = Literal["", "missing", "category", "decimal_mark", "date_order"]
MAX_MAGNITUDE = 1e150  # squares, and sums of a million of them, stay finite
DATE_DTYPE = np.dtype("datetime64[us]")
DURATION_DTYPE = np.dtype("timedelta64[us]")


class ColumnType(NamedTuple):
    """A logical type, and how the column's text was written. A model stores one for each training column."""

    kind: Kind
    is_zoned: bool | None = False  # dates are in UTC because they had a time zone; None if a saved file omits this
    decimal_mark: str | None = None
    has_grouping: bool = False  # thousands separators occur
    unit: str = ""
    date_order: str | None = None
    year_range: tuple[int, int] | None = None  # decides the century of a two-digit year
    sentinels: tuple[float, ...] = ()  # numbers that were detected as missing-value markers
    accepts_durations: bool = False  # as days; for saved files that do not distinguish numbers from durations


class Column(NamedTuple):
    """`values` has one entry for each row, and its dtype does not depend on whether any is missing.

    - number: floats, with NaN for a missing value.
    - integer, boolean: integers or booleans, with `missing_mask` if any is missing.
    - date: datetime64, and time (since midnight) or duration: timedelta64, with NaT for a missing value.
    - category, object: indices into `dictionary`, with -1 for a missing value. Entries may repeat.
    """

    type: ColumnType
    values: Array
    missing_mask: Booleans | None = None
    dictionary: Sequence[Any] = ()
    is_ordered: bool = False  # the categorical dtype declares an order

    @property
    def kind(self) -> Kind:
        return self.type.kind

    @property
    def has_dictionary(self) -> bool:
        return self.type.kind in ("category", "object")

    @property
    def has_numbers(self) -> bool:
        return self.type.kind in ("number", "integer")

    def find_missing(self) -> Booleans:
        if self.has_dictionary:
            return self.values < 0
        if self.values.dtype.kind in "fmM":
            return np.isnan(self.values)
        return np.zeros(len(self.values), bool) if self.missing_mask is None else self.missing_mask

    def to_floats(self) -> Array:
        """Return a numeric column as float64, with NaN for a missing value."""
        floats = self.values.astype(np.float64, copy=False)
        return floats if self.missing_mask is None else np.where(self.missing_mask, np.nan, floats)

    def take(self, rows: Integers | slice) -> "Column":
        mask = None if self.missing_mask is None else self.missing_mask[rows]
        return self._replace(values=self.values[rows], missing_mask=mask)

    def count_entries(self) -> Integers:
        """Return the number of rows that use each entry of the dictionary."""
        return np.bincount(self.values + 1, minlength=len(self.dictionary) + 1)[1:]

    def drop_unused_entries(self) -> "Column":
        is_used = self.count_entries() > 0
        if is_used.all():
            return self
        dictionary = [self.dictionary[index] for index in np.flatnonzero(is_used).tolist()]
        new_codes = np.append(is_used.cumsum(dtype=np.int64) - 1, -1)
        return self._replace(values=new_codes[self.values], dictionary=dictionary)

    def expand(self, entries: "Column") -> "Column":
        """Return a typed column in which each dictionary entry is replaced by the corresponding row of `entries`."""
        if entries.values.dtype.kind in "fmM":
            missing_value = np.array([None], entries.values.dtype)  # NaN or NaT
            return Column(entries.type, np.concatenate([entries.values, missing_value])[self.values])
        is_missing = np.append(entries.find_missing(), True)[self.values]
        values = np.append(entries.values, np.zeros(1, entries.values.dtype))[self.values]
        return Column(entries.type, values, is_missing if is_missing.any() else None)


class CellError(ValueError):
    """A cell that cannot be read. The caller formats the message, with the row, the column name and the remedy."""

    def __init__(self, row: int, value: object, problem: str, remedy: Remedy = "", expected: str = "") -> None:
        """`problem` completes a sentence about the value. `expected` names the type, if the value has another."""
        super().__init__(row, value, problem, remedy, expected)
        self.row = row
        self.value = value
        self.problem = problem
        self.remedy = remedy
        self.expected = expected


def make_entry_error(
    column: Column, is_invalid: Booleans, problem: str, remedy: Remedy = "", expected: str = ""
) -> CellError:
    """Return the error for the first row whose dictionary entry is marked in `is_invalid`."""
    row = int(np.append(is_invalid, False)[column.values].argmax())
    return CellError(row, column.dictionary[column.values[row]], problem, remedy, expected)
