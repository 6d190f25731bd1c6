"""The fixed-size fields at the start of a saved file. See docs/format.md."""

import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple, Self

FORMAT = 3
MAGIC = b"\x89KNN\r\n\x1a\n"
ALIGNMENT = 64  # of each array in format 3: a cache line
_FIELDS = struct.Struct("<8sIQQ")  # magic, format, length of the file, length of the header
_COMMON_BYTES = _FIELDS.size + 4  # the fields and their CRC-32, which every format has
_FLAG_BYTES = 4  # that follow from format 3 on
PREAMBLE_BYTES = _COMMON_BYTES + _FLAG_BYTES


class FileError(ValueError):
    """The message completes a sentence that starts with the file's name."""


ALTERED_MESSAGE = "has been altered or damaged: its checksum is wrong"


class Preamble(NamedTuple):
    version: int
    length: int
    header_length: int
    is_mappable: bool  # such a file is never modified in place, so only it is mapped

    def encode(self) -> bytes:
        fields = _FIELDS.pack(MAGIC, self.version, self.length, self.header_length)
        flags = int(self.is_mappable).to_bytes(_FLAG_BYTES, "little") if self.version >= 3 else b""
        return fields + zlib.crc32(fields).to_bytes(4, "little") + flags

    @classmethod
    def read(cls, read_bytes: Callable[[int], bytes]) -> Self:
        """`read_bytes(size)` returns the file's next bytes, and fewer than `size` only at its end."""
        data = read_bytes(_COMMON_BYTES)
        if not data or not MAGIC.startswith(data[: len(MAGIC)]):
            raise FileError("is not a knn_native model" + ("" if data else ": it is empty, or was cut short"))
        if len(data) < _COMMON_BYTES:
            raise FileError("is cut short")
        _, version, length, header_length = _FIELDS.unpack_from(data)
        if zlib.crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise FileError(ALTERED_MESSAGE)
        if version > FORMAT:
            raise FileError(f"is in the newer format {version}, and this knn_native reads up to {FORMAT}: upgrade it")
        if version < 3:
            return cls(version, length, header_length, is_mappable=False)
        flag_bytes = read_bytes(_FLAG_BYTES)
        if len(flag_bytes) < _FLAG_BYTES:
            raise FileError("is cut short")
        flags = int.from_bytes(flag_bytes, "little")
        if flags > 1:
            raise FileError(f"has been altered or damaged: its flags must be 0 or 1, got {flags}")
        return cls(version, length, header_length, is_mappable=bool(flags))


def may_be_mapped(path: str) -> bool:
    """Return whether the regular file at `path` is a model that `load` would map, in this version or a later one."""
    try:
        with open(path, "rb") as file:
            data = file.read(PREAMBLE_BYTES)
    except PermissionError:  # a write-only file
        return False
    if len(data) < PREAMBLE_BYTES or not data.startswith(MAGIC):
        return False
    return bool(_FIELDS.unpack_from(data)[1] >= 3 and data[_COMMON_BYTES] & 1)
