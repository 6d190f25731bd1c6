"""Conformal prediction intervals and quantiles, sized from the model's leave-one-out errors.

Each error is measured in units of the neighbours' spread, so intervals widen where the neighbours disagree.
The lower and upper errors are calibrated separately, so a skewed target gets an asymmetric interval.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from knn_native._aggregate.mean import RegressionTargets, compute_weighted_mean
from knn_native._aggregate.rule import NeighborRule
from knn_native._aggregate.sums import sum_in_order
from knn_native._search.interface import Neighbors, Selection
from knn_native._search.request import HeldOut, OnEmpty, Request, Results, assemble_results
from knn_native._search.training_set import TrainingSet
from knn_native._sparse import Rows
from knn_native._tuning.conformal import MAX_CALIBRATION_ROWS, Levels, SortedScores, apply_multipliers, round_outward
from knn_native._tuning.constraints import ValidationConstraints
from knn_native._tuning.duplicates import find_duplicates
from knn_native._tuning.leave_one_out import Fold, count_available_rows, find_representatives, split_queries
from knn_native._types import Array, Booleans, Floats, Integers
from knn_native._utils.append_buffer import AppendBuffer

ALL_QUERIES = slice(None)


class NeighborSummary(NamedTuple):
    """Each field has one entry per query, which is NaN if the query has no neighbours."""

    predictions: Floats  # of shape (n_queries, n_outputs), like `spreads`
    spreads: Floats  # the mean absolute deviation of the neighbours' targets from the prediction
    # The remaining fields are empty unless the request has `with_distances`.
    counts: Floats = np.empty(0)
    nearest_distances: Floats = np.empty(0)
    mean_distances: Floats = np.empty(0)

    def take(self, selection: Selection | Booleans) -> "NeighborSummary":
        if isinstance(selection, slice) and selection == ALL_QUERIES:
            return self
        return NeighborSummary(*(values[selection] if len(values) else values for values in self))

    def set_estimates(self, positions: Integers, other: "NeighborSummary") -> None:
        self.predictions[positions] = other.predictions
        self.spreads[positions] = other.spreads

    @property
    def has_neighbors(self) -> Booleans:
        return ~np.isnan(self.predictions[:, 0])


def make_summary_request(
    training_set: TrainingSet,
    targets: RegressionTargets,
    rule: NeighborRule,
    with_distances: bool,
    on_empty: OnEmpty | None = None,
) -> Request:
    """Return a request whose results are the fields of a `NeighborSummary`."""
    estimate = rule.get_estimator(targets)

    def summarize_targets(weights: Floats | None, neighbors: Array) -> Results:
        predictions = estimate(weights, neighbors)
        deviations = np.abs(neighbors - predictions[:, None])
        spreads = compute_weighted_mean(None if weights is None else np.abs(weights), deviations, 0.0, math.inf)
        return predictions.reshape(-1, targets.n_outputs), spreads.reshape(-1, targets.n_outputs)

    request = rule.make_request(training_set, targets.values, summarize_targets, on_empty=on_empty)
    if not with_distances:
        return request

    def summarize_neighbors(queries: Rows, neighbors: Neighbors) -> Results:
        distances = training_set.space.distances(neighbors.rdist)
        counts = np.full(len(distances), float(distances.shape[1]))
        return *request.reducer(queries, neighbors), counts, distances[:, 0], sum_in_order(distances) / counts

    return dataclasses.replace(request, spec=request.spec.replace(with_rdist=True), reducer=summarize_neighbors)


def group_by_value(values: Integers) -> Iterator[tuple[int, Selection]]:
    """Yield each distinct value with its positions."""
    distinct_values = set(values.tolist())
    for value in distinct_values:
        yield value, ALL_QUERIES if len(distinct_values) == 1 else np.flatnonzero(values == value)


def _make_request_for_ks(
    training_set: TrainingSet, targets: RegressionTargets, rule: NeighborRule, ks: Sequence[int]
) -> Request:
    """Return a request for the fields of a `NeighborSummary` at each of the ascending `ks`, from one search."""
    request = make_summary_request(training_set, targets, rule._replace(k=ks[-1]), with_distances=True)
    is_payload = request.payload is not None

    def summarize_nearest(queries: Rows, neighbors: Neighbors, rows: Selection, count: int) -> Results:
        values = neighbors.values if is_payload else neighbors.indices
        nearest = Neighbors(neighbors.rdist[rows, :count], values[rows, :count], is_payload)
        return request.reducer(queries[rows] if request.uses_queries else queries, nearest)

    def summarize_at_k(queries: Rows, neighbors: Neighbors, k: int) -> Results:
        rdist = neighbors.rdist
        if not (rule.all_ties and len(rdist) and k < rdist.shape[1]):
            return summarize_nearest(queries, neighbors, ALL_QUERIES, k)
        counts = (rdist <= training_set.space.compute_tie_limits(rdist[:, k - 1 : k])).sum(axis=1)
        parts = ((rows, summarize_nearest(queries, neighbors, rows, count)) for count, rows in group_by_value(counts))
        return assemble_results(len(rdist), parts)

    def summarize_at_all_ks(queries: Rows, neighbors: Neighbors) -> Results:
        return tuple(field for k in ks for field in summarize_at_k(queries, neighbors, k))

    return dataclasses.replace(request, reducer=summarize_at_all_ks)


class CalibrationData(NamedTuple):
    """The training rows to calibrate on. `training_set` has no removed rows."""

    training_set: TrainingSet
    targets: RegressionTargets
    rule: NeighborRule
    constraints: ValidationConstraints
    folds: Sequence[Fold] = ()  # if the feature weights were learned from few rows

    @classmethod
    def create(
        cls,
        training_set: TrainingSet,
        targets: RegressionTargets,
        rule: NeighborRule,
        constraints: ValidationConstraints,
    ) -> Self:
        duplicates = find_duplicates(training_set.space, training_set.get_rows(), targets.values)
        k = min(rule.k, count_available_rows(training_set.n_samples, duplicates))
        return cls(training_set, targets, rule._replace(k=k), constraints._replace(duplicates=duplicates))

    def with_fitted_folds(self) -> Self:
        """Add the folds that a model with learned feature weights needs. They are deterministic, so none is saved."""
        from knn_native._tuning.cross_fitting import fit_folds
        from knn_native._tuning.feature_weights import Sample

        multipliers = self.rule.multipliers
        row_weights = None if multipliers is None else multipliers.take(self.training_set.get_active_indices())
        sample = Sample(self.training_set.get_rows(), self.targets, self.constraints._replace(weights=row_weights))
        return self._replace(folds=fit_folds(self.training_set.space, sample, self.rule))

    def select_output(self, output_index: int) -> Self:
        if self.targets.n_outputs == 1:
            return self
        values = np.ascontiguousarray(self.targets.values[:, output_index])
        return self._replace(targets=RegressionTargets(AppendBuffer(values)))

    def sample_queries(self, max_count: int) -> HeldOut:
        indices = self.constraints.sample(self.training_set.n_samples, max_count)
        if not len(indices):
            raise ValueError(
                "calibrating intervals requires rows from other groups or earlier times, and there are none"
            )
        return self.constraints.make_held_out(self.training_set.get_rows(), indices)

    def summarize_neighbors(self, queries: HeldOut, k: int, with_distances: bool) -> NeighborSummary:
        """Distances are always in the model's own space, since those of queries are compared with them."""
        summary = self._search_neighbors(self.training_set, queries, k, with_distances)
        for positions, fold_set in split_queries(queries, self.folds):
            fold_summary = self._search_neighbors(fold_set, queries.take(positions), k, with_distances=False)
            summary.set_estimates(positions, fold_summary)
        return summary

    def summarize_by_k(self, queries: HeldOut, ks: Sequence[int]) -> list[NeighborSummary]:
        """Return `summarize_neighbors` with distances at each of the ascending `ks`, for queries with conditions."""

        def search_neighbors(training_set: TrainingSet, selected_queries: HeldOut) -> list[NeighborSummary]:
            fields = training_set.query(
                selected_queries, _make_request_for_ks(training_set, self.targets, self.rule, ks)
            )
            width = len(NeighborSummary._fields)
            return [NeighborSummary(*fields[start : start + width]) for start in range(0, len(fields), width)]

        summaries = search_neighbors(self.training_set, queries)
        for positions, fold_set in split_queries(queries, self.folds):
            for summary, fold_summary in zip(
                summaries, search_neighbors(fold_set, queries.take(positions)), strict=True
            ):
                summary.set_estimates(positions, fold_summary)
        return summaries

    def _search_neighbors(
        self, training_set: TrainingSet, queries: HeldOut, k: int, with_distances: bool
    ) -> NeighborSummary:
        rule = self.rule._replace(k=k)
        request = make_summary_request(training_set, self.targets, rule, with_distances)
        representatives = find_representatives(training_set.space, queries, self.targets, rule)
        if representatives is None:
            return NeighborSummary(*training_set.query(queries, request))
        return NeighborSummary(*training_set.query_with_duplicates(queries, representatives, request))

    def compute_errors(self, queries: HeldOut, summary: NeighborSummary) -> Floats:
        return self.targets.values[queries.indices].reshape(summary.predictions.shape) - summary.predictions


