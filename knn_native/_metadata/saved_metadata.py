"""`RowMetadata` as the entries of a saved file, which docs/format.md defines."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from knn_native import _native
from knn_native._columns.column import DATE_DTYPE, DURATION_DTYPE, ColumnType, Kind
from knn_native._metadata.ids import Ids, read_ids
from knn_native._metadata.key_column import UNTYPED, KeyColumn, compute_keys
from knn_native._metadata.row_metadata import RowMetadata, describe_attribute, read_weights
from knn_native._metadata.text_dictionary import KEY_SHIFT, TextDictionary, TextTable
from knn_native._metadata.values import read_values
from knn_native._search.keys import Keys
from knn_native._types import Array, ArrayLike
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._validation.parameters import check_choice

_TYPES: dict[str, tuple[Kind, np.dtype[Any]]] = {
    "integer": ("integer", np.dtype(np.int64)),
    "float64": ("number", np.dtype(np.float64)),
    "float32": ("number", np.dtype(np.float32)),
    "date": ("date", DATE_DTYPE),
    "duration": ("duration", DURATION_DTYPE),
    "text": ("object", np.dtype(np.int64)),
    "empty": ("empty", np.dtype(np.float64)),
}


def _serialize_column(column: KeyColumn, with_index: bool) -> dict[str, object]:
    keys, texts = column.keys, column.texts
    if texts and texts.appended_keys:
        texts, renumbered = texts.rebuild(keys.array)
        keys = keys.with_renumbered(renumbered)
    type_names = {kind: name for name, (kind, _) in _TYPES.items()} | {"number": column.dtype.name}
    return {
        "type": type_names[column.type.kind],
        "is_zoned": column.type.is_zoned,
        "is_ordered": column.is_ordered,
        "has_missing": column.has_missing,
        "keys": keys.array,
        "texts": texts and tuple(texts.table),
        "sorted": keys.get_complete_sort() if with_index else None,
    }


def serialize_metadata(metadata: RowMetadata, with_index: bool) -> dict[str, object]:
    """Requires that no row is removed. `with_index` adds the sorted keys."""
    ids = metadata.ids
    return {
        "metadata": {
            "ids": None if ids.are_indices else _serialize_column(ids.get_column(), with_index),
            "attributes": {name: _serialize_column(column, with_index) for name, column in metadata.attributes.items()},
            "groups": metadata.groups and _serialize_column(metadata.groups, with_index),
            "times": metadata.times and _serialize_column(metadata.times, with_index),
        },
        "next_id": ids.next_id,
        "ids_are_given": ids.are_explicit,
        "ids_are_counted": ids.are_generated,
        "row_weight": metadata.weights and metadata.weights.array,
    }


def _require(is_valid: object, name: str, requirement: str) -> None:
    if not is_valid:
        raise ValueError(f"{name} must have {requirement}")


def _check_vector(array: Any, dtype: type, length: int | None, name: str, key: str) -> None:
    is_valid = isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == 1
    _require(
        is_valid and length in (None, len(array)), name, f"{key} of dtype {np.dtype(dtype)} and length {length or 'n'}"
    )


def _check_texts(table: TextTable, keys: Array, name: str) -> None:
    data, offsets = table
    _require(len(offsets) and offsets[0] == 0 and offsets[-1] == len(data), name, "offsets that span its text")
    _require(_native.kernels.are_texts_ascending(data, offsets), name, "distinct texts in ascending order")
    if data.max(initial=0) > 127:
        str(data.data, "utf-8", "surrogatepass")
        _require((data[offsets[:-1]] >> 6 != 2).all(), name, "offsets at the boundaries of characters")
    is_valid = not len(keys) or (keys.min() > 0 and keys.max() >> KEY_SHIFT <= table.text_count)
    _require(is_valid and not np.bitwise_or.reduce(keys) % (1 << KEY_SHIFT), name, "a text for each key")


def _check_keys(column: KeyColumn, name: str) -> None:
    keys = column.keys.array
    if column.has_missing:
        keys = keys[keys >= column.min_key]
    if column.texts:
        _check_texts(column.texts.table, keys, name)
    elif column.type.kind == "number":
        with np.errstate(over="ignore", invalid="ignore"):
            values = column._replace(keys=Keys.create(keys), has_missing=False).to_column()
        is_valid = (compute_keys(values) == keys).all() and not values.find_missing().any()
        _require(is_valid, name, f"keys of {column.dtype} values")
    elif column.type == UNTYPED:
        _require(not len(keys), name, "only missing values, since it has no type")
    elif column.type.kind != "integer":
        _require(not np.isnat(keys.view(column.dtype)).any(), name, "has_missing set, since it has NaT")


def _check_sort(keys: Array, sorted_keys: Array, order: Array, name: str) -> None:
    """Pairs (key, row index) that strictly ascend and match `keys` make `order` a permutation."""
    _require(order.min() >= 0 and order.max() < len(keys), name, "a sorted order of valid row indices")
    previous, following = sorted_keys[:-1], sorted_keys[1:]
    is_ascending = (previous < following) | ((previous == following) & (order[:-1] < order[1:]))
    _require(is_ascending.all() and (keys.take(order) == sorted_keys).all(), name, "sorted keys that match its keys")


def _deserialize_column(saved: Any, name: str, row_count: int, is_trusted: bool) -> KeyColumn:
    check_choice(saved["type"], f"the type of {name}", tuple(_TYPES))
    kind, dtype = _TYPES[saved["type"]]
    is_zoned = saved["is_zoned"]
    flags = saved["is_ordered"], saved["has_missing"], False if is_zoned is None else is_zoned
    _require(all(type(flag) is bool for flag in flags), name, "booleans for is_ordered, has_missing and is_zoned")
    _check_vector(saved["keys"], np.int64, row_count, name, "keys")
    texts = None
    if kind == "object":
        texts = TextDictionary(TextTable(*saved["texts"]))
        _check_vector(texts.table.data, np.uint8, None, name, "text")
        _check_vector(texts.table.offsets, np.int64, None, name, "offsets")
    keys = Keys.create(saved["keys"])
    if saved["sorted"] is not None:
        sorted_keys, order = saved["sorted"]
        _check_vector(sorted_keys, np.int64, row_count, name, "sorted keys")
        _check_vector(order, np.int64, row_count, name, "a sorted order")
        if not is_trusted:
            _check_sort(keys.array, sorted_keys, order, name)
        keys = Keys(keys.buffer, (sorted_keys, order))
    column_type = ColumnType(kind, is_zoned) if kind == "date" else ColumnType(kind)
    column = KeyColumn(column_type, dtype, keys, texts, saved["is_ordered"], saved["has_missing"])
    if not is_trusted:
        _check_keys(column, name)
    return column


def _deserialize_complete_column(saved: Any, name: str, row_count: int, is_trusted: bool) -> KeyColumn | None:
    if saved is None:
        return None
    column = _deserialize_column(saved, name, row_count, is_trusted)
    _require(not column.has_missing, name, "no missing values")
    return column


def _read_next_id(contents: Mapping[str, Any]) -> int:
    next_id = contents["next_id"]
    if type(next_id) is not int or not 0 <= next_id <= 2**63:
        raise ValueError(f"next_id must be an integer from 0 to 2**63, got {next_id!r}")
    return next_id


def _deserialize_ids(contents: Mapping[str, Any], row_count: int, is_trusted: bool) -> Ids:
    saved = contents["metadata"]["ids"]
    column = _deserialize_complete_column(saved, "ids", row_count, is_trusted)
    if column is None:
        return Ids.generate(row_count)
    _require(column.type.kind in ("integer", "object"), "ids", "integers or text")
    arguments = column, _read_next_id(contents), bool(contents["ids_are_given"]), bool(contents["ids_are_counted"])
    if is_trusted:
        return Ids(*arguments)
    keys = np.sort(column.keys.array) if saved["sorted"] is None else saved["sorted"][0]
    _require((keys[:-1] != keys[1:]).all() and -1 not in keys, "ids", "unique values other than -1")
    return Ids.from_column(*arguments)


def deserialize_metadata(contents: Mapping[str, Any], row_count: int, is_trusted: bool) -> RowMetadata:
    """If the contents are trusted, nothing is checked that would take a pass over the rows."""
    if "metadata" not in contents:
        return _migrate_metadata(contents, row_count)
    saved = contents["metadata"]
    attributes = {
        name: _deserialize_column(column, describe_attribute(name), row_count, is_trusted)
        for name, column in saved["attributes"].items()
    }
    groups, times = (
        _deserialize_complete_column(saved[key], key, row_count, is_trusted) for key in ("groups", "times")
    )
    _require(times is None or times.texts is None, "times", "numbers, dates or durations, not text")
    weights = contents["row_weight"]
    if is_trusted and weights is not None:
        _check_vector(weights, np.float64, row_count, "the model", "row_weight")
        weight_buffer: AppendBuffer | None = AppendBuffer(weights)
    else:
        weight_buffer = read_weights(weights, row_count)
    return RowMetadata(_deserialize_ids(contents, row_count, is_trusted), attributes, groups, times, weight_buffer)


def _migrate_column(values: ArrayLike, name: str, row_count: int, is_zoned: object, is_ordered: bool) -> KeyColumn:
    column = read_values(values, name, row_count)
    column_type = column.type._replace(is_zoned=None if is_zoned is None else bool(is_zoned))
    return KeyColumn.from_column(column._replace(type=column_type, is_ordered=is_ordered), name)


def _migrate_metadata(contents: Mapping[str, Any], row_count: int) -> RowMetadata:
    """Format 2 has each column's values instead of its keys. Format 1 has no such entries."""
    ids = Ids.generate(row_count)
    if contents.get("ids") is not None:
        flags = contents["ids_are_given"], contents["ids_are_counted"]
        ids = Ids.create(read_ids(contents["ids"], row_count), _read_next_id(contents), *flags)
    attributes = {}
    for name, values in contents.get("attributes", {}).items():
        trait = contents["attribute_traits"].get(name)
        check_choice(trait, f"the trait of {describe_attribute(name)}", (None, "zoned", "ordered"))
        attributes[name] = _migrate_column(
            values, describe_attribute(name), row_count, is_zoned=trait == "zoned", is_ordered=trait == "ordered"
        )
    groups, times = (
        None
        if contents.get(key) is None
        else _migrate_column(contents[key], key, row_count, contents.get(f"{key}_are_zoned"), is_ordered=False)
        for key in ("groups", "times")
    )
    return RowMetadata(ids, attributes, groups, times, read_weights(contents.get("row_weight"), row_count))
