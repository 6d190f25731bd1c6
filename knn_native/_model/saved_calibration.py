"""Serializes a model's interval calibration, and validates a saved one. docs/format.md defines the keys."""

import math
import sys
from typing import Any, NamedTuple, Protocol

import numpy as np

from knn_native._model.bounds import NeighborCalibration, NeighborCalibrator, make_neighbor_calibrator
from knn_native._model.calibration import (
    CalibrationCache,
    CalibrationState,
    Calibrator,
    Epoch,
    SharedUsage,
    Usage,
)
from knn_native._model.config import ModelConfig
from knn_native._model.model import NeighborsModel
from knn_native._model.serialization import Contents
from knn_native._tuning.conformal import SortedScores
from knn_native._tuning.filtered_intervals import BinEdges, OutputCalibration, ScoreBin, list_calibration_ks
from knn_native._tuning.intervals import Calibration
from knn_native._types import Floats
from knn_native._validation.limits import MAX_ROWS

_RULE_PARAMETERS = ("weights", "ties", "aggregate", "alpha", "prior_slopes", "distance_power")
_POSITIVE = (math.ulp(0), math.inf)
_NOT_NAN = (-math.inf, math.inf)


def _make_error(key: str, requirement: str) -> ValueError:
    return ValueError(f"calibration: {key!r} must be {requirement}")


def _read_entry(saved: Any, key: str) -> Any:
    if not isinstance(saved, dict) or key not in saved:
        raise ValueError(f"calibration: expected a dict with the key {key!r}")
    return saved[key]


def _read_integer(saved: Any, key: str, low: int, high: int) -> int:
    value = _read_entry(saved, key)
    if type(value) is not int or not low <= value <= high:
        raise _make_error(key, f"an integer in [{low}, {high}]")
    return value


def _read_float(saved: Any, key: str, limits: tuple[float, float]) -> float:
    value = _read_entry(saved, key)
    if type(value) is not float or not limits[0] <= value <= limits[1]:
        raise _make_error(key, f"a float in [{limits[0]:g}, {limits[1]:g}]")
    return value


def _read_floats(saved: Any, key: str, shape: tuple[int, ...], limits: tuple[float, float] = _NOT_NAN) -> Floats:
    """A first length of -1 in `shape` accepts any length."""
    values = _read_entry(saved, key)
    is_valid = isinstance(values, np.ndarray) and values.dtype == np.float64 and values.ndim == len(shape)
    is_valid = is_valid and values.shape[1:] == shape[1:] and shape[0] in (-1, len(values))
    if not (is_valid and ((values >= limits[0]) & (values <= limits[1])).all()):
        raise _make_error(key, f"a float64 array of shape {shape} with values in [{limits[0]:g}, {limits[1]:g}]")
    return np.asarray(values)


