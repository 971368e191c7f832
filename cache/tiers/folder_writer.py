"""Adds a chunk to a shared folder, with the lock held only before and after the write.

A writer reserves its bytes in the index before it writes any, so the limit covers partial files. It
holds a `flock` on its partial file, which is how others tell that it is alive.
"""

import fcntl
import os
import time
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from cache.tiers.chunk_file import PARTIAL, ChunkName
from cache.tiers.folder import Folder
from cache.tiers.folder_index import DISK_FULL, PAGE, Entry, FolderIndex

_PEER_SECONDS = 2.0  # A writer whose file has not changed for this long is not waited for.
_POLL_SECONDS = 0.005
_MAX_SPARE_CHUNKS = 16


class Outcome(Enum):
    SAVED = auto()
    PRESENT = auto()  # Another replica was quicker.
    UNWANTED = auto()  # It has no parent, or would be the first to go.
    DROPPED = auto()  # It is wanted, but cannot be saved now.


class ChunkWriter:
    """One save of one chunk."""

    def __init__(self, folder: Folder, entry: Entry, parent: ChunkName | None) -> None:
        self._folder, self._entry, self._parent = folder, entry, parent
        self._partial = f"{entry.name}{PARTIAL}"
        self._descriptor = -1
        self._waits = False

    def save(self, write: Callable[[int], None]) -> Outcome:
        """`write` fills the file whose descriptor it is given."""
        try:
            while self._descriptor < 0:
                with self._folder.transaction() as index:
                    outcome = self._reserve(index)
                if outcome:
                    return outcome
                if self._waits:
                    time.sleep(_POLL_SECONDS)
            self._fill(write)
            with self._folder.transaction() as index:
                return self._publish(index)
        finally:
            if self._descriptor >= 0:
                os.close(self._descriptor)  # If the reservation is still there, it is now reaped.

    def _reserve(self, index: FolderIndex) -> Outcome | None:
        """Take one step towards an open partial file, or say why there will be none."""
        folder, name = self._folder, self._entry.name
        if not (index.path and index.state.is_complete):
            return Outcome.DROPPED  # Nobody knows how full the folder is.
        # Another replica's write of this chunk is waited for, because our next chunk needs it.
        self._waits = name in reap(folder, index)
        if self._waits:
            idle = abs(time.time() - (folder.path / self._partial).stat().st_ctime)
            return None if idle < _PEER_SECONDS else Outcome.DROPPED
        if folder.note(index, name):
            return Outcome.PRESENT
        if not self._follow_parent(index) or self._entry.size > folder.limit:
            return Outcome.UNWANTED
        excess = self._excess(index)
        victims = index.first_to_evict(excess)
        if victims and victims[-1].rank > self._entry.rank:
            return Outcome.UNWANTED
        if len(victims) < PAGE and sum(victim.size for victim in victims) < excess:
            return Outcome.DROPPED  # The disk is full, or others' writes take all the room.
        folder.evict(index, victims)
        if self._excess(index) <= 0:
            self._create_partial(index)
        return None

    def _excess(self, index: FolderIndex) -> int:
        return index.state.num_bytes + self._entry.size - self._folder.room

    def _follow_parent(self, index: FolderIndex) -> bool:
        """A chunk must not outlive its parent, without which it cannot be used."""
        if self._parent is None:
            return True
        if parent := self._folder.note(index, self._parent):
            self._entry = replace(self._entry, until_ns=min(self._entry.until_ns, parent.until_ns))
        return parent is not None

    def _create_partial(self, index: FolderIndex) -> None:
        path = self._folder.changing(self._partial)
        try:
            path.unlink(missing_ok=True)  # It has no reservation, so nobody will rename it.
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            if error.errno in DISK_FULL:
                self._give_way(index.state.num_bytes)
            raise
        index.reserve(self._entry.name, self._entry.size)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def _fill(self, write: Callable[[int], None]) -> None:
        try:
            write(self._descriptor)
            self._stamp()  # On a network folder this flushes the file, so it is done unlocked.
        except OSError as error:
            if error.errno in DISK_FULL:
                self._give_way(self._folder.num_bytes - self._entry.size)
                os.ftruncate(self._descriptor, 0)  # The index may need the space.
            raise

    def _give_way(self, num_bytes: int) -> None:
        """The disk is full at `num_bytes`. Stay up to 1% below that, so the next try evicts."""
        size = self._entry.size
        self._folder.lower_room(num_bytes - size * min(num_bytes // size // 100, _MAX_SPARE_CHUNKS))

    def _publish(self, index: FolderIndex) -> Outcome:
        folder, written = self._folder, self._entry
        if written.name not in index.reservations() or not self._owns_partial():
            return Outcome.DROPPED  # The index or the file was deleted meanwhile.
        has_parent = self._follow_parent(index)  # It may have been evicted meanwhile.
        if has_parent:
            if self._entry != written:
                self._stamp()
            folder.changing(self._partial).replace(folder.path / str(written.name))
        else:
            folder.changing(self._partial).unlink()
        index.release(written.name, written.size)
        folder.note(index, written.name)
        return Outcome.SAVED if has_parent else Outcome.UNWANTED

    def _owns_partial(self) -> bool:
        try:
            status = (self._folder.path / self._partial).lstat()
        except FileNotFoundError:
            return False
        return os.path.samestat(status, os.fstat(self._descriptor))

    def _stamp(self) -> None:
        os.utime(self._descriptor, ns=(self._entry.until_ns,) * 2)


def reap(folder: Folder, index: FolderIndex) -> set[ChunkName]:
    """Undo the reservations of writers that died or failed, and return those of the living."""
    living = set()
    for name, size in index.reservations().items():
        partial = f"{name}{PARTIAL}"
        if _is_locked(folder.path / partial):
            living.add(name)
        else:
            folder.changing(partial).unlink(missing_ok=True)
            folder.note(index, name)  # It may have died just after the rename.
            index.release(name, size)
    return living


def _is_locked(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
