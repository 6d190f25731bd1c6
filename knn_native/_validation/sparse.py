"""Reads SciPy's sparse matrices and arrays, in any format, without importing SciPy."""

import numpy as np

from knn_native import _native
from knn_native._sparse import SparseRows
from knn_native._types import ArrayLike
from knn_native._validation import limits
from knn_native._validation.arrays import describe_invalid_value, is_out_of_range, raise_cell_error

_FORMATS_THAT_KEEP_ZEROS = ("csr", "csc", "coo", "lil")


def from_csr_arrays(values: ArrayLike, columns: ArrayLike, starts: ArrayLike, n_features: int) -> SparseRows:
    """Wrap CSR arrays, possibly sharing memory. The result must not be read until `is_canonical` accepts it."""
    if n_features > limits.MAX_SPARSE_FEATURES:
        raise ValueError(f"X has {n_features:,} features, and the limit is {limits.MAX_SPARSE_FEATURES:,}")
    if columns.dtype != np.int32:
        columns = columns.clip(-1, n_features)  # keeps an out-of-range index out of range in int32
    return SparseRows(
        np.require(values, np.float64, ["C", "A"]),
        np.require(columns, np.int32, ["C", "A"]),
        starts.astype(np.int64),
        n_features,
    )


def _wrap_csr(csr: ArrayLike) -> SparseRows:
    stored_count = csr.indptr[-1]
    return from_csr_arrays(csr.data[:stored_count], csr.indices[:stored_count], csr.indptr, csr.shape[1])


def read_sparse(X: ArrayLike, is_graph: bool = False) -> SparseRows:
    """Return the rows of `X.toarray()` in sparse form, with unvalidated values. X is not modified.

    In a graph of distances, a stored zero is a neighbour and an absent value is none, so the zeros are kept.
    """
    if len(X.shape) != 2:
        raise ValueError(f"X must have 2 dimensions (rows, features), not the shape {X.shape}. Reshape your data")
    if X.dtype.kind not in "biuf":
        raise ValueError(f"X has the type {X.dtype}. Complex data not supported; its values must be real numbers")
    if is_graph and X.format not in _FORMATS_THAT_KEEP_ZEROS:
        raise TypeError(
            f"a graph of distances in {X.format!r} format is not supported due to its handling of explicit zeros, "
            f"which stand for equal rows; build it as {', '.join(_FORMATS_THAT_KEEP_ZEROS)}"
        )
    csr = X.tocsr()
    rows = _wrap_csr(csr)
    if not _native.kernels.is_canonical(rows):
        # Build a new matrix, because SciPy caches `has_canonical_format` and the flag may be stale.
        csr = type(csr)((csr.data, csr.indices, csr.indptr), csr.shape, copy=True)
        csr.sum_duplicates()
        rows = _wrap_csr(csr)
    if is_graph or np.count_nonzero(rows.values) == len(rows.values):
        return rows
    return rows.select_values(rows.values != 0)


def check_sparse_values(rows: SparseRows, max_value: float, allows_nan: bool = False, first_row: int = 0) -> None:
    if _native.kernels.is_bounded(rows.values[:, None], max_value):
        return
    is_invalid = is_out_of_range(rows.values, max_value, allows_nan)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise_stored_value_error(rows, index, describe_invalid_value(rows.values[index], max_value), first_row)


def raise_stored_value_error(rows: SparseRows, index: int, problem: str, first_row: int) -> None:
    """Raise an error for the stored value at `index`, naming its row and column."""
    raise_cell_error("X", (int(rows.get_row_indices()[index]), int(rows.columns[index])), problem, None, first_row)
