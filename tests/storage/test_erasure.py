"""After a removal or a replacement, files and pickles have no value that only removed rows had."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from hard_data import assert_same

from knn_native import KNeighborsClassifier, NearestNeighbors, TabularClassifier, TabularRegressor, load
from knn_native._estimators.base import get_model, set_model
from knn_native._io import archive
from knn_native._native import FeatureKind
from knn_native._tabular import writes
from knn_native._tuning import descent


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def shorten_tuning(monkeypatch):
    monkeypatch.setattr(descent, "ROUNDS", 1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def list_scalars(node):
    if isinstance(node, dict):
        node = list(node.items())
    elif isinstance(node, np.ndarray):
        node = node.ravel().tolist()
    return [scalar for child in node for scalar in list_scalars(child)] if isinstance(node, list | tuple) else [node]


def is_stored(model, value, path):
    model.save(path)
    if isinstance(value, str):
        return value.encode() in path.read_bytes() + pickle.dumps(model)
    return value in list_scalars([archive.read(path), model.__getstate__()])


def forbid_refits(monkeypatch):
    monkeypatch.setattr(writes, "fit_cells", lambda *arguments: pytest.fail("the write caused a refit"))


def make_town_table(rng):
    """The first 40 rows are the only ones in Ely."""
    towns = np.array(["Ely"] * 40 + ["Rye", "Hove", "York"] * 120)
    return {"town": towns}, 10.0 * np.unique(towns, return_inverse=True)[1] + rng.normal(size=400)


@pytest.mark.parametrize("operation", ["remove", "replace"])
@pytest.mark.parametrize("n_neighbors", [3, "auto"])
def test_last_row_of_category_erases_name_without_refit(n_neighbors, operation, rng, path, monkeypatch):
    X, y = make_town_table(rng)
    model = TabularRegressor(n_neighbors).fit(X, y).remove(range(39))
    assert is_stored(model, "Ely", path)
    forbid_refits(monkeypatch)
    if operation == "remove":
        model.remove(39)
    else:
        model.partial_fit({"town": ["Rye"]}, [20], ids=[39])
    assert not is_stored(model, "Ely", path)


@pytest.mark.parametrize("n_neighbors", [3, "auto"])
def test_erased_category_is_unseen_in_memory_and_after_load(n_neighbors, rng, path):
    model = TabularRegressor(n_neighbors).fit(*make_town_table(rng)).remove(range(40))
    model.save(path)
    queries = {"town": ["Ely", "ELY", "Looe", "Rye"]}
    with pytest.warns(UserWarning, match=r"not seen in training \(3 rows\)"):
        predictions = model.predict(queries)
    with pytest.warns(UserWarning, match=r"not seen in training \(3 rows\)"):
        assert_same([load(path).predict(queries)], [predictions])
    assert predictions[0] == predictions[1] == predictions[2]


def test_erased_category_has_zero_lookup_entries(rng):
    model = TabularRegressor().fit(*make_town_table(rng)).remove(range(40))
    tables = [feature.values for feature in get_model(model).list_features() if feature.kind == FeatureKind.LOOKUP]
    assert tables
    assert all(table[:, 1:].any() and not table[:, 0].any() for table in tables)


def test_erased_category_can_be_learned_again(rng):
    model = TabularRegressor(3).fit(*make_town_table(rng)).remove(range(40))
    model.partial_fit({"town": ["Ely"] * 10}, [15] * 10)
    assert model.predict_one({"town": "ely"}) == 15


def test_category_appended_after_fit_is_erased(rng, path, monkeypatch):
    model = TabularRegressor().fit(*make_town_table(rng)).remove(0)
    forbid_refits(monkeypatch)
    model.partial_fit({"town": ["Looe"]}, [15]).remove(400)
    assert not is_stored(model, "Looe", path)


def test_only_category_among_missing_values_is_erased_without_refit(path, monkeypatch):
    towns = ["Ely"] + [None] * 39
    model = TabularRegressor(3).fit({"town": towns, "x": [0.5, 1.5] * 20}, range(40))
    forbid_refits(monkeypatch)
    assert not is_stored(model.remove(0), "Ely", path)


def test_aliases_are_erased_with_their_category(path):
    units = ["mW"] * 20 + ["mw"] * 5 + ["MW"] * 40 + ["kW"] * 40
    model = TabularRegressor(3).fit({"unit": units}, [1] * 25 + [1000] * 40 + [30] * 40)
    assert is_stored(model, '"mw"', path)
    model.remove(range(25))
    assert not is_stored(model, '"mw"', path)


def test_sliding_window_does_not_accumulate_categories():
    model = TabularRegressor(3).fit({"shop": [f"s{index // 4}" for index in range(40)]}, range(40))
    for start in range(40, 200, 4):
        model.partial_fit({"shop": [f"s{start // 4}"] * 4}, range(4)).remove(range(start - 40, start - 36))
    assert len(get_model(model).schema.fields[0].categories.names) <= 12


@pytest.mark.parametrize("operation", ["remove", "replace"])
@pytest.mark.parametrize(
    ("estimator_class", "scale", "rank"),
    [
        (NearestNeighbors, "minmax", 0),
        (NearestNeighbors, "robust", 50),
        (TabularRegressor, "minmax", 0),
        (TabularRegressor, "standard", 50),
        (TabularRegressor, None, 50),
    ],
)
def test_offset_or_fill_value_is_erased(estimator_class, scale, rank, operation, rng, path):
    X = np.sort(rng.uniform(1, 2, (101, 1)), axis=0)
    model = estimator_class(n_neighbors=3, scale=scale).fit(X, np.zeros(101))
    if operation == "remove":
        model.remove(rank)
    else:
        model.partial_fit([[1.75]], [0], ids=[rank])
    assert not is_stored(model, X[rank, 0], path)


@pytest.mark.parametrize("estimator_class", [NearestNeighbors, TabularRegressor])
def test_maximum_is_erased_from_minmax_spread(estimator_class, rng, path):
    X = np.r_[0, rng.uniform(1, 2, 100)][:, None]
    model = estimator_class(n_neighbors=3, scale="minmax").fit(X, np.zeros(101)).remove(int(X.argmax()))
    assert not is_stored(model, X.max(), path)


@pytest.mark.parametrize("scale", ["minmax", "robust"])
@pytest.mark.parametrize("estimator_class", [NearestNeighbors, TabularRegressor])
def test_sliding_window_stores_no_removed_value(estimator_class, scale, path):
    X = 10_000 + 16 * np.arange(80.0)[:, None]
    model = estimator_class(n_neighbors=3, scale=scale).fit(X[:41], np.zeros(41))
    for start in range(39):
        model.partial_fit(X[start + 41][None], [0]).remove(start).save(path)
        assert set(X[: start + 1, 0].tolist()).isdisjoint(list_scalars(archive.read(path)))


def test_value_that_an_active_row_has_causes_no_refit(monkeypatch):
    model = TabularRegressor(3, scale="minmax").fit({"rooms": [1, *[2, 3, 4] * 300, 1]}, np.zeros(902))
    forbid_refits(monkeypatch)
    assert model.remove([0, 2, 3]).n_samples_fit_ == 899


@pytest.mark.parametrize("period", [0.0, 1.0])
def test_knot_is_erased(period, rng, path):
    X = rng.uniform(2, 3, (100, 1))
    knot = X[7, 0] - 2 * period
    model = TabularRegressor(3).fit(X, np.zeros(100))
    curve = {"kind": FeatureKind.CURVE, "period": period, "knots": np.array([0, knot, 4]), "values": np.zeros(3)}
    set_model(model, get_model(model).map_features(lambda feature: feature._replace(**curve)))
    assert is_stored(model.remove(8), knot, path)
    assert not is_stored(model.remove(7), knot, path)


@pytest.mark.parametrize(
    "make_model",
    [
        TabularRegressor,
        lambda: TabularRegressor(3),
        lambda: NearestNeighbors(metric="nan_euclidean", scale="standard"),
    ],
)
def test_only_value_among_missing_values_is_erased(make_model, rng, path):
    X = np.c_[rng.integers(3, size=60), np.r_[4471.25, np.full(59, np.nan)]]
    assert not is_stored(make_model().fit(X, X[:, 0]).remove(0), 4471.25, path)


def test_year_is_erased_from_year_range(path):
    dates = np.array(["1951-03-14"] + ["1953-01-01", "1980-01-01", "1999-01-01"] * 20, "M8[D]")
    model = TabularRegressor(3).fit({"born": dates}, range(61))
    assert is_stored(model, 1951, path)
    assert not is_stored(model.remove(0), 1951, path)


@pytest.mark.parametrize("estimator_class", [KNeighborsClassifier, TabularClassifier])
def test_labels_and_metadata_are_erased(estimator_class, rng, path):
    texts = ["Sole Trader"] + ["a", "b", "c"] * 13
    metadata = {"ids": [987_654, *range(39)], "attributes": {"employer": texts}, "groups": texts}
    model = estimator_class(3).fit(rng.integers(3, size=(40, 2)), texts, **metadata).remove(987_654)
    assert not is_stored(model, "Sole Trader", path)
    assert not is_stored(model, 987_655, path)  # the next id to count from


@pytest.fixture
def command_line_model():
    """A model of version 0.1.0, whose raw columns are a number and then a town."""
    return load(Path(__file__).parents[1] / "formats" / "0.1.0" / "regressor-command-line.knn")


def test_category_of_released_command_line_model_is_erased(command_line_model, path):
    model = get_model(command_line_model)
    feature = 1 + model.raw_columns[1]["categories"].index("rye")
    command_line_model.remove(np.flatnonzero(model.training_set.get_rows()[:, feature]))
    assert not is_stored(command_line_model, "rye", path)
    assert load(path).predict_one([0.5, "ely"]) == command_line_model.predict_one([0.5, "ely"])


def test_fill_value_of_released_command_line_model_is_erased(command_line_model, path):
    model = get_model(command_line_model)
    fill_value = model.raw_columns[0]["fill"] = float(model.training_set.get_rows()[0, 0])
    command_line_model.remove(np.flatnonzero(model.training_set.get_rows()[:, 0] == fill_value))
    assert not is_stored(command_line_model, fill_value, path)
