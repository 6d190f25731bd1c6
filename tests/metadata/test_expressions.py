"""Filter expressions: which rows they pass, under every search strategy, and their errors."""

import datetime
import functools
import itertools
import operator
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from engines import FILTER_STRATEGIES, prefer_filter_strategy
from hard_data import assert_same
from random_filters import OPERATORS, compute_distances_km, draw_attributes, draw_expression

from knn_native import KNeighborsRegressor, NearestNeighbors, TabularRegressor, col, load, row_id, within_km


def fit_attributes(**attributes):
    row_count = len(next(iter(attributes.values())))
    return NearestNeighbors().fit(np.arange(row_count)[:, None], attributes=attributes)


def list_passing_rows(model, where):
    return model.radius_neighbors([[0]], np.inf, where=where)[1][0].tolist()


@pytest.mark.parametrize("strategy", [*FILTER_STRATEGIES, None])
@pytest.mark.parametrize("storage", ["kd_tree", "brute", "sparse"])
def test_random_expressions_select_the_rows_that_sql_selects(storage, strategy, monkeypatch, seed=0):
    if strategy:
        prefer_filter_strategy(monkeypatch, strategy)
    rng = np.random.default_rng([seed, len(storage), len(str(strategy))])
    row_count, query_count, k = 1200, 18, 4
    X, queries = (rng.integers(4, size=(count, 3)) / 10 for count in (row_count, query_count))
    if storage == "sparse":
        X, queries = (scipy.sparse.csr_matrix(np.pad(rows, ((0, 0), (0, 40)))) for rows in (X, queries))
    attributes = draw_attributes(rng, row_count)
    ids = np.array([f"id {number}" for number in rng.permutation(row_count)], object)
    model = NearestNeighbors(k, algorithm="auto" if storage == "sparse" else storage)
    for rows in slice(1120), slice(1120, None):
        model.partial_fit(
            X[rows], ids=ids[rows], attributes={name: values[rows] for name, values in attributes.items()}
        )
        for name in attributes:  # sorts the keys, so the last rows form an unsorted tail
            model.kneighbors(queries[:1], where=col(name).is_null())
    model.remove(ids[::11])
    table = {name: np.delete(values, slice(None, None, 11)) for name, values in (attributes | {"id": ids}).items()}
    distances, indices = model.kneighbors(queries, len(table["id"]))
    for _ in range(14):
        where, is_allowed = draw_expression(rng, table, query_count)
        actual_distances, actual_indices = model.kneighbors(queries, where=where)
        all_indices = model.radius_neighbors(queries, np.inf, where=where)[1]
        for query in range(query_count):
            passes = is_allowed[query, indices[query]]
            assert all_indices[query].tolist() == indices[query, passes].tolist(), where
            assert actual_indices[query].tolist() == [*indices[query, passes][:k], *[-1] * k][:k], where
            assert actual_distances[query].tolist() == [*distances[query, passes][:k], *[np.inf] * k][:k], where


@pytest.mark.parametrize("compare", OPERATORS)
@pytest.mark.parametrize("has_missing", [False, True])
def test_comparison_is_exact_at_the_limits_of_int64(compare, has_missing):
    values = [None if has_missing else -(2**63), 1 - 2**63, -1, 0, 2**53 + 1, 2**63 - 2, 2**63 - 1]
    model = fit_attributes(a=values)
    for operand in -(2**63), 1 - 2**63, 2**63 - 1, 2**63, -(2**64), -0.5, 2.0**53, 2.0**63, -(2.0**63), np.inf, -np.inf:
        for is_negated in False, True:
            where = ~compare(col("a"), operand) if is_negated else compare(col("a"), operand)
            expected = [
                i for i, value in enumerate(values) if value is not None and compare(value, operand) != is_negated
            ]
            assert list_passing_rows(model, where) == expected, where


@pytest.mark.parametrize("members", [[], [-(2**63)], [2**63 - 1], [-(2**63), 0, 1, 2**63 - 1], [0.5, 1.0, np.inf]])
def test_membership_is_exact_at_the_limits_of_int64(members):
    values = [-(2**63), 1 - 2**63, 0, 1, 2, 2**63 - 1]
    model = fit_attributes(a=values)
    assert list_passing_rows(model, col("a").is_in(members)) == [i for i, a in enumerate(values) if a in members]
    assert list_passing_rows(model, ~col("a").is_in(members)) == [i for i, a in enumerate(values) if a not in members]


