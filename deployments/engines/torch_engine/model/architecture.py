"""What a model's config asks for, and whether we implement it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from deployments.engines.torch_engine.model.rope import ROPE_TYPES, Rope, read_rope
from deployments.startup.model_config import UnsupportedModelError, read_config

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}
_REFUSED_KEYS = {
    "quantization_config": "quantised weights",
    "quantization": "quantised weights",
    "num_local_experts": "a mixture of experts",
    "num_experts": "a mixture of experts",
    "auto_map": "custom model code",
    "rope_interleaved": "interleaved RoPE",
    "dual_chunk_attention_config": "dual chunk attention",
    "attn_logit_softcapping": "soft-capped attention",
    "final_logit_softcapping": "soft-capped logits",
}


@dataclass(frozen=True, slots=True)
class Architecture:
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    hidden_size: int
    mlp_size: int
    vocab_size: int
    max_context: int
    norm_eps: float
    rope: Rope
    rotates: tuple[bool, ...]  # for each layer, whether it applies RoPE
    windows: tuple[int | None, ...]  # for each layer, how many positions a token sees; None is all
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_head: bool


def read_architecture(model_dir: Path) -> Architecture:
    """Read the config, and no weights. Raise `UnsupportedModelError` for what we cannot run."""
    _check_family(read_config(model_dir / "config.json"))
    try:
        # transformers fills in each family's defaults and translates older spellings.
        config = AutoConfig.from_pretrained(model_dir, trust_remote_code=False)
    except Exception as error:  # Its validators raise many types.
        raise UnsupportedModelError(f"config.json is not valid: {error}") from error
    _check_features(config)

    family = config.model_type
    attention_bias = family in ("llama", "qwen3", "smollm3") and config.attention_bias
    head_size = getattr(config, "head_dim", None) or (
        config.hidden_size // config.num_attention_heads
    )
    return Architecture(
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=head_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        vocab_size=config.vocab_size,
        max_context=_max_context(config),
        norm_eps=config.rms_norm_eps,
        rope=read_rope(config, head_size),
        rotates=_rotates(config),
        windows=_windows(config),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family in ("llama", "smollm3") and config.mlp_bias,
        qk_norm=family == "qwen3",
        tied_head=config.tie_word_embeddings,
    )


def _unsupported(what: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"the torch engine does not implement {what}")


def _check_family(raw: dict[str, Any]) -> None:
    family, classes = str(raw.get("model_type")), raw.get("architectures")
    if family not in _CLASSES or (classes and classes != [_CLASSES[family]]):
        raise _unsupported(
            f"model type {family!r} with architectures {classes}; "
            f"it runs {', '.join(_CLASSES.values())}"
        )
    for key, feature in _REFUSED_KEYS.items():
        if raw.get(key):
            raise _unsupported(f"{feature} ({key})")
    if raw.get("is_causal") is False:
        raise _unsupported("bidirectional attention (is_causal)")


def _check_features(config: Any) -> None:
    if config.model_type not in _CLASSES:  # transformers may reassign a family by its features.
        raise _unsupported(f"model type {config.model_type!r}")
    if config.hidden_act not in ("silu", "swish"):
        raise _unsupported(f"the activation {config.hidden_act!r}")
    rope = config.rope_parameters
    if rope.get("rope_type") not in ROPE_TYPES:
        raise _unsupported(f"the RoPE type {rope.get('rope_type')!r}")
    if rope.get("mrope_section"):
        raise _unsupported("multimodal RoPE (mrope_section)")
    fractions = rope.get("partial_rotary_factor"), getattr(config, "partial_rotary_factor", None)
    if any(fraction not in (None, 1) for fraction in fractions):
        raise _unsupported("partial rotary embeddings (partial_rotary_factor)")
    if config.num_key_value_heads < 1 or config.num_attention_heads % config.num_key_value_heads:
        raise _unsupported("a num_key_value_heads that does not divide num_attention_heads")
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in ("full_attention", "sliding_attention"):
            raise _unsupported(f"the layer type {kind!r}")


def _rotates(config: Any) -> tuple[bool, ...]:
    count: int = config.num_hidden_layers
    if config.model_type != "smollm3":
        return (True,) * count
    if len(config.no_rope_layers) < count:
        raise UnsupportedModelError(f"no_rope_layers must have an entry for all {count} layers")
    return tuple(map(bool, config.no_rope_layers[:count]))  # Despite the name, 1 means RoPE.


def _windows(config: Any) -> tuple[int | None, ...]:
    slides = config.model_type == "smollm3" and "sliding_attention" in config.layer_types
    if slides and not (config.use_sliding_window and config.sliding_window):
        # transformers' attention backends disagree on what that means.
        raise _unsupported("sliding layers without both use_sliding_window and a sliding_window")
    if config.model_type in ("qwen2", "qwen3", "smollm3"):
        return tuple(
            config.sliding_window if kind == "sliding_attention" else None
            for kind in config.layer_types
        )
    window: int | None = getattr(config, "sliding_window", None)
    if window and config.model_type == "llama":
        raise _unsupported("a sliding_window in a Llama model")
    return (window or None,) * int(config.num_hidden_layers)


def _max_context(config: Any) -> int:
    rope, limit = config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings alone.
        limit = max(limit, rope["factor"] * rope["original_max_position_embeddings"])
    return int(limit)
