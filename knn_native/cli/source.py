"""Opens a table's input: a text file, a gzip file, standard input, a workbook or a Parquet file."""

import gzip
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Literal, TextIO, cast

_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
_WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # zip (.xlsx, .ods) and OLE (.xls)
_UNSUPPORTED_MAGICS = (b"BZh9", b"\xfd7zX", b"\x28\xb5\x2f\xfd")  # bzip2, xz and Zstandard


class Source:
    """A seekable input. It is read twice, for its layout and its cells, so a pipe is copied to a temporary file."""

    def __init__(self, path: str, encoding: str | None, stack: ExitStack) -> None:
        self.name = "standard input" if path == "-" else path
        self.encoding = encoding or "utf-8"
        self.file: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))  # noqa: SIM115
        if path == "-" or not self.file.seekable():
            pipe = self.file
            self.file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(pipe, self.file)
            self.file.seek(0)
        magic = self.file.read(4)
        if magic in _UNSUPPORTED_MAGICS:
            raise ValueError(
                f"{self.name} is compressed with a format other than gzip; decompress it, or pipe the decompressed "
                "data in and pass - as the file"
            )
        self.kind: Literal["text", "gzip", "parquet", "workbook"] = "text"
        if magic.startswith(_GZIP_MAGIC):
            self.kind = "gzip"
        elif magic == _PARQUET_MAGIC:
            self.kind = "parquet"
        elif magic in _WORKBOOK_MAGICS:
            self.kind = "workbook"
            self.encoding = "utf-8"
        self._byte_count = self.file.seek(0, os.SEEK_END)
        self.file.seek(0)

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """Yield a text stream from offset 0, without newline translation."""
        self.file.seek(0)
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=self.file, mode="rb")) if self.kind == "gzip" else self.file
        text_stream = io.TextIOWrapper(stream, self.encoding, newline="")
        try:
            yield text_stream
        finally:
            if not stream.closed:
                text_stream.detach()

    def get_read_fraction(self) -> float:
        return self.file.tell() / max(1, self._byte_count)
