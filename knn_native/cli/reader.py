"""Converts a file's columns, and formats the converter's errors and notices for the command line."""

import re
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NoReturn, Protocol

import numpy as np

from knn_native._columns.categories import normalize_category
from knn_native._columns.column import CellError, Column, ColumnType
from knn_native._columns.converter import Converter
from knn_native._columns.missing import SPREADSHEET_ERRORS, read_missing_markers
from knn_native._columns.text import is_polars_text
from knn_native._tabular.schema import Schema
from knn_native.cli.batch import Batch
from knn_native.cli.notices import add_notice, format_list

MAX_COUNTED_UNSEEN = 1000
_SPREADSHEET_ERROR = re.compile(rf"\s*(?:({'|'.join(map(re.escape, SPREADSHEET_ERRORS))})\s*$|=)", re.IGNORECASE)


class NamedColumns(Protocol):
    """A file's table, or a row that was given as arguments."""

    path: str
    names: list[str]
    separator: str
    is_typed: bool
    line_title: str

    def find_column(self, name: str, training_names: tuple[str, ...] = ()) -> int: ...
    def raise_cell_error(self, line: int, column_index: int, problem: str) -> NoReturn: ...
    def describe_empty_cells(self) -> str: ...
    def read_batches(self) -> Iterator[Batch]: ...


