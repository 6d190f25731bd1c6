"""Random writes, `set_params` calls, saves and interleaved queries, compared with a fresh fit on the active rows.

The fresh fit reuses the model's learned parameters: k, the feature weights, and the scaling or the encoding. A tuned
tabular model cross-fits its training rows, which no fresh fit reproduces, so it is compared with an unpickled copy.
"""

import copy
import pickle
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from engines import FILTER_STRATEGIES, prefer_filter_strategy
from hard_data import assert_same
from random_filters import ATTRIBUTE_NAMES, FIRST_DAY, draw_attributes, draw_expression

import knn_native
from knn_native import KNeighborsRegressor, load
from knn_native._tuning import descent

ESTIMATOR_NAMES = [
    "KNeighborsRegressor",
    "KNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsClassifier",
    "NearestNeighbors",
    "KNeighborsTransformer",
    "RadiusNeighborsTransformer",
    "TabularRegressor",
    "TabularClassifier",
]
# A tabular model does not accept sparse rows, so its "sparse" variant repeats "scaled" with another seed.
VARIANTS = ["plain", "scaled", "tuned", "sparse"]
MIN_ROW_COUNT = 10
# The values of the parameters that take effect at the next query.
QUERY_PARAMETERS = {
    "n_neighbors": [1, 2, 4, 7],
    "radius": [0.3, 0.9, 2, 5.0],
    "weights": ["uniform", "distance"],
    "ties": ["first", "all"],
    "aggregate": ["mean", "mean", "median", "linear"],
    "alpha": [0.03, 1.0],
    "outlier_label": ["most_frequent", "most_frequent", 1],
    "mode": ["distance", "connectivity"],
    "n_jobs": [None, 2],
}
BATCH_METHODS = [
    "predict",
    "predict_proba",
    "predict_interval",
    "kneighbors",
    "kneighbors_graph",
    "radius_neighbors",
    "radius_neighbors_graph",
]
ROW_METHODS = ["predict_one", "explain"]


def run_query(model, method, X, **options):
    """Call `method` on X, and return the result as a list of arrays."""
    result = getattr(model, method)(X, **options)
    if method == "explain":
        return [result.indices, result.distances, result.weights, result.targets, result.prediction]
    if scipy.sparse.issparse(result):
        return [result.data, result.indices, result.indptr, result.shape]
    if method == "radius_neighbors":  # one comparison for each query would take most of the test's time
        return [*map(np.concatenate, result), list(map(len, result[1]))]
    return list(result) if isinstance(result, tuple) else [result]


