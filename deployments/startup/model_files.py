"""Finds the model: a folder, a GGUF file, or a download from the hub."""

import glob
from pathlib import Path

from huggingface_hub import snapshot_download

from deployments.config import Settings, StartupError
from deployments.models.config import UnsupportedModelError
from deployments.startup.gguf_model.sources import download_gguf, find_gguf
from deployments.startup.weight_files import INDEX, SINGLE, shard_names, weight_files

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
_CODE_FILES = ["*.py", "*.model", "*.tiktoken"]  # With the vocabularies that only code can read.
# Fetched even if the index leaves one out: the fingerprints of stored chunks cover them all.
_USUAL_WEIGHTS = ["model*.safetensors"]


def fetch_model(settings: Settings, *, weights: bool) -> Path:
    """Return the model's folder. Without `weights`, only its config and tokenizer are fetched.

    A GGUF file holds all three, so it is always fetched. It gets a folder in the user's cache.
    """
    try:
        if file := find_gguf(settings.model, settings.revision):
            return _gguf_folder(file)
        return _fetch_folder(settings, weights)
    except (UnsupportedModelError, OSError) as error:
        raise StartupError(f"model {settings.model!r} cannot be served: {error}") from None


def _gguf_folder(file: Path) -> Path:
    from deployments.startup.gguf_model.folder import folder_for  # Only this needs `gguf`.

    return folder_for(file)


def _fetch_folder(settings: Settings, weights: bool) -> Path:
    folder = Path(settings.model).expanduser()
    if is_remote := not folder.is_dir():
        patterns = _TEXT_FILES + _CODE_FILES * settings.runs_model_code + _USUAL_WEIGHTS * weights
        folder = _download(settings.model, settings.revision, patterns)
    if not (folder / "config.json").is_file():
        if is_remote and (file := download_gguf(settings.model, settings.revision)):
            return _gguf_folder(file)
        raise StartupError(f"model {settings.model!r} has no config.json")
    if weights and (folder / INDEX).is_file():
        if is_remote:
            _download_shards(settings.model, folder)
        if not _may_load_another_format(settings, folder):
            weight_files(folder)
    return folder.absolute()


def _download_shards(model: str, snapshot: Path) -> None:
    has_single = (snapshot / SINGLE).is_file()
    try:
        names = shard_names(snapshot)
    except UnsupportedModelError:
        if has_single:
            return
        raise
    if has_single and SINGLE not in names:  # The shards would be a second copy.
        return
    if missing := [name for name in names if not (snapshot / name).is_file()]:
        # A snapshot is named after its commit. The branch may have moved on since.
        _download(model, snapshot.name, [glob.escape(name) for name in missing])


def _may_load_another_format(settings: Settings, folder: Path) -> bool:
    """vLLM passes over the index if it is told to, or if it finds Mistral's own files."""
    is_told = settings.engine_args.get("load_format", "auto") not in ("auto", "hf", "safetensors")
    return settings.engine == "vllm" and (is_told or any(folder.glob("consolidated*.safetensors")))


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            snapshot_download(
                model,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],  # Subfolders hold other formats of the same model.
            )
        )
    except Exception as error:  # The hub client raises many unrelated kinds.
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"model {model!r} is not a folder, and the hub did not supply it: {reason}"
        ) from None
