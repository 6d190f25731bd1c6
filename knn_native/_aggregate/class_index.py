"""The classes of one output, numbered so that adding or dropping a class changes no row.

A row stores its class's *code*, which is assigned in order of arrival and is stable until the model is compacted. A
class's *position* is its index in `classes_`. After a fit the two are equal, and the index is called canonical.
"""

import copy
from typing import Any, NamedTuple

import numpy as np

from knn_native._types import Array, Integers
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._utils.persistent import PersistentCounter, compute_change_limit
from knn_native._validation.labels import (
    check_same_family,
    convert_labels,
    encode_labels,
    find_common_dtype,
    find_label_codes,
    merge_classes,
)

RANKING_OVERHEAD = 2000  # the fixed cost of ranking one query's classes, in classes of a full ordering


class _SortedRun(NamedTuple):
    labels: Array
    codes: Integers

    def merge(self, other: "_SortedRun") -> "_SortedRun":
        """`other` has no label in common with this run."""
        if not (len(self.labels) and len(other.labels)):
            return self if len(self.labels) else other
        labels, own_positions = merge_classes(self.labels, other.labels)
        codes = np.full(len(labels), -1, np.int64)
        codes[own_positions] = self.codes
        codes[codes < 0] = other.codes
        return _SortedRun(labels, codes)


class ClassOrder(NamedTuple):
    classes: Array
    codes: Integers  # by position
    positions: Integers  # by code; a dropped class, which only removed rows have, gets any valid position


