"""The sparse engine matches the dense exact scan bit for bit, for every metric, collector and filter."""

import numpy as np
import pytest
from engines import normalize_rows
from hard_data import assert_same, make_dataset

from knn_native import _native
from knn_native._metrics.registry import BOOLEAN_DISTANCES
from knn_native._native import DistanceKind, Event
from knn_native._search.interface import RowFilter
from knn_native._sparse import as_sparse

EVENT_COSTS = np.full(len(Event), 50.0)
KINDS = [kind for kind in DistanceKind if kind not in (DistanceKind.NAN_L2, DistanceKind.PRECOMPUTED)]
CASES = ["gaussian", "binary", "uint8", "heavy tails", "every magnitude", "largest", "squares underflow", "far queries"]


def build_searchers(rows, kind, boundaries=(), slack=1):
    """Return a sparse searcher, with segments split at `boundaries`, and a dense exact-scan searcher."""
    kernels = _native.kernels
    is_boolean = kind in BOOLEAN_DISTANCES
    segments = tuple(kernels.SparseEngine(as_sparse(array), kind, slack) for array in np.split(rows, boundaries))
    exact_scan = kernels.ExactScanEngine(rows, 1, is_boolean)
    return kernels.Searcher(segments, kind, 1.7, EVENT_COSTS), kernels.Searcher((exact_scan,), kind, 1.7, EVENT_COSTS)


def sparsify_rows(rng, rows):
    """Zero random entries so that column j has density 0.9 / (j + 1). Some rows become empty."""
    return rows.astype(np.float64) * (rng.random(rows.shape) < 0.9 / np.arange(1, rows.shape[1] + 1))


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_sparse_search_matches_dense_search(isa, kind):
    rng = np.random.default_rng(kind)
    for case in CASES:
        n_rows = int(rng.integers(40, 700))
        rows, queries = (
            sparsify_rows(rng, array) for array in make_dataset(case, n_rows, 12, int(rng.integers(1, 80)))
        )
        if kind == DistanceKind.COSINE:
            rows = normalize_rows(rows)
            queries = normalize_rows(queries, are_queries=True)
        sparse_searcher, dense_searcher = build_searchers(rows, kind, [n_rows // 2, n_rows - 1][: rng.integers(3)])
        k = int(n_rows ** rng.random())
        thread_count = int(rng.integers(1, 3))
        for row_filter in None, RowFilter(rng.random(n_rows) < 0.5, None, rng.integers(n_rows, size=12)):
            expected = dense_searcher.find_nearest(queries, k, 1, row_filter=row_filter)
            assert_same(
                sparse_searcher.find_nearest(as_sparse(queries), k, thread_count, row_filter=row_filter), expected
            )
            limits = expected[0][:, k // 3].copy()
            actual = sparse_searcher.find_within(as_sparse(queries), limits, thread_count, row_filter)
            assert_same(actual, dense_searcher.find_within(queries, limits, 1, row_filter))


def test_search_spans_multiple_cache_blocks(isa):
    rng = np.random.default_rng(0)
    rows, queries = (sparsify_rows(rng, array) for array in make_dataset("uint8", 70_000, 6, 30))
    for kind in DistanceKind.L2, DistanceKind.L1, DistanceKind.JACCARD:
        sparse_searcher, dense_searcher = build_searchers(rows, kind)
        assert_same(
            sparse_searcher.find_nearest(as_sparse(queries), 20, 2), dense_searcher.find_nearest(queries, 20, 2)
        )


@pytest.mark.parametrize("kind", [DistanceKind.L2, DistanceKind.L1], ids=lambda kind: kind.name)
def test_error_bound_is_sufficient_and_necessary_on_near_ties(isa, kind):
    rng = np.random.default_rng(0)
    center = rng.uniform(1, 2, 30)
    rows, queries = (center + 1e-6 * rng.normal(size=(row_count, 30)) for row_count in (300, 40))
    sparse_searcher, dense_searcher = build_searchers(rows, kind)
    expected = dense_searcher.find_nearest(queries, 3, 1)
    assert_same(sparse_searcher.find_nearest(as_sparse(queries), 3, 1), expected)
    reduced_slack_searcher, _ = build_searchers(rows, kind, slack=0.01)
    assert (reduced_slack_searcher.find_nearest(as_sparse(queries), 3, 1)[1] != expected[1]).any()


def test_rows_disjoint_from_query_yield_few_candidates():
    rng = np.random.default_rng(0)
    rows = rng.random((5000, 400)) * (rng.random((5000, 400)) < 0.005)
    rows[:, 0] += ~rows.any(axis=1)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    events = np.zeros(len(Event))
    build_searchers(rows, DistanceKind.L2)[0].find_nearest(as_sparse(rows[:50]), 3, 1, events=events)
    assert 0 < events[Event.CANDIDATE] / 50 < len(rows) / 10
