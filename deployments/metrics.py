"""The Prometheus metrics of a replica and of an ingress, and their merger into one page."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from cache.events import Event, Removed, Tier
from deployments.api.observer import Route
from deployments.engine.interface import Delta, LocalEngine
from deployments.engine.state import Visit
from router.similarity import Reason

_LATENCY = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 900)
_TOKEN_GAP = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ROUTING = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05)
_STATUSES = ("200", "400", "404", "413", "415", "499", "500", "503")
_SOURCES = ("device", "computed")


class _Metrics:
    """A private registry: the default one is shared with whatever else runs in the process."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()

    def counter(self, name: str, text: str, **labels: Iterable[str]) -> Counter:
        """Make a counter whose every known label value is exported from the start."""
        counter = Counter(f"warmslot_{name}", text, list(labels), registry=self.registry)
        for values in product(*labels.values()) if labels else ():
            counter.labels(*values)
        return counter

    def histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"warmslot_{name}", text, buckets=buckets, registry=self.registry)


class ReplicaMetrics(_Metrics):
    """Counted from events and deltas, so that they mean the same on any engine."""

    def __init__(self, engine: LocalEngine) -> None:
        super().__init__()
        self._engine = engine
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
        self.registry.register(self)

    def on_event(self, event: Event) -> None:
        if isinstance(event, Removed):
            self._evictions.labels(event.tier).inc(len(event.hashes))

    def on_accept(self, visit: Visit) -> None:
        self._selections.labels(visit.slot.reason).inc()

    def on_delta(self, visit: Visit, delta: Delta) -> None:
        self._generated.inc(len(delta.tokens))
        if delta.start:
            cached = delta.start.cached_tokens
            self._prompt_tokens.labels("device").inc(cached)
            self._prompt_tokens.labels("computed").inc(len(visit.request.prompt) - cached)

    def collect(self) -> Iterator[Metric]:
        load = self._engine.load()
        blocks = GaugeMetricFamily("warmslot_kv_blocks", "Device blocks.", labels=["state"])
        blocks.add_metric(["free"], load.free_blocks)
        blocks.add_metric(["cached"], load.cached_blocks)
        blocks.add_metric(["in_use"], load.used_blocks)
        yield blocks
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
