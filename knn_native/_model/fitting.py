"""Creates a model: validates the training data, learns what the parameters leave open, and builds the index."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from knn_native._aggregate.class_weights import check_class_weight_outputs
from knn_native._aggregate.linear import check_linear
from knn_native._aggregate.mean import RegressionTargets
from knn_native._aggregate.multipliers import RowMultipliers
from knn_native._aggregate.outlier_labels import read_outlier_labels
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.vote import ClassLabels
from knn_native._aggregate.weights import check_weights_for_space
from knn_native._columns import frames
from knn_native._columns.vectors import unpack_vectors
from knn_native._metadata.ids import Ids
from knn_native._metadata.row_metadata import MetadataArguments, RowMetadata
from knn_native._metrics.registry import read_metric
from knn_native._metrics.scaling import check_weight_count, learn_scaling, read_feature_weights, round_scaling
from knn_native._metrics.space import Space
from knn_native._metrics.storage import choose_row_storage
from knn_native._model.calibration import CalibrationState
from knn_native._model.config import ModelConfig
from knn_native._model.effective_metric import copy_containers, describe_metric
from knn_native._model.model import NeighborsModel, get_validation_constraints
from knn_native._model.refit import RefitPolicy
from knn_native._model.row_labels import extend_row_labels
from knn_native._search.costs import IndexConfig
from knn_native._search.training_set import TrainingSet
from knn_native._sparse import Rows, as_dense
from knn_native._tuning.duplicates import find_duplicates
from knn_native._tuning.leave_one_out import Fold, compute_loo_errors
from knn_native._types import ArrayLike
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._utils.sklearn_exceptions import warn_of_column_vector
from knn_native._validation.labels import read_labels
from knn_native._validation.limits import MAX_FLOAT
from knn_native._validation.parameters import is_auto
from knn_native._validation.rows import as_training_table, check_values
from knn_native._validation.targets import read_targets


class FitInput(NamedTuple):
    """Validated training data. The fields from `refit_policy` on are the model's."""

    rows: Rows
    names: frames.Names | None
    space: Space  # without the scaling and the feature weights that are still to be learned
    index_config: IndexConfig
    refit_policy: RefitPolicy | None
    targets: Targets | None = None
    row_labels: AppendBuffer | None = None
    metadata: RowMetadata | None = None  # None means generated ids and nothing else
    raw_columns: Sequence[Mapping[str, Any]] | None = None


def has_intervals(config: ModelConfig) -> bool:
    return config.estimator_type == "regressor" and not config.predicts_within_radius


def read_model_targets(config: ModelConfig, y: ArrayLike, row_count: int) -> Targets:
    if isinstance(y, Targets):  # a tabular model has read them
        return y
    if config.estimator_type == "regressor":
        return RegressionTargets(AppendBuffer(read_targets(y, row_count, config.estimator_name)))
    classes, codes = read_labels(y, row_count, config.estimator_name)
    if codes.shape[1:] == (1,):
        warn_of_column_vector()
        codes = codes[:, 0]
    return ClassLabels(classes, AppendBuffer(codes), is_sorted=True)


def read_space(config: ModelConfig, names: frames.Names | None, feature_count: int) -> Space:
    # A callable metric keeps a reference to its parameters.
    metric = read_metric(config.metric, config.p, copy_containers(config.metric_params), feature_count)
    learns_weights = config.is_tunable and is_auto(config.feature_weights)
    if learns_weights:
        check_weight_count(feature_count, "'auto'")
    weights = None if learns_weights else read_feature_weights(config.feature_weights, names, feature_count)
    space = Space(feature_count, metric, None, weights)
    if learns_weights:
        space.check_nonnegative("feature_weights='auto'")
    if learns_weights or config.scale is not None:
        space.check_scalable()
    return space


def read_training_rows(config: ModelConfig, X: ArrayLike, index_k: int) -> FitInput:
    """`index_k` is the number of neighbours that the index is optimised for."""
    X = unpack_vectors(frames.load_stream(X))
    table = as_training_table(X, isinstance(config.metric, str) and config.metric == "precomputed")
    names = frames.get_column_names(X)
    space = read_space(config, names, table.shape[1])
    rows = check_values(table, X, space.max_value if config.scale is None else MAX_FLOAT, space.allows_nan)
    rows = choose_row_storage(rows, space, config.scale)
    space.check_distances(rows)
    learned_parameters = config.scale, is_auto(config.feature_weights), is_auto(config.n_neighbors)
    refit_policy = RefitPolicy(len(rows), *learned_parameters) if any(learned_parameters) else None
    index_config = IndexConfig(space.distance_kind, space.metric.p, config.algorithm, index_k)
    return FitInput(rows, names, space, index_config, refit_policy)


