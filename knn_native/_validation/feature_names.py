"""scikit-learn's warnings for an X that has column names where the training rows had none, or the reverse."""

import numpy as np

from knn_native._columns import frames
from knn_native._columns.vectors import find_vector_column
from knn_native._types import ArrayLike
from knn_native._utils.warnings import warn_caller

# A model without feature names never warns of these types, so its one-row queries skip the call.
UNNAMED_TYPES = (np.ndarray, list)
MISSING_NAMES_MESSAGE = "X does not have valid feature names"


def _has_column_names(X: ArrayLike) -> bool:
    """The first two cases avoid listing the names, which would slow a one-row query."""
    kind = frames.detect_container(X)
    if kind in ("polars frame", "arrow table"):
        return True
    if kind == "pandas frame" and X.columns.inferred_type == "string":
        return True
    return frames.get_column_names(X) is not None


def _is_vector_table(X: ArrayLike, feature_count: int) -> bool:
    """A stream can be read only once. If it has one column for several features, only vectors are valid in it."""
    if frames.detect_container(X) == "arrow stream":
        return feature_count > 1 and len(frames.get_column_names(X) or ()) == 1
    return find_vector_column(X) is not None


def warn_of_missing_names(estimator_name: str) -> None:
    warn_caller(f"{MISSING_NAMES_MESSAGE}, but {estimator_name} was fitted with feature names")


def warn_of_feature_names(
    X: ArrayLike, fitted_names: frames.Names | None, feature_count: int, estimator_name: str
) -> None:
    """Warn if only one of X and the training rows has names, since the columns are then matched by position."""
    if fitted_names:
        if not _has_column_names(X):
            warn_of_missing_names(estimator_name)
    elif type(X) not in UNNAMED_TYPES and _has_column_names(X) and not _is_vector_table(X, feature_count):
        warn_caller(f"X has feature names, but {estimator_name} was fitted without feature names")