class Reader:
    def __init__(
        self, table: NamedColumns, options: Namespace, schema: Schema | None = None, is_typed_training: bool = False
    ) -> None:
        """`schema` is the fitted model's, or None if this is the training table.

        A workbook stores 0.12 but exports 12%, so percentages are accepted if `is_typed_training`.
        """
        self.table = table
        self.schema = schema
        missing_values = options.missing
        if schema and schema.missing_values:
            missing_values = schema.missing_values + (missing_values or [])
        self.converter = Converter(
            markers=read_missing_markers(missing_values),
            decimal_mark=options.decimal,
            date_order=options.date_order,
            is_file=True,
            separator=None if table.is_typed else table.separator,
            allows_percent=is_typed_training,
        )
        self._missing_counts: Counter[str] = Counter()
        self._error_counts: Counter[tuple[str, str]] = Counter()
        self._unseen_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._format_notices: set[str] = set()

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark from --decimal or from the file's cells, or None if undetermined."""
        marks = Counter(column_type.decimal_mark for column_type in self.converter.formats.values())
        del marks[None]
        file_mark = "." if self.table.is_typed else max(marks, key=marks.__getitem__, default=None)
        return self.converter.decimal_mark or file_mark

    @contextmanager
    def locate_errors(self, batch: Batch, index: int) -> Iterator[None]:
        """Add the line, the column name and the relevant option to a `CellError`."""
        name = self.table.names[index]
        try:
            yield
        except CellError as error:
            value = error.value.strip()[:60] if isinstance(error.value, str) else error.value
            remedy = {
                "": "",
                "missing": ". Correct or empty the cell, or list it in --missing",
                "category": f". Correct it, or list it in --missing; for text, pass --categorical {name!r}",
                "decimal_mark": ". Specify the decimal mark with --decimal . or --decimal ,",
                "date_order": ". Pass --date-order dmy or mdy",
            }[error.remedy]
            self.table.raise_cell_error(batch.lines[error.row], index, f"{value!r} {error.problem}{remedy}")

    def convert_column(self, batch: Batch, index: int, training_type: ColumnType) -> Column:
        name = self.table.names[index]
        with self.locate_errors(batch, index):
            column = self.converter.convert(batch.columns[index], name, training_type)
        if len(batch.lines):
            self._report_format_changes(name, column.type, training_type)
        self.count_spreadsheet_errors(batch, index, column)
        return column

    def _report_format_changes(self, name: str, actual: ColumnType, training_type: ColumnType) -> None:
        """Add one notice for each difference between a column's format and its format in training."""
        notices = []
        if training_type.unit == "%" and actual.unit != "%":
            notices.append(f"{name} was in per cent in training, so its plain numbers here are fractions: 0.12 is 12%.")
        formats = [
            ("date order", actual.date_order, training_type.date_order, self.converter.date_order),
            ("decimal mark", actual.decimal_mark, training_type.decimal_mark, self.converter.decimal_mark),
        ]
        for title, actual_format, trained_format, option in formats:
            if actual_format and trained_format and actual_format != trained_format and not option:
                notices.append(f"{name} is read with the {title} {actual_format!r}; training had {trained_format!r}.")
        for notice in notices:
            if notice not in self._format_notices:
                self._format_notices.add(notice)
                add_notice(notice)

    def convert_features(self, batch: Batch, evidence_indices: tuple[int, ...] = ()) -> dict[str, Column]:
        """Return the fitted model's columns. The columns at `evidence_indices` also determine the decimal mark."""
        assert self.schema is not None
        field_indices = [
            (field, self.table.find_column(field.name, self.schema.input_names)) for field in self.schema.fields
        ]
        numeric_indices = [*(index for field, index in field_indices if field.kind == "number"), *evidence_indices]
        self.converter.evidence_sources = [batch.columns[index] for index in numeric_indices]
        return {field.name: self.convert_column(batch, index, field.type) for field, index in field_indices}

    def count_spreadsheet_errors(self, batch: Batch, index: int, column: Column) -> None:
        """Count the missing values that are a spreadsheet's errors or formulas."""
        source = batch.columns[index]
        is_array = isinstance(source, np.ndarray)
        if not (is_array or is_polars_text(source)):
            return
        rows = np.flatnonzero(column.find_missing())
        if len(rows) > (0 if is_array else source.null_count()):
            cells = source[rows]
            for cell, count in Counter(cells.tolist() if is_array else cells.to_list()).items():
                if isinstance(cell, str) and (match := _SPREADSHEET_ERROR.match(cell)):
                    self._error_counts[self.table.names[index], match[1] or "a formula with no value"] += count

    def count_missing_and_unseen(self, schema: Schema, columns: Mapping[str, Column]) -> None:
        """Count the missing numbers and the unseen categories among a model's columns."""
        for field in schema.fields:
            if field.kind != "category":
                self._missing_counts[field.name] += int(np.count_nonzero(columns[field.name].find_missing()))
        for name, counts in schema.count_unseen([columns[name] for name in schema.names]).items():
            totals = self._unseen_counts[name]
            for text, count in sorted(counts.items()):
                totals[text if text in totals or len(totals) < MAX_COUNTED_UNSEEN else "..."] += count

    def report_columns(self, schema: Schema, columns: Mapping[str, Column]) -> None:
        """Count the missing and unseen values of `columns`, and report all counts."""
        self.count_missing_and_unseen(schema, columns)
        self.report_counts()

    def report_counts(self) -> None:
        if self._error_counts:
            errors = [f"{error_text} in {name} ({count:,})" for (name, error_text), count in self._error_counts.items()]
            add_notice(f"Read as missing: {format_list(errors)}.")
        if imputed := [f"{name} ({count:,})" for name, count in self._missing_counts.items() if count]:
            add_notice(f"Imputed missing values: {format_list(imputed)}.")
        unseen_entries = [
            f"{name}={text!r} ({count:,})"
            for name, counts in self._unseen_counts.items()
            for text, count in counts.most_common()
        ]
        if unseen_entries:
            total = sum(counts.total() for counts in self._unseen_counts.values())
            add_notice(
                f"Not seen in training, so they match no category, in {total:,} cells: {format_list(unseen_entries)}."
            )


def report_spellings(schema: Schema, columns: Mapping[str, Column]) -> None:
    """Add notices that list the category spellings that were merged, and those that were not."""
    for field in schema.fields:
        if field.kind != "category":
            continue
        column = columns[field.name]
        spellings: dict[str, dict[float, list[str]]] = {}
        for entry in np.argsort(-column.count_entries(), kind="stable").tolist():
            name = column.dictionary[entry]
            if (code := field.categories.find_code(name)) >= 0:
                spellings.setdefault(normalize_category(name), {}).setdefault(code, []).append(name)
        merged = [names for names_by_code in spellings.values() for names in names_by_code.values()]
        separate_spelling_groups = [
            [names[0] for names in names_by_code.values()] for names_by_code in spellings.values()
        ]
        for groups, outcome in (
            (merged, "are one category each"),
            (separate_spelling_groups, "are kept apart, since their targets differ"),
        ):
            if examples := [" and ".join(map(repr, names)) for names in groups if len(names) > 1]:
                add_notice(f"In {field.name}, these {outcome}: {format_list(examples, 4, '; ')}.")
