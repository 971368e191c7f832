"""`serve run deployments.local:app key=value …`: the whole server on one machine."""

import logging
import os
import signal
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, NoReturn

import torch
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.app import bind, count_gpus, resolve
from deployments.config import TEAMS_FILE, LocalSettings, Settings, StartupError, parse_settings
from deployments.engines.torch_engine.cache_tensors import CacheShape
from deployments.engines.torch_engine.model.weights import weight_files
from deployments.ingress.auth import NO_KEY_WARNING, Keys, is_loopback
from deployments.ingress.listener import bind_port
from deployments.models.registry import read_architecture
from deployments.replica.kv_exchange import HANDOVER_SECONDS
from deployments.startup.banner import banner, describe_model
from deployments.startup.demands import Demand, check_demands
from deployments.startup.gguf_model.index import is_gguf
from deployments.startup.model_files import fetch_model
from deployments.startup.model_list import with_config
from deployments.startup.private_ray import private_ray
from deployments.startup.watchdog import Watchdog

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_RESTART_SECONDS = 240  # Serve can take minutes to notice a frozen process and to end it.
_EXIT_SECONDS = HANDOVER_SECONDS + 30


def app(args: dict[str, Any]) -> NoReturn:
    """Serve until interrupted.

    It does not hand the application to `serve run`, which would exit 0 after a failed start.
    """
    try:
        local = parse_settings(LocalSettings, with_config(args))
        if teams := os.environ.get(TEAMS_FILE):  # Ray's processes inherit it.
            os.environ[TEAMS_FILE] = _absolute(teams)
        _check_port(local.host, local.port, Keys())
        with suppress(KeyboardInterrupt):
            _serve(_prepare(local), local.host, local.port)
    except StartupError as error:
        sys.exit(f"warmslot: {error}")
    sys.exit(0)


def _check_port(host: str, port: int, keys: Keys) -> None:
    try:
        with bind_port(host, port) as listening:
            if not (keys.guard_api or is_loopback(listening.getsockname()[0])):
                print(f"warmslot: warning: with host={host}, {NO_KEY_WARNING}", file=sys.stderr)
    except OSError as error:
        raise StartupError(f"cannot listen on host={host} port={port}: {error.strerror}") from None


def _prepare(local: LocalSettings) -> list[Settings]:
    """Check all that can be checked without Ray, and download each model once for its replicas."""
    models = resolve(local)
    gpus = count_gpus() if any(each.device == "cuda" for each in models) else 0
    check_demands([Demand(each, 0, 0) for each in models], gpus)  # before any long download
    demands = list(map(_fetch, models))
    check_demands(demands, gpus)
    return [demand.settings for demand in demands]


def _fetch(settings: Settings) -> Demand:
    folder = fetch_model(settings, weights=True)
    try:
        files = weight_files(folder)
    except ValueError as error:
        raise StartupError(str(error)) from None
    # Paths are settled here, so that they mean the same in every process.
    settled: dict[str, object] = {
        "model": str(
            files[0] if is_gguf(folder) else folder
        ),  # The cache may be cleared meanwhile.
        "served_model_name": settings.public_name,
        "disk_cache_dir": str(settings.tier_limits.disk_dir),
        "lora_adapters": {name: _absolute(path) for name, path in settings.lora_adapters.items()},
    }
    for key in ("record_trace", "request_log", "chat_template", "response_template"):
        if path := getattr(settings, key):
            settled[key] = _absolute(path)
    # Four bits are the least that a weight of 16 is quantised to.
    weight_bytes = sum(file.stat().st_size for file in files) // (4 if settings.quantization else 1)
    return Demand(settings.model_copy(update=settled), weight_bytes, _kv_bytes(settings, folder))


