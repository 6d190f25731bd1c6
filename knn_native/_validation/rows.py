"""Reads X: a table of training rows or queries, or the single row of `predict_one` and `explain`."""

from collections.abc import Mapping

import numpy as np

from knn_native import _native
from knn_native._columns import frames
from knn_native._columns.frames import Names
from knn_native._sparse import Rows, SparseRows
from knn_native._types import ArrayLike
from knn_native._utils.text import escape_text
from knn_native._validation import limits
from knn_native._validation.arrays import as_array, as_numbers
from knn_native._validation.sparse import check_sparse_values, read_sparse


def check_names(names: Names | None, fitted_names: Names | None) -> None:
    """Raise if `names` differ from `fitted_names`. scikit-learn's estimator checks match this wording."""
    if not names or not fitted_names or names == fitted_names:
        return
    message = "The feature names should match those that were passed during fit.\n"
    unseen_names = sorted(set(names) - set(fitted_names))
    missing = sorted(set(fitted_names) - set(names))
    for title, group in (("unseen at fit time", unseen_names), ("seen at fit time, yet now missing", missing)):
        if group:
            message += f"Feature names {title}:\n" + "".join(f"- {escape_text(name)}\n" for name in group[:20])
    if not unseen_names and not missing:
        message += (
            f"Feature names must be in the same order as they were in fit.\nExpected {fitted_names}, got {names}."
        )
    raise ValueError(message)


def check_row_limit(X: ArrayLike, existing_count: int) -> None:
    """Raise if adding X would exceed `MAX_ROWS`. Call it before converting X, which may copy it."""
    shape = getattr(X, "shape", None) or (len(X) if isinstance(X, list | tuple) else 0,)
    if isinstance(shape[0], int) and (total_count := existing_count + shape[0]) > limits.MAX_ROWS:
        raise ValueError(f"X would give the model {total_count:,} samples, and the limit is {limits.MAX_ROWS:,}")


def as_table(X: ArrayLike, first_row: int = 0, is_graph: bool = False) -> Rows:
    """Return a 2-D array or sparse rows with unvalidated values. `is_graph` marks precomputed distances."""
    array = X if type(X) is np.ndarray else _native.kernels.convert_lists(X)
    if array is None:
        if type(X) is SparseRows:
            return X
        if frames.detect_container(X) == "sparse":
            return read_sparse(X, is_graph)
        array = as_array(X, "X", first_row)
    if array.ndim == 2:
        return array
    if array.size and isinstance(array.flat[0], Mapping):
        raise TypeError(
            f"X {'holds dicts' if array.ndim else 'is a dict'}, and this method takes a table: make a data frame, "
            "such as pd.DataFrame([row]) for a dict of one row's values"
        )
    if array.ndim == 0 and array.dtype.kind in "OUS":
        raise TypeError(f"X must be an array, a list of rows or a data frame, not {type(X).__name__}")
    raise ValueError(
        f"X must have 2 dimensions (rows, features), not the shape {array.shape}. "
        "Reshape your data: X.reshape(-1, 1) for one feature, or [X] for one row"
    )


def as_training_table(X: ArrayLike, is_graph: bool = False) -> Rows:
    """Return a table whose shape is valid for `fit`. Its values are not validated."""
    table = as_table(X, 0, is_graph)
    row_count, feature_count = table.shape
    if 0 in table.shape:
        noun = "feature" if row_count else "sample"
        raise ValueError(f"X has 0 {noun}(s) (shape={table.shape}) while a minimum of 1 is required.")
    check_row_limit(table, 0)
    if is_graph and row_count != feature_count:
        raise ValueError(
            f"with metric='precomputed', X must be square, with the distance between each pair of training rows; "
            f"it has the shape {table.shape}"
        )
    if feature_count > limits.MAX_FEATURES and not isinstance(table, SparseRows):
        raise ValueError(f"X has {feature_count:,} features, and the limit is {limits.MAX_FEATURES:,}")
    return table


