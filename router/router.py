"""Picks a replica and a slot from its own index, without calling anyone."""

from dataclasses import dataclass

from cache.chunks import ChunkPlanner, Peer
from router.history import Ancestry, History
from router.index import Match, ReplicaIndex
from router.messages import Proposal
from router.policy import Pricing, Prompt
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
    peer: Peer | None

    @property
    def proposal(self) -> Proposal:
        return Proposal(self.slot.number, self.ancestry.num_common, self.peer)


class Router:
    def __init__(self, planner: ChunkPlanner, slot_prompt_similarity: float) -> None:
        self.replicas: dict[str, ReplicaIndex] = {}
        self._planner = planner
        self._history = History()
        self._chooser = SlotChooser(planner.block_size, slot_prompt_similarity)

    def decide(self, prompt: Prompt, now: float) -> Decision:
        """Choose among the replicas, of which there must be one. Changes nothing."""
        ancestry = self._history.look_up(prompt.hashes)
        keys, width = self._planner.keys(prompt.hashes), self._planner.width
        followed = self.replicas.get(prompt.follows or "")
        replicas = [followed] if followed else list(self.replicas.values())
        matches = [(replica, replica.match(prompt.hashes, keys, width)) for replica in replicas]
        num_pullable, holder = max((r.count_pullable(m, keys, width), r.id) for r, m in matches)
        pricing = Pricing(prompt, ancestry, replicas, num_pullable, self._planner)
        candidates = [Candidate(r, match, pricing.cost(r, match, now)) for r, match in matches]
        # Among equals, take the longest match, and then fill the emptiest cache.
        chosen = min(candidates, key=lambda c: (c.cost, -c.match.expected, len(c.replica.device)))
        peer = Peer(holder, num_pullable) if num_pullable > chosen.match.with_disk else None
        slots, replica_now = chosen.replica.slots, now + chosen.replica.clock_offset
        slot = self._chooser.choose(slots, prompt.hashes, ancestry.num_common, replica_now)
        return Decision(prompt, ancestry, chosen, slot, peer)

    def commit(self, decision: Decision) -> None:
        """Count the request as placed, so that a burst of its siblings finds it."""
        prompt, replica, match = decision.prompt, decision.chosen.replica, decision.chosen.match
        if not prompt.follows:
            self._history.record(prompt.hashes, decision.ancestry)
        num_found = decision.peer.num_blocks if decision.peer else match.with_disk
        num_uncached = prompt.num_tokens - num_found * self._planner.block_size
        replica.promise(prompt.request_id, prompt.hashes[match.confirmed :], num_uncached)

    def forget_history(self) -> None:
        self._history = History()
