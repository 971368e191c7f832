"""How long evicted blocks had gone unused, and which saves were never of use."""

from collections.abc import Sequence
from typing import get_args

from cache.events import Cleared, Event, Removed, Stored, Tier
from cache.hashing import BlockHash
from deployments.prometheus import Metrics

_AGES = (1, 5, 15, 30, 60, 120, 300, 600, 1800, 3600, 14400, 86400)


class Lifetimes:
    """Keeps one time for each thing that a tier holds. Call it with the replica's lock held."""

    def __init__(self, metrics: Metrics, blocks_per_chunk: int) -> None:
        self._blocks_per_chunk = blocks_per_chunk
        self._last_used: dict[Tier, dict[BlockHash, float]] = {tier: {} for tier in get_args(Tier)}
        self.unread: dict[Tier, set[BlockHash]] = {tier: set() for tier in get_args(Tier)}
        self._evictions = metrics.counter(
            "kv_evictions", "Blocks evicted to make room.", tier=get_args(Tier)
        )
        self._ages = metrics.histogram(
            "kv_eviction_age_seconds", "From last use to eviction.", _AGES, tier=get_args(Tier)
        )
        self._unread_evictions = metrics.counter(
            "kv_unread_evictions", "Chunks evicted before any load.", tier=("ram", "disk")
        )

    def use(self, chain: Sequence[BlockHash], now: float) -> None:
        for last_used in self._last_used.values():
            last_used.update(dict.fromkeys(last_used.keys() & chain, now))

    def on_event(self, event: Event, now: float) -> None:
        match event:
            case Stored():
                self._last_used[event.tier].update(dict.fromkeys(event.hashes, now))
            case Removed():
                self._remove(event, now)
            case Cleared():
                self._last_used[event.tier].clear()
                self.unread[event.tier].clear()

    def _remove(self, event: Removed, now: float) -> None:
        times = [self._last_used[event.tier].pop(block, None) for block in event.hashes]
        unread = self.unread[event.tier].intersection(event.hashes)
        self.unread[event.tier] -= unread
        if not event.evicted:
            return
        width = 1 if event.tier == "device" else self._blocks_per_chunk
        self._evictions.labels(event.tier).inc(len(event.hashes) * width)
        if unread:
            self._unread_evictions.labels(event.tier).inc(len(unread))
        ages = self._ages.labels(event.tier)
        for last_used in times * width:
            if last_used is not None:
                ages.observe(now - last_used)
