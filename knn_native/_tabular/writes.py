"""Changes to a fitted `TableModel`. Each function returns a new model, so a failed write or refit changes nothing."""

from typing import cast

import numpy as np

from knn_native._aggregate.targets import Targets
from knn_native._aggregate.vote import ClassLabels
from knn_native._metadata.row_metadata import MetadataArguments
from knn_native._model.calibration import Calibrator
from knn_native._model.drift import Write, record_write
from knn_native._model.erasure import find_orphaned_columns, list_policy_values
from knn_native._model.fitting import read_model_targets
from knn_native._model.model import NeighborsModel
from knn_native._model.refit import RefitPolicy
from knn_native._model.writes import apply_append, find_removed_indices, finish_write, remove_indices
from knn_native._tabular.calibration import make_table_calibrator
from knn_native._tabular.category_counts import CategoryCounts
from knn_native._tabular.erasure import (
    compact_schema,
    erase_categories,
    erase_years,
    list_feature_values,
    round_plain_features,
)
from knn_native._tabular.fitting import TableConfig, fit_cells, get_column_names, read_y, resolve_column_names
from knn_native._tabular.table_model import TableModel, get_comparable_values
from knn_native._types import Array, ArrayLike, Floats


def append_table(
    table_model: TableModel, config: TableConfig, X: ArrayLike, y: ArrayLike, arguments: MetadataArguments
) -> TableModel:
    """Append the rows of X, and remove any that have the same ids."""
    config = config._replace(log_target=table_model.is_log)
    old_model = table_model.model
    names = {key: name for key, name in (table_model.metadata_columns or {}).items() if getattr(arguments, key) is None}
    table = table_model.schema.read_table(X)
    arguments = resolve_column_names(
        table,
        arguments,
        names | get_column_names(arguments),
        table_model.schema.markers,
        table_model.schema.input_names,
    )
    y = read_y(config, y, table.row_count, table_model.schema.markers, old_model.targets)
    new_targets = read_model_targets(table_model.plan.config, y, table.row_count) if table.row_count else None
    target_values: Array = get_comparable_values(new_targets) if new_targets else np.empty(0)
    schema, cells = table_model.schema.extend(table, target_values, table_model.get_targets)
    rows = table_model.encoding.apply(cells, config.n_jobs)
    new_class_count = _count_new_class_rows(table_model, new_targets)
    model, replaced_indices = apply_append(old_model, table_model.plan.config, rows, y, arguments, X, cells)
    if new_targets is None:
        return table_model
    write = Write(replaced_indices, cells[:, :-1], new_targets, new_class_count)
    counts = table_model.category_counts
    has_same_columns = schema.is_category == table_model.schema.is_category  # an empty field may have gained a type
    counts = counts.with_added(cells, 1) if counts and has_same_columns else None
    written = table_model._replace(schema=schema, category_counts=counts).with_model(model)
    return _finish_write(table_model, written, config, write)


def remove_table_rows(table_model: TableModel, config: TableConfig, ids: ArrayLike) -> TableModel:
    indices = find_removed_indices(table_model.model, ids)
    if not len(indices):
        return table_model
    written = table_model.with_model(remove_indices(table_model.model, indices))
    return _finish_write(table_model, written, config._replace(log_target=table_model.is_log), Write(indices))


def _count_new_class_rows(table_model: TableModel, new_targets: Targets | None) -> int:
    """Count the rows of `new_targets` whose class no learned row has."""
    model, policy = table_model.model, table_model.refit_policy
    if not (isinstance(new_targets, ClassLabels) and policy and policy.learns_from_targets):
        return 0
    labels = cast(ClassLabels, model.targets)
    return labels.count_novel_rows(new_targets, policy.learned_count, model.training_set.index.removed)


def _finish_write(previous: TableModel, written: TableModel, config: TableConfig, write: Write) -> TableModel:
    written = _refit_or_erase(previous, written, config, write)

    def make_calibrator(model: NeighborsModel) -> Calibrator | None:
        return make_table_calibrator(previous if model is previous.model else written)

    n_jobs = written.plan.config.n_jobs
    return written.with_model(
        finish_write(previous.model, written.model, write.removed_indices, make_calibrator, n_jobs)
    )


def _refit_or_erase(previous: TableModel, written: TableModel, config: TableConfig, write: Write) -> TableModel:
    """Refit `written`, which is `previous` after `write`, or else erase what only the removed rows had."""
    assert previous.refit_policy
    policy = record_write(previous.refit_policy, previous.model, write, previous.schema.is_category)
    model = written.model
    if policy.needs_refit(model.training_set.n_samples):
        return _refit_table(written, config, policy)
    if not len(write.removed_indices):
        return written._replace(refit_policy=policy)
    removed_cells = np.asarray(previous.model.take_inputs(write.removed_indices))
    center = int(write.removed_indices[0])
    stored_values = written.stored_values or list_feature_values(written.list_features())
    for stored in (*stored_values, list_policy_values(policy)):
        if find_orphaned_columns(stored, removed_cells, model, center):
            return _refit_table(written, config, policy.with_erasure())
    written = erase_years(written._replace(refit_policy=policy, stored_values=stored_values), removed_cells, center)
    return _erase_unused_categories(written, removed_cells)


def _erase_unused_categories(table_model: TableModel, removed_cells: Floats) -> TableModel:
    if not any(table_model.schema.is_category):
        return table_model
    counts = table_model.category_counts
    if counts is None:
        model = table_model.model
        active_cells = np.asarray(model.take_inputs(model.training_set.get_active_indices()))
        counts = CategoryCounts.create(table_model.schema.fields, active_cells)
    else:
        counts = counts.with_added(removed_cells, -1)
    table_model = table_model._replace(category_counts=counts)
    unused_codes = counts.find_unused_codes(removed_cells)
    return erase_categories(table_model, unused_codes) if unused_codes else table_model


def _refit_table(table_model: TableModel, config: TableConfig, policy: RefitPolicy) -> TableModel:
    config.check()
    model = table_model.model
    active = model.select_rows(model.training_set.get_active_indices())
    assert active.cells and active.targets
    cells = active.cells.array  # a copy, so it may be modified
    schema = compact_schema(table_model.schema, cells)
    refitted = fit_cells(config, schema, cells, active.targets, active.metadata, active.row_labels)
    refitted = refitted.with_model(refitted.model._replace(declared_classes=model.declared_classes))
    assert refitted.refit_policy
    # `set_params` may have changed what is learned, so only the history comes from the old policy.
    history = policy.with_refit(len(cells))
    policy = refitted.refit_policy._replace(
        recent_refit_count=history.recent_refit_count, erasure_count=history.erasure_count
    )
    refitted = refitted._replace(
        refit_policy=policy, metadata_columns=table_model.metadata_columns, conventions=table_model.conventions
    )
    return round_plain_features(refitted) if policy.rounds_statistics and not config.is_tuned else refitted
