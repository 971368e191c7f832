"""From the settings to a vLLM engine. vLLM itself is imported only where it is used."""

import os
from functools import partial
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from cache.tiers.interface import ChunkSpec
from deployments.config import Settings, StartupError
from deployments.engines.fingerprint import fingerprint
from deployments.engines.interface import ALL_TIERS, LoadedModel, Support
from deployments.engines.sizing import count_threads, cpu_kv_bytes
from deployments.startup.model_config import read_text_config

# vLLM's arguments that we set, and what to use instead.
_OURS = {
    "model": "use the setting model",
    "revision": "use the setting revision",
    "tokenizer": "put the tokenizer in the model's folder",
    "block_size": "use the setting block_size",
    "data_parallel_size": "use the setting replicas",
    "enable_prefix_caching": "the router depends on it",
    "kv_events_config": "the router depends on it",
    "kv_transfer_config": "the tiers depend on it",
    "disable_log_stats": "the router depends on its statistics",
    "enable_log_requests": "prompts are never logged",
}
# These leave the KV's bytes alone. Any other argument is part of the fingerprint.
_ONLY_SIZES = {
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enforce_eager",
}


def is_installed() -> bool:
    return find_spec("vllm") is not None


def _runs_on_cpu() -> bool:
    return bool(entry_points(group="vllm.platform_plugins")) or "cpu" in version("vllm")


def support(model_dir: Path) -> Support:
    config, runs, notes = read_text_config(model_dir), None, []
    if is_installed():
        from vllm.model_executor.models import ModelRegistry

        known = set(ModelRegistry.get_supported_archs())
        if not (runs := not known.isdisjoint(config.get("architectures") or ())):
            return Support(runs=False, note="vLLM does not list its architecture")
    else:
        notes.append("vLLM is not installed, so it could not be asked")
    if _has_only_full_attention(config):
        return Support(runs, ALL_TIERS, "; ".join(notes))
    return Support(runs, ("device",), "; ".join([*notes, "not every layer has full attention"]))


def _has_only_full_attention(config: dict[str, Any]) -> bool:
    if kinds := config.get("layer_types") or config.get("layers_block_type"):
        return set(kinds) <= {"full_attention", "attention"}
    has_window = config.get("sliding_window") and config.get("use_sliding_window", True)
    is_recurrent = any(key.startswith(("mamba_", "linear_", "ssm_", "conv_")) for key in config)
    return not (has_window or is_recurrent or config.get("attention_chunk_size"))


def check(settings: Settings, model_dir: Path) -> None:
    if not is_installed():
        raise StartupError("engine=vllm needs vLLM: in the checkout, run pip install '.[vllm]'")
    for name in settings.engine_args.keys() & _OURS.keys():
        raise StartupError(f"engine_args cannot set {name}: {_OURS[name]}")
    if settings.device != "cuda" and not _runs_on_cpu():
        raise StartupError("engine=vllm needs a GPU, and there is none: use engine=torch")
    if settings.logits_processors:
        raise StartupError("logits_processors needs engine=torch: vLLM's go in engine_args")
    if settings.batching == "static":
        raise StartupError("batching=static needs engine=torch")
    if settings.block_size < 16:
        raise StartupError("engine=vllm needs a block_size of at least 16")


def load_model(settings: Settings, model_dir: Path) -> LoadedModel:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_WORKER_MULTIPROC_METHOD="spawn")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # All its processes are on this machine.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if settings.device != "cuda":  # Or every replica binds itself to the same cores.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ["OMP_NUM_THREADS"] = str(count_threads(settings))
    from deployments.engines.vllm_engine.engine import VllmEngine
    from deployments.engines.vllm_engine.launch import RunningVllm

    vllm = RunningVllm(_arguments(settings, model_dir), settings.hasher, settings.chunk_size)
    try:
        digest = fingerprint(
            model_dir,
            prefers_pickles=settings.engine_args.get("load_format") in ("pt", "npcache"),
            engine="vllm",
            dtype=settings.dtype,
            geometry=vllm.geometry.for_fingerprint(),
            arguments={k: v for k, v in settings.engine_args.items() if k not in _ONLY_SIZES},
            block_size=settings.block_size,
            chunk_size=settings.chunk_size,
        )
    except BaseException:
        vllm.close()
        raise
    return LoadedModel(
        ChunkSpec(digest, settings.chunk_size, vllm.geometry.bytes_per_token),
        vllm.num_blocks,
        vllm.dtype,
        partial(VllmEngine, vllm, stall_seconds=settings.stall_timeout_s),
        vllm.close,
        vllm.geometry.problem,
    )


def _arguments(settings: Settings, model_dir: Path) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "model": str(model_dir),
        "served_model_name": settings.public_name,
        "dtype": settings.dtype,
        "block_size": settings.block_size,
        "enable_prefix_caching": True,
        "generation_config": "vllm",  # The ingress has applied the model's defaults.
        "max_model_len": settings.max_context or -1,  # -1 is the longest that fits.
        "scheduling_policy": "priority",  # We give it the order of our own queue.
        "max_num_seqs": settings.max_running,
        "max_num_batched_tokens": settings.max_batch_tokens,
    }
    if settings.num_workers > 1:  # Inside an actor, vLLM would ask Ray for its GPUs again.
        arguments["distributed_executor_backend"] = "mp"
    if settings.kv_cache_tokens:  # vLLM keeps one block for itself.
        arguments["num_gpu_blocks_override"] = settings.kv_cache_tokens // settings.block_size + 1
    if settings.device != "cuda":
        arguments |= {
            "enforce_eager": True,
            "kv_cache_memory_bytes": _cpu_bytes(settings, model_dir),
        }
    return arguments | settings.engine_args


def _cpu_bytes(settings: Settings, model_dir: Path) -> int:
    if not settings.kv_cache_tokens:
        return cpu_kv_bytes(settings)
    config = AutoConfig.from_pretrained(model_dir, trust_remote_code=settings.runs_model_code)
    config = config.get_text_config()
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    num_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    float32_bytes: int = 8 * config.num_hidden_layers * num_heads * head_size
    return (settings.kv_cache_tokens + settings.block_size) * float32_bytes
