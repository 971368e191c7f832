"""Every policy on the public traces, as Markdown: python -m benchmarks.simulated DATA_FOLDER"""

import argparse
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from multiprocessing import Pool
from pathlib import Path

from deployments.api.cache_controls import LONGEST_SECONDS
from deployments.replay.options import list_scenarios
from deployments.replay.profiles import read_profile
from deployments.replay.readers import read_trace
from deployments.replay.report.summary import summarise
from deployments.replay.simulation.scenario import AGENT_AWARE, PARTS, ROUTERS, Scenario
from deployments.replay.simulation.simulator import Knobs, Outcome, best_of, knobs_of, run_once
from deployments.replay.trace import Trace

CHAT, AGENTS = "mooncake/conversation.jsonl", "claude-code"
COLLAPSED = 0.4  # a hit rate
# So quick that requests do not overlap, and only the order of eviction counts.
ONE_CACHE = Scenario(replicas=1, prefill_rate=1e7, step_s=1e-4)

Figures = dict[str, float]
_read = cache(read_trace)


def _run(path: Path, job: tuple[Scenario, Knobs]) -> Outcome:
    return run_once(_read(path), *job)


def run_all(path: Path, scenarios: Sequence[Scenario]) -> Iterator[Figures]:
    """Yield the figures of each scenario, at the best of its policy's knobs."""
    jobs = [(scenario, knobs) for scenario in scenarios for knobs in knobs_of(scenario)]
    with Pool() as pool:
        outcomes = pool.imap(partial(_run, path), jobs)
        for scenario in scenarios:
            best = best_of([next(outcomes) for _ in knobs_of(scenario)], scenario)
            seconds = scenario.duration_s - scenario.warm_up_s if scenario.sessions else None
            yield summarise(best.samples, seconds)


def show(*cells: object) -> None:
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def chat(arguments: argparse.Namespace) -> None:
    """Every router gets our replicas."""
    keys = ("hit_rate", "ttft_mean_s", "ttft_p99_s", "total_mean_s")
    policies = ("warmslot", *ROUTERS, "smetric", "round-robin")
    scenarios = [Scenario(policy, equal_replicas=True) for policy in policies]
    scenarios += [Scenario(without=frozenset([part])) for part in PARTS]
    show("Policy", *keys)
    for scenario, figures in zip(scenarios, run_all(arguments.data / CHAT, scenarios), strict=True):
        show(" without ".join([scenario.policy, *scenario.without]), *map(figures.get, keys))


def one_cache(arguments: argparse.Namespace) -> None:
    show("Tokens", "LRU", "warmslot")
    for millions in (1, 2, 4):
        ours = replace(ONE_CACHE, cache_tokens=millions * 10**6)
        both = run_all(arguments.data / CHAT, [replace(ours, policy="round-robin"), ours])
        show(f"{millions}M", *(figures["hit_rate"] for figures in both))


def agents(arguments: argparse.Namespace) -> None:
    """The agent-aware schedulers are run where the best of the routers has collapsed."""
    [cluster] = list_scenarios(["warmslot"], [], {}, read_profile("qwen3-32b-tp2"))
    cluster = replace(cluster, equal_replicas=arguments.equal_replicas)
    keys = ("total_mean_s", "hit_rate", "ttft_p99_s", "turns_per_s")

    def compare(scenario: Scenario, policies: Sequence[str]) -> Figures:
        scenarios = [replace(scenario, policy=policy) for policy in policies]
        results = dict(zip(policies, run_all(arguments.data / AGENTS, scenarios), strict=True))
        for policy, figures in results.items():
            show(scenario.ram_tokens, scenario.sessions, policy, *map(figures.get, keys))
        return min((results[p] for p in results if p != "warmslot"), key=lambda f: f[keys[0]])

    show("RAM", "Conversations", "Policy", *keys)
    for ram_tokens in arguments.ram_tokens:
        num_collapsed = 0
        for sessions in arguments.sessions:
            scenario = replace(cluster, ram_tokens=ram_tokens, sessions=sessions)
            if compare(scenario, ["warmslot", *ROUTERS])["hit_rate"] < COLLAPSED:
                num_collapsed += 1
                if num_collapsed <= 2:
                    compare(scenario, AGENT_AWARE)


def marked_by(trace: Trace, share: float) -> Trace:
    """Give a share of the conversations to a client that asks to keep everything for a day."""
    rng, is_greedy, requests = random.Random(0), dict[str | None, bool](), []
    for request in trace.requests:
        is_greedy[request.name] = is_greedy.get(request.follows, rng.random() < share)
        requests.append(replace(request, keep_s=LONGEST_SECONDS * is_greedy[request.name]))
    return replace(trace, requests=requests)


def _others_hit_rate(path: Path, job: tuple[float, Scenario]) -> float:
    samples = run_once(marked_by(_read(path), job[0]), job[1], {}).samples
    return summarise([sample for sample in samples if not sample.is_marked])["hit_rate"]


def marks(arguments: argparse.Namespace) -> None:
    """The others' hit rate, with the marks ignored, within their share, and with no limit."""
    [busy] = list_scenarios(["warmslot"], [], {}, read_profile("qwen3-32b-tp2"))
    limits = 0, busy.cache_control_share, 1
    counts = 64, *range(124, 133, 2)  # One run of a crowded cluster says little.
    cases = [(CHAT, Scenario()), *((AGENTS, replace(busy, sessions=n)) for n in counts)]
    show("Trace", "Conversations", "Greedy share", *limits)
    for (name, scenario), share in product(cases, (0.25, 0.5)):
        jobs = [(share, replace(scenario, cache_control_share=limit)) for limit in limits]
        with Pool() as pool:
            hit_rates = pool.map(partial(_others_hit_rate, arguments.data / name), jobs)
        show(name, scenario.sessions, share, *hit_rates)


def ingresses(arguments: argparse.Namespace) -> None:
    """Each request goes to any of the ingresses."""
    [busy] = list_scenarios(["warmslot"], [], {}, read_profile("qwen3-32b-tp2"))
    cases = [(CHAT, Scenario()), *((AGENTS, replace(busy, sessions=n)) for n in (64, 128))]
    keys = ("hit_rate", "total_mean_s", "ttft_p99_s")
    show("Trace", "Conversations", "Ingresses", *keys)
    for name, scenario in cases:
        runs = [replace(scenario, ingresses=count) for count in (1, 2, 4)]
        for run, figures in zip(runs, run_all(arguments.data / name, runs), strict=True):
            show(name, run.sessions, run.ingresses, *map(figures.get, keys))


def main() -> None:
    tables = {"chat": chat, "one-cache": one_cache, "agents": agents, "marks": marks}
    tables["ingresses"] = ingresses
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--sessions", nargs="+", type=int, default=range(32, 193, 32))
    parser.add_argument("--ram-tokens", nargs="+", type=int, default=[0, 10**6])
    parser.add_argument("--equal-replicas", action="store_true", help="for the agents too")
    arguments = parser.parse_args()
    for name in arguments.tables:
        tables[name](arguments)


if __name__ == "__main__":
    main()
