"""Routing, tiers and metrics through `serve run`, the same on both engines."""

import os
from pathlib import Path

from benchmarks.server import cached_tokens, wait_until
from deployments.replay.profiles import read_profile
from tests.e2e.prompts import home, prompt, text
from tests.e2e.streams import crowd_out


def flood(server):
    """Fill both devices with returning prompts, whose leases outlast a first turn's."""
    before = server.metric("kv_evictions_total", tier="device")
    for number in range(50, 56):
        for _ in range(3):
            server.complete(prompt(number, 353))
    assert server.metric("kv_evictions_total", tier="device") > before


def test_turns_follow_their_prefix_and_the_metrics_agree(empty_server):
    server, names = (
        empty_server,
        ("prompt_tokens_total", "generated_tokens_total", "kv_saves_total"),
    )
    before = [server.metric(name) for name in names]
    first = [server.complete(prompt(number, 60), 8) for number in range(2)]
    second = [server.complete(prompt(number, 90), 8) for number in range(2)]
    assert list(map(home, first)) == list(map(home, second))
    assert list(map(cached_tokens, second)) == [48, 48]
    # Each answer crosses a chunk's end: two chunks in each first turn, and two new in each second.
    expected = [before[0] + 300, before[1] + 32, before[2] + 8]
    wait_until(lambda: [server.metric(name) for name in names] == expected)
    assert server.metric("kv_single_token_saves_total") == 0
    assert wait_until(lambda: f"engine={server.engine}" in server.log)
    theirs = {
        s.labels["replica"] for s in server.samples() if s.name == "vllm:num_requests_running"
    }
    assert len(theirs) == (2 if server.engine == "vllm" else 0)


def test_an_evicted_conversation_returns_from_ram_and_its_bytes_matter(empty_server):
    server = empty_server
    evictions = server.metric("kv_evictions_total", tier="device")
    cold = [server.complete(prompt(number, 65), 8) for number in range(2)]
    flood(server)
    num_stored = 2 * 4 + 6 * 22

    def is_accounted_for():
        evicted = server.metric("kv_evictions_total", tier="device") - evictions
        return sum(r["indexed_blocks"] for r in server.replicas()) == num_stored - evicted

    wait_until(is_accounted_for)
    from_ram = server.metric("prompt_tokens_total", source="ram")
    assert text(server.complete(prompt(0, 65), 8)) == text(cold[0])
    assert server.metric("prompt_tokens_total", source="ram") > from_ram
    for replica in server.replicas():
        _zero_ram_tier(replica["pid"])
    assert text(server.complete(prompt(1, 65), 8)) != text(cold[1])


def _zero_ram_tier(pid):
    [link, *_] = [
        fd for fd in Path(f"/proc/{pid}/fd").iterdir() if "warmslot-kv" in str(fd.resolve())
    ]
    with link.open("r+b") as memory:
        memory.write(bytes(os.fstat(memory.fileno()).st_blocks * 512))


def test_load_sends_a_conversation_away_and_its_prefix_follows(empty_server):
    server = empty_server
    pulled = server.metric("prompt_tokens_total", source="peer")
    cold = server.complete(prompt(0), 8)
    moved = crowd_out(server, prompt(0), home(cold), 8)
    assert (text(moved), cached_tokens(moved)) == (text(cold), 192)
    assert server.metric("prompt_tokens_total", source="peer") == pulled + 192


def test_clearing_idle_replicas_empties_the_index_at_once(empty_server):
    server = empty_server
    server.complete(prompt(1))
    wait_until(lambda: server.metric("kv_tier_bytes", tier="ram"))
    assert len(server.http.delete("/cache").json()["cleared"]) == 2
    assert [replica["indexed_blocks"] for replica in server.replicas()] == [0, 0]
    assert server.metric("kv_tier_bytes") == 0
    assert cached_tokens(server.complete(prompt(1))) == 0


def test_the_servers_own_profile_opens_in_the_simulator(empty_server, tmp_path):
    server = empty_server
    server.complete(prompt(2), 8)
    wait_until(lambda: server.http.get("/profile").is_success)
    (path := tmp_path / "profile.json").write_bytes(server.http.get("/profile").content)
    found = read_profile(str(path))
    assert found.engine == server.engine and found.max_running and found.max_batch_tokens
