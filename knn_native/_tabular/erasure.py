"""Removes from a `TableModel` the values that only removed rows had."""

from collections.abc import Mapping, Sequence

import numpy as np

from knn_native._metrics.scaling import Scaling, round_off_grid, round_scaling, summarize_present_values
from knn_native._model.erasure import StoredValues, iterate_nearby_indices, list_scaling_values
from knn_native._native import FeatureKind
from knn_native._tabular.encoding import Feature
from knn_native._tabular.field import Field, compute_year_range
from knn_native._tabular.schema import Schema
from knn_native._tabular.table_model import TableModel
from knn_native._types import Floats


def list_feature_values(features: Sequence[Feature]) -> list[StoredValues]:
    """Return the fill values, offsets, spreads and knots that are in the units of a cell."""
    stored = []
    if plain_features := [feature for feature in features if feature.kind == FeatureKind.PLAIN]:
        columns = np.array([feature.column for feature in plain_features], np.int64)
        stored.append(StoredValues(columns, np.array([feature.fill_value for feature in plain_features])))
    if scaled_features := [feature for feature in plain_features if (feature.offset, feature.spread) != (0, 1)]:
        columns = np.array([feature.column for feature in scaled_features], np.int64)
        stored.append(list_scaling_values(_get_scaling(scaled_features), columns))
    curves = [(feature.period, feature.column, feature.knots) for feature in features if feature.knots is not None]
    for period in {period for period, _, _ in curves}:
        pairs = [(np.full(len(knots), column), knots) for other, column, knots in curves if other == period]
        columns, knots = map(np.concatenate, zip(*pairs, strict=True))
        stored.append(StoredValues(columns, knots, period=period))
    return stored


def _get_scaling(features: Sequence[Feature]) -> Scaling:
    offsets = np.array([feature.offset for feature in features])
    return Scaling(offsets, np.array([feature.spread for feature in features]))


def round_plain_features(table_model: TableModel) -> TableModel:
    """Round the order statistics of a plain encoding that was just fitted, and encode the rows again."""
    model, policy = table_model.model, table_model.refit_policy
    assert model.cells and policy
    cells = model.cells.array
    low, high, _, deviations = summarize_present_values(cells)

    def round_feature(feature: Feature) -> Feature:
        column = feature.column
        if feature.kind != FeatureKind.PLAIN or low[column] == high[column]:
            return feature
        fill_value = round_off_grid(np.array(feature.fill_value), deviations[column])
        offset, spread = round_scaling(policy.scale, _get_scaling([feature]))
        return feature._replace(fill_value=float(fill_value), offset=offset.item(), spread=spread.item())

    rounded = table_model.map_features(round_feature)
    n_jobs = table_model.plan.config.n_jobs
    return rounded.with_model(rounded.model.with_rebuilt_index(rounded.encoding.apply(cells, n_jobs), n_jobs))


def erase_categories(table_model: TableModel, codes_by_column: Mapping[int, list[int]]) -> TableModel:
    """Make these categories unseen. No active row has their codes, so the encoded rows do not change."""
    fields = table_model.schema.fields.copy()
    for column, codes in codes_by_column.items():
        fields[column] = fields[column].with_categories(fields[column].categories.without_codes(codes))

    def erase_feature(feature: Feature) -> Feature:
        codes = codes_by_column.get(feature.column)
        if codes is None:
            return feature
        if feature.kind == FeatureKind.INDICATOR and feature.level in codes:
            return feature._replace(name=f"{fields[feature.column].name}=(removed {feature.level:.0f})")
        if feature.kind != FeatureKind.LOOKUP or feature.values is None:
            return feature
        missing_code = feature.values.shape[1] - 1  # a category that was appended after the fit has no entry
        learned_codes = [code for code in codes if code < missing_code]
        if not feature.values[:, learned_codes].any():
            return feature
        values = feature.values.copy()
        values[:, learned_codes] = 0
        return feature._replace(values=values)

    erased = table_model._replace(schema=table_model.schema.with_fields(fields))
    if all(erase_feature(feature) is feature for feature in erased.list_features()):
        return erased
    return erased.map_features(erase_feature)._replace(stored_values=table_model.stored_values)


def erase_years(table_model: TableModel, removed_cells: Floats, center: int) -> TableModel:
    """Recompute each year range that ends in a year that only removed rows had. The search starts at `center`."""
    model, schema = table_model.model, table_model.schema
    assert model.cells
    for column, field in enumerate(schema.fields):
        if field.type.year_range is None:
            continue
        pending_years = field.find_boundary_years(removed_cells[:, column])
        if not pending_years:
            continue
        for indices in iterate_nearby_indices(model, center):
            days = model.cells.array[indices, column]
            pending_years -= field.find_boundary_years(days)
            if not pending_years:
                break
        else:
            fields = schema.fields.copy()
            fields[column] = field.with_year_range(compute_year_range(days))
            schema = schema.with_fields(fields)
    return table_model if schema is table_model.schema else table_model._replace(schema=schema)


def compact_schema(schema: Schema, cells: Floats) -> Schema:
    """Return a schema with only the categories and years of `cells`, whose codes are renumbered in place."""
    fields: list[Field] = []
    for field, column in zip(schema.fields, cells.T, strict=False):
        if field.kind == "category":
            has_code = column >= 0
            categories, new_codes = field.categories.compact(column[has_code].astype(np.int64))
            column[has_code] = new_codes
            field = field.with_categories(categories)
        elif field.kind == "date":
            field = field.with_year_range(compute_year_range(column))
        fields.append(field)
    return schema.with_fields(fields)
