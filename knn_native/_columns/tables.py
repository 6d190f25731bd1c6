"""Extracts the named columns from a frame, a dict of columns, a list of dicts, or a table without names."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from knn_native._columns import frames
from knn_native._columns.column import Column
from knn_native._columns.names import match_names, normalize_name
from knn_native._types import ArrayLike
from knn_native._utils.text import escape_text


class Table(NamedTuple):
    sources: dict[str, ArrayLike]
    row_count: int
    has_names: bool = True  # otherwise its columns are called x0, x1, ... and are matched by position


def read_table(X: ArrayLike, training_names: Collection[str] = (), required_names: Collection[str] = ()) -> Table:
    """Return the columns of `X`. Each dict in a list is matched to a fitted model's `training_names`."""
    if type(X) is Table:
        return X
    if frames.detect_container(X) == "sparse":
        raise TypeError("X is sparse; KNeighborsRegressor and KNeighborsClassifier take sparse rows")
    if hasattr(type(X), "collect"):
        raise TypeError("X is a lazy frame; pass X.collect()")
    X = frames.load_stream(X)
    if isinstance(X, Iterator):
        X = list(X)
    if isinstance(X, list | tuple) and X and all(isinstance(row, Mapping) for row in X):
        return Table(_transpose_records(X, training_names, required_names), len(X))
    named_sources = X if isinstance(X, Mapping) else frames.get_named_columns(X)
    if named_sources is None:
        array = X if isinstance(X, np.ndarray) else np.array(X, object)
        if array.ndim != 2:
            raise ValueError(
                f"X has the shape {array.shape}. Reshape your data into a frame, a dict of columns or a 2-D table"
            )
        array = array if hasattr(array, "mask") else np.asarray(array)
        return Table({f"x{index}": column for index, column in enumerate(array.T)}, len(array), has_names=False)
    sources = {str(name): frames.load_stream(source) for name, source in named_sources.items()}
    if len(sources) < len(named_sources):
        raise ValueError("X has two columns whose names are the same as text")
    if not isinstance(X, Mapping):
        return Table(sources, len(X))
    lengths = {name: _count_rows(source) for name, source in sources.items() if not is_scalar(source)}
    if sources and not lengths:
        raise TypeError("X must have one value for each row in each column; predict_one takes a single row")
    if len(set(lengths.values())) > 1:
        shortest_name = min(lengths, key=lengths.__getitem__)
        longest_name = max(lengths, key=lengths.__getitem__)
        raise ValueError(
            f"X has {lengths[shortest_name]} values in {shortest_name!r}, "
            f"and {lengths[longest_name]} in {longest_name!r}"
        )
    return Table(sources, max(lengths.values(), default=0))


def is_scalar(source: ArrayLike) -> bool:
    if type(source) is np.ndarray:
        return not source.ndim
    if frames.detect_container(source):
        return False
    return isinstance(source, str | bytes) or not hasattr(source, "__len__") or getattr(source, "shape", None) == ()


def _count_rows(source: ArrayLike) -> int:
    return len(source.values if type(source) is Column else source)


def _transpose_records(
    records: Sequence[Mapping[Hashable, Any]], training_names: Collection[str], required_names: Collection[str]
) -> dict[str, ArrayLike]:
    """Convert `records` to columns. Each record's keys are matched independently, and an absent key is missing."""
    layouts = dict.fromkeys(map(tuple, records))
    if len(layouts) == 1:
        keys = next(iter(layouts))
        sources = {str(key): [record[key] for record in records] for key in keys}
        if len(sources) == len(keys):
            return sources
    names = dict.fromkeys(chain(training_names, _merge_spellings(layouts, training_names)))
    keys_by_layout = {layout: match_keys(layout, names, "a dict in X") for layout in layouts}
    _check_for_misspelled_keys(keys_by_layout, training_names, required_names)
    keys_by_record = [keys_by_layout[tuple(record)] for record in records]
    matched_names = set(chain.from_iterable(keys_by_layout.values()))
    return {
        name: [
            record[keys[name]] if name in keys else None for record, keys in zip(records, keys_by_record, strict=True)
        ]
        for name in names
        if name in matched_names
    }


def _merge_spellings(layouts: Collection[tuple[Hashable, ...]], training_names: Collection[str]) -> list[str]:
    """Return a name for each key not in `training_names`. Spellings are merged unless one record has several."""
    spellings = dict.fromkeys(map(normalize_name, training_names), "")
    names = []
    for layout in layouts:
        normalized = list(map(normalize_name, layout))
        has_duplicates = len(set(normalized)) < len(normalized)
        for key, spelling in zip(layout, normalized, strict=True):
            if spelling not in spellings or (has_duplicates and spellings[spelling] and normalized.count(spelling) > 1):
                spellings[spelling] = str(key)
                names.append(str(key))
    return names


def _check_for_misspelled_keys(
    keys_by_layout: Mapping[tuple[Hashable, ...], Mapping[str, Hashable]],
    training_names: Collection[str],
    required_names: Collection[str],
) -> None:
    """Raise if a record lacks a required key, and has an unknown key that no complete record has."""
    required = set(required_names)
    complete_layouts = [layout for layout, keys in keys_by_layout.items() if required <= keys.keys()]
    valid_keys = set(chain.from_iterable(complete_layouts))
    for layout, keys in keys_by_layout.items() if complete_layouts else ():
        valid_keys.update(key for name, key in keys.items() if name in training_names)
        if unknown_keys := [key for key in layout if key not in valid_keys]:
            absent_name = min(required - keys.keys())
            raise ValueError(
                f"a dict in X has no value for {absent_name!r}, and has the unknown key {unknown_keys[0]!r}"
            )


def match_keys(keys: Collection[Hashable], names: Collection[str], owner: str) -> dict[str, Hashable]:
    """Return the key that matches each of `names`, omitting names with no match."""
    matches = match_names(keys, names)
    for name, matching_keys in matches.items():
        if len(matching_keys) > 1:
            raise ValueError(
                f"{owner} has both {matching_keys[0]!r} and {matching_keys[1]!r}, and either could be {name!r}"
            )
    return {name: matching_keys[0] for name, matching_keys in matches.items()}


def describe_absent_columns(owner: str, names: Sequence[str]) -> str:
    return f"{owner} has no value for {escape_text(', '.join(names[:20]))}; pass an empty value to impute it"
