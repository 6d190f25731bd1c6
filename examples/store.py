"""Shares the listings of service.py between processes, through a write-ahead log in SQLite and mapped snapshots.

Changes have consecutive versions from 1. The snapshot of version v holds the result of changes 1 to v. Version 0 is
empty, unless you import listings by saving a model with `index=True` as snapshots/0.knn before the first start.
"""

import fcntl
import logging
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from examples.listings import Listing, Listings

POLL_SECONDS = 0.1
SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS changes (version INTEGER PRIMARY KEY, listing_id TEXT NOT NULL, listing TEXT);
CREATE TABLE IF NOT EXISTS snapshot AS SELECT 0 AS version;
"""


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Exclude other processes. The kernel releases the lock if its holder dies."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_snapshot_version(database: sqlite3.Connection) -> int:
    return database.execute("SELECT version FROM snapshot").fetchall()[0][0]


@dataclass
class Replica:
    listings: Listings
    snapshot_version: int
    version: int

    def catch_up(self, database: sqlite3.Connection) -> bool:
        """Apply the later changes. Return False if the next one has been deleted from the log."""
        changes = database.execute("SELECT * FROM changes WHERE version > ? ORDER BY version", [self.version])
        for version, listing_id, listing in changes.fetchall():
            if version != self.version + 1:
                return False
            self.listings.apply_change(listing_id, Listing.model_validate_json(listing) if listing else None)
            self.version = version
        return True


class Store:
    """One process's access to `directory`. It is thread-safe."""

    def __init__(self, directory: Path, snapshot_interval: int) -> None:
        self._directory = directory
        self._snapshot_directory = directory / "snapshots"
        self._snapshot_interval = snapshot_interval
        self._snapshot_directory.mkdir(parents=True, exist_ok=True)
        self._lock = threading.Lock()  # guards _database and _replica
        with lock_file(directory / "schema.lock"):  # SQLite's timeout does not cover a change of journal_mode
            if not (directory / "log.sqlite").exists():
                self._get_snapshot_path(0).touch()
                sync_path(self._snapshot_directory)
            self._database = self._connect()
            self._database.executescript(SCHEMA)
        self._replica = self._load_replica(self._database)

    def close(self) -> None:
        self._database.close()

    def append_change(self, listing_id: str, listing: Listing | None) -> None:
        """Log a listing, or a withdrawal if `listing` is None. The change is on disk when this returns."""
        Listings().apply_change(listing_id, listing)  # a change that the model refuses would fail every replay
        values = [listing_id, listing.model_dump_json() if listing else None]
        with closing(self._connect()) as database, database:
            database.execute("INSERT INTO changes (listing_id, listing) VALUES (?, ?)", values)

    @contextmanager
    def read_replica(self) -> Iterator[Replica]:
        """Yield a replica that has every acknowledged change, and that does not change inside the `with` block."""
        with self._lock:
            if not self._replica.catch_up(self._database):  # it is more than a whole snapshot behind
                self._replica = self._load_replica(self._database)
            yield self._replica

    def run_maintenance(self, stop: threading.Event) -> None:
        while not stop.wait(POLL_SECONDS):
            try:
                self.refresh_snapshot()
            except Exception:  # such as a full disk; the log still has every change
                logging.exception("refresh_snapshot failed, and will be retried")
                stop.wait(10)

    def refresh_snapshot(self) -> None:
        """Write a snapshot if one is due, and switch to the latest. Both use a second replica, so requests continue."""
        with self.read_replica() as replica:
            version = replica.version
        with closing(self._connect()) as database:
            if version - read_snapshot_version(database) >= self._snapshot_interval:
                with lock_file(self._directory / "snapshot.lock"):
                    # Check again, since the previous holder of the lock may have written it.
                    if version - read_snapshot_version(database) >= self._snapshot_interval:
                        self._write_snapshot(database)
            if read_snapshot_version(database) > replica.snapshot_version:
                replica = self._load_replica(database)
                with self._lock:
                    self._replica = replica

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._directory / "log.sqlite", timeout=60, check_same_thread=False)
        database.execute("PRAGMA synchronous = FULL")  # a commit survives a power failure
        return database

    def _get_snapshot_path(self, version: int) -> Path:
        return self._snapshot_directory / f"{version}.knn"

    def _load_replica(self, database: sqlite3.Connection) -> Replica:
        """Map the latest snapshot and catch up. Retry if another process publishes a snapshot meanwhile."""
        while True:
            version = read_snapshot_version(database)
            try:
                listings = Listings.load_snapshot(self._get_snapshot_path(version))
                replica = Replica(listings, snapshot_version=version, version=version)
                if replica.catch_up(database):
                    return replica
            except FileNotFoundError:
                if read_snapshot_version(database) == version:
                    raise

    def _write_snapshot(self, database: sqlite3.Connection) -> None:
        """The commit publishes the snapshot. A crash before or after it leaves only files that nothing refers to."""
        replica = self._load_replica(database)
        self._delete_other_snapshots(replica.snapshot_version)
        path = self._get_snapshot_path(replica.version)
        replica.listings.save_snapshot(path)
        sync_path(path)
        sync_path(path.parent)
        with database:
            database.execute("UPDATE snapshot SET version = ?", [replica.version])
            # Keep the changes since the previous snapshot, for workers that lag. So the log is never empty again,
            # and SQLite never reuses a version.
            database.execute("DELETE FROM changes WHERE version <= ?", [replica.snapshot_version])
        self._delete_other_snapshots(replica.version)

    def _delete_other_snapshots(self, version: int) -> None:
        """A process that has mapped a deleted file keeps using it."""
        for path in self._snapshot_directory.iterdir():
            if path != self._get_snapshot_path(version):
                path.unlink()
