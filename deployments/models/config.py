"""Reads the JSON files in a model's folder."""

import json
from pathlib import Path
from typing import Any

_SIZES = "vocab_size", "max_position_embeddings"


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
        config = text | {key: value for key, value in config.items() if value is not None}
        if not config.keys() >= set(_SIZES):  # Gemma 3 leaves out what has its default value.
            return _default_sizes(model_dir) | config
    return config


def _default_sizes(model_dir: Path) -> dict[str, Any]:
    from transformers import AutoConfig  # Here, since it takes seconds to import.

    try:
        text = AutoConfig.from_pretrained(model_dir, trust_remote_code=False).get_text_config()
    except Exception:  # Whoever needs a size says that it is missing.
        return {}
    return {key: getattr(text, key) for key in _SIZES if hasattr(text, key)}


def unsupported(what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"the torch engine does not implement {what}: try the model's safetensors with engine=vllm"
    )
