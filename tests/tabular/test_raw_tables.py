"""Input parsing, updates and serialization of the tabular models."""

import copy
import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hard_data import assert_same, make_house_table
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from knn_native import KNeighborsRegressor, TabularClassifier, TabularRegressor, load

X, y = make_house_table(500)
QUERIES = make_house_table(40, seed=1)[0]
TABLE_CONVERTERS = {
    "Polars": pl.from_pandas,
    "Arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "dict": lambda frame: frame.to_dict("list"),
    "records": lambda frame: frame.to_dict("records"),
    "pandas' nullable types": lambda frame: frame.convert_dtypes(),
    "categories": lambda frame: frame.astype({"town": "category"}),
    "all text": lambda frame: frame.astype(str).where(frame.notna(), ""),
}


@pytest.fixture(scope="module")
def model():
    return TabularRegressor().fit(X, y, ids="listing")


@pytest.mark.parametrize("table_format", TABLE_CONVERTERS)
def test_table_formats_give_identical_predictions(model, table_format):
    expected = model.predict(QUERIES)
    for row_count in 3, 40:
        assert_same(model.predict(TABLE_CONVERTERS[table_format](QUERIES[:row_count])), expected[:row_count])
    assert_same(model.predict(TABLE_CONVERTERS[table_format](X)), model.predict(X))
    if table_format != "all text":  # a string column is not inferred as boolean
        assert_same(
            TabularRegressor().fit(TABLE_CONVERTERS[table_format](X), y, ids="listing").predict(QUERIES), expected
        )


def test_query_column_order_case_and_extra_columns_are_ignored(model):
    queries = QUERIES.iloc[:, ::-1].assign(note=[[1]] * 40).rename(columns=str.upper)
    assert_same(model.predict(queries), model.predict(QUERIES))


def test_predict_one_matches_predict_for_each_row_type(model):
    expected = model.predict(QUERIES)
    for index, named_tuple in enumerate(QUERIES[:10].itertuples()):
        series = QUERIES.iloc[index]
        for row in series, series.to_dict(), series.tolist(), QUERIES[index : index + 1], named_tuple:
            assert model.predict_one(row) == expected[index]


def test_fit_is_independent_of_column_order(model):
    reversed_model = TabularRegressor().fit(X.iloc[:, ::-1], y, ids="listing")
    assert_same(reversed_model.predict(QUERIES), model.predict(QUERIES))


def test_empty_query_table_returns_empty_predictions(model):
    assert model.predict(QUERIES[:0]).shape == (0,)


def test_id_column_is_listed_with_zero_feature_weight(model):
    assert model.feature_names_in_.tolist() == list(X)
    assert dict(zip(X, model.feature_weights_, strict=True))["listing"] == 0


def test_unseen_category_prediction_lies_between_known_categories(model):
    row = QUERIES.iloc[0].to_dict() | {"area": 100}
    with pytest.warns(UserWarning, match="town='Hull' was not seen"):
        prediction = model.predict_one(row | {"town": "Hull"})
    assert model.predict_one(row | {"town": "Ely"}) < prediction < model.predict_one(row | {"town": "Rye"})


def test_category_lookup_ignores_case_and_whitespace(model):
    row = QUERIES.iloc[0].to_dict() | {"area": 100}
    assert model.predict_one(row | {"town": " RYE "}) == model.predict_one(row | {"town": "Rye"})


def test_training_categories_differing_by_case_stay_distinct():
    table = {"unit": ["mW", "MW", "1", "1,000"]}
    assert TabularRegressor(1).fit(table, [1, 2, 3, 4]).predict(table).tolist() == [1, 2, 3, 4]


def test_fixed_k_matches_plain_regressor_on_scaled_one_hot_features():
    numeric_columns = ["area", "km"]
    medians = X[numeric_columns].median()
    mean, deviation = X[numeric_columns].fillna(medians).mean(), X[numeric_columns].fillna(medians).std(ddof=0)

    def encode_manually(frame):
        towns = frame.town.fillna("").to_numpy(str)[:, None] == ["", "Ely", "Hove", "Rye", "York"]
        return np.c_[towns, (frame[numeric_columns].fillna(medians) - mean) / deviation]

    model = TabularRegressor(7).fit(X[["town", *numeric_columns]], y)
    assert model.encode(QUERIES) == pytest.approx(encode_manually(QUERIES), abs=1e-12)
    assert model.predict(QUERIES) == pytest.approx(
        KNeighborsRegressor(7).fit(encode_manually(X), y).predict(encode_manually(QUERIES))
    )
    assert_same(model.estimator_.predict(model.encode(QUERIES)), model.predict(QUERIES))


