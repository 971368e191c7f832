"""Qwen3 with experts in the place of its MLPs."""

from dataclasses import replace
from typing import Any

from deployments.models.architecture import Architecture, Layer
from deployments.models.family import Config, Family, GgufSettings
from deployments.models.parts import Parts, read_heads
from deployments.models.rope import read_rope


def describe(config: Config) -> Architecture:
    heads, bias, layers = read_heads(config), config.attention_bias, []
    rope = read_rope(config, heads.head_size)
    for index in range(config.num_hidden_layers):
        parts = Parts(config, index)
        attention = parts.attention(
            heads, rope, config.sliding_window, qkv_bias=bias, output_bias=bias, qk_norm=True
        )
        norm = parts.norm("post_attention_layernorm", "ffn_norm")
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            layers.append(Layer(attention, parts.mlp(norm, config.intermediate_size)))
            continue
        experts = parts.experts(
            norm, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        )
        layers.append(Layer(attention, experts=replace(experts, normalises=config.norm_topk_prob)))
    return Parts(config).model(layers)


def read_gguf(file: GgufSettings) -> dict[str, Any]:
    return {
        "num_experts": file.size("expert_count"),
        "num_experts_per_tok": file.size("expert_used_count"),
        "moe_intermediate_size": file.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


FAMILY = Family(
    "Qwen3-MoE",
    {"qwen3_moe": "Qwen3MoeForCausalLM"},
    describe,
    {"qwen3moe": "qwen3_moe"},
    read_gguf,
)
