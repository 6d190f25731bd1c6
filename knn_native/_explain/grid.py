"""Formats the arithmetic of a weighted mean in the grid layout, which has one column per neighbour.

The neighbours after the first `shown_count` are *hidden*, and are averaged into one last column.
"""

import math

import numpy as np

from knn_native._explain.cells import NumberFormat, format_number
from knn_native._types import Array, Floats

SPREAD_DIGITS = 4
MIN_RESULT_DIGITS = 6
WEIGHT_UNITS = 10_000  # the formula's weights have 4 decimals
MIN_NET_WEIGHT_FRACTION = 0.5  # of the absolute weights' sum; dividing by a smaller sum amplifies the values
_PERCENTAGE = NumberFormat(1, "%")


def collapse_weights(weights: Floats, shown_count: int) -> Floats:
    """Return the weight of each column."""
    if len(weights) == shown_count:
        return weights
    return np.append(weights[:shown_count], weights[shown_count:].sum())


def _round_weights(weights: Floats) -> Floats:
    """Round by the largest remainder method. If the sum changed, the error would scale with the targets' magnitude."""
    units = weights * WEIGHT_UNITS
    rounded = np.floor(units)
    deficit = round(units.sum() - rounded.sum())
    rounded[np.argsort(rounded - units, kind="stable")[:deficit]] += 1
    return rounded / WEIGHT_UNITS


def _choose_averaging_weights(weights: Floats, targets: Floats) -> Floats:
    """Return weights that sum to 1. They are proportional to `weights`, unless those cancel or extrapolate."""
    magnitudes = np.abs(weights)
    if not magnitudes.any():
        return np.ones(len(weights)) / len(weights)
    if abs(weights.sum()) >= MIN_NET_WEIGHT_FRACTION * magnitudes.sum():
        normalized: Floats = weights / weights.sum()
        if targets.min() <= (normalized * targets).sum() <= targets.max():
            return normalized
    return np.asarray(magnitudes / magnitudes.sum())


class MeanGrid:
    """The rows and the formula of one output. A geometric mean's terms are held as logarithms."""

    def __init__(
        self,
        targets: Array,
        adjustments: Floats | None,
        weights: Floats,
        prediction: float,
        shown_count: int,
        is_geometric: bool,
    ) -> None:
        self._prediction = prediction
        self._shown_count = shown_count
        self._hidden_count = len(weights) - shown_count
        self._is_geometric = is_geometric
        self._has_adjustments = adjustments is not None
        self._column_weights = collapse_weights(weights, shown_count)

        targets = targets.astype(np.float64)
        target_terms = self._to_terms(targets)
        adjusted_terms = target_terms if adjustments is None else self._to_terms(targets + adjustments)
        self._averaging_weights = _choose_averaging_weights(weights[shown_count:], target_terms[shown_count:])
        column_terms = self._collapse_hidden(adjusted_terms)
        mean_term = (weights * adjusted_terms).sum()
        self._mean = float(self._to_values(mean_term))
        # This is 0 unless the hidden neighbours were averaged by absolute weight.
        self._remainder = float(mean_term - (self._column_weights * column_terms).sum())
        self._targets = self._to_values(self._collapse_hidden(target_terms))
        self._adjusted = self._to_values(column_terms)
        self._adjustments = self._collapse_hidden(adjusted_terms - target_terms)
        self._untrimmed_format = self._choose_number_format()
        self._number_format = self._untrimmed_format.trim_zeros([*self._targets, *self._adjusted])

    def _to_terms(self, values: Floats) -> Floats:
        return np.log(values) if self._is_geometric else values

    def _to_values(self, terms: Floats) -> Floats:
        return np.exp(terms) if self._is_geometric else terms

    def _collapse_hidden(self, terms: Floats) -> Floats:
        if not self._hidden_count:
            return terms
        hidden_mean = (self._averaging_weights * terms[self._shown_count :]).sum()
        return np.append(terms[: self._shown_count], hidden_mean)

    def _choose_number_format(self) -> NumberFormat:
        values = np.concatenate([self._targets, self._adjusted, [self._mean, self._prediction]])
        spread = float(np.ptp(values))
        if self._is_geometric:  # the relative error of the smallest factor matters as much as any other's
            spread = min(spread, 10 * float(values.min()))
        return NumberFormat.choose(values, spread, SPREAD_DIGITS)

    def _format_changes(self, changes: Floats) -> list[str]:
        if self._is_geometric:
            return list(map(_PERCENTAGE.format_change, np.expm1(changes)))
        return list(map(self._number_format.format_change, changes))

    def format_adjustments(self, adjustments: Floats) -> list[str]:
        """Return the cells for one part of each neighbour's adjustment."""
        return self._format_changes(self._collapse_hidden(adjustments))

    def format_target_rows(self) -> dict[str, list[str]]:
        """Return the cells of each row, by title."""
        rows = {"target": list(map(self._number_format.format_value, self._targets))}
        if self._has_adjustments:
            rows["adjustment"] = self._format_changes(self._adjustments)
            rows["adjusted"] = list(map(self._number_format.format_value, self._adjusted))
        return rows

    def _format_remainder(self) -> str:
        """Return the remainder with its operator, or "" if it rounds to no change."""
        if self._is_geometric:
            factor = f"{math.exp(self._remainder):.4f}"
            return "" if float(factor) == 1 else f" * {factor}"
        change = self._untrimmed_format.format_change(self._remainder)
        return change and f" {change[0]} {change[1:]}"

    def _format_weighted_terms(self) -> str:
        terms = []
        for weight, value in zip(_round_weights(self._column_weights), self._adjusted, strict=True):
            weight_text = format_number(weight + 0.0, 6)
            value_text = self._number_format.format_value(value)
            if self._is_geometric:
                terms.append(f"{value_text}^{weight_text}")
            else:
                terms.append(f"{weight_text}*({value_text})" if value < 0 else f"{weight_text}*{value_text}")
        return " * ".join(terms) if self._is_geometric else " + ".join(terms).replace("+ -", "- ")

    def _format_result(self, value: float) -> str:
        values = np.append(self._adjusted, value)
        result_format = NumberFormat.choose(values, float(np.abs(values).max()), MIN_RESULT_DIGITS)
        if result_format.decimals < self._untrimmed_format.decimals:
            result_format = self._untrimmed_format
        return result_format.trim_zeros([value]).format_value(value)

    def format_steps(self) -> list[str]:
        """Return the formula of the weighted mean, with the prediction too if clipping changed the mean."""
        steps = []
        remainder = self._format_remainder()
        if remainder:
            steps.append(
                f"The other {self._hidden_count:,} rows have weights of both signs, so their column is a mean by "
                "absolute weight. The formula's last number corrects for that."
            )
        result = self._format_result(self._prediction)
        tolerance = 1e-9 * float(np.abs(self._adjusted).max())
        if not math.isclose(self._mean, self._prediction, rel_tol=1e-9, abs_tol=tolerance):
            result = f"{self._format_result(self._mean)}, kept within the targets' range: {result}"
        return [*steps, f"Prediction: {self._format_weighted_terms()}{remainder} = {result}"]
