"""A replica's share of this machine, whichever engine it runs."""

from deployments.config import Settings
from deployments.startup.machine import count_cores, free_memory


def count_threads(settings: Settings) -> int:
    return settings.threads or max(
        1, count_cores() // (settings.max_replicas or settings.replicas or 1)
    )


def cpu_kv_bytes(settings: Settings) -> int:
    return free_memory() // 3 // (settings.max_replicas or settings.replicas or 1)
