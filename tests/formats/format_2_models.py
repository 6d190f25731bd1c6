"""Models that use the features added in format 2, and queries whose results must stay the same in later versions.

To add a release's files, run this script with that release installed: python tests/formats/format_2_models.py
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

import knn_native as knn

QUERIES = np.array([[0.5, -1.25, 2.0], [0.0, 0.0, 0.0]])
RAW_QUERIES = [{"size": 0.5, "town": "Rye", "sold": "2024-02-01"}, {"size": None, "town": "Ely", "sold": "2024-03-15"}]
WHERE = {"town": "Rye", "sold": ("2024-01-10", None)}
QUERY_FUNCTIONS = {
    "live": lambda model: [
        model.predict(QUERIES, where=WHERE),
        model.kneighbors(QUERIES, return_ids=True)[1],
        model.predict_interval(QUERIES, 0.5),
    ],
    "linear": lambda model: [model.predict(QUERIES)],
    "sparse": lambda model: model.kneighbors(np.eye(50)[:2]),
    "radius": lambda model: [model.predict(QUERIES)],
    "tabular-regressor": lambda model: [model.predict(RAW_QUERIES).round(9), model.feature_weights_, model.ids_],
    "tabular-classifier": lambda model: [model.predict_proba(RAW_QUERIES), model.classes_],
    "outliers": lambda model: [model.score_samples(QUERIES)],
    "transformer": lambda model: [model.transform(QUERIES).indices],
    "imputer": lambda model: [model.transform([[0.5, np.nan, 2.0]])],
    "tree": lambda tree: tree.query(QUERIES, 2),
}


def compute_outputs(name, model):
    return [np.asarray(result).tolist() for result in QUERY_FUNCTIONS[name](model)]


def fit_models():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 3)).round(2)
    y = (10 + X[:, 0] + X[:, 1] ** 2).round(2)
    dates = np.datetime64("2024-01-01") + np.arange(80).astype("m8[D]")
    table = pd.DataFrame({"size": X[:, 0], "town": np.where(X[:, 1] > 0, "Rye", "Ely"), "sold": dates})
    metadata = {"ids": [f"r{index}" for index in range(80)], "groups": np.arange(80) // 2, "times": dates}
    metadata_model = knn.KNeighborsRegressor("auto", scale="standard").fit(
        X, y, attributes=table[["town", "sold"]], **metadata
    )
    return {
        "live": metadata_model.remove(["r3", "r40"]),
        "linear": knn.KNeighborsRegressor(20, weights="tricube", aggregate="linear", prior_slopes=[1, 0, 0]).fit(X, y),
        "sparse": knn.NearestNeighbors(3, metric="cosine").fit(scipy.sparse.random(40, 50, 0.1, random_state=0)),
        "radius": knn.RadiusNeighborsClassifier(0.7, outlier_label="most_frequent").fit(X, table.town),
        "tabular-regressor": knn.TabularRegressor(log_target=True).fit(table, y, ids=metadata["ids"]),
        "tabular-classifier": knn.TabularClassifier(5).fit(table, y > 11),
        "outliers": knn.LocalOutlierFactor(5, novelty=True).fit(X),
        "transformer": knn.KNeighborsTransformer(n_neighbors=2).fit(X),
        "imputer": knn.KNNImputer(n_neighbors=2).fit(X),
        "tree": knn.KDTree(X, metric="manhattan"),
    }


if __name__ == "__main__":
    output_directory = Path(__file__).parent / knn.__version__
    models = fit_models()
    output_directory.mkdir(exist_ok=True)
    for name, model in models.items():
        (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(model))
        if hasattr(model, "save"):
            model.save(output_directory / f"{name}.knn")
    (output_directory / "format_2_answers.json").write_text(
        json.dumps({name: compute_outputs(name, models[name]) for name in models}) + "\n"
    )
