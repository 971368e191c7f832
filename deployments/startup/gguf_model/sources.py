"""Finds the GGUF file that `model` means, on this machine or on the hub."""

import glob
import re
from pathlib import Path

from huggingface_hub import list_repo_files, snapshot_download

from deployments.models.config import UnsupportedModelError
from deployments.startup.gguf_model.names import choose, has_only_gguf, shard_names

_TAGGED = re.compile(r"(.+):([^:]+)")
_HUB_DEFAULT = "Q4_K_M"  # as in llama.cpp


def find_gguf(model: str, revision: str | None) -> Path | None:
    """Return a file of the model, or None if nothing but the hub could say that it is GGUF."""
    path = Path(model).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        names = [file.name for file in path.iterdir()]
        return path / choose(names, None) if has_only_gguf(names) else None
    if match := _TAGGED.fullmatch(model):
        if (folder := Path(match[1]).expanduser()).is_dir():
            return folder / choose(_names_under(folder), match[2])
        if folder.is_file():
            raise UnsupportedModelError(f"{match[1]} is a file, which takes no tag")
        if model.startswith(("/", ".", "~")):
            raise UnsupportedModelError(f"there is no folder {match[1]}")
        return download_gguf(match[1], revision, match[2])
    if model.lower().endswith(".gguf"):
        raise UnsupportedModelError("there is no such file. For the hub, write org/repo:TAG")
    # Such a repository often has a config.json, and would pass for one with safetensors.
    return download_gguf(model, revision) if "gguf" in model.lower() else None


def download_gguf(repository: str, revision: str | None, tag: str | None = None) -> Path | None:
    """Without a tag, return None unless the repository is known to have only GGUF weights."""
    try:
        names, note = list_repo_files(repository, revision=revision), ""
    except Exception as error:  # The hub client raises many unrelated kinds.
        names = _cached_names(repository, revision)
        if tag and not names:
            raise _not_supplied(error) from None
        note = f". Only the cache was searched, since the hub failed: {_first_line(error)}"
    if not tag and not has_only_gguf(names):
        return None
    try:
        first = choose(names, tag, _HUB_DEFAULT)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{error}{note}") from None
    patterns = [glob.escape(name) for name in shard_names(first)]
    try:
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=patterns, local_files_only=bool(note)
            ),
            first,
        )
    except Exception as error:
        raise _not_supplied(error) from None


def _cached_names(repository: str, revision: str | None) -> list[str]:
    try:
        snapshot = snapshot_download(
            repository, revision=revision, ignore_patterns=["*"], local_files_only=True
        )
    except Exception:
        return []
    return _names_under(Path(snapshot))


def _names_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _not_supplied(error: Exception) -> UnsupportedModelError:
    return UnsupportedModelError(f"the hub did not supply it: {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
