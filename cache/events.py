"""Every change to what a replica holds, numbered so that a reader can follow along."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from cache.hashing import BlockHash

# The device's events name blocks. The other tiers' name whole chunks, each by its last block.
Tier = Literal["device", "ram", "disk"]
Source = Literal[Tier, "peer"]


class Event:
    """One of the classes below, or a `Slot` in its new state."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Stored(Event):
    tier: Tier
    hashes: Sequence[BlockHash]


@dataclass(frozen=True, slots=True)
class Removed(Event):
    tier: Tier
    hashes: Sequence[BlockHash]
    evicted: bool = True  # by this replica, to make room; else found to be gone


@dataclass(frozen=True, slots=True)
class Cleared(Event):
    tier: Tier


@dataclass(frozen=True, slots=True)
class Relisted(Event):
    """All that a tier has in some buckets of keys. It is in no log, and only repairs an index."""

    tier: Tier
    buckets: Collection[int]
    hashes: Sequence[BlockHash]


@dataclass(frozen=True, slots=True)
class Accepted(Event):
    """From here on, the replica's own figures for its load include this request."""

    request_id: str


@dataclass(frozen=True, slots=True)
class Prefilled(Event):
    """Whatever this request will cache of its prompt has been announced."""

    request_id: str


class EventLog:
    """Keeps the latest events. A reader who falls further behind starts from a snapshot."""

    def __init__(self, capacity: int = 2048) -> None:
        self.seq = 0  # the number of events so far
        self.listeners: list[Callable[[Event], None]] = []
        self.sources: list[Callable[[], Sequence[Event]]] = []  # each describes its present state
        self._recent: deque[Event] = deque(maxlen=capacity)

    def emit(self, event: Event) -> None:
        self._recent.append(event)
        self.seq += 1
        for listener in self.listeners:
            listener(event)

    def since(self, seq: int) -> list[Event] | None:
        """Return the events after the first `seq`, or None if some are no longer kept."""
        missing = self.seq - seq
        if not 0 <= missing <= len(self._recent):
            return None
        return list(islice(reversed(self._recent), missing))[::-1]

    def snapshot(self) -> list[Event]:
        """Return events that lead from nothing to the present."""
        return [event for source in self.sources for event in source()]
