"""Generates the model files and expected results in the directory 0.1.0, when run with that release installed."""

import json
import pickle
import tempfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd

import knn_native
from knn_native import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from knn_native.cli import main

QUERIES = [[0.5, -1.25, 2.0], [0.0, 0.0, 0.0], [-1.5, 0.75, 30.0]]


def compute_outputs(model):
    """Return the public attributes and query results of a fitted `model`, as JSON-serializable values."""
    results = {
        "repr": repr(model).partition("(")[0],
        "parameters": {name: np.asarray(value).tolist() for name, value in model.get_params().items()},
        "kneighbors": [array.tolist() for array in model.kneighbors(QUERIES)],
        "left out": model.kneighbors(n_neighbors=1)[1].ravel().tolist(),
    }
    for name in "n_neighbors_", "n_samples_fit_", "feature_weights_", "feature_names_in_", "classes_":
        results[name] = np.asarray(getattr(model, name, None)).tolist()
    results["loo_errors_"] = list(getattr(model, "loo_errors_", {}).values())
    if hasattr(model, "radius_neighbors"):
        results["radius_neighbors"] = [rows.tolist() for rows in model.radius_neighbors(QUERIES)[1]]
    else:
        results["predict"] = model.predict(QUERIES).tolist()
        row = {"size": 0.5, "town": "Rye"} if "town=rye" in (results["feature_names_in_"] or ()) else QUERIES[0]
        results["explain"] = repr(model.explain(row))
    if hasattr(model, "predict_proba"):
        results["predict_proba"] = np.asarray(model.predict_proba(QUERIES)).tolist()
    del results["parameters"]["metric_params"]
    added_defaults = {
        "aggregate": "mean",
        "alpha": 0.03,
        "prior_slopes": None,
        "distance_power": 1,
        "class_weight": None,
    }
    for name, default in added_defaults.items():  # added after 0.1.0
        if results["parameters"].get(name, ()) == default:
            del results["parameters"][name]
    return results


def fit_with_cli(X, y):
    with tempfile.TemporaryDirectory() as directory:
        csv_path, model_path = Path(directory, "table.csv"), Path(directory, "model.knn")
        pd.DataFrame({"size": X[:, 0], "town": np.where(X[:, 1] > 0, "Rye", "Ely"), "y": y}).to_csv(
            csv_path, index=False
        )
        main(["fit", str(csv_path), "--target", "y", "-o", str(model_path)])
        return knn_native.load(model_path)


def fit_models():
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(320, 3)) * [1, 1, 20]).round(2)
    y = (3 * X[:, 0] + X[:, 1] ** 2 + 0.2 * rng.normal(size=320)).round(2)
    frame = pd.DataFrame(X, columns=["a", "b", "c"], index=[f"r{index}" for index in range(320)])
    labels = pd.Series(np.where(y > 1, "élevé", "low"))
    tuning_options = {"n_neighbors": "auto", "scale": "standard", "feature_weights": "auto"}

    calibrated = KNeighborsRegressor(weights="distance", **tuning_options).fit(frame[:120], y[:120])
    calibrated.partial_fit(frame[120:130], y[120:130]).predict_interval(QUERIES)
    yield "regressor-tuned", calibrated
    two_targets = np.c_[y, -y]
    yield (
        "regressor-appended",
        KNeighborsRegressor(3, n_jobs=1).fit(X[:300], two_targets[:300]).partial_fit(X[300:], two_targets[300:]),
    )
    yield "regressor-float32", KNeighborsRegressor(p=1, algorithm="brute").fit(X[:40].astype(np.float32), y[:40])
    yield "regressor-command-line", fit_with_cli(X[:60], y[:60])
    classifier = KNeighborsClassifier(ties="all", **tuning_options).fit(frame[:120], labels[:120])
    yield "classifier-tuned", classifier.partial_fit(frame[120:122], ["new", "low"])
    routed = KNeighborsClassifier(metric="cosine").fit(X[:40], np.c_[y > 0, y > 2][:40])
    yield "classifier-two-outputs", routed.set_score_request(sample_weight=True)
    whitened = NearestNeighbors(radius=0.8, metric="mahalanobis", metric_params={"V": np.cov(X.T)})
    yield "neighbors-mahalanobis", whitened.fit(frame[:50]).partial_fit(frame[50:60])
    yield "neighbors-set-after-fit", NearestNeighbors(scale="robust").fit(X[:40]).set_params(scale=None, p=1)


if __name__ == "__main__":
    output_directory = Path(__file__).parent / knn_native.__version__
    expected = {}
    output_directory.mkdir(exist_ok=True)
    for name, model in fit_models():
        expected[name] = compute_outputs(model)
        (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(model))
        joblib.dump(model, output_directory / f"{name}.joblib")
        model.save(output_directory / f"{name}.knn")
        if name == "regressor-tuned":
            (output_directory / "explanation.pkl").write_bytes(pickle.dumps(model.explain(QUERIES[0])))
            (output_directory / "protocol-0.pkl").write_bytes(pickle.dumps(model, 0))
    (output_directory / "unfitted.pkl").write_bytes(pickle.dumps(KNeighborsRegressor(7, scale="minmax")))
    (output_directory / "answers.json").write_text(json.dumps(expected) + "\n")
