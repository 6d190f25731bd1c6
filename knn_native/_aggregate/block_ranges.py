"""Finds the range of the active rows' targets after a removal, without reading every row."""

from typing import NamedTuple

import numpy as np

from knn_native._search.removed import RemovedRows
from knn_native._types import Floats

BLOCK_ROWS = 1024


class BlockRanges(NamedTuple):
    """Bounds on the values in each complete block of rows. Removals leave them valid, but possibly loose."""

    lows: Floats
    highs: Floats

    @classmethod
    def create_empty(cls, row_shape: tuple[int, ...]) -> "BlockRanges":
        return cls(np.empty((0, *row_shape)), np.empty((0, *row_shape)))

    def find_extremes(self, values: Floats, removed: RemovedRows) -> tuple["BlockRanges", Floats]:
        """Return updated bounds, and the minimum and maximum of the active `values` as two rows.

        Only a block whose bound is the extreme one is read, and it is read again only if that bound was loose.
        """
        block_count = len(values) // BLOCK_ROWS
        new_values = values[len(self.lows) * BLOCK_ROWS : block_count * BLOCK_ROWS]
        new_blocks = new_values.reshape(-1, BLOCK_ROWS, *values.shape[1:])
        unbounded = np.full((1, *values.shape[1:]), np.inf)  # for the last block, which is incomplete
        lows = np.concatenate([self.lows, new_blocks.min(axis=1), -unbounded])
        highs = np.concatenate([self.highs, new_blocks.max(axis=1), unbounded])
        exact_blocks: set[int] = set()
        while blocks := set(np.append(lows.argmin(axis=0), highs.argmax(axis=0)).tolist()) - exact_blocks:
            for block in blocks:
                start = block * BLOCK_ROWS
                active_values = values[removed.get_active_indices(start, min(start + BLOCK_ROWS, len(values)))]
                lows[block] = active_values.min(axis=0, initial=np.inf)
                highs[block] = active_values.max(axis=0, initial=-np.inf)
            exact_blocks |= blocks
        return BlockRanges(lows[:-1], highs[:-1]), np.array([lows.min(axis=0), highs.max(axis=0)])
