"""A digest of everything that decides a chunk's bytes."""

import hashlib
import json
import re
from pathlib import Path

from deployments.startup.model_config import read_config


def fingerprint(model_dir: Path, **layout: object) -> bytes:
    """Cover the weights, the model's config, and how an engine computes and lays out its KV."""
    config = read_config(model_dir / "config.json")
    weights = [_digest(path) for path in sorted(model_dir.glob("*.safetensors"))]
    text = json.dumps([weights, config, layout], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).digest()


def _digest(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # The hub's cache names a large file by this same digest.
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
