"""Reads, compares and concatenates class labels losslessly.

NumPy's conversions can be lossy: it turns [2**63, -1] into floats, drops a trailing NUL from text, and overflows a date
that does not fit a finer unit. In those cases the labels are stored as Python objects.
"""

import numbers
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from knn_native._columns import frames
from knn_native._columns.objects import encode_values, is_missing, make_object_array
from knn_native._types import Array, ArrayLike, Integers
from knn_native._validation.arrays import as_numbers, find_first_true, raise_cell_error
from knn_native._validation.limits import MAX_FLOAT
from knn_native._validation.targets import as_targets

MAX_FIXED_WIDTH = 32  # a fixed-width text array pads every label to the longest
_NUMPY_SCALARS = (bool, int, float, str, bytes)


def as_objects(labels: Array) -> Array:
    """Convert to objects. `astype(object)` would turn sub-microsecond dates and durations into integers."""
    if labels.dtype.kind in "mM":
        return np.fromiter(labels.flat, object, labels.size).reshape(labels.shape)
    return labels.astype(object, copy=False)


def _get_family(label: object) -> str:
    kinds = (str, "text"), (bytes, "bytes"), (np.datetime64, "dates"), (np.timedelta64, "durations")
    families = (name for kind, name in (*kinds, (numbers.Number | np.bool_, "numbers")) if isinstance(label, kind))
    return next(families, "objects")


def check_same_family(label: object, other_label: object, error: type[Exception] = TypeError, name: str = "y") -> None:
    if _get_family(label) != _get_family(other_label):
        families = f"{_get_family(label)} with {_get_family(other_label)}"
        raise error(f"{name} mixes {families} ({label!r}, {other_label!r}); all labels must have the same type")


def find_common_dtype(arrays: Sequence[Array]) -> np.dtype[Any]:
    """Return NumPy's common dtype if conversion to it is lossless, and otherwise `object`."""
    dtypes = {array.dtype for array in arrays}
    kinds = {dtype.kind for dtype in dtypes}
    if len(dtypes) == 1:
        return dtypes.pop()
    if len(kinds) > 1 and not kinds <= set("iuf") and kinds != set("TU"):
        return np.dtype(object)
    common_dtype = np.result_type(*dtypes)
    if common_dtype.kind in "US" and common_dtype.itemsize > np.dtype((common_dtype.kind, MAX_FIXED_WIDTH)).itemsize:
        return np.dtype(object)
    if common_dtype.kind not in "fmM":
        return common_dtype
    with suppress(OverflowError), np.errstate(invalid="ignore"):
        if all((array.astype(common_dtype).astype(array.dtype) == array).all() for array in arrays):
            return common_dtype
    return np.dtype(object)


def convert_labels(labels: Array, dtype: np.dtype[Any]) -> Array:
    return as_objects(labels) if dtype.kind == "O" else labels.astype(dtype, copy=False)


def concatenate_labels(arrays: Sequence[Array], axis: int = 0) -> Array:
    dtype = find_common_dtype(arrays)
    return np.concatenate([convert_labels(array, dtype) for array in arrays], axis=axis)


def _narrow_classes(classes: Array) -> Array:
    """Convert an object array of classes to a native dtype, if that is lossless."""
    cells = classes.tolist()
    if not all(type(cell) in _NUMPY_SCALARS or isinstance(cell, np.generic) for cell in cells):
        return classes
    if isinstance(cells[0], str | bytes) and max(map(len, cells)) > MAX_FIXED_WIDTH:
        return classes
    if isinstance(cells[0], np.datetime64 | np.timedelta64):
        return concatenate_labels([np.array([cell]) for cell in cells])
    inferred_array = np.array(cells)
    python_values = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells]
    return inferred_array if inferred_array.tolist() == python_values else classes


def as_label_array(label: object) -> Array:
    """Return a one-element array that holds `label` losslessly."""
    return _narrow_classes(make_object_array([label]))


def encode_labels(labels: Array) -> tuple[Array, Integers]:
    """Return the sorted classes of one output, and each label's index among them."""
    if labels.dtype.kind not in "OT":  # NumPy 2.4's `searchsorted` misplaces long StringDType text
        classes = np.unique(labels)
        return classes, np.searchsorted(classes, labels).astype(np.int64, copy=False)
    try:
        codes, distinct_labels = encode_values(labels.tolist())
    except TypeError:
        raise TypeError("y's labels must be hashable, such as numbers or text") from None
    distinct = make_object_array(distinct_labels)
    for code, label in enumerate(distinct):
        if is_missing(label) or (labels.dtype.kind == "T" and not isinstance(label, str)):
            raise_cell_error("y", find_first_true(codes == code), "the label is missing (NaN); drop the row")
    # In NumPy 1, a duration and a number can be the same key, so both may not be among the distinct labels.
    labels_to_check = labels if isinstance(distinct[0], numbers.Number) else distinct
    for label in dict(zip(map(type, labels_to_check), labels_to_check, strict=True)).values():
        check_same_family(distinct[0], label)
    try:
        order = np.argsort(distinct)
    except TypeError:
        kinds = sorted({type(label).__name__ for label in distinct})
        raise TypeError(f"y's labels must be of one type that can be sorted, not {' and '.join(kinds)}") from None
    return distinct[order].astype(labels.dtype, copy=False), np.argsort(order).astype(np.int64, copy=False)[codes]


