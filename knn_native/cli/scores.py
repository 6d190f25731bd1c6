"""Computes and reports test scores with their uncertainty."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from knn_native._types import Array
from knn_native._utils.text import format_count
from knn_native.cli.notices import add_notice
from knn_native.cli.probability_scores import MIN_PROBABILITY, ProbabilityScores, compute_standard_error
from knn_native.cli.terminal import print_table

MAX_SHOWN_CLASSES = 30
MAX_CLASSES = 5000
Metric = Callable[[Array, Array], tuple[float, float]]  # (actual, predicted) -> (value, standard error)


class Fold(NamedTuple):
    """The targets and predictions of one test set."""

    actual: Array
    predicted: Array
    baseline: Array  # the predictions of a linear fit, or the most frequent class


class Score(NamedTuple):
    value: float
    uncertainty: float  # the standard deviation over folds, or the standard error on a single test set
    fold_values: list[float]

    def to_text(self, as_percentage: bool = False) -> str:
        """Round to the first significant digit of the uncertainty, or to the second if the first is 1."""
        if math.isnan(self.value):
            return ""
        factor = 100 if as_percentage else 1
        suffix = "%" if as_percentage else ""
        value = factor * self.value
        uncertainty = factor * self.uncertainty
        if not uncertainty > 1e-12 * abs(value):
            return f"{value:,.0f}{suffix}" if abs(value) >= 1000 else f"{value:.3g}{suffix}"
        decimals = -math.floor(math.log10(uncertainty / 2))
        format_spec = f",.{max(0, decimals)}f" if -12 < decimals < 9 else ".3g"
        rounded_value = round(value, decimals) + 0.0  # adding 0.0 converts -0.0 to 0.0
        return f"{rounded_value:{format_spec}}{suffix} ± {round(uncertainty, decimals):{format_spec}}"


def compute_rmse(actual: Array, predicted: Array) -> tuple[float, float]:
    scale = float(np.abs(predicted - actual).max()) or 1.0  # prevents overflow in the squares
    squared_errors = np.square((predicted - actual) / scale)
    scaled_rmse = math.sqrt(squared_errors.mean())
    return scale * scaled_rmse, scale * compute_standard_error(squared_errors) / (2 * scaled_rmse or 1)


def compute_mae(actual: Array, predicted: Array) -> tuple[float, float]:
    absolute_errors = np.abs(predicted - actual)
    return float(absolute_errors.mean()), compute_standard_error(absolute_errors)


def compute_r2(actual: Array, predicted: Array) -> tuple[float, float]:
    """Return R² and its standard error. As in scikit-learn, a constant target scores 1 if matched, and otherwise 0."""
    if len(actual) < 2:
        return math.nan, math.nan
    scale = float(np.ptp(actual))
    if not scale:
        return float((predicted == actual).all()), math.nan
    squared_errors = np.square((predicted - actual) / scale)
    squared_deviations = np.square((actual - actual.mean()) / scale)
    variance = float(squared_deviations.mean())
    unexplained_fraction = float(squared_errors.mean() / variance)
    standard_error = compute_standard_error(squared_errors - unexplained_fraction * squared_deviations) / variance
    return 1 - unexplained_fraction, standard_error


def compute_accuracy(actual: Array, predicted: Array) -> tuple[float, float]:
    """Return the accuracy and its standard error, which add-one smoothing keeps above 0."""
    correct_count = int(np.sum(predicted == actual))
    row_count = len(actual)
    variance = (correct_count + 1) * (row_count - correct_count + 1) / (row_count + 2) ** 3
    return correct_count / row_count, math.sqrt(variance)


def _combine_folds(results: list[tuple[float, float]]) -> Score:
    """`results` has each fold's value and standard error. Folds whose value is undefined are left out of the mean."""
    values = [value for value, _ in results]
    if len(results) == 1:
        return Score(*results[0], values)
    defined_values = [value for value in values if not math.isnan(value)]
    mean = float(np.mean(defined_values)) if defined_values else math.nan
    deviation = float(np.std(defined_values, ddof=1)) if len(defined_values) > 1 else math.nan
    return Score(mean, deviation, values)


