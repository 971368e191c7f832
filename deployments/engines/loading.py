"""Checks and builds the engine that the settings ask for."""

from pathlib import Path

from cache.tiers.interface import TierObserver
from deployments.config import Settings
from deployments.engines.state import ReplicaState
from deployments.engines.torch_engine import start as on_torch
from deployments.engines.vllm_engine import start as on_vllm
from deployments.protocol import LocalEngine


def choose_engine(settings: Settings) -> str:
    if settings.engine != "auto":
        return settings.engine
    return "vllm" if settings.device == "cuda" and on_vllm.is_installed() else "torch"


def check_engine(settings: Settings, model_dir: Path) -> None:
    """Refuse what the engine cannot run, from the settings and the model's config alone."""
    (on_vllm if settings.engine == "vllm" else on_torch).check(settings, model_dir)


def start_engine(
    settings: Settings, model_dir: Path, state: ReplicaState, observer: TierObserver
) -> LocalEngine:
    start = on_vllm.start if settings.engine == "vllm" else on_torch.start
    return start(settings, model_dir, state, observer)
