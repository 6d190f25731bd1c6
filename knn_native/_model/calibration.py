"""Keeps a regressor's interval calibration current across writes.

The first interval calibrates on the model's rows. Later writes keep that calibration for an *epoch*, until enough rows
have changed, and the write that ends the epoch calibrates again. So only the first query waits, and a model whose
intervals are never used does no work. From the first interval on, answers depend only on the sequence of writes.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from knn_native._metadata.ids import Ids
from knn_native._native import in_default_float_mode
from knn_native._tuning.conformal import try_calibrate
from knn_native._types import Floats, Integers

if TYPE_CHECKING:
    from knn_native._model.model import NeighborsModel

# Of an epoch's rows, the fraction that may be appended or removed. It bounds the coverage that any drift can cost.
MAX_CHANGED_FRACTION = 1 / 64
# Removing a row also ends the epoch, if it has more than this fraction of the targets' total absolute deviation.
MAX_DEVIATION_FRACTION = 1 / 16


class Usage(IntEnum):
    """The intervals that have been requested. Each value includes the ones before it."""

    NONE = 0
    UNFILTERED = 1
    FILTERED = 2


class CalibrationValues(Protocol):
    def supports(self, usage: Usage) -> bool: ...

    def round_values(self) -> Self:
        """Return values from which no row's exact error can be computed. Rounding again must change nothing."""


class Calibrator(Protocol):
    """Everything besides the rows that a calibration depends on."""

    def matches(self, other: "Calibrator") -> bool:
        """Return whether a calibration by `other` is valid for the queries that this calibrator was created for."""

    def calibrate(self, model: "NeighborsModel", usage: Usage, known: Any, n_jobs: int | None) -> CalibrationValues:
        """`model` has no removed rows. `known` is an earlier result for a lower `usage`, or None."""


def select_calibration_rows(model: "NeighborsModel", n_jobs: int | None) -> "NeighborsModel":
    """Return a model of the active rows, without their ids and attributes, which would only be copied."""
    metadata = model.metadata._replace(ids=Ids.generate(model.training_set.index.n_samples), attributes={})
    return model._replace(metadata=metadata, row_labels=None).compact(n_jobs)


@dataclass(slots=True, eq=False)
class CalibrationCache:
    """The calibration of one set of rows. Threads that race compute equal values, so there is no lock."""

    calibrator: Calibrator
    values: Any = None
    _rounded: tuple[Any, Any] = (None, None)  # the values that were last rounded, and the result

    def matches(self, calibrator: Calibrator | None) -> bool:
        return calibrator is not None and calibrator.matches(self.calibrator)

    def supports(self, usage: Usage) -> bool:
        return self.values is not None and self.values.supports(usage)

    @in_default_float_mode
    def compute_values(self, model: "NeighborsModel", usage: Usage, n_jobs: int | None) -> Any:
        values = self.values
        if values is None or not values.supports(usage):
            values = self.calibrator.calibrate(select_calibration_rows(model, n_jobs), usage, values, n_jobs)
            if not self.supports(Usage.FILTERED):  # another thread may have computed more
                self.values = values
        return values

    def round_values(self, values: CalibrationValues) -> Any:
        source, rounded = self._rounded
        if source is not values:
            rounded = values.round_values()
            self._rounded = values, rounded
        return rounded


def _compute_target_limits(targets: Floats) -> Floats:
    """Return each output's lower and upper limit for a target that is not an outlier.

    They are saved, so they are on a coarse grid: an exact mean and the remaining targets would reveal a removed one.
    """
    columns = np.ascontiguousarray(targets.reshape(len(targets), -1).T)
    means = columns.mean(axis=1)
    deviations = columns - means[:, None]
    margins = MAX_DEVIATION_FRACTION * np.abs(deviations, out=deviations).sum(axis=1)
    steps = np.ldexp(1.0, np.maximum(np.frexp(margins)[1] - 2, -1074))
    return np.array([np.floor((means - margins) / steps) * steps, np.ceil((means + margins) / steps) * steps])


def _has_outlier(targets: Floats, limits: Floats) -> bool:
    if targets.size == 1:  # NumPy's calls would be a tenth of the write
        return not limits.item(0) <= targets.item() <= limits.item(1)
    return bool(np.count_nonzero((targets < limits[0]) | (targets > limits[1])))


