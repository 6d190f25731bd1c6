"""Converts a classifier's `class_weight` parameter to a weight for each class."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from knn_native._aggregate.vote import ClassLabels
from knn_native._search.removed import RemovedRows
from knn_native._types import Array, ClassWeight, Floats, Integers
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._validation.labels import as_label_array, check_same_family, concatenate_labels, find_label_codes
from knn_native._validation.limits import MAX_WEIGHT, MIN_WEIGHT
from knn_native._validation.parameters import check_choice, check_real


def check_class_weight(class_weight: ClassWeight) -> None:
    """Raise if `class_weight` is invalid for any labels."""
    if class_weight is None or isinstance(class_weight, str):
        check_choice(class_weight, "class_weight, if it is not a dict,", ("balanced", None))
        return
    for mapping in _list_mappings(class_weight):
        if not isinstance(mapping, Mapping):
            raise TypeError(f"class_weight must be 'balanced', a dict, a list of dicts or None, not {class_weight!r}")
        for label, weight in mapping.items():
            name = f"class_weight[{label!r}]"
            if not MIN_WEIGHT <= check_real(weight, name) <= MAX_WEIGHT:
                raise ValueError(f"{name} must be positive, in [{MIN_WEIGHT:g}, {MAX_WEIGHT:g}], not {weight}")


def check_class_weight_outputs(class_weight: ClassWeight, labels: ClassLabels) -> None:
    """Raise unless there is one dict for each output, whose keys have the type of that output's labels."""
    _pair_with_outputs(class_weight, labels)


def check_class_weight_keys(class_weight: ClassWeight, labels: ClassLabels) -> None:
    """As in scikit-learn, raise if a key is not a class while a class has no key, which suggests a misspelt key.

    Only `fit` checks this, because `partial_fit` may add a key's class later, and `remove` may drop it.
    """
    for mapping, classes in _pair_with_outputs(class_weight, labels):
        key_indices = _find_key_indices(mapping, classes)
        used_indices = set(key_indices.tolist())
        unknown_keys = [key for index, key in enumerate(mapping) if index not in used_indices]
        if unknown_keys and -1 in used_indices:
            raise ValueError(
                f"The classes, {classes[key_indices < 0].tolist()}, are not in class_weight, "
                f"and its keys {unknown_keys} are not in y"
            )


def read_class_weights(
    class_weight: ClassWeight, labels: ClassLabels, row_weights: AppendBuffer | None, removed: RemovedRows | None
) -> tuple[Floats, ...]:
    """Return each output's weights, in the order of its classes. A class that has no key or no active row gets 1."""
    check_class_weight(class_weight)
    if class_weight is None:
        return tuple(np.ones(len(classes)) for classes in labels.classes)
    if isinstance(class_weight, str):
        return tuple(map(_balance_totals, labels.compute_totals(row_weights, removed)))
    return tuple(_look_up_weights(mapping, classes) for mapping, classes in _pair_with_outputs(class_weight, labels))


def _list_mappings(class_weight: Any) -> Sequence[Any]:
    return class_weight if isinstance(class_weight, list) else [class_weight]


def _pair_with_outputs(class_weight: ClassWeight, labels: ClassLabels) -> list[tuple[Mapping[Any, float], Array]]:
    """Return each output's validated dict and classes, or an empty list if `class_weight` has no dicts."""
    if class_weight is None or isinstance(class_weight, str):
        return []
    mappings = _list_mappings(class_weight)
    if len(mappings) != labels.n_outputs:
        raise ValueError(
            f"class_weight must have one dict for each of the {labels.n_outputs} output(s) of y, not {len(mappings)}"
        )
    pairs = list(zip(mappings, labels.classes, strict=True))
    for mapping, classes in pairs:
        for key in mapping:
            check_same_family(classes[0], key, name="class_weight with y")
    return pairs


def _find_key_indices(mapping: Mapping[Any, float], classes: Array) -> Integers:
    """Return each class's index among the keys of `mapping`, or -1."""
    if not mapping:
        return np.full(len(classes), -1, np.int64)
    keys = concatenate_labels([as_label_array(key) for key in mapping])
    return find_label_codes(keys, classes)


def _look_up_weights(mapping: Mapping[Any, float], classes: Array) -> Floats:
    weights = np.array([*mapping.values(), 1.0], np.float64)  # the index -1 selects the default
    return weights[_find_key_indices(mapping, classes)]


def _balance_totals(totals: Array) -> Floats:
    """Return weights that give every class the same total, and preserve the sum of the totals."""
    has_rows = totals > 0
    weights = np.ones(len(totals))
    weights[has_rows] = math.fsum(totals.tolist()) / (np.count_nonzero(has_rows) * totals[has_rows])
    return weights
