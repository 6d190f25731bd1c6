"""Computes the AUC and the log loss of a classifier's probabilities on one test set."""

import math
from typing import NamedTuple

import numpy as np

from knn_native._types import Array, Booleans, Floats, Integers

MIN_PROBABILITY = float(np.finfo(np.float64).eps)  # as in scikit-learn, so that the log loss is finite


class ProbabilityScores(NamedTuple):
    """Each score is a value and its standard error."""

    auc: tuple[float, float]
    log_loss: tuple[float, float]
    baseline_log_loss: tuple[float, float]  # of the classes' frequencies in the training rows
    zero_count: int  # the rows whose actual class has probability 0


def compute_standard_error(terms: Floats) -> float:
    return float(terms.std(ddof=1)) / math.sqrt(len(terms)) if len(terms) > 1 else math.nan


def _compute_fractions_below(values: Floats, other_values: Floats) -> Floats:
    """Return, for each of `values`, the fraction of `other_values` that are lower. A tie counts as half."""
    sorted_values = np.sort(other_values)
    doubled_counts = sorted_values.searchsorted(values, "left") + sorted_values.searchsorted(values, "right")
    return np.asarray(doubled_counts / (2 * len(sorted_values)))


def _compute_binary_auc(is_positive: Booleans, probabilities: Floats) -> tuple[float, Floats]:
    """Return the AUC, and each row's influence on it, from which DeLong's method estimates the standard error."""
    positives = probabilities[is_positive]
    negatives = probabilities[~is_positive]
    positive_terms = _compute_fractions_below(positives, negatives)
    negative_terms = 1 - _compute_fractions_below(negatives, positives)
    auc = float(positive_terms.mean())
    influences = np.empty(len(probabilities))
    influences[is_positive] = (positive_terms - auc) / is_positive.mean()
    influences[~is_positive] = (negative_terms - auc) / (1 - is_positive.mean())
    return auc, influences


def compute_auc(codes: Integers, probabilities: Floats) -> tuple[float, float]:
    """Return the mean one-vs-rest AUC of the classes in `codes`, and its standard error; or NaN if there is one class.

    A code beyond the last column is a class that training did not have, whose probability is always 0.
    """
    present_codes = np.unique(codes).tolist()
    class_count = probabilities.shape[1]
    if len(present_codes) < 2:
        return math.nan, math.nan
    if class_count == 2 and present_codes == [0, 1]:
        present_codes = [1]
    total_auc = 0.0
    total_influences = np.zeros(len(codes))
    for code in present_codes:
        column = probabilities[:, code] if code < class_count else np.zeros(len(codes))
        auc, influences = _compute_binary_auc(codes == code, column)
        total_auc += auc
        total_influences += influences
    return total_auc / len(present_codes), compute_standard_error(total_influences) / len(present_codes)


def _compute_log_loss(actual_probabilities: Floats) -> tuple[float, float]:
    losses = 0.0 - np.log(np.maximum(actual_probabilities, MIN_PROBABILITY))
    return float(losses.mean()), compute_standard_error(losses)


def score_probabilities(actual: Array, probabilities: Floats, class_counts: dict[object, int]) -> ProbabilityScores:
    """`class_counts` has each class's number of training rows, in the order of the columns of `probabilities`."""
    class_count = len(class_counts)
    codes_by_label = {label: code for code, label in enumerate(class_counts)}
    codes = np.array([codes_by_label.setdefault(label, len(codes_by_label)) for label in actual.tolist()], np.int64)
    is_known = codes < class_count
    known_codes = np.where(is_known, codes, 0)
    actual_probabilities = probabilities[np.arange(len(codes)), known_codes] * is_known
    frequencies = np.array(list(class_counts.values())) / sum(class_counts.values())
    return ProbabilityScores(
        auc=compute_auc(codes, probabilities),
        log_loss=_compute_log_loss(actual_probabilities),
        baseline_log_loss=_compute_log_loss(frequencies[known_codes] * is_known),
        zero_count=int(np.count_nonzero(actual_probabilities == 0)),
    )
