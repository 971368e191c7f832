"""The choice of slot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cache.hashing import BlockHash
from cache.slots import Slot

Reason = Literal["continued", "similar", "free", "lru", "none"]

# Chat templates rewrite the end of a prompt once the next turn is added.
FORGIVEN_TOKENS = 16


@dataclass(frozen=True, slots=True)
class SlotChoice:
    number: int | None
    reason: Reason


@dataclass(frozen=True)
class SlotChooser:
    block_size: int
    threshold: float

    def choose(
        self,
        slots: Sequence[Slot],
        prompt: Sequence[BlockHash],
        num_common: int,
        now: float,
        proposed: int | None = None,
    ) -> SlotChoice:
        """Pick a slot for a prompt whose first `num_common` blocks other conversations share.

        `proposed` is the router's pick, which a replica prefers among free slots.
        """
        related = self._related(slots, prompt, num_common)
        for shared, slot in related:
            if self._continues(slot, len(prompt), shared, num_common):
                return SlotChoice(slot.number, "continued")
        for shared, slot in related:
            similarity = (shared - num_common) / (len(prompt) - num_common)
            if not slot.num_requests and similarity >= self.threshold:
                return SlotChoice(slot.number, "similar")
        if proposed is not None and slots[proposed].is_free(now):
            return SlotChoice(proposed, "free")
        idle = [slot for slot in slots if not slot.num_requests]
        if not idle:
            return SlotChoice(None, "none")
        oldest = min(idle, key=lambda slot: slot.lease_end)
        if oldest.is_free(now):
            return SlotChoice(oldest.number, "free")
        return SlotChoice(min(idle, key=lambda s: (s.turns > 1, s.last_used)).number, "lru")

    def _related(
        self, slots: Sequence[Slot], prompt: Sequence[BlockHash], num_common: int
    ) -> list[tuple[int, Slot]]:
        """Return the slots that share more than the common prefix, the closest first."""
        if len(prompt) <= num_common:
            return []
        related = [(n, slot) for slot in slots if (n := slot.count_shared(prompt, num_common))]
        return sorted(related, key=lambda pair: (pair[0], pair[1].last_used), reverse=True)

    def _continues(self, slot: Slot, num_blocks: int, shared: int, num_common: int) -> bool:
        rewritten = min(num_blocks, slot.num_prompt_blocks) - shared
        forgiven = -(-FORGIVEN_TOKENS // self.block_size)
        return rewritten <= forgiven and rewritten < shared - num_common
