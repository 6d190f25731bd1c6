import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hard_data import assert_same, make_dataset
from sklearn import preprocessing

from knn_native import KNeighborsRegressor, NearestNeighbors, reference

SCALERS = {
    "standard": preprocessing.StandardScaler,
    "minmax": preprocessing.MinMaxScaler,
    "robust": preprocessing.RobustScaler,
}


@pytest.mark.parametrize("scale", SCALERS)
def test_scaling_matches_sklearn(scale):
    X, queries = make_dataset("timestamps", 300, 20, 4)
    scaler = SCALERS[scale]().fit(X)
    expected = NearestNeighbors().fit(scaler.transform(X)).kneighbors(scaler.transform(queries))
    np.testing.assert_allclose(NearestNeighbors(scale=scale).fit(X).kneighbors(queries), expected, rtol=1e-9)


@pytest.mark.parametrize("case", ["gaussian", "float32 offset by 1e6"])
def test_scaled_weighted_search_matches_float64_reference(isa, case):
    X, queries = make_dataset(case, 200, 9, 4)
    float64_rows = X.astype(float)
    weights = np.array([0.3, 0, 2, 1])
    transformed = [(rows - float64_rows.mean(axis=0)) / float64_rows.std(axis=0) * weights for rows in (X, queries)]
    model = NearestNeighbors(scale="standard", feature_weights=weights).fit(X)
    assert_same(model.kneighbors(queries), reference.kneighbors(*transformed, 5))


@pytest.mark.parametrize("scale", SCALERS)
@pytest.mark.parametrize("scale_factor", [1, 2.0**-600, 2.0**600])
def test_scaling_ignores_constant_columns_and_units(scale, scale_factor):
    X, queries = make_dataset("gaussian", 100, 9, 2)
    padded_rows = np.c_[X * scale_factor, np.full(100, 0.1)]
    padded_queries = np.c_[queries * scale_factor, np.arange(9) * 1e6]
    expected = NearestNeighbors(scale=scale).fit(X).kneighbors(queries)
    assert_same(NearestNeighbors(scale=scale).fit(padded_rows).kneighbors(padded_queries), expected)


def test_robust_scaling_falls_back_to_standard_deviation():
    X = np.array([[0.0]] * 9 + [[10.0]])
    assert NearestNeighbors(10, scale="robust").fit(X).kneighbors([[0]])[0][0, -1] == 10 / 3


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_feature_names_are_stored_and_validated(make_frame):
    columns = {"a": [0, 1, 5], "b": [0.5, 9.0, 1.0], "c": [True, False, True]}
    model = KNeighborsRegressor(1, feature_weights={"b": 0}).fit(make_frame(columns), make_frame({"y": [1, 2, 3]})["y"])
    assert (model.feature_names_in_.tolist(), model.feature_weights_.tolist()) == (["a", "b", "c"], [1, 0, 1])
    assert model.predict(make_frame(columns)).tolist() == [1, 2, 3]
    assert model.predict([[1, 0, 0]]).tolist() == [2]
    for names, message in ("bac", "same order"), ("ab", "missing:\n- c"), ("abcd", "unseen at fit time:\n- d"):
        with pytest.raises(ValueError, match=message):
            model.predict(make_frame({name: [1] for name in names}))


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1], "shape"), ([1, -1], "negative"), ([0, 0], "sums to zero"), ({"z": 1}, "'z'"), ([1, np.nan], "missing")],
)
def test_invalid_feature_weights_raise(weights, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(feature_weights=weights).fit([[0, 1], [1, 0]])


def test_list_of_series_is_validated_by_feature_name():
    model = KNeighborsRegressor(1).fit(pd.DataFrame({"a": [0, 1], "b": [1, 0]}), [10, 20])
    ordered_row = pd.Series({"a": 0, "b": 1})
    swapped_row = pd.Series({"b": 1, "a": 0})
    assert model.predict([ordered_row]) == 10
    for rows, message in ([swapped_row], "same order"), ([ordered_row, swapped_row], "labelled differently"):
        with pytest.raises(ValueError, match=message):
            model.predict(rows)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_datetime_column_raises_type_error(make_frame):
    with pytest.raises(TypeError, match="'day'"):
        NearestNeighbors().fit(make_frame({"day": np.array(["2020-01-01"], "datetime64[ms]"), "size": [1.0]}))


def test_named_tuple_is_read_by_field_name():
    frame = pd.DataFrame({"a": [0, 1], "b": [1, 0]})
    model = KNeighborsRegressor(1).fit(frame, [10, 20])
    assert [model.predict_one(row) for row in frame[["b", "a"]].itertuples(index=False)] == [10, 20]


def test_dict_passed_as_table_raises_type_error():
    with pytest.raises(TypeError, match="X is a dict, and this method takes a table"):
        KNeighborsRegressor(1).fit(np.arange(30)[:, None], np.arange(30)).predict_interval({"a": 1})
