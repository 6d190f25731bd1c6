"""A tabular regressor's intervals and quantiles."""

from functools import partial
from typing import cast

from knn_native._aggregate.kriging import Kriging
from knn_native._aggregate.mean import RegressionTargets
from knn_native._tabular.calibration import KrigingCalibration, get_kriging_calibration
from knn_native._tabular.deviations import predict_with_deviations
from knn_native._tabular.queries import answer_queries
from knn_native._tabular.table_model import TableModel
from knn_native._tuning.conformal import Levels, apply_multipliers
from knn_native._types import ArrayLike, Floats


def _predict_kriging_bounds(
    calibration: KrigingCalibration, X: ArrayLike, levels: Levels, where: ArrayLike, table_model: TableModel
) -> Floats:
    model = table_model.model
    assert table_model.uncertainty and model.cells
    if X is None:
        cells = model.cells.array[model.training_set.get_active_indices()]
        queries = None
    else:
        cells = table_model.schema.read_queries(X)
        queries = table_model.encoding.apply(cells, table_model.plan.config.n_jobs)
    estimates, deviations = predict_with_deviations(
        table_model.plan, table_model.uncertainty, calibration.factors, cells, queries, where
    )
    extrapolates = cast(Kriging, model.predictor).extrapolates
    bounds = apply_multipliers(estimates, deviations, calibration.scores.get_multipliers(levels, extrapolates))
    targets = cast(RegressionTargets, model.targets)
    return bounds if extrapolates else bounds.clip(targets.low, targets.high, out=bounds)


def predict_bounds(table_model: TableModel, X: ArrayLike, levels: Levels, where: ArrayLike) -> Floats:
    """Return an array of shape (n_queries, n_levels), in the target's own units."""
    if table_model.uncertainty is None:
        bounds = table_model.plan.predict_bounds(table_model.encode_table(X), levels, where)
    else:
        calibration = get_kriging_calibration(table_model)
        levels.check_support(calibration.scores.count)
        bounds = answer_queries(table_model, X, partial(_predict_kriging_bounds, calibration, X, levels, where))
    return table_model.to_target_units(bounds)