@pytest.mark.parametrize("container", [list, tuple, functools.partial(pd.Series, dtype=object)])
def test_large_integer_beside_floats_is_compared_exactly(container):
    values = [-(2**63), 0, 2**53, 2**53 + 1, 2**63 - 1]
    operands = [2**53 + 1, 0.5, np.inf, 2**63 - 1, -(2**63) - 1]
    model = fit_attributes(a=values)
    assert list_passing_rows(model, col("a").is_in(container(operands))) == [3, 4]
    for compare in OPERATORS:
        actual = model.radius_neighbors([[0]] * 5, np.inf, where=compare(col("a"), container(operands)))[1]
        expected = [[index for index, value in enumerate(values) if compare(value, operand)] for operand in operands]
        assert [indices.tolist() for indices in actual] == expected


def test_float32_attribute_accepts_the_whole_float32_range():
    values = np.array([3.2e38, np.finfo(np.float32).max], np.float32)
    model = fit_attributes(a=values).partial_fit([[2], [3]], attributes={"a": values})
    assert list_passing_rows(model, col("a") == 3.2e38) == [0, 2]
    assert list_passing_rows(model, col("a") == 3.4028235e38) == [1, 3]
    assert list_passing_rows(model, col("a") >= 3.41e38) == []
    with pytest.raises(ValueError, match="is float32 in the model"):
        model.partial_fit([[4]], attributes={"a": [3.41e38]})


@pytest.mark.parametrize(
    "values",
    [
        [1, None, 2],
        [1.0, np.nan, 2.0],
        np.array([1, np.nan, 2], np.float32),
        [False, None, True],
        ["a", None, "b"],
        pd.Series(["a", None, "b"], dtype="category"),
        pa.chunked_array([["a", None, "b"]]).dictionary_encode(),
        pl.Series([1, None, 2]),
        pd.array([1, pd.NA, 2], "Int64"),
        pd.to_datetime(["2024-01-01", None, "2024-01-02"], utc=True),
        pd.to_timedelta([1, None, 2], unit="s"),
    ],
)
def test_missing_value_passes_no_comparison_negated_or_not(values, tmp_path):
    first = "a" if isinstance(values, pa.ChunkedArray) else values[0]
    fit_attributes(a=values).save(tmp_path / "model")
    for model in fit_attributes(a=values), load(tmp_path / "model"):
        for where in col("a") != first, ~(col("a") == first), ~col("a").is_in([first]), ~(col("a") <= first):
            assert list_passing_rows(model, where) == [2]
        assert list_passing_rows(model, col("a") <= first) == [0]
        assert list_passing_rows(model, col("a").is_null()) == [1]
        assert list_passing_rows(model, ~col("a").is_null()) == [0, 2]
        assert list_passing_rows(model, (col("a") == None) | ~(col("a") == None)) == []  # noqa: E711


@pytest.mark.parametrize("value", ["a", 3, 0.5, datetime.date(2024, 1, 1)])
def test_attribute_that_was_all_missing_takes_the_first_type_appended(value):
    model = pickle.loads(pickle.dumps(fit_attributes(a=[None, None])))
    assert list_passing_rows(model, col("a") != value) == []
    model.partial_fit([[2]], attributes={"a": [value]}).partial_fit([[3]], attributes={"a": [None]})
    assert list_passing_rows(model, col("a") == value) == [2]
    assert list_passing_rows(model, col("a").is_null()) == [0, 1, 3]


def test_least_integer_is_refused_beside_missing_values():
    for first, second in itertools.permutations([[-(2**63)], [1, None]]):
        with pytest.raises(ValueError, match="both missing values and the integer"):
            fit_attributes(a=first).partial_fit(np.zeros((len(second), 1)), attributes={"a": second})


