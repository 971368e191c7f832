"""Several simulations of one trace, and how their scenarios differ."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, get_args

from deployments.replay.report.summary import Sample, summarise
from deployments.replay.report.table import cell, heading
from deployments.replay.simulation.scenario import Scenario
from router.misses import Cause

# A trace has no messages in which to see a rewrite.
CAUSES: tuple[Cause, ...] = tuple(cause for cause in get_args(Cause) if cause != "rewritten")

_SHOWN = (
    *("requests", "hit_rate", "hit_ceiling", "ttft_mean_s", "ttft_p50_s", "ttft_p99_s"),
    *("total_mean_s", "total_p99_s", "inter_token_mean_s", "turns_per_s", "output_tokens_per_s"),
)
_SHOWN_IF_ANY = ("held_mean_s", "rejected")
_SILENT_IF_OFF = ("without", "equal_replicas", "step_s", "ram_tokens", "disk_tokens")


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    samples: Sequence[Sample]
    rejected: int  # requests too large for one replica's cache
    knobs: Mapping[str, Any]  # a baseline's best setting, where it is not the default
    hit_ceiling: float

    @cached_property
    def settings(self) -> dict[str, Any]:
        return asdict(self.scenario) | {"without": sorted(self.scenario.without)}

    @cached_property
    def figures(self) -> dict[str, Any]:
        """There must be a sample."""
        scenario, samples = self.scenario, self.samples
        seconds = scenario.duration_s - scenario.warm_up_s if scenario.sessions else None
        num_tokens = sum(sample.prompt_tokens for sample in samples)
        return {
            **summarise(samples, seconds),
            "rejected": self.rejected,
            "held_mean_s": fmean(sample.held_s for sample in samples),
            "held_max_s": max(sample.held_s for sample in samples),
            "knobs": dict(self.knobs),
            "missed": {c: sum(s.missed.get(c, 0) for s in samples) / num_tokens for c in CAUSES},
            "hit_ceiling": self.hit_ceiling,
        }

    @property
    def row(self) -> dict[str, Any]:
        return self.settings | self.figures


def varied_settings(runs: Sequence[Run]) -> list[str]:
    """Name the settings that are not the same in every run."""
    first, *others = (run.settings for run in runs)
    return [name for name in first if any(other[name] != first[name] for other in others)]


def swept_settings(runs: Sequence[Run]) -> list[str]:
    return [name for name in varied_settings(runs) if name not in ("policy", "without")]


def lines_along(runs: Sequence[Run], along: str) -> dict[str, dict[str, list[Run]]]:
    """Group runs by a description of the other sweeps, then by policy, in order of one setting."""
    others = [name for name in swept_settings(runs) if name != along]
    groups: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(runs, key=lambda run: run.settings[along]):
        groups[describe(run, others)][run.scenario.policy].append(run)
    return groups


def describe(run: Run, names: Sequence[str]) -> str:
    settings = dict(run.settings)
    # The prefill rate stands in for `token_s`.
    settings["profile"] = {k: v for k, v in settings["profile"].items() if v and k != "token_s"}
    return "; ".join(f"{heading(name)} {cell(name, settings[name])}" for name in names)


def describe_shared(runs: Sequence[Run]) -> str:
    """Describe the settings that `brief_rows` leaves out, if they bear on some run."""
    shown = {"policy", *varied_settings(runs)}
    names = [name for name in runs[0].settings if any(_applies(name, run) for run in runs)]
    return describe(runs[0], [name for name in names if name not in shown])


def _applies(name: str, run: Run) -> bool:
    scenario = run.scenario
    match name:
        case "sessions" | "duration_s" | "warm_up_s" | "max_think_s" | "seed":
            return bool(scenario.sessions)
        case "profile":
            return any(v for k, v in run.settings[name].items() if k != "token_s")
        case "ram_rate" | "disk_rate":
            return bool(run.settings[name] and run.settings[name.replace("rate", "tokens")])
        case "copy_rate":
            return "pulls" in scenario.parts or bool(scenario.ram_tokens or scenario.disk_tokens)
        case "max_hold_s":
            return "admission" in scenario.parts
        case "speedup" | "ingresses":
            return bool(run.settings[name] != 1)
    return name not in _SILENT_IF_OFF or bool(run.settings[name])


def brief_rows(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return each run's main figures, after the settings that tell it from the others."""
    names = ["policy", *varied_settings(runs), *_SHOWN]
    names += [name for name in _SHOWN_IF_ANY if any(run.figures[name] for run in runs)]
    return [{name: row[name] for name in names} for row in (run.row for run in runs)]
