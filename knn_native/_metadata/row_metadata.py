"""The ids, attributes, groups, times and weights of a model's rows."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from knn_native._columns import frames
from knn_native._columns.column import Column
from knn_native._metadata.ids import Ids, read_ids
from knn_native._metadata.key_column import KeyColumn
from knn_native._metadata.values import parse_text, read_values
from knn_native._search.removed import RemovedRows
from knn_native._types import ArrayLike, Integers
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._validation.targets import read_row_weights


class MetadataArguments(NamedTuple):
    """The keyword arguments of `fit` and `partial_fit`, as the user passed them."""

    ids: ArrayLike = None
    attributes: ArrayLike = None
    groups: ArrayLike = None
    times: ArrayLike = None
    row_weight: ArrayLike = None

    def list_passed_names(self) -> list[str]:
        return [name for name, value in zip(self._fields, self, strict=True) if value is not None]


NO_METADATA = MetadataArguments()


def describe_attribute(name: Hashable) -> str:
    return f"the attribute {name!r}"


def _read_attributes(attributes: ArrayLike, row_count: int) -> dict[Hashable, Column]:
    if attributes is None:
        return {}
    sources = (
        attributes if isinstance(attributes, Mapping) else frames.get_named_columns(frames.load_stream(attributes))
    )
    if sources is None:
        raise TypeError(f"attributes must be a dict of columns or a data frame, not {type(attributes).__name__}")
    return {
        name: read_values(source, describe_attribute(name), row_count, allows_missing=True)
        for name, source in sources.items()
    }


def _read_times(source: ArrayLike, row_count: int) -> Column:
    times = read_values(source, "times", row_count)
    return parse_text(times, "times, if they are not numbers,", None) if times.kind == "object" else times


def read_weights(source: ArrayLike, row_count: int) -> AppendBuffer | None:
    return None if source is None else AppendBuffer(read_row_weights(source, row_count))


def _append_weights(
    weights: AppendBuffer | None, old_count: int, source: ArrayLike, row_count: int
) -> AppendBuffer | None:
    """A row that was written without `row_weight` has the weight 1."""
    if weights is None and source is None:
        return None
    new_weights = np.ones(row_count) if source is None else read_row_weights(source, row_count)
    return (weights or AppendBuffer(np.ones(old_count))).with_appended(new_weights)


class RowMetadata(NamedTuple):
    """Each field has one entry per row of the index, including removed rows."""

    ids: Ids
    attributes: Mapping[Hashable, KeyColumn]
    groups: KeyColumn | None = None
    times: KeyColumn | None = None
    weights: AppendBuffer | None = None  # float64; None means that every row has the weight 1

    @classmethod
    def create(cls, arguments: MetadataArguments, row_count: int) -> "RowMetadata":
        ids = Ids.generate(row_count) if arguments.ids is None else Ids.create(read_ids(arguments.ids, row_count))
        attributes = _read_attributes(arguments.attributes, row_count)
        groups, times = arguments.groups, arguments.times
        return cls(
            ids,
            {name: KeyColumn.from_column(column, describe_attribute(name)) for name, column in attributes.items()},
            None if groups is None else KeyColumn.from_column(read_values(groups, "groups", row_count), "groups"),
            None if times is None else KeyColumn.from_column(_read_times(times, row_count), "times"),
            read_weights(arguments.row_weight, row_count),
        )

    @staticmethod
    def check_empty(arguments: MetadataArguments) -> None:
        if arguments.ids is not None:
            read_ids(arguments.ids, 0)
        _read_attributes(arguments.attributes, 0)
        read_weights(arguments.row_weight, 0)

    def with_appended(
        self, arguments: MetadataArguments, row_count: int, removed: RemovedRows | None
    ) -> tuple["RowMetadata", Integers]:
        """Return the metadata with `row_count` rows appended, and the indices of the rows whose ids they replace."""
        ids = None if arguments.ids is None else read_ids(arguments.ids, row_count)
        attributes = _read_attributes(arguments.attributes, row_count)
        if attributes.keys() != self.attributes.keys():
            raise ValueError(f"attributes has {list(attributes)}, and the model's rows have {list(self.attributes)}")
        for name in "groups", "times":
            if (getattr(arguments, name) is None) != (getattr(self, name) is None):
                raise ValueError(f"{name} must be given to partial_fit if, and only if, they were given to fit")
        metadata = RowMetadata(
            self.ids.with_appended(ids, row_count),
            {
                name: column.append(attributes[name], describe_attribute(name))
                for name, column in self.attributes.items()
            },
            self.groups and self.groups.append(read_values(arguments.groups, "groups", row_count), "groups"),
            self.times and self.times.append(_read_times(arguments.times, row_count), "times"),
            _append_weights(self.weights, self.ids.row_count, arguments.row_weight, row_count),
        )
        if ids is None or (ids.dtype.kind == "i" and ids.min() >= self.ids.next_id):
            return metadata, np.empty(0, np.int64)
        replaced_indices = self.ids.find_indices(ids, removed)
        return metadata, replaced_indices[replaced_indices >= 0]

    def take(self, indices: Integers) -> "RowMetadata":
        return RowMetadata(
            self.ids.take(indices),
            {name: column.take(indices) for name, column in self.attributes.items()},
            self.groups and self.groups.take(indices),
            self.times and self.times.take(indices),
            self.weights and AppendBuffer(self.weights.array[indices]),
        )

    def list_columns(self) -> list[KeyColumn | None]:
        return [self.ids.column, self.groups, self.times, *self.attributes.values()]

    def prepare_like(self, previous: "RowMetadata") -> None:
        """Sort the keys that were sorted before a write, so that no query has to."""
        if previous.ids.column:
            self.ids.get_column()
        for column, previous_column in zip(self.list_columns(), previous.list_columns(), strict=True):
            if column and previous_column:
                column.keys.prepare_like(previous_column.keys)
