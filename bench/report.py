"""Formats Markdown tables, the speedup chart and the machine description."""

import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import threadpoolctl

import knn_native

BAR_COLOR = "#2a6f97"
PACKAGES = ("numpy", "scikit-learn", "scikit-learn-intelex", "scipy", "pykdtree", "napf", "faiss-cpu")


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))


def format_duration(seconds: float) -> str:
    if seconds >= 1:
        value = seconds
        unit = "s"
    elif seconds >= 1e-3:
        value = seconds / 1e-3
        unit = "ms"
    else:
        value = seconds / 1e-6
        unit = "µs"
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f} {unit}"


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu_fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    cpu = (
        f"{cpu_fields['model name']} (family {cpu_fields['cpu family']})"
        if "cpu family" in cpu_fields
        else platform.machine()
    )
    installed_versions = {
        package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()
    }
    versions = ", ".join(f"{name} {installed_versions[name]}" for name in PACKAGES if name in installed_versions)
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    blas = sorted({f"{pool['internal_api']} {pool['version']} ({pool.get('architecture')})" for pool in pools})
    build_info = knn_native.build_info()
    return (
        f"{cpu}, {build_info['threads']} threads, {build_info['isa']} kernels. "
        f"Python {platform.python_version()}, {versions}. BLAS: {', '.join(blas)}.\n"
    )


def draw_parity_line(axes: Any, position: float = 1) -> None:
    axes.axvline(position, color="#c1121f", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)


def plot_speedups(speedups: dict[str, list[float]], titles: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.28 * len(speedups)), layout="constrained")
    for column, (axes, title) in enumerate(zip(figure.subplots(1, len(titles), sharey=True), titles, strict=True)):
        bars = axes.barh(list(speedups), [values[column] for values in speedups.values()], color=BAR_COLOR)
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
        axes.set(title=title, ylim=(len(speedups) - 0.4, -0.6))
        axes.margins(x=0.18)
        draw_parity_line(axes)
    figure.supxlabel("Speedup over the fastest peer for that workload (the red line is 1x)", fontsize=10)
    figure.savefig(path, dpi=100)
