"""Adds up what a local server's models need, so that too much fails at once and with the sum."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from deployments.config import Settings, StartupError
from deployments.startup.machine import count_cores, free_memory


class Demand(NamedTuple):
    settings: Settings
    weight_bytes: int
    kv_bytes: int  # of one replica, if its size is set

    @property
    def gpus(self) -> int:
        each = self.settings.num_workers * (self.settings.device == "cuda")
        return each * (self.settings.replicas or 1)

    @property
    def cores(self) -> int:
        return (self.settings.threads or 0) * self.settings.most_replicas

    @property
    def gibibytes(self) -> float:
        """The least that it takes. Replicas on a CPU may share their weights."""
        on_cpu, count = self.settings.device == "cpu", self.settings.most_replicas
        each = self.settings.ram_cache + self.kv_bytes * on_cpu
        return (self.weight_bytes * on_cpu + count * each) / 2**30


def check_demands(demands: Sequence[Demand], num_gpus: int) -> None:
    if len(demands) == 1:  # One model may overbook the cores, and touches its tiers only slowly.
        if demands[0].gpus > num_gpus:
            raise StartupError(
                f"device=cuda needs {demands[0].gpus} GPUs, and there are {num_gpus}"
            )
        return

    def check(need: Callable[[Demand], float], there_is: float, unit: str, remedy: str) -> None:
        if (total := sum(map(need, demands))) > there_is:
            parts = [
                f"{round(need(d), 1):g} for {d.settings.public_name}" for d in demands if need(d)
            ]
            raise StartupError(
                f"the models need {round(total, 1):g} {unit} ({' + '.join(parts)}), "
                f"and there are {round(there_is, 1):g}: lower {remedy}"
            )

    check(lambda each: each.gpus, num_gpus, "GPUs", "replicas")
    check(lambda each: each.cores, count_cores(), "cores", "threads or replicas")
    sizes = "ram_cache, kv_cache_tokens or replicas"
    check(lambda each: each.gibibytes, free_memory() / 2**30, "GiB of free memory", sizes)
