"""The saved file: a tree of plain values and arrays, with a version and a checksum. See docs/format.md."""

import io
import json
import math
import os
import re
import stat
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, BinaryIO, TypeAlias, TypeGuard, cast

import numpy as np

from knn_native._columns import frames
from knn_native._io.checksum import BlockChecksum
from knn_native._io.preamble import ALIGNMENT, FORMAT, PREAMBLE_BYTES, FileError, Preamble
from knn_native._io.readers import CHUNK_BYTES, MappedReader, Reader, StreamReader, check_file_size, read_bytes
from knn_native._types import Array
from knn_native._utils.chunks import ceil_div
from knn_native._utils.mapped_file import is_mapped_by_process

PathOrFile: TypeAlias = str | os.PathLike[str] | BinaryIO


def _count_body_bytes(arrays: list[tuple[int, Array]]) -> int:
    return arrays[-1][0] + arrays[-1][1].nbytes if arrays else 0


def _pack(value: Any, name: str, arrays: list[tuple[int, Array]]) -> Any:
    """Convert `value` to JSON, and append each array and its byte offset to `arrays`.

    Every JSON object is a type tag, so no user value can be mistaken for a tag.
    """
    if isinstance(value, np.generic) and value.dtype.char not in "mMg":  # these have no lossless Python type
        value = value.item()
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if isinstance(value, list | tuple):
        items = [_pack(item, name, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    value = frames.get_labelled_values(value) or value
    if isinstance(value, Mapping):
        return {"dict": [[_pack(key, name, arrays), _pack(item, str(key), arrays)] for key, item in value.items()]}
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "OT":
            packed = {"objects": _pack(array.ravel().tolist(), name, arrays), "shape": array.shape}
            return packed | ({"dtype": "T"} if array.dtype.kind == "T" else {})
        start = ceil_div(_count_body_bytes(arrays), ALIGNMENT) * ALIGNMENT
        little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        arrays.append((start, little_endian))
        return {"array": little_endian.dtype.str, "shape": array.shape, "start": start}
    kind = "a callable" if callable(value) else f"a value of type {type(value).__name__}"
    raise TypeError(
        f"{name} holds {kind}, which cannot be saved: the format supports only numbers and text. Use pickle instead"
    )


def _check_shape(shape: list[Any]) -> None:
    if not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError(f"an array's shape must be a list of non-negative integers, not {shape}")


def _unpack_array(reader: Reader, dtype_name: str, shape: list[Any], start: int) -> Any:
    _check_shape(shape)
    if not re.fullmatch(r"[<>|][biufcmMSU][1-9][0-9]*(\[\w+\])?", dtype_name):
        raise ValueError(f"an array has the unsupported dtype {dtype_name!r}")
    dtype = np.dtype(dtype_name)
    data = reader.read_range(reader.body_start + start, math.prod(shape) * dtype.itemsize)
    array = data.view(dtype).astype(dtype.newbyteorder("="), copy=False)
    if reader.verify and dtype.kind == "U" and array.view(np.uint32).max(initial=0) > sys.maxunicode:
        raise ValueError("an array of text has a value that is not a Unicode code point")
    return array.reshape(shape)[()]


def _unpack(value: Any, reader: Reader) -> Any:
    match value:
        case list():
            if {list, dict}.isdisjoint(map(type, value)):  # saves a call for each label of a text column
                return value
            return [_unpack(item, reader) for item in value]
        case {"float": str(text)}:
            return float(text)
        case {"bytes": str(text)}:
            return bytes.fromhex(text)
        case {"tuple": list(items)}:
            return tuple(_unpack(items, reader))
        case {"dict": list(pairs)}:
            return dict(_unpack(pairs, reader))
        case {"objects": list(items), "shape": list(shape)}:
            _check_shape(shape)
            array = np.fromiter(_unpack(items, reader), object, len(items)).reshape(shape)
            return array.astype("T") if "dtype" in value and hasattr(np.dtypes, "StringDType") else array
        case {"array": str(dtype_name), "shape": list(shape), "start": int(start)}:
            return _unpack_array(reader, dtype_name, shape, start)
        case dict():
            raise ValueError(f"the object with the keys {list(value)} is not a valid tag")
    return value


def is_path(target: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(target, str | bytes | os.PathLike)


def describe_file(target: PathOrFile) -> str:
    name = target if is_path(target) else getattr(target, "name", None)
    return os.fsdecode(name) if is_path(name) and name else "the file object"


def _check_file_object(file: object, method: str) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError("path is a file object in text mode; open it in binary mode")
    if not hasattr(file, method):
        raise TypeError(f"path must be a path or a binary file object, not {type(file).__name__}")


def check_destination(target: PathOrFile) -> None:
    """Raise for a file object that cannot be saved to. Call it before reading a model, whose file may be truncated."""
    if is_path(target):
        return
    _check_file_object(target, "write")
    # Calling `fileno` on any other object could have side effects, such as moving a spooled file to disk.
    raw_file = getattr(target, "raw", target)
    if isinstance(raw_file, io.FileIO) and is_mapped_by_process(raw_file.fileno()):
        raise ValueError(
            f"{describe_file(target)} is memory-mapped, and must not be written through a file object; pass its path "
            "to save instead. If opening it has truncated it, the models that map it can no longer be used"
        )


def _write_all(file: BinaryIO, data: memoryview) -> None:
    position = 0
    while position < len(data):
        chunk = data[position : position + CHUNK_BYTES]
        size = file.write(chunk)
        if not isinstance(file, io.RawIOBase):  # only an unbuffered write may be partial
            size = len(chunk)
        elif not size:
            raise BlockingIOError(f"{describe_file(file)} accepted 0 of {len(chunk)} bytes; use a blocking file")
        position += size


def _write_file(file: BinaryIO, header: bytes, arrays: list[tuple[int, Array]], is_mappable: bool) -> None:
    checksum = BlockChecksum()

    def write_part(part: bytes | memoryview) -> None:
        checksum.update(part)
        _write_all(file, memoryview(part))

    length = PREAMBLE_BYTES + len(header) + _count_body_bytes(arrays) + checksum.digest_size
    write_part(Preamble(FORMAT, length, len(header), is_mappable).encode() + header)
    position = 0
    for start, array in arrays:
        write_part(bytes(start - position))
        write_part(array.reshape(-1).view(np.uint8).data)
        position = start + array.nbytes
    _write_all(file, memoryview(checksum.digest()))


def write(target: PathOrFile, contents: dict[str, Any]) -> None:
    """Write to a path, or at a file object's position. Only contents with an "index" can be mapped."""
    from knn_native._io.files import open_for_replacement

    arrays: list[tuple[int, Array]] = []
    header = json.dumps(_pack(contents, "the model", arrays)).encode()
    header += b" " * (-(PREAMBLE_BYTES + len(header)) % ALIGNMENT)
    with open_for_replacement(target) if is_path(target) else nullcontext(cast(BinaryIO, target)) as file:
        _write_file(file, header, arrays, is_mappable="index" in contents)


def _read_contents(reader: Reader) -> Any:
    """The header is parsed before the checksum is known, so a wrong checksum takes precedence over its errors."""
    try:
        header = reader.read_range(reader.header_start, reader.body_start - reader.header_start)
        contents = _unpack(json.loads(header.tobytes()), reader)
    except FileError:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        reader.finish()
        raise FileError(f"has an invalid header: {error}") from error
    reader.finish()
    return contents


def _read_path(path: str | os.PathLike[str], should_map: bool, verify: bool) -> Any:
    with open(path, "rb") as file:
        preamble = Preamble.read(file.read)
        status = os.fstat(file.fileno())
        is_regular = stat.S_ISREG(status.st_mode)
        if is_regular:
            check_file_size(preamble, status.st_size)
        reader_class = MappedReader if should_map and is_regular and preamble.is_mappable else StreamReader
        return _read_contents(reader_class(file, preamble, verify))


def read(source: PathOrFile, should_map: bool = False, verify: bool = True) -> Any:
    """Read a path, or a file object from its position to the end of the model. `should_map` needs a path."""
    try:
        if is_path(source):
            return _read_path(source, should_map, verify)
        _check_file_object(source, "read")
        if should_map:
            raise ValueError("mmap_mode='r' needs a path, not a file object")
        file = cast(BinaryIO, source)
        return _read_contents(StreamReader(file, Preamble.read(partial(read_bytes, file)), verify))
    except FileError as error:
        raise ValueError(f"{describe_file(source)} {error}") from error.__cause__
