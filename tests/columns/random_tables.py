"""Seeded logical tables, as dicts of Python lists, and the same tables in each library's own types."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

START = datetime.datetime(2023, 10, 1)
# name: (the value for an integer from 0 to 999, its Arrow type)
COLUMNS = {
    "size": (lambda n: n / 7 - 20, pa.float64()),
    "rooms": (lambda n: n // 100, pa.int64()),
    "garden": (lambda n: n > 500, pa.bool_()),
    "town": (lambda n: ["Ely", "ELY", "Rye, East", "Évry", "York"][n // 200], pa.string()),
    "unit": (lambda n: ["mW", "kW", "MW"][n // 334], pa.string()),
    "postcode": (lambda n: ["02134", "07030", "60614"][n // 334], pa.string()),
    "store_id": (lambda n: 100 + n // 125, pa.int64()),
    "account": (lambda n: str(1234567890123456789 + n // 250), pa.string()),
    "price": (lambda n: f"${n * 37.25:,.2f}", pa.string()),
    "day": (lambda n: START.date() + datetime.timedelta(n), pa.date32()),
    "instant": (lambda n: START + datetime.timedelta(minutes=97 * n), pa.timestamp("us")),
    "clock": (lambda n: datetime.time(n // 60, n % 60), pa.time64("us")),
    "trip": (lambda n: datetime.timedelta(minutes=3 * n), pa.duration("us")),
    "note": (lambda n: f"note {n} of many", pa.string()),
}
# Types that a workbook does not have.
TYPED_COLUMNS = {
    "zoned": (lambda n: START.replace(tzinfo=datetime.UTC) + datetime.timedelta(hours=n), pa.timestamp("us", "CET")),
    "key": (lambda n: 1234567890123456789 + n // 250, pa.int64()),
    "amount": (lambda n: decimal.Decimal(n) / 8, pa.decimal128(12, 3)),
}
ALL_COLUMNS = COLUMNS | TYPED_COLUMNS


def generate_table(seed, names, row_count=240):
    """Return a table with about a tenth of its values missing, and targets that depend on every column."""
    rng = np.random.default_rng(seed)
    numbers = rng.integers(1000, size=(len(names), row_count))
    is_missing = rng.random(numbers.shape) < 0.1
    is_missing[0] = False
    table = {
        name: [None if is_null else ALL_COLUMNS[name][0](n) for n, is_null in zip(row, missing_mask, strict=True)]
        for name, row, missing_mask in zip(names, numbers.tolist(), is_missing, strict=True)
    }
    return table, (numbers.sum(axis=0) + rng.normal(0, 20, row_count)).round(2)


def choose_names(seed, columns):
    """Return up to five column names. Consecutive seeds cover all of `columns`."""
    names = list(columns)
    return list(dict.fromkeys(["size", *(names[(4 * seed + offset) % len(names)] for offset in range(4))]))


def to_arrow(table):
    return pa.table({name: pa.array(values, ALL_COLUMNS[name][1]) for name, values in table.items()})


def to_records(table):
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def to_text_records(table):
    """Return records of strings, as `csv.DictReader` does."""
    return [{name: "" if value is None else str(value) for name, value in row.items()} for row in to_records(table)]


CONVERTERS = {
    "dict": dict,
    "records": to_records,
    "text records": to_text_records,
    "Arrow": to_arrow,
    "Arrow chunks": lambda table: pa.Table.from_batches(to_arrow(table).to_batches(max_chunksize=7)),
    "Polars": lambda table: pl.from_arrow(to_arrow(table)),
    "Polars text": lambda table: pl.DataFrame(to_text_records(table)),
    "pandas": lambda table: to_arrow(table).to_pandas(integer_object_nulls="key" in table),
    "pandas objects": lambda table: pd.DataFrame(table, dtype=object),
    "pandas nullable": lambda table: pd.DataFrame({name: pd.array(values) for name, values in table.items()}),
    "pandas on Arrow": lambda table: to_arrow(table).to_pandas(types_mapper=pd.ArrowDtype),
}
