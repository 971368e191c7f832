"""The Serve ingress: the HTTP routes in front of the fleet of replicas."""

import asyncio
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from prometheus_client.core import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.api.deadlines import Deadlines
from deployments.api.routes import create_app
from deployments.api.served_model import ServedModel
from deployments.config import LocalSettings, Settings
from deployments.ingress import request_log
from deployments.ingress.admin import admin_routes
from deployments.ingress.auth import Keys, protect
from deployments.ingress.failover import Failover
from deployments.ingress.fleet import Fleet
from deployments.ingress.listener import bind_port, listen
from deployments.ingress.metrics import IngressMetrics
from deployments.ingress.recorder import Recorder
from deployments.ingress.scrape import Scraper
from deployments.rpc.calls import PinnedCalls
from deployments.startup.model_files import fetch_model
from router import membership


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, replicas: DeploymentHandle[Any]
    ) -> None:
        if settings.log_requests:
            request_log.enable()
        self._recorder: Recorder | None = None
        keys = Keys(required=settings.key_variables)
        self._deadlines = Deadlines(settings.request_timeout_s, settings.send_timeout_s)
        metrics = IngressMetrics()
        self._fleet = fleet = Fleet(settings, PinnedCalls(replicas), metrics)
        self._scraper = Scraper(fleet, metrics, settings.ingresses)
        loop = asyncio.get_running_loop()
        membership.follow(lambda ids: loop.call_soon_threadsafe(fleet.set_members, ids))
        model_dir = await asyncio.to_thread(fetch_model, settings, weights=False)
        model = await asyncio.to_thread(  # It takes seconds, which the replicas need too.
            ServedModel.load, model_dir, settings.public_name, 0, settings.hasher
        )
        await fleet.first_contact.wait()  # Only a replica knows how long a context fits.
        max_context = min(fleet.members[name].description["max_context"] for name in fleet.ready())
        model = replace(model, max_context=max_context)
        ingress_id = serve.get_replica_context().replica_id.unique_id
        engine = Failover(fleet, metrics.failovers.inc)
        if settings.record_trace:
            path = Path(settings.record_trace, f"{ingress_id}.jsonl").expanduser()
            self._recorder = Recorder(engine, path, settings.hasher, settings.trace_key)
        self._app = create_app(
            self._recorder or engine, model, metrics, self._deadlines, fleet.is_full
        )
        self._app.include_router(admin_routes(fleet, model, self._scraper))
        protect(self._app, keys, self._deadlines)
        if isinstance(settings, LocalSettings) and settings.ingresses == 1:
            listening = bind_port(settings.host, settings.port)
            if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # Frees unread bytes too.
                milliseconds = min(int(1000 * settings.send_timeout_s), 2**31 - 1)
                listening.setsockopt(socket.IPPROTO_TCP, option, milliseconds)
            self._listener = listen(self._app, listening)

    async def drain(self, seconds: float) -> None:
        await self._deadlines.drain(seconds)

    async def own_metrics(self) -> tuple[str, list[Metric]]:
        return self._scraper.own_metrics()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def __del__(self) -> None:
        self._fleet.set_members(frozenset())
        if self._recorder:
            self._recorder.close()
