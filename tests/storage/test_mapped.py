"""Mapped models and file objects."""

import gc
import gzip
import io
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hard_data import assert_same
from indexed_models import make_rows, save_to_bytes

from knn_native import KNeighborsClassifier, KNeighborsRegressor, TabularRegressor, load
from knn_native._estimators.base import get_model
from knn_native._utils.append_buffer import AppendBuffer
from knn_native._utils.mapped_file import find_mapped_file

ROW_COUNT = 60_000
X = np.random.default_rng(0).normal(size=(ROW_COUNT, 4))
QUERIES = X[:5] + 0.01
SMALL_MODEL = KNeighborsRegressor(1).fit([[0], [1]], [5, 6])
MODEL_FACTORIES = {
    "tree": lambda: KNeighborsRegressor(scale="standard").fit(X, X[:, 0]),
    "scan": lambda: KNeighborsClassifier(algorithm="brute").fit(X, X[:, 0] > 0),
    "sparse": lambda: KNeighborsRegressor(metric="cosine").fit(make_rows("sparse", ROW_COUNT, 4), X[:, 0]),
    "tabular": lambda: TabularRegressor(5).fit(X, X[:, 0]),
}

pytestmark = pytest.mark.usefixtures("short_calibration")
requires_posix = pytest.mark.skipif(os.name != "posix", reason="Windows does not allow a mapped file to be replaced")


@pytest.fixture(scope="module")
def model():
    return MODEL_FACTORIES["tree"]()


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model", index=True)
    return tmp_path / "model"


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class ShortReader:
    """A stream that has only `read`, and returns at most 7 bytes."""

    def __init__(self, data):
        self._file = io.BytesIO(data)

    def read(self, size):
        return self._file.read(min(size, 7))


class ShortWriter(io.RawIOBase):
    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data[:7]
        return len(data[:7])


@pytest.mark.parametrize("name", ["tree", "scan", pytest.param("sparse", marks=pytest.mark.slow), "tabular"])
def test_trusted_load_and_first_filtered_query_allocate_nothing_per_row(name, tmp_path):
    MODEL_FACTORIES[name]().save(tmp_path / "model", index=True)
    mask = np.arange(ROW_COUNT) % 2000 == 0

    def load_and_query():
        load(tmp_path / "model", mmap_mode="r", verify=False).predict(QUERIES[:1], where=mask)

    load_and_query()  # imports modules
    assert measure_peak_bytes(load_and_query) < 2 * ROW_COUNT


def test_append_to_mapped_model_copies_no_whole_array(path):
    # A model's first write summarises its columns, and the file then has that summary.
    load(path).partial_fit(QUERIES, np.ones(5)).save(path, index=True)
    loaded = load(path, mmap_mode="r")
    assert measure_peak_bytes(lambda: loaded.partial_fit(QUERIES, np.ones(5))) < 4 * ROW_COUNT


def test_writes_change_neither_the_file_nor_other_models(model, path):
    content = path.read_bytes()
    written, unwritten = (load(path, mmap_mode="r") for _ in range(2))
    expected = pickle.loads(pickle.dumps(model))
    for estimator in written, expected:
        estimator.partial_fit(QUERIES, np.arange(5.0)).partial_fit(X[:900] / 2, X[:900, 1]).remove([0, 1])
    assert_same(written.predict(X[:2000]), expected.predict(X[:2000]))
    assert_same(unwritten.predict(X[:2000]), model.predict(X[:2000]))
    assert path.read_bytes() == content


def test_branches_of_a_mapped_buffer_are_independent(path):
    buffer = get_model(load(path, mmap_mode="r")).training_set.raw
    branches = [buffer.with_appended(QUERIES + offset) for offset in range(2)]
    for offset, branch in enumerate(branches):
        np.testing.assert_array_equal(branch.array, np.vstack([X, QUERIES + offset]))


@pytest.mark.parametrize("row_count", [5, 20 * ROW_COUNT], ids=["wider dtype", "beyond the file"])
def test_mapped_buffer_is_copied_if_it_cannot_be_extended(path, row_count):
    array = get_model(load(path, mmap_mode="r")).targets.values
    rows = np.ones(row_count, complex if row_count == 5 else float)
    np.testing.assert_array_equal(AppendBuffer(array).with_appended(rows).array, np.concatenate([array, rows]))


def test_mapped_arrays_are_read_only(path):
    array = get_model(load(path, mmap_mode="r")).training_set.get_rows()
    assert find_mapped_file(array) is not None
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True


def test_mapped_model_can_be_pickled(model, path):
    assert_same(pickle.loads(pickle.dumps(load(path, mmap_mode="r"))).predict(QUERIES), model.predict(QUERIES))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="requires Linux")
