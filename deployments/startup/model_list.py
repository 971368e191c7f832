"""From the settings as typed to those of each model: `config` and `models`."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deployments.config import AnySettings, StartupError, parse_settings
from deployments.startup.yaml_files import read_yaml

# These belong to the ingresses, which all models share.
_SERVER_WIDE = {
    *("config", "models", "host", "port", "ingresses", "request_memory", "response_store"),
    *("request_timeout_s", "send_timeout_s", "drain_timeout_s", "log_requests", "request_log"),
}
_POOL_CHARS = 64


def with_config(args: Mapping[str, Any]) -> dict[str, Any]:
    """Add the settings in the file that `config` names. Those given beside it win."""
    if not (name := str(args.get("config") or "").strip()):
        return dict(args)
    try:
        found = read_yaml(Path(name).expanduser())
    except ValueError as error:
        raise StartupError(f"config: {error}") from None
    if found is None:  # Most likely it failed to be written, and the default model is not meant.
        raise StartupError(f"config: {name} is empty: give it settings, or {{}} for the defaults")
    if isinstance(found, dict) and "applications" in found:  # a cluster's Serve file
        match found["applications"]:
            case [{**application}]:
                found = application.get("args") or {}
            case _:
                raise StartupError(f"config: {name} must have exactly one application")
    if not isinstance(found, dict) or "config" in found:
        raise StartupError(f"config: {name} must hold settings as `key: value`, and no config")
    return {str(key): value for key, value in found.items()} | dict(args)


def split_models(settings: AnySettings) -> list[AnySettings]:
    """Return whole settings for each model that the server is to have."""
    models = [_one_model(settings, *each) for each in enumerate(settings.models)] or [settings]
    names = Counter(name for each in models for name in _names(each))
    for name in (name for name, count in names.items() if count > 1):
        raise StartupError(
            f"{name!r} names two models or adapters. Give each its own served_model_name, "
            "model_aliases and lora_adapters"
        )
    return models


def _one_model(settings: AnySettings, index: int, own: dict[str, Any]) -> AnySettings:
    for key in sorted(own.keys() & _SERVER_WIDE):
        raise StartupError(
            f"models[{index}]: {key} is for the whole server, so set it beside models"
        )
    shared = {key: getattr(settings, key) for key in settings.model_fields_set - {"models"}}
    try:
        model = parse_settings(type(settings), shared | own)
    except StartupError as error:
        raise StartupError(f"models[{index}]: {error}") from None
    pool = _pool_name(model.public_name)
    folders = {"disk_cache_dir": model.tier_limits.disk_dir, "record_trace": model.record_trace}
    inside = {k: str(Path(path, pool)) for k, path in folders.items() if path and not own.get(k)}
    return model.model_copy(update=inside).in_pool(pool)


def _pool_name(name: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_-]+", "-", name)[-_POOL_CHARS:].strip("-")
    if plain == name:
        return name
    return f"{plain}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def _names(settings: AnySettings) -> list[str]:
    return [*{settings.public_name, *settings.model_aliases}, *settings.lora_adapters]
