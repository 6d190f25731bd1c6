"""Creates a `NeighborsModel` whose index is a list of shards on Dask's workers."""

import sys
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from knn_native._aggregate.targets import Targets
from knn_native._columns import frames
from knn_native._metadata.ids import Ids
from knn_native._metadata.row_metadata import RowMetadata
from knn_native._metrics.space import Space
from knn_native._model.config import ModelConfig
from knn_native._model.effective_metric import EffectiveMetric, describe_metric
from knn_native._model.fitting import FitInput, read_model_targets, read_space, read_training_rows
from knn_native._model.model import NeighborsModel
from knn_native._model.serialization import (
    Contents,
    deserialize_effective_metric,
    deserialize_space,
    deserialize_targets,
    serialize_model,
)
from knn_native._search.costs import IndexConfig
from knn_native._types import ArrayLike
from knn_native._validation.parameters import check_choice, is_auto
from knn_native._validation.targets import as_targets
from knn_native.dask import blocks, tasks
from knn_native.dask.graphs import Collection
from knn_native.dask.index import ShardedIndex, ShardedTrainingSet

SHARD_VALUES = 2**24  # in each shard of an X that is in memory


def check_sharded_config(config: ModelConfig) -> None:
    """Raise if a parameter's value is valid on one machine, and unsupported on Dask."""
    if config.is_tunable and (is_auto(config.n_neighbors) or is_auto(config.feature_weights)):
        raise ValueError(
            "knn_native.dask cannot tune n_neighbors or feature_weights; tune on a sample and pass the values"
        )
    check_choice(config.ties, "ties, in knn_native.dask,", ("first",))
    check_choice(config.scale, "scale, in knn_native.dask,", (None, "standard", "minmax"))


def fit_sharded_model(config: ModelConfig, X: ArrayLike, y: ArrayLike, index_k: int) -> NeighborsModel:
    fit_input = _read_lazy_rows(config, X, index_k)
    if fit_input.space.may_lack_distances or fit_input.space.is_precomputed:
        raise ValueError("knn_native.dask does not support the nan_euclidean, precomputed or callable metrics")
    if config.estimator_type is None:
        rows = blocks.as_row_blocks(fit_input.rows)
        if config.scale is not None:
            (rows,) = blocks.persist_inputs(rows)
        return _build_shards(config, fit_input, rows, None)
    if blocks.is_lazy(y):
        return _fit_lazy_targets(config, fit_input, blocks.merge_column_chunks(y))
    rows = blocks.split_inputs(X=fit_input.rows, y=y)["X"]
    if config.scale is not None or not rows.has_known_lengths:
        (rows,) = blocks.persist_inputs(rows)
    starts = rows.get_starts()
    blocks.check_training_shape(rows, starts[-1])
    targets = read_model_targets(config, y, starts[-1])
    target_blocks = [
        targets.take(np.arange(start, stop, dtype=np.int64)) if start < stop else None
        for start, stop in pairwise(starts)
    ]
    return _build_shards(config, fit_input, rows, target_blocks)


def _read_lazy_rows(config: ModelConfig, X: ArrayLike, index_k: int) -> FitInput:
    """The result's rows are a Dask array or frame. If X is one, its values are validated on the workers."""
    if not blocks.is_lazy(X):
        fit_input = read_training_rows(config, X, index_k)
        chunk_shape = SHARD_VALUES // fit_input.space.n_features, -1
        return fit_input._replace(rows=da.from_array(tasks.densify_rows(fit_input.rows), chunk_shape, name=False))
    X = blocks.merge_column_chunks(X)
    is_empty = isinstance(X, da.Array) and X.shape[:1] == (0,)
    blocks.check_training_shape(X, 0 if is_empty else 1)
    names = frames.get_column_names(X)
    space = read_space(config, names, X.shape[1])
    return FitInput(X, names, space, IndexConfig(space.distance_kind, space.metric.p, config.algorithm, index_k), None)


