from collections import Counter

from cache.events import Removed
from cache.keys import shorten
from router.policy import Prompt
from tests.router.cluster import ToyCluster
from tests.toy import letters

SYSTEM = letters("S" * 80)


def own(number, length=48):
    return [1000 + number] * length


def test_chats_with_one_first_message_each_follow_their_own_history():
    cluster = ToyCluster()
    chats = [letters("SS") + own(n, 320) for n in range(4)]
    homes = [cluster.send(chat)[0] for chat in chats]
    cluster.drain()
    assert set(homes) == {"0", "1"}
    for chat, home in zip(chats, homes, strict=True):
        name, _, cached = cluster.run(chat + letters("T"))
        assert (name, cached) == (home, len(chat))


def test_a_burst_under_one_system_prompt_spreads():
    cluster = ToyCluster()
    cluster.run(SYSTEM + own(99))
    counts = Counter(cluster.send(SYSTEM + own(n), 32)[0] for n in range(64))
    assert min(counts["0"], counts["1"]) >= 28


def test_a_popular_system_prompt_spreads_to_an_idle_replica():
    cluster = ToyCluster()
    assert {cluster.run(SYSTEM + own(n))[0] for n in range(20)} == {"0", "1"}


def test_a_few_short_requests_with_one_prefix_stay_together_before_any_event():
    cluster = ToyCluster()
    assert len({cluster.send(SYSTEM + own(n, 16))[0] for n in range(4)}) == 1


def test_no_replica_computes_a_new_prefix_twice():
    cluster = ToyCluster()
    counts = Counter(cluster.send(SYSTEM + own(n))[0] for n in range(20))
    cluster.drain()
    for name, count in counts.items():
        assert cluster.replicas[name].num_computed == len(SYSTEM) + 48 * count


def test_a_long_queue_outweighs_a_short_prefix():
    cluster = ToyCluster()
    home, _, _ = cluster.run(letters("AB"))
    assert cluster.send(letters("AB") + own(1, 5000))[0] == home
    assert cluster.send(letters("ABC"))[0] != home


def test_an_aborted_prompt_is_no_longer_expected():
    cluster = ToyCluster()
    name, active = cluster.send(SYSTEM)
    index = cluster.router.replicas[name]
    assert index.match(active.request.hashes, len(active.request.prompt)).expected == 80
    cluster.replicas[name].abort(active.request.id)
    cluster.deliver_events()
    assert (index.match(active.request.hashes, 1281).expected, index.queued_tokens) == (0, 0)


def test_a_gap_in_the_events_is_mended_by_a_snapshot():
    cluster = ToyCluster(1)
    cluster.run(letters("ABCD"))
    replica = cluster.replicas["0"]
    replica.pool.evict(2)
    for _ in range(5000):
        replica.state.log.emit(Removed("device", []))
    cluster.deliver_events()
    assert set(cluster.router.replicas["0"].device) == set(
        shorten(replica.hasher.hash(letters("AB")))
    )


def test_a_burst_spreads_even_if_its_questions_fill_no_block():
    cluster = ToyCluster()
    counts = Counter(cluster.send(SYSTEM + own(n, 8), 32)[0] for n in range(40))
    assert min(counts["0"], counts["1"]) >= 16


def test_a_new_replica_takes_its_share_without_being_flooded():
    cluster = ToyCluster(slots=256, num_blocks=4096)
    newcomer = cluster.router.replicas.pop("1")
    idle = cluster.replicas.pop("1")
    for number in range(100):
        cluster.run(letters("SS") + own(number))
    cluster.router.replicas["1"], cluster.replicas["1"] = newcomer, idle
    counts = Counter(cluster.send(letters("SS") + own(n), 32)[0] for n in range(100, 140))
    assert 20 <= counts["1"] <= 24


def test_a_router_that_has_missed_the_start_of_a_conversation_catches_up():
    cluster, late = ToyCluster(1), ToyCluster(1).router
    prompts = [[5] * 16 * blocks for blocks in range(300, 340, 10)]
    cluster.run(prompts[0])
    cluster.router.tell = lambda news: late.hear(news, 0)
    for prompt in prompts[1:]:
        cluster.run(prompt)
    asked = Prompt("", cluster.replicas["0"].hasher.hash(prompts[-1]), len(prompts[-1]))
    assert late.decide(asked, 0).ancestry.num_seen == 330
    cluster.router.forget_history()
    assert late.decide(asked, 0).ancestry.num_seen == 0
