"""The search interface: an index takes queries and a spec, and returns their neighbours.

The spec selects the result: the k nearest rows, all rows within a radius, or the count of those. Its row filter
specifies which rows each query may use. Storage and search algorithm are left to the index.
Rows are ordered by (reduced distance, index).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, Self, TypeAlias, overload

import numpy as np

from knn_native._search.equal_rows import split_by_key
from knn_native._search.keys import Keys
from knn_native._search.removed import RemovedRows
from knn_native._sparse import Rows
from knn_native._types import Array, Booleans, Floats, Integers

Selection: TypeAlias = slice | Integers  # a subset of the queries


class Discs(NamedTuple):
    """A disc on a sphere for all queries, or one for each, as `make_discs` returns them."""

    longitudes: Keys
    table: Floats
    has_float_latitudes: bool
    has_float_longitudes: bool
    is_outside: bool  # a row must be outside the disc instead


class Condition(NamedTuple):
    """Requires low <= key <= high.

    `lows` and `highs` are both integers, or arrays of length 1 or one entry per query.
    If they are 2-D, a query has several disjoint ranges, and any may contain the key. More than two must ascend, and
    must not be empty.
    """

    column: Keys
    lows: Integers | int
    highs: Integers | int
    name: object = ""  # formatted in error messages
    discs: Discs | None = None  # a further requirement, for which `column` has the latitudes

    @property
    def query_count(self) -> int:
        """The number of queries that have their own ranges, or 1 if all share them."""
        return 1 if isinstance(self.lows, int) else len(self.lows)

    def select_queries(self, selection: Selection) -> "Condition":
        if isinstance(self.lows, int) or isinstance(self.highs, int) or len(self.lows) == 1:
            return self
        discs = self.discs and self.discs._replace(table=self.discs.table[selection])
        return Condition(self.column, self.lows[selection], self.highs[selection], self.name, discs)


class Junction(NamedTuple):
    """Requires any of its operands, or all of them."""

    is_any: bool
    operands: "Conditions"

    def select_queries(self, selection: Selection) -> "Junction":
        return Junction(self.is_any, tuple([operand.select_queries(selection) for operand in self.operands]))


Conditions: TypeAlias = tuple[Condition | Junction, ...]


def list_leaves(conditions: Conditions) -> list[Condition]:
    leaves = []
    for condition in conditions:
        leaves += list_leaves(condition.operands) if isinstance(condition, Junction) else [condition]
    return leaves


class RowFilter(NamedTuple):
    """Restricts the training rows that a query may have as neighbours. The default allows every row."""

    mask: Booleans | None = None  # for each training row, whether any query may use it
    groups: Integers | None = None  # each training row's group; by default, its own index
    excluded: Integers | None = None  # for each query, the group that it may not use
    conditions: Conditions = ()  # which must all hold

    @property
    def is_selective(self) -> bool:
        """Whether the filter may allow arbitrarily few rows, including none."""
        return self.mask is not None or bool(self.conditions)

    def select_queries(self, selection: Selection) -> "RowFilter":
        excluded = None if self.excluded is None else self.excluded[selection]
        conditions = tuple([condition.select_queries(selection) for condition in self.conditions])
        return RowFilter(self.mask, self.groups, excluded, conditions)


@dataclass(slots=True, kw_only=True)
class SearchSpec:
    """The options common to all searches. A spec is immutable by convention, so threads can share it."""

    n_jobs: int | None = None
    row_filter: RowFilter | None = None

    def select_queries(self, selection: Selection) -> Self:
        """Return the spec for a subset of the queries."""
        return self if self.row_filter is None else self.replace(row_filter=self.row_filter.select_queries(selection))

    def replace(self, **changes: object) -> Self:
        copy = object.__new__(type(self))  # several times faster than dataclasses.replace
        for name in self.__dataclass_fields__:
            setattr(copy, name, changes[name] if name in changes else getattr(self, name))
        return copy


@dataclass(slots=True, kw_only=True)
class TopK(SearchSpec):
    """The k nearest rows. If fewer are allowed, the result is padded with infinite distances and index -1."""

    k: int
    with_rdist: bool = True
    # An array with an entry for each training row, usually the targets. The search then returns the neighbours'
    # entries instead of their indices, which is faster than a separate lookup. It cannot be combined with a
    # selective filter, because padding would be undetectable.
    payload: Array | None = None

    def with_filter(self, row_filter: RowFilter) -> "TopK":
        """Return `self.replace(row_filter=row_filter)`, faster, because single-row queries call this every time."""
        return TopK(
            n_jobs=self.n_jobs, row_filter=row_filter, k=self.k, with_rdist=self.with_rdist, payload=self.payload
        )


@dataclass(slots=True, kw_only=True)
class _RadiusSpec(SearchSpec):
    max_rdist: float | Floats  # a scalar, or one entry per query

    def select_queries(self, selection: Selection) -> Self:
        spec = SearchSpec.select_queries(self, selection)
        return spec if isinstance(self.max_rdist, float) else spec.replace(max_rdist=self.max_rdist[selection])


@dataclass(slots=True, kw_only=True)
class WithinRadius(_RadiusSpec):
    """Every row within a reduced distance."""


@dataclass(slots=True, kw_only=True)
class CountWithinRadius(_RadiusSpec):
    """The number of rows that `WithinRadius` would return for each query."""


Spec: TypeAlias = TopK | WithinRadius | CountWithinRadius


def _group_positions_by_value(values: Integers) -> Iterator[tuple[int, Integers]]:
    """Yield each distinct value and the positions at which it occurs."""
    if len(values) == 1:
        yield int(values[0]), np.zeros(1, np.int64)
    elif len(values):
        order = np.argsort(values, kind="stable")
        for group in split_by_key(order, values[order]):
            yield int(values[group[0]]), group


class Neighbors:
    """The same number of neighbours per query, nearest first. An attribute is set only if the spec requested it."""

    __slots__ = ("indices", "rdist", "values")
    rdist: Floats
    indices: Integers
    values: Array  # the payload's entries

    def __init__(self, rdist: Floats | None, entries: Array, is_payload: bool = False) -> None:
        if rdist is not None:
            self.rdist = rdist
        if is_payload:
            self.values = entries
        else:
            self.indices = entries

    def with_payload(self, payload: Array | None) -> "Neighbors":
        """Return the neighbours with their indices replaced by entries of `payload`, if there is one."""
        if payload is None:
            return self
        return Neighbors(getattr(self, "rdist", None), payload.take(self.indices, axis=0), is_payload=True)

    def group_by_count(self) -> Iterator[tuple[Selection, "Neighbors"]]:
        """Yield each group of queries with the same neighbour count, and their neighbours without padding."""
        if (self.indices.item(-1) if len(self.indices) == 1 else self.indices[:, -1].min(initial=0)) >= 0:
            yield slice(None), self
            return
        for count, group in _group_positions_by_value(np.count_nonzero(self.indices >= 0, axis=1)):
            rdist = self.rdist[group, :count] if hasattr(self, "rdist") else None
            yield group, Neighbors(rdist, self.indices[group, :count])


class RaggedNeighbors(NamedTuple):
    """Each query's neighbours, nearest first, concatenated as in a CSR matrix."""

    rdist: Floats
    indices: Integers
    counts: Integers

    def group_by_count(self) -> Iterator[tuple[Integers, Neighbors]]:
        """Yield the positions and neighbours of each group of queries with the same neighbour count."""
        starts = np.cumsum(self.counts) - self.counts
        for count, group in _group_positions_by_value(self.counts):
            positions = starts[group, None] + np.arange(count)
            yield group, Neighbors(self.rdist[positions], self.indices[positions])

    def group_by_similar_count(self) -> Iterator[tuple[Integers, Neighbors]]:
        """Yield groups whose counts have the same bit length, padded like a `TopK` result. Count 0 is not padded."""
        starts = np.cumsum(self.counts) - self.counts
        bit_lengths = np.frexp(self.counts)[1].astype(np.int64)
        rdist = np.append(self.rdist, np.inf)
        indices = np.append(self.indices, -1)
        for _, group in _group_positions_by_value(bit_lengths):
            ranks = np.arange(self.counts[group].max())
            positions = np.where(ranks < self.counts[group, None], starts[group, None] + ranks, -1)
            yield group, Neighbors(rdist[positions], indices[positions])


# Maps queries and their neighbours to result arrays, each with one row per query.
Reducer: TypeAlias = Callable[[Rows, Neighbors], tuple[Array, ...]]


class NeighborIndex(Protocol):
    """Searchable rows. An index is immutable, so it is thread-safe."""

    n_samples: int  # removed rows included
    removed: RemovedRows | None  # excluded from every search
    is_sparse: bool  # if True, the queries must be sparse too
    algorithm: Literal["kd_tree", "brute"]

    @overload
    def search(self, queries: Rows, spec: TopK) -> Neighbors: ...
    @overload
    def search(self, queries: Rows, spec: WithinRadius) -> RaggedNeighbors: ...
    @overload
    def search(self, queries: Rows, spec: CountWithinRadius) -> Integers: ...

    def get_rows(self) -> Rows:
        """Return all rows in index order."""

    def take(self, indices: Integers) -> Rows:
        """Return the rows at `indices`."""

    def with_appended(self, rows: Rows, n_jobs: int | None) -> "NeighborIndex":
        """Return a new index with `rows` appended."""

    def with_removed(self, indices: Integers) -> "NeighborIndex":
        """Return a new index in which the rows at `indices` are also removed."""
