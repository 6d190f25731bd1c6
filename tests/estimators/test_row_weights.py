"""`row_weight`, `class_weight` and `distance_power`."""

import copy
import pickle

import dask.array as da
import numpy as np
import pytest
import sklearn
from hard_data import CASES, make_dataset
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.class_weight import compute_sample_weight

import knn_native.dask
from knn_native import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
    load,
    reference,
)
from knn_native._estimators.base import get_model
from knn_native._estimators.neighbors_base import get_plan
from knn_native._io import archive
from knn_native._model.requests import compute_class_weights, make_multipliers

X, QUERIES = make_dataset("gaussian", 60, 8, 3)
TARGETS = X[:, 0] + X[:, 1] * X[:, 2]
LABELS = np.digitize(TARGETS, [0.5, 1.5])
ROW_WEIGHTS = np.random.default_rng(0).lognormal(size=60)
RADIUS_WEIGHTS = ["uniform", "distance", "distance", lambda distances: 1 / (1 + np.asarray(distances))]
WEIGHTS = [*RADIUS_WEIGHTS, "tricube", "inverse_square"]
POWERS = [1, 2, 3, 0.5, 1.7, 40]
CLASS_WEIGHTS = [None, "balanced", {0: 0.3, 2: 7}]


def choose_value(rng, values):
    return values[rng.integers(len(values))]


def make_row_weights(rng, row_count):
    extreme_weights = rng.choice([1e-100, 1, 1e100], row_count)
    return choose_value(rng, [rng.lognormal(size=row_count), rng.integers(1, 4, row_count), extreme_weights])


def iterate_random_cases(repeat_count):
    for seed, case in enumerate(list(CASES) * repeat_count):
        rng = np.random.default_rng(seed)
        rows, queries = make_dataset(case, 40, 4, choose_value(rng, [1, 3, 8]), seed)
        options = {"distance_power": choose_value(rng, POWERS), "metric": choose_value(rng, ["euclidean", "l1"])}
        yield rng, rows, queries, options


def test_regressor_matches_reference():
    for rng, rows, queries, options in iterate_random_cases(6):
        y = rng.normal(size=choose_value(rng, [40, (40, 2)]))
        row_weight = choose_value(rng, [None, *[make_row_weights(rng, 40)] * 3])
        k = choose_value(rng, [1, 4, 17])
        options["weights"] = choose_value(rng, WEIGHTS)
        options["ties"] = choose_value(rng, ["first", "all"])
        options["aggregate"] = choose_value(rng, ["mean", "median", "linear"])
        model = KNeighborsRegressor(k, **options).fit(rows, y, row_weight=row_weight)
        expected = reference.predict(rows, y, queries, k, row_weight=row_weight, **options)
        assert model.predict(queries).tolist() == expected, options
        assert model.predict_one(queries[0]) == expected[0], options


def test_classifier_matches_reference():
    for rng, rows, queries, options in iterate_random_cases(4):
        y = rng.permutation(np.arange(40) % 7 % 3)
        row_weight = choose_value(rng, [None, make_row_weights(rng, 40)])
        options["weights"] = choose_value(rng, WEIGHTS)
        options["ties"] = choose_value(rng, ["first", "all"])
        options["class_weight"] = choose_value(rng, CLASS_WEIGHTS)
        model = KNeighborsClassifier(7, **options).fit(rows, y, row_weight=row_weight)
        options["row_weight"] = row_weight
        assert model.predict_proba(queries).tolist() == reference.predict_proba(rows, y, queries, 7, **options)
        assert model.predict(queries).tolist() == reference.classify(rows, y, queries, 7, **options)


def test_radius_predictors_match_reference():
    for rng, rows, queries, options in iterate_random_cases(3):
        y = rng.permutation(np.arange(40) % 7 % 3)
        row_weight = make_row_weights(rng, 40)
        distances, _ = reference.kneighbors(rows, queries, 3, metric=options["metric"])
        options["radius"] = float(np.max(distances))
        options["weights"] = choose_value(rng, RADIUS_WEIGHTS)
        regressor = RadiusNeighborsRegressor(**options).fit(rows, y, row_weight=row_weight)
        expected = reference.predict(rows, y, queries, row_weight=row_weight, **options)
        assert regressor.predict(queries).tolist() == expected
        options["class_weight"] = choose_value(rng, CLASS_WEIGHTS)
        classifier = RadiusNeighborsClassifier(**options).fit(rows, y, row_weight=row_weight)
        expected = reference.predict_proba(rows, y, queries, row_weight=row_weight, **options)
        assert classifier.predict_proba(queries).tolist() == expected


