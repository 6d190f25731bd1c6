"""Backward compatibility with the files of released versions in formats/, which must never be regenerated."""

import copy
import json
import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest
from formats import format_2_models
from formats.released_models import QUERIES, compute_outputs

from knn_native import KNeighborsRegressor, load

RELEASE_DIRECTORY = Path(__file__).parents[1] / "formats" / "0.1.0"
EXPECTED_OUTPUTS = json.loads((RELEASE_DIRECTORY / "answers.json").read_text())
READERS = {"knn": load, "joblib": joblib.load, "pickle": lambda path: pickle.loads(path.read_bytes())}


# Some released models were fitted on frames, and QUERIES is a list.
ignore_feature_names_warning = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


def with_cosine_tolerance(distances):
    """Return `distances` with a tolerance of a few ULPs: versions up to 0.2.0 rounded cosine distances differently."""
    return [pytest.approx(row, rel=1e-15, abs=0) for row in distances]


def get_expected_outputs(name):
    """Return the stored results, updated so that every row has cosine distance exactly 1 from the zero query.

    That query's neighbours are therefore the first five rows, which changes its probabilities.
    """
    expected = copy.deepcopy(EXPECTED_OUTPUTS[name])
    if expected["parameters"]["metric"] != "cosine":
        return expected
    zero_query_index = QUERIES.index([0, 0, 0])
    distances, indices = expected["kneighbors"]
    distances[:] = with_cosine_tolerance(distances)
    distances[zero_query_index] = [1] * 5
    indices[zero_query_index] = [0, 1, 2, 3, 4]
    first_output, second_output = expected["predict_proba"]
    first_output[zero_query_index] = [0.6, 0.4]
    second_output[zero_query_index] = [0.8, 0.2]
    return expected


@ignore_feature_names_warning
@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_released_model_matches_stored_answers_after_round_trip(name, suffix, tmp_path):
    model = READERS[suffix](RELEASE_DIRECTORY / f"{name}.{suffix}")
    model.save(tmp_path / "model")
    for restored in model, load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert compute_outputs(restored) == get_expected_outputs(name)
    new_targets = model.predict(QUERIES) if hasattr(model, "predict") else None
    assert model.partial_fit(QUERIES, new_targets).n_samples_fit_ == EXPECTED_OUTPUTS[name]["n_samples_fit_"] + 3


@ignore_feature_names_warning
def test_released_pickle_recomputes_interval_calibration():
    models = [READERS[suffix](RELEASE_DIRECTORY / f"regressor-tuned.{suffix}") for suffix in ("pickle", "knn")]
    np.testing.assert_array_equal(*(model.predict_interval(QUERIES) for model in models))


def test_released_unfitted_pickle_loads():
    model = READERS["pickle"](RELEASE_DIRECTORY / "unfitted.pkl")
    assert repr(model) == repr(KNeighborsRegressor(7, scale="minmax"))


@ignore_feature_names_warning
def test_released_protocol_0_pickle_loads():
    model = READERS["pickle"](RELEASE_DIRECTORY / "protocol-0.pkl")
    assert compute_outputs(model) == EXPECTED_OUTPUTS["regressor-tuned"]


def test_released_explanation_pickle_loads():
    explanation = READERS["pickle"](RELEASE_DIRECTORY / "explanation.pkl")
    assert repr(explanation) == EXPECTED_OUTPUTS["regressor-tuned"]["explain"]


def test_released_pickle_preserves_metadata_requests():
    model = READERS["pickle"](RELEASE_DIRECTORY / "classifier-two-outputs.pickle")
    assert model.get_metadata_routing().consumes("score", ["sample_weight"])


def test_released_dask_pickle_round_trips():
    model = READERS["pickle"](RELEASE_DIRECTORY / "dask.pkl")
    for restored in model, pickle.loads(pickle.dumps(model)):
        assert restored.predict(np.arange(40.0).reshape(20, 2)).tolist() == list("ab" * 5 + "bc" * 5)
    assert b"knn_native._" not in pickle.dumps(model)
    assert b"knn_native.dask." not in pickle.dumps(model)


@pytest.mark.parametrize("name", [*(f"{name}.pickle" for name in EXPECTED_OUTPUTS), "unfitted.pkl", "explanation.pkl"])
def test_new_pickles_reference_no_private_module(name):
    assert b"knn_native._" in (RELEASE_DIRECTORY / name).read_bytes()
    assert b"knn_native." not in pickle.dumps(READERS["pickle"](RELEASE_DIRECTORY / name))


def test_load_checks_expected_class():
    assert load(RELEASE_DIRECTORY / "regressor-command-line.knn", expected=KNeighborsRegressor).n_samples_fit_ == 60
    with pytest.raises(TypeError, match="holds a KNeighborsClassifier, not a KNeighborsRegressor"):
        load(RELEASE_DIRECTORY / "classifier-tuned.knn", expected=KNeighborsRegressor)


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(RELEASE_DIRECTORY.parent.glob("0.*/*")) if path.stem in format_2_models.QUERY_FUNCTIONS],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_format_2_model_matches_stored_answers(path):
    expected = json.loads((path.parent / "format_2_answers.json").read_text())[path.stem]
    if path.parent.name == "0.2.0" and path.stem == "sparse":
        expected[0] = with_cosine_tolerance(expected[0])
    assert format_2_models.compute_outputs(path.stem, READERS[path.suffix[1:]](path)) == expected
    assert b"knn_native." not in path.read_bytes()
