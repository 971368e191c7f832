"""The disk tier: one thread that writes to a folder, and reports what is in it."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from cache.chunks import Chunk
from cache.events import Cleared, Event, EventLog, Removed, Stored
from cache.hashing import BlockHash
from cache.tiers.chunk_file import (
    HEADER_BYTES,
    ChunkName,
    DamagedChunkError,
    read_chunk,
    write_chunk,
)
from cache.tiers.folder import Folder
from cache.tiers.interface import ChunkSpec, TierObserver

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 1.0  # How soon an idle replica learns of another's writes and evictions.
_MAX_JOBS = 1024


class DiskTier:
    """A failing folder costs hits and one warning. Times are `time.monotonic()`'s."""

    def __init__(
        self,
        path: Path,
        limit: int,
        spec: ChunkSpec,
        lock: AbstractContextManager[object],
        log: EventLog,
        observer: TierObserver,
    ) -> None:
        self.keys: set[BlockHash] = set()  # this model's chunks, guarded by `lock`
        self.writing: set[BlockHash] = set()
        self.folder = Folder(path, limit)
        self._spec, self._lock, self._log, self._observer = spec, lock, log, observer
        self._model = spec.fingerprint[:8].hex()
        self._has_warned = False
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], Future[bool]] | None]
        self._jobs = queue.SimpleQueue()
        log.sources.append(self._snapshot)
        with suppress(OSError):  # The first job warns.
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._attempt(self._shrink)
        self._thread = threading.Thread(target=self._work, name="disk-tier", daemon=True)
        self._thread.start()

    def lacks(self, key: BlockHash) -> bool:
        return key not in self.keys and key not in self.writing

    def write(self, chunk: Chunk, payload: memoryview, until: float) -> Future[bool]:
        """Queue a write. `payload` is in use until the future is done."""
        self.writing.add(chunk.key)
        future = self._submit(partial(self._write, chunk, payload, until))
        future.add_done_callback(partial(self._written, chunk.key))
        return future

    def read(self, chunk: Chunk, payload: memoryview) -> bool:
        """Fill `payload`, on the caller's thread. A bad file is deleted, to be saved afresh."""
        name = self._name(chunk.key, _depth(chunk))
        try:
            spec = self._spec
            read_chunk(
                self.folder.path / name, spec.fingerprint, chunk.key, spec.chunk_size, payload
            )
        except (OSError, DamagedChunkError):
            self._submit(partial(self._discard, name))
            with self._lock:
                self._announce(self.keys - {chunk.key})
            return False
        self._observer.loaded("disk", chunk.key)
        return True

    def touch(self, untils: Sequence[tuple[BlockHash, float]]) -> None:
        """Put off the eviction of a chain's chunks, given from its first."""
        if untils:
            self._submit(partial(self._touch, untils))

    def clear(self) -> Future[bool]:
        return self._submit(self._clear, droppable=False)

    def flush(self) -> None:
        self._submit(lambda: None, droppable=False).result()

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(timeout=10)

    def _submit(self, job: Callable[[], None], droppable: bool = True) -> Future[bool]:
        future: Future[bool] = Future()
        if droppable and self._jobs.qsize() >= _MAX_JOBS:
            future.set_result(False)
        else:
            self._jobs.put((job, future))
        return future

    def _work(self) -> None:
        while True:
            try:
                item = self._jobs.get(timeout=_REFRESH_SECONDS)
            except queue.Empty:
                item = (lambda: None, Future())
            if item is None:
                return
            item[1].set_result(self._attempt(item[0]))

    def _attempt(self, job: Callable[[], None]) -> bool:
        """Run a job with the folder locked, and announce whatever is different afterwards."""
        succeeded = True
        try:
            with self.folder.locked():
                job()
        except OSError as error:
            succeeded = False
            if not self._has_warned:
                self._has_warned = True
                logger.warning("The disk cache in %s is failing: %s", self.folder.path, error)
            if not self.folder.path.is_dir():
                self.folder.forget_all()
                with suppress(OSError):  # Not its parents: they may be a volume that has gone.
                    self.folder.path.mkdir(mode=0o700)
        if self.folder.has_news:
            self.folder.has_news = False
            names = [file.name for file in self.folder.files.values()]
            keys = {name.key for name in names if name.model == self._model}
            with self._lock:
                self._announce(keys)
        return succeeded

    def _announce(self, keys: set[BlockHash]) -> None:
        if gone := self.keys - keys:
            self._log.emit(Removed("disk", list(gone), evicted=False))
        if new := keys - self.keys:
            self._log.emit(Stored("disk", list(new)))
        self.keys = keys

    def _write(self, chunk: Chunk, payload: memoryview, until: float) -> None:
        folder, depth = self.folder, _depth(chunk)
        name, until_ns = self._name(chunk.key, depth), _wall_ns(until)
        if name in folder.files:  # Another replica was quicker.
            return
        if chunk.parent is not None:
            parent = self._name(chunk.parent, depth - 1)
            if parent not in folder.files:
                return
            folder.note(parent)
            until_ns = min(until_ns, folder.files[parent].until_ns)  # It needs its parent.
        if self._evict(HEADER_BYTES + len(payload), (until_ns, -depth)):
            num_tokens = len(payload) // self._spec.bytes_per_token
            write_chunk(folder.path / name, self._spec.fingerprint, chunk.key, num_tokens, payload)
            folder.stamp(name, until_ns)
            self._observer.saved("disk", chunk.key, num_tokens)

    def _written(self, key: BlockHash, future: Future[bool]) -> None:
        with self._lock:
            self.writing.discard(key)
        if not future.result():
            self._observer.dropped("disk")

    def _evict(self, size: int, rank: tuple[float, int]) -> bool:
        victims = self.folder.make_room(size, rank)
        # Another model's chunk of the same prompt has the same key, but is not in our index.
        if keys := [victim.key for victim in victims or () if victim.model == self._model]:
            with self._lock:
                self.keys.difference_update(keys)
                self._log.emit(Removed("disk", keys))
        return victims is not None

    def _shrink(self) -> None:
        self._evict(0, (math.inf, 0))  # The limit may be lower than at the last start.

    def _touch(self, untils: Sequence[tuple[BlockHash, float]]) -> None:
        now, now_ns = time.monotonic(), time.time_ns()  # Read once, so equal times stay equal.
        for depth, (key, until) in enumerate(untils):
            if (name := self._name(key, depth)) in self.folder.files:
                self.folder.keep(name, now_ns + int((until - now) * 1e9))

    def _discard(self, name: str) -> None:
        if name in self.folder.files:
            self.folder.remove(name)

    def _clear(self) -> None:
        for name in list(self.folder.files):
            self.folder.remove(name)
        with self._lock:
            self.keys = set()
            self._log.emit(Cleared("disk"))

    def _name(self, key: BlockHash, depth: int) -> str:
        return str(ChunkName(self._model, key, depth))

    def _snapshot(self) -> list[Event]:
        return [Stored("disk", list(self.keys))]


def _depth(chunk: Chunk) -> int:
    return chunk.start // len(chunk.hashes)


def _wall_ns(moment: float) -> int:
    return time.time_ns() + int((moment - time.monotonic()) * 1e9)
