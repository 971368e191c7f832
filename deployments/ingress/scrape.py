"""The metrics of all processes on one page."""

from collections.abc import Iterable

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from deployments.replica.metrics import TIER_BYTES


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

    def add_up(self, replica_id: str, answered: bool) -> None:
        up = GaugeMetricFamily("warmslot_replica_up", "It answered this scrape.", answered)
        self.add([up], replica=replica_id)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def render(self) -> bytes:
        return generate_latest(self)
