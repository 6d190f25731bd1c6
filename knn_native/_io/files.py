"""Writes a file with the semantics of an in-place write, but leaves it unmodified until the new content is complete.

The content is written to a temporary file first. Renaming that over the target is atomic, so readers and a crash see
either the old or the new content. A rename replaces the inode, so it is used only if the temporary file can be given
the target's owner, group, mode and extended attributes. Otherwise the content is copied into the target.

A model that another process may have mapped is never modified, since that would corrupt or crash the process. It is
renamed over even if it has hard links, and if a rename is impossible, the write fails.
"""

import errno
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import IO, BinaryIO, cast

from knn_native._io.preamble import PREAMBLE_BYTES, may_be_mapped

# These paths name a file that a process has open. After a rename, the process would still use the old inode.
_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
_CHUNK_BYTES = 1 << 20
_MAPPED_MESSAGE = (
    "The file is a model with an index, which a process may have mapped, and a rename cannot replace it with its owner "
    "and mode; save to a new path, or remove the file first"
)


def is_descriptor_path(path: str) -> bool:
    return os.path.abspath(path).startswith(_DESCRIPTOR_PATHS)


@contextmanager
def open_for_replacement(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file to write to. Its content becomes that of `path` if the block ends without an exception."""
    path = os.fspath(path)
    writer: AbstractContextManager[BinaryIO]
    try:
        is_regular = stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        if not os.path.basename(path):  # the path names a directory
            raise
        writer = _create_file(path)
    else:
        # A pipe or a device has no content to protect, and is written directly.
        writer = _overwrite_file(path) if is_regular else open(path, "wb")  # noqa: SIM115
    with writer as file:
        yield file


@contextmanager
def _create_file(path: str) -> Iterator[BinaryIO]:
    """Create a file, via a temporary file with the default permissions of its directory."""
    target = os.path.realpath(path)
    with _create_sibling_file(target, 0o666, path) as temporary_file:
        yield temporary_file
        _sync_file(temporary_file)
        temporary_file.close()  # Windows cannot rename an open file
        _rename_durably(temporary_file.name, target)


@contextmanager
def _overwrite_file(path: str) -> Iterator[BinaryIO]:
    """Overwrite an existing file. The temporary file has mode 0o600 until it is complete."""
    _open_without_truncating(path).close()  # a rename would not check that this user may write the file
    target = os.path.realpath(path)
    with ExitStack() as stack:
        sibling_file = None
        if not is_descriptor_path(path):
            with suppress(OSError):  # the directory may not be writable
                sibling_file = stack.enter_context(_create_sibling_file(target, 0o600, path))
        temporary_file: IO[bytes] = sibling_file or stack.enter_context(tempfile.TemporaryFile())
        yield cast(BinaryIO, temporary_file)  # on Windows, a temporary file is a wrapper with the same methods
        temporary_file.flush()
        if not (sibling_file and _rename_if_equivalent(sibling_file, target)):
            if sibling_file and sibling_file.closed:
                temporary_file = stack.enter_context(open(sibling_file.name, "rb"))
            _copy_in_place(temporary_file, path)


@contextmanager
def _create_sibling_file(target: str, mode: int, path: str) -> Iterator[BinaryIO]:
    """Create a temporary file in the directory of `target`, and remove it on exit. Errors name `path` instead."""
    name = os.path.join(os.path.dirname(target), f".knn-{os.urandom(8).hex()}.tmp")
    try:
        with open(name, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as temporary_file:
            yield temporary_file
    except OSError as error:
        if error.filename == name:
            error.filename = path
        raise
    finally:
        with suppress(OSError):  # it was renamed, or never created
            os.remove(name)


def _rename_if_equivalent(temporary_file: BinaryIO, target: str) -> bool:
    """Copy the metadata of `target`, then rename over it. On failure, return False with `target` unmodified."""
    _sync_file(temporary_file)
    # For example, only root can change a file's owner, and renaming over a mount point always fails.
    with suppress(OSError):
        descriptor = temporary_file.fileno()
        target_stat = os.stat(target)
        temporary_stat = os.stat(descriptor)
        expected_attributes = _read_extended_attributes(target)
        actual_attributes = _read_extended_attributes(descriptor)
        # A write clears setuid, setgid and capabilities by kernel-specific rules, so such files are written in place.
        if (
            (target_stat.st_nlink > 1 and not may_be_mapped(target))
            or target_stat.st_mode & (stat.S_ISUID | stat.S_ISGID)
            or "security.capability" in expected_attributes
        ):
            return False
        if sys.platform == "win32":  # Windows has none of this metadata, and cannot rename an open file
            temporary_file.close()
        else:
            # Set the mode last, so that it never grants access to the wrong group or ACL.
            if (temporary_stat.st_uid, temporary_stat.st_gid) != (target_stat.st_uid, target_stat.st_gid):
                os.chown(descriptor, target_stat.st_uid, target_stat.st_gid)
            if sys.platform == "linux":
                for name in actual_attributes.keys() - expected_attributes.keys():
                    os.removexattr(descriptor, name)
                for name, value in expected_attributes.items() - actual_attributes.items():
                    os.setxattr(descriptor, name, value)
            os.chmod(descriptor, stat.S_IMODE(target_stat.st_mode))
        _rename_durably(temporary_file.name, target)
        return True
    return False


def _read_extended_attributes(file: str | int) -> dict[str, bytes]:
    """Return the extended attributes of `file`, including its ACL. Python supports them only on Linux."""
    if sys.platform == "linux":
        try:
            return {name: os.getxattr(file, name) for name in os.listxattr(file)}
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
    return {}


def _copy_in_place(temporary_file: IO[bytes], path: str) -> None:
    """Copy into `path`, extending it first, so that a full disk raises while the old content is intact."""
    with _open_without_truncating(path) as file:
        if may_be_mapped(path):
            raise PermissionError(errno.EACCES, _MAPPED_MESSAGE, path)
        old_size = file.seek(0, os.SEEK_END)
        new_size = temporary_file.seek(0, os.SEEK_END)
        try:
            _copy_range(temporary_file, file, old_size, new_size)
            _sync_file(file)
        except BaseException:
            file.truncate(old_size)
            raise
        # The preamble is last, so that no reader maps the file while it is still being modified.
        common_size = min(old_size, new_size)
        _copy_range(temporary_file, file, PREAMBLE_BYTES, common_size)
        file.truncate(new_size)
        _copy_range(temporary_file, file, 0, min(PREAMBLE_BYTES, common_size))
        _sync_file(file)


def _copy_range(temporary_file: IO[bytes], file: BinaryIO, start: int, stop: int) -> None:
    while start < stop:
        temporary_file.seek(start)
        file.seek(start)
        chunk = temporary_file.read(min(_CHUNK_BYTES, stop - start))
        if not chunk:
            raise OSError(f"the temporary file for {file.name} ended at byte {start}, expected {stop} bytes")
        start += file.write(chunk)  # an unbuffered write may be partial


def _open_without_truncating(path: str) -> BinaryIO:
    """Open without read permission, unlike "r+b", and unbuffered, so that a failed write is not retried on close."""
    return open(path, "wb", buffering=0, opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, 0o666))


def _rename_durably(source: str, target: str) -> None:
    """Sync the directory too, so that a power failure cannot undo the rename."""
    os.replace(source, target)
    with suppress(OSError):  # Windows cannot open a directory, nor can a user who may not read it
        descriptor = os.open(os.path.dirname(target), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sync_file(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
