"""The command line, end to end, against pandas and scikit-learn scripts. Needs Linux or macOS."""

import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import polars as pl

from . import report
from .timing import KNN_NATIVE, record_speedup, track_progress

MODEL_SCRIPT = """
import pickle, sys, pandas as pd
from sklearn import neighbors, pipeline, preprocessing
X = pd.read_csv(sys.argv[1])
y = X.pop("y").to_numpy()
X = X.to_numpy()
model = pipeline.make_pipeline(preprocessing.StandardScaler(), neighbors.KNeighborsRegressor(10, n_jobs=-1))
"""
EVALUATE_SCRIPT = f"""{MODEL_SCRIPT}
from sklearn import linear_model, metrics, model_selection
X, queries, y, actual = model_selection.train_test_split(X, y)
for estimator in model, linear_model.LinearRegression():
    print(metrics.root_mean_squared_error(actual, estimator.fit(X, y).predict(queries)))
"""
FIT_SCRIPT = f"""{MODEL_SCRIPT}
pickle.dump(model.fit(X, y), open(sys.argv[2], "wb"))
"""
PREDICT_SCRIPT = """
import pickle, sys, pandas as pd
model = pickle.load(open(sys.argv[1], "rb"))
rows = pd.read_csv(sys.argv[2])
rows.assign(prediction=model.predict(rows.to_numpy())).to_csv(sys.argv[3], index=False)
"""
EXPLAIN_SCRIPT = """
import pickle, sys
model = pickle.load(open(sys.argv[1], "rb"))
print(model[1].kneighbors(model[0].transform([[0.5] * 5])))
"""
# A child's ru_maxrss starts at its parent's RSS, so a minimal intermediate process spawns and measures the command.
MEASURE_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""
FEATURE_NAMES = list("abcde")


def measure_process(*arguments: object) -> tuple[float, str]:
    start = time.perf_counter()
    peak_megabytes = float(
        subprocess.check_output([sys.executable, "-S", "-c", MEASURE_SCRIPT, sys.executable, *map(str, arguments)])
    )
    seconds = time.perf_counter() - start
    return seconds, f"{report.format_duration(seconds)}, {peak_megabytes:,.0f} MB"


def compare_commands(title: str, command: list[object], script: list[object] | None = None) -> list[str]:
    seconds, summary = measure_process("-m", "knn_native", *command)
    if script is None:
        return [title, summary, "not run", ""]
    script_seconds, script_summary = measure_process("-c", *script)
    _, speedup = record_speedup({KNN_NATIVE: seconds, "script": script_seconds}, "batch")
    return [title, summary, script_summary, f"{speedup:.1f}x"]


def run_suite(options: Namespace) -> str:
    rng = np.random.default_rng(0)

    def make_table(row_count: int) -> pl.DataFrame:
        return pl.DataFrame(rng.normal(size=(row_count, len(FEATURE_NAMES))).round(4), FEATURE_NAMES)

    with tempfile.TemporaryDirectory() as directory:
        data_path, model_path, pickle_path = (Path(directory, name) for name in ("data.csv", "model", "pickle"))
        rows = [compare_commands("`--help`", ["--help"])]
        fit_arguments = [data_path, "--target", "y", "-k", 10]
        for row_count in map(int, track_progress(["20000"] if options.quick else ["1000000", "20000"], [""])):
            make_table(row_count).with_columns(y=pl.sum_horizontal(FEATURE_NAMES)).write_csv(data_path)
            rows += [
                compare_commands(
                    f"`evaluate -k 10`, {row_count:,} rows", ["evaluate", *fit_arguments], [EVALUATE_SCRIPT, data_path]
                ),
                compare_commands(
                    f"`fit -k 10`, {row_count:,} rows",
                    ["fit", *fit_arguments, "-o", model_path],
                    [FIT_SCRIPT, data_path, pickle_path],
                ),
                compare_commands(
                    "`explain`, on that model",
                    ["explain", model_path, *map("{}=0.5".format, FEATURE_NAMES)],
                    [EXPLAIN_SCRIPT, pickle_path],
                ),
            ]
        query_counts = ["100", "100000"] if options.quick else ["100", "1000000", "10000000"]
        for row_count in map(int, track_progress(query_counts, [""])):
            make_table(row_count).write_csv(data_path)
            script = [PREDICT_SCRIPT, pickle_path, data_path, os.devnull] if row_count < 10**7 else None
            rows.append(
                compare_commands(
                    f"`predict`, {row_count:,} rows", ["predict", model_path, data_path, "-o", os.devnull], script
                )
            )
    return report.format_table(["Command (5 features)", "Time, peak memory", "pandas and scikit-learn", "Lead"], rows)
