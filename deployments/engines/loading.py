"""Checks and loads the engine that the settings ask for."""

from pathlib import Path

from deployments.config import Settings
from deployments.engines.interface import LoadedModel, Support
from deployments.engines.torch_engine import start as torch_start
from deployments.engines.vllm_engine import start as vllm_start

_ENGINES = {"torch": torch_start, "vllm": vllm_start}


def choose_engine(settings: Settings) -> str:
    if settings.engine != "auto":
        return settings.engine
    return "vllm" if settings.device == "cuda" and vllm_start.is_installed() else "torch"


def check_engine(settings: Settings, model_dir: Path) -> None:
    """Refuse what the engine cannot run, from the settings and the model's config alone."""
    _ENGINES[choose_engine(settings)].check(settings, model_dir)


def support_by_engine(model_dir: Path) -> dict[str, Support]:
    return {name: engine.support(model_dir) for name, engine in _ENGINES.items()}


def load_model(settings: Settings, model_dir: Path) -> LoadedModel:
    model: LoadedModel = _ENGINES[choose_engine(settings)].load_model(settings, model_dir)
    return model
