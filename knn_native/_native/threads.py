"""Chooses the thread count for a parallel job."""

import math
import os
import time

from knn_native import _native

# Waking a sleeping thread takes about as long as this much work, in cycles.
WORK_PER_THREAD = 150_000
_QUOTA_SECONDS = 1.0
_quota = (-math.inf, math.inf)  # the time of the last read, and the quota in CPUs


def _read_text(*path: str) -> str:
    try:
        with open(os.path.join(*path), encoding="utf-8", errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def _read_quota(directory: str, version: int) -> float:
    names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    limit = [field for name in names for field in _read_text(directory, name).split()]
    return int(limit[0]) / int(limit[1]) if len(limit) == 2 and limit[0].isdigit() else math.inf


def read_cgroup_cpu_limit(membership: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup") -> float:
    """Return the smallest CPU quota of this process's cgroup and its ancestors, in CPUs."""
    min_quota = math.inf
    for line in filter(None, _read_text(membership).split("\n")):
        controllers, _, path = line.partition(":")[2].partition(":")
        parts = [part for part in path.split("/") if part]
        if (controllers and "cpu" not in controllers.split(",")) or ".." in parts:  # ".." is outside the namespace
            continue
        root = os.path.join(mount, controllers)
        root = root if os.path.isdir(root) else os.path.join(mount, "cpu")
        # A container may see the host's cgroup path while one of its ancestors is mounted as the root.
        suffixes = (parts[start:] for start in range(len(parts)))
        parts = next((suffix for suffix in suffixes if os.path.isdir(os.path.join(root, *suffix))), parts)
        for depth in range(len(parts) + 1):
            min_quota = min(min_quota, _read_quota(os.path.join(root, *parts[:depth]), 1 if controllers else 2))
    return min_quota


def _count_allowed_cpus() -> int:
    if _native.kernels.OPENMP:
        return _native.kernels.get_openmp_cpu_count()
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _get_default_thread_count(cpu_count: int) -> int:
    """Return the OpenMP default. OMP_NUM_THREADS applies without OpenMP too, since joblib and Dask set it."""
    if _native.kernels.OPENMP:
        return _native.kernels.get_openmp_thread_count()
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(requested) if requested.isdecimal() and int(requested) else cpu_count


def count_usable_cpus() -> int:
    """Return the number of CPUs that the affinity mask and the cgroup quota allow."""
    global _quota
    now = time.monotonic()
    if now - _quota[0] > _QUOTA_SECONDS:
        _quota = (now, read_cgroup_cpu_limit())
    return math.ceil(min(_count_allowed_cpus(), _quota[1]))


def check_n_jobs(n_jobs: object) -> None:
    if n_jobs is not None and (isinstance(n_jobs, bool) or not hasattr(n_jobs, "__index__")):
        raise TypeError(f"n_jobs must be an integer or None, not {n_jobs!r}")
    if n_jobs == 0:
        raise ValueError("n_jobs cannot be 0: use None for every CPU, or 1 for the calling thread")


def choose_thread_count(n_jobs: int | None, work: float = math.inf) -> int:
    """Return the thread count for a job of about `work` cycles, at most one per usable CPU."""
    if work < 2 * WORK_PER_THREAD or n_jobs == 1:
        return 1
    cpu_count = count_usable_cpus()
    if n_jobs is None:
        n_jobs = _get_default_thread_count(cpu_count)
    elif n_jobs < 0:
        n_jobs += cpu_count + 1
    return max(1, int(min(n_jobs, cpu_count, work / WORK_PER_THREAD)))
