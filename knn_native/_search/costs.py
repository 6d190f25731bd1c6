"""The cost model: the cost of each event that the kernels count, for each CPU family.

A cost is an event count times a constant, never a timing, so the choice of engine is deterministic. Every engine
returns the same result, so an inaccurate constant affects only speed. `python -m bench calibrate` measures a
`CostTable` for the current CPU.
"""

import math
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from knn_native import _native
from knn_native._metrics.registry import BOOLEAN_DISTANCES
from knn_native._native import BoundKind, DistanceKind, Event
from knn_native._types import Algorithm, Floats

FloatOrArray: TypeAlias = Any  # a float, or an array with one for each query
STRIP_ROWS = 8  # exact distances are computed for this many rows at once
CACHE_BYTES = 1 << 20
MAX_PACKET_SPEEDUP = 3.5
KEY_BOUND_COST = 10  # of reading one row's key in a tree's order
SMALL_TREE_ROWS = 1024  # a smaller tree has so few leaves that a packet visits nearly all of them


class EngineKind(Enum):
    TREE = "kd-tree"
    EXACT_SCAN = "exact distance to every row"
    FLOAT32_SCAN = "scan behind a float32 lower bound"
    INT8_SCAN = "scan behind an int8 lower bound"
    PROJECTED_SCAN = "scan behind an int8 lower bound on a few principal directions"
    INVERTED_INDEX = "inverted index of sparse rows"


class IndexConfig(NamedTuple):
    """The metric, algorithm and k that an index is built for."""

    distance: DistanceKind = DistanceKind.L2
    p: float = 2.0
    algorithm: Algorithm = "auto"
    k: int = 5


class Shape(NamedTuple):
    n_samples: int
    n_features: int
    itemsize: int = 8


class CostTable(NamedTuple):
    """Costs in cycles at 3 GHz. A "term" is one feature of one distance, for a strip of eight rows."""

    neighbor: float  # selecting, sorting and writing each neighbour that is returned
    tree_visit: float  # a node or a leaf, without its terms
    tree_term: float
    screened_term: float  # in float32, for one query
    key_step: float  # comparing a packet's hit with one vector of keys
    tree_miss: float  # added to a term when the tree does not fit in the cache
    offer: float  # a row that is offered to the collector
    scanned_term: float  # in the exact scan
    scanned_strip: float  # the exact scan's overhead per strip, excluding its terms
    float32_term: float  # of a lower bound
    int8_term: float
    int8_strip: float  # scaling and testing a strip's int8 products
    candidate: float  # a row that passes a lower bound
    refined_term: float  # of a candidate's exact distance
    refined_miss: float  # added to `refined_term` when the rows do not fit in the cache


AVX512 = CostTable(
    neighbor=55.0,
    tree_visit=340.0,
    tree_term=8.0,
    screened_term=2.5,
    key_step=4.6,
    tree_miss=5.1,
    offer=75.0,
    scanned_term=3.9,
    scanned_strip=3.8,
    float32_term=0.72,
    int8_term=0.26,
    int8_strip=4.3,
    candidate=200.0,
    refined_term=7.4,
    refined_miss=27.0,
)
AVX2 = CostTable(
    neighbor=19.0,
    tree_visit=150.0,
    tree_term=4.5,
    screened_term=0.88,
    key_step=1.0,
    tree_miss=0.19,
    offer=38.0,
    scanned_term=3.3,
    scanned_strip=3.2,
    float32_term=0.52,
    int8_term=0.18,
    int8_strip=3.3,
    candidate=100.0,
    refined_term=5.1,
    refined_miss=2.7,
)
SSE2 = CostTable(
    neighbor=9.8,
    tree_visit=190.0,
    tree_term=5.1,
    screened_term=2.6,
    key_step=2.8,
    tree_miss=0.67,
    offer=43.0,
    scanned_term=5.0,
    scanned_strip=13.0,
    float32_term=1.6,
    int8_term=9.2,
    int8_strip=21.0,
    candidate=110.0,
    refined_term=6.8,
    refined_miss=5.8,
)


def _extrapolate_cost_table(measured: CostTable, width: float) -> CostTable:
    """Estimate the table of an unmeasured CPU family whose vectors are `width` times as wide as `measured`'s."""
    return measured._replace(
        tree_term=measured.tree_term / width**0.5,
        screened_term=measured.screened_term / width**0.5,
        scanned_term=measured.scanned_term / width,
        float32_term=measured.float32_term / width,
        int8_term=measured.float32_term / width / 4,  # its dot product takes four int8 pairs for one float32 pair
        int8_strip=measured.int8_strip / width,
        refined_term=measured.refined_term / width**0.5,
    )


