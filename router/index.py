"""Which replica holds which prefix, as far as its events and our own dispatches tell."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cache.events import Accepted, Cleared, Event, Prefilled, Removed, Slot, Stored
from cache.hashing import BlockHash, count_held
from router.messages import Load, Update


@dataclass(frozen=True, slots=True)
class Match:
    """How many leading blocks of a prompt a replica has."""

    confirmed: int  # by its events
    expected: int  # once it has computed the prompts that are on their way


class ReplicaIndex:
    """A router's picture of one replica."""

    def __init__(self, replica_id: str) -> None:
        self.id = replica_id
        self.seq: int | None = None  # None asks for a snapshot
        self.load = Load()
        self.device: set[BlockHash] = set()
        self.slots: list[Slot] = []
        self.clock_offset = 0.0  # the replica's clock minus ours
        self._promises: dict[str, Sequence[BlockHash]] = {}
        self._promised: Counter[BlockHash] = Counter()
        self._unaccepted: dict[str, int] = {}  # tokens to compute that `load` does not yet include

    @property
    def queued_tokens(self) -> int:
        return self.load.queued_tokens + sum(self._unaccepted.values())

    @property
    def num_requests(self) -> int:
        return self.load.num_running + self.load.num_waiting + len(self._unaccepted)

    def match(self, prompt: Sequence[BlockHash]) -> Match:
        confirmed = count_held(prompt, self.device)
        return Match(confirmed, count_held(prompt, self._promised, confirmed))

    def promise(self, request_id: str, blocks: Sequence[BlockHash], num_tokens: int) -> None:
        """Count a routed request's blocks and work straight away, before any event."""
        self._promises[request_id] = blocks
        self._promised.update(blocks)
        self._unaccepted[request_id] = num_tokens

    def settle(self, request_id: str) -> None:
        """Leave it to the events to say what became of a request."""
        self._unaccepted.pop(request_id, None)
        promised = self._promised
        for block in self._promises.pop(request_id, ()):
            if others := promised.pop(block) - 1:
                promised[block] = others

    def apply(self, update: Update, now: float) -> None:
        if update.is_snapshot:
            self.device, self.slots = set(), []
            for request_id in list(self._promises):  # Their events may have been in the gap.
                self.settle(request_id)
        for event in update.events:
            self._apply(event)
        self.seq, self.load, self.clock_offset = update.seq, update.load, update.now - now

    def _apply(self, event: Event) -> None:
        match event:
            case Stored():
                self.device.update(event.hashes)
            case Removed():
                self.device.difference_update(event.hashes)
            case Cleared():
                self.device = set()
            case Slot():
                self.slots[event.number : event.number + 1] = [event]  # A snapshot appends.
            case Accepted():
                self._unaccepted.pop(event.request_id, None)
            case Prefilled():
                self.settle(event.request_id)
