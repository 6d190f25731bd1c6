"""Serializes a model's learned predictor, and validates a saved one. docs/format.md defines the keys."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from knn_native._aggregate.kriging import Kriging, NoiseCurve
from knn_native._aggregate.pooled_vote import PooledVote, VoteParameters
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.vote import ClassLabels
from knn_native._metrics.space import Space
from knn_native._types import Floats

_FINITE = (-sys.float_info.max, sys.float_info.max)
_TARGET_SCALE = (sys.float_info.min, sys.float_info.max)
_FACTOR = (1e-120, 1e120)  # it includes every row weight, and the product of two such factors is a normal float


def serialize_predictor(predictor: Kriging | PooledVote, targets: Targets | None) -> dict[str, object]:
    if isinstance(predictor, Kriging):
        return {
            "unit": predictor.unit,
            "nugget": predictor.nugget,
            "noise": np.array(predictor.noise),
            "trend_scale": predictor.trend_scale,
            "trend_offset": predictor.trend_offset,
            "mean_weight": predictor.mean_weight,
            "extrapolates": predictor.extrapolates,
        }
    assert isinstance(targets, ClassLabels)
    return {
        "parameters": np.array(predictor.parameters),
        "logit_scales": predictor.logit_scales,
        "outcome_priors": predictor.outcome_priors,
        "outcomes": predictor.align_classes(targets.classes[0]).outcomes,
        "mean_weight": predictor.mean_weight,
    }


def _read_floats(
    saved: Mapping[str, Any], key: str, shape: tuple[int, ...] = (), limits: tuple[float, float] = _FACTOR
) -> Floats:
    low, high = limits
    values = np.asarray(saved[key])
    is_valid = values.dtype == np.float64 and values.shape == shape
    if not (is_valid and ((values >= low) & (values <= high)).all()):
        raise ValueError(f"predictor[{key!r}] must have floats in [{low:g}, {high:g}] and the shape {shape}")
    return values


def deserialize_predictor(saved: Mapping[str, Any], targets: Targets | None, space: Space) -> Kriging | PooledVote:
    feature_count = space.n_features
    if (
        targets is None
        or targets.row_shape
        or feature_count < 2
        or space.has_transform
        or space.metric.name != "euclidean"
    ):
        raise ValueError("a predictor needs targets of one output, and Euclidean distance on 2 or more plain features")
    mean_weight = float(_read_floats(saved, "mean_weight"))
    if not isinstance(targets, ClassLabels):
        if type(saved["extrapolates"]) is not bool:
            raise ValueError(f"predictor['extrapolates'] must be True or False, got {saved['extrapolates']!r}")
        return Kriging(
            unit=float(_read_floats(saved, "unit", limits=_TARGET_SCALE)),
            nugget=float(_read_floats(saved, "nugget")),
            noise=NoiseCurve(*_read_floats(saved, "noise", (len(NoiseCurve._fields),), _FINITE).tolist()),
            trend_scale=float(_read_floats(saved, "trend_scale", limits=_TARGET_SCALE)),
            trend_offset=float(_read_floats(saved, "trend_offset", limits=_FINITE)),
            mean_weight=mean_weight,
            extrapolates=saved["extrapolates"],
        )
    logit_count = min(max(1, len(saved["logit_scales"])), feature_count)
    outcome_count = max(2, logit_count)
    outcomes = np.asarray(saved["outcomes"])
    is_valid = outcomes.dtype == np.int64 and outcomes.shape == (targets.n_classes,)
    if not (is_valid and ((outcomes >= -1) & (outcomes < outcome_count)).all()):
        raise ValueError(f"predictor['outcomes'] must have an integer in [-1, {outcome_count}) for each class")
    return PooledVote(
        VoteParameters(*_read_floats(saved, "parameters", (len(VoteParameters._fields),)).tolist()),
        _read_floats(saved, "logit_scales", (logit_count,)),
        _read_floats(saved, "outcome_priors", (outcome_count,)),
        targets.classes[0],
        outcomes,
        mean_weight,
    )
