"""Every policy on the public traces, as Markdown: python -m benchmarks.simulated DATA_FOLDER"""

import argparse
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from deployments.replay.readers import read_trace
from deployments.replay.report.summary import summarise
from deployments.replay.simulation.scenario import BASELINES, POLICIES, Scenario
from deployments.replay.simulation.simulator import PARTS, simulate
from deployments.replay.trace import Trace

TRACES = {
    "conversation": "mooncake/conversation.jsonl",
    "synthetic": "mooncake/synthetic.jsonl",
    "claude-code": "claude-code",
}
# So quick that requests do not overlap, and only the order of eviction counts.
ONE_CACHE = Scenario(replicas=1, prefill_rate=1e7, step_s=1e-4)

Figures = dict[str, float]


def run(trace: Trace, scenario: Scenario) -> Figures:
    return summarise(simulate(trace, scenario))


def show(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{c:.3f}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def show_run(name: str, figures: Figures) -> None:
    show(name, *(figures[key] for key in ("hit_rate", "ttft_mean_s", "ttft_p50_s", "ttft_p99_s")))


def plot(results: dict[str, Figures], path: Path) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    titles = {"hit_rate": "Hit rate", "ttft_mean_s": "Mean TTFT, s", "ttft_p99_s": "p99 TTFT, s"}
    colours = ["tab:gray" if policy in BASELINES else "tab:orange" for policy in results]
    for axes, (key, title) in zip(figure.subplots(1, 3, sharey=True), titles.items(), strict=True):
        axes.barh(list(results), [figures[key] for figures in results.values()], color=colours)
        axes.set_title(f"{title} (simulated)")
    figure.axes[0].invert_yaxis()
    figure.savefig(path, dpi=80)


def compare(trace: Trace, plot_path: Path | None) -> None:
    show("Policy", "Hit rate", "Mean", "Median", "p99")
    headline = {policy: run(trace, Scenario(policy)) for policy in POLICIES}
    for policy, figures in headline.items():
        show_run(policy, figures)
    for part in PARTS:
        show_run(f"without {part}", run(trace, Scenario(without=frozenset([part]))))
    if plot_path:
        plot(headline, plot_path)


def one_cache(traces: dict[str, Trace]) -> None:
    show("Trace", "Tokens", "LRU", "warmslot")
    for name, trace in traces.items():
        for millions in (1, 2, 4) if name == "conversation" else (1,):
            ours = replace(ONE_CACHE, cache_tokens=millions * 10**6)
            scenarios = replace(ours, policy="round-robin"), ours
            show(
                name, f"{millions}M", *(run(trace, scenario)["hit_rate"] for scenario in scenarios)
            )


def scale(traces: dict[str, Trace]) -> None:
    show("Trace", "Replicas", "warmslot", "Routing alone", "Best baseline", "Its mean")
    for name, trace in traces.items():
        for replicas in (4, 32) if name == "conversation" else (4, 8, 32):
            scenarios = {p: Scenario(p, replicas, speedup=replicas / 8) for p in POLICIES}
            means = {
                policy: run(trace, scenario)["ttft_mean_s"]
                for policy, scenario in scenarios.items()
            }
            best = min(BASELINES, key=means.__getitem__)
            show(name, replicas, means["warmslot"], means["warmslot-routing"], best, means[best])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--traces", nargs="+", choices=TRACES, default=list(TRACES))
    parser.add_argument("--plot", type=Path, help="a PNG for the first table")
    arguments = parser.parse_args()
    traces = {name: read_trace(arguments.data / TRACES[name]) for name in arguments.traces}
    if "conversation" in traces:
        compare(traces["conversation"], arguments.plot)
    one_cache(traces)
    scale(traces)


if __name__ == "__main__":
    main()
