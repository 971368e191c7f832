"""What a replica measures."""

import time
from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from cache.capacity import CapacityModel
from cache.events import Cleared, Event, Source, Tier
from cache.hashing import BlockHash
from deployments.engines.state import ReplicaState, Visit
from deployments.prometheus import Metrics
from deployments.protocol import Delta, LocalEngine
from deployments.replica.tier_metrics import Lifetimes
from router.misses import Cause
from router.slot_choice import Reason

TIER_BYTES = "warmslot_kv_tier_bytes"
_SOURCES = (*get_args(Source), "computed")
_STORES = ("ram", "disk")
_SAVE_TOKENS = (1, 16, 64, 128, 256, 512, 1024, 4096)


class ReplicaMetrics(Metrics):
    """Counted from events and deltas, so that they mean the same on any engine."""

    def __init__(self, state: ReplicaState) -> None:
        super().__init__()
        self._state = state
        self._lifetimes = Lifetimes(self, state.planner.width)
        self._capacity = CapacityModel(1, state.hasher.block_size)  # until `watch` knows the size
        self._missed = self.counter(
            "missed_tokens", "Computed prompt tokens, by cause.", cause=get_args(Cause)
        )
        self._prompt_tokens = self.counter(
            "prompt_tokens", "Prompt tokens, by where their KV came from.", source=_SOURCES
        )
        self._generated = self.counter("generated_tokens", "Tokens generated.")
        self._selections = self.counter(
            "slot_selections", "Requests, by how their slot was chosen.", reason=get_args(Reason)
        )
        self._saves = self.counter("kv_saves", "Writes to a tier.", tier=_STORES)
        self._single_token_saves = self.counter(
            "kv_single_token_saves", "Writes that held one token.", tier=_STORES
        )
        self._save_tokens = self.histogram(
            "kv_save_tokens", "Tokens in each write.", _SAVE_TOKENS, tier=_STORES
        )
        self._dropped_saves = self.counter(
            "kv_dropped_saves", "Saves lost to a full queue or a failing folder.", tier=_STORES
        )
        self._load_failures = self.counter(
            "kv_load_failures", "Chunks that were damaged, gone or late.", tier=(*_STORES, "peer")
        )
        state.log.listeners.append(self._on_event)

    def watch(self, engine: LocalEngine) -> None:
        self._engine = engine
        self._capacity = CapacityModel(self._state.capacity, self._state.hasher.block_size)
        self.registry.register(self)

    def saved(self, tier: Tier, key: BlockHash, num_tokens: int) -> None:
        with self._state.lock:
            self._lifetimes.unread[tier].add(key)
        self._saves.labels(tier).inc()
        self._save_tokens.labels(tier).observe(num_tokens)
        self._single_token_saves.labels(tier).inc(num_tokens == 1)

    def loaded(self, tier: Tier, key: BlockHash) -> None:
        with self._state.lock:
            self._lifetimes.unread[tier].discard(key)

    def dropped(self, tier: Tier) -> None:
        self._dropped_saves.labels(tier).inc()

    def load_failed(self, source: Source) -> None:
        self._load_failures.labels(source).inc()

    def on_accept(self, visit: Visit) -> None:
        self._selections.labels(visit.slot.reason).inc()

    def on_delta(self, visit: Visit, delta: Delta) -> None:
        self._generated.inc(len(delta.tokens))
        if delta.start and visit.request.is_new:  # As in `usage`, a prompt counts once.
            for source, num_tokens in delta.start.found.items():
                self._prompt_tokens.labels(source).inc(num_tokens)
            num_computed = len(visit.request.prompt) - delta.start.cached_tokens
            self._prompt_tokens.labels("computed").inc(num_computed)
            for cause, num_tokens in delta.start.missed.items():
                self._missed.labels(cause).inc(num_tokens)
            with self._state.lock:
                self._capacity.request(visit.request.hashes, len(visit.request.prompt))

    def on_finish(self, chain: Sequence[BlockHash]) -> None:
        with self._state.lock:
            self._capacity.use(chain)
            self._lifetimes.use(chain, time.monotonic())

    def collect(self) -> Iterator[Metric]:
        load = self._engine.load()
        blocks = GaugeMetricFamily("warmslot_kv_blocks", "Device blocks.", labels=["state"])
        blocks.add_metric(["free"], load.free_blocks)
        blocks.add_metric(["cached"], load.cached_blocks)
        blocks.add_metric(["in_use"], load.used_blocks)
        yield blocks
        store = self._engine.store
        held = GaugeMetricFamily(TIER_BYTES, "Bytes in a tier.", labels=["tier"])
        held.add_metric(["ram"], len(store.ram) * store.spec.num_bytes)
        held.add_metric(["disk"], store.disk.folder.num_bytes if store.disk else 0)
        yield held
        yield from self._engine.own_metrics()
        yield GaugeMetricFamily("warmslot_requests_running", "In the batch.", load.num_running)
        yield GaugeMetricFamily("warmslot_requests_waiting", "In the queue.", load.num_waiting)
        yield CounterMetricFamily(
            "warmslot_preemptions",
            "Requests sent back to the queue because blocks ran out.",
            self._engine.num_preemptions,
        )
        yield CounterMetricFamily(
            "warmslot_recomputed_tokens",
            "Tokens computed again after a preemption.",
            self._state.num_recomputed,
        )
        missed = CounterMetricFamily(
            "warmslot_capacity_missed_tokens",
            "Prompt tokens that an LRU cache of so many times the size would miss.",
            labels=["scale"],
        )
        for scale, num_tokens in self._capacity.missed_tokens.items():
            missed.add_metric([str(scale)], num_tokens)
        yield missed
        drafts = CounterMetricFamily("warmslot_draft_tokens", "Tokens guessed.", labels=["outcome"])
        for outcome, count in self._state.drafts.items():
            drafts.add_metric([outcome], count)
        yield drafts

    def _on_event(self, event: Event) -> None:
        self._lifetimes.on_event(event, time.monotonic())
        if event == Cleared("ram"):
            self._capacity.clear()
