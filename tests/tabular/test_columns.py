"""How the tabular models match values, times and names, and which columns they use."""

import csv
import datetime
import decimal
import io
import os
import pickle
import signal
import threading
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from knn_native import TabularClassifier, TabularRegressor, load
from knn_native._columns import categories
from knn_native._io import archive

LARGE_KEYS = [1234567890123456789, 1234567890123456790]
X_VALUES = np.random.default_rng(0).normal(size=200)
SPARSE_INTEGERS = 10_000 + 4001 * np.random.default_rng(0).permutation(200)


def fit_nearest(table, y, **options):
    return TabularRegressor(1, **options).fit(table, y)


def record_warnings(call):
    with warnings.catch_warnings(record=True, action="always") as recorded_warnings:
        call()
    return recorded_warnings


def test_missing_value_does_not_change_other_intervals():
    model = fit_nearest({"band": pd.cut([10, 50, 80], [0, 30, 60, 90])}, [1, 2, 3])
    assert model.predict({"band": pd.cut([10, 80, np.nan], [0, 30, 60, 90])})[:2].tolist() == [1, 3]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("trained", "queried"),
    [
        (["02134", "07030"], [2134, 7030]),
        (pd.Categorical([2134, 7030]), ["02134", "7030.0"]),
        (pd.Categorical(np.float32([0.1, 1 / 3])), [0.1, 1 / 3]),
        (pd.Categorical([0.1, 1 / 3]), np.float32([0.1, 1 / 3])),
        (pd.Categorical([1e-6, 1e-5]), ["0.000001", "0.00001"]),
        (pd.Categorical(["1.5", str(2**60 + 1)]), [1.5, 2**60 + 1]),
        (pd.Categorical([False, True]), [0, 1]),
        (pd.Categorical([0, 1]), [False, True]),
        (pd.Categorical(LARGE_KEYS), list(map(decimal.Decimal, LARGE_KEYS))),
        (LARGE_KEYS, pl.Series([*LARGE_KEYS, None])),
        (LARGE_KEYS, pd.array([*LARGE_KEYS, None])),
        (pd.cut([1, 5], [0, 3, 6]), pd.cut([1, 5], [0.0, 3.0, 6.0])),
    ],
)
def test_equal_value_of_another_type_matches_category(trained, queried):
    assert fit_nearest({"key": trained}, [10, 20]).predict({"key": queried})[:2].tolist() == [10, 20]


def test_different_decimals_do_not_match_through_float32():
    model = fit_nearest({"key": pd.Categorical(["12345.6788", "1"])}, [10, 20])
    with pytest.warns(UserWarning, match="not seen"):
        model.predict({"key": ["12345.6789"]})


@pytest.mark.parametrize(
    "method", ["predict", "predict_interval", "predict_proba", "kneighbors", "kneighbors_graph", "encode", "score"]
)
def test_query_method_warns_once_of_unseen_values(method):
    model_class = TabularClassifier if method == "predict_proba" else TabularRegressor
    model = model_class(3).fit({"fuel": ["oil", "gas"] * 20}, [1, 2] * 20)
    queries = {"fuel": ["coal", "gas", "coal", "wind"]}
    arguments = [queries, [1, 2, 1, 2]] if method == "score" else [queries]
    (warning,) = record_warnings(lambda: getattr(model, method)(*arguments))
    assert "fuel='coal' and 1 other value were not seen in training (3 rows)" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize("is_zoned", [False, True])
def test_naive_and_zoned_features_are_not_compared(is_zoned, tmp_path):
    naive = pd.date_range("2024-03-01", periods=3)
    zoned = naive.tz_localize("Asia/Tokyo")
    trained = zoned if is_zoned else naive
    queried = naive if is_zoned else zoned
    fit_nearest({"read_at": trained}, [1, 2, 3]).save(tmp_path / "model")
    model = load(tmp_path / "model")
    for call in (
        lambda: model.predict({"read_at": queried}),
        lambda: model.predict_one({"read_at": queried[0]}),
        lambda: model.predict_one({"read_at": queried[0].isoformat()}),
        lambda: model.partial_fit({"read_at": queried}, [1, 2, 3]),
    ):
        with pytest.raises(ValueError, match=r"read_at=.* time zone"):
            call()


