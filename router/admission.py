"""Holds cold requests back while they would displace conversations that are about to return.

Past some number of conversations, each miss evicts one that is due, which then misses too. No
choice of replica ends that, but letting fewer take turns does.

Routers tell each other what they hold, so all see one queue, and each lets its own requests go when
their turn has come.
"""

import math
from bisect import insort
from dataclasses import dataclass, replace
from operator import attrgetter

from cache.shares import is_below_share
from router.index import ReplicaIndex
from router.messages import Held, News, Placed, Withdrawn
from router.policy import AGING, Prompt
from router.router import Decision, Router

# A request with more of its own blocks cached goes at once: waiting would lose it those too.
_WARM_SHARE = 0.2
_HARMLESS_SHARE = 0.02  # of a replica's cache. So short a prompt displaces too little to wait for.
# On its replica, an overdue request lets others pass for _YIELD * (max_hold_s + its own work).
_YIELD = 3
_PROBE_SECONDS = 1  # between looks at whether another request has brought a held one's prefix
_TURN_SECONDS = 2  # A router that has let an opening wait for so long is taken to be gone.
_rank = attrgetter("rank")


@dataclass(eq=False, slots=True)
class _Held:
    first: Decision  # as of its arrival
    deadline: float
    rank: tuple[int, float]  # the lowest goes first
    num_needed: int  # blocks
    work_s: float
    warm_at: int  # the block that would make it warm


@dataclass(eq=False, slots=True)
class _HeldElsewhere:
    request_id: str
    deadline: float
    rank: tuple[int, float]
    num_needed: int
    turn_began: float = math.inf