@pytest.mark.parametrize("center", [(0, 180), (0, -180), (10, 359), (90, 0), (-89.9, 77), (51.5, -0.1)])
@pytest.mark.parametrize("km", [30, 400, 9000, 19_900, 25_000])
def test_within_km_equals_the_great_circle_distance(center, km):
    rng = np.random.default_rng(0)
    spreads = 10 ** rng.uniform(-1.5, 2.5, (2, 3000))
    latitudes = np.clip(center[0] + spreads[0] * rng.normal(size=3000), -90, 90)
    longitudes = (center[1] + spreads[1] * rng.normal(size=3000)) % 360 - 360 * rng.integers(2, size=3000)
    model = fit_attributes(lat=latitudes, lon=longitudes)
    is_inside = compute_distances_km(latitudes, longitudes, *center) <= km
    where = within_km("lat", "lon", center=center, km=km)
    assert is_inside.any()
    assert list_passing_rows(model, where) == np.flatnonzero(is_inside).tolist()
    assert list_passing_rows(model, ~where) == np.flatnonzero(~is_inside).tolist()


def test_zero_km_passes_every_spelling_of_the_center():
    model = fit_attributes(lat=[90, 90, 5, 5, 5, 91, None], lon=[0, 120, 180, -180, 179, 0, 0])
    assert list_passing_rows(model, within_km("lat", "lon", center=(90, 33), km=0)) == [0, 1]
    assert list_passing_rows(model, within_km("lat", "lon", center=(5, -180), km=0)) == [2, 3]
    assert list_passing_rows(model, ~within_km("lat", "lon", center=(5, -180), km=0)) == [0, 1, 4]


def test_row_id_filter_follows_generated_ids_through_writes():
    model = NearestNeighbors().fit(np.arange(4)[:, None])
    assert list_passing_rows(model, row_id() != 2) == [0, 1, 3]
    model.partial_fit([[4], [5]]).remove([0, 1])
    assert model.kneighbors([[0]], 2, where=~row_id().is_in([2, 4]), return_ids=True)[1].tolist() == [[3, 5]]


def test_dict_is_shorthand_for_an_expression():
    model = fit_attributes(zone=["n", "s", "e", None, "n"], year=[1, 2, 3, 4, None])
    assert list_passing_rows(model, {"zone": {"n", "e"}, "year": (1, 3)}) == [0]
    assert list_passing_rows(model, {"zone": frozenset()}) == []
    assert list_passing_rows(model, {"year": (None, None)}) == list_passing_rows(model, {}) == [0, 1, 2, 3, 4]


def test_expression_copies_its_values():
    model = fit_attributes(a=[1, 2, 3])
    values = np.array([1])
    where = (col("a") == values) | col("a").is_in(values)
    values[0] = 3
    assert list_passing_rows(model, pickle.loads(pickle.dumps(where))) == [0]


def test_array_on_the_left_gives_the_reflected_comparison():
    model = fit_attributes(a=[1, 2, 3])
    for values in np.array([2]), pd.Series([2]), np.int64(2):
        assert list_passing_rows(model, values < col("a")) == [2]


def test_tabular_model_filters_like_a_mask():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"area": rng.normal(size=80), "seller": rng.choice(["a", "b", None], 80)})
    model = TabularRegressor(3).fit(table[["area"]], table.area, attributes=table[["seller"]])
    for method in model.predict, model.predict_interval:
        expected = method(table[["area"]], where=(table.seller == "b").to_numpy())
        assert_same(method(table[["area"]], where=col("seller") != "a"), expected)


@pytest.mark.parametrize(
    ("values", "least", "greatest"),
    [
        (np.array([-1, 2], "m8[D]"), datetime.timedelta.min, datetime.timedelta.max),
        (np.array([-1, 2], "m8[D]"), np.timedelta64(-(10**9), "D"), np.timedelta64(10**9, "D")),
        (np.array([-1, 2], "M8[D]"), np.datetime64("-300000"), np.datetime64("300000")),
    ],
)
def test_bound_beyond_the_range_of_microseconds_does_not_overflow(values, least, greatest):
    model = fit_attributes(a=values)
    for container in (lambda value: value), (lambda value: [value]), (lambda value: np.array([value])):
        assert list_passing_rows(model, (col("a") > container(least)) & (col("a") < container(greatest))) == [0, 1]


