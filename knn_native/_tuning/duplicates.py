"""Finds duplicate training rows, so that validation does not predict a row from its duplicate.

Excluding all rows with equal features would be wrong too. With a few categorical features, independent observations are
equal by chance, and so are the queries. The targets distinguish the cases: duplicates always have the same target, and
rows that are equal by chance do so only as often as the noise allows.
"""

from collections.abc import Iterable

import numpy as np

from knn_native._metrics.space import Space
from knn_native._search.equal_rows import are_distinct, hash_rows, mix_bits, split_by_key
from knn_native._sparse import Rows, SparseRows, take_columns
from knn_native._types import Array, Integers

MIN_TARGET_AGREEMENT = 0.9
MAX_CHANCE_AGREEMENT = 0.05  # above this, the targets are classes or coarse values that often agree by chance
MIN_CATEGORY_ROWS = 8  # this many identical rows suggest a category, not duplicates
MAX_DUPLICATES = 1000  # a larger group is a frequent value, such as a zero row, that queries will have too


def _compute_match_probability(values: Array, row_count: int) -> float:
    """Return the probability that two of `row_count` values are equal. Those not in `values` form one group."""
    sizes = np.append(np.unique(values, return_counts=True)[1], row_count - len(values))
    return float((sizes * (sizes - 1)).sum()) / max(1, row_count * (row_count - 1))


def _iterate_nonzero_values(rows: Rows) -> Iterable[Array]:
    """Return each column's non-zero values. An all-zero column may be skipped."""
    if not isinstance(rows, SparseRows):
        return (column[column != 0] for column in rows.T)
    order = np.argsort(rows.columns, kind="stable")
    return split_by_key(rows.values[order], rows.columns[order])


def _is_low_cardinality(distinct_rows: Rows, row_count: int, observed_count: float) -> bool:
    """Return whether independent sampling from each column would give about `observed_count` equal rows per row."""
    if len(distinct_rows) ** 2 <= 4 * row_count and row_count >= MIN_CATEGORY_ROWS * len(distinct_rows):
        return True
    expected_count = float(row_count)
    sample = distinct_rows[:: 1 + len(distinct_rows) // 20_000]
    for values in _iterate_nonzero_values(sample):
        expected_count *= _compute_match_probability(values, len(sample))
        if expected_count < min(2, observed_count / 2):
            return False
    return True


def _split_large_groups(groups: Array, sizes: Array) -> Integers:
    """Give each row its own group id if its group is too large to consist of duplicates."""
    is_oversized = sizes[groups] > min(MAX_DUPLICATES, max(MIN_CATEGORY_ROWS**2, len(groups) // 20))
    if is_oversized.any():
        groups = np.unique(np.where(is_oversized, -1 - np.arange(len(groups)), groups), return_inverse=True)[1]
    return groups.astype(np.int64, copy=False)


def find_duplicates(space: Space, rows: Rows, targets: Array) -> Integers | None:
    """Return a group id for each row, shared only by its duplicates; or None if there are no duplicates."""
    if space.weights is not None and not space.weights.all():  # duplicates may differ in a zero-weight id column
        rows = take_columns(rows, np.flatnonzero(space.weights))
    row_count = len(rows)
    feature_hashes = hash_rows(rows)
    if are_distinct(feature_hashes):
        return None
    target_hashes = hash_rows(targets)
    # "Equal" rows have the same features. "Identical" rows also have the same target.
    _, first_equal, equal_groups, equal_sizes = np.unique(
        feature_hashes, return_index=True, return_inverse=True, return_counts=True
    )
    _, first_identical, identical_groups, sizes = np.unique(
        mix_bits(feature_hashes) + target_hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if len(sizes) in (1, row_count):
        return None
    equal_counts = equal_sizes[equal_groups] - 1
    identical_counts = sizes[identical_groups] - 1
    is_repeated = equal_counts > 0
    if np.mean(identical_counts[is_repeated] / equal_counts[is_repeated]) >= MIN_TARGET_AGREEMENT:
        # Either the rows are duplicates, or the target is a function of a few categories.
        typical_count = min(float(equal_counts.mean()), float(np.median(equal_counts[is_repeated])))
        are_duplicates = not _is_low_cardinality(rows[first_equal], row_count, typical_count)
    else:
        # Some rows are equal by chance. A high-cardinality target still identifies the duplicates among them.
        match_probability = _compute_match_probability(target_hashes[first_identical], len(first_identical))
        expected = np.minimum(match_probability * equal_counts, 1).sum()
        duplicate_counts = identical_counts[identical_counts > 0]
        are_duplicates = bool(
            match_probability <= MAX_CHANCE_AGREEMENT
            and len(duplicate_counts) > 3 * expected
            and np.median(duplicate_counts) < MIN_CATEGORY_ROWS
        )
    if are_duplicates:
        return _split_large_groups(identical_groups, sizes)
    # If the entire table was repeated, the group sizes have a common factor, which is improbable by chance.
    repeat_count = int(np.gcd.reduce(sizes))
    if repeat_count == 1 or len(np.unique(sizes)) < 4:
        return None
    duplicates = np.empty(row_count, np.int64)
    duplicates[np.argsort(identical_groups, kind="stable")] = np.arange(row_count) // repeat_count
    return duplicates
