"""Each class's number of active rows and total row weight, which a write updates without reading the other rows.

Lists have one entry for each output, and are indexed by class code.
"""

import math
from typing import NamedTuple

import numpy as np

from knn_native._search.removed import RemovedRows
from knn_native._types import Array, Floats, Integers
from knn_native._utils.persistent import PersistentCounter

MANTISSA_BITS = 53
MIN_EXPONENT = -1074  # every float64 is a multiple of 2 ** MIN_EXPONENT
_UNITS_PER_ONE = 1 << -MIN_EXPONENT


def split_outputs(values: Array, n_axes: int) -> list[Array]:
    """Split `values` by output. Single-output values have only `n_axes` axes."""
    return [values] if values.ndim == n_axes else [values[..., index] for index in range(values.shape[-1])]


class ClassCounts(NamedTuple):
    counters: list[PersistentCounter]
    row_count: int  # of the counted rows

    @classmethod
    def create(cls, values: Integers) -> "ClassCounts":
        return cls([PersistentCounter(np.bincount(codes)) for codes in split_outputs(values, 1)], len(values))

    def with_rows(self, values: Integers, sign: int) -> "ClassCounts":
        """Count rows that were appended (`sign` 1) or removed (-1)."""
        pairs = zip(self.counters, split_outputs(values, 1), strict=True)
        counters = [counter.with_added(codes, sign) for counter, codes in pairs]
        return ClassCounts(counters, self.row_count + sign * len(values))


def _to_units(weight: float) -> int:
    numerator, denominator = weight.as_integer_ratio()
    return numerator * (_UNITS_PER_ONE // denominator)


def _sum_units(codes: Integers, weights: Floats) -> Array:
    """Return each code's exact sum of the non-negative `weights`, as Python integers in units of 2 ** MIN_EXPONENT.

    The weights are split into digits so narrow that a float64 sum of one digit from every row is exact.
    """
    digit_bits = MANTISSA_BITS - len(weights).bit_length()
    totals = np.zeros(int(codes.max()) + 1, object)
    exponent = math.frexp(weights.max())[1]
    while exponent > MIN_EXPONENT and weights.any():
        exponent = max(exponent - digit_bits, MIN_EXPONENT)
        digits = np.floor(np.ldexp(weights, -exponent))
        weights = weights - np.ldexp(digits, exponent)
        totals += np.bincount(codes, digits).astype(np.int64).astype(object) << (exponent - MIN_EXPONENT)
    return totals


class ClassWeightTotals(NamedTuple):
    """Exact sums, so that they do not depend on the order of the writes. A write only records what is outstanding."""

    counters: list[PersistentCounter]
    summed_count: int  # the rows from this index on were appended after the sums were updated
    removed_indices: Integers  # of the rows that were removed after the sums were updated

    @classmethod
    def create(cls, values: Integers, weights: Floats, removed: RemovedRows | None) -> "ClassWeightTotals":
        rows = removed.get_active_indices(0, len(values)) if removed else slice(None)
        counters = [PersistentCounter(_sum_units(codes[rows], weights[rows])) for codes in split_outputs(values, 1)]
        return cls(counters, len(values), np.empty(0, np.int64))

    def with_removed(self, indices: Integers) -> "ClassWeightTotals":
        return self._replace(removed_indices=np.concatenate([self.removed_indices, indices]))

    def apply_writes(self, values: Integers, weights: Floats) -> "ClassWeightTotals":
        """Return the sums after the outstanding writes. `values` and `weights` have every row."""
        appended_indices = np.arange(self.summed_count, len(values), dtype=np.int64)
        indices = np.concatenate([appended_indices, self.removed_indices])
        if not len(indices):
            return self
        increments = np.fromiter(map(_to_units, weights[indices].tolist()), object, len(indices))
        increments[len(appended_indices) :] *= -1
        pairs = zip(self.counters, split_outputs(values[indices], 1), strict=True)
        counters = [counter.with_added(codes, increments) for counter, codes in pairs]
        return ClassWeightTotals(counters, len(values), indices[:0])

    def to_floats(self, output_index: int, code_count: int) -> Floats:
        """Round each sum once, as `math.fsum` does."""
        return np.asarray(self.counters[output_index].to_array(code_count) / _UNITS_PER_ONE, np.float64)
