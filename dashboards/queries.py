"""PromQL that stays right however many times a deployment is scraped.

Every ingress reports every replica, and every proxy leads to an ingress. So each query first keeps
one copy of a process's series, with `max`, and only then adds processes up. An ingress has a
series for each model, so `model` tells series apart too.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Metric:
    name: str
    labels: tuple[str, ...] = ()  # All that tell one process's series apart, besides `model`.
    process: str = "replica"
    has_model: bool = True  # If not, choosing a model must not hide it.

    def now(self, by: str = "", where: str = "") -> str:
        return self._sum(self.series(where), by)

    def rate(self, by: str = "", where: str = "") -> str:
        return self._sum(f"rate({self.series(where)}[$__rate_interval])", by)

    def increase(self, by: str = "", where: str = "") -> str:
        """Over the dashboard's whole time range."""
        return self._sum(f"increase({self.series(where)}[$__range])", by)

    def quantile(self, share: float, by: str = "") -> str:
        buckets = replace(self, name=f"{self.name}_bucket", labels=(*self.labels, "le"))
        return f"histogram_quantile({share}, {buckets.rate(f'le, {by}' if by else 'le')})"

    def mean(self, by: str = "") -> str:
        total, count = (replace(self, name=f"{self.name}_{part}") for part in ("sum", "count"))
        return f"{total.rate(by)} / {count.rate(by)}"

    def series(self, where: str = "") -> str:
        replica = 'replica=~"$replica"' if self.process == "replica" else ""
        model = 'model=~"$model"' if self.has_model else ""
        matchers = ", ".join(filter(None, ['job="$job"', model, replica, where]))
        return f"warmslot_{self.name}{{{matchers}}}"

    def _sum(self, series: str, by: str) -> str:
        one_copy = f"max by ({', '.join(('model', self.process, *self.labels))}) ({series})"
        return f"sum by ({by}) ({one_copy})" if by else f"sum({one_copy})"
