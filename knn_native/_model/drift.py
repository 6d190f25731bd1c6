"""Measures a write for a `RefitPolicy`. A tabular model's inputs are its cells, and any other's are its raw rows."""

from typing import NamedTuple

import numpy as np

from knn_native._aggregate.mean import RegressionTargets
from knn_native._aggregate.targets import Targets
from knn_native._metrics.storage import is_mostly_zero
from knn_native._model.column_summary import join_summaries, summarize_cells, summarize_numbers
from knn_native._model.model import NeighborsModel
from knn_native._model.refit import Drift, RefitPolicy
from knn_native._sparse import Rows, SparseRows, as_dense, as_sparse
from knn_native._types import Array, Floats, Integers

# A plain model's scaling is linear and extrapolates. So a value is novel only if it is this many widths beyond its
# column's range, and only if the range is estimated from enough rows.
LINEAR_MARGIN = 4
MIN_RANGE_ROWS = 8


class Write(NamedTuple):
    removed_indices: Integers  # in the model before the write
    new_inputs: Rows | None = None
    new_targets: Targets | None = None
    new_class_count: int = 0  # the number of new rows whose class no learned row has


def record_write(
    policy: RefitPolicy, model: NeighborsModel, write: Write, is_category: list[bool] | None = None
) -> RefitPolicy:
    """Return the policy after `write`. `model` is from before it. `is_category` has a flag for each column of cells."""
    indices = write.removed_indices
    new_count = 0 if write.new_inputs is None else len(write.new_inputs)
    learned_indices = indices[model.to_public_indices(indices) < policy.learned_count] if len(indices) else indices
    updated = policy.with_counts(max(new_count, len(indices)), len(learned_indices))
    if updated.has_turned_over(model.training_set.n_samples + new_count - len(indices)):
        return updated
    drift = policy.drift or _create_drift(policy, model, is_category)
    if write.new_inputs is not None:
        if policy.learns_feature_weights and not drift.feature_count:
            drift = _record_ignored_values(
                drift, model, write.new_inputs, policy.learned_count, updated.max_novel_count
            )
        new_targets = write.new_targets.values if write.new_targets else None
        drift = drift.with_appended(_join_columns(drift, write.new_inputs, new_targets), write.new_class_count)
    if len(learned_indices):
        drift = drift.with_removed(_take_values(drift, model, learned_indices))
    return updated._replace(drift=drift)


def count_summarized_targets(policy: RefitPolicy, targets: Targets | None) -> int:
    return targets.n_outputs if policy.learns_from_targets and isinstance(targets, RegressionTargets) else 0


def _create_drift(policy: RefitPolicy, model: NeighborsModel, is_category: list[bool] | None) -> Drift:
    learned_indices, later_indices = np.split(model.training_set.get_active_indices(), [policy.learned_count])
    summaries = []
    margin = 0.0
    if is_category is not None:
        summaries.append(summarize_cells(as_dense(model.take_inputs(learned_indices)), np.array(is_category)))
    else:
        margin = LINEAR_MARGIN if len(learned_indices) >= MIN_RANGE_ROWS else np.inf
        if policy.scale or policy.learns_feature_weights:
            rows = model.training_set.get_rows()[: len(learned_indices)]
            if policy.scale or not is_mostly_zero(rows):  # independent of the storage, which must not affect results
                summaries.append(summarize_numbers(as_dense(rows), margin, accepts_missing=True, detects_binary=True))
    feature_count = len(summaries[0].low) if summaries else 0
    if model.targets and count_summarized_targets(policy, model.targets):
        targets = model.targets.values[learned_indices].reshape(len(learned_indices), -1)
        summaries.append(summarize_numbers(targets, margin, accepts_missing=True, detects_binary=False))
    summary = join_summaries(summaries)
    drift = Drift(summary, feature_count, np.zeros(len(summary.low), np.int64), np.zeros(len(summary.low)))
    if len(later_indices):  # a file from version 0.2.0 has appended rows, but no record of them
        return drift.with_appended(_take_values(drift, model, later_indices), 0)
    return drift


def _take_values(drift: Drift, model: NeighborsModel, indices: Integers) -> Floats:
    has_targets = len(drift.novel_counts) > drift.feature_count
    targets = model.targets.values[indices] if has_targets and model.targets else None
    return _join_columns(drift, model.take_inputs(indices), targets)


def _join_columns(drift: Drift, inputs: Rows, targets: Array | None) -> Floats:
    """Return the summarised columns of some rows."""
    values = np.empty((len(inputs), len(drift.novel_counts)))
    if drift.feature_count:
        values[:, : drift.feature_count] = as_dense(inputs)
    if targets is not None and values.shape[1] > drift.feature_count:
        values[:, drift.feature_count :] = targets.reshape(len(inputs), -1)
    return values


def _select_ignored_values(rows: Rows, weights: Floats) -> SparseRows:
    """Keep the non-zero values in features of weight 0, such as those that no learned row had."""
    sparse_rows = as_sparse(rows)
    return sparse_rows.select_values(weights[sparse_rows.columns] == 0)


def _record_ignored_values(
    drift: Drift, model: NeighborsModel, new_rows: Rows, learned_count: int, max_count: float
) -> Drift:
    """Update `other_novel_count`, an upper bound on the number of appended rows that have any one ignored feature.

    Most texts have some word that no other has, and a refit learns nothing from those. So when the bound reaches
    `max_count`, the rows are counted by feature. A count under half of it replaces the bound, which amortises counting.
    """
    training_set = model.training_set
    weights = training_set.space.weights
    if weights is None:
        return drift
    new_values = _select_ignored_values(new_rows, weights)
    bound = drift.other_novel_count + int(np.count_nonzero(np.diff(new_values.starts)))
    if bound >= max_count:
        appended_rows = training_set.take(training_set.get_active_indices()[learned_count:])
        columns = np.concatenate([_select_ignored_values(appended_rows, weights).columns, new_values.columns])
        count = int(np.unique(columns, return_counts=True)[1].max(initial=0))
        if 2 * count < max_count:
            bound = count
    return drift._replace(other_novel_count=bound)
