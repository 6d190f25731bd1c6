"""The parameters of a k-nearest-neighbour prediction: neighbour selection, weighting and aggregation."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from knn_native._aggregate.linear import LocalLinear, Slopes
from knn_native._aggregate.median import compute_weighted_median
from knn_native._aggregate.multipliers import RowMultipliers
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.weighting import Weighting
from knn_native._aggregate.weights import UNIFORM, Combine, check_weights_for_space
from knn_native._search.interface import Neighbors, Reducer, TopK
from knn_native._search.request import OnEmpty, OnFiltered, Request
from knn_native._search.training_set import TrainingSet
from knn_native._sparse import Rows
from knn_native._types import Aggregate, Array, Floats, Integers, Weights
from knn_native._utils.append_buffer import AppendBuffer

Estimate: TypeAlias = Callable[[Floats | None, Array], Array]  # from the neighbours' weights and targets


def _reject_negative_weights(combine_function: Combine, aggregate: Aggregate) -> Combine:
    def check_and_combine(weights: Floats | None, values: Array) -> tuple[Array, ...]:
        if weights is not None and weights.min(initial=0) < 0:
            raise ValueError(f"the weights callable returned a negative weight, which {aggregate=} cannot use")
        return combine_function(weights, values)

    return check_and_combine


class NeighborRule(NamedTuple):
    k: int
    weights: Weights
    all_ties: bool
    n_jobs: int | None
    aggregate: Aggregate = "mean"
    alpha: float = 0.0  # the ridge of a linear fit
    prior_slopes: Slopes | None = None  # that the ridge shrinks toward
    distance_power: float = 1.0
    multipliers: RowMultipliers | None = None  # indexed like the rows of the training set that the rule is used with

    def get_estimator(self, targets: Targets) -> Estimate:
        """A linear fit's estimate is the mean too, since `make_request` adjusts the targets that it is given."""
        return compute_weighted_median if self.aggregate == "median" else targets.estimate

    def make_local_linear(self, training_set: TrainingSet) -> LocalLinear:
        return LocalLinear(training_set.space, training_set.index, self.n_jobs, self.prior_slopes)

    def select_rows(self, indices: Integers) -> "NeighborRule":
        """Return the rule for a training set that has only the rows at `indices`, such as a compacted one."""
        if self.multipliers is None:
            return self
        return self._replace(multipliers=RowMultipliers(AppendBuffer(self.multipliers.take(indices))))

    def make_weighting(self, training_set: TrainingSet) -> Weighting:
        # Compacting or subsampling a training set renumbers its rows, so it needs the rule from `select_rows`.
        assert self.multipliers is None or self.multipliers.row_count == training_set.index.n_samples
        check_weights_for_space(self.weights, training_set.space)
        return Weighting(training_set.space, self.weights, self.distance_power, self.multipliers)

    def make_request(
        self,
        training_set: TrainingSet,
        targets: Array,
        combine: Combine,
        result_width: int = 1,
        on_empty: OnEmpty | None = None,
        on_filtered: OnFiltered | None = None,
    ) -> Request:
        """Return a request that applies `combine` to the weights and targets of each query's neighbours."""
        is_linear = self.aggregate == "linear"
        if callable(self.weights) and self.aggregate != "mean":
            combine = _reject_negative_weights(combine, self.aggregate)
        weighting = self.make_weighting(training_set)
        if is_linear:
            reducer = self._make_linear_reducer(training_set, targets, combine)
        else:
            reducer = weighting.make_reducer(targets, combine)
        payload = None if is_linear else weighting.get_payload(targets)
        spec = TopK(k=self.k, with_rdist=self.weights not in UNIFORM, payload=payload, n_jobs=self.n_jobs)
        # Only class codes are integers. A callable may weigh equally far neighbours by their order, and
        # the rounded sum of unequal multipliers depends on their order.
        is_vote = targets.dtype.kind == "i" and not callable(self.weights) and self.multipliers is None
        return Request(
            spec,
            reducer,
            self.all_ties,
            result_width,
            is_vote,
            on_empty=on_empty,
            on_filtered=on_filtered,
            uses_queries=is_linear,
        )

    def _make_linear_reducer(self, training_set: TrainingSet, targets: Array, combine: Combine) -> Reducer:
        weighting = self.make_weighting(training_set)
        linear = self.make_local_linear(training_set)

        def reduce_neighbors(queries: Rows, neighbors: Neighbors) -> tuple[Array, ...]:
            weights = weighting.compute_weights(neighbors)
            values = targets.take(neighbors.indices, axis=0)
            adjustments = linear.compute_adjustments(queries, neighbors.indices, weights, values, self.alpha)
            return combine(weights, values + adjustments)

        return reduce_neighbors