COST_TABLES = {
    "baseline": SSE2,
    "dotprod": _extrapolate_cost_table(SSE2, width=1),
    "avx2": AVX2,
    "avxvnni": _extrapolate_cost_table(AVX2, width=1),
    "avx512": AVX512,
    "avx512vnni": _extrapolate_cost_table(AVX2, width=2),
}
L2_BOUNDED_DISTANCES = (DistanceKind.L2, DistanceKind.COSINE)  # these use the same bounds, including int8
INT8_DISTANCES = (*L2_BOUNDED_DISTANCES, DistanceKind.INNER_PRODUCT)
FLOAT32_BOUNDS = {
    **dict.fromkeys(INT8_DISTANCES, BoundKind.FLOAT32_DOT),
    DistanceKind.L1: BoundKind.FLOAT32_MIN,
    DistanceKind.LINF: BoundKind.FLOAT32_MAX,
    DistanceKind.HAMMING: BoundKind.FLOAT32_MISMATCH,
    DistanceKind.LP: BoundKind.FLOAT32_MAX,
}
# The distances that a tree's bounding boxes can bound. All others use a scan.
TREE_DISTANCES = {*FLOAT32_BOUNDS, DistanceKind.CANBERRA, DistanceKind.BRAY_CURTIS} - {DistanceKind.INNER_PRODUCT}
SCREENED_DISTANCES = (*L2_BOUNDED_DISTANCES, DistanceKind.L1, DistanceKind.LINF)  # the tree searches these in packets

_PANEL_ITEMSIZES = {EngineKind.INT8_SCAN: 1, EngineKind.FLOAT32_SCAN: 4}
_TERM_COSTS = {DistanceKind.LP: 6, DistanceKind.CANBERRA: 3, DistanceKind.BRAY_CURTIS: 2, DistanceKind.NAN_L2: 1.5}


def get_cost_table() -> CostTable:
    isa = _native.kernels.__name__.rpartition(".")[2]
    # The amx module runs the VNNI tile on single queries and small batches, which the same engine must serve.
    return COST_TABLES["avx512vnni" if isa == "amx" else isa]


def estimate_packet_speedup(config: IndexConfig, shape: Shape) -> float:
    """Return the tree's speedup of a batch over single queries, which are what the planner probes with."""
    if config.distance not in SCREENED_DISTANCES or config.k > _native.kernels.get_max_packet_k(shape.n_features):
        return 1.0
    return 2.0 if shape.n_samples >= SMALL_TREE_ROWS else 1.25


def estimate_batch_cost(table: CostTable, config: IndexConfig, shape: Shape, single_query_cost: float) -> float:
    """Return the tree's cost per query in a batch. In the worst case a packet screens every row, which is cheap.

    The same tree must also serve single queries, for which a scan is faster. So the speedup is capped at
    `MAX_PACKET_SPEEDUP`, and near ties favour the scan.
    """
    speedup = estimate_packet_speedup(config, shape)
    if speedup == 1:
        return single_query_cost
    strip_cost = shape.n_features * table.screened_term + table.tree_visit / 48
    selection_cost = config.k * (table.offer + 3 * table.neighbor)
    worst_case_cost = shape.n_samples / STRIP_ROWS * strip_cost + table.tree_visit + selection_cost
    worst_case_cost *= 1.15 + _estimate_miss_rate(shape)
    return min(single_query_cost / speedup, max(worst_case_cost, single_query_cost / MAX_PACKET_SPEEDUP))


def estimate_build_cost(n_samples: int, n_features: int) -> float:
    """Return a rough cost for any engine and CPU. It determines only thread counts and search budgets."""
    return n_samples * (150 + 5 * n_features)


def _estimate_miss_rate(shape: Shape) -> float:
    """Return the cache miss rate: 0 if the rows fit in the cache, and 1 from 32 times `CACHE_BYTES`."""
    size = shape.n_samples * shape.n_features * shape.itemsize
    return 0.0 if size < CACHE_BYTES else 0.4 if size < 32 * CACHE_BYTES else 1.0


def _count_exact_terms(config: IndexConfig, shape: Shape) -> float:
    """Return the work of one exact distance, in units of one squared difference."""
    if config.distance in BOOLEAN_DISTANCES:
        return 3 + shape.n_features / 32
    return shape.n_features * _TERM_COSTS.get(config.distance, 1)


