"""What recent prompts reveal: who shares a prefix, and who has come back."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, Self

from cache.hashing import BlockHash
from cache.keys import KEY_BYTES, pack_keys
from router.leasing import Access

# In blocks, of which each takes `KEY_BYTES`.
MIN_HORIZON, _MAX_HORIZON = 375_000, 2**23
_TURNOVERS = 3  # how many times the replicas' capacity is remembered
_MAX_RUNS = 100_000  # Each takes about 600 bytes, with its `Access`.
# A run begins at every multiple of so many blocks, so all routers can find one there by its key.
_STRIDE = 128


class Trail(NamedTuple):
    """The keys of a prompt's blocks, from a multiple of `_STRIDE` to its end."""

    start: int
    keys: bytes

    @classmethod
    def of(cls, prompt: Sequence[BlockHash]) -> Self:
        return cls(0, pack_keys(prompt))

    @property
    def stop(self) -> int:
        return self.start + len(self.keys) // KEY_BYTES

    def between(self, start: int, stop: int) -> bytes:
        return self.keys[(start - self.start) * KEY_BYTES : (stop - self.start) * KEY_BYTES]

    def beyond(self, num_seen: int) -> "Trail":
        """Return as much as a history needs that has seen the first blocks."""
        start = max(0, num_seen - 1) // _STRIDE * _STRIDE
        return Trail(start, self.between(start, self.stop))


@dataclass(frozen=True, slots=True)
class Fork:
    """A point in a prompt after which earlier prompts went different ways."""

    num_blocks: int
    num_branches: int


@dataclass(frozen=True, slots=True)
class Ancestry:
    num_seen: int  # leading blocks that an earlier prompt had too
    forks: list[Fork]  # from the start of the prompt on
    num_ended_here: int  # earlier prompts that end with the last block seen
    last_access: Access | None  # of that block

    @property
    def num_common(self) -> int:
        return self.forks[-1].num_blocks if self.forks else 0

    @property
    def num_popular(self) -> int:
        """Count the leading blocks that others share. Two branches may be a chat and its edit."""
        return max((fork.num_blocks for fork in self.forks if fork.num_branches > 2), default=0)


@dataclass(eq=False, slots=True)
class _Run:
    """Blocks in a row, in the middle of which no prompt has ended or branched off."""

    parent: "_Run | None"
    start: int
    stop: int
    keys: bytes
    access: Access  # the last request that had them
    num_branches: int = 0  # the ways in which prompts have gone on from its end
    num_ended: int = 0  # the prompts that end with it, while none goes beyond


class History:
    """A radix tree of recent prompts. A turn costs a step for each run, and not for each block."""

    def __init__(self, scale: float = 1) -> None:
        """The limits are multiplied by `scale`."""
        self._least, self._most = int(scale * MIN_HORIZON), int(scale * _MAX_HORIZON)
        self._horizon, self._num_blocks = self._least, 0
        # By first key, and least recently used first. A run is never older than one after it.
        self._runs: OrderedDict[bytes, _Run] = OrderedDict()

    def fit(self, capacity: int) -> None:
        """`capacity` is the blocks that the replicas hold in all."""
        self._horizon = min(max(self._least, _TURNOVERS * capacity), self._most)

    def look_up(self, trail: Trail) -> Ancestry:
        path, num_seen = self._walk(trail)
        if not path:
            return Ancestry(0, [], 0, None)
        forks = [Fork(r.stop, r.num_branches) for r in path if r.num_branches > 1]
        if (last := path[-1]).stop == num_seen:
            return Ancestry(num_seen, forks, last.num_ended, last.access)
        return Ancestry(num_seen, [f for f in forks if f.num_blocks < num_seen], 0, last.access)

    def record(self, trail: Trail, access: Access, now: float) -> None:
        path, num_seen = self._walk(trail)
        if trail.start and not path:  # Another router has seen its start, and this one has not.
            return
        if path and path[-1].stop > num_seen:
            path[-1] = self._split(path[-1], num_seen)
        for earlier, runs in groupby(path, attrgetter("access")):
            earlier.claim(sum(run.stop - run.start for run in runs), now)
        if num_seen < trail.stop:
            self._grow(path, trail, access)
        elif path and path[-1].num_ended:
            path[-1].num_ended += 1
        for run in reversed(path):
            run.access = access
            self._runs.move_to_end(run.keys[:KEY_BYTES])
        while self._num_blocks > self._horizon or len(self._runs) > _MAX_RUNS:
            _, oldest = self._runs.popitem(last=False)
            self._num_blocks -= oldest.stop - oldest.start

    def _walk(self, trail: Trail) -> tuple[list[_Run], int]:
        """Return the runs that a prompt enters, from its first block on, and how far it agrees."""
        path, at = list[_Run](), trail.start
        while (run := self._runs.get(trail.between(at, at + 1))) and run.start == at:
            path.append(run)
            if (own := trail.between(at, run.stop)) != run.keys:
                at += _count_equal(own, run.keys)
                break
            at = run.stop
        before, run = [], path[0].parent if path else None
        while run and self._runs.get(run.keys[:KEY_BYTES]) is run:
            before.append(run)
            run = run.parent
        return [*reversed(before), *path], at if path else 0

    def _split(self, run: _Run, at: int) -> _Run:
        """Return a new run with the blocks before `at`. Later runs go on pointing to the old."""
        size = (at - run.start) * KEY_BYTES
        head = _Run(run.parent, run.start, at, run.keys[:size], run.access, num_branches=1)
        self._forget(run.keys[:KEY_BYTES])
        run.parent, run.start, run.keys = head, at, run.keys[size:]
        self._enter(run)
        self._enter(head)
        return head

    def _grow(self, path: list[_Run], trail: Trail, access: Access) -> None:
        """Add the rest of a prompt to the tree, and to its path."""
        last = path[-1] if path else None
        while (start := last.stop if last else 0) < trail.stop:
            stop = min(trail.stop, (start // _STRIDE + 1) * _STRIDE)
            keys = trail.between(start, stop)
            if last and not last.num_branches and start % _STRIDE:
                last.stop, last.keys = stop, last.keys + keys
                self._num_blocks += stop - start
                continue
            if last:
                last.num_branches, last.num_ended = last.num_branches + 1, 0
            path.append(last := _Run(last, start, stop, keys, access))
            self._enter(last)
        path[-1].num_ended = 1

    def _enter(self, run: _Run) -> None:
        self._forget(key := run.keys[:KEY_BYTES])  # Only a collision finds one.
        self._runs[key] = run
        self._num_blocks += run.stop - run.start

    def _forget(self, key: bytes) -> None:
        if run := self._runs.pop(key, None):
            self._num_blocks -= run.stop - run.start


def _count_equal(first: bytes, second: bytes) -> int:
    """Count the leading keys that are the same."""
    ends = range(KEY_BYTES, min(len(first), len(second)) + 1, KEY_BYTES)
    return bisect_left(ends, True, key=lambda end: first[:end] != second[:end])
