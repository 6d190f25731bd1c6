"""Computes leave-one-out errors for every k from a single search with the largest k."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from knn_native._aggregate.rule import NeighborRule
from knn_native._aggregate.targets import Targets
from knn_native._aggregate.weights import normalize_weights
from knn_native._metrics.space import Space
from knn_native._search.equal_rows import find_first_equal, split_by_key
from knn_native._search.interface import Neighbors, Selection, TopK
from knn_native._search.request import HeldOut, Request
from knn_native._search.ties import MIN_SHARED_TIES, group_frequent_rows
from knn_native._search.training_set import TrainingSet
from knn_native._sparse import Rows, SparseRows
from knn_native._tuning.constraints import ValidationConstraints
from knn_native._types import Aggregate, Array, Booleans, Floats, Integers
from knn_native._utils import chunks

MAX_K = 50  # in distinct rows
# A linear fit benefits from a large k, and is too expensive to evaluate at every k.
WIDE_KS = (1, 2, 3, 5, 8, 12, 20, 32, 50, 80, 128, 200)
MAX_DUPLICATES_PER_ROW = 20
MAX_SCORED_ROWS = 100_000  # a larger table is scored on a sample
MAX_LINEAR_SCORED_ROWS = 5000
TARGET_BINS = 16
WEIGHT_BINS_PER_OCTAVE = 4


class Fold(NamedTuple):
    """All the training rows, indexed under feature weights that were learned without the rows in `is_scored`."""

    is_scored: Booleans
    training_set: TrainingSet


def split_queries(queries: HeldOut, folds: Sequence[Fold]) -> Iterator[tuple[Integers, TrainingSet]]:
    """Yield the positions in `queries` and the training set of each fold that has any."""
    for fold in folds:
        positions = np.flatnonzero(fold.is_scored[queries.indices])
        if len(positions):
            yield positions, fold.training_set


def count_available_rows(n_samples: int, groups: Integers | None) -> int:
    """Return the minimum number of rows available to a query after excluding the query or its group."""
    return n_samples - (1 if groups is None else int(np.bincount(groups).max()))


def scale_k_for_duplicates(ks: Sequence[int], n_samples: int, duplicates: Integers | None) -> list[int]:
    """Return the feasible `ks`, multiplied by the mean duplicate count, since duplicates count toward k."""
    step = 1 if duplicates is None else min(MAX_DUPLICATES_PER_ROW, round(n_samples / len(np.unique(duplicates))))
    max_k = count_available_rows(n_samples, duplicates)
    if max_k <= 0:
        return []
    return [k * step for k in ks if k * step <= max_k] or [max_k]


def list_candidate_ks(n_samples: int, duplicates: Integers | None, aggregate: Aggregate) -> list[int]:
    return scale_k_for_duplicates(WIDE_KS if aggregate == "linear" else range(1, MAX_K + 1), n_samples, duplicates)


def _split_groups_by_weight(groups: Integers, weights: Floats) -> Integers:
    """Return group numbers that are equal only for rows of one group whose weights differ by less than 25%."""
    mantissas, exponents = np.frexp(weights)
    mantissa_bins = np.floor(mantissas * (2 * WEIGHT_BINS_PER_OCTAVE))
    return find_first_equal(np.column_stack([groups, exponents, mantissa_bins]))


def find_representatives(space: Space, queries: HeldOut, targets: Targets, rule: NeighborRule) -> Integers | None:
    """Return, for each query, the position of a query whose estimate it can reuse; or None if none can.

    With all ties, each of m equal rows has the other m - 1 as neighbours, which is quadratic work. So where m is
    large, rows that also have the same target share an estimate. If they have many numeric targets, those are binned
    by rank, and each bin uses the estimate of its middle row. That moves a mean by at most a bin's width over m - 1.
    Rows share an estimate only if their multipliers are similar, since it includes every row but the representative.
    """
    if not rule.all_ties or queries.conditions:
        return None
    equal_groups = group_frequent_rows(space, queries.rows, rule.n_jobs)
    if equal_groups is None:
        return None
    if rule.multipliers is not None:
        equal_groups = _split_groups_by_weight(equal_groups, rule.multipliers.take(queries.indices))
    table = np.column_stack([equal_groups, targets.values[queries.indices]])
    representatives = find_first_equal(table)
    if targets.n_classes:
        return representatives
    distinct = np.unique(representatives)
    distinct = distinct[np.bincount(equal_groups[distinct])[equal_groups[distinct]] > MIN_SHARED_TIES]
    ranked = distinct[np.lexsort(table[distinct].T[::-1])]  # by features, and then by target
    median_indices = np.arange(len(table), dtype=np.int64)
    for group in split_by_key(ranked, equal_groups[ranked]) if len(ranked) else ():
        for members in np.array_split(group, TARGET_BINS):
            median_indices[members] = members[len(members) // 2]
    return median_indices[representatives]


def compute_losses_by_k(
    training_set: TrainingSet, targets: Targets, queries: HeldOut, ks: Sequence[int], rule: NeighborRule
) -> Floats:
    """Return each query's loss at each of `ks`, ignoring `rule.k`. A regression query with no neighbours gets NaN."""
    space = training_set.space
    estimator = rule.get_estimator(targets)
    single_k_request = rule.make_request(
        training_set, targets.values, lambda weights, values: (estimator(weights, values),)
    )
    is_payload = single_k_request.payload is not None

    def compute_estimates_by_k(query_rows: Rows, result: Neighbors) -> tuple[Array]:
        rdist = result.rdist
        values = result.values if is_payload else result.indices

        def estimate_targets(selection: Selection, count: int) -> Array:
            nearest = Neighbors(rdist[selection, :count], values[selection, :count], is_payload)
            selected_rows = query_rows[selection] if single_k_request.uses_queries else query_rows
            return single_k_request.reducer(selected_rows, nearest)[0]

        if not rule.all_ties:
            return (np.stack([estimate_targets(slice(None), k) for k in ks], axis=1),)
        # Rows that tie with a smaller k's last neighbour are among those that tie with the largest k's, or nearer.
        # An estimate changes only at a k whose last neighbour is further than the one before.
        table = np.empty((len(rdist), len(ks), *targets.values.shape[1:]), targets.values.dtype)
        kth_rdists = rdist[:, np.minimum(ks, rdist.shape[1]) - 1]
        changes = kth_rdists > np.c_[np.full(len(rdist), -np.inf), kth_rdists[:, :-1]]
        for k_index in np.flatnonzero(changes.any(axis=0)).tolist():
            changed_indices = np.flatnonzero(changes[:, k_index])
            counts = (
                rdist[changed_indices] <= space.compute_tie_limits(kth_rdists[changed_indices, k_index, None])
            ).sum(axis=1)
            for count in set(counts.tolist()):
                selection = changed_indices[counts == count]
                table[selection, k_index:] = estimate_targets(selection, count)[:, None]
        return (table,)

    spec = TopK(k=ks[-1], payload=single_k_request.payload, n_jobs=rule.n_jobs)
    request = Request(spec, compute_estimates_by_k, rule.all_ties, uses_queries=single_k_request.uses_queries)
    representatives = find_representatives(space, queries, targets, rule)
    order = None if representatives is None else np.argsort(representatives)  # so that few groups span two chunks
    losses = np.empty((len(queries.indices), len(ks)))
    for chunk in chunks.iterate_chunks(len(losses), chunks.compute_chunk_rows(len(ks) * targets.n_outputs)):
        selection = chunk if order is None else order[chunk]
        if representatives is None:
            estimates = training_set.query(queries.take(selection), request)[0]
        else:
            estimates = training_set.query_with_duplicates(queries, representatives[selection], request)[0]
        losses[selection] = targets.compute_losses(estimates, queries.indices[selection])
    return losses


