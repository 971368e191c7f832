"""`serve run` with one float32 replica, two slots, room for 32 blocks, and both keys."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.server import serve_run, wait_until
from tests.reference import TEXTS, greedy, tokenizer

API_KEY, ADMIN_KEY = "api-5f0c1e9a", "admin-77d2b3c4"


@pytest.fixture(scope="module")
def server():
    with serve_run(
        env={"WARMSLOT_API_KEY": API_KEY, "WARMSLOT_ADMIN_KEY": f"{ADMIN_KEY}\n"},
        drain_timeout_s=3,
        replicas=1,
        dtype="float32",
        kv_cache_tokens=512,
        ram_cache=0,
        slots=2,
        prefix_hash="murmur3",
    ) as server:
        server.http.headers["authorization"] = f"Bearer {API_KEY}"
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


@pytest.mark.parametrize(
    ("method", "path", "key"),
    [
        ("POST", "/v1/chat/completions", API_KEY),
        ("POST", "/v1/completions", API_KEY),
        ("POST", "/tokenize", API_KEY),
        ("POST", "/detokenize", API_KEY),
        ("GET", "/v1/models", API_KEY),
        ("GET", "/replicas", ADMIN_KEY),
        ("GET", "/slots", ADMIN_KEY),
        ("POST", "/route", ADMIN_KEY),
        ("DELETE", "/cache", ADMIN_KEY),
    ],
)
def test_each_guarded_route_takes_only_its_own_key(server, method, path, key):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    body = (chat if "chat" in path else {"prompt": "Hi", "tokens": [5]}) | {"max_tokens": 1}
    for given in (None, key[:-1], API_KEY, ADMIN_KEY):
        request = server.http.build_request(method, path, json=body)
        del request.headers["authorization"]
        if given:
            request.headers["authorization"] = f"Bearer {given}"
        assert server.http.send(request).status_code == (200 if given == key else 401)


def test_sigterm_lets_streams_finish_up_to_a_bound_and_no_key_was_logged(server):
    """This ends the server, so it comes last."""
    body = {"prompt": [5], "stream": True, "ignore_eos": True}
    endless = body | {"prompt": [[5]] * 1024, "max_tokens": 30}
    with (
        server.http.stream("POST", "/v1/completions", json=body | {"max_tokens": 4}) as short,
        server.http.stream("POST", "/v1/completions", json=endless) as long,
    ):
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert server.complete([5]).json()["error"]["code"] == "shutting_down"
        finished, cut = (json.loads(r.read().split(b"data: ")[-2]) for r in (short, long))
    assert finished["choices"][0]["finish_reason"] == "length"
    assert cut["error"]["code"] == "shutting_down"
    assert server.process.wait(60) == 0
    assert API_KEY not in server.log and ADMIN_KEY not in server.log
