"""All that an ingress keeps for one model: its tokenizer, its adapters and its fleet."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ray.serve.handle import DeploymentHandle

from deployments.api.answers import RememberedAnswer
from deployments.api.backends import Backend
from deployments.api.chat.summary import chat_facts
from deployments.api.rewrites.detector import Detector
from deployments.api.rewrites.outline import Outline
from deployments.api.served_model import MAX_TOKENS, ServedModel
from deployments.config import Settings
from deployments.ingress.adapters import AdapterFolders
from deployments.ingress.failover import Failover
from deployments.ingress.fleet import Fleet
from deployments.ingress.metrics import FleetMetrics
from deployments.ingress.recorder import Recorder
from deployments.models.config import read_text_config
from deployments.rpc.calls import PinnedCalls, count_wanted
from deployments.rpc.remote import RemoteReplica
from deployments.startup.model_files import fetch_model
from router import membership
from router.messages import News

Rumour = Outline | RememberedAnswer | News  # what ingresses tell each other of a model

_WANTED_SECONDS = 10  # A Serve file can change the number of replicas while the ingress runs.


@dataclass(frozen=True)
class LoadedText:
    """What takes seconds to read of a model."""

    model: ServedModel
    adapters: AdapterFolders
    chat_facts: dict[str, str]

    @classmethod
    def load(cls, settings: Settings) -> Self:
        model = ServedModel.for_settings(settings, folder := fetch_model(settings, weights=False))
        facts = chat_facts(model.planner)
        model.planner.warm_up()
        # Only a replica knows how long a context fits. This is reported until one has run.
        own = read_text_config(folder).get("max_position_embeddings") or MAX_TOKENS
        model.max_context = settings.max_context or int(min(own, settings.kv_cache_tokens or own))
        folders = AdapterFolders(settings, folder)
        model.adapters = folders.adapters
        return cls(model, folders, facts)


class Pool:
    def __init__(
        self,
        settings: Settings,
        text: LoadedText,
        replicas: DeploymentHandle[Any],
        ingress_id: str,
        tell: Callable[[Rumour], None] | None,  # the other ingresses
    ) -> None:
        self.settings, self.name, self.text = settings, settings.public_name, text
        self.metrics = FleetMetrics()
        self.fleet = Fleet(settings, self.metrics, PinnedCalls(replicas).wake, tell)
        text.model.answers.share = tell
        engine, self._recorder = Failover(self.fleet, self.metrics.failovers.inc), None
        if settings.record_trace:
            path = Path(settings.record_trace, f"{ingress_id}.jsonl").expanduser()
            self._recorder = Recorder(engine, path, settings.hasher, settings.trace_key)
        detector = Detector(settings.outline_key, tell)
        self.backend = Backend(
            self._recorder or engine, text.model, self.metrics, self.fleet, detector
        )
        loop = asyncio.get_running_loop()
        membership.follow(
            replicas.deployment_name,
            lambda actors: loop.call_soon_threadsafe(self._on_actors, actors),
        )
        self._learning = asyncio.create_task(self._learn_context())
        self._following = asyncio.gather(self._follow_wanted(replicas), text.adapters.follow())

    @property
    def can_serve(self) -> bool:
        """With zero replicas wanted, none will come until a request does."""
        return self._learning.done() or (self.fleet.is_healthy and not self.fleet.ready())

    def describe(self) -> list[dict[str, Any]]:
        """Return the description of each replica that is ready."""
        return [self.fleet.members[name].description for name in sorted(self.fleet.ready())]

    def hear(self, message: Rumour) -> None:
        if isinstance(message, Outline):
            self.backend.detector.recent.add(message)
        elif isinstance(message, RememberedAnswer):
            self.backend.model.answers.add(message)
        else:
            self.fleet.holding.hear(message)

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()

    def _on_actors(self, actors: membership.Actors) -> None:
        self.fleet.set_members({name: RemoteReplica(name, actors[name]) for name in actors})

    async def _follow_wanted(self, replicas: DeploymentHandle[Any]) -> None:
        while True:
            if (wanted := await count_wanted(replicas)) is not None:
                self.fleet.set_wanted(wanted)
            await asyncio.sleep(_WANTED_SECONDS)

    async def _learn_context(self) -> None:
        await self.fleet.first_contact.wait()
        limits, model = [replica["max_context"] for replica in self.describe()], self.backend.model
        model.max_context = min(limits, default=model.max_context)
