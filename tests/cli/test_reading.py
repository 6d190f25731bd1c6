"""Parsing of file layouts, number and date formats, and container formats."""

import csv
import datetime
import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from knn_native import load
from knn_native.cli import table

FIT_OPTIONS = "-k", 1, "--scale", "none", "-o", "model"


def write_file(name, text):
    Path(name).write_bytes(text.encode())
    return name


def load_training_data(path="model"):
    """Return the saved model's decoded training rows and targets."""
    fitted = load(path)._get_model()
    state = fitted.model
    rows = [
        [field.decode_cell(cell) for field, cell in zip(fitted.schema.fields, row, strict=False)]
        for row in state.cells.array.tolist()
    ]
    return rows, state.targets.decode(state.targets.values).tolist()


def run_predict(run, *arguments, sep=","):
    output = run("predict", "model", *arguments).out
    _, *rows = csv.reader(io.StringIO(output, newline=""), delimiter=sep)
    return [row[-1] for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        "a\tb\tkind\nc\tc\td\n\t\tclass\n1.5\t2\tash\n7\t8.25\telm\n3\t4\tash\n",
        '"a","b","kind",\n1.5,2,ash\n7,8.25,elm\n3,4,ash\n',
        "a,b,kind\n1.5,2,ash,\n7,8.25,elm,,\n3,4,ash\n",
        '"a" "b" "kind"\n"1" 1.5 2 "ash"\n"2" 7 8.25 "elm"\n"3" 3 4 "ash"\n',
        "a\tb\tkind\nr1\t1.5\t2\tash\nr2\t7\t8.25\telm\nr3\t3\t4\tash\n",
        "   a     b  kind\n 1.5  2     ash\n 7    8.25\telm \n 3    4     ash\n",
        "# a b kind\n1.5 2 ash\n7 8.25 elm\n3 4 ash\n",
        "Target:,kind,\na,b,kind\n1.5,2,ash\n7,8.25,elm\n3,4,ash\n",
        "a b kind\n1,5 2 ash\n7 8,25 elm\n3 4 ash\n",
        "a\tb\tkind\n1.5\t2\tash\n7\t8.25\t\telm\n3\t4\tash\n",
        "a,b,kind\r1.5,2,ash\r7,8.25,elm\r3,4,ash",
        'a, b, kind\n1.5, 2, "ash"\n7, 8.25, "elm"\n3, 4, ash\n',
        "Exported,by,someone\nKind\nsep=,\na,b,kind\n1.5,2,ash\n7,8.25,elm\n3,4,ash\n",
    ],
)
def test_layout_variant_gives_same_cells(run, text):
    run("fit", write_file("in", text), "--target", "kind", *FIT_OPTIONS)
    assert load_training_data() == ([[1.5, 2], [7, 8.25], [3, 4]], ["ash", "elm", "ash"])


@pytest.mark.parametrize(
    ("name", "target", "query", "expected"),
    [
        ("orange.tab", "kind", "length=3 width=3", "ash"),
        ("header_comma.csv", "finding", "size=7.1 grain=8", "M"),
        ("aligned.data", "3", "1=12 2=5", "9.5"),
        ("doubled_tabs.txt", "3", "1=11.3 2=5", "2"),
        ("dollars.csv", "price", "rooms=3 area=1,400", "240000"),
        ("units.csv", "price", "engine=1490CC year=2016", "6.5"),
    ],
)
def test_irregular_file_gives_expected_prediction(run, data, name, target, query, expected):
    header_options = ["--no-header"] if target.isdigit() else []
    run("fit", data / "faults" / name, "--target", target, *FIT_OPTIONS, *header_options)
    assert run("explain", "model", *query.split()).out.split()[-1] == expected