class Scenario:
    """A non-tabular estimator under test, and a table of its expected active rows."""

    def __init__(self, name, variant, seed):
        self.rng = np.random.default_rng(seed)
        self.estimator_class = getattr(knn_native, name)
        self.is_classifier = name.endswith("Classifier")
        self.has_ids = not name.endswith("Transformer")
        self.is_sparse = variant == "sparse"
        self.has_text_ids = self.has_ids and self.rng.random() < 0.5
        self.feature_count = 40 if self.is_sparse else self.choose_value([2, 7] if variant == "tuned" else [2, 7, 40])
        self.id_count = 0
        self.model = self.estimator_class(**self.draw_fit_parameters(name, variant))
        self.set_query_parameters(change_probability=1)
        self.table = self.draw_rows(self.draw_new_ids(self.choose_value([90] if variant == "tuned" else [30, 400])))
        self.write_rows(self.model.fit, self.table)

    def choose_value(self, values):
        return values[self.rng.integers(len(values))]

    def draw_fit_parameters(self, name, variant):
        parameters = {"algorithm": self.choose_value(["auto", "kd_tree", "brute"])}
        metrics = ["euclidean", "euclidean", "cosine", "manhattan"]
        if variant in ("plain", "sparse"):
            return parameters | {"metric": self.choose_value([*metrics, "jaccard"])}
        parameters |= {
            "metric": self.choose_value(metrics),
            "scale": self.choose_value(["standard", "minmax", "robust"]),
        }
        if variant == "tuned" and name in ("KNeighborsRegressor", "KNeighborsClassifier"):
            return parameters | {"n_neighbors": "auto", "feature_weights": "auto"}
        if variant == "tuned":
            parameters["feature_weights"] = self.rng.uniform(0.5, 2, self.feature_count)
        return parameters

    def set_query_parameters(self, change_probability=0.3):
        parameters = self.model.get_params()
        for name, values in QUERY_PARAMETERS.items():
            if parameters.get(name, "auto") != "auto" and self.rng.random() < change_probability:
                parameters[name] = self.choose_value(values)
        if parameters.get("aggregate") == "linear" and parameters["metric"] == "jaccard":
            parameters["aggregate"] = "mean"
        self.model.set_params(**parameters)

    def draw_new_ids(self, count):
        numbers = np.arange(self.id_count, self.id_count + count, dtype=np.int64)
        self.id_count += count
        self.rng.shuffle(numbers)
        return np.array([f"id {number}" for number in numbers], object) if self.has_text_ids else 3 * numbers - 50

    def draw_existing_ids(self):
        count = min(len(self.table["id"]) - MIN_ROW_COUNT, self.choose_value([1, 1, 5, 5, 100]))
        return self.rng.choice(self.table["id"], count, replace=False)

    def draw_features(self, count):
        rows = self.rng.normal(size=(count, self.feature_count)).round(1)
        return rows * (self.rng.random(rows.shape) < 0.08) if self.is_sparse else rows

    def draw_rows(self, ids):
        """Return a table of random rows with the given `ids`.

        Targets take a few decimal values, some rare, whose means can round to just outside the target range. They
        depend on feature 0, so that tuning learns feature weights, and are noisy, so that tuning chooses a large k.
        """
        rng = self.rng
        count = len(ids)
        rows = self.draw_features(count)
        grades = np.minimum(rng.geometric(0.6, count), 7) + 2 * (rows[:, 0] > 0.5)
        return {
            "id": ids,
            "X": rows,
            "y": grades if self.is_classifier else grades * 0.1,
            "grade": grades,
            **draw_attributes(rng, count),
        }

    def format_rows(self, rows):
        """Convert `rows` to the input format of the model under test."""
        return scipy.sparse.csr_matrix(rows) if self.is_sparse else rows

    def format_one_row(self, row):
        return row.tolist()

    def write_rows(self, method, rows):
        attributes = {name: rows[name] for name in ("grade", *ATTRIBUTE_NAMES)}
        metadata = {"ids": rows["id"], "attributes": attributes} if self.has_ids else {}
        return method(self.format_rows(rows["X"]), rows["y"], **metadata)

    def drop_from_table(self, ids):
        is_kept = ~np.isin(self.table["id"], ids)
        self.table = {name: column[is_kept] for name, column in self.table.items()}

    def append_rows(self, ids):
        rows = self.draw_rows(ids)
        self.write_rows(self.model.partial_fit, rows)
        self.drop_from_table(ids)
        self.table = {name: np.concatenate([column, rows[name]]) for name, column in self.table.items()}

    def remove_rows(self, ids):
        self.model.remove(ids)
        self.drop_from_table(ids)

    def apply_action(self, action, directory):
        if action == "append":
            self.append_rows(self.draw_new_ids(self.choose_value([1, 3, 3, 300])))
        elif action == "replace":
            self.append_rows(np.append(self.draw_existing_ids(), self.draw_new_ids(2)))
        elif action == "remove":
            self.remove_rows(self.draw_existing_ids())
        elif action == "remove majority":  # changes the most frequent class without compacting the index
            grades = self.table["grade"]
            count = min(len(grades) // 5, len(grades) - MIN_ROW_COUNT)
            self.remove_rows(self.table["id"][grades == np.bincount(grades).argmax()][:count])
        elif action == "truncate":  # shrinks the rows enough to cause a refit
            self.remove_rows(self.table["id"][MIN_ROW_COUNT:])
        elif action == "save":
            self.model.save(directory / "model")
            self.model = load(directory / "model")
        elif action == "map":  # this replaces the file that the model may already map
            self.model.save(directory / "model", index=True)
            self.model = load(directory / "model", mmap_mode="r", verify=bool(self.rng.integers(2)))
        elif action == "pickle":
            self.model = pickle.loads(pickle.dumps(self.model))
        else:  # a shallow copy shares buffers with the model, so writes to the copy must not modify them
            model_copy = copy.copy(self.model)
            if self.has_ids:
                model_copy.remove(self.draw_existing_ids())
            self.write_rows(model_copy.partial_fit, self.draw_rows(self.draw_new_ids(2)))

    def list_actions(self):
        """Return every supported action, in random order."""
        actions = ["append", "append", "append", "save", "map", "pickle", "copy"]
        if self.has_ids:
            actions += ["replace", "remove", "remove", "remove majority", "remove majority", "truncate"]
        return self.rng.permutation(actions).tolist()

    def draw_filter(self, query_count):
        """Return a random `where` argument and its boolean mask of shape (query_count, row_count)."""
        rng, table = self.rng, self.table
        mask = rng.random(len(table["id"])) < self.choose_value([0.5, 0.03])
        if self.has_ids and rng.random() < 0.6:
            return draw_expression(rng, table, query_count)
        zones = rng.choice(["north", "south", "east", "a rare zone"], query_count)
        sold = table["sold"].astype("M8[D]")
        starts = np.datetime64(FIRST_DAY) + rng.integers(80, size=query_count)
        stop = np.datetime64(FIRST_DAY) + 90
        is_in_range = (starts[:, None] <= sold) & (sold < stop)
        filters = [
            (mask, mask),
            ({"grade": 1}, table["grade"] == 1),
            ({"zone": "north", "grade": (1.5, None)}, (table["zone"] == "north") & (table["grade"] > 1)),
            ({"zone": zones, "sold": (starts, stop)}, (table["zone"] == zones[:, None]) & is_in_range),
        ]
        where, is_allowed = self.choose_value(filters) if self.has_ids else filters[0]
        return where, np.broadcast_to(is_allowed, (query_count, len(mask)))

    def get_plain_estimator(self):
        return self.model

    def transform_rows(self, rows):
        """Apply the model's fitted scaling to `rows`, for use with the unscaled fresh fit."""
        scaling = self.model._get_model().training_set.space.scaling
        return rows if scaling is None else (rows - scaling.offset) / scaling.spread

    def fit_reference_model(self, is_allowed=slice(None), is_leave_one_out=False):
        estimator = self.get_plain_estimator()
        rows = self.transform_rows(self.table["X"][is_allowed])
        parameters = estimator.get_params() | {"scale": None, "n_jobs": 1}
        if parameters["feature_weights"] is not None:
            parameters["feature_weights"] = estimator.feature_weights_
        if "n_neighbors" in parameters:
            parameters["n_neighbors"] = min(estimator.n_neighbors_, len(rows) - is_leave_one_out)
        return type(estimator)(**parameters).fit(rows, self.table["y"][is_allowed])

    def compute_expected(self, method, rows):
        estimator = self.get_plain_estimator()
        if method == "predict_interval" and estimator._get_model().calibration.epoch:  # calibrated on earlier rows
            return run_query(
                pickle.loads(pickle.dumps(self.model)), method, rows if rows is None else self.format_rows(rows)
            )
        # Intervals are calibrated by leaving one row out.
        reference_model = self.fit_reference_model(is_leave_one_out=rows is None or method == "predict_interval")
        queries = None if rows is None else self.transform_rows(rows)
        return run_query(reference_model, method, queries[0] if method in ROW_METHODS else queries)

    def check_queries(self):
        """Check two random methods, then repeat the first after `set_params` to detect stale cache entries."""
        methods = [name for name in (*BATCH_METHODS, *ROW_METHODS, "transform") if hasattr(self.model, name)]
        if self.has_ids:
            assert_same([self.model.ids_], [self.table["id"]])
        first_method, second_method = self.rng.permutation(methods)[:2].tolist()
        for call_index, method in enumerate([first_method, second_method, first_method]):
            if call_index == 2:
                self.set_query_parameters()
            rows = self.draw_features(self.choose_value([1, 20]))
            if method in ROW_METHODS:
                inputs = [(self.format_one_row(rows[0]), rows[:1])]
            else:
                inputs = [(self.format_rows(rows), rows)]
            if method in BATCH_METHODS:
                inputs.insert(0, (None, None))  # the leave-one-out query
            for X, raw_rows in inputs:
                assert_same(run_query(self.model, method, X), self.compute_expected(method, raw_rows))

    def check_filtered_queries(self):
        """Compare each query with a fresh fit on the rows that pass its filter."""
        model = self.model
        rows = self.draw_features(self.choose_value([1, 20]))
        X = self.format_rows(rows)
        queries = self.transform_rows(rows)
        where, is_allowed = self.draw_filter(len(rows))
        has_radius = hasattr(model, "radius_neighbors")
        results = {}
        if hasattr(model, "kneighbors"):
            results["kneighbors"] = model.kneighbors(X, where=where, return_ids=self.has_ids)
        if has_radius:
            results["radius_neighbors"] = model.radius_neighbors(X, where=where, return_ids=self.has_ids)
        if hasattr(model, "predict") and (has_radius or not self.is_classifier or is_allowed.any(axis=1).all()):
            results["predict"] = model.predict(X, where=where)
        for index in range(min(3, len(rows))):
            self.check_filtered_query(results, index, queries[index : index + 1], is_allowed[index])

    def check_filtered_query(self, results, index, query, is_allowed):
        reference_model = self.fit_reference_model(is_allowed) if is_allowed.any() else None
        ids = self.table["id"][is_allowed] if self.has_ids else np.flatnonzero(is_allowed).astype(np.int64)
        for method in sorted(results.keys() - {"predict"}):
            distances, actual_ids = (result[index] for result in results[method])
            count = 0
            if reference_model is not None:
                expected_distances, expected_indices = (result[0] for result in getattr(reference_model, method)(query))
                count = len(expected_indices)
                assert_same([distances[:count], actual_ids[:count]], [expected_distances, ids[expected_indices]])
            assert np.isinf(distances[count:]).all()
            assert set(actual_ids[count:]) <= {None if self.has_text_ids else -1}
        if "predict" not in results:
            return
        prediction = results["predict"][index]
        if hasattr(self.model, "outlier_label_") and not len(results["radius_neighbors"][0][index]):
            assert prediction == self.fit_reference_model().outlier_label_[0]
        else:
            assert_same([prediction], [np.nan if reference_model is None else reference_model.predict(query)[0]])


class TabularScenario(Scenario):
    """A tabular model with integer `n_neighbors`, which must equal its `estimator_` on the encoded rows."""

    def draw_fit_parameters(self, name, variant):
        self.is_sparse = False
        self.feature_count = 3
        parameters = {"n_neighbors": self.choose_value([1, 4, 7]), "ties": self.choose_value(["first", "all"])}
        return parameters | {"scale": None if variant == "plain" else "standard"}

    def set_query_parameters(self, change_probability=None):
        self.model.set_params(n_jobs=self.choose_value(QUERY_PARAMETERS["n_jobs"]))

    def format_rows(self, rows):
        """Return a frame with a numeric column, a categorical column, and a numeric column with missing values."""
        towns = np.where(rows[:, 1] > 0, "Ely", "Rye")
        return pd.DataFrame({"area": rows[:, 0], "town": towns, "age": np.where(rows[:, 2] > 1, np.nan, rows[:, 2])})

    def format_one_row(self, row):
        return self.format_rows(row[None]).iloc[0].to_dict()

    def get_plain_estimator(self):
        return self.model.estimator_

    def transform_rows(self, rows):
        return self.model.encode(self.format_rows(rows))


class TunedTabularScenario(TabularScenario):
    def draw_fit_parameters(self, name, variant):
        return super().draw_fit_parameters(name, variant) | {"n_neighbors": "auto"}

    def compute_expected(self, method, rows, **options):
        X = None if rows is None else self.format_one_row(rows[0]) if method in ROW_METHODS else self.format_rows(rows)
        return run_query(pickle.loads(pickle.dumps(self.model)), method, X, **options)

    def check_filtered_queries(self):
        rows = self.draw_features(self.choose_value([1, 20]))
        where, is_allowed = self.draw_filter(len(rows))
        distances, indices = self.model.kneighbors(self.format_rows(rows), where=where)
        assert_same([distances, indices], self.compute_expected("kneighbors", rows, where=where))
        assert np.take_along_axis(is_allowed, indices, axis=1)[indices >= 0].all()


@pytest.mark.usefixtures("short_calibration")
@pytest.mark.filterwarnings("ignore:One or more samples have no neighbors", "ignore:Outlier label", "ignore:town=")
@pytest.mark.parametrize(
    ("name", "variant"),
    [
        pytest.param(name, variant, marks=[pytest.mark.slow] if (name_index + variant_index) % 4 else [])
        for name_index, name in enumerate(ESTIMATOR_NAMES)
        for variant_index, variant in enumerate(VARIANTS)
    ],
)
def test_random_operations_match_fresh_fit(name, variant, eager_threads, tmp_path, monkeypatch, seed=0):
    monkeypatch.setattr(descent, "ROUNDS", 1)  # shortens feature weight optimization
    name_index, variant_index = ESTIMATOR_NAMES.index(name), VARIANTS.index(variant)
    # Across its four variants, each estimator runs with each forced filter strategy and with the planner's choice.
    filter_strategy = [*FILTER_STRATEGIES, None][(2 * name_index + variant_index + seed) % 4]
    if filter_strategy:
        prefer_filter_strategy(monkeypatch, filter_strategy)
    scenario_class = Scenario
    if name.startswith("Tabular"):
        scenario_class = TunedTabularScenario if variant == "tuned" else TabularScenario
    scenario = scenario_class(name, variant, [name_index, variant_index, seed])
    for action in scenario.list_actions():
        scenario.apply_action(action, tmp_path)
        scenario.check_queries()
        scenario.check_filtered_queries()


def test_concurrent_readers_see_consistent_state():
    """Each step appends row (step, 0) and removes the oldest row, so every state has 300 or 301 consecutive ids."""
    steps = np.arange(300)
    model = KNeighborsRegressor(300).fit(np.c_[steps, 0 * steps], steps, attributes={"step": steps})
    inconsistent_results = []
    is_done = threading.Event()

    def run_queries():
        while not is_done.is_set():
            distances, ids = model.kneighbors([[0, 0]], where={"step": (0, None)}, return_ids=True)
            indices = model.kneighbors([[0, 0]], return_distance=False)
            mean = model.predict([[0, 0]])[0]
            is_consistent = (distances == ids).all() and (np.diff(ids) == 1).all() and (indices == np.arange(300)).all()
            if not is_consistent or mean % 1 != 0.5:
                inconsistent_results.append((ids, indices, mean))

    readers = [threading.Thread(target=run_queries) for _ in range(3)]
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # gives more thread interleavings, and shortens the writer's waits for the GIL
    for reader in readers:
        reader.start()
    try:
        for step in range(300, 700):
            model.partial_fit([[step, 0]], [step], attributes={"step": [step]}).remove(step - 300)
    finally:
        is_done.set()
        sys.setswitchinterval(switch_interval)
        for reader in readers:
            reader.join()
    assert not inconsistent_results
    assert model.ids_.tolist() == list(range(400, 700))
