"""Calibrates the intervals of queries that have a filter, whose neighbours are fewer or more distant as a result.

Held-out rows are predicted from subsets of the training rows, of sizes n / 2**level. Random subsets simulate a filter
that is unrelated to the features. Ranges of the predicted target simulate one that excludes the query's region.
The errors are binned by two statistics of the neighbours' distances, and a query uses the bin of its own:

- the *distance ratio* is the mean distance over that with no filter;
- the *concentration* is the nearest distance over the mean distance. It approaches 1 outside the allowed region, where
  the neighbours are all on one side of the query, so that their errors do not cancel.

The unfiltered prediction would show that bias directly, but would leak the targets of the excluded rows.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from knn_native._search.interface import Condition, Selection
from knn_native._search.keys import Keys
from knn_native._search.request import HeldOut
from knn_native._tuning.conformal import Levels, SortedScores, apply_multipliers, round_outward, try_calibrate
from knn_native._tuning.constraints import ValidationConstraints
from knn_native._tuning.intervals import (
    Calibration,
    CalibrationData,
    NeighborSummary,
    compute_floor,
    compute_growth,
    group_by_value,
)
from knn_native._tuning.leave_one_out import MAX_SCORED_ROWS
from knn_native._types import Floats, Integers

MAX_ROWS_PER_LEVEL = 1000
REGION_LEVELS = 5
MAX_NARROW_FEATURES = 32
MAX_WIDE_RANKED_ROWS = 10_000  # each costs a scan of all the rows, which would be most of the calibration's time
LEVELS_PER_RATIO_BIN = 2
MIN_BIN_SIZE = 400  # or the rows of one level, if they are fewer


def _choose_calibration_k(count: int, k: int) -> int:
    """A neighbour count below `k` is rounded down to a power of 2, which limits the number of calibrations."""
    return k if count >= k else (1 << count.bit_length()) >> 1


def _count_changed_neighbors(filtered: NeighborSummary, unfiltered: NeighborSummary) -> Floats:
    """Return each query's number of neighbours, or 0 if the filter left all its neighbours or no rows."""
    is_changed = (filtered.counts != unfiltered.counts) | (filtered.mean_distances != unfiltered.mean_distances)
    return np.where(is_changed & filtered.has_neighbors, filtered.counts, 0)


def _compute_distance_ratios(filtered: NeighborSummary, unfiltered: NeighborSummary, offset: float) -> Floats:
    """`offset` is added to both distances, since the unfiltered one may be 0."""
    increases = filtered.mean_distances - unfiltered.mean_distances
    return 1 + increases / (np.abs(unfiltered.mean_distances) + offset)


def _compute_concentrations(summary: NeighborSummary) -> Floats:
    means = summary.mean_distances
    return np.maximum(summary.nearest_distances, 0) / np.where(means > 0, means, np.inf)


def _choose_bin_edges(values: Floats, min_bin_size: int) -> Floats:
    """Return the inclusive upper edges of bins that have at least `min_bin_size` values. The last bin has no edge."""
    sorted_values = np.sort(values)
    edges = []
    start = 0
    while start + min_bin_size <= len(values):
        edges.append(sorted_values[start + min_bin_size - 1])
        start = int(sorted_values.searchsorted(edges[-1], "right"))
    return np.array(edges[:-1], np.float64)


class BinEdges(NamedTuple):
    """Divides queries by distance ratio, and each of those ranges by concentration."""

    ratio_edges: Floats
    concentration_edges: list[Floats]

    @classmethod
    def create(cls, ratios: Floats, concentrations: Floats, level_size: int) -> Self:
        ratio_edges = _choose_bin_edges(ratios, LEVELS_PER_RATIO_BIN * level_size)
        range_indices = ratio_edges.searchsorted(ratios)
        concentration_edges = [
            _choose_bin_edges(concentrations[range_indices == range_index], min(MIN_BIN_SIZE, level_size))
            for range_index in range(len(ratio_edges) + 1)
        ]
        return cls(ratio_edges, concentration_edges)

    def group_queries(self, ratios: Floats, concentrations: Floats) -> Iterator[tuple[int, Selection]]:
        """Yield the index and the queries of each bin that has any. Bins are numbered by ratio, then concentration."""
        for range_index, rows in group_by_value(self.ratio_edges.searchsorted(ratios)):
            first_bin = range_index + sum(map(len, self.concentration_edges[:range_index]))
            offsets = self.concentration_edges[range_index].searchsorted(concentrations[rows])
            for offset, positions in group_by_value(offsets):
                yield first_bin + offset, positions if isinstance(rows, slice) else rows[positions]


