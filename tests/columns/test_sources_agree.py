"""Seeded properties: results depend on neither the table's container nor the batch."""

import csv
import io

import numpy as np
import pyarrow.parquet
import pytest
import xlsxwriter
from columns.random_tables import (
    ALL_COLUMNS,
    COLUMNS,
    CONVERTERS,
    choose_names,
    generate_table,
    to_arrow,
    to_records,
    to_text_records,
)
from hard_data import assert_same

from knn_native import TabularRegressor

pytestmark = pytest.mark.filterwarnings("ignore:X's column 'note' is not used")


def take_rows(table, rows):
    return {name: [values[row] for row in rows] for name, values in table.items()}


@pytest.mark.parametrize("seed", range(5))
def test_model_is_independent_of_table_library(seed):
    table, y = generate_table(seed, choose_names(seed, ALL_COLUMNS))
    expected = TabularRegressor(5).fit(table, y).predict(table)
    for convert in CONVERTERS.values():
        assert_same([TabularRegressor(5).fit(convert(table), y).predict(table)], [expected])


@pytest.mark.parametrize("seed", range(5))
def test_prediction_does_not_depend_on_batch(seed):
    table, y = generate_table(seed, choose_names(seed, ALL_COLUMNS))
    model = TabularRegressor().fit(table, y)
    rng = np.random.default_rng(seed)
    expected = model.predict(table)
    for convert in CONVERTERS.values():
        for batch_size in 1, 1, 2, 7, 240:
            rows = rng.choice(240, batch_size)
            assert_same([model.predict(convert(take_rows(table, rows)))], [expected[rows]])


@pytest.mark.parametrize("seed", range(5))
def test_single_row_equals_batch(seed):
    table, y = generate_table(seed, choose_names(seed, ALL_COLUMNS))
    model = TabularRegressor(5).fit(table, y)
    queries = take_rows(table, range(40))
    series = [row for _, row in CONVERTERS["pandas nullable"](queries).iterrows()]
    for rows in to_records(queries), to_text_records(queries), series:
        assert list(map(model.predict_one, rows)) == model.predict(queries).tolist()


def write_csv(path, table, y):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([[*table, "y"], *zip(*table.values(), y.tolist(), strict=True)])


def write_parquet(path, table, y):
    pyarrow.parquet.write_table(to_arrow(table).append_column("y", [y]), path)


def write_workbook(path, table, y):
    number_formats = {"day": "yyyy-mm-dd", "instant": "yyyy-mm-dd hh:mm", "clock": "hh:mm", "trip": "[h]:mm:ss"}
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for index, (name, values) in enumerate((table | {"y": y.tolist()}).items()):
            sheet.write(0, index, name)
            sheet.write_column(1, index, values, book.add_format({"num_format": number_formats.get(name, "General")}))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("write", [write_csv, write_parquet, write_workbook])
@pytest.mark.slow
def test_cli_predictions_equal_python_for_file_format(write, seed, run):
    table, y = generate_table(seed, choose_names(seed, COLUMNS if write is write_workbook else ALL_COLUMNS))
    table["size"] = [round(value, 9) for value in table["size"]]  # a workbook is written with 16 digits
    k = 5 if seed % 2 else "auto"
    write("table", table, y)
    run("fit", "table", "--target", "y", "-k", k, "-o", "model")
    rows = list(csv.reader(io.StringIO(run("predict", "model", "table").out)))
    assert [float(row[-1]) for row in rows[1:]] == TabularRegressor(k).fit(table, y).predict(table).tolist()
