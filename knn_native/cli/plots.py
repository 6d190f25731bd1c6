"""Writes the plots of `evaluate --plots`."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from knn_native import plot
from knn_native._columns.column import Column
from knn_native._io.files import open_for_replacement
from knn_native._types import Array
from knn_native._utils.text import format_plot_label
from knn_native._validation.feature_names import MISSING_NAMES_MESSAGE
from knn_native.cli.models import Model
from knn_native.cli.notices import add_notice, format_list
from knn_native.cli.scores import Fold, concatenate_folds

DOTS_PER_INCH = 200
DEFAULT_FIGURE_SIZE = (7.0, 5.0)


def write_plots(
    output_directory: Path,
    model: Model,
    target_name: str,
    score_summary: str,
    folds: list[Fold],
    datasets: dict[str, tuple[dict[str, Column], Array]],
    has_learned_weights: bool,
) -> None:
    """Write the PNG files. `datasets` maps "train", and optionally "test", to feature columns and targets."""
    output_directory.mkdir(parents=True, exist_ok=True)
    file_names = []

    def write_plot(name: str, title: str, draw: Callable[..., Any], size: tuple[float, float]) -> None:
        figure = Figure(size, DOTS_PER_INCH, layout="constrained")
        axes = draw(ax=figure.subplots())
        axes.set_title(f"{format_plot_label(target_name, 40, 1)}: {title}")
        with open_for_replacement(output_directory / f"{name}.png") as file:
            figure.savefig(file, format="png")
        file_names.append(f"{name}.png")

    actual, predicted, _ = concatenate_folds(folds)
    class_count = len({*model.classes_.tolist(), *actual.tolist()}) if hasattr(model, "classes_") else 0
    test_title = f"test rows\n{score_summary}"
    # With --cv the scored predictions come from several models, so `model` cannot reproduce them.
    predictor = SimpleNamespace(predict=lambda _: predicted)
    if not class_count:
        draw_scatter = partial(plot.predicted_vs_actual, predictor, X=None, y=actual, name=target_name)
        write_plot("predicted_vs_actual", test_title, draw_scatter, (6.0, 6.0))
    elif class_count <= plot.MAX_CLASSES:
        predictor.predict_proba = None  # `plot` detects a classifier by this attribute
        predictor.classes_ = np.unique(predicted)
        height = min(16.0, 5 + 0.3 * class_count)
        draw_matrix = partial(plot.confusion_matrix, predictor, X=None, y=actual)
        write_plot("confusion_matrix", test_title, draw_matrix, (height + 1.5, height))
    if getattr(model, "loo_errors_", None):
        draw_curve = partial(plot.k_curve, model, name=target_name)
        write_plot("k_curve", "error on the training rows, by k", draw_curve, DEFAULT_FIGURE_SIZE)
    if has_learned_weights:
        height = 2 + 0.25 * min(plot.MAX_BARS, model.n_features_in_)
        write_plot("feature_weights", "feature weights", partial(plot.feature_weights, model), (7.0, height))
    for split_name, (columns, y) in datasets.items():
        is_numeric = all(column.kind in ("number", "integer") for column in columns.values())
        if is_numeric and len(columns) == 2 and class_count <= plot.MAX_CLASSES:
            X = np.column_stack([column.to_floats() for column in columns.values()])
            title = test_title if split_name == "test" else "training rows"
            draw_regions = partial(plot.decision_boundary, model, X, y)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", MISSING_NAMES_MESSAGE)  # X has the training columns, in order
                write_plot(f"regions_{split_name}", title, draw_regions, DEFAULT_FIGURE_SIZE)
    add_notice(f"Wrote to {output_directory}: {format_list(file_names) or 'nothing, as there are too many classes'}.")
