"""Reads a table's cells in batches, without inferring types.

Polars parses text files. It pads short lines and does not report line numbers, so the `csv` module parses any batch
that is irregular. Polars' own batched reader maps the entire file, so the text is passed to it in chunks instead.
"""

import csv
import io
import zlib
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from gzip import BadGzipFile
from itertools import islice
from typing import NoReturn, TextIO

import numpy as np
import polars as pl

from knn_native._columns.names import match_names, normalize_name
from knn_native._types import Integers
from knn_native._utils.text import format_count
from knn_native._validation.limits import MAX_TABLE_COLUMNS
from knn_native.cli.batch import Batch
from knn_native.cli.layout import (
    HEAD_LINES,
    WHITESPACE,
    Layout,
    Record,
    align_cells,
    count_filled_cells,
    infer_layout,
    is_number,
    parse_records,
    parse_tabbed_records,
)
from knn_native.cli.notices import add_notice, format_list
from knn_native.cli.parquet import ParquetFile
from knn_native.cli.source import Source

BATCH_CHARACTERS = 1 << 22
MIN_HEAD_LINES = 8
HEAD_CHARACTERS = 1 << 18
MAX_CELL_CHARACTERS = 1 << 24
MAX_CONTINUATION_LINES = 100_000  # appended to a chunk that ends inside a quoted cell


def _find_filled_rows(batch: Batch) -> Integers:
    """Return the indices of the non-blank rows. In a one-column file, a quoted "" is a missing value, not blank."""
    all_rows = np.arange(len(batch.lines))
    candidates = all_rows
    for column in reversed(batch.columns):
        cells = column if len(candidates) == len(column) else column[candidates]
        if isinstance(cells, np.ndarray):
            is_blank = np.array([cell is None or (type(cell) is str and not cell.strip()) for cell in cells], bool)
        else:
            is_whitespace = cells.str.strip_chars() == ""
            if len(batch.columns) == 1:
                is_whitespace &= cells != ""
            is_blank = is_whitespace.fill_null(True).to_numpy()
        candidates = candidates[is_blank]
        if not len(candidates):
            break
    return np.delete(all_rows, candidates)


def _check_column_count(column_count: int) -> None:
    if column_count > MAX_TABLE_COLUMNS:
        raise ValueError(f"there are {column_count:,} columns, and the limit is {MAX_TABLE_COLUMNS:,}")


def _read_chunks(file: TextIO) -> Iterator[str]:
    """Yield chunks of complete lines that do not end inside a quoted cell."""
    while text := file.read(BATCH_CHARACTERS) + file.readline():
        quote_count = text.count('"')
        parts = [text]
        while quote_count % 2 and len(parts) < MAX_CONTINUATION_LINES and (line := file.readline()):
            quote_count += line.count('"')
            parts.append(line)
        yield "".join(parts)


def _count_lone_carriage_returns(text: str) -> int:
    return text.count("\r") - text.count("\r\n") if "\r" in text else 0


