"""Saving preserves metadata like an in-place write, and an incomplete save leaves the old content intact."""

import errno
import os
import stat
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from knn_native import KNeighborsRegressor, load
from knn_native._io.files import open_for_replacement

IS_ROOT = os.name == "posix" and os.geteuid() == 0
USER, OTHER_USER, SHARED_GROUP, OTHER_GROUP = 61001, 61002, 61003, 61004  # chown accepts ids without accounts
ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"

requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires POSIX file modes and ownership")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux")
requires_root = pytest.mark.skipif(not IS_ROOT, reason="requires root to create files with different owners")

# Privileges are dropped after the imports, since the unprivileged user may not be able to read the installation.
SAVE_AS_USER = f"""
import os, sys
from knn_native._io.files import open_for_replacement
if os.name == "posix" and os.geteuid() == 0:
    os.setgroups([{SHARED_GROUP}])
    os.setgid({USER})
    os.setuid({USER})
try:
    with open_for_replacement(sys.argv[1]) as file:
        file.write(b"new")
except OSError as error:
    print(type(error).__name__, error.filename)
"""


@pytest.fixture
def path():
    """A file and directory owned by an unprivileged user, who cannot access `tmp_path` when pytest runs as root."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        path.write_bytes(b"old content")
        if IS_ROOT:
            try:
                os.chown(directory, USER, USER)
            except OSError:
                pytest.skip("root lacks permission to chown")
            os.chown(path, USER, USER)
        yield path


def save_bytes(path, content=b"new"):
    with open_for_replacement(path) as file:
        file.write(content)


def save_as_user(path):
    """Save to `path` as an unprivileged user, and return the OSError's type and filename, or "" on success."""
    process = subprocess.run([sys.executable, "-c", SAVE_AS_USER, path], capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def read_metadata(path):
    status = path.stat()
    names = os.listxattr(path) if hasattr(os, "listxattr") else []
    return status.st_uid, status.st_gid, status.st_mode, {name: os.getxattr(path, name) for name in names}


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError as error:
        pytest.skip(f"cannot set {name} here: {error}")


def encode_read_acl(user):
    """Encode u::rw,u:<user>:r,g::-,m::r,o::- in Linux's format: a version, then (tag, permissions, id) entries."""
    entries = (0x01, 6, -1), (0x02, 4, user), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def create_hard_link(path):
    link = path.with_name("link")
    os.link(path, link)
    return link


@requires_root
@pytest.mark.parametrize("mode", [0o640, 0o444], ids=oct)
def test_save_as_root_preserves_owner_and_mode(path, mode):
    path.chmod(mode)
    original_metadata = read_metadata(path)
    KNeighborsRegressor(1).fit([[0]], [7]).save(path)
    assert (read_metadata(path), load(path).predict_one([0])) == (original_metadata, 7)


def test_read_only_file_raises_and_is_unchanged(path):
    path.chmod(0o444)
    assert save_as_user(path) == f"PermissionError {path}"
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old content", [path.name])


@requires_root
def test_unwritable_file_in_writable_directory_raises_permission_error(path):
    os.chown(path, OTHER_USER, OTHER_GROUP)
    path.chmod(0o644)
    assert (save_as_user(path), path.read_bytes()) == (f"PermissionError {path}", b"old content")


@requires_root
@pytest.mark.parametrize(
    ("owner", "group", "mode", "expects_rename"),
    [
        (USER, SHARED_GROUP, 0o660, True),
        (USER, OTHER_GROUP, 0o660, False),
        (OTHER_USER, SHARED_GROUP, 0o660, False),
        (OTHER_USER, OTHER_GROUP, 0o622, False),
    ],
    ids=["supplementary group", "other group", "other owner", "write-only"],
)
def test_unprivileged_save_preserves_owner_and_group(path, owner, group, mode, expects_rename):
    os.chown(path, owner, group)
    path.chmod(mode)
    original_metadata = read_metadata(path)
    inode = path.stat().st_ino
    assert save_as_user(path) == ""
    assert (read_metadata(path), path.read_bytes(), os.listdir(path.parent)) == (original_metadata, b"new", [path.name])
    assert (path.stat().st_ino != inode) == (expects_rename and sys.platform == "linux")


@requires_posix
def test_read_only_directory_allows_overwrite_but_not_creation(path):
    path.parent.chmod(0o555)
    assert (save_as_user(path), path.read_bytes()) == ("", b"new")
    new_path = path.with_name("new")
    assert save_as_user(new_path) == f"PermissionError {new_path}"


@requires_root
@pytest.mark.parametrize("obstacle", ["read-only directory", "other owner"])
def test_model_with_index_is_never_overwritten_in_place(path, obstacle):
    KNeighborsRegressor(1).fit([[0]], [7]).save(path, index=True)
    content = path.read_bytes()
    if obstacle == "other owner":
        os.chown(path, OTHER_USER, SHARED_GROUP)
        path.chmod(0o660)
    else:
        path.parent.chmod(0o555)
    assert save_as_user(path) == f"PermissionError {path}"
    assert (path.read_bytes(), os.listdir(path.parent)) == (content, [path.name])


@requires_linux
def test_unprivileged_save_clears_setuid_bit(path):
    path.chmod(0o4755)
    assert (save_as_user(path), stat.S_IMODE(path.stat().st_mode)) == ("", 0o755)


@pytest.mark.parametrize("size", [0, 3, 11, 3_000_001])
def test_hard_links_are_updated_after_write_completes(path, size):
    link = create_hard_link(path)
    content = os.urandom(size)
    with open_for_replacement(path) as file:
        file.write(content)
        file.flush()
        assert link.read_bytes() == b"old content"
    assert (link.read_bytes() == content, link.samefile(path)) == (True, True)
    assert sorted(os.listdir(path.parent)) == ["link", "model"]


@requires_linux
@pytest.mark.parametrize(
    ("name", "value"), [("user.origin", b"run 7"), (ACL, encode_read_acl(OTHER_USER))], ids=["xattr", "ACL"]
)
def test_atomic_rename_preserves_extended_attributes(path, name, value):
    set_attribute(path, name, value)
    original_metadata = read_metadata(path)
    with path.open("rb") as reader:
        save_bytes(path)
        assert (reader.read(), path.read_bytes(), read_metadata(path)) == (b"old content", b"new", original_metadata)


@requires_linux
def test_only_new_file_inherits_default_acl(path):
    set_attribute(path.parent, DEFAULT_ACL, encode_read_acl(OTHER_USER))
    path.chmod(0o640)
    original_metadata = read_metadata(path)
    save_bytes(path)
    assert read_metadata(path) == original_metadata
    new_path = path.with_name("new")
    save_bytes(new_path)
    plain_path = path.with_name("plain")
    plain_path.write_bytes(b"")
    assert read_metadata(new_path) == read_metadata(plain_path)


@requires_posix
def test_temporary_file_has_owner_only_permissions(path):
    """The temporary file lacks the target's group and ACL, so the target's mode could grant unintended access."""
    path.chmod(0o664)
    with open_for_replacement(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o077 == 0


@pytest.mark.parametrize("file_type", ["plain", "linked", "new"])
def test_exception_during_write_leaves_directory_unchanged(path, file_type):
    if file_type == "linked":
        create_hard_link(path)
    names = sorted(os.listdir(path.parent))
    with (
        pytest.raises(KeyboardInterrupt),
        open_for_replacement(path.with_name("new") if file_type == "new" else path) as file,
    ):
        file.write(b"new")
        file.flush()
        raise KeyboardInterrupt
    assert (path.read_bytes(), sorted(os.listdir(path.parent))) == (b"old content", names)


@requires_posix
def test_size_limit_during_copy_preserves_old_content(path):
    create_hard_link(path)
    code = """
import resource, sys
from knn_native._io.files import open_for_replacement
try:
    with open_for_replacement(sys.argv[1]) as file:
        file.write(bytes(1000))
        file.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))  # the temporary file is written; the copy will fail
except OSError as error:
    print(error.errno)
"""
    process = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, timeout=60)
    assert (process.stdout.strip(), path.read_bytes()) == (str(errno.EFBIG), b"old content")


@requires_linux
def test_descriptor_path_is_written_in_place(path):
    with path.open("rb") as reader:
        save_bytes(f"/dev/fd/{reader.fileno()}")
        assert reader.read() == b"new"


def test_file_open_for_reading_can_be_saved(path):
    """On Windows, renaming over an open file fails."""
    with open(path, "rb"):
        save_bytes(path)
    assert path.read_bytes() == b"new"


@requires_posix
def test_invalid_file_path_raises_os_error(path):
    symlink_loop = path.with_name("loop")
    symlink_loop.symlink_to("loop")
    for invalid_path in f"{path}/", f"{path.parent}/missing/", symlink_loop:
        with pytest.raises(OSError, match=os.fspath(invalid_path)):
            save_bytes(invalid_path)
    assert (path.read_bytes(), sorted(os.listdir(path.parent))) == (b"old content", ["loop", "model"])