def _to_searchable(classes: Array, labels: Array) -> tuple[Array, Array]:
    """Convert both arrays to a common dtype that `searchsorted` handles correctly."""
    dtype = find_common_dtype([classes, labels])
    if dtype.kind == "T":
        dtype = np.dtype(object)
    return convert_labels(classes, dtype), convert_labels(labels, dtype)


def find_label_codes(classes: Array, labels: Array, is_sorted: bool = False) -> Integers:
    """Return each label's index in `classes`, or -1. `is_sorted` skips the fallback for unsorted classes."""
    classes, labels = _to_searchable(classes, labels)
    codes = np.minimum(np.searchsorted(classes, labels), len(classes) - 1)
    if not is_sorted and (classes[codes] != labels).any():  # renamed classes may be unsorted
        order = np.argsort(classes, kind="stable")
        codes = order[np.searchsorted(classes, labels, sorter=order).clip(max=len(classes) - 1)]
    return np.where(classes[codes] == labels, codes, -1).astype(np.int64, copy=False)


def merge_classes(classes: Array, other_classes: Array) -> tuple[Array, Integers]:
    """Return the union of two sorted arrays of classes, and the new index of each of `classes`."""
    dtype = np.result_type(find_common_dtype([classes, other_classes]))  # in native byte order
    class_count = len(classes)
    classes, other_classes = _to_searchable(classes, other_classes)
    positions = np.searchsorted(classes, other_classes)
    is_new = classes[np.minimum(positions, class_count - 1)] != other_classes
    is_old = np.ones(class_count + np.count_nonzero(is_new), bool)
    new_positions = positions[is_new] + np.arange(len(is_old) - class_count)
    is_old[new_positions] = False
    merged = np.empty(len(is_old), classes.dtype)
    merged[is_old] = classes
    merged[new_positions] = other_classes[is_new]
    return merged.astype(dtype, copy=False), np.flatnonzero(is_old).astype(np.int64, copy=False)


def _encode_output(labels: Array, from_list: bool) -> tuple[Array, Integers]:
    kind = labels.dtype.kind
    if kind == "V":
        raise TypeError(f"y has the type {labels.dtype}; labels must be numbers, text or dates")
    if kind in "mM" and np.isnat(labels).any():
        raise_cell_error("y", find_first_true(np.isnat(labels)), "the label is missing (NaT); drop the row")
    classes, codes = encode_labels(labels)
    if kind == "O" and (from_list or all(isinstance(label, float) for label in classes)):
        classes = _narrow_classes(classes)
    if classes.dtype.kind in "fc" or (kind == "O" and any(isinstance(label, float | complex) for label in classes)):
        is_fractional = as_numbers(classes[codes], "y", None, MAX_FLOAT) % 1 != 0
        if is_fractional.any():
            index = find_first_true(is_fractional)
            problem = f"Unknown label type: continuous. {labels[index]} is not a class label; use a regressor"
            raise_cell_error("y", index, problem)
    return classes, codes


def read_labels(y: ArrayLike, row_count: int, owner: str) -> tuple[list[Array], Integers]:
    """Return the sorted classes of each output, and the labels' codes in the shape of y."""
    from_list = isinstance(y, list | tuple)
    y = frames.load_stream(y)
    columns = frames.list_columns(y)
    if columns:  # each column keeps its dtype
        outputs = [as_targets(column, row_count, owner) for column in columns]
        shape = (row_count, len(outputs))
    else:
        if from_list and y and np.ndim(y[0]):
            y = np.array([list(row) if isinstance(row, np.ndarray) else row for row in y], dtype=object)
        elif from_list:
            y = make_object_array(y)
        labels = as_targets(y, row_count, owner)
        outputs = [labels] if labels.ndim == 1 else list(labels.T)
        shape = labels.shape
    if not row_count:
        raise ValueError("y has no labels")
    classes, codes = zip(*(_encode_output(output, from_list) for output in outputs), strict=True)
    return list(classes), (codes[0] if len(codes) == 1 else np.column_stack(codes)).reshape(shape)


def get_first_prediction(predictions: Array) -> Any:
    """Return the first prediction as a Python value. Sub-microsecond dates and durations stay NumPy scalars."""
    if predictions.dtype.kind in "mM" and any(type(value) is int for value in predictions.astype(object).flat):
        predictions = as_objects(predictions)
    return predictions.tolist()[0]
