"""A tree that skips the subtrees which a condition excludes gives the same answers, with far less work."""

import numpy as np
import pytest
from hard_data import assert_same

from knn_native import KNeighborsRegressor
from knn_native._estimators.base import get_model
from knn_native._native import Event
from knn_native._search.index import LocalIndex
from knn_native._search.interface import Condition, Junction, RowFilter
from knn_native._search.keys import Keys, exclude_ranges

RNG = np.random.default_rng(0)
GROUPS = RNG.integers(6, size=9000)
X = (RNG.normal(size=(9000, 2)) + 9 * np.c_[GROUPS % 3, GROUPS // 3]).round(2)


@pytest.mark.parametrize("query_count", [5, 200])
@pytest.mark.parametrize("kind", ["other groups", "set", "nested"])
def test_pruning_keeps_the_answer_and_saves_work(kind, query_count, isa):
    model = KNeighborsRegressor(algorithm="kd_tree").fit(X[:8500], X[:8500, 0]).partial_fit(X[8500:], X[8500:, 0])
    searcher = get_model(model).training_set.index.searcher
    keys, own_groups = Keys.create(GROUPS), GROUPS[:query_count]
    other_groups = Condition(keys, *exclude_ranges(own_groups, own_groups))
    members = Condition(keys, np.array([[-3, 4, 7]]), np.array([[-2, 4, 9]]))
    first_rows = Condition(Keys.create(np.arange(9000)), np.array([0]), np.array([8800]))
    conditions = {
        "other groups": (other_groups,),
        "set": (members,),
        "nested": (first_rows, Junction(True, (members, other_groups))),
    }
    results, leaf_visits = [], []
    for prunes_subtrees in False, True:
        events = np.zeros(len(Event))
        options = {"row_filter": RowFilter(conditions=conditions[kind]), "prunes_subtrees": prunes_subtrees}
        results.append(searcher.find_nearest(X[:query_count], 5, 1, events=events, **options))
        leaf_visits.append(events[Event.LEAF_VISIT])
    assert_same(*results)
    assert leaf_visits[1] < leaf_visits[0] / 1.5


def test_clustered_groups_are_searched_with_pruning(monkeypatch):
    calls = []
    run_kernel = LocalIndex.run_kernel

    def record_call(*arguments, **options):
        calls.append(options.get("prunes_subtrees", False))
        return run_kernel(*arguments, **options)

    monkeypatch.setattr(LocalIndex, "run_kernel", record_call)
    KNeighborsRegressor().fit(X, X[:, 0], groups=np.arange(9000) // 5).predict(None)
    assert not any(calls)
    KNeighborsRegressor().fit(X, X[:, 0], groups=GROUPS).predict(None)
    assert calls[-1]