class Table:
    def __init__(
        self,
        path: str,
        options: Namespace,
        expected_names: Collection[str],
        stack: ExitStack,
        decimal_mark: str | None = None,
    ) -> None:
        """`expected_names` locate the header. `decimal_mark` is that of the model's training file."""
        self.source = Source(path, options.encoding, stack)
        self.path = self.source.name
        self.is_typed = self.source.kind in ("parquet", "workbook")  # numbers are stored as numbers, not as text
        self.line_title = "row" if self.is_typed else "line"
        self.read_fraction = 0.0
        self._keeps_every_row = options.command in ("predict", "explain")
        self._uncached_formulas: list[str] = []
        csv.field_size_limit(MAX_CELL_CHARACTERS)
        with self._translate_errors():
            self.layout = self._read_layout(options, expected_names, decimal_mark)
            _check_column_count(len(self.layout.header))
        if self._uncached_formulas:
            add_notice(f"{self.path}: read as missing{self.describe_empty_cells()}.")
        for notice in self.layout.notices:
            add_notice(f"{self.path}: {notice}.")
        self.separator = self.layout.separator
        self.names = [name.strip() for name in self.layout.header]
        self._indices_by_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._indices_by_name.setdefault(normalize_name(name), []).append(index)
        numeric_names = list(filter(is_number, self.names))
        is_header_inferred = options.skip_rows is None and self.layout.header_line > 0
        are_column_indices = numeric_names == list(map(str, range(len(numeric_names))))
        is_header_numeric = 3 * len(numeric_names) > len(self.names) and not are_column_indices
        self._header_may_be_data = is_header_inferred and is_header_numeric

    def _read_layout(self, options: Namespace, expected_names: Collection[str], decimal_mark: str | None) -> Layout:
        if self.source.kind == "parquet":
            self._parquet = ParquetFile(self.source.file)
            return Layout(",", self._parquet.names, header_line=0, skipped_line_count=0, notices=[], first_rows=[])
        if self.source.kind == "workbook":
            from knn_native.cli.workbook import Workbook

            header_names = () if options.no_header else expected_names
            self._workbook = Workbook(self.source.file, self.path, header_names, options.sheet)
            self._uncached_formulas = self._workbook.uncached_formulas
            head_lines = self._workbook.format_head(options.skip_rows or 0)
        else:
            head_lines = self._read_head(options.skip_rows or 0)
        return infer_layout(
            head_lines,
            expected_names,
            separator="," if self.source.kind == "workbook" else options.sep,
            skip_rows=options.skip_rows,
            has_header=not options.no_header,
            decimal_mark=options.decimal or decimal_mark,
            keeps_every_row=self._keeps_every_row,
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert decoding and parsing errors to a ValueError that names the file."""
        encoding = self.source.encoding
        try:
            yield
        except UnicodeError:
            raise ValueError(f"{self.path} is not {encoding} text; pass --encoding, such as cp1252 or utf-16") from None
        except LookupError:
            raise ValueError(f"--encoding {encoding} is not a text encoding") from None
        except (pl.exceptions.PolarsError, BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{self.path} cannot be read as a table: {str(error).splitlines()[0]}") from None
        except ValueError as error:
            punctuation = "," if str(error).startswith("line") else ":"
            raise ValueError(f"{self.path}{punctuation} {error}") from None

    def _read_head(self, skip_rows: int) -> list[str]:
        lines: list[str] = []
        character_count = 0
        with self.source.open_text() as file:
            for line in islice(file, skip_rows, skip_rows + HEAD_LINES):
                lines.append(line if lines else line.removeprefix("\ufeff"))
                if len(line) > MAX_TABLE_COLUMNS and '"' not in line:
                    _check_column_count(1 + max(map(line.count, ",;\t|")))
                character_count += len(line)
                if character_count > HEAD_CHARACTERS and len(lines) >= MIN_HEAD_LINES:
                    break
        if lines and "\0" in lines[0]:
            raise UnicodeError
        return lines

    def describe_empty_cells(self) -> str:
        """Return a clause that lists the formulas with no stored value, or "" if there are none."""
        if not self._uncached_formulas:
            return ""
        count = format_count(len(self._uncached_formulas), "formula")
        cells = format_list(self._uncached_formulas, max_items=4)
        return (
            f" ({count} with no stored value: {cells}; save the workbook from a spreadsheet program to calculate them)"
        )

    def find_column(self, name: str, training_names: tuple[str, ...] = ()) -> int:
        """Return the index of the column `name`. A column that matches another of `training_names` is never used."""
        candidates = self._indices_by_name.get(normalize_name(name), [])
        indices = [index for index in candidates if self.names[index] == name]
        if not indices:
            matches = match_names([self.names[index] for index in candidates], training_names or [name])
            indices = [index for index in candidates if self.names[index] in matches.get(name, [])]
        if self._header_may_be_data:
            occurs_in_data = indices and any(row[indices[0]].strip() == name for row in self.layout.first_rows)
            if not indices or is_number(name) or occurs_in_data:
                line = self.layout.header_line
                raise ValueError(
                    f"{self.path}: line {line} looks like data, not column names. Pass --no-header to name the "
                    f"columns 1 to {len(self.names)}, or --skip-rows {line - 1} if it is the header"
                )
        if len(indices) > 1:
            raise ValueError(
                f"{self.path}: columns {indices[0] + 1} and {indices[1] + 1} are both called {name!r}; rename one"
            )
        if not indices:
            listed_names = ", ".join(self.names[:40])[:600]
            if len(self.names) > 40:
                listed_names += ", ..."
            raise ValueError(
                f"{self.path} has no column {name!r}. Its columns are: {listed_names} (if those are misparsed, see "
                "--sep and --skip-rows)"
            )
        return indices[0]

    def raise_cell_error(self, line: int, column_index: int, problem: str) -> NoReturn:
        raise ValueError(f"{self.path}, {self.line_title} {line}, column {self.names[column_index]!r}: {problem}")

    def _parse_with_polars(self, text: str, line_offset: int) -> Batch | None:
        """Return None unless each line of `text` is one row with one cell for each column."""
        separator = self.separator
        column_count = len(self.names)
        text = text.rstrip("\r\n") if column_count > 1 else text.removesuffix("\n").removesuffix("\r")
        line_count = text.count("\n") + 1
        has_quotes = '"' in text
        if separator == WHITESPACE or _count_lone_carriage_returns(text) or (has_quotes and f'{separator} "' in text):
            return None
        header = separator.join(map(str, range(column_count)))  # Polars takes the width from the first line
        try:
            columns = pl.read_csv(f"{header}\n{text}\n".encode(), separator=separator, infer_schema=False).get_columns()
        except pl.exceptions.PolarsError:
            return None
        separator_count = text.count(separator)
        if has_quotes:
            separator_count -= sum(int(column.str.count_matches(separator, literal=True).sum()) for column in columns)
        if len(columns[0]) != line_count or separator_count != line_count * (column_count - 1):
            return None
        return Batch(columns, np.arange(line_offset + 1, line_offset + 1 + line_count))

    def _parse_with_csv(self, text: str, line_offset: int) -> Batch:
        header = self.layout.header
        records: Iterable[Record] | None = None
        if self.separator == "\t" and '"' in text:
            records = parse_tabbed_records(text, len(header), line_offset)
        if not records:
            stream = io.StringIO(text, newline="")
            is_padded = f'{self.separator} "' in text
            records = parse_records(stream, self.separator, line_offset, is_padded=is_padded, is_strict=True)
        rows: list[list[str | None]] = []
        lines = []
        for line, _, cells in records:
            if not count_filled_cells(cells):
                if len(cells) > 1 or len(header) == 1:  # a line with no separator is not a row of a wider table
                    rows.append([""] if cells == [""] else [None] * len(header))
                    lines.append(line)
                continue
            if (row := align_cells(cells, header, self.separator)) is None:
                raise ValueError(
                    f"line {line}: the table has {len(header)} columns, and this line {len(cells)}. "
                    "Correct or remove the line, or see --sep and --skip-rows"
                )
            rows.append([cell or None for cell in row])
            lines.append(line)
        columns = zip(*rows, strict=True) if rows else [()] * len(header)
        return Batch([pl.Series(column, dtype=pl.String) for column in columns], np.array(lines, np.int64))

    def _read_text_batches(self) -> Iterator[Batch]:
        with self.source.open_text() as file:
            line_offset = sum(1 for _ in islice(iter(file.readline, ""), self.layout.skipped_line_count))
            for chunk in _read_chunks(file):
                text = chunk if line_offset else chunk.removeprefix("\ufeff")
                self.read_fraction = self.source.get_read_fraction()
                yield self._parse_with_polars(text, line_offset) or self._parse_with_csv(text, line_offset)
                line_offset += text.count("\n") + _count_lone_carriage_returns(text)

    def _drop_blank_rows(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Drop blank rows. If every row needs a prediction, drop only the trailing ones."""
        trailing_batches: list[Batch] = []
        for batch in batches:
            filled_rows = _find_filled_rows(batch)
            if not self._keeps_every_row:
                yield batch if len(filled_rows) == len(batch.lines) else batch.take(filled_rows)
                continue
            end = int(filled_rows[-1]) + 1 if len(filled_rows) else 0
            if end:
                yield from trailing_batches
                trailing_batches = []
                yield batch.take(slice(end))
            trailing_batches.append(batch.take(slice(end, None)))
        if len(self.names) > 1 and (count := sum(len(batch.lines) for batch in trailing_batches)):
            add_notice(f"{self.path}: the table ends before its last {format_count(count, 'row')} of empty cells.")

    def read_batches(self) -> Iterator[Batch]:
        """Yield the non-empty batches. A Parquet row is kept even if all its cells are null."""
        with self._translate_errors():
            if self.source.kind == "parquet":
                for batch in self._parquet.read_batches():
                    self.read_fraction = int(batch.lines[-1]) / self._parquet.row_count
                    yield batch
                return
            if self.source.kind == "workbook":
                batches = iter([self._workbook.read_rows(self.layout.skipped_line_count, len(self.names))])
            else:
                batches = self._read_text_batches()
            yield from (batch for batch in self._drop_blank_rows(batches) if len(batch.lines))

    def read_all_rows(self) -> Batch:
        batches = list(self.read_batches())
        if not batches:
            raise ValueError(f"{self.path} has no rows of data{self.describe_empty_cells()}")
        if len(batches) == 1:
            return batches[0]
        columns = [pl.concat(chunks) for chunks in zip(*(batch.columns for batch in batches), strict=True)]
        return Batch(columns, np.concatenate([batch.lines for batch in batches]))
