"""End-to-end tests of the `evaluate`, `fit`, `predict` and `explain` commands."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import knn_native
from knn_native._io.preamble import may_be_mapped
from knn_native.cli import table


def generate_rows():
    rng = np.random.default_rng(0)
    areas = rng.uniform(40, 200, 80)
    towns = rng.choice(["Ely", "Rye, East"], 80)
    rows = [["id", "Area", "Town", "rooms", "price"]]
    for index, (area, town) in enumerate(zip(areas, towns, strict=True)):
        rooms = "NA" if index == 7 else str(index % 4)
        price = area * (3 if town == "Ely" else 2)
        rows.append([str(900 + index), f"{area:.2f}", town, rooms, f"{price:.1f}"])
    return rows


ROWS = generate_rows()


def format_csv(rows, separator=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def format_csv_with_cell(row, column, text):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = text
    return format_csv(rows)


@pytest.fixture
def run(run):
    Path("houses.csv").write_text(format_csv(ROWS))
    return run


BASELINE_CSV = format_csv(ROWS)
CSV_VARIANTS = {
    "semicolons and decimal commas": format_csv(ROWS, ";").replace(".", ","),
    "quoted decimal commas": format_csv([[cell.replace(".", ",") for cell in row] for row in ROWS]),
    "tabs": format_csv(ROWS, "\t"),
    "byte-order mark and CRLF": "\ufeff" + BASELINE_CSV.replace("\n", "\r\n"),
    "empty rows": "\n" + BASELINE_CSV.replace("\n910,", "\n\n,,,,\n  \n910,") + ",,,,\n\n",
    "title": "Houses, 2020\n\n" + BASELINE_CSV,
    "padded title": "Houses,,,,\n" + BASELINE_CSV,
    "units": format_csv([ROWS[0], ["", "m2", "", "count", "k$"], *ROWS[1:]]),
    "padded cells": format_csv([[f" {cell} " for cell in row] for row in ROWS]),
    "trailing separators": BASELINE_CSV.replace("\n", ",\n"),
    "letter case": BASELINE_CSV.replace("Ely", "ELY", 9),
}


@pytest.mark.parametrize("variant", [*CSV_VARIANTS, "parquet"])
def test_file_variant_matches_baseline_result(run, monkeypatch, variant):
    monkeypatch.setattr(table, "BATCH_CHARACTERS", 300)
    if variant == "parquet":
        pl.read_csv("houses.csv", null_values="NA").with_columns(tags=[1, 2]).write_parquet("other")
    else:
        Path("other").write_bytes(CSV_VARIANTS[variant].encode())
    baseline = run("evaluate", "houses.csv", "--target", "price", "--json")
    assert run("evaluate", "other", "--target", " PRICE", "--json").out == baseline.out
    assert json.loads(baseline.out)["features"] == ["Area", "Town", "rooms"]
    assert all(notice in baseline.err for notice in ("regression, because", "id (id)", "categories: Town", "rooms (1)"))


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        (format_csv_with_cell(30, 1, "about 90"), ["line 31", "'Area'", "--categorical"]),
        ("\n" + format_csv_with_cell(30, 1, "12,34"), ["line 32", "'Area'", "--decimal"]),
        (format_csv_with_cell(30, 4, "inf"), ["line 31", "'price'"]),
        (format_csv_with_cell(30, 4, "1.2 k"), ["'price'", "unit"]),
        ("a;price\n1.000;3\n2.500;4\n", ["line 2", "--decimal"]),
        (format_csv(ROWS[1:]), ["--no-header"]),
        (BASELINE_CSV + "1,2\n", ["line 82", "5 columns"]),
        (BASELINE_CSV.replace("\n910,", "\n910,1,"), ["line 12", "5 columns"]),
        (BASELINE_CSV + '1,2,"Ely,3,4\n', ["line 82", "quotation"]),
        (BASELINE_CSV + "Total,9000,,120,20000\n", ["line 82", "totals"]),
        (BASELINE_CSV + "1,9000,Total,120,20000\n", ["line 82", "totals"]),
        (format_csv([ROWS[0], ["", "tbc", "Ely", "tbc", ""], *ROWS[1:]]), ["line 2", "'Area'"]),
        (format_csv_with_cell(0, 3, "Area"), ["both called"]),
        (format_csv_with_cell(0, 4, "cost"), ["no column 'price'", "cost"]),
        (format_csv_with_cell(3, 2, "Évry"), ["--encoding"]),
        (format_csv(ROWS[:1]), ["no rows"]),
        ("", ["no rows"]),
    ],
)
def test_malformed_file_error_names_cause(run, text, fragments):
    Path("bad.csv").write_bytes(text.encode("latin-1"))
    result = run("evaluate", "bad.csv", "--target", "price", status=2)
    assert result.out == ""
    assert len(result.err.splitlines()) == 1
    assert all(fragment in result.err for fragment in fragments), result.err


def test_imputation_uses_only_training_rows(run):
    Path("train.csv").write_text("x,y\n0,0.5\n10,1.5\n20,2.5\n")
    Path("test.csv").write_text("x,y\n,1.5\n1000,2.5\n1000,2.5\n1000,2.5\n")
    output = run("evaluate", "train.csv", "--test", "test.csv", "--target", "y", "-k", 1, "--json")
    assert json.loads(output.out)["rmse"] == 0


QUERY_ROWS = [["ROOMS", "town", "area ", "note"], ["02", "ely", "1e2", "=two\nlines"], ["", "Hull", " 50.50", ""]]


@pytest.fixture
def predicted_rows(run, monkeypatch):
    """The rows that `predict` writes to out.csv for QUERY_ROWS, which it reads in several batches."""
    monkeypatch.setattr(table, "BATCH_CHARACTERS", 20)
    run("fit", "houses.csv", "--target", "price", "-o", "model")
    Path("new.csv").write_text(format_csv(QUERY_ROWS))
    assert "Town='Hull' (1)" in run("predict", "model", "new.csv", "-o", "out.csv", "--interval", 0.8).err
    return list(csv.reader(io.StringIO(Path("out.csv").read_text())))


def test_predict_appends_columns_to_unchanged_input(predicted_rows):
    assert [row[:4] for row in predicted_rows] == QUERY_ROWS
    assert predicted_rows[0][4:] == ["prediction", "lower", "upper"]


def test_predict_matches_predict_one_and_explain(run, predicted_rows):
    predictions = [float(row[4]) for row in predicted_rows[1:]]
    model = knn_native.load("model")
    assert predictions[0] == model.predict_one({"Area": 100, "Town": "Ely", "rooms": 2, "id": 1})
    with pytest.warns(UserWarning, match="Hull"):
        assert predictions[1] == model.predict_one({"area": "50.5", "town": "Hull", "rooms": None})
    assert run("explain", "model", "area=100", "Town=Ely", "rooms=2").out.split()[-1] == f"{predictions[0]:.6g}"


@pytest.mark.usefixtures("predicted_rows")
def test_failed_predict_preserves_existing_output(run):
    expected_content = Path("out.csv").read_bytes()
    Path("new.csv").write_text(format_csv([*QUERY_ROWS, ["x", "Ely", "1", ""]]))
    assert "line 5" in run("predict", "model", "new.csv", "-o", "out.csv", status=2).err
    assert Path("out.csv").read_bytes() == expected_content


def test_markup_and_formula_labels_are_escaped(run):
    Path("labels.csv").write_text("x,label\n" + "1.5,=1+1\n2.5,[bold]\x1b[2J\n" * 8)
    assert "[bold]\\x1b[2J" in run("evaluate", "labels.csv", "--target", "label").out
    run("fit", "labels.csv", "--target", "label", "-o", "model")
    assert run("predict", "model", "labels.csv").out.splitlines()[1] == "1.5,=1+1,'=1+1"


def test_fit_with_index_saves_a_mappable_model_with_the_same_predictions(run):
    run("fit", "houses.csv", "--target", "price", "-o", "model")
    run("fit", "houses.csv", "--target", "price", "-o", "indexed", "--index")
    assert (may_be_mapped("model"), may_be_mapped("indexed")) == (False, True)
    assert run("predict", "indexed", "houses.csv").out == run("predict", "model", "houses.csv").out


def test_missing_cli_extra_fails_command_but_not_load(run):
    run("fit", "houses.csv", "--target", "Town", "-o", "model")
    code = """
