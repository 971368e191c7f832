import random
from dataclasses import replace

import pytest

from deployments.replay.readers import read_trace
from deployments.replay.report.summary import summarise
from deployments.replay.simulation.scenario import POLICIES, Scenario
from deployments.replay.simulation.simulator import simulate
from deployments.replay.trace import Trace, TraceRequest
from tests.resources import public_data

INSTANT = Scenario("round-robin", replicas=1, prefill_rate=1e7, step_s=1e-4)


def request(time_s, name, num_blocks, num_output=1):
    hashes = [f"{name}/{depth}".encode() for depth in range(num_blocks)]
    return TraceRequest(time_s, hashes, 256 * num_blocks + 1, num_output)


def chats(count):
    """Chats with short answers come back after a minute. As many with long answers never do."""
    requests = []
    for number in range(count):
        requests += [request(number, number, 4, 10), request(number + 60, number, 5, 600)]
        requests += [request(number + 0.5, f"once {number} {n}", 4, 600) for n in range(2)]
    return Trace(256, sorted(requests, key=lambda r: r.time_s))


def test_a_request_takes_its_prefill_and_then_a_step_for_each_token():
    trace = Trace(256, [request(0, "a", 4, 600), request(1, "a", 4)])
    scenario = Scenario(replicas=1, prefill_rate=10_000, step_s=0.02)
    second, first = simulate(trace, scenario)
    assert (first.ttft_s, first.total_s) == pytest.approx((0.1025, 0.1025 + 599 * 0.02))
    assert second.cached_tokens == 1024
    assert 0.02 <= second.ttft_s <= 0.04


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_serves_every_request_the_same_way_twice(policy):
    trace, scenario = chats(30), Scenario(policy, 3, 20_000, ram_tokens=10_000, disk_tokens=20_000)
    samples = simulate(trace, scenario)
    assert len(samples) == len(trace.requests)
    assert samples == simulate(trace, scenario)


@pytest.mark.parametrize("policy", sorted(set(POLICIES) - {"round-robin"}))
def test_cache_aware_policies_follow_a_prefix_on_an_idle_cluster(policy):
    names = random.Random(0).choices("abcdef", k=30)
    trace = Trace(256, [request(10 * n, name, 8) for n, name in enumerate(names)])
    assert sum(not s.cached_tokens for s in simulate(trace, Scenario(policy, 4))) == 6


def test_a_tier_keeps_what_the_device_cannot():
    scenario = replace(INSTANT, cache_tokens=4096, prefill_rate=20_000)
    rates = [
        summarise(simulate(chats(20), replace(scenario, ram_tokens=n)))["hit_rate"]
        for n in (0, 10**6)
    ]
    assert rates == [0, pytest.approx(4 / 17, abs=0.01)]


def test_leases_are_learned_for_the_kind_of_request_that_returns():
    scenario, trace = replace(INSTANT, policy="warmslot", cache_tokens=120_000), chats(400)
    learned, fixed = (
        summarise(simulate(trace, replace(scenario, without=frozenset(parts)))[800:])["hit_rate"]
        for parts in ([], ["learning"])
    )
    assert fixed < 0.02
    assert learned > 0.2


def test_one_lru_cache_agrees_with_an_independent_model():
    trace = read_trace(public_data("mooncake/conversation.jsonl"))
    hit_rate = summarise(simulate(trace, replace(INSTANT, cache_tokens=2 * 10**6)))["hit_rate"]
    assert hit_rate == pytest.approx(0.089, abs=0.015)