def test_row_weight_multiplies_distance_weight():
    model = KNeighborsRegressor(2, weights="distance", distance_power=2)
    model.fit([[1], [2], [9]], [10, 40, 99], row_weight=[1, 8, 1000])
    assert model.predict_one([0]) == (1 * 10 + 8 / 4 * 40) / (1 + 8 / 4)


def test_explanation_has_combined_weights():
    model = KNeighborsClassifier(3, class_weight={"b": 3}).fit([[1], [2], [3]], ["a", "b", "a"], row_weight=[1, 2, 1])
    explanation = model.explain([0])
    assert explanation.weights.tolist() == [1 / 8, 6 / 8, 1 / 8]
    assert explanation.prediction == "b"


def test_linear_explanation_reproduces_prediction():
    model = KNeighborsRegressor(20, aggregate="linear").fit(X, TARGETS, row_weight=ROW_WEIGHTS)
    explanation = model.explain(QUERIES[0])
    adjusted_targets = explanation.targets + explanation.adjustments
    assert (explanation.weights * adjusted_targets).sum() == pytest.approx(explanation.prediction)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_filter_equals_fit_on_allowed_rows(weights):
    mask = np.arange(60) % 3 > 0
    model = KNeighborsRegressor(weights=weights).fit(X, TARGETS, row_weight=ROW_WEIGHTS)
    expected = reference.predict(X[mask], TARGETS[mask], QUERIES, 5, weights=weights, row_weight=ROW_WEIGHTS[mask])
    assert model.predict(QUERIES, where=mask).tolist() == expected


@pytest.mark.parametrize(
    ("class_weight", "has_row_weights"), [(None, True), ({0: 0.3, 1: 0.7}, False)], ids=["row_weight", "class_weight"]
)
def test_leave_one_out_with_many_ties_matches_reference(class_weight, has_row_weights):
    rng = np.random.default_rng(0)
    rows = rng.integers(2, size=(400, 1))
    y = rng.integers(2, size=400)
    row_weight = rng.lognormal(size=400) if has_row_weights else None
    model = KNeighborsClassifier(ties="all", class_weight=class_weight).fit(rows, y, row_weight=row_weight)
    probabilities = model.predict_proba(None)
    for index in range(0, 400, 20):
        is_other = np.arange(400) != index
        options = {"class_weight": class_weight, "row_weight": row_weight[is_other] if has_row_weights else None}
        expected = reference.predict_proba(rows[is_other], y[is_other], rows[[index]], 5, ties="all", **options)
        assert probabilities[[index]].tolist() == expected


def test_queries_that_share_ties_match_reference():
    rng = np.random.default_rng(0)
    rows = rng.integers(2, size=(400, 1))
    queries = rng.random((200, 1))
    y, row_weight = rng.lognormal(size=(2, 400))
    predictions = KNeighborsRegressor(ties="all").fit(rows, y, row_weight=row_weight).predict(queries)
    assert predictions[-10:].tolist() == reference.predict(rows, y, queries[-10:], 5, ties="all", row_weight=row_weight)


@pytest.mark.parametrize("has_row_weights", [False, True])
def test_random_writes_equal_fit_on_active_rows(has_row_weights):
    rng = np.random.default_rng(0)
    model = KNeighborsClassifier(class_weight="balanced").fit(X[:20], LABELS[:20], ids=range(20))
    active_rows = {index: (X[index], LABELS[index], 1.0) for index in range(20)}
    for step in range(80):
        if step % 3 == 2:
            row_id = choose_value(rng, list(active_rows))
            model.remove(row_id)
            del active_rows[row_id]
        else:
            row_id = int(rng.integers(40))
            row = rng.normal(size=3)
            label = int(rng.geometric(0.6)) - 1
            weight = rng.lognormal() if has_row_weights and step > 5 and step % 2 else None
            model.partial_fit([row], [label], ids=[row_id], row_weight=weight and [weight])
            active_rows.pop(row_id, None)
            active_rows[row_id] = row, label, weight or 1.0
        if step % 5:
            rows, y, row_weight = zip(*active_rows.values(), strict=True)
            expected = reference.predict_proba(rows, y, QUERIES, 5, class_weight="balanced", row_weight=row_weight)
            assert model.predict_proba(QUERIES).tolist() == expected, step


