"""An array that can be appended to cheaply while other threads read it."""

from typing import Any

import numpy as np

from knn_native._types import Array, as_aligned
from knn_native._utils.mapped_file import remap_with_capacity


class AppendBuffer:
    """An immutable `array`. Appended versions share its memory, and write only beyond its end.

    If `array` views a mapped file, they share its pages, and only the appended rows take private memory.
    """

    def __init__(self, array: Array, allocation: list[Array] | None = None) -> None:
        self.array = as_aligned(array)
        self._allocation = allocation or []  # the full allocation, popped by the first `with_appended`

    def __reduce__(self) -> tuple[type, tuple[Array]]:
        return AppendBuffer, (self.array,)

    def with_appended(self, rows: Array) -> "AppendBuffer":
        start = len(self.array)
        end = start + len(rows)
        dtype = self.array.dtype if rows.dtype == self.array.dtype else np.result_type(self.array, rows)
        try:
            memory = self._allocation.pop()
        except IndexError:
            memory = self.array[:0]
        if len(memory) < end or memory.dtype != dtype:
            memory = self._grow(end, dtype)
        memory[start:end] = rows
        return AppendBuffer(memory[:end], [memory])

    def _grow(self, min_rows: int, dtype: np.dtype[Any]) -> Array:
        """Return a writable array of at least `min_rows` rows that starts with `array`."""
        capacity = min_rows + min_rows // 4
        memory = remap_with_capacity(self.array, min_rows, capacity) if dtype == self.array.dtype else None
        if memory is None:
            memory = np.empty((capacity, *self.array.shape[1:]), dtype)
            memory[: len(self.array)] = self.array
        return memory
