"""The metrics of every ingress, so that it does not matter which one a scrape reaches."""

import asyncio
from contextlib import suppress
from contextvars import Context

from prometheus_client.core import Metric
from ray import serve

from deployments.ingress.metrics import IngressMetrics

_TIMEOUT_SECONDS = 5


class Siblings:
    def __init__(self, metrics: IngressMetrics, num_ingresses: int) -> None:
        context = serve.get_replica_context()
        self._id, self._metrics = context.replica_id.unique_id, metrics
        self._handle = None
        if num_ingresses > 1:
            self._handle = serve.get_deployment_handle(
                context.deployment, context.app_name, _check_exists=False
            )

    def own_metrics(self) -> tuple[str, list[Metric]]:
        return self._id, list(self._metrics.registry.collect())

    async def all_metrics(self) -> dict[str, list[Metric]]:
        answers = [self.own_metrics()]
        if self._handle is not None:
            with suppress(Exception):  # Serve knows of no ingress for a moment after a start.
                call = Context().run(self._handle.broadcast, "own_metrics")
                results = call.results_async(timeout_s=_TIMEOUT_SECONDS, return_exceptions=True)
                replies = await asyncio.wait_for(results, _TIMEOUT_SECONDS + 1)
                answers += [reply for reply in replies if isinstance(reply, tuple)]
        return dict(sorted(dict(answers).items()))
