"""A digest of everything that decides a chunk's bytes."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from deployments.models.config import read_config
from deployments.startup.gguf_model.index import is_gguf, read_index


def identify(model_dir: Path, prefers_pickles: bool = False) -> list[object]:
    """Return the digests of the weights, and the model's config.

    The weights are all the safetensors files, since an engine may prefer some that the index does
    not name. If there are none, or the engine is told to pass over them, any file may hold weights,
    so all are covered. A GGUF model's are its shards.
    """
    config = read_config(model_dir / "config.json")
    files = sorted(model_dir.glob("*.safetensors"))
    if is_gguf(model_dir):
        files = read_index(model_dir).files
    elif prefers_pickles or not files:
        files = sorted(path for path in model_dir.iterdir() if path.is_file())
    return [[_digest(path) for path in files], config]


def fingerprint(model: list[object], **layout: object) -> bytes:
    """Cover what `identify` has found, and how an engine computes and lays out its KV."""
    text = json.dumps([*model, layout], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).digest()


def _digest(path: Path) -> str:
    """Return the file's SHA-256, without reading it if the hub's cache has named it by that.

    A snapshot's file links to the repository's `blobs/SHA256`. That may link on to the store that
    repositories share, `blobs/XX/XET_HASH`, whose names look the same but are another hash.
    """
    for link in _links(path):
        if link.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", link.name):
            return link.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _links(path: Path) -> Iterator[Path]:
    """Yield each name on the way to a file."""
    path.stat()  # Raises if the links go in a circle, or lead nowhere.
    while True:
        path = path.parent.resolve() / path.name
        yield path
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()