def _estimate_bound_cost(table: CostTable, kind: EngineKind, config: IndexConfig, n_features: int) -> float:
    """Return the cost of one strip's lower bounds. A non-Euclidean term takes 2 or 3 instructions, a product 1."""
    if kind is not EngineKind.FLOAT32_SCAN:
        return table.int8_strip + n_features * table.int8_term
    factor = {BoundKind.FLOAT32_DOT: 1, BoundKind.FLOAT32_MIN: 1.2}.get(FLOAT32_BOUNDS[config.distance], 1.6)
    return (2 + n_features) * table.float32_term * factor


def _estimate_refine_cost(table: CostTable, config: IndexConfig, shape: Shape) -> float:
    return (
        _count_exact_terms(config, shape) * table.refined_term
        + shape.n_features * _estimate_miss_rate(shape) * table.refined_miss
    )


def _estimate_encoding_cost(table: CostTable, kind: EngineKind, n_features: int) -> float:
    """Return the cost of encoding a query for a scan, significant on a few hundred rows. Quantising doubles it."""
    return n_features * table.refined_term * (0.6 if kind is EngineKind.FLOAT32_SCAN else 1.2)


def compute_event_costs(
    table: CostTable, kind: EngineKind, config: IndexConfig, shape: Shape, n_projected: int | None = None
) -> Floats:
    """Return the cost of each `Event`. The result is linear in `table`, so that calibration can fit the table."""
    term_count = _count_exact_terms(config, shape)
    event_costs = np.zeros(len(Event))
    event_costs[Event.QUERY] = 2 * table.neighbor
    event_costs[Event.NEIGHBOR] = table.neighbor
    event_costs[Event.OFFER] = table.offer
    if kind is EngineKind.TREE:
        miss_cost = _estimate_miss_rate(shape) * table.tree_miss
        event_costs[Event.NODE_VISIT] = event_costs[Event.LEAF_VISIT] = table.tree_visit
        event_costs[Event.KEY_STEP] = table.key_step
        event_costs[Event.REFINED_GROUP] = _estimate_refine_cost(table, config, shape)
        event_costs[Event.EXACT_STRIP] = shape.n_features * miss_cost + term_count * table.tree_term
        event_costs[Event.SCREENED_STRIP] = shape.n_features * (miss_cost / 4 + table.screened_term)
    elif kind is EngineKind.EXACT_SCAN:
        event_costs[Event.SCANNED_STRIP] = table.scanned_strip + term_count * table.scanned_term
    elif kind is EngineKind.INVERTED_INDEX:  # the only sparse engine, so these determine only the thread count
        event_costs[Event.POSTING] = event_costs[Event.SCANNED_STRIP] = 1.5
        event_costs[Event.CANDIDATE] = 10
        event_costs[Event.MERGED_VALUE] = 4 * _TERM_COSTS.get(config.distance, 1)
    else:
        strip_count = _native.kernels.ROWS_PER_PANEL / STRIP_ROWS
        strip_cost = _estimate_bound_cost(table, kind, config, n_projected or shape.n_features)
        event_costs[Event.PANEL] = strip_count * strip_cost
        event_costs[Event.QUERY] += _estimate_encoding_cost(table, kind, shape.n_features)
        event_costs[Event.PANEL_HIT] = table.candidate * 0.6
        event_costs[Event.CANDIDATE] = table.candidate / 40
        event_costs[Event.REFINED_GROUP] = 4 * table.candidate + _estimate_refine_cost(table, config, shape)
        # Rescreening a row reads a quarter of the bytes that refining it does.
        event_costs[Event.RESCREENED] = event_costs[Event.REFINED_GROUP] / STRIP_ROWS / 4
    return event_costs


