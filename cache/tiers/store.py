"""A replica's RAM and disk tiers, and its way to peers, behind one interface of frames.

An engine copies between its device and a frame, and the store does everything else.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cache.bookkeeping import Bookkeeping
from cache.chunks import Chunk
from cache.events import Source, Tier
from cache.hashing import BlockHash
from cache.tiers.chunk_table import ChunkTable
from cache.tiers.disk import DiskTier
from cache.tiers.frames import Arena, FramePool
from cache.tiers.interface import ChunkSpec, TierObserver

logger = logging.getLogger(__name__)

Pull = Callable[[str, Chunk, float], bytes | None]  # from a peer, within so many seconds

# Frames beyond the RAM tier's own, for chunks on their way. Each use has its own, so that a stalled
# disk or a stuck peer cannot take those that the other tiers need.
_WRITE_FRAMES = 16  # waiting to be written to the disk, at least
_READ_FRAMES = 4  # being filled, from the disk and again from peers
_COPY_FRAMES = 8  # being copied from the device, or to it from a RAM tier that has evicted them


@dataclass(frozen=True)
class TierLimits:
    ram_bytes: int = 0
    disk_bytes: int = 0
    disk_dir: Path = Path()
    max_burst: int = 0  # Room is kept for so many saves at once, however slow the disk.


class _Readers:
    """The threads that fill frames from one source. A read that is late keeps its thread."""

    def __init__(self, source: str) -> None:
        self.pool = ThreadPoolExecutor(_READ_FRAMES, f"{source}-read")
        self.idle = threading.Semaphore(_READ_FRAMES)


def pull_nothing(peer: str, chunk: Chunk, seconds: float) -> None:
    return None


class ChunkStore:
    """Safe to call from any thread."""

    def __init__(
        self,
        spec: ChunkSpec,
        limits: TierLimits,
        bookkeeping: Bookkeeping,
        observer: TierObserver,
        pull: Pull = pull_nothing,
    ) -> None:
        lock, log, leases = bookkeeping.lock, bookkeeping.log, bookkeeping.tier_leases
        self.spec = spec
        self.pull = pull
        self.ram = ChunkTable("ram", limits.ram_bytes // spec.num_bytes, log, leases["ram"])
        self.disk = None
        if limits.disk_bytes:
            self.disk = DiskTier(limits.disk_dir, limits.disk_bytes, spec, lock, log, observer)
        self._max_writes = max(_WRITE_FRAMES, limits.max_burst if self.disk else 0)
        num_frames = self.ram.capacity + self._max_writes + 2 * _READ_FRAMES + _COPY_FRAMES
        self.arena = Arena.create(num_frames, spec.num_bytes)
        self.frames = FramePool(num_frames)
        self._lock, self._observer = lock, observer
        self._leased = leases["disk"].kept_until
        self._ram_frames: dict[BlockHash, int] = {}
        self._saving: set[int] = set()
        self._readers = {source: _Readers(source) for source in ("disk", "peer")}

    @property
    def capacities(self) -> dict[Tier, int]:
        on_disk = self.disk.folder.limit // self.spec.num_bytes if self.disk else 0
        sizes: dict[Tier, int] = {"ram": self.ram.capacity, "disk": on_disk}
        return {tier: size for tier, size in sizes.items() if size}

    def locate(self, key: BlockHash) -> Tier | None:
        if key in self.ram:
            return "ram"
        return "disk" if self.disk and key in self.disk.keys else None

    def wants(self, chunk: Chunk) -> bool:
        if chunk.num_tokens < self.spec.chunk_size:
            return True  # so that `begin_save` gets to count it
        return self.lacks(chunk.key)

    def lacks(self, key: BlockHash) -> bool:
        return (self.ram.capacity > 0 and key not in self.ram) or self._disk_lacks(key)

    def touch(self, keys: Sequence[BlockHash], until: float) -> None:
        with self._lock:
            self.ram.touch(keys, until)
            if self.disk:
                self.disk.touch([(key, self._leased(key, until)) for key in keys])

    def begin_save(self, chunk: Chunk) -> int | None:
        """Return a frame to copy a chunk into, or None if it is not wanted or there is no room."""
        if chunk.num_tokens < self.spec.chunk_size:
            self._count_short(chunk.num_tokens)
            return None
        with self._lock:
            to_ram, to_disk = self.ram.takes(chunk), self._disk_lacks(chunk.key)
            frame = None
            if to_ram or (to_disk and not self._disk_is_behind()):
                frame = self.frames.allocate()
            if frame is not None:
                self._saving.add(frame)
                return frame
        if to_ram:
            self._observer.dropped("ram")
        if to_disk:
            self._observer.dropped("disk")
        return None

    def end_save(self, frame: int, chunk: Chunk, num_bytes: int, until: float) -> None:
        """Enter the bytes that were copied into a frame, and give the frame up."""
        with self._lock:
            if 0 < num_bytes < self.spec.num_bytes:
                self._count_short(num_bytes // self.spec.bytes_per_token)
            elif num_bytes and frame in self._saving:  # Else it failed, or the cache was cleared.
                if self.ram.takes(chunk):
                    self._keep_in_ram(frame, chunk, until)
                if self.disk and self.disk.lacks(chunk.key):
                    self._write_to_disk(self.disk, frame, chunk, until)
            self.release(frame)

    def begin_load(
        self, chunk: Chunk, expected: Source, peer: str | None, seconds: float
    ) -> tuple[int, Source] | None:
        """Return a frame that holds a chunk, to be released, and where it came from.

        Gives up after `seconds`, and counts that as a failure of the `expected` source.
        """
        found = self._find(chunk, peer, seconds)
        if found is None:
            self._observer.load_failed(expected)
        return found

    def read(self, chunk: Chunk, seconds: float = 10) -> bytes | None:
        """Return a copy of a chunk that a tier holds."""
        if (found := self._find(chunk, None, seconds)) is None:
            return None
        try:
            return bytes(self.arena.frame(found[0]))
        finally:
            self.release(found[0])

    def _find(self, chunk: Chunk, peer: str | None, seconds: float) -> tuple[int, Source] | None:
        deadline = time.monotonic() + seconds
        with self._lock:
            if (frame := self._ram_frames.get(chunk.key)) is not None:
                self.frames.acquire(frame)
                self._observer.loaded("ram", chunk.key)
                return frame, "ram"
            on_disk = self.locate(chunk.key) == "disk"
        if self.disk and on_disk:
            frame = self._fill("disk", partial(self.disk.read, chunk), deadline)
            return None if frame is None else (frame, "disk")
        if peer is not None:
            frame = self._fill("peer", partial(self._pull_into, peer, chunk, deadline), deadline)
            return None if frame is None else (frame, "peer")
        return None

    def release(self, frame: int) -> None:
        with self._lock:
            self._saving.discard(frame)
            self.frames.release(frame)

    def clear(self) -> bool:
        """Empty both tiers, and say whether the folder could be emptied. Waits for the disk."""
        with self._lock:
            self._saving.clear()
            self.ram.clear()
            while self._ram_frames:
                self.frames.release(self._ram_frames.popitem()[1])
        return self.disk.clear().result() if self.disk else True

    def close(self) -> None:
        for readers in self._readers.values():
            readers.pool.shutdown(wait=False, cancel_futures=True)
        if self.disk:
            self.disk.close()

    def _disk_lacks(self, key: BlockHash) -> bool:
        return self.disk is not None and self.disk.lacks(key)

    def _disk_is_behind(self) -> bool:
        return self.disk is not None and len(self.disk.writing) >= self._max_writes

    def _count_short(self, num_tokens: int) -> None:
        """Such a save is never kept: a restore would take the rest of its frame for KV."""
        if self.ram.capacity:
            self._observer.short_save("ram", num_tokens)
        if self.disk:
            self._observer.short_save("disk", num_tokens)

    def _write_to_disk(self, disk: DiskTier, frame: int, chunk: Chunk, until: float) -> None:
        if self._disk_is_behind():
            self._observer.dropped("disk")
            return
        self.frames.acquire(frame)
        written = disk.write(chunk, self.arena.frame(frame), self._leased(chunk.key, until))
        written.add_done_callback(lambda _: self.release(frame))

    def _keep_in_ram(self, frame: int, chunk: Chunk, until: float) -> None:
        self.frames.acquire(frame)
        self._ram_frames[chunk.key] = frame
        evicted = self.ram.add(chunk, until)
        if evicted is not None:
            self.frames.release(self._ram_frames.pop(evicted))
        if evicted != chunk.key:
            self._observer.saved("ram", chunk.key, self.spec.chunk_size)

    def _fill(self, source: str, read: Callable[[memoryview], bool], deadline: float) -> int | None:
        """Read into a new frame. A read that is late keeps its frame until it does end."""
        readers, seconds = self._readers[source], deadline - time.monotonic()
        if seconds <= 0 or not readers.idle.acquire(timeout=seconds):
            return None
        with self._lock:
            frame = self.frames.allocate()
        if frame is None:
            readers.idle.release()
            return None
        reading: Future[bool] = readers.pool.submit(read, self.arena.frame(frame))
        reading.add_done_callback(lambda _: readers.idle.release())
        try:
            if reading.result(deadline - time.monotonic()):
                return frame
        except TimeoutError:
            pass
        except Exception:  # If this propagated, it would end vLLM's engine process.
            logger.exception("A chunk could not be read")
        reading.add_done_callback(lambda _: self.release(frame))
        return None

    def _pull_into(self, peer: str, chunk: Chunk, deadline: float, payload: memoryview) -> bool:
        data = self.pull(peer, chunk, deadline - time.monotonic())
        if data is None or len(data) != len(payload):
            return False
        payload[:] = data
        return True
