"""What an ingress measures."""

from typing import get_args

from prometheus_client import Gauge

from deployments.api.jobs import Route
from deployments.ingress.request_log import Refusal
from deployments.prometheus import LATENCY, Metrics

_TOKEN_GAP = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ROUTING = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05)
_STATUSES = ("200", "400", "404", "408", "413", "415", "429", "499", "500", "503", "504")


class IngressMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        self._requests = self.counter(
            "requests", "Generation requests ended.", route=get_args(Route), status=_STATUSES
        )
        self._refused = self.counter(
            "refused_requests", "Requests on any route that were refused.", reason=get_args(Refusal)
        )
        self._first_token = self.histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", LATENCY
        )
        self._inter_token = self.histogram(
            "inter_token_seconds", "From one token to the next.", _TOKEN_GAP
        )
        self._duration = self.histogram("request_seconds", "From arrival to the end.", LATENCY)
        self.routing = self.histogram("routing_seconds", "Choosing replica and slot.", _ROUTING)
        self.held = Gauge(
            "warmslot_requests_held", "Cold requests that are held back.", registry=self.registry
        )
        self.hold = self.histogram("hold_seconds", "How long each held request waited.", LATENCY)
        self.failovers = self.counter("failovers", "Requests moved because their replica failed.")
        self.repairs = self.counter(
            "index_repairs", "Checks of the index after a stale prediction."
        )
        self.siblings = Gauge(
            "warmslot_sibling_ingresses",
            "Others that it tells of requests.",
            registry=self.registry,
        )
        self.replicas = Gauge(
            "warmslot_replicas", "Replicas wanted and ready.", ["state"], registry=self.registry
        )

    def refused(self, reason: Refusal) -> None:
        self._refused.labels(reason).inc()

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def next_tokens(self, seconds_each: float, count: int) -> None:
        for _ in range(count):
            self._inter_token.observe(seconds_each)

    def finished(self, route: Route, status: int, seconds: float) -> None:
        self._requests.labels(route, str(status)).inc()
        self._duration.observe(seconds)
