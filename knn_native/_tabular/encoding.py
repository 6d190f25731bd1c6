"""Encodes cells as features, and builds the plain encoding: scaled numbers and one-hot categories."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from knn_native import _native
from knn_native._columns.categories import UNSEEN
from knn_native._metrics.scaling import learn_scaling
from knn_native._native import FeatureKind
from knn_native._native.threads import choose_thread_count
from knn_native._tabular.field import Field
from knn_native._types import Array, Floats, Scale, as_aligned
from knn_native._validation.limits import MAX_ENCODED_VALUES, MAX_ONE_HOT_CATEGORIES

N_FOLDS = 5
_FIELDS_BY_SAVED_KEY = {
    "name": "name",
    "column": "column",
    "kind": "kind",
    "gap": "fill_value",
    "level": "level",
    "period": "period",
    "knots": "knots",
    "values": "values",
    "offset": "offset",
    "spread": "spread",
    "is_addend": "is_addend",
}


class Feature(NamedTuple):
    """Computed from one column's cell as (value - offset) / spread, where the value depends on the kind.

    - PLAIN: the cell.
    - CURVE: `values`, interpolated between the `knots` and constant beyond them. A `period` wraps the cell first.
    - INDICATOR: 1 if the cell equals `level`, and otherwise 0.
    - LOOKUP: values[fold, code]. The last code is for a missing value, and an unseen category gives 0.
      Queries use fold 0. Only models of version 0.2.0 have other folds.

    An addend is added to the feature before it, so a run of them encodes one sum.
    """

    name: str
    column: int
    kind: FeatureKind = FeatureKind.PLAIN
    fill_value: float = math.nan  # replaces a missing value, except in a LOOKUP
    level: float = math.nan
    period: float = 0.0
    knots: Floats | None = None
    values: Floats | None = None
    offset: float = 0.0
    spread: float = 1.0
    is_addend: bool = False


def _with_aligned_arrays(feature: Feature) -> Feature:
    knots, values = (None if array is None else as_aligned(array) for array in (feature.knots, feature.values))
    return feature._replace(knots=knots, values=values)


class Encoding:
    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = tuple(features)
        self.names = tuple(feature.name for feature in features if not feature.is_addend)
        self.columns = {feature.column for feature in features}
        self.encoder = _native.kernels.CellEncoder(tuple(map(_with_aligned_arrays, features)), N_FOLDS + 1)

    def serialize(self) -> list[dict[str, object]]:
        """Return each feature's non-default fields."""
        saved: list[dict[str, object]] = []
        for feature in self.features:
            saved.append(
                {
                    key: getattr(feature, field)
                    for key, field in _FIELDS_BY_SAVED_KEY.items()
                    if getattr(feature, field) is not Feature._field_defaults.get(field)
                }
            )
            saved[-1]["kind"] = int(feature.kind)
        return saved

    @classmethod
    def deserialize(cls, contents: Sequence[Mapping[str, Any]]) -> Self:
        features = (Feature(**{_FIELDS_BY_SAVED_KEY[key]: value for key, value in saved.items()}) for saved in contents)
        return cls([feature._replace(kind=FeatureKind(feature.kind)) for feature in features])

    def apply(self, cells: Floats, n_jobs: int | None = 1) -> Floats:
        """Encode `cells`, whose last column holds each row's fold."""
        thread_count = choose_thread_count(n_jobs, 20 * len(cells) * len(self.features))
        return self.encoder.apply(as_aligned(cells), cells[:, -1].astype(np.int64), thread_count)

    def list_last_addends(self) -> list[Feature]:
        """Return the features that the last encoded one is the sum of, as separate ones."""
        start = max(index for index, feature in enumerate(self.features) if not feature.is_addend)
        return [feature._replace(is_addend=False) for feature in self.features[start:]]

    def sum_by_column(self, sizes: Floats, n_columns: int) -> Floats:
        """Return the root sum of squares of `sizes` over each column's features."""
        return np.sqrt(np.bincount([feature.column for feature in self.features], sizes * sizes, n_columns))

    def decode(self, rows: Array, n_columns: int) -> Floats:
        """Recover the cells from encoded `rows`. Requires unscaled plain and one-hot features."""
        cells = np.full((len(rows), n_columns), UNSEEN)
        for feature, values in zip(self.features, rows.T, strict=True):
            if feature.kind == FeatureKind.PLAIN:
                cells[:, feature.column] = values
            else:
                cells[values == 1, feature.column] = feature.level
        return cells


def make_missing_indicator(name: str, column_index: int) -> Feature:
    return Feature(name, column_index, FeatureKind.INDICATOR, fill_value=1.0)


def make_one_hot_feature(column: Field, column_index: int, code: int) -> Feature:
    return Feature(
        f"{column.name}={column.categories.names[code]}",
        column_index,
        FeatureKind.INDICATOR,
        fill_value=0.0,
        level=float(code),
    )


def compute_median(cells: Floats) -> float:
    present_values = cells[~np.isnan(cells)]
    return float(np.median(present_values, overwrite_input=True)) if len(present_values) else 0.0


def scale_features(features: Sequence[Feature], scale: Scale, cells: Floats, n_jobs: int | None = 1) -> list[Feature]:
    """Return `features` with the offsets and spreads that scale their values on `cells`."""
    scaling = learn_scaling(scale, Encoding(features).apply(cells, n_jobs))
    triples = zip(features, scaling.offset.tolist(), scaling.spread.tolist(), strict=True)
    return [feature._replace(offset=offset, spread=spread) for feature, offset, spread in triples]


def make_plain_encoding(columns: Sequence[Field], cells: Floats, scale: Scale | None, n_jobs: int | None) -> Encoding:
    """Impute numbers with the median. One-hot features are not scaled, since a rare category would dominate."""
    features = []
    for column_index, column in enumerate(columns):
        values = np.ascontiguousarray(cells[:, column_index])
        if column.kind != "category":
            features.append(Feature(column.name, column_index, fill_value=compute_median(values)))
            continue
        is_missing = np.isnan(values)
        codes = np.flatnonzero(np.bincount(values[~is_missing].astype(np.int64))).tolist()
        if len(codes) > MAX_ONE_HOT_CATEGORIES:
            raise ValueError(
                f"{column.name!r} has {len(codes):,} categories, and the limit is {MAX_ONE_HOT_CATEGORIES:,} "
                "when k is given; use an automatic k, or drop the column"
            )
        if is_missing.any():
            features.append(make_missing_indicator(f"{column.name}=", column_index))
        features += [make_one_hot_feature(column, column_index, code) for code in codes]
    if len(cells) * len(features) > MAX_ENCODED_VALUES:
        raise ValueError(f"one-hot encoded, the table has over {MAX_ENCODED_VALUES:,} values; use fewer columns")
    plain_indices = [index for index, feature in enumerate(features) if feature.kind == FeatureKind.PLAIN]
    if scale and plain_indices:
        scaled_features = scale_features([features[index] for index in plain_indices], scale, cells, n_jobs)
        for index, feature in zip(plain_indices, scaled_features, strict=True):
            features[index] = feature
    return Encoding(features)
