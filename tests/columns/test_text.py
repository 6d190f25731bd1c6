"""The parsers of numbers, dates and durations, against Python's own."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from knn_native._columns.column import CellError, ColumnType
from knn_native._columns.converter import Converter
from knn_native._columns.inference import infer_column
from knn_native._columns.missing import find_sentinels
from knn_native._columns.number_text import parse_numbers
from knn_native._columns.periods import compute_period_starts
from knn_native._columns.sources import list_values


def infer_test_column(source, **options):
    return infer_column(source, "column", Converter(**options))


@pytest.mark.parametrize("template", ["{!r}", "{:.3f}", "{:,.2f}", "{:.17e}", "{:.0f}", "{:+.20f}"])
def test_parsed_number_is_correctly_rounded(template):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=3000) * 10.0 ** rng.integers(-30, 30, 3000)
    texts = [template.format(number) for number in numbers.tolist()]
    assert parse_numbers(texts).values["."].tolist() == [float(text.replace(",", "")) for text in texts]


@pytest.mark.parametrize("is_file", [False, True])
def test_polars_cast_equals_parser(is_file):
    rng = np.random.default_rng(0)
    numbers = ["1.5", "-2", "+3.25", ".5", "7.", "1e3", "1.250", "950", "0.125"]
    cells = [*numbers, "NA", "", None, " 4", "1,5", "inf", "1_0"]

    def read_values_or_error(source):
        try:
            return list_values(infer_test_column(source, is_file=is_file))
        except CellError as error:
            return error.row, error.problem

    for _ in range(300):
        texts = [cells[index] for index in rng.choice(rng.choice(len(cells), 3), 12)]
        assert read_values_or_error(pl.Series(texts, dtype=pl.String)) == read_values_or_error(texts), texts


@pytest.mark.parametrize(
    ("texts", "expected", "unit"),
    [
        (["1,944 sq ft", "640 sq ft"], [1944, 640], "sq ft"),
        (["$125,000", "$310,500"], [125000, 310500], "$"),
        (["52,5 m2", "80 m²"], [52.5, 80], "m2"),
        (["1.234,5", 2.125, None], [1234.5, 2.125, None], ""),
        (["$10K", "$1.5M", "$2bn", "$900"], [1e4, 1.5e6, 2e9, 900], "$"),
        (["10K", "20K"], [10, 20], "K"),
        (["1.250", "2.500", "3.750", "0"], [1.25, 2.5, 3.75, 0], ""),
        (["12%", "#DIV/0!", "=B2*2"], [0.12, None, None], "%"),
    ],
)
def test_formatted_numbers_are_parsed(texts, expected, unit):
    column = infer_test_column(texts)
    assert (list_values(column), column.type.unit) == (expected, unit)


@pytest.mark.parametrize(
    "template",
    ["%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p", "%b %d, %Y %H:%M:%S", "%A, %d %B %Y %H:%M:%S"],
)
def test_formatted_dates_are_parsed(template):
    seconds = np.random.default_rng(0).integers(-30 * 365 * 86400, 40 * 365 * 86400, 500)
    dates = pd.to_datetime(seconds, unit="s")
    assert (infer_test_column(dates.strftime(template).tolist()).values == dates.to_numpy()).all()


def test_offsets_are_converted_to_utc():
    column = infer_test_column(["2024-01-31T22:30:00Z", "2024/02/01 00:30+02:00", "2024-01-31 17:00-0530"])
    assert column.values.tolist() == [datetime.datetime(2024, 1, 31, 22, 30)] * 3


@pytest.mark.parametrize(("first_year", "last_year"), [(1935, 1999), (1955, 2005), (2020, 2024), (2025, 2055)])
def test_century_is_inferred_from_column(first_year, last_year):
    texts = [f"3/14/{year % 100:02}" for year in range(first_year, last_year + 1)]
    assert infer_test_column(texts).type.year_range == (first_year, last_year)


@pytest.mark.parametrize(("year_range", "expected"), [((1940, 1999), 1955), ((2020, 2060), 2055), ((1850, 1870), 1855)])
def test_century_is_nearest_training_range(year_range, expected):
    column = Converter().convert(["3/14/55"], "born", ColumnType("date", year_range=year_range))
    assert column.values[0].item().year == expected


@pytest.mark.parametrize("format_duration", [str, lambda value: str(value.to_pytimedelta()), pd.Timedelta.isoformat])
def test_formatted_durations_are_parsed(format_duration):
    durations = pd.to_timedelta(np.random.default_rng(0).integers(-(10**12), 10**12, 300), unit="us")
    assert (infer_test_column(list(map(format_duration, durations))).values == durations.to_numpy()).all()


@pytest.mark.parametrize(
    ("texts", "problem"),
    [
        (["01/02/2024", "03/04/2024"], "could be two dates"),
        (["2024-01-31T22:30Z", "2024-01-31T22:30"], "has no time zone"),
        (["59:30", "1:02:03"], "could be hours or minutes"),
        (["19:30", "1:02:00"], "could be hours or minutes"),
        (["1", "2", "inf"] * 5, "is not a number"),
        (["950", "2.250"], "could be a decimal or thousands"),
        ([f"{index}.5" for index in range(30)] + ["On request"], "is not a number"),
    ],
)
def test_ambiguous_text_is_rejected(texts, problem):
    with pytest.raises(CellError, match=problem):
        infer_test_column(texts)


@pytest.mark.parametrize(
    "texts",
    [
        ["1", "2", "3+", "2"],
        ["1st", "2nd", "3rd"],
        ["2019-20", "2020-21"],
        ["2009-10", "2010-11", "2011-12"],
        [f"{year}-{year - 1999}" for year in range(2009, 2021)],
        ["3.9.18", "3.10.12"],
        [f"{minute}:30" for minute in range(1, 12)] + ["00:34.9"],
        [f"{n} {name}" for n, name in enumerate("abcdefg")],
    ],
)
def test_text_with_digits_stays_categorical(texts):
    assert list_values(infer_test_column(texts)) == texts


@pytest.mark.parametrize(
    ("texts", "kind"),
    [
        (["03.09.18", "03.10.12"], "date"),
        (["3.9.2018", "3.10.2012"], "date"),
        (["2009-10", "2009-11"], "date"),
        (["19:30", "01:02:00"], "time"),
        (["19:30", "1:02:00 PM"], "time"),
    ],
)
def test_unambiguous_temporal_text_is_parsed(texts, kind):
    assert infer_test_column(texts).kind == kind


@pytest.mark.parametrize("frequency", ["Y", "Y-MAR", "Q", "Q-FEB", "M", "W", "W-WED", "W-MON", "D", "h", "min", "s"])
def test_period_starts_equal_pandas(frequency):
    periods = pd.period_range("1968-05-07", periods=120, freq=frequency)
    assert (compute_period_starts(periods.asi8, periods.freqstr) == periods.to_timestamp().to_numpy()).all()


@pytest.mark.parametrize(
    ("other_values", "repeated", "expected"),
    [
        (np.linspace(100, 110, 200), [-200], (-200,)),
        (np.linspace(100, 110, 200), [9999.9], (9999.9,)),
        (np.linspace(100, 110, 200), [-999, 9999], (-999, 9999)),
        (np.linspace(100, 110, 200), [5000], (5000,)),
        (np.linspace(100, 110, 200), [500], ()),
        (np.linspace(100, 110, 200), [0], ()),
        (np.linspace(100, 110, 200), [111], ()),
        (np.linspace(0, 10, 200), [-999, -888], (-999, -888)),
        (np.linspace(0, 10, 200), [9999, 9998], (9999, 9998)),
        (np.linspace(0, 10, 200), [88, 100], ()),
        (np.linspace(2, 1479, 200), [-200], (-200,)),
        (np.linspace(0, 20, 200), [99], (99,)),
        (np.linspace(0, 20, 200), [100], ()),
        (np.linspace(2, 25, 200), [-18], ()),
        (np.linspace(0, 30, 200), [-10], ()),
        ([*range(6, 72, 6)] * 10, [360], ()),
        ([1, 2, 3, 4, 5] * 40, [-999], (-999,)),
        ([0, 1] * 40, [-999], (-999,)),
        ([1, 2, 3, 4, 5] * 40, [1000], ()),
        ([9.99, 19.99] * 40, [99.99], ()),
    ],
)
def test_only_isolated_nonzero_extremes_are_sentinels(other_values, repeated, expected):
    assert find_sentinels(np.append(other_values, repeated * 20).astype(float)) == expected


def test_numbered_label_is_not_a_number_with_a_unit():
    assert parse_numbers(["1. White", "2. Black", "12.", "1.5 kg"]).find_valid().tolist() == [False, False, True, True]