def _read_sorted_runs(saved: Any, key: str, sizes_key: str, run_count: int, min_size: int) -> list[Floats]:
    """Split the array at `key` into `run_count` ascending runs, whose lengths are at `sizes_key`."""
    values = _read_floats(saved, key, (-1,))
    sizes = _read_entry(saved, sizes_key)
    is_valid = isinstance(sizes, np.ndarray) and sizes.dtype == np.int64 and sizes.shape == (run_count,)
    if not (is_valid and sizes.min() >= min_size and sum(sizes.tolist()) == len(values)):
        raise _make_error(sizes_key, f"{run_count} integers of at least {min_size} that sum to {len(values)}")
    stops = sizes.cumsum().tolist()
    if not set((np.flatnonzero(values[1:] < values[:-1]) + 1).tolist()) <= set(stops):
        raise _make_error(key, f"ascending within each run of {sizes_key!r}")
    return [values[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def read_scores(saved: Any, row_shape: tuple[int, ...], min_count: int) -> SortedScores:
    scores = _read_floats(saved, "scores", (-1, *row_shape))
    if len(scores) < min_count or (scores[1:] < scores[:-1]).any():
        raise _make_error("scores", f"at least {min_count} ascending values")
    return SortedScores(scores)


class Codec(Protocol):
    """Converts one kind of calibrator and its values to plain dicts and arrays, and back."""

    def serialize_calibrator(self, calibrator: Any) -> dict[str, object]: ...

    def serialize_values(self, values: Any) -> dict[str, object]: ...

    def deserialize_calibrator(self, saved: Any) -> Calibrator: ...

    def deserialize_values(self, saved: Any, calibrator: Any) -> Any: ...


def serialize_calibration(
    model: NeighborsModel, calibrator: Calibrator | None, codec: Codec, is_complete: bool, n_jobs: int | None
) -> dict[str, object]:
    """Return the "calibration" entry, or nothing if there is no state to keep. `calibrator` is the model's own.

    With `is_complete`, every calibration is computed, and the loaded model's writes will keep them all current.
    """
    state = model.calibration
    if state is None or not (is_complete or state.usage.value):
        return {}
    usage = Usage.FILTERED if is_complete else state.usage.value
    if is_complete and calibrator:
        state.prepare_values(model, calibrator, usage, n_jobs)
    current, epoch = state.current, state.epoch
    saved_current = saved_epoch = None
    if current and current.matches(calibrator) and current.values is not None:
        saved_current = _serialize_cache(current.calibrator, current.values, codec)
    if epoch and epoch.cache.matches(calibrator):
        saved_epoch = _serialize_cache(epoch.cache.calibrator, epoch.get_values(), codec) | {
            "rows": epoch.row_count,
            "changed_rows": epoch.changed_count,
            "removed_rows": epoch.removed_count,
            "target_limits": epoch.target_limits,
        }
    return {"calibration": {"usage": int(usage), "epoch": saved_epoch, "current": saved_current}}


def _serialize_cache(calibrator: Calibrator, values: Any, codec: Codec) -> dict[str, object]:
    return {"rule": codec.serialize_calibrator(calibrator), "values": codec.serialize_values(values)}


def restore_calibration(contents: Contents, model: NeighborsModel, codec: Codec) -> NeighborsModel:
    """Return `model` with the saved calibration. Without one, the first interval computes it."""
    if "calibration" not in contents:
        return model._replace(calibration=CalibrationState.create())
    saved = contents["calibration"]
    usage = Usage(_read_integer(saved, "usage", Usage.NONE, Usage.FILTERED))
    saved_epoch, saved_current = _read_entry(saved, "epoch"), _read_entry(saved, "current")
    epoch = None if saved_epoch is None else _deserialize_epoch(saved_epoch, model, codec)
    current = None if saved_current is None else _deserialize_cache(saved_current, codec)
    return model._replace(calibration=CalibrationState(SharedUsage(usage), epoch, current))


def _deserialize_cache(saved: Any, codec: Codec) -> CalibrationCache:
    calibrator = codec.deserialize_calibrator(_read_entry(saved, "rule"))
    return CalibrationCache(calibrator, codec.deserialize_values(_read_entry(saved, "values"), calibrator))


def _deserialize_epoch(saved: Any, model: NeighborsModel, codec: Codec) -> Epoch:
    assert model.targets
    row_count = _read_integer(saved, "rows", 1, MAX_ROWS)
    min_removed_count = max(0, row_count - model.training_set.n_samples)
    removed_count = _read_integer(saved, "removed_rows", min_removed_count, row_count - 1)
    changed_count = _read_integer(saved, "changed_rows", max(1, removed_count), row_count)
    limits = None
    if removed_count:
        limits = _read_floats(saved, "target_limits", (2, model.targets.n_outputs))
    elif _read_entry(saved, "target_limits") is not None:
        raise _make_error("target_limits", "None if 'removed_rows' is 0")
    return Epoch(
        _deserialize_cache(saved, codec), row_count - removed_count, row_count, changed_count, removed_count, limits
    )


class _NeighborCodec(NamedTuple):
    output_count: int

    def serialize_calibrator(self, calibrator: NeighborCalibrator) -> dict[str, object]:
        rule = calibrator.rule
        parameters = rule._asdict() | {"ties": "all" if rule.all_ties else "first"}
        return {name: parameters[name] for name in ("k", *_RULE_PARAMETERS)}

    def serialize_values(self, values: NeighborCalibration) -> dict[str, object]:
        unfiltered, filtered = values
        return {
            "floor": unfiltered.floor,
            "scores": unfiltered.scores.values,
            "horizon": unfiltered.horizon,
            "filtered": filtered and {k: list(map(_serialize_output, outputs)) for k, outputs in filtered.items()},
        }

    def deserialize_calibrator(self, saved: Any) -> NeighborCalibrator:
        k = _read_integer(saved, "k", 1, MAX_ROWS)
        config = ModelConfig("", **{name: _read_entry(saved, name) for name in _RULE_PARAMETERS})
        return NeighborCalibrator(config.make_rule(k))

    def deserialize_values(self, saved: Any, calibrator: NeighborCalibrator) -> NeighborCalibration:
        floor = _read_floats(saved, "floor", (self.output_count,), _POSITIVE)
        horizon = None if _read_entry(saved, "horizon") is None else _read_float(saved, "horizon", _NOT_NAN)
        unfiltered = Calibration(floor, read_scores(saved, (self.output_count,), min_count=0), horizon)
        saved_filtered = _read_entry(saved, "filtered")
        if saved_filtered is None:
            return NeighborCalibration(unfiltered)
        ks = list_calibration_ks(calibrator.rule.k)
        if not (isinstance(saved_filtered, dict) and saved_filtered.keys() <= set(ks)):
            raise _make_error("filtered", f"None, or a dict with keys among {ks}")
        filtered = {}
        for k, outputs in saved_filtered.items():
            if not (isinstance(outputs, list) and len(outputs) == self.output_count):
                raise _make_error("filtered", f"a dict of lists of {self.output_count} outputs")
            filtered[k] = list(map(_deserialize_output, outputs))
        return NeighborCalibration(unfiltered, filtered)


def _serialize_output(output: OutputCalibration) -> dict[str, object]:
    edges, bins = output.edges, output.bins
    return {
        "distance_offset": output.distance_offset,
        "ratio_edges": edges.ratio_edges,
        "concentration_edges": np.concatenate(edges.concentration_edges),
        "edge_counts": np.array(list(map(len, edges.concentration_edges)), np.int64),
        "floors": np.array([score_bin.floor for score_bin in bins]),
        "typical_ratios": np.array([score_bin.typical_ratio for score_bin in bins]),
        "scores": np.concatenate([score_bin.scores.values[:, 0] for score_bin in bins]),
        "score_counts": np.array([score_bin.scores.count for score_bin in bins], np.int64),
    }


def _deserialize_output(saved: Any) -> OutputCalibration:
    ratio_edges = _read_floats(saved, "ratio_edges", (-1,))
    if (ratio_edges[1:] < ratio_edges[:-1]).any():
        raise _make_error("ratio_edges", "ascending")
    range_count = len(ratio_edges) + 1
    concentration_edges = _read_sorted_runs(saved, "concentration_edges", "edge_counts", range_count, min_size=0)
    bin_count = range_count + sum(map(len, concentration_edges))
    floors = _read_floats(saved, "floors", (bin_count,), _POSITIVE).tolist()
    typical_ratios = _read_floats(saved, "typical_ratios", (bin_count,)).tolist()
    score_runs = _read_sorted_runs(saved, "scores", "score_counts", bin_count, min_size=1)
    bins = [
        ScoreBin(floor, SortedScores(scores[:, None]), typical_ratio)
        for floor, scores, typical_ratio in zip(floors, score_runs, typical_ratios, strict=True)
    ]
    distance_offset = _read_float(saved, "distance_offset", (0.0, sys.float_info.max))
    return OutputCalibration(distance_offset, BinEdges(ratio_edges, concentration_edges), bins)


def serialize_neighbor_calibration(model: NeighborsModel, config: ModelConfig, is_complete: bool) -> dict[str, object]:
    assert model.targets
    codec = _NeighborCodec(model.targets.n_outputs)
    return serialize_calibration(model, make_neighbor_calibrator(model, config), codec, is_complete, config.n_jobs)


def restore_neighbor_calibration(contents: Contents, model: NeighborsModel) -> NeighborsModel:
    assert model.targets
    return restore_calibration(contents, model, _NeighborCodec(model.targets.n_outputs))
