"""Correctness of the scores and explanations that the commands report."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hard_data import make_house_table
from sklearn import metrics
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import train_test_split

from knn_native import TabularClassifier, TabularRegressor, load
from knn_native.cli import evaluate, probability_scores, scores


def run_evaluate(run, table, *options):
    table.to_csv("in", index=False)
    output = run("evaluate", "in", "--target", "y", "--json", *options)
    return json.loads(output.out), output.err


def test_scores_match_sklearn_on_same_split(run):
    X, y = make_house_table(300)
    X = X[["town", "km"]].fillna("Ely")
    results, _ = run_evaluate(run, X.assign(y=y), "-k", 3, "--seed", 7)
    train, test, training_targets, actual = train_test_split(X, y, random_state=7)
    predicted = TabularRegressor(3).fit(train, training_targets).predict(test)
    linear = LinearRegression().fit(pd.get_dummies(train), training_targets).predict(pd.get_dummies(test))
    assert [results[key] for key in ("rmse", "mae", "r2", "linear_rmse")] == pytest.approx(
        [
            metrics.root_mean_squared_error(actual, predicted),
            metrics.mean_absolute_error(actual, predicted),
            metrics.r2_score(actual, predicted),
            metrics.root_mean_squared_error(actual, linear),
        ]
    )


@pytest.mark.parametrize(
    "metric", [scores.compute_rmse, scores.compute_mae, scores.compute_r2, scores.compute_accuracy]
)
def test_standard_error_matches_sampling_deviation(metric):
    actual, noise = np.random.default_rng(0).normal(size=(2, 2000, 300))
    pairs = (actual > 0, actual + noise > 0) if metric is scores.compute_accuracy else (actual, actual + noise / 2)
    values, errors = np.transpose(list(map(metric, *pairs)))
    assert errors.mean() == pytest.approx(values.std(), rel=0.1)


@pytest.mark.parametrize(
    ("value", "uncertainty", "text"),
    [(31234.5, 2871.0, "31,000 ± 3,000"), (0.41234, 0.123, "0.41 ± 0.12"), (0.9987, 0.0004, "0.9987 ± 0.0004")],
)
def test_score_is_rounded_to_uncertainty(value, uncertainty, text):
    assert scores.Score(value, uncertainty, []).to_text() == text


def test_ties_are_independent_of_row_order(run):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.choice(list("pqr"), 1200)})
    table["y"] = table.a.map({"p": 0, "q": 2, "r": 4}) + rng.normal(size=1200)
    assert run_evaluate(run, table.sort_values("y"), "-k", 5)[0]["r2"] == pytest.approx(8 / 11, abs=0.06)


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--cv", 3],
        ["--group", "patient"],
        ["--group", "patient", "--cv", 3],
        ["--time", "patient"],
        ["--time", "patient", "--cv", 2],
    ],
)
def test_split_prevents_duplicate_group_and_time_leakage(run, options):
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(150), 4)
    table = pd.DataFrame(rng.normal(size=(150, 3))[patient], columns=["a", "b", "y"])
    if "patient" in options:
        table = (table + rng.normal(0, 1e-3, table.shape)).assign(patient=patient)
        assert run_evaluate(run, table, "-k", 1, "--exclude", "patient")[0]["r2"] > 0.8
    results, notices = run_evaluate(run, table, "-k", 1, "--features", "a", "b", *options)
    assert results["r2"] < 0
    assert ("450 rows are duplicates" in notices) == ("patient" not in options)
    if "--cv" in options:
        assert np.mean(results["r2_folds"]) == results["r2"]
        assert np.std(results["r2_folds"], ddof=1) == results["r2_std"]


def test_duplicates_in_wine_dataset_do_not_inflate_accuracy(run, data):
    output = run("evaluate", data / "csv" / "winequality-white.csv", "--target", "quality", "--json")
    assert "937 rows are duplicates" in output.err
    assert 0.5 < json.loads(output.out)["accuracy"] < 0.6


def test_classification_report_matches_confusion_matrix(run):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=600), "noise": rng.normal(size=600)})
    results, _ = run_evaluate(
        run, table.assign(y=np.where(table.a + rng.normal(size=600) / 2 > 1.8, "rare", "usual")), "--cv", 3
    )
    confusion = np.array(results["confusion"])
    assert confusion.sum() == results["n_test"] == 600
    assert results["recall"] == (confusion.diagonal() / confusion.sum(axis=1)).tolist()
    assert results["precision"] == (confusion.diagonal() / confusion.sum(axis=0)).tolist()
    assert results["feature_weights"]["a"] == 1 > results["feature_weights"]["noise"]
    report = " ".join(run("evaluate", "in", "--target", "y", "--cv", 3).out.split())
    assert f"k = {results['k']}," in report
    assert f"rare {results['precision'][0]:.0%} {results['recall'][0]:.0%}" in report


def test_unseen_test_labels_are_reported(run):
    Path("test").write_text("x,y\n11, low.\n52, high.\n90,top\n")
    results, notices = run_evaluate(
        run, pd.DataFrame({"x": [10, 12, 50, 55], "y": ["low", "low", "high", "high"]}), "--test", "test", "-k", 1
    )
    assert results["accuracy"] == 2 / 3
    assert "'low.' as 'low'" in notices
    assert "count as errors: 'top'" in notices


def test_explain_labels_neighbors_by_line_or_id(run):
    Path("in").write_text('Title\nname,age>=18,town,y\nAl,1,Ely,\n\n"B\no",2,RYE,5.5\nCy,9,RYE,7.5\nDi,20,Ely,1.5\n')
    for options, expected_prefix in ([], "line query 7"), (["--id", "name"], "id query Cy"):
        run("fit", "in", "--target", "y", "-k", 1, "--exclude", "name", "-o", "model", *options)
        for row in ["age>=18=9", "town=rye"], ["in", "--row", 3]:
            assert f"{expected_prefix} age>=18 9 9 town RYE RYE" in " ".join(run("explain", "model", *row).out.split())
    assert "has 4 rows" in run("explain", "model", "in", "--row", 5, status=2).err


def test_log_target_matches_python_estimator(run):
    X, y = make_house_table(200)
    X.assign(y=y).to_csv("in", index=False)
    run("fit", "in", "--target", "y", "--log-target", "-o", "model")
    run("predict", "model", "in", "-o", "out")
    expected = (
        TabularRegressor(log_target=True)
        .fit(X.drop(columns="listing").astype({"garden": str}), y)
        .predict(X.astype({"garden": str}))
    )
    assert pd.read_csv("out").prediction.to_numpy() == pytest.approx(expected)


def test_probabilities_match_predict_proba(run):
    X, y = make_house_table(200)
    X.assign(y=y).to_csv("in", index=False)
    run("fit", "in", "--target", "garden", "-o", "model")
    run("predict", "model", "in", "--probabilities", "-o", "out")
    probabilities = pd.read_csv("out")[["probability_False", "probability_True"]].to_numpy()
    assert probabilities == pytest.approx(load("model").predict_proba(X.assign(y=y)))


def test_released_cli_model_predictions_are_unchanged(run):
    Path("new").write_text("age,town\n,RYE\n")
    output = run("predict", Path(__file__).parents[1] / "formats" / "1-command-line.knn", "new")
    assert float(output.out.split(",")[-1]) == 950 / 3


def make_class_table(class_count, seed, row_count=200):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 2)).round(3), columns=["a", "b"])
    return table.assign(y=pd.qcut(table.a + rng.normal(size=row_count) / 2, class_count, list("pqrs")[:class_count]))


def evaluate_on_test_table(run, train, test):
    """Return the results and notices of `evaluate`, and the same model's probabilities by class."""
    test.to_csv("test", index=False)
    results, notices = run_evaluate(run, train, "--test", "test", "-k", 5)
    model = TabularClassifier(5).fit(train[["a", "b"]], train.y.tolist())
    return results, notices, pd.DataFrame(model.predict_proba(test[["a", "b"]]), columns=model.classes_)


