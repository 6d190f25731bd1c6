"""Builds the search request for each query method: a search spec, and a reducer of the neighbours."""

from collections.abc import Callable
from functools import partial
from typing import Literal, TypeAlias, cast

from knn_native._aggregate.class_weights import read_class_weights
from knn_native._aggregate.mean import RegressionTargets, clamp_to_allowed
from knn_native._aggregate.median import compute_weighted_median
from knn_native._aggregate.multipliers import RowMultipliers
from knn_native._aggregate.outlier_labels import fill_outliers
from knn_native._aggregate.rule import NeighborRule
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.vote import ClassLabels
from knn_native._aggregate.weighting import Weighting
from knn_native._aggregate.weights import check_weights, check_weights_for_space, read_distance_power
from knn_native._model.config import ModelConfig, read_radius
from knn_native._model.learned_requests import make_learned_request, uses_predictor
from knn_native._model.model import NeighborsModel
from knn_native._search.interface import Neighbors, TopK, WithinRadius
from knn_native._search.request import OnEmpty, OnFiltered, Request, Results
from knn_native._sparse import Rows
from knn_native._types import Floats
from knn_native._validation.parameters import check_integer, check_real, is_auto

# "kneighbors" returns distances and indices, and "indices" only the latter.
Method: TypeAlias = Literal["predict", "predict_proba", "kneighbors", "indices"]


def read_k(model: NeighborsModel, n_neighbors: object) -> int:
    if not is_auto(n_neighbors):
        return check_integer(n_neighbors, "n_neighbors")
    if model.chosen_k is None:
        raise ValueError("n_neighbors='auto' needs a regressor or classifier that was fitted with it")
    return model.chosen_k


def resolve_k(model: NeighborsModel, n_neighbors: object, is_leave_one_out: bool) -> int:
    """Return the k that a query uses, or raise if the model has too few rows for it."""
    k = read_k(model, n_neighbors)
    available_count = model.training_set.n_samples - is_leave_one_out
    if is_auto(n_neighbors) and available_count:  # rows may have been removed since k was chosen
        return min(k, available_count)
    if k > available_count:
        rows = "the training rows other than the query itself" if is_leave_one_out else "the training rows"
        raise ValueError(f"Expected n_neighbors <= {rows}, but n_neighbors = {k}, n_samples_fit = {available_count}")
    return k


def make_multipliers(model: NeighborsModel, config: ModelConfig) -> RowMultipliers | None:
    """Return the product of the row weights and class weights, to `take` by row index; or None if there are neither."""
    targets = cast(Targets, model.targets)
    return RowMultipliers.create(model.metadata.weights, targets, config.class_weight, model.training_set.index.removed)


def compute_class_weights(model: NeighborsModel, config: ModelConfig) -> tuple[Floats, ...]:
    """Return a classifier's weights for each output, in the order of `classes_`. With class_weight=None they are 1."""
    labels = cast(ClassLabels, model.targets)
    return read_class_weights(config.class_weight, labels, model.metadata.weights, model.training_set.index.removed)


def make_model_rule(model: NeighborsModel, config: ModelConfig, is_leave_one_out: bool) -> NeighborRule:
    """Return the rule for queries to `model.training_set`, with the model's row weights and class weights."""
    k = resolve_k(model, config.n_neighbors, is_leave_one_out)
    return config.make_rule(k, make_multipliers(model, config))


def make_radius_spec(model: NeighborsModel, config: ModelConfig) -> WithinRadius:
    space = model.training_set.space
    max_rdist = space.compute_max_rdist(read_radius(config.radius, space.is_product))
    return WithinRadius(max_rdist=max_rdist, n_jobs=config.n_jobs)


def make_request(model: NeighborsModel, config: ModelConfig, method: Method, is_leave_one_out: bool) -> Request:
    training_set = model.training_set
    if method == "kneighbors" or method == "indices":
        k = resolve_k(model, config.n_neighbors, is_leave_one_out)
        spec = TopK(k=k, with_rdist=method == "kneighbors", n_jobs=config.n_jobs)
        reducer = partial(_get_distances_and_indices, training_set.space.distances) if spec.with_rdist else _get_indices
        return Request(spec, reducer, accepts_padding=True)
    if config.predicts_within_radius:
        return _make_radius_request(model, config, method)
    targets = cast(Targets, model.targets)
    rule = make_model_rule(model, config, is_leave_one_out)
    if uses_predictor(model, config):
        return make_learned_request(model, config, rule, method)
    weighting = rule.make_weighting(training_set)
    combine = _combine_by_median if rule.aggregate == "median" else getattr(targets, method)
    request = rule.make_request(
        training_set,
        targets.values,
        combine,
        result_width=_get_result_width(targets, method),
        on_empty=partial(targets.handle_empty_queries, "that they may use"),
        on_filtered=_make_filter_handler(targets, weighting),
    )
    if isinstance(targets, RegressionTargets) and rule.aggregate == "mean":
        request.row_reducer = targets.make_row_reducer(weighting)
    return request


def _make_radius_request(model: NeighborsModel, config: ModelConfig, method: Method) -> Request:
    check_weights(config.weights)
    check_weights_for_space(config.weights, model.training_set.space)
    check_real(config.radius, "radius")
    targets = cast(Targets, model.targets)
    distance_power = read_distance_power(config.distance_power)
    weighting = Weighting(model.training_set.space, config.weights, distance_power, make_multipliers(model, config))
    make_reducer = weighting.make_reducer if callable(config.weights) else weighting.make_padded_reducer
    return Request(
        make_radius_spec(model, config),
        make_reducer(targets.values, getattr(targets, method)),
        result_width=_get_result_width(targets, method),
        accepts_padding=not callable(config.weights),
        on_empty=_make_outlier_handler(model, config, method),
        on_filtered=_make_filter_handler(targets, weighting),
        radius_payload=weighting.get_payload(targets.values),
    )


def _get_result_width(targets: Targets, method: Method) -> int:
    return targets.n_classes if method == "predict_proba" else targets.n_outputs


def _make_filter_handler(targets: Targets, weighting: Weighting) -> OnFiltered | None:
    return None if targets.n_classes else partial(clamp_to_allowed, targets.values, weighting)


def _make_outlier_handler(model: NeighborsModel, config: ModelConfig, method: Method) -> OnEmpty:
    """Return the handler of queries that have no training row within the radius."""
    targets = cast(Targets, model.targets)
    if config.outlier_label is not None and isinstance(targets, ClassLabels):
        return partial(fill_outliers, config.outlier_label, targets, method == "predict_proba")
    remedy = "; use a larger radius, or give an outlier_label" if targets.n_classes else ""
    return partial(targets.handle_empty_queries, f"within specified radius{remedy}")


def _get_indices(_: Rows, neighbors: Neighbors) -> Results:
    return (neighbors.indices,)


def _get_distances_and_indices(to_distances: Callable[[Floats], Floats], _: Rows, neighbors: Neighbors) -> Results:
    return to_distances(neighbors.rdist), neighbors.indices


def _combine_by_median(weights: Floats | None, targets: Floats) -> Results:
    return (compute_weighted_median(weights, targets),)
