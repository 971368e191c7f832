"""What a replica measures of its requests and its engine."""

from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from cache.capacity import CapacityModel
from cache.events import Cleared, Event, Source
from cache.hashing import BlockHash
from cache.tiers.store import ChunkStore
from deployments.engines.interface import LocalEngine
from deployments.engines.lifecycle import ActiveRequest, RequestObserver
from deployments.engines.state import ReplicaState
from deployments.prometheus import TIER_BYTES, Metrics
from deployments.protocol import Delta, Part
from deployments.replica.gate import Gate
from deployments.replica.team_metrics import TeamMetrics
from deployments.replica.tier_metrics import TierMetrics
from router.misses import Cause
from router.slot_choice import Reason

_SOURCES = (*get_args(Source), "computed")


class ReplicaMetrics(RequestObserver):
    """Counted from events and deltas, so that they mean the same on any engine."""

    def __init__(
        self,
        metrics: Metrics,
        state: ReplicaState,
        store: ChunkStore,
        engine: LocalEngine,
        tiers: TierMetrics,
        teams: TeamMetrics,
        gate: Gate,
    ) -> None:
        self._teams, self._gate = teams, gate
        self._state, self._store, self._engine, self._tiers = state, store, engine, tiers
        self._capacity = CapacityModel(state.count_capacity(), state.hasher.block_size)
        state.log.listeners.append(self._on_event)
        self._missed = metrics.counter(
            "missed_tokens", "Computed prompt tokens, by cause.", cause=get_args(Cause)
        )
        self._rewritten = metrics.counter(
            "rewritten_tokens",
            "Tokens missed as `rewritten`, by what changed.",
            part=get_args(Part),
        )
        self.ahead = metrics.counter("prefill_ahead_tokens", "Tokens computed before their turn.")
        self._prompt_tokens = metrics.counter(
            "prompt_tokens", "Prompt tokens, by where their KV came from.", source=_SOURCES
        )
        self._generated = metrics.counter("generated_tokens", "Tokens generated.")
        self._selections = metrics.counter(
            "slot_selections", "Requests, by how their slot was chosen.", reason=get_args(Reason)
        )
        metrics.registry.register(self)

    def accepted(self, active: ActiveRequest) -> None:
        self._selections.labels(active.slot.reason).inc()

    def advanced(self, active: ActiveRequest, delta: Delta) -> None:
        self._generated.inc(len(delta.tokens))
        self._teams.count_tokens(active.request.team, generated=len(delta.tokens))
        if delta.start and active.request.is_new:  # As in `usage`, a prompt counts once.
            for source, num_tokens in delta.start.found.items():
                self._prompt_tokens.labels(source).inc(num_tokens)
            num_computed = len(active.request.prompt) - delta.start.cached_tokens
            self._prompt_tokens.labels("computed").inc(num_computed)
            cached = delta.start.cached_tokens
            self._teams.count_tokens(active.request.team, cached=cached, computed=num_computed)
            for cause, num_tokens in delta.start.missed.items():
                self._missed.labels(cause).inc(num_tokens)
            if rewritten := active.request.rewritten:
                self._rewritten.labels(rewritten.part).inc(delta.start.missed.get("rewritten", 0))
            with self._state.lock:
                self._capacity.request(active.request.hashes, len(active.request.prompt))

    def finished(self, chain: Sequence[BlockHash]) -> None:
        with self._state.lock:
            self._capacity.use(chain)
            self._tiers.use(chain)

    def collect(self) -> Iterator[Metric]:
        load, stats = self._engine.load(), self._engine.stats
        blocks = GaugeMetricFamily("warmslot_kv_blocks", "Device blocks.", labels=["state"])
        blocks.add_metric(["free"], load.free_blocks)
        blocks.add_metric(["cached"], load.cached_blocks)
        blocks.add_metric(["in_use"], load.used_blocks)
        yield blocks
        store = self._store
        held = GaugeMetricFamily(TIER_BYTES, "Bytes in a tier.", labels=["tier"])
        held.add_metric(["ram"], len(store.ram) * store.spec.num_bytes)
        held.add_metric(["disk"], store.disk.folder.num_bytes if store.disk else 0)
        yield held
        yield from self._engine.own_metrics()
        yield GaugeMetricFamily("warmslot_requests_running", "In the batch.", load.num_running)
        gated = self._gate.count_waiting()
        num_waiting = load.num_waiting + sum(gated.values())
        yield GaugeMetricFamily("warmslot_requests_waiting", "In the queue.", num_waiting)
        yield self._teams.waiting(gated)
        yield CounterMetricFamily(
            "warmslot_preemptions",
            "Requests sent back to the queue because blocks ran out.",
            stats.preemptions,
        )
        yield CounterMetricFamily(
            "warmslot_recomputed_tokens",
            "Tokens computed again after a preemption.",
            stats.recomputed_tokens,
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
        drafts.add_metric(["accepted"], stats.accepted_drafts)
        drafts.add_metric(["rejected"], stats.rejected_drafts)
        yield drafts

    def _on_event(self, event: Event) -> None:
        if event == Cleared("ram"):
            self._capacity.clear()
