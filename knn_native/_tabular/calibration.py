"""Calibrates a tabular regressor's intervals. An untuned model's are calibrated as a plain regressor's.

Kriging's scores come from its `Validation`, which relearns the model in folds and so runs only once for each fit. Rows
that were appended since are already held out from everything that was learned. So each epoch adds their leave-one-out
scores, in proportion to their number.
"""

import dataclasses
from typing import Any, NamedTuple, cast

import numpy as np

from knn_native._aggregate.kriging import Kriging
from knn_native._model.bounds import make_neighbor_calibrator
from knn_native._model.calibration import CalibrationState, Calibrator, Usage
from knn_native._model.config import ModelConfig
from knn_native._model.learned_requests import make_learned_request
from knn_native._model.model import NeighborsModel, get_validation_constraints
from knn_native._model.plan import QueryPlan
from knn_native._model.saved_calibration import (
    read_scores,
    restore_calibration,
    restore_neighbor_calibration,
    serialize_calibration,
    serialize_neighbor_calibration,
)
from knn_native._model.serialization import Contents
from knn_native._tabular.deviations import VarianceFactors, compute_deviations
from knn_native._tabular.encoding import Encoding
from knn_native._tabular.table_model import TableModel
from knn_native._tabular.validation import Validation
from knn_native._tuning.conformal import SortedScores
from knn_native._tuning.constraints import sample_indices
from knn_native._types import Floats


class KrigingCalibration(NamedTuple):
    """It serves filtered queries too, since kriging's variance accounts for a filter."""

    scores: SortedScores
    factors: VarianceFactors
    extrapolates: bool

    @classmethod
    def create(cls, scores: SortedScores, extrapolates: bool) -> "KrigingCalibration":
        return cls(scores, VarianceFactors.from_scores(scores.values, extrapolates), extrapolates)

    def supports(self, usage: Usage) -> bool:
        return True

    def round_values(self) -> "KrigingCalibration":
        return self.create(self.scores.round_values(), self.extrapolates)


class KrigingCalibrator(NamedTuple):
    """The parts of a `TableModel` that a later removal may change, as they were at the start of the epoch."""

    config: ModelConfig  # its k is not clamped to the number of rows
    validation: Validation
    uncertainty: Encoding
    learned_count: int

    @classmethod
    def create(cls, table_model: TableModel) -> "KrigingCalibrator":
        validation, uncertainty, policy = table_model.validation, table_model.uncertainty, table_model.refit_policy
        assert validation and uncertainty and policy
        config = table_model.plan.config
        config = config._replace(n_neighbors=table_model.chosen_k or config.n_neighbors)
        return cls(config, validation, uncertainty, policy.learned_count)

    def matches(self, other: Calibrator) -> bool:
        return isinstance(other, KrigingCalibrator)  # a tabular model's parameters take effect only at a refit

    def calibrate(self, model: NeighborsModel, usage: Usage, known: None, n_jobs: int | None) -> KrigingCalibration:
        scores = cast(Floats, self.validation.get_results().scores)
        if not len(scores):
            raise ValueError(
                "calibrating intervals requires rows from other groups or earlier times, and there are none"
            )
        appended_count = model.training_set.n_samples - self.learned_count
        if appended_count > 0:
            k = min(int(self.config.n_neighbors), model.training_set.n_samples - 1)
            plan = QueryPlan(model, self.config._replace(n_neighbors=k, n_jobs=n_jobs))
            score_count = round(len(scores) * appended_count / self.learned_count)
            scores = np.append(scores, self._score_appended_rows(plan, score_count))
        return KrigingCalibration.create(SortedScores.create(scores), cast(Kriging, model.predictor).extrapolates)

    def _score_appended_rows(self, plan: QueryPlan, score_count: int) -> Floats:
        """Return up to `score_count` scores of rows that were not learned from."""
        from knn_native._tabular.learning.sample import find_duplicate_cells

        model = plan.model
        assert model.cells and model.targets
        cells, targets = model.cells.array, model.targets.values
        constraints = get_validation_constraints(model.metadata)
        has_times = constraints.times is not None
        indices = constraints.select_scorable(np.arange(self.learned_count, len(cells), dtype=np.int64))
        indices = indices[sample_indices(len(indices), score_count // 2 if has_times else score_count)]
        if not len(indices):
            return np.empty(0)
        constraints = constraints._replace(duplicates=find_duplicate_cells(cells[:, :-1], targets))
        queries = constraints.make_held_out(model.training_set.get_rows(), indices)
        request = make_learned_request(model, plan.config, plan.make_rule(is_leave_one_out=False), "variances")
        results = plan.run_request(dataclasses.replace(request, on_empty=None), queries)
        deviations = compute_deviations(plan, self.uncertainty, VarianceFactors(), cells[indices], results)
        scores = (targets[indices] - results[0]) / deviations
        scores = scores[~np.isnan(scores)]
        return np.append(scores, -scores) if has_times else scores  # symmetric, as in `validate_in_folds`


def make_table_calibrator(table_model: TableModel) -> Calibrator | None:
    if table_model.uncertainty is None:
        return make_neighbor_calibrator(table_model.model, table_model.plan.config)
    return KrigingCalibrator.create(table_model)


def get_kriging_calibration(table_model: TableModel) -> KrigingCalibration:
    model = table_model.model
    state = cast(CalibrationState, model.calibration)
    calibrator = KrigingCalibrator.create(table_model)
    return cast(KrigingCalibration, state.get_values(model, calibrator, Usage.UNFILTERED, calibrator.config.n_jobs))


class _KrigingCodec(NamedTuple):
    calibrator: KrigingCalibrator
    extrapolates: bool

    @classmethod
    def create(cls, table_model: TableModel) -> "_KrigingCodec":
        return cls(KrigingCalibrator.create(table_model), cast(Kriging, table_model.model.predictor).extrapolates)

    def serialize_calibrator(self, calibrator: Calibrator) -> dict[str, object]:
        return {}

    def serialize_values(self, values: KrigingCalibration) -> dict[str, object]:
        return {"scores": values.scores.values}

    def deserialize_calibrator(self, saved: Any) -> KrigingCalibrator:
        if saved != {}:
            raise ValueError("calibration: the rule of a kriging model must be an empty dict")
        return self.calibrator

    def deserialize_values(self, saved: Any, calibrator: Calibrator) -> KrigingCalibration:
        return KrigingCalibration.create(read_scores(saved, (), min_count=1), self.extrapolates)


def serialize_table_calibration(table_model: TableModel, is_complete: bool) -> dict[str, object]:
    model, config = table_model.model, table_model.plan.config
    if table_model.uncertainty is None:
        return serialize_neighbor_calibration(model, config, is_complete)
    codec = _KrigingCodec.create(table_model)
    return serialize_calibration(model, codec.calibrator, codec, is_complete, config.n_jobs)


def restore_table_calibration(contents: Contents, table_model: TableModel) -> TableModel:
    if table_model.uncertainty is None:
        return table_model.with_model(restore_neighbor_calibration(contents, table_model.model))
    return table_model.with_model(restore_calibration(contents, table_model.model, _KrigingCodec.create(table_model)))
