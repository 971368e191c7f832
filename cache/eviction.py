"""The order in which cached KV is given up, the same in every tier."""

import heapq
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count, repeat
from typing import Any, cast

from cache.hashing import BlockHash


class Leases:
    """When the protection of each leased block ends.

    A block that several slots share keeps the latest end that any gave it until the last lets go.
    """

    def __init__(self, beside: "Leases | None" = None) -> None:
        """The leases `beside` these protect a block too, and are kept apart."""
        self.on_drop: list[Callable[[Sequence[BlockHash]], None]] = []
        self.ends: dict[BlockHash, float] = {}
        self._holders: dict[BlockHash, int] = {}
        self._other_ends: dict[BlockHash, float] = beside.ends if beside else {}
        if beside:
            beside.on_drop.append(self._announce)

    def kept_until(self, block: BlockHash, last_used: float) -> float:
        end = self._other_ends.get(block, last_used)
        return max(last_used, end, self.ends.get(block, end))

    def hold(self, hashes: Sequence[BlockHash]) -> None:
        for block in hashes:
            self._holders[block] = self._holders.get(block, 0) + 1

    def extend(self, hashes: Sequence[BlockHash], end: float) -> None:
        ends = self.ends
        ends.update({block: end for block in hashes if ends.get(block, end) <= end})

    def extend_chain(self, chain: Sequence[BlockHash], end: float) -> None:
        """The same for a whole chain, in which no block's lease outlasts an earlier block's."""
        first = bisect_left(chain, True, key=lambda b: b not in self.ends or self.ends[b] < end)
        self.ends.update(zip(chain[first:], repeat(end)))

    def drop(self, hashes: Sequence[BlockHash]) -> None:
        for block in hashes:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block], self.ends[block]
        self._announce(hashes)

    def _announce(self, hashes: Sequence[BlockHash]) -> None:
        for listener in self.on_drop:
            listener(hashes)


_Entry = tuple[float, int, BlockHash, float]  # kept until, minus depth, hash, last use
# Blocks that have come together, before each has its own entry. It sorts ahead of all theirs.
_Batch = tuple[float, float, int, Sequence[BlockHash]]  # earliest use, -inf, number, hashes
_LEAST_BATCH = 8
_MOST_LISTED = 16  # times the blocks in the queue, before outdated batches are thrown out


class EvictionQueue:
    """Blocks that nobody is using, ordered by the later of their last use and their lease's end.

    So unleased blocks go first, least recently used first, and then the lease that ends first.
    Using or leasing a block does the same to all before it. Since a tie evicts the deeper block,
    no block is ever left without its prefix.
    """

    def __init__(
        self, leases: Leases, describe: Callable[[BlockHash], tuple[int, float]] | None = None
    ) -> None:
        """`describe` gives a block's depth and last use, for `put_many`."""
        self._kept_until, self._describe = leases.kept_until, describe
        self._entries: dict[BlockHash, _Entry | _Batch] = {}
        self._heap: list[Any] = []  # also holds outdated entries, which are skipped
        self._num_listed, self._numbers = 0, count()  # the blocks that batches in the heap name
        leases.on_drop.append(self._reorder)

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, block: BlockHash, depth: int, last_used: float) -> None:
        entry = (self._kept_until(block, last_used), -depth, block, last_used)
        self._entries[block] = entry
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + 64:
            self._compact()

    def put_many(self, blocks: Sequence[BlockHash], earliest_use: float) -> None:
        """Leave sorting these until one of them may be next. Most are in use again before that."""
        if len(blocks) < _LEAST_BATCH:
            self._put_each(blocks)
            return
        self._put_batch(blocks, earliest_use)
        if self._num_listed > _MOST_LISTED * len(self._entries):
            self._compact()

    def discard(self, *blocks: BlockHash) -> None:
        deque(map(self._entries.pop, blocks, repeat(None)), maxlen=0)  # This loop runs in C.

    def clear(self) -> None:
        self._entries, self._heap, self._num_listed = {}, [], 0

    def pop(self) -> BlockHash:
        while True:
            entry = heapq.heappop(self._heap)
            if entry[1] == -math.inf:
                self._num_listed -= len(entry[3])
                self._put_each([each for each in entry[3] if self._entries.get(each) is entry])
                continue
            kept_until, minus_depth, block, last_used = cast(_Entry, entry)
            if self._entries.get(block) is not entry:
                continue
            if self._kept_until(block, last_used) <= kept_until:
                del self._entries[block]
                return block
            self.put(block, -minus_depth, last_used)  # Its lease was extended meanwhile.

    def _put_batch(self, blocks: Sequence[BlockHash], earliest_use: float) -> None:
        batch = earliest_use, -math.inf, next(self._numbers), blocks
        self._entries.update(zip(blocks, repeat(batch)))
        heapq.heappush(self._heap, batch)
        self._num_listed += len(blocks)

    def _put_each(self, blocks: Sequence[BlockHash]) -> None:
        assert self._describe
        for block in blocks:
            self.put(block, *self._describe(block))

    def _compact(self) -> None:
        batches: dict[int, list[BlockHash]] = {}
        self._heap, self._num_listed = [], 0
        for block, entry in self._entries.items():
            if entry[1] == -math.inf:
                batches.setdefault(id(entry), []).append(block)
            else:
                self._heap.append(entry)
        heapq.heapify(self._heap)
        for blocks in batches.values():
            self._put_batch(blocks, self._entries[blocks[0]][0])

    def _reorder(self, hashes: Sequence[BlockHash]) -> None:
        for block in hashes:
            entry: Any = self._entries.get(block)
            if entry and entry[1] != -math.inf:
                self.put(block, -entry[1], entry[3])
