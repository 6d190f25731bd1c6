"""Time knn_native against its peers, and write the results as Markdown."""

import argparse
import json
import os
from importlib import import_module
from pathlib import Path

SUITES = {
    "predict": "Euclidean regression on real and Gaussian data",
    "sweep": "random shapes and distributions, and a dozen more real tables",
    "features": "classification, weights, metrics, scaling, ties and radius queries",
    "embeddings": "inner product and cosine on embeddings, against faiss's flat index",
    "sparse": "TF-IDF, ratings and one-hot rows",
    "estimators": "radius estimators, transformers, outliers, imputation, trees and the other metrics",
    "filtering": "filtered search, with masks and with each kind of expression",
    "removal": "a sliding window, and validation by group and time",
    "growth": "writes, and the queries after them, whose cost must not grow with the model",
    "live": "the latency of filtered queries and intervals under a stream of writes",
    "interfaces": "lists, arrays and frames, and every other method, on tiny to large data",
    "serving": "one-row latency, threads, import time, idle CPU and appending",
    "mapped": "load time and private memory of saved models, mapped and not, in fresh processes",
    "accuracy": "the tabular models against gradient boosting, on raw tables",
    "coverage": "the tabular regressor's intervals, with missing values, filters, new categories and trends",
    "tuning": "automatic k, learned feature weights and intervals",
    "cli": "the command line",
    "reading": "frames, records and files, into a model",
    "sharding": "Dask workers on this machine",
    "scaling": "two threads, and ten times the rows",
    "worst_case": "inputs that are slow for an index tuned to typical data",
    "overview": "one chart and table of the speedups that the other suites wrote to --out",
    "calibrate": "fit the cost table to this CPU",
}


def configure_peer_blas() -> None:
    """Select OpenBLAS's kernels, since faiss's copy falls back to SSE on newer CPUs. Call before importing NumPy."""
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text().split() if cpuinfo.exists() else []
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    if "avx2" in flags:
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if "avx512bw" in flags else "Haswell"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    suite_help = "; ".join(f"{name}: {text}" for name, text in SUITES.items())
    parser.add_argument("suite", nargs="?", default="predict", choices=SUITES, help=suite_help)
    parser.add_argument("--quick", action="store_true", help="fewer and smaller workloads, in under a minute")
    parser.add_argument("--data", type=Path, help="a directory with california.npz and embeddings.npz (arrays X, y)")
    parser.add_argument("--tables", type=Path, help="a directory with the CSV files that bench/tables.py names")
    parser.add_argument("--baseline", type=Path, help="for mapped: a directory with a build of an earlier release")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="run only workloads whose names contain TEXT"
    )
    parser.add_argument("--seed", type=int, default=0, help="the random seed for the shapes in sweep and interfaces")
    parser.add_argument("-k", type=int, default=10, help="n_neighbors for predict's workloads that do not specify k")
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="the output directory")
    options = parser.parse_args()
    configure_peer_blas()
    options.out.mkdir(parents=True, exist_ok=True)
    text = import_module(f"bench.{options.suite}").run_suite(options)
    text += "\n" + import_module("bench.report").describe_machine()
    (options.out / f"{options.suite}.md").write_text(text, encoding="utf-8")
    speedups = import_module("bench.timing").SPEEDUPS
    (options.out / f"{options.suite}.speedups.json").write_text(json.dumps(speedups))
    print(text)


if __name__ == "__main__":
    main()