class ScoreBin(NamedTuple):
    floor: float
    scores: SortedScores
    typical_ratio: float

    @classmethod
    def create(cls, spreads: Floats, ratios: Floats, errors: Floats) -> Self:
        # The spread of a few distant rows predicts the error poorly, so the floor is higher than with no filter.
        score_bin = cls(compute_floor(errors, 1.0).item(), SortedScores(errors), float(ratios.mean()))
        return score_bin._replace(scores=SortedScores.create(errors / score_bin.compute_scales(spreads, ratios)))

    def compute_scales(self, spreads: Floats, ratios: Floats) -> Floats:
        return (spreads + self.floor) * compute_growth(ratios, self.typical_ratio)

    def round_values(self) -> "ScoreBin":
        return self._replace(floor=float(round_outward(np.array(self.floor))), scores=self.scores.round_values())


def _rank_by_prediction(data: CalibrationData, random_ranks: Integers) -> Integers:
    """Return each row's rank by leave-one-out prediction, or -1 if a large table's sample omits it.

    Ranking by target would select rows by their noise, which a filter on the features cannot do.
    """
    unconstrained = data._replace(constraints=ValidationConstraints(data.constraints.duplicates), folds=())
    is_wide = data.training_set.n_features > MAX_NARROW_FEATURES
    queries = unconstrained.sample_queries(MAX_WIDE_RANKED_ROWS if is_wide else MAX_SCORED_ROWS)
    predictions = unconstrained.summarize_neighbors(queries, data.rule.k, with_distances=False).predictions[:, 0]
    order = np.lexsort((random_ranks[queries.indices], predictions))
    ranks = np.full(len(random_ranks), -1, np.int64)
    ranks[queries.indices[order]] = np.arange(len(order))
    return ranks


def _make_subset_conditions(data: CalibrationData, query_count: int) -> list[tuple[int, Condition]]:
    """Return the size and the condition of each level of each kind of subset. Each query has its own range of ranks."""
    rng = np.random.default_rng(0)
    row_count = data.training_set.n_samples
    random_ranks = rng.permutation(row_count).astype(np.int64)
    rankings = [
        (random_ranks, range(row_count.bit_length())),
        (_rank_by_prediction(data, random_ranks), range(1, REGION_LEVELS + 1)),
    ]
    subsets = []
    for ranks, levels in rankings:
        keys = Keys.create(ranks)
        ranked_count = int(ranks.max()) + 1
        subsets += [(ranked_count >> level, ranked_count, keys) for level in levels]
    conditions = []
    # Subsets of fewer than k rows come last, so that they do not affect the random ranges of the others.
    for size, ranked_count, keys in sorted(subsets, key=lambda subset: subset[0] < data.rule.k):
        starts = rng.integers(ranked_count - size + 1, size=query_count, dtype=np.int64)
        conditions.append((size, Condition(keys, starts, starts + size - 1)))
    return conditions


class OutputCalibration(NamedTuple):
    """The calibration of one output. Each output has its own, since the simulated regions depend on its targets."""

    distance_offset: float
    edges: BinEdges
    bins: list[ScoreBin]

    @classmethod
    def create(
        cls, data: CalibrationData, queries: HeldOut, unfiltered: NeighborSummary, levels: list[NeighborSummary]
    ) -> Self:
        """`unfiltered` and each of `levels` summarise the neighbours of `queries`."""
        query_count = len(queries.indices)
        errors = np.concatenate([data.compute_errors(queries, level) for level in levels])
        filtered = NeighborSummary(*map(np.concatenate, zip(*levels, strict=True)))
        unfiltered = unfiltered.take(np.arange(len(errors), dtype=np.int64) % query_count)
        # Queries that keep all their neighbours use the unfiltered calibration, so they would bias these scores.
        is_changed = _count_changed_neighbors(filtered, unfiltered) > 0
        usable = is_changed if np.count_nonzero(is_changed) >= query_count else filtered.has_neighbors
        if not usable.any():
            raise ValueError("no held-out row has a neighbour under a simulated filter")
        errors = errors[usable]
        filtered = filtered.take(usable)
        unfiltered = unfiltered.take(usable)

        offset = float(np.abs(unfiltered.mean_distances).mean() or np.abs(filtered.mean_distances).mean() or 1) / 4
        if not math.isfinite(offset):
            raise ValueError(f"the held-out rows' mean distance to their neighbours is {offset}")
        ratios = _compute_distance_ratios(filtered, unfiltered, offset)
        concentrations = _compute_concentrations(filtered)
        edges = BinEdges.create(ratios, concentrations, query_count)
        bins = {
            index: ScoreBin.create(filtered.spreads[rows], ratios[rows], errors[rows])
            for index, rows in edges.group_queries(ratios, concentrations)
        }
        return cls(offset, edges, [bins[index] for index in range(len(bins))])

    def round_values(self) -> "OutputCalibration":
        return self._replace(bins=[score_bin.round_values() for score_bin in self.bins])


