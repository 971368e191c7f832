"""What a local server prints once it is ready."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deployments.config import API_KEY, TEAMS_FILE, Settings
from deployments.startup.gguf_model.index import is_gguf, read_index


def banner(
    models: Sequence[Settings], facts: Sequence[dict[str, str]], host: str, port: int
) -> str:
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    first, is_alone = models[0], len(models) == 1
    body = {"model": first.public_name, "messages": [{"role": "user", "content": "Hello!"}]}
    variable = f"${API_KEY}" if API_KEY in first.key_variables else ""
    variable = variable or ("TEAM_KEY" if TEAMS_FILE in first.key_variables else "")
    key = variable and f'-H "Authorization: Bearer {variable}" '
    served = _placement(first) if is_alone else f"{len(models)} models"
    lines = [f"warmslot is ready at {url}/v1 with {served}."]
    for settings, own in zip(models, facts, strict=True):
        lines += [] if is_alone else [f"\n{settings.public_name}: {_placement(settings)}"]
        lines += (f"  {name:<12}{value}" for name, value in own.items())
    command = f"curl {url}/v1/chat/completions -H 'Content-Type: application/json' {key}"
    return "\n".join(["", *lines, "\nTry:\n", f"  {command}-d {shlex.quote(json.dumps(body))}", ""])


def describe_model(
    settings: Settings, model_dir: Path, replicas: list[dict[str, Any]], chat: dict[str, str]
) -> dict[str, str]:
    """`replicas` are their descriptions, since only they know what `auto` and free memory gave."""
    extras = {
        "weights": _weights(settings, model_dir),
        "adapters": ", ".join(settings.lora_adapters),
    }
    facts = {name: value for name, value in extras.items() if value}
    return facts | (_facts(settings, replicas) if replicas else {}) | chat


def _placement(settings: Settings) -> str:
    return f"engine={settings.engine} device={settings.device} replicas={settings.replicas}"


def _weights(settings: Settings, model_dir: Path) -> str | None:
    """Name their format, unless `dtype` says it all."""
    if is_gguf(model_dir):
        return f"{', '.join(read_index(model_dir).formats)}, from GGUF"
    return settings.quantization and f"{settings.quantization.upper()}, quantised while loading"


def _facts(settings: Settings, replicas: list[dict[str, Any]]) -> dict[str, str]:
    def least(field: str) -> int:
        return int(min(replica[field] for replica in replicas))

    ram, disk = least("ram_cache_bytes"), least("disk_cache_bytes")
    return {
        "context": f"{least('max_context'):,} tokens",
        "dtype": ", ".join(sorted({replica["dtype"] for replica in replicas})),
        "KV cache": f"{least('kv_cache_tokens'):,} tokens for each replica",
        "RAM tier": f"{_size(ram)} for each replica" if ram else "off",
        "disk tier": f"{_size(disk)} in {settings.tier_limits.disk_dir}" if disk else "off",
    }


def _size(num_bytes: int) -> str:
    power = min((num_bytes.bit_length() - 1) // 10, 4)
    return f"{round(num_bytes / 1024**power, 1):g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