def test_removal_from_copy_leaves_balanced_weights_of_original():
    model = KNeighborsClassifier(class_weight="balanced").fit(X, LABELS)
    copy.copy(model).remove([0, 1, 2]).predict(QUERIES)
    expected = reference.predict_proba(X, LABELS, QUERIES, 5, class_weight="balanced")
    assert model.predict_proba(QUERIES).tolist() == expected


def test_declared_class_without_rows_does_not_affect_balanced_weights():
    plan = get_plan(KNeighborsClassifier(1, class_weight="balanced").partial_fit(X[:4], [0, 0, 0, 2], classes=[1]))
    (class_weights,) = compute_class_weights(plan.model, plan.config)
    assert class_weights.tolist() == [4 / 6, 1, 2]


@pytest.mark.parametrize("class_weight", ["balanced", [{0: 2, 1: 3, 2: 5}, {0: 7, 1: 0.1}]])
def test_multi_output_class_weights_match_sklearn(class_weight):
    y = np.c_[LABELS, X[:, 1] > 1]
    plan = get_plan(KNeighborsClassifier(class_weight=class_weight).fit(X, y))
    multipliers = make_multipliers(plan.model, plan.config).take(np.arange(60))
    np.testing.assert_allclose(multipliers, compute_sample_weight(class_weight, y), rtol=1e-14)


def test_multi_output_class_weight_overflow_raises():
    model = KNeighborsClassifier(class_weight=[{0: 1e100}] * 4).fit(X, np.zeros((60, 4), int))
    with pytest.raises(ValueError, match="class_weight over 4 outputs"):
        model.predict(QUERIES)


def test_refit_in_partial_fit_uses_row_weights():
    model = KNeighborsRegressor("auto").fit(X[:20], TARGETS[:20])
    model.partial_fit(X[20:], TARGETS[20:], row_weight=ROW_WEIGHTS[20:])
    expected = KNeighborsRegressor("auto").fit(X, TARGETS, row_weight=np.r_[np.ones(20), ROW_WEIGHTS[20:]])
    assert model.loo_errors_ == expected.loo_errors_


def test_intervals_after_removal_equal_fit_on_active_rows():
    model = KNeighborsRegressor().fit(X, TARGETS, row_weight=ROW_WEIGHTS).remove([0, 1])
    expected = KNeighborsRegressor().fit(X[2:], TARGETS[2:], row_weight=ROW_WEIGHTS[2:])
    unweighted = KNeighborsRegressor().fit(X[2:], TARGETS[2:])
    assert np.array_equal(model.predict_interval(QUERIES, 0.5), expected.predict_interval(QUERIES, 0.5))
    assert not np.array_equal(model.predict_interval(QUERIES, 0.5), unweighted.predict_interval(QUERIES, 0.5))


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float32", "U", "S", "datetime64[ns]", "timedelta64[D]"])
def test_save_and_pickle_keep_weights_with_numpy_keys(dtype, tmp_path):
    y = LABELS.astype(dtype)
    class_weight = dict(zip(np.unique(y), np.array([0.5, 2, 9], np.float32), strict=True))
    options = {"weights": "distance", "distance_power": 2.5}
    model = KNeighborsClassifier(class_weight=class_weight, **options).fit(X, y, row_weight=ROW_WEIGHTS).remove(0)
    model.save(tmp_path / "model.knn")
    options |= {"class_weight": {0: 0.5, 1: 2, 2: 9}, "row_weight": ROW_WEIGHTS[1:]}
    expected = reference.predict_proba(X[1:], LABELS[1:], QUERIES, 5, **options)
    assert load(tmp_path / "model.knn").predict_proba(QUERIES).tolist() == expected
    assert pickle.loads(pickle.dumps(model)).predict_proba(QUERIES).tolist() == expected


INVALID_ROW_WEIGHTS = [
    *([1, value, 1] for value in (0, -1, np.nan, np.inf, 1e101, 1e-101, "2", None)),
    [1, 1],
    [[1], [1], [1]],
    2,
]


@pytest.mark.parametrize("row_weight", INVALID_ROW_WEIGHTS, ids=str)
def test_invalid_row_weight_raises_and_leaves_model(row_weight):
    model = KNeighborsRegressor(1).fit(X, TARGETS)
    for write in model.fit, model.partial_fit:
        with pytest.raises(ValueError, match="row_weight"):
            write(X[:3], TARGETS[:3], row_weight=row_weight)
    assert model.n_samples_fit_ == 60


