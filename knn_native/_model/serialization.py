"""A model as plain values and arrays, for a saved file or a pickle. docs/format.md defines the keys."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from knn_native._aggregate.densities import LocalDensities
from knn_native._aggregate.mean import RegressionTargets
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.vote import ClassLabels
from knn_native._metadata.saved_metadata import deserialize_metadata, serialize_metadata
from knn_native._metrics.registry import Metric
from knn_native._metrics.scaling import Scaling
from knn_native._metrics.space import Space
from knn_native._model.config import ModelConfig
from knn_native._model.effective_metric import EffectiveMetric, describe_metric
from knn_native._model.model import NeighborsModel
from knn_native._model.refit import RefitPolicy
from knn_native._model.saved_fields import check_fields, check_floats
from knn_native._model.saved_policy import deserialize_policy, serialize_policy
from knn_native._model.saved_predictors import deserialize_predictor, serialize_predictor
from knn_native._model.saved_rows import (
    build_training_set,
    deserialize_rows,
    get_usable_index,
    restore_training_set,
    serialize_training_set,
)
from knn_native._model.saved_rows import serialize_rows as serialize_rows
from knn_native._search.costs import IndexConfig
from knn_native._types import Scale
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._validation.limits import MAX_MAGNITUDE, MAX_ROWS
from knn_native._validation.parameters import is_auto
from knn_native._validation.targets import read_targets

Contents: TypeAlias = Mapping[str, Any]  # as read from a file, so not yet validated


def serialize_model(model: NeighborsModel) -> dict[str, object]:
    """Return every key except "rows". Nothing of a removed row is included."""
    model = model.select_active_rows()
    space, policy = model.training_set.space, model.refit_policy
    metric = space.metric
    return {
        "encoding": model.raw_columns,
        "is_encoded": model.is_encoded,
        "k": min(model.index_config.k, MAX_ROWS),
        "names": model.training_set.names,
        "metric": {
            "name": metric.name,
            "p": metric.p,
            "factors": metric.factors,
            "lower": metric.lower,
            "function": metric.function,
        },
        "effective_metric": {"metric": model.effective_metric.metric, "parameters": model.effective_metric.parameters},
        "scaling": space.scaling and {"offset": space.scaling.offset, "spread": space.scaling.spread},
        "feature_weights": space.weights,
        "row_labels": model.row_labels and model.row_labels.array,
        "chosen_k": model.chosen_k,
        "loo_errors": model.loo_errors,
        "learning": policy and serialize_policy(policy),
        "declared_classes": model.declared_classes,
        **serialize_metadata(model.metadata, with_index=False),
        **({"cells": model.cells.array} if model.cells else {}),
        **({"predictor": serialize_predictor(model.predictor, model.targets)} if model.predictor else {}),
        **(model.targets.serialize() if model.targets else {}),
    }


def serialize_indexed_model(model: NeighborsModel, n_jobs: int | None) -> dict[str, object]:
    """Return the keys that a file with an index adds or replaces.

    "index" is last, so that the other arrays are followed by enough bytes for `remap_with_capacity`.
    """
    row_entries, index = serialize_training_set(model.training_set, model.index_config, n_jobs)
    model = model.select_active_rows()
    if isinstance(model.targets, RegressionTargets):
        index["target_range"] = model.targets.summarize().values
    if model.densities:
        index["densities"] = tuple(model.densities)
    return row_entries | serialize_metadata(model.metadata, with_index=True) | {"index": index}


def is_trusted(contents: Contents) -> bool:
    """Return whether the checks that take a pass over the rows are skipped. `load` sets the key."""
    return bool(contents.get("is_trusted"))


def deserialize_model(contents: Contents, config: ModelConfig) -> NeighborsModel:
    """Validate `contents`. Use its index if that has this CPU's layout, and otherwise build one."""
    table = deserialize_rows(contents["rows"], is_trusted(contents))
    check_fields(contents, len(table), table.shape[1], is_trusted(contents))
    space = deserialize_space(contents, table.shape[1])
    saved_index = get_usable_index(contents, space)
    targets = deserialize_targets(contents, saved_index)
    refit_policy = _deserialize_refit_policy(contents, table.shape, targets)
    if refit_policy and refit_policy.learns_feature_weights:
        space.check_scalable()
        space.check_nonnegative("feature_weights='auto'")
    index_config = IndexConfig(space.distance_kind, space.metric.p, config.algorithm, contents["k"])
    if saved_index is None:
        training_set = build_training_set(contents, table, space, index_config, config.n_jobs)
    else:
        training_set = restore_training_set(contents, table, space, index_config, is_trusted(contents))
    return NeighborsModel(
        training_set,
        index_config,
        deserialize_metadata(contents, len(table), is_trusted(contents)),
        deserialize_effective_metric(contents, space, config),
        refit_policy,
        targets,
        row_labels=None if contents["row_labels"] is None else AppendBuffer(contents["row_labels"]),
        loo_errors=contents["loo_errors"],
        declared_classes=contents.get("declared_classes"),
        is_encoded=bool(contents.get("is_encoded") or contents["encoding"] or "cells" in contents),
        raw_columns=contents["encoding"] or None,
        densities=_deserialize_densities(contents, saved_index, len(table)),
        predictor=deserialize_predictor(contents["predictor"], targets, space) if "predictor" in contents else None,
    )


