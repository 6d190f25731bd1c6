"""`load` validates the saved ids, attributes, groups and times of a file whose checksum is correct."""

import io

import numpy as np
import pandas as pd
import pytest

from knn_native import KNeighborsRegressor, col, load, row_id
from knn_native._io import archive
from knn_native._metadata.text_dictionary import KEY_SHIFT
from knn_native._search.keys import MIN_KEY

X = np.arange(4.0)[:, None]
ATTRIBUTES = {
    "text": ["a", "é", None, "b"],
    "integer": [3, 1, 1, 2],
    "float64": [0.1, np.nan, -1.0, 2.0],
    "float32": np.array([0.1, 0, -1, 2], np.float32),
    "date": pd.to_datetime(["2024-01-02", "2024-01-01", "2024-01-03", "2024-01-04"], utc=True),
    "duration": pd.to_timedelta([1, 2, 3, 4], unit="s"),
    "empty": [None] * 4,
}
METADATA = {"ids": [7, 5, 6, 9], "attributes": ATTRIBUTES, "groups": ["w", "x", "y", "z"], "times": [1, 1, 2, 3]}
NAN_KEY = np.array(np.nan).view(np.int64).item()


def read_contents(index, **metadata):
    file = io.BytesIO()
    KNeighborsRegressor(1).fit(X, X[:, 0], **METADATA | metadata).save(file, index=index)
    return archive.read(io.BytesIO(file.getvalue()))


def load_contents(contents, verify=True):
    file = io.BytesIO()
    archive.write(file, contents)
    return load(io.BytesIO(file.getvalue()), verify=verify)


def get_column(contents, name):
    return contents["metadata"].get(name) or contents["metadata"]["attributes"][name]


def make_texts(data, offsets):
    return np.frombuffer(data, np.uint8), np.array(offsets, np.int64)


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("index", [False, True])
def test_rewritten_file_filters_on_every_type(index, verify):
    model = load_contents(read_contents(index), verify)
    for name in ATTRIBUTES.keys() - {"empty"}:
        where = (col(name) == ATTRIBUTES[name][3]) & col("empty").is_null() & (row_id() > 5)
        assert model.predict([[0]], where=where) == 3


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("integer", {"type": "complex"}, "the type of the attribute 'integer'"),
        ("integer", {"type": "empty"}, "only missing values"),
        ("integer", {"has_missing": 1}, "booleans"),
        ("integer", {"is_ordered": None}, "booleans"),
        ("date", {"is_zoned": "no"}, "booleans"),
        ("integer", {"keys": np.arange(3)}, "length 4"),
        ("integer", {"keys": np.zeros(4)}, "int64"),
        ("integer", {"keys": np.zeros((4, 1), np.int64)}, "length 4"),
        ("integer", {"keys": [1, 2, 3, 4]}, "int64"),
        ("float64", {"keys": np.full(4, NAN_KEY)}, "keys of float64 values"),
        ("float64", {"keys": np.full(4, -1)}, "keys of float64 values"),  # the key of -0.0
        ("float64", {"has_missing": False}, "keys of float64 values"),
        ("float64", {"type": "float32"}, "keys of float32 values"),
        ("date", {"keys": np.full(4, MIN_KEY)}, "NaT"),
        ("duration", {"keys": np.full(4, MIN_KEY)}, "NaT"),
        ("text", {"has_missing": False}, "a text for each key"),
        ("text", {"keys": np.zeros(4, np.int64)}, "a text for each key"),
        ("text", {"keys": np.full(4, 4 << KEY_SHIFT)}, "a text for each key"),
        ("text", {"keys": np.full(4, (1 << KEY_SHIFT) + 1)}, "a text for each key"),
        ("text", {"texts": None}, "knn_native model"),
        ("text", {"texts": make_texts(b"abc", [])}, "offsets that span"),
        ("text", {"texts": make_texts(b"abc", [0, 1, 2, 4])}, "offsets that span"),
        ("text", {"texts": make_texts(b"abc", [0, 2, 1, 3])}, "offsets must ascend"),
        ("text", {"texts": make_texts(b"abc", [0, 2**62, 2, 3])}, "offsets must ascend"),
        ("text", {"texts": make_texts(b"acb", [0, 1, 2, 3])}, "ascending order"),
        ("text", {"texts": make_texts(b"abb", [0, 1, 2, 3])}, "distinct texts"),
        ("text", {"texts": make_texts(b"ab\xff", [0, 1, 2, 3])}, "utf-8"),
        ("text", {"texts": make_texts("abé".encode(), [0, 1, 3, 4])}, "boundaries of characters"),
        ("ids", {"keys": np.array([1, 2, 2, 3])}, "unique values"),
        ("ids", {"keys": np.array([1, 2, -1, 3])}, "other than -1"),
        ("ids", {"type": "date"}, "integers or text"),
        ("ids", {"has_missing": True}, "no missing values"),
        ("groups", {"has_missing": True}, "no missing values"),
        ("times", {"has_missing": True}, "no missing values"),
        ("times", {"type": "text", "keys": np.full(4, 1 << KEY_SHIFT), "texts": make_texts(b"a", [0, 1])}, "not text"),
    ],
)
def test_invalid_column_is_rejected(name, changes, message):
    contents = read_contents(index=False)
    get_column(contents, name).update(changes)
    with pytest.raises(ValueError, match=message):
        load_contents(contents)


@pytest.mark.parametrize(
    ("sorted_keys", "order", "message"),
    [
        ([1, 1, 2], [1, 2, 3], "length 4"),
        ([1, 1, 2, 3], [1, 2, 3, 4], "valid row indices"),
        ([1, 1, 2, 3], [1, 2, -1, 0], "valid row indices"),
        ([1, 1, 2, 3], [1, 1, 3, 0], "match its keys"),
        ([1, 1, 2, 3], [2, 1, 3, 0], "match its keys"),
        ([1, 1, 2, 4], [1, 2, 3, 0], "match its keys"),
        ([3, 1, 1, 2], [0, 1, 2, 3], "match its keys"),
    ],
)
def test_invalid_sorted_keys_are_rejected(sorted_keys, order, message):
    contents = read_contents(index=True)
    get_column(contents, "integer")["sorted"] = np.array(sorted_keys), np.array(order)
    with pytest.raises(ValueError, match=message):
        load_contents(contents)


@pytest.mark.parametrize("next_id", [None, -1, 2**63 + 1, 1.0, True])
def test_invalid_next_id_is_rejected(next_id):
    with pytest.raises(ValueError, match="next_id must be"):
        load_contents(read_contents(index=False) | {"next_id": next_id})


def test_generated_id_exceeds_the_saved_ids_whatever_next_id_is():
    contents = read_contents(index=False, attributes=None, groups=None, times=None)
    model = load_contents(contents | {"next_id": 5, "ids_are_counted": True})
    assert model.partial_fit([[4]], [4]).ids_.tolist() == [7, 5, 6, 9, 10]


@pytest.mark.parametrize("key", ["ids", "attributes", "groups", "times"])
@pytest.mark.parametrize("value", [0, "text", [], [{}], {"name": None}, np.arange(4)], ids=repr)
def test_entry_of_the_wrong_type_is_rejected(key, value):
    contents = read_contents(index=False)
    contents["metadata"][key] = value
    with pytest.raises(ValueError, match="knn_native model"):
        load_contents(contents)