@pytest.mark.parametrize("class_count", [2, 4])
def test_auc_and_log_loss_match_sklearn(run, class_count):
    test = make_class_table(class_count, seed=1)
    results, notices, probabilities = evaluate_on_test_table(run, make_class_table(class_count, seed=0), test)
    auc_input = probabilities.q if class_count == 2 else probabilities
    assert results["auc"] == pytest.approx(metrics.roc_auc_score(test.y.tolist(), auc_input, multi_class="ovr"))
    assert results["log_loss"] == pytest.approx(metrics.log_loss(test.y.tolist(), probabilities))
    assert "The actual class has probability 0" in notices


def test_auc_and_log_loss_handle_classes_absent_from_training_or_test(run):
    test = make_class_table(4, seed=1).query("y != 'p'")
    results, _, probabilities = evaluate_on_test_table(run, make_class_table(4, seed=0).query("y != 'r'"), test)
    probabilities = probabilities.reindex(columns=list("pqrs"), fill_value=0.0)
    aucs = [metrics.roc_auc_score(test.y == label, probabilities[label]) for label in "qrs"]
    assert results["auc"] == pytest.approx(np.mean(aucs))
    assert results["log_loss"] == pytest.approx(metrics.log_loss(test.y.tolist(), probabilities, labels=list("pqrs")))


def test_auc_leaves_out_folds_with_one_class(run):
    table = make_class_table(2, seed=0, row_count=60).assign(y=["rare"] * 2 + ["usual"] * 58)
    results, notices = run_evaluate(run, table, "--cv", 4, "-k", 3)
    defined_aucs = [auc for auc in results["auc_folds"] if auc is not None]
    assert len(defined_aucs) == 2
    assert results["auc"] == np.mean(defined_aucs)
    assert "AUC leaves out 2 test sets" in notices


def test_auc_and_log_loss_are_printed(run):
    results, _ = run_evaluate(run, make_class_table(2, seed=0), "-k", 5)
    report = " ".join(run("evaluate", "in", "--target", "y", "-k", 5).out.split())
    texts = [scores.Score(results[name], results[f"{name}_se"], []).to_text() for name in ("auc", "log_loss")]
    assert "Accuracy AUC Log loss" in report
    assert " ".join(texts) in report


def test_auc_standard_error_matches_sampling_deviation():
    rng = np.random.default_rng(0)
    codes = rng.choice(3, (500, 200), p=[0.6, 0.3, 0.1])
    values, errors = np.transpose(
        list(map(probability_scores.compute_auc, codes, np.eye(3)[codes] + rng.normal(size=(500, 200, 3))))
    )
    assert errors.mean() == pytest.approx(values.std(), rel=0.1)


def test_probabilities_beyond_memory_limit_are_scored_on_sample(run, monkeypatch):
    monkeypatch.setattr(evaluate, "MAX_PROBABILITY_VALUES", 60)
    results, notices = run_evaluate(run, make_class_table(2, seed=0), "-k", 5)
    assert "a sample of 30 test rows" in notices
    assert results["auc"] > 0.7
