"""The `explain` command: prints the neighbours of one query row."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import NoReturn

import numpy as np

from knn_native._columns import tables
from knn_native._columns.names import match_names
from knn_native.cli.batch import Batch, take_rows
from knn_native.cli.models import Model, get_config, get_conventions, get_schema, open_model
from knn_native.cli.notices import add_notice
from knn_native.cli.reader import NamedColumns, Reader


class ArgumentRow:
    """Adapts COL=VALUE arguments to the `NamedColumns` interface, as a table of one row."""

    path = "the command line"
    line_title = "row"
    separator = ","
    is_typed = False

    def __init__(self, cells: dict[str, str]) -> None:
        self.names = list(cells)
        self._cells = cells
        self._indices = {name: index for index, name in enumerate(cells)}

    def find_column(self, name: str, training_names: tuple[str, ...] = ()) -> int:
        return self._indices[name]

    def raise_cell_error(self, line: int, column_index: int, problem: str) -> NoReturn:
        raise ValueError(f"{self.names[column_index]}: {problem}")

    def describe_empty_cells(self) -> str:
        return ""

    def read_batches(self) -> Iterator[Batch]:
        yield Batch([[cell] for cell in self._cells.values()], np.ones(1, np.int64))


def _parse_assignments(model: Model, assignments: list[str]) -> dict[str, str]:
    """Parse COL=VALUE arguments. A column name may contain =, so the longest matching name is used."""
    names = get_schema(model).names
    cells = {}
    for assignment in assignments:
        prefixes = [assignment[:index] for index, character in enumerate(assignment) if character == "="]
        if not prefixes:
            raise ValueError(f"expected COL=VALUE, got {assignment!r}; for a row of a file, add --row N")
        matches = [(keys[-1], name) for name, keys in match_names(prefixes, names).items()]
        if not matches:
            add_notice(f"The model does not use {prefixes[0]!r}.")
            continue
        prefix, name = max(matches)
        if name in cells:
            raise ValueError(f"column {name!r} is given twice")
        cells[name] = assignment[len(prefix) + 1 :]
    if absent_names := [name for name in names if name not in cells]:
        raise ValueError(f"there is no value for {', '.join(absent_names[:20])}; pass an empty value to impute it")
    return cells


def _read_row(model: Model, table: NamedColumns, row_number: int, options: Namespace) -> tables.Table:
    """Return one row. Its entire batch is converted, because other rows may determine the number or date format."""
    schema = get_schema(model)
    reader = Reader(table, options, schema, get_conventions(model).is_typed)
    row_offset = 0
    for batch in table.read_batches():
        row = row_number - row_offset - 1
        if row < len(batch.lines):
            if options.row:
                add_notice(f"Row {row_number:,} is {table.line_title} {batch.lines[row]:,} of {table.path}.")
            columns = take_rows(reader.convert_features(batch), slice(row, row + 1))
            reader.report_columns(schema, columns)
            return tables.Table(columns, 1)
        row_offset += len(batch.lines)
    raise ValueError(f"--row is {row_number:,}, and {table.path} has {row_offset:,} rows")


def run_command(options: Namespace, stack: ExitStack) -> None:
    model = open_model(options.model)
    conventions = get_conventions(model)
    if (config := get_config(model)).predicts_within_radius:
        raise ValueError(f"{options.model} holds a {config.estimator_name}, which has no explain method")
    if options.row is None:
        row = _read_row(model, ArgumentRow(_parse_assignments(model, options.values)), 1, options)
    elif len(options.values) > 1:
        raise ValueError("--row requires one file and no COL=VALUE")
    else:
        from knn_native.cli.table import Table

        table = Table(options.values[0], options, get_schema(model).names, stack, conventions.decimal)
        row = _read_row(model, table, options.row, options)
    explanation = model.explain(row)
    if conventions.line_title and explanation.label_title == "index":
        explanation = replace(explanation, label_title=conventions.line_title)
    print(explanation)
