"""Numerical edge cases for nearest-neighbour search, other shared data generators, and a NumPy test oracle."""

import zlib

import numpy as np


def _with_queries(make_rows):
    """Return a case that draws both its rows and its queries from `make_rows`."""
    return lambda rng, n_rows, n_queries, n_features: (
        make_rows(rng, (n_rows, n_features)),
        make_rows(rng, (n_queries, n_features)),
    )


def _make_gaussian_rows(rng, shape):
    return rng.normal(size=shape)


def _make_timestamp_rows(rng, shape):
    rows = rng.normal(size=shape)
    rows[:, 0] = 1.7e9 + rng.integers(0, 50, shape[0]) * 86400
    return rows


def _make_rows_with_outlier(rng, shape):
    rows = rng.normal(size=shape)
    rows[rng.integers(shape[0])] = 1e9
    return rows


def _make_self_query_case(rng, n_rows, n_queries, n_features):
    rows = rng.normal(size=(n_rows, n_features))
    return rows, rows[rng.integers(n_rows, size=n_queries)]


def _make_duplicate_case(rng, n_rows, n_queries, n_features):
    distinct_rows = rng.normal(size=(5, n_features))
    return distinct_rows[rng.integers(5, size=n_rows)], np.vstack(
        [distinct_rows, rng.normal(size=(n_queries, n_features))]
    )[:n_queries]


def _make_sphere_case(rng, n_rows, n_queries, n_features):
    """Return near-ties: rows on a unit sphere around the queries, whose distances differ only by rounding error."""
    rows = rng.normal(size=(n_rows, n_features))
    center = rng.normal(size=n_features) * 3
    rows = center + rows / np.linalg.norm(rows, axis=1, keepdims=True)
    rows[: n_rows // 2] -= 2 * center
    return rows, center + rng.normal(size=(n_queries, n_features)) * 10.0 ** rng.integers(-17, -5, (n_queries, 1))


def _make_distant_clusters(rng, shape):
    return rng.normal(size=shape) + 3000.0 * rng.integers(-1, 2, (shape[0], 1))


def _make_descending_distance_case(rng, n_rows, n_queries, n_features):
    rows = rng.normal(size=(n_rows, n_features))
    return rows[np.argsort(-np.linalg.norm(rows, axis=1))], rng.normal(size=(n_queries, n_features)) * 0.01


CASES = {
    "gaussian": _with_queries(_make_gaussian_rows),
    "float32": _with_queries(lambda rng, shape: rng.normal(size=shape).astype(np.float32)),
    "float32 offset by 1e6": _with_queries(lambda rng, shape: (rng.normal(size=shape) + 1e6).astype(np.float32)),
    "float64 queries, float32 rows": lambda rng, n_rows, n_queries, n_features: (
        (1 + rng.normal(size=(n_rows, n_features)) * 1e-6).astype(np.float32),
        1 + rng.normal(size=(n_queries, n_features)) * 1e-6,
    ),
    "timestamps": _with_queries(_make_timestamp_rows),
    "own rows": _make_self_query_case,
    "uint8": _with_queries(lambda rng, shape: rng.choice(np.array([0, 16, 255], np.uint8), shape)),
    "binary": _with_queries(lambda rng, shape: rng.random(shape) < 0.3),
    "signs": _with_queries(lambda rng, shape: np.repeat(rng.choice([-1.0, 1.0], (shape[0], 1)), shape[1], axis=1)),
    "one-hot": _with_queries(lambda rng, shape: np.eye(shape[1])[rng.integers(shape[1], size=shape[0])]),
    "tiny": _with_queries(lambda rng, shape: rng.normal(size=shape) * 1e-30),
    "huge": _with_queries(lambda rng, shape: rng.normal(size=shape) * 1e30),
    "largest": _with_queries(lambda rng, shape: rng.uniform(-1, 1, shape) * 1e150),
    "squares underflow": _with_queries(lambda rng, shape: rng.normal(size=shape) * 1e-170),
    "squares are subnormal": _with_queries(lambda rng, shape: rng.normal(size=shape) * 1e-161),
    "every magnitude": _with_queries(
        lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-60, 60, (shape[0], 1))
    ),
    "outlier": _with_queries(_make_rows_with_outlier),
    "heavy tails": _with_queries(lambda rng, shape: rng.standard_cauchy(shape)),
    "far queries": lambda rng, n_rows, n_queries, n_features: (
        rng.normal(size=(n_rows, n_features)),
        rng.normal(size=(n_queries, n_features)) * 10.0 ** rng.integers(1, 60, (n_queries, 1)),
    ),
    "grid": lambda rng, n_rows, n_queries, n_features: (
        rng.integers(0, 5, (n_rows, n_features)),
        rng.integers(0, 4, (n_queries, n_features)) + 0.5,
    ),
    "duplicates": _make_duplicate_case,
    "identical": lambda rng, n_rows, n_queries, n_features: (
        np.full((n_rows, n_features), 0.1),
        rng.normal(size=(n_queries, n_features)),
    ),
    "sphere": _make_sphere_case,
    "far clusters": _with_queries(_make_distant_clusters),
    "approaching": _make_descending_distance_case,
}


def make_dataset(case, n_rows, n_queries, n_features, seed=0):
    return CASES[case](np.random.default_rng([zlib.crc32(case.encode()), seed]), n_rows, n_queries, n_features)


