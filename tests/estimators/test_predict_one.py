import numpy as np
import pandas as pd
import polars as pl
import pytest

from knn_native import KNeighborsClassifier, KNeighborsRegressor

HOUSES = pd.DataFrame({"bedrooms": [3, 2, 4, 3], "age": [10, 5, 15, 2]})
PRICES = [300, 250, 400, 350]


@pytest.mark.parametrize(
    "row",
    [
        [3, 8],
        (3.0, 8.0),
        np.array([3, 0, 8], np.float32)[::2],
        pd.Series([3, 8]),
        pd.Series({"age": 8, "bedrooms": 3}),
        pl.Series([3, 8]),
        {"age": 8, "bedrooms": 3},
    ],
)
def test_predict_one_returns_python_scalar_for_each_row_type(row):
    price = KNeighborsRegressor(2).fit(HOUSES, PRICES).predict_one(row)
    label = KNeighborsClassifier(1).fit(HOUSES, list("abcd")).predict_one(row)
    assert (price, type(price), label, type(label)) == (275, float, "a", str)


def test_multioutput_predict_one_returns_list():
    assert KNeighborsRegressor(2).fit(HOUSES, np.c_[PRICES, PRICES]).predict_one([3, 8]) == [275, 275]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"age": 8}, "missing:\n- bedrooms"),
        ({"age": 8, "bedrooms": 3, "pool": 1}, "unseen at fit time:\n- pool"),
        ({"age": None, "bedrooms": 3}, r"column 1 \('age'\).*missing"),
        ([3, "8"], "column 1"),
        (np.ma.array([3, 8], mask=[0, 1]), "column 1.*masked"),
        ([3], "1 features"),
        ([[3, 8]], "one row"),
    ],
)
def test_invalid_row_raises_value_error(row, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsRegressor(2).fit(HOUSES, PRICES).predict_one(row)


def test_dict_row_requires_feature_names():
    with pytest.raises(ValueError, match="without column names"):
        KNeighborsRegressor(2).fit(HOUSES.to_numpy(), PRICES).predict_one({"age": 8, "bedrooms": 3})
