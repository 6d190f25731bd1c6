"""Pools the neighbours' vote with an additive logistic model, whose logits are the last features.

Both are evidence against the prior p, the class frequencies. With the vote v and the additive model's probability q,
a class's probability is proportional to p * (v / p + smoothing) ** vote_power * (q / p) ** additive_power.
"""

from typing import NamedTuple, Self

import numpy as np

from knn_native._aggregate.sums import sum_in_order
from knn_native._native.algebra import compute_log, compute_softmax
from knn_native._types import Array, Floats, Integers
from knn_native._validation.labels import find_label_codes

MAX_LOG_RATIO = 14.0  # of the additive model's evidence, for or against a class


class VoteParameters(NamedTuple):
    vote_power: float
    additive_power: float
    smoothing: float  # the weight of the prior in the vote
    adaptivity: float  # how much the kernel widens where the neighbours are distant

    def compute_bandwidths(self, rdist: Floats) -> Floats:
        return np.asarray(1 + self.adaptivity / rdist.shape[1] * sum_in_order(rdist)[:, None])

    def pool_scores(self, log_priors: Floats, vote_evidence: Floats, additive_evidence: Floats) -> Floats:
        return compute_softmax(log_priors + self.vote_power * vote_evidence + self.additive_power * additive_evidence)


def compute_kernel(decays: Floats) -> Floats:
    """Return a neighbour's vote from 1 / (1 + squared distance / bandwidth)."""
    return np.square(np.square(np.square(decays)))


def compute_priors(counts: Array) -> Floats:
    """Half a row is added to each class, so that one with no rows has a positive probability."""
    return np.asarray((counts + 0.5) / (counts.sum() + 0.5 * len(counts)))


def compute_outcome_probabilities(logits: Floats) -> Floats:
    """A single logit is that of the first of two outcomes."""
    return compute_softmax(logits if logits.shape[1] > 1 else np.hstack([logits, np.zeros_like(logits)]))


def compute_additive_evidence(logits: Floats, outcome_priors: Floats, outcomes: Integers) -> Floats:
    """Return log(q / p) for each class, given its outcome. It is 0 for the outcome -1."""
    ratios = compute_log(compute_outcome_probabilities(logits) / outcome_priors)
    return np.minimum(np.maximum(ratios, -MAX_LOG_RATIO), MAX_LOG_RATIO).take(outcomes, axis=1) * (outcomes >= 0)


class PooledVote(NamedTuple):
    """An outcome of the additive model is a frequent class, or all the rare ones."""

    parameters: VoteParameters
    logit_scales: Floats  # the logits are the last features times these
    outcome_priors: Floats
    classes: Array
    outcomes: Integers  # of each of `classes`; -1 for a class that was added after learning
    mean_weight: float  # the total weight of an average row and its duplicates

    def align_classes(self, classes: Array) -> Self:
        """Return the predictor for `classes`, since writes add and drop classes."""
        if classes is self.classes or np.array_equal(classes, self.classes):
            return self
        codes = find_label_codes(self.classes, classes)
        return self._replace(classes=classes, outcomes=np.append(self.outcomes, -1)[codes])

    def compute_weights(self, rdist: Floats, row_weights: Floats | None) -> Floats:
        weights = compute_kernel(1 / (1 + rdist / self.parameters.compute_bandwidths(rdist)))
        return weights / self.mean_weight if row_weights is None else weights * (row_weights / self.mean_weight)

    def compute_probabilities(self, queries: Floats, votes: Floats, priors: Floats, log_priors: Floats) -> Floats:
        """`log_priors` may include the logarithms of class weights."""
        logits = queries[:, -len(self.logit_scales) :] * self.logit_scales
        additive_evidence = compute_additive_evidence(logits, self.outcome_priors, self.outcomes)
        vote_evidence = compute_log(votes / priors + self.parameters.smoothing)
        return self.parameters.pool_scores(log_priors, vote_evidence, additive_evidence)
