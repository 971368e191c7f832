"""Reads the JSON files in a model's folder."""

import json
from pathlib import Path
from typing import Any


class UnsupportedModelError(ValueError):
    """The model's files are broken, or need what is not implemented. The message says which."""


def read_config(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UnsupportedModelError(f"cannot read {path}: {error}") from error
    if not isinstance(config, dict):
        raise UnsupportedModelError(f"{path} does not hold a JSON object")
    return config


def read_text_config(model_dir: Path) -> dict[str, Any]:
    """Return config.json, flattened if the model also sees images and nests its text part."""
    config = read_config(model_dir / "config.json", optional=True)
    if isinstance(text := config.get("text_config"), dict):
        return text | {key: value for key, value in config.items() if value is not None}
    return config


def unsupported(what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"the torch engine does not implement {what}: try the model's safetensors with engine=vllm"
    )
