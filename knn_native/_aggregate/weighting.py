"""Combines the weights from the neighbours' distances with their rows' multipliers, and builds reducers from them."""

from typing import NamedTuple

import numpy as np

from knn_native._aggregate.multipliers import RowMultipliers
from knn_native._aggregate.weights import UNIFORM, Combine, apply_multipliers, compute_weights
from knn_native._metrics.space import Space
from knn_native._search.interface import Neighbors, Reducer
from knn_native._sparse import Rows
from knn_native._types import Array, Floats, Weights


class Weighting(NamedTuple):
    """Everything that determines a neighbour's weight."""

    space: Space
    weights: Weights
    distance_power: float
    multipliers: RowMultipliers | None

    def get_payload(self, targets: Array) -> Array | None:
        """Return the payload that the reducers need. Multipliers are looked up by index, which a payload replaces."""
        return targets if self.multipliers is None else None

    def compute_weights(self, neighbors: Neighbors) -> Floats | None:
        """Return the weights of unpadded `neighbors`, or None if they are equal."""
        multipliers = None if self.multipliers is None else self.multipliers.take(neighbors.indices)
        if self.weights in UNIFORM:  # the search may have omitted `rdist`
            return None if multipliers is None else apply_multipliers(None, multipliers)
        return compute_weights(self.weights, self.space, neighbors.rdist, self.distance_power, multipliers)

    def make_reducer(self, targets: Array, combine: Combine) -> Reducer:
        """Return a reducer that calls `combine` with the neighbours' weights and targets."""
        space, weights, distance_power, multipliers = self
        is_uniform = weights in UNIFORM

        def reduce_payload(_: Rows, neighbors: Neighbors) -> tuple[Array, ...]:
            values = None if is_uniform else compute_weights(weights, space, neighbors.rdist, distance_power)
            return combine(values, neighbors.values)

        def reduce_indices(_: Rows, neighbors: Neighbors) -> tuple[Array, ...]:
            return combine(self.compute_weights(neighbors), targets.take(neighbors.indices, axis=0))

        return reduce_payload if multipliers is None else reduce_indices

    def make_padded_reducer(self, targets: Array, combine: Combine) -> Reducer:
        """Like `make_reducer`, for built-in weights and padded neighbours. Padding gets the weight 0."""
        space, weights, distance_power, multipliers = self

        def reduce_neighbors(_: Rows, neighbors: Neighbors) -> tuple[Array, ...]:
            is_neighbor = neighbors.rdist < np.inf
            values = compute_weights(weights, space, neighbors.rdist, distance_power)
            values = is_neighbor.astype(np.float64) if values is None else values * is_neighbor
            if multipliers is None:
                return combine(values, neighbors.values)
            # The padding index, -1, could select a removed row, whose multiplier may be out of range.
            indices = np.where(is_neighbor, neighbors.indices, neighbors.indices[:, :1])
            return combine(apply_multipliers(values, multipliers.take(indices)), targets.take(indices, axis=0))

        return reduce_neighbors