class ClassIndex:
    """Immutable. No update takes time in proportion to the number of classes, except to widen their dtype."""

    def __init__(self, classes: Array, is_sorted: bool) -> None:
        """`is_sorted` guarantees sorted, distinct classes. Classes that a user renamed may be neither."""
        self.labels = classes  # by code, including the dropped classes
        self.class_count = len(classes)  # excluding the dropped classes
        self.is_sorted = is_sorted
        self.is_canonical = True
        self._buffer = AppendBuffer(classes)
        self._runs: tuple[_SortedRun, ...] = ()  # once a class is added: the older labels, and the few recent ones
        self._dropped: PersistentCounter | None = None  # 1 for each dropped code
        # These two are caches, and threads that race to set them affect only speed.
        self._order: ClassOrder | None = None
        self._ranking_cost = 0

    def _copy_for_update(self) -> "ClassIndex":
        index = copy.copy(self)
        index.is_canonical = False
        index._order = None
        index._ranking_cost = 0
        return index

    def detect_sorted(self) -> "ClassIndex":
        """Return an index with `is_sorted` set if the labels are sorted and distinct. A saved file omits that flag."""
        if self.is_sorted or (encode_labels(self.labels)[1] != np.arange(len(self.labels))).any():
            return self
        index = copy.copy(self)
        index.is_sorted = True
        return index

    def get_order(self) -> ClassOrder:
        if self._order is None:
            code_count = len(self.labels)
            codes = self._runs[0].merge(self._runs[1]).codes if self._runs else np.arange(code_count, dtype=np.int64)
            if self._dropped:
                codes = codes[self._dropped.to_array(code_count)[codes] == 0]
            positions = np.zeros(code_count, np.int64)
            positions[codes] = np.arange(len(codes))
            self._order = ClassOrder(self.labels.take(codes), codes, positions)
        return self._order

    def get_classes(self) -> Array:
        return self.labels if self.is_canonical else self.get_order().classes

    def to_positions(self, codes: Integers) -> Integers:
        return codes if self.is_canonical else self.get_order().positions.take(codes)

    def order_by_position(self, values_by_code: Array) -> Array:
        return values_by_code if self.is_canonical else values_by_code.take(self.get_order().codes)

    def order_by_code(self, values_by_position: Array) -> Array:
        return values_by_position if self.is_canonical else values_by_position.take(self.get_order().positions)

    def rank_codes(self, codes: Integers) -> tuple[Integers, Integers]:
        """Return ranks for `codes` that are ordered as their positions are, and the code of each rank.

        Only the classes in `codes` are ranked, until that has cost as much as ordering all the classes once.
        """
        self._ranking_cost += RANKING_OVERHEAD + codes.size
        if self._ranking_cost >= len(self.labels) or not codes.size:
            order = self.get_order()
            return order.positions.take(codes), order.codes
        distinct_codes, inverse = np.unique(codes.ravel(), return_inverse=True)
        ranks = encode_labels(self.labels[distinct_codes])[1] if self._runs else np.arange(len(distinct_codes))
        return ranks[inverse].reshape(codes.shape), distinct_codes[ranks.argsort(kind="stable")]

    def find_codes(self, labels: Array) -> Integers:
        """Return each label's code, even if its class is dropped, or -1."""
        check_same_family(self.labels[0], labels[0])
        if labels.dtype != self.labels.dtype and find_common_dtype([self.labels[:1], labels]) == self.labels.dtype:
            labels = convert_labels(labels, self.labels.dtype)  # so that the classes need no conversion
        if not self._runs:
            return find_label_codes(self.labels, labels, self.is_sorted)
        codes = np.full(len(labels), -1, np.int64)
        for run in self._runs:
            if len(run.labels):
                indices = find_label_codes(run.labels, labels, is_sorted=True)
                codes = np.where(indices < 0, codes, run.codes[indices])
        return codes

    def list_dropped_codes(self, codes: Integers) -> list[int]:
        """Return those of `codes` whose classes are dropped."""
        dropped = self._dropped
        return [code for code in set(codes.tolist()) if code >= 0 and dropped.get_count(code)] if dropped else []

    def with_classes(self, labels: Array, codes: Integers) -> tuple["ClassIndex", Integers]:
        """Return an index that has `labels` as classes, and their codes. `codes` is `find_codes(labels)`.

        The index must be sorted, unless it already has every label.
        """
        index = self
        if dropped_codes := self.list_dropped_codes(codes):
            index = index._with_dropped_flags(dropped_codes, -1)
        is_new = codes < 0
        if not np.count_nonzero(is_new):
            return index, codes
        new_labels, new_positions = encode_labels(labels[is_new])
        codes = codes.copy()
        codes[is_new] = len(self.labels) + new_positions
        return index._with_new_labels(new_labels), codes

    def without_codes(self, codes: list[int]) -> "ClassIndex":
        return self._with_dropped_flags(codes, 1) if codes else self

    def _with_dropped_flags(self, codes: list[int], increment: int) -> "ClassIndex":
        index = self._copy_for_update()
        dropped = self._dropped or PersistentCounter(np.zeros(len(self.labels), np.int8))
        index._dropped = dropped.with_added(np.array(codes, np.int64), increment)
        index.class_count -= increment * len(codes)
        return index

    def _find_widened_dtype(self, labels: Array) -> np.dtype[Any]:
        dtype = self.labels.dtype
        if find_common_dtype([self.labels[:1], labels]) != dtype:
            dtype = find_common_dtype([self.labels, labels])
        return np.result_type(dtype)  # in native byte order

    def _with_new_labels(self, labels: Array) -> "ClassIndex":
        """`labels` are sorted and distinct, and have no codes yet."""
        code_count = len(self.labels)
        dtype = self._find_widened_dtype(labels)
        labels = convert_labels(labels, dtype)
        buffer = self._buffer if dtype == self.labels.dtype else AppendBuffer(convert_labels(self.labels, dtype))
        runs = self._runs
        if not runs:
            codes = np.arange(code_count, dtype=np.int64)
            runs = _SortedRun(self.labels, codes), _SortedRun(self.labels[:0], codes[:0])
        older, recent = (run._replace(labels=convert_labels(run.labels, dtype)) for run in runs)
        recent = recent.merge(_SortedRun(labels, np.arange(code_count, code_count + len(labels), dtype=np.int64)))
        if len(recent.labels) > compute_change_limit(code_count):
            older = older.merge(recent)
            recent = _SortedRun(recent.labels[:0], recent.codes[:0])
        index = self._copy_for_update()
        index._runs = older, recent
        index._buffer = buffer.with_appended(labels)
        index.labels = index._buffer.array
        index.class_count += len(labels)
        return index
