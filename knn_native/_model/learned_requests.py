"""Builds the search requests of a model that has a learned predictor: regression kriging, or a pooled vote."""

from functools import partial
from typing import Literal, TypeAlias, cast

import numpy as np

from knn_native._aggregate.class_weights import read_class_weights
from knn_native._aggregate.kriging import Kriging
from knn_native._aggregate.mean import RegressionTargets
from knn_native._aggregate.pooled_vote import PooledVote, compute_priors
from knn_native._aggregate.rule import NeighborRule
from knn_native._aggregate.vote import ClassLabels, sum_votes
from knn_native._aggregate.weights import UNIFORM
from knn_native._model.config import ModelConfig
from knn_native._model.model import NeighborsModel
from knn_native._native.algebra import compute_log
from knn_native._search.interface import Neighbors, Reducer, TopK
from knn_native._search.request import Request, Results
from knn_native._sparse import Rows

# "variances" gives kriging's predictions, their variances and those variances' local factors.
# "terms" gives the neighbours' weights, and for kriging their adjustments too.
Output: TypeAlias = Literal["predict", "predict_proba", "variances", "terms"]


def uses_predictor(model: NeighborsModel, config: ModelConfig) -> bool:
    """Setting `weights` or `aggregate` on a tabular model's `estimator_` selects that plain rule instead."""
    return model.predictor is not None and config.weights in UNIFORM and config.aggregate == "mean"


def make_learned_request(model: NeighborsModel, config: ModelConfig, rule: NeighborRule, output: Output) -> Request:
    assert model.targets
    return Request(
        TopK(k=rule.k, n_jobs=rule.n_jobs),
        make_learned_reducer(model, config, rule, output),
        rule.all_ties,
        result_width=max(1, model.targets.n_classes),
        on_empty=partial(model.targets.handle_empty_queries, "that they may use"),
        uses_queries=True,
    )


def make_learned_reducer(model: NeighborsModel, config: ModelConfig, rule: NeighborRule, output: Output) -> Reducer:
    if isinstance(model.predictor, Kriging):
        return _make_kriging_reducer(model, model.predictor, rule, output)
    assert model.predictor is not None
    return _make_vote_reducer(model, model.predictor, config, output)


def _make_kriging_reducer(model: NeighborsModel, kriging: Kriging, rule: NeighborRule, output: Output) -> Reducer:
    targets = cast(RegressionTargets, model.targets)
    index = model.training_set.index

    def reduce_neighbors(queries: Rows, neighbors: Neighbors) -> Results:
        terms = kriging.compute_terms(index, targets, rule.multipliers, queries, neighbors, rule.n_jobs)
        if output == "terms":
            return terms.weights, terms.adjustments
        estimates = kriging.compute_estimates(targets, neighbors.indices, terms)
        return (estimates, *kriging.compute_variances(queries, terms)) if output == "variances" else (estimates,)

    return reduce_neighbors


def _make_vote_reducer(model: NeighborsModel, vote: PooledVote, config: ModelConfig, output: Output) -> Reducer:
    labels = cast(ClassLabels, model.targets)
    class_index = labels.indexes[0]
    classes = class_index.get_classes()
    vote = vote.align_classes(classes)
    removed = model.training_set.index.removed
    row_weights = model.metadata.weights
    totals = labels.compute_totals(row_weights, removed)[0]
    priors = compute_priors(totals if row_weights is None else totals / vote.mean_weight)
    class_weights = read_class_weights(config.class_weight, labels, row_weights, removed)[0]
    log_priors = compute_log(priors) + compute_log(class_weights)

    def reduce_neighbors(queries: Rows, neighbors: Neighbors) -> Results:
        neighbor_weights = None if row_weights is None else row_weights.array.take(neighbors.indices)
        weights = vote.compute_weights(neighbors.rdist, neighbor_weights)
        if output == "terms":
            return (weights,)
        votes = sum_votes(weights, class_index.to_positions(labels.values.take(neighbors.indices)), labels.n_classes)
        probabilities = vote.compute_probabilities(np.asarray(queries), votes, priors, log_priors)
        return (probabilities if output == "predict_proba" else classes.take(probabilities.argmax(axis=1)),)

    return reduce_neighbors
