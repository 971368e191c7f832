"""Replicas that are killed under traffic, on both engines, or that freeze."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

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


@pytest.mark.parametrize("either_server", ["torch"], indirect=True)
@pytest.mark.thorough
def test_a_frozen_replica_is_killed_and_replaced_and_a_new_ingress_serves_meanwhile(either_server):
    server = either_server
    frozen, other = server.replicas()
    process = psutil.Process(frozen["pid"])
    process.suspend()
    try:
        wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert wait_until(lambda: f"{frozen['id']} gets no more requests: " in server.log)

    wait_until(lambda: len(server.replicas()) == 2, 240)
    [down] = [psutil.Process(r["pid"]) for r in server.replicas() if r["id"] != other["id"]]
    down.suspend()  # The new ingress cannot reach it.
    try:
        server.ingresses()[0].kill()
        wait_until(lambda: not server.is_ready())
        wait_until(lambda: is_serving(server), 240)
        assert server.http.get("/health").status_code == 200
    finally:
        with suppress(psutil.NoSuchProcess):
            down.resume()
    wait_until(lambda: len(server.replicas()) == 2, 240)


def is_serving(server):
    with suppress(httpx.TransportError):
        return server.complete([5]).status_code == 200
