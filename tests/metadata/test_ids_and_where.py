import datetime
import gc
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hard_data import assert_same

from knn_native import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, RadiusNeighborsRegressor, load
from knn_native._metadata import ids as ids_module

X, Y = np.arange(40.0)[:, None], np.arange(40.0)
ATTRIBUTES = {"zone": ["north", "south"] * 20, "sold": pd.date_range("2024-01-01", periods=40), "area": Y / 10}


def fit_model(estimator_class=KNeighborsRegressor):
    return estimator_class(2).fit(X, Y, ids=[f"h{index}" for index in range(40)], attributes=ATTRIBUTES)


def find_matching_rows(model, where):
    indices = model.kneighbors([[-1]], model.n_samples_fit_, False, where=where)[0]
    return indices[indices >= 0].tolist()


ZONES_WITH_NULL = pa.chunked_array([["north"] * 39 + [None]]).dictionary_encode()
ROW_ATTRIBUTES = {"zone": ["north"], "sold": ["2024-03-01"], "area": [1]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.remove(["h1", "h99"]), "no row with the id 'h99'"),
        (lambda model: model.remove(["h1", "h1"]), "'h1' is given 2 times"),
        (lambda model: model.remove([1]), "ids are text"),
        (lambda model: model.remove(model.ids_), "every row"),
        (lambda model: model.remove([False, True]), "not booleans"),
        (lambda model: model.remove(True), "not booleans"),
        (lambda model: model.remove(pl.Series([True, False])), "not booleans"),
        (lambda model: model.fit(X, Y, ids=range(-1, 39)), "-1 cannot be an id"),
        (lambda model: model.fit(X, Y, groups=ZONES_WITH_NULL), "groups at row 39: the value is missing"),
        (lambda model: KNeighborsClassifier().fit(X, ZONES_WITH_NULL), "y at row 39"),
        (
            lambda model: model.fit(pa.table({"x": pa.chunked_array([[*Y[1:], None]]).dictionary_encode()}), Y),
            "X at row 39",
        ),
        (lambda model: model.predict(X, where={"sold": (None, "2024-01-02T00:00+01:00")}), "has a time zone, and"),
        (lambda model: model.predict(X, where={"sold": "2024"}), "must be dates"),
        (lambda model: model.predict(X, where=pd.Series(Y < 5, index=model.ids_[::-1])), "in another order"),
        (lambda model: model.fit(X, Y, ids=[0, *range(39)]), "0 is given 2 times"),
        (lambda model: model.fit(X, Y, ids=Y), "integers or text"),
        (lambda model: model.fit(X, Y, ids=[1, "a"] * 20), "all numbers, all dates or all text"),
        (lambda model: model.fit(X, Y, ids=range(3)), "40 rows and ids has 3"),
        (lambda model: model.fit(X, Y, groups=["a"] * 39 + [None]), "groups at row 39: the value is missing"),
        (lambda model: model.fit(X, Y, times=["soon"] * 40), "times, if they are not numbers, must be dates"),
        (lambda model: model.fit(X, Y, attributes=X), "dict of columns or a data frame"),
        (lambda model: model.partial_fit([[1]], [1], attributes=ROW_ATTRIBUTES), "new rows need ids"),
        (lambda model: model.partial_fit([[1]], [1], ids=["h1"]), r"attributes has \[\]"),
        (
            lambda model: model.partial_fit([[1]], [1], ids=["h1"], attributes=ROW_ATTRIBUTES, groups=[1]),
            "groups must be given",
        ),
        (lambda model: model.partial_fit([[1]], [np.nan], ids=["h1"], attributes=ROW_ATTRIBUTES), "y at row 0"),
        (
            lambda model: model.partial_fit([[1]], [1], ids=["h1"], attributes=ROW_ATTRIBUTES | {"zone": [3]}),
            "'zone' has integers",
        ),
        (lambda model: model.predict(X, where=np.ones(39, bool)), "39 values, and the model holds 40 rows"),
        (lambda model: model.predict(X, where=np.arange(40)), "True or False"),
        (lambda model: model.predict(X, where=pd.Series([True] * 39 + [None], dtype="boolean")), "where at row 39"),
        (lambda model: model.predict(X, where={"town": 1}), "unknown attribute 'town'"),
        (lambda model: model.predict(X, where={"zone": np.array(["north", "south"])}), "2 values, and X has 40 rows"),
        (lambda model: model.predict(X, where={"area": (1, 2, 3)}), r"\(start, stop\)"),
        (lambda model: model.predict(X, where={"sold": (5, None)}), "has integers, and the model's rows have dates"),
    ],
)
def test_invalid_call_reports_cause_and_leaves_model_unchanged(call, message):
    model = fit_model()
    original_pickle = pickle.dumps(model)
    with pytest.raises((TypeError, ValueError), match=message):
        call(model)
    assert pickle.dumps(model) == original_pickle


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({}, range(40)),
        ({"zone": "west"}, []),
        ({"zone": np.str_("south"), "area": (None, 0.5)}, [1, 3]),
        ({"area": (0.2, 0.4)}, [2, 3]),
        ({"area": 1}, [10]),
        ({"area": (-np.inf, 0.1)}, [0]),
        ({"area": (3, 1)}, []),
        ({"sold": "2024-01-03"}, [2]),
        ({"sold": (datetime.date(2024, 2, 8), datetime.date.max)}, [38, 39]),
        ({"sold": (None, "20240103")}, [0, 1]),
        ({"sold": (np.datetime64("2024-01"), np.datetime64("2024-01-02T00:00:01"))}, [0, 1]),
    ],
)
@pytest.mark.parametrize(
    "make_table", [dict, pd.DataFrame, lambda columns: pl.from_pandas(pd.DataFrame(columns)), pa.table]
)
def test_where_conditions_select_expected_rows(where, expected, make_table):
    assert find_matching_rows(NearestNeighbors().fit(X, attributes=make_table(ATTRIBUTES)), where) == list(expected)


