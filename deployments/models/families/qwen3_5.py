"""Qwen3.5: gated delta layers between gated attention layers, with MLPs or with experts."""

from dataclasses import replace
from typing import Any

from deployments.models.architecture import (
    Architecture,
    GatedDelta,
    Layer,
    Matrix,
    SelfAttention,
    Vector,
)
from deployments.models.config import unsupported
from deployments.models.family import Config, Family, GgufSettings
from deployments.models.parts import Parts, name_layer_types, read_heads, read_window
from deployments.models.places import Place, Rows
from deployments.models.rope import Rope, read_rope


def describe(config: Config) -> Architecture:
    # For text, the three axes of its multimodal RoPE all hold the same position.
    rope, layers = read_rope(config, config.head_dim), []
    for index, kind in enumerate(config.layer_types):
        parts = Parts(config, index, norms_lack_one=True)
        mixer = (
            describe_delta(parts) if kind == "linear_attention" else _attention(parts, rope, kind)
        )
        norm = parts.norm("post_attention_layernorm", "post_attention_norm")
        if config.model_type == "qwen3_5_text":
            layers.append(Layer(mixer, parts.mlp(norm, config.intermediate_size)))
            continue
        size = config.shared_expert_intermediate_size
        shared = parts.mlp(norm, size, name="mlp.shared_expert", suffix="_shexp")
        share = replace(
            parts.matrix("mlp.shared_expert_gate", "ffn_gate_inp_shexp", 1), is_exact=True
        )
        experts = parts.experts(
            norm, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        )
        layers.append(Layer(mixer, replace(shared, share=share), experts))
    # A layer that guesses further tokens may follow.
    unused = "mtp.", "model.mtp.", f"blk.{len(layers)}."
    return Parts(config, norms_lack_one=True).model(layers, unused=unused)


def _attention(parts: Parts, rope: Rope, kind: str) -> SelfAttention:
    config, (count, _, size) = parts.config, (heads := read_heads(parts.config))
    bias, window = config.attention_bias, read_window(config, kind)
    plain = parts.attention(heads, rope, window, qkv_bias=bias, output_bias=bias, qk_norm=True)

    def half(start: int, rotated: int) -> Matrix:  # Each head's query is followed by its gate.
        rows = Rows(size, count, 2 * size, start, rotated)
        return parts.matrix("self_attn.q_proj", "attn_q", 2 * count * size, 0, bias, rows)

    return replace(plain, query=half(0, 2 * len(rope.frequencies)), gate=half(size, 0))


def describe_delta(parts: Parts) -> GatedDelta:
    config, hidden = parts.config, parts.config.hidden_size
    count, width = config.linear_num_value_heads, config.linear_conv_kernel_dim
    if count % config.linear_num_key_heads:
        raise unsupported("a linear_num_key_heads that does not divide linear_num_value_heads")
    values = count * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values

    def project(name: str, gguf_name: str, joint: str, sizes: tuple[int, int], at: int) -> Matrix:
        """In newer GGUF files it is one of the two parts of a `joint` tensor."""
        matrix = parts.matrix(f"linear_attn.in_proj_{name}", gguf_name, sizes[at])
        part = Place(f"{joint}.weight", (sum(sizes), hidden), Rows(sizes[at], start=at * sizes[0]))
        return replace(matrix, places=matrix.places | parts.places(None, part))

    conv = Place("linear_attn.conv1d.weight", (channels, width), None, "transpose")
    return GatedDelta(
        num_key_heads=config.linear_num_key_heads,
        num_value_heads=count,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        conv_width=width,
        cycles_keys=getattr(config, "linear_cycles_keys", False),
        norm=parts.norm("input_layernorm", "attn_norm"),
        qkv=project("qkv", "attn_qkv", "attn_qkv_gate", (channels, values), 0),
        gate=project("z", "attn_gate", "attn_qkv_gate", (channels, values), 1),
        beta=replace(project("b", "ssm_beta", "ssm_beta_alpha", (count, count), 0), is_exact=True),
        alpha=replace(
            project("a", "ssm_alpha", "ssm_beta_alpha", (count, count), 1), is_exact=True
        ),
        conv=Vector(width * channels, parts.places(conv, replace(conv, name="ssm_conv1d.weight"))),
        decay=parts.vector("linear_attn.A_log", "ssm_a", count, "minus exp"),
        alpha_bias=parts.vector("linear_attn.dt_bias", "ssm_dt.bias", count),
        head_norm=parts.vector("linear_attn.norm.weight", "ssm_norm.weight", values // count),
        output=parts.matrix("linear_attn.out_proj", "ssm_out", hidden, values),
    )


def read_gguf(file: GgufSettings) -> dict[str, Any]:
    interval, count = file.size("full_attention_interval", 4), file.size("ssm.time_step_rank")
    regular = [(index + 1) % interval > 0 for index in range(file.num_layers)]
    recurrent = file.by_layer("attention.recurrent_layers", bool) or regular
    rotated = file.size("rope.dimension_count") / file.size("attention.key_length")
    config: dict[str, Any] = {
        "layer_types": name_layer_types(recurrent, "linear_attention"),
        "rope_parameters": file.rope() | {"partial_rotary_factor": rotated},
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_value_head_dim": file.size("ssm.inner_size") // count,
        "linear_num_key_heads": file.size("ssm.group_count"),
        "linear_num_value_heads": count,
        "linear_cycles_keys": True,  # The converter reorders the value heads.
    }
    if file.architecture == "qwen35":
        return config | {"intermediate_size": file.size("feed_forward_length")}
    return config | {
        "num_experts": file.size("expert_count"),
        "num_experts_per_tok": file.size("expert_used_count"),
        "moe_intermediate_size": file.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": file.size("expert_shared_feed_forward_length"),
    }


FAMILY = Family(
    "Qwen3.5",
    {
        "qwen3_5_text": "Qwen3_5ForCausalLM",
        "qwen3_5": "Qwen3_5ForConditionalGeneration",
        "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
        "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    },
    describe,
    {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"},
    read_gguf,
)
