"""Which replica holds which prefix, as far as its events and our own dispatches tell."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

from cache.chunks import ChunkPlanner
from cache.events import Accepted, Cleared, Event, Prefilled, Relisted, Removed, Stored, Tier
from cache.groups import KVLayout
from cache.hashing import BlockHash, count_held
from cache.keys import KeySet, checksums, in_buckets
from cache.rates import Rates
from cache.shares import Team, is_below_share
from cache.slots import Slot
from router.evictions import Evictions
from router.messages import Load, Placed, Update

_HEARD_SECONDS = 1  # within which a replica accepts another router's request, if it ever does


@dataclass(slots=True)
class Match:
    """How far into a prompt, in blocks, a replica could resume."""

    confirmed: int  # on its device, by its events
    expected: int  # once it has computed the prompts that are on their way
    with_ram: int  # and with the chunks that follow in its RAM
    with_disk: int  # and then on its disk
    held: int  # confirmed, in any tier
    shared: int = 0  # If it has state: how far its full layers alone reach, in any tier.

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
        self.planner = ChunkPlanner(KVLayout.dense(1), 1)  # until the first update
        self.capacity = self.num_leases = self.num_marked = self._num_warm = 0
        self.device, self.ram, self.disk = KeySet(), KeySet(), KeySet()
        self._tiers: dict[Tier, KeySet]
        self._tiers = {"device": self.device, "ram": self.ram, "disk": self.disk}
        self.slots: list[Slot] = []
        self.clock_offset = 0.0  # the replica's clock minus ours
        self._promises: dict[str, Sequence[BlockHash]] = {}
        self._promised: Counter[BlockHash] = Counter()
        self._unaccepted: dict[str, range] = {}  # what to compute that `load` does not yet include
        self.coming_adapters: dict[str, str] = {}  # that promised requests will load, by their ids
        self._yielding: set[str] = set()  # those of them that will be deferred
        self._heard: deque[tuple[float, str]] = deque()  # other routers' among them, and until when
        self._ended: list[int] = []  # the lengths of finished requests that `load` still includes

    @property
    def queued_tokens(self) -> int:
        return sum(map(len, self.queue + self.deferred))

    @property
    def queue(self) -> tuple[range, ...]:
        coming = (each for name, each in self._unaccepted.items() if name not in self._yielding)
        return (*self.load.queue, *coming)

    @property
    def deferred(self) -> tuple[range, ...]:
        coming = (each for name, each in self._unaccepted.items() if name in self._yielding)
        return (*self.load.deferred, *coming)

    @property
    def context_tokens(self) -> int:
        coming = sum(each.stop for each in self._unaccepted.values())
        return max(0, self.load.context_tokens - sum(self._ended)) + coming

    @property
    def room(self) -> int:
        """The blocks that it can take without displacing a conversation that is about to return."""
        coming = sum(map(len, self._unaccepted.values())) // self.planner.block_size
        return self.capacity - self._num_warm - coming

    @property
    def num_requests(self) -> int:
        """Those that its engine has, or is about to."""
        load = self.load
        num_absent = sum(map(len, load.gated.values())) + len(self._ended)
        return max(0, load.num_running + load.num_waiting - num_absent) + len(self._unaccepted)

    @property
    def num_waiting(self) -> int:
        return self.load.num_waiting + len(self._unaccepted)

    def has_room(self, team: Team, max_queued: int) -> bool:
        if self.num_waiting < max_queued:
            return True
        taken = {each: len(queue) for each, queue in self.load.gated.items()}
        # Whoever's are on their way, only a team that is not alone there can be short of its share.
        return bool(taken.keys() - {team}) and is_below_share(team, taken, max_queued)

    def has_adapter(self, digest: str) -> bool:
        return digest in self.load.adapters or digest in self.coming_adapters.values()

    def match(self, prompt: Sequence[BlockHash], num_tokens: int) -> Match:
        layout, width = self.planner.layout, self.planner.width
        if not layout.resumes_anywhere:
            # Only state limits a match. A chunk may reach past the last point and still be of use.
            limit = layout.last_point(num_tokens) if layout.stateful else len(prompt)
            return self._match_points(prompt, limit)
        confirmed = self.device.count_held(prompt)
        expected = count_held(prompt, self._promised, confirmed)
        in_ram = self.ram.count_held(prompt, expected // width, width)
        on_disk = self.disk.count_held(prompt, in_ram, width)
        held = on_disk * width if on_disk > expected // width else confirmed
        return Match(confirmed, expected, max(expected, in_ram * width), max(expected, held), held)

    def expects(self, block: BlockHash) -> bool:
        """Say whether its device has a block, or is about to."""
        return block in self.device or block in self._promised

    def count_pullable(self, prompt: Sequence[BlockHash], num_tokens: int, match: Match) -> int:
        """Count the leading blocks that it can send to a peer, with their checkpoint."""
        planner = self.planner
        stop = planner.floor(match.held) if self.load.exports else self._count_stored(prompt, 0)[1]
        if not planner.layout.stateful:
            return stop
        stop = min(stop, planner.layout.last_point(num_tokens))
        return planner.last_checkpoint(prompt, 0, stop, self._is_stored)

    def would_pull(self, match: Match, stop: int) -> bool:
        """Say whether it would gain by fetching a prompt's blocks up to `stop` from a peer."""
        if stop <= match.with_disk or stop <= match.held:  # It may be the holder itself.
            return False
        if self.planner.layout.stateful:
            return self.planner.pays(match.with_disk, stop, "peer", self.rates)
        return self.rates.beats_computing("peer")

    def promise(
        self,
        request_id: str,
        prompt: Sequence[BlockHash],
        num_tokens: int,
        match: Match,
        num_uncached: int,
        yields: bool = False,
    ) -> None:
        """Count a routed request's blocks and work straight away, before any event."""
        layout, keys = self.planner.layout, prompt[match.confirmed :]
        if layout.stateful:  # It will leave state at its end, and where it parts from others.
            points = {layout.last_point(num_tokens)}
            if match.shared * layout.block_size >= num_tokens - num_uncached:  # A pull may skip it.
                points.add(match.shared)
            keys = [*keys, *(key for point in points for key in layout.state_keys(prompt, point))]
        self._promises[request_id] = keys
        self._promised.update(keys)
        self._unaccepted[request_id] = range(num_tokens - num_uncached, num_tokens)
        if yields:
            self._yielding.add(request_id)

    def hear(self, placed: Placed, now: float) -> None:
        """Count the work that another router has sent it."""
        self._unaccepted[placed.request_id] = placed.work
        self._heard.append((now + _HEARD_SECONDS, placed.request_id))
        if placed.yields:
            self._yielding.add(placed.request_id)

    def settle(self, request_id: str) -> None:
        """Leave it to the events to say what became of a request."""
        self._unaccepted.pop(request_id, None)
        self._yielding.discard(request_id)
        self.coming_adapters.pop(request_id, None)
        promised = self._promised
        for block in self._promises.pop(request_id, ()):
            if others := promised.pop(block) - 1:
                promised[block] = others

    def ended(self, request_id: str, num_tokens: int) -> None:
        """Take a request out of the load, since its next turn may come before the next update."""
        if self._unaccepted.pop(request_id, None) is None:
            self._ended.append(num_tokens)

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
        while self._heard and self._heard[0][0] < now:
            self.settle(self._heard.popleft()[1])
        self._ended.clear()
        self.seq, self.load, self.rates = update.seq, update.load, update.rates
        self.capacity, self.num_leases = update.capacity, update.num_leases
        self._num_warm, self.num_marked = update.num_warm, update.num_marked
        self.clock_offset, self.planner = update.now - now, update.planner or self.planner

    def compare(self, update: Update) -> dict[Tier, set[int]]:
        """Return the buckets in which it differs from the update that it has just applied."""
        wrong = {}
        for tier, theirs in update.checksums.items():
            ours = checksums(self._tiers[tier])
            if buckets := {bucket for bucket, each in enumerate(ours) if each != theirs[bucket]}:
                wrong[tier] = buckets
        return wrong

    def _match_points(self, prompt: Sequence[BlockHash], limit: int) -> Match:
        """Cut each length back to the last point at which every group can resume."""
        planner, layout = self.planner, self.planner.layout
        on_device = layout.count_full(prompt, self.device)
        coming = layout.count_full(prompt, self._promised, on_device)
        confirmed = layout.resume_point(prompt, min(on_device, limit), self.device.__contains__)
        expected = confirmed
        if self._promised:
            expected = layout.resume_point(prompt, min(coming, limit), self.expects)
        in_ram, on_disk = (min(stop, limit) for stop in self._count_stored(prompt, expected))
        ram_point = planner.last_checkpoint(prompt, expected, in_ram, self.ram.__contains__)
        disk_point = planner.last_checkpoint(prompt, ram_point, on_disk, self._is_stored)
        held = disk_point if disk_point > expected else confirmed
        # A checkpoint is large, so a short restore may be slower than computing.
        with_ram = with_disk = expected
        if ram_point > expected and planner.pays(expected, ram_point, "ram", self.rates):
            with_ram = with_disk = ram_point
        if disk_point > ram_point and planner.pays(with_ram, disk_point, "disk", self.rates):
            with_disk = disk_point
        shared = layout.floor(min(max(coming, on_disk), limit))
        return Match(confirmed, expected, with_ram, with_disk, held, shared)

    def _count_stored(self, prompt: Sequence[BlockHash], start: int) -> tuple[int, int]:
        """Return how far the chunks after `start` reach in RAM, and then on the disk."""
        width = self.planner.width
        in_ram = self.ram.count_held(prompt, start // width, width)
        return in_ram * width, self.disk.count_held(prompt, in_ram, width) * width

    def _is_stored(self, key: BlockHash) -> bool:
        return key in self.ram or key in self.disk

    def _apply(self, event: Event) -> None:
        match event:
            case Stored():
                self._tiers[event.tier].update(event.hashes)
            case Removed():
                self._tiers[event.tier].remove(event.hashes)
                self._evictions.add(event.hashes)
            case Cleared():
                self._tiers[event.tier].clear()
            case Relisted():
                keys = self._tiers[event.tier]
                keys.remove(in_buckets(keys, event.buckets))
                keys.update(event.hashes)
            case Slot():
                self.slots[event.number : event.number + 1] = [event]  # A snapshot appends.
            case Accepted():
                self._unaccepted.pop(event.request_id, None)
            case Prefilled():
                self.settle(event.request_id)
