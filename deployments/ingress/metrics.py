"""What an ingress measures: of the requests that reach it, and of each model's fleet."""

from collections.abc import Sequence
from typing import get_args

from prometheus_client import Gauge

from deployments.api.jobs import Outcome, Route
from deployments.ingress.request_log import Refusal
from deployments.prometheus import LATENCY, Metrics

_TOKEN_GAP = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ROUTING = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05)
_STATUSES = ("200", "400", "404", "408", "413", "415", "429", "499", "500", "503", "504")


class RequestMetrics(Metrics):
    def __init__(self, models: Sequence[str]) -> None:
        super().__init__()
        self.default_model = models[0] if len(models) == 1 else ""  # for series that name none
        names = {*models, self.default_model}
        self._requests = self.counter(
            "requests",
            "Generation requests ended.",
            model=names,
            route=get_args(Route),
            status=_STATUSES,
        )
        self._by_team = self.counter(
            "team_requests", "Generation requests ended, by team.", model=(), team=(), status=()
        )
        self._duration = self.histogram(
            "request_seconds", "From arrival to the end.", LATENCY, model=names
        )
        self._refused = self.counter(
            "refused_requests", "Requests on any route that were refused.", reason=get_args(Refusal)
        )
        self.siblings = Gauge(
            "warmslot_sibling_ingresses",
            "Others that it tells of requests.",
            registry=self.registry,
        )

    def refused(self, reason: Refusal) -> None:
        self._refused.labels(reason).inc()

    def finished(self, outcome: Outcome) -> None:
        self._requests.labels(outcome.model, outcome.route, str(outcome.status)).inc()
        self._duration.labels(outcome.model).observe(outcome.seconds)
        if outcome.team:
            self._by_team.labels(outcome.model, outcome.team.name, str(outcome.status)).inc()


class FleetMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        self._first_token = self.histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", LATENCY
        )
        self._inter_token = self.histogram(
            "inter_token_seconds", "From one token to the next.", _TOKEN_GAP
        )
        self.routing = self.histogram("routing_seconds", "Choosing replica and slot.", _ROUTING)
        self.held = Gauge(
            "warmslot_requests_held", "Cold requests that are held back.", registry=self.registry
        )
        self.hold = self.histogram("hold_seconds", "How long each held request waited.", LATENCY)
        self.failovers = self.counter("failovers", "Requests moved because their replica failed.")
        self.repairs = self.counter(
            "index_repairs", "Checks of the index after a stale prediction."
        )
        self.replicas = Gauge(
            "warmslot_replicas", "Replicas wanted and ready.", ["state"], registry=self.registry
        )

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def next_tokens(self, seconds_each: float, count: int) -> None:
        for _ in range(count):
            self._inter_token.observe(seconds_each)
