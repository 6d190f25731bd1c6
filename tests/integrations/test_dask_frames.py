"""Dask frames whose partitions or row order change when they are optimised or computed again."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from hard_data import assert_same

import knn_native
from knn_native.dask import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors

# `assert_paired` mixes frames and arrays between `fit` and the queries.
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names", "ignore:X has feature names")

ROW_COUNT = 120
RNG = np.random.default_rng(0)
FEATURES = list("abcdef")
TABLE = pd.DataFrame(RNG.normal(size=(ROW_COUNT, 6)), columns=FEATURES, index=np.arange(ROW_COUNT) // 3)
TABLE = TABLE.assign(y=TABLE.a, key=RNG.integers(0, 7, ROW_COUNT), serial=RNG.permutation(ROW_COUNT))


def merge_lookup(table, **options):
    lookup = dd.from_dict({"key": range(7), "z": range(7)}, npartitions=2)
    return table.merge(lookup, on="key", **{"broadcast": False, **options})


REORDERINGS = {
    "merge": merge_lookup,
    "shuffle": lambda table: table.shuffle("key"),
    "set_index": lambda table: table.set_index("key"),
    "sort_values": lambda table: table.sort_values("key"),
    "drop_duplicates": lambda table: table.drop_duplicates(subset=["serial"]),
    "groupby": lambda table: table.groupby("serial").mean(split_out=2),
    "sample": lambda table: table.shuffle("key").sample(frac=0.5, random_state=0).query("key > 1"),
}
PARTITION_DEPENDENT_REORDERINGS = {
    "task shuffle": lambda table: merge_lookup(table, shuffle_method="tasks"),
    "broadcast join": lambda table: merge_lookup(table, broadcast=True),
    "groupby": lambda table: table.groupby("serial").mean(),
}
SEPARATED_INPUTS = {
    "arrays": lambda table: (table[FEATURES].values, table.y.values),
    "frame and array": lambda table: (table[FEATURES], table.y.to_dask_array()),
    "y in memory": lambda table: (table[FEATURES], table.y.compute().to_numpy()),
    "X in memory": lambda table: (table[FEATURES].compute(), table.y),
}


@pytest.fixture
def table():
    return dd.from_pandas(TABLE, npartitions=3)


@pytest.fixture(scope="module")
def parquet_table(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parquet")
    dd.from_pandas(TABLE, npartitions=6).to_parquet(directory)
    return dd.read_parquet(directory)


def assert_paired(X, y, **options):
    """Check `fit` and `score` separately, so that their errors cannot cancel."""
    model = KNeighborsRegressor(1, **options).fit(X, y)
    queries = TABLE[FEATURES].to_numpy()
    is_training_row = model.kneighbors(queries)[0][:, 0] == 0
    assert is_training_row.sum() == model.n_samples_fit_
    assert_same([model.predict(queries).ravel()[is_training_row]], [TABLE.y.to_numpy()[is_training_row]])
    assert KNeighborsRegressor(1).fit(queries, TABLE.y).score(X, y) == 1


def concatenate_partitions(*partitions):
    return dd.from_delayed(
        [dask.delayed(partition) for partition in partitions], meta=partitions[0][:0], verify_meta=False
    )


def make_reordering_source():
    """Return a frame whose rows rotate on each computation, and a list with one entry per computation."""
    calls = []

    def rotate_rows(partition):
        calls.append(None)
        return partition.iloc[np.roll(np.arange(len(partition)), len(calls))]

    return dd.from_pandas(TABLE, npartitions=1).map_partitions(rotate_rows, meta=TABLE[:0]), calls


@pytest.mark.parametrize("name", REORDERINGS)
def test_reordered_frame_columns_stay_paired(table, name):
    reordered = REORDERINGS[name](table)
    assert_paired(reordered[FEATURES], reordered.y)


@pytest.mark.parametrize(
    "derive_targets",
    [
        lambda table: table[["y"]],
        lambda table: (table.y + table.a) / 2,
        lambda table: table.y.repartition(npartitions=2),
    ],
    ids=["frame", "arithmetic", "repartitioned"],
)
def test_derived_targets_stay_paired(table, derive_targets):
    merged = merge_lookup(table)
    assert_paired(merged[FEATURES], derive_targets(merged), scale="standard")


def test_slices_of_one_shuffled_array_stay_paired(table):
    values = merge_lookup(table)[[*FEATURES, "y"]].values
    assert_paired(values[:, :-1], values[:, -1])


def test_sample_weight_stays_paired(table):
    merged = merge_lookup(table)
    model = KNeighborsClassifier(1).fit(TABLE[FEATURES], TABLE.a > 0)
    assert model.score(merged[FEATURES], merged.a > 1, sample_weight=(merged.a > 1) * 1.0) == 1


def test_in_memory_sample_weight_is_rejected_after_shuffle(table):
    merged = merge_lookup(table)
    model = KNeighborsRegressor(1).fit(TABLE[FEATURES], TABLE.y)
    with pytest.raises(ValueError, match="cannot pair the rows of X with sample_weight"):
        model.score(merged[FEATURES], merged.y, sample_weight=np.arange(ROW_COUNT))


@pytest.mark.parametrize("name", SEPARATED_INPUTS)
def test_separately_shuffled_inputs_are_rejected(table, name):
    with pytest.raises(ValueError, match=r"cannot pair .* frame\.persist\(\)"):
        KNeighborsRegressor().fit(*SEPARATED_INPUTS[name](merge_lookup(table)))


@pytest.mark.parametrize("name", SEPARATED_INPUTS)
def test_persisted_shuffle_inputs_are_paired(table, name):
    assert_paired(*SEPARATED_INPUTS[name](table.shuffle("key").persist()))


@pytest.mark.parametrize("name", ["arrays", "y in memory"])
def test_inputs_sorted_on_unique_values_are_paired(table, name):
    assert_paired(*SEPARATED_INPUTS[name](table.sort_values("serial")))


def test_unrelated_frames_are_paired_by_position(table):
    targets = pd.Series(TABLE.y.to_numpy(), index=np.arange(ROW_COUNT)[::-1])
    assert_paired(table[FEATURES], dd.from_pandas(targets, npartitions=4, sort=False))


@pytest.mark.parametrize("estimator_class", [NearestNeighbors, KNeighborsRegressor])
def test_scaled_fit_computes_input_once(estimator_class):
    source, calls = make_reordering_source()
    estimator_class(scale="standard").fit(source[FEATURES], source.y)
    assert len(calls) == 1


def test_nondeterministic_source_columns_stay_paired():
    source, _ = make_reordering_source()
    assert_paired(source[FEATURES], source.y)


@pytest.mark.slow
def test_peer_to_peer_shuffles_are_paired_or_rejected(table):
    with Client(n_workers=2, threads_per_worker=1, processes=False, host="tcp://127.0.0.1", dashboard_address=None):
        for name in "merge", "shuffle":
            reordered = REORDERINGS[name](table)
            assert_paired(reordered[FEATURES], reordered.y, scale="standard")
            with pytest.raises(ValueError, match="cannot pair"):
                KNeighborsRegressor().fit(*SEPARATED_INPUTS["arrays"](reordered))
        assert_paired(*SEPARATED_INPUTS["arrays"](table.sort_values("serial")))
        assert_paired(*SEPARATED_INPUTS["arrays"](merge_lookup(table).persist()))


@pytest.mark.parametrize(
    "transform",
    [lambda table: table, lambda table: table[table.key > 2], lambda table: table.repartition(npartitions=4)],
    ids=["projection", "filter", "repartition"],
)
def test_parquet_frames_are_paired(parquet_table, transform):
    transformed = transform(parquet_table)
    assert_paired(transformed[FEATURES], transformed.y)


def test_lazy_parquet_queries_return_all_rows(parquet_table):
    lazy_rows, rows = parquet_table[FEATURES] * 2, TABLE[FEATURES] * 2
    assert len(lazy_rows.to_delayed()) < lazy_rows.npartitions
    expected = knn_native.NearestNeighbors(2).fit(rows).kneighbors(rows)
    assert_same(dask.compute(*NearestNeighbors(2).fit(lazy_rows).kneighbors(lazy_rows)), expected)


def test_centred_parquet_features_accept_targets_in_memory(parquet_table):
    features = parquet_table[FEATURES[::-1]]
    centered = features - features.mean()
    assert KNeighborsRegressor(1).fit(centered, TABLE.y).score(centered, TABLE.y) == 1


@pytest.mark.parametrize("name", PARTITION_DEPENDENT_REORDERINGS)
def test_parquet_arrays_with_partition_dependent_order_are_rejected(parquet_table, name):
    reordered = PARTITION_DEPENDENT_REORDERINGS[name](parquet_table)
    with pytest.raises(ValueError, match="cannot pair"):
        KNeighborsRegressor().fit(*SEPARATED_INPUTS["arrays"](reordered))


LABEL_PARTITIONS = {
    "large integers and floats": [pd.Series([2**53 + 1, 2**53 + 3]), pd.Series([1.0, 2.0])],
    "signed and unsigned": [pd.Series([-1, 2**62 + 1]), pd.Series([2**63 + 1, 2**63 + 2], dtype="uint64")],
    "differing categories": [pd.Series(["b", "a"], dtype="category"), pd.Series(["c", "b"], dtype="category")],
    "arrow strings": [pd.Series(labels, dtype="string[pyarrow]") for labels in (["a", "b"], [], ["long", "a"])],
}


@pytest.mark.parametrize("name", LABEL_PARTITIONS)
def test_labels_keep_their_values_across_partitions(name):
    partitions = LABEL_PARTITIONS[name]
    expected = [label for partition in partitions for label in partition.tolist()]
    rows, labels = np.arange(4)[:, None], concatenate_partitions(*partitions)
    model = KNeighborsClassifier(1).fit(da.from_array(rows, (3, 1)), labels)
    assert model.predict(rows).tolist() == expected
    assert model.score(rows, labels) == 1


def test_label_columns_preserve_dtypes():
    labels = pd.DataFrame({"large": [2**53 + 1, 2**53 + 3, 1, 2], "float": [1.0, 2.0, 3.0, 4.0]})
    rows, lazy_labels = np.arange(4)[:, None], dd.from_pandas(labels, npartitions=2)
    model = KNeighborsClassifier(1).fit(rows, lazy_labels)
    assert model.predict(rows)[:, 0].tolist() == labels.large.tolist()
    assert model.score(rows, lazy_labels) == 1
