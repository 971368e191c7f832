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
