"""A column of integer keys, one per row, that supports range lookups by binary search."""

import math
from typing import TypeAlias

import numpy as np

from knn_native._types import Integers
from knn_native._utils.append_buffer import AppendBuffer

# The sorted keys of a prefix of the rows, and their row indices. The remaining rows, the tail, are scanned linearly.
SortedKeys: TypeAlias = tuple[Integers, Integers]
MIN_KEY = -(2**63)
MAX_KEY = 2**63 - 1
_EMPTY_SORT: SortedKeys = (np.empty(0, np.int64), np.empty(0, np.int64))


def get_max_tail_rows(row_count: int) -> int:
    """Return how many appended rows may wait for a merge. A merge costs O(row_count), so a row's share is O(sqrt)."""
    return 64 + 4 * math.isqrt(row_count)


def exclude_ranges(lows: Integers, highs: Integers, min_key: int = MIN_KEY) -> tuple[Integers, Integers]:
    """Return two ranges for each inclusive range: the keys from `min_key` that are below it, and those above it."""
    outer_lows = np.full((len(lows), 2), min_key, np.int64)
    outer_highs = np.full((len(lows), 2), MAX_KEY, np.int64)
    outer_highs[:, 0] = lows - 1
    outer_lows[:, 1] = highs + 1
    outer_highs[lows == MIN_KEY, 0] = outer_highs[highs == MAX_KEY, 1] = MIN_KEY  # in place of a wrapped integer
    outer_lows[lows == MIN_KEY, 0] = outer_lows[highs == MAX_KEY, 1] = MAX_KEY
    return outer_lows, outer_highs


class Keys:
    """An immutable `array` of keys. It is sorted on first use, and again when the tail exceeds O(sqrt(n)) rows."""

    def __init__(
        self, buffer: AppendBuffer, cached: SortedKeys = _EMPTY_SORT, shared_cache: list[SortedKeys] | None = None
    ) -> None:
        """`shared_cache` is shared by a chain of appended versions, so that later versions reuse a reader's sort."""
        self.buffer = buffer
        self.array = buffer.array
        self._sorted = cached
        self._min_sorted_count = len(self.array) - get_max_tail_rows(len(self.array))
        self._shared_cache = shared_cache or [cached]
        self._transferable_cache = [self._shared_cache]  # popped by the first `with_appended`

    @classmethod
    def create(cls, keys: Integers) -> "Keys":
        return cls(AppendBuffer(keys))

    def with_appended(self, keys: Integers) -> "Keys":
        try:
            shared_cache = self._transferable_cache.pop()
        except IndexError:
            shared_cache = None
        return Keys(self.buffer.with_appended(keys), self._get_cached_sort(), shared_cache)

    def with_renumbered(self, keys: Integers) -> "Keys":
        """Return new `keys` for the same rows. They must be in the same order, so the sort is reused."""
        order = self._get_cached_sort()[1]
        return Keys(AppendBuffer(keys), (keys[order], order))

    def prepare_like(self, previous: "Keys") -> None:
        """Sort now if the keys before a write were sorted, so that the writer bears the cost instead of a query."""
        if len(previous._get_cached_sort()[1]):
            self.get_sorted()

    def get_complete_sort(self) -> SortedKeys:
        """Return `get_sorted()` with no tail."""
        return self._merge_tail(self._get_cached_sort())

    def _get_cached_sort(self) -> SortedKeys:
        cached_sort = self._shared_cache[0]
        return cached_sort if len(self._sorted[1]) < len(cached_sort[1]) <= len(self.array) else self._sorted

    def get_sorted(self) -> SortedKeys:
        """Return the sorted keys and their row indices. Racing threads compute equal values, so there is no lock."""
        if len(self._sorted[1]) >= self._min_sorted_count:
            return self._sorted
        cached = self._get_cached_sort()
        return cached if len(cached[1]) >= self._min_sorted_count else self._merge_tail(cached)

    def _merge_tail(self, cached: SortedKeys) -> SortedKeys:
        keys, order = cached
        row_count = len(self.array)
        if len(order) == row_count:
            return cached
        tail = len(order) + self.array[len(order) :].argsort(kind="stable")
        keys = np.append(keys, self.array[tail])
        order = np.append(order, tail)
        merge_order = keys.argsort(kind="stable")  # a linear-time merge of the two sorted runs
        self._sorted = (keys[merge_order], order[merge_order].astype(np.int64, copy=False))
        if row_count > len(self._shared_cache[0][1]):
            self._shared_cache[0] = self._sorted
        return self._sorted

    def find_rows(self, search_keys: Integers) -> Integers:
        """Return the indices of the rows whose key is in `search_keys`, which must be distinct."""
        keys, order = self.get_sorted()
        starts = keys.searchsorted(search_keys)
        stops = keys.searchsorted(search_keys, "right")
        tail = self.array[len(order) :]
        if len(search_keys) == 1:
            return np.concatenate([order[starts[0] : stops[0]], len(order) + (tail == search_keys[0]).nonzero()[0]])
        counts = stops - starts
        positions = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
        return np.concatenate([order[positions], len(order) + np.isin(tail, search_keys).nonzero()[0]])