def check_values(table: Rows, X: ArrayLike, max_value: float, allows_nan: bool = False, first_row: int = 0) -> Rows:
    """Validate the values of `table`, which was converted from X, and return it in the kernels' layout."""
    if not isinstance(table, SparseRows):
        return as_numbers(table, "X", X, max_value, first_row, allows_nan)
    check_sparse_values(table, max_value, allows_nan, first_row)
    return table


def read_rows(
    X: ArrayLike, n_features: int, owner: str, max_value: float, first_row: int = 0, allows_nan: bool = False
) -> Rows:
    """Return validated rows for a fitted model. Errors name the model `owner`, and number rows from `first_row`."""
    if type(X) is list and not X:
        return np.empty((0, n_features))
    table = as_table(X, first_row)
    if table.shape[1] != n_features:
        raise ValueError(f"X has {table.shape[1]} features, but {owner} is expecting {n_features} features as input.")
    return check_values(table, X, max_value, allows_nan, first_row)


def as_sliceable(X: ArrayLike, is_graph: bool = False) -> ArrayLike:
    """Return X in a form that supports `len` and `frames.slice_rows`, so that it can be converted in chunks."""
    is_sliceable = X.ndim == 2 if isinstance(X, np.ndarray) else isinstance(X, list | tuple) or frames.is_frame(X)
    return X if is_sliceable else as_table(X, 0, is_graph)


class _NamedRows(list[ArrayLike]):
    """Rows with column names, for use in error messages."""

    def __init__(self, rows: ArrayLike, columns: Names | None) -> None:
        super().__init__(rows)
        self.columns = columns


def read_single_row(row: ArrayLike, names: Names | None, allows_nan: bool = False) -> ArrayLike:
    """Return `row` as a one-row table. A dict, named tuple or text-labelled Series is matched to `names`."""
    if type(row) is not list and type(row) is not np.ndarray:
        if frames.detect_container(row) == "sparse":
            if row.shape[:-1] not in ((), (1,)):
                raise ValueError(f"expected one row of values, not the shape {row.shape}; `predict` takes tables")
            return row.reshape(1, -1)
        row = _order_by_columns(row, names)
    rows: ArrayLike = row[None] if isinstance(row, np.ndarray) else [row]
    if type(rows) is list and (array := _native.kernels.convert_lists(rows)) is not None:
        return array
    try:
        table = np.asanyarray(rows)
    except ValueError:
        table = np.asarray(rows, dtype=object)
    if table.ndim != 2:
        raise ValueError(f"expected one row of values, not the shape {table.shape[1:]}; `predict` takes tables")
    if type(table) is np.ndarray and table.dtype.kind in "fiub":
        return table
    return as_numbers(as_array(table, "X"), "X", _NamedRows(rows, names), limits.MAX_FLOAT, 0, allows_nan)


def _order_by_columns(row: ArrayLike, names: Names | None) -> ArrayLike:
    if type(row) is dict and tuple(row) == names:
        return list(row.values())
    if isinstance(row, tuple):
        if names and set(getattr(row, "_fields", ())) >= set(names):
            return [getattr(row, name) for name in names]
        return row
    if frames.detect_container(row) == "pandas series" and (not names or tuple(row.index.tolist()) == names):
        return row.to_numpy()
    if names and (values_by_label := frames.get_labelled_values(row)) is not None:
        if len(values_by_label) != len(row):
            raise ValueError("the row has duplicate index labels; each feature name must appear once")
        row = {str(label): value for label, value in values_by_label.items()}
    if not isinstance(row, Mapping):
        return row if isinstance(row, np.ndarray) else np.asarray(row)
    if names is None:
        raise ValueError("the model was fitted without column names, so pass the row as a list, not a dict")
    if len(row) != len(names) or not all(map(row.__contains__, names)):
        check_names(tuple(map(str, row)) or ("",), names)
    return [row[name] for name in names]
