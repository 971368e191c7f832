"""Holding, with the real router before toy replicas of 64 blocks."""

import random
from dataclasses import replace

import pytest

from cache.profile import Work
from router.admission import Admission
from router.messages import Held, Placed, Withdrawn
from router.policy import Prompt
from tests.router.cluster import ToyCluster
from tests.toy import make_request

LIMIT = 12


def text(name, num_blocks):
    return random.Random(str(name)).choices(range(1, 1000), k=16 * num_blocks + 1)


class Agents(ToyCluster):
    """Every answer ends in a tool call, so its conversation is due for 20 s.

    The replicas have measured so slow a prefill that they could not keep up without their cache.
    """

    def __init__(self, num_replicas=1, max_hold_s=LIMIT, token_s=0.02, calls_tools=True):
        super().__init__(num_replicas, num_blocks=64, chunk_size=16)
        for replica in self.replicas.values():
            replica.state.rates.stepped(Work(1000), 1000 * token_s)
        self.deliver_events()
        self.call_marker = (0,) * calls_tools
        self.admission = Admission(self.router, max_hold_s)
        self.requests, self.arrivals, self.placed, self.running = {}, {}, {}, {}

    @property
    def held(self):
        return [each.first.prompt.request_id for each in self.admission.held]

    def offer(self, name, tokens, max_tokens=1, **fields):
        request = make_request(self.replicas["0"].hasher, tokens, max_tokens)
        self.requests[name] = replace(request, id=name, call_marker=self.call_marker)
        self.arrivals[name] = self.now
        self._start(
            self.admission.offer(Prompt(name, request.hashes, len(tokens), **fields), self.now)
        )

    def tick(self, seconds=0.1):
        """Take one step on each replica."""
        self.now += seconds
        for replica in self.replicas.values():
            replica.now = self.now
            replica.step()
        for name in [name for name, active in self.running.items() if active.has_finished]:
            del self.running[name]
            self.router.ended(self.placed[name][0], 1, self.requests[name].ending([0]), self.now)
        self.deliver_events()
        self._start(self.admission.review(self.now))

    def _start(self, decisions):
        for decision in decisions:
            name, replica = decision.prompt.request_id, self.replicas[decision.chosen.replica.id]
            self.placed[name], replica.now = (decision, self.now), self.now
            self.running[name] = active = replica.submit(self.requests[name], decision.proposal)
            active.output.append(0)

    def fill(self, num_blocks=40, is_busy=True):
        """Leave a conversation that is due on each replica, and a long answer that goes on."""
        for name in self.replicas:
            others = frozenset(self.replicas.keys() - {name})
            self.offer(f"warm {name}", text(name, num_blocks), avoid=others, may_wait=False)
            if is_busy:
                self.offer(f"busy {name}", text(f"busy {name}", 0), 200, follows=name)
        for _ in range(20):
            self.tick()
        return self


def test_a_cold_request_waits_while_it_would_displace_a_conversation_that_is_due():
    agents = Agents(max_hold_s=100).fill()
    agents.offer("cold", text("cold", 30))
    agents.tick(10)
    assert agents.held == ["cold"]
    agents.tick(10)
    assert not agents.held and not agents.placed["cold"][0].prompt.yield_s


@pytest.mark.parametrize(
    ("tokens", "fields"),
    [
        (text("fits", 20), {}),
        (text("0", 20)[:-1] + text("more", 30), {}),
        (text("cold", 30), {"priority": -1}),
        (text("cold", 30), {"may_wait": False}),
    ],
    ids=["there is room", "it is warm", "it is urgent", "it has begun elsewhere"],
)
def test_a_request_goes_at_once_if(tokens, fields):
    agents = Agents().fill()
    agents.tick(1)  # It has just looked for the prefixes of held requests, and will not again.
    agents.offer("next", tokens, **fields)
    assert "next" in agents.placed


def test_a_short_prompt_passes_those_that_are_held():
    agents = Agents().fill(62)
    agents.offer("cold", text("cold", 30))
    agents.offer("short", text("short", 1))
    assert agents.held == ["cold"]


