"""Chunk sizes that bound the memory used to process a table."""

from collections.abc import Iterator

CACHE_VALUES = 1 << 16  # a temporary array of this many 8-byte values fits in the cache
CHUNK_VALUES = 1 << 21  # an array of this many values is worth splitting across threads
MAX_CHUNK_ROWS = 1 << 18  # in a larger batch, the queries of a tree's packet are closer together
MIN_CHUNK_ROWS = 8


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def compute_chunk_rows(values_per_row: int, max_values: int = CHUNK_VALUES) -> int:
    return max(MIN_CHUNK_ROWS, min(MAX_CHUNK_ROWS, max_values // max(1, values_per_row)))


def iterate_chunks(row_count: int, max_rows: int) -> Iterator[slice]:
    """Return slices of nearly equal length that cover `row_count` rows, or one empty slice if it is 0."""
    chunk_rows = max(1, ceil_div(row_count, max(1, ceil_div(row_count, max_rows))))
    return (slice(start, min(start + chunk_rows, row_count)) for start in range(0, max(1, row_count), chunk_rows))
