"""All that an ingress keeps for one model: its tokenizer, its adapters and its fleet."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments.api.answers import RememberedAnswer
from deployments.api.backends import Backend, Unloaded
from deployments.api.chat.summary import chat_facts
from deployments.api.rewrites.detector import Detector
from deployments.api.rewrites.outline import Outline
from deployments.api.rewrites.tally import Tally
from deployments.api.served_model import MAX_TOKENS, ServedModel, name_table
from deployments.config import Settings
from deployments.ingress.adapters import AdapterFolders
from deployments.ingress.failover import Failover
from deployments.ingress.fleet import Fleet
from deployments.ingress.metrics import FleetMetrics
from deployments.ingress.recorder import Recorder
from deployments.models.config import read_text_config
from deployments.protocol import Engine
from deployments.rpc.calls import PinnedCalls, count_wanted
from deployments.rpc.remote import RemoteReplica
from deployments.startup.model_files import fetch_model
from router import membership
from router.messages import News

Rumour = Outline | RememberedAnswer | News  # what ingresses tell each other of a model

_WANTED_SECONDS = 10  # A Serve file can change the number of replicas while the ingress runs.


class Pool:
    """Its fleet is followed at once. Requests can be served after `load`."""

    def __init__(
        self,
        settings: Settings,
        replicas: DeploymentHandle[Any],
        ingress_id: str,
        tell: Callable[[Rumour], None] | None,  # the other ingresses
    ) -> None:
        self.settings, self.name = settings, settings.public_name
        self.metrics, self.rewrites = FleetMetrics(), Tally()
        self.fleet = Fleet(settings, self.metrics, PinnedCalls(replicas).wake, tell)
        names = name_table(self.name, settings.model_aliases, settings.lora_adapters)
        self.backend: Backend | Unloaded = Unloaded(names)
        self.chat_facts: dict[str, str] = {}
        self._tell, self._detector = tell, Detector(settings.outline_key, tell)
        self._engine: Engine = Failover(self.fleet, self.metrics.failovers.inc)
        if settings.record_trace:
            path = Path(settings.record_trace, f"{ingress_id}.jsonl").expanduser()
            self._engine = Recorder(self._engine, path, settings.hasher, settings.trace_key)
        loop = asyncio.get_running_loop()
        membership.follow(
            replicas.deployment_name,
            lambda actors: loop.call_soon_threadsafe(self._on_actors, actors),
        )
        self._tasks = [asyncio.create_task(self._follow_wanted(replicas))]
        self._knows_context = False

    @property
    def is_healthy(self) -> bool:
        return self.fleet.is_healthy and isinstance(self.backend, Backend)

    @property
    def can_serve(self) -> bool:
        """With zero replicas wanted, none will come until a request does."""
        return self._knows_context or (self.is_healthy and not self.fleet.ready())

    async def load(self) -> None:
        """Read the model's tokenizer, template and adapters, which takes seconds."""
        model, adapters, self.chat_facts = await asyncio.to_thread(_read, self.settings)
        model.answers.share = self._tell
        parts = self.metrics, self.fleet, self._detector, self.rewrites
        self.backend = Backend(self._engine, model, *parts)
        self._tasks += map(asyncio.create_task, (self._learn_context(model), adapters.follow()))

    def describe(self) -> list[dict[str, Any]]:
        """Return the description of each replica that is ready."""
        return [self.fleet.members[name].description for name in sorted(self.fleet.ready())]

    def hear(self, message: Rumour) -> None:
        if isinstance(message, Outline):
            self._detector.recent.add(message)
        elif not isinstance(message, RememberedAnswer):
            self.fleet.holding.hear(message)
        elif isinstance(self.backend, Backend):
            self.backend.model.answers.add(message)

    def close(self) -> None:
        if isinstance(self._engine, Recorder):
            self._engine.close()

    def _on_actors(self, actors: membership.Actors) -> None:
        self.fleet.set_members({name: RemoteReplica(name, actors[name]) for name in actors})

    async def _follow_wanted(self, replicas: DeploymentHandle[Any]) -> None:
        while True:
            if (wanted := await count_wanted(replicas)) is not None:
                self.fleet.set_wanted(wanted)
            await asyncio.sleep(_WANTED_SECONDS)

    async def _learn_context(self, model: ServedModel) -> None:
        await self.fleet.first_contact.wait()
        limits = [replica["max_context"] for replica in self.describe()]
        model.max_context, self._knows_context = min(limits, default=model.max_context), True


def _read(settings: Settings) -> tuple[ServedModel, AdapterFolders, dict[str, str]]:
    model = ServedModel.for_settings(settings, folder := fetch_model(settings, weights=False))
    facts = chat_facts(model.planner)
    model.planner.warm_up()
    # Only a replica knows how long a context fits. This is reported until one has run.
    own = read_text_config(folder).get("max_position_embeddings") or MAX_TOKENS
    model.max_context = settings.max_context or int(min(own, settings.kv_cache_tokens or own))
    folders = AdapterFolders(settings, folder)
    model.adapters = folders.adapters
    return model, folders, facts
