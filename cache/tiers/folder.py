"""A folder of chunk files, shared by processes, and the index that is kept in step with it.

A file's modification time says until when it deserves to be kept. A file goes before its row does,
so wherever a process is killed, the index does not count too few bytes.
"""

import fcntl
import logging
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cache.tiers.chunk_file import ChunkName
from cache.tiers.folder_index import (
    DISK_FULL,
    INDEX_FILE,
    DamagedIndexError,
    Entry,
    FolderIndex,
    UnwritableIndexError,
    delete_index,
)

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 60.0  # How long a disk is taken to stay full, or an index to stay unwritable.
_MAX_OPEN_VICTIMS = 32
_DISK_BLOCK = 4096  # what even the smallest file takes
# The space to free for an index that has none: for a transaction, and to build it anew.
_INDEX_BYTES = 128 * 1024
_INDEX_BYTES_PER_CHUNK = 512


class Folder:
    """For one thread, except `locked`, `limit` and `num_bytes`. Methods may raise `OSError`.

    A method that takes an index is called inside `transaction`. After a `DamagedIndexError` or an
    `UnwritableIndexError` the folder has made other arrangements, so it is worth trying again.
    """

    def __init__(self, path: Path, limit: int) -> None:
        self.path = path
        self.limit = limit
        self.num_bytes = 0
        self.evicted: list[ChunkName] = []  # for the owner to take
        self._index: FolderIndex | None = None
        self._reopen_at = 0.0  # when an index in memory gives way to the folder's own
        self._index_lacks_space = False
        self._bytes_freed = 0  # for the index's sake
        self._ceiling, self._ceiling_ends = limit, 0.0  # a lower limit, while the disk is full
        self._has_changed = False
        self._open_victims: list[int] = []

    @property
    def room(self) -> int:
        """The bytes that the folder may hold at present."""
        return self._ceiling if time.monotonic() < self._ceiling_ends else self.limit

    def lower_room(self, num_bytes: int) -> None:
        """Keep below `num_bytes` for a while, because the disk is full."""
        self._ceiling = min(self.room, num_bytes)
        self._ceiling_ends = time.monotonic() + _RETRY_SECONDS

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Shut out all other processes and threads, and yield the folder's descriptor."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def transaction(self) -> Iterator[FolderIndex]:
        """Lock the folder, and yield its index."""
        try:
            with self.locked() as descriptor, self._repairing():
                index = self._open_index()
                with index.transaction(), self._watching(index, descriptor):
                    yield index
                self.num_bytes = index.state.num_bytes
        finally:
            while self._open_victims:
                os.close(self._open_victims.pop())

    def close(self) -> None:
        """Let go of the index. The next transaction opens it again."""
        if self._index:
            self._index.close()
        self._index, self._index_lacks_space = None, False

    def delete_index(self) -> None:
        with self.locked():
            self.close()
            delete_index(self.path / INDEX_FILE)

    def changing(self, name: object) -> Path:
        """Return the path of a file that this transaction is about to create, rename or remove."""
        self._has_changed = True
        return self.path / str(name)

    def stat(self, name: ChunkName) -> Entry | None:
        """Look at a file. This needs no lock."""
        try:
            status = os.lstat(f"{self.path}/{name}")
        except FileNotFoundError:
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        # SQLite's integers end in the year 2262.
        return Entry(name, status.st_size, max(-(2**62), min(status.st_mtime_ns, 2**62)))

    def note(self, index: FolderIndex, name: ChunkName) -> Entry | None:
        """Make the index agree with a file."""
        entry = self.stat(name)
        index.update(name, entry)
        return entry

    def keep(self, index: FolderIndex, name: ChunkName, until_ns: int) -> Entry | None:
        """Put off a file's eviction."""
        entry = self.stat(name)
        if entry and until_ns > entry.until_ns:
            os.utime(self.path / str(name), ns=(until_ns, until_ns))
        return self.note(index, name)  # The file system may have rounded the time.

    def remove(self, index: FolderIndex, name: ChunkName) -> None:
        if self.stat(name):
            self.changing(name).unlink(missing_ok=True)
        index.update(name, None)

    def evict(self, index: FolderIndex, victims: Sequence[Entry]) -> None:
        """Remove files in order, up to the first that is not as the index says."""
        for victim in victims:
            if self.note(index, victim.name) != victim:
                return
            if len(self._open_victims) < _MAX_OPEN_VICTIMS:
                # A large file's blocks take long to free. Now that happens on closing, unlocked.
                with suppress(OSError):
                    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
                    self._open_victims.append(os.open(self.path / str(victim.name), flags))
            self.changing(victim.name).unlink(missing_ok=True)
            self.evicted.append(victim.name)
            index.update(victim.name, None)

    def shrink(self, index: FolderIndex) -> bool:
        """Evict a page of files if there are too many, and say whether there may be more to do."""
        if not index.state.is_complete:  # It may know of a head, and not of its tail.
            return False
        if self._index_lacks_space:
            return self._free_space_for(index)
        victims = index.first_to_evict(index.state.num_bytes - self.limit) if index.path else []
        self.evict(index, victims)
        return bool(victims)

    def _free_space_for(self, index: FolderIndex) -> bool:
        """Files go first, and at once, because the index cannot be written until they have."""
        wanted = _INDEX_BYTES + (0 if index.path else index.count() * _INDEX_BYTES_PER_CHUNK)
        victims = []
        for victim in index.first_to_evict(wanted - self._bytes_freed):
            if self._bytes_freed < wanted:
                self.changing(victim.name).unlink(missing_ok=True)
                self._bytes_freed += max(victim.size, _DISK_BLOCK)
                victims.append(victim.name)
        self.evicted += victims
        for name in victims:
            index.update(name, None)
        if not victims:
            self._index_lacks_space = False
            self.lower_room(index.state.num_bytes)
            if self._bytes_freed:
                self._reopen_at = 0
        return True

    def _open_index(self) -> FolderIndex:
        if self._index and self._index.is_replaced():
            self.close()
        index = self._index
        if index is None or (index.path is None and self._may_reopen(index)):
            reopened = FolderIndex(self.path / INDEX_FILE)
            self.close()
            index = self._index = reopened
        return index

    def _may_reopen(self, index: FolderIndex) -> bool:
        is_busy = not index.state.is_complete or self._index_lacks_space
        return not is_busy and time.monotonic() >= self._reopen_at

    @contextmanager
    def _repairing(self) -> Iterator[None]:
        try:
            yield
        except DamagedIndexError as error:
            logger.info("The index of %s will be rebuilt: %s", self.path, error)
            self.close()
            try:
                delete_index(self.path / INDEX_FILE)
            except OSError:
                self._index_in_memory()
            raise
        except UnwritableIndexError as error:
            # Evicting may cure a full disk, if the index can tell what to evict.
            is_full, index = error.errno in DISK_FULL, self._index
            can_evict = index and index.path and index.state.is_complete
            if not is_full or not can_evict or self._index_lacks_space:
                self._index_in_memory()
            self._index_lacks_space, self._bytes_freed = is_full, 0
            raise

    def _index_in_memory(self) -> None:
        """That is enough for reading and evicting. It cannot hold others to the limit."""
        if self._index is None or self._index.path:
            self.close()
            self._index = FolderIndex(None)
        self._reopen_at = time.monotonic() + _RETRY_SECONDS

    @contextmanager
    def _watching(self, index: FolderIndex, descriptor: int) -> Iterator[None]:
        """Ask for a scan if the folder was changed by someone who left the index alone."""
        if os.fstat(descriptor).st_mtime_ns != index.state.folder_mtime_ns:
            index.state.scans_wanted += 1
            self._record_mtime(index, descriptor)
        self._has_changed = False
        try:
            yield
        finally:
            if self._has_changed:
                self._record_mtime(index, descriptor)

    def _record_mtime(self, index: FolderIndex, descriptor: int) -> None:
        if index.path:
            # Two changes in one tick of the clock leave the same time. None leaves an earlier one.
            with suppress(OSError):
                os.utime(descriptor, ns=(time.time_ns() - 4 * 10**9,) * 2)
        index.state.folder_mtime_ns = os.fstat(descriptor).st_mtime_ns
