"""Teams on a toy replica with the real scheduler, whose steps take what a known profile says."""

import asyncio
import random
from collections import Counter, defaultdict
from contextlib import aclosing
from dataclasses import replace
from statistics import median

import pytest

from cache.marks import Mark
from cache.profile import Profile, Work
from cache.rates import Rates
from cache.shares import NO_TEAM, Team
from deployments.engines.scheduling.step import Result
from deployments.protocol import Adapter, OverloadedError
from deployments.replica.fair_queue import FairQueue
from router.messages import Proposal
from tests.engines import HASHER
from tests.toy import ToyReplica, make_request

PROFILE = Profile(base_s=0.01, token_s=0.001)
WITH_ATTENTION = replace(PROFILE, pair_s=1e-6, read_s=1e-5)
QUIET, FLOOD, HEAVY = Team("quiet"), Team("flood"), Team("heavy", 2)
PROMPTS, ANSWERS = (400, 16), (32, 96)  # the tokens of a prompt and of its answer


class Shared(ToyReplica):
    def __init__(self, profile=PROFILE, **options):
        super().__init__(**{"num_blocks": 512, "slots": 128, "max_running": 32} | options)
        self.state.rates.read = lambda now: Rates(0.001, profile=profile)
        self.profile, self.charges = profile, []
        self.queue = FairQueue(self.state, 32, 256, lambda _, seconds: self.charges.append(seconds))
        self.rng = random.Random(0)
        self.places, self.arrivals, self.seconds = {}, {}, Counter()
        self.has_news = False
        self.first_tokens, self.floods, self.clients = defaultdict(list), {}, 72

    def text(self, length):
        return self.rng.choices(range(5, 9999), k=length)

    def offer(self, team, prompt, max_tokens, **fields):
        request = make_request(self.hasher, prompt, max_tokens, team=team, **fields)
        self.queue.add(request, 16 * len(self.pool.match(request.hashes)), self.now)
        self.arrivals[request.id], self.has_news = self.now, True

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            for team, (length, max_tokens, fields) in self.floods.items():
                num_running = sum(place.request.team == team for place in self.places.values())
                num_waiting = len(self.queue.waiting().get(team, ()))
                for _ in range(self.clients - num_running - num_waiting):
                    self.offer(team, self.text(length), max_tokens, **fields)
            if self.has_news or self.now >= self.queue.next_turn:  # when the gate would ask
                self.has_news = False
                for place in self.queue.release(self.now):
                    self.places[place.request.id] = place
                    self.submit(place.request)
            self._step()

    def _step(self):
        step = self.scheduler.plan(self.now)
        self.now += self.profile.step_seconds(step.work)
        for span in step.spans:  # Each pays for its own work, and its part of the weights' pass.
            own = self.profile.step_seconds(Work.of([(span.start, len(span.tokens), span.decodes)]))
            others = 1 - len(span.tokens) / sum(step.work[::2])
            self.seconds[span.request.team] += own - self.profile.base_s * others
        results = [Result([1] * span.samples) for span in step.spans]
        for name, delta in self.scheduler.commit(step, results, self.now).items():
            self.queue.advance(place := self.places[name], delta)
            self.has_news |= bool(delta.prefill or delta.finish_reason)
            if delta.prefill:
                waited = self.now - self.arrivals[name]
                self.first_tokens[place.request.team].append((waited, delta.prefill.cached_tokens))
            self.lifecycle.advance(self.active[name], delta, self.now)
            if delta.finish_reason:
                self.queue.remove(self.places.pop(name), self.now)

    def converse(self):
        """Return the quiet team's median wait for a first token, and its cached tokens."""
        prompts = [[] for _ in range(6)]
        for prompt in prompts * 4:
            prompt += self.text(96)
            self.run(self.rng.uniform(1, 3))
            self.offer(QUIET, list(prompt), 4)
        self.run(2)
        waits, cached = zip(*self.first_tokens[QUIET], strict=True)
        return median(waits), sum(cached)


