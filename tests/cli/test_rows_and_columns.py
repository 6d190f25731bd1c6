"""Which columns and rows the command line uses, and how it reads workbooks and Parquet files."""

import datetime
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xlsxwriter

from knn_native import load
from knn_native.cli import table

X_VALUES = np.random.default_rng(0).uniform(0, 10, 120).round(3) + 0.0005


def run_evaluate(run, columns, *options):
    pd.DataFrame(columns).to_csv("table.csv", index=False)
    output = run("evaluate", "table.csv", "--target", "y", "--json", *options)
    return json.loads(output.out), output.err


def fit_nearest(run, columns, *options):
    pd.DataFrame(columns).to_csv("table.csv", index=False)
    run("fit", "table.csv", "--target", "y", "--task", "regression", "-k", 1, "-o", "model", *options)


def run_predict(run, path):
    return [float(line.rsplit(",", 1)[1]) for line in run("predict", "model", path).out.splitlines()[1:]]


def write_workbook(sheets, merged_range=None):
    with xlsxwriter.Workbook("book.xlsx") as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            if merged_range:
                sheet.merge_range(merged_range, "")
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return "book.xlsx"


def replace_in_sheet(pattern, replacement):
    with zipfile.ZipFile("book.xlsx") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["xl/worksheets/sheet1.xml"] = re.sub(pattern, replacement, members["xl/worksheets/sheet1.xml"])
    with zipfile.ZipFile("book.xlsx", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_row_counter_is_dropped(run):
    results, _ = run_evaluate(run, {"invoice": np.arange(120) + 5001, "x": X_VALUES, "y": np.sort(X_VALUES)}, "-k", 3)
    assert results["features"] == ["x"]


def test_repeating_id_is_used_as_feature(run):
    results, _ = run_evaluate(run, {"store_id": np.arange(120) % 6, "y": np.arange(120) % 6 * 9 + X_VALUES}, "-k", 3)
    assert results["r2"] > 0.9


def test_high_cardinality_repeating_id_is_used_as_group(run):
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(150), 4)
    columns = pd.DataFrame(rng.normal(size=(150, 3))[patient] + rng.normal(0, 1e-3, (600, 3)), columns=["a", "b", "y"])
    assert run_evaluate(run, columns.assign(patient_id=patient), "-k", 1)[0]["r2"] < 0


def test_case_is_kept_where_targets_differ(run):
    fit_nearest(run, {"unit": ["mW", "MW", "kW"] * 3, "y": [0.5, 900.5, 30.5] * 3})
    assert run_predict(run, "table.csv")[:3] == [0.5, 900.5, 30.5]


def test_column_is_not_substituted_by_case(run):
    fit_nearest(run, {"t": [1.5, 2.5], "T": [250.5, 350.5], "y": [1, 2]})
    Path("query.csv").write_text("t\n1.5\n")
    assert "no column 'T'" in run("predict", "model", "query.csv", status=2).err


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["NA", "EMEA", "APAC"], [], ["APAC", "EMEA", "NA"]),
        (["NA", "EMEA", "APAC"], ["--missing", "NA"], ["APAC", "EMEA"]),
        (["Na", "K", "Cl"], [], ["Cl", "K", "Na"]),
        (["NA", "yes", "no"], [], ["no", "yes"]),
        (["NA", "Asia", "Europe"], ["--categorical", "y"], ["Asia", "Europe", "NA"]),
    ],
)
def test_na_label_is_class_only_among_codes(run, labels, options, expected):
    assert run_evaluate(run, {"x": X_VALUES, "y": labels * 40}, "-k", 3, *options)[0]["classes"] == expected


@pytest.mark.parametrize("marker", [-200, 9999.9])
def test_sentinel_target_is_not_scored(run, marker):
    results, notices = run_evaluate(run, {"x": X_VALUES, "y": np.where(np.arange(120) % 7, X_VALUES, marker)}, "-k", 3)
    assert results["mae"] < 1
    assert f"{marker} in y" in notices


def test_declared_marker_is_stored_in_model(run):
    fit_nearest(run, {"x": ["1.5", "On request", "9.5"], "y": [1, 2, 3]}, "--missing", "On request")
    assert run_predict(run, "table.csv") == [1, 2, 3]


def test_time_of_day_is_ordered(run):
    fit_nearest(run, {"clock": ["08:30", "12:00", "23:15"], "y": [1, 2, 3]})
    assert load("model").predict_one({"clock": "11:00 PM"}) == 3


@pytest.mark.parametrize(
    ("trained", "queried", "notice"),
    [
        (["31/01/2024", "01/02/2024"], "01/31/2024", "date order 'mdy'; training had 'dmy'"),
        (["1.5", "2.5"], '"1,5"', "decimal mark ','; training had '.'"),
    ],
)
def test_query_format_that_differs_from_training_is_reported(run, trained, queried, notice):
    fit_nearest(run, {"x": trained, "y": [1, 2]})
    Path("query.csv").write_text(f"x\n{queried}\n")
    assert notice in run("predict", "model", "query.csv").err
    assert "training had" not in run("predict", "model", "table.csv").err


