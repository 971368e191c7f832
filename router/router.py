"""Picks a replica and a slot from its own index, without calling anyone."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from zlib import crc32

from cache.chunks import Peer
from cache.slots import DUE_SECONDS, TOOL_CALL, Lease
from router.evictions import Evictions
from router.history import Ancestry, History, Trail
from router.index import Match, ReplicaIndex
from router.leasing import Access, LeaseLearner, kind_of
from router.messages import Arrived, Ended, Forgotten, News, Placed, Proposal
from router.misses import Prediction
from router.policy import Policy, Prompt, Situation
from router.slot_choice import SlotChoice, SlotChooser
from router.traffic import RecentTraffic

_CROWD = 16  # A prefix that so many conversations share is taken for a system prompt.
_AGENT_LEASE = 3  # times as long as a conversation is due
_BUSY = 0.7  # the share of the replicas' time from which prefill makes queues grow
_MAX_HEARD = 65_536  # other routers' running requests. One that dies never ends its own.


@dataclass(slots=True)
class Candidate:
    replica: ReplicaIndex
    match: Match
    cost: float


@dataclass(frozen=True, slots=True)
class Decision:
    prompt: Prompt
    trail: Trail
    ancestry: Ancestry
    candidates: list[Candidate]
    chosen: Candidate
    slot: SlotChoice
    peer: Peer | None
    prediction: Prediction
    predicted_tokens: int  # that need no computing
    access: Access
    leases: tuple[Lease, ...]

    @property
    def proposal(self) -> Proposal:
        place = self.slot.number, self.ancestry.num_common, self.peer
        return Proposal(*place, self.prediction, self.leases, self.prompt.yield_s)


class Router:
    def __init__(
        self,
        block_size: int,
        slot_prompt_similarity: float,
        policy: Policy,
        *,
        pulls: bool = True,
        learns: bool = True,
        tell: Callable[[News], None] | None = None,  # for other routers to `hear`
        horizon: float = 1,  # scales the number of blocks that it remembers
    ) -> None:
        self.replicas: dict[str, ReplicaIndex] = {}
        self._block_size, self._policy = block_size, policy
        self._pulls, self._learns = pulls, learns
        self._learner = LeaseLearner()
        self.tell = tell or (lambda news: None)
        self._heard: OrderedDict[str, Access] = OrderedDict()
        self._horizon = horizon
        self._history, self._evictions = History(horizon), Evictions(horizon)
        self.traffic = RecentTraffic()
        self._chooser = SlotChooser(block_size, slot_prompt_similarity)

    def new_index(self, replica_id: str) -> ReplicaIndex:
        """Return an empty index, to be put in `replicas` once it has had its snapshot."""
        return ReplicaIndex(replica_id, self._evictions)

    def remove(self, replica_id: str) -> None:
        if replica := self.replicas.pop(replica_id, None):
            self._evictions.add([*replica.device, *replica.ram])

    @property
    def could_collapse(self) -> bool:
        """Say whether agents need their cache to keep up. If not, a miss is cheaper than a wait."""
        return self.traffic.has_agents and self.traffic.cold_load > _BUSY * len(self.replicas)

    def decide(self, prompt: Prompt, now: float, earlier: Decision | None = None) -> Decision:
        """Choose among the replicas, of which one must not be avoided. Changes nothing.

        `earlier` is the decision on which this same request was recorded.
        """
        size = self._block_size
        trail = earlier.trail if earlier else Trail.of(prompt.hashes)
        ancestry = earlier.ancestry if earlier else self._history.look_up(trail)
        hashes, length = prompt.hashes, prompt.num_tokens
        everywhere = [(r, r.match(hashes, length)) for r in self.replicas.values()]
        # A replica that is full can still send.
        pullable = {r.id: r.count_pullable(hashes, length, m) for r, m in everywhere if self._pulls}
        num_pullable, matches = max(pullable.values(), default=0), everywhere
        if prompt.avoid or prompt.follows:
            matches = [pair for pair in matches if pair[0].id not in prompt.avoid]
            matches = [pair for pair in matches if pair[0].id == prompt.follows] or matches
        situation = Situation(prompt, ancestry, matches, num_pullable, size, self.traffic)
        costs = self._policy.costs(situation)
        candidates = [Candidate(*pair, cost) for pair, cost in zip(matches, costs, strict=True)]
        # Among equals, take the longest match, and then fill the emptiest cache.
        chosen = min(candidates, key=lambda c: (c.cost, -c.match.expected, len(c.replica.device)))

        rates, match, peer = chosen.replica.rates, chosen.match, None
        if chosen.replica.would_pull(match, num_pullable):
            holders = sorted(name for name, count in pullable.items() if count == num_pullable)
            # By the request's id, so that all who hold a popular prefix share its pulls.
            peer = Peer(holders[crc32(prompt.request_id.encode()) % len(holders)], num_pullable)
        num_found = peer.num_blocks if peer else match.count_usable(rates)
        slots, replica_now = chosen.replica.slots, now + chosen.replica.clock_offset
        elsewhere = max((m.held for r, m in everywhere if r is not chosen.replica), default=0)
        ever = self._reach_ever(prompt, chosen, everywhere)
        access = earlier.access if earlier else _resumed(prompt, ancestry)
        access = access or _new_access(length, ancestry, size, now)
        return Decision(
            prompt,
            trail,
            ancestry,
            candidates,
            chosen,
            self._chooser.choose(slots, prompt.hashes, ancestry.num_common, replica_now),
            peer,
            Prediction(chosen.match.held, elsewhere, ever),
            min(num_found, chosen.replica.planner.layout.last_point(length)) * size,
            access,
            self._leases(access),
        )

    def record(self, decision: Decision, now: float) -> None:
        """Enter a request in the history, as it arrives."""
        prompt = decision.prompt
        if decision.access.is_interrupted:
            decision.access.is_interrupted = False  # Its first attempt is in the history.
        elif not prompt.follows:
            seconds, rates = None, decision.chosen.replica.rates
            if rates.prefill:
                price, length = rates.steps.prefill_seconds, prompt.num_tokens
                seconds = price(decision.predicted_tokens, length), price(0, length)
            # Now and then it tells the whole prompt, for a router that has missed its start.
            num_known = decision.ancestry.num_seen * (decision.access.turns.bit_count() > 1)
            trail = decision.trail.beyond(num_known)
            news = Arrived(prompt.request_id, trail, prompt.num_tokens, seconds)
            self._note_arrival(news, decision.access, now)
            self.tell(news)

    def hear(self, news: News, now: float) -> None:
        """Learn from a request at another router as from one's own."""
        match news:
            case Arrived():
                ancestry = self._history.look_up(news.trail)
                access = _new_access(news.num_tokens, ancestry, self._block_size, now)
                self._note_arrival(news, access, now)
                self._heard[news.request_id] = access
                if len(self._heard) > _MAX_HEARD:
                    self._heard.popitem(last=False)
            case Placed() if replica := self.replicas.get(news.replica_id):
                replica.hear(news, now)
            case Ended() if running := self._heard.pop(news.request_id, None):
                self._note_end(news, running, self._leases(running), now)
            case Forgotten():
                self._history = History(self._horizon)
                self._evictions.clear()

    def commit(self, decision: Decision) -> None:
        """Count the request as placed, so that others with its prefix find it at once."""
        prompt, replica, match = decision.prompt, decision.chosen.replica, decision.chosen.match
        num_uncached = prompt.num_tokens - decision.predicted_tokens
        sizes = prompt.num_tokens, match, num_uncached
        replica.promise(prompt.request_id, prompt.hashes, *sizes, yields=bool(prompt.yield_s))
        if prompt.adapter:
            replica.coming_adapters[prompt.request_id] = prompt.adapter
        self._policy.placed(prompt, replica.id, num_uncached)
        work = range(decision.predicted_tokens, prompt.num_tokens)
        self.tell(Placed(prompt.request_id, replica.id, work, bool(prompt.yield_s)))

    def prefilled(self, decision: Decision) -> None:
        self._policy.prefilled(decision.prompt, decision.chosen.replica.id)

    def interrupted(self, decision: Decision) -> None:
        """End an attempt that was refused or failed. If the prompt comes again, it is one turn."""
        self._policy.ended(decision.prompt, decision.chosen.replica.id)
        decision.access.is_interrupted = True

    def ended(self, decision: Decision, num_output: int, ending: int, now: float) -> None:
        self._policy.ended(decision.prompt, decision.chosen.replica.id)
        news = Ended(decision.prompt.request_id, num_output, ending)
        is_first = not decision.prompt.follows
        self._note_end(news, decision.access, decision.leases, now, is_first)
        if is_first:
            self.tell(news)

    def forget_history(self) -> None:
        self.hear(Forgotten(), 0)
        self.tell(Forgotten())

    def _note_arrival(self, news: Arrived, access: Access, now: float) -> None:
        self._fit_horizons()
        self._history.record(news.trail, access, now)
        if news.prefill_s:
            self.traffic.arrived(*news.prefill_s, now)

    def _note_end(
        self,
        news: Ended,
        access: Access,
        leases: tuple[Lease, ...],
        now: float,
        is_first: bool = True,  # of its prompt's choices
    ) -> None:
        ending = news.ending
        is_due = bool(leases[ending].due_s) if leases else ending == TOOL_CALL or access.came_soon
        self.traffic.ended(access.num_blocks, news.num_output, is_due)
        if self._learns and is_first:
            replicas = self.replicas.values()
            capacity = sum(max(0, r.capacity - r.load.used_blocks - r.num_marked) for r in replicas)
            self._learner.observe(access, ending, capacity, now)

    def _leases(self, access: Access) -> tuple[Lease, ...]:
        learned = self._learner.leases(access.kind)
        if not self.traffic.has_agents:
            return learned
        # A long lease would let a finished conversation outlast one that is about to return.
        return tuple(Lease(_AGENT_LEASE * due_s, due_s) for _, due_s in learned)

    def _reach_ever(
        self, prompt: Prompt, chosen: Candidate, everywhere: list[tuple[ReplicaIndex, Match]]
    ) -> int:
        """Return how far the prompt could resume if nothing had been evicted."""
        planner, evicted, hashes = chosen.replica.planner, self._evictions, prompt.hashes
        layout, held = planner.layout, max(match.held for _, match in everywhere)
        if not layout.stateful:
            return evicted.reach(hashes, held, planner.width)
        shared = max(match.shared for _, match in everywhere)
        stop = min(
            evicted.reach(hashes, shared, planner.width), layout.last_point(prompt.num_tokens)
        )
        device = chosen.replica.device
        point = layout.resume_point(hashes, stop, lambda key: key in device or key in evicted)
        return planner.last_checkpoint(hashes, max(held, point), stop, evicted.__contains__)

    def _fit_horizons(self) -> None:
        """A larger fleet keeps a prompt for longer, so the router has to remember it for longer."""
        capacity = sum(replica.capacity for replica in self.replicas.values())
        self._history.fit(capacity)
        self._evictions.fit(capacity)


def _resumed(prompt: Prompt, ancestry: Ancestry) -> Access | None:
    """Return the record of this same prompt, if its last attempt was refused or failed."""
    last = ancestry.last_access
    is_same_prompt = last and ancestry.num_seen == len(prompt.hashes) == last.num_blocks
    return last if last and is_same_prompt and last.is_interrupted and not prompt.follows else None


def _new_access(num_tokens: int, ancestry: Ancestry, block_size: int, now: float) -> Access:
    turns, pause, last, num_blocks = 1, -1.0, ancestry.last_access, num_tokens // block_size
    # A request is a return only if it reuses most of an earlier prompt, beyond a system prompt.
    if last and 2 * ancestry.num_seen > last.num_blocks and _is_own(ancestry):
        turns, pause = last.turns + 1, now - (now if last.ended is None else last.ended)
    kind = kind_of(turns, num_tokens - ancestry.num_seen * block_size, pause)
    return Access(turns, kind, num_blocks, num_blocks, 0 <= pause < DUE_SECONDS)


def _is_own(ancestry: Ancestry) -> bool:
    return ancestry.num_seen > ancestry.num_common or ancestry.forks[-1].num_branches < _CROWD
