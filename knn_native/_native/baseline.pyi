# Every instruction set's module has this interface.
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Protocol, TypeAlias, overload

from .._types import Array, Booleans, Floats, Integers
from .enums import BoundKind, Conversion, DistanceKind, TransformKind

# (mask, groups, excluded, conditions) as in src/core/row_filter.pxd, and (rows,) as in src/core/listing.pxd.
_RowFilter: TypeAlias = tuple[Booleans | None, Integers | None, Integers | None, tuple[Any, ...]]
_Listing: TypeAlias = tuple[Integers | None]

class _SparseRows(Protocol):
    values: Floats
    columns: Array
    starts: Integers
    n_features: int

class _SavedEngine(Protocol):
    @property
    def blocks(self) -> Mapping[str, Array]: ...
    @property
    def slots(self) -> Array: ...
    @property
    def is_trusted(self) -> bool: ...

OPENMP: bool
FLOATS_PER_VECTOR: int
ROWS_PER_PANEL: int
HAS_INT8_DOT: bool
MAX_INT8_CODE: int
MAX_INT8_FEATURES: int
SCAN_LAYOUT: tuple[int, ...]

class Engine:
    @property
    def n_samples(self) -> int: ...
    @property
    def n_features(self) -> int: ...
    # These return rows of the type that the engine was built from.
    def get_rows(self) -> Any: ...
    def take(self, indices: Integers) -> Any: ...
    def serialize(self) -> tuple[Any, Array, dict[str, Array]]: ...
    def list_caches(self) -> list[str]: ...
    def build_caches(self, names: Iterable[str]) -> None: ...

class TreeEngine(Engine):
    def __init__(
        self,
        rows: Array,
        screened: bool,
        threads: int,
        gain_slack: float = 1,
        margin_slack: float = 1,
        saved: _SavedEngine | None = None,
    ) -> None: ...

class ExactScanEngine(Engine):
    def __init__(self, rows: Array, threads: int, as_bits: bool = False, saved: _SavedEngine | None = None) -> None: ...

class PrecomputedEngine(Engine):
    def __init__(self, n_samples: int) -> None: ...

class SparseEngine(Engine):
    def __init__(
        self, rows: _SparseRows, kind: DistanceKind, slack: float = 1, saved: _SavedEngine | None = None
    ) -> None: ...

class Projection:
    def __init__(
        self, basis: Array, skew: float, center: Floats, scale: float, alignment: float = 0, balance: float = 0.01
    ) -> None: ...
    @property
    def arguments(self) -> tuple[Any, ...]: ...
    def apply(self, rows: Array, threads: int) -> Array: ...

class ScanEngine(Engine):
    def __init__(
        self,
        rows: Array,
        bound_kind: BoundKind,
        center: Floats,
        scale: float,
        alignment: float,
        balance: float,
        threads: int,
        projection: Projection | None = None,
        slack: float = 1,
        saved: _SavedEngine | None = None,
        is_product: bool = False,
    ) -> None: ...

class Searcher:
    def __init__(
        self,
        engines: tuple[Engine, ...],
        distance_kind: DistanceKind,
        p: float,
        prices: Floats,
        removed: Array | None = None,
    ) -> None: ...
    @overload
    def find_nearest(
        self,
        queries: Array | _SparseRows,
        k: int,
        threads: int,
        with_rdist: Literal[True] = True,
        payload: Array | None = None,
        row_filter: _RowFilter | None = None,
        budget_per_query: float = 0,
        extra_budget: float = ...,
        events: Floats | None = None,
        listing: _Listing | None = None,
        prunes_subtrees: bool = False,
    ) -> tuple[Floats, Array] | None: ...
    @overload
    def find_nearest(
        self,
        queries: Array | _SparseRows,
        k: int,
        threads: int,
        with_rdist: bool,
        payload: Array | None = None,
        row_filter: _RowFilter | None = None,
        budget_per_query: float = 0,
        extra_budget: float = ...,
        events: Floats | None = None,
        listing: _Listing | None = None,
        prunes_subtrees: bool = False,
    ) -> tuple[Floats | None, Array] | None: ...
    def find_within(
        self,
        queries: Array | _SparseRows,
        max_rdist: Floats | float,
        threads: int,
        row_filter: _RowFilter | None = None,
        events: Floats | None = None,
        listing: _Listing | None = None,
    ) -> tuple[Floats, Integers, Integers]: ...
    def count_within(
        self,
        queries: Array | _SparseRows,
        max_rdist: Floats | float,
        threads: int,
        row_filter: _RowFilter | None = None,
        events: Floats | None = None,
        listing: _Listing | None = None,
    ) -> Integers: ...