class Epoch(NamedTuple):
    """A calibration that writes have kept. Its rows that are still active precede all others."""

    cache: CalibrationCache
    stop: int  # the index after its last row
    row_count: int
    changed_count: int = 0
    removed_count: int = 0  # of the epoch's rows
    target_limits: Floats | None = None  # created by the first such removal, so that appends do not pay for it

    def get_values(self) -> Any:
        """Return the calibration, which is rounded once it describes a removed row."""
        return self.cache.round_values(self.cache.values) if self.removed_count else self.cache.values

    def with_write(self, previous: "NeighborsModel", written: "NeighborsModel", removed: Integers) -> "Epoch | None":
        """Return None if the write ends the epoch. `removed` has the indices of the rows that it removed."""
        appended_count = written.training_set.index.n_samples - previous.training_set.index.n_samples
        changed_count = self.changed_count + appended_count + len(removed)
        if changed_count >= MAX_CHANGED_FRACTION * self.row_count:
            return None
        limits = self.target_limits
        own_indices = [index for index in removed.tolist() if index < self.stop]
        if own_indices:
            assert previous.targets
            values = previous.targets.values
            if limits is None:
                earlier_removed = previous.training_set.index.removed
                selection = earlier_removed.get_active_indices(0, self.stop) if earlier_removed else slice(self.stop)
                limits = _compute_target_limits(values[selection])
            if _has_outlier(values.take(own_indices, axis=0), limits):
                return None
        return Epoch(
            self.cache, self.stop, self.row_count, changed_count, self.removed_count + len(own_indices), limits
        )


@dataclass(slots=True, eq=False)
class SharedUsage:
    """All versions of a model share one, so that the writer learns of a query to any of them."""

    value: Usage = Usage.NONE


@dataclass(slots=True, eq=False)
class CalibrationState:
    """The calibrations of one version of a model."""

    usage: SharedUsage
    epoch: Epoch | None = None  # None if no calibration precedes the last write
    # Of the model's own rows. With an epoch, it is used only for other parameters, or for a first filter.
    current: CalibrationCache | None = None

    @classmethod
    def create(cls) -> Self:
        return cls(SharedUsage())

    def get_values(self, model: "NeighborsModel", calibrator: Calibrator, usage: Usage, n_jobs: int | None) -> Any:
        """Return the calibration for a query, or raise the error that prevents it."""
        previous_usage = self.usage.value
        if usage > previous_usage:  # before computing, so that a concurrent write prepares the next version
            self.usage.value = usage
        try:
            values = self._get_epoch_values(calibrator, usage)
            if values is None:
                values = self._get_current(calibrator).compute_values(model, usage, n_jobs)
        except BaseException:
            self.usage.value = previous_usage
            raise
        return values

    def prepare_values(self, model: "NeighborsModel", calibrator: Calibrator, usage: Usage, n_jobs: int | None) -> None:
        """Compute what `get_values` would, if that is possible."""
        if self._get_epoch_values(calibrator, usage) is None:
            try_calibrate(partial(self._get_current(calibrator).compute_values, model, usage, n_jobs))

    def advance_epoch(
        self, previous: "NeighborsModel", written: "NeighborsModel", calibrator: Calibrator | None, removed: Integers
    ) -> Epoch | None:
        """Return the epoch after a write that did not refit. This state and `calibrator` are those of `previous`."""
        epoch, current = self.epoch, self.current
        if current and current.values is not None and current.matches(calibrator):
            epoch = Epoch(current, previous.training_set.index.n_samples, previous.training_set.n_samples)
        if epoch and epoch.cache.matches(calibrator) and epoch.cache.supports(self.usage.value):
            return epoch.with_write(previous, written, removed)
        return None

    def _get_epoch_values(self, calibrator: Calibrator, usage: Usage) -> Any:
        epoch = self.epoch
        return epoch.get_values() if epoch and epoch.cache.matches(calibrator) and epoch.cache.supports(usage) else None

    def _get_current(self, calibrator: Calibrator) -> CalibrationCache:
        cache = self.current
        if cache is None or not cache.matches(calibrator):
            cache = self.current = CalibrationCache(calibrator)
        return cache
