"""Decides which team's request the engine gets next, whichever engine that is.

Each team has a virtual time: the seconds of computing that it has had, divided by its weight. The
team with the least goes next. The engine gets only as much as keeps it busy, so that the choice is
made late, and the rest waits here.
"""

from bisect import insort
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from math import inf
from operator import attrgetter

from cache.profile import Profile
from cache.shares import Footprint, Team, share_of
from deployments.engines.scheduling.order import virtual_arrival
from deployments.engines.state import ReplicaState
from deployments.protocol import Delta, Request

_CREDIT_SECONDS = 5  # the most of its unused share that a team can save up
_ACTIVE_SECONDS = 60  # after a team's last request, for which the others leave it room
_HEADROOM = 1 / 8  # of the batch and of the device, which that room is
_PENDING_STEPS = 2  # the prompts that the engine has at most, in steps
_REVIEW_SECONDS = 0.05  # Answers change the teams' order as they go on.
_ANSWERS = 8  # over about which their mean length is taken


@dataclass(eq=False, slots=True)
class Place:
    request: Request  # as the engine is to get it
    rank: float  # among its team's
    work: range  # the positions that it is expected to compute. Empty once it has.
    prepaid_s: float = 0  # what its team has paid at its start, and it has not used yet
    num_generated: int = 0
    is_running: bool = False


@dataclass(slots=True)
class _Account:
    team: Team
    virtual_s: float = 0
    last_active: float = -inf
    paced_until: float = -inf  # when the time that it has taken beside others will be its share
    answer_tokens: float = 0  # a running mean
    waiting: list[Place] = field(default_factory=list)  # in order of rank
    running: set[Place] = field(default_factory=set)
    blocks: Footprint = field(default_factory=Footprint)  # of the running ones' prompts

    def expect_answer(self, place: Place) -> float:
        """Return the tokens that a request is likely to generate."""
        return min(self.answer_tokens, place.request.max_tokens)

    def is_active(self, now: float) -> bool:
        return bool(self.running or self.waiting) or now < self.last_active + _ACTIVE_SECONDS


