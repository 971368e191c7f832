"""A low hit rate tells workload, cache size, routing and a stale index apart."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cache.groups import KVLayout
from cache.hashing import BlockHasher, count_held
from cache.keys import shorten
from deployments.replay.readers import read_trace
from deployments.replay.simulation.scenario import Scenario
from deployments.replay.simulation.simulator import simulate
from router.evictions import Evictions
from router.misses import Lookup, attribute
from router.policy import Prompt
from tests.resources import public_data
from tests.router.cluster import ToyCluster
from tests.toy import letters

PROMPT = [*letters("ABCD"), 1, 2, 3]


def missed(cluster, prompt=PROMPT):
    name, active = cluster.send(prompt)
    cluster.drain()
    return cluster.replicas[name].starts[active.request.id].missed


def test_the_workload_is_to_blame():
    cluster = ToyCluster(1)
    assert missed(cluster) == {"new": 64, "partial": 3}
    assert missed(cluster, letters("ABxy")) == {"new": 16, "partial": 16}


def test_the_cache_size_is_to_blame():
    cluster = ToyCluster(1, num_blocks=8)
    missed(cluster)
    missed(cluster, letters("uvwxyz"))
    assert missed(cluster) == {"evicted": 32, "partial": 3}


def test_the_routing_is_to_blame():
    cluster = ToyCluster()
    missed(cluster)
    cluster.send(PROMPT + [9] * 5000)
    assert missed(cluster) == {"misrouted": 64, "partial": 3}


def test_a_stale_index_is_to_blame():
    cluster = ToyCluster(1)
    missed(cluster)
    cluster.replicas["0"].pool.evict(3)
    assert missed(cluster) == {"stale": 48, "partial": 3}


def test_a_failed_pull_is_to_blame():
    cluster, long = ToyCluster(), letters("A", 257)
    missed(cluster, long)
    cluster.send(long + [9] * 5000)
    assert missed(cluster, long) == {"load_failed": 256, "partial": 1}


@given(st.lists(st.tuples(st.text("ab", min_size=1, max_size=9), st.booleans()), max_size=30))
def test_causes_add_up_to_the_computed_tokens(traffic):
    cluster, accepted = ToyCluster(num_blocks=10, chunk_size=32, ram_chunks=2), []
    for word, pause in traffic:
        accepted.append(cluster.send(letters(word, 13), 20))
        if pause:
            cluster.drain()
    cluster.drain()
    for name, active in accepted:
        start = cluster.replicas[name].starts[active.request.id]
        assert sum(start.missed.values()) == len(active.request.prompt) - start.cached_tokens
        assert min(start.missed.values()) > 0


def test_a_prefix_on_a_full_replica_is_misrouted():
    cluster = ToyCluster()
    home, _, _ = cluster.run(PROMPT)
    hashes = cluster.replicas[home].hasher.hash(PROMPT)
    decision = cluster.router.decide(Prompt("next", hashes, 67, avoid=frozenset([home])), 1)
    missed = attribute(67, 0, Lookup(), decision.prediction, KVLayout.dense(16))
    assert missed == {"misrouted": 64, "partial": 3}


@pytest.mark.parametrize(("capacity", "horizon"), [(0, 4096), (1024, 16384)])
def test_the_memory_of_evictions_is_bounded_and_grows_with_the_fleet(
    monkeypatch, capacity, horizon
):
    monkeypatch.setattr("router.evictions.MIN_HORIZON", 4096)
    evictions, blocks = Evictions(), BlockHasher(1).hash(range(70_000))
    evictions.fit(capacity)
    for start in range(0, len(blocks), 100):
        evictions.add(blocks[start : start + 100])
    assert all(block in evictions for block in blocks[-horizon:])
    forgotten = blocks[: -2 * horizon - 3 * 2100]
    assert sum(block in evictions for block in forgotten) < len(forgotten) / 500


def test_on_mooncakes_chats_few_evicted_tokens_are_called_new(monkeypatch):
    monkeypatch.setattr("router.evictions._BATCH", 64)
    counts, ever_evicted, add, reach = Counter(), set(), Evictions.add, Evictions.reach

    def add_to_both(self, blocks):
        ever_evicted.update(blocks)
        add(self, blocks)

    def compare(self, prompt, num_held, width):
        found, truth = (
            reach(self, prompt, num_held, width),
            count_held(shorten(prompt), ever_evicted, num_held),
        )
        counts.update(evicted=truth - num_held, wrong=abs(truth - found))
        return found

    monkeypatch.setattr(Evictions, "add", add_to_both)
    monkeypatch.setattr(Evictions, "reach", compare)
    simulate(read_trace(public_data("mooncake/conversation.jsonl")), Scenario())
    assert counts["wrong"] < 0.05 * counts["evicted"]
