import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hard_data import assert_same

from knn_native import KNeighborsRegressor, NearestNeighbors
from knn_native._utils import chunks

VALUES = np.random.default_rng(0).integers(0, 200, (300, 4)).astype(float)
Y = np.arange(300.0)


def as_unaligned(values):
    array = np.zeros(values.nbytes + 1, np.uint8)[1:].view(float).reshape(values.shape)
    array[:] = values
    return array


def as_read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


CONVERTERS = {
    **{
        name: (lambda values, name=name: values.astype(name))
        for name in ("u1", "i2", "i4", "i8", "u8", "f2", "f4", ">f8", ">f4", ">i2", "g", "O")
    },
    "list": np.ndarray.tolist,
    "tuples": lambda values: tuple(map(tuple, values)),
    "decimals": lambda values: [[decimal.Decimal(value) for value in row] for row in values.tolist()],
    "transposed": np.asfortranarray,
    "strided": lambda values: np.repeat(values, 2, axis=1)[:, ::2],
    "reversed": lambda values: values[::-1].copy()[::-1],
    "unaligned": as_unaligned,
    "read-only": as_read_only,
    "unmasked": np.ma.masked_invalid,
    "frame": lambda values: pd.DataFrame(values).astype({0: "Int64", 1: "uint8"}),
    "float frame": pd.DataFrame,
    "int frame": lambda values: pd.DataFrame(values.astype(int)),
    "Polars": lambda values: pl.DataFrame(values, orient="row").cast({"column_0": pl.Int64, "column_1": pl.Float32}),
    "ints in lists": lambda values: values.astype(int).tolist(),
    "arrays in a list": list,
}


def compute_results(X):
    model = KNeighborsRegressor().fit(X, Y)
    return model.predict(X), *model.kneighbors(X)


@pytest.mark.parametrize("input_type", CONVERTERS)
def test_array_like_input_matches_float64_array(monkeypatch, input_type):
    expected = compute_results(VALUES)
    assert_same(compute_results(CONVERTERS[input_type](VALUES)), expected)
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 50)
    assert_same(compute_results(CONVERTERS[input_type](VALUES)), expected)


@pytest.mark.parametrize("input_type", CONVERTERS)
@pytest.mark.parametrize("scale", [None, "standard"])
def test_small_batch_conversion_matches_large_batch(input_type, scale):
    model = KNeighborsRegressor(scale=scale).fit(VALUES, Y)
    for row_count in 1, 3:
        assert_same(
            model.kneighbors(CONVERTERS[input_type](VALUES[:row_count])),
            [array[:row_count] for array in model.kneighbors(VALUES)],
        )


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_single_row_frame_is_validated(make_frame):
    model = KNeighborsRegressor().fit(pd.DataFrame(VALUES[:, :2], columns=["a", "b"]), Y)
    for columns, message in (
        ({"b": [1.0], "a": [2.0]}, "same order"),
        ({"a": [1.0], "b": [None]}, r"column 1 \('b'\).*missing"),
        ({"a": [1.0], "b": ["7"]}, "convert string"),
        ({"a": [1.0], "b": [2e150]}, "beyond the limit"),
        ({"a": [1.0], "b": [datetime.datetime(2020, 1, 1)]}, "'b'"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            model.predict(make_frame(columns))


@pytest.mark.parametrize("row_count", [1, 70])
def test_unusual_column_types_convert_consistently_across_batch_sizes(row_count):
    class FloatSubclass(float):
        def __float__(self):
            return 7.0

    model = NearestNeighbors(1).fit(pd.DataFrame({"a": [1.0, 7.0, 2.0**70]}))
    int128_frame = pl.DataFrame({"a": pl.Series([2**70] * row_count, dtype=pl.Int128)})
    assert (model.kneighbors(int128_frame)[1] == 2).all()
    assert (model.kneighbors([[FloatSubclass(1)]] * row_count)[1] == 1).all()
    with pytest.raises(TypeError, match="column 'a' is Date"):
        model.kneighbors(pl.DataFrame({"a": pl.Series([2**30] * row_count).cast(pl.Date)}))
    with pytest.raises(ValueError, match="feature names should match"):
        model.kneighbors(pd.DataFrame([[1.0, 2.0]] * row_count, columns=[pd.NA, "b"]))


def test_memory_mapped_input_is_accepted(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    assert_same(compute_results(np.load(tmp_path / "x.npy", mmap_mode="r")), compute_results(VALUES))


def test_int32_input_is_not_rounded_to_float32():
    model = KNeighborsRegressor(1).fit(np.array([[2**24], [2**24 + 1]], np.int32), [0, 1])
    assert model.predict(np.array([[2**24 + 1]], np.int32)) == 1


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, None, pd.NA, "7", "seven", b"7", 1j, 2e150, 10**400])
def test_invalid_value_error_reports_position(monkeypatch, value):
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 50)
    X = VALUES.tolist()
    y = Y.tolist()
    X[207][2] = y[207] = value
    model = KNeighborsRegressor().fit(VALUES, Y)
    expected = model.predict(VALUES)
    for call in lambda: model.fit(X, Y), lambda: model.predict(X):
        with pytest.raises(ValueError, match="X at row 207, column 2"):
            call()
    with pytest.raises(ValueError, match="y at row 207"):
        model.fit(VALUES + 1, y)
    assert_same([model.predict(VALUES)], [expected])


