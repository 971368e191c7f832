"""An SQLite index of a folder's chunk files, so that no save has to list the folder.

The files are the truth. The index may be deleted at any time, and is then built again from them.
"""

import errno
import os
import secrets
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from cache.hashing import BlockHash
from cache.tiers.chunk_file import ChunkName

INDEX_FILE = Path(".index", "warmslot-1.sqlite")
PAGE = 512  # The most files that are dealt with under one hold of a lock.
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

_MAX_CHANGES = 16384  # A reader who falls further behind reads the whole index again.
_SCHEMA = """
BEGIN;
CREATE TABLE chunks (model, key, depth, size, until, PRIMARY KEY (model, key, depth)) WITHOUT ROWID;
CREATE INDEX eviction_order ON chunks (until, depth DESC, size);
CREATE TABLE reservations (model, key, depth, size, PRIMARY KEY (model, key, depth)) WITHOUT ROWID;
CREATE TABLE changes (seq INTEGER PRIMARY KEY, model, key, is_present);
CREATE TABLE state (
    epoch, seq, num_bytes, folder_mtime_ns, is_complete, scans_wanted, scans_done, scanned_at
);
INSERT INTO state VALUES (random(), 0, 0, 0, 0, 0, 0, 0);
COMMIT;
"""
_BY_NAME = "WHERE model = ? AND key = ? AND depth = ?"
_ENTRIES = "SELECT model, key, depth, size, until FROM chunks"
# These say that the index is out of reach. Any other error is blamed on its contents.
_UNAVAILABLE = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
)


class DamagedIndexError(Exception):
    """The index is gone, or makes no sense."""


class UnwritableIndexError(OSError):
    """The index cannot be opened or changed. `errno` tells if that is for lack of space."""


@dataclass(frozen=True, slots=True)
class Entry:
    name: ChunkName
    size: int
    until_ns: int

    @property
    def rank(self) -> tuple[int, int]:
        """The lowest is evicted first."""
        return self.until_ns, -self.name.depth


@dataclass(slots=True)
class State:
    """The index's one row of totals. Change it freely inside a transaction."""

    epoch: int = 0  # Random. When it changes, readers cannot rely on the change log.
    seq: int = 0  # the number of changes so far
    num_bytes: int = 0  # of chunks and reservations
    folder_mtime_ns: int = 0  # as we left it
    is_complete: int = 0  # The folder has been listed to its end at least once.
    scans_wanted: int = 0
    scans_done: int = 0  # what `scans_wanted` was when the last finished scan began
    scanned_at: int = 0  # in seconds of wall time


