"""`load` raises ValueError for a file with a valid checksum and invalid values."""

import io
import json
import warnings
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hard_data import make_dataset

import knn_native as knn
from knn_native._estimators.base import get_model
from knn_native._io import archive
from knn_native._io.checksum import BlockChecksum
from knn_native._io.preamble import PREAMBLE_BYTES, Preamble

X, _ = make_dataset("gaussian", 24, 1, 3)
FRAME = pd.DataFrame(X, columns=list("abc"), index=np.arange(24) + 100)
LABELS = np.array(["low", "mid", "top"])[np.arange(24) % 3]
GRADES = pd.Categorical(LABELS, ordered=True)
MODEL_FACTORIES = {
    "regressor": lambda: knn.KNeighborsRegressor("auto", scale="robust", feature_weights=[1, 2, 3]).fit(FRAME, X[:, 0]),
    "written": lambda: knn.KNeighborsRegressor("auto", scale="standard").fit(X, X[:, 0]).remove(1),
    "linear": lambda: knn.KNeighborsRegressor(aggregate="linear", prior_slopes=[1, 0, 0]).fit(X, X[:, 0]),
    "classifier": lambda: knn.KNeighborsClassifier(p=3, metric_params={"w": [1, 2, 3]}).partial_fit(X, LABELS, ["mid"]),
    "radius": lambda: knn.RadiusNeighborsClassifier(outlier_label="low").fit(X, np.c_[LABELS, LABELS]),
    "mahalanobis": lambda: knn.NearestNeighbors(metric="mahalanobis", metric_params={"VI": np.eye(3)}).fit(X),
    "sparse": lambda: knn.KNeighborsTransformer(metric="cosine").fit(scipy.sparse.eye(24, 30)),
    "precomputed": lambda: knn.RadiusNeighborsTransformer(metric="precomputed").fit(np.abs(X[:3])),
    "outliers": lambda: knn.LocalOutlierFactor(4, novelty=True, contamination=0.1).fit(X),
    "records": lambda: knn.NearestNeighbors().fit(X, ids=range(24), attributes={"grade": GRADES}, times=X[:, 0]),
    "tabular": lambda: knn.TabularRegressor().fit(FRAME.assign(c=LABELS), X[:, 0] + (LABELS == "top")),
    "pooled_vote": lambda: knn.TabularClassifier().fit(FRAME, LABELS),
    "encoded": lambda: knn.load(Path(__file__).parents[1] / "formats" / "0.1.0" / "regressor-command-line.knn"),
}
REPLACEMENTS = [None, True, -1, 0, 1, 3, 2**31, 2**70, 10**400, 0.5, 1e300, "", "auto", "cosine", "<f4", "<i8", "<U2"]
REPLACEMENTS += [[], [0], [-1], [[]], {}, {"float": "nan"}, {"float": "inf"}, {"dict": []}, {"tuple": []}]
# These mutations give the state of a valid model after `set_params`, which raises the same error.
QUERY_ERRORS = (
    "Expected n_neighbors <=",
    "n_neighbors='auto' needs",
    "n_neighbors must be an integer, not None",
    "radius must be a number, not None",
    "radius has",
    "No neighbors found",
    # These models require inputs that `run_queries` does not pass: attributes, or values of the mutated type.
    "attributes has",
    "must be a date",
)
DELETE = object()
MUTATION_COUNT = 120


@pytest.fixture(scope="module")
def saved_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for name, build_model in MODEL_FACTORIES.items():
        build_model().save(directory / name)
    return {name: directory / name for name in MODEL_FACTORIES}


def split_file(path):
    """Return the JSON header and the bytes of the arrays."""
    data = path.read_bytes()
    header_end = PREAMBLE_BYTES + Preamble.read(io.BytesIO(data).read).header_length
    return json.loads(data[PREAMBLE_BYTES:header_end]), data[header_end : -BlockChecksum.digest_size]


def write_with_checksum(path, header, body, version=archive.FORMAT):
    preamble = Preamble(version, 0, len(header), is_mappable=False)
    length = len(preamble.encode()) + len(header) + len(body) + BlockChecksum.digest_size
    data = preamble._replace(length=length).encode() + header + body
    checksum = BlockChecksum()
    checksum.update(data)
    path.unlink(missing_ok=True)  # truncating an existing file makes ext4 flush it on close
    path.write_bytes(data + checksum.digest())


def set_item(tree, key_path, value):
    for key in key_path[:-1]:
        tree = tree[key]
    if value is DELETE:
        del tree[key_path[-1]]
    else:
        tree[key_path[-1]] = value


