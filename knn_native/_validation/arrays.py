"""Converts array-likes to NumPy arrays and checks their values. Errors name the row and column."""

import math
import numbers
from contextlib import suppress
from typing import NoReturn

import numpy as np

from knn_native import _native
from knn_native._columns import frames
from knn_native._columns.matrices import convert_frame
from knn_native._columns.objects import is_missing
from knn_native._columns.sources import read_array
from knn_native._types import Array, ArrayLike

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)


def raise_cell_error(
    name: str,
    index: tuple[int, ...],
    problem: str,
    source: ArrayLike = None,
    first_row: int = 0,
    error: type[Exception] = ValueError,
) -> NoReturn:
    """Raise an error for the cell at `index` of the argument `name`. A frame as `source` supplies column names."""
    location = f"row {first_row + index[0]}" if index else "its only value"
    if len(index) > 1:
        names = frames.get_column_names(source)
        location += f", column {index[1]}" + (f" ({names[index[1]]!r})" if names else "")
    raise error(f"{name} at {location}: {problem}") from None


def find_first_true(mask: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(mask), mask.shape)))


def as_array(source: ArrayLike, name: str, first_row: int = 0) -> Array:
    """Convert `source` losslessly to an array of any dtype."""
    if isinstance(source, np.ndarray):
        mask = getattr(source, "mask", None)
        if mask is not None and mask.any():
            raise_cell_error(name, find_first_true(mask), "the value is masked; fill or drop it", None, first_row)
        return np.asarray(source)
    if frames.detect_container(source) == "sparse":
        raise TypeError(f"{name} is sparse, but only X may be sparse: pass {name}.toarray()")
    source = frames.load_stream(source)
    if frames.is_frame(source):
        return convert_frame(source, name)
    try:
        return read_array(source)
    except ValueError:
        lengths = [len(row) if hasattr(row, "__len__") else 1 for row in source]
        for row, length in enumerate(lengths):
            if length != lengths[0]:
                problem = f"the row has {length} values and the first has {lengths[0]}; rows must be equally long"
                raise_cell_error(name, (row, min(length, lengths[0])), problem, None, first_row)
        return np.asarray(source, dtype=object)


def _convert_objects(array: Array, name: str, source: ArrayLike, first_row: int) -> Array:
    if array.dtype.kind == "c":
        raise_cell_error(
            name,
            find_first_true(array.imag != 0) if array.size else (),
            "Complex data not supported",
            source,
            first_row,
        )
    if array.dtype.kind in "mMV":
        raise TypeError(f"{name} has the type {array.dtype}; convert it to plain numbers first")
    cells = np.asarray(source, dtype=object) if isinstance(source, list | tuple) else array.astype(object, copy=False)
    if all(
        issubclass(cell_type, float | int | np.floating | np.integer | np.bool_)
        for cell_type in set(map(type, cells.flat))
    ):
        with suppress(OverflowError):
            return cells.astype(np.float64)
    values = np.empty(cells.shape)
    for index, cell in np.ndenumerate(cells):
        if isinstance(cell, str | bytes):
            raise_cell_error(
                name, index, f"could not convert string to float: {cell!r}; encode text as numbers", source, first_row
            )
        if isinstance(cell, numbers.Complex) and not isinstance(cell, numbers.Real):
            raise_cell_error(name, index, "Complex data not supported", source, first_row)
        try:
            values[index] = math.nan if is_missing(cell) else float(cell)
        except OverflowError:
            values[index] = math.inf
        except TypeError as error:
            raise_cell_error(name, index, str(error), source, first_row, TypeError)
    return values


def is_out_of_range(values: Array, max_value: float, allows_nan: bool) -> Array:
    magnitudes = np.abs(values, dtype=np.float64)
    return np.asarray(magnitudes > max_value if allows_nan else ~(magnitudes <= max_value))


def describe_invalid_value(value: float, max_value: float) -> str:
    if math.isnan(value):
        return "the value is missing (NaN); fill or drop it"
    if math.isinf(value):
        return "the value is infinity; replace or drop it"
    return f"{value:g} is beyond the limit of {max_value:g} in magnitude; rescale the column"


def as_numbers(
    array: Array, name: str, source: ArrayLike, max_value: float, first_row: int = 0, allows_nan: bool = False
) -> Array:
    """Return a C-ordered array within ±`max_value`: float32 if that represents the dtype exactly, else float64."""
    dtype = array.dtype
    if dtype is not _FLOAT64 and dtype is not _FLOAT32:
        if dtype.kind not in "biuf":
            array = _convert_objects(array, name, source, first_row)
        fits_float32 = array.dtype.itemsize <= (4 if dtype.kind == "f" else 2)
        array = array.astype(np.float32 if fits_float32 else np.float64, order="C", copy=False)
    flags = array.flags
    if not (flags.c_contiguous and flags.aligned):
        array = array.copy()
    table = array if array.ndim == 2 else array.reshape(-1, 1)
    if _native.kernels.is_bounded(table, max_value):
        return array
    is_invalid = is_out_of_range(array, max_value, allows_nan)
    if is_invalid.any():
        index = find_first_true(is_invalid)
        raise_cell_error(name, index, describe_invalid_value(float(array[index]), max_value), source, first_row)
    return array
