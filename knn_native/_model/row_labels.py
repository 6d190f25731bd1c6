"""The training frames' index, kept so that an explanation can name its rows."""

import numpy as np

from knn_native._columns import frames
from knn_native._types import ArrayLike
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._validation.labels import convert_labels, find_common_dtype


def extend_row_labels(known: AppendBuffer | None, X: ArrayLike, start: int, count: int) -> AppendBuffer | None:
    """Add the labels of X, whose rows have indices from `start`. None as long as every label is its row's index."""
    index, positions = frames.get_row_index(X), range(start, start + count)
    index = positions if index is None else index
    if isinstance(index, range):
        if known is None and index == positions:
            return None
        index = np.arange(index.start, index.stop, index.step)
    if index.dtype.kind == "O" and not set(map(type, index)) <= {str, int}:
        index = np.array([str(label) for label in index], dtype=object)  # so that they can be saved
    if known is None:
        if index.dtype.kind == "i" and (index == np.arange(start, start + count)).all():
            return None
        if not start:
            return AppendBuffer(index)
        known = AppendBuffer(np.arange(start))
    dtype = known.array.dtype
    if find_common_dtype([known.array[:1], index]) != dtype:  # only a conversion of the known labels reads them all
        dtype = find_common_dtype([known.array, index])
    known = known if known.array.dtype == dtype else AppendBuffer(convert_labels(known.array, dtype))
    return known.with_appended(convert_labels(index, dtype))
