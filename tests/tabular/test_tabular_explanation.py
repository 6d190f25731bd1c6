"""`explain` for the tabular models, and for aggregates that adjust the neighbours' targets."""

import numpy as np
import pytest
from hard_data import make_house_table

from knn_native import KNeighborsRegressor, TabularClassifier, TabularRegressor

X, y = make_house_table(500)
ROW = {"town": "Rye", "area": None, "km": 3.5, "sold": "2021-03-04", "garden": True}


def evaluate_printed_formula(explanation):
    """Evaluate the formula that follows "Prediction:" in the text of `explanation`."""
    formula = " ".join(str(explanation).rpartition("Prediction:")[2].split()).partition(" = ")[0]
    return eval(formula.replace("^", "**"))


@pytest.fixture(scope="module", params=[{}, {"log_target": True}, {"n_neighbors": 3}], ids=str)
def model(request):
    return TabularRegressor(**request.param).fit(X, y, ids="listing")


@pytest.fixture(params=[50, 80, 140])
def terminal_width(request, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(request.param))
    return request.param


def test_explanation_fits_terminal_width(model, terminal_width):
    assert max(map(len, str(model.explain(ROW)).splitlines())) <= terminal_width


def test_weighted_adjusted_targets_sum_to_prediction(model, terminal_width):
    explanation = model.explain(ROW)
    assert explanation.prediction == model.predict_one(ROW)
    adjusted_targets = explanation.targets + (0 if explanation.adjustments is None else explanation.adjustments)
    if model.log_target:
        weighted_mean = np.exp(explanation.weights @ np.log(adjusted_targets))
    else:
        weighted_mean = explanation.weights @ adjusted_targets
    assert weighted_mean == pytest.approx(explanation.prediction, rel=1e-12)
    assert evaluate_printed_formula(explanation) == pytest.approx(explanation.prediction, rel=2e-3)


def test_explanation_labels_rows_by_id(model, terminal_width):
    explanation = model.explain(ROW)
    assert explanation.row_labels == X.listing[explanation.indices].tolist()
    assert explanation.row_labels[0] in str(explanation)


@pytest.mark.filterwarnings("ignore:X's column 'listing' is not used")
def test_explanation_orders_features_by_importance():
    explanation = TabularRegressor().fit(X.assign(door=np.arange(500) * 37 % 101), y).explain(ROW | {"door": 7})
    assert set(explanation.feature_names[:3]) == {"area", "km", "town"}
    displayed_values = dict(zip(explanation.feature_names, map(str, explanation.query), strict=True))
    assert displayed_values == {
        "town": "Rye",
        "area": "None",
        "km": "3.5",
        "sold": "2021-03-04",
        "garden": "True",
        "door": "7.0",
    }
    assert "<td>2021-03-04</td>" in explanation._repr_html_()


def test_classifier_explanation_escapes_html_and_control_characters():
    model = TabularClassifier(2).fit({"<i>": ["<b>", "\x1b[2J"]}, ["<script>"] * 2, ids=["<u>", "<s>"])
    explanation = model.explain({"<i>": "<b>"})
    assert not any(text in explanation._repr_html_() for text in ("<i>", "<b>", "<u>", "<script>"))
    assert "\x1b" not in str(explanation)
    assert str(explanation).endswith("Vote: <script> 100.0%\nPrediction: <script>")


@pytest.fixture
def linear_model():
    return KNeighborsRegressor(12, aggregate="linear", alpha=0).fit(np.arange(20.0)[:, None], np.arange(20.0) * 2)


def test_linear_explanation_formula_matches_prediction(linear_model):
    expected = linear_model.predict_one([1.5])
    assert evaluate_printed_formula(linear_model.explain([1.5])) == pytest.approx(expected, rel=1e-3)


def test_linear_explanation_reports_clamping_to_target_range(linear_model):
    text = str(linear_model.explain([25]))
    assert text.endswith("38")
    assert "kept within the targets' range" in " ".join(text.split())


def test_median_explanation_reports_weighted_median(linear_model):
    explanation = linear_model.set_params(aggregate="median").explain([0])
    assert str(explanation).endswith("weighted median of the targets, 11")
