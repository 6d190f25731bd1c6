"""Row ids, and the lookup from an id to its row index."""

from collections import Counter
from collections.abc import Iterator, Set

import numpy as np

from knn_native._columns.column import Column
from knn_native._columns.objects import INTEGER, OBJECT, make_object_array
from knn_native._columns.tables import is_scalar
from knn_native._metadata.key_column import KeyColumn
from knn_native._metadata.values import KIND_NAMES, read_values, to_array
from knn_native._search.keys import MIN_KEY, Keys
from knn_native._search.removed import RemovedRows
from knn_native._types import Array, ArrayLike, Integers
from knn_native._utils.append_buffer import AppendBuffer


def read_ids(source: ArrayLike, row_count: int | None = None) -> Array:
    """Return distinct integers or texts. Without `row_count`, the source may be a single id, a set or an iterator."""
    if row_count is None:
        if isinstance(source, Set | Iterator):
            source = list(source)
        elif is_scalar(source):
            source = [source]
    column = read_values(source, "ids", row_count, are_distinct=True)
    ids = to_array(column)
    if len(ids) and column.kind not in ("integer", "object"):
        if column.kind == "boolean":
            raise TypeError("ids must be integers or text, not booleans; to apply a mask, pass model.ids_[mask]")
        raise TypeError(f"ids must be integers or text, not {KIND_NAMES[column.kind]}")
    if column.kind == "integer" and np.count_nonzero(ids == -1):
        raise ValueError("-1 cannot be an id, since results use it as padding for a missing neighbour")
    if len(ids) > 1 and not np.diff(np.sort(_hash_ids(ids))).all():
        repeated, count = Counter(ids.tolist()).most_common(1)[0]
        if count > 1:
            raise ValueError(f"the id {repeated!r} is given {count} times; ids must be unique")
    return ids


def _hash_ids(ids: Array) -> Integers:
    return np.fromiter(map(hash, ids), np.int64, len(ids)) if ids.dtype.kind == "O" else ids


def _to_column(ids: Array) -> Column:
    if ids.dtype.kind == "O":
        return Column(OBJECT, np.arange(len(ids), dtype=np.int64), dictionary=ids.tolist())
    return Column(INTEGER, ids)


class Ids:
    """The id of every row in the index, including removed rows. A replaced id has exactly one active row."""

    def __init__(
        self, column: KeyColumn | None, next_id: int, are_explicit: bool, are_generated: bool, are_indices: bool = False
    ) -> None:
        """If each id equals its row index, `column` may be None. `next_id` exceeds every integer id used so far.

        `are_explicit` is true once the user has passed any id, and `are_generated` if the first rows had none.
        """
        self.column = column
        self.next_id = next_id
        self.are_explicit = are_explicit
        self.are_generated = are_generated
        self.are_indices = are_indices

    @classmethod
    def generate(cls, row_count: int, column: KeyColumn | None = None) -> "Ids":
        return cls(column, next_id=row_count, are_explicit=False, are_generated=True, are_indices=True)

    @classmethod
    def create(cls, ids: Array, next_id: int = 0, are_explicit: bool = True, are_generated: bool = False) -> "Ids":
        return cls.from_column(KeyColumn.from_column(_to_column(ids), "ids"), next_id, are_explicit, are_generated)

    @classmethod
    def from_column(cls, column: KeyColumn, next_id: int, are_explicit: bool, are_generated: bool) -> "Ids":
        if column.texts:
            return cls(column, next_id=0, are_explicit=True, are_generated=False)
        return cls(column, max(next_id, int(column.keys.array.max()) + 1), are_explicit, are_generated)

    @property
    def row_count(self) -> int:
        return self.next_id if self.are_indices else len(self.get_column().keys.array)

    def get_column(self) -> KeyColumn:
        """Ids that equal their indices are stored on first use. Threads that race compute equal values."""
        if self.column is None:
            indices = np.arange(self.next_id, dtype=np.int64)
            self.column = KeyColumn(INTEGER, indices.dtype, Keys(AppendBuffer(indices), (indices, indices)))
        return self.column

    def get_ids(self, indices: Integers) -> Array:
        """Return the ids at `indices`. The padding index -1 maps to -1, or to None for text ids."""
        if self.are_indices:
            return indices
        column = self.get_column()
        keys: Integers = column.keys.array[indices]
        keys[indices < 0] = MIN_KEY if column.texts else -1
        if column.texts:
            return make_object_array(column.texts.decode(keys.ravel())).reshape(keys.shape)
        return keys

    def take(self, indices: Integers) -> "Ids":
        next_id = self.next_id if self.are_generated else 0  # otherwise it would only reveal a removed id
        if self.are_indices:
            return Ids.create(indices.copy(), next_id, self.are_explicit, self.are_generated)
        return Ids.from_column(self.get_column().take(indices), next_id, self.are_explicit, self.are_generated)

    def _check_kind(self, ids: Array) -> None:
        has_text = self.column is not None and self.column.texts is not None
        if (ids.dtype.kind == "O") != has_text:
            input_kind, model_kind = ("integers", "text") if has_text else ("text", "integers")
            raise TypeError(f"ids has {input_kind}, and the model's ids are {model_kind}")

    def find_indices(self, ids: Array, removed: RemovedRows | None) -> Integers:
        """Return the index of the active row with each of the distinct `ids`, or -1."""
        self._check_kind(ids)
        keys = ids
        if self.are_indices:
            rows = row_keys = ids[(ids >= 0) & (ids < self.next_id)]
        else:
            column = self.get_column()
            if column.texts:
                lower_keys, upper_keys = column.texts.find_key_bounds(ids.tolist())
                keys = np.where(lower_keys == upper_keys, upper_keys, -1)
            rows = column.keys.find_rows(keys)
            row_keys = column.keys.array[rows]
        if removed is not None:
            is_active = removed.are_active(rows)
            rows, row_keys = rows[is_active], row_keys[is_active]
        index_by_key = dict(zip(row_keys.tolist(), rows.tolist(), strict=True))
        return np.array([index_by_key.get(key, -1) for key in keys.tolist()], np.int64)

    def with_appended(self, ids: Array | None, row_count: int) -> "Ids":
        """Append `row_count` ids. If `ids` is None, generate consecutive integers from `next_id`."""
        are_explicit = self.are_explicit or ids is not None
        are_indices = self.are_indices and ids is None
        start = self.next_id
        if ids is None:
            if not self.are_generated or start + row_count > 2**63:
                raise ValueError(
                    "new rows need ids, since the model was fitted with ids or next_id exceeds the int64 range"
                )
            if self.column is None:
                return Ids.generate(start + row_count)
            ids = np.arange(row_count, dtype=np.int64) + start
        self._check_kind(ids)
        column = self.get_column().append(_to_column(ids), "ids")
        next_id = 0 if column.texts else max(start, int(ids.max()) + 1)
        return Ids(column, next_id, are_explicit, self.are_generated, are_indices)