@pytest.mark.parametrize("convert", [pl.Series, pl.Series.to_list, pl.Series.to_arrow, pl.Series.to_pandas])
def test_repeated_daylight_saving_hour_stays_distinct(convert):
    instants = pl.Series([datetime.datetime(2024, 11, 3, hour, 30, tzinfo=datetime.UTC) for hour in (5, 6)])
    table = {"time": convert(instants.dt.convert_time_zone("America/New_York"))}
    assert fit_nearest(table, [0, 100]).predict(table).tolist() == [0, 100]


@pytest.mark.parametrize("is_duration", [False, True])
def test_number_and_duration_are_not_compared(is_duration):
    seconds = [60, 600]
    durations = pd.to_timedelta(seconds, "s")
    trained = durations if is_duration else seconds
    queried = seconds if is_duration else durations
    with pytest.raises(ValueError, match="trip must be a"):
        fit_nearest({"trip": trained}, [1, 2]).predict({"trip": queried})


def test_query_text_is_read_in_training_format():
    model = fit_nearest({"sold": ["31/01/2024", "01/02/2024", "02/01/2024"]}, [1, 2, 3])
    assert model.predict_one({"sold": "01/02/2024"}) == 2


@pytest.mark.parametrize(
    ("trained", "queried"),
    [(["31/01/2024", "01/02/2024"], ["01/02/2024", "01/31/2024"]), (["1,234.5", "2"], ["1,234", "1,5"])],
)
def test_batch_that_contradicts_training_format_is_rejected(trained, queried):
    with pytest.raises(ValueError, match=r"row 0: value=.* could be"):
        fit_nearest({"value": trained}, [1, 2]).predict({"value": queried})


def test_plain_number_above_one_is_rejected_for_percentages():
    with pytest.raises(ValueError, match="percentage or a fraction"):
        fit_nearest({"rate": ["12%", "40%"]}, [1, 2]).predict_one({"rate": 12})


def test_digits_as_text_are_numbers():
    model = fit_nearest([{"rooms": str(rooms)} for rooms in (1, 2, 9) * 5], ["10", "20", "90"] * 5)
    assert model.predict_one({"rooms": "8"}) == 90


def test_column_is_not_substituted_by_case():
    model = fit_nearest({"t": [1.5, 2.5], "T": [250.5, 350.5]}, [1, 2])
    for call in lambda: model.predict({"t": [1.5]}), lambda: model.predict_one({"t": 1.5}):
        with pytest.raises(ValueError, match="no value for T"):
            call()


def test_keys_are_matched_per_record():
    model = fit_nearest([{"area": 50.5}, {"Area ": 190.5}], [1, 2])
    assert model.predict([{"area": 50}, {"AREA": 190}]).tolist() == [1, 2]


def test_misspelled_key_in_one_record_is_rejected():
    with pytest.raises(ValueError, match="no value for 'area', and has the unknown key 'aera'"):
        fit_nearest({"area": [50.5, 190.5]}, [1, 2]).predict([{"area": 50}, {"aera": 190}])


