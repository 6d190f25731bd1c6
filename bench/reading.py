"""Reading frames, records and files into a model. To compare two versions, run it with each one installed."""

import contextlib
import csv
import io
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from knn_native import KNeighborsRegressor, NearestNeighbors, TabularRegressor, cli

from . import report
from .timing import measure_min_time

Case = tuple[str, Callable[[], Any]]
CONTAINERS: dict[str, Callable[[pd.DataFrame], Any]] = {
    "pandas": lambda frame: frame,
    "Polars": pl.from_pandas,
    "Arrow": partial(pa.Table.from_pandas, preserve_index=False),
    "dict": lambda frame: frame.to_dict("list"),
    "records": lambda frame: frame.to_dict("records"),
}


def make_table(row_count: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(0)
    area = rng.uniform(40, 2000, row_count).round(2)
    table = {
        "area": np.where(rng.random(row_count) < 0.03, np.nan, area),
        "km": rng.uniform(0, 20, row_count).round(4),
        "rooms": rng.integers(1, 9, row_count),
        "garden": rng.random(row_count) < 0.5,
        "town": np.array(["Ely", "Hove", "York", "Rye"])[rng.integers(4, size=row_count)],
        "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**8, size=row_count), "s"),
    }
    return pd.DataFrame(table), (area * rng.lognormal(5, 0.1, row_count)).round(2)


def list_frame_cases(row_count: int) -> Iterator[Case]:
    frame, y = make_table(row_count)
    model = TabularRegressor(5).fit(frame[:2000], y[:2000])
    numeric_frame = frame[["km", "rooms"]]
    plain_model = KNeighborsRegressor().fit(numeric_frame[:2000], y[:2000])
    for name, convert in CONTAINERS.items():
        yield f"tabular `fit`, {name}", partial(TabularRegressor(5).fit, convert(frame), y)
        for size in row_count, 8:
            yield f"`encode` {size:,} rows, {name}", partial(model.encode, convert(frame[:size]))
        if name not in ("dict", "records"):
            yield f"plain `fit`, {name}", partial(KNeighborsRegressor().fit, convert(numeric_frame), y)
            yield f"plain `predict` 1 row, {name}", partial(plain_model.predict, convert(numeric_frame[:1]))
    record = frame.iloc[0].to_dict()
    yield "`predict_one`, dict", partial(model.predict_one, record)
    yield "`predict_one`, dict of text", partial(model.predict_one, {key: str(value) for key, value in record.items()})
    yield "`predict_one`, Series", partial(model.predict_one, frame.iloc[0])
    ids = pd.Series([f"listing {index}" for index in range(row_count)])
    search = NearestNeighbors()
    yield (
        "`fit` with text ids and attributes",
        partial(search.fit, numeric_frame, ids=ids, attributes=frame[["town", "sold"]]),
    )


def run_command(*arguments: object) -> None:
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        if cli.main(list(map(str, arguments))):
            raise RuntimeError(stderr.getvalue())


def list_file_cases(row_count: int, directory: Path) -> Iterator[Case]:
    frame, y = make_table(row_count)
    frame = frame.assign(y=y)
    formatted_frame = frame.assign(y=frame.y.map("${:,.2f}".format), sold=frame.sold.dt.strftime("%d/%m/%Y %H:%M"))
    writers: dict[str, Callable[[Path], Any]] = {
        "CSV": partial(frame.to_csv, index=False),
        "CSV, decimal commas": partial(frame.to_csv, index=False, sep=";", decimal=","),
        "CSV, currency and formatted dates": partial(formatted_frame.to_csv, index=False, quoting=csv.QUOTE_MINIMAL),
        "CSV, only numbers": partial(frame[["area", "km", "rooms", "y"]].to_csv, index=False),
        "Parquet": frame.to_parquet,
        "workbook, a tenth of the rows": lambda path: pl.from_pandas(frame[: row_count // 10]).write_excel(path),
    }
    model_path = directory / "model"
    for name, write in writers.items():
        path = directory / "table.xlsx"
        write(path)
        features = ["area", "km", "rooms"] if "only" in name else frame.columns[:-1]
        yield (
            f"`fit -k 5`, {name}",
            partial(run_command, "fit", path, "--target", "y", "--features", *features, "-k", 5, "-o", model_path),
        )
        yield f"`predict`, {name}", partial(run_command, "predict", model_path, path, "-o", directory / "out.csv")


def run_suite(options: Namespace) -> str:
    row_count = 50_000 if options.quick else 200_000
    rows = []
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        for cases in list_frame_cases(row_count), list_file_cases(row_count, Path(directory)):
            for name, call in cases:
                if any(text in name for text in options.only):
                    rows.append(
                        [name, report.format_duration(min(measure_min_time(call, seconds=0.1) for _ in range(3)))]
                    )
    return report.format_table([f"Call ({row_count:,} rows of 6 columns)", "Time"], rows)
