"""Reads the bytes of a saved file and verifies its checksum, from a stream or through a mapping."""

from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from knn_native._io.checksum import BlockChecksum
from knn_native._io.preamble import ALIGNMENT, ALTERED_MESSAGE, FileError, Preamble
from knn_native._types import Array
from knn_native._utils.mapped_file import MappedFile

if TYPE_CHECKING:
    from hashlib import _Hash

CHUNK_BYTES = 1 << 24  # limits the temporary copy that a compressed or remote file makes


def read_into(file: BinaryIO, buffer: memoryview) -> int:
    """Fill `buffer`, and return the number of bytes read, which is smaller only at the end of the file."""
    position = 0
    while position < len(buffer):
        chunk = buffer[position : position + CHUNK_BYTES]
        if hasattr(file, "readinto"):
            size = file.readinto(chunk)
        else:
            data = file.read(len(chunk))
            size = len(data)
            chunk[:size] = data
        if not size:
            break
        position += size
    return position


def read_bytes(file: BinaryIO, size: int) -> bytes:
    buffer = memoryview(bytearray(size))
    return bytes(buffer[: read_into(file, buffer)])


def check_file_size(preamble: Preamble, size: int) -> None:
    if size < preamble.length:
        raise FileError(f"is cut short: it has {size:,} of its {preamble.length:,} bytes")
    if size > preamble.length:
        raise FileError(f"has been altered or damaged: it has {size:,} bytes, expected {preamble.length:,}")


def _create_checksum(version: int) -> "BlockChecksum | _Hash":
    if version >= 3:
        return BlockChecksum()
    import hashlib  # loading OpenSSL takes longer than mapping a model

    return hashlib.sha256()


class Reader:
    """Returns consecutive ranges of the bytes between the preamble and the checksum."""

    def __init__(self, preamble: Preamble, verify: bool) -> None:
        self.verify = verify
        self._preamble = preamble
        self._checksum = _create_checksum(preamble.version)
        self._position = len(preamble.encode())
        self._end = preamble.length - self._checksum.digest_size
        self.header_start = self._position
        self.body_start = self._position + preamble.header_length
        if preamble.version < 1 or self.body_start > self._end:
            raise FileError(
                f"has an invalid preamble: format {preamble.version}, length {preamble.length:,}, "
                f"header length {preamble.header_length:,}"
            )

    def read_range(self, start: int, size: int) -> Array:
        """Return `size` bytes as uint8. `start` is an offset in the file, and must not precede the last range's end."""
        if not self._position <= start <= start + size <= self._end:
            raise ValueError(f"the bytes from {start} to {start + size} are outside [{self._position}, {self._end}]")
        data = self._fetch_range(start, size)
        self._position = start + size
        return data

    def _fetch_range(self, start: int, size: int) -> Array:
        raise NotImplementedError

    def finish(self) -> None:
        """Raise FileError if the file is incomplete, or if `verify` is set and the checksum is wrong."""
        raise NotImplementedError


class StreamReader(Reader):
    """Gives each range its own allocation, so that it is freed independently. It never seeks."""

    def __init__(self, file: BinaryIO, preamble: Preamble, verify: bool) -> None:
        """`file` is positioned after the preamble."""
        super().__init__(preamble, verify)
        self._file = file
        self._checksum.update(preamble.encode())

    def _read_next(self, size: int) -> Array:
        allocation = np.empty(size + ALIGNMENT, np.uint8)
        offset = -allocation.ctypes.data % ALIGNMENT
        data = allocation[offset : offset + size]
        actual_size = read_into(self._file, data.data)
        self._position += actual_size
        if actual_size < size:
            check_file_size(self._preamble, self._position)
        if self.verify:
            self._checksum.update(data.data)
        return data

    def _skip_to(self, position: int) -> None:
        while self._position < position:
            self._read_next(min(position - self._position, CHUNK_BYTES))

    def _fetch_range(self, start: int, size: int) -> Array:
        self._skip_to(start)
        return self._read_next(size)

    def finish(self) -> None:
        self._skip_to(self._end)
        expected_digest = self._checksum.digest()
        digest = self._read_next(self._checksum.digest_size).tobytes()
        if self.verify and digest != expected_digest:
            raise FileError(ALTERED_MESSAGE)


class MappedReader(Reader):
    """Returns read-only views of the file's pages."""

    def __init__(self, file: BinaryIO, preamble: Preamble, verify: bool) -> None:
        super().__init__(preamble, verify)
        self._bytes = np.frombuffer(MappedFile(file.fileno()), np.uint8)
        check_file_size(preamble, len(self._bytes))

    def _fetch_range(self, start: int, size: int) -> Array:
        if start >= self.body_start and start % ALIGNMENT:
            raise ValueError(f"an array's offset in the file must be a multiple of {ALIGNMENT}, got {start}")
        return self._bytes[start : start + size]

    def finish(self) -> None:
        if not self.verify:
            return
        self._checksum.update(self._bytes[: self._end].data)
        if self._checksum.digest() != self._bytes[self._end :].tobytes():
            raise FileError(ALTERED_MESSAGE)
