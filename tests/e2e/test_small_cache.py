"""`serve run` with one float32 replica, two slots, room for 32 blocks, a disk and both keys."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.server import cached_tokens, serve_run, wait_until
from tests.e2e.prompts import prompt, text
from tests.reference import TEXTS, greedy, tokenizer

API_KEY, ADMIN_KEY = "api-5f0c1e9a", "admin-77d2b3c4"

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return tmp_path_factory.mktemp("kv")


@pytest.fixture(scope="module")
def settings(disk):
    sizes = {"kv_cache_tokens": 512, "chunk_size": 32, "ram_cache": 0, "disk_cache": "2GiB"}
    return sizes | {"dtype": "float32", "prefix_hash": "murmur3", "disk_cache_dir": disk}


@pytest.fixture(scope="module")
def server(settings):
    keys = {"WARMSLOT_API_KEY": API_KEY, "WARMSLOT_ADMIN_KEY": f"{ADMIN_KEY}\n"}
    with serve_run(env=keys, drain_timeout_s=10, replicas=1, slots=2, **settings) as server:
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
        replies = list(pool.map(lambda given: server.complete(given, 32), TEXTS))
    for given, reply in zip(TEXTS, replies, strict=True):
        expected = tokenizer().decode(greedy(given, 32)[1], skip_special_tokens=True)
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


@pytest.fixture(scope="module")
def cold_text(server):
    """An answer from before the server stopped, whose prompt is now on the disk."""
    return text(server.complete(prompt(0), 8))


@pytest.mark.usefixtures("cold_text")
def test_sigterm_lets_streams_finish_up_to_a_bound_and_no_key_was_logged(server):
    """This ends the server, so only the restart comes after it."""
    body = {"prompt": [5], "stream": True, "ignore_eos": True}
    endless = body | {"prompt": [[5]] * 1024, "max_tokens": 500}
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


def test_the_disk_survives_a_stop_and_a_kill_and_half_written_files_go(
    server, cold_text, settings, disk
):
    server.stop()
    with serve_run(replicas=1, **settings) as server, ThreadPoolExecutor(4) as pool:
        warm = server.complete(prompt(0), 8)
        assert (text(warm), cached_tokens(warm)) == (cold_text, 192)
        processes, before = [*server.processes(), server.process], set(disk.glob("*.wskv"))
        for number in range(1, 5):
            pool.submit(server.complete, prompt(number))
        wait_until(lambda: len(set(disk.glob("*.wskv")) - before) >= 2)
        for process in sorted(processes, key=lambda p: "Replica" not in str(p)):
            process.kill()
    whole = next(iter(before))  # Wherever the kill fell, a write is to be found half done.
    whole.with_name(f"{whole.name}.partial").write_bytes(whole.read_bytes()[:1000])
    with serve_run(replicas=2, **settings) as server:
        assert not list(disk.glob("*.partial"))
        assert server.metric("kv_tier_bytes", tier="disk") == sum(
            path.stat().st_size for path in disk.glob("*.wskv*")
        )
        after_crash = [text(server.complete(prompt(number), 4)) for number in range(5)]
        assert server.metric("prompt_tokens_total", source="disk") >= 192 + 2 * 32
        assert server.metric("kv_load_failures_total") == 0
        server.http.delete("/cache").raise_for_status()
        assert not list(disk.glob("*.wskv*"))
        assert after_crash == [text(server.complete(prompt(number), 4)) for number in range(5)]
        assert server.metric("kv_single_token_saves_total") == 0