class FairQueue:
    """Call `release` after a request has come, had its first token or left, and at `next_turn`."""

    def __init__(
        self,
        state: ReplicaState,
        max_running: int,
        max_batch_tokens: int,
        count: Callable[[Team, float], None] = lambda team, seconds: None,
        loaded_adapters: Callable[[], Container[str]] = frozenset,
    ) -> None:
        """`count` is told of all computing time, once it has been spent."""
        self._state, self._count, self._loaded_adapters = state, count, loaded_adapters
        self._max_running, self._step_tokens = max_running, max_batch_tokens
        self._accounts: dict[Team, _Account] = {}
        self._virtual_s = 0.0  # the latest at which any team was served
        self._num_running = self._num_pending = 0  # requests, and the tokens of their `work`
        self._profile = Profile()
        self.next_turn = inf

    def waiting(self) -> dict[Team, list[Place]]:
        return {team: each.waiting for team, each in self._accounts.items() if each.waiting}

    def add(self, request: Request, num_cached: int, now: float) -> Place:
        """`num_cached` is the router's guess, in tokens."""
        with self._state.lock:
            self._profile = self._state.rates.read(now).steps
        account = self._accounts.setdefault(team := request.team, _Account(team))
        self._catch_up()
        if not account.is_active(now):  # Whatever it once had is forgotten.
            account.virtual_s = self._virtual_s - _CREDIT_SECONDS / team.weight
        account.team, account.last_active = team, now  # Its weight may have changed.
        work = range(min(num_cached, len(request.prompt) - 1), len(request.prompt))
        seconds = self._profile.prefill_seconds(work.start, work.stop)
        place = Place(request, virtual_arrival(request, now, seconds), work)
        insort(account.waiting, place, key=attrgetter("rank"))
        return place

    def release(self, now: float) -> list[Place]:
        """Return the requests that go to the engine now."""
        active = [each for each in self._accounts.values() if each.is_active(now)]
        released = []
        while account := self._next_account(active, now):
            released.append(self._start(account, [a for a in active if a is not account], now))
        is_contested = len(active) > 1 and any(each.waiting for each in active)
        self.next_turn = now + _REVIEW_SECONDS if is_contested else inf
        return released

    def advance(self, place: Place, delta: Delta) -> None:
        """Charge for what the engine has reported, beyond what has been paid."""
        account, length = self._accounts[place.request.team], len(place.request.prompt)
        computed = range(delta.prefill.cached_tokens if delta.prefill else length, length)
        num_tokens = len(computed) + len(delta.tokens)
        # All of a step's tokens share its pass over the weights.
        num_in_step = min(self._num_running + self._num_pending, self._step_tokens)
        seconds = self._profile.base_s * num_tokens / num_in_step
        seconds += self._added_seconds(computed, len(delta.tokens), place.num_generated)
        self._count(account.team, seconds)
        account.virtual_s += max(0, seconds - place.prepaid_s) / account.team.weight
        place.prepaid_s = max(0, place.prepaid_s - seconds)
        place.num_generated += len(delta.tokens)
        self._num_pending -= len(place.work)
        place.work = range(0)

    def remove(self, place: Place, now: float) -> None:
        account = self._accounts[place.request.team]
        account.last_active = now
        self._catch_up()
        if not place.is_running:
            account.waiting.remove(place)
            return
        account.running.remove(place)
        account.blocks.remove(place.request.hashes)
        self._num_running -= 1
        self._num_pending -= len(place.work)
        if place.num_generated:  # One that ends in its prefill pays, or aborting would be free.
            account.virtual_s -= place.prepaid_s / account.team.weight
            account.answer_tokens += (place.num_generated - account.answer_tokens) / _ANSWERS

    def _catch_up(self) -> None:
        """Time that nobody else wanted is no debt."""
        busy = (each.virtual_s for each in self._accounts.values() if each.running or each.waiting)
        self._virtual_s = max(self._virtual_s, min(busy, default=0))

    def _next_account(self, active: list[_Account], now: float) -> _Account | None:
        """Return the least served of those that can start a request, unless it takes others' time.

        An answer gets only one token in each step. So while a team that has had less is being
        answered, the others must leave it steps without prompts.
        """
        for each in active:
            earliest = self._virtual_s - _CREDIT_SECONDS / each.team.weight
            each.virtual_s = max(each.virtual_s, earliest)
        is_ahead = False
        for account in sorted(active, key=attrgetter("virtual_s")):
            may_start = account.waiting and not (is_ahead and now < account.paced_until)
            if may_start and self._has_room(account, [a for a in active if a is not account]):
                return account
            is_answered = any(place.num_generated for place in account.running)
            if may_start and is_answered:
                break  # It is busy and wants more, so it will catch up if the others wait.
            is_ahead |= is_answered
        return None

    def _has_room(self, account: _Account, others: list[_Account]) -> bool:
        place = account.waiting[0]
        if self._num_running >= self._max_running:
            return False
        ahead = [each for each in account.running if each.rank <= place.rank]
        ahead += (each for o in others if o.virtual_s <= account.virtual_s for each in o.running)
        if self._count_pending(ahead) >= _PENDING_STEPS * self._step_tokens:
            return False
        if not (others and account.running):
            return True
        seats = {each.team: len(each.running) for each in others}
        leased = self._state.lease_shares.num_blocks
        blocks = {each.team: max(len(each.blocks), leased.get(each.team, 0)) for each in others}
        num_blocks = len(account.blocks) + account.blocks.count_new(place.request.hashes)
        growth = (len(account.running) + 1) * account.expect_answer(place)
        num_blocks += int(growth / self._state.hasher.block_size)  # that its answers will fill
        has_seat = len(account.running) + 1 <= _limit(account.team, seats, self._max_running)
        return has_seat and num_blocks <= _limit(account.team, blocks, self._state.num_blocks)

    def _count_pending(self, places: list[Place]) -> int:
        """Leave out prompts that wait for their adapter, since the engine passes them over."""
        prompts = [(len(place.work), place.request.adapter) for place in places if place.work]
        loaded = self._loaded_adapters() if any(adapter for _, adapter in prompts) else ()
        return sum(count for count, adapter in prompts if not adapter or adapter.digest in loaded)

    def _start(self, account: _Account, others: list[_Account], now: float) -> Place:
        """It pays for a typical answer too, or a team could fill the batch before it had paid."""
        place = account.waiting.pop(0)
        place.is_running = True
        place.prepaid_s = self._added_seconds(place.work, account.expect_answer(place))
        busy = [each for each in others if each.running]
        if others:  # A client's priority has ordered its team's requests, and must do no more.
            is_urgent = self._is_urgent(account, busy)
            place.request = replace(place.request, priority=0, is_urgent=is_urgent)
        if busy:
            num_steps = 2 * len(place.work) / self._step_tokens  # They are short where teams meet.
            seconds = place.prepaid_s + num_steps * self._profile.base_s
            since = min(max(account.paced_until, now - _CREDIT_SECONDS), now + _CREDIT_SECONDS)
            account.paced_until = since + seconds / share_of(account.team, (b.team for b in busy))
        self._virtual_s = max(self._virtual_s, account.virtual_s)
        account.virtual_s += place.prepaid_s / account.team.weight
        account.running.add(place)
        account.blocks.add(place.request.hashes)
        self._num_running += 1
        self._num_pending += len(place.work)
        return place

    def _is_urgent(self, account: _Account, busy: list[_Account]) -> bool:
        """Engines waste time to make way for such a prompt, so only a quiet team's may be."""
        seats = self._max_running * share_of(account.team, (each.team for each in busy))
        is_quiet = not account.waiting and len(account.running) < seats / 2
        return is_quiet and any(each.virtual_s > account.virtual_s for each in busy)

    def _added_seconds(self, computed: range, num_new: float, num_earlier: int = 0) -> float:
        """Return what the end of a prompt, and more tokens of its answer, add to their steps."""
        profile, context = self._profile, computed.stop + num_earlier + num_new / 2
        each = profile.token_s + profile.read_s * context
        return profile.prefill_seconds(computed.start, computed.stop) + each * num_new


def _limit(team: Team, others: dict[Team, int], total: int) -> float:
    """Return what a team may take: its share, or all but what others use of theirs, and a bit."""
    teams = [team, *others]
    used = sum(min(taken, total * share_of(other, teams)) for other, taken in others.items())
    return max(total * share_of(team, teams), total - min(total / 2, used + total * _HEADROOM))
