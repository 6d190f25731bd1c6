"""Helpers that build and search an index with a specified engine, bypassing the planner's choice."""

import gc

import numpy as np

from knn_native import _native
from knn_native._metrics.registry import Metric
from knn_native._metrics.space import Space
from knn_native._native import Event
from knn_native._search import engines, planner
from knn_native._search.bound_tuning import sample_rows
from knn_native._search.costs import EngineKind, FilterCosts, IndexConfig
from knn_native._search.index import LocalIndex
from knn_native._search.interface import TopK
from knn_native._validation.arrays import as_numbers
from knn_native._validation.limits import MAX_MAGNITUDE

ENGINES = {
    "tree": EngineKind.TREE,
    "exact": EngineKind.EXACT_SCAN,
    "float32": EngineKind.FLOAT32_SCAN,
    "int8": EngineKind.INT8_SCAN,
    "projected": EngineKind.PROJECTED_SCAN,
}
MIN_PROJECTED_FEATURES = 16


def as_valid_rows(rows):
    return as_numbers(np.asarray(rows), "X", None, MAX_MAGNITUDE)


def normalize_rows(rows, are_queries=False):
    """Return the unit rows that `DistanceKind.COSINE` requires."""
    return Space(rows.shape[1], Metric("cosine")).transform(rows, are_queries, 1)


def _compute_principal_directions(rows):
    """Return a projection basis. Its residual is near zero for some of `hard_data.CASES` and large for others."""
    sampled_rows = rows[:200]
    if rows.dtype != np.float32:
        sampled_rows = sampled_rows / max(np.abs(sampled_rows).max(), 1e-300)
    direction_count = max(MIN_PROJECTED_FEATURES, min(rows.shape[1] // 2, 127))
    directions = np.linalg.svd(sampled_rows, full_matrices=len(sampled_rows) < direction_count)[2]
    return directions[:direction_count].astype(np.float32, order="C")


def build_index(rows, engine, thread_count=1, config=None):
    rows = as_valid_rows(rows)
    config = config or IndexConfig()
    basis = _compute_principal_directions(rows) if engine == "projected" else None
    typical_rdist = planner.estimate_pruning(config, rows, sample_rows(rows, 8))[1]
    factory = engines.make_engine_factory(ENGINES[engine], config, rows, typical_rdist, basis)
    segment = factory.build(rows, thread_count)
    # An engine's projection is not exposed as an attribute, but `gc.get_referents` lists it.
    has_projection = any(isinstance(referent, _native.kernels.Projection) for referent in gc.get_referents(segment))
    assert has_projection == (basis is not None)
    return LocalIndex(config, factory, [segment], 1000)


def find_nearest(index, queries, k, n_jobs=1):
    neighbors = index.search(as_valid_rows(queries), TopK(k=k, n_jobs=n_jobs))
    return neighbors.rdist, neighbors.indices


def count_events(index, queries, k=10):
    events = np.zeros(len(Event))
    index.searcher.find_nearest(as_valid_rows(queries), k, 1, events=events)
    return events


def compute_search_cost(index, queries, k=10):
    return count_events(index, queries, k) @ index.factory.event_costs


FILTER_STRATEGIES = ["estimate_index_search", "estimate_list_search", "estimate_subset_search"]


def prefer_filter_strategy(monkeypatch, strategy):
    """Multiply the estimated cost of every filtered-search strategy other than `strategy` by 1e6."""

    def inflate_cost(estimate_cost):
        return lambda *arguments, **options: 1e6 * estimate_cost(*arguments, **options)

    for name in set(FILTER_STRATEGIES) - {strategy}:
        monkeypatch.setattr(FilterCosts, name, inflate_cost(getattr(FilterCosts, name)))