def write_number_column(cells):
    return write_file("in", "x\ty\n" + "".join(f"{cell}\t{index}\n" for index, cell in enumerate(cells)))


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["$187,500.00", "-$3.50", "$-2", "($1,000.25)", "$(7)", "8"], [187500, -3.5, -2, -1000.25, -7, 8]),
        (["87.500,0", "1.234", "3"], [87500, 1234, 3]),
        (["1\u00a0234,5 €", "12\u202f000 €", "0,5"], [1234.5, 12000, 0.5]),
        (["\u22121.5", "(121.26)", "3.5-", "1'234.5"], [-1.5, -121.26, -3.5, 1234.5]),
        (["12.3%", "5 %", "0"], [0.123, 0.05, 0]),
        (["1 year", "2 years", "-"], [1, 2, None]),
        (["1,050", "640", "1,23,456"], [1050, 640, 123456]),
        (["1,050", "640"], [1050, 640]),
        ([" $ 113.00 ", " $ -   ", ".."], [113, 0, None]),
    ],
)
def test_formatted_numbers_are_parsed(run, cells, numbers):
    run("fit", write_number_column(cells), "--target", "y", *FIT_OPTIONS)
    assert [row[0] for row in load_training_data()[0]] == numbers


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["€950", "€1.200"], "could be a decimal or thousands"),
        (["950", "2.250"], "could be a decimal or thousands"),
        (["1,234", "640"], "could be a decimal or thousands"),
        (["1,5", "2.5", "3.5"], "is invalid with the decimal mark"),
        (["1 kg", "2 lb", "3 kg"], "not in the unit of the other cells"),
        (["1.2k", "800", "900"], "not in the unit of the other cells"),
        (["5%", "7", "6%"], "not in the unit of the other cells"),
        (["1", "2", "3", "1 2"], "is not a number"),
        (["1", "2", "1e200"], "beyond the limit"),
    ],
)
def test_ambiguous_or_invalid_numbers_are_rejected(run, cells, message):
    assert message in run("fit", write_number_column(cells), "--target", "y", *FIT_OPTIONS, status=2).err


def test_model_stores_decimal_mark(run):
    run("fit", write_file("in", "x;y\n1,2 kg;1\n1200 kg;2\n"), "--target", "y", *FIT_OPTIONS)
    assert run_predict(run, write_file("new", "x\n1,234\n1100\n"), sep="\t") == ["1,0", "2,0"]
    assert "decimal commas" in run("predict", "model", write_file("new", "x\n1.234\n"), status=2).err
    assert "decimal commas" in run("explain", "model", "x=1.234", status=2).err
    assert run_predict(run, "new", "--decimal", ",") == ["2,0"]


def test_query_in_different_unit_is_rejected(run):
    run("fit", write_file("in", "x;y\n1,2 kg;1\n1200 kg;2\n"), "--target", "y", *FIT_OPTIONS)
    assert "model learned (kg)" in run("predict", "model", write_file("new", "x\n3 lb\n"), status=2).err


def test_ambiguous_date_order_is_rejected(run):
    path = write_file("in", "day,y\n01/02/2024,1\n02/01/2024,2\n")
    error_message = run("fit", path, "--target", "y", "--features", "day", *FIT_OPTIONS, status=2).err
    assert "--date-order dmy or mdy" in error_message


def test_model_stores_date_order(run):
    path = write_file("in", "day,y\n01/02/2024,1\n02/01/2024,2\n12/31/2020,3\n")
    run("fit", path, "--target", "y", "--features", "day", *FIT_OPTIONS)
    assert run_predict(run, write_file("new", "day\n01/03/2024\n")) == ["1.0"]


def test_common_datetime_formats_are_parsed(run):
    texts = [
        "2024-01-31T22:30:00",
        "31.01.2024 22:30",
        "Jan 31, 2024 10:30 PM",
        "31-Jan-24 22:30",
        "20240131T223000",
    ]
    write_file("in", "day;y\n" + "".join(f"{text};1\n" for text in texts))
    run("fit", "in", "--target", "y", "--features", "day", *FIT_OPTIONS)
    assert load_training_data()[0] == [[datetime.datetime(2024, 1, 31, 22, 30)]] * 5