def search_brute_force(rows, queries, k):
    """Return the k smallest squared distances and their row indices. test_reference.py checks this oracle."""
    columns = np.array(rows, np.float64, order="F").T
    queries = np.asarray(queries, np.float64)
    rdists = np.zeros((len(queries), len(rows)))
    block_size = max(1, 32_768 // len(rows))  # queries per block, so that the temporary arrays fit in the cache
    for start in range(0, len(queries), block_size):
        block_rdists = rdists[start : start + block_size]
        for column, query_values in zip(columns, queries[start : start + block_size].T, strict=True):
            differences = column - query_values[:, None]
            block_rdists += differences * differences
    indices = np.argsort(rdists, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(rdists, indices, axis=1), indices


def _convert_to_array(values):
    """Return `values` as an array. Python integers become int64, although NumPy 1 on Windows defaults to int32."""
    array = np.asarray(values)
    return array.astype(np.int64) if array.dtype.kind == "i" and not hasattr(values, "dtype") else array


def assert_same(actual, expected):
    """Assert that each pair of arrays is equal in shape, dtype, values and sign of zero. All NaNs compare equal."""
    for actual_values, expected_values in zip(actual, expected, strict=True):
        actual_array, expected_array = _convert_to_array(actual_values), _convert_to_array(expected_values)
        assert actual_array.shape == expected_array.shape
        if expected_array.size or hasattr(expected_values, "dtype"):  # an empty list has no dtype
            assert actual_array.dtype == expected_array.dtype, (
                f"the dtype is {actual_array.dtype}, expected {expected_array.dtype}"
            )
        if actual_array.dtype.kind == "O" and actual_array.size and isinstance(actual_array.flat[0], np.ndarray):
            assert_same(actual_array.flat, expected_array.flat)
            continue
        np.testing.assert_array_equal(actual_array, expected_array)
        if actual_array.dtype.kind == "f":
            is_zero = actual_array == 0
            assert (np.signbit(actual_array[is_zero]) == np.signbit(expected_array[is_zero])).all(), (
                "the sign of a zero differs"
            )


METRIC_FEATURE_COUNT = 6
_MATRIX_FACTOR = np.random.default_rng(0).normal(size=(METRIC_FEATURE_COUNT, METRIC_FEATURE_COUNT))
METRICS = {
    **{
        name: {"metric": name}
        for name in ("euclidean", "l2", "sqeuclidean", "manhattan", "l1", "cityblock", "chebyshev")
    },
    **{name: {"metric": name} for name in ("cosine", "correlation", "haversine", "hamming", "canberra", "braycurtis")},
    **{f"p={p}": {"p": p} for p in (0.3, 0.5, 1, 1.1, 1.5, 3, 15, 1000, 5000, np.inf)},
    **{f"w, p={p}": {"p": p, "metric_params": {"w": np.arange(METRIC_FEATURE_COUNT) / 2}} for p in (1, 2, 3, np.inf)},
    "seuclidean": {"metric": "seuclidean", "metric_params": {"V": np.arange(1, METRIC_FEATURE_COUNT + 1) / 3}},
    "mahalanobis": {"metric": "mahalanobis", "metric_params": {"VI": _MATRIX_FACTOR @ _MATRIX_FACTOR.T}},
    "singular mahalanobis": {
        "metric": "mahalanobis",
        "metric_params": {"VI": _MATRIX_FACTOR[:, :3] @ _MATRIX_FACTOR[:, :3].T},
    },
}


def make_metric_dataset(name, n_rows, n_queries):
    """Return rows, targets and queries that are valid for `METRICS[name]`."""
    rng = np.random.default_rng(1)
    rows = rng.uniform(-1.5, 1.5, (n_rows + n_queries, 2 if name == "haversine" else METRIC_FEATURE_COUNT))
    rows = rows.round() if name == "hamming" else rows
    return rows[n_queries:], rng.normal(size=n_rows), rows[:n_queries]


def split_train_test(X, y):
    """Return (X_train, y_train, X_test, y_test): a seeded 75/25 split of at most 40,000 rows."""
    order = np.random.default_rng(0).permutation(len(X))[:40_000]
    test_indices, train_indices = np.split(order, [len(order) // 4])
    return X[train_indices], y[train_indices], X[test_indices], y[test_indices]


def make_house_table(row_count, seed=0):
    """Return a DataFrame with id, text, numeric, date and boolean columns and missing values, and its targets."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    town_codes = rng.integers(4, size=row_count)
    area = rng.uniform(40, 200, row_count)
    distance_km = rng.uniform(0, 20, row_count).round(1)
    columns = {
        "listing": [f"h{seed}-{row_index}" for row_index in range(row_count)],
        "town": np.where(rng.random(row_count) < 0.03, None, np.array(["Ely", "Hove", "York", "Rye"])[town_codes]),
        "area": np.where(rng.random(row_count) < 0.03, np.nan, area.round()),
        "km": distance_km,
        "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(700, size=row_count), "D"),
        "garden": rng.random(row_count) < 0.5,
    }
    prices = area * (1 + town_codes / 3) * (1 + 2 * np.exp(-distance_km / 5)) * rng.lognormal(0, 0.05, row_count)
    return pd.DataFrame(columns), prices
