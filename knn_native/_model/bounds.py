"""Calibrates and predicts the bounds of intervals and quantiles, for a model that aggregates its neighbours."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple, cast

from knn_native._aggregate.mean import RegressionTargets
from knn_native._aggregate.multipliers import RowMultipliers
from knn_native._aggregate.rule import NeighborRule
from knn_native._model.calibration import CalibrationState, Calibrator, Usage
from knn_native._model.config import ModelConfig
from knn_native._model.model import NeighborsModel, get_validation_constraints
from knn_native._model.requests import resolve_k
from knn_native._search.request import Request, Results
from knn_native._tuning.conformal import Levels
from knn_native._tuning.filtered_intervals import (
    FilteredCalibrations,
    calibrate_filters,
    compute_filtered_bounds,
    round_filtered_calibrations,
)
from knn_native._tuning.intervals import Calibration, CalibrationData, NeighborSummary, make_summary_request
from knn_native._types import Aggregate, ArrayLike, Floats, Ties, Weights

_IMMUTABLE_TYPES = frozenset([str, int, float])


class NeighborCalibration(NamedTuple):
    unfiltered: Calibration
    filtered: FilteredCalibrations | None = None

    def supports(self, usage: Usage) -> bool:
        return self.filtered is not None or usage != Usage.FILTERED

    def round_values(self) -> "NeighborCalibration":
        filtered = self.filtered and round_filtered_calibrations(self.filtered)
        return NeighborCalibration(self.unfiltered.round_values(), filtered)


def _has_learned_weights(model: NeighborsModel) -> bool:
    """A tabular model's policy describes its encoding, which cannot be relearned from the encoded rows."""
    policy = model.refit_policy
    if policy is None or model.is_encoded:
        return False
    return policy.learns_feature_weights and model.training_set.space.weights is not None


class NeighborCalibrator(NamedTuple):
    rule: NeighborRule  # without `n_jobs` and `multipliers`

    @staticmethod
    def create(model: NeighborsModel, config: ModelConfig) -> "NeighborCalibrator":
        if model.metadata.times:
            model.training_set.space.check_nonnegative("an interval or a quantile of a model with times=")
        k = config.n_neighbors
        if not (type(k) is int and 0 < k < model.training_set.n_samples):
            k = resolve_k(model, k, is_leave_one_out=True)
        parameters = config.weights, config.ties, config.aggregate, config.alpha, config.distance_power
        if config.prior_slopes is None and _IMMUTABLE_TYPES.issuperset(map(type, parameters)):
            return _make_cached_calibrator(k, *parameters)  # every write needs one, and validation takes longer
        return NeighborCalibrator(config.make_rule(k)._replace(n_jobs=None))

    def matches(self, other: Calibrator) -> bool:
        return isinstance(other, NeighborCalibrator) and self.rule == other.rule

    def make_model_rule(self, model: NeighborsModel, n_jobs: int | None) -> NeighborRule:
        weights = model.metadata.weights
        return self.rule._replace(n_jobs=n_jobs, multipliers=None if weights is None else RowMultipliers(weights))

    def calibrate(
        self, model: NeighborsModel, usage: Usage, known: NeighborCalibration | None, n_jobs: int | None
    ) -> NeighborCalibration:
        targets = cast(RegressionTargets, model.targets)
        constraints = get_validation_constraints(model.metadata)
        data = CalibrationData.create(model.training_set, targets, self.make_model_rule(model, n_jobs), constraints)
        if _has_learned_weights(model):
            data = data.with_fitted_folds()
        unfiltered = Calibration.create(data) if known is None else known.unfiltered
        if usage != Usage.FILTERED:
            return NeighborCalibration(unfiltered)
        supports_filters = unfiltered.scores.count > 0 and not model.training_set.space.is_product
        return NeighborCalibration(unfiltered, calibrate_filters(data, self.rule.k) if supports_filters else {})


@lru_cache(maxsize=32, typed=True)
def _make_cached_calibrator(
    k: int, weights: Weights, ties: Ties, aggregate: Aggregate, alpha: float, distance_power: float
) -> NeighborCalibrator:
    config = ModelConfig(
        "", weights=weights, ties=ties, aggregate=aggregate, alpha=alpha, distance_power=distance_power
    )
    return NeighborCalibrator(config.make_rule(k))


def make_neighbor_calibrator(model: NeighborsModel, config: ModelConfig) -> NeighborCalibrator | None:
    """Return None if a parameter is invalid or k is too large, which only a query reports."""
    try:
        return NeighborCalibrator.create(model, config)
    except (TypeError, ValueError):
        return None


class BoundPredictor:
    """The requests and the calibration of one query plan. Racing threads compute equal values, so there is no lock."""

    def __init__(self, model: NeighborsModel, config: ModelConfig) -> None:
        self._model = model
        self._n_jobs = config.n_jobs
        self._calibrator = NeighborCalibrator.create(model, config)
        self._calibrations: dict[bool, NeighborCalibration] = {}  # by whether the query has a filter
        self._targets = targets = cast(RegressionTargets, model.targets)
        rule = self._calibrator.make_model_rule(model, config.n_jobs)
        self._make_request = partial(make_summary_request, model.training_set, targets, rule)
        self._requests: dict[tuple[bool, bool], Request] = {}

    def predict_bounds(
        self,
        run_request: Callable[[Request, ArrayLike, ArrayLike], Results],
        X: ArrayLike,
        where: ArrayLike,
        levels: Levels,
    ) -> Floats:
        """Return an array of shape (n_queries, n_levels), with a last axis for the outputs if y was 2-D."""
        if where is not None:
            self._model.training_set.space.check_nonnegative("an interval or a quantile with where=")
        unfiltered_calibration, filtered_calibrations = self._get_calibration(where is not None)
        levels.check_support(unfiltered_calibration.scores.count)
        has_times = unfiltered_calibration.has_times
        request = self._get_request(with_distances=has_times or where is not None, warns_if_empty=True)
        summary = NeighborSummary(*run_request(request, X, where))
        if where is None:
            bounds = unfiltered_calibration.compute_bounds(summary, levels)
        else:
            assert filtered_calibrations is not None
            request = self._get_request(with_distances=True, warns_if_empty=False)
            unfiltered = NeighborSummary(*run_request(request, X, None))
            bounds = compute_filtered_bounds(
                unfiltered_calibration, filtered_calibrations, self._calibrator.rule.k, summary, unfiltered, levels
            )
        targets = self._targets
        if not has_times:  # a trend leaves the training targets' range
            bounds.clip(targets.low, targets.high, out=bounds)
        return bounds if targets.row_shape else bounds[:, :, 0]

    def _get_calibration(self, has_filter: bool) -> NeighborCalibration:
        if has_filter not in self._calibrations:
            state = self._model.calibration or CalibrationState.create()
            usage = Usage.FILTERED if has_filter else Usage.UNFILTERED
            self._calibrations[has_filter] = state.get_values(self._model, self._calibrator, usage, self._n_jobs)
        return self._calibrations[has_filter]

    def _get_request(self, with_distances: bool, warns_if_empty: bool) -> Request:
        key = with_distances, warns_if_empty
        if key not in self._requests:
            on_empty = partial(self._targets.handle_empty_queries, "that they may use") if warns_if_empty else None
            self._requests[key] = self._make_request(with_distances, on_empty)
        return self._requests[key]