@pytest.mark.parametrize(("max_hold_s", "is_busy"), [(0, True), (LIMIT, False)])
def test_nothing_is_held_without_a_limit_or_before_an_idle_replica(max_hold_s, is_busy):
    agents = Agents(max_hold_s=max_hold_s).fill(is_busy=is_busy)
    agents.offer("cold", text("cold", 30))
    assert not agents.held


def test_nothing_is_held_while_the_replicas_could_compute_every_prompt_afresh():
    agents = Agents(token_s=0.001).fill()
    assert agents.router.traffic.has_agents and agents.router.replicas["0"].room < 30
    agents.offer("cold", text("cold", 30))
    assert not agents.router.could_collapse and not agents.held


def test_traffic_that_never_returns_is_not_held():
    agents = Agents(calls_tools=False).fill()
    for number in range(4):
        agents.offer(str(number), text(number, 40), 200)
        agents.tick()
    assert agents.router.traffic.cold_load > 1 and agents.router.replicas["0"].room < 0
    assert agents.placed.keys() == agents.requests.keys()


@pytest.mark.parametrize(("num_due", "is_held"), [(2, True), (3, False)])
def test_all_go_once_an_idle_replica_has_twice_its_cache_due(num_due, is_held):
    agents = Agents(2).fill(50, is_busy=False)
    agents.offer("busy", text("busy", 0), 200, follows="0")
    for number in range(1, num_due):
        agents.offer(str(number), text(("due", number), 50), follows="1", may_wait=False)
    for name in "ab":
        agents.offer(name, text(name, 30))
    agents.tick()
    assert agents.held == ["a", "b"]  # It is still busy.
    for _ in range(20):
        agents.tick()
    assert agents.held == ["a", "b"] * is_held


def test_once_it_stops_holding_all_go_as_ordinary_requests_and_no_more_are_held():
    agents = Agents().fill()
    for name in "ab":
        agents.offer(name, text(name, 30))
    released = agents.admission.stop_holding(agents.now)
    assert [(d.prompt.request_id, d.prompt.yield_s) for d in released] == [("a", 0), ("b", 0)]
    agents.offer("later", text("later", 30))
    assert not agents.held and not agents.placed["later"][0].prompt.yield_s


def test_a_popular_system_prompt_does_not_make_a_request_warm():
    agents, system = Agents(), text("system", 16)[:-1]
    for number in range(4):
        agents.offer(str(number), system + text(number, 9), 200 if number == 3 else 1)
        for _ in range(5):
            agents.tick()
    agents.offer("cold", system + text("cold", 30))
    assert agents.held == ["cold"]


def test_held_requests_go_by_priority_and_then_the_shortest_first():
    agents = Agents(max_hold_s=100).fill()
    for name, num_blocks, priority in [("last", 10, 1), ("long", 50, 0), ("short", 30, 0)][::-1]:
        agents.offer(name, text(name, num_blocks), priority=priority)
    assert agents.held == ["short", "long", "last"]  # The last would fit, but may not pass.
    for _ in range(400):
        agents.tick(0.5)
    assert list(agents.placed)[-3:] == ["short", "long", "last"]


def test_a_held_request_goes_once_another_has_brought_its_prefix():
    agents = Agents().fill()
    agents.offer("second", [*text("document", 30)[:-1], 1])
    agents.offer("first", [*text("document", 30)[:-1], 2], priority=-1)
    agents.tick(1)
    assert not agents.held


def test_overdue_requests_share_one_replica_and_let_warm_ones_pass():
    agents = Agents(3).fill()
    for name in "abc":
        agents.offer(name, text(name, 30))
    agents.tick(LIMIT)
    decisions = [agents.placed[name][0] for name in "abc"]
    [home] = {decision.chosen.replica.id for decision in decisions}
    assert all(decision.proposal.yield_s > LIMIT for decision in decisions)
    agents.offer("return", text(home, 40)[:-1] + text("more", 1))
    assert agents.placed["return"][0].chosen.replica.id == home
    assert agents.replicas[home].scheduler.waiting[0].request.id == "return"
    agents.deliver_events()
    assert len(agents.router.replicas[home].deferred) == 3


def test_a_withdrawn_request_is_never_placed_and_its_retry_is_the_same_turn():
    agents = Agents().fill()
    agents.offer("cold", text("cold", 30))
    agents.admission.withdraw("cold")
    agents.tick(LIMIT)
    assert "cold" not in agents.placed
    agents.offer("again", text("cold", 30), priority=-1)
    assert agents.placed["again"][0].access.turns == 1