def _kv_bytes(settings: Settings, model_dir: Path) -> int:
    if settings.engine != "torch" or not settings.kv_cache_tokens:
        return 0
    dtype = torch.float32 if settings.dtype == "float32" else torch.float16
    shape = CacheShape(read_architecture(model_dir))
    return settings.kv_cache_tokens * shape.bytes_per_token("full", dtype)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _serve(models: list[Settings], host: str, port: int) -> None:
    for each in models:
        print(f"Starting {each.public_name} on the {each.engine} engine ...", flush=True)
    settings, began = models[0], time.monotonic()
    with private_ray(sum(m.most_replicas * (m.threads or 0) for m in models) or None) as watchdog:
        watchdog.limit_stop(settings.drain_timeout_s, _EXIT_SECONDS)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        _start_serve(watchdog)
        try:
            try:
                ingress = serve.run(bind(models), name="warmslot")
            except RuntimeError as error:
                raise StartupError(f"a replica could not start: {_cause(error)}") from None
            host = _LOOPBACK_FOR.get(host, host)
            _watch_health(watchdog, host, port, start_s=time.monotonic() - began)
            while not _is_healthy(host, port):
                time.sleep(0.1)
            facts = _ask(ingress.describe) or [([], {})] * len(models)
            described = [
                describe_model(each, fetch_model(each, weights=False), *own)
                for each, own in zip(models, facts, strict=True)
            ]
            print(banner(models, described, host, port), flush=True)
            _wait_and_drain(ingress, settings.drain_timeout_s)
        finally:
            with suppress(TimeoutError):  # Whatever is left, and the rest of Serve, ends with Ray.
                serve.delete("warmslot")


def _start_serve(watchdog: Watchdog) -> None:
    too_slow = f"Serve did not start within {_RESTART_SECONDS} s"
    watchdog.expect(too_slow, _RESTART_SECONDS)
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(proxy_location="Disabled", logging_config=quiet)  # The ingresses listen themselves.
    watchdog.cancel(too_slow)
    # Requests are served without the controller, but nothing that dies is replaced.
    watchdog.probe(serve.status, "Serve's controller has not answered", _RESTART_SECONDS)


def _watch_health(watchdog: Watchdog, host: str, port: int, start_s: float) -> None:
    """Leave Serve ample time to replace an ingress or the replicas, going by their first start."""
    patience = _RESTART_SECONDS + 3 * start_s
    watchdog.probe(lambda: _is_healthy(host, port), "/health has not answered 200", patience)


def _ask(method: Any) -> Any:
    with suppress(Exception):  # An ingress that dies just now costs the banner its details.
        return method.remote().result(timeout_s=30)
    return None


def _wait_and_drain(ingress: DeploymentHandle[Any], seconds: float) -> None:
    """After SIGTERM, give running requests `seconds`. Ctrl-C, or a second signal, ends them now."""
    terminated: list[int] = []

    def on_sigterm(number: int, frame: object) -> None:
        terminated.append(number)
        signal.signal(signal.SIGTERM, signal.default_int_handler)

    signal.signal(signal.SIGTERM, on_sigterm)
    try:
        while not terminated:
            time.sleep(0.2)
        print(f"Stopping: running requests have {seconds:g} s to finish.", flush=True)
        _drain(ingress, seconds)
    except KeyboardInterrupt:
        _drain(ingress, 0)


def _drain(ingress: DeploymentHandle[Any], seconds: float) -> None:
    with suppress(Exception):  # An ingress that is dead or stuck must not keep the server up.
        ingress.broadcast("drain", seconds).results(timeout_s=seconds + 3)


def _cause(error: RuntimeError) -> str:
    """Find the constructor's exception: the last line of the traceback in Serve's status."""
    deployments = serve.status().applications["warmslot"].deployments.values()
    messages = [d.message for d in deployments if d.status == "DEPLOY_FAILED"]
    return [*messages, str(error)][0].strip().rpartition("\n")[2]


def _is_healthy(host: str, port: int) -> bool:
    connection = HTTPConnection(host, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
