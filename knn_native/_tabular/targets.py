"""Reads a tabular model's y. A target cannot be missing, so a missing-value marker among the targets is an error."""

import numpy as np

from knn_native._aggregate.targets import Targets
from knn_native._columns.column import CellError, Column
from knn_native._columns.converter import Converter
from knn_native._columns.inference import infer_column
from knn_native._columns.missing import MissingMarkers, find_sentinels
from knn_native._types import Array, ArrayLike, Floats
from knn_native._validation.targets import as_targets, read_targets


def read_numeric_targets(
    y: ArrayLike, row_count: int, owner: str, markers: MissingMarkers, stored_targets: Targets | None = None
) -> Floats:
    """Return `y` as floats, parsing text like a feature. `stored_targets` are those of an already fitted model."""
    if type(y) is Column:  # its missing values are already removed
        return read_targets(y.values, row_count, owner)
    array = as_targets(y, row_count, owner)
    if array.dtype.kind in "OUT" and array.ndim == 1 and any(isinstance(value, str) for value in array.tolist()):
        try:
            column = infer_column(array, "y", Converter(markers), "number")
        except CellError as error:
            raise ValueError(f"y at row {error.row}: {error.value!r} {error.problem}") from None
        array = column.to_floats() if column.has_numbers else array
    targets = read_targets(array, row_count, owner)
    sentinels = find_sentinels(targets.ravel()) if markers.detects_sentinels else ()
    marker_values = [*sentinels, *_find_outlying_markers(targets, markers, stored_targets)]
    if marker_values:
        raise ValueError(
            f"y has the value {marker_values[0]:g}, an outlier that marks a missing target. Drop those rows; "
            "or if it is data, pass missing_values=[]"
        )
    return targets


def _find_outlying_markers(targets: Floats, markers: MissingMarkers, stored_targets: Targets | None) -> list[float]:
    """Return the markers outside the range of the other targets. A marker inside it, such as 0, is for features."""
    if not markers.numbers:
        return []
    is_marker = np.isin(targets, markers.numbers)
    other_targets = np.append(targets[~is_marker], stored_targets.summarize().values if stored_targets else [])
    if not len(other_targets):
        return []
    margin = np.ptp(other_targets) / 10
    values = np.unique(targets[is_marker])
    return list(values[(values < other_targets.min() - margin) | (values > other_targets.max() + margin)])


def check_labels(labels: Array, markers: MissingMarkers) -> None:
    if not markers.words or labels.dtype.kind not in "OUT":
        return
    for label in dict.fromkeys(labels.tolist()):
        if isinstance(label, str) and label.strip().lower() in markers.words:
            raise ValueError(f"y has the label {label!r}, which missing_values lists. Drop those rows")