def test_masked_value_error_reports_position():
    masked_rows = np.ma.array(VALUES, copy=True)
    masked_rows[3, 1] = np.ma.masked
    with pytest.raises(ValueError, match=r"row 3, column 1.*masked"):
        KNeighborsRegressor().fit(masked_rows, Y)


def test_ragged_rows_error_reports_position():
    with pytest.raises(ValueError, match=r"row 1, column 1.*equally long"):
        KNeighborsRegressor().fit([[1, 2], [3]], [0, 1])


def test_non_numeric_object_error_reports_position():
    with pytest.raises(TypeError, match="row 1, column 0"):
        KNeighborsRegressor().fit([[1, 2], [{}, 3]], [0, 1])


def test_missing_value_error_reports_column_name():
    with pytest.raises(ValueError, match=r"row 1, column 1 \('b'\).*missing"):
        KNeighborsRegressor().fit(pd.DataFrame({"a": [1, 2], "b": pd.array([1, None])}), [0, 1])


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.empty((0, 3)), [], "0 sample"),
        (np.empty((3, 0)), [1, 2, 3], "0 feature"),
        ([1, 2, 3], [1, 2, 3], "2 dimensions"),
        (np.zeros((2, 2, 2)), [1, 2], "2 dimensions"),
        ([[1], [2]], [1], "X has 2 rows and y has 1"),
        ([[1], [2]], None, "requires y"),
        (np.broadcast_to(0.0, (2**31, 1)), None, "limit is 2,147,483,647"),
        (np.broadcast_to(0.0, (1, 10**7)), [1], "limit is 1,000,000"),
    ],
)
def test_invalid_shape_raises(X, y, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsRegressor().fit(X, y)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("n_neighbors", 0, ValueError),
        ("n_neighbors", 301, ValueError),
        ("n_neighbors", 2.5, TypeError),
        ("n_neighbors", True, TypeError),
        ("algorithm", "fast", ValueError),
        ("n_jobs", 0, ValueError),
        ("n_jobs", 1.5, TypeError),
    ],
)
def test_invalid_parameter_error_reports_name(name, value, error):
    with pytest.raises(error, match=name):
        KNeighborsRegressor(**{name: value}).fit(VALUES, Y).predict(VALUES)


@pytest.mark.parametrize("empty_queries", [[], np.empty((0, 4))])
def test_empty_queries_return_empty_arrays(empty_queries):
    model = KNeighborsRegressor().fit(VALUES, Y)
    distances, indices = model.kneighbors(empty_queries)
    assert (model.predict(empty_queries).shape, distances.shape, indices.shape) == ((0,), (0, 5), (0, 5))
    assert (distances.dtype, indices.dtype) == (np.float64, np.int64)


def test_feature_count_mismatch_raises():
    with pytest.raises(ValueError, match="X has 3 features, but KNeighborsRegressor is expecting 4"):
        KNeighborsRegressor().fit(VALUES, Y).predict(VALUES[:, :3])
