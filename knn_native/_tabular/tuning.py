"""Learns a tabular model's encoding and predictor, and defers their validation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from knn_native._aggregate.kriging import to_relative_weights
from knn_native._aggregate.mean import RegressionTargets
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.vote import ClassLabels
from knn_native._metadata.ids import Ids
from knn_native._metadata.row_metadata import RowMetadata
from knn_native._model.config import ModelConfig
from knn_native._model.model import get_validation_constraints
from knn_native._model.plan import QueryPlan
from knn_native._tabular.deviations import VarianceFactors, predict_with_deviations
from knn_native._tabular.field import Field
from knn_native._tabular.learning.classification import learn_pooled_vote
from knn_native._tabular.learning.folds import FoldResults, validate_in_folds
from knn_native._tabular.learning.metric import ROUNDS
from knn_native._tabular.learning.problem import LearnedMethod
from knn_native._tabular.learning.regression import learn_kriging
from knn_native._tabular.learning.sample import TableSample, find_duplicate_cells
from knn_native._tabular.table_model import Progress, TableModel, fit_encoded_model
from knn_native._tabular.validation import Validation
from knn_native._tuning.leave_one_out import MAX_DUPLICATES_PER_ROW
from knn_native._types import Array, Floats
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._utils.warnings import warn_caller
from knn_native._validation.parameters import is_auto

AUTOMATIC_K = 29  # with the query and two right-hand sides, kriging's matrix has 32 columns
VALIDATED_KS = (1, 2, 3, 5, 8, 12, 20)
_STAGES = ("fitting the additive model", *["weighing the features"] * ROUNDS, "refining the model", "encoding the rows")


class TuningResult(NamedTuple):
    method: LearnedMethod
    k: int
    validation: Validation


class _Learner(NamedTuple):
    fields: Sequence[Field]
    config: ModelConfig
    targets: Targets
    k: int
    multiplicity: int  # the mean number of rows that a distinct row stands for
    mean_weight: float

    @property
    def distinct_k(self) -> int:
        return max(1, self.k // self.multiplicity)

    def learn_method(self, sample: TableSample, on_step: Callable[[], None] = lambda: None) -> LearnedMethod:
        """Learn from distinct rows with relative weights, and return a method for such rows."""
        if isinstance(self.targets, ClassLabels):
            classes = self.targets.classes[0]
            return learn_pooled_vote(self.fields, sample, classes, self.distinct_k, self.config.n_jobs, on_step)
        return learn_kriging(self.fields, sample, self.config.n_jobs, on_step)

    def to_all_rows(self, method: LearnedMethod) -> LearnedMethod:
        """Return the method for the rows as they were given, with their duplicates and their own weights."""
        return method._replace(predictor=method.predictor._replace(mean_weight=self.mean_weight * self.multiplicity))

    def score_fold(self, training: TableSample, test: TableSample) -> FoldResults:
        method = self.learn_method(training)
        row_count = len(training.cells)
        buffer = AppendBuffer(training.targets)
        is_vote = self.targets.n_classes > 0
        targets = (
            ClassLabels(self.targets.classes, buffer)
            if isinstance(self.targets, ClassLabels)
            else RegressionTargets(buffer)
        )
        metadata = RowMetadata(Ids.generate(row_count), {}, weights=AppendBuffer(training.weights))
        config = self.config._replace(n_neighbors=self.distinct_k)
        model = fit_encoded_model(config, method.encoding, training.cells, targets, metadata)
        model = model._replace(predictor=method.predictor)
        queries = method.encoding.apply(test.cells, config.n_jobs)
        actual = targets.decode(test.targets)
        ks = {k * self.multiplicity: k for k in VALIDATED_KS if k < self.distinct_k} | {self.k: self.distinct_k}
        losses = {}
        for reported_k, k in ks.items():
            plan = QueryPlan(model, config._replace(n_neighbors=min(k, row_count)))
            estimates = plan.run("predict", queries)[0]
            losses[reported_k] = (estimates != actual).astype(np.float64) if is_vote else np.square(estimates - actual)
        if method.uncertainty is None:
            return FoldResults(losses, np.empty(0))
        estimates, deviations = predict_with_deviations(
            plan, method.uncertainty, VarianceFactors(), test.cells, queries
        )
        return FoldResults(losses, (actual - estimates) / deviations)


def _prepare_learning(
    fields: Sequence[Field], cells: Floats, targets: Targets, metadata: RowMetadata, config: ModelConfig
) -> tuple[_Learner, TableSample]:
    """Return a learner, and all the rows with their duplicates marked."""
    row_count = len(cells)
    weights = np.ones(row_count) if metadata.weights is None else metadata.weights.array
    mean_weight = float(weights.mean())
    duplicates = find_duplicate_cells(cells[:, :-1], targets.values)
    constraints = get_validation_constraints(metadata)._replace(duplicates=duplicates)
    sample = TableSample(cells, targets.values, to_relative_weights(weights, mean_weight), constraints)
    # Duplicates fill the list of neighbours without adding evidence, so k grows and each row counts for less.
    distinct_count = row_count if duplicates is None else len(np.unique(duplicates))
    multiplicity = min(MAX_DUPLICATES_PER_ROW, round(row_count / distinct_count))
    k = max(1, min(AUTOMATIC_K * multiplicity, row_count - 1)) if is_auto(config.n_neighbors) else config.n_neighbors
    return _Learner(fields, config, targets, int(k), multiplicity, mean_weight), sample


def tune_table(
    fields: Sequence[Field],
    cells: Floats,
    targets: Targets,
    metadata: RowMetadata,
    config: ModelConfig,
    report: Progress,
) -> TuningResult:
    """Learn everything except the index."""
    learner, sample = _prepare_learning(fields, cells, targets, metadata, config)
    if len(cells) > 1 and not len(sample.constraints.select_scorable(np.arange(len(cells), dtype=np.int64))):
        warn_caller("No row has others of another group or an earlier time, so the distance was not tuned")
    sample = sample.drop_duplicates()
    stages = enumerate(_STAGES)

    def report_stage() -> None:
        index, stage = next(stages)
        report(0.8 * index / len(_STAGES), stage)

    report_stage()
    method = learner.to_all_rows(learner.learn_method(sample, report_stage))
    return TuningResult(method, learner.k, Validation(partial(validate_in_folds, sample, learner.score_fold)))


def predict_training_rows(table_model: TableModel, predict: Callable[[TableModel], Array]) -> Array:
    """Return each row's result of `predict`, from a model that was learned without the row's fold.

    `predict` must answer all the training rows, each left out of its own neighbours.
    """
    config = table_model.plan.config
    model = table_model.model.select_active_rows()
    assert model.cells and model.targets
    cells = model.cells.array
    targets = model.targets.to_canonical()
    learner, sample = _prepare_learning(table_model.schema.fields, cells, targets, model.metadata, config)
    folds = sample.assign_folds()
    if not np.ptp(folds):
        return predict(table_model)
    parts = []
    for fold in np.unique(folds).tolist():
        method = learner.to_all_rows(learner.learn_method(sample.take(np.flatnonzero(folds != fold)).drop_duplicates()))
        fold_model = fit_encoded_model(config, method.encoding, cells, model.targets, model.metadata)
        plan = QueryPlan(fold_model._replace(predictor=method.predictor), config)
        results = predict(table_model._replace(encoding=method.encoding, plan=plan, uncertainty=method.uncertainty))
        parts.append(results[folds == fold])
    return np.concatenate(parts)[np.argsort(np.argsort(folds, kind="stable"), kind="stable")]
