"""Names categories, and matches values to them regardless of type, case and spacing."""

import copy
import datetime
import decimal
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from knn_native._columns.column import DATE_DTYPE, Column
from knn_native._columns.missing import (
    BLANK_ONLY,
    MISSING_CATEGORY_WORDS,
    MissingMarkers,
    add_float32_markers,
    infer_missing_words,
)
from knn_native._columns.names import normalize_name
from knn_native._columns.objects import count_microseconds, encode_values, get_kind
from knn_native._columns.sources import CATEGORY, list_values
from knn_native._types import Array, Floats, Integers
from knn_native._utils.persistent import PersistentDict

UNSEEN = -1.0  # the code of a value that matches no category
MAX_CATEGORIES_WITHOUT_REPEATS = 10
_DECIMAL = re.compile(r"([-+]?)0*(\d+)(?:\.(\d*?)0*|,0+)?", re.ASCII)
_SMALL_FLOAT = re.compile(r"-?\d(\.\d+)?e-\d{1,3}", re.ASCII)  # as `repr` writes numbers below 1e-4
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]000")
_INTERVAL = re.compile(r"([(\[])([^,]+), ([^,]+)([)\]])")
_BOOLEANS = {"true": "1", "false": "0"}


def format_category(value: Any) -> str:
    """Return the category name of `value`, which does not depend on its numeric or temporal type."""
    if isinstance(value, str):
        return str.strip(value)
    kind = get_kind(type(value))
    if kind == "number" and isinstance(value, decimal.Decimal):
        return _normalize_decimal(f"{value:f}")
    if kind == "number":
        return str(int(value) if value % 1 == 0 else float(value))
    if kind == "date":
        return str(np.datetime_as_string(np.array(count_microseconds(value)).view(DATE_DTYPE), "auto"))
    return str(datetime.timedelta(microseconds=count_microseconds(value)) if kind == "duration" else value)


def _normalize_decimal(text: str) -> str:
    """Return a decimal number without leading or trailing zeros, and any other text unchanged."""
    if _SMALL_FLOAT.fullmatch(text):
        text = f"{decimal.Decimal(text):f}"
    if (match := _DECIMAL.fullmatch(text)) is None:
        return text
    sign, integer, fraction = match.groups()
    return sign.lstrip("+") + integer + (f".{fraction}" if fraction else "")


def normalize_category(name: str, merges_thousands: bool = False) -> str:
    """Return the key that is common to all spellings of a category. It ignores case, spacing and a final full stop.

    Numbers are compared by value, so 007 is 7.0 and true is 1. 1,000 is not 1, unless `merges_thousands`.
    """
    text = normalize_name(name).rstrip(".")
    if interval := _INTERVAL.fullmatch(text):
        opening, low, high, closing = interval.groups()
        return f"{opening}{_normalize_decimal(low)}, {_normalize_decimal(high)}{closing}"
    if _THOUSANDS.fullmatch(text) and not merges_thousands:
        return text
    return _BOOLEANS.get(text) or _normalize_decimal(text)


def is_declared_marker(name: str, markers: MissingMarkers) -> bool:
    """Return whether the category `name` is one of `markers`, as text or by numeric value."""
    if name.lower() in markers.words:
        return True
    if not markers.numbers or "," in name or not _DECIMAL.fullmatch(_normalize_decimal(name)):
        return False
    return float(name) in add_float32_markers(markers.numbers)


def to_categories(column: Column, markers: MissingMarkers, missing_words: frozenset[str] | None = None) -> Column:
    """Return `column` as categories, with a distinct name for each entry. `missing_words` is inferred by default."""
    is_declared = column.kind == "category"
    if not column.has_dictionary:
        is_missing = column.find_missing()
        distinct_values, codes = np.unique(column.values[~is_missing], return_inverse=True)
        row_codes = np.full(len(is_missing), -1, np.int64)
        row_codes[~is_missing] = codes
        column = Column(CATEGORY, row_codes, dictionary=list_values(Column(column.type, distinct_values)))
    names = ["" if entry is None else format_category(entry) for entry in column.dictionary]
    if missing_words is None:
        has_blanks = "" in names or bool(column.find_missing().any())
        missing_words = BLANK_ONLY if is_declared else infer_missing_words(names, has_blanks)
    present_names = dict.fromkeys(name for name in names if name not in missing_words)
    if markers.words:
        present_names = dict.fromkeys(name for name in present_names if not is_declared_marker(name, markers))
    if len(present_names) == len(names):
        return Column(CATEGORY, column.values, dictionary=names)
    codes_by_name = dict(zip(present_names, itertools.count()))
    new_codes = np.array([*(codes_by_name.get(name, -1) for name in names), -1], np.int64)
    return Column(CATEGORY, new_codes[column.values], dictionary=list(codes_by_name))


