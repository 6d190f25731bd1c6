import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hard_data import assert_same, make_dataset

from knn_native import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, load
from knn_native._io import archive

X, QUERIES = make_dataset("float32", 300, 9, 3)
MODELS = [
    (KNeighborsRegressor(), X[:, 0]),
    (KNeighborsRegressor(3, weights="distance", scale="robust", feature_weights={1: 2.5}, p=math.inf), X[:, :2]),
    (KNeighborsRegressor(metric="mahalanobis", metric_params={"V": np.cov(X.T)}, algorithm="brute"), X[:, 0]),
    (KNeighborsClassifier(ties="all", metric="cosine"), np.where(X[:, 0] > 0, "é", "\ud800").astype(object)),
    (KNeighborsClassifier(p=3, metric_params={"w": (1, 2, 3)}), X[:, :2] > 0),
    (KNeighborsClassifier(), X[:, 0].astype(int).astype("datetime64[D]")),
    (NearestNeighbors(radius=0.5, scale="standard"), None),
]


@pytest.fixture
def path(tmp_path):
    KNeighborsRegressor(1).fit([[0], [1]], [5, 6]).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(("model", "y"), MODELS)
def test_loaded_model_is_bitwise_identical(path, model, y):
    model.fit(X[:280], None if y is None else y[:280]).partial_fit(X[280:], None if y is None else y[280:]).save(path)
    loaded = load(path)
    assert os.listdir(path.parent) == ["model"]
    assert repr(loaded) == repr(model)
    assert_same(loaded.kneighbors(QUERIES), model.kneighbors(QUERIES))
    if y is not None:
        np.testing.assert_array_equal(loaded.predict(QUERIES), model.predict(QUERIES), strict=True)


def test_set_params_after_fit_does_not_change_saved_state(path):
    model = NearestNeighbors(scale="standard").fit(X).set_params(scale=None, metric="cosine")
    model.save(path)
    assert_same(load(path).kneighbors(QUERIES), model.kneighbors(QUERIES))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_format_1_files_load():
    """The fixture files were written in format 1, and must never be regenerated."""
    directory = Path(__file__).parents[1] / "formats"
    regressor = load(directory / "1-regressor.knn")
    assert regressor.feature_names_in_.tolist() == ["bedrooms", "age"]
    assert (regressor.scale, regressor.feature_weights, regressor.n_samples_fit_) == ("minmax", {"age": 13}, 4)
    assert regressor.kneighbors([[3, 10]])[1].tolist() == [[0, 1]]
    assert regressor.predict_one({"age": 8, "bedrooms": 3}) == 275
    assert load(directory / "1-classifier.knn").predict([[3, 8], [4, 20]]).tolist() == ["middling", "dear"]
    tuned = load(directory / "1-command-line.knn")
    assert (tuned.n_neighbors_, tuned.loo_errors_) == (3, {1: 10_000, 2: 8125, 3: pytest.approx(50_000 / 9)})
    assert tuned.predict_one({"age": None, "town": "RYE"}) == 950 / 3
    assert load(directory / "1-neighbors.knn").radius_neighbors([[3, 8]])[0][0].tolist() == [2, 4]


def test_truncation_at_any_offset_is_detected(path):
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match="cut short"):
            load(path)


def test_bit_flip_at_any_offset_is_detected(path):
    content = path.read_bytes()
    for offset in range(len(content)):
        corrupted = bytearray(content)
        corrupted[offset] ^= 4
        with path.open("r+b") as file:  # mode "wb" truncates, which makes ext4 flush the file on close
            file.write(corrupted)
        with pytest.raises(ValueError, match="not a knn_native model" if offset < 8 else "altered"):
            load(path)


def test_newer_format_raises_value_error(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT", 99)
        load(path).save(path)
    with pytest.raises(ValueError, match="newer format 99"):
        load(path)


def test_saving_callable_raises_and_preserves_existing_file(path):
    with pytest.raises(TypeError, match="weights holds a callable"):
        KNeighborsRegressor(1, weights=np.ones_like).fit([[0]], [1]).save(path)
    assert load(path).predict_one([0]) == 5


@pytest.mark.skipif(os.name != "posix", reason="requires RLIMIT_FSIZE")
@pytest.mark.parametrize("size_limit", [10, 5000, 100_000])
def test_process_termination_during_save_preserves_existing_file(path, size_limit):
    code = f"""
import resource, signal, sys, numpy as np, knn_native
model = knn_native.KNeighborsRegressor(1).fit(np.zeros((10_000, 1)), np.zeros(10_000))
import knn_native._io.archive
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({size_limit}, {size_limit}))
model.save(sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGXFSZ
    assert load(path).predict_one([0]) == 5


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX file modes and symlinks")
def test_save_preserves_symlink_and_file_mode(path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    KNeighborsRegressor(1).fit([[0]], [7]).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert load(path).predict_one([0]) == 7
