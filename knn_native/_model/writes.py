"""Changes to a fitted model. Each function returns a new model, so concurrent readers are unaffected."""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np

from knn_native._aggregate.pooled_vote import PooledVote
from knn_native._aggregate.vote import ClassLabels
from knn_native._metadata.ids import read_ids
from knn_native._metadata.row_metadata import MetadataArguments, RowMetadata
from knn_native._metrics.storage import choose_row_storage, conform_appended_rows
from knn_native._model.bounds import make_neighbor_calibrator
from knn_native._model.calibration import CalibrationState, Calibrator, Usage
from knn_native._model.config import ModelConfig
from knn_native._model.drift import Write, record_write
from knn_native._model.erasure import erase_raw_columns, find_orphaned_columns, list_policy_values, list_scaling_values
from knn_native._model.fitting import FitInput, fit_model, read_model_targets
from knn_native._model.model import NeighborsModel
from knn_native._model.row_labels import extend_row_labels
from knn_native._search.removed import RemovedRows
from knn_native._sparse import Rows, join_rows
from knn_native._types import Array, ArrayLike, Integers
from knn_native._validation.labels import merge_classes
from knn_native._validation.targets import as_targets

MAX_REMOVED_FRACTION = 0.25  # of the active rows; beyond it, the index is rebuilt


def finish_write(
    previous: NeighborsModel,
    written: NeighborsModel,
    removed_indices: Integers,
    make_calibrator: Callable[[NeighborsModel], Calibrator | None],
    n_jobs: int | None,
) -> NeighborsModel:
    """The last step of every write that changes rows. It does the O(n) work that queries would otherwise wait for.

    `written` is `previous` with rows appended and `removed_indices` marked as removed, or else a refitted model.
    """
    state = previous.calibration
    epoch = None
    if state and (state.epoch or state.current) and written.calibration is state:  # a refitted model has a new state
        epoch = state.advance_epoch(previous, written, make_calibrator(previous), removed_indices)
    removed = written.training_set.index.removed
    # An epoch numbers its rows, and a loaded model would compact at another write, so compaction waits for its end.
    if removed and epoch is None and removed.count > MAX_REMOVED_FRACTION * written.training_set.n_samples:
        written = written.compact(n_jobs)
    written.metadata.prepare_like(previous.metadata)
    written.training_set.prepare_like(previous.training_set)
    if state is None:
        return written
    state = CalibrationState(state.usage, epoch)
    written = written._replace(calibration=state)
    usage = state.usage.value
    if usage != Usage.NONE and (calibrator := make_calibrator(written)):
        state.prepare_values(written, calibrator, usage, n_jobs)
    return written


def append_rows(
    model: NeighborsModel, config: ModelConfig, X: ArrayLike, y: ArrayLike, arguments: MetadataArguments
) -> NeighborsModel:
    """Append the rows of X, and remove any that have the same ids."""
    written, replaced_indices = apply_append(model, config, X, y, arguments)
    if written is model:
        return model
    return finish_write(
        model, written, replaced_indices, partial(make_neighbor_calibrator, config=config), config.n_jobs
    )


