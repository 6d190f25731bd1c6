"""Tuned tabular models on tables that are tiny, degenerate or extreme."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

from knn_native import TabularClassifier, TabularRegressor, load
from knn_native.cli import main

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["a", "b"])
    table["c"] = rng.choice(list("pqrs"), row_count)
    targets = table.a + np.sin(2 * table.b) + (table.c == "p") + 0.2 * rng.normal(size=row_count)
    return table, targets.to_numpy()


X, Y = make_table(300, seed=0)
QUERIES, ACTUAL = make_table(500, seed=1)
ROW_INDICES = np.arange(len(X))


@pytest.mark.parametrize("metadata", [{"groups": ROW_INDICES % 2}, {"times": ROW_INDICES // 150}])
def test_intervals_cover_targets_with_two_groups_or_times(metadata):
    lower, upper = TabularRegressor().fit(X, Y, **metadata).predict_interval(QUERIES, 0.9)
    assert ((lower <= ACTUAL) & (upper >= ACTUAL)).mean() > 0.75


@pytest.mark.parametrize("outliers", [[1e3], [-1e9, 1e149]])
def test_target_outliers_do_not_affect_distant_queries(outliers):
    model = TabularRegressor().fit(X, np.append(outliers, Y[len(outliers) :]))
    assert np.median(np.abs(model.predict(QUERIES) - ACTUAL)) < 0.3


def test_target_outlier_does_not_overflow_among_tiny_targets():
    model = TabularRegressor().fit(X, np.append(1e149, 1e-200 * Y[1:]))
    assert np.isfinite(model.predict(QUERIES)).all()


def test_rare_category_with_extreme_targets_is_learned():
    is_rare = ROW_INDICES < 4
    model = TabularRegressor().fit(X.assign(c=X.c.mask(is_rare, "rare")), Y + 1000 * is_rare)
    assert model.predict(QUERIES[:5].assign(c="rare")) == pytest.approx(ACTUAL[:5] + 1000, rel=0.05)


@pytest.mark.parametrize(("scale", "offset"), [(1e149, 0), (1e-200, 0), (1e-3, 1e9)])
def test_accuracy_is_independent_of_units(scale, offset):
    model = TabularRegressor().fit(X.assign(a=X.a * scale + offset), Y * scale + offset)
    predictions = (model.predict(QUERIES.assign(a=QUERIES.a * scale + offset)) - offset) / scale
    assert np.abs(predictions - ACTUAL).mean() < 0.25


def test_triplicated_rows_do_not_change_predictions():
    expected = TabularRegressor().fit(X, Y).predict(QUERIES)
    model = TabularRegressor().fit(pd.concat([X] * 3), np.tile(Y, 3))
    assert model.predict(QUERIES) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_tiny_table_predicts_within_target_range(row_count):
    targets = Y[:row_count]
    predictions = TabularRegressor().fit(X[["a", "b"]][:row_count], targets).predict(QUERIES[:20])
    assert ((targets.min() <= predictions) & (predictions <= targets.max())).all()


def test_single_class_has_probability_one():
    model = TabularClassifier().fit(X[:30], ["only"] * 30)
    assert model.predict_proba(QUERIES[:3]).tolist() == [[1.0]] * 3


@pytest.mark.parametrize("weight", [1e-100, 1e100])
def test_model_with_extreme_row_weights_loads(tmp_path, weight):
    model = TabularClassifier().fit(X[:20], Y[:20] > 0, row_weight=np.full(20, weight))
    model.save(tmp_path / "model")
    assert np.array_equal(load(tmp_path / "model").predict_proba(QUERIES), model.predict_proba(QUERIES))


def run_evaluate(tmp_path, capsys, targets, *options):
    path = tmp_path / "table.csv"
    X.assign(a=X.a.mask(ROW_INDICES == 0), y=targets)[:60].to_csv(path, index=False)
    main(["evaluate", str(path), "--target", "y", *options])
    return capsys.readouterr()


@pytest.mark.parametrize(
    ("targets", "options", "expected"),
    [
        (Y, [], ("learned", "kriging")),
        (np.where(Y > 0, "high", "low"), [], ("learned", "pooled_vote")),
        (Y, ["-k", "3"], ("uniform", "mean")),
    ],
)
def test_json_report_names_prediction_rule(tmp_path, capsys, targets, options, expected):
    results = json.loads(run_evaluate(tmp_path, capsys, targets, "--json", *options).out)
    assert (results["weights"], results["aggregate"]) == expected


def test_report_does_not_describe_default_k_as_chosen(tmp_path, capsys):
    assert "\nk = 29, regression kriging;" in run_evaluate(tmp_path, capsys, Y).out


def test_missing_value_notice_does_not_name_median(tmp_path, capsys):
    assert "Imputed missing values: a (1)." in run_evaluate(tmp_path, capsys, Y).err


def test_untuned_model_with_constant_column_loads():
    X = {"a": [1.0, 2, 3, 5], "constant": [1, 1, 1, 1]}
    model = TabularRegressor(2).fit(X, [1, 2, 3, 4])
    assert pickle.loads(pickle.dumps(model)).predict(X).tolist() == model.predict(X).tolist()
