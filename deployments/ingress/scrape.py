"""Gathers the metrics of every process on one page, whichever ingress is scraped."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from deployments.ingress.metrics import RequestMetrics
from deployments.ingress.pool import Pool
from deployments.ingress.siblings import Siblings
from deployments.prometheus import TIER_BYTES


class Scraper:
    def __init__(self, pools: Sequence[Pool], metrics: RequestMetrics, siblings: Siblings) -> None:
        self._pools, self._metrics, self._siblings = pools, metrics, siblings

    def own_metrics(self) -> tuple[str, list[Metric]]:
        page = _Page()
        page.add(self._metrics.registry.collect(), model=self._metrics.default_model)
        for pool in self._pools:
            page.add(pool.metrics.registry.collect(), model=pool.name)
        return self._siblings.own_id, list(page.collect())

    async def scrape(self) -> bytes:
        page = _Page()
        asking = asyncio.gather(*(pool.fleet.ask_all("metrics") for pool in self._pools))
        fleets, ingresses = await asyncio.gather(asking, self._ask_ingresses())
        folders = Counter(folder for replicas in fleets for folder, _ in replicas.values())
        for pool, replicas in zip(self._pools, fleets, strict=True):
            for replica_id, (folder, families) in replicas.items():
                _share_folder(families, folders[folder])
                page.add(families, model=pool.name, replica=replica_id)
            for replica_id in pool.fleet.listed:
                answered = replica_id in replicas
                up = GaugeMetricFamily("warmslot_replica_up", "It answered this scrape.", answered)
                page.add([up], model=pool.name, replica=replica_id)
        for ingress_id, families in ingresses.items():
            page.add(families, ingress=ingress_id)
        return page.render()

    async def _ask_ingresses(self) -> dict[str, list[Metric]]:
        answers, _ = await self._siblings.ask_all("own_metrics")
        return dict(sorted(dict([self.own_metrics(), *answers]).items()))


def _share_folder(families: Iterable[Metric], num_sharers: int) -> None:
    """Leave a replica its part of a shared folder's size, so that sums over replicas are true."""
    for family in families:
        if family.name == TIER_BYTES:
            family.samples = [
                s._replace(value=s.value / num_sharers) if s.labels["tier"] == "disk" else s
                for s in family.samples
            ]


class _Page:
    """The families of several processes as one, each process's samples under its own label."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, families: Iterable[Metric], **labels: str) -> None:
        for family in families:
            empty = Metric(family.name, family.documentation, family.type)
            self._families.setdefault(family.name, empty).samples += [
                sample._replace(labels=labels | sample.labels)
                for sample in family.samples
                if sample.name != f"{family.name}_created"
            ]

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def render(self) -> bytes:
        return generate_latest(self)
