"""Recognises the tables and columns of pandas, Polars and Arrow, without importing those libraries."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Literal, TypeAlias

import numpy as np

from knn_native._sparse import SparseRows
from knn_native._types import Array, ArrayLike

Names: TypeAlias = tuple[str, ...]
Kind: TypeAlias = Literal[
    "pandas frame",
    "pandas series",
    "pandas array",
    "polars frame",
    "polars series",
    "arrow table",
    "arrow array",
    "arrow stream",
    "sparse",
]
_REQUIRED_ATTRIBUTES: dict[Kind, tuple[str, ...]] = {
    "pandas frame": ("iloc", "columns"),  # Dask's frames too
    "pandas series": ("iloc",),
    "pandas array": ("factorize", "isna"),  # an Index too
    "polars frame": ("get_columns",),
    "polars series": ("to_list", "n_chunks"),
    "arrow table": ("column_names", "schema"),
    "arrow array": ("to_pylist", "null_count"),
    "arrow stream": ("__arrow_c_stream__",),
    "sparse": ("tocsr",),
}


@lru_cache(maxsize=64)
def _classify_container_type(container_type: Hashable) -> Kind | None:
    """Inspect the type, because looking up an absent attribute on a frame instance takes microseconds."""
    for kind, attributes in _REQUIRED_ATTRIBUTES.items():
        if all(hasattr(container_type, attribute) for attribute in attributes):
            return kind
    return None


def detect_container(X: ArrayLike) -> Kind | None:
    container_type: type = type(X)
    return _classify_container_type(container_type)


def is_frame(X: ArrayLike) -> bool:
    return detect_container(X) in ("pandas frame", "polars frame", "arrow table")


def get_column_names(X: ArrayLike) -> Names | None:
    """Return the column names of a frame or a list of Series, unless they are only numbers."""
    if type(X) in (list, tuple) and X and detect_container(X[0]) == "pandas series":
        columns = X[0].index
        if not all(detect_container(row) == "pandas series" and row.index.equals(columns) for row in X):
            raise ValueError("the Series in X are labelled differently; make a DataFrame of them, which aligns them")
    elif type(X) is SparseRows:
        return None
    else:
        columns = X.column_names if detect_container(X) == "arrow table" else getattr(X, "columns", None)
    if columns is None:
        return None
    names = columns.tolist() if hasattr(columns, "tolist") else list(columns)
    types = set(map(type, names))
    if types == {str}:
        return tuple(names)
    return tuple(map(str, names)) if any(issubclass(name_type, str) for name_type in types) else None


def list_columns(X: ArrayLike) -> list[ArrayLike] | None:
    """Return a frame's columns, each in its own type."""
    match detect_container(X):
        case "pandas frame":
            return [column for _, column in X.items()]
        case "polars frame":
            return list(X.get_columns())
        case "arrow table":
            return list(X.columns)
    return None


def get_named_columns(X: ArrayLike) -> dict[Hashable, ArrayLike] | None:
    """Return a frame's columns by name."""
    if (columns := list_columns(X)) is None:
        return None
    names = list(X.column_names if detect_container(X) == "arrow table" else X.columns)
    if len(set(names)) < len(names):
        raise ValueError(f"the frame has two columns named {max(names, key=names.count)!r}")
    return dict(zip(names, columns, strict=True))


def get_row_index(X: ArrayLike) -> Array | range | None:
    """Return the row index of a pandas frame or Series."""
    if detect_container(X) not in ("pandas frame", "pandas series"):
        return None
    index = X.index
    return range(index.start, index.stop, index.step) if type(index).__name__ == "RangeIndex" else np.array(index)


def get_labelled_values(values: ArrayLike) -> dict[Hashable, object] | None:
    """Return a pandas Series as a dict, unless it is labelled only with numbers."""
    if detect_container(values) != "pandas series":
        return None
    labels = values.index.tolist()
    return dict(zip(labels, values.tolist(), strict=True)) if any(isinstance(label, str) for label in labels) else None


def load_stream(X: ArrayLike) -> ArrayLike:
    """Return an Arrow stream, such as a DuckDB relation, as a table or a column, and anything else unchanged."""
    if detect_container(X) != "arrow stream":
        return X
    if find_spec("pyarrow"):
        pyarrow = import_module("pyarrow")
        column = pyarrow.chunked_array(X)
        if not pyarrow.types.is_struct(column.type):
            return column
        return pyarrow.table(column.flatten(), names=[field.name for field in column.type])
    if find_spec("polars"):
        series = import_module("polars").Series(X)
        return series.struct.unnest() if type(series.dtype).__name__ == "Struct" else series
    raise TypeError(f"reading a {type(X).__name__} needs PyArrow or Polars: pip install pyarrow")


def is_reordered(values: ArrayLike, labels: Callable[[], Array]) -> bool:
    """Return whether `values` is a pandas Series whose index is a permutation of `labels()`."""
    if detect_container(values) != "pandas series" or type(values.index).__name__ == "RangeIndex":
        return False
    expected_labels = labels()
    return not np.array_equal(values.index, expected_labels) and bool(values.index.isin(expected_labels).all())


def slice_rows(X: ArrayLike, rows: slice) -> ArrayLike:
    return X.iloc[rows] if detect_container(X) in ("pandas frame", "pandas series") else X[rows]
