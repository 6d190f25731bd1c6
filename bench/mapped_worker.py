"""One step of the `mapped` suite, in a fresh process: `python -P mapped_worker.py JSON`. It prints a JSON result.

It imports nothing from bench, so that PYTHONPATH alone selects the build of knn_native.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

K = 10
DISTRICT_COUNT = 50
DAY_COUNT = 2000
WHERE = {"district": "district 7", "day": (100, 400)}
Query = Callable[[np.ndarray], Any]


def make_rows(row_count: int, feature_count: int, seed: int = 0) -> np.ndarray:
    dtype = np.float64 if feature_count < 100 else np.float32
    return np.random.default_rng(seed).standard_normal((row_count, feature_count), dtype)


def fit_model(X: np.ndarray) -> Any:
    from knn_native import KNeighborsRegressor

    rng = np.random.default_rng(1)
    districts = np.array([f"district {index}" for index in range(DISTRICT_COUNT)], object)
    attributes = {
        "district": districts[rng.integers(DISTRICT_COUNT, size=len(X))],
        "day": rng.integers(DAY_COUNT, size=len(X)),
    }
    ids = np.array([f"listing-{index:08}" for index in rng.permutation(len(X))], object)
    model = KNeighborsRegressor(K, scale="standard" if X.dtype == np.float64 else None)
    return model.fit(X, X[:, 0], ids=ids, attributes=attributes)


def save_model(library: str, X: np.ndarray, path: str, options: dict[str, Any]) -> None:
    if library == "knn_native":
        fit_model(X).save(path, **options)
    elif library == "scikit-learn":
        import joblib
        from sklearn.neighbors import KNeighborsRegressor

        joblib.dump(KNeighborsRegressor(K).fit(X, X[:, 0]), path)
    else:
        import faiss

        index = faiss.IndexFlatL2(X.shape[1])
        index.add(X.astype(np.float32))
        faiss.write_index(index, path)


def import_loader(library: str) -> Callable[..., Query]:
    """Import `library`, and return a function that loads a file and returns its query. The peers have no filter."""
    if library == "knn_native":
        from knn_native import load

        return lambda path, **options: make_filtered_query(load(path, **options))
    if library == "scikit-learn":
        import joblib
        import sklearn.neighbors  # noqa: F401

        return lambda path: joblib.load(path, mmap_mode="r").predict
    import faiss

    def load_flat_index(path: str) -> Query:
        index = faiss.read_index(path, faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
        return lambda rows: index.search(rows.astype(np.float32), K)

    return load_flat_index


def make_filtered_query(model: Any) -> Query:
    return lambda rows: model.predict(rows, where=WHERE)


def read_private_bytes() -> int:
    """Return the process's anonymous memory, which no other process can share. It is 0 except on Linux."""
    path = Path("/proc/self/smaps_rollup")
    lines = path.read_text().splitlines() if path.exists() else []
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Anonymous:"))


def measure_warm_latency(query: Query, queries: np.ndarray) -> float:
    """Return the median latency of one row, in a second pass over the queries that fit in half a second."""
    deadline = time.perf_counter() + 0.5
    rows = []
    for row in queries[:, None]:
        query(row)
        rows.append(row)
        if time.perf_counter() > deadline:
            break
    latencies = []
    for row in rows:
        start = time.perf_counter()
        query(row)
        latencies.append(time.perf_counter() - start)
    return float(np.median(latencies))


def run_step(step: str, library: str, shape: list[int], path: str, options: dict[str, Any]) -> dict[str, float]:
    queries = make_rows(300, shape[1], seed=2)
    if step == "save":
        save_model(library, make_rows(*shape), path, options)
        return {}
    if step == "fit":
        return {"warm": measure_warm_latency(make_filtered_query(fit_model(make_rows(*shape))), queries)}
    load_query = import_loader(library)
    initial_bytes = read_private_bytes()
    start = time.perf_counter()
    query = load_query(path, **options)
    load_seconds = time.perf_counter() - start
    query(queries[:1])
    first_seconds = time.perf_counter() - start
    warm_seconds = measure_warm_latency(query, queries)
    private_bytes = read_private_bytes() - initial_bytes
    return {"load": load_seconds, "first": first_seconds, "warm": warm_seconds, "private": private_bytes}


if __name__ == "__main__":
    print(json.dumps(run_step(**json.loads(sys.argv[1]))))
