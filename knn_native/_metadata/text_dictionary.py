"""Assigns each distinct string an integer key, such that keys are in the order of their strings' code points."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from knn_native import _native
from knn_native._search.keys import MAX_KEY
from knn_native._types import Array, Integers

# The string of rank r in a table has the key (r + 1) << KEY_SHIFT. The keys in between are for appended strings.
KEY_SHIFT = 31
_GAP_MASK = (1 << KEY_SHIFT) - 1
_KEY_STEP = 1 << 15


def ranks_to_keys(ranks: Integers) -> Integers:
    return (ranks + 1) << KEY_SHIFT


class TextTable(NamedTuple):
    """Strings as UTF-8 bytes, so that a mapped model needs no Python object for them."""

    data: Array
    offsets: Integers

    @classmethod
    def encode(cls, texts: list[str]) -> "TextTable":
        return cls(*_native.kernels.encode_texts(texts))

    @property
    def text_count(self) -> int:
        return len(self.offsets) - 1

    def take(self, indices: Integers) -> "TextTable":
        return TextTable(*_native.kernels.gather_texts(self.data, self.offsets, indices))

    def concatenate(self, other: "TextTable") -> "TextTable":
        offsets = np.concatenate([self.offsets, other.offsets[1:] + len(self.data)])
        return TextTable(np.concatenate([self.data, other.data]), offsets)


class TextDictionary(NamedTuple):
    """A sorted table of distinct strings, and the few that were appended since it was built."""

    table: TextTable
    appended_texts: Sequence[str] = ()  # sorted
    appended_keys: Sequence[int] = ()

    @classmethod
    def create(cls, texts: list[str]) -> tuple["TextDictionary", Integers]:
        """Return the dictionary of `texts`, which may repeat, and their keys."""
        table = TextTable.encode(texts)
        ranks = _native.kernels.rank_texts(*table)
        representatives = np.empty(ranks.max(initial=-1) + 1, np.int64)
        representatives[ranks] = np.arange(len(ranks))
        return cls(table.take(representatives)), ranks_to_keys(ranks)

    def find_adjacent_keys(self, text: str) -> tuple[int, int]:
        """Return the keys of the last string <= `text` and the first >= `text`. They are equal if it is present."""
        table, appended_texts, appended_keys = self
        rank, is_found = _native.kernels.find_text(table.data, table.offsets, text)
        lower_key = rank << KEY_SHIFT
        upper_key = lower_key + (1 << KEY_SHIFT)
        if is_found:
            return upper_key, upper_key
        position = bisect_left(appended_texts, text)
        if position < len(appended_texts):
            if appended_texts[position] == text:
                return appended_keys[position], appended_keys[position]
            upper_key = min(upper_key, appended_keys[position])
        return max(lower_key, appended_keys[position - 1] if position else 0), upper_key

    def find_key_bounds(self, texts: Sequence[str]) -> tuple[Integers, Integers]:
        """Return the two results of `find_adjacent_keys` for each string."""
        if len(texts) == 1:  # NumPy's calls would take most of a one-row write's time
            keys = np.array(self.find_adjacent_keys(texts[0]), np.int64)
            return keys[:1], keys[1:]
        ranks, is_found = _native.kernels.find_texts(self.table.data, self.table.offsets, list(texts))
        lower_keys = (ranks + is_found) << KEY_SHIFT
        upper_keys = ranks_to_keys(ranks)
        for index in np.flatnonzero(~is_found).tolist() if self.appended_keys else ():
            lower_keys[index], upper_keys[index] = self.find_adjacent_keys(texts[index])
        return lower_keys, upper_keys

    def decode(self, keys: Integers) -> list[Any]:
        """Return the string of each key, or None for a negative key."""
        is_appended = keys & _GAP_MASK if self.appended_keys else None
        ranks = (keys >> KEY_SHIFT) - 1
        texts = _native.kernels.decode_texts(self.table.data, self.table.offsets, ranks)
        for position in () if is_appended is None else np.flatnonzero(is_appended).tolist():
            texts[position] = self.appended_texts[bisect_left(self.appended_keys, keys.item(position))]
        return texts

    def with_inserted(self, texts: list[str], max_appended: int) -> "TextDictionary | None":
        """Add sorted `texts` that are absent, keeping every key. Return None if too many or no key is free."""
        if len(self.appended_texts) + len(texts) > max_appended:
            return None
        appended_texts = list(self.appended_texts)
        appended_keys = list(self.appended_keys)
        dictionary = TextDictionary(self.table, appended_texts, appended_keys)
        for text in texts:
            key = _choose_key(*dictionary.find_adjacent_keys(text))
            if key is None:
                return None
            position = bisect_left(appended_keys, key)
            appended_texts.insert(position, text)
            appended_keys.insert(position, key)
        return dictionary

    def rebuild(self, keys: Integers, new_texts: Sequence[str] = ()) -> tuple["TextDictionary", Integers]:
        """Return a dictionary with no appended strings, and `keys` renumbered for it. Negative keys are kept.

        It has only the strings of `keys`, and `new_texts`, which must be absent and distinct.
        """
        table_size = self.table.text_count
        appended_keys = np.array(self.appended_keys, np.int64)
        present = np.flatnonzero(keys >= 0)
        # Entries number the table's strings, then the appended strings, then the new ones.
        entries = (keys[present] >> KEY_SHIFT) - 1
        appended = np.flatnonzero(keys[present] & _GAP_MASK)
        entries[appended] = table_size + appended_keys.searchsorted(keys[present[appended]])
        extra_texts = [*self.appended_texts, *new_texts]
        is_used = np.zeros(table_size + len(extra_texts), bool)
        is_used[entries] = True
        is_used[table_size + len(appended_keys) :] = True
        extra_order = np.array(sorted(range(len(extra_texts)), key=extra_texts.__getitem__), np.int64)
        extra_ranks = self.find_key_bounds(extra_texts)[0][extra_order] >> KEY_SHIFT
        order = np.insert(np.arange(table_size, dtype=np.int64), extra_ranks, table_size + extra_order)
        order = order[is_used[order]]
        entry_keys = np.full(len(is_used), MAX_KEY, np.int64)
        entry_keys[order] = ranks_to_keys(np.arange(len(order), dtype=np.int64))
        new_keys = keys.copy()
        new_keys[present] = entry_keys[entries]
        return TextDictionary(self.table.concatenate(TextTable.encode(extra_texts)).take(order)), new_keys


def _choose_key(lower_key: int, upper_key: int) -> int | None:
    """Return a key strictly between the two, or None.

    Strings that arrive in order extend a run of appended keys. That takes a fixed step, since halving the gap would
    exhaust it after KEY_SHIFT strings.
    """
    half_gap = (upper_key - lower_key) // 2
    if not half_gap:
        return None
    is_lower_appended = bool(lower_key & _GAP_MASK)
    if is_lower_appended == bool(upper_key & _GAP_MASK):
        return lower_key + half_gap
    step = min(half_gap, _KEY_STEP)
    return lower_key + step if is_lower_appended else upper_key - step