def deserialize_space(contents: Contents, feature_count: int) -> Space:
    saved_metric, saved_scaling = contents["metric"], contents["scaling"]
    metric = Metric(*(saved_metric.get(key) for key in ("name", "p", "factors", "lower", "function")))
    scaling = saved_scaling and Scaling(saved_scaling["offset"], saved_scaling["spread"])
    return Space(feature_count, metric, scaling, contents["feature_weights"])


def deserialize_effective_metric(contents: Contents, space: Space, config: ModelConfig) -> EffectiveMetric:
    saved = contents.get("effective_metric")
    if saved is None:  # versions up to 0.2.0 did not save it
        return describe_metric(space.metric, config.metric, config.metric_params)
    return EffectiveMetric(saved["metric"], saved["parameters"])


def deserialize_targets(contents: Contents, saved_index: Contents | None = None) -> Targets | None:
    if "classes" in contents:
        return ClassLabels(contents["classes"], AppendBuffer(contents["targets"]))
    if "targets" not in contents:
        return None
    values = contents["targets"]
    if saved_index is None:
        return RegressionTargets(AppendBuffer(read_targets(values, len(values), "the model")))
    extremes = saved_index["target_range"]
    check_floats(extremes, "index['target_range']", (2, *values.shape[1:]), -MAX_MAGNITUDE, MAX_MAGNITUDE)
    if not (is_trusted(contents) or np.array_equal(extremes, [values.min(axis=0), values.max(axis=0)])):
        raise ValueError(f"index['target_range'] must be the minimum and maximum of targets, got {extremes.tolist()}")
    return RegressionTargets(AppendBuffer(values), extremes)


def _deserialize_densities(contents: Contents, saved_index: Contents | None, row_count: int) -> LocalDensities | None:
    if saved_index is None or "densities" not in saved_index:
        return None
    densities = LocalDensities(*saved_index["densities"])
    if not is_trusted(contents):
        for name, values in densities._asdict().items():
            limits = (-math.inf, 0.0) if name.endswith("scores") else (0.0, math.inf)
            check_floats(values, f"{name} in index['densities']", (row_count,), *limits)
    return densities


def _deserialize_refit_policy(
    contents: Contents, shape: tuple[int, ...], targets: Targets | None
) -> RefitPolicy | None:
    if "learning" in contents:
        saved = contents["learning"]
        return saved and deserialize_policy(saved, shape, targets)
    # Version 0.1.0 did not save it.
    parameters = contents["parameters"]
    scale: Scale | None = (parameters["scale"] or "standard") if contents["scaling"] else None
    learned_parameters = scale, is_auto(parameters["feature_weights"]), bool(contents["chosen_k"])
    return RefitPolicy(len(contents["rows"]), *learned_parameters) if any(learned_parameters) else None
