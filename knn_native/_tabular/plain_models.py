"""Presents a plain regressor or classifier as a `TableModel`, so that it can read a table's columns by name."""

import math
from functools import lru_cache

from knn_native._columns.categories import CategoryIndex
from knn_native._columns.column import ColumnType
from knn_native._model.plan import QueryPlan
from knn_native._tabular.encoding import Encoding, Feature, make_missing_indicator, make_one_hot_feature
from knn_native._tabular.field import Field
from knn_native._tabular.schema import Schema
from knn_native._tabular.table_model import TableModel


def view_as_table(plan: QueryPlan) -> TableModel:
    """Features that have no names are called 1, 2, ..."""
    training_set = plan.model.training_set
    names = training_set.names or range(1, training_set.n_features + 1)
    columns = []
    for column in plan.model.raw_columns or [{"name": str(name)} for name in names]:
        categories = column.get("categories")
        columns.append((column["name"], column.get("fill"), None if categories is None else tuple(categories)))
    return TableModel(*_make_schema_and_encoding(tuple(columns)), plan)


@lru_cache(maxsize=8)
def _make_schema_and_encoding(
    columns: tuple[tuple[str, float | None, tuple[str, ...] | None], ...],
) -> tuple[Schema, Encoding]:
    """Each column is its name, the fill value if it is numeric, and the categories if it is one-hot encoded."""
    fields = []
    features = []
    for index, (name, fill_value, categories) in enumerate(columns):
        if categories is None:
            fields.append(Field(name, ColumnType("number")))
            features.append(Feature(name, index, fill_value=math.nan if fill_value is None else fill_value))
            continue
        field = Field(name, ColumnType("category"), categories=CategoryIndex(categories, merges_thousands=True))
        fields.append(field)
        features += [
            make_one_hot_feature(field, index, code) if text else make_missing_indicator(name, index)
            for code, text in enumerate(categories)
        ]
    return Schema(fields, [field.name for field in fields]), Encoding(features)
