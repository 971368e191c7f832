"""From the settings to a vLLM engine. vLLM itself is imported only where it is used."""

import os
from functools import partial
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cache.tiers.interface import ChunkSpec
from deployments.config import Settings, StartupError
from deployments.engines.fingerprint import fingerprint, identify
from deployments.engines.interface import ALL_TIERS, LoadedModel, Support
from deployments.engines.sizing import count_threads
from deployments.engines.vllm_engine.arguments import ONLY_SIZES, OURS, find_unstorable
from deployments.engines.vllm_engine.connector.geometry import shard_bytes_per_token
from deployments.engines.vllm_engine.lora.limits import check_adapters
from deployments.engines.vllm_engine.messages import Shape
from deployments.models.config import read_text_config
from deployments.startup.gguf_model.index import is_gguf

# transformers' names for the layers that keep a window or a state, and that keep nothing.
_NOT_FULL = {"sliding_attention", "hybrid_sliding", "linear_attention", "mamba", "conv"}
_NO_KV = {"mlp", "moe"}
_RECURRENT = ("mamba", "mamba2", "falcon_mamba")  # Their configs list no layers.

HOW_TO_INSTALL = "in the checkout, run pip install '.[vllm]'"


def is_installed() -> bool:
    return find_spec("vllm") is not None


def _runs_on_cpu() -> bool:
    return bool(entry_points(group="vllm.platform_plugins")) or "cpu" in version("vllm")


def support(model_dir: Path) -> Support:
    if is_gguf(model_dir):
        return Support(runs=False, note="GGUF files run on engine=torch")
    config, runs, notes = read_text_config(model_dir), None, []
    if is_installed():
        import transformers
        from vllm.model_executor.models import ModelRegistry

        names = config.get("architectures") or ()
        if not set(names).isdisjoint(ModelRegistry.get_supported_archs()):
            runs = True
        elif "auto_map" in config or not set(names).isdisjoint(dir(transformers)):
            notes.append("vLLM does not list its architecture, and would try transformers' code")
        else:
            return Support(runs=False, note="vLLM does not list its architecture")
    else:
        notes.append("vLLM is not installed, so it could not be asked")
    if problem := _foresee_problem(_complete_config(model_dir) or config):
        return Support(runs, ("device",), "; ".join([*notes, problem]))
    return Support(runs, ALL_TIERS, "; ".join(notes))


def _complete_config(model_dir: Path) -> dict[str, Any] | None:
    """Older files leave it to transformers' class to say which layers have the window."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model_dir, trust_remote_code=False)
    except Exception:  # vLLM has classes of its own for some that transformers lacks or refuses.
        return None
    return {**config.get_text_config(decoder=True).to_dict(), "model_type": config.model_type}


def _foresee_problem(config: dict[str, Any]) -> str | None:
    """Say why the tiers will be off, as far as a config can tell."""
    if problem := find_unstorable(config):
        return problem
    kinds = config.get("layer_types") or config.get("layers_block_type") or ()
    if config.get("attention_chunk_size") and (not kinds or "chunked_attention" in kinds):
        return "some of its layers attend in chunks"
    if kinds:
        has_full = bool(set(kinds) - _NOT_FULL - _NO_KV)
    elif config.get("sliding_window") and config.get("use_sliding_window", True):
        has_full = "sliding_window_pattern" in config
    else:
        has_full = config.get("model_type") not in _RECURRENT
    return None if has_full else "none of its layers has full attention"


def check(settings: Settings, model_dir: Path) -> None:
    if is_gguf(model_dir):
        raise StartupError(
            "engine=vllm does not serve GGUF files: use engine=torch, or the model's safetensors"
        )
    if settings.quantization:
        raise StartupError(
            f"quantization={settings.quantization} needs engine=torch. For vLLM, choose a model "
            'that is quantised already, or set engine_args={"quantization": "fp8"}'
        )
    if not is_installed():
        raise StartupError(f"engine=vllm needs vLLM: {HOW_TO_INSTALL}")
    for name in settings.engine_args.keys() & OURS.keys():
        raise StartupError(f"engine_args cannot set {name}: {OURS[name]}")
    if settings.device != "cuda" and not _runs_on_cpu():
        raise StartupError("engine=vllm needs a GPU, and there is none: use engine=torch")
    if settings.logits_processors:
        raise StartupError("logits_processors needs engine=torch: vLLM's go in engine_args")
    if settings.batching == "static":
        raise StartupError("batching=static needs engine=torch")
    if settings.block_size < 16:
        raise StartupError("engine=vllm needs a block_size of at least 16")
    check_adapters(settings, model_dir)


def load_model(settings: Settings, model_dir: Path) -> LoadedModel:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_WORKER_MULTIPROC_METHOD="spawn")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # All its processes are on this machine.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if settings.device != "cuda":  # Or every replica binds itself to the same cores.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ["OMP_NUM_THREADS"] = str(count_threads(settings))
    from deployments.engines.vllm_engine.engine import VllmEngine
    from deployments.engines.vllm_engine.launch import RunningVllm

    vllm = RunningVllm(settings, model_dir)
    try:
        spec, num_shards = _choose_chunks(settings, model_dir, vllm.shape)
    except BaseException:
        vllm.close()
        raise
    return LoadedModel(
        spec,
        vllm.shape.num_blocks,
        vllm.dtype,
        partial(VllmEngine, vllm, num_shards, stall_seconds=settings.stall_timeout_s),
        vllm.close,
        vllm.tiers_problem,
        vllm.shape.planner.layout,
        vllm.shape.max_burst,
    )


def _choose_chunks(settings: Settings, model_dir: Path, shape: Shape) -> tuple[ChunkSpec, int]:
    """Return how chunks look, and into how many shards the ranks divide them."""
    geometry, layout, chunk_size = shape.geometry, shape.planner.layout, shape.planner.chunk_size
    if geometry is None:
        return ChunkSpec(bytes(32), chunk_size, 1), 0
    model = identify(model_dir, settings.engine_args.get("load_format") in ("pt", "npcache"))

    def spec_with(num_shards: int) -> ChunkSpec:
        digest = fingerprint(
            model,
            engine="vllm",
            dtype=settings.dtype,
            geometry=geometry.for_fingerprint(layout, num_shards),
            arguments={k: v for k, v in settings.engine_args.items() if k not in ONLY_SIZES},
            block_size=settings.block_size,
            chunk_size=chunk_size,
        )
        return ChunkSpec(digest, chunk_size, num_shards * shard_bytes_per_token(layout))

    num_shards = geometry.num_shards
    if num_shards < geometry.num_ranks and settings.disk_cache:
        # Chunks with a copy for every rank, as release 32910ab wrote them, stay in use.
        pattern = f"{spec_with(geometry.num_ranks).fingerprint[:8].hex()}-*.wskv"
        if any(settings.tier_limits.disk_dir.glob(pattern)):
            num_shards = geometry.num_ranks
    return spec_with(num_shards), num_shards