import sys
sys.modules.update(dict.fromkeys(["polars", "sklearn", "rich", "pandas"]))
import knn_native.cli
print(knn_native.load("model").predict_one({"Area": 100, "rooms": 1, "price": 300}))
sys.exit(knn_native.cli.main(["fit", "houses.csv", "--target", "Town", "-o", "model"]))
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (2, "Ely\n")
    assert '".[cli]"' in process.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["evaluate", "nowhere.csv", "--target", "y"],
        ["evaluate", "houses.csv", "--target", "price", "--encoding", "klingon"],
        ["evaluate", "houses.csv", "--target", "price", "-k", "99"],
        ["evaluate", "houses.csv", "--target", "price", "--features", "price"],
        ["fit", "houses.csv", "--target", "price", "-o", "houses.csv"],
        ["predict", "houses.csv", "houses.csv"],
    ],
)
def test_usage_error_exits_2_and_preserves_input(run, arguments):
    assert run(*arguments, status=2).err.startswith("knn-native: ")
    assert Path("houses.csv").read_text() == BASELINE_CSV


@pytest.mark.slow
def test_two_features_plot_train_and_test_regions(run):
    run("evaluate", "houses.csv", "--target", "Town", "--features", "area", "price", "--plots", "out")
    assert {path.stem for path in Path("out").iterdir()} == {
        "confusion_matrix",
        "k_curve",
        "feature_weights",
        "regions_train",
        "regions_test",
    }


