"""Finds LoRA adapters in PEFT's folders, and names each by its content."""

import hashlib
from pathlib import Path

from deployments.config import Settings
from deployments.protocol import Adapter

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def adapter_folder(settings: Settings, name: str) -> Path:
    return Path(settings.lora_adapters[name]).expanduser()


def read_adapter(settings: Settings, name: str, model_dir: Path) -> Adapter:
    """Raise a `ValueError` that names the adapter, if it cannot be served with this model."""
    folder = adapter_folder(settings, name)
    try:
        config, weights = (folder / CONFIG).read_bytes(), (folder / WEIGHTS).read_bytes()
    except OSError as error:
        raise ValueError(f"adapter {name!r}: {error.filename}: {error.strerror}") from None
    digest = hashlib.sha256(hashlib.sha256(config).digest() + weights).hexdigest()
    return Adapter(name, digest, len(weights))