def list_key_paths(node, key_path=()):
    """Yield the key path of each value in a JSON tree, except a dict tag's keys and pairs, which fail trivially."""
    if isinstance(node, dict) and "dict" in node:
        pairs = enumerate(node["dict"])
        children = [(("dict", index, 1), value) for index, (_, value) in pairs]
    elif isinstance(node, dict | list):
        children = [((key,), node[key]) for key in (node if isinstance(node, dict) else range(len(node)))]
    else:
        children = []
    for keys, child in children:
        yield key_path + keys
        yield from list_key_paths(child, key_path + keys)


def run_queries(model, path):
    queries = np.full((2, model.n_features_in_), 0.25)
    for name in dir(model):
        if name.endswith("_") and not name.startswith("_"):
            getattr(model, name, None)
    for method in "predict", "predict_proba", "score_samples", "transform", "kneighbors":
        if hasattr(model, method):
            getattr(model, method)(queries)
    if hasattr(model, "explain") and not getattr(get_model(model), "raw_columns", None):
        repr(model.explain(queries[0]))
    elif hasattr(model, "explain"):  # an encoded model takes raw values
        repr(model.explain([0.5, "Rye"]))
    if hasattr(model, "partial_fit") and getattr(model, "effective_metric_", None) != "precomputed":
        rows = np.repeat(queries, 16, axis=0)  # doubles the row count, which triggers a refit
        model.partial_fit(rows, model.predict(rows) if hasattr(model, "predict") else None)
    model.save(path)


@pytest.mark.parametrize(
    ("name", "key_path", "value", "message"),
    [
        ("regressor", ["k"], 0, "k must be an integer"),
        ("regressor", ["k"], 2**70, "k must be an integer"),
        ("outliers", ["k"], 24, r"k must be an integer in \[1, 23\]"),
        ("classifier", ["targets", 5], -1, "class code"),
        ("classifier", ["targets", 5], 3, "class code"),
        ("classifier", ["targets", 5], 10**9, "class code"),
        ("radius", ["targets", 5, 1], 3, "class code"),
        ("classifier", ["targets"], np.zeros(24), "int64"),
        ("classifier", ["classes"], DELETE, "target keys"),
        ("classifier", ["classes"], [], "a list of 1 arrays"),
        ("classifier", ["classes", 0], np.array([0, 1, np.nan]), "NaN"),
        ("classifier", ["classes", 0], np.array(["a", 1, 2], object), "mixes"),
        ("classifier", ["declared_classes", 0], np.array(["new"]), "subset of classes"),
        ("regressor", ["classes"], [np.arange(3)], "target keys"),
        ("regressor", ["targets", 0], np.inf, "inf"),
        ("regressor", ["scaling", "offset"], np.zeros(2), "offset"),
        ("regressor", ["scaling", "offset", 0], np.nan, "offset"),
        ("regressor", ["scaling", "spread", 0], -1, "spread"),
        ("regressor", ["feature_weights", 0], -1, "feature_weights"),
        ("regressor", ["feature_weights"], np.zeros(3), "feature_weights"),
        ("classifier", ["metric", "factors"], np.ones(4), "factors"),
        ("classifier", ["metric", "p"], 0, "positive"),
        ("classifier", ["metric", "p"], 10**400, "OverflowError"),
        ("linear", ["metric", "name"], "pyfunc", "function"),
        ("linear", ["metric", "name"], "haversine", "2 features"),
        ("mahalanobis", ["metric", "lower"], None, "lower"),
        ("mahalanobis", ["metric", "lower", 0, 0], np.inf, "lower"),
        ("regressor", ["names"], ("a", "b"), "names"),
        ("regressor", ["row_labels"], np.arange(23), "row_labels"),
        ("regressor", ["loo_errors"], {0: 1.0}, "loo_errors"),
        ("regressor", ["loo_errors", 1], "low", "loo_errors"),
        ("regressor", ["learning", "rows"], "24", "rows"),
        ("regressor", ["learning", "scale"], "log", "scale"),
        ("regressor", ["parameters", "n_neighbors"], 0, "n_neighbors"),
        ("regressor", ["parameters", "weights"], "gaussian", "weights"),
        ("regressor", ["parameters", "n_jobs"], 0, "n_jobs"),
        ("regressor", ["parameters", "metric_params"], 3, "metric_params"),
        ("linear", ["parameters", "prior_slopes"], [1], "prior_slopes"),
        ("radius", ["parameters", "radius"], -1, "radius"),
        ("radius", ["parameters", "outlier_label"], 7, "outlier_label"),
        ("outliers", ["parameters", "contamination"], 2, "contamination"),
        ("sparse", ["parameters", "mode"], "graph", "mode"),
        ("sparse", ["rows", "n_features"], 2**70, "n_features"),
        ("sparse", ["rows", "starts", -1], 10**9, "starts"),
        ("sparse", ["rows", "values", 0], 0, "values"),
        ("sparse", ["scaling"], {"offset": np.zeros(30), "spread": np.ones(30)}, "dense"),
        ("precomputed", ["rows", 0, 0], -1, "Negative"),
        ("precomputed", ["rows"], np.ones((3, 2)), "square"),
        ("encoded", ["encoding", 1, "categories"], ["rye"], "number of features"),
        ("tabular", ["predictor", "extrapolates"], "no", "extrapolates"),
        ("tabular", ["predictor", "nugget"], 1e-320, "nugget"),
        ("tabular", ["predictor", "unit"], 1e-320, "unit"),
        ("tabular", ["table", "scores"], np.array([np.nan]), "scores"),
        ("tabular", ["table", "field_weights"], None, "field_weights"),
        ("tabular", ["table", "features", -1, "is_addend"], "no", "features"),
        ("tabular", ["table", "uncertainty", 0, "spread"], 0.0, "uncertainty"),
        ("tabular", ["table", "uncertainty", 0, "offset"], np.nan, "uncertainty"),
        ("tabular", ["table", "uncertainty", 1, "is_addend"], False, "2 variances"),
        ("pooled_vote", ["predictor"], DELETE, "predictor"),
        ("pooled_vote", ["predictor", "mean_weight"], 1e-320, "mean_weight"),
        ("pooled_vote", ["predictor", "outcomes", 0], 3, "outcomes"),
    ],
    ids=lambda value: "/".join(map(str, value)) if isinstance(value, list) else str(value)[:12],
)
def test_invalid_field_raises_value_error(saved_files, tmp_path, name, key_path, value, message):
    contents = archive.read(saved_files[name])
    set_item(contents, key_path, value)
    archive.write(tmp_path / "model", contents)
    with pytest.raises(ValueError, match=f"knn_native model: .*{message}"):
        knn.load(tmp_path / "model")


