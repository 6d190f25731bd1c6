"""Persistent containers: an update returns a new version, and leaves the old one to its readers.

A version is a shared base and a dict of changes. The changes are merged into a new base when they outnumber the square
root of its size, so an update takes amortised O(sqrt(size)) time where a copy would take O(size).
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from knn_native._types import Array, Integers

KeyT = TypeVar("KeyT")
ValueT = TypeVar("ValueT")


def compute_change_limit(base_size: int) -> int:
    """Return the number of changes above which they are merged into the base."""
    return math.isqrt(base_size)


class PersistentDict(Generic[KeyT, ValueT]):
    """No value is None, which marks a deleted key."""

    def __init__(self, base: dict[KeyT, ValueT], changes: dict[KeyT, ValueT | None] | None = None) -> None:
        self._base = base
        self._changes = changes or {}
        self.get: Callable[[KeyT], ValueT | None] = self._get_with_changes if changes else base.get

    def __reduce__(self) -> tuple[object, ...]:
        return PersistentDict, (self._base, self._changes)

    def _get_with_changes(self, key: KeyT) -> ValueT | None:
        return self._changes[key] if key in self._changes else self._base.get(key)

    def with_items(self, items: Mapping[KeyT, ValueT | None]) -> "PersistentDict[KeyT, ValueT]":
        changes = {**self._changes, **items}
        if len(changes) <= compute_change_limit(len(self._base)):
            return PersistentDict(self._base, changes)
        base = self._base.copy()
        for key, value in changes.items():
            if value is None:
                base.pop(key, None)
            else:
                base[key] = value
        return PersistentDict(base)


class PersistentCounter:
    """An integer for each non-negative index, which is 0 by default. With the dtype `object`, it is unbounded."""

    def __init__(self, base: Array, changes: dict[int, int] | None = None) -> None:
        self._base = base
        self._changes = changes or {}

    def get_count(self, index: int) -> int:
        if index in self._changes:
            return self._changes[index]
        return int(self._base[index]) if index < len(self._base) else 0

    def with_added(self, indices: Integers, increments: Array | int) -> "PersistentCounter":
        """Add `increments` at `indices`, which may repeat."""
        if len(self._changes) + len(indices) > 16 + compute_change_limit(len(self._base)):
            size = max(len(self._base), max(self._changes, default=-1) + 1, int(indices.max(initial=-1)) + 1)
            base = self.to_array(size)
            np.add.at(base, indices, increments)
            return PersistentCounter(base)
        counter = PersistentCounter(self._base, self._changes.copy())
        amounts: Any = [increments] * len(indices) if isinstance(increments, int) else increments.tolist()
        for index, amount in zip(indices.tolist(), amounts, strict=True):
            counter._changes[index] = counter.get_count(index) + amount
        return counter

    def to_array(self, size: int) -> Array:
        """Return a new array of `size` counts. `size` must exceed every index that was used."""
        counts = np.zeros(size, self._base.dtype)
        counts[: len(self._base)] = self._base
        for index, count in self._changes.items():
            counts[index] = count
        return counts
