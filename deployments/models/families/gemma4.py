"""Gemma 4: as Gemma 3, with wider heads in its full layers.

The small models add an embedding for each layer, and their last layers read the KV of earlier
ones. One large model has experts beside each MLP.
"""

from dataclasses import replace
from typing import Any

from deployments.models.architecture import (
    Architecture,
    Experts,
    Layer,
    LayerInput,
    LayerInputs,
    SelfAttention,
)
from deployments.models.config import UnsupportedModelError
from deployments.models.families.gemma3 import read_gguf_windows
from deployments.models.family import Config, Family, GgufSettings
from deployments.models.parts import Parts, read_heads, read_window
from deployments.models.rope import Rope, read_rope


def describe(config: Config) -> Architecture:
    layers, unused, parts = [], [], Parts(config)
    ropes = {kind: _rope(config, kind) for kind in set(config.layer_types)}
    for index, mode in enumerate(config.kv_sharing_modes):
        rope = ropes[config.layer_types[index]]
        layers.append(_layer(Parts(config, index), rope, is_shared=mode == "reuse"))
        if mode == "reuse":  # Some checkpoints have these all the same.
            unused += [f"model.layers.{index}.self_attn.{letter}_" for letter in "kv"]
            unused += [f"blk.{index}.attn_{letter}" for letter in "kv"]
    inputs = None
    if size := getattr(config, "hidden_size_per_layer_input", 0):
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise UnsupportedModelError("vocab_size_per_layer_input is below vocab_size")
        words, width = config.vocab_size_per_layer_input, size * len(layers)
        inputs = LayerInputs(
            embedding=parts.matrix("embed_tokens_per_layer", "per_layer_token_embd", words, width),
            projection=parts.matrix("per_layer_model_projection", "per_layer_model_proj", width),
            norm=parts.norm("per_layer_projection_norm", "per_layer_proj_norm", size),
        )
    return parts.model(
        layers,
        embedding_scale=config.hidden_size**0.5,
        layer_inputs=inputs,
        logit_cap=config.final_logit_softcapping,
        unused=tuple(unused),
    )


def _rope(config: Config, kind: str) -> Rope:
    own = config.per_layer_config[config.layer_types.index(kind)]
    divisors = getattr(config, "rope_divisors", None) if kind == "full_attention" else None
    return read_rope(own, own.head_dim, kind, divisors)


def _layer(parts: Parts, rope: Rope, is_shared: bool) -> Layer:
    config, experts, layer_input = parts.config, None, None
    size = config.intermediate_size * (2 if is_shared and config.use_double_wide_mlp else 1)
    mlp = parts.mlp(parts.norm("pre_feedforward_layernorm", "ffn_norm"), size)
    if getattr(config, "enable_moe_block", False):
        mlp = replace(mlp, post_norm=parts.norm("post_feedforward_layernorm_1", "post_ffw_norm_1"))
        experts = _experts(parts)
    if size := getattr(config, "hidden_size_per_layer_input", 0):
        layer_input = LayerInput(
            gate=parts.matrix("per_layer_input_gate", "inp_gate", size),
            down=parts.matrix("per_layer_projection", "proj", config.hidden_size, size),
            post_norm=parts.norm("post_per_layer_input_norm", "post_norm"),
        )
    post_norm = parts.norm("post_feedforward_layernorm", "post_ffw_norm")
    scale = parts.vector("layer_scalar", "layer_output_scale.weight", 1)
    return Layer(_attention(parts, rope, is_shared), mlp, experts, post_norm, layer_input, scale)


def _attention(parts: Parts, rope: Rope, is_shared: bool) -> SelfAttention:
    config, bias = parts.config, parts.config.attention_bias
    kind, own = config.layer_types[parts.layer], config.per_layer_config[parts.layer]
    heads, window = read_heads(own), read_window(config, kind)
    attention = replace(
        parts.attention(heads, rope, window, qkv_bias=bias, output_bias=bias, qk_norm=True),
        scale=1.0,
        normalises_values=True,
        post_norm=parts.norm("post_attention_layernorm", "post_attention_norm"),
    )
    if is_shared:
        return replace(attention, key=None, value=None, key_norm=None)
    if config.attention_k_eq_v and not window:  # Values are the keys before their norm and RoPE.
        outputs = heads.num_kv_heads * heads.head_size
        value = parts.matrix("self_attn.k_proj", "attn_k", outputs, has_bias=bias)
        return replace(attention, value=value)
    return attention


def _experts(parts: Parts) -> Experts:
    config, count = parts.config, parts.config.num_experts
    norm = parts.norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2")
    sizes = count, config.top_k_experts, config.moe_intermediate_size
    return replace(
        parts.experts(norm, *sizes, name="experts", router_name="router.proj"),
        router_norm=parts.vector("router.scale", "ffn_gate_inp.scale", config.hidden_size),
        router_scale=config.hidden_size**-0.5,
        scales=parts.vector("router.per_expert_scale", "ffn_down_exps.scale", count),
        post_norm=parts.norm("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    )


def read_gguf(file: GgufSettings) -> dict[str, Any]:
    slides = file.pattern(6)
    sizes, kv_heads = file.sizes("feed_forward_length"), file.sizes("attention.head_count_kv")
    first_full = slides.index(False) if False in slides else 0
    config = read_gguf_windows(file, slides) | {
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] > sizes[0],
        "head_dim": file.size("attention.key_length_swa"),
        "global_head_dim": file.size("attention.key_length"),
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": not file.has_tensor(f"blk.{first_full}.attn_v.weight"),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", int, 0),
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": file.vocab_size,
    }
    if not file.has_tensor("blk.0.ffn_gate_inp.weight"):
        return config
    return config | {
        "enable_moe_block": True,
        "num_experts": file.size("expert_count"),
        "top_k_experts": file.size("expert_used_count"),
        "moe_intermediate_size": file.size("expert_feed_forward_length"),
    }


FAMILY = Family(
    "Gemma 4",
    {
        "gemma4_text": "Gemma4ForCausalLM",
        "gemma4": "Gemma4ForConditionalGeneration",
        "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
        "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    },
    describe,
    {"gemma4": "gemma4_text"},
    read_gguf,
)
