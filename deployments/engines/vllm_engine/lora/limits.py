"""How much room vLLM keeps for adapters, and which it would not compute as PEFT does."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open

from deployments.config import Settings, StartupError
from deployments.startup.adapters import WEIGHTS, adapter_folder, check_folder, max_rank

# Those that vLLM takes, from its default up, which leaves a small adapter room to grow.
_RANKS = (16, 32, 64, 128, 256, 320, 512)


def lora_arguments(settings: Settings) -> dict[str, Any]:
    if not settings.lora_adapters:
        return {}
    needed = 0
    for name in settings.lora_adapters:
        # A replica that starts while one is being rewritten must still serve all the rest.
        with suppress(Exception):
            needed = max(needed, max_rank(adapter_folder(settings, name)))
    return {
        "enable_lora": True,
        "max_loras": settings.max_loras,
        "max_lora_rank": next((rank for rank in _RANKS if rank >= needed), _RANKS[-1]),
        "worker_extension_cls": "deployments.engines.vllm_engine.lora.worker.AdapterTrials",
    }


def check_adapters(settings: Settings, model_dir: Path) -> None:
    if not (ours := lora_arguments(settings)):
        return
    arguments = ours | settings.engine_args
    for name in ("enable_lora", "worker_extension_cls"):
        if arguments[name] != ours[name]:
            raise StartupError(f"engine_args cannot set {name}: lora_adapters depends on it")
    if settings.device == "cuda" and arguments.get("dtype", settings.dtype) == "float32":
        raise StartupError("vLLM's LoRA kernels for GPUs need dtype=bfloat16 or dtype=float16")
    for name in settings.lora_adapters:
        try:
            check_folder(settings, name, model_dir)
        except ValueError as error:
            raise StartupError(str(error)) from None
        if problem := find_problem(adapter_folder(settings, name), arguments["max_lora_rank"]):
            raise StartupError(f"vLLM cannot serve adapter {name!r}: {problem}")


def find_problem(folder: Path, max_lora_rank: int) -> str | None:
    """Say what vLLM would refuse or get wrong, in an adapter that `check_folder` has accepted."""
    if (rank := max_rank(folder)) > max_lora_rank:
        return (
            f"its rank is {rank}, and there is room for {max_lora_rank}. "
            f"Restart with a higher max_lora_rank in engine_args, which goes up to {_RANKS[-1]}"
        )
    with safe_open(folder / WEIGHTS, "numpy") as weights:
        names = sorted(weights.keys())
    for name in names:
        # vLLM passes over the embeddings that PEFT saves. worker.py says why the head is left out.
        if ".lm_head." in name or not name.endswith((".lora_A.weight", ".lora_B.weight")):
            return f"it has {name}, and may change only the matrices inside the layers"
    return None
