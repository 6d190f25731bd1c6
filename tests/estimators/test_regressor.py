import math
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hard_data import CASES, assert_same, make_dataset

import knn_native
from knn_native import KNeighborsRegressor, reference
from knn_native._utils import chunks

HOUSES = [[3, 10], [2, 5], [4, 15], [3, 2]]
PRICES = [300, 250, 400, 350]
ALGORITHMS = ["auto", "kd_tree", "brute"]


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "ball_tree"])
def test_small_example_matches_hand_computed_values(algorithm):
    model = KNeighborsRegressor(2, algorithm=algorithm).fit(HOUSES, PRICES)
    assert model.predict([[3, 8]]).tolist() == [275]
    assert_same(model.kneighbors([[3, 8]]), ([[2, math.sqrt(10)]], [[0, 1]]))
    model = KNeighborsRegressor(4, algorithm=algorithm).fit(HOUSES, PRICES)
    assert model.predict([[3, 8], [0, 0], [99, -4]]).tolist() == [325] * 3


@pytest.mark.parametrize("case", CASES)
def test_predictions_match_reference(isa, eager_threads, case):
    rows, queries = make_dataset(case, 200, 7, 6)
    y = np.random.default_rng(0).normal(size=200)
    expected = reference.predict(rows, y, queries, 11), *reference.kneighbors(rows, queries, 11)
    for algorithm, n_jobs in zip(ALGORITHMS, (1, 2, 3), strict=True):
        model = KNeighborsRegressor(11, algorithm=algorithm, n_jobs=n_jobs).fit(rows, y)
        assert_same((model.predict(queries), *model.kneighbors(queries)), expected)


@pytest.mark.parametrize("k", [1, 9, 40, 100])
@pytest.mark.parametrize("output_shape", [(), (1,), (3,)])
def test_predictions_are_independent_of_batch_size(monkeypatch, k, output_shape):
    rows, queries = make_dataset("gaussian", 100, 1024, 2)
    y = np.random.default_rng(0).standard_cauchy((100, *output_shape))
    model = KNeighborsRegressor(k).fit(rows, y)
    expected = np.array(reference.predict(rows, y, queries[:50], k))
    full_batch = model.predict(queries)
    assert_same([full_batch[:50]], [expected])
    for batch_size in 1, 2, 7:
        assert_same([model.predict(queries[:batch_size])], [expected[:batch_size]])
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 100)
    assert_same([model.predict(queries)], [full_batch])


@pytest.mark.parametrize("query_count", [1, 500])
def test_mean_of_equal_targets_is_exact(query_count):
    model = KNeighborsRegressor(10).fit(np.arange(20.0)[:, None], [5.00001] * 10 + [0] * 10)
    assert set(model.predict(np.zeros((query_count, 1)))) == {5.00001}


def test_boston_matches_r(answers):
    boston = answers("boston_r_fnn_knn_reg")
    X, y, is_test = np.array(boston["X"]), np.array(boston["y"]), np.array(boston["is_test"])
    for k, expected in boston["by_k"].items():
        model = KNeighborsRegressor(int(k)).fit(X[~is_test], y[~is_test])
        np.testing.assert_allclose(model.predict(X[is_test]), expected["test_pred"], rtol=0, atol=1e-12)
    distances, indices = model.kneighbors(X[is_test], 5)
    assert indices.tolist() == boston["knnx5_index"]
    np.testing.assert_allclose(distances, boston["knnx5_dist"], rtol=0, atol=1e-12)


def test_score_is_r_squared():
    model = KNeighborsRegressor(1).fit([[0], [1], [2]], [0, 1, 2])
    assert model.score([[0], [1], [2]], [0, 1, 5]) == pytest.approx(1 - 9 / 14)
    assert model.score([[0], [1], [2]], [0, 1, 5], sample_weight=[1, 1, 0]) == 1
    assert (model.score([[1], [1]], [1, 1]), model.score([[0], [1]], [1, 1])) == (1, 0)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_model_does_not_alias_inputs_or_results(algorithm):
    rows, queries = make_dataset("gaussian", 300, 5, 6)
    y = rows[:, 0].copy()
    model = KNeighborsRegressor(algorithm=algorithm).fit(rows, y)
    results = model.predict(queries), *model.kneighbors(queries)
    expected = [result.copy() for result in results]
    for array in rows, y, *results:
        array[:] = 0
    assert_same((model.predict(queries), *model.kneighbors(queries)), expected)


@pytest.mark.slow
def test_scratch_memory_is_independent_of_query_count():
    model = KNeighborsRegressor().fit(np.arange(100.0)[:, None], np.arange(100.0))

    def measure_scratch_bytes(query_count):
        queries = np.broadcast_to(np.int32(1), (query_count, 1))
        tracemalloc.start()
        result = model.predict(queries)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes - result.nbytes

    assert measure_scratch_bytes(10_000_000) < 1.1 * measure_scratch_bytes(2 * chunks.MAX_CHUNK_ROWS)


def test_auto_algorithm_depends_on_intrinsic_dimension():
    rng = np.random.default_rng(0)
    full_rank = rng.normal(size=(30_000, 24))
    low_rank = rng.normal(size=(30_000, 2)) @ rng.normal(size=(2, 24))
    assert KNeighborsRegressor().fit(full_rank, full_rank[:, 0]).algorithm_ == "brute"
    assert KNeighborsRegressor().fit(low_rank, low_rank[:, 0]).algorithm_ == "kd_tree"


def run_with_isa(name):
    code = "import knn_native; print(knn_native.build_info()['isa'])"
    environment = os.environ | {"KNN_NATIVE_ISA": name}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("name", knn_native.build_info()["available_isas"])
def test_environment_variable_selects_isa(name):
    assert run_with_isa(name).stdout.strip() == name


def test_unknown_isa_error_lists_available_isas():
    assert "KNN_NATIVE_ISA is 'sse9'; on this machine it can be baseline" in run_with_isa("sse9").stderr


def test_overflowing_score_is_negative_infinity():
    model = KNeighborsRegressor(1).fit([[0], [1]], [[5e149] * 2] * 2)
    assert model.score([[0], [1]], [[0, 0], [1e-4, 1e-4]]) == -np.inf