@pytest.mark.parametrize("work", [PROMPTS, ANSWERS])
def test_a_flood_costs_a_quiet_team_little_time_and_no_hits(work):
    alone, replica = Shared().converse(), Shared()
    replica.floods[FLOOD] = *work, {"priority": -9}
    wait, cached = replica.converse()
    assert wait < 2 * alone[0] and cached == alone[1] > 0
    assert replica.seconds[FLOOD] > 0.9 * replica.now


@pytest.mark.parametrize("works", [(PROMPTS,) * 2, (ANSWERS, PROMPTS), (PROMPTS, ANSWERS)])
@pytest.mark.parametrize("clients", [24, 72], ids=["fewer than the batch", "more"])
@pytest.mark.parametrize(("profile", "wait"), [(PROFILE, 15), (WITH_ATTENTION, 45)])
def test_busy_teams_share_the_time_by_weight_whatever_came_before(works, clients, profile, wait):
    replica = Shared(profile)
    replica.clients = clients
    replica.floods[FLOOD] = *works[1], {}
    replica.run(30)
    replica.floods[HEAVY] = *works[0], {}
    replica.run(wait)  # The newcomer first spends what it has saved up.
    replica.seconds.clear()
    replica.run(60)
    assert replica.seconds[HEAVY] / replica.seconds[FLOOD] == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("work", [PROMPTS, (8, 1000)], ids=["a prompt", "a long answer"])
def test_a_team_is_charged_what_its_steps_took(work):
    replica = Shared(WITH_ATTENTION)
    replica.offer(QUIET, replica.text(work[0]), work[1])
    replica.run(80)
    assert sum(replica.charges) == pytest.approx(replica.seconds[QUIET], rel=0.05)


def test_a_lone_team_has_the_whole_batch_and_leaves_room_once_another_is_about():
    replica = Shared()
    replica.floods[FLOOD] = *ANSWERS, {}
    replica.run(3)
    assert len(replica.places) == 32
    replica.offer(QUIET, [1, 2], 1)
    replica.run(15)
    assert len(replica.places) == 28
    replica.run(60)
    assert len(replica.places) == 32


@pytest.mark.parametrize(("team", "num_running"), [(QUIET, 0), (QUIET, 7), (QUIET, 8), (HEAVY, 8)])
def test_only_a_team_with_under_half_its_share_of_the_batch_is_urgent(team, num_running):
    replica = Shared()
    replica.floods[FLOOD] = *PROMPTS, {}
    replica.run(10)
    for _ in range(num_running):
        replica.offer(team, replica.text(8), 400)
    replica.run(2)
    replica.offer(team, replica.text(8), 1)
    released = [place.request for place in replica.queue.release(replica.now)]
    [request] = [request for request in released if request.team == team]
    assert request.is_urgent == ((team, num_running) != (QUIET, 8))


def test_without_pressure_nobody_waits_however_much_it_has_had():
    replica = Shared()
    for team in [FLOOD] * 10 + [QUIET]:
        replica.offer(team, replica.text(8), 400)
        replica.run(0.3)
    for _ in range(10):
        replica.offer(FLOOD, replica.text(32), 2)
        replica.run(0.3)
    assert sum(waited < 0.1 for waited, _ in replica.first_tokens[FLOOD]) == 20


@pytest.mark.parametrize("pause", [0, 100])
def test_time_that_nobody_else_wanted_is_no_debt(pause):
    replica = Shared()
    replica.offer(QUIET, replica.text(8), 3000)
    replica.run(34 + pause)
    replica.floods[FLOOD] = *PROMPTS, {}
    replica.run(1 if pause else 8)
    replica.offer(QUIET, replica.text(96), 1)
    replica.run(0.7)
    assert len(replica.first_tokens[QUIET]) == 2


def test_prompts_that_wait_for_their_adapter_hold_up_nobody():
    replica = Shared()
    for _ in range(4):
        replica.offer(QUIET, replica.text(600), 1, adapter=Adapter("a", "not loaded", 1))
    replica.offer(QUIET, replica.text(600), 1)
    assert len(replica.queue.release(0)) == 5


