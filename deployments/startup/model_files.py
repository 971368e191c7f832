"""Finds the model: a folder, or a download from the hub."""

from pathlib import Path

from huggingface_hub import snapshot_download

from deployments.config import Settings, StartupError

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]


def fetch_model(settings: Settings, *, weights: bool) -> Path:
    """Return the model's folder. Without `weights`, only its config and tokenizer are fetched."""
    folder = Path(settings.model).expanduser()
    if not folder.is_dir():
        code = ["*.py"] * settings.runs_model_code
        folder = _download(settings, _TEXT_FILES + code + ["model*.safetensors"] * weights)
    if not (folder / "config.json").is_file():
        raise StartupError(f"model {settings.model!r} has no config.json")
    return folder.absolute()


def _download(settings: Settings, patterns: list[str]) -> Path:
    try:
        return Path(
            snapshot_download(
                settings.model,
                revision=settings.revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],  # Subfolders hold other formats of the same model.
            )
        )
    except Exception as error:  # The hub client raises many unrelated kinds.
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"model {settings.model!r} is not a folder, and the hub did not supply it: {reason}"
        ) from None
