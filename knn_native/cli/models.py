"""What the command stores in a saved model, and how it opens one."""

from typing import NamedTuple

from knn_native import TabularClassifier, TabularRegressor, load
from knn_native._estimators.base import get_model, set_model
from knn_native._estimators.neighbors_base import get_plan
from knn_native._model.config import ModelConfig
from knn_native._tabular.plain_models import view_as_table
from knn_native._tabular.schema import Schema
from knn_native._types import Integers
from knn_native._utils.append_buffer import AppendBuffer

Model = TabularRegressor | TabularClassifier


class Conventions(NamedTuple):
    """The format of the training file, beyond its columns' types."""

    decimal: str | None = None
    line_title: str | None = None  # whether row labels are "line" or "row" numbers

    @property
    def is_typed(self) -> bool:
        """Whether the file was a workbook or a Parquet file."""
        return self.line_title == "row"


def store_conventions(model: Model, conventions: Conventions, lines: Integers | None) -> None:
    """For a model that was just fitted. `lines` label its rows, unless they have ids."""
    table_model = get_model(model)
    table_model = table_model.with_model(
        table_model.model._replace(row_labels=None if lines is None else AppendBuffer(lines))
    )
    set_model(model, table_model._replace(conventions=conventions._asdict()))


def get_conventions(model: Model) -> Conventions:
    saved = get_model(model).conventions or {}
    return Conventions(saved.get("decimal"), saved.get("line_title"))


def get_schema(model: Model) -> Schema:
    return get_model(model).schema


def get_config(model: Model) -> ModelConfig:
    """Return the parameters that predictions use."""
    return get_model(model).plan.config


def open_model(path: str) -> Model:
    """A plain regressor or classifier is wrapped, so that it too reads a table's columns by name."""
    estimator = load(path)
    if isinstance(estimator, Model):
        return estimator
    plan = get_plan(estimator)
    if plan.config.estimator_type is None:
        raise ValueError(f"{path} holds a {type(estimator).__name__}, which predicts nothing")
    wrapper: Model = TabularRegressor() if plan.config.estimator_type == "regressor" else TabularClassifier()
    return set_model(wrapper, view_as_table(plan))


def get_prediction_rule(model: Model) -> dict[str, object]:
    """Return `weights` and `aggregate` for a JSON report. A learned predictor overrides those of the config."""
    config = get_config(model)
    if get_model(model).model.predictor is None:
        return {"weights": config.weights, "aggregate": config.aggregate}
    return {"weights": "learned", "aggregate": "kriging" if config.estimator_type == "regressor" else "pooled_vote"}


def describe_model(model: Model) -> str:
    config = get_config(model)
    parts = [f"k = {model.n_neighbors_}"]
    if config.weights != "uniform":
        parts.append(f"{str(config.weights).replace('_', '-')} weights")
    if config.aggregate == "linear":
        parts.append("a local linear fit")
    if get_model(model).model.predictor:
        parts.append("regression kriging" if config.estimator_type == "regressor" else "a pooled vote")
    return ", ".join(parts)
