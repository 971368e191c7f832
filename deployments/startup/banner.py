"""What a local server prints once it is ready."""

import json
import shlex
from pathlib import Path
from typing import Any

from deployments.config import API_KEY, Settings
from deployments.startup.gguf_model.index import is_gguf, read_index


def banner(
    settings: Settings,
    replicas: list[dict[str, Any]],
    chat: dict[str, str],
    host: str,
    port: int,
    weights: str | None = None,
) -> str:
    """`replicas` are their descriptions, since only they know what `auto` and free memory gave."""
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    body = {"model": settings.public_name, "messages": [{"role": "user", "content": "Hello!"}]}
    key = f'-H "Authorization: Bearer ${API_KEY}" ' if API_KEY in settings.key_variables else ""
    facts = _facts(settings, replicas) if replicas else {}
    formats = {"weights": weights} if weights else {}
    lines = [
        f"warmslot is ready at {url}/v1 with engine={settings.engine} "
        f"device={settings.device} replicas={settings.replicas}.",
        *(f"  {name:<12}{value}" for name, value in (formats | facts | chat).items()),
        "\nTry:\n",
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' "
        f"{key}-d {shlex.quote(json.dumps(body))}",
    ]
    return "\n".join(["", *lines, ""])


def describe_weights(settings: Settings, model_dir: Path) -> str | None:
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
