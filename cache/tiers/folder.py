"""A folder of chunk files, held to a size limit by all the processes that share it.

The files are the only record. Each one's modification time says until when it deserves to be kept.
"""

import fcntl
import heapq
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cache.tiers.chunk_file import PARTIAL, ChunkName


@dataclass(slots=True)
class _File:
    name: ChunkName
    size: int
    until_ns: int


class Folder:
    """For one thread. Changes are made inside `locked`, and may raise `OSError`."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path = path
        self.limit = limit
        self.num_bytes = 0
        self.files: dict[str, _File] = {}
        self.has_news = False  # Files have come or gone since the owner last reset this.
        self._scanned: tuple[int, int] | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Shut out other processes, and learn what they have done."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            status = os.fstat(descriptor)
            if (stamp := (status.st_ino, status.st_mtime_ns)) != self._scanned:
                self._scan()
                # Two changes within one tick leave the same time, so a recent one proves nothing.
                self._scanned = stamp if time.time() - status.st_mtime > 2 else None
            yield
        finally:
            os.close(descriptor)

    def make_room(self, size: int, rank: tuple[float, int]) -> list[ChunkName] | None:
        """Evict files that rank below a newcomer until it fits, or return None if it cannot."""
        excess = self.num_bytes + size - self.limit
        queue = [(self._rank(name), name) for name in self.files] if excess > 0 else []
        heapq.heapify(queue)
        victims = []
        while excess > 0:
            if not queue or queue[0][0] > rank:
                return None
            known_rank, name = heapq.heappop(queue)
            self.note(name)  # Another process may have used it since we looked.
            if self._rank(name) > known_rank:
                heapq.heappush(queue, (self._rank(name), name))
            else:
                victims.append(name)
                excess -= self.files[name].size
        return [self.remove(name) for name in victims]

    def keep(self, name: str, until_ns: int) -> None:
        """Put off a file's eviction."""
        self.note(name)
        if until_ns > self.files[name].until_ns:
            self.stamp(name, until_ns)

    def stamp(self, name: str, until_ns: int) -> None:
        os.utime(self.path / name, ns=(until_ns, until_ns))
        self.note(name)

    def remove(self, name: str) -> ChunkName:
        (self.path / name).unlink(missing_ok=True)
        return self._forget(name)

    def note(self, name: str) -> None:
        """Read the size and time of a file, if it is ours."""
        if chunk_name := ChunkName.parse(name):
            status = (self.path / name).lstat()
            known = self.files.get(name)
            self.files[name] = _File(chunk_name, status.st_size, status.st_mtime_ns)
            self.num_bytes += status.st_size - (known.size if known else 0)
            self.has_news |= known is None

    def forget_all(self) -> None:
        self.files, self.num_bytes, self.has_news, self._scanned = {}, 0, True, None

    def _scan(self) -> None:
        names = set(os.listdir(self.path))  # noqa: PTH208 (paths would take ten times as long)
        for name in self.files.keys() - names:
            self._forget(name)
        for name in names - self.files.keys():
            with suppress(OSError):
                if name.endswith(PARTIAL) and ChunkName.parse(name.removesuffix(PARTIAL)):
                    (self.path / name).unlink()  # Writers hold the lock, so its writer is dead.
                self.note(name)

    def _forget(self, name: str) -> ChunkName:
        file = self.files.pop(name)
        self.num_bytes -= file.size
        self.has_news = True
        return file.name

    def _rank(self, name: str) -> tuple[float, int]:
        return self.files[name].until_ns, -self.files[name].name.depth