def test_numeric_conditions_compare_exactly_across_dtypes():
    large_integers = 2**62 + np.arange(40)
    model = NearestNeighbors().fit(
        X, attributes={"count": np.arange(40) - 2, "big": large_integers, "single": np.float32(Y / 10)}
    )
    assert find_matching_rows(model, {"count": (-1.5, 1.0)}) == [1, 2]
    assert find_matching_rows(model, {"count": 1.5}) == find_matching_rows(model, {"count": (1e30, None)}) == []
    assert find_matching_rows(model, {"big": 2**62 + 1}) == find_matching_rows(model, {"single": 0.1}) == [1]
    model.partial_fit([[40]], attributes={"count": [-0.5], "big": [0], "single": [0]})
    assert find_matching_rows(model, {"count": (-1, -0.0)}) == [1, 40]


def test_generated_ids_are_not_reused_after_save(tmp_path):
    model = KNeighborsRegressor(1).fit(X[:3], Y[:3]).remove([0, 2])
    model.save(tmp_path / "model")
    model = load(tmp_path / "model").partial_fit([[7]], [7]).partial_fit([[8], [9]], [8, 9], ids=[1, 50])
    assert model.partial_fit([[5]], [5]).ids_.tolist() == [3, 1, 50, 51]
    assert_same([model.kneighbors([[8]])[1], model.kneighbors([[8]], return_ids=True)[1]], [[[1]], [[1]]])


def test_string_ids_with_hash_collisions_are_distinguished(monkeypatch):
    monkeypatch.setattr(ids_module, "hash", len, raising=False)
    model = NearestNeighbors().fit(np.zeros((300, 1)), ids=[f"{index:03}" for index in range(300)])
    assert set(model.remove(["007", "299"]).remove("100").ids_) == {f"{index:03}" for index in range(299)} - {
        "007",
        "100",
    }


def test_query_methods_accept_where():
    model = fit_model()
    where = {"zone": "south"}
    assert model.predict_one([10], where=where) == model.explain([10.2], where=where).prediction == 10
    assert model.score([[10], [20]], [10, 20], where=where) == 1
    assert model.kneighbors_graph([[10]], where=where).indices.tolist() == [9, 11]
    lower, upper = model.predict_interval([[0]], where={"area": (3, None)})
    assert lower <= 30.5 <= upper
    assert model.predict(None, where=where)[:2].tolist() == [2, 4]
    assert fit_model(KNeighborsClassifier).predict_proba([[10]], where=where)[0].nonzero()[0].tolist() == [9, 11]
    assert fit_model(RadiusNeighborsRegressor).predict([[0]], where=where).tolist() == [1]
    radius_model = NearestNeighbors(radius=2).fit(X, ids=np.arange(40) * 10, attributes=ATTRIBUTES).remove(0)
    assert radius_model.radius_neighbors([[0]], where=where, return_ids=True)[1][0].tolist() == [10]
    assert radius_model.radius_neighbors_graph([[0]], where=where).indices.tolist() == [0]


def test_filtered_mean_is_clamped_to_selected_target_range():
    y = np.r_[[0.1] * 3, 0, 9]
    model = KNeighborsRegressor(3).fit(X[:5], y)
    assert model.predict([[0]]) > 0.1
    assert model.predict([[0]], where=y < 1) == model.remove(4).predict([[0]]) == 0.1


def test_explanation_row_labels_are_explicit_ids():
    assert fit_model().remove("h0").explain([0]).row_labels == ["h1", "h2"]
    assert " id " in repr(fit_model().explain([0]))


def test_explanation_row_labels_default_to_frame_index():
    for frame in pd.DataFrame(X), pd.DataFrame(X, index=Y.astype(int) + 100):
        for removed_ids in [0], list(range(20)):
            explanation = KNeighborsRegressor(1).fit(frame, Y).remove(removed_ids).explain([30])
            assert (explanation.row_labels, explanation.indices[0]) == ([frame.index[30]], 30 - len(removed_ids))


def test_removing_last_row_drops_class_unless_declared():
    model = KNeighborsClassifier(1).partial_fit(X[:20], ["a", "b", "c", *"d" * 17], classes=["b", "z"])
    assert model.remove([0, 1]).classes_.tolist() == ["b", "c", "d", "z"]


