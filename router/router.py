"""Picks a replica and a slot from its own index, without calling anyone."""

from dataclasses import dataclass

from router.history import Ancestry, History
from router.index import Match, ReplicaIndex
from router.messages import Proposal
from router.policy import Prompt, cost
from router.similarity import SlotChoice, SlotChooser


@dataclass(frozen=True, slots=True)
class Candidate:
    replica: ReplicaIndex
    match: Match
    cost: float


@dataclass(frozen=True, slots=True)
class Decision:
    prompt: Prompt
    ancestry: Ancestry
    chosen: Candidate
    slot: SlotChoice

    @property
    def proposal(self) -> Proposal:
        return Proposal(self.slot.number, self.ancestry.num_common)


class Router:
    def __init__(self, block_size: int, slot_prompt_similarity: float) -> None:
        self.replicas: dict[str, ReplicaIndex] = {}
        self._block_size = block_size
        self._history = History()
        self._chooser = SlotChooser(block_size, slot_prompt_similarity)

    def decide(self, prompt: Prompt, now: float) -> Decision:
        """Choose among the replicas, of which there must be one. Changes nothing."""
        ancestry = self._history.look_up(prompt.hashes)
        candidates = []
        for replica in self.replicas.values():
            match = replica.match(prompt.hashes)
            price = cost(prompt, ancestry, replica, match, self._block_size, now)
            candidates.append(Candidate(replica, match, price))
        # Among equals, fill the emptiest cache.
        chosen = min(candidates, key=lambda c: (c.cost, len(c.replica.device)))
        slots, replica_now = chosen.replica.slots, now + chosen.replica.clock_offset
        slot = self._chooser.choose(slots, prompt.hashes, ancestry.num_common, replica_now)
        return Decision(prompt, ancestry, chosen, slot)

    def commit(self, decision: Decision, now: float) -> None:
        """Count the request as placed, so that a burst of its siblings finds it."""
        prompt, replica, match = decision.prompt, decision.chosen.replica, decision.chosen.match
        self._history.record(prompt.hashes, decision.ancestry)
        num_uncached = prompt.num_tokens - match.expected * self._block_size
        replica.promise(prompt.request_id, prompt.hashes[match.confirmed :], num_uncached)
