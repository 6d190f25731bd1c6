"""The `outlier_label` of a radius classifier: its prediction for a query that has no neighbours."""

import numpy as np

from knn_native._aggregate.vote import ClassLabels
from knn_native._search.request import Results
from knn_native._types import Array, ArrayLike, Integers
from knn_native._utils.warnings import warn_caller
from knn_native._validation.labels import (
    as_label_array,
    check_same_family,
    convert_labels,
    find_common_dtype,
    find_label_codes,
)


def read_outlier_labels(parameter: ArrayLike, labels: ClassLabels) -> list[Array]:
    """Return an array of one label for each output. "most_frequent" does not count removed rows."""
    if isinstance(parameter, str) and parameter == "most_frequent":
        outputs = zip(labels.classes, labels.compute_totals(), strict=True)
        return [classes[[counts.argmax()]] for classes, counts in outputs]
    outlier_labels = list(parameter) if np.ndim(np.asarray(parameter, object)) else [parameter] * labels.n_outputs
    if len(outlier_labels) != labels.n_outputs:
        raise ValueError(f"outlier_label has {len(outlier_labels)} labels, and y has {labels.n_outputs} output(s)")
    for label, classes in zip(outlier_labels, labels.classes, strict=True):
        if np.ndim(label):
            raise TypeError(f"outlier_label must have one label for each output, not {label!r}")
        check_same_family(classes[0], label, name="outlier_label with y")
    return [as_label_array(label) for label in outlier_labels]


def fill_outliers(
    parameter: ArrayLike,
    labels: ClassLabels,
    are_probabilities: bool,
    outliers: Integers,
    results: Results,
) -> Results:
    """As in scikit-learn, a label that is not a class gives a warning, since `predict_proba` has no column for it."""
    outlier_labels = read_outlier_labels(parameter, labels)
    codes = [find_label_codes(classes, label)[0] for classes, label in zip(labels.classes, outlier_labels, strict=True)]
    if min(codes) < 0:
        label = outlier_labels[codes.index(-1)][0]
        message = f"Outlier label {label} is not in training classes, so {len(outliers):,} queries get no class"
        warn_caller(f"{message} from classes_, and probabilities that are all 0.")
    if are_probabilities:
        for probabilities, code in zip(results, codes, strict=True):
            probabilities[outliers] = np.arange(probabilities.shape[1]) == code
        return results
    dtype = find_common_dtype([*labels.classes, *outlier_labels])
    predictions = convert_labels(results[0], dtype)
    predictions[outliers] = np.concatenate([convert_labels(label, dtype) for label in outlier_labels])
    return (predictions,)
