"""The weighted median of the neighbours' targets."""

import numpy as np

from knn_native._types import Floats


def compute_weighted_median(weights: Floats | None, targets: Floats) -> Floats:
    """Return the target at half the total weight, or the midpoint of two targets that split the weight equally."""
    if weights is None:
        sorted_targets = np.sort(targets, axis=1)
        k = targets.shape[1]
        return (sorted_targets[:, (k - 1) // 2] + sorted_targets[:, k // 2]) / 2
    order = targets.argsort(axis=1, kind="stable")
    sorted_targets = np.take_along_axis(targets, order, 1)
    sorted_weights = np.take_along_axis(weights if targets.ndim == 2 else weights[:, :, None], order, 1)
    cumulative_weights = sorted_weights.cumsum(axis=1)
    total = cumulative_weights[:, -1:]
    doubled = 2 * cumulative_weights
    lower = (doubled >= total).argmax(axis=1, keepdims=True)
    upper = (doubled > total).argmax(axis=1, keepdims=True)
    return (np.take_along_axis(sorted_targets, lower, 1) + np.take_along_axis(sorted_targets, upper, 1))[:, 0] / 2
