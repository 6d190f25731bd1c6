"""Reads the target column of a training or test file, and infers regression or classification."""

from argparse import Namespace

import numpy as np

from knn_native._columns.categories import is_free_text, normalize_category, to_categories
from knn_native._columns.column import Column
from knn_native._columns.inference import infer_column
from knn_native._columns.missing import BLANK_ONLY, infer_missing_words
from knn_native._columns.objects import MAX_EXACT_INTEGER, NUMBER
from knn_native._columns.roles import mask_sentinels
from knn_native._types import Array, Integers
from knn_native.cli.batch import Batch, format_column
from knn_native.cli.notices import add_notice
from knn_native.cli.reader import NamedColumns, Reader
from knn_native.cli.totals import check_total_targets

MAX_INFERRED_CLASSES = 10


class Target:
    def __init__(self, reader: Reader, batch: Batch, index: int, options: Namespace, is_categorical: bool) -> None:
        self.name = reader.table.names[index]
        self._is_log_target = options.log_target
        self._missing_words = BLANK_ONLY
        requested_task = options.task or ("regression" if options.log_target else None)
        numbers = self._infer_numbers(reader, batch, index, requested_task == "regression", is_categorical)
        inferred_task, reason = ("classification", "is text") if numbers is None else _infer_task(numbers)
        self.task = requested_task or inferred_task
        self.is_regression = self.task == "regression"
        if options.log_target and not self.is_regression:
            raise ValueError("--log-target requires --task regression")
        if numbers is not None and (self.is_regression or _are_plain_integers(numbers, batch, index)):
            self.column = numbers
        else:
            self.column = self._infer_labels(reader, batch, index, is_categorical)
            if not requested_task and numbers is None and is_free_text(self.column):
                count = len(self.column.dictionary)
                raise ValueError(f"the target {self.name!r} is text with {count:,} values; to classify it, pass --task")
        reader.count_spreadsheet_errors(batch, index, self.column)
        if not requested_task:
            add_notice(f"Task: {self.task}, because {self.name} {reason} (--task overrides this).")

    def _infer_numbers(
        self, reader: Reader, batch: Batch, index: int, is_regression: bool, is_categorical: bool
    ) -> Column | None:
        column = None
        if not is_categorical:
            with reader.locate_errors(batch, index):
                column = infer_column(batch.columns[index], self.name, reader.converter, "number")
        if column is None or column.kind not in ("number", "integer"):
            if not is_regression:
                return None
            column = reader.convert_column(batch, index, NUMBER)
        return mask_sentinels(column, reader.converter)

    def _infer_labels(self, reader: Reader, batch: Batch, index: int, is_categorical: bool) -> Column:
        labels = batch.read_categories(index, reader.converter.markers)
        if not is_categorical:
            self._missing_words = infer_missing_words(labels.dictionary)
            if "NA" in labels.dictionary and "NA" in self._missing_words:
                add_notice(f"NA in {self.name} is read as missing. If it is a class, pass --categorical {self.name!r}.")
            elif "NA" in labels.dictionary:
                add_notice(
                    f"NA is read as a class of {self.name}, like its other codes. If it is missing, pass --missing NA."
                )
            labels = to_categories(labels, reader.converter.markers, self._missing_words)
        if len(set(map(normalize_category, labels.dictionary))) < len(labels.dictionary):
            add_notice(f"Some classes of {self.name} differ only in letter case or a full stop. They are kept apart.")
        return labels

    def convert(self, reader: Reader, batch: Batch) -> Column:
        """Return a test file's targets, converted to the training target's type."""
        index = reader.table.find_column(self.name)
        if self.column.kind == "category":
            return batch.read_categories(index, reader.converter.markers, self._missing_words)
        return reader.convert_column(batch, index, self.column.type)

    def _check_cells(self, table: NamedColumns, batch: Batch, is_invalid: Array, problem: str) -> None:
        if is_invalid.any():
            table.raise_cell_error(batch.lines[is_invalid.argmax()], table.find_column(self.name), problem)

    def select_present(self, reader: Reader, batch: Batch, column: Column) -> tuple[Array, Integers]:
        """Return the targets of the rows that have one, and the indices of those rows."""
        table = reader.table
        rows = np.flatnonzero(~column.find_missing())
        if column.kind != "category":
            check_total_targets(table, batch, column.to_floats())
        if not len(rows):
            raise ValueError(f"{table.path}: the target {self.name!r} has no values{table.describe_empty_cells()}")
        if (row_count := len(batch.lines)) > len(rows):
            add_notice(
                f"{table.path}: skipped {row_count - len(rows):,} of {row_count:,} rows, which have no {self.name}."
            )
        if column.kind == "category":
            return np.array(column.dictionary, object)[column.values[rows]], rows
        numbers = column.to_floats()
        if not self.is_regression:
            self._check_cells(table, batch, numbers % 1 > 0, "a numeric class label must be an integer; see --task")
        elif self._is_log_target and column is self.column:
            self._check_cells(table, batch, numbers <= 0, "--log-target requires targets > 0")
        return numbers[rows].astype(np.float64 if self.is_regression else np.int64, copy=False), rows


def _get_integers(numbers: Column) -> Array | None:
    """Return the values that are present, if all are integers that float64 represents exactly."""
    values = numbers.to_floats()[~numbers.find_missing()]
    return None if (np.floor(values) < values).any() or (np.abs(values) >= MAX_EXACT_INTEGER).any() else values


def _infer_task(numbers: Column) -> tuple[str, str]:
    """Return the task, and the reason for it."""
    integers = _get_integers(numbers)
    if integers is not None:
        count = len(np.unique(integers))
        if count <= MAX_INFERRED_CLASSES and 2 * count <= len(integers):
            return "classification", f"has only {count} distinct integer values"
    return "regression", "is numeric"


def _are_plain_integers(numbers: Column, batch: Batch, index: int) -> bool:
    """Return whether conversion to integers preserves each label's text, unlike 007 or $5."""
    if _get_integers(numbers) is None:
        return False
    texts = format_column(batch.columns[index]).filter(~numbers.find_missing())
    return not texts.str.contains(r"^\s*0\d|[^-+\d\s.,]").any()
