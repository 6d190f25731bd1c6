"""Reads one column of pandas, Polars, Arrow, NumPy or Python without loss. Text is not parsed here."""

import datetime
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from knn_native._columns import frames
from knn_native._columns.column import DATE_DTYPE, DURATION_DTYPE, Column, ColumnType
from knn_native._columns.objects import (
    BOOLEAN,
    INTEGER,
    NUMBER,
    OBJECT,
    encode_objects,
    make_object_array,
    narrow_column,
    read_objects,
)
from knn_native._columns.periods import compute_period_starts, format_intervals
from knn_native._types import Array, ArrayLike, Booleans

CATEGORY = ColumnType("category")
DATE = ColumnType("date")
ZONED_DATE = ColumnType("date", is_zoned=True)
MIN_ENCODED_ROWS = 200  # for fewer rows, a frame library's dictionary encoding costs more than a Python loop
_TYPES = {
    "f": NUMBER,
    "i": INTEGER,
    "u": INTEGER,
    "b": BOOLEAN,
    "M": DATE,
    "m": ColumnType("duration"),
}
_ARROW_NUMBERS = ("int", "uint", "bool", "float", "double", "halffloat")
_POLARS_WIDE_INTEGERS = ("Int128", "UInt128")  # NumPy has no such type


def read_column(source: ArrayLike) -> Column:
    """Raise TypeError if the source does not hold one hashable value for each row."""
    if type(source) is Column:
        return source
    if isinstance(source, list | tuple):
        return read_objects(source)
    match frames.detect_container(source):
        case "pandas series" | "pandas array":
            return _read_pandas(source)
        case "polars series":
            return _read_polars(source)
        case "arrow array":
            return _read_arrow(source)
        case "arrow stream":
            return read_column(frames.load_stream(source))
    if isinstance(source, range):
        return Column(INTEGER, np.arange(source.start, source.stop, source.step))
    return _read_numpy(np.asanyarray(source))


def read_entries(source: ArrayLike) -> Column:
    """Read a column of categories. Python objects keep their own types, so True beside 2 does not become 1."""
    column = read_column(source)
    is_sequence = isinstance(source, list | tuple) and type(source) is not Column
    if column.has_dictionary or not (is_sequence or str(getattr(source, "dtype", "")) == "object"):
        return column
    values = source if is_sequence else source.tolist()
    return encode_objects(values, set(map(type, values)))


def read_distinct_texts(source: ArrayLike) -> Column | None:
    """Return an object column with one entry for each row, or None unless every value is a string."""
    is_sequence = isinstance(source, list | tuple)
    column_kinds = ("pandas series", "pandas array", "polars series", "arrow array")
    if not is_sequence and frames.detect_container(source) not in column_kinds:
        return None
    values = source if is_sequence else read_array(source)
    if not len(values) or type(values[0]) is not str or set(map(type, values)) != {str}:
        return None
    return Column(
        OBJECT, np.arange(len(values), dtype=np.int64), dictionary=list(values) if is_sequence else values.tolist()
    )


def read_array(source: ArrayLike) -> Array:
    """Return `source` as an array in its native dtype, or as Python objects if that dtype would alter a value."""
    kind = frames.detect_container(source)
    if kind == "polars series":
        if type(source.dtype).__name__ in _POLARS_WIDE_INTEGERS:
            return make_object_array(source.to_list())
        if getattr(source.dtype, "time_zone", None):
            return _to_fixed_offsets(source.to_list())
    elif kind == "arrow array":
        if _get_arrow_type_name(source.type).startswith(_ARROW_NUMBERS):
            return np.asarray(source.to_numpy(zero_copy_only=False))
        # Arrow turns the nulls of a chunked dictionary column into one of its categories.
        source = _decode_arrow(source)
        if getattr(source.type, "tz", None):
            return _to_fixed_offsets(source.to_pylist())
        if hasattr(source.type, "extension_name"):
            return make_object_array(source.to_pylist())
    elif kind == "pandas series" and hasattr(source.dtype, "pyarrow_dtype"):
        return read_array(source.array.__arrow_array__())
    return np.asarray(source)


def _to_fixed_offsets(dates: Sequence[datetime.datetime | None]) -> Array:
    """Return `dates` with fixed UTC offsets. Within a zone, Python treats the two repeated DST hours as equal."""
    return make_object_array(
        [date and date.astimezone(datetime.timezone(date.utcoffset() or datetime.timedelta())) for date in dates]
    )