def compute_floor(errors: Floats, fraction: float) -> Floats:
    """Return `fraction` of each output's mean absolute error. If that is 0, any positive floor gives scores of 0."""
    floor = np.abs(errors).mean(axis=0) * fraction
    return np.where(floor > 0, floor, 1.0)


def compute_growth(values: Floats, typical_value: float) -> Floats:
    """Return max(1, value / typical_value) as a column, or ones if `typical_value` is not positive."""
    if not typical_value > 0:
        return np.ones((len(values), 1))
    return np.maximum(values / typical_value, 1.0)[:, None]


def _compute_horizon(distances: Floats) -> float:
    """Return the upper quartile of `distances`, or their mean if that is larger, as when most are nearly 0."""
    upper_quartile = np.sort(distances)[3 * len(distances) // 4]
    return max(float(upper_quartile), float(distances.mean()))


class Calibration(NamedTuple):
    """The calibration of queries that have no filter."""

    floor: Floats  # added to every spread, which is 0 when k is 1 or the neighbours agree
    scores: SortedScores  # the signed errors in units of spread
    # With `times`, the mean distance to the neighbours up to which the scores apply unchanged. Otherwise None.
    horizon: float | None

    @classmethod
    def create(cls, data: CalibrationData) -> Self:
        has_times = data.constraints.times is not None
        queries = data.sample_queries(MAX_CALIBRATION_ROWS)
        summary = data.summarize_neighbors(queries, data.rule.k, with_distances=has_times)
        errors = data.compute_errors(queries, summary)[summary.has_neighbors]
        summary = summary.take(summary.has_neighbors)
        floor = compute_floor(errors, 0.25)
        scores = SortedScores.create(errors / (summary.spreads + floor))
        return cls(floor, scores, _compute_horizon(summary.mean_distances) if has_times and scores.count else None)

    @property
    def has_times(self) -> bool:
        return self.horizon is not None

    def round_values(self) -> "Calibration":
        horizon = None if self.horizon is None else float(round_outward(np.array(self.horizon)))
        return Calibration(round_outward(self.floor), self.scores.round_values(), horizon)

    def apply_horizon(self, scales: Floats, mean_distances: Floats) -> Floats:
        """A trend moves later rows away from all training rows, and their errors grow in proportion to the distance."""
        return scales if self.horizon is None else scales * compute_growth(mean_distances, self.horizon)

    def compute_bounds(self, summary: NeighborSummary, levels: Levels) -> Floats:
        """Return an array of shape (n_queries, n_levels, n_outputs)."""
        scales = self.apply_horizon(summary.spreads + self.floor, summary.mean_distances)
        return apply_multipliers(summary.predictions, scales, self.scores.get_multipliers(levels, self.has_times))
