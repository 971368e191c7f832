"""What a replica keeps beside its engine, whichever engine that is: slots, tiers and events."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from cache.chunks import Chunk, ChunkPlanner, Peer, Restore
from cache.events import Accepted, EventLog, Prefilled, Slot, Source
from cache.eviction import Leases
from cache.hashing import BlockHash, BlockHasher, count_shared
from cache.rates import RateMeter
from cache.slots import SlotTable, lease_seconds
from cache.tiers.copying import Copied
from cache.tiers.interface import NoTiers, Tiers
from deployments.protocol import Request, Start
from router.messages import Load, Proposal, Update
from router.misses import attribute
from router.slot_choice import SlotChoice, SlotChooser

_AGEING = 2.0  # seconds of waiting that outweigh one second of work
_PRIORITY_SECONDS = 60  # the most that a priority moves a request, either way, so none starves


def due(request: Request, now: float) -> float:
    """Return the time of arrival, as shifted by the request's priority."""
    return now + _PRIORITY_SECONDS * request.priority / (abs(request.priority) + 1)


@dataclass(slots=True)
class Visit:
    """One request's stay on a replica."""

    request: Request
    slot: SlotChoice
    proposal: Proposal
    prefilled: bool = False


@dataclass(frozen=True)
class CacheOptions:
    """The settings of the same names."""

    chunk_size: int = 256
    slots: int = 256
    slot_prompt_similarity: float = 0.5
    cache_ram_similarity: float = 0.5


