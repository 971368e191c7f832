"""Our replicas and API behind Ray's own `PrefixCacheAffinityRouter`, as a baseline to measure.

serve run benchmarks.ray_prefix_app:app key=value … [imbalanced_threshold=10]
"""

import sys
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any, NoReturn

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.api.backends import Backend
from deployments.api.jobs import Services
from deployments.api.routes import create_app
from deployments.api.served_model import ServedModel
from deployments.app import resolve
from deployments.config import LocalSettings, Settings, parse_settings
from deployments.ingress.metrics import FleetMetrics
from deployments.protocol import Delta, Request
from deployments.replica.deployment import Replica
from deployments.startup.model_files import fetch_model
from deployments.startup.private_ray import private_ray
from router.messages import Proposal

READY = "Every replica is ready."
ROUTER = (
    "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router"
    ".PrefixCacheAffinityRouter"
)


@dataclass(frozen=True)
class Text:
    """Ray's router matches the characters of the first argument that has a `prompt`."""

    prompt: str


class UnpinnedReplica(Replica):
    async def answer(self, text: Text, request: Request) -> AsyncGenerator[Delta, None]:
        async with aclosing(self._core.generate(request, Proposal())) as deltas:
            async for delta in deltas:
                yield delta


class RayRoutedIngress:
    def __init__(self, settings: Settings, replicas: DeploymentHandle[Any]) -> None:
        assert settings.max_context, "set max_context: this ingress does not ask its replicas"
        self._answer = replicas.options(method_name="answer", stream=True, _by_reference=False)
        folder = fetch_model(settings, weights=False)
        self._model = ServedModel.load(
            folder, settings.public_name, settings.max_context, settings.hasher
        )

    def __serve_build_asgi_app__(self) -> FastAPI:
        api = create_app(Services([Backend(self, self._model, FleetMetrics())]))
        api.get("/health")(lambda: "ok")
        return api

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        text = Text(self._model.tokenizer.decode(list(request.prompt)))
        response: Any = Context().run(self._answer.remote, text, request)
        try:
            async for delta in response:
                yield delta
        finally:
            response.cancel()


def app(args: dict[str, Any]) -> NoReturn:
    """Serve until interrupted."""
    threshold = float(args.pop("imbalanced_threshold", "inf"))
    local = parse_settings(LocalSettings, args)
    [settings] = resolve(local)
    folder = str(fetch_model(settings, weights=True))
    settings = settings.model_copy(update={"model": folder, "served_model_name": local.public_name})
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    common: dict[str, Any] = {
        "max_ongoing_requests": 100_000,
        "ray_actor_options": {"num_cpus": 0},
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": quiet,
    }
    router = {
        "request_router_class": ROUTER,
        "request_router_kwargs": {"imbalanced_threshold": threshold},
    }
    replica = serve.deployment(
        UnpinnedReplica, num_replicas=settings.replicas, request_router_config=router, **common
    )
    ingress = serve.deployment(serve.ingress()(RayRoutedIngress), **common)
    with suppress(KeyboardInterrupt), private_ray():
        serve.start(http_options={"host": local.host, "port": local.port}, logging_config=quiet)
        try:
            serve.run(ingress.bind(settings, replica.bind(settings)), name="ray-prefix")
            print(READY, flush=True)
            while True:
                time.sleep(3600)
        finally:
            serve.shutdown()
    sys.exit(0)