def compute_mean_losses(losses: Floats, weights: Floats | None = None) -> Floats:
    """Return the weighted mean loss at each k, over the queries that have a prediction."""
    has_prediction = ~np.isnan(losses[:, 0])
    scored_losses = losses if has_prediction.all() else losses[has_prediction]
    if weights is None or not len(scored_losses):
        return np.asarray(scored_losses.sum(axis=0) / max(1, len(scored_losses)))
    scored_weights = normalize_weights(weights[has_prediction])
    return np.asarray((scored_losses * scored_weights[:, None]).sum(axis=0) / scored_weights.sum())


def compute_loo_errors(
    training_set: TrainingSet,
    rows: Rows,
    targets: Targets,
    rule: NeighborRule,
    constraints: ValidationConstraints,
    folds: Sequence[Fold] = (),
) -> dict[int, float]:
    """Return the mean loss at each candidate k. `rows` are the training set's raw rows. Any `folds` replace it."""
    ks = list_candidate_ks(len(rows), constraints.duplicates, rule.aggregate)
    indices = constraints.sample(len(rows), MAX_LINEAR_SCORED_ROWS if rule.aggregate == "linear" else MAX_SCORED_ROWS)
    if training_set.space.is_precomputed and isinstance(rows, SparseRows):  # k is limited by the stored entries
        ks = [k for k in ks if k < np.diff(rows.starts).min() - rule.all_ties]
    if not ks or not len(indices):
        return {}
    queries = constraints.make_held_out(rows, indices)
    if folds:
        losses = np.empty((len(indices), len(ks)))
        for positions, fold_set in split_queries(queries, folds):
            losses[positions] = compute_losses_by_k(fold_set, targets, queries.take(positions), ks, rule)
    else:
        losses = compute_losses_by_k(training_set, targets, queries, ks, rule)
    mean_losses = compute_mean_losses(losses, constraints.take_weights(indices))
    return dict(zip(ks, mean_losses.tolist(), strict=True))
