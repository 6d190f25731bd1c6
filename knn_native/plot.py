"""Plots of a fitted model. Each function draws on `ax`, or on a new figure, and returns the axes."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from knn_native._metrics.scaling import MAX_EXPANDED_WEIGHTS
from knn_native._utils.text import format_plot_label
from knn_native._validation.feature_names import MISSING_NAMES_MESSAGE

try:
    import matplotlib
    from matplotlib.colors import ListedColormap
    from matplotlib.lines import Line2D
    from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
    from sklearn.metrics import ConfusionMatrixDisplay
except ImportError as error:
    raise ImportError(f'knn_native.plot needs {error.name}: in the source directory, pip install ".[plot]"') from error

__all__ = ["confusion_matrix", "decision_boundary", "feature_weights", "k_curve", "predicted_vs_actual"]

MAX_CLASSES = 100
MAX_POINTS = 5000
MAX_BARS = 25
_GRID_SIZE = 300


def _format_ticks(*axes: Any) -> None:
    """Use round tick values with thousands separators, instead of an exponent or an offset."""
    for axis in axes:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value + 0.0:,.12g}"))


def _get_feature_names(model: Any, feature_count: int) -> list[Any]:
    return list(getattr(model, "feature_names_in_", [f"feature {index}" for index in range(feature_count)]))


def _sample_indices(row_count: int) -> Any:
    """Return at most `MAX_POINTS` row indices, in a reproducible random order."""
    return np.random.default_rng(0).permutation(row_count)[:MAX_POINTS]


def _get_or_create_axes(ax: Any) -> Any:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    return ax


def _collect_classes(model: Any, y: Any) -> Any:
    """Return the sorted union of `model.classes_` and the labels in `y`."""
    if not hasattr(model, "predict_proba"):
        raise TypeError("model must be a classifier; for a regressor, use predicted_vs_actual")
    classes = np.union1d(model.classes_, y)
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"there are {len(classes):,} classes, and a plot can show at most {MAX_CLASSES}")
    return classes


def _flatten_single_output(values: Any) -> Any:
    array = np.asarray(values)
    if array.size != len(array):
        raise ValueError(f"y and the predictions must have one output, got the shape {array.shape}")
    return array.ravel()


def confusion_matrix(model: Any, X: Any, y: Any, *, ax: Any = None) -> Any:
    """Draw a heat map of the actual classes against the predicted ones.

    Parameters
    ----------
    model : fitted classifier
    X, y : array-likes
        Rows and their true labels, preferably held out from training.
    ax : Matplotlib axes or None
        By default, those of a new figure.

    Returns
    -------
    ax : Matplotlib axes

    Examples
    --------
    >>> from knn_native import KNeighborsClassifier, plot
    >>> X, y = [[0, 1], [1, 0], [2, 2], [3, 1]], ["cat", "cat", "dog", "dog"]
    >>> plot.confusion_matrix(KNeighborsClassifier(1).fit(X, y), X, y).figure.savefig("confusion.png")
    """
    actual = _flatten_single_output(y)
    predicted = _flatten_single_output(model.predict(X))
    classes = _collect_classes(model, actual)
    counts = np.zeros((len(classes), len(classes)), np.int64)
    np.add.at(counts, (classes.searchsorted(actual), classes.searchsorted(predicted)), 1)
    names = [format_plot_label(name) for name in classes]
    display = ConfusionMatrixDisplay(counts, display_labels=names)
    ax = display.plot(
        ax=_get_or_create_axes(ax),
        cmap="Blues",
        values_format="d",
        include_values=len(classes) <= 30,
        colorbar=len(classes) > 30,
    ).ax_
    max_length = max(map(len, names))
    if max_length > 2 and len(names) * max_length > 36:
        ax.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
    ax.set(xlabel="Predicted", ylabel="Actual")
    return ax


def decision_boundary(
    model: Any, X: Any, y: Any, *, features: Sequence[int | str] | None = None, ax: Any = None
) -> Any:
    """Draw a classifier's regions or a regressor's surface over two features, in their own units.

    Parameters
    ----------
    model : fitted regressor or classifier
    X, y : array-likes
        The rows to draw on top, and their targets or labels.
    features : two column names or numbers, or None
        Which features to show, if the model has more than two. The others stay at their medians in X.
    ax : Matplotlib axes or None
        By default, those of a new figure.

    Returns
    -------
    ax : Matplotlib axes

    Examples
    --------
    >>> from knn_native import KNeighborsClassifier, plot
    >>> X, y = [[0, 1], [1, 0], [2, 2], [3, 1]], ["cat", "cat", "dog", "dog"]
    >>> plot.decision_boundary(KNeighborsClassifier(1).fit(X, y), X, y).figure.savefig("regions.png")
    """
    _flatten_single_output(model.predict(X[:1]))  # checks the columns
    rows = np.asarray(X, dtype=np.float64)
    actual = _flatten_single_output(y)
    names = _get_feature_names(model, rows.shape[1])
    feature_indices: list[Any] = [
        names.index(feature) if feature in names else feature for feature in (names if features is None else features)
    ]
    if len(feature_indices) != 2 or len(set(feature_indices) & set(range(len(names)))) != 2:
        raise ValueError(f"features must be two of the model's columns, by name or number: {names}")
    points = rows[:, np.array(feature_indices)]
    low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    margin = np.where(high > low, (high - low) / 25, 0.5)
    x_grid, y_grid = np.linspace(low - margin, high + margin, _GRID_SIZE).T
    grid_rows = np.tile(np.nanmedian(rows, axis=0), (_GRID_SIZE, 1))
    grid_rows[:, feature_indices[0]] = x_grid
    surface = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", MISSING_NAMES_MESSAGE)  # the grid has the columns of X, in order
        for y_value in y_grid:
            grid_rows[:, feature_indices[1]] = y_value
            surface.append(model.predict(grid_rows).ravel())

    ax = _get_or_create_axes(ax)
    shown_indices = _sample_indices(len(rows))
    size = float(np.clip(12_000 / len(shown_indices), 4, 30))
    marker_style = {"s": size, "edgecolors": "black", "linewidths": size / 60}
    if hasattr(model, "predict_proba"):
        classes = _collect_classes(model, actual)
        if len(classes) <= 10:
            colors = matplotlib.colormaps["tab10"](np.arange(len(classes)))
        else:
            colors = matplotlib.colormaps["turbo"](np.linspace(0, 1, len(classes)))
        background_colormap = ListedColormap(0.35 * colors + 0.65)
        ax.pcolormesh(
            x_grid, y_grid, classes.searchsorted(surface), cmap=background_colormap, vmin=-0.5, vmax=len(classes) - 0.5
        )
        ax.scatter(*points[shown_indices].T, c=colors[classes.searchsorted(actual[shown_indices])], **marker_style)
        handles = [Line2D([], [], marker="o", linestyle="", color=color) for color in colors]
        legend = ax.legend(
            handles, [""] * len(handles), loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(handles) // 18
        )
        for text, name in zip(legend.get_texts(), classes, strict=True):
            text.set_text(
                format_plot_label(name)
            )  # before Matplotlib 3.10, `legend` drops a label that starts with "_"
    else:
        mesh = ax.pcolormesh(
            x_grid, y_grid, surface, vmin=min(np.min(surface), actual.min()), vmax=max(np.max(surface), actual.max())
        )
        ax.scatter(*points[shown_indices].T, c=actual[shown_indices], norm=mesh.norm, **marker_style)
        _format_ticks(ax.figure.colorbar(mesh, ax=ax, label="Prediction (surface) and target (points)").ax.yaxis)
    _format_ticks(ax.xaxis, ax.yaxis)
    ax.set(
        xlabel=format_plot_label(names[feature_indices[0]], 50), ylabel=format_plot_label(names[feature_indices[1]], 50)
    )
    return ax


def feature_weights(model: Any, *, ax: Any = None) -> Any:
    """Draw a bar chart of the largest feature weights.

    Parameters
    ----------
    model : fitted estimator
    ax : Matplotlib axes or None
        By default, those of a new figure.

    Returns
    -------
    ax : Matplotlib axes

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor, plot
    >>> X, y = [[0, 1], [1, 0], [2, 2], [3, 1]], [10, 20, 30, 40]
    >>> model = KNeighborsRegressor(1, feature_weights=[1, 0.5]).fit(X, y)
    >>> plot.feature_weights(model).figure.savefig("weights.png")
    """
    weights = model.feature_weights_
    if len(weights) > MAX_EXPANDED_WEIGHTS:
        raise ValueError(
            f"model has {len(weights):,} features, and the limit for this plot is {MAX_EXPANDED_WEIGHTS:,}"
        )
    names = _get_feature_names(model, len(weights))
    ax = _get_or_create_axes(ax)
    shown_indices = np.argsort(-weights, kind="stable")[:MAX_BARS]
    ax.bar_label(ax.barh(range(len(shown_indices)), weights[shown_indices]), fmt="%.2f", padding=3)
    ax.set_yticks(range(len(shown_indices)), [format_plot_label(names[index], 32, 1) for index in shown_indices])
    extent = f" (the first {MAX_BARS} of {len(weights):,})" if len(weights) > MAX_BARS else ""
    ax.set(
        xlabel=f"Weight in the distance{extent}", xlim=(0, 1.12 * weights.max()), ylim=(len(shown_indices) - 0.4, -0.6)
    )
    return ax


def k_curve(model: Any, *, name: str = "the target", ax: Any = None) -> Any:
    """Draw the leave-one-out error against k: an RMSE, or for a classifier the error rate.

    Parameters
    ----------
    model : regressor or classifier that was fitted with n_neighbors="auto"
    name : str
        The target's name in the axis label.
    ax : Matplotlib axes or None
        By default, those of a new figure.

    Returns
    -------
    ax : Matplotlib axes

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor, plot
    >>> X, y = [[0, 1], [1, 0], [2, 2], [3, 1]], [10, 20, 30, 40]
    >>> plot.k_curve(KNeighborsRegressor("auto").fit(X, y), name="price").get_ylabel()
    'Leave-one-out RMSE of price'
    """
    errors = getattr(model, "loo_errors_", None)
    if not errors:
        raise ValueError("k_curve needs a model fitted on two or more rows with n_neighbors='auto'")
    ks = list(errors)
    values = np.array(list(errors.values()))
    name = format_plot_label(name, 30, 1)
    if hasattr(model, "predict_proba"):
        values = 100 * values
        metric_label = "error rate, %"
    elif getattr(model, "log_target", False):
        values = 100 * np.expm1(np.sqrt(values))
        metric_label = f"typical error, % of {name}"
    else:
        values = np.sqrt(values)
        metric_label = f"RMSE of {name}"
    ax = _get_or_create_axes(ax)
    best_index = ks.index(model.n_neighbors_) if model.n_neighbors_ in ks else int(values.argmin())
    ax.plot(ks, values, marker=".")
    ax.plot(ks[best_index], values[best_index], "o", markersize=9, label=f"chosen: k = {ks[best_index]}")
    ax.set(xlabel="k", ylabel=f"Leave-one-out {metric_label}")
    if len(set(np.diff(ks))) > 1:
        ax.set_xscale("log")
        ax.set_xticks(ks, list(map(str, ks)))
        ax.xaxis.set_minor_locator(NullLocator())
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    _format_ticks(ax.yaxis)
    ax.legend()
    return ax


def predicted_vs_actual(model: Any, X: Any, y: Any, *, name: str = "value", ax: Any = None) -> Any:
    """Draw a regressor's predictions against the true targets. A perfect model's points lie on the diagonal.

    Parameters
    ----------
    model : fitted regressor
    X, y : array-likes
        Rows and their true targets, preferably held out from training.
    name : str
        The target's name in the axis labels.
    ax : Matplotlib axes or None
        By default, those of a new figure.

    Returns
    -------
    ax : Matplotlib axes

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor, plot
    >>> X, y = [[0, 1], [1, 0], [2, 2], [3, 1]], [10, 20, 30, 40]
    >>> plot.predicted_vs_actual(KNeighborsRegressor(2).fit(X, y), X, y, name="price").get_xlabel()
    'Predicted price'
    """
    if hasattr(model, "predict_proba"):
        raise TypeError("model must be a regressor; for a classifier, use confusion_matrix")
    points = np.column_stack([_flatten_single_output(model.predict(X)), _flatten_single_output(y)]).astype(np.float64)
    ax = _get_or_create_axes(ax)
    points = points[np.sort(_sample_indices(len(points)))]
    limits = [np.nanmin(points), np.nanmax(points)]
    name = format_plot_label(name, 40, 1)
    ax.plot(limits, limits, "--", color="black", linewidth=1)
    ax.scatter(*points.T, s=float(np.clip(8000 / len(points), 6, 25)), alpha=0.5, linewidths=0)
    ax.set(xlabel=f"Predicted {name}", ylabel=f"Actual {name}", aspect="equal")
    _format_ticks(ax.xaxis, ax.yaxis)
    return ax