def has_repeats(column: Column, min_fraction: float = 0.1) -> bool:
    """Return whether the average category has two rows, or `min_fraction` of the rows are in repeated categories."""
    counts = column.count_entries()
    return bool(2 * np.count_nonzero(counts) <= counts.sum() or counts[counts > 1].sum() >= min_fraction * counts.sum())


def is_free_text(column: Column) -> bool:
    """Return whether the categories are too numerous, and too rarely repeated, to learn from."""
    return len(column.dictionary) > MAX_CATEGORIES_WITHOUT_REPEATS and not has_repeats(column, min_fraction=0.55)


def _round_to_float32(name: str) -> tuple[float, bool] | None:
    """Return the float32 nearest to `name` and whether it is exact, or None unless `name` is a decimal fraction."""
    is_fraction = ("." in name and _DECIMAL.fullmatch(name)) or _SMALL_FLOAT.fullmatch(name)
    if not is_fraction or abs(number := float(name)) > 1e38:
        return None
    rounded = float(np.float32(number))
    return rounded, rounded == number


class CategoryIndex:
    """A model's categories for one column. `aliases` has the codes of spellings whose key is ambiguous.

    It is immutable, and adding or erasing a category does not copy the others. An erased category keeps its code until
    `compact`. Its name is blank, and matches no value.
    """

    def __init__(
        self, names: Sequence[str] = (), aliases: Mapping[str, int] | None = None, merges_thousands: bool = False
    ) -> None:
        """`merges_thousands` is for a model in which "1,000" was learned as the category "1"."""
        self.code_count = len(names)
        self.aliases = dict(aliases or {})
        self.merges_thousands = merges_thousands
        codes = {name: float(code) for code, name in enumerate(names) if name}
        self.codes = PersistentDict(codes | {name: float(code) for name, code in self.aliases.items()})
        self._initial_names = list(names)
        self._changed_names: PersistentDict[int, str] = PersistentDict({})  # by code
        # Built on first use, without a lock: racing threads build equal tables.
        self._names: list[str] | None = self._initial_names
        self._codes_by_key: PersistentDict[str | float, list[float]] | None = None

    @property
    def names(self) -> list[str]:
        """The name of each code. After a write this list is built again, so writes and queries use `get_name`."""
        if self._names is None:
            self._names = list(map(self.get_name, range(self.code_count)))
        return self._names

    def get_name(self, code: float) -> str:
        name = self._changed_names.get(int(code))
        return self._initial_names[int(code)] if name is None else name

    def _list_keys(self, name: str) -> list[str | float]:
        if not name:
            return []
        key = normalize_category(name, self.merges_thousands)
        rounded = _round_to_float32(name)
        return [key, rounded[0]] if rounded else [key]

    def _get_candidates(self, key: str | float) -> list[float]:
        if self._codes_by_key is None:
            codes_by_key: dict[str | float, list[float]] = {}
            for code, name in enumerate(self.names):
                for name_key in self._list_keys(name):
                    codes_by_key.setdefault(name_key, []).append(float(code))
            self._codes_by_key = PersistentDict(codes_by_key)
        return self._codes_by_key.get(key) or []

    def _with_changes(self, names_by_code: Mapping[int, str], aliases: dict[str, int]) -> "CategoryIndex":
        """Return an index with these `aliases`, in which new codes get names and known codes get blank ones."""
        index = copy.copy(self)
        index.code_count = max(self.code_count, max(names_by_code, default=-1) + 1)
        index.aliases = aliases
        index._changed_names = self._changed_names.with_items(names_by_code)
        index._names = None
        codes: dict[str, float | None] = {}
        codes_by_key: dict[str | float, list[float] | None] = {}
        for code, new_name in names_by_code.items():
            name = self.get_name(code) if code < self.code_count else new_name
            codes[name] = float(code) if new_name else None
            for key in self._list_keys(name) if index._codes_by_key else ():
                candidates = (codes_by_key[key] or []) if key in codes_by_key else self._get_candidates(key)
                others = [candidate for candidate in candidates if candidate != code]
                codes_by_key[key] = [*others, float(code)] if new_name else others or None
        codes |= dict.fromkeys(self.aliases.keys() - aliases.keys())
        codes |= {alias: float(aliases[alias]) for alias in aliases.keys() - self.aliases.keys()}
        index.codes = self.codes.with_items(codes)
        index._codes_by_key = index._codes_by_key and index._codes_by_key.with_items(codes_by_key)
        return index

    def _with_names(self, new_names: Sequence[str], aliases: Mapping[str, str]) -> "CategoryIndex":
        """Append `new_names`. `aliases` maps further spellings to names."""
        new_codes = dict(zip(new_names, itertools.count(self.code_count)))
        alias_codes = {
            alias: new_codes[name] if name in new_codes else int(self.find_code(name))
            for alias, name in aliases.items()
        }
        return self._with_changes(dict(enumerate(new_names, self.code_count)), self.aliases | alias_codes)

    def without_codes(self, codes: Sequence[int]) -> "CategoryIndex":
        """Erase the names and aliases of these categories. The other categories keep their codes."""
        blank_names = dict.fromkeys(codes, "")
        aliases = {alias: code for alias, code in self.aliases.items() if code not in blank_names}
        return self._with_changes(blank_names, aliases)

    def compact(self, codes: Integers) -> tuple["CategoryIndex", Integers]:
        """Return an index of only the categories in `codes`, in the order of a new fit, and `codes` renumbered."""
        used_codes = np.flatnonzero(np.bincount(codes)).tolist()
        used_codes.sort(key=lambda code: _get_sort_key(self.names[code]))
        new_codes = np.full(len(self.names), -1, np.int64)
        new_codes[used_codes] = np.arange(len(used_codes))
        aliases = {alias: int(new_codes[code]) for alias, code in self.aliases.items() if new_codes[code] >= 0}
        names = [self.names[code] for code in used_codes]
        return CategoryIndex(names, aliases, self.merges_thousands), new_codes[codes]

    def find_code(self, name: str) -> float:
        """Return NaN for a missing value, and UNSEEN for a name that matches no category, or several."""
        if (code := self.codes.get(name)) is not None:
            return code
        key = normalize_category(name, self.merges_thousands)
        candidates = self._get_candidates(key) if key else []
        if not key or name in MISSING_CATEGORY_WORDS:  # "na" matches the category "NA", but not "Na"
            candidates = [code for code in candidates if self.get_name(code) in MISSING_CATEGORY_WORDS]
            if not candidates:
                return math.nan
        if not candidates and (rounded := _round_to_float32(name)):
            # A float32 equals the numbers that round to it. Two longer decimals that round alike stay different.
            candidates = self._get_candidates(rounded[0])
            candidates = [code for code in candidates if rounded[1] or float(self.get_name(code)) == rounded[0]]
        if len(candidates) > 1:
            candidates = [code for code in candidates if self.get_name(code).strip() == name]
        return candidates[0] if len(candidates) == 1 else UNSEEN

    def encode(self, column: Column) -> Floats:
        """Return the code of each row of a column from `to_categories`."""
        return np.array([*map(self.find_code, column.dictionary), math.nan])[column.values]

    def extend(self, column: Column, targets: Array, get_stored_targets: Callable[[float], Array]) -> "CategoryIndex":
        """Return an index that also has the new categories of the training rows in `column`.

        A spelling is merged into the most frequent one with the same key, unless their targets differ.
        `get_stored_targets` returns the targets of the earlier rows that have a given code.
        """
        counts = column.count_entries()
        # The missing words of the first training table are already removed from `column`.
        missing_words: frozenset[str] = frozenset()
        if self.code_count and not MISSING_CATEGORY_WORDS.isdisjoint(column.dictionary):
            stored_names = map(self.get_name, reversed(range(self.code_count)))
            missing_words = infer_missing_words(itertools.chain(column.dictionary, stored_names))
        entries_by_key: dict[str, list[int]] = {}
        for entry, name in enumerate(column.dictionary):
            key = normalize_category(name, self.merges_thousands)
            is_missing = self.code_count > 0 and (not key or name in missing_words) and math.isnan(self.find_code(name))
            if counts[entry] and self.codes.get(name) is None and not is_missing:
                entries_by_key.setdefault(key, []).append(entry)
        get_targets = _group_targets(column.values, counts, targets)
        new_names: list[str] = []
        merged_into: dict[str, str] = {}
        for key, entries in entries_by_key.items():
            stored_codes = self._get_candidates(key) if self.code_count else []
            if len(entries) == 1 and not stored_codes:
                name = column.dictionary[entries[0]]
                if not (self.code_count and self.find_code(name) >= 0):
                    new_names.append(name)
                continue
            targets_by_name = {self.get_name(code): get_stored_targets(code) for code in stored_codes}
            key_aliases = {}
            for entry in sorted(entries, key=lambda entry: (-counts[entry], column.dictionary[entry])):
                name = column.dictionary[entry]
                entry_targets = get_targets(entry)
                for other_name, other_targets in targets_by_name.items():
                    if not are_targets_different(other_targets, entry_targets):
                        key_aliases[name] = other_name
                        break
                else:
                    targets_by_name[name] = entry_targets
                    new_names.append(name)
            if len(targets_by_name) > 1:
                merged_into |= key_aliases
        if not (new_names or merged_into):
            return self
        return self._with_names(sorted(new_names, key=_get_sort_key), merged_into)


