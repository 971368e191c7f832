"""SIGKILL under traffic, on both engines."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.server import cached_tokens, wait_until
from tests.e2e.prompts import home, prompt, text
from tests.e2e.streams import read_stream


def test_streams_survive_a_killed_replica_whose_entries_are_then_gone(empty_server):
    server = empty_server
    bodies = [{"prompt": prompt(n, 12), "max_tokens": 40, "temperature": 0} for n in range(16)]
    if server.engine == "torch":
        for body in bodies[::2]:
            body |= {"temperature": 1, "seed": 7, "frequency_penalty": 0.3}
    with ThreadPoolExecutor(16) as pool:
        undisturbed = list(pool.map(lambda body: read_stream(server, body)[:2], bodies))
        server.http.delete("/cache").raise_for_status()  # Or drafts would finish them at once.
        warm = server.complete(prompt(99, 100))
        [victim] = [psutil.Process(r["pid"]) for r in server.replicas() if r["id"] == home(warm)]
        if server.engine == "vllm":
            [victim] = [child for child in victim.children() if "EngineCore" in child.name()]
        begun = [threading.Event() for _ in bodies]
        streams = [
            pool.submit(read_stream, server, b, e.set) for b, e in zip(bodies, begun, strict=True)
        ]
        assert all(event.wait(120) for event in begun)
        victim.kill()
        results = [stream.result() for stream in streams]
    assert [result[:2] for result in results] == undisturbed
    assert 0 < server.metric("failovers_total") <= sum(r[2] == home(warm) for r in results)

    plan = server.http.post("/route", json={"prompt": prompt(99, 100)}).json()
    assert home(warm) not in {replica["id"] for replica in plan["replicas"]}
    again = server.complete(prompt(99, 100))
    assert text(again) == text(warm)
    if server.engine == "torch":  # A vLLM replica outlives its engine, and hands its chunks over.
        assert cached_tokens(again) == 0
    wait_until(lambda: len({r["id"] for r in server.replicas()} - {home(warm)}) == 2, 240)
    wait_until(lambda: server.metric("kv_blocks", state="in_use") == 0)
