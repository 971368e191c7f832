import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from benchmarks.simulated import marked_by
from cache.profile import Profile
from deployments.replay.readers import read_trace
from deployments.replay.report.summary import Sample, summarise
from deployments.replay.simulation.scenario import BASELINES, POLICIES, Scenario
from deployments.replay.simulation.simulator import (
    Outcome,
    best_of,
    knobs_of,
    run_once,
    simulate,
)
from tests.deployments.replay.simulation.traces import BLOCK, agents, request, trace_of
from tests.resources import public_data

INSTANT = Scenario("round-robin", replicas=1, prefill_rate=1e7, step_s=1e-4)
CROWDED = Scenario(replicas=2, cache_tokens=30_000, sessions=14, duration_s=120, warm_up_s=30)
KNOBS = {
    "ray-prefix": {"threshold", "match_rate"},
    "sglang": {"absolute", "cache"},
    "dynamo": {"prefill_weight"},
    "llm-d": {"prefix", "queue", "kv"},
    "thunderagent": {"decays", "acting_weight", "tick_s"},
    "continuum": {"ttl_s"},
    "smetric": {"target_s"},
}


def samples(trace, scenario, **changes):
    """Run a policy at its defaults, and return its samples in order of arrival."""
    outcome = run_once(trace, replace(scenario, **changes), {})
    return sorted(outcome.samples, key=lambda sample: sample.arrival_s)


def chats(count):
    """Chats with short answers come back after a minute. As many with long answers never do."""
    requests = []
    for number in range(count):
        requests += [request(number, number, 4, 10), request(number + 60, number, 5, 600)]
        requests += [request(number + 0.5, f"once {number} {n}", 4, 600) for n in range(2)]
    return trace_of(requests)


def test_a_request_takes_its_prefill_and_then_a_step_for_each_token():
    trace = trace_of([request(0, "a", 4, 600), request(1, "a", 4)])
    first, second = samples(trace, Scenario(replicas=1, prefill_rate=10_000, step_s=0.02))
    assert (first.ttft_s, first.total_s) == pytest.approx((0.1025, 0.1025 + 599 * 0.02))
    assert second.cached_tokens == 1024
    assert 0.02 <= second.ttft_s <= 0.04


def step_by_step(requests, budget):
    """Return each request's first and last moment on one replica, with no steps merged."""
    now, done, moments = 0.0, [0] * len(requests), [[] for _ in requests]
    while left := [n for n, r in enumerate(requests) if len(moments[n]) < r.num_output]:
        now = max(now, requests[left[0]].time_s)
        present = [n for n in left if requests[n].time_s <= now]
        tokens = pairs = reads = 0
        for n in sorted(present, key=lambda n: not moments[n]):
            count = 1 if moments[n] else min(budget - tokens, requests[n].num_tokens - done[n])
            reads += done[n] if moments[n] else 0
            pairs += 0 if moments[n] else count * (done[n] + count / 2)
            tokens, done[n] = tokens + count, done[n] + count
        now += 0.008 + 0.005 * (tokens > 512) + tokens / 40_000 + pairs * 1e-8 + reads * 3e-7
        for n in present:
            moments[n] += [now] * (done[n] >= requests[n].num_tokens)
    return [(each[0], each[-1]) for each in moments]


@pytest.mark.parametrize(
    "requests",
    [
        [request(0, "a", 150, 900)],
        [request(0, "a", 1, 700)],
        [request(0, "a", 40, 900), request(3, "b", 120, 300), request(4, "c", 9, 40)],
    ],
)
def test_runs_of_steps_cost_what_the_profile_says_of_each(requests):
    profile = Profile(base_s=0.008, pair_s=1e-8, read_s=3e-7, eager_s=0.005)
    changes = {"profile": profile, "prefill_rate": 40_000, "max_batch_tokens": 1000}
    simulated = samples(trace_of(requests), INSTANT, **changes)
    # A run that new work cuts short is priced as if it had gone on.
    error = 1e-4 if len(requests) == 1 else 5e-3
    for sample, moments in zip(simulated, step_by_step(requests, 1000), strict=True):
        ours = sample.arrival_s + sample.ttft_s, sample.arrival_s + sample.total_s
        assert ours == pytest.approx(moments, rel=error)


