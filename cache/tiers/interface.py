"""What the rest of a replica knows of its tiers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from cache.chunks import Chunk
from cache.events import Source, Tier
from cache.hashing import BlockHash


@dataclass(frozen=True)
class ChunkSpec:
    """How an engine's chunks look. Only replicas with one fingerprint may exchange them."""

    fingerprint: bytes  # 32 bytes, over everything that changes the KV's bytes
    chunk_size: int
    bytes_per_token: int

    @property
    def num_bytes(self) -> int:
        return self.chunk_size * self.bytes_per_token


class Tiers(Protocol):
    """The bookkeeping of the tiers. No method waits for I/O."""

    @property
    def capacities(self) -> Mapping[Tier, int]:
        """The chunks that each tier holds. One that is off is left out."""
        ...

    def locate(self, key: BlockHash) -> Tier | None:
        """Return the quickest tier that holds a chunk."""
        ...

    def wants(self, chunk: Chunk) -> bool:
        """Say whether a chunk should be offered, because some tier lacks it."""
        ...

    def lacks(self, key: BlockHash) -> bool:
        """The same for a whole chunk, by its key alone."""
        ...

    def touch(self, keys: Sequence[BlockHash], until: float) -> None:
        """Treat a chain as last used at `until`, which may lie ahead."""
        ...


class NoTiers:
    @property
    def capacities(self) -> Mapping[Tier, int]:
        return {}

    def locate(self, key: BlockHash) -> Tier | None:
        return None

    def wants(self, chunk: Chunk) -> bool:
        return False

    def lacks(self, key: BlockHash) -> bool:
        return False

    def touch(self, keys: Sequence[BlockHash], until: float) -> None:
        pass


class TierObserver(Protocol):
    def saved(self, tier: Tier, key: BlockHash, num_tokens: int) -> None: ...

    def short_save(self, tier: Tier, num_tokens: int) -> None: ...

    def loaded(self, tier: Tier, key: BlockHash) -> None: ...

    def dropped(self, tier: Tier) -> None: ...

    def load_failed(self, source: Source) -> None: ...
