"""The neighbours and arithmetic of one prediction, formatted as text or HTML."""

import math
import shutil
import textwrap
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from knn_native._explain.cells import NumberFormat, format_number, format_value, truncate_cell
from knn_native._explain.export import make_unique_names, split_outputs, to_json_value
from knn_native._explain.grid import MeanGrid, collapse_weights
from knn_native._types import Array, Floats, Integers
from knn_native._utils.text import escape_text, format_count
from knn_native._validation.labels import as_objects

MAX_SHOWN_FEATURES = 12
MAX_SHOWN_NEIGHBORS = 50
MAX_GRID_NEIGHBORS = 10
MAX_NOTEBOOK_GRID_FEATURES = 30
MAX_SHOWN_PROBABILITIES = 10


def _rank_classes(fractions: dict[Any, float]) -> list[tuple[Any, float]]:
    return sorted(fractions.items(), key=lambda item: item[1], reverse=True)


def _format_classes(ranked: list[tuple[Any, float]]) -> str:
    return ", ".join(f"{format_value(label)} {fraction:z.1%}" for label, fraction in ranked)


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """The neighbours behind one prediction, nearest first, as `explain` returns them.

    Print it, or show it in a notebook, to see the prediction as a worked solution.

    Attributes
    ----------
    indices : ndarray of shape (n_neighbors,)
        The neighbours' positions among the training rows.
    distances, weights : ndarrays of shape (n_neighbors,)
        The weights sum to 1. Some may be negative.
    targets : ndarray of shape (n_neighbors,) or (n_neighbors, n_outputs)
    adjustments : ndarray like `targets`, or None
        What the model adds to each target before the mean is taken, in the target's units.
    column_adjustments : ndarray of shape (n_neighbors, len(feature_names)), or None
        Each column's part of each neighbour's adjustment, so the rows sum to `adjustments`. With `log_target`, they
        are differences of logarithms, and the rows sum to ``log(targets + adjustments) - log(targets)``.
    probabilities : dict or None
        Each class's probability, if the neighbours' vote is pooled with an additive model.
    prediction
        What `predict_one` returns.
    feature_names, query, rows
        The columns that are shown, and the raw values of the query and of each neighbour in them.
    row_labels : list or None
        The neighbours' ids if the model was given any, or else their labels in the training frame's index.

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor
    >>> model = KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [10, 20, 30, 40])
    >>> print(model.explain([0.4]))
    The 2 nearest training rows, by euclidean distance:
    <BLANKLINE>
      row   x0  distance  weight  target
    query  0.4
        0    0       0.4     0.5      10
        1    1       0.6     0.5      20
    <BLANKLINE>
    Prediction: (10 + 20) / 2 = 15
    """

    indices: Integers
    distances: Floats
    weights: Floats  # summing to 1
    targets: Array
    prediction: Any
    feature_names: tuple[str, ...]
    query: list[Any]
    rows: list[list[Any]]  # the neighbours' raw feature values
    row_labels: list[Any] | None  # the neighbours' ids if `fit` got `ids`, or else their frame index labels
    method: str  # a description of the metric
    is_vote: bool
    label_title: str = "index"
    adjustments: Floats | None = None  # added to each target by a linear fit, before the mean is taken
    is_median: bool = False
    is_geometric: bool = False  # the mean is of the logarithms, as with log_target=True
    as_grid: bool = False  # show one column per neighbour instead of one row
    # Older pickles lack the following fields, and so read these class-level defaults.
    column_adjustments: Floats | None = None
    probabilities: dict[Any, float] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes, by name, as values that `json.dumps` accepts.

        Arrays become lists, missing and infinite values become None, and dates become ISO 8601 text.

        Returns
        -------
        attributes : dict

        Examples
        --------
        >>> from knn_native import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [10, 20, 30, 40])
        >>> attributes = model.explain([0.4]).to_dict()
        >>> attributes["targets"], attributes["weights"], attributes["prediction"]
        ([10.0, 20.0], [0.5, 0.5], 15.0)
        """
        names = [field.name for field in fields(self) if field.name != "as_grid"]
        return {name: to_json_value(getattr(self, name)) for name in names}

    def to_frame(self) -> Any:
        """Return a pandas frame with a row for each neighbour, nearest first.

        Returns
        -------
        frame : pandas.DataFrame
            It is indexed by `row_labels`, or else by `indices`. Its columns are the features, `distance`, `weight`
            and `target`, and, if the model adjusts targets, `adjustment`, `adjusted` and `adjustment_<feature>`.
            A feature with one of those names gets the suffix `_feature`. ``frame.attrs`` has the `query` and the
            `prediction`, as in `to_dict`.

        Examples
        --------
        >>> from knn_native import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [10, 20, 30, 40])
        >>> model.explain([0.4]).to_frame().columns.tolist()
        ['x0', 'distance', 'weight', 'target']
        """
        import pandas as pd  # type: ignore[import-untyped]

        results = {"distance": self.distances, "weight": self.weights, **split_outputs("target", self.targets)}
        if self.adjustments is not None:
            results |= split_outputs("adjustment", self.adjustments)
            results |= split_outputs("adjusted", self.targets + self.adjustments)
        if self.column_adjustments is not None:
            for name, column in zip(self.feature_names, self.column_adjustments.T, strict=True):
                results[f"adjustment_{name}"] = column
        names = make_unique_names(self.feature_names, results)
        features = {name: [row[index] for row in self.rows] for index, name in enumerate(names)}
        title, labels = self._get_labels()
        frame = pd.DataFrame(features | results, index=pd.Index(labels, name=title, tupleize_cols=False))
        frame.attrs["query"] = dict(zip(names, to_json_value(self.query), strict=True))
        frame.attrs["prediction"] = to_json_value(self.prediction)
        return frame

    def _get_labels(self) -> tuple[str, list[Any]]:
        """Return the title of the neighbours' labels, and the labels."""
        if self.row_labels is None:
            return "row", self.indices.tolist()
        return self.label_title, self.row_labels

    def _format_table(self) -> list[list[str]]:
        def format_features(values: Any) -> list[str]:
            cells = [format_value(value) for value in values[:MAX_SHOWN_FEATURES]]
            return [*cells, "..."] if len(values) > MAX_SHOWN_FEATURES else cells

        label_header = [] if self.row_labels is None else [self.label_title]
        table = [
            ["row", *label_header, *format_features(self.feature_names), "distance", "weight", "target"],
            ["query", *[""] * len(label_header), *format_features(self.query), "", "", ""],
        ]
        for index, targets in enumerate(self._get_target_rows()[:MAX_SHOWN_NEIGHBORS]):
            label = [escape_text(self.row_labels[index])] if self.row_labels is not None else []
            measures = [
                format_number(self.distances[index], 4),
                format_number(self.weights[index], 4),
                ", ".join(map(format_value, targets)),
            ]
            table.append([str(self.indices[index]), *label, *format_features(self.rows[index]), *measures])
        return table

    def _get_target_rows(self) -> Array:
        return as_objects(self.targets).reshape(len(self.targets), -1)

    def _list_outputs(self) -> list[tuple[Array, Any]]:
        """Return the neighbours' targets and the prediction, for each output."""
        predictions = self.prediction if self.targets.ndim == 2 else [self.prediction]
        return list(zip(self._get_target_rows().T, predictions, strict=True))

    def _format_vote(self, labels: Array, prediction: Any) -> list[str]:
        votes: dict[Any, float] = {}
        for weight, label in zip(self.weights.tolist(), labels, strict=True):
            votes[label] = votes.get(label, 0.0) + weight
        ranked = _rank_classes(votes)
        steps = [f"Vote: {_format_classes(ranked)}"]
        if self.probabilities is not None:
            ranked = _rank_classes(self.probabilities)
            hidden_count = len(ranked) - MAX_SHOWN_PROBABILITIES
            suffix = f", and {hidden_count:,} more" if hidden_count > 0 else ""
            steps.append(f"Pooled with the additive model: {_format_classes(ranked[:MAX_SHOWN_PROBABILITIES])}{suffix}")
        is_tied = len(ranked) > 1 and math.isclose(ranked[0][1], ranked[1][1], rel_tol=1e-15)
        note = " (a tie goes to the first class)" if is_tied else ""
        return [*steps, f"Prediction: {format_value(prediction)}{note}"]

    def _format_steps(self) -> list[str]:
        weights = self.weights.tolist()
        hidden_count = 0 if self.as_grid else len(weights) - MAX_SHOWN_NEIGHBORS
        steps = [f"... and {hidden_count:,} more neighbours."] if hidden_count > 0 else []
        for targets, prediction in self._list_outputs():
            if self.is_vote:
                steps += self._format_vote(targets, prediction)
            elif self.is_median:
                steps.append(f"Prediction: the weighted median of the targets, {format_value(prediction)}")
            else:
                is_uniform = len(set(weights)) == 1
                pairs = list(zip(weights, targets, strict=True))[:MAX_SHOWN_NEIGHBORS]
                terms = [
                    format_value(target) if is_uniform else f"{weight:.4g} * {format_value(target)}"
                    for weight, target in pairs
                ]
                total = " + ".join([*terms, "..."] if hidden_count > 0 else terms)
                formula = f"({total}) / {len(weights)}" if is_uniform else total
                steps.append(f"Prediction: {formula} = {format_value(prediction)}")
        return steps

    def _format_title(self) -> str:
        count = len(self.indices)
        subject = f"{count:,} nearest training rows" if count > 1 else "nearest training row"
        return f"The {subject}, by {self.method}:"

    def _make_mean_grids(self, shown_count: int) -> list[MeanGrid]:
        """Return one for each output, or none if the prediction is not a mean."""
        if self.is_vote or self.is_median:
            return []
        grids = []
        for index, (targets, prediction) in enumerate(self._list_outputs()):
            adjustments = None if self.adjustments is None else self.adjustments.reshape(len(targets), -1)[:, index]
            grids.append(MeanGrid(targets, adjustments, self.weights, prediction, shown_count, self.is_geometric))
        return grids

    def _format_feature_rows(self, shown_count: int, max_features: int, grids: list[MeanGrid]) -> list[list[str]]:
        """Return a row of values for each feature, followed by a row of its adjustments unless all are 0."""

        def format_adjustments(columns: slice) -> list[str]:
            if self.column_adjustments is None or not grids:
                return []
            return grids[0].format_adjustments(self.column_adjustments[:, columns].sum(axis=1))

        table = []
        for index, name in enumerate(self.feature_names[:max_features]):
            values = [row[index] for row in [self.query, *self.rows[:shown_count]]]
            table.append([escape_text(name), *map(format_value, values)])
            cells = format_adjustments(slice(index, index + 1))
            if any(cells):
                table.append(["", "", *cells])
        if len(self.feature_names) > max_features:
            title = f"({format_count(len(self.feature_names) - max_features, 'more column')})"
            table.append([title, "", *format_adjustments(slice(max_features, None))])
        return table

    def _format_grid(self, shown_count: int, max_features: int) -> tuple[list[list[str]], list[str]]:
        """Return a table with a column for each of the nearest rows and one for all others, and the steps."""
        title, labels = self._get_labels()
        grids = self._make_mean_grids(shown_count)
        other_count = len(self.weights) - shown_count
        table = [[title, "query", *map(escape_text, labels[:shown_count]), f"{other_count:,} more"]]
        table += self._format_feature_rows(shown_count, max_features, grids)
        distances = self.distances[:shown_count]
        distance_format = NumberFormat.choose(distances, float(np.abs(distances).max()), digits=3)
        distance_format = distance_format.trim_zeros(distances.tolist())
        table.append(["distance", "", *map(distance_format.format_value, distances)])

        steps = [] if grids else self._format_steps()
        if grids and self.is_geometric and self.column_adjustments is not None:
            steps.append("The columns' percentages compound to give the adjustment.")
        outputs = self._list_outputs()
        for index, (targets, _) in enumerate(outputs):
            suffix = f" {index + 1}" if len(outputs) > 1 else ""
            if grids:
                rows = grids[index].format_target_rows()
                steps += grids[index].format_steps()
            else:
                rows = {"target": list(map(format_value, targets[:shown_count]))}
            table += [[name + suffix, "", *cells] for name, cells in rows.items()]
        column_weights = collapse_weights(self.weights, shown_count)
        table.append(["weight", "", *(f"{weight:z.1%}" for weight in column_weights)])
        column_count = 2 + len(column_weights)
        return [(row + [""] * column_count)[:column_count] for row in table], steps

    def _format_layout(self, width: int | None) -> tuple[list[list[str]], list[str]]:
        """Return the table and the steps. A grid shows as many neighbours as fit in `width`, which is None in HTML."""
        if not self.as_grid:
            return self._format_table(), self._format_steps()
        max_count = min(MAX_GRID_NEIGHBORS, len(self.weights))
        if width is None:
            return self._format_grid(max_count, MAX_NOTEBOOK_GRID_FEATURES)
        for shown_count in range(max_count, 0, -1):
            table, steps = self._format_grid(shown_count, MAX_SHOWN_FEATURES)
            table = [[truncate_cell(cell) for cell in row] for row in table]
            if sum(2 + max(map(len, column)) for column in zip(*table, strict=True)) - 2 <= width:
                break
        return table, steps

    def __repr__(self) -> str:
        width = shutil.get_terminal_size().columns
        table, steps = self._format_layout(width)
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        title = self._format_title()
        if self.as_grid:
            title = textwrap.fill(title, width)
            table = [[row[0].ljust(widths[0]), *row[1:]] for row in table]
            steps = [textwrap.fill(step, width, subsequent_indent="  ") for step in steps]
        lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in table]
        return "\n".join([title, "", *lines, "", *steps])

    def _repr_html_(self) -> str:
        import html

        def wrap_in_tags(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        (header, *body), steps = self._format_layout(None)
        rows = "".join(f"<tr>{wrap_in_tags('td', row)}</tr>" for row in body)
        table = f"<table><thead><tr>{wrap_in_tags('th', header)}</tr></thead><tbody>{rows}</tbody></table>"
        # The CSS classes stop MathJax from parsing dollar signs.
        content = wrap_in_tags("p", [self._format_title()]) + table + wrap_in_tags("p", steps)
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


Explanation.__module__ = "knn_native"  # the module path stored in pickles
