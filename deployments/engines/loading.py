"""Checks and loads the engine that the settings ask for."""

from pathlib import Path

from deployments.config import Settings
from deployments.engines.interface import LoadedModel, Support
from deployments.engines.torch_engine import start as torch_start
from deployments.engines.vllm_engine import start as vllm_start
from deployments.startup.gguf_model.index import is_gguf

_ENGINES = {"torch": torch_start, "vllm": vllm_start}


def choose_engine(settings: Settings, model_dir: Path | None = None) -> str:
    """Until the model has been fetched, it is taken to be safetensors."""
    if settings.engine != "auto":
        return settings.engine
    return "vllm" if _suits_vllm(settings, model_dir) and vllm_start.is_installed() else "torch"


def engine_advice(settings: Settings, model_dir: Path) -> str | None:
    """Say how to get vLLM, if `auto` would have taken it."""
    if settings.engine != "auto" or vllm_start.is_installed():
        return None
    advice = "vLLM is not installed, so the GPU runs the torch engine. To get vLLM: "
    return advice + vllm_start.HOW_TO_INSTALL if _suits_vllm(settings, model_dir) else None


def _suits_vllm(settings: Settings, model_dir: Path | None) -> bool:
    needs_torch = settings.quantization or (model_dir and is_gguf(model_dir))
    return settings.device == "cuda" and not needs_torch


def check_engine(settings: Settings, model_dir: Path) -> None:
    """Refuse what the engine cannot run, from the settings and the model's config alone."""
    _ENGINES[choose_engine(settings, model_dir)].check(settings, model_dir)


def support_by_engine(model_dir: Path) -> dict[str, Support]:
    return {name: engine.support(model_dir) for name, engine in _ENGINES.items()}


def load_model(settings: Settings, model_dir: Path) -> LoadedModel:
    engine = _ENGINES[choose_engine(settings, model_dir)]
    model: LoadedModel = engine.load_model(settings, model_dir)
    return model
