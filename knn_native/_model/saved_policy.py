"""A `RefitPolicy` as plain values and arrays. docs/format.md defines the keys."""

from collections.abc import Mapping
from typing import Any

from knn_native._aggregate.targets import Targets
from knn_native._model.column_summary import ColumnSummary
from knn_native._model.drift import count_summarized_targets
from knn_native._model.refit import Drift, RefitPolicy
from knn_native._model.saved_fields import check_drift, check_write_counts


def serialize_policy(policy: RefitPolicy) -> dict[str, object]:
    return {
        "rows": policy.row_count,
        "scale": policy.scale,
        "feature_weights": policy.learns_feature_weights,
        "n_neighbors": policy.learns_k,
        "removed_rows": policy.removed_count,
        "recent_refits": policy.recent_refit_count,
        "erasures": policy.erasure_count,
        "drift": policy.drift and _serialize_drift(policy.drift),
    }


def _serialize_drift(drift: Drift) -> dict[str, object]:
    return {
        "low": drift.summary.low,
        "high": drift.summary.high,
        "mean": drift.summary.mean,
        "deviation": drift.summary.deviation,
        "accepts_missing": drift.summary.accepts_missing,
        "features": drift.feature_count,
        "novel_rows": drift.novel_counts,
        "excess_squares": drift.excess_squares,
        "other_novel_rows": drift.other_novel_count,
    }


def deserialize_policy(saved: Mapping[str, Any], input_shape: tuple[int, ...], targets: Targets | None) -> RefitPolicy:
    """`saved` has passed `check_learned_parameters`. `input_shape` is that of the saved rows or cells."""
    active_count, column_count = input_shape
    policy = RefitPolicy(saved["rows"], saved["scale"], saved["feature_weights"], saved["n_neighbors"])
    if "removed_rows" not in saved:  # versions up to 0.2.0 did not count writes
        return policy._replace(removed_count=max(0, policy.row_count - active_count))
    check_write_counts(saved, active_count)
    policy = policy._replace(
        removed_count=saved["removed_rows"], recent_refit_count=saved["recent_refits"], erasure_count=saved["erasures"]
    )
    drift = saved["drift"]
    if drift is None:
        return policy
    check_drift(drift, column_count, count_summarized_targets(policy, targets))
    summary = ColumnSummary(drift["low"], drift["high"], drift["mean"], drift["deviation"], drift["accepts_missing"])
    return policy._replace(
        drift=Drift(summary, drift["features"], drift["novel_rows"], drift["excess_squares"], drift["other_novel_rows"])
    )
