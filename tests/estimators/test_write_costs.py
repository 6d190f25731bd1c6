"""A one-row write, and the first query after it, do no work in proportion to the rows, classes or categories."""

import copy
import math
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from knn_native import (
    KDTree,
    KNeighborsClassifier,
    KNeighborsRegressor,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    TabularClassifier,
    TabularRegressor,
    load,
    plot,
)
from knn_native._aggregate import block_ranges, class_index
from knn_native._aggregate.class_totals import ClassWeightTotals
from knn_native._columns.categories import UNSEEN, CategoryIndex
from knn_native._estimators.neighbors_base import get_plan
from knn_native._tuning import feature_weights

ROW_COUNT = 60_000
MAX_BYTES = 2 * ROW_COUNT  # a pass over the rows allocates at least 8 bytes for each
X = np.random.default_rng(0).normal(size=(ROW_COUNT, 2))
WEIGHTS = np.random.default_rng(1).lognormal(size=ROW_COUNT)
SORTED_LABELS = 4 * np.arange(ROW_COUNT) // ROW_COUNT
RARE_LABELS = np.append(-1 - np.arange(20), SORTED_LABELS[20:])
LABELS = {
    "sorted": SORTED_LABELS,
    "rare": RARE_LABELS,
    "distinct": np.arange(ROW_COUNT),
    "two outputs": np.column_stack([SORTED_LABELS, RARE_LABELS]),
}


