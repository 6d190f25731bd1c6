"""Computes the fields of an `Explanation`."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from knn_native._aggregate.vote import ClassLabels
from knn_native._explain.explanation import Explanation
from knn_native._model.learned_requests import make_learned_reducer, uses_predictor
from knn_native._model.plan import QueryPlan
from knn_native._search.interface import Neighbors, TopK
from knn_native._search.request import Request, Results
from knn_native._search.training_set import TrainingSet
from knn_native._sparse import Rows, as_dense, find_used_columns, join_rows, take_columns
from knn_native._types import ArrayLike, Floats, Integers
from knn_native._validation.labels import get_first_prediction
from knn_native._validation.rows import as_table


class DisplayedColumns(NamedTuple):
    """The names of the columns to display, and their values in the query and in each neighbour."""

    names: tuple[str, ...]
    query: list[Any]
    rows: list[list[Any]]
    adjustments: Floats | None = None  # each column's part of each neighbour's adjustment


def _raise_no_neighbors(*_: object) -> NoReturn:
    raise ValueError("the row has no neighbours, so there is no prediction to explain")


def _get_raw_features(training_set: TrainingSet, query: ArrayLike, indices: Integers) -> DisplayedColumns:
    """For sparse rows, return only the columns in which the query or a neighbour has a value."""
    rows = join_rows([as_table(query, 0, training_set.space.is_precomputed), training_set.take(indices)])
    columns = find_used_columns(rows) if training_set.index.is_sparse else np.arange(training_set.n_features)
    values = as_dense(take_columns(rows, columns)).tolist()
    names = tuple(training_set.names[index] if training_set.names else f"x{index}" for index in columns.tolist())
    return DisplayedColumns(names, values[0], values[1:])


def explain_prediction(
    plan: QueryPlan,
    query: ArrayLike,
    where: ArrayLike,
    get_columns: Callable[[Integers], DisplayedColumns] | None = None,
) -> Explanation:
    """Explain the prediction for one query. `get_columns` takes the neighbours' indices; the default is features."""
    model = plan.model
    training_set, targets = model.training_set, model.targets
    assert targets is not None
    rule = plan.make_rule(is_leave_one_out=False)
    weighting = rule.make_weighting(training_set)

    is_learned = uses_predictor(model, plan.config)

    def compute_terms(queries: Rows, neighbors: Neighbors) -> Results:
        if is_learned:
            reducer = make_learned_reducer(model, plan.config, rule, "terms")
            return neighbors.rdist, neighbors.indices, *reducer(queries, neighbors)
        weights = weighting.compute_weights(neighbors)
        terms = neighbors.rdist, neighbors.indices, np.ones(neighbors.rdist.shape) if weights is None else weights
        if rule.aggregate != "linear":
            return terms
        linear = rule.make_local_linear(training_set)
        values = targets.values[neighbors.indices]
        return *terms, linear.compute_adjustments(queries, neighbors.indices, weights, values, rule.alpha)

    request = Request(TopK(k=rule.k, n_jobs=rule.n_jobs), compute_terms, rule.all_ties, on_empty=_raise_no_neighbors)
    rdist, indices, weights, *adjustments = (result[0] for result in plan.run_request(request, query, where))
    columns = get_columns(indices) if get_columns else _get_raw_features(training_set, query, indices)
    ids = model.metadata.ids
    labels = list(model.row_labels.array[indices]) if model.row_labels else None
    if ids.are_explicit or (labels is None and training_set.index.removed):
        labels = ids.get_ids(indices).tolist()
    probabilities = None
    if is_learned and isinstance(targets, ClassLabels):
        pairs = zip(targets.classes[0].tolist(), plan.run("predict_proba", query, where)[0][0].tolist(), strict=True)
        probabilities = dict(pairs)
    return Explanation(
        indices=model.to_public_indices(indices),
        distances=training_set.space.distances(rdist),
        weights=weights / weights.sum(),
        targets=targets.decode(targets.values[indices]),
        prediction=get_first_prediction(plan.run("predict", query, where)[0]),
        feature_names=columns.names,
        query=columns.query,
        rows=columns.rows,
        row_labels=labels,
        method=training_set.space.describe(),
        is_vote=targets.n_classes > 0,
        label_title="id" if ids.are_explicit else "index",
        adjustments=adjustments[0] if adjustments else None,
        column_adjustments=columns.adjustments,
        is_median=rule.aggregate == "median",
        as_grid=bool(adjustments),
        probabilities=probabilities,
    )
