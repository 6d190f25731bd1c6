"""The space that a model searches in: transforms rows into it, and converts its reduced distances to distances."""

import math
from functools import partial

import numpy as np

from knn_native import _native
from knn_native._metrics.registry import BOOLEAN_DISTANCES, METRICS, Metric
from knn_native._metrics.scaling import Scaling
from knn_native._native import Conversion, DistanceKind, TransformKind
from knn_native._native.threads import choose_thread_count
from knn_native._sparse import Rows, SparseRows
from knn_native._types import Array, ArrayLike, Floats, as_aligned
from knn_native._utils import chunks
from knn_native._validation.arrays import find_first_true, is_out_of_range, raise_cell_error
from knn_native._validation.limits import MAX_FEATURES, MAX_FLOAT, MAX_MAGNITUDE
from knn_native._validation.rows import read_rows
from knn_native._validation.sparse import raise_stored_value_error

_ULP_OFFSETS = np.arange(-64, 64, dtype=np.int64)  # as offsets to a float's bits
TIE_TOLERANCE = 1e-12  # relative, on squared distances
_MAX_RADIANS = np.array([math.pi / 2, 2 * math.pi]) * (1 + 1e-6)  # the largest latitude and longitude
_ZERO_PRESERVING_TRANSFORMS = (TransformKind.IDENTITY, TransformKind.NORMALIZE)
_MAX_DEGREES = np.degrees(_MAX_RADIANS)


def _diagnose_angles(rows: Array) -> str:
    """Return advice for `rows` that are not (latitude, longitude) in radians, from the interpretation that fits."""
    magnitudes = np.abs(rows)
    max_magnitudes = magnitudes.max(axis=0)
    swap = "put latitude first and longitude second"
    convert = "convert degrees with np.radians"
    if (max_magnitudes[::-1] <= _MAX_RADIANS).all():
        # Longitudes in [0, 2 pi] are no more likely than latitudes of a few degrees.
        remedy_suffix = f"; or else {convert}" if max_magnitudes[0] > _MAX_RADIANS[1] / 2 else ""
        return f"the columns look swapped: {swap}{remedy_suffix}"
    if (magnitudes <= _MAX_RADIANS).all(axis=1).mean() <= 0.5:  # otherwise most rows are valid, and this is an outlier
        if (max_magnitudes <= _MAX_DEGREES).all():
            return convert
        if (max_magnitudes[::-1] <= _MAX_DEGREES).all():
            return f"the columns look swapped and in degrees: {swap}, and {convert}"
    return "latitudes are within pi/2 of 0 and longitudes within 2 pi, so correct or drop the row"


def _raise_if_any(rows: Rows, is_invalid: Array, problem: str, first_row: int) -> None:
    """Raise for the first invalid value. `is_invalid` has one entry per stored value of `rows`."""
    if is_invalid.any():
        if isinstance(rows, SparseRows):
            raise_stored_value_error(rows, int(is_invalid.argmax()), problem, first_row)
        raise_cell_error("X", find_first_true(is_invalid), problem, None, first_row)