def apply_append(
    model: NeighborsModel,
    config: ModelConfig,
    X: ArrayLike,
    y: ArrayLike,
    arguments: MetadataArguments,
    raw_table: ArrayLike = None,
    cells: Array | None = None,
) -> tuple[NeighborsModel, Integers]:
    """Return the model to pass to `finish_write`, and the indices of the rows that were replaced.

    If X is encoded, `raw_table` has its row labels, and `cells` the values that it was encoded from.
    """
    training_set, targets, policy = model.training_set, model.targets, model.refit_policy
    new_rows = training_set.read_appended_rows(X)
    if not training_set.index.is_sparse:
        new_rows = conform_appended_rows(new_rows, training_set.space, policy and policy.scale)
    row_count = len(new_rows)
    if not row_count:
        if targets:
            as_targets(y, 0, config.estimator_name)
        RowMetadata.check_empty(arguments)
        return model, np.empty(0, np.int64)
    metadata, replaced_indices = model.metadata.with_appended(arguments, row_count, training_set.index.removed)
    labels = new_targets = None
    if targets:
        new_targets = read_model_targets(config, y, row_count)
        targets = targets.with_appended(new_targets)
        if not metadata.ids.are_explicit:
            labelled_table = X if raw_table is None else raw_table
            labels = extend_row_labels(model.row_labels, labelled_table, model.metadata.ids.next_id, row_count)
    all_cells = model.cells.with_appended(cells) if model.cells and cells is not None else None
    policy = policy and record_write(policy, model, Write(replaced_indices, new_rows, new_targets))
    needs_refit = policy is not None and policy.needs_refit(training_set.n_samples + row_count - len(replaced_indices))
    written = model._replace(
        metadata=metadata, targets=targets, row_labels=labels, cells=all_cells, refit_policy=policy
    )
    if needs_refit:
        written, rows = _merge_rows(written, new_rows, replaced_indices)
        written = _refit_model(written, config, rows)
    else:
        written = _append_to_index(written, new_rows, config.n_jobs)
        if len(replaced_indices):
            written = remove_indices(written, replaced_indices)
    return _erase_values(model, written, config, replaced_indices), replaced_indices


def _append_to_index(model: NeighborsModel, new_rows: Rows, n_jobs: int | None) -> NeighborsModel:
    """Every row keeps its index, including the removed ones."""
    training_set = model.training_set
    if not training_set.should_become_sparse(new_rows):
        return model._replace(training_set=training_set.with_appended(new_rows, n_jobs))
    indices = np.arange(training_set.index.n_samples, dtype=np.int64)
    rebuilt = model.with_rebuilt_index(join_rows([training_set.take(indices), new_rows]), n_jobs)
    removed = training_set.index.removed
    if removed is None:
        return rebuilt
    return rebuilt._replace(training_set=rebuilt.training_set.with_removed(indices[~removed.are_active(indices)]))


def _merge_rows(model: NeighborsModel, new_rows: Rows, replaced_indices: Integers) -> tuple[NeighborsModel, Rows]:
    """Return the model and the rows for a new index. `model` has the new rows in every field except `training_set`."""
    training_set = model.training_set
    old_count = training_set.index.n_samples
    removed = RemovedRows.create(training_set.index.removed, replaced_indices, old_count + len(new_rows))
    if removed.count:
        targets = model.targets and model.targets.with_removed(replaced_indices, removed, model.declared_classes)
        model = model._replace(targets=targets).select_rows(removed.get_active_indices(0, old_count + len(new_rows)))
        rows = join_rows([training_set.take(removed.get_active_indices(0, old_count)), new_rows])
    else:
        rows = join_rows([training_set.get_rows(), new_rows])
    return model, rows


def _refit_model(model: NeighborsModel, config: ModelConfig, rows: Rows) -> NeighborsModel:
    """`model` has exactly `rows` in every field except `training_set`."""
    training_set, policy = model.training_set, model.refit_policy
    assert policy
    space = training_set.space.with_scaling(None)
    if policy.learns_feature_weights:
        space = space.with_weights(None)
    fit_input = FitInput(
        choose_row_storage(rows, space, policy.scale),
        training_set.names,
        space,
        model.index_config,
        policy.with_refit(len(rows)),
        model.targets and model.targets.to_canonical(),
        model.row_labels,
        model.metadata,
        model.raw_columns,
    )
    refitted = fit_model(config, fit_input)
    return model._replace(
        training_set=refitted.training_set,
        refit_policy=refitted.refit_policy,
        loo_errors=refitted.loo_errors,
        calibration=refitted.calibration,
    )


