"""The terms of an additive model: a piecewise-linear curve of a number, or a table of a category's effects."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knn_native._native import FeatureKind
from knn_native._native.algebra import combine_rows
from knn_native._tabular.encoding import Feature
from knn_native._tabular.field import Field
from knn_native._tuning import additive as backfitting
from knn_native._types import Array, Floats, Integers

MAX_SEGMENTS = 24
MAX_LEVELS = 256  # the categories of one column that get a coefficient; rarer ones are fitted afterwards
MAX_COEFFICIENTS = 768  # unless there are more terms than that
MIN_COEFFICIENTS = 128
MAX_TERMS = 1024
MIN_SEGMENTS = 6  # a table too wide for this many gives them to the columns with the largest effects
# A standardised basis that exceeds this at some knot is shrunk, so that a few extreme rows cannot decide its effect.
MAX_SQUARED_LEVERAGE = 20.0
MIN_RANGE = 1e-290
PERIODS = {"time of year": 365.2425, "day of week": 7.0, "time of day": 1.0}


class Prior(enum.IntEnum):
    """The kinds of coefficient. Those of one kind in one term share a variance."""

    LINEAR = 0
    SPLINE = 1
    LEVEL = 2


class Source(NamedTuple):
    """The input of one term: a column, or a date's phase in a cycle."""

    name: str
    column: int
    period: float = 0.0
    category_count: int = 0  # 0 for a number

    def read_values(self, cells: Floats) -> Array:
        """Return the numbers, or the category codes. A missing category has the last code."""
        values = np.ascontiguousarray(cells[:, self.column])
        if self.category_count:
            return np.where((values >= 0) & (values < self.category_count), values, self.category_count).astype(
                np.int64
            )
        return values - self.period * np.floor(values / self.period) if self.period else values

    def make_feature(self, values: Floats, knots: Floats | None = None) -> Feature:
        """`values` has an entry for each category or knot, and then one for a missing value."""
        if knots is None:
            return Feature(self.name, self.column, FeatureKind.LOOKUP, values=np.ascontiguousarray(values)[None])
        return Feature(
            self.name,
            self.column,
            FeatureKind.CURVE,
            fill_value=float(values[-1]),
            period=self.period,
            knots=knots,
            values=np.ascontiguousarray(values[:-1]),
        )


class Term(NamedTuple):
    """A level is a knot or a category, and the last level is a missing value."""

    source: Source
    knots: Floats | None
    basis: Floats  # [basis row, coefficient]
    basis_rows: Integers  # of each level. Categories that have no coefficient share row 0, which is zero.
    priors: Integers  # of each coefficient
    counts: Floats  # the rows at each level; a number counts toward the knots on both sides

    def locate_rows(self, cells: Floats) -> tuple[Integers, Floats]:
        """Return the levels that each row interpolates, and their weights."""
        values = self.source.read_values(cells)
        if self.knots is None:
            return values[:, None], np.ones((len(values), 1))
        return locate_values(self.knots, values)


def locate_values(knots: Floats, values: Floats) -> tuple[Integers, Floats]:
    is_missing = np.isnan(values)
    lower = (knots.searchsorted(values, "right") - 1).clip(0, len(knots) - 2)
    fractions = (values.clip(knots[0], knots[-1]) - knots[lower]) / np.diff(knots)[lower]
    fractions[is_missing] = 0
    levels = np.column_stack([lower, lower + 1]).astype(np.int64, copy=False)
    levels[is_missing] = len(knots)
    return levels, np.column_stack([1 - fractions, fractions])


