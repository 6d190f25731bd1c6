"""Opens the -o path without overwriting existing content by accident."""

import os
import stat
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import BinaryIO

from knn_native._io.files import is_descriptor_path, open_for_replacement


def is_same_file(output_path: str | None, input_path: str) -> bool:
    """Return whether both paths are one regular file. None is standard output, and "-" is standard input."""
    with suppress(OSError, ValueError):  # the file does not exist, or the stream has no descriptor
        output_status = os.stat(sys.stdout.fileno() if output_path is None else output_path)
        input_status = os.stat(sys.stdin.fileno() if input_path == "-" else input_path)
        return stat.S_ISREG(output_status.st_mode) and os.path.samestat(output_status, input_status)
    return False


def open_output(output_path: str | None) -> AbstractContextManager[BinaryIO]:
    """Open the output. A descriptor path such as /dev/stdout is appended to, since the shell controls truncation."""
    if output_path is None:
        return nullcontext(sys.stdout.buffer)
    return open(output_path, "ab") if is_descriptor_path(output_path) else open_for_replacement(output_path)