class Admission:
    """Offer it each request, and review it after news from a replica and at the `deadline`.

    Both calls return the requests that go now, which the router already counts as placed.
    """

    def __init__(self, router: Router, max_hold_s: float) -> None:
        self._router, self._max_hold_s = router, max_hold_s
        self.held: list[_Held] = []  # in order of rank
        self.held_elsewhere: dict[str, _HeldElsewhere] = {}
        self._next_probe = 0.0

    @property
    def deadline(self) -> float:
        return min((held.deadline for held in self.held), default=math.inf)

    def offer(self, prompt: Prompt, now: float) -> list[Decision]:
        decision = self._router.decide(prompt, now)
        self._router.record(decision, now)
        held = self._hold(decision, now)
        is_first = not (self.held or self._others(now))
        if not held or (is_first and held.num_needed <= decision.chosen.replica.room):
            self._router.commit(decision)
            return [decision]
        insort(self.held, held, key=_rank)
        self._router.tell(Held(prompt.request_id, prompt.priority, held.work_s, held.num_needed))
        return self.review(now)

    def hear(self, news: News, now: float) -> None:
        """Take another router's news. Review it afterwards."""
        self._router.hear(news, now)
        if isinstance(news, Held):
            rank = news.priority, now + AGING * news.work_s
            held = _HeldElsewhere(news.request_id, now + self._max_hold_s, rank, news.num_needed)
            self.held_elsewhere[news.request_id] = held
        elif isinstance(news, Placed | Withdrawn):
            self.held_elsewhere.pop(news.request_id, None)

    def review(self, now: float) -> list[Decision]:
        if probes := now >= self._next_probe:
            self._next_probe = now + _PROBE_SECONDS
        replicas, released = list(self._router.replicas.values()), []
        if any(map(_is_past_saving, replicas)):
            return self._release_all(now)
        openings, passed_over = None, math.inf  # the most urgent priority that is left waiting
        queue: list[_Held | _HeldElsewhere] = [*self.held, *self._others(now)]
        for held in sorted(queue, key=_rank) if replicas and self.held else ():
            priority, openings = held.rank[0], openings or _Openings(replicas)
            names = openings.take(held.num_needed) if priority <= passed_over else []
            if isinstance(held, _HeldElsewhere):
                held.turn_began = min(held.turn_began, now) if names else math.inf
                # What room it leaves is known only once its router has placed it.
                passed_over = -math.inf if names else min(passed_over, priority)
                continue
            prompt = held.first.prompt
            if (
                not names
                and probes
                and any(r.expects(prompt.hashes[held.warm_at]) for r in replicas)
            ):
                names = list(self._router.replicas)
            if not names and now < held.deadline:
                passed_over = min(passed_over, prompt.priority)
                continue
            released.append(self._release(held, names, now))
            openings = None
        return released

    def withdraw(self, request_id: str) -> None:
        for held in self.held:
            if held.first.prompt.request_id == request_id:
                held.first.access.is_interrupted = True  # If it comes again, it is the same turn.
                self.held.remove(held)
                self._router.tell(Withdrawn(request_id))
                return

    def stop_holding(self, now: float) -> list[Decision]:
        self._max_hold_s = 0
        return self._release_all(now)

    def _others(self, now: float) -> list[_HeldElsewhere]:
        """Return what other routers hold, as far as they are still there."""
        self.held_elsewhere = {
            name: held
            for name, held in self.held_elsewhere.items()
            if now < min(held.deadline, held.turn_began) + _TURN_SECONDS
        }
        return list(self.held_elsewhere.values())

    def _release_all(self, now: float) -> list[Decision]:
        names = list(self._router.replicas)
        return [self._release(held, names, now) for held in list(self.held) if names]

    def _hold(self, decision: Decision, now: float) -> _Held | None:
        """Return a place in the queue for a request that is cold, and may have to wait."""
        prompt, replica = decision.prompt, decision.chosen.replica
        may_wait = self._max_hold_s and prompt.may_wait and prompt.priority >= 0
        if not (may_wait and self._router.could_collapse):
            return None
        shared, num_blocks = decision.ancestry.num_popular, len(prompt.hashes)
        warm_at = min(shared + int(_WARM_SHARE * (num_blocks - shared)), num_blocks - 1)
        num_found = max(c.match.count_usable(c.replica.rates) for c in decision.candidates)
        if num_found > warm_at or _is_harmless(num_blocks - num_found, replica):
            return None
        taken = replica.load.team_blocks
        if taken.keys() - {prompt.team} and is_below_share(
            prompt.team, taken, replica.capacity // 2
        ):
            return None  # Others have filled the cache, and it is their leases that will end.
        work = replica.rates.steps.prefill_seconds(decision.predicted_tokens, prompt.num_tokens)
        rank = prompt.priority, now + AGING * work
        return _Held(decision, now + self._max_hold_s, rank, num_blocks - num_found, work, warm_at)

    def _release(self, held: _Held, names: list[str], now: float) -> Decision:
        """Send it to the best of the named replicas. Without any, it is overdue."""
        replicas, full = self._router.replicas.keys(), held.first.prompt.avoid
        allowed = set(names or replicas)
        avoid = frozenset(replicas - (allowed - full or allowed))
        yield_s = 0 if names else _YIELD * (self._max_hold_s + held.work_s)
        prompt = replace(held.first.prompt, avoid=avoid, yield_s=yield_s)
        decision = self._router.decide(prompt, now, held.first)
        self._router.commit(decision)
        self.held.remove(held)
        return decision


class _Openings:
    """Where a held request could go just now."""

    def __init__(self, replicas: list[ReplicaIndex]) -> None:
        self._rooms = [(r.room, r.id) for r in replicas if not _has_long_prompt(r)]
        self._most_room = max(self._rooms, default=(0, ""))[0]
        # All wait for the replica with the most room, and it must not stand idle meanwhile.
        roomiest = max(replicas, key=lambda replica: (replica.room, -replica.num_requests))
        self._idle = [] if roomiest.num_requests else [roomiest.id]

    def take(self, num_blocks: int) -> list[str]:
        if num_blocks > self._most_room:
            return self._idle
        return [name for room, name in self._rooms if num_blocks <= room]


def _is_past_saving(replica: ReplicaIndex) -> bool:
    """It is idle although twice its cache is due, so holding more cannot keep it warm."""
    return not replica.num_requests and replica.room < -replica.capacity


def _has_long_prompt(replica: ReplicaIndex) -> bool:
    """A second one would only wait there, and could miss an opening elsewhere."""
    return not _is_harmless(replica.queued_tokens // replica.planner.block_size, replica)


def _is_harmless(num_blocks: int, replica: ReplicaIndex) -> bool:
    return num_blocks <= _HARMLESS_SHARE * replica.capacity
