"""What a replica and vLLM's processes tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

from cache.chunks import Chunk, ChunkPlanner, Restore
from cache.events import Event, Source
from cache.hashing import BlockHash, BlockHasher
from cache.profile import Work
from cache.slots import Slot
from cache.tiers.copying import Copied
from cache.tiers.frames import Arena
from deployments.engines.vllm_engine.connector.geometry import Geometry


@dataclass(frozen=True)
class Folder:
    """Where the processes meet. What passes through it is pickled, so it must be private."""

    path: Path

    @property
    def mirror_address(self) -> str:
        return str(self.path / "mirror")

    @property
    def tiers_address(self) -> str:
        return str(self.path / "tiers")

    @property
    def adapters(self) -> Path:
        return self.path / "adapters"

    @property
    def geometry_file(self) -> Path:
        return self.path / "geometry.json"

    @property
    def shape_file(self) -> Path:
        return self.path / "shape.pickle"


@dataclass(frozen=True)
class Options:
    """The settings that our code in vLLM's engine core goes by."""

    folder: Folder
    hasher: BlockHasher
    chunk_size: int
    kv_cache_tokens: int | None


@dataclass(frozen=True)
class Shape:
    """The cache that vLLM has made. Its scheduler leaves this in a file at start-up."""

    planner: ChunkPlanner
    num_blocks: int  # that the full layers could hold, if the others took no room
    max_burst: int  # the frames that one step may save
    geometry: Geometry | None  # None if nothing is copied to the tiers
    problem: str | None  # why not, if a connector was there to do it


@dataclass(frozen=True)
class Ticket:
    """Goes with a request, so that the scheduler need not ask for what the replica knows."""

    request_id: str
    hashes: Sequence[BlockHash]
    num_saved_tokens: int  # the leading ones that every tier has
    stored_point: int  # the furthest block to which a tier or a peer could restore it
    junction: int  # the block at which it parts from what the tiers hold
    num_urgent: int = 0  # the tokens that it has to compute, if it is urgent

    def pack(self) -> list[Any]:
        """vLLM sends only plain values, and copies each item of a list."""
        counts = len(self.hashes), self.num_saved_tokens, self.stored_point, self.junction
        return [self.request_id, b"".join(self.hashes), *counts, self.num_urgent]

    @classmethod
    def unpack(cls, packed: list[Any]) -> Self:
        request_id, joined, count, *rest = packed
        size = len(joined) // max(1, count)
        hashes = [joined[n * size : (n + 1) * size] for n in range(count)]
        return cls(request_id, hashes, *rest)


@dataclass(frozen=True, slots=True)
class Status:
    num_running: int = 0
    used_blocks: int = 0
    cached_blocks: int = 0
    preemptions: int = 0  # since the start
    recomputed_tokens: int = 0  # likewise


@dataclass(slots=True)
class Report:
    """The scheduler's news since its last report."""

    status: Status = Status()
    events: list[Event] = field(default_factory=list)
    prefill_left: dict[str, int] = field(default_factory=dict)  # tokens, by request
    finished: list[str] = field(default_factory=list)
    steps: list[tuple[Work, float]] = field(default_factory=list)  # each with its seconds


class MirrorCalls(Protocol):
    """What `Mirror` offers to the scheduler. mypy checks both ends against it."""

    def report(self, reports: list[Report]) -> None: ...

    def next_slots(self) -> list[Slot]: ...


class TierCalls(Protocol):
    """What `TierService` offers to the connector. All ranks give one copy the same `job`."""

    @property
    def arena(self) -> Arena: ...

    def plan_restore(
        self, request_id: str, more_hashes: Sequence[BlockHash], wanted: range
    ) -> Restore: ...

    def restored(
        self, request_id: str, blocks: range, copies: list[Copied], is_used: bool
    ) -> None: ...

    def count_shards(self) -> int: ...

    def attached(self) -> None: ...

    def begin_save(self, job: str, chunk: Chunk) -> int | None: ...

    def end_save(self, job: str, chunk: Chunk, is_copied: bool, until: float) -> None: ...

    def begin_load(
        self, job: str, chunk: Chunk, expected: Source, peer: str | None, seconds: float
    ) -> tuple[int, Source] | None: ...

    def end_load(self, job: str, chunk: Chunk, is_copied: bool) -> bool: ...