@pytest.mark.parametrize(
    "header",
    [
        b"[]",
        b"{",
        b"\xff",
        b"[" * 100_000,
        b'{"dict": [[[], 1]]}',
        b'{"estimator": "NearestNeighbors"}',
        b'{"array": "<f8", "shape": [-1], "start": 0}',
        b'{"array": "<f8", "shape": ["a", 1000000000000000], "start": 0}',
        b'{"array": "<f8", "shape": [1], "start": 1000000000000000000000}',
        b'{"array": "<U1", "shape": [], "start": 0}',
        b'{"array": "O", "shape": [1], "start": 0}',
    ],
    ids=lambda header: str(header[:50]),
)
def test_malformed_header_raises_value_error_with_path(tmp_path, header):
    write_with_checksum(tmp_path / "malformed.knn", header, b"\xff" * 8)
    with pytest.raises(ValueError, match=r"malformed\.knn.* header"):
        knn.load(tmp_path / "malformed.knn")


def test_format_zero_raises_value_error(saved_files, tmp_path):
    header, body = split_file(saved_files["linear"])
    write_with_checksum(tmp_path / "model", json.dumps(header).encode(), body, version=0)
    with pytest.raises(ValueError, match="format 0"):
        knn.load(tmp_path / "model")


def test_save_rejects_invalid_parameter(tmp_path):
    with pytest.raises(ValueError, match="n_neighbors"):
        MODEL_FACTORIES["linear"]().set_params(n_neighbors=0).save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if name in ("tabular", "pooled_vote") else name
        for name in MODEL_FACTORIES
    ],
)
@pytest.mark.slow
def test_mutated_header_raises_value_error_or_loads_valid_model(saved_files, tmp_path, name):
    header, body = split_file(saved_files[name])
    key_paths = list(list_key_paths(header))
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    values = [*REPLACEMENTS, DELETE]
    loaded_count = 0
    for _ in range(MUTATION_COUNT):
        mutated = json.loads(json.dumps(header))
        key_path = key_paths[rng.integers(len(key_paths))]
        value = values[rng.integers(len(values))]
        if value is DELETE and key_path[-3:-2] == ("dict",):
            key_path = key_path[:-1]  # delete the key-value pair
        set_item(mutated, key_path, value)
        write_with_checksum(tmp_path / "model", json.dumps(mutated).encode(), body)
        try:
            model = knn.load(tmp_path / "model")
        except ValueError:
            continue
        loaded_count += 1
        try:
            with warnings.catch_warnings(action="ignore"):
                run_queries(model, tmp_path / "saved again")
        except Exception as error:
            if not str(error).startswith(QUERY_ERRORS):
                error.add_note(f"after setting {key_path} to {value!r}")
                raise
    assert 0 < loaded_count < MUTATION_COUNT