def test_fixed_k_includes_all_tied_neighbors():
    model = TabularClassifier(1).fit({"c": list("aaab")}, [1, 2, 2, 1])
    assert model.predict_one({"c": "a"}) == 2


@pytest.mark.parametrize("options", [{}, {"log_target": True}, {"n_neighbors": 4, "feature_weights": {"km": 3}}])
def test_updated_model_round_trips_with_ids_and_attributes(options, tmp_path):
    model = TabularRegressor(**options).fit(X[:400], y[:400], ids="listing", attributes=["sold"])
    new_rows = X[400:].assign(town=["Looe"] * 5 + X.town[405:].tolist(), listing=X.listing[350:450].to_numpy())
    model.partial_fit(new_rows, y[400:], ids="listing", attributes=["sold"])
    where = {"sold": (None, "2021-01-01")}
    remaining_rows = pd.concat([X[:350], new_rows]).iloc[200:].set_index("listing")
    model.remove(X.listing[:200]).save(tmp_path / "model")
    expected = model.predict(QUERIES)
    assert X.listing[7].encode() + b'"' not in (tmp_path / "model").read_bytes()
    pickled = pickle.dumps(model)
    assert b"knn_native." not in pickled
    for restored in model, load(tmp_path / "model", expected=TabularRegressor), pickle.loads(pickled):
        assert restored.ids_.tolist() == remaining_rows.index.tolist()
        assert_same(restored.predict(QUERIES), expected)
        assert_same(restored.predict_interval(QUERIES), model.predict_interval(QUERIES))
        explanation = restored.explain(QUERIES.iloc[0], where=where)
        neighbors = pd.DataFrame(explanation.rows, explanation.row_labels, explanation.feature_names)
        assert (remaining_rows.sold[neighbors.index] < "2021-01-01").all()
        assert neighbors.km.tolist() == remaining_rows.km[neighbors.index].tolist()
        assert neighbors.town.fillna("").tolist() == remaining_rows.town[neighbors.index].fillna("").tolist()
        assert explanation.targets == pytest.approx(
            pd.Series(np.r_[y[200:350], y[400:]], remaining_rows.index)[neighbors.index]
        )


def test_partial_fit_refits_encoding_learned_from_first_row():
    model = TabularRegressor().partial_fit(X[:1].assign(area=None), y[:1], ids="listing")
    for start in range(1, 500, 7):
        model.partial_fit(X[start : start + 7], y[start : start + 7], ids="listing")
    assert model.score(*make_house_table(300, seed=1)) > 0.85


def test_partial_fit_learns_new_class_from_previously_constant_column():
    model = TabularClassifier().fit({"a": np.arange(200.0), "b": np.zeros(200)}, ["no"] * 200)
    model.partial_fit({"a": np.arange(50.0), "b": np.ones(50)}, ["yes"] * 50, classes=["maybe"])
    assert model.predict({"a": [9, 9], "b": [0, 1]}).tolist() == ["no", "yes"]
    assert model.classes_.tolist() == ["maybe", "no", "yes"]


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    ("corrupt_table", "message"),
    [
        (lambda frame: frame.drop(columns="km"), "no value for km"),
        (lambda frame: frame.assign(km=["far"] + [1] * 39), "row 0: km must be a number, not 'far'"),
        (lambda frame: frame.assign(km=[1, np.inf] + [1] * 38), "row 1: km must be finite"),
        (lambda frame: frame.assign(sold=20240531), "sold must be a date"),
        (lambda frame: frame.assign(sold="31/13/2024"), "sold must be a date"),
        (lambda frame: frame.assign(km=datetime.datetime(2024, 5, 31)), "km must be a number"),
        (lambda frame: frame.rename(columns={"km": "KM"}).assign(Km=1), "both 'KM' and 'Km'"),
        (lambda frame: frame.iloc[0].to_dict(), "predict_one takes a single row"),
        (lambda frame: frame.to_dict("list") | {"km": [1]}, "1 values in 'km'"),
        (lambda frame: frame.to_numpy()[:, 1:], "has 5 features"),
    ],
)
def test_invalid_table_reports_cause_and_leaves_model_unchanged(model, corrupt_table, message):
    expected = model.predict(QUERIES)
    for call in model.predict, lambda table: model.partial_fit(table, y[:40], ids=list(map(str, range(40)))):
        with pytest.raises((ValueError, TypeError), match=message):
            call(corrupt_table(QUERIES))
    assert_same(model.predict(QUERIES), expected)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"log_target": True}, {"y": y - y[3]}, "needs targets above 0"),
        ({}, {"y": np.c_[y, y]}, "predicts one column"),
        ({}, {"y": y[1:]}, "500 rows and y has 499"),
        ({}, {"groups": "seller"}, "column 'seller', which X does not have"),
        ({}, {"X": X[["listing"]]}, "no column to predict from"),
        ({}, {"X": X[:0], "y": []}, "no rows"),
        ({"feature_weights": {"km": 2}}, {}, "give a number for k"),
    ],
)
def test_invalid_fit_arguments_raise_value_error(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        TabularRegressor(**options).fit(**{"X": X, "y": y} | arguments)


@pytest.mark.filterwarnings("ignore:X's column 'listing' is not used")
def test_cross_validation_runs_without_progress_output(capsys):
    assert cross_val_score(TabularClassifier(), X, np.where(y > 300, "high", "low"), cv=2).min() > 0.8
    assert capsys.readouterr().err == ""


@pytest.mark.filterwarnings("ignore:X's column 'listing' is not used")
def test_verbose_fit_reports_monotonic_progress(capsys):
    fractions = []
    clone(TabularRegressor(verbose=True)).fit(X, y, progress=lambda fraction, _: fractions.append(fraction))
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, 1)
    assert "weighing the features" in capsys.readouterr().err