@pytest.mark.parametrize("query", [{"b": [1]}, {"a\x1b[2J": ["x"]}, [[1, 2]]])
def test_error_escapes_control_characters(query):
    with pytest.raises(ValueError, match=r"a\\x1b\[2J"), warnings.catch_warnings(action="ignore"):
        fit_nearest({"a\x1b[2J": [1.5, 2.5]}, [1, 2]).predict(query)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("line", np.arange(200) + 1001, "row counter"),
        ("line", np.random.default_rng(0).permutation(260)[:200], "row counter"),
        ("row", np.arange(200.0), "row counter"),
        ("invoice_no", np.arange(200) * 17, "row counter"),
        ("line", np.random.default_rng(0).permutation(100)[:75], "row counter"),
        ("invoice_no", SPARSE_INTEGERS, "row counter"),
        ("batch_number", np.sort(SPARSE_INTEGERS), "row counter"),
        ("userId", np.arange(200) ** 2, "id"),
        ("name", [f"person {index}" for index in range(200)], "free text"),
    ],
)
def test_dropped_column_is_named_in_warning(name, values, reason):
    with pytest.warns(UserWarning, match=f"{name!r} is not used as a feature"):
        model = fit_nearest({name: values, "x": X_VALUES[: len(values)]}, X_VALUES[: len(values)])
    assert model.dropped_columns_ == {name: reason}


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("built", np.arange(200) + 1820, {}),
        ("week", np.arange(200), {}),
        ("dose", np.arange(200.0), {}),
        ("line", np.arange(200), {"times": "line"}),
    ],
)
def test_time_or_float_sequence_is_not_dropped(name, values, options):
    assert TabularRegressor(1).fit({name: values, "x": X_VALUES}, X_VALUES, **options).dropped_columns_ == {}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("AMOUNT_PAID", SPARSE_INTEGERS),
        ("reynolds_number", SPARSE_INTEGERS),
        ("price_index", SPARSE_INTEGERS),
        ("distance", np.append(np.arange(18, 68), 76)),
    ],
)
def test_distinct_integer_measurement_is_not_dropped(name, values):
    assert fit_nearest({name: values, "x": X_VALUES[: len(values)]}, values).dropped_columns_ == {}


def read_query(model, value):
    return model.explain({"c": value}).query[0]


@pytest.mark.parametrize(
    ("values", "query", "expected"),
    [
        (["Na", "K", "Cl"], "Na", "Na"),
        (["Nan", "Ely", "Rye"], "Nan", "Nan"),
        (["Na", "K", "NA"], "NA", None),
        (["NA", "Ely", "Rye"], "NA", None),
        (["NA", "Ely", None], "NA", "NA"),
        (["NA", "Ely", ""], "NA", "NA"),
    ],
)
def test_only_conventional_spellings_are_missing_categories(values, query, expected):
    assert read_query(fit_nearest({"c": values}, [1, 2, 3]), query) == expected


@pytest.mark.parametrize(("values", "expected"), [(["EU", "AS"], "NA"), (["Ely", "Rye"], None)])
def test_appended_na_is_category_only_among_codes(values, expected):
    model = fit_nearest({"c": values}, [1, 2]).partial_fit({"c": ["NA"] * 5}, [3] * 5)
    assert read_query(model, "NA") == expected


def test_categorical_timestamps_keep_time_zone():
    naive = pd.date_range("2024-03-01", periods=3)
    zoned = naive.tz_localize("Asia/Tokyo")
    query = {"c": pd.Categorical(zoned)}
    assert fit_nearest({"c": zoned}, [1, 2, 3]).predict(query).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="has a time zone"):
        fit_nearest({"c": naive}, [1, 2, 3]).predict(query)


def test_two_field_duration_query_is_batch_independent():
    model = fit_nearest({"c": ["0:30:00", "26:00:00"]}, [1, 2])
    assert model.predict({"c": ["25:30", "0:30:00"]})[0] == model.predict_one({"c": "25:30"}) == 2


def test_spellings_with_heavy_tailed_targets_are_not_merged():
    y = np.random.default_rng(0).lognormal(0, 2.5, 100) * np.tile([1e-3, 1e6], 50)
    assert read_query(fit_nearest({"c": ["mW", "MW"] * 50}, y), "mW") == "mW"


def test_float32_marker_is_missing_in_mixed_batch():
    model = fit_nearest({"c": [1.5, 2.5, 50.5, None]}, [1, 2, 3, 4], missing_values=[99.9])
    assert model.encode({"c": [np.float32(99.9), 1.0]})[0].tolist() == model.encode({"c": [None]})[0].tolist()


@pytest.mark.parametrize("convert", [list, lambda values: pd.Series(values, dtype=object)])
def test_boolean_category_is_not_narrowed_to_integer(convert):
    model = fit_nearest({"c": pd.Categorical(["1", "True", "2"])}, [1, 2, 3])
    assert model.predict({"c": convert([True, 2])}).tolist() == [2, 3]