def measure_peak_bytes(call, *arguments):
    tracemalloc.start()
    try:
        call(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure_steps(run_step):
    """Return the largest peak allocation of a few steps. The first steps are excluded, since they create buffers."""
    run_step(0)
    run_step(1)
    return max(measure_peak_bytes(run_step, step) for step in range(2, 6))


def measure_class_writes(model, y):
    """Each step removes a row, replaces one, and appends one of a new class, with a query after each write."""

    def run_step(step):
        model.remove(2 * step).predict(X[:1])
        model.partial_fit(X[-1:], y[-1:], ids=[2 * step + 1]).predict(X[:1])
        model.partial_fit(X[-1:], y[-1:] * 0 - 100 - step).predict(X[:1])

    return measure_steps(run_step)


@pytest.mark.parametrize("name", LABELS)
def test_class_writes_do_not_read_all_rows(name):
    model = KNeighborsClassifier().fit(X, LABELS[name])
    assert measure_class_writes(model, LABELS[name]) < MAX_BYTES


@pytest.mark.parametrize("name", ["rare", "two outputs"])
def test_balanced_row_weights_are_not_summed_again_after_write(name):
    model = KNeighborsClassifier(class_weight="balanced").fit(X, LABELS[name], row_weight=WEIGHTS)
    assert measure_class_writes(model, LABELS[name]) < MAX_BYTES


@pytest.mark.slow
def test_weighted_pooled_vote_does_not_read_all_rows_after_write():
    labels = np.append(RARE_LABELS[:20], X[20:, 0] > 0)
    model = TabularClassifier().fit(X, labels, row_weight=WEIGHTS)
    assert measure_class_writes(model, labels) < MAX_BYTES


def test_most_frequent_outlier_label_is_not_counted_again():
    model = RadiusNeighborsClassifier(0.01, outlier_label="most_frequent").fit(X, RARE_LABELS)
    assert measure_steps(lambda step: model.remove(step).predict([[50.0, 50.0]])) < MAX_BYTES


def test_query_after_compaction_does_not_sum_row_weights():
    model = KNeighborsClassifier(class_weight="balanced").fit(X, SORTED_LABELS, row_weight=WEIGHTS)
    model.remove(np.arange(0, ROW_COUNT, 3))
    assert measure_peak_bytes(model.predict, X[:1]) < MAX_BYTES


def test_removing_extreme_target_does_not_read_all_rows():
    model = KNeighborsRegressor().fit(X, np.arange(ROW_COUNT, dtype=float))
    assert measure_steps(lambda step: model.remove(step).predict(X[:1])) < MAX_BYTES


def test_row_label_in_another_unit_does_not_convert_all_labels():
    frame = pd.DataFrame(X, index=np.arange(ROW_COUNT).astype("M8[s]").astype("M8[ns]"))
    model = KNeighborsRegressor().fit(frame, WEIGHTS)
    row = pd.DataFrame(X[:1], index=np.array([5], "M8[s]"))
    assert measure_steps(lambda _: model.partial_fit(row, [1.0])) < MAX_BYTES


def test_replacing_row_that_has_scaling_minimum_does_not_read_all_rows():
    model = KNeighborsRegressor(scale="minmax").fit(X, WEIGHTS)
    model.partial_fit(X[:1], [1.0], ids=[0]).partial_fit(X[1:2], [1.0], ids=[1])
    row_id = int(X[:, 0].argmin())
    assert measure_peak_bytes(lambda: model.partial_fit(X[[row_id]], [1.0], ids=[row_id])) < MAX_BYTES


def fit_category_model(category_count):
    codes = np.arange(3 * category_count) // 3
    table = {"shop": [f"shop {code}" for code in codes], "size": X[: len(codes), 0]}
    return TabularRegressor().fit(table, X[: len(codes), 1] + 3 * X[codes, 0])


@pytest.mark.slow
def test_adding_and_erasing_category_does_not_copy_other_categories():
    category_count = 10_000
    model = fit_category_model(category_count)

    def run_step(step):
        model.partial_fit({"shop": [f"new {step}", "NA"], "size": [0.0, 0.0]}, [0.0, 0.0])
        model.remove(3 * category_count + 2 * step).predict_one({"shop": "shop 1", "size": 0.0})

    assert measure_steps(run_step) < 8 * category_count


def test_file_of_sliding_window_of_new_categories_stays_bounded(tmp_path):
    model = TabularRegressor(3).fit({"shop": [f"old {row // 3}" for row in range(90)]}, WEIGHTS[:90])
    sizes = []
    for start in range(0, 900, 9):
        ids = np.arange(start, start + 9)
        model.partial_fit({"shop": [f"new {row_id // 3}" for row_id in ids]}, WEIGHTS[ids]).remove(ids)
        if start % 90 == 0:
            model.save(tmp_path / "model")
            sizes.append((tmp_path / "model").stat().st_size)
    assert max(sizes[5:]) < 1.1 * max(sizes[:5])


def test_category_index_versions_are_independent():
    index = CategoryIndex([f"shop {code}" for code in range(30)])
    versions = [(index, index.names.copy())]
    for step in range(40):
        index.find_code("unknown")  # builds the table of keys, which later versions update
        index = index._with_names([f"new {step}"], {}).without_codes([step])
        names = [*versions[-1][1], f"new {step}"]
        names[step] = ""
        versions.append((index, names))
    all_names = [f"shop {code}" for code in range(30)] + [f"new {step}" for step in range(40)]
    for version, names in versions:
        expected = [names.index(name) if name in names else UNSEEN for name in all_names]
        assert version.names == names
        assert [version.find_code(name) for name in all_names] == expected
        assert [version.find_code(name.upper()) for name in all_names] == expected


@pytest.mark.parametrize(("is_recurring", "expected"), [(False, [1000]), (True, [1000, 1008])])
def test_sparse_appends_refit_only_for_recurring_new_feature(monkeypatch, is_recurring, expected):
    fitted_row_counts = []

    def weigh_used_columns(space, sample, rule, tunes_k):
        fitted_row_counts.append(len(sample.rows))
        return space.with_weights(np.isin(np.arange(space.n_features), sample.rows.columns).astype(float))

    monkeypatch.setattr(feature_weights, "learn_feature_weights", weigh_used_columns)
    columns = np.minimum(np.arange(1100), 1000 if is_recurring else 1100)  # each appended row's feature is new
    rows = scipy.sparse.csr_matrix((np.ones(1100), columns, np.arange(1101)))
    model = KNeighborsRegressor(feature_weights="auto").fit(rows[:1000], WEIGHTS[:1000])
    for row in range(1000, 1100):
        model.partial_fit(rows[row], WEIGHTS[[row]])
    assert fitted_row_counts == expected


WIDE_ROWS = scipy.sparse.csr_matrix((np.ones(9), np.arange(9), np.arange(10)), (9, 2**31 - 3))


def test_feature_weights_of_wide_sparse_rows_are_not_allocated():
    model = NearestNeighbors().fit(WIDE_ROWS[:, : 2**24])
    assert measure_peak_bytes(lambda: model.feature_weights_) < MAX_BYTES
    weights = NearestNeighbors().fit(WIDE_ROWS).feature_weights_
    assert (weights.shape, weights[-1]) == ((2**31 - 3,), 1)


@pytest.mark.parametrize("weights", ["auto", {0: 2}])
def test_expanding_feature_weights_of_wide_sparse_rows_raises(weights):
    with pytest.raises(ValueError, match="needs a weight for each of X's 2,147,483,645 features"):
        KNeighborsRegressor(feature_weights=weights).fit(WIDE_ROWS, np.arange(9))


def test_tree_data_of_wide_sparse_rows_raises():
    with pytest.raises(ValueError, match="data would have 19,327,352,805 values"):
        _ = KDTree(WIDE_ROWS).data


def test_plotting_weights_of_wide_sparse_rows_raises():
    with pytest.raises(ValueError, match="model has 2,147,483,645 features"):
        plot.feature_weights(NearestNeighbors().fit(WIDE_ROWS))


@pytest.mark.parametrize("ranking_overhead", [-(10**9), 10**9], ids=["local ranks", "full order"])
@pytest.mark.parametrize("options", [{}, {"weights": "distance", "class_weight": "balanced", "ties": "all"}])
@pytest.mark.parametrize("output_count", [1, 2])
def test_adding_and_dropping_classes_equals_fresh_fit(monkeypatch, ranking_overhead, options, output_count):
    monkeypatch.setattr(class_index, "RANKING_OVERHEAD", ranking_overhead)
    rng = np.random.default_rng(0)
    names = np.array([f"c{code}" for code in rng.permutation(90)])
    y = rng.choice(names, (200, output_count)).squeeze()
    model = KNeighborsClassifier(4, **options).fit(X[:80], y[:80], row_weight=WEIGHTS[:80])
    rows_by_id = {row: row for row in range(80)}
    for row in range(80, 140):
        row_id = int(rng.integers(100))
        if rows_by_id.pop(row_id, None) is not None and row % 2:
            model.remove(row_id)
        else:
            model.partial_fit(X[[row]], y[[row]], ids=[row_id], row_weight=WEIGHTS[[row]])
            rows_by_id[row_id] = row
        if row == 110:
            model = pickle.loads(pickle.dumps(model))
        rows = list(rows_by_id.values())
        expected = KNeighborsClassifier(4, **options).fit(X[rows], y[rows], row_weight=WEIGHTS[rows])
        np.testing.assert_array_equal(model.predict(X[-20:]), expected.predict(X[-20:]))
        np.testing.assert_equal(model.predict_proba(X[-20:]), expected.predict_proba(X[-20:]))
        np.testing.assert_equal(model.classes_, expected.classes_)


def test_pooled_vote_after_class_writes_equals_loaded_model(tmp_path):
    labels = np.append([3, 5], 2 * (X[2:400, 0] > 0) + 4)
    model = TabularClassifier(class_weight="balanced").fit(X[:400], labels, row_weight=WEIGHTS[:400])
    model.partial_fit(X[:1], [1], row_weight=[0.3]).save(tmp_path / "appended")
    appended = copy.copy(model)
    model.remove(1).save(tmp_path / "removed")
    for name, written in ("appended", appended), ("removed", model):
        loaded = load(tmp_path / name)
        np.testing.assert_array_equal(written.predict(X[:50]), loaded.predict(X[:50]))
        np.testing.assert_array_equal(written.predict_proba(X[:50]), loaded.predict_proba(X[:50]))
    np.testing.assert_array_equal(appended.predict_proba(None), load(tmp_path / "appended").predict_proba(None))


def test_class_weight_totals_are_correctly_rounded():
    rng = np.random.default_rng(0)
    weights = np.append(10.0 ** rng.uniform(-100, 100, 300), rng.random(300))
    codes = np.append(rng.integers(2, size=300), rng.integers(2, 4, size=300))
    totals = ClassWeightTotals.create(codes[:500], weights[:500], None).with_removed(np.arange(100))
    expected = [math.fsum(weights[100:][codes[100:] == code]) for code in range(4)]
    assert totals.apply_writes(codes, weights).to_floats(0, 4).tolist() == expected


@pytest.mark.parametrize("output_count", [1, 2])
def test_target_range_follows_writes(monkeypatch, output_count):
    monkeypatch.setattr(block_ranges, "BLOCK_ROWS", 4)
    y = X[:300, :output_count].squeeze().round(1)
    model = KNeighborsRegressor().fit(X[:200], y[:200])
    for step in range(60):
        ids = model.ids_
        column = y.reshape(300, -1)[ids, step % output_count]
        model.remove(ids[[column.argmin(), column.argmax(), 3 * step][step % 3]])
        model.partial_fit(X[[200 + step]], y[[200 + step]])
        targets = get_plan(model).model.targets
        np.testing.assert_equal((targets.low, targets.high), (y[model.ids_].min(axis=0), y[model.ids_].max(axis=0)))
