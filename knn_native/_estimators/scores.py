"""The metrics that `score` returns."""

import math

import numpy as np

from knn_native._types import Array, ArrayLike
from knn_native._validation.labels import check_same_family, encode_labels, find_label_codes, read_labels
from knn_native._validation.targets import read_sample_weight, read_targets


def compute_r_squared(y: ArrayLike, predicted: Array, sample_weight: ArrayLike, estimator_name: str) -> float:
    actual = read_targets(y, len(predicted), estimator_name)
    weights = read_sample_weight(sample_weight, len(actual))
    if len(actual) < 2:
        return math.nan
    actual = actual.reshape(len(actual), -1)
    predicted = predicted.reshape(len(actual), -1)
    if actual.shape != predicted.shape:
        raise ValueError(f"y has {actual.shape[1]} columns, and the model predicts {predicted.shape[1]}")
    total_weight = len(actual) if weights is None else weights.sum()

    def compute_mean(values: Array) -> Array:
        return np.asarray(np.add.reduce(values if weights is None else values * weights[:, None]) / total_weight)

    errors = compute_mean(np.square(actual - predicted))
    variances = compute_mean(np.square(actual - compute_mean(actual)))
    # As in scikit-learn, a constant target scores 1 if it is predicted exactly, and otherwise 0.
    pairs = zip(errors.tolist(), variances.tolist(), strict=True)
    return sum(1 - error / variance if variance > 0 else float(error <= 0) for error, variance in pairs) / len(errors)


def compute_accuracy(y: ArrayLike, predicted: Array, sample_weight: ArrayLike, estimator_name: str) -> float:
    class_lists, actual = read_labels(y, len(predicted), estimator_name)
    if actual.size != predicted.size:
        raise ValueError(f"y has the shape {actual.shape}, and the predictions {predicted.shape}")
    actual = actual.reshape(len(actual), -1)
    predicted = predicted.reshape(len(actual), -1)
    is_correct = np.ones(len(actual), bool)
    for classes, codes, predicted_labels in zip(class_lists, actual.T, predicted.T, strict=True):
        check_same_family(classes[0], predicted_labels[0], ValueError)
        predicted_classes, predicted_codes = encode_labels(predicted_labels)
        is_correct &= find_label_codes(classes, predicted_classes)[predicted_codes] == codes
    return float(np.average(is_correct, weights=read_sample_weight(sample_weight, len(is_correct))))