class ReplicaState:
    def __init__(self, hasher: BlockHasher, options: CacheOptions) -> None:
        # Guards all bookkeeping, the engine's too. Nobody holds it while computing or copying.
        self.lock = threading.RLock()
        self.hasher = hasher
        self.log = EventLog()
        self.leases = Leases()
        self.slots = SlotTable(options.slots, self.log, self.leases)
        self.planner = ChunkPlanner(hasher.block_size, options.chunk_size)
        self.rates = RateMeter()
        self.capacity = 0  # blocks in the largest tier, which has all that the others do
        self.drafts = {"accepted": 0, "rejected": 0}
        self.num_recomputed = 0  # tokens, after preemptions
        # The engine sets these two, since it alone knows what a chunk of its KV is.
        self.tiers: Tiers = NoTiers()
        self.spill: Callable[[Sequence[BlockHash], float], None] = lambda chain, until: None
        self._chooser = SlotChooser(hasher.block_size, options.slot_prompt_similarity)
        self._cache_ram_similarity = options.cache_ram_similarity

    def accept(self, request: Request, proposal: Proposal, now: float) -> Visit:
        """Check the router's slot against the present state, and take the lease."""
        with self.lock:
            slot = self._chooser.choose(
                self.slots.slots, request.hashes, proposal.num_common, now, proposal.slot
            )
            if slot.number is not None:
                before = self.slots.slots[slot.number]
                self.slots.take(slot.number, request.hashes, slot.reason == "continued", now)
                self._park(before, self.slots.slots[slot.number], now)
            self.tiers.touch(self.planner.keys(request.hashes), now)
            self.log.emit(Accepted(request.id))
        return Visit(request, slot, proposal)

    def begin(self, visit: Visit, start: Start) -> None:
        """Complete what the engine reports with a request's first token."""
        start.slot, start.reason = visit.slot.number, visit.slot.reason
        num_tokens, block_size = len(visit.request.prompt), self.hasher.block_size
        if not visit.request.output:
            belief = visit.proposal.belief
            start.missed = attribute(
                num_tokens, start.cached_tokens, start.findings, belief, block_size
            )
        self._mark_prefilled(visit)

    def count_available(self, hashes: Sequence[BlockHash], num_on_device: int) -> int:
        """Count the leading blocks that the device and then the tiers have."""
        width = self.planner.width
        with self.lock:
            keys = self.planner.keys(hashes)[num_on_device // width :]
            num_chunks = sum(1 for _ in takewhile(self.tiers.locate, keys))
        return max(num_on_device, (num_on_device // width + num_chunks) * width)

    def lateness(self, request: Request, num_on_device: int, now: float) -> float:
        """Return how much later than its arrival a request queues, for the work that it brings.

        So short ones go first, but none overtakes a request that has waited long enough.
        """
        num_found = self.count_available(request.hashes, num_on_device)
        num_found = max(num_found, request.peer.num_blocks if request.peer else 0)
        work = len(request.prompt) - num_found * self.hasher.block_size
        return _AGEING * work * self.rates.read(now).compute

    def adopt(self, slot: Slot, seconds_left: float, now: float) -> list[Chunk]:
        """Give another replica's conversation a free slot, and return the chunks that it lacks."""
        with self.lock:
            self.slots.adopt(slot, now + seconds_left, now)
            chunks = self.planner.saves(slot.chain, 0, len(slot.chain) * self.hasher.block_size)
            return [chunk for chunk in chunks if self.tiers.wants(chunk.key)]

    def _mark_prefilled(self, visit: Visit) -> None:
        with self.lock:
            if not visit.prefilled:
                visit.prefilled = True
                self.log.emit(Prefilled(visit.request.id))

    def finish(self, visit: Visit, output: Sequence[int], now: float) -> list[BlockHash]:
        """End a visit, and return the chain of its prompt and output."""
        self._mark_prefilled(visit)
        chain = self._chain(visit.request, output)
        with self.lock:
            if visit.slot.number is not None:
                turns = self.slots.slots[visit.slot.number].turns
                seconds = lease_seconds(turns, len(output), visit.proposal.leases)
                self.slots.release(
                    visit.slot.number, chain, len(visit.request.hashes), seconds, now
                )
            self.tiers.touch(self.planner.keys(chain), now)
        return chain

    def plan_restore(
        self, hashes: Sequence[BlockHash], wanted: range, peer: Peer | None, now: float
    ) -> Restore:
        with self.lock:
            return self.planner.restore(
                hashes, wanted, self.tiers.locate, peer, self.rates.read(now)
            )

    def record_copies(self, copies: Sequence[Copied], now: float) -> dict[Source, int]:
        """Learn from a restore how quick each source is, and return the tokens that each gave."""
        found: Counter[Source] = Counter()
        with self.lock:
            for source, num_blocks, seconds in copies:
                self.rates.copied(source, self.planner.chunk_size, seconds, now)
                found[source] += num_blocks * self.planner.block_size
        return +found

    def update(self, since: int | None, load: Load, now: float) -> Update:
        """Return the news for a router that has seen `since` events."""
        with self.lock:
            events = None if since is None else self.log.since(since)
            news = self.log.snapshot() if events is None else events
            figures = self.rates.read(now), self.capacity, self.slots.count_leases(now)
            return Update(self.log.seq, news, events is None, load, *figures, now)

    def describe_slots(self, now: float) -> list[dict[str, object]]:
        return [
            {
                "slot": slot.number,
                "state": "busy" if slot.num_requests else "free" if slot.is_free(now) else "idle",
                "tokens": len(slot.chain) * self.hasher.block_size,
                "turns": slot.turns,
                "lease_s": round(max(0.0, slot.lease_end - now), 1),
            }
            for slot in self.slots.slots
        ]

    def _park(self, before: Slot, after: Slot, now: float) -> None:
        """Move the rest of a lease to the tiers, if the slot keeps too little of what it held."""
        kept = count_shared(before.chain, after.chain)
        if before.lease_end > now and kept < self._cache_ram_similarity * len(before.chain):
            self.tiers.touch(self.planner.keys(before.chain), before.lease_end)
            self.spill(before.chain, before.lease_end)

    def _chain(self, request: Request, output: Sequence[int]) -> list[BlockHash]:
        chain = list(request.hashes)
        tokens = [*request.prompt, *output[:-1]]  # The last token has no KV.
        self.hasher.extend(chain, tokens, request.salt)
        return chain
