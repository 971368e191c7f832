"""What a replica keeps beside its engine, whichever engine that is: slots and the event log."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from cache.events import Accepted, EventLog, Prefilled
from cache.eviction import Leases
from cache.hashing import BlockHash, BlockHasher
from cache.slots import SlotTable
from deployments.engine.interface import Request
from router.messages import Load, Proposal, Update
from router.similarity import SlotChoice, SlotChooser


@dataclass(slots=True)
class Visit:
    """One request's stay on a replica."""

    request: Request
    slot: SlotChoice
    prefilled: bool = False


class ReplicaState:
    def __init__(self, hasher: BlockHasher, num_slots: int, slot_prompt_similarity: float) -> None:
        # Guards all bookkeeping, the engine's too. Nobody holds it while computing or copying.
        self.lock = threading.RLock()
        self.hasher = hasher
        self.log = EventLog()
        self.leases = Leases()
        self.slots = SlotTable(num_slots, self.log, self.leases)
        self._chooser = SlotChooser(hasher.block_size, slot_prompt_similarity)

    def accept(self, request: Request, proposal: Proposal, now: float) -> Visit:
        """Check the router's slot against the present state, and take the lease."""
        with self.lock:
            slot = self._chooser.choose(
                self.slots.slots, request.hashes, proposal.num_common, now, proposal.slot
            )
            if slot.number is not None:
                self.slots.take(slot.number, request.hashes, slot.reason == "continued", now)
            self.log.emit(Accepted(request.id))
        return Visit(request, slot)

    def mark_prefilled(self, visit: Visit) -> None:
        with self.lock:
            if not visit.prefilled:
                visit.prefilled = True
                self.log.emit(Prefilled(visit.request.id))

    def finish(self, visit: Visit, output: Sequence[int], now: float) -> None:
        self.mark_prefilled(visit)
        if visit.slot.number is not None:
            chain = self._chain(visit.request, output)
            with self.lock:
                self.slots.release(visit.slot.number, chain, len(visit.request.hashes), now)

    def update(self, since: int | None, load: Load, now: float) -> Update:
        """Return the news for a router that has seen `since` events."""
        with self.lock:
            events = None if since is None else self.log.since(since)
            if events is None:
                return Update(self.log.seq, self.log.snapshot(), True, load, now)
            return Update(self.log.seq, events, False, load, now)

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

    def _chain(self, request: Request, output: Sequence[int]) -> list[BlockHash]:
        chain = list(request.hashes)
        self.hasher.extend(chain, [*request.prompt, *output[:-1]])  # The last token has no KV.
        return chain
