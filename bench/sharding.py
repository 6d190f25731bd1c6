"""Dask worker processes on this machine: memory, overhead against one process, peers, and traffic."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import knn_native
import knn_native.dask

from . import peers, report
from .timing import KNN_NATIVE, compare_calls, measure_min_time, track_progress

FEATURE_COUNT = 128
K = 10


def start_cluster(worker_count: int, memory_limit: Any = None) -> LocalCluster:
    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address=None,
    )


def make_training_set(
    row_count: int, shard_count: int, feature_count: int = FEATURE_COUNT
) -> tuple[da.Array, da.Array]:
    X = da.random.default_rng(0).standard_normal(
        (row_count, feature_count), chunks=(row_count // shard_count, feature_count), dtype=np.float32
    )
    return X, X[:, 0]


def make_queries(query_count: int, feature_count: int = FEATURE_COUNT) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((query_count, feature_count), np.float32)


def measure_memory(row_count: int) -> str:
    X, y = make_training_set(2 * row_count, 64)
    memory_limit = max(0.8 * X.nbytes, 6e8)
    with start_cluster(6, int(memory_limit)) as cluster, Client(cluster) as client:
        model = knn_native.dask.KNeighborsRegressor(K).fit(X, y)
        seconds = measure_min_time(model.predict, make_queries(500))
        spilled = client.run(lambda dask_worker: dask_worker.data.spilled_total.disk)
        return (
            f"Six workers limited to {memory_limit / 1e9:.2f} GB each fitted {X.nbytes / 1e9:.2f} GB of rows, spilled "
            f"{sum(spilled.values()) / 1e6:.0f} MB to disk, "
            f"and answered 500 queries in {report.format_duration(seconds)}.\n"
        )


def measure_overhead(row_count: int) -> str:
    X, y = make_training_set(row_count, 2 * peers.CORE_COUNT)
    batch = make_queries(4000)
    local_model = knn_native.KNeighborsRegressor(K).fit(X.compute(), y.compute())
    with start_cluster(peers.CORE_COUNT) as cluster, Client(cluster):
        sharded_model = knn_native.dask.KNeighborsRegressor(K).fit(X, y)
        if (sharded_model.predict(batch) != local_model.predict(batch)).any():
            raise AssertionError("the sharded model's predictions differ from the single-process model's")
        times = np.min(
            [[measure_min_time(model.predict, batch) for model in (sharded_model, local_model)] for _ in range(2)],
            axis=0,
        )
    return (
        f"On {row_count:,} x {FEATURE_COUNT} rows, 4,000 queries take {report.format_duration(times[0])} "
        f"on {peers.CORE_COUNT} workers and {report.format_duration(times[1])} in one process: "
        f"{times[0] / times[1]:.2f}x.\n"
    )


class PeerShard:
    """One shard of a peer's index. The peers have no Dask support, so this class and `predict_with_peer` supply it."""

    def __init__(self, build: Callable[[np.ndarray], peers.Search], X: np.ndarray, y: np.ndarray) -> None:
        self.search = build(X)
        self.y = y

    def find_neighbors(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distances, rows = self.search(batch, K)
        return distances, self.y[rows]


def predict_with_peer(shards: list[Any], batch: np.ndarray) -> np.ndarray:
    shard_results = dask.compute(*(shard.find_neighbors(batch) for shard in shards))
    distances, targets = map(np.hstack, zip(*shard_results, strict=True))
    return np.take_along_axis(targets, np.argpartition(distances, K)[:, :K], axis=1).mean(axis=1)


def compare_peers(row_count: int) -> str:
    """Compare with the peers on Dask's local scheduler, because several peers' indexes cannot be serialised."""
    table = []
    for feature_count, algorithm, query_counts in (4, "kd_tree", (10, 100_000)), (FEATURE_COUNT, "brute", (10, 1000)):
        X, y = dask.persist(*make_training_set(row_count, 2 * peers.CORE_COUNT, feature_count))
        calls = {KNN_NATIVE: knn_native.dask.KNeighborsRegressor(K).fit(X, y).predict}
        for name, search in peers.list_searches_by_algorithm(feature_count, (algorithm,)).items():
            build = dask.delayed(partial(PeerShard, search))
            calls[name] = partial(predict_with_peer, dask.persist(*map(build, X.to_delayed().ravel(), y.to_delayed())))
        for query_count in query_counts:
            bound_calls = {
                name: partial(call, make_queries(query_count, feature_count)) for name, call in calls.items()
            }
            table.append([f"{row_count:,} x {feature_count}", f"{query_count:,}", compare_calls(bound_calls)])
    return report.format_table(["Rows x features", "Queries", "`predict` on Dask's local scheduler"], table)


def measure_traffic(row_count: int) -> str:
    table = []
    with start_cluster(2) as cluster, Client(cluster) as client:

        def get_bytes_sent() -> int:
            return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

        for size, shard_count, query_count in (
            (row_count // 10, 4, 1000),
            (row_count, 4, 1000),
            (row_count, 4, 4000),
            (row_count, 16, 4000),
        ):
            model = knn_native.dask.KNeighborsRegressor(K).fit(*make_training_set(size, shard_count))
            initial_bytes = get_bytes_sent()
            model.predict(make_queries(query_count))
            bound = query_count * shard_count * (4 * FEATURE_COUNT + 16 * K)
            table.append(
                [
                    f"{size:,}",
                    shard_count,
                    f"{query_count:,}",
                    f"{(get_bytes_sent() - initial_bytes) / 1e6:.1f} MB",
                    f"{bound / 1e6:.1f} MB",
                ]
            )
    return report.format_table(
        ["Training rows", "Shards", "Queries", "Sent by the workers", "Queries x (features + k) x shards"], table
    )


def run_suite(options: Namespace) -> str:
    benchmarks = {
        "memory": measure_memory,
        "overhead": measure_overhead,
        "peers": compare_peers,
        "traffic": measure_traffic,
    }
    return "\n".join(
        benchmarks[name](64_000 if options.quick else 1_024_000) for name in track_progress(benchmarks, options.only)
    )
