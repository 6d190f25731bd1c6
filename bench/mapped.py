"""Load time and private memory of saved models, each in a fresh process, with the file in the page cache."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import knn_native

from . import report
from .timing import log_progress, track_progress

SHAPES = {"1,000,000 x 8, float64, scaled": (1_000_000, 8), "200,000 x 384, float32": (200_000, 384)}
HEADER = ["", "File", "Load", "Speedup", "Load and first query", "Speedup", "Private memory", "Warm query"]
BASELINE = "baseline: `load`"


class Variant(NamedTuple):
    library: str
    save_options: dict[str, Any]
    load_options: dict[str, Any]
    build_directory: Path = Path(knn_native.__file__).parents[1]


def list_variants(baseline_directory: Path | None) -> dict[str, Variant]:
    """Variants that share a file are consecutive."""
    baseline = {BASELINE: Variant("knn_native", {}, {}, baseline_directory.resolve())} if baseline_directory else {}
    return baseline | {
        "`load`": Variant("knn_native", {}, {}),
        "`index=True`, `load`": Variant("knn_native", {"index": True}, {}),
        '`index=True`, `mmap_mode="r"`': Variant("knn_native", {"index": True}, {"mmap_mode": "r"}),
        "the same, `verify=False`": Variant("knn_native", {"index": True}, {"mmap_mode": "r", "verify": False}),
        'scikit-learn, `joblib.load(mmap_mode="r")`': Variant("scikit-learn", {}, {}),
        "faiss, a mapped flat index": Variant("faiss", {}, {}),
    }


def run_worker(step: str, variant: Variant, shape: tuple[int, int], path: Path) -> dict[str, float]:
    options = variant.save_options if step == "save" else variant.load_options
    arguments = {"step": step, "library": variant.library, "shape": shape, "path": str(path), "options": options}
    command = [sys.executable, "-P", str(Path(__file__).with_name("mapped_worker.py")), json.dumps(arguments)]
    # An installed package has bytecode. It is cached beside `path`, which leaves both builds unmodified.
    environment = os.environ | {
        "PYTHONPATH": str(variant.build_directory),
        "PYTHONPYCACHEPREFIX": str(path.with_name("bytecode")),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def measure_variants(
    variants: dict[str, Variant], shape: tuple[int, int], path: Path, run_count: int
) -> dict[str, dict[str, float]]:
    """Return each variant's medians over `run_count` processes."""
    results = {}
    saved_variant = None
    for name, variant in variants.items():
        log_progress(name)
        if variant._replace(load_options={}) != saved_variant:
            saved_variant = variant._replace(load_options={})
            path.unlink(missing_ok=True)
            run_worker("save", variant, shape, path)
        run_worker("load", variant, shape, path)  # fills the bytecode cache
        runs = [run_worker("load", variant, shape, path) for _ in range(run_count)]
        results[name] = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        results[name]["file"] = path.stat().st_size
    return results


def format_row(name: str, result: dict[str, float], baseline: dict[str, float] | None) -> list[str]:
    cells = [name, f"{result['file'] / 1e6:,.0f} MB"]
    for key in "load", "first":
        cells += [report.format_duration(result[key]), f"{baseline[key] / result[key]:,.1f}x" if baseline else ""]
    return [*cells, f"{result['private'] / 1e6:,.1f} MB", report.format_duration(result["warm"])]


def run_suite(options: Namespace) -> str:
    variants = list_variants(options.baseline)
    text = (
        "knn_native's models have text ids and two attributes, and each query is one row with a filter on both. "
        "The peers have no ids, filter or scaling. Speedups are over `--baseline`.\n"
    )
    for title in track_progress(SHAPES, options.only):
        row_count, feature_count = SHAPES[title]
        shape = (row_count // 20 if options.quick else row_count, feature_count)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model")
            results = measure_variants(variants, shape, path, run_count=1 if options.quick else 5)
            fitted_latency = run_worker("fit", variants["`load`"], shape, path)["warm"]
        rows = [format_row(name, result, results.get(BASELINE)) for name, result in results.items()]
        rows.append(["a fitted model", *[""] * (len(HEADER) - 2), report.format_duration(fitted_latency)])
        suffix = f" (reduced to {shape[0]:,} rows)" if options.quick else ""
        text += f"\n### {title}{suffix}\n\n{report.format_table(HEADER, rows)}"
    return text
