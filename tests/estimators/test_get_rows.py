"""`get_rows` returns the training rows as they were given, in a form that `partial_fit` stores unchanged."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

from knn_native import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
    TabularClassifier,
    TabularRegressor,
    TrainingRows,
    load,
)
from knn_native._io import archive

ROW_COUNT = 60
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROW_COUNT, 3))
Y = RNG.lognormal(12, size=ROW_COUNT)
LABELS = RNG.choice(["cat", "dog", "emu"], ROW_COUNT)
IDS = np.array([f"row {index}" for index in range(ROW_COUNT)])
INDICES = [7, 2, 40]
ATTRIBUTES = {"kind": LABELS, "price": Y, "day": np.arange(ROW_COUNT).astype("M8[D]")}


def write_back(model, ids):
    rows = model.get_rows(ids)
    arguments = {name: value for name, value in rows._asdict().items() if value is not None}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return model.partial_fit(**arguments, ids=ids)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (KNeighborsRegressor(scale="standard"), Y),
        (KNeighborsRegressor(metric="cosine"), np.column_stack([Y, -Y])),
        (KNeighborsClassifier(feature_weights=[0, 1, 2]), LABELS),
        (KNeighborsClassifier(), np.column_stack([LABELS, LABELS[::-1]])),
        (RadiusNeighborsRegressor(), Y),
        (RadiusNeighborsClassifier(), LABELS),
        (NearestNeighbors(), None),
    ],
)
def test_rows_equal_input_before_and_after_write_back(model, y):
    model.fit(X, y, ids=IDS, attributes=ATTRIBUTES).remove(IDS[0])
    for _ in range(2):
        rows = model.get_rows(IDS[INDICES])
        assert type(rows) is TrainingRows
        np.testing.assert_equal(rows[:2], (X[INDICES], None if y is None else y[INDICES]))
        np.testing.assert_equal(rows.attributes, {name: values[INDICES] for name, values in ATTRIBUTES.items()})
        write_back(model, IDS[INDICES])
    assert model.n_samples_fit_ == ROW_COUNT - 1


def test_sparse_rows_are_returned_as_csr():
    matrix = scipy.sparse.random(ROW_COUNT, 500, 0.02, "csr", random_state=0)
    model = write_back(KNeighborsRegressor(metric="cosine").fit(matrix, Y), INDICES)
    rows = model.get_rows(INDICES)
    assert rows.X.format == "csr"
    np.testing.assert_array_equal(rows.X.toarray(), matrix[INDICES].toarray())
    assert model.get_rows([]).X.shape == (0, 500)


def test_groups_times_and_row_weights_survive_write_back():
    times = pd.date_range("2024-03-30", periods=ROW_COUNT, freq="h", tz="Europe/London")
    model = KNeighborsRegressor().fit(X, Y, attributes={"at": times}, groups=LABELS, times=times, row_weight=Y)
    rows = write_back(model, INDICES).get_rows(INDICES)
    assert rows.times.tolist() == rows.attributes["at"].tolist() == times[INDICES].tolist()
    assert (rows.groups.tolist(), rows.row_weight.tolist()) == (LABELS[INDICES].tolist(), Y[INDICES].tolist())


def test_rows_of_model_fitted_on_frame_keep_column_names():
    model = KNeighborsRegressor(1).fit(pd.DataFrame(X, columns=["a", "b", "c"]), Y)
    rows = write_back(model, INDICES).get_rows(INDICES)
    assert rows.X.copy().columns == ("a", "b", "c")
    assert isinstance(rows.X.sum(), float)
    np.testing.assert_array_equal(pd.DataFrame(rows.X, columns=rows.X.columns), X[INDICES])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert model.predict(rows.X).tolist() == Y[INDICES].tolist()


def test_editing_rows_leaves_model_unchanged():
    model = KNeighborsRegressor().fit(X, Y, attributes={"price": Y}, row_weight=Y)
    rows = model.get_rows(3)
    for array in rows.X, rows.y, rows.attributes["price"], rows.row_weight:
        array[:] = 1
    np.testing.assert_equal(model.get_rows(3), (X[[3]], Y[[3]], {"price": Y[[3]]}, None, None, Y[[3]]))


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (5, [5]),
        (np.int32(5), [5]),
        ([], []),
        ([5, 1, 5], [5, 1, 5]),
        (range(2), [0, 1]),
        ({4}, [4]),
        (pd.Series([3, 3]), [3, 3]),
        (pl.Series([9, 8]), [9, 8]),
    ],
)
@pytest.mark.parametrize("model_class", [KNeighborsRegressor, TabularRegressor])
def test_ids_may_be_scalar_empty_or_repeated(model_class, ids, expected):
    rows = model_class(3).fit(X, Y, attributes={"kind": LABELS}).get_rows(ids)
    assert rows.y.tolist() == Y[expected].tolist()
    assert rows.attributes["kind"].tolist() == LABELS[expected].tolist()


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([1, 99, 100], ValueError, "no row with the id 99, nor 1 of the others"),
        (0, ValueError, "no row with the id 0"),
        ("a", TypeError, "ids has text"),
        ([[1, 2]], TypeError, "ids must be"),
        (np.array([[1, 2], [3, 4]]), TypeError, "ids must be"),
        (np.ones(3, bool), TypeError, "not booleans"),
    ],
)
def test_invalid_ids_raise(ids, error, message):
    with pytest.raises(error, match=message):
        NearestNeighbors().fit(X).remove(0).get_rows(ids)


def make_table():
    rng = np.random.default_rng(1)
    microseconds = rng.integers(86_400 * 10**6, size=ROW_COUNT).astype("m8[us]")
    instants = np.datetime64("2024-01-01") + 400 * microseconds + np.timedelta64(7, "us")
    table = pd.DataFrame(
        {
            "size": X[:, 0],
            "town": LABELS.astype(object),
            "is_new": pd.array(X[:, 1] > 0, "boolean"),
            "sold": instants,
            "listed": pd.to_datetime(instants, utc=True).tz_convert("Asia/Tokyo"),
            "wait": microseconds.astype("m8[ns]") + np.timedelta64(1, "ns"),
            "opens": [instant.time() for instant in instants.tolist()],
            "growth": [f"{value:.1f}%" for value in 100 + 100 * X[:, 2]],
        }
    )
    table.iloc[2] = None
    return table


@pytest.mark.parametrize("model", [TabularRegressor(3), TabularRegressor()], ids=["plain", "tuned"])
def test_tabular_columns_keep_types_and_missing_values(model):
    table = make_table()
    columns = model.fit(table, Y).get_rows(INDICES).X
    assert list(columns) == list(table)
    assert "".join(column.dtype.kind for column in columns.values())[:7] == "fOOMOmO"
    for name in table.columns.drop("growth"):
        actual = pd.Series(columns[name])
        assert actual.isna().tolist() == [False, True, False]
        assert actual.dropna().tolist() == table[name][INDICES].dropna().tolist()
    assert model.get_rows(7).X["is_new"].dtype == bool
    assert all(len(column) == 0 for column in model.get_rows([]).X.values())


def test_tabular_write_back_stores_same_cells():
    model = TabularRegressor(3).fit(make_table(), Y)
    expected = model._get_model().model.cells.array.copy()
    for ids in [[index] for index in range(5)] + [list(range(5, ROW_COUNT))]:
        write_back(model, ids)
    stored = model._get_model().model.select_active_rows()
    np.testing.assert_array_equal(stored.cells.array, expected)


def test_tabular_rows_include_metadata_columns_given_by_name():
    table = {"id": IDS, "size": X[:, 0], "seller": LABELS, "weight": Y, "day": ATTRIBUTES["day"]}
    model = TabularClassifier(3).fit(table, LABELS, ids="id", groups="seller", times="day", row_weight="weight")
    rows = model.get_rows(IDS[INDICES])
    rows = model.partial_fit(rows.X, rows.y).get_rows(IDS[INDICES])
    np.testing.assert_equal(rows.X, {name: values[INDICES] for name, values in table.items()})
    assert (rows.y.tolist(), model.n_samples_fit_) == (LABELS[INDICES].tolist(), ROW_COUNT)


def test_tabular_model_fitted_on_array_accepts_its_rows():
    model = write_back(TabularRegressor(3).fit(X, Y), INDICES)
    np.testing.assert_array_equal(np.column_stack(list(model.get_rows(INDICES).X.values())), X[INDICES])


def test_log_target_is_returned_exactly_after_writes_and_load(tmp_path):
    model = TabularRegressor(3, log_target=True).fit(X[:20], Y[:20])
    model.partial_fit(X[20:55], Y[20:55]).partial_fit(X[55:], Y[55:]).remove(int(Y.argmin())).save(tmp_path / "model")
    for restored in model, load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert restored.get_rows(model.ids_).y.tolist() == Y[model.ids_].tolist()


def test_log_target_of_file_without_originals_is_shortest_decimal(tmp_path):
    model = TabularRegressor(3, log_target=True).fit(X, Y.round(2))
    contents = model._serialize(model._get_model())
    del contents["original_targets"]
    archive.write(tmp_path / "model", contents)
    assert load(tmp_path / "model").get_rows(range(ROW_COUNT)).y.tolist() == Y.round(2).tolist()


@pytest.mark.parametrize("model_class", [KNeighborsClassifier, TabularClassifier])
def test_cost_does_not_depend_on_row_count(model_class):
    row_count = 50_000
    rows = np.random.default_rng(0).normal(size=(row_count, 2))
    model = model_class(3).fit(
        rows, np.arange(row_count) % 3, ids=2 * np.arange(row_count), attributes={"a": rows[:, 0]}
    )
    model.remove(0).get_rows(2)
    model.partial_fit(rows[:1], [-1], ids=[1], attributes={"a": [0.5]})
    tracemalloc.start()
    labels = model.get_rows([1, 4]).y
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert labels.tolist() == [-1, 2]
    assert peak_bytes < row_count
