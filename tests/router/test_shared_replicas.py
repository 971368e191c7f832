"""What the router makes of adapters, and of other teams' queues and leases."""

from dataclasses import replace

import pytest

from cache.shares import NO_TEAM, Team
from router.messages import Load
from router.policy import Prompt
from tests.router.cluster import ToyCluster
from tests.router.test_admission import Agents, text

OURS, THEIRS = Team("ours"), Team("theirs")


def decide(cluster, tokens, **fields):
    prompt = Prompt("r", cluster.replicas["0"].hasher.hash(tokens), len(tokens), **fields)
    return cluster.router.decide(prompt, cluster.now)


@pytest.mark.parametrize(("megabytes", "expected"), [(500, "1"), (1, "0")])
def test_loading_an_adapter_is_weighed_against_a_queue(megabytes, expected):
    cluster = ToyCluster()
    cluster.router.replicas["1"].load = Load(queue=(range(50),), adapters=frozenset({"digest"}))
    decision = decide(cluster, [1] * 99, adapter="digest", adapter_bytes=megabytes * 10**6)
    assert decision.chosen.replica.id == expected


def test_an_adapter_counts_as_loaded_while_a_request_for_it_is_on_its_way():
    cluster = ToyCluster()
    cluster.router.commit(decision := decide(cluster, [1], adapter="digest"))
    replica = decision.chosen.replica
    assert replica.has_adapter("digest")
    replica.settle("r")
    assert not replica.has_adapter("digest")


@pytest.mark.parametrize(("waiting", "stays"), [(THEIRS, True), (OURS, False)])
def test_only_its_own_teams_queue_drives_a_request_from_its_cache(waiting, stays):
    cluster = ToyCluster()
    home, *_ = cluster.run(text("a", 4))
    index = cluster.router.replicas[home]
    index.load = replace(index.load, num_waiting=400, gated={waiting: (range(400),) * 400})
    chosen = decide(cluster, text("a", 4) + [1] * 20, team=OURS).chosen.replica
    assert (chosen is index) == stays


def test_a_full_queue_has_room_for_a_team_below_its_share():
    index = ToyCluster().router.replicas["0"]
    index.load = Load(num_waiting=9, gated={THEIRS: (range(9),) * 6, OURS: (range(9),) * 3})
    teams = THEIRS, OURS, Team("new"), NO_TEAM
    assert [index.has_room(team, 8) for team in teams] == [False, True, True, False]


@pytest.mark.parametrize(("team", "is_held"), [(OURS, False), (THEIRS, True)])
def test_a_team_with_little_of_the_cache_is_not_held_for_others(team, is_held):
    agents = Agents().fill()
    index = agents.router.replicas["0"]
    index.load = replace(index.load, team_blocks={THEIRS: 60})
    agents.offer("cold", text("cold", 30), team=team)
    assert ("cold" in agents.held) == is_held
