"""`save(index=True)`: the loaded model gives the same answers, and its index is used, validated or rebuilt."""

import importlib
import io
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hard_data import CASES, assert_same, make_dataset
from indexed_models import ENGINE_CASES, compute_answers, fit_engine_case, force_engine, save_to_bytes

import knn_native as knn
from knn_native import _native
from knn_native._estimators.base import get_model
from knn_native._io import archive
from knn_native._search import planner, saved_index
from knn_native._tabular.encoding import Encoding

LOAD_OPTIONS = [{}, {"mmap_mode": "r"}, {"mmap_mode": "r", "verify": False}]
X, QUERIES = make_dataset("gaussian", 60, 5, 3)
LABELS = np.array(["low", "mid", "top"])[np.arange(60) % 3]
FRAME = pd.DataFrame(X, columns=list("abc")).assign(c=LABELS)
NODE = np.dtype([("children", "i4", (8, 3)), ("masks", "u2", 4)])  # src/kdtree/tree.pxd
# Each estimator's fitted model, query method and queries.
ESTIMATOR_CASES = {
    "classifier": lambda: (knn.KNeighborsClassifier().fit(X, np.c_[LABELS, LABELS]), "predict", QUERIES),
    "outputs": lambda: (knn.KNeighborsRegressor("auto").fit(X, X[:, :2], row_weight=X[:, 0] ** 2), "predict", QUERIES),
    "radius regressor": lambda: (knn.RadiusNeighborsRegressor(9).fit(X, X[:, 0]), "predict", QUERIES),
    "radius classifier": lambda: (knn.RadiusNeighborsClassifier(9).fit(X, LABELS), "predict_proba", QUERIES),
    "haversine": lambda: (knn.NearestNeighbors(metric="haversine").fit(X[:, :2] / 9), "kneighbors", QUERIES[:, :2] / 9),
    "nan": lambda: (
        knn.NearestNeighbors(metric="nan_euclidean").fit(np.where(X > 1, np.nan, X)),
        "kneighbors",
        QUERIES,
    ),
    "precomputed": lambda: (knn.NearestNeighbors(2, metric="precomputed").fit(X[:3] ** 2), "kneighbors", QUERIES**2),
    "transformer": lambda: (knn.KNeighborsTransformer().fit(X), "kneighbors", QUERIES),
    "radius transformer": lambda: (knn.RadiusNeighborsTransformer().fit(X), "radius_neighbors", QUERIES),
    "outliers": lambda: (knn.LocalOutlierFactor(4, novelty=True).fit(X), "decision_function", QUERIES),
    "tabular regressor": lambda: (knn.TabularRegressor().fit(FRAME, X[:, 0]).remove(3), "predict_interval", FRAME),
    "tabular classifier": lambda: (knn.TabularClassifier().fit(FRAME, X[:, 0] > 0), "predict_proba", FRAME),
    "tabular fixed k": lambda: (knn.TabularRegressor(3).fit(FRAME, X[:, 0]), "predict", FRAME),
}

pytestmark = pytest.mark.usefixtures("short_calibration")


def fail_call(*arguments, **options):
    raise AssertionError("a model with a saved index must not compute this")


def load_contents(contents):
    file = io.BytesIO()
    archive.write(file, contents)
    return knn.load(io.BytesIO(file.getvalue()))


def read_contents(model):
    return archive.read(io.BytesIO(save_to_bytes(model)))


@pytest.mark.parametrize("name", ENGINE_CASES)
def test_each_engine_loads_without_a_build_and_gives_the_same_answers(name, isa, tmp_path, monkeypatch):
    model, queries = fit_engine_case(name)
    model.save(tmp_path / "model", index=True)
    expected = compute_answers(model, queries)
    for options in LOAD_OPTIONS:
        with monkeypatch.context() as patch:
            patch.setattr(planner, "choose_engine", fail_call)
            loaded = knn.load(tmp_path / "model", **options)
        assert_same(compute_answers(loaded, queries), expected)


@pytest.mark.parametrize("name", ESTIMATOR_CASES)
def test_each_estimator_loads_without_a_build_and_gives_the_same_answers(name, tmp_path, monkeypatch):
    model, method, queries = ESTIMATOR_CASES[name]()
    model.save(tmp_path / "model", index=True)
    for options in LOAD_OPTIONS:
        with monkeypatch.context() as patch:
            patch.setattr(planner, "choose_engine", fail_call)
            patch.setattr("knn_native._aggregate.densities.LocalDensities.create", fail_call)
            loaded = knn.load(tmp_path / "model", **options)
        assert_same(getattr(loaded, method)(queries), getattr(model, method)(queries))