def compute_score(metric: Metric, folds: list[Fold], is_baseline: bool = False) -> Score:
    return _combine_folds([metric(fold.actual, fold.baseline if is_baseline else fold.predicted) for fold in folds])


def concatenate_folds(folds: list[Fold]) -> Fold:
    return Fold(*map(np.concatenate, zip(*folds, strict=True)))


def _to_json_number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _serialize_scores(scores: dict[str, Score]) -> dict[str, Any]:
    """Return the entries of `scores` for --json."""
    entries: dict[str, Any] = {name: _to_json_number(score.value) for name, score in scores.items()}
    for name, score in scores.items():
        if len(score.fold_values) > 1:
            entries[f"{name}_std"] = _to_json_number(score.uncertainty)
            entries[f"{name}_folds"] = list(map(_to_json_number, score.fold_values))
        else:
            entries[f"{name}_se"] = _to_json_number(score.uncertainty)
    return entries


def _print_uncertainty_legend(name: str, score: Score, format_spec: str) -> None:
    if len(score.fold_values) == 1:
        print("\n± is one standard error on these test rows. --cv shows how scores vary by split.")
    elif not math.isnan(score.value):
        minimum = format(np.nanmin(score.fold_values), format_spec)
        maximum = format(np.nanmax(score.fold_values), format_spec)
        print(f"\n± is the standard deviation over the folds. {name} ranges from {minimum} to {maximum}.")


def report_regression(folds: list[Fold], prints_tables: bool) -> tuple[dict[str, Any], str]:
    """Return the entries for --json, and a summary for plot titles."""
    metrics = {"rmse": compute_rmse, "mae": compute_mae, "r2": compute_r2}
    knn_scores = {name: compute_score(metric, folds) for name, metric in metrics.items()}
    linear_scores = {name: compute_score(metric, folds, is_baseline=True) for name, metric in metrics.items()}
    if prints_tables:
        knn_row = ["kNN", *map(Score.to_text, knn_scores.values())]
        linear_row = ["Linear fit", *map(Score.to_text, linear_scores.values())]
        print_table(["", "RMSE", "MAE", "R²"], [knn_row, linear_row])
        _print_uncertainty_legend("R²", knn_scores["r2"], ".2f")
    summary = f"RMSE {knn_scores['rmse'].to_text()}"
    if r2_text := knn_scores["r2"].to_text():
        summary += f", R² {r2_text}"
    return _serialize_scores(knn_scores | {"linear_rmse": linear_scores["rmse"]}), summary


def _report_degenerate_probabilities(fold_scores: list[ProbabilityScores]) -> None:
    if undefined_count := sum(math.isnan(scores.auc[0]) for scores in fold_scores):
        add_notice(f"AUC leaves out {format_count(undefined_count, 'test set')} with only one class.")
    if zero_count := sum(scores.zero_count for scores in fold_scores):
        add_notice(
            f"The actual class has probability 0 in {format_count(zero_count, 'test row')}. Log loss counts that "
            f"as {MIN_PROBABILITY:.0e}, as scikit-learn does."
        )