def test_the_shortest_step_is_a_floor_and_the_prefill_rate_overrides_the_profile():
    trace, profile = trace_of([request(0, "a", 4, 11)]), Profile(base_s=0.01, token_s=1)
    (sample,) = samples(trace, INSTANT, profile=profile, prefill_rate=1025, step_s=0.05)
    assert (sample.ttft_s, sample.total_s) == pytest.approx((1.01, 1.51))


@pytest.mark.parametrize("sessions", [0, 8])
@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_serves_every_request_the_same_way_twice(policy, sessions):
    scenario = Scenario(policy, 3, 15_000, 20_000, 30_000, sessions=sessions)
    trace, scenario = agents(6, 5), replace(scenario, duration_s=25, warm_up_s=5)
    first = samples(trace, scenario)
    assert len(first) > 20 if sessions else len(first) == len(trace.requests)
    assert first == samples(trace, scenario)


# Without conversations, ThunderAgent and Continuum have nothing to follow.
@pytest.mark.parametrize(
    "policy", sorted(set(POLICIES) - {"round-robin", "thunderagent", "continuum"})
)
def test_cache_aware_policies_follow_a_prefix_on_an_idle_cluster(policy):
    names = random.Random(0).choices("abcdef", k=30)
    trace = trace_of([request(10 * n, name, 8) for n, name in enumerate(names)])
    assert sum(not s.cached_tokens for s in samples(trace, Scenario(policy, 4))) == 6


@pytest.mark.parametrize("sessions", [0, 3])
@pytest.mark.parametrize("policy", ["warmslot", "thunderagent", "continuum", "smetric"])
def test_a_trace_of_one_request_ends_whether_it_fits_or_not(policy, sessions):
    scenario = Scenario(policy, 2, 10 * BLOCK, sessions=sessions, duration_s=2, warm_up_s=0)
    fits, too_large = (simulate(trace_of([request(0, "a", n, 20)]), scenario) for n in (2, 10))
    assert len(fits.samples) > 3 if sessions else len(fits.samples) == 1
    assert (fits.rejected, too_large.rejected, too_large.samples) == (0, 1, [])


def test_a_request_that_is_held_beyond_the_end_counts_with_its_whole_wait():
    changes = {"policy": "thunderagent", "replicas": 1, "cache_tokens": 12_000, "sessions": 2}
    held = samples(agents(1), CROWDED, **changes, duration_s=3, warm_up_s=0)[1]
    assert held.ttft_s > held.held_s > 3


@pytest.mark.parametrize("policy", BASELINES)
def test_a_baseline_has_at_most_four_settings_and_each_runs(policy):
    scenario, trace = Scenario(policy, 2), agents(1, 2)
    settings = list(knobs_of(scenario))
    assert settings[0] == {}
    assert len({str(knobs) for knobs in settings}) == len(settings) <= 4
    assert {knob for knobs in settings for knob in knobs} == KNOBS.get(policy, set())
    assert all(run_once(trace, scenario, knobs).samples for knobs in settings)


def test_the_best_setting_is_reported():
    trace = trace_of([request(n / 10, n, 10, 50, shared=4) for n in range(30)])
    scenario = Scenario("ray-prefix", 4)
    best, default = simulate(trace, scenario), samples(trace, scenario)
    assert best.knobs
    assert best == run_once(trace, scenario, best.knobs)
    assert summarise(best.samples)["ttft_mean_s"] < summarise(default)["ttft_mean_s"] / 2


def test_a_closed_loop_goes_by_the_whole_turn_and_an_open_one_by_the_first_token():
    soon, brief = (Outcome({}, [Sample(0, *times, 1, 0, 1)], 0) for times in [(1, 9), (2, 3)])
    outcomes = [Outcome({}, [], 0), soon, brief]
    assert best_of(outcomes, Scenario()) is soon
    assert best_of(outcomes, Scenario(sessions=1)) is brief


@pytest.mark.parametrize(
    ("equal", "engine", "ram_tokens", "pulls"),
    [
        (False, "torch", 10**5, False),
        (True, "torch", 0, True),
        (True, "vllm", 0, False),
        (True, "vllm", 10**5, True),
    ],
)
def test_equal_replicas_pull_but_on_vllm_only_from_a_tier(equal, engine, ram_tokens, pulls):
    trace = trace_of([request(0, "a", 8), request(10, "a", 8)])
    changes = {"equal_replicas": equal, "engine": engine, "ram_tokens": ram_tokens}
    assert samples(trace, Scenario("round-robin", 2), **changes)[1].cached_tokens == 2048 * pulls


