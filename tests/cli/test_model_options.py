"""--weight, --balanced, --tune and --quantiles."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from knn_native import KNeighborsRegressor, TabularClassifier, TabularRegressor, load

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(120, 2)).round(3), columns=["a", "b"])
Y = (X.a + RNG.normal(size=120)).round(3)
LABELS = np.where(Y > 1, "rare", "usual")
WEIGHTS = RNG.uniform(0.1, 9, 120).round(2)


def fit_from_table(run, table, *options):
    table.to_csv("in", index=False)
    run("fit", "in", "--target", "y", "-o", "model", *options)
    return load("model")


def test_weight_column_is_passed_as_row_weight(run):
    table = X.assign(y=Y, w=WEIGHTS)
    table.loc[0, ["y", "w"]] = np.nan  # a row with no target needs no weight
    model = fit_from_table(run, table, "-k", 5, "--weight", "w")
    expected_model = TabularRegressor(5).fit(X[1:], Y[1:], row_weight=WEIGHTS[1:])
    assert model.feature_names_in_.tolist() == ["a", "b"]
    assert model.predict(X) == pytest.approx(expected_model.predict(X))


def test_evaluate_with_weight_reports_unweighted_scores(run):
    X.assign(y=Y, w=WEIGHTS).to_csv("in", index=False)
    output = run("evaluate", "in", "--target", "y", "-k", 5, "--weight", "w", "--cv", 3, "--json")
    assert json.loads(output.out)["features"] == ["a", "b"]
    assert "scores are not weighted" in output.err


@pytest.mark.parametrize("cell", ["", "NA", "0", "-2", "inf", "heavy"])
def test_invalid_weight_error_names_line(run, cell):
    Path("in").write_text(f"a,w,y\n1,1,\n2,1.5,2.5\n4,{cell},3.5\n7,2,4.5\n")
    error = run("fit", "in", "--target", "y", "-k", 1, "--weight", "w", "-o", "model", status=2).err
    assert "line 4, column 'w'" in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--weight", "y"], "is the target"),
        (["--weight", "a", "--features", "a", "b"], "cannot be in --features"),
        (["--balanced"], "--balanced requires --task classification"),
    ],
)
def test_conflicting_weight_options_are_rejected(run, options, message):
    X.assign(y=Y).to_csv("in", index=False)
    assert message in run("evaluate", "in", "--target", "y", *options, status=2).err


def test_balanced_is_passed_as_class_weight(run):
    model = fit_from_table(run, X.assign(y=LABELS), "-k", 5, "--balanced")
    expected_model = TabularClassifier(5, class_weight="balanced").fit(X, LABELS)
    assert model.predict_proba(X) == pytest.approx(expected_model.predict_proba(X))


def test_tune_learns_everything_but_k(run):
    model = fit_from_table(run, X.assign(y=Y), "-k", 5, "--tune")
    assert model.n_neighbors_ == 5
    assert model.predict(X) == pytest.approx(TabularRegressor(5, tune=True).fit(X, Y).predict(X))


def test_quantile_columns_match_predict_quantiles(run):
    model = fit_from_table(run, X.assign(y=Y), "-k", 5)
    run("predict", "model", "in", "-o", "out", "--quantiles", 0.9, 0.25, 0.9)
    columns = pd.read_csv("out").filter(like="quantile")
    assert columns.columns.tolist() == ["quantile_0.9", "quantile_0.25"]
    assert columns.to_numpy() == pytest.approx(model.predict_quantiles(X, [0.9, 0.25]))


def test_quantile_columns_are_numbered_by_output(run):
    model = KNeighborsRegressor().fit(X, np.c_[Y, -Y])
    model.save("model")
    X.to_csv("in", index=False)
    run("predict", "model", "in", "-o", "out", "--quantiles", 0.1, 0.9)
    assert pd.read_csv("out")["quantile_0.1_2"].to_numpy() == pytest.approx(model.predict_quantiles(X, [0.1])[:, 0, 1])


def test_quantiles_of_classifier_are_rejected(run):
    fit_from_table(run, X.assign(y=LABELS), "-k", 5)
    assert "--quantiles requires a k-nearest" in run("predict", "model", "in", "--quantiles", 0.5, status=2).err
