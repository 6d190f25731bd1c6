"""A `LocalIndex` as plain values and arrays, and its restoration without a build. docs/format.md defines the keys.

The engines validate their own counts and indices. This module validates the floats, as far as a search needs in order
to terminate and to return k distinct rows. It does not prove that a bound is correct for the rows.
"""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from knn_native import _native
from knn_native._search import engines, planner
from knn_native._search.bound_tuning import BoundTuning
from knn_native._search.costs import EngineKind, IndexConfig
from knn_native._search.engines import SavedEngine
from knn_native._search.index import LocalIndex
from knn_native._sparse import Rows, SparseRows
from knn_native._types import Array
from knn_native._utils.chunks import ceil_div
from knn_native._validation.limits import MAX_MAGNITUDE

# Increment this when any engine's blocks change in meaning, or in the constants of src/ that shape them.
LAYOUT_VERSION = 1
_SCAN_KINDS = (EngineKind.FLOAT32_SCAN.name, EngineKind.INT8_SCAN.name, EngineKind.PROJECTED_SCAN.name)
_MAX_COST = 1e18
# src/scan/bound.pxd encodes coordinates up to 2**40, in at most 2**20 features. These limits keep a score from being
# NaN or -infinity, so every row is a candidate until k rows have been found.
_MAX_COORDINATE = 2.0**41
_MIN_BIAS_TERM = -(2.0**110)
_MAX_SCALE = 2.0**480


def describe_layout(kind_name: object) -> dict[str, object]:
    """Return what the blocks of this kind of engine depend on. Only the scans depend on the instruction set."""
    scan_layout = _native.kernels.SCAN_LAYOUT if kind_name in _SCAN_KINDS else None
    return {"version": LAYOUT_VERSION, "byte_order": sys.byteorder, "scan": scan_layout}


def has_slot_order(kind_name: object) -> bool:
    """Return whether this kind of engine is saved with its rows in slot order, instead of their original order."""
    return kind_name in (*_SCAN_KINDS, EngineKind.INVERTED_INDEX.name)


def serialize_index(index: LocalIndex) -> tuple[Rows, dict[str, object]]:
    """Return the rows in the order that the engine reads them, and the other entries.

    `index` must have one segment, and no removed rows.
    """
    (engine,) = index.segments
    factory = index.factory
    rows, slots, blocks = engine.serialize()
    return rows, {
        "kind": factory.kind.name,
        "cost": float(index.cost),
        "tuning": factory.tuning and tuple(factory.tuning),
        "projection": factory.projection and factory.projection.arguments,
        "slots": slots,
        "blocks": dict(sorted(blocks.items())),
    }


def deserialize_index(saved: Mapping[str, Any], rows: Rows, config: IndexConfig, is_trusted: bool) -> LocalIndex:
    """Return an index that references `rows` and the arrays in `saved`. The values of `rows` must be valid."""
    kind = EngineKind[saved["kind"]]
    if isinstance(rows, SparseRows) != (kind is EngineKind.INVERTED_INDEX):
        raise ValueError(f"index['kind'] must be INVERTED_INDEX if, and only if, the rows are sparse, got {kind.name}")
    cost = saved["cost"]
    if type(cost) is not float or not 0 <= cost <= _MAX_COST:
        raise ValueError(f"index['cost'] must be a float in [0, {_MAX_COST:g}], got {cost!r}")
    tuning = _read_tuning(*saved["tuning"]) if kind.name in _SCAN_KINDS else None
    projection = _read_projection(*saved["projection"]) if kind is EngineKind.PROJECTED_SCAN else None
    factory = engines.create_factory(kind, config, rows, tuning, projection)
    blocks = saved["blocks"]
    engine = factory.build(rows, 1, SavedEngine(blocks, saved["slots"], is_trusted))
    if not is_trusted and kind is EngineKind.TREE:
        _check_tree_values(blocks, np.float64 if rows.itemsize == 8 else np.float32)
    elif not is_trusted and tuning:
        _check_scan_values(blocks, kind, len(rows))
    budget = planner.compute_budget(config, planner.Choice(factory, engine, cost))
    return LocalIndex(config, factory, [engine], cost, budget)


def _check_magnitudes(values: Array, name: str, limit: float) -> None:
    if not _native.kernels.is_bounded(values.reshape(-1, 1), limit):
        raise ValueError(f"the index's {name} must have values in [{-limit:g}, {limit:g}]")


def _read_tuning(center: Any, scale: Any, alignment: Any, balance: Any) -> BoundTuning:
    """The engine checks `alignment` and `balance`."""
    _check_magnitudes(center, "center", 2 * MAX_MAGNITUDE)
    if not 0 < scale <= _MAX_SCALE:
        raise ValueError(f"the index's scale must be in (0, {_MAX_SCALE:g}], got {scale!r}")
    return BoundTuning(center, scale, alignment, balance)


def _read_projection(basis: Any, skew: Any, *row_tuning: Any) -> "_native.kernels.Projection":
    _check_magnitudes(basis, "basis", 2)
    if not skew >= 0:
        raise ValueError(f"the index's skew must be at least 0, got {skew!r}")
    return _native.kernels.Projection(basis, skew, *_read_tuning(*row_tuning))


def _check_tree_values(blocks: Mapping[str, Array], dtype: type[np.floating[Any]]) -> None:
    """Exact rdists must be finite for the sort. A screened value may have overflowed, but must not be NaN."""
    for name in "strips", "boxes":
        _check_magnitudes(blocks[name].view(dtype), name, MAX_MAGNITUDE)
    if "center" in blocks:
        _check_magnitudes(blocks["center"].view(np.float64), "center", MAX_MAGNITUDE)
    for name in blocks.keys() & {"screened", "screened_boxes"}:
        if math.isnan(blocks[name].view(np.float32).max()):
            raise ValueError(f"the index's {name} must not have NaN")


def _check_scan_values(blocks: Mapping[str, Array], kind: EngineKind, row_count: int) -> None:
    """src/scan/panel.pxd and codes.pxd define the layouts. Any int8 code is valid."""
    panel_rows = _native.kernels.ROWS_PER_PANEL
    lines = blocks["lines"].view(np.float32).reshape(ceil_div(row_count, panel_rows), -1, panel_rows)
    if kind is EngineKind.FLOAT32_SCAN:
        factors, bias_terms = lines[:, :-1], lines[:, -1]
    else:
        factors, bias_terms = lines[:, -1], lines[:, -2]
    _check_score_terms(factors, bias_terms.ravel()[:row_count], "lines")
    if kind is EngineKind.PROJECTED_SCAN:
        words = blocks["codes"].view(np.float32).reshape(row_count, -1)
        _check_score_terms(words[:, -2], words[:, -1], "codes")


def _check_score_terms(factors: Array, bias_terms: Array, name: str) -> None:
    """`factors` are coordinates, or the steps of int8 codes."""
    if not (factors.min() >= -_MAX_COORDINATE and factors.max() <= _MAX_COORDINATE):
        raise ValueError(f"the index's {name} must have coordinates and steps within {_MAX_COORDINATE:g} of 0")
    if not bias_terms.min() >= _MIN_BIAS_TERM:
        raise ValueError(f"the index's {name} must have bias terms of at least {_MIN_BIAS_TERM:g}")
