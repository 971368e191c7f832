"""A low hit rate tells workload, cache size, routing and a stale index apart."""

from hypothesis import given
from hypothesis import strategies as st

from router.evictions import Evictions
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


def test_the_memory_of_evictions_is_bounded():
    evictions = Evictions(horizon=10)
    for block in range(100):
        evictions.add([block])
    remembered = [block for block in range(100) if block in evictions]
    assert 10 <= len(remembered) <= 20
    assert remembered == list(range(remembered[0], 100))
