"""What a replica measures of its tiers: saves, failed loads and evictions."""

import time
from collections.abc import Sequence
from itertools import repeat
from typing import get_args

from cache.bookkeeping import Bookkeeping
from cache.events import Cleared, Event, Removed, Source, Stored, Tier
from cache.hashing import BlockHash
from deployments.prometheus import Metrics

_AGES = (1, 5, 15, 30, 60, 120, 300, 600, 1800, 3600, 14400, 86400)
_SAVE_TOKENS = (1, 16, 64, 128, 256, 512, 1024, 4096)
_STORES = ("ram", "disk")


class TierMetrics:
    """A `TierObserver`. To give the age at eviction, it keeps a time for all that a tier holds."""

    def __init__(self, metrics: Metrics, bookkeeping: Bookkeeping, blocks_per_chunk: int) -> None:
        self._lock = bookkeeping.lock
        self._blocks_per_chunk = blocks_per_chunk
        self._last_used: dict[Tier, dict[BlockHash, float]] = {tier: {} for tier in get_args(Tier)}
        self._unread: dict[Tier, set[BlockHash]] = {tier: set() for tier in get_args(Tier)}
        self._evictions = metrics.counter(
            "kv_evictions", "Blocks evicted to make room.", tier=get_args(Tier)
        )
        self._ages = metrics.histogram(
            "kv_eviction_age_seconds", "From last use to eviction.", _AGES, tier=get_args(Tier)
        )
        self._unread_evictions = metrics.counter(
            "kv_unread_evictions", "Chunks evicted before any load.", tier=_STORES
        )
        self._saves = metrics.counter("kv_saves", "Writes to a tier.", tier=_STORES)
        self._single_token_saves = metrics.counter(
            "kv_single_token_saves", "Writes that held one token.", tier=_STORES
        )
        self._short_saves = metrics.counter(
            "kv_short_saves", "Writes of less than a chunk.", tier=_STORES
        )
        self._save_tokens = metrics.histogram(
            "kv_save_tokens", "Tokens in each write.", _SAVE_TOKENS, tier=_STORES
        )
        self._dropped_saves = metrics.counter(
            "kv_dropped_saves", "Saves lost to a full queue or a failing folder.", tier=_STORES
        )
        self._load_failures = metrics.counter(
            "kv_load_failures", "Chunks that were damaged, gone or late.", tier=(*_STORES, "peer")
        )
        bookkeeping.log.listeners.append(self._on_event)

    def saved(self, tier: Tier, key: BlockHash, num_tokens: int) -> None:
        with self._lock:
            self._unread[tier].add(key)
        self._saves.labels(tier).inc()
        self._save_tokens.labels(tier).observe(num_tokens)
        self._single_token_saves.labels(tier).inc(num_tokens == 1)

    def short_save(self, tier: Tier, num_tokens: int) -> None:
        self._short_saves.labels(tier).inc()
        self._single_token_saves.labels(tier).inc(num_tokens == 1)

    def loaded(self, tier: Tier, key: BlockHash) -> None:
        with self._lock:
            self._unread[tier].discard(key)

    def dropped(self, tier: Tier) -> None:
        self._dropped_saves.labels(tier).inc()

    def load_failed(self, source: Source) -> None:
        self._load_failures.labels(source).inc()

    def use(self, chain: Sequence[BlockHash]) -> None:
        """Call with the lock held."""
        now, width = time.monotonic(), self._blocks_per_chunk
        for tier, last_used in self._last_used.items():
            keys = chain if tier == "device" else chain[width - 1 :: width]
            last_used.update(zip(filter(last_used.__contains__, keys), repeat(now)))

    def _on_event(self, event: Event) -> None:
        now = time.monotonic()
        match event:
            case Stored():
                self._last_used[event.tier].update(dict.fromkeys(event.hashes, now))
            case Removed():
                self._remove(event, now)
            case Cleared():
                self._last_used[event.tier].clear()
                self._unread[event.tier].clear()

    def _remove(self, event: Removed, now: float) -> None:
        times = [self._last_used[event.tier].pop(block, None) for block in event.hashes]
        unread = self._unread[event.tier].intersection(event.hashes)
        self._unread[event.tier] -= unread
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