@pytest.mark.parametrize(
    ("cell", "order"),
    [
        ("02.01.2024", "mdy"),
        ("24/02/01", "ymd"),
        ("24.02.01", "ymd"),
        *(
            (cell, None)
            for cell in ("2024-02", "02.2024", "February 2024", "01FEB2024", "Thursday, February 1st, 2024")
        ),
    ],
)
def test_time_column_is_parsed_with_date_order_option(run, cell, order):
    write_file("in", f"x;day;y\n1;{cell};1\n")
    order_options = ["--date-order", order] if order else []
    run("fit", "in", "--target", "y", "--features", "x", "--time", "day", *FIT_OPTIONS, *order_options)
    assert load("model")._get_model().model.metadata.times.to_column().values.tolist() == [
        datetime.datetime(2024, 2, 1)
    ]


X_TO_Y_OPTIONS = "--target", "y", "--features", "x", *FIT_OPTIONS


@pytest.mark.parametrize("template", ["{}Gesamt,,1266\nSource: ONS,,\n", "Total (all),5,5\n{}"])
def test_totals_row_is_rejected(run, template):
    rows = "".join(f"r{index},{index + 1},{100 + index}\n" for index in range(12))
    write_file("in", "name,x,y\n" + template.format(rows))
    write_file("train", "name,x,y\n" + rows)
    assert "totals" in run("fit", "in", *X_TO_Y_OPTIONS, status=2).err
    assert "totals" in run("evaluate", "train", *X_TO_Y_OPTIONS[:-2], "--test", "in", status=2).err


def test_unnamed_column_is_dropped(run):
    run("fit", write_file("in", ",x,y\n0,1,n\n1,2,y\n2,4,n\n"), "--target", "y", *FIT_OPTIONS)
    assert load_training_data() == ([[1], [2], [4]], list("nyn"))


def test_rows_resembling_units_or_totals_are_kept(run):
    run("fit", write_file("in", "name,x,y\nann,NA,F\nbob,1,A\ncy,2,A\nsum,4,B\n"), *X_TO_Y_OPTIONS)
    assert load_training_data()[1] == list("FAAB")


def test_extra_trailing_cell_is_rejected(run):
    write_file("in", "x y note\n1 20 10 kg\n2 30 12 kg\n4 25 9 kg\n")
    assert "this line 4" in run("fit", "in", *X_TO_Y_OPTIONS, status=2).err


def test_unbalanced_quote_in_tsv_is_literal(run):
    run("fit", write_file("in", 'name\tx\ty\n"Big Al\t3\tA\n"b"\t4\tB\npipe 12"\t5\tC\n'), *X_TO_Y_OPTIONS)
    assert load_training_data() == ([[3], [4], [5]], list("ABC"))


def test_equivalent_spellings_are_merged_with_notice(run):
    write_file("in", 'qty,cost\n1,10\n1.0,10\n"1,000",900\nBox,5\nBox,5\nbox.,5\n')
    notices = run("fit", "in", "--target", "cost", "--categorical", "qty", *FIT_OPTIONS).err
    assert [row[0] for row in load_training_data()[0]] == ["1", "1", "1,000", "Box", "Box", "Box"]
    assert "'Box' and 'box.'; '1' and '1.0'" in notices


def write_workbook(name, rows):
    with xlsxwriter.Workbook(name, {"strings_to_formulas": False, "default_date_format": "dd/mm/yy"}) as book:
        chart_sheet = book.add_chartsheet()  # the reader must skip this sheet
        sheet = book.add_worksheet()
        bar_chart = book.add_chart({"type": "bar"})
        chart_sheet.set_chart(bar_chart)
        bar_chart.add_series({"values": "=Sheet1!$B$1:$B$2"})
        for index, row in enumerate(rows):
            sheet.write_row(index, 1, row)
    return name


TYPED_ROWS = [["x", "day", "y"], [1e-12, datetime.date(2024, 2, 1), 1.5], [1234.567, datetime.date(2024, 1, 2), 0.3]]
GZIP_CONTENT = gzip.compress("".join(",".join(map(str, row)) + "\n" for row in TYPED_ROWS).encode())


