"""Lists the rows that a selective filter allows."""

from typing import NamedTuple, TypeAlias

from knn_native import _native
from knn_native._search.interface import NeighborIndex, Neighbors, RaggedNeighbors, RowFilter
from knn_native._types import Integers

SearchResult: TypeAlias = Neighbors | RaggedNeighbors | Integers


class Listing(NamedTuple):
    """Makes a search measure the allowed rows one by one, instead of using the index."""

    rows: Integers | None = (
        None  # the candidates of every query; by default, the filter's sorted keys or mask give them
    )


FILTER_LISTING = Listing()


def find_allowed_rows(index: NeighborIndex, row_filter: RowFilter, min_count: int | None = None) -> Integers:
    """Return the unordered indices that a single query's filter allows. It may stop after `min_count` rows."""
    removed = index.removed.words if index.removed else None
    return _native.kernels.find_allowed_rows(removed, row_filter, index.n_samples, min_count or index.n_samples)
