"""The three filtered-search strategies, on more rows than one listing block, and the sorted attribute keys."""

import numpy as np
import pytest
from engines import FILTER_STRATEGIES, prefer_filter_strategy
from hard_data import assert_same

from knn_native import NearestNeighbors
from knn_native._search.keys import Keys


@pytest.mark.parametrize("strategy", FILTER_STRATEGIES)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "braycurtis"])
@pytest.mark.parametrize(("n_features", "algorithm"), [(7, "kd_tree"), (41, "brute")])
def test_filter_strategy_matches_fit_on_selected_rows(strategy, metric, n_features, algorithm, monkeypatch):
    prefer_filter_strategy(monkeypatch, strategy)
    rng = np.random.default_rng(n_features)
    X, queries = (rng.integers(3, size=(row_count, n_features)) / 10 for row_count in (6000, 20))
    zone = rng.integers(5, size=len(X))
    day = rng.integers(100, size=len(X))
    model = NearestNeighbors(9, metric=metric, algorithm=algorithm)
    model.fit(X[:5900], attributes={"day": day[:5900], "zone": zone[:5900]})
    where = {"day": (10, 90), "zone": 2}
    model.kneighbors(queries, where=where)  # sorts the keys, so the appended rows form an unsorted tail
    model.partial_fit(X[5900:], attributes={"day": day[5900:], "zone": zone[5900:]})
    mask = (day >= 10) & (day < 90) & (zone == 2)
    distances, indices = NearestNeighbors(9, metric=metric).fit(X[mask]).kneighbors(queries)
    noncanonical_mask = (mask * rng.integers(1, 256, len(X))).astype(np.uint8).view(bool)
    for row_filter in where, mask, noncanonical_mask:
        assert_same(model.kneighbors(queries, where=row_filter), (distances, np.flatnonzero(mask)[indices]))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_listed_row_screening_keeps_rows_differing_by_rounding(metric, isa, monkeypatch):
    """All rows are permutations of one row, so the screening sum often rounds above the exact sum."""
    prefer_filter_strategy(monkeypatch, "estimate_list_search")
    rng = np.random.default_rng(0)
    X = rng.permuted(np.tile(rng.normal(size=64), (900, 1)), axis=1)
    queries = np.zeros((1, 64))
    mask = rng.random(len(X)) < 0.9
    model = NearestNeighbors(9, metric=metric).fit(X)
    distances, indices = NearestNeighbors(9, metric=metric).fit(X[mask]).kneighbors(queries)
    assert_same(model.kneighbors(queries, where=mask), (distances, np.flatnonzero(mask)[indices]))


def test_sorted_keys_are_shared_with_appended_version():
    keys = Keys.create(np.arange(1000)[::-1].copy())
    appended_keys = keys.with_appended(np.array([5]))
    assert keys.get_sorted() is appended_keys.get_sorted()


def test_branched_versions_have_independent_sorted_keys():
    keys = Keys.create(np.arange(1000))
    first_branch, second_branch = (keys.with_appended(np.full(1000, key)) for key in (-1, -2))
    assert len(first_branch.find_rows(np.array([-1]))) == len(second_branch.find_rows(np.array([-2]))) == 1000
    assert len(keys.find_rows(np.array([-1]))) == len(second_branch.find_rows(np.array([-1]))) == 0
