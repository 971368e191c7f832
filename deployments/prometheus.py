"""What the metrics of the ingress and of the replicas have in common. See docs/metrics.md."""

from collections.abc import Iterable
from itertools import product
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram

TIER_BYTES = "warmslot_kv_tier_bytes"
LATENCY = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 900)
_Family = TypeVar("_Family", Counter, Histogram)


def _at_zero(family: _Family, labels: dict[str, Iterable[str]]) -> _Family:
    """Export every known label value from the start."""
    for values in product(*labels.values()) if labels else ():
        family.labels(*values)
    return family


class Metrics:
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
