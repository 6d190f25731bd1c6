"""Converts a frame of numbers to one 2-D array, for the estimators that take only numbers."""

import numpy as np

from knn_native._columns.frames import Names, detect_container, is_frame, list_columns
from knn_native._columns.sources import read_array
from knn_native._types import Array, ArrayLike

MAX_LISTED_ROWS = 8  # up to this, Python lists are faster than a conversion to NumPy
SMALL_FRAME_CELLS = 2000  # below this, generic conversion costs less than inspecting the dtypes


def read_small_frame(X: ArrayLike, names: Names | None, max_rows: int) -> Array | list[ArrayLike] | None:
    """Return the unchecked cells of a small frame that has these columns, or else None."""
    if not is_frame(X):
        return None
    row_count, column_count = X.shape
    if row_count > max_rows or (row_count > MAX_LISTED_ROWS and row_count * column_count > SMALL_FRAME_CELLS):
        return None
    kind = detect_container(X)
    if kind == "arrow table" and row_count > MAX_LISTED_ROWS:
        return None
    if names and _list_column_names(X, kind) != names:
        return None
    try:
        if kind == "pandas frame":
            values = _get_pandas_values(X)
        elif row_count > MAX_LISTED_ROWS:
            values = _convert_polars(X, "X")
        elif kind == "polars frame":
            return X.rows() if all(dtype.is_numeric() for dtype in X.dtypes) else None
        else:
            return list(zip(*[column.to_pylist() for column in X.columns], strict=True))
    except (TypeError, ValueError, NotImplementedError, ArithmeticError):  # the general path reports the cause
        return None
    return values.tolist() if values.dtype.kind == "O" else values


def _list_column_names(frame: ArrayLike, kind: str | None) -> Names:
    if kind != "pandas frame":
        return tuple(frame.column_names if kind == "arrow table" else frame.columns)
    labels = frame.columns
    if getattr(labels.dtype, "storage", None) == "pyarrow":  # several times faster than `tolist`
        return tuple(labels.array.__arrow_array__().to_pylist())
    return tuple(map(str, labels.tolist()))


def _get_pandas_values(frame: ArrayLike) -> Array:
    """Raise FloatingPointError if pandas casts a categorical's NaN to an integer, as in an all-integer frame."""
    with np.errstate(invalid="raise"):
        values = np.asarray(frame.values)
    return np.asarray(frame.to_numpy(np.float32)) if values.dtype.kind == "b" else values  # NaN would become True


def convert_frame(frame: ArrayLike, name: str) -> Array:
    """Return `frame` as a 2-D array. `name` identifies it in error messages."""
    kind = detect_container(frame)
    if kind == "polars frame":
        return _convert_polars(frame, name)
    if kind == "pandas frame":
        dtypes = frame.dtypes.tolist()
        kinds = {dtype.kind for dtype in dtypes}
        is_numeric = kinds <= set("biuf")
        if all(isinstance(dtype, np.dtype) for dtype in dtypes):
            is_mixed = is_numeric and "b" in kinds and len(kinds) > 1  # which pandas would make objects
            return np.asarray(frame.to_numpy(np.float64 if is_mixed else None))
        if is_numeric:
            return np.asarray(frame.to_numpy(np.float64, na_value=np.nan))
    columns = list(map(read_array, list_columns(frame) or ()))
    for label, values in zip(frame.columns if kind == "pandas frame" else frame.column_names, columns, strict=True):
        if values.dtype.kind in "mM":
            raise _make_temporal_error(name, label, values.dtype)
    return np.column_stack(columns) if columns else np.empty((len(frame), 0))


def _convert_polars(frame: ArrayLike, name: str) -> Array:
    dtypes = frame.dtypes
    for dtype in dict(zip(map(type, dtypes), dtypes, strict=True)).values():  # one dtype of each class
        if dtype.is_temporal():
            raise _make_temporal_error(name, frame.columns[dtypes.index(dtype)], dtype)
        if type(dtype).__name__ in ("Int128", "UInt128"):  # NumPy has no such type
            frame = frame.cast({dtype: float})
    return np.asarray(frame.to_numpy(order="c"))


def _make_temporal_error(name: str, column: str, dtype: object) -> TypeError:
    """Return the error for a temporal column, which would otherwise be cast to a count of ticks."""
    return TypeError(f"{name}'s column {column!r} is {dtype}; convert it to plain numbers first")