class Space:
    """Each row is scaled, then weighted, then transformed as its metric requires."""

    def __init__(
        self,
        n_features: int,
        metric: Metric,
        scaling: Scaling | None = None,
        weights: Floats | None = None,
        allows_nan: bool = False,
    ) -> None:
        """`allows_nan` permits NaN with a callable metric. For built-in metrics, the definition decides."""
        self.n_features = n_features
        self.metric = metric
        self.scaling = scaling
        self.weights = weights
        self._definition = definition = METRICS[metric.name]
        self.distance_kind = definition.distance
        self._divisor = definition.divisor or n_features
        self.is_on_sphere = definition.transform == TransformKind.TO_SPHERE
        self.is_precomputed = metric.name == "precomputed"
        self.is_product = definition.distance == DistanceKind.INNER_PRODUCT
        self.allows_nan = allows_nan or definition.distance == DistanceKind.NAN_L2
        self.may_lack_distances = self.allows_nan or metric.function is not None  # some rows may have no distance
        is_squared = definition.distance in (DistanceKind.L2, DistanceKind.COSINE, DistanceKind.NAN_L2)
        self.tie_factor = 1 + (TIE_TOLERANCE if is_squared else TIE_TOLERANCE / 2)
        self.takes_sparse = definition.transform in _ZERO_PRESERVING_TRANSFORMS and not self.allows_nan
        is_scaled = scaling is not None or weights is not None
        if is_scaled:
            self.check_scalable()
        self.distances = partial(
            _native.kernels.convert_distances, int(definition.conversion), float(self._divisor), definition.max_distance
        )
        self.has_transform = is_scaled or metric.factors is not None or definition.transform != TransformKind.IDENTITY
        self.max_value = MAX_FLOAT if self.has_transform else MAX_MAGNITUDE  # of a raw row
        if self.has_transform:
            steps = *(scaling or (None, None)), weights, metric.factors, metric.lower
            offset, spread, weights, factors, lower = (
                None if step is None else as_aligned(step).ravel() for step in steps
            )
            self.row_transform = _native.kernels.RowTransform(
                n_features, offset, spread, weights, factors, definition.transform, lower
            )
            self._cost_per_row = n_features * (40 if self.is_on_sphere else 6 if lower is None else 6 + n_features / 4)

    def __reduce__(self) -> tuple[object, ...]:
        return Space, (self.n_features, self.metric, self.scaling, self.weights)

    def check_scalable(self) -> None:
        is_boolean = self.distance_kind in BOOLEAN_DISTANCES
        if self.is_on_sphere or self.is_precomputed or is_boolean:
            value_kind = "true and false" if is_boolean else "angles" if self.is_on_sphere else "distances"
            raise ValueError(
                f"the {self.metric.name} metric reads X as {value_kind}, so it takes neither scale nor feature_weights"
            )

    def check_nonnegative(self, requirement: str) -> None:
        """Raise if distances may be negative by definition. `requirement` names the option that cannot use those."""
        if self.is_product:
            raise ValueError(
                f"{requirement} requires distances of 0 or more, and metric='inner_product' gives minus the product. "
                "For rows of unit length, metric='cosine' ranks the neighbours alike"
            )

    def get_feature_weights(self) -> Floats:
        """Return a copy of the weights. Unit weights that are too many to allocate are a read-only view of one 1."""
        if self.weights is not None:
            return self.weights.copy()
        return np.ones(self.n_features) if self.n_features <= MAX_FEATURES else np.broadcast_to(1.0, self.n_features)

    def with_scaling(self, scaling: Scaling | None) -> "Space":
        return Space(self.n_features, self.metric, scaling, self.weights)

    def with_weights(self, weights: Floats | None) -> "Space":
        return Space(self.n_features, self.metric, self.scaling, weights)

    def describe(self) -> str:
        steps = [name for name, step in [("scaled", self.scaling), ("weighted", self.weights)] if step is not None]
        name = "the callable's" if self.metric.function else self.metric.name
        return f"{name} distance" + (f" on {' and '.join(steps)} features" if steps else "")

    def read(self, X: ArrayLike, owner: str, first_row: int = 0) -> Rows:
        """Return validated raw rows. Error messages name the model `owner`, and number rows from `first_row`."""
        rows = read_rows(X, self.n_features, owner, self.max_value, first_row, self.allows_nan)
        self.check_distances(rows, first_row)
        return rows

    def check_distances(self, rows: Rows, first_row: int = 0) -> None:
        values = rows.values if isinstance(rows, SparseRows) else rows
        if self.is_precomputed and values.min(initial=0) < 0:
            problem = "Negative values in data passed to precomputed distance matrix. A distance is 0 or more"
            _raise_if_any(rows, values < 0, problem, first_row)

    def transform(self, rows: Rows, are_queries: bool, n_jobs: int | None, first_row: int = 0) -> Rows:
        """Transform raw rows to search coordinates. Error messages number rows from `first_row`."""
        if not self.has_transform:
            return rows
        result: Rows
        if isinstance(rows, SparseRows):
            result = SparseRows(*self.row_transform.apply_sparse(rows, are_queries))
            values = result.values[:, None]
        else:
            if self.is_on_sphere and not _native.kernels.is_bounded(rows / _MAX_RADIANS, 1):
                index = find_first_true(np.abs(rows) > _MAX_RADIANS)
                angle = ("latitude", "longitude")[index[1]]
                problem = f"{rows[index]:g} is no {angle} in radians; {_diagnose_angles(rows)}"
                raise_cell_error("X", index, problem, first_row=first_row)
            thread_count = choose_thread_count(n_jobs, len(rows) * self._cost_per_row)
            result = values = self.row_transform.apply(rows, are_queries, thread_count)
        if not _native.kernels.is_bounded(values, MAX_MAGNITUDE):
            problem = f"once scaled and weighted, the value is beyond the limit of {MAX_MAGNITUDE:g} in magnitude"
            _raise_if_any(result, is_out_of_range(values, MAX_MAGNITUDE, self.allows_nan), problem, first_row)
        return result

    def compute_max_rdist(self, radius: float | Floats) -> float | Floats:
        """Return the largest reduced distance that converts to at most each radius.

        Simply squaring a radius can round down, and exclude a row whose reported distance equals the radius.
        """
        if self.distance_kind == DistanceKind.PRECOMPUTED or self.is_product:
            return radius
        if not isinstance(radius, float):
            chunk_rows = chunks.compute_chunk_rows(len(_ULP_OFFSETS), chunks.CACHE_VALUES)
            return np.concatenate(
                [self._invert_conversion(radius[chunk]) for chunk in chunks.iterate_chunks(len(radius), chunk_rows)]
            )
        return self._invert_conversion(np.array([radius])).item()

    def _invert_conversion(self, radii: Floats) -> Floats:
        """Invert the distance conversion approximately, then test the adjacent floats for the exact limit."""
        conversion = self._definition.conversion
        is_unbounded = radii >= min(1e307 if conversion == Conversion.DIVIDE else 1e154, self._definition.max_distance)
        estimates = np.where(is_unbounded, 0, radii)
        if conversion == Conversion.DIVIDE:
            estimates *= self._divisor
        else:
            estimates = np.square(2 * np.sin(estimates / 2) if conversion == Conversion.ARC else estimates)
        candidate_rdists = np.maximum(estimates.view(np.int64)[:, None] + _ULP_OFFSETS, 0).view(np.float64)
        last_within = (self.distances(candidate_rdists) <= radii[:, None]).sum(axis=1) - 1
        return np.where(is_unbounded, math.inf, candidate_rdists[np.arange(len(radii)), last_within])

    def compute_tie_limits(self, rdist: Floats) -> Floats:
        """Return the largest reduced distance that ties with each of `rdist`."""
        widened = rdist * self.tie_factor
        if self.is_product:
            return np.where(rdist < 0, rdist * (2 - self.tie_factor), widened)
        return np.maximum(widened, rdist) if self.metric.function else widened  # a callable's may be negative
