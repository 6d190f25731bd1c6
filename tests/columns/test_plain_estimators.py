"""The column reader, as used for the plain estimators' frames, targets, ids, attributes and times."""

import datetime
import decimal
import pickle
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from knn_native import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, TabularRegressor
from knn_native._columns import frames

X = np.arange(3.0)[:, None]
LARGE_KEYS = [1234567890123456789, 1234567890123456790, 1234567890123456791]


class ArrowStream:
    """Has only the Arrow stream protocol, and like a database cursor can be read once."""

    def __init__(self, columns):
        self._reader = pa.table(columns).to_reader()

    def __arrow_c_stream__(self, requested_schema=None):
        return self._reader.__arrow_c_stream__(requested_schema)


def find_matching_rows(attribute, condition):
    model = NearestNeighbors(3).fit(X, attributes={"a": attribute})
    indices = model.kneighbors([[-1]], return_distance=False, where={"a": condition})[0]
    return indices[indices >= 0].tolist()


@pytest.mark.parametrize("values", [[1, 2, 3], np.int8([1, 2, 3]), [True, False, True]], ids=str)
@pytest.mark.parametrize("method", ["fit", "predict", "partial_fit"])
def test_missing_category_in_integer_frame_is_rejected(values, method):
    complete = pd.DataFrame({"a": pd.Categorical(values), "b": values})
    model = KNeighborsRegressor(1).fit(complete, [1, 2, 3])
    frame = complete.assign(a=complete.a.where([True, False, True]))
    arguments = [frame] if method == "predict" else [frame, [1, 2, 3]]
    with pytest.raises(ValueError, match=r"row 1, column 0 .* missing"):
        getattr(model, method)(*arguments)


@pytest.mark.parametrize("convert", [list, pd.Series, pl.Series, pa.array])
def test_decimal_attribute_keeps_every_digit(convert):
    keys = list(map(decimal.Decimal, LARGE_KEYS))
    assert find_matching_rows(convert(keys), LARGE_KEYS[1]) == find_matching_rows(LARGE_KEYS, keys[1]) == [1]


def test_decimals_that_float64_would_merge_are_rejected():
    with pytest.raises(ValueError, match="more digits than 64 bits hold"):
        find_matching_rows([decimal.Decimal(key) / 10 for key in LARGE_KEYS], 1)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (-1e19, []),
        (1e19, []),
        (-np.inf, []),
        (-(10**19), []),
        (10**400, []),
        ((1e19, None), []),
        ((None, -1e19), []),
        ((-1e19, 1e19), [0, 1, 2]),
        ((-(10**19), 10**19), [0, 1, 2]),
        (-(2.0**63), [0]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bound_beyond_int64_is_compared_exactly(condition, expected):
    assert find_matching_rows([-(2**63), 0, 2**63 - 1], condition) == expected


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (["east", "south"], "any of these values, or one for each"),
        (("east", "south"), "either of these values, or the"),
    ],
)
def test_ambiguous_condition_error_lists_interpretations(condition, message):
    with pytest.raises(TypeError, match=message):
        find_matching_rows(["east", "north", "south"], condition)


def test_text_range_accepts_list_bounds():
    assert find_matching_rows(["east", "north", "south"], (["east"], ["south"])) == [0, 1]


def test_range_on_arrow_backed_ordered_category_is_rejected():
    sizes = pa.DictionaryArray.from_arrays([0, 1, 2], ["low", "mid", "high"], ordered=True)
    with pytest.raises(ValueError, match="ordered categories"):
        find_matching_rows(pd.Series(sizes, dtype=pd.ArrowDtype(sizes.type)), ("mid", None))


def test_duration_attribute_is_filtered():
    assert find_matching_rows(pd.to_timedelta([1, 2, 3], "h"), (datetime.timedelta(minutes=90), "2:30:00")) == [1]


@pytest.mark.parametrize("keyword", ["times", "groups"])
def test_partial_fit_rejects_naive_dates_after_zoned(keyword):
    naive = pd.date_range("2024-01-01", periods=3)
    model = pickle.loads(pickle.dumps(NearestNeighbors().fit(X, **{keyword: naive.tz_localize("Asia/Tokyo")})))
    with pytest.raises(ValueError, match=f"{keyword} has no time zone"):
        model.partial_fit(X, **{keyword: naive})


def test_formatted_times_are_ordered_as_dates():
    model = NearestNeighbors(1).fit(X, times=["31/01/2024", "01/02/2024", "02/01/2024"])
    assert model.kneighbors(return_distance=False).ravel().tolist() == [2, 0, -1]


def test_labels_in_repeated_daylight_saving_hour_stay_distinct():
    instants = pl.Series([datetime.datetime(2024, 11, 3, hour, 30, tzinfo=datetime.UTC) for hour in (5, 6, 7)])
    assert len(KNeighborsClassifier(1).fit(X, instants.dt.convert_time_zone("America/New_York")).classes_) == 3


def test_uuid_ids_are_text():
    ids = [uuid.UUID(int=number) for number in range(3)]
    assert NearestNeighbors().fit(X, ids=ids).remove(ids[1]).ids_.tolist() == [str(ids[0]), str(ids[2])]


def test_int128_targets_are_read():
    assert KNeighborsRegressor(1).fit(X, pl.Series([1, 2, 3], dtype=pl.Int128)).predict_one([1]) == 2


def test_string_view_labels_and_ids_are_read():
    texts = pd.Series(pa.array(list("abc"), pa.string_view()), dtype=pd.ArrowDtype(pa.string_view()))
    assert KNeighborsClassifier(1).fit(X, texts, ids=texts).remove("a").predict_one([0]) == "b"


@pytest.mark.parametrize("library", ["pyarrow", "polars"])
@pytest.mark.parametrize("model_class", [KNeighborsRegressor, TabularRegressor])
def test_arrow_stream_is_read(model_class, library, monkeypatch):
    monkeypatch.setattr(frames, "find_spec", lambda name: name == library)
    columns = {"x": [0.5, 1.5, 2.5]}
    model = model_class(1).fit(ArrowStream(columns), [1, 2, 3], attributes=ArrowStream(columns))
    assert model.predict(ArrowStream(columns)).tolist() == [1, 2, 3]
    assert model.feature_names_in_.tolist() == ["x"]
