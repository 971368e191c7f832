"""Which replica holds which prefix, as far as its events and our own dispatches tell."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cache.events import Accepted, Cleared, Event, Prefilled, Removed, Stored, Tier
from cache.hashing import BlockHash, count_held
from cache.rates import Rates
from cache.slots import Slot
from router.evictions import Evictions
from router.messages import Load, Update


@dataclass(slots=True)
class Match:
    """How many leading blocks of a prompt a replica has."""

    confirmed: int  # on its device, by its events
    expected: int  # once it has computed the prompts that are on their way
    with_ram: int  # and with the chunks that follow in its RAM
    with_disk: int  # and then on its disk
    held: int  # confirmed, in any tier

    def count_usable(self, rates: Rates) -> int:
        """Count those that need no computing. A tier that is slower than that does not count."""
        if self.with_disk > self.with_ram and rates.beats_computing("disk"):
            return self.with_disk
        return self.with_ram if rates.beats_computing("ram") else self.expected


class ReplicaIndex:
    """A router's picture of one replica."""

    def __init__(self, replica_id: str, evictions: Evictions | None = None) -> None:
        self.id = replica_id
        self._evictions = Evictions() if evictions is None else evictions
        self.seq: int | None = None  # None asks for a snapshot
        self.load = Load()
        self.rates = Rates()
        self.capacity = self.num_leases = 0
        self.device: set[BlockHash] = set()
        self.ram: set[BlockHash] = set()
        self.disk: set[BlockHash] = set()
        self._tiers: dict[Tier, set[BlockHash]]
        self._tiers = {"device": self.device, "ram": self.ram, "disk": self.disk}
        self.slots: list[Slot] = []
        self.clock_offset = 0.0  # the replica's clock minus ours
        self._promises: dict[str, Sequence[BlockHash]] = {}
        self._promised: Counter[BlockHash] = Counter()
        self._unaccepted: dict[str, int] = {}  # tokens to compute that `load` does not yet include

    @property
    def queued_tokens(self) -> int:
        return sum(self.queue)

    @property
    def queue(self) -> tuple[int, ...]:
        return (*self.load.queue, *self._unaccepted.values())

    @property
    def num_requests(self) -> int:
        return self.load.num_running + self.load.num_waiting + len(self._unaccepted)

    @property
    def num_waiting(self) -> int:
        return self.load.num_waiting + len(self._unaccepted)

    def match(self, prompt: Sequence[BlockHash], keys: Sequence[BlockHash], width: int) -> Match:
        """`keys` are those of the prompt's chunks, which have `width` blocks each."""
        confirmed = count_held(prompt, self.device)
        expected = count_held(prompt, self._promised, confirmed)
        in_ram = count_held(keys, self.ram, expected // width)
        on_disk = count_held(keys, self.disk, in_ram)
        held = on_disk * width if on_disk > expected // width else confirmed
        return Match(confirmed, expected, max(expected, in_ram * width), max(expected, held), held)

    def count_pullable(self, match: Match, keys: Sequence[BlockHash], width: int) -> int:
        """Count the leading blocks that it can send to a peer."""
        if self.load.exports:
            return match.held // width * width
        return count_held(keys, self.disk, count_held(keys, self.ram)) * width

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
            self.slots = []
            for tier in self._tiers.values():
                tier.clear()
            # A snapshot skips events, so those that would settle these requests may never come.
            for request_id in list(self._promises):
                self.settle(request_id)
        for event in update.events:
            self._apply(event)
        self.seq, self.load, self.rates = update.seq, update.load, update.rates
        self.capacity, self.num_leases = update.capacity, update.num_leases
        self.clock_offset = update.now - now

    def _apply(self, event: Event) -> None:
        match event:
            case Stored():
                self._tiers[event.tier].update(event.hashes)
            case Removed():
                self._tiers[event.tier].difference_update(event.hashes)
                self._evictions.add(event.hashes)
            case Cleared():
                self._tiers[event.tier].clear()
            case Slot():
                self.slots[event.number : event.number + 1] = [event]  # A snapshot appends.
            case Accepted():
                self._unaccepted.pop(event.request_id, None)
            case Prefilled():
                self.settle(event.request_id)