def list_sources(fields: Sequence[Field], cells: Floats) -> list[Source]:
    """Return the inputs that vary in `cells`, or a constant one if none does."""
    varying_sources = []
    for column, field in enumerate(fields):
        sources = [Source(field.name, column, 0.0, len(field.categories.names))]
        if field.kind == "date":
            span = np.fmax.reduce(cells[:, column]) - np.fmin.reduce(cells[:, column])
            cycles = [(cycle, period) for cycle, period in PERIODS.items() if span > 2 * period]
            sources += [Source(f"{field.name} ({cycle})", column, period) for cycle, period in cycles]
        for source in sources:
            values = source.read_values(cells)
            is_missing = np.isnan(values)
            is_partly_missing = is_missing.any() and not (is_missing.all() or source.period)
            if is_partly_missing or np.fmax.reduce(values) - np.fmin.reduce(values) > MIN_RANGE:
                varying_sources.append(source)
    return varying_sources or [Source("(constant)", 0, category_count=1)]


def choose_knots(values: Floats, segment_count: int) -> Floats:
    """Return quantiles of `values`, rounded to a fraction of their spacing so that they do not store a row's value."""
    ordered = np.sort(values[~np.isnan(values)])
    knots = ordered[np.diff(ordered, prepend=-np.inf) > MIN_RANGE]
    if len(knots) < 2:
        knots = np.array([0.0, 1.0])  # only the missing values vary
    elif len(knots) > segment_count + 1:
        quantiles = ordered[np.arange(segment_count + 1) * (len(ordered) - 1) // segment_count]
        knots = np.unique(knots[knots.searchsorted(quantiles, "right") - 1])
    spacings = np.diff(knots)
    grid = np.ldexp(0.125, np.frexp(np.minimum(np.append(spacings, np.inf), np.append(np.inf, spacings)))[1])
    steps = knots / np.maximum(grid, MIN_RANGE)
    steps = np.concatenate([np.floor(steps[:1]), np.rint(steps[1:-1]), np.ceil(steps[-1:])])
    return np.unique(steps * np.maximum(grid, MIN_RANGE))


def count_levels(knots: Floats, values: Floats) -> Floats:
    levels, weights = locate_values(knots, values)
    return np.bincount(levels.ravel(), weights.ravel(), len(knots) + 1).astype(np.float64, copy=False)


def compute_moments(values: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the variance along the first axis, in which each entry occurs `counts` times."""
    frequencies = (counts / (counts.sum() or 1)).reshape(-1, *[1] * (values.ndim - 1))
    mean = (frequencies * values).sum(axis=0)
    return mean, (frequencies * np.square(values - mean)).sum(axis=0)


def standardize_levels(values: Floats, counts: Floats) -> Floats:
    mean, variance = compute_moments(values, counts)
    return (values - mean) / (math.sqrt(variance) or 1)


def compute_scales(knots: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """Return each knot's position by value and by rank, both from about 0 to 1."""
    return (knots - knots[0]) / np.ptp(knots), (counts.cumsum() - counts / 2) / (counts.sum() or 1)


def _make_number_term(source: Source, values: Floats, segment_count: int) -> Term:
    """The spline has a random-walk prior, on a scale halfway between rank and value."""
    knots = choose_knots(values, segment_count)
    counts = count_levels(knots, values)
    positions, ranks = compute_scales(knots, counts[:-1])
    basis = standardize_levels(positions, counts[:-1])[:, None]
    priors = [Prior.LINEAR]
    if len(knots) > 2:
        ramps = np.tri(len(knots), len(knots) - 1, -1) * np.sqrt(np.diff(positions) + np.diff(ranks))
        means, variances = compute_moments(ramps, counts[:-1])
        basis = np.hstack([basis, (ramps - means) / (math.sqrt(variances.sum()) or 1)])
        priors += [Prior.SPLINE] * (len(knots) - 1)
    for part in basis[:, :1], basis[:, 1:]:
        part /= max(1, np.square(part).sum(axis=1).max() / MAX_SQUARED_LEVERAGE)
    basis = np.vstack([basis, np.zeros(len(priors))])  # a missing value has the mean effect, plus its own
    if counts[-1]:
        basis = np.column_stack([basis, np.arange(len(basis)) == len(knots)])
        priors.append(Prior.LEVEL)
    return Term(source, knots, basis, np.arange(len(basis), dtype=np.int64), np.array(priors, np.int64), counts)


def _make_category_term(source: Source, codes: Integers, level_count: int) -> Term:
    counts = np.bincount(codes, minlength=source.category_count + 1)
    level_count = min(level_count, int(np.count_nonzero(counts)))
    basis_rows = np.zeros(len(counts), np.int64)
    basis_rows[np.argsort(-counts, kind="stable")[:level_count]] = np.arange(1, level_count + 1)
    basis = np.eye(level_count + 1, level_count, -1)
    return Term(source, None, basis, basis_rows, np.full(level_count, Prior.LEVEL, np.int64), counts.astype(np.float64))


def _rank_sources(sources: Sequence[Source], columns: Sequence[Array], outcomes: Floats) -> list[int]:
    """Return the sources' indices, from the largest effect on `outcomes` to the smallest."""
    levels = [
        backfitting.Levels(values, source.category_count + 1)
        if source.category_count
        else backfitting.bin_values(values)
        for source, values in zip(sources, columns, strict=True)
    ]
    outcomes = np.ascontiguousarray(outcomes.T[: backfitting.MAX_OUTCOMES])
    effects = backfitting.fit_effects(levels, outcomes, [np.arange(outcomes.shape[1], dtype=np.int64)])
    pairs = zip(effects, levels, strict=True)
    sizes = np.array([backfitting.compute_total_effect_size(effect[:, 0], level.codes) for effect, level in pairs])
    return np.argsort(-sizes, kind="stable").tolist()  # type: ignore[no-any-return]


def _count_category_levels(segment_count: int) -> int:
    return max(2, MAX_LEVELS * segment_count * segment_count // (MAX_SEGMENTS * MAX_SEGMENTS))


def _choose_segment_counts(sources: Sequence[Source], columns: Sequence[Array], outcomes: Floats) -> dict[int, int]:
    """Return the finest resolution that the limit on coefficients allows, by the index of each source that is kept."""
    distinct_counts = np.array([len(np.unique(values)) for values in columns])
    is_category = np.array([source.category_count > 0 for source in sources])
    budget = min(MAX_COEFFICIENTS, max(MIN_COEFFICIENTS, len(outcomes)))
    for segment_count in range(MAX_SEGMENTS, MIN_SEGMENTS - 1, -1):
        limits = np.where(is_category, _count_category_levels(segment_count), segment_count + 1)
        costs = np.minimum(distinct_counts, limits)
        if costs.sum() <= budget:
            return dict.fromkeys(range(len(sources)), segment_count)
    order = _rank_sources(sources, columns, outcomes)[:MAX_TERMS]
    is_detailed = costs[order].cumsum() <= max(budget // 4, budget - len(order))
    return dict(sorted(zip(order, np.where(is_detailed, MIN_SEGMENTS, 1).tolist(), strict=True)))


def make_terms(sources: Sequence[Source], cells: Floats, outcomes: Floats) -> list[Term]:
    columns = [source.read_values(cells) for source in sources]
    return [
        _make_category_term(sources[index], columns[index], _count_category_levels(segment_count))
        if sources[index].category_count
        else _make_number_term(sources[index], columns[index], segment_count)
        for index, segment_count in _choose_segment_counts(sources, columns, outcomes).items()
    ]


def make_design(terms: Sequence[Term], cells: Floats, outcomes: Floats, n_jobs: int | None) -> Floats:
    """Return the matrix of a column of ones, each term's basis, and `outcomes`."""
    design = np.empty((len(cells), 1 + sum(len(term.priors) for term in terms) + outcomes.shape[1]))
    design[:, 0] = 1
    start = 1
    for term in terms:
        levels, weights = term.locate_rows(cells)
        combine_rows(term.basis, term.basis_rows[levels], weights, n_jobs, design[:, start : start + len(term.priors)])
        start += len(term.priors)
    design[:, start:] = outcomes
    return design
