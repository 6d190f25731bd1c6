"""Interval calibration under writes: who computes it, what it depends on, and how it is saved."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.sparse
from hard_data import assert_same

from knn_native import KNeighborsRegressor, TabularRegressor, load
from knn_native._estimators.base import get_model
from knn_native._io import archive
from knn_native._model import calibration
from knn_native._tuning import filtered_intervals
from knn_native._tuning.constraints import ValidationConstraints
from knn_native._tuning.intervals import CalibrationData

ROW_COUNT = 320  # an epoch ends at the fifth changed row
RNG = np.random.default_rng(0)
X = RNG.uniform(size=(1000, 2))
Y = 3 * X[:, 0] + RNG.normal(size=1000)
SHOPS = np.arange(1000) % 100  # each has fewer than 5 of the first rows
QUERIES = RNG.uniform(0.1, 0.9, size=(6, 2))
FILTERS = [None, {"shop": (0, 30)}, {"shop": 50}]
MODELS = {
    "plain": lambda: KNeighborsRegressor(4, weights="distance"),
    "untuned": lambda: TabularRegressor(4),
    "tuned": TabularRegressor,
}


@pytest.fixture(autouse=True)
def shorten_filtered_calibration(monkeypatch):
    monkeypatch.setattr(filtered_intervals, "MAX_ROWS_PER_LEVEL", 30)


@pytest.fixture
def calibrations(monkeypatch):
    """A list that gains an entry whenever a calibration is computed."""
    calls = []
    select = calibration.select_calibration_rows
    monkeypatch.setattr(
        calibration, "select_calibration_rows", lambda *arguments: calls.append(1) or select(*arguments)
    )
    return calls


def write_rows(method, indices, ids=None):
    return method(X[indices], Y[indices], ids=indices if ids is None else ids, attributes={"shop": SHOPS[indices]})


def fit_model(name="plain", indices=range(ROW_COUNT)):
    return write_rows(MODELS[name]().fit, np.array(indices))


def apply_write(model, step):
    """Steps 0 to 8 write single rows, step 9 causes compaction, and step 11 a refit of a tabular model."""
    if step == 9:
        return model.remove(range(100, 190))
    if step == 11:
        return write_rows(model.partial_fit, np.arange(500, 800))
    if step % 4 == 2:
        return model.remove(step)
    return write_rows(model.partial_fit, [400 + step], ids=[step] if step % 4 == 3 else None)


def predict_intervals(model):
    return [bound for where in FILTERS for bound in model.predict_interval(QUERIES, where=where)]


def copy_by_pickle(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("name", MODELS)
def test_queries_never_calibrate_after_first_use(name, calibrations):
    model = fit_model(name)
    model.predict_interval(QUERIES, where={"shop": (0, None)})
    for step in range(13):
        apply_write(model, step)
        calibrations.clear()
        predict_intervals(model)
        assert not calibrations


@pytest.mark.parametrize("name", MODELS)
def test_writes_do_not_calibrate_if_intervals_are_unused(name, calibrations):
    model = fit_model(name)
    for step in range(11):
        apply_write(model, step).predict(QUERIES)
    assert not calibrations


def test_writer_calibrates_once_per_epoch(calibrations):
    model = fit_model()
    model.predict_interval(QUERIES)
    for index in range(400, 411):
        write_rows(model.partial_fit, [index])
    assert len(calibrations) == 3


@pytest.mark.parametrize("name", MODELS)
def test_intervals_after_first_use_depend_only_on_writes(name, tmp_path):
    queried = fit_model(name)
    predict_intervals(queried)
    reloaded = copy_by_pickle(queried)
    unqueried = copy_by_pickle(queried)
    for step in range(11):
        predict_intervals(queried)
        for model in queried, reloaded, unqueried:
            apply_write(model, step)
        reloaded.save(tmp_path / "model")
        reloaded = load(tmp_path / "model")
        assert_same(predict_intervals(copy_by_pickle(reloaded)), predict_intervals(queried))
    assert_same(predict_intervals(unqueried), predict_intervals(queried))


def test_intervals_at_start_of_epoch_equal_fresh_fit():
    model = fit_model()
    predict_intervals(model)
    for index in range(5):
        model.remove(index)
    assert_same(predict_intervals(model), predict_intervals(fit_model(indices=range(5, ROW_COUNT))))


def test_first_interval_and_first_filter_equal_fresh_fit():
    model = fit_model().remove(0)
    expected = fit_model(indices=range(1, ROW_COUNT)).predict_interval(QUERIES)
    assert_same(model.predict_interval(QUERIES), expected)
    expected = fit_model(indices=range(2, ROW_COUNT)).predict_interval(QUERIES, where=FILTERS[1])
    for estimator in model.remove(1), copy_by_pickle(model):
        assert_same(estimator.predict_interval(QUERIES, where=FILTERS[1]), expected)


def test_change_to_sparse_storage_does_not_change_intervals():
    rows = scipy.sparse.random(513, 200, density=0.02, format="csr", random_state=0)
    models = [KNeighborsRegressor().fit(rows[:511].toarray(), Y[:511]).remove(0) for _ in range(2)]
    for model in models:
        model.predict_interval(rows[:1])
    models[0].partial_fit(rows[511:], Y[511:513])
    models[1].partial_fit(rows[511:].toarray(), Y[511:513])
    assert get_model(models[0]).training_set.index.is_sparse
    assert_same(*(model.predict_interval(rows[:9]) for model in models))


def test_epoch_does_not_keep_earlier_rows_alive():
    model = KNeighborsRegressor(scale="standard").fit(X, Y)
    training_set = weakref.ref(get_model(model).training_set)
    model.partial_fit(X[:1], Y[:1])
    gc.collect(0)
    assert training_set() is None


@pytest.mark.parametrize("parameters", [{"n_neighbors": 9}, {"weights": "uniform"}])
def test_set_params_within_epoch_equals_fresh_fit(parameters):
    model = fit_model()
    predict_intervals(model)
    model.remove(0).set_params(**parameters)
    expected = predict_intervals(fit_model(indices=range(1, ROW_COUNT)).set_params(**parameters))
    assert_same(predict_intervals(copy_by_pickle(model)), expected)
    assert_same(predict_intervals(model), expected)


def test_replaced_weight_function_does_not_prevent_saving(tmp_path):
    model = KNeighborsRegressor(weights=lambda distances: 1 / (1 + distances)).fit(X, Y)
    model.predict_interval(QUERIES)
    model.remove(0).set_params(weights="uniform").save(tmp_path / "model")
    assert_same(load(tmp_path / "model").remove(1).predict_interval(QUERIES), model.remove(1).predict_interval(QUERIES))


def test_weight_function_that_requires_k_neighbors_allows_filters():
    model = KNeighborsRegressor(3, weights=lambda distances: np.ones_like(distances) * [3, 2, 1]).fit(X, Y)
    assert np.isfinite(model.predict_interval(QUERIES, where=SHOPS < 30)).all()


@pytest.mark.parametrize("name", MODELS)
def test_complete_save_leaves_no_calibration_to_queries(name, calibrations, tmp_path):
    fit_model(name).save(tmp_path / "model", index=True)
    model = load(tmp_path / "model")
    calibrations.clear()
    predict_intervals(copy_by_pickle(model))
    assert not calibrations
    apply_write(model, 9)
    calibrations.clear()
    predict_intervals(model)
    assert not calibrations


def test_saving_does_not_make_writes_calibrate(calibrations, tmp_path):
    model = fit_model().remove(0)
    model.save(tmp_path / "model", index=True)
    restored = copy_by_pickle(model)
    calibrations.clear()
    for estimator in model, restored:
        apply_write(estimator, 9)
    assert not calibrations


def test_default_save_does_not_calibrate(calibrations):
    model = fit_model()
    pickle.dumps(model)
    pickle.dumps(apply_write(model, 0).remove(1))
    assert not calibrations


def test_estimator_of_tuned_model_can_be_saved_within_epoch():
    model = apply_write(fit_model("tuned"), 0)
    model.predict_interval(QUERIES)
    estimator, queries = model.estimator_, model.encode(QUERIES)
    assert_same(copy_by_pickle(estimator).predict_interval(queries), estimator.predict_interval(queries))


@pytest.mark.parametrize("remaining_count", [1, 500])
def test_impossible_calibration_fails_only_queries(remaining_count, tmp_path):
    model = KNeighborsRegressor().fit(X, Y, groups=np.arange(1000) // 501)
    model.predict_interval(QUERIES)
    model.remove(range(remaining_count + 1, 1000)).remove(0)
    model.save(tmp_path / "model", index=True)
    with pytest.raises(ValueError, match=r"other groups|n_neighbors"):
        load(tmp_path / "model").predict_interval(QUERIES)


def test_write_that_makes_calibration_possible_takes_effect_within_epoch():
    model = copy_by_pickle(KNeighborsRegressor().fit(X, Y, groups=np.zeros(1000, int)).remove(0))
    assert np.isfinite(model.partial_fit(X[:1], Y[:1], groups=[1]).predict_interval(QUERIES)).all()


def test_removed_outlier_does_not_affect_intervals():
    model = KNeighborsRegressor().fit(X, np.r_[1000, Y[1:]])
    model.predict_interval(QUERIES)
    expected = KNeighborsRegressor().fit(X[1:], Y[1:]).predict_interval(QUERIES)
    assert_same(model.remove(0).predict_interval(QUERIES), expected)


def test_removed_target_cannot_be_computed_from_saved_scores():
    targets = np.where(np.arange(1000) % 25 == 0, 10 + Y, 0)  # most errors equal a target

    def reveals_target(model):
        saved = model.__getstate__()["_fitted"]["calibration"]
        values = (saved["epoch"] or saved["current"])["values"]
        return np.isclose(values["scores"] * values["floor"], targets[0], rtol=1e-6).any()

    model = KNeighborsRegressor(1).fit(X, targets)
    model.predict_interval(QUERIES)
    assert reveals_target(model)
    assert not reveals_target(model.remove(0))


def test_tuned_model_calibrates_on_rows_appended_since_fit():
    rng = np.random.default_rng(0)
    rows = rng.uniform(size=(6000, 2))
    is_noisy = np.arange(6000) % 3000 >= 2000
    targets = 3 * rows[:, 0] + rng.normal(size=6000) * np.where(is_noisy, 1, 0.2)
    targets[:2] = -10, 10  # so that no appended target is novel, which would cause a refit
    model = TabularRegressor().fit(rows[:2000], targets[:2000]).partial_fit(rows[2000:3000], targets[2000:3000])
    assert get_model(model).refit_policy.row_count == 2000
    lower, upper = model.predict_interval(rows[3000:])
    assert 0.88 <= np.mean((lower <= targets[3000:]) & (targets[3000:] <= upper)) <= 0.92


@pytest.mark.parametrize("options", [{}, {"all_ties": True}, {"aggregate": "linear"}])
def test_one_search_summarizes_every_k(options):
    estimator = KNeighborsRegressor(weights="distance").fit(X.round(1), Y)
    model = get_model(estimator)
    rule = estimator._make_config().make_rule(5)._replace(**options)
    data = CalibrationData.create(model.training_set, model.targets, rule, ValidationConstraints())
    queries = data.sample_queries(50)
    for k, summary in zip([1, 2, 30], data.summarize_by_k(queries, [1, 2, 30]), strict=True):
        assert_same(summary, data.summarize_neighbors(queries, k, with_distances=True))


def draw_drifting_rows(rng, steps):
    """The noise grows from 1 to 4 over the first 1,000 steps, and is skewed after them."""
    rows = rng.uniform(size=(len(steps), 2))
    noise = np.where(steps < 1000, rng.normal(size=len(steps)), rng.exponential(size=len(steps)) - 1)
    return rows, 3 * rows[:, 0] + noise * np.clip(1 + 0.003 * steps, 1, 4)


@pytest.mark.parametrize("has_times", [False, True])
@pytest.mark.parametrize("name", ["plain", pytest.param("tuned", marks=pytest.mark.slow)])
def test_coverage_holds_in_drifting_sliding_window(name, has_times):
    """The queries are distributed like the rows in the window."""
    rng = np.random.default_rng(0)
    window = 3000

    def write_steps(method, steps):
        return method(*draw_drifting_rows(rng, steps), ids=steps + window, times=steps if has_times else None)

    model = write_steps(MODELS[name]().fit, np.arange(-window, 0))
    for stop in range(20, 1401, 20):
        write_steps(model.partial_fit, np.arange(stop - 20, stop)).remove(range(stop - 20, stop))
        if stop % 280 == 0:
            rows, targets = draw_drifting_rows(rng, np.arange(stop - window, stop))
            lower, upper = model.predict_interval(rows)
            assert 0.87 <= np.mean((lower <= targets) & (targets <= upper)) <= (0.98 if has_times else 0.93)


INVALID_ENTRIES = [
    (["usage"], 3),
    (["epoch"], []),
    (["epoch", "rows"], 10**6),
    (["epoch", "changed_rows"], -1),
    (["epoch", "removed_rows"], 0),
    (["epoch", "target_limits"], np.zeros(2)),
    (["epoch", "rule"], None),
    (["epoch", "rule", "k"], 0),
    (["epoch", "rule", "ties"], "some"),
    (["epoch", "values", "floor"], np.zeros(1)),
    (["epoch", "values", "horizon"], np.nan),
    (["epoch", "values", "scores"], np.array([[1.0], [0.0]])),
    (["epoch", "values", "scores"], np.array([[np.nan]])),
    (["epoch", "values", "scores"], np.zeros((50, 2))),
    (["epoch", "values", "filtered", 3], []),
    (["epoch", "values", "filtered", 4], []),
    (["epoch", "values", "filtered", 4, 0, "distance_offset"], -1.0),
    (["epoch", "values", "filtered", 4, 0, "ratio_edges"], np.empty(0)),
    (["epoch", "values", "filtered", 4, 0, "floors"], np.ones(1)),
    (["epoch", "values", "filtered", 4, 0, "scores"], np.zeros(1)),
    (["epoch", "values", "filtered", 4, 0, "score_counts"], np.zeros(1, np.int64)),
]


@pytest.fixture(scope="module")
def saved_contents():
    model = fit_model()
    predict_intervals(model)
    return model.remove(0).__getstate__()["_fitted"]


@pytest.mark.parametrize(("keys", "value"), INVALID_ENTRIES)
def test_invalid_saved_calibration_is_rejected(keys, value, saved_contents, tmp_path):
    contents = copy.deepcopy(saved_contents)
    entry = contents["calibration"]
    for key in keys[:-1]:
        entry = entry[key]
    entry[keys[-1]] = value
    archive.write(tmp_path / "model", contents)
    with pytest.raises(ValueError, match=r"calibration: |ties must"):
        load(tmp_path / "model")