def test_tabular_model_with_index_does_not_encode_its_rows_again(monkeypatch):
    data = save_to_bytes(knn.TabularRegressor(3).fit(FRAME, X[:, 0]))
    row_counts = []
    apply_encoding = Encoding.apply
    monkeypatch.setattr(
        Encoding,
        "apply",
        lambda self, cells, *rest: row_counts.append(len(cells)) or apply_encoding(self, cells, *rest),
    )
    knn.load(io.BytesIO(data))
    assert row_counts == [1]


@pytest.mark.parametrize("engine", ["tree", "float32", "int8", "projected"])
def test_validation_accepts_the_index_of_each_hard_case(engine):
    for case in CASES:
        rows, queries = make_dataset(case, 150, 3, 20)
        model = force_engine(knn.NearestNeighbors().fit(rows), engine)
        assert_same(knn.load(io.BytesIO(save_to_bytes(model))).kneighbors(queries), model.kneighbors(queries))


@pytest.mark.parametrize("name", ["tree", "tree-scaled", "exact-bits", "int8", "projected", "sparse-cosine"])
def test_writes_before_and_after_mapping_match_the_fitted_model(name, tmp_path):
    model, queries = fit_engine_case(name)
    for start in 0, 10:
        model.save(tmp_path / "model", index=True)
        loaded = knn.load(tmp_path / "model", mmap_mode="r")
        for written in model, loaded:
            written.partial_fit(queries[start : start + 10], np.arange(10.0)).remove([start + 1, start + 700])
        assert_same(compute_answers(loaded, queries), compute_answers(model, queries))


@pytest.mark.parametrize("scale", [None, "standard"])
def test_file_with_index_has_no_removed_row(scale):
    rows = np.random.default_rng(0).normal(size=(400, 3))
    model = knn.NearestNeighbors(scale=scale).fit(rows)
    engine_row = get_model(model).training_set.index.take(np.array([7]))[0]
    assert engine_row[0].tobytes() in save_to_bytes(model)
    data = save_to_bytes(model.remove(7))
    assert not any(value.tobytes() in data for value in [*rows[7], *engine_row])


def test_scan_file_has_its_rows_once():
    model, _ = fit_engine_case("int8")
    assert len(save_to_bytes(model)) < 1.2 * len(save_to_bytes(model, index=False))


@pytest.mark.parametrize("name", ENGINE_CASES)
def test_index_of_another_version_is_rebuilt_from_the_rows(name, tmp_path, monkeypatch):
    model, queries = fit_engine_case(name)
    contents = read_contents(model)
    contents["index"] = {"layout": contents["index"]["layout"] | {"version": saved_index.LAYOUT_VERSION + 1}}
    archive.write(tmp_path / "model", contents)
    assert_same(knn.load(tmp_path / "model", mmap_mode="r").kneighbors(queries), model.kneighbors(queries))


@pytest.mark.parametrize("name", ["tree", "exact-bits", "float32", "projected", "sparse"])
def test_file_from_each_instruction_set_gives_the_same_answers(name, isa, monkeypatch):
    model, queries = fit_engine_case(name)
    data = save_to_bytes(model)
    expected = model.kneighbors(queries)
    for other_isa in _native.AVAILABLE_ISAS:
        monkeypatch.setattr(_native, "kernels", importlib.import_module(f"knn_native._native.{other_isa}"))
        assert_same(knn.load(io.BytesIO(data)).kneighbors(queries), expected)


def test_index_from_another_libm_is_rebuilt_on_the_sphere():
    model, _, queries = ESTIMATOR_CASES["haversine"]()
    contents = read_contents(model)
    contents["index"]["layout"]["sphere"] ^= 1
    del contents["index"]["blocks"]
    assert_same(load_contents(contents).kneighbors(queries), model.kneighbors(queries))


@pytest.mark.slow
def test_saved_bytes_do_not_depend_on_uninitialised_memory():
    """glibc fills each allocation with the complement of MALLOC_PERTURB_. Elsewhere this checks only determinism."""
    code = """
import zlib, indexed_models as models
for name in models.ENGINE_CASES:
    print(name, zlib.crc32(models.save_to_bytes(models.fit_engine_case(name)[0])))
"""
    outputs = []
    for fill_byte in "1", "170":
        environment = os.environ | {"MALLOC_PERTURB_": fill_byte, "PYTHONPATH": os.pathsep.join(sys.path)}
        outputs.append(subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).splitlines())
    assert outputs[0] == outputs[1]
    assert len(outputs[0]) == len(ENGINE_CASES)


