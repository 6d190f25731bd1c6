"""Every speedup that the other suites have measured, in one chart and one table."""

import json
from argparse import Namespace
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure

from . import report

TITLES = {
    "predict": "The 15 workloads",
    "sweep": "Random shapes, more tables",
    "worst_case": "Hard inputs",
    "features": "Other methods and metrics",
    "embeddings": "Inner product and cosine",
    "estimators": "Other estimators, rarer metrics",
    "sparse": "Sparse rows",
    "filtering": "Filtered search",
    "interfaces": "Lists, frames, tiny tables, files",
    "cli": "Command line",
    "sharding": "Dask",
}
PANELS = {"batch": "A batch, or a whole command", "one_row": "One row"}
Speedups = dict[str, dict[str, list[float]]]  # by suite, and then by measure


def plot_overview(speedups: Speedups) -> Figure:
    figure = Figure(figsize=(10, 1.3 + 0.38 * len(speedups)), layout="constrained")
    rng = np.random.default_rng(0)
    for axes, measure in zip(figure.subplots(1, len(PANELS), sharex=True, sharey=True), PANELS, strict=True):
        for index, ratios in enumerate(by_measure[measure] for by_measure in speedups.values()):
            if ratios:
                axes.scatter(
                    ratios, index + rng.uniform(-0.25, 0.25, len(ratios)), 16, report.BAR_COLOR, alpha=0.6, lw=0
                )
                axes.vlines(geometric_mean(ratios), index - 0.38, index + 0.38, "black")
        axes.set(title=PANELS[measure], xscale="log", ylim=(len(speedups) - 0.4, -0.6))
        axes.set_yticks(range(len(speedups)), [TITLES[suite] for suite in speedups])
        axes.xaxis.set_major_formatter("{x:g}x")
        report.draw_parity_line(axes)
    figure.supxlabel(
        "Times faster than the fastest peer. A dot is a case, and a bar their geometric mean.", fontsize=10
    )
    return figure


def summarize_speedups(ratios: list[float]) -> list[str]:
    if not ratios:
        return ["", ""]
    mean_and_range = f"**{geometric_mean(ratios):.1f}x** ({min(ratios):.1f} to {max(ratios):.0f})"
    return [mean_and_range, f"{sum(ratio < 2 for ratio in ratios)} of {len(ratios)}"]


def run_suite(options: Namespace) -> str:
    paths = {suite: options.out / f"{suite}.speedups.json" for suite in TITLES}
    speedups = {suite: json.loads(path.read_text()) for suite, path in paths.items() if path.exists()}
    if not speedups:
        raise SystemExit(f"{options.out} contains no *.speedups.json files: run another suite first")
    plot_overview(speedups).savefig(options.out / "overview.png", dpi=100)
    rows = [
        [f"`{suite}`", *summarize_speedups(by_measure["batch"]), *summarize_speedups(by_measure["one_row"])]
        for suite, by_measure in speedups.items()
    ]
    return report.format_table(["Suite", "Batch: geometric mean (range)", "Under 2x", "One row", "Under 2x"], rows)
