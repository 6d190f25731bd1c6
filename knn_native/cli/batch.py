"""A batch of a file's rows, stored by column."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from knn_native._columns.categories import format_category, to_categories
from knn_native._columns.column import Column
from knn_native._columns.missing import BLANK_ONLY, MissingMarkers
from knn_native._columns.sources import list_values, read_column
from knn_native._types import ArrayLike, Integers

if TYPE_CHECKING:
    import polars as pl


class Batch(NamedTuple):
    columns: list[ArrayLike]  # Polars series, which are text unless from Parquet; or arrays of Python objects
    lines: Integers  # each row's first line number, or its row number in a Parquet file or a workbook

    def take(self, rows: slice | Integers) -> "Batch":
        return Batch([column[rows] for column in self.columns], self.lines[rows])

    def read_categories(
        self, index: int, markers: MissingMarkers, missing_words: frozenset[str] = BLANK_ONLY
    ) -> Column:
        return to_categories(read_column(self.columns[index]), markers, missing_words)


def take_rows(columns: Mapping[str, Column], rows: slice | Integers) -> dict[str, Column]:
    return {name: column.take(rows) for name, column in columns.items()}


def format_cell(cell: object, decimal_mark: str = ".") -> str:
    if cell is None:
        return ""
    return str(cell).replace(".", decimal_mark) if type(cell) is float else str(cell)


def format_column(column: ArrayLike, decimal_mark: str = ".") -> "pl.Series":
    """Return a batch's column as text, with null for an empty cell."""
    import polars as pl

    if isinstance(column, np.ndarray):
        return pl.Series([format_cell(cell, decimal_mark) or None for cell in column.tolist()], dtype=pl.String)
    if type(column.dtype).__name__ in ("Extension", "Duration"):  # Polars cannot cast these to String
        values = list_values(read_column(column))
        return pl.Series([None if value is None else format_category(value) for value in values], dtype=pl.String)
    texts: pl.Series = column.cast(pl.String)
    is_localized = decimal_mark != "." and column.dtype.is_numeric()
    return texts.str.replace(".", decimal_mark, literal=True) if is_localized else texts
