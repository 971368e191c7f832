"""The builder for clusters: describes the application, and starts nothing."""

import sys
from typing import Any

import ray
import torch
from ray import serve
from ray.serve import Application

from deployments.api.chat.summary import chat_warnings
from deployments.api.served_model import ServedModel
from deployments.config import LocalSettings, Settings, StartupError, parse_settings
from deployments.engines.loading import check_engine, choose_engine, engine_advice
from deployments.ingress.deployment import Ingress
from deployments.replica.deployment import Replica
from deployments.replica.kv_exchange import HANDOVER_SECONDS
from deployments.startup.machine import count_cores
from deployments.startup.model_files import fetch_model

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


def resolve(settings: Settings) -> Settings:
    """Settle the device, the engine and the processes, and check the model without its weights."""
    gpus = 0 if settings.device == "cpu" else count_gpus()
    device = "cuda" if gpus or settings.device == "cuda" else "cpu"
    replicas = settings.replicas or (max(1, gpus // settings.num_workers) if gpus else 2)
    replicas = min(replicas, settings.max_replicas or replicas)
    settings = settings.model_copy(update={"device": device, "replicas": replicas})
    if device == "cuda" and "ingresses" not in settings.model_fields_set:
        most_gpus = (settings.max_replicas or replicas) * settings.num_workers
        ingresses = min(-(-most_gpus // _GPUS_PER_INGRESS), _MOST_INGRESSES)
        if settings.port:  # They all run on one machine.
            ingresses = min(ingresses, max(1, count_cores() // 2))
        settings = settings.model_copy(update={"ingresses": ingresses})
    # The engine decides which files are fetched, and a GGUF file then decides the engine.
    likely = settings.model_copy(update={"engine": choose_engine(settings)})
    model_dir = fetch_model(likely, weights=False)
    if advice := engine_advice(settings, model_dir):
        print(f"warmslot: note: {advice}", file=sys.stderr)
    settings = settings.model_copy(update={"engine": choose_engine(settings, model_dir)})
    try:
        check_engine(settings, model_dir)
        model = ServedModel.for_settings(settings, model_dir)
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


def bind(settings: Settings) -> Application:
    common: dict[str, Any] = {
        "max_ongoing_requests": _UNLIMITED,
        "graceful_shutdown_wait_loop_s": 0.2,
        # On one machine a failed start will fail again, and someone is waiting to hear why.
        "max_constructor_retry_count": 1 if isinstance(settings, LocalSettings) else 20,
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    }
    replica = serve.deployment(
        Replica,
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
    application: Application = ingress.bind(settings, replica.bind(settings))
    return application
