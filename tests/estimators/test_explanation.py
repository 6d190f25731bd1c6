import datetime
import json
import pickle
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hard_data import make_dataset

from knn_native import Explanation, KNeighborsClassifier, KNeighborsRegressor, TabularRegressor, load

HOUSES = pd.DataFrame({"bedrooms": [3, 2, 4, 3], "age": [10, 5, 15, 2]})


def test_explanation_text_lists_neighbors_and_mean():
    assert str(KNeighborsRegressor(2).fit(HOUSES, [300, 250, 400, 350]).explain([3, 8])) == (
        "The 2 nearest training rows, by euclidean distance:\n\n"
        "  row  bedrooms  age  distance  weight  target\n"
        "query         3    8\n"
        "    0         3   10         2     0.5     300\n"
        "    1         2    5     3.162     0.5     250\n\n"
        "Prediction: (300 + 250) / 2 = 275"
    )


@pytest.mark.parametrize(
    "options", [{}, {"algorithm": "brute", "ties": "all"}, {"weights": "distance", "scale": "minmax"}]
)
@pytest.mark.parametrize("output_shape", [(), (2,)])
@pytest.mark.parametrize("estimator_class", [KNeighborsRegressor, KNeighborsClassifier])
def test_explanation_matches_predict_and_reports_unscaled_rows(estimator_class, output_shape, options):
    X, queries = make_dataset("grid", 1500, 6, 3)
    y = np.random.default_rng(0).integers(9, size=(1500, *output_shape)) + 10
    model = estimator_class(**options).fit(X[:1400], y[:1400]).partial_fit(X[1400:], y[1400:])
    for query in *queries, X[-1]:
        explanation = model.explain(query)
        assert explanation.prediction == model.predict([query])[0].tolist()
        assert explanation.indices[:5].tolist() == model.kneighbors([query])[1][0].tolist()
        assert explanation.rows == X[explanation.indices].tolist()
        assert explanation.targets.tolist() == y[explanation.indices].tolist()
        assert explanation.weights.sum() == pytest.approx(1)
        assert "Prediction: " in str(explanation)


def test_row_labels_persist_through_partial_fit_and_serialization(tmp_path):
    model = KNeighborsRegressor(3).fit(HOUSES[:2], [1, 2]).partial_fit(HOUSES[2:3].set_axis(["Oak"]), [3])
    model.save(tmp_path / "model")
    for restored in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert restored.explain([4, 15]).row_labels == ["Oak", 0, 1]


def test_save_preserves_datetime_row_labels(tmp_path):
    dates = pd.date_range("2020-01-01", periods=4, tz="UTC")
    KNeighborsRegressor(3).fit(HOUSES.set_axis(dates), [1, 2, 3, 4]).save(tmp_path / "model")
    assert "2020-01-03" in str(load(tmp_path / "model").explain([4, 15]))


def test_explanation_escapes_html_and_control_characters():
    frame = HOUSES.set_axis(["<i>", "\x1b[2J"], axis=1).set_axis(["<b>"] * 4)
    explanation = KNeighborsClassifier(1).fit(frame, ["<script>\n"] * 4).explain([3, 8])
    assert not any(text in explanation._repr_html_() for text in ("<i>", "<b>", "<script>"))
    assert "&lt;script&gt;" in explanation._repr_html_()
    assert "\x1b" not in str(explanation)
    assert str(explanation).endswith("Prediction: <script>\\n")


def make_adjusted_explanation(hidden_weight=0.2, offset=180_000.0, spread=30_000.0, is_geometric=False):
    """Return 31 neighbours and 15 columns. The last 21 weights have both signs, and sum to `hidden_weight`."""
    rng = np.random.default_rng(0)
    hidden_weights = rng.normal(0, 0.02, 21)
    hidden_weights += (hidden_weight - hidden_weights.sum()) / 21
    shown_weights = np.r_[rng.dirichlet(np.ones(9)) * (1.05 - hidden_weight), -0.05]
    weights = np.r_[shown_weights, hidden_weights]
    targets = offset + spread * rng.uniform(-1, 1, 31)
    column_adjustments = rng.normal(0, 0.03 if is_geometric else spread / 10, (31, 15))
    column_adjustments[:, 1] = 0
    column_adjustments[0, 0] = 0
    adjustments = column_adjustments.sum(axis=1)
    if is_geometric:
        adjustments = targets * np.expm1(adjustments)
    adjusted = targets + adjustments
    return Explanation(
        indices=np.arange(31),
        distances=np.linspace(900, 9999.7, 31),
        weights=weights,
        targets=targets,
        prediction=float(np.exp(weights @ np.log(adjusted)) if is_geometric else weights @ adjusted),
        feature_names=tuple(f"x{index}" for index in range(15)),
        query=[1.0] * 15,
        rows=[[2.0] * 15] * 31,
        row_labels=None,
        method="euclidean distance",
        is_vote=False,
        adjustments=adjustments,
        is_geometric=is_geometric,
        as_grid=True,
        column_adjustments=column_adjustments,
    )


