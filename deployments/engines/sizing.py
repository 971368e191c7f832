"""A replica's share of this machine, whichever engine it runs."""

from collections.abc import Sequence

from deployments.config import Neighbours, Settings
from deployments.startup.machine import count_cores, free_memory


def find_neighbours(settings: Settings, models: Sequence[Settings]) -> Neighbours:
    others = [each for each in models if each is not settings and each.device == "cpu"]
    return Neighbours(
        sum(each.most_replicas * (each.threads or 0) for each in others),
        sum(each.most_replicas for each in others if not each.threads),
        sum(each.most_replicas for each in others if not each.kv_cache_tokens),
    )


def count_threads(settings: Settings) -> int:
    left = count_cores() - settings.neighbours.set_threads
    num_sharers = settings.most_replicas + settings.neighbours.without_threads
    return settings.threads or max(1, left // num_sharers)


def cpu_kv_bytes(settings: Settings) -> int:
    return free_memory() // 3 // (settings.most_replicas + settings.neighbours.without_kv_size)
