"""From our settings to vLLM's arguments. What the user leaves unset, vLLM chooses."""

import secrets
from pathlib import Path
from typing import Any

from deployments.config import Settings
from deployments.engines.sizing import cpu_kv_bytes
from deployments.engines.vllm_engine.lora.limits import lora_arguments

# vLLM's arguments that we set, and what to use instead.
OURS = {
    "model": "use the setting model",
    "revision": "use the setting revision",
    "tokenizer": "put the tokenizer in the model's folder",
    "block_size": "use the setting block_size",
    "data_parallel_size": "use the setting replicas",
    "enable_prefix_caching": "the router depends on it",
    "kv_events_config": "its events hold prompts",
    "kv_transfer_config": "the tiers depend on it",
    "kv_offloading_size": "use the setting ram_cache",
    "disable_log_stats": "its metrics are exported",
    "enable_log_requests": "prompts are never logged",
}
# These leave the KV's bytes alone. Any other argument is part of the fingerprint.
ONLY_SIZES = {
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enforce_eager",
    "enable_lora",
    "max_loras",
    "max_cpu_loras",
    "max_lora_rank",
    "specialize_active_lora",
}
# vLLM gives these families ring buffers, sinks or special windows, which the connector does not
# copy. Where a field is named, that holds only for the models that set it.
_NOT_STORABLE = {
    "deepseek_v4": None,
    "dots3_note": None,
    "glm5_next": "index_topk",
    "unlimited": None,
    "qwen4_exp": "indexer_n_heads",
    "step5": "sparse_config",
    "": "param_sink_number",  # openPangu, whatever its config calls it
}


def vllm_arguments(settings: Settings, model_dir: Path) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "model": str(model_dir),
        "served_model_name": settings.public_name,
        "dtype": settings.dtype,
        "enable_prefix_caching": True,
        "generation_config": "vllm",  # The ingress has applied the model's defaults.
        "language_model_only": True,  # The ingress takes no images.
        "max_model_len": settings.max_context or -1,  # -1 is the longest that fits.
        "scheduling_policy": "priority",  # We give it the order of our own queue.
        "max_num_batched_tokens": settings.max_batch_tokens,
        "seed": secrets.randbits(31),  # Or all replicas would make the same draws.
    }
    is_on_cpu = settings.device != "cuda"
    # A block size rules out the attention back ends that lack it. A CPU has only one.
    if "block_size" in settings.model_fields_set or is_on_cpu:
        arguments["block_size"] = settings.block_size
    if "max_running" in settings.model_fields_set:
        arguments["max_num_seqs"] = settings.max_running
    if settings.num_workers > 1:  # Inside an actor, vLLM would ask Ray for its GPUs again.
        arguments["distributed_executor_backend"] = "mp"
    if settings.kv_cache_tokens:  # Or vLLM would size the cache again, after its warm-up.
        arguments["enable_extensible_kv_cache"] = False
    if is_on_cpu:
        arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": cpu_kv_bytes(settings)}
    return arguments | lora_arguments(settings) | settings.engine_args


def find_conflict(settings: Settings) -> str | None:
    """Say which of the user's arguments rules out the tiers, if one does."""
    for kind in ("pipeline", "decode_context", "prefill_context"):
        if settings.engine_args.get(f"{kind}_parallel_size", 1) != 1:
            return f"{kind}_parallel_size is above 1"
    if settings.engine_args.get("calculate_kv_scales"):
        return "its KV scales are calculated anew at each start"
    return None


def find_unstorable(config: dict[str, Any]) -> str | None:
    """Say so if a model's config shows that a connector could do nothing for it."""
    family = str(config.get("model_type"))
    for prefix, field in _NOT_STORABLE.items():
        if family.startswith(prefix) and (field is None or config.get(field)):
            return "some of its layers keep their KV in a form that cannot be stored"
    return None
