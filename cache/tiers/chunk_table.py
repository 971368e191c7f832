"""Which chunks a tier of fixed size holds, and which go when another comes."""

from collections.abc import Sequence

from cache.chunks import Chunk
from cache.events import Cleared, Event, EventLog, Removed, Stored, Tier
from cache.eviction import EvictionQueue, Leases
from cache.hashing import BlockHash


class ChunkTable:
    def __init__(self, tier: Tier, capacity: int, log: EventLog, leases: Leases) -> None:
        self.capacity = capacity
        self._tier: Tier = tier
        self._last_used: dict[BlockHash, float] = {}
        self._depths: dict[BlockHash, int] = {}
        self._queue = EvictionQueue(leases, lambda key: (self._depths[key], self._last_used[key]))
        self._log = log
        log.sources.append(self._snapshot)

    def __contains__(self, key: object) -> bool:
        return key in self._last_used

    def __len__(self) -> int:
        return len(self._last_used)

    def takes(self, chunk: Chunk) -> bool:
        """A chunk without its parent is refused: nobody could reach it."""
        reachable = chunk.parent is None or chunk.parent in self
        return self.capacity > 0 and reachable and chunk.key not in self

    def add(self, chunk: Chunk, until: float) -> BlockHash | None:
        """Enter a chunk, and return the key that had to go for it, which may be its own."""
        if chunk.parent is not None:
            # A chunk must not outlive its parent, without which it cannot be used.
            until = min(until, self._last_used[chunk.parent])
        self._last_used[chunk.key], self._depths[chunk.key] = until, chunk.depth
        self._queue.put(chunk.key, chunk.depth, until)
        evicted = self._queue.pop() if len(self) > self.capacity else None
        if evicted is not None:
            del self._last_used[evicted], self._depths[evicted]
        if evicted != chunk.key:
            if evicted is not None:
                self._log.emit(Removed(self._tier, [evicted]))
            self._log.emit(Stored(self._tier, [chunk.key]))
        return evicted

    def touch(self, keys: Sequence[BlockHash], until: float) -> None:
        older = [key for key in keys if self._last_used.get(key, until) < until]
        self._last_used.update(dict.fromkeys(older, until))
        self._queue.put_many(older, until)

    def clear(self) -> None:
        self._last_used.clear()
        self._depths.clear()
        self._queue.clear()
        self._log.emit(Cleared(self._tier))

    def _snapshot(self) -> list[Event]:
        return [Stored(self._tier, list(self._last_used))]