def test_numeric_marker_matches_category_by_value():
    model = fit_nearest({"c": pd.Categorical([1, 2, -1])}, [1, 2, 3], missing_values=[-1])
    assert read_query(model, "-1.0") is None
    assert model.predict({"c": ["-1.0"]}).tolist() == [3]


@pytest.mark.parametrize(
    ("values", "invalid_value"),
    [
        ([str(number) for number in range(40)], "136A"),
        ([f"0.{number}" for number in range(11, 50)], "T"),
        ([f"12:{minute}" for minute in range(10, 50)], "9.12"),
        ([str(number) for number in range(18)], "unknown"),
    ],
)
def test_repeating_column_with_unparsed_value_is_categorical_with_warning(values, invalid_value):
    values = [*values, *values, invalid_value]
    with pytest.warns(UserWarning, match=f"read as categories, because {invalid_value!r}.*missing_values"):
        model = fit_nearest({"c": values}, np.arange(len(values)))
    assert read_query(model, invalid_value) == invalid_value


@pytest.mark.parametrize("convert", [int, str])
def test_nanosecond_timestamps_are_numbers(convert):
    timestamps = [1_700_000_000_000_000_001 + 10**12 * index for index in range(5)]
    model = fit_nearest({"c": list(map(convert, timestamps))}, [1, 2, 3, 4, 5])
    assert read_query(model, timestamps[3] + 10**9) == float(timestamps[3] + 10**9)


def test_chunked_dictionary_with_null_entry_is_read():
    chunks = [pa.array(texts).dictionary_encode(null_encoding="encode") for texts in (["a", None], ["b"])]
    model = fit_nearest({"c": pa.chunked_array(chunks)}, [1, 2, 3])
    assert model.predict({"c": ["a", None, "b"]}).tolist() == [1, 2, 3]


def test_arrow_interval_without_months_is_duration():
    intervals = pa.array([pa.MonthDayNano([0, 1, 0]), pa.MonthDayNano([0, 5, 10**9])])
    assert fit_nearest({"c": intervals}, [1, 2]).predict_one({"c": datetime.timedelta(days=4)}) == 2


def test_iterator_of_dicts_is_read():
    model = fit_nearest(csv.DictReader(io.StringIO("c\n1.5\n9.5\n")), [1, 2])
    assert model.predict(iter([{"c": 9}, {"c": 2}])).tolist() == [2, 1]


def test_repeating_id_is_categorical():
    model = fit_nearest({"store_id": [7, 8, 9] * 10}, [1, 2, 3] * 10)
    assert model.encode({"store_id": [8]}).tolist() == [[0, 1, 0]]


def test_dropped_columns_persist_after_load(tmp_path):
    table = {"listing": range(200), "x": X_VALUES, "same": [1] * 200, "blank": [None] * 200}
    TabularRegressor().fit(table, X_VALUES, ids="listing").save(tmp_path / "model")
    assert load(tmp_path / "model").dropped_columns_ == {"listing": "ids", "same": "constant", "blank": "empty"}


@pytest.mark.parametrize("model_class", [TabularRegressor, TabularClassifier])
def test_spellings_merge_unless_targets_differ(model_class):
    model = model_class(1).fit({"unit": ["mW", "mw", "MW", "Male", "male"] * 10}, [1, 1, 9, 5, 5] * 10)
    model = pickle.loads(pickle.dumps(model))
    assert model.predict({"unit": ["mW", "mw", "MW", "MALE"]}).tolist() == [1, 1, 9, 5]
    assert model.estimator_.n_features_in_ == 3


def test_appended_spelling_is_not_merged_if_targets_differ():
    model = fit_nearest({"unit": ["mW", "kW"] * 5}, [1, 5] * 5).partial_fit({"unit": ["MW"] * 10}, [9] * 10)
    assert model.predict({"unit": ["mW", "MW"]}).tolist() == [1, 9]


def test_declared_markers_are_missing_after_loading(tmp_path):
    table = {"price": ["1.5", "On request", "2.5"], "level": np.float32([1, 9999.9, 2]), "town": ["Ely", "n.k.", "Rye"]}
    fit_nearest(table, [1, 2, 3], missing_values=["on request", 9999.9, "n.k."]).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert model.explain({"price": "ON REQUEST", "level": 9999.9, "town": "n.k."}).query == [None] * 3
    assert model.explain(dict.fromkeys(table)).rows == [[None] * 3]


