"""A model's training set as plain values and arrays, with or without its index. docs/format.md defines the keys."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from knn_native import _native
from knn_native._metrics.space import Space
from knn_native._model.saved_fields import check_rows, check_sparse_arrays
from knn_native._search.costs import IndexConfig
from knn_native._search.index import LocalIndex
from knn_native._search.pairwise import PrecomputedIndex
from knn_native._search.saved_index import describe_layout, deserialize_index, has_slot_order, serialize_index
from knn_native._search.training_set import TrainingSet
from knn_native._sparse import Rows, SparseRows, wrap_rows
from knn_native._validation.limits import MAX_MAGNITUDE
from knn_native._validation.rows import as_training_table, check_values
from knn_native._validation.sparse import from_csr_arrays

_SPHERE_PROBE_COUNT = 2048


def serialize_rows(rows: Rows) -> object:
    if not isinstance(rows, SparseRows):
        return rows
    return {"values": rows.values, "columns": rows.columns, "starts": rows.starts, "n_features": rows.n_features}


def deserialize_rows(saved: Any, is_trusted: bool) -> Rows:
    """Return rows of a valid shape and structure. Their values are not validated."""
    if not isinstance(saved, dict):
        return as_training_table(saved)
    values, columns, starts, feature_count = saved["values"], saved["columns"], saved["starts"], saved["n_features"]
    check_sparse_arrays(values, columns, starts, feature_count)
    rows = SparseRows(values, columns, starts, feature_count)
    has_kernel_dtypes = (values.dtype, columns.dtype, starts.dtype) == (np.float64, np.int32, np.int64)
    if not (has_kernel_dtypes and all(array.flags.aligned for array in (values, columns, starts))):
        rows = from_csr_arrays(values, columns, starts, feature_count)
    if not (is_trusted or _native.kernels.is_canonical(rows)):
        raise ValueError("the model's sparse rows are out of order")
    return as_training_table(rows)


def _describe_layout(kind_name: object, space: Space) -> dict[str, object]:
    """Coordinates on the sphere depend on the platform's sine and cosine, which a checksum of a sample identifies."""
    layout = describe_layout(kind_name)
    if space.is_on_sphere:
        angles = np.arange(2 * _SPHERE_PROBE_COUNT).reshape(-1, 2) / _SPHERE_PROBE_COUNT * [0.75, 3.0]
        layout["sphere"] = zlib.crc32(space.row_transform.apply(angles, False, 1).tobytes())
    return layout


def serialize_training_set(
    training_set: TrainingSet, config: IndexConfig, n_jobs: int | None
) -> tuple[dict[str, object], dict[str, object]]:
    """Return the entries for the rows, and the entries of "index".

    An index that has had writes is built again, so the file has one segment and nothing of a removed row.
    """
    space, index = training_set.space, training_set.index
    if not isinstance(index, LocalIndex):  # precomputed distances, which need no engine
        return {"rows": serialize_rows(training_set.get_rows())}, {"layout": describe_layout(None), "kind": None}
    raw_rows = training_set.get_rows() if space.has_transform else None
    if index.removed or len(index.segments) > 1:
        active_rows = training_set.get_rows() if raw_rows is None else space.transform(raw_rows, False, n_jobs)
        index = LocalIndex.build(config, active_rows, n_jobs)
    engine_rows, saved = serialize_index(index)
    saved = {"layout": _describe_layout(saved["kind"], space), **saved}
    if raw_rows is not None:
        return {"rows": serialize_rows(raw_rows)}, saved | {"rows": serialize_rows(engine_rows)}
    # The engine's rows are the raw rows, so the file has them once.
    row_slots = saved.pop("slots") if has_slot_order(saved["kind"]) else None
    return {"rows": serialize_rows(engine_rows), "row_slots": row_slots}, saved


def get_usable_index(contents: Mapping[str, Any], space: Space) -> Mapping[str, Any] | None:
    """Return the saved index if there is one, and its layout is that of this version and CPU."""
    saved: Mapping[str, Any] | None = contents.get("index")
    if saved is None or saved["layout"] != _describe_layout(saved.get("kind"), space):
        return None
    return saved


def _check_raw_rows(table: Rows, space: Space) -> Rows:
    check_rows(table, space)
    return check_values(table, None, space.max_value, space.allows_nan)


def build_training_set(
    contents: Mapping[str, Any], table: Rows, space: Space, config: IndexConfig, n_jobs: int | None
) -> TrainingSet:
    """Validate `table`, which has the saved rows, and build their index for this CPU."""
    row_slots = contents.get("row_slots")
    if row_slots is not None:
        if row_slots.dtype != np.uint32 or not np.array_equal(np.sort(row_slots), np.arange(len(table))):
            raise ValueError(f"row_slots must be a uint32 permutation of {len(table)} indices")
        table = table[row_slots]
    rows = _check_raw_rows(table, space)
    return TrainingSet.build(space, rows, config, n_jobs, contents["names"], contents["estimator"])


def restore_training_set(
    contents: Mapping[str, Any], table: Rows, space: Space, config: IndexConfig, is_trusted: bool
) -> TrainingSet:
    """Return a training set that references `table` and the saved index, and copies neither."""
    saved, names, owner = contents["index"], contents["names"], contents["estimator"]
    rows = table if is_trusted else _check_raw_rows(table, space)
    if space.is_precomputed:
        return TrainingSet(space, PrecomputedIndex(wrap_rows(rows)), None, names, owner)
    if not space.has_transform:
        saved = {**saved, "slots": contents["row_slots"]} if has_slot_order(saved["kind"]) else saved
        return TrainingSet(space, deserialize_index(saved, rows, config, is_trusted), None, names, owner)
    engine_rows = deserialize_rows(saved["rows"], is_trusted)
    expected_shape = len(rows), space.transform(rows[:1], False, 1).shape[1]
    if engine_rows.shape != expected_shape or isinstance(engine_rows, SparseRows) != isinstance(rows, SparseRows):
        raise ValueError(f"index['rows'] must be stored as rows is, with the shape {expected_shape}")
    if not is_trusted:
        engine_rows = check_values(engine_rows, None, MAX_MAGNITUDE, space.allows_nan)
    index = deserialize_index(saved, engine_rows, config, is_trusted)
    if not is_trusted and isinstance(rows, SparseRows):
        _check_sparse_transform(index.get_rows(), space.transform(rows, False, 1))
    return TrainingSet(space, index, wrap_rows(rows), names, owner)


def _check_sparse_transform(actual: Any, expected: Any) -> None:
    """The inverted index's upper bound holds for the cosine metric only if the rows have unit length."""
    if not all(np.array_equal(getattr(actual, key), getattr(expected, key)) for key in ("starts", "columns", "values")):
        raise ValueError("index['rows'] must equal the transformed rows")
