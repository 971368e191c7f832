"""The builder for clusters: describes the application, and starts nothing."""

import sys
from collections.abc import Sequence
from typing import Any

import ray
import torch
from ray import serve
from ray.serve import Application

from deployments.api.chat.summary import chat_warnings
from deployments.api.served_model import ServedModel
from deployments.config import LocalSettings, Settings, StartupError, parse_settings
from deployments.engines.loading import check_engine, choose_engine, engine_advice
from deployments.engines.sizing import find_neighbours
from deployments.ingress.deployment import Ingress
from deployments.replica.deployment import Replica
from deployments.replica.kv_exchange import HANDOVER_SECONDS
from deployments.startup.adapters import check_folder
from deployments.startup.machine import count_cores
from deployments.startup.model_files import fetch_model
from deployments.startup.model_list import split_models

# Our scheduler does the admission, so Serve must never hold a call back.
_UNLIMITED = 100_000
_LAST_WRITES_SECONDS = 5
_GPUS_PER_INGRESS, _MOST_INGRESSES = 2, 32  # docs/ingresses.md has the sums.
_VARIABLES = {
    # A chunk of KV is far above gRPC's default of 4 MiB.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
    # Serve asks replicas for their queues, and by default warns of any that is slower than 0.1 s.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "2",
}
# Every stream would be lost with the node of a lone ingress, and Ray needs its head anyway.
# Ingresses that listen themselves must be where clients will look for them.
_ON_HEAD = {"node:__internal_head__": 0.001}


def build(args: dict[str, Any]) -> Application:
    return bind(resolve(parse_settings(Settings, args)))


def resolve(settings: Settings) -> list[Settings]:
    """Settle each model's device, engine and processes, and check it without its weights."""
    models = _place(split_models(settings))
    gpus = sum(each.most_replicas * each.num_workers for each in models if each.device == "cuda")
    if gpus and "ingresses" not in settings.model_fields_set:
        ingresses = min(-(-gpus // _GPUS_PER_INGRESS), _MOST_INGRESSES)
        if settings.port:  # They all run on one machine.
            ingresses = min(ingresses, max(1, count_cores() // 2))
        models = [each.model_copy(update={"ingresses": ingresses}) for each in models]
    return [_check(each.in_pool(each.pool, find_neighbours(each, models))) for each in models]


def _place(models: list[Settings]) -> list[Settings]:
    """Give each a device. Those without a number of replicas divide what the others leave."""
    gpus = count_gpus() if any(each.device != "cpu" for each in models) else 0
    on_gpus = [m for m in models if m.device == "cuda" or (gpus and m.device == "auto")]
    left = gpus - sum((each.replicas or 0) * each.num_workers for each in on_gpus)
    gpus_each = left // max(1, sum(not each.replicas for each in on_gpus))
    num_on_cpus = len(models) - len(on_gpus)
    on_a_cpu = 2 if num_on_cpus <= max(1, count_cores() // 2) else 1

    def place(model: Settings) -> Settings:
        device = "cuda" if model in on_gpus else "cpu"
        usual = max(1, gpus_each // model.num_workers) if gpus and device == "cuda" else on_a_cpu
        replicas = model.replicas or min(usual, model.max_replicas or usual)
        return model.model_copy(update={"device": device, "replicas": replicas})

    return list(map(place, models))


def _check(settings: Settings) -> Settings:
    # The engine decides which files are fetched, and a GGUF file then decides the engine.
    likely = settings.model_copy(update={"engine": choose_engine(settings)})
    model_dir = fetch_model(likely, weights=False)
    if advice := engine_advice(settings, model_dir):
        print(f"warmslot: note: {advice}", file=sys.stderr)
    settings = settings.model_copy(update={"engine": choose_engine(settings, model_dir)})
    try:
        check_engine(settings, model_dir)
        model = ServedModel.for_settings(settings, model_dir)
        for name in settings.lora_adapters:
            check_folder(settings, name, model_dir)
    except ValueError as error:
        raise StartupError(f"model {settings.model!r} cannot be served: {error}") from None
    for warning in chat_warnings(model.planner):
        print(f"warmslot: warning: {warning}", file=sys.stderr)
    return settings


def count_gpus() -> int:
    if ray.is_initialized():
        return int(ray.cluster_resources().get("GPU", 0))
    return torch.cuda.device_count()


def _runtime_env() -> dict[str, Any]:
    """Add to the application's environment, which a deployment's own would otherwise replace."""
    inherited = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    return inherited | {"env_vars": _VARIABLES | inherited.get("env_vars", {})}


def _scaling(settings: Settings) -> dict[str, Any]:
    if (settings.max_replicas or 0) <= (settings.replicas or 1):
        return {"num_replicas": settings.replicas}
    target = settings.target_requests or max(1, settings.max_running // 2)
    window = min(10, settings.scale_up_delay_s)
    return {
        "autoscaling_config": {
            "min_replicas": settings.replicas,
            "max_replicas": settings.max_replicas,
            "target_ongoing_requests": target,
            "policy": {"policy_function": "deployments.startup.autoscaling:replicas_for_load"},
            "upscale_delay_s": settings.scale_up_delay_s,
            "downscale_delay_s": settings.scale_down_delay_s,
            "look_back_period_s": 2 * window,
            "metrics_interval_s": window / 2,
        }
    }


def bind(models: Sequence[Settings]) -> Application:
    settings = models[0]  # All agree on what concerns the whole server.
    common: dict[str, Any] = {
        "max_ongoing_requests": _UNLIMITED,
        "graceful_shutdown_wait_loop_s": 0.2,
        # On one machine a failed start will fail again, and someone is waiting to hear why.
        "max_constructor_retry_count": 1 if isinstance(settings, LocalSettings) else 20,
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    }
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        num_replicas=settings.ingresses,
        graceful_shutdown_timeout_s=settings.drain_timeout_s + _LAST_WRITES_SECONDS,
        ray_actor_options={
            "num_cpus": 0,
            "resources": _ON_HEAD if settings.port or settings.ingresses == 1 else {},
            "runtime_env": _runtime_env(),
        },
        **common,
    )
    application: Application = ingress.bind(models, *(_replicas(each, common) for each in models))
    return application


def _replicas(settings: Settings, common: dict[str, Any]) -> Application:
    replica = serve.deployment(
        Replica,
        name=f"Replica-{settings.pool}" if settings.pool else "Replica",
        **_scaling(settings),
        health_check_period_s=2,
        health_check_timeout_s=8,  # Serve gives a replica up after three in a row.
        graceful_shutdown_timeout_s=settings.drain_timeout_s + HANDOVER_SECONDS,
        request_router_config={"request_router_class": "router.request_router.PinnedRouter"},
        ray_actor_options={
            "num_cpus": settings.threads or 0,
            "num_gpus": settings.num_workers if settings.device == "cuda" else 0,
            "runtime_env": _runtime_env(),
        },
        **common,
    )
    application: Application = replica.bind(settings)
    return application
