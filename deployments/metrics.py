"""The Prometheus metrics of a replica and of an ingress, and their merger into one page."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import TypeVar, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from cache.events import Event, Removed, Source, Tier
from deployments.api.observer import Route
from deployments.engine.interface import Delta, LocalEngine
from deployments.engine.state import Visit
from router.similarity import Reason

TIER_BYTES = "warmslot_kv_tier_bytes"
_LATENCY = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 900)
_TOKEN_GAP = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ROUTING = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05)
_STATUSES = ("200", "400", "404", "413", "415", "499", "500", "503")
_SOURCES = (*get_args(Source), "computed")
_STORES = ("ram", "disk")
_SAVE_TOKENS = (1, 16, 64, 128, 256, 512, 1024, 4096)


_Family = TypeVar("_Family", Counter, Histogram)


def _at_zero(family: _Family, labels: dict[str, Iterable[str]]) -> _Family:
    """Export every known label value from the start."""
    for values in product(*labels.values()) if labels else ():
        family.labels(*values)
    return family


class _Metrics:
    """A private registry: the default one is shared with whatever else runs in the process."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()

    def counter(self, name: str, text: str, **labels: Iterable[str]) -> Counter:
        counter = Counter(f"warmslot_{name}", text, list(labels), registry=self.registry)
        return _at_zero(counter, labels)

    def histogram(
        self, name: str, text: str, buckets: tuple[float, ...], **labels: Iterable[str]
    ) -> Histogram:
        histogram = Histogram(
            f"warmslot_{name}", text, list(labels), buckets=buckets, registry=self.registry
        )
        return _at_zero(histogram, labels)


class ReplicaMetrics(_Metrics):
    """Counted from events and deltas, so that they mean the same on any engine."""

    def __init__(self, blocks_per_chunk: int) -> None:
        super().__init__()
        self._blocks_per_chunk = blocks_per_chunk
        self._evictions = self.counter(
            "kv_evictions", "Blocks evicted to make room.", tier=get_args(Tier)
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

    def watch(self, engine: LocalEngine) -> None:
        self._engine = engine
        self.registry.register(self)

    def saved(self, tier: Tier, num_tokens: int) -> None:
        self._saves.labels(tier).inc()
        self._save_tokens.labels(tier).observe(num_tokens)
        self._single_token_saves.labels(tier).inc(num_tokens == 1)

    def dropped(self, tier: Tier) -> None:
        self._dropped_saves.labels(tier).inc()

    def load_failed(self, source: Source) -> None:
        self._load_failures.labels(source).inc()

    def on_event(self, event: Event) -> None:
        if isinstance(event, Removed) and event.evicted:
            width = 1 if event.tier == "device" else self._blocks_per_chunk
            self._evictions.labels(event.tier).inc(len(event.hashes) * width)

    def on_accept(self, visit: Visit) -> None:
        self._selections.labels(visit.slot.reason).inc()

    def on_delta(self, visit: Visit, delta: Delta) -> None:
        self._generated.inc(len(delta.tokens))
        if delta.start and not visit.request.follows:  # As in `usage`, a prompt counts once.
            for source, num_tokens in delta.start.found.items():
                self._prompt_tokens.labels(source).inc(num_tokens)
            num_computed = len(visit.request.prompt) - delta.start.cached_tokens
            self._prompt_tokens.labels("computed").inc(num_computed)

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


class IngressMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__()
        self._requests = self.counter(
            "requests", "Generation requests ended.", route=get_args(Route), status=_STATUSES
        )
        self._first_token = self.histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _LATENCY
        )
        self._inter_token = self.histogram(
            "inter_token_seconds", "From one token to the next.", _TOKEN_GAP
        )
        self._duration = self.histogram("request_seconds", "From arrival to the end.", _LATENCY)
        self.routing = self.histogram("routing_seconds", "Choosing replica and slot.", _ROUTING)

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def next_tokens(self, seconds_each: float, count: int) -> None:
        for _ in range(count):
            self._inter_token.observe(seconds_each)

    def finished(self, route: Route, status: int, seconds: float) -> None:
        self._requests.labels(route, str(status)).inc()
        self._duration.observe(seconds)


def share_folder(families: Iterable[Metric], num_sharers: int) -> None:
    """Leave a replica its part of a shared folder's size, so that sums over replicas are true."""
    for family in families:
        if family.name == TIER_BYTES:
            family.samples = [
                s._replace(value=s.value / num_sharers) if s.labels["tier"] == "disk" else s
                for s in family.samples
            ]


class MetricsPage:
    """The families of several processes as one, each process's samples under its own label."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, families: Iterable[Metric], **labels: str) -> None:
        for family in families:
            empty = Metric(family.name, family.documentation, family.type)
            self._families.setdefault(family.name, empty).samples += [
                sample._replace(labels=sample.labels | labels)
                for sample in family.samples
                if sample.name != f"{family.name}_created"
            ]

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def render(self) -> bytes:
        return generate_latest(self)
