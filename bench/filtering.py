"""Filtered search against faiss's id selector, and against a NumPy subset given to the fastest peer."""

import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import faiss
import napf
import numpy as np
from pykdtree.kdtree import KDTree

from knn_native import NearestNeighbors, col, row_id, within_km

from . import report
from .peers import CORE_COUNT
from .timing import (
    KNN_NATIVE,
    SPEEDUPS,
    compare_calls,
    format_speedup,
    log_progress,
    measure_latencies,
    time_call,
    track_progress,
)
from .workloads import make_gaussian

K = 10
N_QUERIES = 2000
PER_QUERY_SAMPLE = 100
SHAPES = {
    "1M x 8": (1_000_000, 8, np.float64),
    "200,000 x 384": (200_000, 384, np.float32),
    "100,000 x 128": (100_000, 128, np.float32),
}
SELECTOR = "faiss, selector"
Calls = dict[str, Callable[[], Any]]


class FilterCase(NamedTuple):
    """Both functions take a query's index. If `is_per_query`, `make_where` also takes a slice of the queries."""

    make_where: Callable[[Any], Any]
    make_mask: Callable[[int], np.ndarray]
    is_per_query: bool = False


class Listings:
    """Attributes that are independent of the features. Ours are text where it is natural; the peers get its codes."""

    def __init__(self, row_count: int) -> None:
        rng = np.random.default_rng(0)
        self.draw = rng.random(row_count)
        self.zone = rng.integers(100, size=row_count)
        self.day = rng.integers(1000, size=row_count)
        self.seller = rng.integers(20_000, size=row_count)
        self.floor = np.where(rng.random(row_count) < 0.05, np.nan, rng.integers(9, size=row_count))
        self.lat = rng.normal(51.5, 0.1, row_count)
        self.lon = rng.normal(-0.1, 0.16, row_count)
        self.districts = np.array([f"district {zone}" for zone in range(100)], object)
        self.sellers = np.array([f"seller {seller}" for seller in range(20_000)], object)
        self.ids = np.array([f"listing {index}" for index in range(row_count)], object)

    def get_attributes(self) -> dict[str, np.ndarray]:
        numbers = {name: getattr(self, name) for name in ("draw", "zone", "day", "floor", "lat", "lon")}
        return numbers | {"district": self.districts[self.zone], "seller": self.sellers[self.seller]}

    def mask_ids(self, indices: np.ndarray, is_allowed: bool) -> np.ndarray:
        mask = np.full(len(self.ids), not is_allowed)
        mask[indices] = is_allowed
        return mask

    def mask_disc(self, latitude: float, longitude: float, km: float) -> np.ndarray:
        """The haversine formula is computed only for the rows in the disc's band of latitudes."""
        angle = km / 6371.0088
        mask = (self.lat >= latitude - np.degrees(angle)) & (self.lat <= latitude + np.degrees(angle))
        rows = np.flatnonzero(mask)
        phi, center_phi = np.radians(self.lat[rows]), np.radians(latitude)
        longitude_terms = np.sin(np.radians(self.lon[rows] - longitude) / 2) ** 2
        haversines = np.sin((phi - center_phi) / 2) ** 2 + np.cos(phi) * np.cos(center_phi) * longitude_terms
        mask[rows] = haversines <= np.sin(angle / 2) ** 2
        return mask

    def list_cases(self) -> dict[str, FilterCase]:
        draw, zone, day, seller = self.draw, self.zone, self.day, self.seller
        cases = {}
        for fraction in 0.5, 0.01, 0.0001:
            label = f"keeping {fraction:.2%}".replace(".00", "")
            mask = draw < fraction
            cases[f"mask {label}"] = FilterCase(lambda _, mask=mask: mask, lambda _, mask=mask: mask)
            cases[f"range {label}"] = FilterCase(
                lambda _, stop=fraction: {"draw": (None, stop)}, lambda _, stop=fraction: draw < stop
            )
        rng = np.random.default_rng(1)
        zones, starts, sellers = (rng.integers(stop, size=N_QUERIES) for stop in (100, 750, 20_000))
        districts = self.districts[[3, 40, 77]].tolist()
        own_rows = rng.choice(len(draw), 50, replace=False)
        own_ids = self.ids[own_rows].tolist()
        latitudes, longitudes = self.lat[:N_QUERIES], self.lon[:N_QUERIES]
        return cases | {
            "`is_in` 3 districts of 100": FilterCase(
                lambda _: col("district").is_in(districts), lambda _: (zone == 3) | (zone == 40) | (zone == 77)
            ),
            "`is_in` 50 ids": FilterCase(lambda _: row_id().is_in(own_ids), lambda _: self.mask_ids(own_rows, True)),
            "`~is_in` 50 ids": FilterCase(lambda _: ~row_id().is_in(own_ids), lambda _: self.mask_ids(own_rows, False)),
            "`is_null`, keeping 5%": FilterCase(lambda _: col("floor").is_null(), lambda _: np.isnan(self.floor)),
            "a district or the last 10 days": FilterCase(
                lambda _: (col("district") == districts[0]) | (col("day") >= 990), lambda _: (zone == 3) | (day >= 990)
            ),
            "`within_km` 2 of one centre": FilterCase(
                lambda _: within_km("lat", "lon", center=(51.5, -0.1), km=2), lambda _: self.mask_disc(51.5, -0.1, 2)
            ),
            "each query's zone and 250 days": FilterCase(
                lambda i: {"zone": zones[i], "day": (starts[i], starts[i] + 250)},
                lambda i: (zone == zones[i]) & (day >= starts[i]) & (day < starts[i] + 250),
                is_per_query=True,
            ),
            "`!=` each query's seller": FilterCase(
                lambda i: col("seller") != self.sellers[sellers[i]], lambda i: seller != sellers[i], is_per_query=True
            ),
            "`within_km` 2 of each query": FilterCase(
                lambda i: within_km("lat", "lon", center=(latitudes[i], longitudes[i]), km=2),
                lambda i: self.mask_disc(latitudes[i], longitudes[i], 2),
                is_per_query=True,
            ),
        }