@pytest.fixture
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")


def parse_grid(explanation):
    """Return the title and the neighbours' cells of each printed row. Cells are right-aligned under the header."""
    header, *lines = str(explanation).split("\n\n")[1].splitlines()
    ends = [match.end() for match in re.finditer(r"query|\d+( more)?", header)]
    return [
        (line[: ends[0] - len("query")].strip(), [line[start:end].strip() for start, end in pairwise(ends)])
        for line in lines
    ]


def parse_numbers(cells):
    return np.array([float(cell.rstrip("%") or 0) for cell in cells])


@pytest.mark.usefixtures("wide_terminal")
@pytest.mark.parametrize("is_geometric", [False, True])
def test_printed_column_adjustments_combine_to_total_adjustment(is_geometric):
    rows = parse_grid(make_adjusted_explanation(is_geometric=is_geometric))
    parts = np.array([parse_numbers(cells) for title, cells in rows if title in ("", "(3 more columns)")])
    total = parse_numbers(dict(rows)["adjustment"])
    if is_geometric:
        assert 100 * (1 + parts / 100).prod(axis=0) - 100 == pytest.approx(total, abs=0.4)
    else:
        assert parts.sum(axis=0) == pytest.approx(total, abs=4)


@pytest.mark.usefixtures("wide_terminal")
def test_zero_column_adjustments_are_blank():
    rows = parse_grid(make_adjusted_explanation())
    assert [title for title, _ in rows[:5]] == ["x0", "", "x1", "x2", ""]
    assert [bool(cell) for cell in rows[1][1]] == [False] + [True] * 10


@pytest.mark.usefixtures("wide_terminal")
@pytest.mark.parametrize("hidden_weight", [0, 1e-9, -0.01, 0.6])
def test_hidden_neighbor_column_is_within_target_range(hidden_weight):
    explanation = make_adjusted_explanation(hidden_weight)
    hidden_target = float(dict(parse_grid(explanation))["target"][-1])
    assert explanation.targets.min() < hidden_target < explanation.targets.max()


@pytest.mark.parametrize("columns", ["60", "300"])
@pytest.mark.parametrize("hidden_weight", [0, 1e-9, -0.01, 0.6])
@pytest.mark.parametrize(
    ("offset", "spread", "is_geometric"),
    [(180_000, 30_000, False), (180_000, 30_000, True), (1e6, 1, False), (0, 1e-3, False), (0, 1e-30, False)],
)
def test_printed_formula_matches_prediction(monkeypatch, columns, hidden_weight, offset, spread, is_geometric):
    monkeypatch.setenv("COLUMNS", columns)
    explanation = make_adjusted_explanation(hidden_weight, offset, spread, is_geometric)
    formula, result = " ".join(str(explanation).rpartition("Prediction:")[2].split()).split(" = ")
    assert eval(formula.replace("^", "**")) == pytest.approx(explanation.prediction, abs=spread / 500)
    assert float(result) == pytest.approx(explanation.prediction, abs=spread / 500)


@pytest.mark.usefixtures("wide_terminal")
@pytest.mark.parametrize(("offset", "spread", "decimals"), [(180_000, 30_000, 0), (1e6, 1, 3), (0, 1e-3, 6)])
def test_targets_and_adjustments_share_one_precision(offset, spread, decimals):
    rows = parse_grid(make_adjusted_explanation(offset=offset, spread=spread))
    cells = [cell for title, cells in rows if title in ("", "target", "adjustment", "adjusted") for cell in cells]
    assert {len(cell.partition(".")[2]) for cell in cells if cell} == {decimals}


def test_rounding_up_to_power_of_ten_avoids_scientific_notation():
    assert "e+0" not in str(KNeighborsRegressor(1).fit([[999_999.7]], [1]).explain([990_000]))