def _read_numpy(array: Array, missing_mask: Booleans | None = None) -> Column:
    if array.ndim != 1:
        raise TypeError(f"expected one value for each row, got the shape {array.shape}")
    if type(array) is not np.ndarray:
        missing_mask = np.ma.getmaskarray(array) if hasattr(array, "mask") else None
        array = np.asarray(array)
    if missing_mask is not None and not missing_mask.any():
        missing_mask = None
    if array.dtype.kind in "iub":
        return Column(_TYPES[array.dtype.kind], array, missing_mask)
    if array.dtype.kind not in "fmMOUST":
        raise TypeError(f"expected numbers, text or dates, got the dtype {array.dtype}")
    column_type = _TYPES.get(array.dtype.kind)
    if missing_mask is not None:
        array = array.astype(array.dtype if column_type else object)
        array[missing_mask] = None
    return Column(column_type, array) if column_type else read_objects(array.tolist())


def _make_categories(codes: Array, categories: ArrayLike, is_ordered: bool) -> Column:
    """Return a category column. Unused `categories` are not converted, so their number does not affect the cost."""
    column = Column(CATEGORY, codes.astype(np.int64), dictionary=range(len(categories)), is_ordered=is_ordered)
    column = column.drop_unused_entries()
    entries = read_entries(categories.take(np.array(column.dictionary, np.int64)))
    return column._replace(dictionary=list_values(entries))


def list_values(column: Column) -> list[Any]:
    """Return each row's value as a scalar, with None for a missing value."""
    if column.has_dictionary:
        entries = [*column.dictionary, None]
        return [entries[code] for code in column.values.tolist()]
    values = list(column.values) if column.values.dtype.kind in "mM" else column.values.tolist()
    if column.kind == "time":
        values = [value and value.time() for value in (np.datetime64(0, "us") + column.values).tolist()]
    elif column.kind == "date" and column.type.is_zoned:
        values = [value and value.replace(tzinfo=datetime.UTC) for value in column.values.astype(DATE_DTYPE).tolist()]
    return [None if is_missing else value for value, is_missing in zip(values, column.find_missing(), strict=True)]


def _read_pandas(source: ArrayLike) -> Column:
    dtype = source.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return _read_numpy(source.to_numpy())
    array: Any = getattr(source, "array", source)
    if hasattr(dtype, "pyarrow_dtype"):
        return _read_arrow(array.__arrow_array__())
    if hasattr(dtype, "categories"):
        return _make_categories(array.codes, dtype.categories, bool(dtype.ordered))
    if getattr(dtype, "tz", None) is not None:
        return Column(ZONED_DATE, np.asarray(array.tz_convert(None)))
    if hasattr(dtype, "freq"):
        return _read_numpy(np.asarray(array.to_timestamp()))
    if dtype.kind in "iufb" and hasattr(dtype, "numpy_dtype"):
        return _read_numpy(array.to_numpy(dtype.numpy_dtype, na_value=0), np.asarray(array.isna()))
    if dtype.kind == "O" and len(source) >= MIN_ENCODED_ROWS:
        codes, distinct_values = source.factorize()
        dictionary = distinct_values.tolist()
        if set(map(type, dictionary)) == {str}:  # pandas would also merge 1 with True
            return Column(OBJECT, codes.astype(np.int64, copy=False), dictionary=dictionary)
    return read_objects(np.asarray(array, object).tolist())


