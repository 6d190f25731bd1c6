"""The `knn-native` command: reads tables, and runs the estimators of `_tabular` on them.

This module imports no optional dependency, so --help starts quickly. May import any layer but `dask`.
"""

import argparse
import gc
import io
import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import NoReturn

from knn_native._version import __version__
from knn_native.cli.notices import flush_notices, print_error

_DATA_HELP = "a CSV, TSV, gzip, .xlsx or Parquet file, or - for standard input"
OPTIONAL_MODULES = ("polars", "sklearn", "rich", "matplotlib", "python_calamine")
USAGE_ERROR_STATUS = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_error(f"{message} (see {self.prog} --help)")
        raise SystemExit(USAGE_ERROR_STATUS)


def _parse_k(text: str) -> int | str:
    if text != "auto" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a positive integer or auto, got {text!r}")
    return text if text == "auto" else int(text)


def _parse_integer(text: str, minimum: int) -> int:
    if not (text.isdecimal() and int(text) >= minimum):
        raise argparse.ArgumentTypeError(f"must be an integer >= {minimum}, got {text!r}")
    return int(text)


def _parse_fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be in (0, 1), got {text!r}")


def _parse_separator(text: str) -> str:
    text = {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)
    if len(text.encode()) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"must be one character, tab or space, got {text!r}")
    return text


def _build_input_parser() -> _Parser:
    parser = _Parser(add_help=False)
    add_option = parser.add_argument_group("reading tables").add_argument
    add_option("--sep", type=_parse_separator, help="the separator (default: inferred from , ; tab | space)")
    add_option(
        "--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, . or , (the other may group thousands)"
    )
    add_option(
        "--date-order",
        choices=("dmy", "mdy", "ymd"),
        help="for dates such as 01/02/2024, if the other dates do not determine it",
    )
    add_option("--encoding", help="the text encoding (default: UTF-8)")
    add_option("--missing", nargs="*", metavar="VALUE", help="additional text or numbers that denote a missing value")
    add_option("--sheet", metavar="NAME", help="the workbook's sheet (default: the first that has the columns)")
    add_option(
        "--skip-rows",
        type=partial(_parse_integer, minimum=0),
        metavar="N",
        help="lines above the header (default: any titles)",
    )
    add_option("--no-header", action="store_true", help="there are no column names: call them 1, 2, ...")
    return parser


def _build_model_parser() -> _Parser:
    parser = _Parser(add_help=False)
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    add_option = parser.add_argument_group("the model").add_argument
    add_option("--target", required=True, metavar="COL", help="the column to predict")
    add_option(
        "--features", nargs="+", metavar="COL", help="default: all but ids, row counters, constants and free text"
    )
    add_option("--exclude", nargs="+", default=[], metavar="COL", help="columns that are not to be features")
    add_option("--categorical", nargs="+", default=[], metavar="COL", help="read these as categories, not numbers")
    add_option("--id", metavar="COL", help="names each row in explanations (default: its line in the file)")
    add_option("--group", metavar="COL", help="rows with the same value are never used to score or tune each other")
    add_option("--time", metavar="COL", help="rows are scored and tuned from earlier rows only")
    add_option("--weight", metavar="COL", help="a positive number that multiplies each row's weight as a neighbour")
    add_option("--balanced", action="store_true", help="weight each class inversely to its number of rows")
    add_option("--task", choices=("regression", "classification"), help="default: inferred from the target")
    add_option("--log-target", action="store_true", help="model the target's logarithm, which suits prices")
    add_option("-k", type=_parse_k, default="auto", metavar="N|auto", help="N is plain kNN (default: tune everything)")
    add_option("--tune", action="store_true", help="with -k N, tune everything but k")
    add_option("--scale", choices=("standard", "minmax", "robust", "none"), default="standard", help="with -k N")
    add_option("--learn-weights", action="store_true", help="with -k N, learn a weight for each feature")
    add_option(
        "--ties", choices=("first", "all"), default="all", help="which rows tied with the k-th count (default: all)"
    )
    add_option("--seed", type=int, default=123, help="seeds the split (default: 123)")
    return parser


def _build_parser() -> _Parser:
    input_parser = _build_input_parser()
    model_parser = _build_model_parser()
    parser = _Parser(prog="knn-native", description="Exact k-nearest-neighbour models from tables.")
    parser.add_argument("--version", action="version", version=__version__)
    add_command = parser.add_subparsers(dest="command", required=True).add_parser

    evaluate = add_command(
        "evaluate", parents=[model_parser, input_parser], help="fit on some rows and score on the rest"
    )
    split = evaluate.add_mutually_exclusive_group()
    split.add_argument(
        "--test-size", type=_parse_fraction, default=0.25, metavar="FRACTION", help="rows held out (default: 0.25)"
    )
    split.add_argument("--test", metavar="FILE", help="score on this table, and fit on all of DATA")
    split.add_argument(
        "--cv",
        type=partial(_parse_integer, minimum=2),
        metavar="N",
        help="cross-validate in N folds, and show the spread",
    )
    evaluate.add_argument("--plots", metavar="DIR", help="write plots to this directory")
    evaluate.add_argument("--json", action="store_true", help="print the results as one JSON object")

    fit = add_command("fit", parents=[model_parser, input_parser], help="fit on every row and save the model")
    fit.add_argument("-o", "--output", required=True, metavar="MODEL")
    fit.add_argument("--index", action="store_true", help="save the search index too, so that the model loads faster")

    predict = add_command("predict", parents=[input_parser], help="add a prediction column to a table")
    predict.add_argument("model", metavar="MODEL")
    predict.add_argument("data", metavar="DATA", help=_DATA_HELP)
    predict.add_argument("-o", "--output", metavar="OUT", help="default: standard output")
    predict.add_argument("--interval", type=_parse_fraction, metavar="COVERAGE", help="add lower and upper columns too")
    predict.add_argument(
        "--quantiles", nargs="+", type=_parse_fraction, default=[], metavar="Q", help="add a column for each quantile"
    )
    predict.add_argument("--probabilities", action="store_true", help="add each class's probability too")

    explain = add_command("explain", parents=[input_parser], help="show the neighbours behind one prediction")
    explain.add_argument("model", metavar="MODEL")
    explain.add_argument("values", nargs="+", metavar="COL=VALUE|FILE", help="the row's values, or a table with --row")
    explain.add_argument(
        "--row",
        type=partial(_parse_integer, minimum=1),
        metavar="N",
        help="the row of FILE to explain, counting from 1",
    )
    return parser


def main(arguments: list[str] | None = None) -> int:
    options = _build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape characters that the terminal cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with ExitStack() as stack:
            import_module(f"{__name__}.{options.command}").run_command(options, stack)
        sys.stdout.flush()
        flush_notices()
        return 0
    except ImportError as error:
        if not any(name in str(error) for name in OPTIONAL_MODULES):
            raise
        message = 'this command needs the cli extra: in the source directory, pip install ".[cli]"'
    except BrokenPipeError:  # the reader exited, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (ValueError, TypeError, MemoryError) as error:
        message = " ".join(str(error).splitlines()) or "out of memory"
    except KeyboardInterrupt:
        return 130
    print_error(message)
    return USAGE_ERROR_STATUS


def run_console_script() -> int:
    """Run `main` as the process entry point. Garbage collection during imports and at exit would slow a short run."""
    gc.freeze()
    gc.set_threshold(100_000)
    try:
        return main()
    finally:
        gc.freeze()
