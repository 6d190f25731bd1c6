"""Balances shards across Dask's workers, and pins each search to the worker that holds its shard."""

from collections.abc import Hashable

import dask
from dask.delayed import Delayed
from distributed import Client, Scheduler, SchedulerPlugin, get_client, wait

from knn_native._utils.warnings import warn_caller
from knn_native.dask.tasks import Shard

_SHARD_TYPE_NAME = f"{Shard.__module__}.{Shard.__name__}"


class _Placement(SchedulerPlugin):  # type: ignore[misc]
    """Pins searches to their shards. By default, the scheduler would copy shards to the workers with the queries.

    Task annotations are insufficient: optimising a Dask array drops them, and renames fused tasks.
    The plugin changes only tasks that read a shard, and removes itself when the last shard is forgotten.
    """

    name = "knn_native-placement"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.shards = {key for key, task in scheduler.tasks.items() if task.type == _SHARD_TYPE_NAME}
        self.pinned: set[Hashable] = set()  # the keys of tasks that should run on their shard's worker

    def update_graph(self, scheduler: Scheduler, *, tasks: list[Hashable], **_: object) -> None:
        for task in filter(None, map(scheduler.tasks.get, tasks)):
            shards = [dependency for dependency in task.dependencies if dependency.key in self.shards]
            is_restricted = task.worker_restrictions or task.host_restrictions or task.resource_restrictions
            if len(shards) != 1 or not shards[0].who_has or (is_restricted and not task.loose_restrictions):
                continue  # strict restrictions set by the user take precedence
            task.worker_restrictions = task.worker_restrictions or {worker.address for worker in shards[0].who_has}
            task.loose_restrictions = True
            self.pinned.add(task.key)

    def transition(self, key: Hashable, start: str, finish: str, *_: object, **__: object) -> None:
        if key in self.pinned:
            # Strict while a worker has the task, so that no other steals it. Loose otherwise, so that it
            # can be given to another worker if that one dies.
            self.scheduler.tasks[key].loose_restrictions = finish != "processing"
        if finish == "memory" and self.scheduler.tasks[key].type == _SHARD_TYPE_NAME:
            self.shards.add(key)
        elif finish == "forgotten":
            self.pinned.discard(key)
            self.shards.discard(key)
            if not self.shards:
                self.scheduler.remove_plugin(self.name)


def _move_shard(shard: Shard) -> Shard:
    return shard


def _rebalance_shards(client: Client, shards: list[Delayed], row_counts: list[int]) -> list[Delayed]:
    """Balance the rows per thread with few moves, since every query waits for the most loaded worker."""
    thread_counts = client.nthreads()
    workers_by_key = client.who_has(client.futures_of(shards))
    current_workers = [next(iter(workers_by_key.get(shard.key, ())), None) for shard in shards]
    if not set(current_workers) <= thread_counts.keys():  # a worker has just left the cluster
        return shards
    loads = dict.fromkeys(thread_counts, 0)
    for current_worker, row_count in zip(current_workers, row_counts, strict=True):
        loads[current_worker] += row_count
    balanced_shards = []
    for shard, current_worker, row_count in zip(shards, current_workers, row_counts, strict=True):
        target_worker = min(loads, key=lambda worker: (loads[worker] + row_count) / thread_counts[worker])
        target_load = (loads[target_worker] + row_count) / thread_counts[target_worker]
        if target_load < 0.9 * loads[current_worker] / thread_counts[current_worker]:
            loads[current_worker] -= row_count
            loads[target_worker] += row_count
            with dask.annotate(workers=[target_worker], allow_other_workers=True):
                shard = dask.delayed(_move_shard)(shard).persist()
        balanced_shards.append(shard)
    wait(balanced_shards)
    return balanced_shards


def distribute_shards(shards: list[Delayed], row_counts: list[int]) -> list[Delayed]:
    """Return the shards after balancing them across workers. `row_counts` has each shard's row count."""
    try:
        client = get_client()
    except ValueError:
        return shards
    if not client.futures_of(shards):  # a local scheduler built them
        return shards
    try:
        client.register_plugin(_Placement())
    except ValueError as error:
        warn_caller(f"the scheduler refused knn_native's plugin, so it may copy shards: {error}")
    return _rebalance_shards(client, shards, row_counts)
