"""The replica's tiers, as vLLM's scheduler and workers call them from their own processes."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from cache.chunks import Chunk, Restore
from cache.events import Source
from cache.hashing import BlockHash
from cache.tiers.copying import Copied
from cache.tiers.frames import Arena
from cache.tiers.store import ChunkStore
from deployments.engines.state import ReplicaState
from deployments.protocol import Request, Start
from router.misses import Findings


@dataclass(frozen=True)
class Geometry:
    """What vLLM's workers found their cache to be."""

    problem: str | None  # why it cannot be stored
    followed_group: int  # the group of layers whose events feed the index
    num_ranks: int = 1
    bytes_per_token: int = 1  # over all ranks
    layout: str = ""


@dataclass
class _SharedLoad:
    num_missing: int
    found: Future[tuple[int, Source] | None] = field(default_factory=Future)


class TierService:
    """Under tensor parallelism every rank makes each call, and the store sees it once."""

    store: ChunkStore
    geometry: Geometry

    def __init__(self, state: ReplicaState, open_store: Callable[[Geometry], ChunkStore]) -> None:
        self.requests: dict[str, Request] = {}
        self.starts: dict[str, Start] = {}  # as far as the connector knows them
        self._state = state
        self._open_store = open_store
        self._lock = threading.Lock()
        self._loads: dict[tuple[str, BlockHash], _SharedLoad] = {}
        self._frame: int | None = None
        self._sizes: list[int] = []

    @property
    def arena(self) -> Arena:
        return self.store.arena

    def open(self, geometry: Geometry) -> None:
        with self._lock:
            if not hasattr(self, "store"):
                self.geometry = geometry
                self.store = self._state.tiers = self._open_store(geometry)
                self._ranks = threading.Barrier(geometry.num_ranks)

    def plan_restore(self, request_id: str, hashes: Sequence[BlockHash], wanted: range) -> Restore:
        with self._state.lock:
            request = self.requests.get(request_id)
            if request and not self.starts[request_id].found:
                available = self._state.count_available(hashes, wanted.start)
                self.starts[request_id].findings = Findings(available)
            peer = request.peer if request else None
            return self._state.plan_restore(hashes, wanted, peer, time.monotonic())

    def restored(self, request_id: str, blocks: range, copies: list[Copied]) -> None:
        with self._state.lock:
            found = self._state.record_copies(copies, time.monotonic())
            if (start := self.starts.get(request_id)) and not start.found:
                start.found = {"device": blocks.start * self._state.hasher.block_size, **found}
                start.findings = Findings(start.findings.available, blocks.stop)

    def recomputed(self, num_tokens: int) -> None:
        self._state.num_recomputed += num_tokens

    def begin_save(self, chunk: Chunk) -> int | None:
        if self._ranks.wait() == 0:  # Each rank saves on one thread, and in the same order.
            self._frame, self._sizes = self.store.begin_save(chunk), []
        self._ranks.wait()
        return self._frame

    def end_save(self, frame: int, chunk: Chunk, num_bytes: int, until: float) -> None:
        self._sizes.append(num_bytes)
        if self._ranks.wait() == 0:
            self.store.end_save(frame, chunk, sum(self._sizes) if all(self._sizes) else 0, until)

    def begin_load(
        self, job: str, chunk: Chunk, expected: Source, peer: str | None, seconds: float
    ) -> tuple[int, Source] | None:
        num_ranks = self.geometry.num_ranks
        with self._lock:
            load = self._loads.setdefault((job, chunk.key), _SharedLoad(num_ranks))
            is_first = load.num_missing == num_ranks
            load.num_missing -= 1
            if not load.num_missing:
                del self._loads[job, chunk.key]
        if is_first:
            found = None
            try:
                if found := self.store.begin_load(chunk, expected, peer, seconds):
                    with self._state.lock:
                        for _ in range(1, num_ranks):
                            self.store.frames.acquire(found[0])
            finally:
                load.found.set_result(found)
        return load.found.result()

    def release(self, frame: int) -> None:
        self.store.release(frame)