def estimate_min_scan_cost(table: CostTable, kind: EngineKind, config: IndexConfig, shape: Shape) -> float:
    """Return the cost of one query, assuming that the fewest possible rows pass the scan's bound."""
    strip_count = shape.n_samples / STRIP_ROWS
    selection_cost = config.k * table.neighbor
    if kind is EngineKind.EXACT_SCAN:
        offer_count = min(shape.n_samples, config.k * (1 + (shape.n_samples // config.k).bit_length()))
        return (
            strip_count * (table.scanned_strip + _count_exact_terms(config, shape) * table.scanned_term)
            + offer_count * table.offer
            + selection_cost
        )
    refined_count = min(shape.n_samples, 8 + 1.3 * config.k + shape.n_samples**0.25)
    refine_cost = refined_count * (1.5 * table.candidate + _estimate_refine_cost(table, config, shape) / STRIP_ROWS)
    bound_cost = _estimate_encoding_cost(table, kind, shape.n_features)
    bound_cost += strip_count * _estimate_bound_cost(table, kind, config, shape.n_features)
    return bound_cost + refine_cost + selection_cost


def estimate_tree_cost(table: CostTable, config: IndexConfig, shape: Shape) -> float:
    """Return the cost of one query in a tree that is too small or low-dimensional to be worth probing."""
    visit_count = max(2.0, math.log2(shape.n_samples) / 4) * (1 + _estimate_miss_rate(shape))
    return float((visit_count * table.tree_visit + config.k * table.neighbor) * 1.3 ** min(shape.n_features, 8))


def is_projection_worthwhile(config: IndexConfig, shape: Shape) -> bool:
    """Return whether to try a projection. Its PCA takes about 30 ms, and about 50 * k rows pass its bound.

    The cost table is not used: a CPU with a faster plain scan could otherwise skip an even faster projection.
    """
    is_large = shape.n_features >= 192 and shape.n_samples * shape.n_features >= 8_000_000
    return is_large and shape.n_samples >= 1000 * config.k and config.distance in L2_BOUNDED_DISTANCES


def _apply_soft_limit(cost: FloatOrArray, limit: float) -> FloatOrArray:
    """Return a smooth minimum of `cost` and `limit`."""
    return cost * limit / (cost + limit)


class FilterCosts:
    """The cost of each strategy for a filtered search of one index."""

    def __init__(self, kind: EngineKind, config: IndexConfig, shape: Shape, unfiltered_cost: float) -> None:
        self._shape = shape
        self._k = config.k
        self._unfiltered_cost = unfiltered_cost
        self._is_tree = kind is EngineKind.TREE
        # A scan for a single query reads its panels from memory, at about 4 bytes a cycle.
        panel_itemsize = _PANEL_ITEMSIZES.get(kind, 0)
        self._streaming_cost = shape.n_samples * shape.n_features * panel_itemsize * _estimate_miss_rate(shape) / 4
        self._batch_factor = 0.8 / estimate_packet_speedup(config, shape)  # relative to a single query
        cache_lines_per_row = 1 + shape.n_features * shape.itemsize / 64
        self._rejection_cost = 8 if 8 * shape.n_samples < CACHE_BYTES else 30  # of reading a candidate's keys at random
        self._fetch_cost = 4 + (1 + 6 * _estimate_miss_rate(shape)) * cache_lines_per_row
        self._distance_cost = 4 + (8 if kind is EngineKind.INVERTED_INDEX else 0.6) * _count_exact_terms(config, shape)

    def estimate_index_search(self, allowed_count: FloatOrArray, k: int | None, n_queries: int) -> FloatOrArray:
        """Return the cost of one query in the full index. `k` is None for a radius search."""
        unfiltered_cost = self._unfiltered_cost
        n_samples, n_features, _ = self._shape
        if k is None:
            return unfiltered_cost
        fetch_factor = n_samples / (allowed_count + 1) * k / self._k
        if self._is_tree:  # it searches as far as for `dilution * k` neighbours, at most every row
            traversal_cost = _apply_soft_limit(
                unfiltered_cost * (0.2 + fetch_factor**0.7), n_samples * (16 + n_features)
            )
            return traversal_cost if n_queries < 16 else traversal_cost * self._batch_factor
        scan_cost = max(unfiltered_cost * (1.5 if n_queries < 16 else 1), self._streaming_cost / n_queries)
        return scan_cost + _apply_soft_limit(300 * self._k * fetch_factor, 10 * n_samples)  # for the extra filter tests

    def estimate_list_search(
        self, candidate_count: FloatOrArray, allowed_count: FloatOrArray, are_cached: bool = False
    ) -> FloatOrArray:
        """Return the cost of one query that filters each candidate and computes the allowed rows' distances."""
        per_row = self._distance_cost if are_cached else self._distance_cost + self._fetch_cost
        selection_cost = _apply_soft_limit(50 * allowed_count, 600 * self._k)
        rejection_cost = self._rejection_cost * (candidate_count - allowed_count)
        return 500 + rejection_cost + allowed_count * (8 + per_row) + selection_cost

    def estimate_subset_search(self, allowed_count: float, n_queries: int) -> float:
        """Return the total cost of building an index of the allowed rows and searching it for `n_queries`."""
        n_samples, n_features, _ = self._shape
        build_cost = (
            500_000 + 4 * allowed_count * self._fetch_cost + estimate_build_cost(int(allowed_count), n_features)
        )
        fraction = allowed_count / n_samples
        search_cost = self._unfiltered_cost * (self._batch_factor * fraction**0.3 if self._is_tree else fraction)
        search_cost = min(search_cost, allowed_count * self._distance_cost / 4)  # a scan is no slower than this
        return build_cost + n_queries * (1000 + self._k * n_features + search_cost)
