"""Gemma 3: most layers see only a window, and every part has a norm on both sides."""

from dataclasses import replace
from typing import Any

from deployments.models.architecture import Architecture, Layer
from deployments.models.family import Config, Family, GgufSettings
from deployments.models.parts import Parts, name_layer_types, read_heads, read_window
from deployments.models.rope import read_rope

_LAYERS_OF_27B = 62


def describe(config: Config) -> Architecture:
    heads, bias, layers = read_heads(config), config.attention_bias, []
    ropes = {kind: read_rope(config, heads.head_size, kind) for kind in set(config.layer_types)}
    for index, kind in enumerate(config.layer_types):
        parts, window = Parts(config, index, norms_lack_one=True), read_window(config, kind)
        attention = replace(
            parts.attention(
                heads, ropes[kind], window, qkv_bias=bias, output_bias=bias, qk_norm=True
            ),
            scale=config.query_pre_attn_scalar**-0.5,
            post_norm=parts.norm("post_attention_layernorm", "post_attention_norm"),
        )
        mlp = replace(
            parts.mlp(
                parts.norm("pre_feedforward_layernorm", "ffn_norm"), config.intermediate_size
            ),
            post_norm=parts.norm("post_feedforward_layernorm", "post_ffw_norm"),
        )
        layers.append(Layer(attention, mlp))
    return Parts(config, norms_lack_one=True).model(
        layers, embedding_scale=config.hidden_size**0.5, logit_cap=config.final_logit_softcapping
    )


def read_gguf(file: GgufSettings) -> dict[str, Any]:
    window = file.get("attention.sliding_window", int, 0)
    # Files do not say how scores are scaled. Only the largest model does not go by its heads' size.
    scalar = file.size("attention.key_length")
    if file.num_layers == _LAYERS_OF_27B:
        scalar = file.size("embedding_length") // file.size("attention.head_count")
    return read_gguf_windows(file, file.pattern(6) if window > 0 else [False] * file.num_layers) | {
        "intermediate_size": file.size("feed_forward_length"),
        "query_pre_attn_scalar": scalar,
    }


def read_gguf_windows(file: GgufSettings, slides: list[bool]) -> dict[str, Any]:
    """Return the settings that Gemma 4 has too."""
    local = {"rope_type": "default", "rope_theta": file.positive("rope.freq_base_swa", 10_000.0)}
    return {
        "layer_types": name_layer_types(slides),
        "sliding_window": file.size("attention.sliding_window") if any(slides) else 1,
        "rope_parameters": {"full_attention": file.rope(), "sliding_attention": local},
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 0.0) or None,
    }


FAMILY = Family(
    "Gemma 3",
    {"gemma3_text": "Gemma3ForCausalLM", "gemma3": "Gemma3ForConditionalGeneration"},
    describe,
    {"gemma3": "gemma3_text"},
    read_gguf,
)
