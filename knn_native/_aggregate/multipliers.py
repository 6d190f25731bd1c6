"""Row weights and class weights, as one multiplier of each training row's weight."""

from typing import NamedTuple

import numpy as np

from knn_native._aggregate.class_weights import read_class_weights
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.vote import ClassLabels
from knn_native._search.removed import RemovedRows
from knn_native._types import ClassWeight, Floats, Integers
from knn_native._utils.append_buffer import AppendBuffer

MIN_MULTIPLIER = 1e-300
MAX_MULTIPLIER = 1e300


class RowMultipliers(NamedTuple):
    """The product is computed only for the rows that are requested, so a write needs no pass over all the rows.

    The buffers have one entry per row of the index, including removed rows.
    """

    row_weights: AppendBuffer | None
    class_codes: AppendBuffer | None = None
    class_weights: tuple[Floats, ...] = ()  # for each output, indexed by class code

    @classmethod
    def create(
        cls, row_weights: AppendBuffer | None, targets: Targets, class_weight: ClassWeight, removed: RemovedRows | None
    ) -> "RowMultipliers | None":
        """Return None if there are neither row weights nor class weights."""
        if class_weight is not None and isinstance(targets, ClassLabels):
            pairs = zip(targets.indexes, read_class_weights(class_weight, targets, row_weights, removed), strict=True)
            return cls(row_weights, targets.buffer, tuple(index.order_by_code(weights) for index, weights in pairs))
        return None if row_weights is None else cls(row_weights)

    @property
    def row_count(self) -> int:
        buffer = self.row_weights or self.class_codes
        assert buffer is not None
        return len(buffer.array)

    def take(self, indices: Integers) -> Floats:
        """Return each row's weight times its class's weight in every output, in the shape of `indices`."""
        products = np.ones(indices.shape) if self.row_weights is None else self.row_weights.array.take(indices)
        if self.class_codes is None:
            return products
        codes = self.class_codes.array.take(indices, axis=0)
        if codes.ndim == indices.ndim:  # with one output, the limits on each factor keep the product in range
            products *= self.class_weights[0].take(codes)
            return products
        with np.errstate(over="ignore"):
            for output_index, class_weights in enumerate(self.class_weights):
                products *= class_weights.take(codes[..., output_index])
        if not ((products >= MIN_MULTIPLIER) & (products <= MAX_MULTIPLIER)).all():
            raise ValueError(
                f"the product of a row's class_weight over {len(self.class_weights)} outputs is outside "
                f"[{MIN_MULTIPLIER:g}, {MAX_MULTIPLIER:g}]; fit the outputs separately"
            )
        return products