def test_confusion_matrix_matches_r(data, answers, run):
    header, *lines = (data / "csv" / "advertisement.csv").read_text().splitlines()
    is_train = answers("advertisement_r_class_knn")["split_is_train"]
    for name, is_train_file in ("train.csv", True), ("test.csv", False):
        Path(name).write_text(
            "\n".join(
                [
                    header,
                    *(
                        line
                        for line, is_train_row in zip(lines, is_train, strict=True)
                        if is_train_row == is_train_file
                    ),
                ]
            )
        )
    options = "--target Purchased --features Age EstimatedSalary -k 5 --ties all --json"
    confusion = json.loads(run("evaluate", "train.csv", "--test", "test.csv", *options.split()).out)["confusion"]
    assert np.abs(np.subtract(confusion, [[58, 6], [6, 30]])).sum() <= 2  # one vote that R breaks index random


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "min_score"),
    [
        ("advertisement", "Purchased", 0.85),
        ("california_housing", "median_house_value", 0.68),
        ("ames", "SalePrice", 0.78),
        ("winequality-white", "quality", 0.55),
        ("auto", "mpg", 0.8),
        ("auto_imports_noheader", "26", 0.6),
        ("hitters", "Salary", 0.3),
        ("penguins_raw", "Species", 0.95),
        ("titanic", "Survived", 0.75),
    ],
)
def test_public_dataset_reaches_min_score(data, run, name, target, min_score):
    options = ["--no-header"] if name.endswith("noheader") else []
    results = json.loads(run("evaluate", data / "csv" / f"{name}.csv", "--target", target, "--json", *options).out)
    assert results.get("r2", results.get("accuracy")) >= min_score
    non_features = {"", "User ID", "PID", "Order", "name", "Name", "PassengerId", "Ticket", "Region"}
    assert non_features.isdisjoint(results["features"])
