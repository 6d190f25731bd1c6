"""Factories for each kind of engine."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from knn_native import _native
from knn_native._metrics.registry import BOOLEAN_DISTANCES
from knn_native._native import BoundKind, DistanceKind
from knn_native._search import costs
from knn_native._search.bound_tuning import BoundTuning, tune_bound, tune_product_bound, tune_projection
from knn_native._search.costs import EngineKind, IndexConfig, Shape
from knn_native._sparse import Rows, SparseRows
from knn_native._types import Array, Floats

Engine: TypeAlias = "_native.kernels.Engine"


class SavedEngine(NamedTuple):
    """The arrays from `Engine.serialize`, with which an engine is restored instead of built."""

    blocks: Mapping[str, Array]
    slots: Array
    is_trusted: bool  # if so, only the arrays' sizes are validated


class EngineFactory(NamedTuple):
    """A kind of engine with settings fitted to the rows. Appended segments reuse the factory."""

    kind: EngineKind
    build: Callable[..., Engine]  # takes rows (dense or sparse, as fitted), a thread count and any `SavedEngine`
    event_costs: Floats  # of each `Event`
    shape: Shape = Shape(1, 1)  # of the fitted rows; if sparse, n_features is the mean stored row length
    tuning: BoundTuning | None = None
    projection: "_native.kernels.Projection | None" = None


def make_searcher(
    config: IndexConfig, factory: EngineFactory, segments: tuple[Engine, ...], removed: Array | None = None
) -> "_native.kernels.Searcher":
    return _native.kernels.Searcher(segments, config.distance, config.p, factory.event_costs, removed)


def make_engine_factory(
    kind: EngineKind, config: IndexConfig, rows: Rows, typical_rdist: float = math.inf, basis: Array | None = None
) -> EngineFactory:
    """Fit a factory to `rows`. `typical_rdist` is between neighbours, if known. A projected scan needs `basis`."""
    if isinstance(rows, SparseRows) or kind in (EngineKind.TREE, EngineKind.EXACT_SCAN):
        return create_factory(kind, config, rows)
    if config.distance == DistanceKind.INNER_PRODUCT:
        return create_factory(kind, config, rows, tune_product_bound(rows))
    if basis is None:
        return create_factory(kind, config, rows, tune_bound(rows, typical_rdist))
    projection, tuning = tune_projection(rows, basis, typical_rdist)
    return create_factory(kind, config, rows, tuning, projection)


def create_factory(
    kind: EngineKind,
    config: IndexConfig,
    rows: Rows,
    tuning: BoundTuning | None = None,
    projection: "_native.kernels.Projection | None" = None,
) -> EngineFactory:
    """Return a factory with these settings, which only a scan with a bound has. Only the size of `rows` is read."""
    kernels = _native.kernels
    shape = Shape(len(rows), rows.shape[1], rows.itemsize)
    n_projected = len(tuning.center) if tuning and projection else None
    event_costs = costs.compute_event_costs(costs.get_cost_table(), kind, config, shape, n_projected)
    if isinstance(rows, SparseRows):
        shape = shape._replace(n_features=1 + len(rows.values) // len(rows))

    def build_engine(rows: Any, thread_count: int, saved: SavedEngine | None = None) -> Engine:
        if isinstance(rows, SparseRows):
            return kernels.SparseEngine(rows, config.distance, saved=saved)
        if kind is EngineKind.TREE:
            return kernels.TreeEngine(rows, config.distance in costs.SCREENED_DISTANCES, thread_count, saved=saved)
        if kind is EngineKind.EXACT_SCAN:
            return kernels.ExactScanEngine(rows, thread_count, config.distance in BOOLEAN_DISTANCES, saved=saved)
        assert tuning is not None
        bound = costs.FLOAT32_BOUNDS[config.distance] if kind is EngineKind.FLOAT32_SCAN else BoundKind.INT8_DOT
        is_product = config.distance == DistanceKind.INNER_PRODUCT
        return kernels.ScanEngine(rows, bound, *tuning, thread_count, projection, saved=saved, is_product=is_product)

    return EngineFactory(kind, build_engine, event_costs, shape, tuning, projection)