def test_sentinel_is_missing_with_warning():
    with pytest.warns(UserWarning, match="'x' has many cells of -200"):
        model = fit_nearest({"x": np.where(np.arange(200) % 9, X_VALUES, -200)}, X_VALUES)
    assert model.explain({"x": -200}).query == [None]


def test_empty_missing_values_keeps_sentinel_as_data():
    model = fit_nearest({"x": np.where(np.arange(200) % 9, X_VALUES, -200)}, X_VALUES, missing_values=[])
    assert model.explain({"x": -200}).query == [-200]


def test_sentinel_target_is_rejected():
    with pytest.raises(ValueError, match="y has the value -200"):
        fit_nearest({"x": X_VALUES}, np.where(np.arange(200) % 9, X_VALUES, -200))


def test_appended_marker_target_is_rejected():
    with pytest.raises(ValueError, match="y has the value -200"):
        fit_nearest({"x": X_VALUES}, X_VALUES, missing_values=[-200]).partial_fit({"x": [1]}, [-200])


def test_array_query_on_named_model_warns():
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        fit_nearest({"x": [1.5, 2.5]}, [1, 2]).predict(np.array([[1.5]]))


def test_setting_classes_renames_predictions():
    model = TabularClassifier(1).fit({"x": [1.5, 2.5]}, [0, 1])
    model.classes_ = np.array(["low", "high"])
    assert model.predict({"x": [1.5, 2.5]}).tolist() == ["low", "high"]


def test_string_view_column_is_read():
    town = pd.Series(pa.array(["Ely", "Rye", None] * 80, pa.string_view()), dtype=pd.ArrowDtype(pa.string_view()))
    assert fit_nearest(town.to_frame("town"), [1, 2, 3] * 80).predict_one({"town": "Rye"}) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore")
def test_fork_while_matching_spellings_does_not_deadlock(monkeypatch):
    models = [fit_nearest({"town": ["Ely", "Rye"]}, [1, 2]) for _ in range(2)]
    entered_event = threading.Event()
    resume_event = threading.Event()
    normalize = categories.normalize_category

    def normalize_blocking(name, *options):
        if name == "Ely" and threading.current_thread() is not threading.main_thread():
            entered_event.set()
            resume_event.wait()
        return normalize(name, *options)

    monkeypatch.setattr(categories, "normalize_category", normalize_blocking)
    thread = threading.Thread(target=models[0].predict_one, args=[{"town": "rye"}])
    thread.start()
    assert entered_event.wait(10)
    if not (pid := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        os._exit(int(models[1].predict_one({"town": "rye"}) != 2))
    resume_event.set()
    thread.join()
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["table", "features", 0, "column"], 2**70),
        (["table", "features", 0, "column"], 2),
        (["table", "schema", "columns", 0, "kind"], "colour"),
        (["table", "schema", "columns", 1, "aliases"], {"rye": 9}),
        (["table", "schema", "given"], ("x",)),
        (["table", "chosen_k"], 0),
        (["table", "constant_columns"], (7,)),
        (["table", "learning", "removed_rows"], 2),
        (["table", "learning", "recent_refits"], 1e300),
        (["table", "learning", "drift"], {}),
        (["table", "estimator_parameters", "n_neighbors"], 0),
        (["cells", 0, 1], 2.0),
        (["cells", 0, 2], 9.0),
        (["next_id"], -1),
        (["metadata", "ids", "keys", 0], 8),
    ],
)
def test_invalid_saved_table_is_rejected_at_load(path, value, tmp_path):
    TabularRegressor(1).fit({"x": [1.5, 2.5], "town": ["Ely", "Rye"]}, [1, 2], ids=[7, 8]).save(tmp_path / "model")
    parent = contents = archive.read(tmp_path / "model")
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    archive.write(tmp_path / "model", contents)
    with pytest.raises(ValueError, match="model"):
        load(tmp_path / "model")
