"""Autoscaling, overload and two ingresses, on one server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import httpx
import psutil
import pytest

from benchmarks.server import cached_tokens, serve_run, wait_until
from tests.e2e.prompts import home, prompt
from tests.e2e.streams import read_stream

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def log_file(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "requests.jsonl"


@pytest.fixture(scope="module")
def server(log_file):
    scaling = {"target_requests": 2, "scale_up_delay_s": 2, "scale_down_delay_s": 6}
    sizes = {"max_running": 4, "max_queued": 4, "chunk_size": 32, "kv_cache_tokens": 8192}
    with serve_run(
        replicas=1, max_replicas=2, ingresses=2, request_log=log_file, **scaling, **sizes
    ) as server:
        server.wait_for_ingresses(2)
        yield server


def test_beyond_the_queue_replies_are_429_and_any_ingress_has_the_totals(server):
    is_over = threading.Event()

    def hold(number):
        body = {"prompt": [number] * 8, "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            if reply.status_code == 200:
                is_over.wait()
        return reply

    with ThreadPoolExecutor(24) as pool:
        # Those that are admitted run until the test ends them, so the rest must be refused.
        pending = [pool.submit(hold, n) for n in range(24)]
        try:
            wait_until(lambda: sum(reply.done() for reply in pending) >= 8)
            assert server.http.get("/health").status_code == 200
        finally:
            is_over.set()
        replies = [reply.result() for reply in pending]
    refused = [reply for reply in replies if reply.status_code != 200]
    assert {reply.status_code for reply in refused} == {429}
    assert all(int(reply.headers["retry-after"]) > 0 for reply in refused)
    assert len(refused) <= 20
    wait_until(lambda: server.metric("requests_total") == 24)
    for _ in range(6):
        assert server.metric("requests_total") == 24
        assert server.metric("requests_total", status="429") == len(refused)


def test_the_log_file_has_a_line_of_pure_json_for_each_request_of_either_ingress(server, log_file):
    def send(name):
        body = {"prompt": [5] * (name % 2), "max_tokens": 1}  # Every other one is refused.
        return server.http.post("/v1/completions", json=body, headers={"x-request-id": f"n{name}"})

    def logged():
        lines = map(json.loads, log_file.read_text().splitlines())
        return {line["id"]: line["outcome"] for line in lines if line["id"].startswith("n")}

    assert [send(name).status_code for name in range(30)] == [400, 200] * 15
    assert server.http.get("/api/tags").status_code == 404
    wait_until(lambda: len(logged()) == 30)
    assert [logged()[f"n{name}"] for name in range(30)] == ["refused", "length"] * 15
    for reason, number in ("invalid_request", 15), ("unknown_route", 1):
        assert server.metric("refused_requests_total", reason=reason) == number


def test_scaling_up_and_down_loses_no_request_and_no_conversation(server):
    numbers = count()

    def keep_busy(until):
        while not until.is_set():
            read_stream(server, {"prompt": [5, 6, next(numbers)], "max_tokens": 10})

    peak_is_over, all_is_over = threading.Event(), threading.Event()
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_busy, until) for until in [peak_is_over] * 3 + [all_is_over]]
        try:
            wait_until(lambda: len(server.replicas()) == 2, 180)
            homes = {}
            while len(set(homes.values())) < 2:
                homes[len(homes)] = home(
                    server.complete(prompt(len(homes), 129)).raise_for_status()
                )
            processes = [psutil.Process(replica["pid"]) for replica in server.replicas()]
            peak_is_over.set()
            wait_until(lambda: len(server.replicas()) == 1, 180)
            # The one that leaves hands its conversations over before it ends.
            wait_until(lambda: sum(process.is_running() for process in processes) == 1)
        finally:
            peak_is_over.set()
            all_is_over.set()
        for client in clients:
            client.result()
    assert {cached_tokens(server.complete(prompt(number, 150))) for number in homes} == {128}


def test_restarted_ingresses_still_find_a_conversation(server):
    first = server.complete(prompt(77, 100))
    for process in server.ingresses():
        process.kill()

    def plan():
        with suppress(httpx.TransportError):
            reply = server.http.post("/route", json={"prompt": prompt(77, 120)})
            return reply.status_code == 200 and reply.json()
        return None

    expected = {"replica": home(first), "predicted_tokens": 96, "reason": "continued"}
    assert expected.items() <= wait_until(plan, 120).items()
    assert cached_tokens(server.complete(prompt(77, 120))) == 96