class FolderIndex:
    """For one thread, which holds the folder's lock. Without a path it is private, in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.state = State()
        self._inode = 0 if path is None else _create(path)
        with self._explained():
            self._db = sqlite3.connect(path or ":memory:", isolation_level=None)
        try:
            with self._explained():
                # A rollback journal works on network folders, where WAL does not. It is enough
                # against SIGKILL without syncing, and what a power cut damages is rebuilt.
                self._db.execute("PRAGMA synchronous = OFF")
                self._db.execute("PRAGMA journal_mode = PERSIST")
                self._db.execute("PRAGMA journal_size_limit = 1000000")
                if not self._all("SELECT 1 FROM sqlite_master"):
                    self._db.executescript(_SCHEMA)
            with self.transaction():  # Anything may have happened while nobody was watching.
                self.state.scans_wanted += 1
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def is_replaced(self) -> bool:
        try:
            return self.path is not None and self.path.stat().st_ino != self._inode
        except OSError:
            return True

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """An `OSError` still commits, since the files that were changed before it stay changed."""
        with self._explained():
            self._db.execute("BEGIN IMMEDIATE")
            try:
                rows = self._all("SELECT * FROM state")
                _require([[type(value) for value in row] for row in rows] == [[int] * 8])
                self.state = State(*rows[0])
                try:
                    yield
                except OSError:
                    self._commit(State(*rows[0]))
                    raise
                self._commit(State(*rows[0]))
            finally:
                self._db.rollback()

    def get(self, name: ChunkName) -> Entry | None:
        rows = self._all(f"{_ENTRIES} {_BY_NAME}", *_columns(name))
        return _entry(rows[0]) if rows else None

    def update(self, name: ChunkName, entry: Entry | None) -> None:
        """Record what a file is like now. None means that it is gone."""
        known = self.get(name)
        if entry == known:
            return
        if entry is None:
            self._db.execute(f"DELETE FROM chunks {_BY_NAME}", _columns(name))
        else:
            row = (*_columns(name), entry.size, entry.until_ns)
            self._db.execute("REPLACE INTO chunks VALUES (?, ?, ?, ?, ?)", row)
        self.state.num_bytes += (entry.size if entry else 0) - (known.size if known else 0)
        if entry is None or known is None:
            self.state.seq += 1
            change = (self.state.seq, *_columns(name)[:2], entry is not None)
            self._db.execute("INSERT INTO changes VALUES (?, ?, ?, ?)", change)

    def first_to_evict(self, num_bytes: float) -> list[Entry]:
        """Return the lowest in rank, until they add up to `num_bytes` or fill a page."""
        entries: list[Entry] = []
        with closing(self._db.execute(f"{_ENTRIES} ORDER BY until, depth DESC")) as rows:
            while num_bytes > 0 and len(entries) < PAGE and (row := rows.fetchone()):
                entries.append(_entry(row))
                num_bytes -= entries[-1].size
        _require(all(self.get(entry.name) == entry for entry in entries))
        return entries

    def entries_after(self, name: ChunkName | None) -> list[Entry]:
        """Return a page of all models' chunks, in order of name."""
        query = f"{_ENTRIES} WHERE (model, key, depth) > (?, ?, ?) ORDER BY 1, 2, 3 LIMIT ?"
        start = _columns(name) if name else (b"", b"", 0)
        rows = self._all(query, *start, PAGE)
        entries = [_entry(row) for row in rows]
        _require(not rows or rows[-1][:3] > start)
        return entries

    def keys_after(self, model: str, key: BlockHash) -> list[BlockHash]:
        """Return a page of one model's keys, in order."""
        query = "SELECT key FROM chunks WHERE model = ? AND key > ? ORDER BY key LIMIT ?"
        keys = [row[0] for row in self._all(query, bytes.fromhex(model), key, PAGE)]
        _require(all(_is_key(found) and found > key for found in keys))
        return keys

    def changes_after(self, model: str, seq: int) -> tuple[dict[BlockHash, bool], int] | None:
        """Return a page of one model's keys that came or went, and the position after it.

        Returns None if the log does not reach back to `seq`.
        """
        stop = min(seq + PAGE, self.state.seq)
        query = "SELECT model, key, is_present FROM changes WHERE seq > ? AND seq <= ? ORDER BY seq"
        rows = self._all(query, seq, stop) if seq < stop else []
        if len(rows) != stop - seq:
            return None
        _require(all(_is_key(row[1]) for row in rows))
        ours = bytes.fromhex(model)
        return {key: bool(is_present) for owner, key, is_present in rows if owner == ours}, stop

    def reservations(self) -> dict[ChunkName, int]:
        """Return the size of each chunk that is being written."""
        entries = map(_entry, self._all("SELECT *, 0 FROM reservations"))
        return {entry.name: entry.size for entry in entries}

    def reserve(self, name: ChunkName, size: int) -> None:
        self._db.execute("INSERT INTO reservations VALUES (?, ?, ?, ?)", (*_columns(name), size))
        self.state.num_bytes += size

    def release(self, name: ChunkName, size: int) -> None:
        self._db.execute(f"DELETE FROM reservations {_BY_NAME}", _columns(name))
        self.state.num_bytes -= size

    def count(self) -> int:
        return int(self._all("SELECT count(*) FROM chunks")[0][0])

    def verify(self) -> None:
        """Look for damage that SQLite does not notice, and have all readers start afresh."""
        query = "SELECT count(*), total(size) FROM chunks"
        by_name = self._all(f"{query} WHERE model >= x''")
        _require(by_name == self._all(f"{query} INDEXED BY eviction_order"))
        _require(by_name[0][1] + sum(self.reservations().values()) == self.state.num_bytes)
        self.state.epoch = secrets.randbits(63)

    def _commit(self, before: State) -> None:
        if self.state.seq // PAGE > before.seq // PAGE:
            self._db.execute("DELETE FROM changes WHERE seq <= ?", (self.state.seq - _MAX_CHANGES,))
        if self.state != before:
            query = "REPLACE INTO state (rowid, {}) VALUES (1, ?, ?, ?, ?, ?, ?, ?, ?)"
            self._db.execute(query.format(", ".join(State.__slots__)), astuple(self.state))
        self._db.commit()

    def _all(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, values).fetchall()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn SQLite's errors into ours."""
        try:
            yield
        except (sqlite3.Error, UnicodeError, OverflowError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_FULL:
                raise UnwritableIndexError(errno.ENOSPC, str(error)) from error
            if code in _UNAVAILABLE and self.path and not self.is_replaced():
                cause = _probe(self.path)
                # A damaged header also makes SQLite call a file read-only.
                if cause or code != sqlite3.SQLITE_READONLY:
                    raise UnwritableIndexError(cause or errno.EIO, str(error)) from error
            raise DamagedIndexError(str(error)) from error


def delete_index(path: Path) -> None:
    path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def _create(path: Path) -> int:
    """Make the file private before SQLite sees it, and return its inode. The journal follows."""
    try:
        with suppress(FileExistsError):
            path.parent.mkdir(mode=0o700)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
        return path.stat().st_ino
    except OSError as error:
        raise UnwritableIndexError(error.errno, error.strerror, str(path)) from error


def _probe(path: Path) -> int | None:
    """Find out why a write fails. SQLite reports a full quota as a mere I/O error."""
    try:
        with tempfile.TemporaryFile(dir=path.parent) as file:
            file.write(bytes(65536))
    except OSError as error:
        return error.errno
    return None


def _columns(name: ChunkName) -> tuple[bytes, bytes, int]:
    return bytes.fromhex(name.model), name.key, name.depth


def _entry(row: Sequence[Any]) -> Entry:
    """Whatever the index holds, the result names a file of our own kind."""
    model, key, depth, size, until_ns = row
    _require(type(model) is bytes and len(model) == 8 and _is_key(key))
    _require(type(depth) is type(size) is type(until_ns) is int and 0 <= depth < 10**9)
    return Entry(ChunkName(model.hex(), key, depth), size, until_ns)


def _is_key(value: object) -> bool:
    return type(value) is bytes and len(value) in (16, 32)


def _require(condition: bool) -> None:
    if not condition:
        raise DamagedIndexError("its contents make no sense")
