"""Makes a write, rather than the next query, count the classes of a model that was fitted or compacted."""

from knn_native._aggregate.vote import ClassLabels
from knn_native._model.config import ModelConfig
from knn_native._model.model import NeighborsModel


def _is_option(value: object, option: str) -> bool:
    return isinstance(value, str) and value == option


def prepare_class_totals(model: NeighborsModel, config: ModelConfig) -> NeighborsModel:
    """Return `model`, after caching those totals of its classes that its queries will read."""
    labels = model.targets
    if isinstance(labels, ClassLabels):
        if model.predictor or _is_option(config.class_weight, "balanced"):
            labels.prepare_totals(model.metadata.weights, model.training_set.index.removed)
        if _is_option(config.outlier_label, "most_frequent"):
            labels.prepare_totals(row_weights=None, removed=None)
    return model