class RowTransform:
    def __init__(
        self,
        n_features: int,
        offset: Floats | None,
        spread: Floats | None,
        weights: Floats | None,
        factors: Floats | None,
        transform_kind: TransformKind,
        lower: Floats | None,
    ) -> None: ...
    def apply(self, rows: Array, are_queries: bool, threads: int) -> Floats: ...
    def apply_sparse(self, rows: _SparseRows, are_queries: bool) -> tuple[Floats, Array, Integers, int]: ...

def compute_column_totals(rows: Array, previous: Floats | None = None) -> Floats: ...
def compute_column_squares(rows: Array, totals: Floats, previous: Floats | None = None) -> Floats: ...
def finish_summary(totals: Floats, squares: Floats) -> Floats: ...
def summarize_columns(rows: Array) -> Floats: ...
def convert_distances(
    conversion: Conversion | int, divisor: float, max_distance: float, rdists: Floats, overwrite: bool = False
) -> Floats: ...
def merge_neighbors(rdists: Floats, indices: Integers, threads: int) -> tuple[Floats, Integers]: ...
def split_array(values: Array, counts: Integers) -> Array: ...
def convert_lists(rows: Any) -> Floats | None: ...
def convert_plain_rows(rows: Any, max_rows: int, n_features: int, max_magnitude: float) -> Array | None: ...
def is_bounded(rows: Array, max_magnitude: float) -> bool: ...
def in_default_float_mode(function: Callable[..., object]) -> Callable[..., object]: ...
def get_openmp_thread_count() -> int: ...
def get_openmp_cpu_count() -> int: ...
def get_max_packet_k(n_features: int) -> int: ...
def is_canonical(rows: _SparseRows) -> bool: ...
def gather_sparse(rows: _SparseRows, indices: Integers) -> tuple[Floats, Array, Integers]: ...
def encode_texts(texts: list[str]) -> tuple[Array, Integers]: ...
def decode_texts(data: Array, offsets: Integers, indices: Integers) -> list[Any]: ...
def gather_texts(data: Array, offsets: Integers, indices: Integers) -> tuple[Array, Integers]: ...
def rank_texts(data: Array, offsets: Integers) -> Integers: ...
def are_texts_ascending(data: Array, offsets: Integers) -> bool: ...
def find_text(data: Array, offsets: Integers, text: str) -> tuple[int, bool]: ...
def find_texts(data: Array, offsets: Integers, texts: list[str]) -> tuple[Integers, Booleans]: ...
def make_discs(latitudes: Floats, longitudes: Floats, radii: Floats) -> Floats: ...
def estimate_selectivity(row_filter: _RowFilter, n_samples: int, n_queries: int) -> tuple[Any, Any]: ...
def find_allowed_rows(removed: Array | None, row_filter: _RowFilter, n_samples: int, min_count: int) -> Integers: ...
def expand_mask(words: Array, mask: Booleans, n_samples: int) -> Booleans: ...
def mark_removed(words: Array | None, indices: Integers, n_samples: int) -> Array: ...
def are_active(words: Array, indices: Integers) -> Booleans: ...
def count_removed_before(words: Array) -> Integers: ...
def to_active_positions(words: Array, removed_counts: Integers, indices: Integers) -> Integers: ...
def compute_linear_adjustments(
    rows: Array,
    queries: Array,
    factors: Floats,
    prior: Floats,
    weights: Floats | None,
    targets: Floats,
    alphas: Floats,
    threads: int,
) -> Floats: ...
def solve_kriging(
    rows: Floats,
    queries: Floats,
    indices: Integers,
    rdist: Floats,
    nuggets: Floats,
    residuals: Floats,
    is_convex: bool,
    threads: int,
) -> tuple[Floats, Floats]: ...
def compute_kriging_gradients(
    rows: Floats,
    queries: Floats,
    indices: Integers,
    rdist: Floats,
    nuggets: Floats,
    residuals: Floats,
    query_nuggets: Floats,
    query_residuals: Floats,
    threads: int,
) -> Floats: ...
def multiply_matrices(left: Floats, right: Floats, is_upper: bool, threads: int) -> Floats: ...
def combine_rows(rows: Floats, indices: Integers, weights: Floats, outputs: Floats, threads: int) -> None: ...
def eliminate_system(system: Floats) -> None: ...
def compute_exponentials(values: object) -> Floats: ...
def compute_logarithms(values: object) -> Floats: ...

class CellEncoder:
    def __init__(self, features: tuple[Any, ...], n_folds: int) -> None: ...
    def apply(self, cells: Floats, folds: Integers | None, threads: int) -> Floats: ...
