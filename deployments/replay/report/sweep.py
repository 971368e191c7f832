"""Several simulations of one trace, and how their scenarios differ."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from deployments.replay.report.summary import Sample, summarise
from deployments.replay.report.table import cell, heading
from deployments.replay.simulation.scenario import Scenario


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    samples: Sequence[Sample]  # at least one
    rejected: int  # requests too large for one replica's cache

    def settings(self) -> dict[str, Any]:
        return asdict(self.scenario) | {"without": sorted(self.scenario.without)}

    def figures(self) -> dict[str, Any]:
        return {**summarise(self.samples), "rejected": self.rejected}


def varied_settings(runs: Sequence[Run]) -> list[str]:
    """Name the settings that are not the same in every run."""
    first, *others = (run.settings() for run in runs)
    return [name for name in first if any(other[name] != first[name] for other in others)]


def describe(run: Run, names: Sequence[str]) -> str:
    settings = run.settings()
    return "; ".join(f"{heading(name)} {cell(name, settings[name])}" for name in names)


def describe_shared(runs: Sequence[Run]) -> str:
    """Describe the settings that `brief_rows` leaves out."""
    shown = {"policy", *varied_settings(runs)}
    given = [name for name, value in runs[0].settings().items() if value != []]
    return describe(runs[0], [name for name in given if name not in shown])


def brief_rows(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return each run's figures, after the settings that tell it from the others."""
    names = ["policy", *varied_settings(runs)]
    return [{name: run.settings()[name] for name in names} | run.figures() for run in runs]