def read_fit_input(
    config: ModelConfig, X: ArrayLike, y: ArrayLike, metadata: MetadataArguments, index_k: int
) -> FitInput:
    fit_input = read_training_rows(config, X, index_k)
    row_count = len(fit_input.rows)
    if config.estimator_type:
        targets = read_model_targets(config, y, row_count)
        labels = extend_row_labels(None, X, 0, row_count) if metadata.ids is None else None
        fit_input = fit_input._replace(targets=targets, row_labels=labels)
        check_config_for_data(config, fit_input.space, targets)
    if metadata.list_passed_names():
        fit_input = fit_input._replace(metadata=RowMetadata.create(metadata, row_count))
    return fit_input


def check_config_for_data(config: ModelConfig, space: Space, targets: Targets | None) -> None:
    """Raise if a query parameter is incompatible with this space or these targets."""
    check_weights_for_space(config.weights, space)
    if config.aggregate == "linear":
        check_linear(space, config.make_rule(1).prior_slopes)
    if config.outlier_label is not None and isinstance(targets, ClassLabels):
        read_outlier_labels(config.outlier_label, targets)
    if isinstance(targets, ClassLabels):
        check_class_weight_outputs(config.class_weight, targets)


def fit_model(config: ModelConfig, fit_input: FitInput) -> NeighborsModel:
    rows, targets, policy = fit_input.rows, fit_input.targets, fit_input.refit_policy
    space = _learn_scaled_space(fit_input)
    metadata = fit_input.metadata or RowMetadata(Ids.generate(len(rows)), {})
    if not (targets and policy and policy.learns_from_targets):
        return _build_model(config, fit_input, space, metadata)
    multipliers = RowMultipliers.create(metadata.weights, targets, config.class_weight, removed=None)
    rule = config.make_rule(fit_input.index_config.k, multipliers)
    constraints = get_validation_constraints(metadata)._replace(
        duplicates=find_duplicates(space, rows, targets.values),
        weights=None if multipliers is None else multipliers.take(np.arange(len(rows), dtype=np.int64)),
    )
    folds: list[Fold] = []
    if policy.learns_feature_weights:
        from knn_native._tuning.cross_fitting import fit_folds
        from knn_native._tuning.feature_weights import Sample, learn_feature_weights

        sample = Sample(rows, targets, constraints)
        space = learn_feature_weights(space, sample, rule, policy.learns_k)
        if policy.learns_k and space.weights is not None:
            folds = fit_folds(space, sample, rule)
    model = _build_model(config, fit_input, space, metadata)
    if not policy.learns_k:
        return model
    return model._replace(loo_errors=compute_loo_errors(model.training_set, rows, targets, rule, constraints, folds))


def _learn_scaled_space(fit_input: FitInput) -> Space:
    policy = fit_input.refit_policy
    if not (policy and policy.scale):
        return fit_input.space
    scaling = learn_scaling(policy.scale, as_dense(fit_input.rows))
    if policy.rounds_statistics:
        scaling = round_scaling(policy.scale, scaling)
    start = 0
    for column in fit_input.raw_columns or ():
        categories = column.get("categories")
        stop = start + (1 if categories is None else len(categories))
        if categories is not None:  # one-hot features are not scaled
            scaling.offset[start:stop] = 0
            scaling.spread[start:stop] = 1
        start = stop
    return fit_input.space.with_scaling(scaling)


def _build_model(config: ModelConfig, fit_input: FitInput, space: Space, metadata: RowMetadata) -> NeighborsModel:
    index_config = fit_input.index_config
    return NeighborsModel(
        TrainingSet.build(space, fit_input.rows, index_config, config.n_jobs, fit_input.names, config.estimator_name),
        index_config,
        metadata,
        describe_metric(space.metric, config.metric, config.metric_params),
        fit_input.refit_policy,
        fit_input.targets,
        fit_input.row_labels,
        raw_columns=fit_input.raw_columns,
        calibration=CalibrationState.create() if has_intervals(config) else None,
    )
