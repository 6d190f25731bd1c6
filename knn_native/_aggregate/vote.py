"""Counts neighbours' votes. Weights are added nearest first, and a tied vote goes to the first class."""

from typing import NoReturn

import numpy as np

from knn_native._aggregate.class_index import ClassIndex
from knn_native._aggregate.class_totals import ClassCounts, ClassWeightTotals, split_outputs
from knn_native._aggregate.sums import sum_in_order
from knn_native._aggregate.targets import Targets
from knn_native._search.removed import RemovedRows
from knn_native._types import Array, Floats, Integers
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._utils.persistent import PersistentCounter
from knn_native._validation.labels import convert_labels, encode_labels, find_common_dtype

MAX_OUTSTANDING_REMOVALS = 1024  # beyond it, weight totals that nothing has read are discarded


def sum_votes(weights: Floats | None, codes: Integers, n_classes: int) -> Array:
    query_count = len(codes)
    keys = codes if query_count == 1 else codes + np.arange(0, query_count * n_classes, n_classes)[:, None]
    totals = np.bincount(keys.ravel(), None if weights is None else weights.ravel(), query_count * n_classes)
    return totals.reshape(query_count, n_classes)


def compute_vote_fractions(weights: Floats | None, codes: Integers, n_classes: int) -> Floats:
    """Return each class's fraction of each query's vote."""
    total_weight = codes.shape[1] if weights is None else sum_in_order(weights)[:, None]
    return sum_votes(weights, codes, n_classes) / total_weight


def _find_top_class(weights: Floats | None, codes: Integers, n_classes: int) -> Integers:
    """Return the argmax. Weighted votes compare fractions, since totals that differ by 1 ulp can give equal ones."""
    compute_scores = sum_votes if weights is None else compute_vote_fractions
    top_codes: Integers = compute_scores(weights, codes, n_classes).argmax(axis=1)
    return top_codes


def find_majority_classes(weights: Floats | None, codes: Integers, n_classes: int) -> Array:
    """Return each query's majority class, using memory that is independent of `n_classes`."""
    query_count, k = codes.shape
    if n_classes <= 4 * k + 16 or query_count * n_classes <= 4096:
        return _find_top_class(weights, codes, n_classes)
    # Renumber each query's classes from 0, in order.
    bits = k.bit_length()
    keys = (codes << bits) + np.arange(k)
    keys.sort(axis=1)
    sorted_codes = keys >> bits
    ranks = np.zeros((query_count, k), np.int64)
    np.cumsum(sorted_codes[:, 1:] != sorted_codes[:, :-1], axis=1, out=ranks[:, 1:])
    local_codes = ranks
    if weights is not None:  # weights must be summed in neighbour order
        local_codes = np.empty_like(ranks)
        np.put_along_axis(local_codes, keys & ((1 << bits) - 1), ranks, axis=1)
    top_codes = _find_top_class(weights, local_codes, k)
    return np.asarray(sorted_codes[np.arange(query_count), (ranks == top_codes[:, None]).argmax(axis=1)])


def _find_majority_codes(index: ClassIndex, weights: Floats | None, codes: Integers) -> Integers:
    if index.is_canonical:
        return find_majority_classes(weights, codes, index.class_count)
    ranks, codes_by_rank = index.rank_codes(codes)
    return codes_by_rank.take(find_majority_classes(weights, ranks, len(codes_by_rank)))