def _get_sort_key(name: str) -> tuple[str, str]:
    return normalize_name(name), name


def _group_targets(codes: Integers, counts: Integers, targets: Array) -> Callable[[int], Array]:
    """Return a function from a code to its rows' targets. The rows are sorted once, on its first call."""
    groups: list[Array] = []

    def get_targets(code: int) -> Array:
        if not groups:
            ordered = targets[codes.argsort(kind="stable")]
            groups.extend(np.split(ordered[len(codes) - counts.sum() :], counts.cumsum()))
        return groups[code]

    return get_targets


def are_targets_different(first: Array, second: Array) -> bool:
    """Compare two samples of targets. Floats are numbers, and any other dtype is class labels."""
    if not (len(first) and len(second)):
        return False
    pooled = np.concatenate([first, second])
    if pooled.dtype.kind != "f":  # compare the frequencies of the class in which the samples differ most
        codes, classes = encode_values(pooled.tolist())
        counts = [np.bincount(sample, minlength=len(classes)) for sample in np.split(codes, [len(first)])]
        class_code = np.abs(counts[0] / len(first) - counts[1] / len(second)).argmax()
        return _are_means_different(codes == class_code, len(first))
    # Heavy tails inflate the variance of the values, but not that of their ranks. Ties get their mean rank, doubled.
    ordered = np.sort(pooled)
    ranks = ordered.searchsorted(pooled, "left") + ordered.searchsorted(pooled, "right")
    return _are_means_different(pooled, len(first)) or _are_means_different(ranks, len(first))


def _are_means_different(pooled: Array, first_count: int) -> bool:
    """Compare the first `first_count` values with the rest by Student's t-test, at about the 0.1% level."""
    if pooled.min() == pooled.max():
        return False
    samples = np.split(pooled / np.abs(pooled).max(), [first_count])
    means = [math.fsum(sample.tolist()) / len(sample) for sample in samples]
    residuals = np.concatenate([samples[0] - means[0], samples[1] - means[1]])
    degrees_of_freedom = max(1, len(pooled) - 2)
    pooled_variance = math.fsum(np.square(residuals).tolist()) / degrees_of_freedom
    variance = pooled_variance * (1 / len(samples[0]) + 1 / len(samples[1]))
    difference = means[0] - means[1]
    return difference * difference > (11 + 44 / degrees_of_freedom) * variance
