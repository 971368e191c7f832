"""The Llama family: attention and a gated MLP in every layer."""

from typing import Any

from deployments.models.architecture import Architecture, Layer
from deployments.models.config import UnsupportedModelError, unsupported
from deployments.models.family import Config, Family, GgufSettings
from deployments.models.parts import Parts, read_heads, read_window
from deployments.models.rope import read_rope


def describe(config: Config) -> Architecture:
    _refuse_others(config)
    kind, heads = config.model_type, read_heads(config)
    rope = read_rope(config, heads.head_size, divisors=getattr(config, "rope_divisors", None))
    attention_bias = kind in ("llama", "qwen3", "smollm3") and config.attention_bias
    layers = []
    for index, (rotates, window) in enumerate(zip(_rotates(config), _windows(config), strict=True)):
        parts = Parts(config, index, gguf_pairs_rows=kind in ("llama", "smollm3"))
        attention = parts.attention(
            heads,
            rope if rotates else None,
            window,
            qkv_bias=attention_bias or kind == "qwen2",
            output_bias=attention_bias,
            qk_norm=kind == "qwen3",
        )
        norm = parts.norm("post_attention_layernorm", "ffn_norm")
        mlp_bias = kind in ("llama", "smollm3") and config.mlp_bias
        layers.append(Layer(attention, parts.mlp(norm, config.intermediate_size, mlp_bias)))
    # The chunks that users have stored for these models hold every layer's KV.
    return Parts(config).model(layers, frees_windows=False)


def _refuse_others(config: Config) -> None:
    """transformers ignores these keys here, so the model must be of another family."""
    for key in "num_local_experts", "num_experts":
        if getattr(config, key, None):
            raise unsupported(f"a mixture of experts ({key}) in a {config.model_type} model")
    if getattr(config, "final_logit_softcapping", None):
        raise unsupported(f"final_logit_softcapping in a {config.model_type} model")
    rope = config.rope_parameters
    if rope.get("mrope_section"):
        raise unsupported("multimodal RoPE (mrope_section)")
    fractions = rope.get("partial_rotary_factor"), getattr(config, "partial_rotary_factor", None)
    if any(fraction not in (None, 1) for fraction in fractions):
        raise unsupported(f"partial_rotary_factor in a {config.model_type} model")


def _rotates(config: Config) -> list[bool]:
    count: int = config.num_hidden_layers
    if config.model_type != "smollm3":
        return [True] * count
    if len(config.no_rope_layers) < count:
        raise UnsupportedModelError(f"no_rope_layers must have an entry for all {count} layers")
    return list(map(bool, config.no_rope_layers[:count]))  # Despite the name, 1 means RoPE.


def _windows(config: Config) -> list[int | None]:
    slides = config.model_type == "smollm3" and "sliding_attention" in config.layer_types
    if slides and not (config.use_sliding_window and config.sliding_window):
        # transformers' attention backends disagree on what that means.
        raise unsupported("sliding layers without both use_sliding_window and a sliding_window")
    if config.model_type in ("qwen2", "qwen3", "smollm3"):
        return [read_window(config, kind) for kind in config.layer_types]
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise unsupported(f"the layer types {config.layer_types}")
    window: int | None = getattr(config, "sliding_window", None)
    if window and config.model_type == "llama":
        raise unsupported("a sliding_window in a Llama model")
    return [window or None] * int(config.num_hidden_layers)


def read_gguf(file: GgufSettings) -> dict[str, Any]:
    kind = file.architecture
    config: dict[str, Any] = {
        "intermediate_size": file.size("feed_forward_length"),
        "attention_bias": kind != "qwen2" and file.has_tensor("blk.0.attn_q.bias"),
        "mlp_bias": kind in ("llama", "smollm3") and file.has_tensor("blk.0.ffn_up.bias"),
    }
    # Older files have no pattern. Then every fourth layer goes without RoPE, as in transformers.
    if kind == "smollm3" and (pattern := file.by_layer("attention.rope_pattern", bool)):
        config["no_rope_layers"] = list(map(int, pattern))
    return config


FAMILY = Family(
    "Llama",
    {
        "llama": "LlamaForCausalLM",
        "mistral": "MistralForCausalLM",
        "qwen2": "Qwen2ForCausalLM",
        "qwen3": "Qwen3ForCausalLM",
        "smollm3": "SmolLM3ForCausalLM",
    },
    describe,
    {name: name for name in ("llama", "qwen2", "qwen3", "smollm3")},  # Mistral's files say llama.
    read_gguf,
)
