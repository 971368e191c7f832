"""One replica's slots and their leases."""

from collections.abc import Sequence
from dataclasses import replace
from math import log2

from cache.events import Event, EventLog, Slot
from cache.eviction import Leases
from cache.hashing import BlockHash, count_shared


def lease_seconds(turns: int) -> float:
    """First use earns a short lease, and each return a longer one."""
    return 30 + 200 * log2(min(turns, 16))


def taken(slot: Slot, prompt: Sequence[BlockHash], continues: bool, now: float) -> Slot:
    """Return the state of a slot once a request with this prompt holds it."""
    turns = slot.turns + (not slot.num_requests) if continues else 1  # A sibling is no return.
    slot = replace(slot, turns=turns, num_requests=slot.num_requests + 1, last_used=now)
    lease_end = now + lease_seconds(turns)
    if continues and len(prompt) < slot.num_prompt_blocks:  # A contained prompt shortens nothing.
        return replace(slot, lease_end=lease_end)
    return replace(slot, chain=prompt, num_prompt_blocks=len(prompt), lease_end=lease_end)


class SlotTable:
    def __init__(self, num_slots: int, log: EventLog, leases: Leases) -> None:
        self.slots = [Slot(number) for number in range(num_slots)]
        self._log = log
        self._leases = leases
        log.sources.append(self._snapshot)

    def take(self, number: int, prompt: Sequence[BlockHash], continues: bool, now: float) -> None:
        self._set(taken(self.slots[number], prompt, continues, now))

    def release(
        self, number: int, chain: Sequence[BlockHash], num_prompt_blocks: int, now: float
    ) -> None:
        """End a request, whose `chain` is its prompt and its answer, and restart the lease."""
        slot = self.slots[number]
        shared = count_shared(chain, slot.chain)
        answers_last_prompt = shared >= num_prompt_blocks == slot.num_prompt_blocks
        self._set(
            replace(
                slot,
                chain=chain if answers_last_prompt else slot.chain,
                num_requests=slot.num_requests - 1,
                last_used=now,
                lease_end=now + lease_seconds(slot.turns),
            )
        )

    def clear(self) -> None:
        for slot in self.slots:
            if slot.turns:
                turns = min(slot.num_requests, 1)
                self._set(Slot(slot.number, turns=turns, num_requests=slot.num_requests))

    def _set(self, slot: Slot) -> None:
        old_chain = self.slots[slot.number].chain
        kept = count_shared(old_chain, slot.chain)
        self._leases.hold(slot.chain[kept:])
        self._leases.extend(slot.chain, slot.lease_end)
        self._leases.drop(old_chain[kept:])
        self.slots[slot.number] = slot
        self._log.emit(slot)

    def _snapshot(self) -> list[Event]:
        return list(self.slots)
