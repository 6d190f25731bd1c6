"""A query request to a training set, and the assembly of its per-chunk results."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from knn_native._search.interface import Conditions, Neighbors, Reducer, Selection, TopK, WithinRadius
from knn_native._sparse import Rows
from knn_native._types import Array, Integers
from knn_native._utils import chunks

Results: TypeAlias = tuple[Array, ...]
OnEmpty: TypeAlias = Callable[[Integers, Results], Results]
# Takes a query's position and `needs_all`, and returns all or a sample of the rows that its filter allows.
AllowedRows: TypeAlias = Callable[[int, bool], Integers]
OnFiltered: TypeAlias = Callable[[Results, Neighbors, AllowedRows], None]
# Takes one query's distances, if the spec has `with_rdist`, and payload values. Returns its result, or None to defer
# to the general reducer.
RowReducer: TypeAlias = Callable[[list[float] | None, list[float]], float | None]
Groups: TypeAlias = Iterator[tuple[Selection, Neighbors]]  # of queries that have equally many neighbours


@dataclass(slots=True, eq=False)
class Request:
    """A search spec, and the reducer that converts each query's neighbours to its result."""

    spec: TopK | WithinRadius
    reducer: Reducer
    all_ties: bool = False  # rows that tie with the k-th are neighbours too
    result_width: int = 1  # the values in one query's result
    # The result depends only on how many neighbours have each payload at each distance, and not on their order.
    is_vote: bool = False
    # The reducer takes padding, where a query has fewer neighbours than others. Otherwise it gets only neighbours.
    accepts_padding: bool = False
    # A query with none gets NaN, or 0 where the result is not a float. This is then given those queries' positions and
    # all the results, and returns the results.
    on_empty: OnEmpty | None = None
    # Corrects, in place, the results of queries with a `where`, given their neighbours and the rows that each may use.
    on_filtered: OnFiltered | None = None
    radius_payload: Array | None = None  # what `TopK.payload` is to the k nearest
    uses_queries: bool = False  # so queries that have the same neighbours cannot share a result unless they are equal
    row_reducer: RowReducer | None = None  # equals `reducer` for one query, without the overhead of NumPy calls
    chunk_rows: int = field(init=False)
    is_ragged: bool = field(init=False)

    def __post_init__(self) -> None:
        spec, neighbor_width = self.spec, 1
        if isinstance(spec, TopK):
            neighbor_width = spec.k * (1 if spec.payload is None else spec.payload[:1].size)
        self.is_ragged = self.all_ties or not isinstance(spec, TopK)
        # A chunk's results are copied into place, so wide ones get small chunks.
        self.chunk_rows = chunks.compute_chunk_rows(max(neighbor_width, 8 * self.result_width))

    @property
    def payload(self) -> Array | None:
        return self.spec.payload if isinstance(self.spec, TopK) else self.radius_payload

    def make_blank_results(self, queries: Rows) -> Results:
        """For queries with no neighbours. Reducing no queries reveals each result's type and shape."""
        shape = (0, self.spec.k if isinstance(self.spec, TopK) else 1)
        no_neighbors = Neighbors(np.zeros(shape), np.zeros(shape, np.int64)).with_payload(self.payload)
        templates = self.reducer(queries[:0], no_neighbors)
        placeholder_arrays = tuple(
            np.zeros((len(queries), *template.shape[1:]), template.dtype) for template in templates
        )
        return tuple(
            placeholder_array + np.nan if placeholder_array.dtype.kind == "f" else placeholder_array
            for placeholder_array in placeholder_arrays
        )


class HeldOut(NamedTuple):
    """Training rows as queries, none of which may be its own neighbour. `X=None` means all the rows."""

    indices: Integers
    rows: Rows  # their raw values
    groups: Integers | None = None  # of all the training rows, if a query's whole group is to be left out
    conditions: Conditions = ()  # that their neighbours must meet as well

    def take(self, selection: Selection) -> "HeldOut":
        return HeldOut(
            self.indices[selection],
            self.rows[selection],
            self.groups,
            tuple(condition.select_queries(selection) for condition in self.conditions),
        )


def assemble_results(n_queries: int, partial_results: Iterable[tuple[Selection, Results]]) -> Results:
    """Scatter the results for subsets of the queries into arrays for all of them."""
    results: tuple[Array, ...] = ()
    for selection, parts in partial_results:
        if len(parts[0]) == n_queries and (isinstance(selection, slice) or n_queries < 2):
            return parts
        results = results or tuple(np.empty((n_queries, *part.shape[1:]), part.dtype) for part in parts)
        for result, part in zip(results, parts, strict=True):
            result[selection] = part
        del parts, part  # frees them before the next are computed
    return results
