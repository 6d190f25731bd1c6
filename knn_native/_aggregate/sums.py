"""Adds in the reference's order: nearest neighbour first, one addition at a time.

NumPy's `sum` adds pairwise, in an order that depends on the layout, so predictions never use it.
"""

import numpy as np

from knn_native._types import Array, Floats
from knn_native._utils import chunks


def sum_in_order(values: Array) -> Floats:
    """Return the sum over axis 1, accumulated from first to last."""
    row_count, k = values.shape[:2]
    if k > 32 or row_count < 20 * k:
        # NumPy cannot reorder a subtraction, which rounds as the addition would.
        total: Array = 0.0 - np.subtract.reduce(values, axis=1, initial=0.0)
        return total
    # With many short rows, it is faster to add a column at a time.
    total = np.zeros((row_count, *values.shape[2:]))
    for chunk in chunks.iterate_chunks(row_count, max(256, chunks.CACHE_VALUES // values[0].size)):
        chunk_total = total[chunk]
        for column in values[chunk].swapaxes(0, 1):
            chunk_total += column
    return total
