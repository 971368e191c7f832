"""Picks a replica and a slot from its own index, without calling anyone."""

from dataclasses import dataclass

from cache.chunks import ChunkPlanner, Peer
from router.history import Ancestry, History
from router.index import Match, ReplicaIndex
from router.messages import Proposal
from router.misses import Belief, Evictions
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
    candidates: list[Candidate]
    chosen: Candidate
    slot: SlotChoice
    peer: Peer | None
    belief: Belief
    predicted_tokens: int  # that need no computing

    @property
    def proposal(self) -> Proposal:
        return Proposal(self.slot.number, self.ancestry.num_common, self.peer, self.belief)


class Router:
    def __init__(self, planner: ChunkPlanner, slot_prompt_similarity: float) -> None:
        self.replicas: dict[str, ReplicaIndex] = {}
        self._planner = planner
        self._history = History()
        self._evictions = Evictions()
        self._chooser = SlotChooser(planner.block_size, slot_prompt_similarity)

    def new_index(self, replica_id: str) -> ReplicaIndex:
        """Return an empty index, to be put in `replicas` once it has had its snapshot."""
        return ReplicaIndex(replica_id, self._evictions)

    def remove(self, replica_id: str) -> None:
        if replica := self.replicas.pop(replica_id, None):
            self._evictions.add(replica.device | replica.ram)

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
        elsewhere = max((c.match.held for c in candidates if c is not chosen), default=0)
        ever = self._evictions.reach(prompt.hashes, max(chosen.match.held, elsewhere), width)
        belief = Belief(chosen.match.held, elsewhere, ever)
        size = self._planner.block_size
        num_found = peer.num_blocks if peer else chosen.match.with_disk
        predicted = min(num_found, (prompt.num_tokens - 1) // size) * size
        return Decision(prompt, ancestry, candidates, chosen, slot, peer, belief, predicted)

    def commit(self, decision: Decision) -> None:
        """Count the request as placed, so that a burst of its siblings finds it."""
        prompt, replica, match = decision.prompt, decision.chosen.replica, decision.chosen.match
        if not prompt.follows:
            self._history.record(prompt.hashes, decision.ancestry)
        num_uncached = prompt.num_tokens - decision.predicted_tokens
        replica.promise(prompt.request_id, prompt.hashes[match.confirmed :], num_uncached)

    def forget_history(self) -> None:
        self._history = History()
        self._evictions.clear()
