"""Miss causes, `/route` and the request log through `serve run`, on both engines."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.server import cached_tokens, wait_until
from tests.e2e.prompts import home, prompt


def causes(server):
    samples = [s for s in server.samples() if s.name == "warmslot_missed_tokens_total"]
    return sum((Counter({s.labels["cause"]: s.value}) for s in samples), Counter())


def route(server, tokens):
    return server.http.post("/route", json={"prompt": tokens}).raise_for_status().json()


def test_a_request_is_explained_beforehand_and_counted_and_logged_afterwards(empty_server):
    server, before = empty_server, causes(empty_server)
    first = server.complete(prompt(0, 70))
    wait_until(lambda: route(server, prompt(0, 90))["reason"] == "continued")
    plan = route(server, prompt(0, 90))
    assert (plan["replica"], plan["predicted_tokens"]) == (home(first), 64)
    assert [r["id"] for r in sorted(plan["replicas"], key=lambda r: r["cost_s"])][0] == home(first)  # noqa: RUF015
    body = {"prompt": prompt(0, 90), "max_tokens": 1}
    second = server.http.post("/v1/completions", json=body, headers={"x-request-id": 'a "b" %s'})
    assert second.headers["x-warmslot-slot"] == str(plan["slot"])
    assert causes(server) - before == {"new": 64 + 16, "partial": 6 + 10}
    [line] = wait_until(lambda: [n for n in server.log.splitlines() if r'"a \"b\" %s"' in n])
    entry = json.loads(line[line.index("{") : line.rindex("}") + 1])
    assert (entry["reason"], entry["predicted_tokens"], entry["cached_tokens"]) == (
        "continued",
        64,
        64,
    )


def test_under_random_traffic_causes_add_up_and_the_index_stays_true(empty_server):
    server, rng = empty_server, random.Random(0)
    prompts = [prompt(rng.randrange(14), rng.randrange(100, 260)) for _ in range(20)]
    evictions = server.metric("kv_evictions_total", tier="device")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda tokens: server.complete(tokens, 3).raise_for_status(), prompts))
    assert server.metric("kv_evictions_total", tier="device") > evictions
    assert sum(causes(server).values()) == server.metric("prompt_tokens_total", source="computed")
    for tokens in prompts[:8]:
        time.sleep(0.6)  # Longer than news of blocks waits for a poll.
        plan, before = route(server, tokens), server.metric("prompt_tokens_total", source="device")
        reply = server.complete(tokens)
        [match] = [r["match"] for r in plan["replicas"] if r["id"] == home(reply)]
        on_device = server.metric("prompt_tokens_total", source="device") - before
        assert on_device == min(match["device"], (len(tokens) - 1) // 16 * 16)
        assert cached_tokens(reply) == plan["predicted_tokens"]