@pytest.mark.parametrize("container", ["gzip", "workbook", "stdin"])
def test_container_format_preserves_values(run, container):
    options = list(map(str, ("--target", "y", "--features", "x", "day", *FIT_OPTIONS)))
    if container == "gzip":
        Path("in.csv.gz").write_bytes(GZIP_CONTENT)
        run("fit", "in.csv.gz", *options)
    elif container == "workbook":
        run("fit", write_workbook("in.xlsx", [["Title"], [], *TYPED_ROWS]), *options)
    else:
        subprocess.run([sys.executable, "-m", "knn_native", "fit", "-", *options], input=GZIP_CONTENT, check=True)
    assert load_training_data() == ([row[:2] for row in TYPED_ROWS[1:]], [1.5, 0.3])


def test_truncated_gzip_is_rejected(run):
    Path("truncated.gz").write_bytes(GZIP_CONTENT[:-9])
    assert "cannot be read" in run("fit", "truncated.gz", *X_TO_Y_OPTIONS, status=2).err


def test_only_formulas_are_escaped(run):
    labels = ["+", "-", "-5", "+A1", "=1+1", "@x"]
    write_file("in", "x,label\n" + "".join(f"{index},{label}\n" for index, label in enumerate(labels)))
    run("fit", "in", "--target", "label", *FIT_OPTIONS)
    assert run_predict(run, "in") == ["+", "-", "-5", "'+A1", "'=1+1", "'@x"]
    pl.DataFrame({"x": [-1.0], "=note": ["=2+2"]}).write_parquet("new.parquet")
    for name in "new.parquet", write_workbook("new.xlsx", [["x", "=note"], [-1, "=2+2"]]):
        assert run("predict", "model", name).out.replace(".0", "") == "x,'=note,prediction\n-1,'=2+2,+\n"


def test_headerless_predict_keeps_incomplete_rows(run):
    run("fit", write_file("in", "1,2,3,4.5\n5,6,7,8.5\n"), "--no-header", "--target", 4, *FIT_OPTIONS)
    assert len(run_predict(run, write_file("new", "1,,\n,,3\n5,6,7\n5,6,7\n5,6,7\n"), "--no-header")) == 5


def test_predict_overwrites_plain_input_in_place(run):
    run("fit", write_file("in", "x,y\n1,4.5\n5,8.5\n"), "--target", "y", *FIT_OPTIONS)
    run("predict", "model", write_file("new", 'x,note\r\n1,"two\r\nlines"\r\n'), "-o", "new")
    assert Path("new").read_bytes() == b'x,note,prediction\n1,"two\r\nlines",4.5\n'


def test_predict_does_not_overwrite_input_with_title(run):
    run("fit", write_file("in", "x,y\n1,4.5\n5,8.5\n"), "--target", "y", *FIT_OPTIONS)
    assert "would lose" in run("predict", "model", write_file("new", "Title\nx,z\n1,2\n"), "-o", "new", status=2).err
    assert Path("new").read_text().startswith("Title")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no /dev/stdout")
def test_output_to_descriptor_preserves_existing_content(run):
    run("fit", write_file("in", "x,y\n1,4.5\n5,8.5\n"), "--target", "y", *FIT_OPTIONS)
    with open(write_file("log", "earlier\n"), "ab") as log:
        subprocess.run([sys.executable, "-m", "knn_native", "predict", "model", "in", "-o", "/dev/stdout"], stdout=log)
        error_message = run("fit", "in", "--target", "y", "-o", f"/dev/fd/{log.fileno()}", status=2).err
    assert "cannot be appended" in error_message
    assert Path("log").read_text() == "earlier\nx,y,prediction\n1,4.5,4.5\n5,8.5,8.5\n"


def write_wide_table(column_count):
    lines = [",".join(f"{prefix}{index}" for index in range(column_count)) for prefix in ("c", "1.", "2.")]
    return write_file("in", "\n".join(lines))


def test_wide_table_is_read(run):
    output = run("evaluate", write_wide_table(600), "--target", "c0", "-k", 1, "--json")
    assert len(json.loads(output.out)["features"]) == 599


