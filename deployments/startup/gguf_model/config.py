"""From a GGUF file's settings to transformers' config.json and generation_config.json."""

import math
from collections.abc import Collection
from typing import Any

from deployments.startup.gguf_model.header import Header, damaged
from deployments.startup.model_config import UnsupportedModelError

# GGUF's name for a family is also transformers'. Mistral's files say llama.
_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}
_FRACTIONS = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}


def model_config(header: Header, tensor_names: Collection[str]) -> dict[str, Any]:
    """The names are those of all the shards. Only they tell of biases and of a tied head."""
    family = _family(header)

    def size(key: str, *default: int) -> int:
        if (value := header.get(f"{family}.{key}", int, *default)) < 1:
            raise damaged(header.path, f"{family}.{key} is {value}")
        return value

    hidden_size, num_heads = size("embedding_length"), size("attention.head_count")
    head_size = size("attention.key_length", hidden_size // num_heads)
    _check_features(header, family, head_size)
    config = {
        "model_type": family,
        "architectures": [_CLASSES[family]],
        "num_hidden_layers": size("block_count"),
        "hidden_size": hidden_size,
        "intermediate_size": size("feed_forward_length"),
        "num_attention_heads": num_heads,
        "num_key_value_heads": size("attention.head_count_kv", num_heads),
        "head_dim": head_size,
        "max_position_embeddings": size("context_length"),
        "rms_norm_eps": _positive(header, f"{family}.attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(header, family, size("context_length")),
        "tie_word_embeddings": "output.weight" not in tensor_names,
        "attention_bias": family != "qwen2" and "blk.0.attn_q.bias" in tensor_names,
        "mlp_bias": family in ("llama", "smollm3") and "blk.0.ffn_up.bias" in tensor_names,
    }
    # Older files have no pattern. Then every fourth layer goes without RoPE, as in transformers.
    if family == "smollm3" and (key := "smollm3.attention.rope_pattern") in header:
        config["no_rope_layers"] = [int(rotates) for rotates in header.get_list(key, bool)]
    return config


def sampling_defaults(header: Header) -> dict[str, float]:
    defaults = {
        name: header.get(f"general.sampling.{key}", float)
        for key, name in _FRACTIONS.items()
        if f"general.sampling.{key}" in header
    }
    if "general.sampling.top_k" in header:
        defaults["top_k"] = header.get("general.sampling.top_k", int)
    return defaults


def _family(header: Header) -> str:
    family = header.get("general.architecture", str)
    if (kind := header.get("general.type", str, "model")) in ("adapter", "mmproj", "imatrix"):
        raise UnsupportedModelError(f"{header.path} is an {kind} file, and not a model")
    if family not in _CLASSES:
        raise UnsupportedModelError(
            f"{header.path} has the architecture {family[:100]!r}, and GGUF files are served only "
            f"for {', '.join(_CLASSES)}: try the model's safetensors with engine=vllm"
        )
    return family


def _check_features(header: Header, family: str, head_size: int) -> None:
    scale = header.get(f"{family}.attention.scale", float, 0.0)
    features = {
        "a mixture of experts": header.get(f"{family}.expert_count", int, 0) > 0,
        "bidirectional attention": not header.get(f"{family}.attention.causal", bool, True),
        "partial rotary embeddings": head_size % 2 == 1
        or header.get(f"{family}.rope.dimension_count", int, head_size) != head_size,
        "its own scale of attention": scale != 0
        and not math.isclose(scale, head_size**-0.5, rel_tol=1e-5),
        "DeepSeek's variant of YaRN": f"{family}.rope.scaling.yarn_log_multiplier" in header,
        "a factor on RoPE": header.get(f"{family}.rope.scaling.attn_factor", float, 1.0) != 1,
    }
    for feature, is_needed in features.items():
        if is_needed:
            raise _unsupported(header, feature)


def _rope(header: Header, family: str, context: int) -> dict[str, Any]:
    prefix = f"{family}.rope.scaling"
    rope: dict[str, Any] = {"rope_theta": _positive(header, f"{family}.rope.freq_base", 10_000.0)}
    kind = header.get(f"{prefix}.type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise _unsupported(header, f"the RoPE scaling {kind[:100]!r}")
    key = f"{prefix}.factor" if f"{prefix}.factor" in header else f"{family}.rope.scale_linear"
    if kind == "none" or header.get(key, float, 0.0) in (0, 1):
        return rope | {"rope_type": "default"}
    rope |= {"rope_type": kind, "factor": _positive(header, key)}
    if kind == "yarn":
        original = header.get(f"{prefix}.original_context_length", int, 0)
        rope["original_max_position_embeddings"] = original if original > 0 else context
        rope["truncate"] = header.get(f"{prefix}.yarn_truncate", bool, True)
        for key, name in _YARN_KEYS.items():
            if f"{prefix}.{key}" in header:
                rope[name] = _positive(header, f"{prefix}.{key}")
    return rope


def _positive(header: Header, key: str, *default: float) -> float:
    if (value := header.get(key, float, *default)) <= 0:
        raise damaged(header.path, f"{key} is {value}")
    return value


def _unsupported(header: Header, feature: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{header.path} needs {feature}, which the torch engine does not implement"
    )
