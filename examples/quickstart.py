"""Fit, predict, check the predictions against the pure-Python reference, and compare their speed."""

import time

import numpy as np

from knn_native import KNeighborsRegressor, build_info, reference

# Each row is (bedrooms, age), and the target is the price.
houses = [[3, 10], [2, 5], [4, 15], [3, 2]]
prices = [300, 250, 400, 350]
model = KNeighborsRegressor(n_neighbors=2).fit(houses, prices)
print("A house with 3 bedrooms, 8 years old:", model.predict([[3, 8]])[0])

rng = np.random.default_rng(0)
X, queries = rng.normal(size=(20_000, 6)), rng.normal(size=(10_000, 6))
y = np.sin(X).sum(axis=1)
model = KNeighborsRegressor(n_neighbors=10).fit(X, y)

start = time.perf_counter()
predictions = model.predict(queries)
native_seconds = (time.perf_counter() - start) / len(queries)

reference_arguments = X.tolist(), y.tolist(), queries[:30].tolist()
start = time.perf_counter()
expected = reference.predict(*reference_arguments, 10)
reference_seconds = (time.perf_counter() - start) / len(expected)

assert predictions[:30].tolist() == expected
print(f"The same answers as the reference, bit for bit, on {len(expected)} queries against {len(X):,} rows.")
speedup = reference_seconds / native_seconds
print(
    f"For each query: {native_seconds * 1e6:.1f} microseconds against {reference_seconds * 1e6:,.0f}, "
    f"so {speedup:,.0f}x faster."
)
print(build_info())