class ClassLabels(Targets):
    """The classes of each output. `values` holds each row's codes, which `class_index` defines.

    A code is an index into `classes` only after `to_canonical` or `take`, or if no class was ever added or dropped.
    """

    # Each is computed on first use, and then writes update it. The first removal computes `_counts`.
    _counts: ClassCounts | None = None
    _weight_totals: ClassWeightTotals | None = None
    _leading_counts: tuple[int, ClassCounts] | None = None  # a row index, and the counts of the rows before it

    def __init__(self, classes: list[Array], buffer: AppendBuffer, is_sorted: bool = False) -> None:
        """`buffer` has indices into `classes`. `is_sorted` guarantees sorted, distinct classes."""
        self._set_rows([ClassIndex(output_classes, is_sorted) for output_classes in classes], buffer)

    def __reduce__(self) -> tuple[object, ...]:
        """The constructor takes `values` from the buffer, which realigns an array that arrives unaligned."""
        canonical = self.to_canonical()
        return ClassLabels, (canonical.classes, canonical.buffer)

    def _set_rows(self, indexes: list[ClassIndex], buffer: AppendBuffer) -> None:
        super().__init__(buffer)
        self.indexes = indexes
        self.n_classes = sum([index.class_count for index in indexes])
        labels = [index.labels for index in indexes]
        self._dtype = labels[0].dtype if len(labels) == 1 else find_common_dtype(labels)  # of predictions

    def _replace_rows(self, indexes: list[ClassIndex], buffer: AppendBuffer) -> "ClassLabels":
        """Return a copy with the same cached totals, which the caller updates."""
        labels = ClassLabels.__new__(ClassLabels)
        labels._set_rows(indexes, buffer)
        labels._counts = self._counts
        labels._weight_totals = self._weight_totals
        labels._leading_counts = self._leading_counts
        return labels

    @property
    def classes(self) -> list[Array]:
        return [index.get_classes() for index in self.indexes]

    def _stack_outputs(self, outputs: list[Array]) -> Array:
        return outputs[0] if self.values.ndim == 1 else np.stack(outputs, axis=-1)

    def handle_empty_queries(self, reason: str, positions: Integers, results: tuple[Array, ...]) -> NoReturn:
        row_list = ", ".join(map(str, positions[:10].tolist()))
        if len(positions) > 10:
            row_list += ", ..."
        raise ValueError(f"No neighbors found for {len(positions):,} of the queries (rows {row_list}) {reason}")

    def estimate(self, weights: Floats | None, neighbors: Array) -> Array:
        pairs = zip(self.indexes, split_outputs(neighbors, 2), strict=True)
        return self._stack_outputs([_find_majority_codes(index, weights, codes) for index, codes in pairs])

    def predict_proba(self, weights: Floats | None, neighbors: Array) -> tuple[Array, ...]:
        pairs = zip(self.indexes, split_outputs(neighbors, 2), strict=True)
        return tuple(
            [compute_vote_fractions(weights, index.to_positions(codes), index.class_count) for index, codes in pairs]
        )

    def predict(self, weights: Floats | None, neighbors: Array) -> tuple[Array]:
        index = self.indexes[0]
        if neighbors.ndim == 2 and index.is_canonical:
            return (index.labels.take(find_majority_classes(weights, neighbors, self.n_classes)),)
        return super().predict(weights, neighbors)

    def decode(self, values: Array) -> Array:
        pairs = zip(self.indexes, split_outputs(values, 1), strict=True)
        return self._stack_outputs([convert_labels(index.labels.take(codes), self._dtype) for index, codes in pairs])

    def compute_losses(self, estimates: Array, indices: Integers) -> Floats:
        """Return 1 where any output is misclassified, and 0 elsewhere."""
        is_wrong = estimates != self.values[indices, None]
        return np.asarray(is_wrong if is_wrong.ndim == 2 else is_wrong.any(axis=2), np.float64)

    def _get_counts(self) -> ClassCounts:
        if self._counts is None:  # then no row is removed
            self._counts = ClassCounts.create(self.values)
        return self._counts

    def _get_weight_totals(self, row_weights: AppendBuffer, removed: RemovedRows | None) -> ClassWeightTotals:
        totals = self._weight_totals or ClassWeightTotals.create(self.values, row_weights.array, removed)
        totals = self._weight_totals = totals.apply_writes(self.values, row_weights.array)
        return totals

    def prepare_totals(self, row_weights: AppendBuffer | None, removed: RemovedRows | None) -> None:
        """Do the part of `compute_totals` that may read every row, so that a write pays for it instead of a query."""
        if row_weights is None:
            self._get_counts()
        else:
            self._get_weight_totals(row_weights, removed)

    def compute_totals(
        self, row_weights: AppendBuffer | None = None, removed: RemovedRows | None = None
    ) -> list[Array]:
        """Return, for each output, each class's count of active rows, or the correctly rounded sum of their weights.

        `row_weights` and `removed` must be those of the model that has these labels.
        """
        totals = []
        for output_index, index in enumerate(self.indexes):
            if row_weights is None:
                totals_by_code = self._get_counts().counters[output_index].to_array(len(index.labels))
            else:
                totals_by_code = self._get_weight_totals(row_weights, removed).to_floats(
                    output_index, len(index.labels)
                )
            totals.append(index.order_by_position(totals_by_code))
        return totals

    def count_novel_rows(self, other: "ClassLabels", leading_count: int, removed: RemovedRows | None) -> int:
        """Count the rows of `other` whose class none of the first `leading_count` active rows has. For one output."""
        cached = self._leading_counts
        if cached is None or cached[1].row_count != leading_count:
            indices = removed.get_active_indices(0, len(self.values)) if removed else np.arange(len(self.values))
            indices = indices[:leading_count]
            cached = int(indices.max(initial=-1)) + 1, ClassCounts.create(self.values[indices])
            self._leading_counts = cached
        counter = cached[1].counters[0]
        codes = self.indexes[0].find_codes(other.indexes[0].labels)
        is_novel = np.array([code < 0 or not counter.get_count(code) for code in codes.tolist()])
        return int(np.count_nonzero(is_novel[other.values]))

    def with_classes(self, extra_classes: list[Array]) -> "ClassLabels":
        """Return the same labels with each output's classes extended by `extra_classes`."""
        return self._add_classes(extra_classes)[0]

    def _add_classes(self, extra_classes: list[Array]) -> tuple["ClassLabels", list[Integers]]:
        """Return the extended labels, and the codes of `extra_classes`."""
        indexes = []
        code_lists = []
        for index, classes in zip(self.indexes, extra_classes, strict=True):
            codes = index.find_codes(classes)
            if not index.is_sorted and (codes.min() < 0 or index.list_dropped_codes(codes)):
                index = index.detect_sorted()
                if not index.is_sorted:
                    return self._sort_classes()._add_classes(extra_classes)
            extended_index, codes = index.with_classes(classes, codes)
            indexes.append(extended_index)
            code_lists.append(codes)
        return (self if indexes == self.indexes else self._replace_rows(indexes, self.buffer)), code_lists

    def with_appended(self, other: "ClassLabels") -> "ClassLabels":
        self.check_outputs(other)
        other = other.to_canonical()
        extended, code_lists = self._add_classes(other.classes)
        pairs = zip(code_lists, split_outputs(other.values, 1), strict=True)
        new_values = self._stack_outputs([codes.take(other_codes) for codes, other_codes in pairs])
        labels = extended._replace_rows(extended.indexes, extended.buffer.with_appended(new_values))
        labels._counts = labels._counts and labels._counts.with_rows(new_values, 1)
        return labels

    def with_removed(
        self, indices: Integers, removed: RemovedRows, kept_classes: list[Array] | None = None
    ) -> "ClassLabels":
        """Drop each class whose last row was removed, unless it is in `kept_classes`."""
        removed_values = self.values[indices]
        counts = self._get_counts().with_rows(removed_values, -1)
        indexes = []
        for output_index, codes in enumerate(split_outputs(removed_values, 1)):
            index = self.indexes[output_index]
            unused_codes = {code for code in set(codes.tolist()) if not counts.counters[output_index].get_count(code)}
            if unused_codes and kept_classes:
                unused_codes -= set(index.find_codes(kept_classes[output_index]).tolist())
            indexes.append(index.without_codes(list(unused_codes)))
        labels = self._replace_rows(indexes, self.buffer)
        labels._counts = counts
        if totals := labels._weight_totals:
            is_read = len(totals.removed_indices) <= MAX_OUTSTANDING_REMOVALS
            labels._weight_totals = totals.with_removed(indices) if is_read else None
        if labels._leading_counts:
            stop, leading_counts = labels._leading_counts
            labels._leading_counts = stop, leading_counts.with_rows(removed_values[indices < stop], -1)
        return labels

    def with_renamed_classes(self, classes: list[Array]) -> "ClassLabels":
        """`classes` has a name for each of `self.classes`. The names may be unsorted or repeated."""
        canonical = self.to_canonical()
        return canonical._replace_rows([ClassIndex(names, is_sorted=False) for names in classes], canonical.buffer)

    def _sort_classes(self) -> "ClassLabels":
        """Return canonical labels whose classes are sorted, with any repeated ones merged."""
        classes, new_positions = zip(*map(encode_labels, self.classes), strict=True)
        return self._renumber_classes([ClassIndex(names, is_sorted=True) for names in classes], list(new_positions))

    def to_canonical(self) -> "ClassLabels":
        if all(index.is_canonical for index in self.indexes):
            return self
        indexes = [ClassIndex(index.get_classes(), index.is_sorted) for index in self.indexes]
        return self._renumber_classes(indexes, [np.arange(index.class_count, dtype=np.int64) for index in indexes])

    def _renumber_classes(self, indexes: list[ClassIndex], new_codes: list[Integers]) -> "ClassLabels":
        """Re-encode every row for `indexes`. `new_codes` has, for each output, the new code of each position."""
        triples = zip(self.indexes, new_codes, split_outputs(self.values, 1), strict=True)
        values = self._stack_outputs([index.order_by_code(mapping).take(codes) for index, mapping, codes in triples])
        labels = self._replace_rows(indexes, AppendBuffer(values))
        labels._weight_totals = labels._leading_counts = None
        if labels._counts:
            empty_counter = PersistentCounter(np.empty(0, np.int64))
            pairs = zip(new_codes, self.compute_totals(), strict=True)
            labels._counts = labels._counts._replace(counters=[empty_counter.with_added(*pair) for pair in pairs])
        return labels

    def take(self, indices: Integers) -> "ClassLabels":
        pairs = zip(self.indexes, split_outputs(self.values[indices], 1), strict=True)
        values = self._stack_outputs([index.to_positions(codes) for index, codes in pairs])
        return ClassLabels(self.classes, AppendBuffer(values), all(index.is_sorted for index in self.indexes))

    def summarize(self) -> "ClassLabels":
        return self.take(np.zeros(1, np.int64))

    def recode(self, other: "ClassLabels", values: Array) -> Array:
        outputs = split_outputs(values, values.ndim - self.values.ndim + 1)
        triples = zip(self.indexes, other.indexes, outputs, strict=True)
        return self._stack_outputs(
            [index.find_codes(other_index.labels)[codes] for index, other_index, codes in triples]
        )

    def serialize(self) -> dict[str, object]:
        canonical = self.to_canonical()
        return {"targets": canonical.values, "classes": canonical.classes}