@pytest.mark.parametrize("seed", range(12))
def test_no_request_is_held_beyond_its_limit_or_while_its_replica_is_idle(seed):
    rng, num_waits = random.Random(seed), 0
    agents = Agents(rng.randint(1, 3)).fill()
    for number in range(250):
        if rng.random() < 0.3:
            tokens = text(rng.randrange(12), rng.randint(1, 45))
            agents.offer(
                str(number), tokens, rng.randint(1, 40), priority=rng.choice([0, 0, 1, -1])
            )
        agents.tick(min(rng.uniform(0, 1), agents.admission.deadline - agents.now))
        assert all(agents.now < agents.arrivals[name] + LIMIT for name in agents.held)
        if agents.held:  # Their replica is the one with the most room.
            num_waits += 1
            most = max(replica.room for replica in agents.router.replicas.values())
            for name, replica in agents.router.replicas.items():
                scheduler = agents.replicas[name].scheduler
                assert replica.room < most or scheduler.running or scheduler.waiting
    assert num_waits > 10
    assert all(at <= agents.arrivals[n] + LIMIT + 1e-9 for n, (_, at) in agents.placed.items())
    assert agents.placed.keys() | set(agents.held) == agents.requests.keys()


def test_a_request_is_not_released_to_a_queue_that_was_full_while_there_is_another():
    for full in "01":
        agents = Agents(2).fill()
        agents.offer("cold", text("cold", 30), avoid=frozenset(full))
        agents.tick(LIMIT)
        assert agents.placed["cold"][0].chosen.replica.id != full


@pytest.mark.parametrize(("seconds", "capacity"), [(0.01, 1000), (10, 64)])
def test_a_tier_is_room_unless_it_is_slower_than_computing(seconds, capacity):
    cluster = ToyCluster(1, num_blocks=64, chunk_size=16, ram_chunks=1000)
    cluster.replicas["0"].state.rates.stepped(Work(1000), 20)
    cluster.replicas["0"].state.rates.copied("ram", 16, seconds, 0)
    cluster.now = 3600  # By now the slow copy has faded, so that it gets another try.
    cluster.deliver_events()
    assert cluster.router.replicas["0"].room == capacity


@pytest.mark.parametrize(("pause", "has_agents"), [(60, False), (2, True)])
def test_before_any_learning_only_quick_turns_pass_for_agents_and_leases_stay_fixed(
    pause, has_agents
):
    chat = Agents(calls_tools=False)
    for turn in range(4):
        chat.offer(str(turn), text("chat", 10 + turn))
        for seconds in (0.1, 0.1, 0.1, pause):
            chat.tick(seconds)
    assert chat.router.traffic.has_agents == has_agents
    assert not chat.placed["3"][0].leases


def test_a_request_waits_for_the_turn_of_one_that_another_router_holds():
    def waits(*news):
        agents = Agents(max_hold_s=100).fill()
        agents.admission.hear(Held("theirs", 0, 0, 30), agents.now)
        agents.offer("cold", text("cold", 30))
        agents.tick(20)  # Now there is room for one of the two.
        for each in news:
            agents.admission.hear(each, agents.now)
        agents.tick(0)
        return agents

    assert waits().held == ["cold"]
    assert waits(Placed("theirs", "0", range(16 * 40), False)).held == ["cold"]
    assert not waits(Withdrawn("theirs")).held
    for agents in waits(), waits(Placed("theirs", "0", range(16 * 40), False)):
        agents.tick(3)  # The other router has died.
        assert not agents.held


def test_other_routers_are_told_what_is_held_and_what_becomes_of_it():
    agents, told = Agents(max_hold_s=100).fill(), []
    agents.router.tell = lambda news: told.append((news.request_id, type(news).__name__))
    for name in "ab":
        agents.offer(name, text(name, 30))
    agents.admission.withdraw("b")
    agents.tick(20)
    for _ in range(3):
        agents.tick()
    assert [kind for name, kind in told if name == "a"] == ["Arrived", "Held", "Placed", "Ended"]
    assert [kind for name, kind in told if name == "b"] == ["Arrived", "Held", "Withdrawn"]
