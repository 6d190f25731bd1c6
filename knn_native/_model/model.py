"""Everything that `fit` learns."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

from knn_native._aggregate.densities import LocalDensities
from knn_native._aggregate.kriging import Kriging
from knn_native._aggregate.pooled_vote import PooledVote
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.vote import ClassLabels
from knn_native._metadata.row_metadata import RowMetadata
from knn_native._model.calibration import CalibrationState
from knn_native._model.config import DEFAULT_K
from knn_native._model.effective_metric import EffectiveMetric
from knn_native._model.refit import RefitPolicy
from knn_native._search.costs import IndexConfig
from knn_native._search.training_set import TrainingSet
from knn_native._sparse import Rows
from knn_native._tuning.constraints import ValidationConstraints
from knn_native._types import Array, Floats, Integers
from knn_native._utils.append_buffer import AppendBuffer


class NeighborsModel(NamedTuple):
    """Immutable, so that readers need no lock.

    Removed rows keep their indices until the model is compacted. The other rows are called active.
    """

    training_set: TrainingSet
    index_config: IndexConfig
    metadata: RowMetadata
    effective_metric: EffectiveMetric
    refit_policy: RefitPolicy | None = None  # None if the parameters left nothing to learn
    targets: Targets | None = None
    row_labels: AppendBuffer | None = None
    loo_errors: dict[int, float] | None = None  # from n_neighbors="auto"
    declared_classes: list[Array] | None = None  # by `partial_fit(classes=)`; they are kept even with no rows
    is_encoded: bool = False  # the features were computed from a raw table, so queries are arrays with no names
    cells: AppendBuffer | None = None  # that a tabular model encoded the rows from
    # Each `name`, and `fill` or `categories`, if the command line of version 0.1.0 encoded the rows.
    raw_columns: Sequence[Mapping[str, Any]] | None = None
    densities: LocalDensities | None = None  # of an outlier detector
    predictor: Kriging | PooledVote | None = None  # that a tabular model learned, in place of a mean or a vote
    calibration: CalibrationState | None = None  # of the intervals, if the estimator has any

    @property
    def chosen_k(self) -> int | None:
        errors = self.loo_errors
        if errors is None:
            return None
        # There are no errors if no row has others to be predicted from, as when all are of one group or time.
        return min(errors, key=errors.__getitem__, default=min(DEFAULT_K, self.training_set.n_samples))

    def get_feature_weights(self) -> Floats:
        return self.training_set.space.get_feature_weights()

    def get_classes(self) -> Array | list[Array]:
        """Return a copy of a classifier's classes, as a list of arrays if y was 2-D."""
        labels = cast(ClassLabels, self.targets)
        class_lists = [classes.copy() for classes in labels.classes]
        return class_lists if labels.row_shape else class_lists[0]

    def get_active_ids(self) -> Array:
        return self.metadata.ids.get_ids(self.training_set.get_active_indices())

    def take_inputs(self, indices: Integers) -> Rows:
        """Return the values that were learned from: a tabular model's cells without their folds, or else raw rows."""
        return self.cells.array[indices, :-1] if self.cells else self.training_set.take(indices)

    def to_public_indices(self, indices: Integers, as_ids: bool = False) -> Array:
        """Convert row indices to ids, or to positions among the active rows."""
        if as_ids:
            return self.metadata.ids.get_ids(indices)
        removed = self.training_set.index.removed
        return indices if removed is None else removed.to_positions(indices)

    def select_rows(self, indices: Integers) -> Self:
        """Keep only these rows in every field except `training_set`, which the caller replaces or ignores."""
        labels = self.row_labels
        if self.targets and not self.metadata.ids.are_explicit:  # a row's label was its index, which is about to change
            labels = AppendBuffer(labels.array[indices] if labels else indices)
        return self._replace(
            metadata=self.metadata.take(indices),
            targets=self.targets and self.targets.take(indices),
            row_labels=labels,
            cells=self.cells and AppendBuffer(self.cells.array[indices]),
        )

    def select_active_rows(self) -> Self:
        training_set = self.training_set
        return self.select_rows(training_set.get_active_indices()) if training_set.index.removed else self

    def with_rebuilt_index(self, rows: Rows, n_jobs: int | None) -> Self:
        old_training_set = self.training_set
        rebuilt = TrainingSet.build(
            old_training_set.space, rows, self.index_config, n_jobs, old_training_set.names, old_training_set.owner
        )
        return self._replace(training_set=rebuilt)

    def compact(self, n_jobs: int | None) -> Self:
        """Return an equivalent model that has only the active rows."""
        if self.training_set.index.removed is None:
            return self
        return self.select_active_rows().with_rebuilt_index(self.training_set.get_rows(), n_jobs)


def get_validation_constraints(metadata: RowMetadata) -> ValidationConstraints:
    groups, times = (None if column is None else column.keys for column in (metadata.groups, metadata.times))
    return ValidationConstraints(None, groups, times)
