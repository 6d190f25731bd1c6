"""The kernels' sparse row format, which keeps SciPy an optional dependency.

`Rows` are dense or sparse, and these functions accept both. May import `_native` and `_utils`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from knn_native import _native
from knn_native._types import Array, Floats, Integers, as_aligned
from knn_native._utils import chunks
from knn_native._utils.append_buffer import AppendBuffer


@dataclass(slots=True, eq=False)
class SparseRows:
    """Immutable compressed sparse rows (CSR), with ascending column indices in each row.

    No stored value is zero, except in a graph of precomputed distances. Indexing selects rows, as for an array.
    """

    values: Floats
    columns: Array  # int32
    starts: Integers  # the offset of each row in `values`, followed by len(values)
    n_features: int

    ndim: ClassVar[int] = 2
    itemsize: ClassVar[int] = 8

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.n_features

    def __getitem__(self, selection: slice | Array) -> "SparseRows":
        if isinstance(selection, slice):
            start, stop, step = selection.indices(len(self))
            if step == 1:
                starts = self.starts[start : max(start, stop) + 1]
                value_range = slice(starts[0], starts[-1])
                return SparseRows(
                    self.values[value_range], self.columns[value_range], starts - starts[0], self.n_features
                )
            selection = np.arange(start, stop, step)
        indices = np.ascontiguousarray(selection, np.int64)
        return SparseRows(*_native.kernels.gather_sparse(self, indices), self.n_features)

    def copy(self) -> "SparseRows":
        return SparseRows(self.values.copy(), self.columns.copy(), self.starts.copy(), self.n_features)

    def get_row_indices(self) -> Integers:
        """Return the row index of each stored value."""
        return np.repeat(np.arange(len(self), dtype=np.int64), np.diff(self.starts))

    def select_values(self, is_kept: Array) -> "SparseRows":
        """Return the rows with only the stored values for which `is_kept` is true."""
        starts = np.concatenate([[0], np.cumsum(is_kept, dtype=np.int64)])[self.starts]
        return SparseRows(self.values[is_kept], self.columns[is_kept], starts, self.n_features)


Rows: TypeAlias = Array | SparseRows


def as_dense(rows: Rows) -> Array:
    if not isinstance(rows, SparseRows):
        return rows
    dense = np.zeros(rows.shape)
    dense[rows.get_row_indices(), rows.columns] = rows.values
    return dense


def as_sparse(rows: Rows) -> SparseRows:
    if isinstance(rows, SparseRows):
        return rows
    row_indices, columns = (rows != 0).nonzero()
    starts = np.searchsorted(row_indices, np.arange(len(rows) + 1)).astype(np.int64, copy=False)
    return SparseRows(rows[row_indices, columns].astype(np.float64), columns.astype(np.int32), starts, rows.shape[1])


def join_rows(parts: Sequence[Rows]) -> Rows:
    """Concatenate `parts`. The result is sparse if any part is."""
    if len(parts) == 1:
        return parts[0]
    if not any(isinstance(part, SparseRows) for part in parts):
        return np.concatenate(list(map(as_dense, parts)))
    sparse_parts = list(map(as_sparse, parts))
    return SparseRows(
        np.concatenate([part.values for part in sparse_parts]),
        np.concatenate([part.columns for part in sparse_parts]),
        np.concatenate([[0], *(np.diff(part.starts) for part in sparse_parts)]).cumsum(dtype=np.int64),
        sparse_parts[0].n_features,
    )


def find_used_columns(rows: Rows) -> Array:
    """Return the sorted indices of the columns that have a non-zero value."""
    return np.unique(rows.columns) if isinstance(rows, SparseRows) else np.flatnonzero(rows.any(axis=0))


def take_columns(rows: Rows, columns: Array) -> Rows:
    """Select `columns`, which must be in ascending order."""
    if not isinstance(rows, SparseRows):
        return np.take(rows, columns, axis=1)
    selected = rows.select_values(np.isin(rows.columns, columns))
    return SparseRows(
        selected.values, np.searchsorted(columns, selected.columns).astype(np.int32), selected.starts, len(columns)
    )


def iterate_column_blocks(rows: Rows) -> Iterator[tuple[Array, Array]]:
    """Yield the indices and dense values of the non-zero columns, one chunk at a time."""
    columns = find_used_columns(rows)
    if not len(columns):
        return
    for chunk in chunks.iterate_chunks(len(columns), chunks.compute_chunk_rows(len(rows))):
        yield columns[chunk], as_dense(take_columns(rows, columns[chunk]))


class SparseBuffer:
    """An `AppendBuffer` of sparse rows."""

    def __init__(self, values: AppendBuffer, columns: AppendBuffer, starts: AppendBuffer, n_features: int) -> None:
        self._values = values
        self._columns = columns
        self._starts = starts
        self.array = SparseRows(values.array, columns.array, starts.array, n_features)

    def with_appended(self, rows: SparseRows) -> "SparseBuffer":
        starts = self._starts.with_appended(rows.starts[1:] + len(self.array.values))
        return SparseBuffer(
            self._values.with_appended(rows.values), self._columns.with_appended(rows.columns), starts, rows.n_features
        )


RowBuffer: TypeAlias = AppendBuffer | SparseBuffer


def wrap_rows(rows: Rows) -> RowBuffer:
    """Return a buffer that shares the memory of `rows`, which must never be modified."""
    if not isinstance(rows, SparseRows):
        return AppendBuffer(rows)
    values, columns, starts = map(AppendBuffer, (rows.values, rows.columns, rows.starts))
    return SparseBuffer(values, columns, starts, rows.n_features)


def make_row_buffer(rows: Rows) -> RowBuffer:
    """Return an appendable copy of `rows`."""
    return wrap_rows(rows.copy())


def append_rows(buffer: RowBuffer, rows: Rows) -> RowBuffer:
    if isinstance(buffer, SparseBuffer):
        return buffer.with_appended(as_sparse(rows))
    return buffer.with_appended(as_dense(rows))


def as_aligned_rows(rows: Rows) -> Rows:
    return rows if isinstance(rows, SparseRows) else as_aligned(rows)