# By the number of neighbours that a filter leaves, the calibration of each output.
FilteredCalibrations: TypeAlias = dict[int, list[OutputCalibration]]


def list_calibration_ks(k: int) -> list[int]:
    return [*(1 << power for power in range((k - 1).bit_length())), k]


def _calibrate_output(data: CalibrationData, ks: list[int]) -> dict[int, OutputCalibration]:
    queries = data.sample_queries(MAX_ROWS_PER_LEVEL)
    levels_by_k: dict[int, list[NeighborSummary]] = {min(k, data.rule.k): [] for k in ks}
    for size, condition in _make_subset_conditions(data, len(queries.indices)):
        if level_ks := [k for k in levels_by_k if k <= size]:
            filtered_queries = queries._replace(conditions=(*queries.conditions, condition))
            for k, summary in zip(level_ks, data.summarize_by_k(filtered_queries, level_ks), strict=True):
                levels_by_k[k].append(summary)
    unfiltered = data.summarize_neighbors(queries, data.rule.k, with_distances=True)
    return {k: OutputCalibration.create(data, queries, unfiltered, levels_by_k[min(k, data.rule.k)]) for k in ks}


def _calibrate_outputs(data: CalibrationData, ks: list[int]) -> FilteredCalibrations:
    outputs = [_calibrate_output(data.select_output(index), ks) for index in range(data.targets.n_outputs)]
    return {k: [output[k] for output in outputs] for k in ks}


def calibrate_filters(data: CalibrationData, k: int) -> FilteredCalibrations:
    """Calibrate for every number of neighbours at once, so that no later filter makes a query wait.

    If that fails, as when a weight function requires exactly k neighbours, the result has only `k` or is empty.
    """
    calibrations = try_calibrate(partial(_calibrate_outputs, data, list_calibration_ks(k)))
    return calibrations or try_calibrate(partial(_calibrate_outputs, data, [k])) or {}


def round_filtered_calibrations(calibrations: FilteredCalibrations) -> FilteredCalibrations:
    return {count: [output.round_values() for output in outputs] for count, outputs in calibrations.items()}


def compute_filtered_bounds(
    base: Calibration,
    calibrations: FilteredCalibrations,
    k: int,
    filtered: NeighborSummary,
    unfiltered: NeighborSummary,
    levels: Levels,
) -> Floats:
    """As `Calibration.compute_bounds`. Only the distances of `unfiltered` are used, and never its targets."""
    query_count, output_count = filtered.predictions.shape
    bounds = np.empty((query_count, len(levels.quantiles), output_count))
    counts = np.minimum(_count_changed_neighbors(filtered, unfiltered), k).astype(np.int64)
    for count, rows in group_by_value(counts):
        if not count:
            bounds[rows] = base.compute_bounds(filtered.take(rows), levels)
            continue
        outputs = calibrations.get(_choose_calibration_k(count, k))
        if outputs is None:
            raise ValueError(f"intervals cannot be calibrated for a filter that leaves {count} of {k} neighbours")
        bounds[rows] = _compute_binned_bounds(base, outputs, filtered.take(rows), unfiltered.take(rows), levels)
    return bounds


def _compute_binned_bounds(
    base: Calibration,
    outputs: list[OutputCalibration],
    filtered: NeighborSummary,
    unfiltered: NeighborSummary,
    levels: Levels,
) -> Floats:
    concentrations = _compute_concentrations(filtered)
    bounds = np.empty((len(concentrations), len(levels.quantiles), len(outputs)))
    for output_index, output in enumerate(outputs):
        column = slice(output_index, output_index + 1)
        ratios = _compute_distance_ratios(filtered, unfiltered, output.distance_offset)
        for bin_index, rows in output.edges.group_queries(ratios, concentrations):
            score_bin = output.bins[bin_index]
            scales = score_bin.compute_scales(filtered.spreads[rows, column], ratios[rows])
            scales = base.apply_horizon(scales, unfiltered.mean_distances[rows])
            multipliers = score_bin.scores.get_multipliers(levels, base.has_times)
            bounds[rows, :, column] = apply_multipliers(filtered.predictions[rows, column], scales, multipliers)
    return bounds
