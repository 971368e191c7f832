"""The Serve ingress: the HTTP routes in front of each model's replicas."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from fastapi import FastAPI
from prometheus_client.core import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.api.admission import MEMORY_PER_REPLICA, Budget
from deployments.api.backends import Unloaded
from deployments.api.deadlines import Deadlines
from deployments.api.jobs import Services
from deployments.api.response_store import ResponseStore
from deployments.api.rewrites.tally import Row
from deployments.api.routes import create_app
from deployments.api.workers import Workers
from deployments.config import LocalSettings, Settings, StartupError
from deployments.ingress.admin import admin_routes
from deployments.ingress.auth import Keys, protect
from deployments.ingress.gossip import Gossip
from deployments.ingress.listener import Listener, bind_port, claim_port
from deployments.ingress.metrics import RequestMetrics
from deployments.ingress.pool import Pool, Rumour
from deployments.ingress.request_log import RefusalLog, RequestLog
from deployments.ingress.scrape import Scraper
from deployments.ingress.siblings import Siblings
from deployments.rpc.wire import Address
from deployments.startup.machine import count_cores, freeze_heap

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 10
_STRAGGLER_SECONDS = 30  # for which a start waits for the other models, once one can be served


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, models: Sequence[Settings], *replicas: DeploymentHandle[Any]
    ) -> None:
        settings = models[0]  # All agree on what concerns the whole server.
        self._log = RequestLog(settings)
        self._listener: Listener | None = None
        self._drain_s = settings.drain_timeout_s
        keys = Keys(required=settings.key_variables)
        self._deadlines = Deadlines(settings.request_timeout_s, settings.send_timeout_s)
        metrics = RequestMetrics([each.public_name for each in models])
        siblings = Siblings(settings.ingresses)
        self._gossip = Gossip(siblings, settings.ingresses)
        metrics.siblings.set_function(lambda: self._gossip.num_listeners)
        self._pools: dict[str, Pool] = {}
        for each, handle in zip(models, replicas, strict=True):
            name = each.public_name
            tell = partial(self._tell, name) if settings.ingresses > 1 else None
            self._pools[name] = Pool(each, handle, siblings.own_id, tell)
        pools = list(self._pools.values())
        self._backends = [pool.backend for pool in pools]
        self._tasks: list[asyncio.Task[None]] = []
        for pool in pools:
            await self._load(pool)
        self._scraper = Scraper(pools, metrics, siblings)
        self._responses = ResponseStore(
            settings.response_store // settings.ingresses, partial(siblings.ask_all, "ask_store")
        )
        if settings.ingresses > 1:
            host = ray.util.get_node_ip_address()
            self._tasks.append(asyncio.create_task(self._gossip.run(host, self._hear)))
        if keys.file:
            names = {name for pool in pools for name in pool.backend.names.values()}
            self._tasks.append(asyncio.create_task(keys.file.follow(names)))
        await _wait_for_replicas(pools)
        services = Services(
            self._backends,
            metrics.finished,
            self._deadlines,
            _budget(settings, pools),
            Workers(count_cores()),
            self._responses,
        )
        self._app = create_app(services)
        self._app.include_router(admin_routes(self._pools, services, self._scraper, siblings))
        protect(self._app, keys, self._deadlines)
        self._app.add_middleware(RefusalLog, count=metrics.refused)
        freeze_heap()
        if settings.port:
            # On a cluster, Serve starts an ingress's successor while it still runs.
            is_shared = settings.ingresses > 1 or not isinstance(settings, LocalSettings)
            if is_shared:
                cluster = ray.get_runtime_context().gcs_address
                claim_port(settings.port, f"{serve.get_replica_context().app_name} at {cluster}")
            listening = bind_port(settings.host, settings.port, is_shared)
            self._listener = Listener(self._app, listening, settings.request_timeout_s)

    async def drain(self, seconds: float) -> None:
        for pool in self._pools.values():
            pool.fleet.holding.stop()
        await self._deadlines.drain(seconds)
        for pool in self._pools.values():
            pool.fleet.close()

    async def describe(self) -> list[tuple[list[dict[str, Any]], dict[str, str]]]:
        """Return each model's replicas, and what is known of its chat template."""
        return [(pool.describe(), pool.chat_facts) for pool in self._pools.values()]

    async def own_metrics(self) -> tuple[str, list[Metric]]:
        return self._scraper.own_metrics()

    async def ask_store(self, method: str, keys: list[bytes]) -> object:
        return getattr(self._responses, method)(keys)

    async def meet(self, other: Address) -> Address | None:
        return await self._gossip.meet(other)

    async def own_rewrites(self) -> dict[str, list[Row]]:
        return {name: pool.rewrites.rows() for name, pool in self._pools.items()}

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def __del__(self) -> None:
        if hasattr(self, "_app"):  # Serve also calls this after a failed start.
            if self._listener:  # Serve does not know of its requests, and has not waited for them.
                self._listener.stop_accepting()
            await self.drain(self._drain_s)
            self._log.close()
            for pool in self._pools.values():
                pool.close()

    async def _load(self, pool: Pool) -> None:
        """Where there are several models, one whose files are missing must not stop the rest."""

        async def retry() -> None:
            while isinstance(pool.backend, Unloaded):
                await asyncio.sleep(_RETRY_SECONDS)
                with suppress(StartupError, ValueError, OSError):
                    await load()

        async def load() -> None:
            await pool.load()
            self._backends[:] = [each.backend for each in self._pools.values()]

        try:
            await load()
        except (StartupError, ValueError, OSError) as error:
            if len(self._pools) == 1:
                raise
            logger.warning("%s gets no requests until this is mended: %s", pool.name, error)
            self._tasks.append(asyncio.create_task(retry()))

    def _tell(self, model: str, rumour: Rumour) -> None:
        self._gossip.tell((model, rumour))

    def _hear(self, message: tuple[str, Rumour]) -> None:
        if pool := self._pools.get(message[0]):  # During an update, the other may have more.
            pool.hear(message[1])


async def _wait_for_replicas(pools: Sequence[Pool]) -> None:
    """Start with all of several models, if they come soon. One that is down must not stop it."""
    while not any(pool.can_serve for pool in pools):
        await asyncio.sleep(0.05)
    deadline = time.monotonic() + _STRAGGLER_SECONDS * (len(pools) > 1)
    while time.monotonic() < deadline and not all(pool.is_healthy for pool in pools):
        await asyncio.sleep(0.05)


def _budget(settings: Settings, pools: Sequence[Pool]) -> Budget:
    """Both the memory and the number of further choices grow with its share of the replicas.

    The memory never shrinks, or losing a replica would end the streams of the others.
    """

    def own(num_replicas: int) -> int:
        return -(-num_replicas // settings.ingresses)

    def count_bytes() -> int:
        num_replicas = own(sum(pool.fleet.most_ready for pool in pools))
        return settings.request_memory or MEMORY_PER_REPLICA * max(2, num_replicas)

    def count_choices(pool: Pool) -> int:
        """Enough to keep a batch full, and too few to fill the queue behind it."""
        batch, queue = pool.settings.max_running, pool.settings.max_queued
        return (batch + min(batch, queue // 2)) * max(1, own(len(pool.fleet.router.replicas)))

    return Budget(count_bytes, lambda: sum(map(count_choices, pools)))