def _fit_lazy_targets(config: ModelConfig, fit_input: FitInput, y: Collection) -> NeighborsModel:
    as_targets(blocks.make_placeholder(y, 1), 1, config.estimator_name)
    read_targets = partial(read_model_targets, ModelConfig(config.estimator_name, config.estimator_type))
    rows, y = blocks.split_inputs(X=fit_input.rows, y=y).values()
    # Counting blocks of unknown length keeps them in memory beside the shards, and columns of one frame match.
    if config.scale is None and blocks.may_be_aligned(rows, y):
        with suppress(tasks.MisalignedBlocksError):
            return _build_shards(config, fit_input, rows, blocks.read_target_blocks(y, read_targets))
    if config.scale is not None or not (rows.has_known_lengths and y.has_known_lengths):
        rows, y = blocks.persist_inputs(rows, y)
    x_starts, y_starts = rows.get_starts(), y.get_starts()
    as_targets(blocks.make_placeholder(y, y_starts[-1]), x_starts[-1], config.estimator_name)
    target_blocks = blocks.align_targets(blocks.read_target_blocks(y, read_targets), y_starts, x_starts)
    return _build_shards(config, fit_input, rows, target_blocks)


def _build_shards(
    config: ModelConfig,
    fit_input: FitInput,
    rows: Collection,
    target_blocks: list[Delayed] | list[Targets | None] | None,
) -> NeighborsModel:
    """`target_blocks` has an entry for each block of `rows`, unless the estimator takes no y."""
    space = fit_input.space
    if config.scale is not None:
        space = space.with_scaling(blocks.learn_scaling(config.scale, rows))
    build_shard = dask.delayed(
        partial(
            tasks.build_shard,
            space=space,
            config=fit_input.index_config,
            has_targets=target_blocks is not None,
            n_jobs=config.n_jobs,
        ),
        name=f"build-{uuid4().hex}",
    )
    pairs = zip(rows.blocks, target_blocks or [None] * len(rows.blocks), strict=True)
    shards = dask.persist(*(build_shard(block, y, number) for number, (block, y) in enumerate(pairs)))
    descriptions = dask.compute(*map(dask.delayed(tasks.describe_shard), shards))
    shards = [shard for shard, description in zip(shards, descriptions, strict=True) if description]
    blocks.check_training_shape(rows, len(shards))
    counts, algorithms, summaries = zip(*filter(None, descriptions), strict=True)
    if "distributed" in sys.modules:
        from knn_native.dask.placement import distribute_shards

        shards = distribute_shards(shards, list(counts))
    summary = summaries[0] and tasks.concatenate_targets(summaries)
    index = ShardedIndex(shards, [0, *accumulate(counts)], max(algorithms, key=algorithms.count), summary)
    effective_metric = describe_metric(space.metric, config.metric, config.metric_params)
    return _make_model(space, index, fit_input.names, fit_input.index_config, effective_metric)


def _make_model(
    space: Space,
    index: ShardedIndex,
    names: frames.Names | None,
    index_config: IndexConfig,
    effective_metric: EffectiveMetric,
) -> NeighborsModel:
    training_set = ShardedTrainingSet(space, index, names)
    metadata = RowMetadata(Ids.generate(index.n_samples), {})
    return NeighborsModel(training_set, index_config, metadata, effective_metric, targets=index.summary)


def serialize_sharded_model(model: NeighborsModel) -> dict[str, object]:
    """For a pickle, which refers to the shards on the workers."""
    index = model.training_set.index
    assert isinstance(index, ShardedIndex)
    shards = {"shards": index.shards, "starts": index.starts, "algorithm": index.algorithm}
    return serialize_model(model) | shards | {"n_features": model.training_set.n_features}


def deserialize_sharded_model(contents: Contents, config: ModelConfig) -> NeighborsModel:
    space = deserialize_space(contents, contents["n_features"])
    index = ShardedIndex(contents["shards"], contents["starts"], contents["algorithm"], deserialize_targets(contents))
    index_config = IndexConfig(space.distance_kind, space.metric.p, config.algorithm, contents["k"])
    effective_metric = deserialize_effective_metric(contents, space, config)
    return _make_model(space, index, contents["names"], index_config, effective_metric)