def report_classification(
    folds: list[Fold], probability_scores: list[ProbabilityScores], training_classes: Array, prints_tables: bool
) -> tuple[dict[str, Any], str]:
    """Return the entries for --json, and a summary for plot titles."""
    actual, predicted, baseline = concatenate_folds(folds)
    classes = sorted({*training_classes.tolist(), *actual.tolist()})
    confusion = _compute_confusion_matrix(actual, predicted, classes)
    precision = _divide_diagonal(confusion, axis=0)
    recall = _divide_diagonal(confusion, axis=1)
    accuracy = compute_score(compute_accuracy, folds)
    accuracy_text = accuracy.to_text(as_percentage=True)
    auc = _combine_folds([scores.auc for scores in probability_scores])
    log_loss = _combine_folds([scores.log_loss for scores in probability_scores])
    _report_degenerate_probabilities(probability_scores)
    if prints_tables:
        baseline_title = f"Always {baseline[0]}" if (baseline == baseline[0]).all() else "The most frequent class"
        baseline_text = compute_score(compute_accuracy, folds, is_baseline=True).to_text(as_percentage=True)
        baseline_log_loss = _combine_folds([scores.baseline_log_loss for scores in probability_scores])
        rows = [
            ["kNN", accuracy_text, auc.to_text(), log_loss.to_text()],
            [baseline_title, baseline_text, "", ""],
            ["Class frequencies", "", "0.5", baseline_log_loss.to_text()],
        ]
        print_table(["", "Accuracy", "AUC", "Log loss"], rows)
        _print_uncertainty_legend("Accuracy", accuracy, ".0%")
        _print_class_tables(classes, confusion, precision, recall)
    entries = {"classes": classes, "confusion": confusion.tolist(), "precision": precision, "recall": recall}
    score_entries = _serialize_scores({"accuracy": accuracy, "auc": auc, "log_loss": log_loss})
    return score_entries | entries, f"accuracy {accuracy_text}"


def _compute_confusion_matrix(actual: Array, predicted: Array, classes: Sequence[Any]) -> Array:
    class_count = len(classes)
    if class_count > MAX_CLASSES:
        raise ValueError(f"there are {class_count:,} classes, and the confusion matrix is limited to {MAX_CLASSES:,}")
    class_indices = {label: index for index, label in enumerate(classes)}
    rows = np.fromiter(map(class_indices.__getitem__, actual.tolist()), np.int64)
    columns = np.fromiter(map(class_indices.__getitem__, predicted.tolist()), np.int64)
    return np.bincount(rows * class_count + columns, minlength=class_count**2).reshape(class_count, class_count)


def _divide_diagonal(confusion: Array, axis: int) -> list[float | None]:
    """Return each diagonal entry divided by the sum along `axis`, or None where that sum is 0."""
    pairs = zip(confusion.diagonal().tolist(), confusion.sum(axis=axis).tolist(), strict=True)
    return [correct_count / total if total else None for correct_count, total in pairs]


def _print_class_tables(
    classes: Sequence[Any], confusion: Array, precision: list[float | None], recall: list[float | None]
) -> None:
    predicted_counts = confusion.sum(axis=0).tolist()
    actual_counts = confusion.sum(axis=1).tolist()
    rows = [
        [
            label,
            _format_percentage(precision[index], predicted_counts[index]),
            _format_percentage(recall[index], actual_counts[index]),
            f"{actual_counts[index]:,}",
        ]
        for index, label in enumerate(classes)
    ]
    if len(classes) > MAX_SHOWN_CLASSES:
        order = np.argsort([math.inf if value is None else value for value in recall], kind="stable")
        rows = [rows[index] for index in order[:MAX_SHOWN_CLASSES]]
        add_notice(
            f"The {MAX_SHOWN_CLASSES} classes with the lowest recall are shown. --json has all {len(classes):,}."
        )
    print_table(["Class", "Precision", "Recall", "Rows"], rows)
    if len(classes) <= MAX_SHOWN_CLASSES:
        confusion_rows = [[label, *counts] for label, counts in zip(classes, confusion.tolist(), strict=True)]
        print_table(["Actual \\ predicted", *classes], confusion_rows)


def _format_percentage(fraction: float | None, row_count: int) -> str:
    """Format `fraction` as a percentage, without rounding up to 100%."""
    if fraction is None:
        return ""
    decimals = 1 if row_count >= 1000 else 0
    if fraction < 1:
        fraction = min(fraction, 1 - 10 ** (-2 - decimals))
    return f"{fraction:.{decimals}%}"
