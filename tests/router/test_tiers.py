from collections import Counter
from dataclasses import replace

import pytest

from cache.chunks import Peer
from cache.profile import Profile
from cache.rates import Rates
from router.policy import Prompt
from tests.router.cluster import ToyCluster
from tests.toy import letters

CHAT = letters("ABCD", 256)


def decide(cluster, rates, busy=None):
    for index in cluster.router.replicas.values():
        index.rates = rates
        index.load = replace(index.load, queue=(range(1000),) * 15 * (index.id == busy))
    hashes = cluster.replicas["0"].hasher.hash(CHAT)
    return cluster.router.decide(Prompt("next", hashes, len(CHAT) + 1), cluster.now)


def test_a_prefix_in_ram_draws_its_conversation():
    cluster = ToyCluster(ram_chunks=8)
    home, _, _ = cluster.run(CHAT)
    cluster.replicas[home].pool.evict(100)
    cluster.deliver_events()
    decision = decide(cluster, Rates(1e-3, ram=1e-5, peer=1e-4))
    assert (decision.chosen.replica.id, decision.peer) == (home, None)
    assert (decision.chosen.match.confirmed, decision.chosen.match.with_ram) == (0, 64)


@pytest.mark.parametrize(("peer_seconds", "moves"), [(1e-4, True), (2e-3, False)])
def test_load_sends_a_conversation_away_only_if_pulling_is_quick(peer_seconds, moves):
    cluster = ToyCluster()
    home, _, _ = cluster.run(CHAT)
    decision = decide(cluster, Rates(1e-3, peer=peer_seconds), busy=home)
    assert (decision.chosen.replica.id != home) == moves
    assert decision.peer == (Peer(home, 64) if moves else None)


def test_a_much_slower_replica_is_avoided():
    cluster = ToyCluster(3)
    for name, seconds in zip("012", (5e-3, 1e-3, 1e-3), strict=True):
        cluster.router.replicas[name].rates = Rates(seconds)
    assert "0" not in {cluster.send([token] * 1000)[0] for token in range(4)}


@pytest.mark.parametrize("num_replicas", [2, 3])
@pytest.mark.parametrize(
    "odd",
    [
        pytest.param(Rates(1.2e-3, profile=Profile(token_s=1e-3, pair_s=5e-6)), id="a poor fit"),
        pytest.param(Rates(5e-3, profile=Profile(token_s=1e-3)), id="long prompts of late"),
        pytest.param(Rates(2e-4, profile=Profile(token_s=1e-3, pair_s=5e-6)), id="at odds"),
        pytest.param(Rates(5e-3, is_settled=False), id="a slow first step"),
        pytest.param(Rates(2e-4, is_settled=False), id="a quick first step"),
    ],
)
def test_one_odd_measurement_does_not_starve_a_replica(num_replicas, odd):
    cluster = ToyCluster(num_replicas)
    for index in cluster.router.replicas.values():
        index.rates = odd if index.id == "0" else Rates(1e-3, profile=Profile(token_s=1e-3))
    hashes = cluster.replicas["0"].hasher.hash(CHAT)
    decision = cluster.router.decide(Prompt("first", hashes, len(CHAT)), cluster.now)
    assert len({candidate.cost for candidate in decision.candidates}) == 1


@pytest.mark.parametrize(("peer_seconds", "predicted"), [(1e-4, 1024), (0.1, 0)])
def test_a_pull_that_is_slower_than_computing_is_not_counted_on(peer_seconds, predicted):
    cluster = ToyCluster()
    home, _, _ = cluster.run(CHAT)
    for index in cluster.router.replicas.values():
        index.rates = Rates(1e-3, peer=peer_seconds)
    hashes = cluster.replicas["0"].hasher.hash(CHAT)
    decision = cluster.router.decide(Prompt("next", hashes, 1025, avoid=frozenset([home])), 1)
    assert (decision.predicted_tokens, bool(decision.peer)) == (predicted, bool(predicted))


@pytest.mark.parametrize(("ram_seconds", "predicted"), [(1e-4, 1024), (0.1, 0)])
def test_nor_is_a_tier_that_is(ram_seconds, predicted):
    cluster = ToyCluster(1, ram_chunks=8)
    cluster.run(CHAT)
    cluster.replicas["0"].pool.evict(100)
    cluster.deliver_events()
    assert decide(cluster, Rates(1e-3, ram=ram_seconds)).predicted_tokens == predicted


def test_all_who_hold_a_prefix_share_its_pulls():
    cluster = ToyCluster(4)
    for name in "012":
        cluster.replicas[name].run(CHAT)
    cluster.deliver_events()
    hashes = cluster.replicas["0"].hasher.hash(CHAT)
    prompts = [Prompt(f"r{n}", hashes, 1025, avoid=frozenset("012")) for n in range(90)]
    holders = Counter(cluster.router.decide(prompt, 1).peer.id for prompt in prompts)
    assert holders.keys() == set("012") and min(holders.values()) >= 15