@pytest.mark.parametrize(
    "make_column",
    [
        lambda codes: pd.Categorical(pd.Timestamp("2020-01-01", tz="Asia/Tokyo") + pd.to_timedelta(codes % 9, "D")),
        lambda codes: pd.Categorical(pd.to_timedelta(codes % 9, "h")),
        lambda codes: pd.Categorical((codes % 9 / 7).astype(np.float32)),
        lambda codes: [f"{code % 9}_1" for code in codes],
        lambda codes: [datetime.time(code // 60, code % 60) for code in codes],
        lambda codes: pd.PeriodIndex.from_ordinals(codes, freq="D"),
        lambda codes: pd.to_timedelta(codes, "ns"),
    ],
)
def test_value_parsing_is_independent_of_batch_size(make_column):
    codes = np.random.default_rng(0).integers(300, size=400)
    table = pd.DataFrame({0: make_column(codes), 1: np.ones(400)})
    target = codes % 9 if table[0].nunique() == 9 else codes
    model = TabularRegressor().fit(table, target)
    assert model.score(table, target) > 0.99
    assert_same(model.predict(table[:3]), model.predict(table)[:3])
    assert model.predict_one(table[:1]) == model.predict_one(table[[1, 0]].iloc[0]) == model.predict(table[[0]])[0]
    assert str(model.explain(table.iloc[0]).query[0]) != "(unseen)"


def test_numeric_column_with_text_value_raises_value_error():
    numbers = [str(index / 7) for index in range(100)]
    with pytest.raises(ValueError, match="a must be a number, not 'unknown'"):
        TabularRegressor().fit({"a": [*numbers[1:], "unknown"]}, y[:100])


def test_partial_fit_reinfers_type_of_initially_missing_column():
    numbers = [str(index / 7) for index in range(100)]
    towns = np.random.default_rng(0).integers(40, size=1000)
    table = pd.DataFrame({"town": [f"t{town}" for town in towns], "x": ["?"] * 40 + numbers[:96] * 10})
    model = TabularRegressor().fit(table[:40], towns[:40]).partial_fit(table[40:], towns[40:])
    assert model.score(table, towns) > 0.99
    with pytest.raises(ValueError, match="x must be a number, not 'unknown'"):
        model.predict_one({"town": "t0", "x": "unknown"})


def test_plain_auto_k_is_clamped_after_remove():
    model = KNeighborsRegressor("auto").fit(X[["km"]], np.random.default_rng(0).normal(size=500))
    assert model.n_neighbors_ > 3
    assert np.isfinite(model.remove(range(3, 500)).predict(X[["km"]])).all()


def test_tabular_auto_k_follows_row_count_through_writes(model):
    small_model = copy.copy(model).remove(X.listing[3:])
    assert small_model.n_neighbors_ <= 2
    assert len(small_model.predict(None)) == 3
    assert small_model.partial_fit(X[3:], y[3:]).n_neighbors_ == model.n_neighbors_ > 2


@pytest.mark.parametrize("options", [{"scale": "minmax"}, {"feature_weights": [2]}])
def test_auto_k_rejects_scale_and_feature_weights(options):
    with pytest.raises(ValueError, match="give a number for k"):
        TabularRegressor(**options).fit({"x": [1, 2, 3]}, [1, 2, 3])