@pytest.mark.parametrize("row_weight", INVALID_ROW_WEIGHTS, ids=str)
def test_load_rejects_invalid_row_weight(row_weight, tmp_path):
    path = tmp_path / "model.knn"
    KNeighborsRegressor(1).fit(X[:3], TARGETS[:3]).save(path)
    archive.write(path, archive.read(path) | {"row_weight": np.array(row_weight)})
    with pytest.raises(ValueError, match="row_weight"):
        load(path)


def test_row_weight_is_copied():
    row_weight = ROW_WEIGHTS.copy()
    model = KNeighborsRegressor().fit(X, TARGETS, row_weight=row_weight)
    row_weight[:] = 1
    assert get_model(model).metadata.weights.array.tolist() == ROW_WEIGHTS.tolist()


@pytest.mark.parametrize("estimator_class", [KNeighborsClassifier, RadiusNeighborsClassifier])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("distance_power", value) for value in (0, -1, np.nan, np.inf, "2", True, None)),
        *(("class_weight", value) for value in ("auto", 2, [1, 2], [{}, {}], {"0": 1})),
        *(("class_weight", {0: value}) for value in (0, -1, np.nan, np.inf, "2")),
    ],
    ids=str,
)
def test_invalid_parameter_raises_in_fit_and_predict(estimator_class, name, value):
    model = estimator_class().fit(X, LABELS).set_params(**{name: value})
    with pytest.raises((TypeError, ValueError), match=name):
        model.predict(X)
    with pytest.raises((TypeError, ValueError), match=name):
        model.fit(X, LABELS)


def test_fit_rejects_misspelt_class_weight_key():
    with pytest.raises(ValueError, match=r"keys \['dgo'\] are not in y"):
        KNeighborsClassifier(1, class_weight={"dgo": 2}).fit([[0], [1]], ["cat", "dog"])


def test_partial_fit_accepts_class_weight_key_of_later_class():
    model = KNeighborsClassifier(2, class_weight={"dog": 3}).partial_fit([[0]], ["cat"]).partial_fit([[1]], ["dog"])
    assert model.predict_proba([[0]]).tolist() == [[0.25, 0.75]]


def test_set_params_applies_to_next_query():
    model = KNeighborsClassifier(weights="distance").fit(X, LABELS)
    model.predict_proba(QUERIES)
    options = {"weights": "distance"}
    for name, value in ("class_weight", "balanced"), ("distance_power", 2):
        options[name] = value
        expected = reference.predict_proba(X, LABELS, QUERIES, 5, **options)
        assert model.set_params(**options).predict_proba(QUERIES).tolist() == expected


@pytest.mark.parametrize("power", [1e-300, 0.1, 0.5, 1.7, 2, 7.25, 100])
def test_distance_power_is_accurate(power):
    distances = np.array([1.0, 1.1, 3.0, 50.0])
    model = KNeighborsClassifier(4, weights="distance", distance_power=power).fit(distances[:, None], range(4))
    expected = distances**-power
    np.testing.assert_allclose(model.predict_proba([[0]])[0], expected / expected.sum(), rtol=1e-13)


@pytest.mark.parametrize("unit", [2.0**-480, 2.0**480])
@pytest.mark.parametrize(("power", "expected"), [(4, 1 / 17), (1e300, 0)])
def test_distance_power_neither_overflows_nor_underflows(unit, power, expected):
    model = KNeighborsRegressor(2, weights="distance", distance_power=power).fit([[unit], [2 * unit]], [0, 1])
    assert model.predict_one([0]) == expected


@pytest.mark.parametrize("weight", [2.0**-330, 2.0**330])
@pytest.mark.parametrize("distance", [2.0**-300, 2.0**490])
@pytest.mark.parametrize("target", [2.0**-1000, 2.0**490])
def test_extreme_row_weights_neither_overflow_nor_underflow(weight, distance, target):
    model = KNeighborsRegressor(2, weights="distance")
    model.fit([[-distance], [distance]], [0, target], row_weight=[weight, 3 * weight])
    assert model.predict_one([0]) == 0.75 * target


