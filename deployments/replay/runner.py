"""Runs many simulations of one trace, in several processes, and none of them twice."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from rich.console import Console
from rich.progress import Progress

from deployments.replay.ceiling import Ceiling
from deployments.replay.report.sweep import Run
from deployments.replay.simulation.scenario import Scenario
from deployments.replay.simulation.simulator import Knobs, Outcome, best_of, knobs_of, run_once
from deployments.replay.trace import Trace

_Job = tuple[Scenario, Knobs]

_worker_trace: Trace  # A worker gets it once, since it can be large.


class Runner:
    def __init__(self, trace: Trace, num_workers: int) -> None:
        self._trace, self._num_workers = trace, num_workers
        self._pool: ProcessPoolExecutor | None = None
        self._outcomes: dict[Scenario, Outcome] = {}
        self._ceilings: dict[tuple[int, bool], Ceiling] = {}

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def run(self, scenarios: Sequence[Scenario]) -> list[Run]:
        """Run each at the best of its knobs. A run may come back without samples."""
        new = [s for s in dict.fromkeys(map(_essence, scenarios)) if s not in self._outcomes]
        outcomes = self._work(
            [(scenario, knobs) for scenario in new for knobs in knobs_of(scenario)]
        )
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            bar = progress.add_task("", total=len(new))
            for number, scenario in enumerate(new, 1):
                label = f"Simulating {scenario.policy}, replicas {scenario.replicas}"
                label += f" ({number} of {len(new)})"
                progress.update(bar, completed=number - 1, description=label)
                if not console.is_terminal:
                    console.out(label, highlight=False)
                tried = [next(outcomes) for _ in knobs_of(scenario)]
                self._outcomes[scenario] = best_of(tried, scenario)
        return [self._recall(scenario) for scenario in scenarios]

    def _work(self, jobs: Sequence[_Job]) -> Iterator[Outcome]:
        if min(self._num_workers, len(jobs)) <= 1:
            return (run_once(self._trace, *job) for job in jobs)
        # Forking is not safe here: the tokenizer and the progress bar have threads.
        self._pool = self._pool or ProcessPoolExecutor(
            self._num_workers, multiprocessing.get_context("spawn"), _start_worker, (self._trace,)
        )
        return self._pool.map(_run_in_worker, jobs)

    def _recall(self, scenario: Scenario) -> Run:
        outcome = self._outcomes[_essence(scenario)]
        key = scenario.cache_tokens, bool(scenario.sessions)
        if key not in self._ceilings:
            self._ceilings[key] = Ceiling(self._trace, scenario)
        ceiling = self._ceilings[key].of(outcome.samples)
        return Run(scenario, outcome.samples, outcome.rejected, outcome.knobs, ceiling)


def _essence(scenario: Scenario) -> Scenario:
    """A sweep of a setting need not repeat the policies that ignore it."""
    scenario = scenario if scenario.policy == "warmslot" else replace(scenario, ingresses=1)
    return scenario if "admission" in scenario.parts else replace(scenario, max_hold_s=0)


def _start_worker(trace: Trace) -> None:
    global _worker_trace
    _worker_trace = trace
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it without a traceback.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_in_worker(job: _Job) -> Outcome:
    return run_once(_worker_trace, *job)
