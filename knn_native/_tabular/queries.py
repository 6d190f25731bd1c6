"""Predicts raw rows, or a tabular model's own training rows."""

from collections.abc import Callable
from typing import Literal

from knn_native._tabular.table_model import TableModel
from knn_native._types import Array, ArrayLike


def answer_queries(table_model: TableModel, X: ArrayLike, predict: Callable[[TableModel], Array]) -> Array:
    """Return `predict(table_model)`, unless X is None and the predictor was learned from those rows' targets."""
    if X is not None or table_model.model.predictor is None:
        return predict(table_model)
    from knn_native._tabular.tuning import predict_training_rows

    return predict_training_rows(table_model, predict)


def predict_table(
    table_model: TableModel, method: Literal["predict", "predict_proba"], X: ArrayLike, where: ArrayLike
) -> Array:
    return answer_queries(table_model, X, lambda model: model.plan.run(method, model.encode_table(X), where)[0])