@pytest.mark.parametrize(
    ("equal", "engine", "order"),
    [(False, "torch", [0, 1, 2]), (True, "torch", [2, 0, 1]), (True, "vllm", [0, 2, 1])],
)
def test_equal_replicas_serve_short_first_but_vllm_finishes_a_prompt_it_began(equal, engine, order):
    trace = trace_of([request(0, "a", 100), request(0.1, "b", 100), request(0.2, "c", 10)])
    each = samples(trace, Scenario("round-robin", 1), equal_replicas=equal, engine=engine)
    assert sorted(range(3), key=lambda n: each[n].arrival_s + each[n].ttft_s) == order


@pytest.mark.parametrize("equal", [False, True])
def test_equal_replicas_lease_a_conversation_that_has_come_back(equal):
    turns = [request(time_s, "a", 4 + n) for n, time_s in enumerate([0, 1, 2, 9])]
    trace = trace_of(turns, [request(3 + n, n, 8) for n in range(5)])
    last = samples(trace, INSTANT, cache_tokens=20 * BLOCK, equal_replicas=equal)[-1]
    assert last.cached_tokens == 6 * BLOCK * equal


@pytest.mark.parametrize("policy", ["lmetric", "warmslot-routing"])
def test_equal_replicas_bring_no_admission(policy):
    each = samples(agents(8), CROWDED, policy=policy, equal_replicas=True, duration_s=60)
    assert {sample.held_s for sample in each} == {0}


def test_admission_gives_more_turns_to_more_agents_than_fit():
    held, free = (samples(agents(8), CROWDED, max_hold_s=limit) for limit in (120, 0))
    assert len(held) > 1.3 * len(free)


def test_admission_changes_nothing_where_there_is_room():
    roomy = replace(CROWDED, cache_tokens=300_000, duration_s=50)
    assert samples(agents(8), roomy) == samples(agents(8), roomy, max_hold_s=0)


def test_a_tier_keeps_what_the_device_cannot():
    scenario = replace(INSTANT, cache_tokens=4096, prefill_rate=20_000)
    rates = [summarise(samples(chats(20), scenario, ram_tokens=n))["hit_rate"] for n in (0, 10**6)]
    assert rates == [0, pytest.approx(4 / 17, abs=0.01)]


def test_leases_are_learned_for_the_kind_of_request_that_returns():
    scenario, trace = replace(INSTANT, policy="warmslot", cache_tokens=120_000), chats(400)
    learned, fixed = (
        summarise(samples(trace, scenario, without=frozenset(parts))[800:])["hit_rate"]
        for parts in ([], ["learning"])
    )
    assert fixed < 0.02
    assert learned > 0.2


def test_one_lru_cache_agrees_with_an_independent_model():
    trace = read_trace(public_data("mooncake/conversation.jsonl"))
    hit_rate = summarise(samples(trace, INSTANT, cache_tokens=2 * 10**6))["hit_rate"]
    assert hit_rate == pytest.approx(0.089, abs=0.015)


@pytest.mark.thorough
def test_a_client_that_marks_everything_costs_the_others_under_a_tenth_of_their_hits():
    trace = marked_by(read_trace(public_data("mooncake/conversation.jsonl")), 0.25)

    def others_hit_rate(**changes):
        samples = run_once(trace, Scenario(**changes), {}).samples
        return summarise([sample for sample in samples if not sample.is_marked])["hit_rate"]

    assert 0.9 < others_hit_rate() / others_hit_rate(cache_control_share=0) != 1


def test_each_of_several_ingresses_learns_from_all_requests_what_one_would(monkeypatch):
    def learned(ingresses):
        seen = defaultdict(Counter)

        def observe(learner, access, ending, capacity, now):
            seen[learner][access.turns, access.kind, access.num_blocks, ending] += 1

        monkeypatch.setattr("router.leasing.LeaseLearner.observe", observe)
        samples(agents(6), Scenario(replicas=2, prefill_rate=1e6, ingresses=ingresses))
        return list(seen.values())

    [alone] = learned(1)
    assert max(alone)[0] >= 12  # turns
    assert learned(4) == [alone] * 4