def _erase_values(
    previous: NeighborsModel, written: NeighborsModel, config: ModelConfig, removed_indices: Integers
) -> NeighborsModel:
    """Erase from `written` the values that only the rows of `previous` at `removed_indices` had."""
    policy = written.refit_policy
    if not (len(removed_indices) and (policy or written.raw_columns)):
        return written
    removed_rows = previous.take_inputs(removed_indices)
    center = int(removed_indices[0])
    if written.raw_columns:
        written = erase_raw_columns(written, removed_rows, center)
    if not (policy and policy.drift):  # a refit resets the drift, and leaves nothing to erase
        return written
    training_set = written.training_set
    stored_values = [list_policy_values(policy)]
    # A mean is no row's value, except in a constant column, which the policy lists.
    if training_set.space.scaling and policy.scale != "standard":
        stored_values.append(list_scaling_values(training_set.space.scaling, np.arange(training_set.n_features)))
    if not any(find_orphaned_columns(stored, removed_rows, written, center) for stored in stored_values):
        return written
    active = written._replace(refit_policy=policy.with_erasure()).select_active_rows()
    return _refit_model(active, config, training_set.get_rows())


def remove_rows(model: NeighborsModel, config: ModelConfig, ids: ArrayLike) -> NeighborsModel:
    indices = find_removed_indices(model, ids)
    if not len(indices):
        return model
    policy = model.refit_policy and record_write(model.refit_policy, model, Write(indices))
    written = remove_indices(model._replace(refit_policy=policy) if policy else model, indices)
    if policy and policy.needs_refit(written.training_set.n_samples):
        written = _refit_model(written.select_active_rows(), config, written.training_set.get_rows())
    written = _erase_values(model, written, config, indices)
    return finish_write(model, written, indices, partial(make_neighbor_calibrator, config=config), config.n_jobs)


def find_removed_indices(model: NeighborsModel, ids: ArrayLike) -> Integers:
    """Return the indices of the rows with these ids, or raise if they cannot be removed."""
    ids = read_ids(ids)
    if not len(ids):
        return np.empty(0, np.int64)
    indices = model.metadata.ids.find_indices(ids, model.training_set.index.removed)
    if indices.min() < 0:
        unknown_ids = ids[indices < 0].tolist()
        suffix = f", nor {len(unknown_ids) - 1:,} of the others" if len(unknown_ids) > 1 else ""
        raise ValueError(f"the model has no row with the id {unknown_ids[0]!r}{suffix}; nothing was removed")
    if len(indices) == model.training_set.n_samples:
        raise ValueError("removing these ids would remove every row, and a model needs at least one")
    return indices


def remove_indices(model: NeighborsModel, indices: Integers) -> NeighborsModel:
    """Mark these rows as removed, and keep everything that was learned."""
    training_set = model.training_set.with_removed(indices)
    removed = training_set.index.removed
    assert removed is not None
    targets = model.targets and model.targets.with_removed(indices, removed, model.declared_classes)
    return model._replace(training_set=training_set, targets=targets)


def _read_class_lists(config: ModelConfig, labels: ClassLabels, classes: ArrayLike) -> list[ClassLabels]:
    class_lists = classes if labels.row_shape else [classes]
    if len(class_lists) != labels.n_outputs or not all(map(len, class_lists)):
        raise ValueError("classes must list at least one label for each output")
    return [cast(ClassLabels, read_model_targets(config, class_list, len(class_list))) for class_list in class_lists]


def declare_classes(model: NeighborsModel, config: ModelConfig, classes: ArrayLike) -> NeighborsModel:
    """Add classes that stay in `classes_` even while they have no rows."""
    if classes is None:
        return model
    labels = cast(ClassLabels, model.targets)
    declared = [class_list.classes[0] for class_list in _read_class_lists(config, labels, classes)]
    labels = labels.with_classes(declared)
    if model.declared_classes:
        declared = [merge_classes(*pair)[0] for pair in zip(model.declared_classes, declared, strict=True)]
    return model._replace(targets=labels, declared_classes=declared)


def rename_classes(model: NeighborsModel, config: ModelConfig, classes: ArrayLike) -> NeighborsModel:
    labels = cast(ClassLabels, model.targets)
    renamed = [class_list.decode(class_list.values) for class_list in _read_class_lists(config, labels, classes)]
    if list(map(len, renamed)) != list(map(len, labels.classes)):
        raise ValueError("classes_ must be given one name for each of the fitted classes")
    if isinstance(model.predictor, PooledVote):
        model = model._replace(predictor=model.predictor.align_classes(labels.classes[0])._replace(classes=renamed[0]))
    return model._replace(targets=labels.with_renamed_classes(renamed), declared_classes=None)