@pytest.mark.parametrize(
    "values",
    [
        [1, -999, 2, 3],
        [1.5, -999.0, 2.5, 3.5],
        [1, "unknown", 2, 3],
        ["a", "Unknown", "b", "c"],
        np.array(["2024", "1900", "2025", "2026"], "M8[D]"),
    ],
)
def test_attribute_named_in_the_table_applies_missing_values(values):
    table = {"area": [1, 2, 3, 4], "a": values}
    model = TabularRegressor(1, missing_values=[-999, "unknown", "1900-01-01"])
    model.fit(table, [1, 2, 3, 4], attributes=["a"]).partial_fit(table, [1, 2, 3, 4])
    for where, expected in (col("a").is_null(), {1, 5}), (col("a") <= values[0], {0, 4}):
        assert set(model.kneighbors(table, 8, where=where)[1][0].tolist()) == {-1, *expected}


def test_longest_and_deepest_expressions_run():
    model = KNeighborsRegressor(1).fit([[0], [1], [2]], [0, 1, 2], attributes={"a": [-5, 998, 49]}, groups=[1, 2, 3])
    longest = functools.reduce(operator.or_, [col("a") == value for value in range(1000)])
    deepest = col("a") == 49
    for level in range(49):
        deepest = deepest & (col("a") != level) if level % 2 else deepest | (col("a") == level)
    assert model.predict([[0]], where=longest) == 1
    assert model.predict([[0]], where=deepest) == 2
    assert model.predict(None, where=longest).tolist() == [1, 2, 1]
    with pytest.raises(ValueError, match="1,001 comparisons, and the limit is 1,000"):
        longest | (col("a") == 0)
    with pytest.raises(ValueError, match="51 levels deep, and the limit is 50"):
        deepest & (col("a") == 0)


@pytest.mark.parametrize(
    ("make_where", "error", "message"),
    [
        (lambda: 1 < col("a") < 3, TypeError, "no truth value"),
        (lambda: not col("a").is_null(), TypeError, "no truth value"),
        (lambda: col("a") > 1 & col("a"), TypeError, "in parentheses"),
        (lambda: col("a"), TypeError, "is a column, not a condition"),
        (lambda: np.ones(2, bool) & (col("a") > 1), TypeError, "two filter expressions"),
        (lambda: col("a") == col("b"), TypeError, "must be compared with values"),
        (lambda: col("a") == {1, 2}, TypeError, "use is_in"),
        (lambda: col("a") == [1, 2], ValueError, r"col\('a'\) has 2 values, and X has 1 row"),
        (lambda: col("a") == "x", TypeError, "has text, and the model's rows have integers"),
        (lambda: col("b").is_in("xy"), TypeError, "takes a collection"),
        (lambda: col("c") == 1, ValueError, "unknown attribute 'c'"),
        (lambda: row_id() == "x", TypeError, r"row_id\(\) has text"),
        (lambda: within_km("a", "b", center=(0, 0), km=1), TypeError, r"col\('b'\) has text"),
        (lambda: within_km("a", "a", center=(120, 0), km=1), ValueError, r"latitude of center must be in \[-90, 90\]"),
        (lambda: within_km("a", "a", center=(0, 0), km=-1), ValueError, "km must be in"),
        (lambda: within_km("a", "a", center=np.zeros((2, 2)), km=1), TypeError, "not a table"),
        (lambda: within_km("a", "a", center=[(51, 0), (48, 2)], km=1), TypeError, "could be two points"),
        (lambda: col("price") < 10**400, ValueError, "beyond the range of float64"),
        (lambda: col("stay") < "soon", ValueError, "must be durations, such as '1:30'"),
        (lambda: within_km("a", "a", center=([0, 0], [0, 0, 0]), km=1), ValueError, "equally many"),
    ],
)
def test_invalid_expression_names_the_cause(make_where, error, message):
    model = fit_attributes(a=[1, 2], b=["x", "y"], price=[0.5, 1.5], stay=np.array([1, 2], "m8[D]"))
    with pytest.raises(error, match=message):
        list_passing_rows(model, make_where())
