"""Reads a column of vectors, such as embeddings, as the rows of a 2-D array. The element dtype is kept."""

from typing import NoReturn

import numpy as np

from knn_native._columns import frames
from knn_native._columns.objects import is_missing
from knn_native._columns.sources import read_array
from knn_native._types import Array, ArrayLike

_ARROW_LIST_TYPES = ("FixedSizeListType", "ListType", "LargeListType", "ListViewType", "LargeListViewType")
_POLARS_LIST_TYPES = ("Array", "List")


def _is_vector(cell: object) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim > 0)


def find_vector_column(X: ArrayLike) -> ArrayLike | None:
    """Return the column if X is a column of vectors or a frame of only that column, and otherwise None."""
    kind = frames.detect_container(X)
    if kind is None:
        return None
    if frames.is_frame(X):
        columns = frames.list_columns(X) if X.shape[1] == 1 else None
        return find_vector_column(columns[0]) if columns else None
    if kind == "arrow array":
        return X if type(X.type).__name__ in _ARROW_LIST_TYPES else None
    if kind == "polars series":
        return X if type(X.dtype).__name__ in _POLARS_LIST_TYPES else None
    if kind != "pandas series":
        return None
    if hasattr(X.dtype, "pyarrow_dtype"):
        return find_vector_column(X.array.__arrow_array__())
    if not (isinstance(X.dtype, np.dtype) and X.dtype.kind == "O"):
        return None
    for cell in X.to_numpy():
        if _is_vector(cell):
            return X
        if not is_missing(cell):
            break
    return None


def unpack_vectors(X: ArrayLike) -> ArrayLike:
    """Return a column of vectors as a 2-D array or a list of rows, and any other X unchanged.

    The array shares the memory of an Arrow or Polars column of numbers that has one chunk and no null elements.
    """
    column = find_vector_column(X)
    if column is None:
        return X
    kind = frames.detect_container(column)
    if kind == "pandas series":
        return _unpack_objects(column.tolist())
    return _unpack_arrow(column) if kind == "arrow array" else _unpack_polars(column)


def _raise_missing_vector(row_index: int) -> NoReturn:
    raise ValueError(f"X at row {row_index}: the vector is missing (null); fill or drop it")


def _find_common_length(lengths: Array) -> int:
    is_different = lengths != lengths[0]
    if is_different.any():
        row_index = int(is_different.argmax())
        raise ValueError(
            f"X at row {row_index}: the vector has length {lengths[row_index]} and the first has length {lengths[0]}; "
            "all vectors must have the same length"
        )
    return int(lengths[0])


def _unpack_objects(cells: list[ArrayLike]) -> ArrayLike:
    for row_index, cell in enumerate(cells):
        if not _is_vector(cell):
            if is_missing(cell):
                _raise_missing_vector(row_index)
            raise TypeError(f"X at row {row_index}: expected a list or an array, got {type(cell).__name__}")
    _find_common_length(np.array(list(map(len, cells))))
    are_plain_arrays = all(type(cell) is np.ndarray and cell.ndim == 1 for cell in cells)
    return np.array(cells) if are_plain_arrays else cells


def _unpack_arrow(column: ArrayLike) -> ArrayLike:
    if column.null_count:
        _raise_missing_vector(int(read_array(column.is_null()).argmax()))
    chunks = [chunk for chunk in getattr(column, "chunks", [column]) if len(chunk)]
    feature_count = getattr(column.type, "list_size", None)
    if not chunks:
        return [] if feature_count is None else np.empty((0, feature_count))
    if feature_count is None:
        feature_count = _find_common_length(np.concatenate([read_array(chunk.value_lengths()) for chunk in chunks]))
    parts = [read_array(chunk.flatten()) for chunk in chunks]  # `flatten` applies a slice's offset; `values` does not
    values = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return values.reshape(len(column), feature_count)


def _unpack_polars(column: ArrayLike) -> ArrayLike:
    if column.null_count():
        _raise_missing_vector(column.is_null().arg_max())
    is_fixed_size = type(column.dtype).__name__ == "Array"
    if not len(column):
        return np.empty((0, column.dtype.size)) if is_fixed_size else []
    feature_count = column.dtype.size if is_fixed_size else _find_common_length(column.list.len().to_numpy())
    if not feature_count:  # `explode` may turn an empty vector into a null
        return np.empty((len(column), 0))
    values = read_array(column.explode())
    return values.reshape(len(column), feature_count, *values.shape[1:])