@pytest.mark.parametrize("as_grid", [False, True])
def test_pooled_probabilities_are_printed_between_vote_and_prediction(as_grid):
    explanation = KNeighborsClassifier(2).fit(HOUSES, list("abcc")).explain([3, 8])
    pooled = replace(explanation, probabilities={"a": 0.2, "b": 0.7, "c": 0.1}, prediction="b", as_grid=as_grid)
    assert str(pooled).endswith(
        "Vote: a 50.0%, b 50.0%\nPooled with the additive model: b 70.0%, a 20.0%, c 10.0%\nPrediction: b"
    )


def make_raw_table_explanation():
    table = {"sold": pd.date_range("2020-01-01", periods=4), "weight": [1, None, 3, 4], "town": list("abab")}
    model = TabularRegressor(4).fit(table, [1, 2, 3, 4], ids=list("wxyz"))
    return model.explain({"sold": datetime.date(2020, 1, 1), "weight": None, "town": "a"})


EXPLANATION_FACTORIES = {
    "mean": lambda: KNeighborsRegressor(2).fit(HOUSES, [1, 2, 3, 4]).explain([3, 8]),
    "median": lambda: KNeighborsRegressor(3, aggregate="median").fit(HOUSES, [1, 2, 3, 4]).explain([3, 8]),
    "linear outputs": lambda: KNeighborsRegressor(3, aggregate="linear").fit(HOUSES, np.eye(4, 2)).explain([3, 8]),
    "vote outputs": lambda: KNeighborsClassifier(3).fit(HOUSES, np.eye(4, 2, dtype=bool)).explain([3, 8]),
    "date labels": lambda: (
        KNeighborsRegressor(4).fit(HOUSES.set_axis(pd.to_datetime(["2020", None, "2021", "2022"])), range(4))
    ).explain([3, 8]),
    "pooled vote": lambda: replace(
        KNeighborsClassifier(3).fit(HOUSES, [0, 1, 0, 1]).explain([3, 8]),
        probabilities={np.int64(0): np.float64(0.6), np.int64(1): np.float64(0.4)},
    ),
    "column adjustments": make_adjusted_explanation,
    "raw table": make_raw_table_explanation,
}


@pytest.mark.parametrize("kind", EXPLANATION_FACTORIES)
def test_to_dict_round_trips_through_strict_json(kind):
    explanation = EXPLANATION_FACTORIES[kind]()
    attributes = explanation.to_dict()
    assert repr(json.loads(json.dumps(attributes, allow_nan=False))) == repr(attributes)
    assert attributes["targets"] == explanation.targets.tolist()
    assert attributes["prediction"] == explanation.prediction


def test_to_dict_converts_dates_and_missing_values():
    query = [np.nan, pd.NaT, np.datetime64("2020-01-02"), datetime.date(2020, 1, 3), np.float32(0.5)]
    attributes = replace(make_adjusted_explanation(), query=query).to_dict()
    assert attributes["query"] == [None, None, "2020-01-02", "2020-01-03", 0.5]


@pytest.mark.parametrize("kind", EXPLANATION_FACTORIES)
def test_to_frame_has_one_row_per_neighbor(kind):
    explanation = EXPLANATION_FACTORIES[kind]()
    frame = explanation.to_frame()
    assert frame["weight"].tolist() == explanation.weights.tolist()
    assert frame.filter(regex="^target").to_numpy().ravel().tolist() == explanation.targets.ravel().tolist()


def test_to_frame_is_indexed_by_id_and_renames_conflicting_feature():
    frame = make_raw_table_explanation().to_frame()
    assert (frame.index.name, frame.loc["z", "weight_feature"], frame.loc["z", "weight"]) == ("id", 4, 0.25)


def test_to_frame_column_adjustments_sum_to_adjustment():
    frame = make_adjusted_explanation().to_frame()
    assert frame.filter(like="adjustment_").sum(axis=1).tolist() == pytest.approx(frame["adjustment"].tolist())


def test_pickle_without_optional_fields_prints_and_exports():
    explanation = replace(make_adjusted_explanation(), column_adjustments=None)
    expected = str(explanation), explanation.to_dict()
    del vars(explanation)["column_adjustments"], vars(explanation)["probabilities"]
    restored = pickle.loads(pickle.dumps(explanation))
    assert (str(restored), restored.to_dict()) == expected
