"""PromQL that stays right however many times a deployment is scraped.

Every ingress reports every replica, and every proxy leads to an ingress. So each query first keeps
one copy of a process's series, with `max`, and only then adds processes up.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str
    labels: tuple[str, ...] = ()  # All that tell one process's series apart.
    process: str = "replica"

    def now(self, by: str = "", where: str = "") -> str:
        return self._sum(self.series(where), by)

    def rate(self, by: str = "", where: str = "") -> str:
        return self._sum(f"rate({self.series(where)}[$__rate_interval])", by)

    def increase(self, by: str = "", where: str = "") -> str:
        """Over the dashboard's whole time range."""
        return self._sum(f"increase({self.series(where)}[$__range])", by)

    def quantile(self, share: float, by: str = "") -> str:
        buckets = Metric(f"{self.name}_bucket", (*self.labels, "le"), self.process)
        return f"histogram_quantile({share}, {buckets.rate(f'le, {by}' if by else 'le')})"

    def mean(self, by: str = "") -> str:
        total = Metric(f"{self.name}_sum", self.labels, self.process)
        count = Metric(f"{self.name}_count", self.labels, self.process)
        return f"{total.rate(by)} / {count.rate(by)}"

    def series(self, where: str = "") -> str:
        replica = 'replica=~"$replica"' if self.process == "replica" else ""
        matchers = ", ".join(filter(None, ['job="$job"', replica, where]))
        return f"warmslot_{self.name}{{{matchers}}}"

    def _sum(self, series: str, by: str) -> str:
        one_copy = f"max by ({', '.join((self.process, *self.labels))}) ({series})"
        return f"sum by ({by}) ({one_copy})" if by else f"sum({one_copy})"
