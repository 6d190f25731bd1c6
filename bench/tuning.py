"""Automatic k, learned feature weights, intervals and explanations, against scikit-learn's equivalents."""

from argparse import Namespace

import numpy as np
import sklearn.neighbors
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV

from knn_native import KNeighborsRegressor

from . import peers, report, workloads
from .timing import measure_min_time, time_call, track_progress


def run_suite(options: Namespace) -> str:
    name = "california" if options.data else "diamonds"
    X, y = workloads.load_npz(options.data, name) if options.data else workloads.load_diamonds()
    order = np.random.default_rng(0).permutation(len(X))
    test, train = np.split(order, [len(X) // 4])
    X = (X - X[train].mean(axis=0)) / X[train].std(axis=0)
    grid = {"n_neighbors": list(range(1, 51))}
    tuned_model = KNeighborsRegressor("auto", scale="standard", feature_weights="auto")
    models = {
        "Linear regression": LinearRegression(),
        "`GridSearchCV`, 5 folds, k from 1 to 50": GridSearchCV(
            sklearn.neighbors.KNeighborsRegressor(), grid, n_jobs=peers.CORE_COUNT
        ),
        '`n_neighbors="auto"`': KNeighborsRegressor("auto", scale="standard"),
        "`HistGradientBoostingRegressor`": HistGradientBoostingRegressor(random_state=0),
        '`n_neighbors="auto", feature_weights="auto"`': tuned_model,
    }
    rows = []
    for title in track_progress(models, [""]):
        seconds = measure_min_time(models[title].fit, X[train], y[train], seconds=2)
        rmse = np.sqrt(np.mean((models[title].predict(X[test]) - y[test]) ** 2))
        rows.append([title, report.format_duration(seconds), f"{rmse:.3f}"])
    first_call_time, (lower, upper) = time_call(tuned_model.predict_interval, X[test])
    return report.format_table([f"Model ({name}, a quarter held out)", "Fit", "Test RMSE"], rows) + (
        f"\nThe last model's 90% intervals cover {np.mean((lower <= y[test]) & (y[test] <= upper)):.1%} of the "
        f"held-out rows, in {report.format_duration(first_call_time)} with calibration and "
        f"{report.format_duration(measure_min_time(tuned_model.predict_interval, X[test]))} after it. "
        f"`explain` takes {report.format_duration(measure_min_time(tuned_model.explain, X[0]))}.\n"
    )
