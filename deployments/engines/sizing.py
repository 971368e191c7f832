"""A replica's share of this machine, whichever engine it runs."""

import logging

from cache.tiers.interface import ChunkSpec, TierObserver
from cache.tiers.store import ChunkStore
from deployments.config import Settings
from deployments.engines.state import ReplicaState
from deployments.startup.machine import count_cores, free_memory

logger = logging.getLogger(__name__)


def count_threads(settings: Settings) -> int:
    return settings.threads or max(
        1, count_cores() // (settings.max_replicas or settings.replicas or 1)
    )


def cpu_kv_bytes(settings: Settings) -> int:
    return free_memory() // 3 // (settings.max_replicas or settings.replicas or 1)


def open_store(
    settings: Settings, state: ReplicaState, observer: TierObserver, spec: ChunkSpec
) -> ChunkStore:
    for name in ("ram_cache", "disk_cache"):
        if 0 < getattr(settings, name) < spec.num_bytes:
            logger.warning("%s holds nothing: one chunk takes %d bytes", name, spec.num_bytes)
    return ChunkStore(spec, settings.tier_limits, state.lock, state.log, state.leases, observer)
