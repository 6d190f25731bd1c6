"""Decides whether a model stores its training rows sparse or dense. The results are identical."""

import numpy as np

from knn_native._metrics.space import Space
from knn_native._sparse import Rows, SparseRows, as_dense
from knn_native._types import Scale
from knn_native._validation.limits import MAX_DENSIFIED_VALUES, MAX_FEATURES

MAX_DENSE_SPARSITY = 8  # the dense engines are faster if at least 1 value in this many is non-zero


def is_mostly_zero(rows: Rows) -> bool:
    stored_count = len(rows.values) if isinstance(rows, SparseRows) else int(np.count_nonzero(rows))
    return stored_count * MAX_DENSE_SPARSITY < len(rows) * rows.shape[1] or rows.shape[1] > MAX_FEATURES


def _find_dense_requirement(space: Space, scale: Scale | None) -> str | None:
    """Return the parameter setting that requires dense rows, formatted for an error message, or None."""
    if scale:
        return f"scale={scale!r}"
    return None if space.takes_sparse else f"metric={space.metric.name!r}"


def _densify_within_limit(rows: SparseRows, requirement: str, scale: Scale | None) -> Rows:
    value_count = len(rows) * rows.n_features
    if is_mostly_zero(rows) and (value_count > MAX_DENSIFIED_VALUES or rows.n_features > MAX_FEATURES):
        gigabytes = value_count * 8e-9
        remedy = (
            "scale the columns with MaxAbsScaler, which keeps zeros" if scale else "use a sparse metric, such as cosine"
        )
        raise ValueError(
            f"{requirement} needs dense rows, and this sparse X would take {gigabytes:,.1f} GB "
            f"when densified. Pass X.toarray() if that is acceptable, or {remedy}"
        )
    return as_dense(rows)


def choose_row_storage(rows: Rows, space: Space, scale: Scale | None) -> Rows:
    """Keep sparse rows sparse if that saves memory and `space` preserves zeros. Otherwise densify them, or raise."""
    if not isinstance(rows, SparseRows) or space.is_precomputed:
        return rows
    if requirement := _find_dense_requirement(space, scale):
        return _densify_within_limit(rows, requirement, scale)
    return rows if is_mostly_zero(rows) or space.metric.function else as_dense(rows)


def conform_appended_rows(rows: Rows, space: Space, scale: Scale | None) -> Rows:
    """Prepare `rows` for a dense index. If it cannot become sparse, densify them within the limit of `fit`."""
    if not isinstance(rows, SparseRows) or space.is_precomputed:
        return rows
    requirement = _find_dense_requirement(space, scale)
    if requirement is None and space.metric.function:
        requirement = "a callable metric that was fitted on a dense X"
    return _densify_within_limit(rows, requirement, scale) if requirement else rows