@pytest.mark.parametrize("ties", ["first", "all"])
def test_loo_errors_are_weighted_squared_errors(ties):
    model = KNeighborsRegressor("auto", ties=ties, weights="distance", distance_power=2)
    errors = model.fit(X, TARGETS, row_weight=ROW_WEIGHTS).loo_errors_
    for k in 1, 4, 30:
        squares = np.square(model.set_params(n_neighbors=k).predict(None) - TARGETS)
        assert errors[k] == pytest.approx(np.average(squares, weights=ROW_WEIGHTS))


def test_loo_errors_are_balanced_error_rates():
    model = KNeighborsClassifier("auto", class_weight="balanced").fit(X, LABELS)
    errors = model.loo_errors_
    for k in 1, 4, 30:
        is_wrong = model.set_params(n_neighbors=k).predict(None) != LABELS
        assert errors[k] == pytest.approx(np.mean([is_wrong[label == LABELS].mean() for label in range(3)]))


def test_tuning_with_many_ties_excludes_own_row_weight():
    rng = np.random.default_rng(0)
    rows = rng.integers(2, size=(600, 1))
    y = (rng.random(600) < 0.2).astype(int)
    row_weight = np.ones(600)
    row_weight[np.flatnonzero(y)[-1]] = 1000
    model = KNeighborsClassifier("auto", ties="all").fit(rows, y, row_weight=row_weight)
    expected = np.average(model.predict(None) != y, weights=row_weight)
    assert model.loo_errors_[model.n_neighbors_] == pytest.approx(expected)


@pytest.mark.parametrize("aggregate", ["mean", "linear"])
def test_learned_feature_weights_follow_heavy_rows(aggregate):
    rows = np.random.default_rng(0).normal(size=(300, 4))
    is_heavy = np.arange(300) % 2 == 0
    y = np.sin(2 * np.where(is_heavy, rows[:, 0], rows[:, 1]))
    model = KNeighborsRegressor(15, feature_weights="auto", aggregate=aggregate)
    for row_weight, feature in (np.where(is_heavy, 100, 1), 0), (np.where(is_heavy, 1, 100), 1):
        feature_weights = model.fit(rows, y, row_weight=row_weight).feature_weights_
        assert feature_weights[feature] > 3 * np.delete(feature_weights, feature).max()


def test_unit_row_weights_give_unweighted_model():
    rows = np.random.default_rng(0).normal(size=(120, 3))
    y = np.sin(2 * rows[:, 0])
    weighted = KNeighborsRegressor("auto", feature_weights="auto").fit(rows, y, row_weight=np.ones(120))
    unweighted = KNeighborsRegressor("auto", feature_weights="auto").fit(rows, y)
    assert weighted.feature_weights_.tolist() == unweighted.feature_weights_.tolist() != [1, 1, 1]
    assert weighted.loo_errors_ == unweighted.loo_errors_
    assert weighted.predict(QUERIES).tolist() == unweighted.predict(QUERIES).tolist()


def test_pipeline_routes_row_weight():
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(FunctionTransformer(), KNeighborsRegressor().set_fit_request(row_weight=True))
        predictions = pipeline.fit(X, TARGETS, row_weight=ROW_WEIGHTS).predict(QUERIES)
    assert predictions.tolist() == reference.predict(X, TARGETS, QUERIES, 5, row_weight=ROW_WEIGHTS)


def test_nearest_neighbors_rejects_row_weight_request():
    with pytest.raises(TypeError, match="fit takes no 'row_weight'"):
        NearestNeighbors().set_fit_request(row_weight=True)


def test_dask_supports_distance_power():
    options = {"weights": "distance", "distance_power": 1.7}
    model = knn_native.dask.KNeighborsRegressor(**options).fit(da.from_array(X, (20, 3)), TARGETS)
    predictions = model.predict(da.from_array(QUERIES)).compute()
    assert predictions.tolist() == reference.predict(X, TARGETS, QUERIES, 5, **options)


def test_dask_rejects_row_weight():
    with pytest.raises(NotImplementedError, match="does not support row_weight"):
        knn_native.dask.KNeighborsRegressor().fit(X, TARGETS, row_weight=ROW_WEIGHTS)


def test_dask_rejects_class_weight_in_fit_and_predict():
    model = knn_native.dask.KNeighborsClassifier().fit(X, LABELS).set_params(class_weight="balanced")
    with pytest.raises(ValueError, match="does not support class_weight"):
        model.predict(QUERIES)
    with pytest.raises(ValueError, match="does not support class_weight"):
        model.fit(X, LABELS)
