"""A real ingress before many pretend replicas, which share one process so that they fit.

serve run benchmarks.fleet_app:app key=value …
"""

import pickle
from typing import Any, NoReturn
from unittest.mock import patch

from deployments import local
from deployments.config import Settings
from deployments.engines.loading import load_model
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.ingress.deployment import Ingress
from deployments.ingress.pool import Pool
from deployments.replica.core import ReplicaCore
from deployments.replica.service import ReplicaService
from deployments.rpc.wire import Address
from deployments.startup.machine import freeze_heap
from deployments.startup.model_files import fetch_model
from router import membership

NAMES = [f"r{number}" for number in range(64)]


class Replicas:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        model = load_model(settings, fetch_model(settings, weights=True))
        self._addresses, allocate = {}, ModelRunner.allocate
        # No KV is computed or saved, so one block will do.
        with patch.object(ModelRunner, "allocate", lambda runner, *_: allocate(runner, 1, 16)):
            for name in NAMES:
                service = ReplicaService(name, settings, ReplicaCore(name, settings, model))
                self._addresses[name] = await service.listen("127.0.0.1")
        freeze_heap()

    async def address(self, *, replica_id: str) -> Address:
        return self._addresses[replica_id]


def app(args: dict[str, Any]) -> NoReturn:
    class CountingPool(Pool):
        def _on_actors(self, actors: membership.Actors) -> None:
            fleet = self.fleet
            if actors and not fleet.members:
                counter, poll = self.metrics.counter("event_bytes", "Of updates."), fleet._poll

                async def counted(*args: Any) -> Any:
                    if (update := await poll(*args)).events:
                        counter.inc(len(pickle.dumps(update)))
                    return update

                vars(fleet)["_poll"] = counted
                super()._on_actors(dict.fromkeys(NAMES, *actors.values()))

    class CountingIngress(Ingress):
        async def __init__(self, *args: Any) -> None:  # type: ignore[misc]
            with patch("deployments.ingress.deployment.Pool", CountingPool):
                await super().__init__(*args)

    CountingIngress.__name__ = "Ingress"
    with patch.multiple("deployments.app", Ingress=CountingIngress, Replica=Replicas):
        local.app(args)
