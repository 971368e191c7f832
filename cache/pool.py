"""The device's KV blocks: who uses each, and which prefix it holds."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat

from cache.events import Cleared, Event, EventLog, Removed, Stored
from cache.eviction import EvictionQueue, Leases
from cache.hashing import BlockHash


class BlockPool:
    """A block is free, in use (it has references), or cached (it has none, but has a hash)."""

    def __init__(self, num_blocks: int, log: EventLog, leases: Leases) -> None:
        self.num_blocks = num_blocks
        self.by_hash: dict[BlockHash, int] = {}
        self.references = [0] * num_blocks
        # By block. A turn goes through all of its blocks twice, and plain lists make that quick.
        self._hashes = [b""] * num_blocks  # empty if it has none
        self._depths, self._last_used = [0] * num_blocks, [0.0] * num_blocks
        self._free = list(reversed(range(num_blocks)))
        self._cached = EvictionQueue(leases, self._describe)
        self._log = log
        log.sources.append(self._snapshot)

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_in_use(self) -> int:
        return self.num_blocks - self.num_free - self.num_cached

    def match(self, hashes: Sequence[BlockHash]) -> list[int]:
        """Return the blocks that hold the longest prefix of a chain."""
        blocks = list(map(self.by_hash.get, hashes, repeat(-1)))
        return blocks[: blocks.index(-1)] if -1 in blocks else blocks

    def can_allocate(self, count: int, keeping: Sequence[int] = ()) -> bool:
        """Say whether `count` blocks can be had without evicting any of `keeping`."""
        spare = self.num_free + self.num_cached - count
        return len(keeping) <= spare or sum(not self.references[b] for b in keeping) <= spare

    def allocate(self, count: int) -> list[int]:
        if not self.can_allocate(count):
            raise ValueError(f"cannot allocate {count} blocks: too many are in use")
        self.evict(count - self.num_free)
        blocks = [self._free.pop() for _ in range(count)]
        for block in blocks:
            self.references[block] = 1
        return blocks

    def acquire(self, blocks: Sequence[int]) -> None:
        """Add a reference to blocks that are cached or in use."""
        references, hashes = self.references, self._hashes
        self._cached.discard(*[hashes[block] for block in blocks if not references[block]])
        for block in blocks:
            references[block] += 1

    def release(self, blocks: Sequence[int], now: float | None = None) -> None:
        """Drop a reference. Without `now`, having held it does not count as a use."""
        references, hashes, last_used = self.references, self._hashes, self._last_used
        idle: list[int] = []
        for block in blocks:
            if (left := references[block] - 1) < 0:
                raise ValueError(f"block {block} was released twice")
            references[block] = left
            if now is not None:
                last_used[block] = now
            if not left:
                (idle if hashes[block] else self._free).append(block)
        if idle:
            earliest = min(map(last_used.__getitem__, idle)) if now is None else now
            self._cached.put_many([hashes[block] for block in idle], earliest)

    def publish(
        self,
        table: list[int] | dict[int, int],
        hashes: Sequence[BlockHash] | Mapping[int, BlockHash],
        filled: Iterable[int],
    ) -> None:
        """Make the blocks `filled` of a block table findable by their hashes.

        Where another block holds the same prefix already, the table switches to that one.
        """
        stored = []
        for depth in filled:
            block_hash = hashes[depth]
            if (twin := self.by_hash.get(block_hash)) is None:
                block = self.by_hash[block_hash] = table[depth]
                self._hashes[block], self._depths[block] = block_hash, depth
                self._last_used[block] = 0.0
                stored.append(block_hash)
            else:
                self.acquire([twin])
                self.release([table[depth]])
                table[depth] = twin
        if stored:
            self._log.emit(Stored("device", stored))

    def evict(self, count: int) -> int:
        """Free `count` cached blocks, or all that there are, and return how many that was."""
        evicted = [self._cached.pop() for _ in range(min(count, self.num_cached))]
        for block_hash in evicted:
            block = self.by_hash.pop(block_hash)
            self._hashes[block] = b""
            self._free.append(block)
        if evicted:
            self._log.emit(Removed("device", evicted))
        return len(evicted)

    def clear(self) -> None:
        """Forget every hash. Blocks in use stay so, and are freed when they are released."""
        self._free += [block for block in self.by_hash.values() if not self.references[block]]
        self.by_hash, self._hashes = {}, [b""] * self.num_blocks
        self._cached.clear()
        self._log.emit(Cleared("device"))

    def _describe(self, block_hash: BlockHash) -> tuple[int, float]:
        block = self.by_hash[block_hash]
        return self._depths[block], self._last_used[block]

    def _snapshot(self) -> list[Event]:
        return [Stored("device", list(self.by_hash))]
