"""A digest of everything that decides a chunk's bytes."""

import hashlib
import json
import re
from pathlib import Path

from deployments.startup.model_config import read_config


def fingerprint(model_dir: Path, prefers_pickles: bool = False, **layout: object) -> bytes:
    """Cover the weights, the model's config, and how an engine computes and lays out its KV.

    The weights are the safetensors files. If there are none, or the engine is told to pass over
    them, any file may hold weights, so all are covered.
    """
    config = read_config(model_dir / "config.json")
    files = sorted(model_dir.glob("*.safetensors"))
    if prefers_pickles or not files:
        files = sorted(path for path in model_dir.iterdir() if path.is_file())
    weights = [_digest(path) for path in files]
    text = json.dumps([weights, config, layout], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).digest()


def _digest(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # The hub's cache names a large file by this same digest.
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
