"""Rejects a row of totals, which would otherwise be learned as data."""

import math
import re

import numpy as np

from knn_native._columns.names import normalize_name
from knn_native._types import Floats
from knn_native.cli.batch import Batch
from knn_native.cli.reader import NamedColumns

MIN_SUMMED_ROWS = 10  # with fewer rows, one target may equal the sum of the others by chance
_TOTAL = re.compile(r"(grand )?totals?:?( \(.*\))?")


def _get_outer_rows(batch: Batch) -> list[int]:
    return sorted({0, *range(len(batch.lines))[-3:]})


def check_total_labels(table: NamedColumns, batch: Batch) -> None:
    """Raise if one of the first and last rows is the only one labelled Total."""
    for index, column in enumerate(batch.columns):
        for row in _get_outer_rows(batch):
            cell = column[row]
            if isinstance(cell, str) and _TOTAL.fullmatch(normalize_name(cell)) and (column == cell).sum() == 1:
                table.raise_cell_error(
                    batch.lines[row], index, "this looks like a row of totals, not of data; remove it"
                )


def check_total_targets(table: NamedColumns, batch: Batch, targets: Floats) -> None:
    """Raise if the target of one of the first and last rows is the sum of the others."""
    present_targets = targets[~np.isnan(targets)]
    for row in _get_outer_rows(batch) if len(present_targets) >= MIN_SUMMED_ROWS else ():
        is_sum = math.isclose(2 * targets[row], present_targets.sum(), rel_tol=1e-4)
        if is_sum and np.count_nonzero(3 * np.abs(present_targets) > abs(targets[row])) == 1:
            raise ValueError(
                f"{table.path}, {table.line_title} {batch.lines[row]}: its target is the sum of all the others, "
                "so it looks like a row of totals; remove it"
            )
