"""The ids, an attribute, the groups or the times, as one integer key for each row, which the kernels can filter on.

Keys preserve the order of the values. A missing value has the key MIN_KEY.
"""

from typing import Any, NamedTuple

import numpy as np

from knn_native._columns.column import Column, ColumnType
from knn_native._columns.objects import NUMBER, OBJECT, describe_zone_mismatch
from knn_native._metadata.text_dictionary import TextDictionary
from knn_native._metadata.values import KIND_NAMES, parse_text, promote_booleans
from knn_native._search.keys import MAX_KEY, MIN_KEY, Keys, get_max_tail_rows
from knn_native._types import Booleans, Integers

MAX_FLOAT32 = float(np.finfo(np.float32).max)
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least magnitude that rounds to infinity
_MISSING_KEY = np.array([MIN_KEY])
UNTYPED = ColumnType("empty")  # of a column that has had only missing values


def flip_negative_bits(bits: Any) -> Any:
    """Convert the bits of a float, or of an array of them, to keys in the floats' order; or the reverse."""
    return bits ^ (bits >> 63 & MAX_KEY)


def compute_keys(column: Column) -> Integers:
    """`column` has numbers, dates or durations. The key of a missing value is unspecified."""
    if column.kind != "number":
        return column.values.view(np.int64)
    bits = np.add(column.values, 0.0, dtype=np.float64).view(np.int64)  # adding 0 makes -0 equal 0
    return np.asarray(flip_negative_bits(bits))


def _expand_entry_keys(entry_keys: Integers, column: Column) -> Integers:
    return np.concatenate([entry_keys, _MISSING_KEY])[column.values]


def _check_reserved_key(keys: Integers, name: str) -> None:
    if keys.min(initial=0) == MIN_KEY:
        raise ValueError(f"{name} cannot hold both missing values and the integer -2**63")


