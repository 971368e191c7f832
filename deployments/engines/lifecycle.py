"""A request's life on a replica: it takes a slot, gets its first token, and leaves a lease.

The server, the simulator and the tests all go through this, so they cannot differ in the order.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cache.events import Accepted, Prefilled
from cache.hashing import BlockHash, count_shared
from cache.slots import Slot, choose_lease
from deployments.engines.state import ReplicaState
from deployments.protocol import Delta, PrefillReport, Request, Start
from router.messages import Proposal
from router.misses import attribute
from router.slot_choice import SlotChoice, SlotChooser


@dataclass(slots=True)
class ActiveRequest:
    request: Request  # as the engine is to run it
    proposal: Proposal
    slot: SlotChoice
    output: list[int]
    is_announced: bool = False
    has_finished: bool = False


class RequestObserver:
    """Hears of each stage. This one ignores them, and the replica's metrics count them."""

    def accepted(self, active: ActiveRequest) -> None:
        pass

    def advanced(self, active: ActiveRequest, delta: Delta) -> None:
        pass

    def finished(self, chain: Sequence[BlockHash]) -> None:
        pass


class RequestLifecycle:
    """Call `accept`, give the request to the engine, and pass each delta through `advance`.

    `finish` ends a request that is aborted or fails. After a last delta it does nothing.
    """

    def __init__(
        self,
        replica_id: str,
        state: ReplicaState,
        spill: Callable[[Sequence[BlockHash], float], None],
        observer: RequestObserver | None = None,
    ) -> None:
        self._replica_id, self._state, self._spill = replica_id, state, spill
        self._observer = observer or RequestObserver()
        self._chooser = SlotChooser(state.hasher.block_size, state.options.slot_prompt_similarity)

    def accept(self, request: Request, proposal: Proposal, now: float) -> ActiveRequest:
        """Check the router's slot against the present state, and take the lease."""
        state = self._state
        with state.lock:
            slots = state.slots.slots
            slot = self._chooser.choose(
                slots, request.hashes, proposal.num_common, now, proposal.slot
            )
            if slot.number is not None:
                before = slots[slot.number]
                continues = slot.reason == "continued"
                # A prompt's further choices leave the slot in its first one's name.
                name = before.request_id if request.follows and continues else request.id
                state.slots.take(slot.number, request.hashes, continues, now, name, request.team)
                self._offload_displaced(before, slots[slot.number], now)
            if request.team:
                state.share_leases(now)
            state.touch(request.hashes, len(request.hashes), now)
            state.log.emit(Accepted(request.id))
        request = replace(request, peer=proposal.peer, yield_s=proposal.yield_s)
        active = ActiveRequest(request, proposal, slot, list(request.output))
        self._observer.accepted(active)
        return active

    def advance(self, active: ActiveRequest, delta: Delta, now: float) -> Delta:
        """Turn an engine's delta into the one for the ingress.

        The slot is released before the last one is sent, so the client's next turn finds it idle.
        """
        if delta.prefill:
            delta = replace(delta, prefill=None, start=self._start(active, delta.prefill))
            self._announce_prefill(active)
        active.output += delta.tokens
        self._observer.advanced(active, delta)
        if delta.finish_reason:
            self.finish(active, now)
        return delta

    def finish(self, active: ActiveRequest, now: float) -> None:
        """Lease the prompt and the answer so far, for the conversation's next turn."""
        if active.has_finished:
            return
        active.has_finished = True
        self._announce_prefill(active)
        state, request, number = self._state, active.request, active.slot.number
        chain = list(request.hashes)
        tokens = array("I", request.prompt)
        tokens.extend(active.output[:-1])  # The last token has no KV.
        state.hasher.extend(chain, tokens, request.salt)
        with state.lock:
            if number is not None:
                turns = state.slots.slots[number].turns
                lease = choose_lease(turns, request.ending(active.output), active.proposal.leases)
                lease = state.lease_shares.lengthen(lease)
                state.slots.release(number, chain, len(request.hashes), lease, now)
            if active.output and not request.follows:
                state.mark(request, chain, request.id, now)
            state.touch(chain, len(request.hashes), now)
        self._observer.finished(chain)

    def _start(self, active: ActiveRequest, prefill: PrefillReport) -> Start:
        request, slot, missed = active.request, active.slot, {}
        if not request.output:  # After a failover, the first replica has counted the prompt.
            missed = attribute(
                len(request.prompt),
                prefill.cached_tokens,
                prefill.lookup,
                active.proposal.prediction,
                self._state.layout,
                request.rewritten.num_tokens if request.rewritten else 0,
            )
        where = self._replica_id, slot.number, slot.reason
        return Start(prefill.found, *where, missed, prefill.prompt_logprobs)

    def _announce_prefill(self, active: ActiveRequest) -> None:
        """Say that the prompt's blocks are all reported, so that routers drop their prediction."""
        if not active.is_announced:
            active.is_announced = True
            with self._state.lock:
                self._state.log.emit(Prefilled(active.request.id))

    def _offload_displaced(self, before: Slot, after: Slot, now: float) -> None:
        """Move the rest of a lease to the tiers, if the slot keeps too little of what it held."""
        state, kept = self._state, count_shared(before.chain, after.chain)
        if before.lease_end > now and kept < state.options.cache_ram_similarity * len(before.chain):
            state.touch(before.chain, before.num_prompt_blocks, before.lease_end)
            self._spill(before.chain, before.lease_end)
