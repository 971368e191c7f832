"""The Serve ingress: the HTTP routes in front of the fleet of replicas."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from fastapi import FastAPI
from prometheus_client.core import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.api.admission import MEMORY_PER_REPLICA, Budget
from deployments.api.answers import RememberedAnswer
from deployments.api.chat.summary import chat_facts
from deployments.api.deadlines import Deadlines
from deployments.api.jobs import Services
from deployments.api.response_store import ResponseStore
from deployments.api.rewrites.detector import Detector
from deployments.api.rewrites.outline import Outline
from deployments.api.rewrites.tally import Row, Tally
from deployments.api.routes import create_app
from deployments.api.served_model import MAX_TOKENS, ServedModel
from deployments.api.workers import Workers
from deployments.config import LocalSettings, Settings
from deployments.ingress.admin import admin_routes
from deployments.ingress.auth import Keys, protect
from deployments.ingress.failover import Failover
from deployments.ingress.fleet import Fleet
from deployments.ingress.gossip import Gossip
from deployments.ingress.listener import Listener, bind_port, claim_port
from deployments.ingress.metrics import IngressMetrics
from deployments.ingress.recorder import Recorder
from deployments.ingress.request_log import RefusalLog, RequestLog
from deployments.ingress.scrape import Scraper
from deployments.ingress.siblings import Siblings
from deployments.models.config import read_text_config
from deployments.rpc.calls import PinnedCalls, count_wanted
from deployments.rpc.remote import RemoteReplica
from deployments.rpc.wire import Address
from deployments.startup.machine import count_cores, freeze_heap
from deployments.startup.model_files import fetch_model
from router import membership
from router.messages import News

_WANTED_SECONDS = 10  # A Serve file can change the number of replicas while the ingress runs.


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, replicas: DeploymentHandle[Any]
    ) -> None:
        self._log = RequestLog(settings)
        self._recorder: Recorder | None = None
        self._listener: Listener | None = None
        self._drain_s = settings.drain_timeout_s
        keys = Keys(required=settings.key_variables)
        self._deadlines = Deadlines(settings.request_timeout_s, settings.send_timeout_s)
        metrics = IngressMetrics()
        siblings = Siblings(settings.ingresses)
        self._gossip = Gossip(siblings, settings.ingresses)
        metrics.siblings.set_function(lambda: self._gossip.num_listeners)
        tell = self._gossip.tell if settings.ingresses > 1 else None
        self._fleet = fleet = Fleet(settings, metrics, PinnedCalls(replicas).wake, tell)
        self._scraper = Scraper(fleet, metrics, siblings)
        self._responses = ResponseStore(
            settings.response_store // settings.ingresses, partial(siblings.ask_all, "ask_store")
        )
        self._detector, self._rewrites = Detector(settings.outline_key, tell), Tally()
        loop = asyncio.get_running_loop()
        membership.follow(lambda actors: loop.call_soon_threadsafe(self._on_actors, actors))
        model_dir = await asyncio.to_thread(fetch_model, settings, weights=False)
        # These take seconds, which the replicas need too.
        model = await asyncio.to_thread(ServedModel.for_settings, settings, model_dir)
        self._chat_facts = await asyncio.to_thread(chat_facts, model.planner)
        await asyncio.to_thread(model.planner.warm_up)
        model.max_context = _guess_context(settings, model_dir)
        self._tasks = [
            asyncio.create_task(self._follow_wanted(replicas)),
            asyncio.create_task(self._learn_context(model)),
        ]
        if tell:
            self._answers, model.answers.share = model.answers, tell
            host = ray.util.get_node_ip_address()
            self._tasks.append(asyncio.create_task(self._gossip.run(host, self._hear)))
        while not (self._tasks[1].done() or fleet.is_healthy):  # With zero wanted, none will come.
            await asyncio.sleep(0.05)
        engine = Failover(fleet, metrics.failovers.inc)
        if settings.record_trace:
            path = Path(settings.record_trace, f"{siblings.own_id}.jsonl").expanduser()
            self._recorder = Recorder(engine, path, settings.hasher, settings.trace_key)
        budget = Budget(*_budget_limits(settings, fleet))
        services = Services(
            self._recorder or engine,
            model,
            metrics,
            self._deadlines,
            budget,
            fleet.check_room,
            Workers(count_cores()),
            self._responses,
            fleet,
            self._detector,
            self._rewrites,
        )
        self._app = create_app(services)
        self._app.include_router(admin_routes(fleet, services, self._scraper, siblings))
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
        self._fleet.holding.stop()
        await self._deadlines.drain(seconds)
        self._fleet.close()

    async def describe(self) -> list[dict[str, Any]]:
        """Return the description of each replica that is ready."""
        return [self._fleet.members[name].description for name in sorted(self._fleet.ready())]

    async def describe_chat(self) -> dict[str, str]:
        return self._chat_facts

    async def own_metrics(self) -> tuple[str, list[Metric]]:
        return self._scraper.own_metrics()

    async def ask_store(self, method: str, keys: list[bytes]) -> object:
        return getattr(self._responses, method)(keys)

    async def meet(self, other: Address) -> Address | None:
        return await self._gossip.meet(other)

    async def own_rewrites(self) -> list[Row]:
        return self._rewrites.rows()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def __del__(self) -> None:
        if hasattr(self, "_app"):  # Serve also calls this after a failed start.
            if self._listener:  # Serve does not know of its requests, and has not waited for them.
                self._listener.stop_accepting()
            await self.drain(self._drain_s)
            self._log.close()
            if self._recorder:
                self._recorder.close()

    def _hear(self, message: Outline | RememberedAnswer | News) -> None:
        if isinstance(message, Outline):
            self._detector.recent.add(message)
        elif isinstance(message, RememberedAnswer):
            self._answers.add(message)
        else:
            self._fleet.holding.hear(message)

    def _on_actors(self, actors: membership.Actors) -> None:
        self._fleet.set_members({name: RemoteReplica(name, actors[name]) for name in actors})

    async def _follow_wanted(self, replicas: DeploymentHandle[Any]) -> None:
        while True:
            if (wanted := await count_wanted(replicas)) is not None:
                self._fleet.set_wanted(wanted)
            await asyncio.sleep(_WANTED_SECONDS)

    async def _learn_context(self, model: ServedModel) -> None:
        """Only a replica knows how long a context fits."""
        await self._fleet.first_contact.wait()
        limits = [replica["max_context"] for replica in await self.describe()]
        model.max_context = min(limits, default=model.max_context)


def _guess_context(settings: Settings, model_dir: Path) -> int:
    """Return a context length to report while no replica has run."""
    own = read_text_config(model_dir).get("max_position_embeddings") or MAX_TOKENS
    return settings.max_context or int(min(own, settings.kv_cache_tokens or own))


def _budget_limits(settings: Settings, fleet: Fleet) -> tuple[Callable[[], int], Callable[[], int]]:
    """Both the memory and the number of further choices grow with its share of the replicas.

    The memory never shrinks, or losing a replica would end the streams of the others.
    """
    # Enough to keep a batch full, and too few to fill the queue behind it.
    choices_each = settings.max_running + min(settings.max_running, settings.max_queued // 2)

    def own(num_replicas: int) -> int:
        return -(-num_replicas // settings.ingresses)

    return (
        lambda: settings.request_memory or MEMORY_PER_REPLICA * max(2, own(fleet.most_ready)),
        lambda: choices_each * max(1, own(len(fleet.router.replicas))),
    )
