"""Fitted models with a specified engine, for the tests of saved indexes."""

import io

import numpy as np
import scipy.sparse
from engines import build_index
from hard_data import make_dataset

import knn_native as knn
from knn_native._estimators.base import get_model, set_model
from knn_native._search.training_set import TrainingSet

ROW_COUNT = 700  # a tree has several nodes, and an append adds a segment
# The engine (None for the planner's choice), the case in hard_data, the feature count and the parameters.
ENGINE_CASES = {
    "tree": ("tree", "gaussian", 7, {}),
    "tree-scaled": ("tree", "gaussian", 3, {"scale": "standard"}),
    "tree-float32": ("tree", "float32", 6, {"metric": "manhattan"}),
    "tree-duplicates": ("tree", "duplicates", 2, {"ties": "all"}),
    "tree-cosine": ("tree", "gaussian", 5, {"metric": "cosine"}),
    "tree-unscreened": ("tree", "gaussian", 3, {"metric": "canberra"}),
    "exact": ("exact", "gaussian", 5, {"p": 3}),
    "exact-bits": (None, "binary", 70, {"metric": "jaccard"}),
    "float32": ("float32", "float32", 9, {}),
    "float32-chebyshev": ("float32", "gaussian", 9, {"metric": "chebyshev", "scale": "robust"}),
    "int8": ("int8", "gaussian", 70, {"ties": "all"}),
    "projected": ("projected", "float32", 40, {}),
    "sparse": (None, "sparse", 200, {}),
    "sparse-cosine": (None, "sparse", 200, {"metric": "cosine"}),
    "sparse-boolean": (None, "sparse", 200, {"metric": "jaccard"}),
    "sparse-no-postings": (None, "sparse", 200, {"metric": "chebyshev"}),
}


def make_rows(case, row_count, feature_count):
    rng = np.random.default_rng(0)
    if case == "binary":
        return rng.integers(2, size=(row_count, feature_count)).astype(np.float32)
    if case != "sparse":
        return make_dataset(case, row_count, 1, feature_count)[0]
    densities = np.where(np.arange(feature_count) < 3, 0.5, 0.03)  # a common feature is stored as a dense column
    shape = row_count, feature_count
    return scipy.sparse.csr_matrix(rng.normal(size=shape) * (rng.random(shape) < densities))


def force_engine(estimator, engine):
    model = get_model(estimator)
    old = model.training_set
    index = build_index(old.index.get_rows(), engine, config=model.index_config)
    training_set = TrainingSet(old.space, index, old.raw, old.names, old.owner)
    return set_model(estimator, model._replace(training_set=training_set))


def fit_engine_case(name):
    """Return a regressor and 70 queries, which are enough for a tree to sort them into packets."""
    engine, case, feature_count, parameters = ENGINE_CASES[name]
    rows = make_rows(case, ROW_COUNT + 70, feature_count)
    model = knn.KNeighborsRegressor(4, **parameters).fit(rows[:ROW_COUNT], np.sin(np.arange(ROW_COUNT)))
    return force_engine(model, engine) if engine else model, rows[ROW_COUNT:]


def save_to_bytes(model, index=True):
    file = io.BytesIO()
    model.save(file, index=index)
    return file.getvalue()


def compute_answers(model, queries):
    """Return the results of each kind of search: single, batch, large k, radius, and dense and selective filters."""
    row_count = model.n_samples_fit_
    distances, indices = model.kneighbors(queries)
    searcher = set_model(knn.NearestNeighbors(), get_model(model))
    radius_distances, radius_indices = searcher.radius_neighbors(queries[:3], float(np.abs(distances[:3]).max()))
    masks = [np.arange(row_count) % 2 == 0, np.arange(row_count) % 50 == 0]
    return [
        distances,
        indices,
        model.predict(queries),
        model.predict(queries[:1]),
        *model.kneighbors(queries[:1], 100),
        *model.kneighbors(queries[:20], 50),
        np.concatenate(radius_distances),
        np.concatenate(radius_indices),
        *(model.predict(rows, where=mask) for mask in masks for rows in (queries[:1], queries)),
    ]