def test_freeing_a_mapped_model_closes_its_descriptors(path):
    gc.collect()
    descriptor_count = len(os.listdir("/proc/self/fd"))
    load(path, mmap_mode="r").partial_fit(QUERIES, np.ones(5)).predict(QUERIES)
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_file_without_index_is_read_instead_of_mapped(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model", mmap_mode="r")
    (tmp_path / "model").write_bytes(b"")
    assert_same(loaded.predict(QUERIES), model.predict(QUERIES))


@pytest.mark.parametrize("name", ["1-neighbors.knn", "0.2.0/sparse.knn"])
@pytest.mark.parametrize("verify", [True, False])
def test_mmap_mode_opens_earlier_formats(name, verify):
    path = Path(__file__).parents[1] / "formats" / name
    assert save_to_bytes(load(path, mmap_mode="r", verify=verify)) == save_to_bytes(load(path))


def test_mapped_load_detects_a_bit_flip_in_any_section(tmp_path):
    content = save_to_bytes(SMALL_MODEL)
    (tmp_path / "model").write_bytes(content)
    for offset in range(8, len(content), 11):
        with (tmp_path / "model").open("r+b") as file:
            file.write(content[:offset] + bytes([content[offset] ^ 1]))
        with pytest.raises(ValueError, match="altered"):
            load(tmp_path / "model", mmap_mode="r")


def test_unverified_load_skips_the_checksum(model, path):
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert_same(load(path, mmap_mode="r", verify=False).predict(QUERIES), model.predict(QUERIES))


def test_unverified_load_detects_truncation(path):
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ValueError, match="cut short"):
        load(path, mmap_mode="r", verify=False)


@requires_posix
@pytest.mark.parametrize("has_hard_link", [False, True])
@pytest.mark.parametrize("index", [False, True])
def test_saving_over_a_mapped_file_does_not_affect_its_readers(model, path, has_hard_link, index):
    if has_hard_link:
        os.link(path, path.with_name("link"))
    loaded = load(path, mmap_mode="r")
    inode = path.stat().st_ino
    SMALL_MODEL.save(path, index=index)
    assert path.stat().st_ino != inode
    assert load(path).predict_one([0]) == 5
    assert_same(loaded.partial_fit(X[:1] + 1, [0]).predict(QUERIES), model.predict(QUERIES))


@requires_posix
def test_mapped_model_can_be_saved_over_its_own_file(path):
    loaded = load(path, mmap_mode="r").partial_fit(QUERIES, np.ones(5))
    loaded.save(path, index=True)
    assert_same(load(path, mmap_mode="r").predict(QUERIES), loaded.predict(QUERIES))


@requires_posix
@pytest.mark.parametrize("mode", ["wb", "r+b"])
def test_file_object_on_a_mapped_file_raises_value_error(path, mode):
    loaded = load(path, mmap_mode="r")
    with path.open(mode) as file, pytest.raises(ValueError, match="is memory-mapped"):
        loaded.save(file)


def test_consecutive_models_in_a_file_object_load_in_order(model):
    file = io.BytesIO()
    file.write(b"prefix")
    model.save(file, index=True)
    SMALL_MODEL.save(file)
    file.seek(len(b"prefix"))
    assert_same(load(file).predict(QUERIES), model.predict(QUERIES))
    assert (load(file).predict_one([1]), file.read()) == (6, b"")


def test_compressed_file_object_round_trips(tmp_path):
    with gzip.open(tmp_path / "model.gz", "wb") as file:
        SMALL_MODEL.save(file, index=True)
    with gzip.open(tmp_path / "model.gz") as file:
        assert load(file).predict_one([1]) == 6


def test_partial_reads_and_writes_are_continued():
    file = ShortWriter()
    SMALL_MODEL.save(file, index=True)
    assert load(ShortReader(file.data)).predict_one([1]) == 6


def test_truncated_file_object_raises_value_error():
    content = save_to_bytes(SMALL_MODEL)
    for size in range(0, len(content), 7):
        with pytest.raises(ValueError, match=r"the file object .*cut short"):
            load(io.BytesIO(content[:size]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: load("model", mmap_mode="r+"), ValueError, "mmap_mode must be one of"),
        (lambda: load(io.BytesIO(), mmap_mode="r"), ValueError, "needs a path"),
        (lambda: load("model", verify=None), TypeError, "verify must be True or False"),
        (lambda: load(io.StringIO()), TypeError, "binary mode"),
        (lambda: load(None), TypeError, "a path or a binary file object"),
        (lambda: SMALL_MODEL.save(io.StringIO()), TypeError, "binary mode"),
        (lambda: SMALL_MODEL.save(io.BytesIO(), index="no"), TypeError, "index must be True or False"),
    ],
)
def test_invalid_argument_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