def _read_polars(source: ArrayLike) -> Column:
    dtype = source.dtype
    type_name = type(dtype).__name__
    if type_name == "String":
        return _encode_polars_text(source)
    if type_name in ("Categorical", "Enum"):
        column = _encode_polars_text(source.cast(str))
        return column._replace(type=CATEGORY, is_ordered=type_name == "Enum") if column.kind == "object" else column
    if type_name == "Extension":
        return _read_extension(dtype.ext_name(), dtype.ext_metadata(), source.ext.storage())
    if type_name == "Time":
        nanoseconds = _read_polars(source.to_physical())
        return _make_temporal(ColumnType("time"), (nanoseconds.values // 1000).view(DURATION_DTYPE), nanoseconds)
    if getattr(dtype, "time_zone", None):
        ticks = _read_polars(source.to_physical())
        return _make_temporal(ZONED_DATE, ticks.values.view(f"M8[{dtype.time_unit}]"), ticks)
    if type_name not in _POLARS_WIDE_INTEGERS:
        is_boolean = type_name == "Boolean"
        is_integral = is_boolean or dtype.is_integer()
        if is_integral and source.null_count():
            filled_source = source.fill_null(False if is_boolean else 0)
            return _read_numpy(filled_source.to_numpy(), source.is_null().to_numpy())
        if is_integral or dtype.is_float() or dtype.is_temporal():
            return _read_numpy(source.to_numpy())
    return read_objects(source.to_list())


def _make_temporal(column_type: ColumnType, values: Array, ticks: Column) -> Column:
    return _read_numpy(values, ticks.missing_mask)._replace(type=column_type)


def _encode_polars_text(texts: ArrayLike) -> Column:
    if len(texts) < MIN_ENCODED_ROWS:
        return read_objects(texts.to_list())
    present_texts = texts.drop_nulls()
    sample = present_texts.gather_every(1 + len(present_texts) // 4096)
    if len(present_texts) > 50_000 and 100 * sample.n_unique() > 99 * len(sample):  # hashing would save few entries
        is_present = texts.is_not_null().to_numpy()
        codes = np.where(is_present, is_present.cumsum(dtype=np.int64) - 1, -1)
        return Column(OBJECT, codes, dictionary=present_texts.to_list())
    distinct_values = present_texts.unique(maintain_order=True)
    indices = type(texts)(np.arange(len(distinct_values), dtype=np.int64))
    codes = texts.replace_strict(distinct_values, indices, default=-1, return_dtype=indices.dtype).to_numpy()
    return narrow_column(Column(OBJECT, codes, dictionary=distinct_values.to_list()))


def _get_arrow_type_name(arrow_type: object) -> str:
    return str(arrow_type).partition("[")[0]


def _decode_arrow(source: ArrayLike) -> ArrayLike:
    """Return the same values in a type that every Arrow function takes."""
    if hasattr(source.type, "index_type"):
        source = source.cast(source.type.value_type)
    return source.cast("large_string") if str(source.type) == "string_view" else source


def _read_arrow(source: ArrayLike) -> Column:
    arrow_type = source.type
    type_name = _get_arrow_type_name(arrow_type)
    if type_name.startswith(("int", "uint", "bool")) and source.null_count:
        filled_source = source.fill_null(False if type_name == "bool" else 0)
        return _read_numpy(read_array(filled_source), read_array(source.is_null()))
    if type_name.startswith((*_ARROW_NUMBERS, "date", "timestamp", "duration")):
        column = _read_numpy(source.to_numpy(zero_copy_only=False))
        return column._replace(type=ZONED_DATE) if type_name == "timestamp" and arrow_type.tz else column
    is_text = type_name in ("string", "large_string", "string_view")
    if is_text and len(source) < MIN_ENCODED_ROWS:
        return read_objects(source.to_pylist())
    if type_name == "month_day_nano_interval":
        return read_objects(list(map(_convert_interval, source.to_pylist())))
    chunks = getattr(source, "chunks", [source])
    if type_name.startswith("dictionary") and any(chunk.dictionary.null_count for chunk in chunks):
        source = _decode_arrow(source).dictionary_encode()  # Arrow cannot unify dictionaries that contain nulls
    if hasattr(source, "num_chunks"):
        source = source.chunk(0) if source.num_chunks == 1 else source.combine_chunks()
    if is_text or type_name.startswith("dictionary"):
        encoded = _decode_arrow(source).dictionary_encode() if is_text else source
        codes = encoded.indices.cast("int64").fill_null(-1).to_numpy()
        if is_text:
            return narrow_column(Column(OBJECT, codes, dictionary=encoded.dictionary.to_pylist()))
        return _make_categories(codes, _decode_arrow(encoded.dictionary), arrow_type.ordered)
    if type_name.startswith("extension<pandas."):
        return _read_extension(arrow_type.extension_name, arrow_type.__arrow_ext_serialize__(), source.storage)
    return read_objects(source.to_pylist())


def _convert_interval(interval: Any) -> Any:
    """Return an Arrow interval as a duration, unless it has months, whose length varies."""
    if interval is None or interval.months:
        return interval
    return datetime.timedelta(days=interval.days, microseconds=interval.nanoseconds // 1000)


def _read_extension(name: str, metadata: str | bytes, storage: ArrayLike) -> Column:
    """Read an Arrow extension type from its storage, which is an Arrow array or a Polars series."""
    if name == "pandas.interval":
        intervals = storage.to_pylist() if hasattr(storage, "to_pylist") else storage.to_list()
        return read_objects(format_intervals(intervals, json.loads(metadata)["closed"]))
    column = read_column(storage)
    if name != "pandas.period":
        return column
    return _make_temporal(DATE, compute_period_starts(column.values, json.loads(metadata)["freq"]), column)
