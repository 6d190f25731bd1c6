"""The `predict` command: streams a table to the output with prediction columns added."""

import codecs
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import chain, islice

import numpy as np
import polars as pl

from knn_native import TabularClassifier, TabularRegressor
from knn_native._columns.column import Column
from knn_native._columns.names import normalize_name
from knn_native._estimators.base import get_model
from knn_native._io.files import is_descriptor_path
from knn_native._types import Array
from knn_native._utils.chunks import iterate_chunks
from knn_native.cli.batch import Batch, format_column, take_rows
from knn_native.cli.layout import WHITESPACE
from knn_native.cli.models import Model, get_config, get_conventions, get_schema, open_model
from knn_native.cli.notices import add_notice
from knn_native.cli.output import is_same_file, open_output
from knn_native.cli.reader import Reader
from knn_native.cli.table import Table
from knn_native.cli.terminal import open_progress_bar

MAX_CHUNK_VALUES = 1 << 22
# A spreadsheet evaluates text that matches _FORMULA, unless it also matches _SIGNS_OR_NUMBER.
_FORMULA = r"^\s*[-+=@]"
_SIGNS_OR_NUMBER = r"^\s*(?:[-+=@]+|[-+](?:inf|\p{Sc}?[.,]?[0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?%?))\s*$"


def _escape_formulas(texts: pl.Series) -> pl.Series:
    """Prefix each formula with an apostrophe, so that a spreadsheet reads it as text."""
    is_formula = texts.str.contains(_FORMULA)
    if not is_formula.any():
        return texts
    is_formula &= ~texts.str.contains(_SIGNS_OR_NUMBER)
    return ("'" + texts).zip_with(is_formula.fill_null(False), texts)


def _predict_columns(model: Model, rows: Mapping[str, Column], options: Namespace) -> list[tuple[str, Array]]:
    """Return the name and values of each output column to add."""
    results = [("prediction", model.predict(rows))]
    if isinstance(model, TabularRegressor) and options.interval:
        results += zip(("lower", "upper"), model.predict_interval(rows, options.interval), strict=True)
    if isinstance(model, TabularRegressor) and options.quantiles:
        quantiles = list(dict.fromkeys(options.quantiles))
        quantile_columns = model.predict_quantiles(rows, quantiles).swapaxes(0, 1)
        results += zip(map("quantile_{}".format, quantiles), quantile_columns, strict=True)
    if isinstance(model, TabularClassifier) and options.probabilities:
        results += zip(map("probability_{}".format, model.classes_), model.predict_proba(rows).T, strict=True)
    columns = []
    for name, values in results:
        if values.ndim == 2:
            columns += [(f"{name}_{number}", column) for number, column in enumerate(values.T, 1)]
        else:
            columns.append((name, values))
    return columns


def _format_predictions(values: Array, decimal_mark: str) -> pl.Series:
    if values.dtype.kind not in "iuf":
        return _escape_formulas(pl.Series(list(map(str, values)), dtype=pl.String))
    return format_column(pl.Series(np.ascontiguousarray(values)), decimal_mark)


def _check_missing_values(model: Model, table: Table, batch: Batch, rows: Mapping[str, Column]) -> None:
    for name in get_model(model).list_required_columns():
        if (is_missing := rows[name].find_missing()).any():
            problem = "the value is missing, and this model does not impute missing values"
            table.raise_cell_error(batch.lines[is_missing.argmax()], table.find_column(name), problem)


