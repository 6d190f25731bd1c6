"""Converts a table's columns to known types. An ambiguous cell raises `CellError`."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from knn_native._columns.categories import to_categories
from knn_native._columns.column import (
    DATE_DTYPE,
    DURATION_DTYPE,
    MAX_MAGNITUDE,
    CellError,
    Column,
    ColumnType,
    Remedy,
    make_entry_error,
)
from knn_native._columns.date_text import DATE_ORDERS, ParsedDates, parse_dates
from knn_native._columns.duration_text import ONE_DAY, parse_durations
from knn_native._columns.missing import BLANK_ONLY, MissingMarkers, mask_values
from knn_native._columns.number_text import DECIMAL_MARKS, OTHER_MARK, ParsedNumbers, is_currency, parse_numbers
from knn_native._columns.objects import NUMBER, OBJECT, describe_zone_mismatch
from knn_native._columns.sources import list_values, read_column, read_entries
from knn_native._columns.text import (
    BOOLEAN_WORDS,
    cast_plain_numbers,
    find_invalid_texts,
    get_texts,
    is_polars_text,
    sample_texts,
)
from knn_native._types import Array, ArrayLike, Booleans

NUMERIC_KINDS = ("number", "integer", "boolean")
_KIND_DESCRIPTIONS = {
    "number": "a number",
    "integer": "a number",
    "boolean": "true or false",
    "date": "a date, such as 2024-05-31",
    "time": "a time of day",
    "duration": "a duration, such as 1:30:00",
}
_EVIDENCE_ROWS = 10_000


@dataclass
class Converter:
    """Reads the columns of one table, optionally in batches of rows.

    A file is written in one format, so any of its cells may determine that format. Otherwise a query's cell is
    read by the training column's format only, and other rows can only cause an error.
    """

    markers: MissingMarkers = MissingMarkers()  # noqa: RUF009
    decimal_mark: str | None = None
    date_order: str | None = None
    is_file: bool = False
    separator: str | None = None  # of a text file
    allows_percent: bool = False  # in a column that was learned without a unit
    evidence_sources: Iterable[ArrayLike] = ()  # columns from which to infer the decimal mark
    formats: dict[Hashable, ColumnType] = field(default_factory=dict)  # the format inferred so far for each column
    fallback_errors: dict[Hashable, CellError] = field(default_factory=dict)  # of columns read as categories instead
    _table_marks: set[str] = field(default_factory=set)

    def convert(self, source: ArrayLike, name: Hashable, training_type: ColumnType) -> Column:
        """Return a column of the trained type. A `Column` has been converted already."""
        if type(source) is Column:
            return source
        if training_type.kind == "empty":
            return Column(training_type, np.full(len(source), np.nan))
        if training_type.kind == "category":
            return to_categories(read_entries(source), self.markers, BLANK_ONLY)
        may_cast = training_type.kind in NUMERIC_KINDS and (self.is_file or training_type.decimal_mark != ",")
        column = self.cast_numbers(source, name) if may_cast else None
        column = column or read_column(source)
        if column.has_dictionary:
            column = self.parse_text(column._replace(type=OBJECT), name, training_type)
        elif training_type.unit == "%" and column.kind in NUMERIC_KINDS:
            self._check_fractions(column)
        return self.mask_markers(self._check_kind(column, training_type), training_type.sentinels)

    def cast_numbers(self, source: ArrayLike, name: Hashable) -> Column | None:
        column = cast_plain_numbers(source, self.markers)
        if column is None or self.formats.get(name, NUMBER).unit:
            return None
        if column.type.decimal_mark:
            if self._get_resolved_mark(name) == ",":
                return None
            self.formats[name] = column.type
        return column

    def mask_markers(self, column: Column, sentinels: tuple[float, ...] = ()) -> Column:
        """Apply the declared markers and these sentinels, and raise for a number that is out of range."""
        if column.kind == "date" and self.markers.instants:
            is_marker = np.isin(column.values.astype(DATE_DTYPE).view(np.int64), self.markers.instants)
            return column._replace(values=np.where(is_marker, np.array(None, column.values.dtype), column.values))
        if column.has_numbers:
            column = mask_values(column, self.markers.numbers + sentinels)
        if column.kind == "number":
            limit = MAX_MAGNITUDE if column.values.itemsize > 4 else np.finfo(column.values.dtype).max
            if np.fmax.reduce(np.abs(column.values), initial=0) > limit:
                row = int((np.abs(column.values) > limit).argmax())
                expected = f"finite and within {MAX_MAGNITUDE:g} of 0"
                raise CellError(
                    row, float(column.values[row]), f"is beyond the limit of {MAX_MAGNITUDE:g}", "", expected
                )
        return column

    def parse_text(self, column: Column, name: Hashable, training_type: ColumnType) -> Column:
        texts = get_texts(column, self.markers)
        if training_type.kind == "date":
            return self.resolve_dates(column, texts, parse_dates(texts, bool(self.date_order)), name, training_type)
        if training_type.kind in ("time", "duration"):
            return self.resolve_durations(column, texts, training_type)
        if training_type.kind == "boolean":
            texts = [BOOLEAN_WORDS.get(text.strip().lower(), text) for text in texts]
        parsed = parse_numbers(texts)
        may_be_durations = training_type.accepts_durations and not parsed.find_valid().any()
        if may_be_durations and not np.isnat(parse_durations(texts).values).all():
            return self.resolve_durations(column, texts, ColumnType("duration"))
        return self.resolve_numbers(column, texts, parsed, name, training_type)

    def _check_kind(self, column: Column, training_type: ColumnType) -> Column:
        kind = training_type.kind
        if kind in NUMERIC_KINDS:
            is_compatible = column.kind in NUMERIC_KINDS or (
                column.kind == "duration" and training_type.accepts_durations
            )
        else:  # a spreadsheet does not distinguish a time of day from a duration
            is_compatible = column.kind == kind or {column.kind, kind} == {"time", "duration"}
        has_other_zone = kind == "date" and training_type.is_zoned not in (None, column.type.is_zoned)
        if is_compatible and not has_other_zone:
            return column
        is_missing = column.find_missing()
        if is_missing.all():
            if kind in NUMERIC_KINDS:
                return Column(NUMBER, np.full(len(is_missing), np.nan))
            return Column(
                training_type, np.full(len(is_missing), None, DATE_DTYPE if kind == "date" else DURATION_DTYPE)
            )
        row = int(is_missing.argmin())
        value = list_values(column.take(slice(row, row + 1)))[0]
        if is_compatible:
            raise CellError(row, str(value), describe_zone_mismatch(not training_type.is_zoned, "the model's dates"))
        expected = _KIND_DESCRIPTIONS[kind]
        raise CellError(row, value, f"is not {expected}", "", expected)

    def _raise_for_invalid_texts(
        self, column: Column, texts: Sequence[str], is_parsed: Booleans, kind: str, training_type: ColumnType | None
    ) -> None:
        if (is_invalid := find_invalid_texts(texts, is_parsed, self.markers)).any():
            remedy: Remedy = "missing" if training_type else "category"
            expected = _KIND_DESCRIPTIONS[kind]
            raise make_entry_error(column, is_invalid, f"is not {expected}", remedy, expected)

    def resolve_numbers(
        self,
        column: Column,
        texts: Sequence[str],
        parsed: ParsedNumbers,
        name: Hashable,
        training_type: ColumnType | None,
    ) -> Column:
        """Choose the decimal mark, and check the units. `training_type` is None during `fit`."""
        is_valid = parsed.find_valid()
        self._raise_for_invalid_texts(column, texts, is_valid, (training_type or NUMBER).kind, training_type)
        resolved_mark = self._get_resolved_mark(name)
        mark = resolved_mark or self._choose_mark(column, parsed, training_type)
        values = parsed.values[mark or "."]
        if (is_invalid := is_valid & np.isnan(values)).any():
            raise make_entry_error(column, is_invalid, f"is invalid with the decimal mark {mark!r}", "decimal_mark")
        has_marks = (is_valid & (parsed.has_mark["."] | parsed.has_mark[","])).any()
        self.formats[name] = column_type = ColumnType(
            "number",
            decimal_mark=mark if has_marks or resolved_mark else None,
            has_grouping=bool(mark and (is_valid & parsed.has_mark[OTHER_MARK[mark]]).any()),
            unit=self._check_units(column, parsed, values, name, training_type),
        )
        converted = column.expand(Column(column_type, values))
        if training_type and training_type.unit == "%":
            self._check_fractions(converted, np.append(parsed.unit_codes == 0, False)[column.values])
        return converted

    def _get_resolved_mark(self, name: Hashable) -> str | None:
        return self.decimal_mark or self.formats.get(name, NUMBER).decimal_mark

    def _choose_mark(self, column: Column, parsed: ParsedNumbers, training_type: ColumnType | None) -> str | None:
        evidence = parsed.count_unambiguous_texts()
        proven_mark = max(DECIMAL_MARKS, key=evidence.__getitem__) if any(evidence.values()) else None
        is_ambiguous = parsed.find_ambiguous()
        if not is_ambiguous.any():
            return proven_mark
        table_marks: set[str] = set()
        if training_type is None or self.is_file:
            if proven_mark:
                return proven_mark
            if len(table_marks := self._find_table_marks()) == 1:
                return next(iter(table_marks))
        used_marks = [mark for mark in DECIMAL_MARKS if (is_ambiguous & parsed.has_mark[mark]).any()]
        problem = "could be a decimal or thousands"
        if training_type and training_type.decimal_mark:
            is_unambiguous = training_type.has_grouping or used_marks == [training_type.decimal_mark]
            mark = training_type.decimal_mark if is_unambiguous else None
            problem += (
                f", as the model's table had decimal {'commas' if training_type.decimal_mark == ',' else 'points'}"
            )
        elif training_type and not self.is_file:
            mark = "."
        else:
            mark = self._assume_mark(parsed, used_marks, has_decimal_commas="," in table_marks)
        if mark is None or proven_mark not in (None, mark):
            raise make_entry_error(column, is_ambiguous, problem, "decimal_mark")
        return mark

    def _assume_mark(self, parsed: ParsedNumbers, used_marks: list[str], has_decimal_commas: bool) -> str | None:
        """Return the decimal mark of a column in which no cell proves one, or None if either is plausible."""
        if len(used_marks) > 1:
            return None
        mark = used_marks[0]
        if mark == "." and not has_decimal_commas and self.separator != ";":
            return None if parsed.is_grouping_mark(".") else "."
        is_quoted_money = mark == self.separator and any(map(is_currency, parsed.units))
        is_python_format = mark == "," and self.separator is None and not has_decimal_commas
        return OTHER_MARK[mark] if parsed.is_grouping_mark(mark) or is_quoted_money or is_python_format else None

    def _find_table_marks(self) -> set[str]:
        """Return the marks that some column of numbers has shown to be decimal."""
        sources, self.evidence_sources = self.evidence_sources, ()
        for source in sources:
            column = read_column(source.head(_EVIDENCE_ROWS) if is_polars_text(source) else source)
            if column.kind == "object":
                parsed = parse_numbers(sample_texts(get_texts(column, self.markers)))
                if parsed.find_valid().mean() > 0.5:
                    self._table_marks |= {mark for mark, count in parsed.count_unambiguous_texts().items() if count}
        return self._table_marks

    def _check_units(
        self, column: Column, parsed: ParsedNumbers, values: Array, name: Hashable, training_type: ColumnType | None
    ) -> str:
        """Return the column's unit. It is dropped, so it must be the same throughout, and the same as in training."""
        is_present = ~np.isnan(values)
        resolved_unit = self.formats.get(name, NUMBER).unit
        if len(parsed.units) == 1 and not resolved_unit:
            return ""
        entry_counts = column.count_entries()
        counts = np.bincount(parsed.unit_codes[is_present], entry_counts[is_present], len(parsed.units))
        ranked_units = sorted(
            (-count, unit) for count, unit in zip(counts, parsed.units, strict=True) if unit and count
        )
        unit = resolved_unit or (ranked_units[0][1] if ranked_units else "")
        unitless_count = entry_counts[is_present & (parsed.unit_codes == 0) & (values != 0)].sum()
        if training_type is None and not is_currency(unit) and unitless_count > counts[1:].sum():
            unit = ""  # a suffix on a minority of the cells, as in 136A, is not the column's unit
        has_unit = np.array([candidate == unit for candidate in parsed.units])[parsed.unit_codes]
        may_omit_unit = is_currency(unit) or (training_type is not None and not self.is_file)
        is_unitless = (parsed.unit_codes == 0) & (may_omit_unit or values == 0)
        if (has_other_unit := is_present & ~has_unit & ~is_unitless).any():
            problem = f"is not in the unit of the other cells ({unit or 'none'})"
            raise make_entry_error(column, has_other_unit, problem, "" if training_type else "category")
        is_ignorable = is_currency(unit) or (unit == "%" and self.allows_percent)
        if training_type and unit not in ("", training_type.unit) and (training_type.unit or not is_ignorable):
            problem = f"is not in the unit that the model learned ({training_type.unit or 'none'})"
            raise make_entry_error(column, is_present & has_unit, problem)
        return unit

    def _check_fractions(self, column: Column, is_unitless: Booleans | bool = True) -> None:
        """Raise for a unitless number above 1 in a percentage column, where 0.12 is 12% and 12 could mean either."""
        if not self.is_file and (is_ambiguous := is_unitless & (np.abs(column.to_floats()) > 1)).any():
            row = int(is_ambiguous.argmax())
            problem = "could be a percentage or a fraction, as the model's column was in per cent. Write it like '12%'"
            raise CellError(row, column.values[row].item(), problem)

    def resolve_dates(
        self,
        column: Column,
        texts: Sequence[str],
        parsed: ParsedDates,
        name: Hashable,
        training_type: ColumnType | None,
    ) -> Column:
        """Choose the order of day and month, and check the time zones. `training_type` is None during `fit`."""
        resolved_order = self.date_order or self.formats.get(name, NUMBER).date_order
        year_range = training_type.year_range if training_type else None
        dates_by_order: dict[str, Array] = {}
        for order in [resolved_order] if resolved_order else DATE_ORDERS:
            is_computed = "dmy" in dates_by_order and parsed.fields[order] is parsed.fields["dmy"]
            dates_by_order[order] = dates_by_order["dmy"] if is_computed else parsed.compute_dates(order, year_range)
        failure_counts = {order: np.count_nonzero(np.isnat(dates)) for order, dates in dates_by_order.items()}
        orders = [order for order, count in failure_counts.items() if count == min(failure_counts.values())]
        order = orders[0]
        dates = dates_by_order[order]
        is_parsed = ~np.isnat(dates)
        self._raise_for_invalid_texts(column, texts, is_parsed, "date", training_type)
        is_ambiguous = np.zeros(len(texts), bool)
        for other_order in orders if training_type is None or self.is_file else dates_by_order:
            is_ambiguous |= (dates_by_order[other_order] < dates) | (dates_by_order[other_order] > dates)
        if is_ambiguous.any():
            if training_type is None or training_type.date_order not in orders:
                candidates = " or ".join(orders if len(orders) > 1 else DATE_ORDERS[:2])
                raise make_entry_error(
                    column, is_ambiguous, f"could be two dates, in the order {candidates}", "date_order"
                )
            order = str(training_type.date_order)
        is_zoned = bool(parsed.is_zoned[is_parsed.argmax()]) if is_parsed.any() else False
        if (has_other_zone := is_parsed & (parsed.is_zoned != is_zoned)).any():
            raise make_entry_error(column, has_other_zone, describe_zone_mismatch(not is_zoned, "the other dates"))
        is_resolved = is_ambiguous.any() or len(orders) == 1
        self.formats[name] = column_type = ColumnType("date", is_zoned, date_order=order if is_resolved else None)
        return column.expand(Column(column_type, dates_by_order[order]))

    def resolve_durations(self, column: Column, texts: Sequence[str], training_type: ColumnType | None) -> Column:
        parsed = parse_durations(texts)
        is_parsed = ~np.isnat(parsed.values)
        is_time = parsed.is_time_of_day[is_parsed].all()
        kind = training_type.kind if training_type else "time" if is_time else "duration"
        self._raise_for_invalid_texts(column, texts, is_parsed, kind, training_type)
        if training_type is None and (is_parsed & ~parsed.has_two_fields).any():
            is_ambiguous = parsed.has_unpadded_hour.any() | (parsed.values >= ONE_DAY)
            if (may_be_minutes := is_parsed & parsed.has_two_fields & is_ambiguous).any():
                raise make_entry_error(column, may_be_minutes, "could be hours or minutes. Write it like 0:45:30")
        return column.expand(Column(ColumnType(kind), parsed.values))
