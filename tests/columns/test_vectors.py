"""Columns of vectors as X."""

import numpy as np
import pytest
from hard_data import assert_same

from knn_native import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from knn_native._columns.vectors import unpack_vectors

pa = pytest.importorskip("pyarrow")
pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pytestmark = pytest.mark.filterwarnings("error")

ROWS = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)
TARGETS = np.arange(40) % 3


def to_arrow(vectors, list_type=pa.list_):
    """Return a slice, so that the array has an offset."""
    padded = [[9.0] * 5, *(None if vector is None else list(vector) for vector in vectors), [9.0] * 5]
    return pa.array(padded, list_type(pa.float32()))[1:-1]


def to_fixed_arrow(vectors):
    return to_arrow(vectors, lambda value_type: pa.list_(value_type, 5))


def split_chunks(array):
    return pa.chunked_array([array[:2], array[:0], array[2:]])


def to_polars(vectors, dtype):
    padded = [[9.0] * 5, *(None if vector is None else [float(value) for value in vector] for vector in vectors)]
    return pl.Series("vector", padded, dtype)[1:]


def to_pandas(vectors):
    return pd.Series(list(vectors), dtype=object, name="vector")


VARIABLE_SIZE_SOURCES = {
    "arrow list": to_arrow,
    "arrow large list": lambda vectors: to_arrow(vectors, pa.large_list),
    "arrow chunked list": lambda vectors: split_chunks(to_arrow(vectors)),
    "arrow table": lambda vectors: pa.table({"vector": to_arrow(vectors)}),
    "polars list": lambda vectors: to_polars(vectors, pl.List(pl.Float32)),
    "polars list frame": lambda vectors: to_polars(vectors, pl.List(pl.Float32)).to_frame(),
    "pandas arrays": to_pandas,
    "pandas frame": lambda vectors: to_pandas(vectors).to_frame(),
    "pandas arrow": lambda vectors: pd.Series(pd.arrays.ArrowExtensionArray(to_arrow(vectors))),
    "pandas arrow frame": lambda vectors: pd.DataFrame({"vector": pd.arrays.ArrowExtensionArray(to_arrow(vectors))}),
}
SOURCES = VARIABLE_SIZE_SOURCES | {
    "arrow fixed": to_fixed_arrow,
    "arrow chunked fixed": lambda vectors: split_chunks(to_fixed_arrow(vectors)),
    "arrow record batch": lambda vectors: pa.record_batch({"vector": to_fixed_arrow(vectors)}),
    "polars array": lambda vectors: to_polars(vectors, pl.Array(pl.Float32, 5)),
    "polars array frame": lambda vectors: to_polars(vectors, pl.Array(pl.Float32, 5)).to_frame(),
}


def run_queries(convert):
    regressor = KNeighborsRegressor(3).fit(convert(ROWS[:30]), TARGETS[:30])
    regressor.partial_fit(convert(ROWS[30:]), TARGETS[30:])
    classifier = KNeighborsClassifier(3, metric="cosine").fit(convert(ROWS), TARGETS)
    neighbors = NearestNeighbors(3, radius=2).fit(convert(ROWS))
    results = [regressor.n_features_in_, hasattr(regressor, "feature_names_in_")]
    for query_count in 1, 5, 20:
        queries = convert(ROWS[:query_count] / 2)
        results += [
            regressor.predict(queries),
            regressor.predict(queries, where=TARGETS > 0),
            *regressor.predict_interval(queries, 0.5),
            classifier.predict_proba(queries),
            *neighbors.kneighbors(queries),
            *neighbors.radius_neighbors(queries),
        ]
    return results


@pytest.mark.parametrize("source", SOURCES)
def test_results_equal_those_of_the_array(source):
    assert_same(run_queries(SOURCES[source]), run_queries(np.asarray))


def test_pandas_lists_equal_the_array():
    assert_same(run_queries(lambda rows: to_pandas(rows.tolist())), run_queries(lambda rows: rows.astype(float)))


@pytest.mark.parametrize("source", SOURCES)
def test_float32_is_kept(source):
    assert_same([unpack_vectors(SOURCES[source](ROWS))], [ROWS])


@pytest.mark.parametrize("source", [name for name in SOURCES if "chunked" not in name and "arrow" in name])
def test_arrow_memory_is_shared(source):
    column = SOURCES[source](ROWS)
    assert np.shares_memory(unpack_vectors(column), unpack_vectors(column))


@pytest.mark.parametrize("source", ["polars array", "polars list"])
def test_polars_memory_is_shared(source):
    column = SOURCES[source](ROWS).rechunk()
    assert np.shares_memory(unpack_vectors(column), unpack_vectors(column))


@pytest.mark.parametrize("row_index", [0, 13])
@pytest.mark.parametrize("source", SOURCES)
def test_null_vector_error_names_the_row(source, row_index):
    vectors = list(ROWS)
    vectors[row_index] = None
    for method in NearestNeighbors().fit, NearestNeighbors().fit(ROWS).kneighbors:
        with pytest.raises(ValueError, match=f"X at row {row_index}: the vector is missing"):
            method(SOURCES[source](vectors))


@pytest.mark.parametrize("source", VARIABLE_SIZE_SOURCES)
def test_ragged_length_error_names_the_row(source):
    vectors = [*ROWS[:13], ROWS[13, :4], np.append(ROWS[14], np.float32(1))]  # the total is still 15 * 5
    for method in NearestNeighbors().fit, NearestNeighbors().fit(ROWS).kneighbors:
        with pytest.raises(ValueError, match="X at row 13: the vector has length 4 and the first has length 5"):
            method(SOURCES[source](vectors))


@pytest.mark.parametrize("make_column", [pa.array, pl.Series, pd.Series, lambda cells: pa.table({"vector": cells})])
def test_null_element_error_names_the_row_and_column(make_column):
    with pytest.raises(ValueError, match="X at row 1, column 2: the value is missing"):
        NearestNeighbors(1).fit(make_column([[1, 2, 3], [4, 5, None]]))


@pytest.mark.parametrize("source", ["arrow list", "arrow fixed", "polars list", "polars array"])
def test_empty_column_has_no_results(source):
    assert NearestNeighbors(3).fit(ROWS).kneighbors(SOURCES[source]([]))[1].shape == (0, 3)


def test_scalar_among_vectors_error_names_the_row():
    with pytest.raises(TypeError, match="X at row 1: expected a list or an array, got str"):
        NearestNeighbors(1).fit(pd.Series([[1, 2], "ab"]))


def test_stream_of_vectors_is_read_without_a_warning():
    duckdb = pytest.importorskip("duckdb")
    relation = duckdb.connect().from_arrow(pa.table({"vector": to_fixed_arrow(ROWS)}))
    assert_same(NearestNeighbors().fit(relation).kneighbors(relation), NearestNeighbors().fit(ROWS).kneighbors(ROWS))


def test_series_index_labels_the_explanation():
    column = pd.Series([[0, 0], [5, 5]], index=["near", "far"])
    assert KNeighborsRegressor(1).fit(column, [1, 2]).explain([1, 1]).row_labels == ["near"]
