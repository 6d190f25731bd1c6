"""Reads a Parquet file's columns in their own types, a batch at a time."""

import json
import os
from collections.abc import Iterator
from typing import IO

import numpy as np
import polars as pl

from knn_native.cli.batch import Batch

BATCH_CELLS = 1 << 20


class ParquetFile:
    def __init__(self, file: IO[bytes]) -> None:
        # Polars panics on an offset such as +05:30 unless told to ignore the zone. The stored instants are in UTC.
        os.environ["POLARS_IGNORE_TIMEZONE_PARSE_ERROR"] = "1"
        pandas_metadata = json.loads(pl.read_parquet_metadata(file).get("pandas", "{}"))
        # Parquet has no categorical type for numbers, so pandas records it here.
        self._categorical_names = {
            column.get("field_name")
            for column in pandas_metadata.get("columns", ())
            if column.get("pandas_type") == "categorical"
        }
        file.seek(0)
        self._frame = pl.scan_parquet(file)
        self.names = self._frame.collect_schema().names()
        self.row_count: int = self._frame.select(pl.len()).collect().item()

    def read_batches(self) -> Iterator[Batch]:
        batch_rows = max(1, BATCH_CELLS // len(self.names))
        for start in range(0, self.row_count, batch_rows):
            frame = self._frame.slice(start, batch_rows).collect()
            columns = list(map(self._normalize_column, frame.get_columns()))
            yield Batch(columns, np.arange(start + 1, start + 1 + len(frame)))

    def _normalize_column(self, column: pl.Series) -> pl.Series:
        dtype = column.dtype
        if isinstance(dtype, pl.Datetime) and dtype.time_zone and dtype.time_zone[0] in "+-":
            return column.to_physical().cast(pl.Datetime(dtype.time_unit, "UTC"))
        if dtype.is_nested() or dtype == pl.Binary:
            return pl.Series([None if cell is None else str(cell) for cell in column.to_list()], dtype=pl.String)
        if column.name in self._categorical_names and dtype.is_numeric():
            return column.cast(pl.String).cast(pl.Categorical)
        return column
