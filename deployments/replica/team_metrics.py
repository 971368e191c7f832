"""What a replica counts for each team."""

from collections.abc import Mapping

from prometheus_client.core import GaugeMetricFamily, Metric

from cache.shares import Team
from deployments.prometheus import Metrics


class TeamMetrics:
    def __init__(self, metrics: Metrics) -> None:
        self._teams: set[Team] = set()
        self._tokens = metrics.counter("team_tokens", "Tokens, by team.", team=(), kind=())
        self._seconds = metrics.counter(
            "team_compute_seconds", "Computing time, by the replica's profile.", team=()
        )

    def count_tokens(self, team: Team, **kinds: int) -> None:
        for kind, count in kinds.items() if team else ():
            self._tokens.labels(team.name, kind).inc(count)

    def count_seconds(self, team: Team, seconds: float) -> None:
        self._teams.add(team)
        self._seconds.labels(team.name).inc(seconds)

    def waiting(self, counts: Mapping[Team, int]) -> Metric:
        meaning = "Waiting for their team's turn."
        gauge = GaugeMetricFamily("warmslot_team_requests_waiting", meaning, labels=["team"])
        for team in self._teams | counts.keys():
            gauge.add_metric([team.name], counts.get(team, 0))
        return gauge
