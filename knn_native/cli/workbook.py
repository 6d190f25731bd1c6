"""Finds the table in a workbook, and reads its cells in their own types."""

import csv
import io
import re
import zipfile
from collections.abc import Collection
from contextlib import suppress
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetVisibleEnum,
)

from knn_native._columns.names import normalize_name
from knn_native._columns.objects import MAX_EXACT_INTEGER
from knn_native.cli.batch import Batch, format_cell
from knn_native.cli.layout import HEAD_LINES
from knn_native.cli.notices import add_notice, format_list

_FORMULA_WITHOUT_VALUE = re.compile(rb"(?:</f>|<f\b[^>]*/>)\s*(?:<v\s*/>|<v></v>)?\s*</c>")
_CELL_REFERENCE = re.compile(rb'\br="([A-Z]+[0-9]+)"')


class Workbook:
    def __init__(self, file: IO[bytes], path: str, expected_names: Collection[str], sheet_name: str | None) -> None:
        try:
            self._book = CalamineWorkbook.from_filelike(file)
            self._sheet = self._choose_sheet(path, expected_names, sheet_name)
        except CalamineError as error:
            raise ValueError(f"the file cannot be read as a workbook ({error}); extract a zip archive first") from None
        self._first_column = self._sheet.start[1] if self._sheet.start else 0
        self._rows = self._sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
        self.uncached_formulas = _find_uncached_formulas(file, self._sheet.name)

    def _load_sheet(self, name: str) -> CalamineSheet:
        try:
            return self._book.get_sheet_by_name(name, load_merged_cells=True)
        except MergedCellsNotSupported:
            return self._book.get_sheet_by_name(name, load_merged_cells=False)

    def _choose_sheet(self, path: str, expected_names: Collection[str], sheet_name: str | None) -> CalamineSheet:
        """Return the first visible sheet whose header has the most `expected_names`."""
        if sheet_name is not None:
            if sheet_name not in self._book.sheet_names:
                raise ValueError(
                    f"there is no sheet {sheet_name!r}. The sheets are: {format_list(self._book.sheet_names)}"
                )
            return self._load_sheet(sheet_name)
        names = [sheet.name for sheet in self._book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        normalized_names = set(map(normalize_name, expected_names))
        best_match: tuple[tuple[int, bool], CalamineSheet] | None = None
        for sheet in filter(lambda sheet: sheet.height, map(self._load_sheet, names)):
            rank = _rank_header(sheet, normalized_names)
            if best_match is None or rank > best_match[0]:
                best_match = rank, sheet
            if rank == (len(normalized_names), True):
                break
        if best_match is None:
            raise ValueError("there are no rows")
        if len(names) > 1:
            add_notice(f"{path} has {len(names)} sheets, and {best_match[1].name!r} is read (--sheet overrides this).")
        return best_match[1]

    def format_head(self, skipped_count: int) -> list[str]:
        """Return the first rows as one line of CSV each, for `infer_layout`."""
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [re.sub("[\r\n]+", " ", format_cell(_read_cell(cell))) for cell in row[self._first_column :]]
            for row in self._rows[skipped_count : skipped_count + HEAD_LINES]
        )
        return [line + "\n" for line in text.getvalue().split("\n")[:-1]]

    def read_rows(self, skipped_count: int, column_count: int) -> Batch:
        """Return the rows below the header, with each merged range filled."""
        self._fill_merged_ranges(skipped_count)
        columns = list(zip(*self._rows[skipped_count:], strict=True))[self._first_column :]
        for column in columns[column_count:]:
            for line, cell in enumerate(column, skipped_count + 1):
                if format_cell(cell).strip():
                    raise ValueError(f"line {line}: the table has {column_count} columns, and this row has more")
        arrays = [np.fromiter(map(_read_cell, column), object, len(column)) for column in columns[:column_count]]
        return Batch(arrays, np.arange(skipped_count + 1, len(self._rows) + 1))

    def _fill_merged_ranges(self, skipped_count: int) -> None:
        """Copy each merged range's value to its cells. A row's only value is a subtitle or footnote, and is skipped."""
        with suppress(CalamineError):  # the format has no merged ranges
            for (top, left), (bottom, right) in self._sheet.merged_cell_ranges:
                if not skipped_count <= top < len(self._rows) or left >= len(self._rows[top]):
                    continue
                value = self._rows[top][left]
                if top < bottom or sum(cell is not None for cell in self._rows[top]) > 1:
                    while len(self._rows) <= min(bottom, top + HEAD_LINES):
                        self._rows.append([None] * len(self._rows[top]))
                    for row in self._rows[top : bottom + 1]:
                        row[left : right + 1] = [value] * len(row[left : right + 1])


def _read_cell(cell: Any) -> Any:
    """Convert an integral float to int, and an error cell to its exported text, such as #DIV/0!."""
    if type(cell) is float:
        return int(cell) if cell.is_integer() and abs(cell) < MAX_EXACT_INTEGER else cell
    return cell.value if type(cell) is CellError else cell


def _rank_header(sheet: CalamineSheet, normalized_names: set[str]) -> tuple[int, bool]:
    """Return the maximum number of names in one row, and whether that row is a header and not a glossary entry."""
    rows = [
        {normalize_name(format_cell(_read_cell(cell))) for cell in row} - {""}
        for row in sheet.to_python(nrows=HEAD_LINES)
    ]
    name_counts = [len(row & normalized_names) for row in rows]
    index = name_counts.index(max(name_counts))
    is_first_wide_row = all(len(row) < len(rows[index]) for row in rows[:index])
    return name_counts[index], is_first_wide_row and index + 1 < len(rows)


def _find_uncached_formulas(file: IO[bytes], sheet_name: str) -> list[str]:
    """Return the cells of an .xlsx sheet whose formulas were never calculated. Calamine reads them as empty."""
    try:
        with zipfile.ZipFile(file) as archive:
            sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).findall(".//{*}sheet")
            attributes = next(sheet.attrib for sheet in sheets if sheet.get("name") == sheet_name)
            relation_id = next(value for key, value in attributes.items() if key.endswith("}id"))
            relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
            target = next(relation.attrib["Target"] for relation in relations if relation.get("Id") == relation_id)
            xml = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    except (zipfile.BadZipFile, KeyError, StopIteration):  # not an .xlsx file
        return []
    references = []
    for match in _FORMULA_WITHOUT_VALUE.finditer(xml) if b"</f>" in xml else ():
        start = xml.rfind(b"<c ", 0, match.start())
        tag = xml[start : xml.find(b">", start)]
        if b't="str"' not in tag and (reference := _CELL_REFERENCE.search(tag)):  # a text result may be empty
            references.append(reference[1].decode())
    return references
