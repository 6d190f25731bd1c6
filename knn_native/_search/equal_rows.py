"""Finds equal rows by hashing. A row has the same hash whether it is sparse or dense."""

from collections.abc import Iterator

import numpy as np

from knn_native._sparse import Rows, SparseRows
from knn_native._types import Array, Booleans, Integers
from knn_native._utils import chunks


def mix_bits(bits: Array) -> Array:
    for multiplier in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        bits = (bits ^ bits >> np.uint64(31)) * np.uint64(multiplier)
    return bits


def _hash_cells(values: Array, columns: Array) -> Array:
    """Return a hash of each (value, column) pair. A zero value hashes to 0."""
    salts = mix_bits(columns.astype(np.uint64) + np.uint64(1))
    bits = np.add(values, 0.0, dtype=np.float64, order="C").view(np.uint64)  # adding 0.0 turns -0.0 into 0.0
    return np.asarray(mix_bits(bits + salts) - mix_bits(salts))


def _iterate_cache_chunks(table: Array) -> Iterator[slice]:
    return chunks.iterate_chunks(len(table), chunks.compute_chunk_rows(table.shape[1], chunks.CACHE_VALUES))


def hash_rows(table: Rows) -> Array:
    """Return a 64-bit hash of each row. Equal rows have equal hashes, and collisions are improbable."""
    if isinstance(table, SparseRows):
        totals = np.append(np.uint64(0), _hash_cells(table.values, table.columns).cumsum())
        return np.diff(totals[table.starts])
    table = table.reshape(len(table), -1)
    slices = _iterate_cache_chunks(table)
    return np.concatenate([_hash_cells(table[chunk], np.arange(table.shape[1])).sum(axis=1) for chunk in slices])


def are_distinct(hashes: Array) -> bool:
    sorted_hashes = np.sort(hashes)
    return not (sorted_hashes[1:] == sorted_hashes[:-1]).any()


def split_by_key(values: Array, keys: Array) -> list[Array]:
    """Split `values` into runs that have equal consecutive `keys`."""
    return np.split(values, np.flatnonzero(np.diff(keys)) + 1)


def _find_differing_rows(table: Rows, other_indices: Integers) -> Booleans:
    """Return whether each row i differs from row `other_indices[i]`."""
    if not isinstance(table, SparseRows):
        slices = _iterate_cache_chunks(table)
        return np.concatenate([(table[chunk] != table[other_indices[chunk]]).any(axis=1) for chunk in slices])
    lengths = np.diff(table.starts)
    differs: Booleans = lengths != lengths[other_indices]
    other_rows = table[np.where(differs, np.arange(len(table)), other_indices)]
    differs[table.get_row_indices()[(table.values != other_rows.values) | (table.columns != other_rows.columns)]] = True
    return differs


def find_first_equal(table: Rows) -> Integers:
    """Return the index of the first row equal to each row. After a hash collision it may be the row's own index."""
    _, first_indices, inverse = np.unique(hash_rows(table), return_index=True, return_inverse=True)
    first_indices = first_indices[inverse].astype(np.int64, copy=False)
    collisions = np.flatnonzero(_find_differing_rows(table, first_indices))
    first_indices[collisions] = collisions
    return first_indices