@pytest.mark.parametrize("name", ["tree-scaled", "projected", "sparse"])
def test_loaded_model_saves_the_same_bytes(name):
    data = save_to_bytes(fit_engine_case(name)[0])
    assert save_to_bytes(knn.load(io.BytesIO(data))) == data


@pytest.mark.parametrize(
    ("name", "block", "dtype", "position", "value", "message"),
    [
        ("tree", "nodes", "i4", 0, 0, "'nodes'"),  # the root's first child is the root
        ("tree", "nodes", "i4", 1, 65, "'nodes'"),  # it is a leaf of too many rows
        ("tree", "nodes", "u2", 48, 0x1FF, "'nodes'"),  # the root has nine children
        ("tree", "indices", "i4", 0, 700, "slot 0"),
        ("tree", "indices", "i4", 0, -1, "700 rows"),
        ("tree", "routes", "i4", 2, 7, "'routes'"),  # the feature
        ("tree", "routes", "i4", 3, 0, "'routes'"),  # the next route
        ("tree", "route_ends", "i4", -1, 0, "'routes'"),
        ("tree", "strips", "f8", 0, np.inf, "strips"),
        ("tree", "boxes", "f8", 0, np.nan, "boxes"),
        ("tree", "screened", "f4", 0, np.nan, "screened"),
        ("tree", "screened_boxes", "f4", 0, np.nan, "screened_boxes"),
        ("exact-bits", "strips", "u1", 0, 255, "'strips' does not match"),
        ("float32", "lines", "f4", 0, np.nan, "lines"),
        ("int8", "lines", "f4", -1, np.inf, "lines"),
        ("int8", "indices", "i4", 1, 0, "slot 1"),
        ("projected", "codes", "f4", -1, -np.inf, "bias"),
        ("sparse", "features", "i4", slice(None), 5, "'features' does not match"),  # the hash table is full
        ("sparse", "postings", "i4", -2, 10**6, "'postings' does not match"),
    ],
)
def test_invalid_block_raises_value_error(name, block, dtype, position, value, message):
    contents = read_contents(fit_engine_case(name)[0])
    contents["index"]["blocks"][block].view(dtype)[position] = value
    with pytest.raises(ValueError, match=message):
        load_contents(contents)


def make_chain_tree_contents(depth):
    """Return a model of one row whose only leaf is under `depth` nodes."""
    contents = read_contents(knn.NearestNeighbors(1).fit([[0.0]]))
    blocks = contents["index"]["blocks"]
    nodes = np.repeat(blocks["nodes"].view(NODE), depth)
    nodes["children"][:-1, 0] = [[index, 0, 0] for index in range(1, depth)]
    nodes["masks"][:-1] = [1, 0, 0, 0]
    blocks["nodes"] = nodes.view(np.uint8)
    blocks["route_ends"].view("i4")[0] = 8 * (depth - 1)
    for name in "boxes", "screened_boxes":
        blocks[name] = np.tile(blocks[name], depth)
    return contents


def test_tree_deeper_than_the_traversal_stack_raises_value_error():
    assert load_contents(make_chain_tree_contents(64)).kneighbors(np.ones((20, 1)))[0].tolist() == [[1]] * 20
    with pytest.raises(ValueError, match="'nodes'"):
        load_contents(make_chain_tree_contents(65))


def test_tie_search_with_wrong_boxes_still_has_neighbors():
    model, queries = fit_engine_case("tree-duplicates")
    contents = read_contents(model)
    contents["index"]["blocks"]["boxes"].view("f8")[:] = 1e6
    assert np.isfinite(load_contents(contents).predict(queries[:1])).all()


def test_file_cannot_declare_itself_trusted():
    contents = read_contents(fit_engine_case("tree")[0])
    contents["index"]["blocks"]["indices"].view("i4")[0] = 10**9
    with pytest.raises(ValueError, match="slot 0"):
        load_contents(contents | {"is_trusted": True})


@pytest.mark.parametrize(("name", "expected"), [("tree", ["rows"]), ("int8", ["slots"]), ("sparse", ["slots"])])
def test_prepare_like_builds_only_the_caches_of_the_previous_index(name, expected):
    model, queries = fit_engine_case(name)
    previous = get_model(model).training_set
    appended = previous.with_appended(previous.read_appended_rows(queries), 1)
    appended.prepare_like(previous)
    assert appended.index.segments[1].list_caches() == []
    model.kneighbors(queries[:1], where=np.arange(700) % 100 == 0)
    appended.prepare_like(previous)
    assert [segment.list_caches() for segment in appended.index.segments] == [expected, expected]