def test_a_team_pays_for_the_growth_of_its_own_answers_with_its_own_leases():
    replica = Shared(num_blocks=1024)
    replica.offer(FLOOD, replica.text(16), 1500)
    replica.run(20)
    for _ in range(10):
        replica.offer(QUIET, replica.text(480), 1)
    replica.run(8)
    for _ in range(28):
        replica.offer(FLOOD, replica.text(16), 8)
    replica.run(5)
    assert replica.state.lease_shares.num_blocks[QUIET] == 300


def test_priority_orders_a_teams_own_requests():
    replica = Shared()
    for priority in [0] * 9 + [-1]:
        replica.offer(FLOOD, replica.text(600), 1, priority=priority)
    assert [place.request.priority for place in replica.queue.release(0)] == [-1]


@pytest.mark.parametrize(("slots", "length"), [(128, 160), (12, 16)], ids=["blocks", "slots"])
def test_leases_are_shared_by_weight_and_a_lone_team_may_have_all(slots, length):
    def hold(*teams):
        for team in teams * 40:
            replica.offer(team, replica.text(length), 1)
            replica.run(0.2)
        return Counter(s.team for s in replica.state.slots.slots if not s.is_free(replica.now))

    replica = Shared(slots=slots, num_blocks=300)
    assert hold(FLOOD)[FLOOD] == min(slots, 40)
    held = hold(FLOOD, FLOOD, HEAVY)
    assert held[HEAVY] / held[FLOOD] == pytest.approx(2, rel=0.2)


def test_a_teams_new_conversations_displace_its_finished_ones():
    replica = Shared(num_blocks=400)
    alone = replica.converse()
    replica.first_tokens.clear()
    replica.run(30)
    replica.floods[FLOOD] = *PROMPTS, {}
    assert replica.converse()[1] == alone[1]


def test_a_teams_marks_outlast_anothers_flood_of_longer_ones():
    replica = ToyReplica()
    replica.found(list(range(65)), team=QUIET, marks=(Mark(300),))
    for number in range(9):
        replica.found([1000 + number] * 65, team=FLOOD, marks=(Mark(3600),))
    teams = Counter(each.team for each in replica.state.marks["device"].marked.values())
    assert teams == {QUIET: 1, FLOOD: 2}


def test_steps_are_short_only_where_teams_have_met():
    replica = ToyReplica(num_blocks=512)
    for team, expected in (NO_TEAM, 256), (FLOOD, 256), (FLOOD, 256), (QUIET, 128):
        replica.add([random.randrange(10**6)] * 300, team=team)
        assert replica.step().work == Work(expected, expected**2 / 2)
        replica.drain()


async def test_a_full_queue_keeps_a_place_for_another_team_and_leaks_nothing(start):
    async def read(team):
        request = replace(make_request(HASHER, list(range(3, 43)), 400), team=team)
        async with aclosing(replica.generate(request, Proposal())) as deltas:
            await anext(deltas)
            await asyncio.Event().wait()

    replica = start(max_running=1, max_queued=4)
    flood = [asyncio.create_task(read(FLOOD)) for _ in range(8)]
    await asyncio.wait(flood, return_when=asyncio.FIRST_COMPLETED)
    quiet = [asyncio.create_task(read(QUIET)) for _ in range(8)]
    await asyncio.wait(quiet, return_when=asyncio.FIRST_COMPLETED)
    assert isinstance(flood[-1].exception(), OverloadedError)
    assert len(replica.load().gated[QUIET]) == 2
    assert sum(slot["state"] == "busy" for slot in replica.describe_slots()) <= 1
    for task in flood + quiet:
        task.cancel()
    await asyncio.gather(*flood, *quiet, return_exceptions=True)
    load = replica.load()
    assert (load.num_running, load.num_waiting, load.gated) == (0, 0, {})
    assert (
        len(
            [
                delta
                async for delta in replica.generate(
                    make_request(HASHER, [3], 1, team=QUIET), Proposal()
                )
            ]
        )
        == 1
    )