@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}], ids=str)
def test_removed_rows_are_absent_from_files_and_pickles(options, tmp_path):
    secret = 1234.56789
    model = KNeighborsClassifier(**options).fit(
        np.r_[X, [[secret]]],
        ["public label"] * 40 + ["secret label"],
        ids=[*map(str, range(40)), "secret id"],
        attributes={"name": ["x"] * 40 + ["secret name"], "age": np.r_[Y, secret]},
        groups=["x"] * 40 + ["secret group"],
    )
    for is_present in True, False:
        model.save(tmp_path / "model")
        for content in (tmp_path / "model").read_bytes(), pickle.dumps(model):
            byte_patterns = b"secret", "secret".encode("utf-32-le"), np.float64(secret).tobytes()
            assert [pattern in content for pattern in byte_patterns] == [is_present] * 3
        model = model.remove("secret id") if is_present else model


@pytest.mark.slow
def test_sliding_window_memory_is_bounded():
    rows = np.random.default_rng(0).normal(size=(100_000, 8))
    tracemalloc.start()
    model = KNeighborsRegressor().fit(rows[:5000], rows[:5000, 0])
    initial_bytes = tracemalloc.get_traced_memory()[0]
    max_bytes = initial_bytes
    for start in range(5000, 100_000, 250):
        batch = rows[start : start + 250]
        model.partial_fit(batch, batch[:, 0])
        model.remove(range(start - 5000, start - 4750))
        max_bytes = max(max_bytes, tracemalloc.get_traced_memory()[0])
        if start % 10_000 == 0:
            gc.collect()  # empties the interpreter's free lists, which hold up to 2,000 tuples of each length
    tracemalloc.stop()
    assert max_bytes < 2 * initial_bytes


def test_scaling_refit_uses_only_active_rows():
    model = KNeighborsRegressor(1, scale="minmax").fit(X[:20], Y[:20]).remove(19)
    model.partial_fit(X[18:] / 4, Y[18:], ids=range(18, 40))
    rows = np.r_[X[:18], X[18:] / 4]
    assert_same(model.kneighbors(X), KNeighborsRegressor(1, scale="minmax").fit(rows, Y).kneighbors(X))


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.from_pandas, pa.table, lambda frame: frame.to_dict("list")])
def test_timezone_aware_attribute_requires_aware_values(make_table):
    sold = pd.date_range("2024-01-01", periods=40, tz="America/New_York")
    model = pickle.loads(pickle.dumps(NearestNeighbors().fit(X, attributes=make_table(pd.DataFrame({"sold": sold})))))
    for date in sold[1], "2024-01-02T05:00Z", sold[1:2], [sold[1].tz_convert("Asia/Tokyo")]:
        assert find_matching_rows(model, {"sold": date}) == [1]
    for date in "2024-01-02", datetime.date(2024, 1, 2), (None, np.datetime64("2024-01-02")):
        with pytest.raises(ValueError, match="has no time zone"):
            find_matching_rows(model, {"sold": date})
    with pytest.raises(ValueError, match="has no time zone"):
        model.partial_fit([[1]], attributes={"sold": ["2024-03-01"]})


GRADES = ["low", "mid", "high", "top"]
ORDERED = pd.Categorical(GRADES * 10, GRADES, ordered=True)


@pytest.mark.parametrize("grade", [ORDERED, pa.array(ORDERED), pl.Series(GRADES * 10, dtype=pl.Enum(GRADES))])
def test_ordered_categories_reject_range_conditions(grade):
    model = pickle.loads(pickle.dumps(NearestNeighbors().fit(X, attributes={"grade": grade})))
    assert find_matching_rows(model, {"grade": "high"}) == list(range(2, 40, 4))
    with pytest.raises(ValueError, match="ordered categories"):
        find_matching_rows(model, {"grade": ("mid", None)})


def test_float32_attribute_matches_same_rows_after_append():
    model = NearestNeighbors().fit(X, attributes={"area": np.float32(Y / 10)})
    model.partial_fit([[40]], attributes={"area": [0.1]})
    for area in 0.1, [0.1], np.float32(0.1), float(np.float32(0.1)):
        assert find_matching_rows(model, {"area": area}) == [1, 40]
    assert find_matching_rows(model, {"area": (-1e300, 0.1)}) == [0]


def test_ids_are_generated_only_when_fitted_without_ids():
    with pytest.raises(ValueError, match="new rows need ids"):
        NearestNeighbors().fit(X, ids=range(40)).partial_fit([[40]])
    model = pickle.loads(pickle.dumps(NearestNeighbors().fit(X).partial_fit([[3]], ids=[3])))
    assert model.partial_fit([[40]]).remove(dict.fromkeys(range(39)).keys()).ids_.tolist() == [39, 40]


@pytest.mark.filterwarnings("error")
def test_empty_queries_accept_empty_conditions():
    assert fit_model().predict(X[:0], where={"sold": [], "zone": []}).shape == (0,)