class KeyColumn(NamedTuple):
    type: ColumnType
    dtype: np.dtype[Any]
    keys: Keys
    texts: TextDictionary | None = None
    is_ordered: bool = False  # the source was an ordered categorical with a custom order
    has_missing: bool = False  # if not, MIN_KEY is the integer -2**63

    @classmethod
    def from_column(cls, column: Column, name: str) -> "KeyColumn":
        """Build from `column`, a result of `read_values`."""
        column = promote_booleans(column)
        is_missing = column.find_missing()
        missing_count = np.count_nonzero(is_missing)
        if missing_count == len(is_missing):
            return cls(UNTYPED, np.dtype(np.float64), Keys.create(np.full(missing_count, MIN_KEY)), has_missing=True)
        texts = None
        if column.kind == "object":
            texts, entry_keys = TextDictionary.create(list(column.dictionary))
            keys = _expand_entry_keys(entry_keys, column)
        else:
            keys = compute_keys(column)
        if missing_count:
            _check_reserved_key(keys[~is_missing], name)
            keys = np.where(is_missing, MIN_KEY, keys)
        return cls(column.type, column.values.dtype, Keys.create(keys), texts, column.is_ordered, bool(missing_count))

    @property
    def min_key(self) -> int:
        """The least key that is not a missing value."""
        return MIN_KEY + self.has_missing

    def to_column(self, indices: Integers | slice = slice(None)) -> Column:
        keys = self.keys.array[indices]
        is_missing = keys < self.min_key
        if self.texts:
            codes = np.where(is_missing, -1, (~is_missing).cumsum() - 1)
            return Column(OBJECT, codes, None, self.texts.decode(keys[~is_missing]), self.is_ordered)
        if self.type.kind in ("number", "empty"):
            floats = np.where(is_missing, np.nan, flip_negative_bits(keys).view(np.float64))
            return Column(NUMBER, floats.astype(self.dtype), is_ordered=self.is_ordered)
        missing_mask = is_missing if self.type.kind == "integer" and is_missing.any() else None
        return Column(self.type, keys.view(self.dtype), missing_mask, is_ordered=self.is_ordered)

    def take(self, indices: Integers | slice) -> "KeyColumn":
        """The result has only the strings of these rows."""
        keys = self.keys.array[indices]
        texts = self.texts
        if texts:
            texts, keys = texts.rebuild(keys)
        has_missing = self.has_missing and bool(keys.min() == MIN_KEY)
        return self._replace(keys=Keys.create(keys), texts=texts, has_missing=has_missing)

    def append(self, column: Column, name: str) -> "KeyColumn":
        """Return a new column with the rows of `column` appended."""
        is_missing = column.find_missing()
        missing_count = np.count_nonzero(is_missing)
        if missing_count == len(is_missing):
            return self._append_keys(np.full(missing_count, MIN_KEY), is_missing, name)
        if self.type == UNTYPED:
            typed = KeyColumn.from_column(column, name)
            return typed._replace(keys=self.keys, has_missing=True)._append_keys(
                typed.keys.array, is_missing if missing_count else None, name
            )
        column = self.make_comparable(column, name)
        if self.dtype == np.float32 and (np.isfinite(column.values) & (np.abs(column.values) > MAX_FLOAT32)).any():
            raise ValueError(f"{name} is float32 in the model, so its magnitude must be at most {MAX_FLOAT32:g}")
        if self.type.kind == "integer" and column.kind == "number":
            return self._convert_to_floats(name).append(column, name)
        extended, keys = self._insert_texts(column) if self.texts else (self, compute_keys(column))
        return extended._append_keys(keys, is_missing if missing_count else None, name)

    def _append_keys(self, keys: Integers, is_missing: Booleans | None, name: str) -> "KeyColumn":
        has_missing = self.has_missing or is_missing is not None
        if has_missing and self.type.kind == "integer":
            _check_reserved_key(keys if is_missing is None else keys[~is_missing], name)
            if not self.has_missing:
                _check_reserved_key(self.keys.array, name)
        keys = keys if is_missing is None else np.where(is_missing, MIN_KEY, keys)
        return KeyColumn(self.type, self.dtype, self.keys.with_appended(keys), self.texts, self.is_ordered, has_missing)

    def _convert_to_floats(self, name: str) -> "KeyColumn":
        with np.errstate(invalid="ignore"):
            if (self.keys.array.astype(np.float64).astype(np.int64) != self.keys.array).any():
                raise ValueError(f"{name} cannot take floats: it holds integers that float64 cannot represent exactly")
        floats = Column(NUMBER, self.to_column().to_floats())
        keys = np.where(floats.find_missing(), MIN_KEY, compute_keys(floats))
        return self._replace(type=NUMBER, dtype=floats.values.dtype, keys=self.keys.with_renumbered(keys))

    def _insert_texts(self, column: Column) -> tuple["KeyColumn", Integers]:
        """Return this column with the strings of `column` in its dictionary, and the keys of the rows of `column`."""
        assert self.texts is not None
        extended = self
        lower_keys, keys = self.texts.find_key_bounds(column.dictionary)
        if new_texts := sorted({column.dictionary[index] for index in (lower_keys != keys).nonzero()[0].tolist()}):
            texts = self.texts.with_inserted(new_texts, get_max_tail_rows(len(self.keys.array)))
            row_keys = self.keys
            if texts is None:
                texts, renumbered = self.texts.rebuild(self.keys.array, new_texts)
                row_keys = row_keys.with_renumbered(renumbered)
            extended = KeyColumn(self.type, self.dtype, row_keys, texts, self.is_ordered, self.has_missing)
            keys = texts.find_key_bounds(column.dictionary)[1]
        return extended, _expand_entry_keys(keys, column)

    def make_comparable(self, column: Column, name: str) -> Column:
        """Convert `column`, which must have a value that is not missing, to this column's type, or raise."""
        column = promote_booleans(column)
        kind = self.type.kind
        if column.kind == "object" and kind in ("date", "duration"):
            column = parse_text(column, name, self.type)
        if column.kind != kind and {column.kind, kind} != {"integer", "number"}:
            raise TypeError(f"{name} has {KIND_NAMES[column.kind]}, and the model's rows have {KIND_NAMES[kind]} there")
        if kind == "date":
            self.check_zone(bool(column.type.is_zoned), name)
        if kind != "number":
            return column
        values = column.to_floats()
        if self.dtype == np.float32:  # round likewise, so that a float64 0.1 equals the stored float32 0.1
            rounded = values.clip(-MAX_FLOAT32, MAX_FLOAT32).astype(np.float32)
            values = np.where(np.abs(values) < _FLOAT32_OVERFLOW, rounded, values)
        return Column(NUMBER, values)

    def check_zone(self, has_zone: bool, name: object) -> None:
        if self.type.is_zoned not in (None, has_zone):
            raise ValueError(f"""{name} {describe_zone_mismatch(has_zone, "the model's dates")}""")