class FilteredPeers:
    """Filtered search in the peers. Each call runs `make_mask`, so comparing an attribute is part of its time."""

    def __init__(self, X: np.ndarray) -> None:
        self.X = X
        self.X_float32 = X.astype(np.float32)
        self.flat_index = faiss.IndexFlatL2(X.shape[1])
        self.flat_index.add(self.X_float32)

    def make_calls(self, make_mask: Callable[[], np.ndarray], queries: np.ndarray) -> Calls:
        queries_float32 = queries.astype(np.float32)

        def search_with_selector() -> object:
            bits = np.packbits(make_mask(), bitorder="little")
            return self.flat_index.search(
                queries_float32, K, params=faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits))
            )

        def search_subset(rows: np.ndarray, search: Callable[[np.ndarray, int], Any]) -> object:
            allowed_indices = np.flatnonzero(make_mask())
            if not len(allowed_indices):
                return allowed_indices
            subset = rows.take(allowed_indices, axis=0)
            return allowed_indices[search(subset, min(K, len(allowed_indices)))[1]]

        calls = {SELECTOR: search_with_selector}
        calls["faiss, subset"] = partial(
            search_subset, self.X_float32, lambda rows, k: faiss.knn(queries_float32, rows, k)
        )
        if self.X.shape[1] <= 16:
            thread_count = 1 if len(queries) == 1 else CORE_COUNT
            calls["pykdtree, subset"] = partial(search_subset, self.X, lambda rows, k: KDTree(rows).query(queries, k))
            calls["napf, subset"] = partial(
                search_subset,
                self.X,
                lambda rows, k: napf.KDT(rows, nthread=thread_count).knn_search(queries, k, thread_count),
            )
        return calls


def call_sequentially(calls: list[Callable[[], Any]]) -> list[Any]:
    return [call() for call in calls]


def compare_latencies(get_calls: Callable[[int], Calls]) -> str:
    """Format the speedup in median latency over 50 different queries."""
    cases = [get_calls(index) for index in range(50)]
    times = {
        name: statistics.median(measure_latencies(lambda calls, name=name: calls[name](), cases)) for name in cases[0]
    }
    return format_speedup(times, "one_row")


def benchmark_filters(shape: str, name_filters: list[str]) -> Iterator[list[str]]:
    row_count, feature_count, dtype = SHAPES[shape]
    workload = make_gaussian(row_count, feature_count, N_QUERIES, dtype)
    queries = workload.queries
    listings = Listings(row_count)
    model = NearestNeighbors(K).fit(workload.X, ids=listings.ids, attributes=listings.get_attributes())
    peers = FilteredPeers(workload.X)

    def make_calls(case: FilterCase, selection: int | slice) -> Calls:
        """Building the expression is part of our time."""
        rows = np.atleast_2d(queries[selection])
        native_call = {KNN_NATIVE: lambda: model.kneighbors(rows, where=case.make_where(selection))}
        return native_call | peers.make_calls(partial(case.make_mask, selection), rows)

    cases = listings.list_cases()
    for name in track_progress(cases, name_filters):
        case = cases[name]
        indices = model.kneighbors(queries[:1], return_distance=False, where=case.make_where(0))[0]
        allowed_rows = np.flatnonzero(case.make_mask(0))
        expected = NearestNeighbors(min(K, len(allowed_rows))).fit(workload.X[allowed_rows]).kneighbors(queries[:1])[1]
        np.testing.assert_array_equal(indices[indices >= 0], allowed_rows[expected[0]])
        batch = make_calls(case, slice(PER_QUERY_SAMPLE if case.is_per_query else N_QUERIES))
        extrapolated = {}
        if case.is_per_query:  # the peers have one filter for each call
            singles = [make_calls(case, index) for index in range(PER_QUERY_SAMPLE)]
            for library in batch.keys() - {KNN_NATIVE}:
                batch[library] = partial(call_sequentially, [calls[library] for calls in singles])
        else:
            sample_call = make_calls(case, slice(PER_QUERY_SAMPLE))[SELECTOR]
            extrapolated[SELECTOR] = time_call(sample_call)[0] * N_QUERIES / PER_QUERY_SAMPLE
        label = f"{name} ({PER_QUERY_SAMPLE} queries)" if case.is_per_query else name
        yield [
            shape,
            label,
            compare_calls(batch, extrapolated=extrapolated),
            compare_latencies(partial(make_calls, case)),
        ]


def run_suite(options: Namespace) -> str:
    rows = []
    for shape in ["100,000 x 128"] if options.quick else SHAPES:
        for row in benchmark_filters(shape, options.only):
            log_progress(" | ".join(row))
            rows.append(row)
    summaries = (
        f"**{statistics.geometric_mean(SPEEDUPS[measure]):.1f}x**, least {min(SPEEDUPS[measure]):.1f}x"
        for measure in ("batch", "one_row")
    )
    rows.append(["all", "geometric mean", *summaries])
    return report.format_table(["Rows", "Filter", f"{N_QUERIES:,} queries", "One row"], rows)
