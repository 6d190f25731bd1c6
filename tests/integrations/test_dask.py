import gc
import os
import signal
import time
from collections import Counter
from functools import partial
from unittest import mock

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from distributed import Client, LocalCluster, get_worker, stealing, wait
from hard_data import assert_same, make_dataset
from scipy.sparse import csr_matrix

import knn_native
import knn_native.dask

# Includes empty shards, shards with fewer than k rows, and more shards than one merge task accepts.
CHUNKS = (0, 3, 150, 0, 1, 46, *[20] * 10)
X, QUERIES = make_dataset("grid", sum(CHUNKS), 30, 3)
Y = np.random.default_rng(0).normal(size=(len(X), 2))
LABELS = np.array(list("abcdefgh"))[np.arange(len(X))[:, None] * [1, 3] // 50 % 8]  # no shard has every class


@pytest.fixture(scope="module")
def cluster():
    # Starting workers sets OMP_NUM_THREADS in this process too.
    with (
        mock.patch.dict(os.environ),
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as local_cluster,
    ):
        yield local_cluster


@pytest.fixture(params=["local", pytest.param("cluster", marks=pytest.mark.slow)])
def scheduler(request):
    if request.param == "local":
        yield
    else:
        with Client(request.getfixturevalue("cluster")):
            yield


def fit_sharded_and_local(class_name, y, **options):
    lazy_targets = None if y is None else da.from_array(y, 64)
    sharded = getattr(knn_native.dask, class_name)(7, **options).fit(da.from_array(X, (CHUNKS, 2)), lazy_targets)
    local = getattr(knn_native, class_name)(7, **options).fit(X, y)
    return sharded, local


@pytest.mark.parametrize(
    ("class_name", "y", "options"),
    [
        ("NearestNeighbors", None, {"metric": "cosine"}),
        ("KNeighborsRegressor", Y[:, 0], {}),
        ("KNeighborsRegressor", Y, {"weights": "distance", "p": 1}),
        ("KNeighborsClassifier", LABELS[:, 0], {"weights": "distance", "feature_weights": [1, 2, 3]}),
        ("KNeighborsClassifier", LABELS, {}),
    ],
)
def test_results_match_local_estimator_bitwise(scheduler, class_name, y, options):
    sharded, local = fit_sharded_and_local(class_name, y, **options)
    lazy_queries = da.from_array(QUERIES, ((10, 0, 20), 3))
    for method in {"kneighbors", "predict", "predict_proba"} & set(dir(local)):
        lazy_result = getattr(sharded, method)(lazy_queries)
        assert dask.is_dask_collection(lazy_result[0])
        assert_same(
            [dask.compute(lazy_result)[0], getattr(sharded, method)(QUERIES)], [getattr(local, method)(QUERIES)] * 2
        )
    assert_same(sharded.kneighbors(QUERIES, len(X)), local.kneighbors(QUERIES, len(X)))
    if y is not None:
        assert sharded.score(lazy_queries, da.from_array(y[:30])) == local.score(QUERIES, y[:30])


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("scale", ["standard", "minmax"])
def test_frames_of_unknown_length_are_scaled_globally(scheduler, scale):
    rows = make_dataset("timestamps", 300, 1, 3)[0]
    table = (
        pd.DataFrame(rows, columns=["a", "b", "c"]).assign(flat=0.1, y=rows[:, 1]).sort_values("b", ignore_index=True)
    )
    filtered_table, lazy_table = table[table.b > -0.3], dd.from_pandas(table, npartitions=5).query("b > -0.3")
    local = knn_native.KNeighborsRegressor(scale=scale).fit(filtered_table.drop(columns="y"), filtered_table.y)
    sharded = knn_native.dask.KNeighborsRegressor(scale=scale)
    for y in lazy_table.y, filtered_table.y.to_numpy():
        sharded.fit(lazy_table.drop(columns="y"), y)
        assert_same(
            dask.compute(*sharded.kneighbors(lazy_table.drop(columns="y"))),
            local.kneighbors(filtered_table.drop(columns="y")),
        )
        assert_same([sharded.predict(rows[:, [0, 1, 2, 2]])], [local.predict(rows[:, [0, 1, 2, 2]])])
    with pytest.raises(ValueError, match="same order"):
        sharded.predict(lazy_table[["b", "a", "c", "flat"]])


@pytest.mark.parametrize("scale", ["standard", "minmax"])
@pytest.mark.parametrize("case", ["integers", "float32", "huge", "tiny"])
def test_scaling_matches_local_estimator_bitwise(scheduler, scale, case):
    rng = np.random.default_rng(0)
    shape = (sum(CHUNKS), 6)
    rows = {
        "integers": rng.integers(0, 5, shape),  # with many ties, a 1-ULP error changes the neighbours
        "float32": rng.normal(100, 1, shape).astype(np.float32),
        "huge": rng.normal(size=shape) * 1e200,
        "tiny": rng.normal(size=shape) * 1e-200,
    }[case]
    sharded = knn_native.dask.NearestNeighbors(scale=scale).fit(da.from_array(rows, (CHUNKS, 4)))
    assert_same(sharded.kneighbors(rows), knn_native.NearestNeighbors(scale=scale).fit(rows).kneighbors(rows))


def with_last_value(values, value, dtype=object):
    changed = values.astype(dtype)
    changed.flat[-1] = value
    return changed


def mask_last_value(values):
    return np.ma.masked_array(values, with_last_value(np.zeros(values.shape), True, bool))


def to_frame(rows, names="abc"):
    return pd.DataFrame(rows, columns=list(names))


# Conversions of X or y to valid and invalid input types.
COMMON_CONVERTERS = {
    "list": lambda values: values.tolist(),
    "tuple": lambda values: tuple(values.tolist()),
    "objects": lambda values: values.astype(object),
    "int8": lambda values: values.astype(np.int8),
    "bool": lambda values: values > 1,
    "big-endian": lambda values: values.astype(">f8"),
    "nothing masked": np.ma.masked_array,
    "masked": mask_last_value,
    "sparse": csr_matrix,
    "nan": lambda values: with_last_value(values, np.nan, float),
    "infinity": lambda values: with_last_value(values, np.inf, float),
    "too large": lambda values: with_last_value(values, 1e200, float),
    "complex": lambda values: with_last_value(values, 1j, complex),
    "a None": lambda values: with_last_value(values, None),
    "a dict": lambda values: with_last_value(values, {}),
    "a string value": lambda values: with_last_value(values, "a"),
    "a string in a list": lambda values: with_last_value(values, "a").tolist(),
    "text": lambda values: values.astype(str),
    "dates": lambda values: values.astype(int).astype("datetime64[D]"),
    "ragged": lambda values: [*values.tolist()[:-1], [1, 2]],
    "empty list": lambda values: [],
    "no rows": lambda values: values[:0],
    "fewer rows": lambda values: values[:-1],
    "one more axis": lambda values: values[..., None],
    "0-d": lambda values: np.array(1.0),
    "scalar": lambda values: 1,
    "string": lambda values: "data.csv",
    "iterator": iter,
}
ROW_CONVERTERS = COMMON_CONVERTERS | {
    "pandas": to_frame,
    "polars": lambda rows: pl.DataFrame(rows, schema=list("abc"), orient="row"),
    "swapped names": lambda rows: to_frame(rows, "bac"),
    "other names": lambda rows: to_frame(rows, "abd"),
    "mixed frame": lambda rows: to_frame(rows).astype({"a": bool, "b": "Int64"}),
    "frame with a missing value": lambda rows: to_frame(with_last_value(rows, np.nan, float)).astype("Int64"),
    "frame with dates": lambda rows: to_frame(rows).assign(c=pd.Timestamp(0)),
    "polars with dates": lambda rows: pl.DataFrame(rows).cast({"column_0": int}).cast({"column_0": pl.Date}),
    "list of Series": lambda rows: [row for _, row in to_frame(rows, "bac").iterrows()],
    "dicts": lambda rows: to_frame(rows).to_dict("records"),
    "Series": lambda rows: to_frame(rows).a,
    "1-d": lambda rows: rows[:, 0],
    "narrow": lambda rows: rows[:, :2],
    "no columns": lambda rows: rows[:, :0],
}
TARGET_CONVERTERS = COMMON_CONVERTERS | {
    "None": lambda y: None,
    "fractions": lambda y: y + 0.5,
    "Series": pd.Series,
    "polars": pl.Series,
    "categories": lambda y: pd.Series(y).astype(str).astype("category"),
    "nullable": lambda y: pd.Series(y, dtype="Int64"),
    "nullable with a missing value": lambda y: pd.Series(with_last_value(y, None), dtype="Int64"),
    "strings with a missing value": lambda y: pd.Series(with_last_value(y.astype(str), None)),
    "strings and nan": lambda y: with_last_value(y.astype(str), np.nan).tolist(),
    "large integers": lambda y: [[2**63, 2**63 + 1, -1, 0][int(label)] for label in y],
    "two outputs": lambda y: np.column_stack([y, y[::-1]]),
    "frame": lambda y: pd.DataFrame({"a": y, "b": y[::-1]}),
    "no outputs": lambda y: np.empty((len(y), 0)),
    "3-d": lambda y: y[:, None, None],
}
OPTIONS = [{}, {"scale": "standard"}, {"scale": "minmax"}, {"metric": "cosine"}, {"feature_weights": {0: 2}}]


def split_into_random_blocks(values, rng):
    """Convert NumPy or pandas `values` to a Dask collection, whose blocks may be empty or of unknown length."""
    if isinstance(values, pd.DataFrame | pd.Series):
        return dd.from_pandas(values, npartitions=int(rng.integers(1, 4)))
    if not isinstance(values, np.ndarray):
        return values
    boundaries = [np.sort(rng.integers(0, size + 1, 2 if axis == 0 else 0)) for axis, size in enumerate(values.shape)]
    chunks = [
        tuple(np.diff([0, *axis_boundaries, size]).tolist())
        for axis_boundaries, size in zip(boundaries, values.shape, strict=True)
    ]
    if values.ndim == 2 and values.shape[1] > 1 and rng.random() < 0.5:
        chunks[1] = (1, values.shape[1] - 1)
    return da.from_array(values, tuple(chunks), asarray=False)


def collect_outcomes(module, class_name, options, inputs, convert):
    """Return each method's result or exception type, and the fitted attributes."""

    def call_method(method, *names):
        try:
            result = method(*(convert(inputs[name]()) for name in names))
            return "fitted" if result is model else dask.compute(result)[0]
        except (TypeError, ValueError) as error:
            return type(error)

    model = getattr(module, class_name)(3, **options)
    results = {"fit": call_method(model.fit, "X", "y")}
    for method in {"kneighbors", "predict", "predict_proba"} & set(dir(model)):
        results[method] = call_method(getattr(model, method), "queries")
    if hasattr(model, "score"):
        results["score"] = call_method(model.score, "queries", "y_true", "weights")
    return results | {name: getattr(model, name, None) for name in ("classes_", "feature_names_in_", "n_samples_fit_")}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A column-vector y", "ignore::RuntimeWarning", "ignore:X .* feature names")
@pytest.mark.parametrize("class_name", ["NearestNeighbors", "KNeighborsRegressor", "KNeighborsClassifier"])
@pytest.mark.parametrize("varied_input", ["X", "y", "queries", "y_true", "weights"])
def test_input_validation_matches_local_estimator(class_name, varied_input):
    if class_name == "NearestNeighbors" and varied_input in ("y_true", "weights"):
        pytest.skip("NearestNeighbors has no score method")
    rng = np.random.default_rng(list(f"{class_name} {varied_input}".encode()))
    for name, converter in (ROW_CONVERTERS if varied_input in ("X", "queries") else TARGET_CONVERTERS).items():
        shapes = {"X": (12, 3), "y": 12, "queries": (10, 3), "y_true": 10, "weights": 10}
        arrays = {input_name: rng.integers(0, 4, shape).astype(float) for input_name, shape in shapes.items()}
        converters = dict.fromkeys(shapes, np.copy) | {"X": to_frame, varied_input: converter}
        inputs = {input_name: partial(converters[input_name], arrays[input_name]) for input_name in shapes}
        options = OPTIONS[rng.integers(len(OPTIONS))]
        expected = collect_outcomes(knn_native, class_name, options, inputs, lambda values: values)
        for lazy_probability in rng.choice([0, 0.5]), 1:

            def convert_input(values, lazy_probability=lazy_probability):
                return split_into_random_blocks(values, rng) if rng.random() < lazy_probability else values

            with dask.config.set({"scheduler": "sync", "dataframe.convert-string": False}):
                actual = collect_outcomes(knn_native.dask, class_name, options, inputs, convert_input)
            np.testing.assert_equal(actual, expected, err_msg=f"{name}, {options}, {lazy_probability=}")


@pytest.mark.parametrize("options", OPTIONS)
def test_magnitude_limit_matches_local_estimator(options):
    inputs = {"X": lambda: with_last_value(X, 1e200, float), "y": lambda: None, "queries": lambda: QUERIES}
    np.testing.assert_equal(
        collect_outcomes(
            knn_native.dask, "NearestNeighbors", options, inputs, lambda rows: rows if rows is None else da.array(rows)
        ),
        collect_outcomes(knn_native, "NearestNeighbors", options, inputs, lambda rows: rows),
    )


@pytest.mark.parametrize(
    "options", [{"n_neighbors": None}, {"n_neighbors": "auto"}, {"radius": -1}, {"feature_weights": "auto"}]
)
def test_parameter_validation_matches_local_estimator(options):
    def try_fit(module, rows):
        try:
            return module.NearestNeighbors(**options).fit(rows).n_samples_fit_
        except (TypeError, ValueError) as error:
            return repr(error)

    assert try_fit(knn_native.dask, da.from_array(X)) == try_fit(knn_native, X)


def test_row_limit_applies_per_block(monkeypatch):
    monkeypatch.setattr(knn_native._validation.limits, "MAX_ROWS", len(X) - 1)
    assert knn_native.dask.NearestNeighbors().fit(da.from_array(X, 100)).n_samples_fit_ == len(X)
    with pytest.raises(ValueError, match="the limit is 399"):
        knn_native.dask.NearestNeighbors().fit(da.from_array(X))


@pytest.mark.parametrize(
    "options", [{"ties": "all"}, {"scale": "robust"}, {"n_neighbors": "auto"}, {"feature_weights": "auto"}]
)
def test_unsupported_options_raise_at_fit(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        knn_native.dask.KNeighborsRegressor(**options).fit(da.from_array(X), Y)


@pytest.mark.parametrize("name", ["ids", "attributes", "groups", "times", "where", "remove"])
def test_row_metadata_raises_not_implemented_error(name):
    model = knn_native.dask.KNeighborsRegressor().fit(da.from_array(X), Y)
    column = np.arange(len(X))
    calls = {
        "attributes": lambda: model.fit(da.from_array(X), Y, attributes={"zone": column}),
        "where": lambda: model.predict(QUERIES, where=column > 9),
        "remove": lambda: model.remove([0]),
    }
    with pytest.raises(NotImplementedError, match=f"does not support {name}"):
        calls.get(name, lambda: model.fit(da.from_array(X), Y, **{name: column}))()


def test_median_with_kernel_weights_matches_local_estimator():
    options = {"aggregate": "median", "weights": "tricube"}
    rows = da.from_array(X, (40, -1))
    sharded, local = knn_native.dask.KNeighborsRegressor(**options), knn_native.KNeighborsRegressor(**options)
    assert_same([sharded.fit(rows, Y).predict(QUERIES)], [local.fit(X, Y).predict(QUERIES)])


def test_linear_aggregate_raises_value_error():
    sharded = knn_native.dask.KNeighborsRegressor().fit(da.from_array(X), Y)
    with pytest.raises(ValueError, match="not 'linear'"):
        sharded.set_params(aggregate="linear").predict(QUERIES)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_unknown_length_blocks_are_aligned_with_targets(scheduler):
    rows, y = dd.from_pandas(to_frame(X), npartitions=2), da.from_array(Y[:, 0], ((7, len(X) - 7),))
    sharded, local = knn_native.dask.KNeighborsRegressor(), knn_native.KNeighborsRegressor()
    assert_same([sharded.fit(rows, y).predict(QUERIES)], [local.fit(X, Y[:, 0]).predict(QUERIES)])


def test_invalid_value_error_reports_block():
    rows = X.astype(float)
    rows[103, 1] = np.nan
    with pytest.raises(ValueError, match="block 1, X at row 3, column 1"):
        knn_native.dask.NearestNeighbors().fit(da.from_array(rows, (100, 3)))


def test_target_length_mismatch_raises_value_error():
    with pytest.raises(ValueError, match="400 rows and y has 9"):
        knn_native.dask.KNeighborsRegressor().fit(da.from_array(X), Y[:9])


@pytest.mark.slow
def test_worker_failure_during_query_preserves_results(cluster, tmp_path):
    def kill_worker_once(distances):
        if len(distances) and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return np.ones_like(distances)

    with Client(cluster) as client:
        sharded, local = fit_sharded_and_local("KNeighborsRegressor", Y[:, 0])
        assert all(client.has_what().values())
        predicted = sharded.set_params(weights=kill_worker_once).predict(da.from_array(QUERIES, (3, 3))).compute()
        assert (tmp_path / "killed").exists()
        assert_same([predicted, sharded.predict(QUERIES)], [local.predict(QUERIES)] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("shard_count", [1, 3, 9])
def test_queries_do_not_transfer_shards(cluster, shard_count):
    rows = da.random.default_rng(0).normal(size=(shard_count * 100, 40), chunks=(100, 40))
    with Client(cluster) as client:
        client.wait_for_workers(2)
        model = knn_native.dask.NearestNeighbors().fit(rows)
        # The queries are larger than the shards, so by default the scheduler would transfer the shards.
        queries = da.random.default_rng(1).normal(size=(8000, 40), chunks=(1000, 40)).persist()
        (model.kneighbors(queries)[1] + 1).sum().compute()
        shards = client.futures_of(model._get_model().training_set.index.shards)
        assert [len(workers) for workers in client.who_has(shards).values()] == [1] * shard_count
        transferred_keys = client.run(
            lambda dask_worker: [key for entry in dask_worker.transfer_outgoing_log for key in entry["keys"]]
        )
        assert not {shard.key for shard in shards} & {key for keys in transferred_keys.values() for key in keys}


@pytest.mark.slow
def test_shard_tasks_are_exempt_from_work_stealing_by_idle_worker(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        model = knn_native.dask.KNeighborsRegressor().fit(da.from_array(X), Y[:, 0])
        (shard,) = model._get_model().training_set.index.shards
        (shard_worker,) = client.who_has(client.futures_of(shard))[shard.key]

        def get_worker_address(shard, task_index):
            time.sleep(0.2)  # exceeds the shard's transfer time, so the task is eligible for work stealing
            return get_worker().address

        assert set(
            dask.compute(*(dask.delayed(get_worker_address)(shard, task_index) for task_index in range(12)))
        ) == {shard_worker}


@pytest.mark.slow
def test_scheduler_state_is_restored_after_model_deletion(cluster):
    def get_scheduler_settings(dask_scheduler):
        return set(stealing.fast_tasks), set(dask_scheduler.plugins)

    def get_restricted_keys(dask_scheduler):
        return {key for key, task in dask_scheduler.tasks.items() if task.worker_restrictions}

    def wait_for_plugin_removal():
        deadline = time.monotonic() + 10
        while "knn_native-placement" in client.run_on_scheduler(get_scheduler_settings)[1]:
            assert time.monotonic() < deadline
            gc.collect()
            time.sleep(0.05)

    with Client(cluster) as client:
        wait_for_plugin_removal()  # an earlier test may have registered the plugin
        original_settings = client.run_on_scheduler(get_scheduler_settings)
        for _ in range(2):
            first_model, second_model = (
                knn_native.dask.KNeighborsRegressor().fit(da.from_array(X), Y[:, 0]) for _ in range(2)
            )
            first_model.predict(da.from_array(QUERIES, (10, 3))).compute()
            del first_model
            unrelated_array = da.concatenate([da.ones(4, chunks=2), da.zeros(4, chunks=2)]).persist()
            wait(unrelated_array)
            assert not client.run_on_scheduler(get_restricted_keys) & {
                future.key for future in client.futures_of(unrelated_array)
            }
            assert client.run_on_scheduler(get_scheduler_settings) == (
                original_settings[0],
                original_settings[1] | {"knn_native-placement"},
            )
            del second_model
            wait_for_plugin_removal()
            assert client.run_on_scheduler(get_scheduler_settings) == original_settings


@pytest.mark.slow
def test_scheduler_blocking_plugins_warns_and_predicts():
    scheduler_options = {"blocked_handlers": ["register_scheduler_plugin"]}
    options = {
        "processes": False,
        "n_workers": 1,
        "host": "tcp://127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": scheduler_options,
    }
    with LocalCluster(**options) as local_cluster, Client(local_cluster):
        with pytest.warns(UserWarning, match="may copy shards"):
            sharded, local = fit_sharded_and_local("KNeighborsRegressor", Y[:, 0])
        assert_same([sharded.predict(QUERIES)], [local.predict(QUERIES)])


@pytest.mark.slow
def test_shards_are_balanced_regardless_of_input_placement(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        rows = client.persist(da.from_array(X, (100, 3)), workers=next(iter(client.nthreads())))
        with dask.annotate(workers=next(iter(client.nthreads()))):
            model = knn_native.dask.NearestNeighbors().fit(rows)
        shard_workers = client.who_has(client.futures_of(model._get_model().training_set.index.shards)).values()
        assert sorted(Counter(worker for workers in shard_workers for worker in workers).values()) == [2, 2]
        assert_same(model.kneighbors(QUERIES), knn_native.NearestNeighbors().fit(X).kneighbors(QUERIES))
