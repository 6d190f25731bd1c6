"""Counts the active rows of each category, so that removing a category's last row is detected without a scan."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knn_native._tabular.field import Field
from knn_native._types import Floats, Integers
from knn_native._utils.persistent import PersistentCounter


def _get_codes(cells: Floats, column: int) -> Integers:
    codes = cells[:, column]
    return np.asarray(codes[codes >= 0], np.int64)


class CategoryCounts(NamedTuple):
    counters: dict[int, PersistentCounter]  # by the index of a categorical field

    @classmethod
    def create(cls, fields: Sequence[Field], cells: Floats) -> "CategoryCounts":
        columns = [index for index, field in enumerate(fields) if field.kind == "category"]
        return cls({column: PersistentCounter(np.bincount(_get_codes(cells, column))) for column in columns})

    def with_added(self, cells: Floats, increment: int) -> "CategoryCounts":
        pairs = self.counters.items()
        return CategoryCounts(
            {column: counter.with_added(_get_codes(cells, column), increment) for column, counter in pairs}
        )

    def find_unused_codes(self, cells: Floats) -> dict[int, list[int]]:
        """Return the codes in `cells` whose count is 0, by field index."""
        codes_by_column = {}
        for column, counter in self.counters.items():
            if codes := [code for code in set(_get_codes(cells, column).tolist()) if not counter.get_count(code)]:
                codes_by_column[column] = codes
        return codes_by_column