def _generate_output(model: Model, table: Table, options: Namespace) -> Iterator[list[pl.Series]]:
    """Yield chunks of output rows as text columns. The first chunk is the header."""
    schema = get_schema(model)
    conventions = get_conventions(model)
    reader = Reader(table, options, schema, conventions.is_typed)
    empty_batch = Batch([[]] * len(table.names), np.empty(0, np.int64))
    added_names = [name for name, _ in _predict_columns(model, reader.convert_features(empty_batch), options)]

    def escape_input(texts: pl.Series) -> pl.Series:
        # Text from a workbook or a Parquet file becomes executable in CSV. Text from a CSV file is left unchanged.
        return _escape_formulas(texts) if table.is_typed else texts

    header = escape_input(pl.Series(table.layout.header, dtype=pl.String)).to_list()
    input_names = set(map(normalize_name, header))
    for name in added_names:
        while normalize_name(name) in input_names:
            name += "_new"
        header.append(name)
    yield [pl.Series([name or None], dtype=pl.String) for name in header]
    max_rows = max(1, MAX_CHUNK_VALUES // (len(get_model(model).encoding.features) + len(added_names)))
    for batch in table.read_batches():
        columns = reader.convert_features(batch)
        _check_missing_values(model, table, batch, columns)
        reader.count_missing_and_unseen(schema, columns)
        decimal_mark = reader.decimal_mark or (conventions.decimal if table.separator != "," else None) or "."
        for chunk in iterate_chunks(len(batch.lines), max_rows):
            results = _predict_columns(model, take_rows(columns, chunk), options)
            input_texts = [escape_input(format_column(column, decimal_mark)) for column in batch.take(chunk).columns]
            yield input_texts + [_format_predictions(values, decimal_mark) for _, values in results]
    reader.report_counts()


def _check_options(model: Model, options: Namespace) -> None:
    output_path = options.output
    config = get_config(model)
    for option in "interval", "quantiles":
        if getattr(options, option) and (config.estimator_type != "regressor" or config.predicts_within_radius):
            raise ValueError(f"--{option} requires a k-nearest-neighbour regressor, got {config.estimator_name}")
    if options.probabilities and (not isinstance(model, TabularClassifier) or isinstance(model.classes_, list)):
        raise ValueError("--probabilities requires a single-output classifier")
    if is_same_file(output_path, options.model):
        raise ValueError(f"-o {output_path} would overwrite the model")
    if output_path and output_path.lower().endswith((".parquet", ".xlsx", ".xls", ".ods", ".gz", ".zip", ".json")):
        raise ValueError(f"-o {output_path}: predictions are written as plain text, such as .csv or .tsv")


def _check_overwrite(table: Table, options: Namespace) -> None:
    """Raise if writing the output over the input file would lose data."""
    if table.source.kind != "text" or table.layout.notices or options.skip_rows:
        lost_data = "its title lines or its file format"
    elif options.output is None or is_descriptor_path(options.output):
        lost_data = "its unread rows"
    else:
        return
    raise ValueError(f"overwriting {table.path} would lose {lost_data}; pass another file to -o")


def run_command(options: Namespace, stack: ExitStack) -> None:
    model = open_model(options.model)
    output_path = options.output
    _check_options(model, options)
    table = Table(options.data, options, get_schema(model).names, stack, get_conventions(model).decimal)
    if is_same_file(output_path, options.data):
        _check_overwrite(table, options)
    is_tabbed = table.separator == WHITESPACE or (output_path and output_path.lower().endswith(".tsv"))
    separator = "\t" if is_tabbed else table.separator
    encoder = codecs.getincrementalencoder(table.source.encoding if output_path else "utf-8")()
    chunks = _generate_output(model, table, options)
    first_chunks = list(islice(chunks, 2))  # an error in the first batch is raised before any output
    row_count = -1  # excludes the header
    shows_progress = bool(output_path) or not sys.stdout.isatty()
    with (
        open_output(output_path) as file,
        open_progress_bar("Predicting", is_enabled=shows_progress) as (report_progress,),
    ):
        for columns in chain(first_chunks, chunks):
            if file.isatty():  # replace control characters, which a terminal would interpret
                columns = [column.str.replace_all(r"[\p{Cc}&&[^\n\t]]", "\ufffd") for column in columns]
            frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
            file.write(encoder.encode(frame.write_csv(separator=separator, include_header=False)))
            row_count += len(frame)
            report_progress(table.read_fraction, f"{row_count:,} rows")
    if output_path:
        add_notice(f"Wrote {row_count:,} rows to {output_path}.")