def test_two_digit_year_is_in_training_century(run):
    fit_nearest(run, {"born": ["1941-01-01", "1955-01-01", "1999-01-01"], "y": [1, 2, 3]})
    Path("query.csv").write_text("born\n3/14/55\n")
    assert run_predict(run, "query.csv") == [2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('x\n1.5\n""\n9.5\n""\n', [1, 2, 3, 2]),
        ("x\n1.5\n\n\n9.5\n\n", [1, 2, 2, 3]),
        ("x,note\n,\n1.5,a\n\n,\n9.5,b\n,\n", [2, 1, 2, 3]),
    ],
)
@pytest.mark.parametrize("batch_characters", [3, 1000])
def test_interior_empty_row_gets_prediction(run, monkeypatch, text, expected, batch_characters):
    monkeypatch.setattr(table, "BATCH_CHARACTERS", batch_characters)
    fit_nearest(run, {"x": [1.5, 5.5, 9.5], "y": [1, 2, 3]})
    Path("query.csv").write_text(text)
    assert run_predict(run, "query.csv") == expected


def test_unnamed_index_from_zero_is_dropped(run):
    pd.DataFrame({"x": X_VALUES, "y": X_VALUES}).to_csv("table.csv", index_label=False)
    assert json.loads(run("evaluate", "table.csv", "--target", "y", "-k", 3, "--json").out)["features"] == ["x"]


def test_train_test_overlap_is_reported(run):
    pd.DataFrame({"x": [*X_VALUES[:7], 20.25], "y": [*X_VALUES[:7], 20.25]}).to_csv("test.csv", index=False)
    _, notices = run_evaluate(run, {"x": X_VALUES, "y": X_VALUES}, "-k", 3, "--test", "test.csv")
    assert "7 of the 8 test rows are also training rows" in notices


def test_merged_cells_are_filled(run):
    fit_nearest(run, {"town": ["Bath", "York"], "y": [1, 2]})
    assert run_predict(run, write_workbook({"a": [["town", "x"], ["York", 1], [None, 2]]}, "A2:A3")) == [2, 2]


def test_table_on_later_sheet_is_found(run):
    sheets = {"About": [["Sales"]], "Glossary": [["name", "meaning"], ["y", "price"], ["x", "area"]]}
    path = write_workbook(sheets | {"Data": [["x", "y"], [1.5, 10.5], [2.5, 20.5]]})
    assert "'Data' is read" in run("fit", path, "--target", "y", "-k", 1, "-o", "model").err


def test_workbook_accepts_decimal_commas_and_carriage_returns(run):
    path = write_workbook({"a": [["x", "note", "y"], ["1,5", "a\rb", 1.5], [2.125, "c", 2.5], ["3,25", "c", 3.5]]})
    run("fit", path, "--target", "y", "--features", "x", "-k", 1, "-o", "model")
    assert load("model").explain({"x": 2}).rows + load("model").explain({"x": 0}).rows == [[2.125], [1.5]]


@pytest.mark.parametrize("is_workbook", [False, True])
@pytest.mark.parametrize(("cell", "cause"), [("#DIV/0!", "#DIV/0!"), ("=A2/0", "formula with no")])
def test_spreadsheet_error_is_missing_with_notice(run, cell, cause, is_workbook):
    fit_nearest(run, {"x": [1.5, 5.5, 9.5], "y": [1, 2, 3]})
    if is_workbook:
        path = write_workbook({"a": [["x", "z"], [1.5, 0], ["=A2/0", 0]]})
        stored = b' t="e"><f>A2/0</f><v>#DIV/0!</v>' if cell == cause else b"><f>A2/0</f><v></v>"
        replace_in_sheet(rb"><f>A2/0</f><v>0</v>", stored)
    else:
        path = "query.csv"
        Path(path).write_text(f"x,z\n1.5,0\n{cell},0\n")
    assert run_predict(run, path) == [1, 2]
    assert cause in run("predict", "model", path).err


@pytest.mark.parametrize(
    "column",
    [
        pd.date_range("2024", periods=4, tz=datetime.timezone(datetime.timedelta(hours=5, minutes=30))),
        pd.period_range("2020-01", periods=4, freq="M"),
        pd.interval_range(0, 4),
        pd.to_timedelta([1, 2, 3, 40], "h"),
        pd.Categorical([7, 3, 5, 1]),
        np.float32([0.1, 0.2, 0.3, 0.4]),
    ],
    ids=lambda column: str(column.dtype),
)
def test_parquet_column_round_trips_from_pandas(run, column):
    frame = pd.DataFrame({"x": column, "y": [1.5, 2.5, 3.5, 4.5]})
    frame.to_parquet("table.parquet")
    run("fit", "table.parquet", "--target", "y", "-k", 1, "-o", "model")
    assert run_predict(run, "table.parquet") == frame.y.tolist()
    assert load("model").kneighbors(frame)[0].max() == 0
