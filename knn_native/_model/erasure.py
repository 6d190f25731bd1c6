"""Detects learned values, such as a minimum, a median or a knot, that only removed rows had."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from knn_native._metrics.scaling import Scaling
from knn_native._model.model import NeighborsModel
from knn_native._model.refit import RefitPolicy
from knn_native._sparse import Rows, as_dense
from knn_native._types import Booleans, Floats, Integers
from knn_native._utils import chunks

INITIAL_RADIUS = 8


class StoredValues(NamedTuple):
    """Numbers in a model that may be copies of its inputs. Each array has one entry per number."""

    columns: Integers
    values: Floats
    origins: Floats | None = None  # subtracted from an input before it is compared
    period: float = 0.0  # if not 0, it wraps an input before it is compared

    def select(self, is_selected: Booleans) -> "StoredValues":
        origins = None if self.origins is None else self.origins[is_selected]
        return StoredValues(self.columns[is_selected], self.values[is_selected], origins, self.period)

    def find_matches(self, rows: Rows) -> Booleans:
        """Return whether any of `rows` has each value."""
        is_matched = np.zeros(len(self.values), bool)
        for chunk in chunks.iterate_chunks(len(rows), chunks.compute_chunk_rows(len(self.values))):
            inputs = as_dense(rows[chunk]).take(self.columns, axis=1)
            if self.origins is not None:
                with np.errstate(over="ignore"):
                    inputs = inputs - self.origins
            if self.period:
                inputs = inputs - self.period * np.floor(inputs / self.period)
            is_matched |= (inputs == self.values).any(axis=0)
        return is_matched


def list_scaling_values(scaling: Scaling, columns: Integers) -> StoredValues:
    """An offset can be a minimum or a median. A spread can be a quartile, or the distance to the maximum."""
    offset, spread = scaling
    origins = np.concatenate([np.zeros(2 * len(columns)), offset])
    return StoredValues(np.concatenate([columns] * 3), np.concatenate([offset, spread, spread]), origins)


def list_policy_values(policy: RefitPolicy) -> StoredValues:
    """Return the constants in the policy's summary that some learned rows may lack."""
    assert policy.drift
    summary = policy.drift.summary
    is_listed = (summary.low == summary.high) & summary.accepts_missing
    columns = is_listed[: policy.drift.feature_count].nonzero()[0]
    return StoredValues(columns, summary.low[columns])


def iterate_nearby_indices(model: NeighborsModel, center: int) -> Iterator[Integers]:
    """Yield the active indices in growing windows around `center`. The last window has them all.

    A search for a removed row's value then exits early in sorted rows, as it does in shuffled ones. The first
    window also has the newest rows, since a row's replacement usually keeps most of its values.
    """
    row_count = model.training_set.index.n_samples
    removed = model.training_set.index.removed
    radius = INITIAL_RADIUS
    while True:
        start = max(0, min(center, row_count) - radius)
        stop = min(row_count, center + radius)
        indices = np.arange(start, stop, dtype=np.int64)
        if radius == INITIAL_RADIUS:
            indices = np.append(indices, np.arange(max(stop, row_count - radius), row_count, dtype=np.int64))
        yield indices[removed.are_active(indices)] if removed else indices
        if stop - start == row_count:
            return
        radius *= 8


def find_orphaned_columns(stored: StoredValues, removed_inputs: Rows, model: NeighborsModel, center: int) -> list[int]:
    """Return the column of each stored value that `removed_inputs` have and no active row has.

    The search starts at the row index `center`.
    """
    if not len(stored.values):
        return []
    pending = stored.select(stored.find_matches(removed_inputs))
    windows = iterate_nearby_indices(model, center)
    while len(pending.values) and (indices := next(windows, None)) is not None:
        pending = pending.select(~pending.find_matches(model.take_inputs(indices)))
    return list(pending.columns.tolist())


def erase_raw_columns(model: NeighborsModel, removed_rows: Rows, center: int) -> NeighborsModel:
    """Erase the categories and fill values of a model that the command line of version 0.1.0 encoded."""
    raw_columns = [dict(column) for column in model.raw_columns or ()]
    names = model.training_set.names and list(model.training_set.names)
    start = 0
    for column in raw_columns:
        categories = column.get("categories")
        values = [column.get("fill")] if categories is None else [1] * len(categories)
        stored = StoredValues(np.arange(start, start + len(values)), np.array(values, np.float64))
        for feature in find_orphaned_columns(stored, removed_rows, model, center):
            if categories is None:
                column["fill"] = float(np.median(as_dense(model.training_set.get_rows())[:, feature]))
            elif categories[feature - start]:  # a blank category is the indicator of a missing value
                categories = column["categories"] = list(categories)
                categories[feature - start] = f"(removed {feature - start})"
                if names:
                    names[feature] = f"{column['name']}={categories[feature - start]}"
        start += len(values)
    training_set = model.training_set.with_names(tuple(names) if names else None)
    return model._replace(training_set=training_set, raw_columns=raw_columns)