def test_column_count_above_limit_is_rejected(run):
    output = run("fit", write_wide_table(1_000_001), "--target", "c0", "-o", "model", status=2)
    assert "1,000,001 columns, and the limit is 50,000" in output.err


def choose_option(rng, *options):
    return options[rng.integers(len(options))]


def format_numbers(rng, values, decimal_count, decimal_mark, group_mark):
    """Format `values` with a random negative style and unit."""
    negative_template = choose_option(rng, "-{}", "\u2212{}", "({})", "{}-")
    unit_template = choose_option(rng, "{}", "{}", "${}", "{} €", "{} kg")
    texts = []
    for value in values:
        digits = f"{abs(value):,.{decimal_count}f}".translate({ord(","): group_mark, ord("."): decimal_mark})
        text = unit_template.format(digits)
        texts.append(negative_template.format(text) if value < 0 else text)
    return texts


def write_random_dialect(seed):
    """Write a table in a random dialect to the file "in", and return its feature rows and targets."""
    rng = np.random.default_rng(seed)
    decimal_counts = [choose_option(rng, 0, 1, 2, 3) for _ in range(3)]
    numbers = [
        (rng.normal(size=12) * choose_option(rng, 9, 900, 9e5)).round(count).tolist() for count in decimal_counts
    ]
    day_offsets = rng.integers(choose_option(rng, 9, 900), size=12).tolist()
    days = [datetime.date(2020, 1, 1) + datetime.timedelta(offset) for offset in day_offsets]
    towns = [choose_option(rng, "Ely", "Rye East", 'The "Old" Mill', "A, B; C") for _ in range(12)]
    decimal_mark = choose_option(rng, ".", ",")
    separator = choose_option(rng, ",", ";", "\t", "|", " ")
    group_mark = choose_option(rng, "", "", "\u00a0", " ", "'", "," if decimal_mark == "." else ".")
    if decimal_mark == "," and group_mark == "." and separator != ";":
        decimal_counts[2] = max(1, decimal_counts[2])  # a file with only numbers like 1.234 has decimal points
    a_texts, b_texts, y_texts = (
        format_numbers(rng, values, decimal_count, decimal_mark, group_mark)
        for values, decimal_count in zip(numbers, decimal_counts, strict=True)
    )
    date_format = choose_option(rng, "%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y")
    day_texts = [day.strftime(date_format) for day in days]
    header = ["a", "b", "town", "day", choose_option(rng, "y", "Y", " y ")]
    rows = [header, *zip(a_texts, b_texts, towns, day_texts, y_texts, strict=True)]
    if seed % 5 == 0 and separator != " ":
        rows = [[*row, ""] for row in rows]
    rows = choose_option(rng, [], [["Sales"], []], [["Exported", "today"]]) + rows
    rows.insert(int(rng.integers(len(rows))), [])
    buffer = io.StringIO()
    line_terminator = choose_option(rng, "\n", "\r\n", "\r")
    quoting = choose_option(rng, csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    csv.writer(buffer, delimiter=separator, lineterminator=line_terminator, quoting=quoting).writerows(rows)
    compress = choose_option(rng, bytes, gzip.compress)
    byte_order_mark = choose_option(rng, "", "\ufeff")
    Path("in").write_bytes(compress((byte_order_mark + buffer.getvalue()).encode()))
    return list(map(list, zip(numbers[0], numbers[1], towns, days, strict=True))), numbers[2]


@pytest.mark.slow
def test_random_dialect_is_parsed_exactly_or_rejected_as_ambiguous(run, monkeypatch):
    monkeypatch.setattr(table, "BATCH_CHARACTERS", 90)
    options = "--target", "y", "--features", "a", "b", "town", "day", "--task", "regression", *FIT_OPTIONS
    parsed_count = 0
    for seed in range(120):
        expected = write_random_dialect(seed)
        Path("model").unlink(missing_ok=True)
        output = run("fit", "in", *options, status=None)
        if not Path("model").exists():
            assert "--decimal" in output.err or "--date-order" in output.err, (seed, output.err)
            continue
        parsed_count += 1
        assert load_training_data() == expected, seed
    assert parsed_count > 85
