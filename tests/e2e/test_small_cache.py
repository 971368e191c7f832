"""`serve run` with one float32 replica, two slots and room for 32 blocks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.server import serve_run
from tests.reference import TEXTS, greedy, tokenizer


@pytest.fixture(scope="module")
def server():
    with serve_run(
        replicas=1,
        dtype="float32",
        kv_cache_tokens=512,
        ram_cache=0,
        slots=2,
        prefix_hash="murmur3",
    ) as server:
        yield server


def test_the_eviction_counter_rises_by_the_blocks_really_evicted(server):
    evictions = []
    for token in range(5):
        server.complete([token] * 160)
        evictions.append(server.metric("kv_evictions_total", tier="device"))
    assert evictions == [0, 0, 0, 8, 18]
    assert server.metric("kv_blocks", state="cached") == 32


def test_a_prompt_larger_than_the_pool_harms_nobody(server):
    refused = server.complete([5] * 600)
    assert refused.status_code == 400
    assert "512" in refused.json()["error"]["message"]
    assert server.complete([5] * 20).status_code == 200


def test_more_chats_than_slots_each_equal_their_solo_run(server):
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda text: server.complete(text, 32), TEXTS))
    for text, reply in zip(TEXTS, replies, strict=True):
        expected = tokenizer().decode(greedy(text, 32)[1], skip_special_tokens=True)
        assert reply.json()["choices"][0]["text"] == expected
