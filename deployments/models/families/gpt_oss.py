"""gpt-oss: a short window in every other layer, attention sinks, and experts with biases."""

from dataclasses import replace
from typing import Any

from deployments.models.architecture import Architecture, Experts, Layer, Matrix, Vector
from deployments.models.config import unsupported
from deployments.models.family import Config, Family, GgufSettings
from deployments.models.parts import Parts, name_layer_types, read_heads, read_window
from deployments.models.places import Place, Rows
from deployments.models.rope import read_rope


def describe(config: Config) -> Architecture:
    if (getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7)) != (1.702, 7):
        raise unsupported("another swiglu_alpha or swiglu_limit than gpt-oss's own")
    heads, bias, layers = read_heads(config), config.attention_bias, []
    rope = read_rope(config, heads.head_size)
    for index, kind in enumerate(config.layer_types):
        parts, window = Parts(config, index), read_window(config, kind)
        attention = replace(
            parts.attention(heads, rope, window, qkv_bias=bias, output_bias=bias),
            sinks=parts.vector("self_attn.sinks", "attn_sinks.weight", heads.num_heads),
        )
        layers.append(Layer(attention, experts=_experts(parts)))
    return Parts(config).model(layers)


def _experts(parts: Parts) -> Experts:
    config = parts.config
    count, hidden, size = config.num_local_experts, config.hidden_size, config.intermediate_size

    def stack(role: str, outputs: int, inputs: int) -> Matrix:
        name, stored, rows = "mlp.experts.down_proj", outputs, None
        if role != "down":  # The rows of gate and up take turns.
            name, stored, rows = (
                "mlp.experts.gate_up_proj",
                2 * size,
                Rows(1, size, 2, role == "up"),
            )
        plain = Place(name, (count, inputs, stored), rows, "transpose")
        packed = Place(f"{name}_blocks", (count, stored, inputs // 32, 16), rows)  # MXFP4
        places = parts.places(plain, Place(f"ffn_{role}_exps.weight", (count, outputs, inputs)))
        own_bias = Place(f"{name}_bias", (count, stored), rows)
        biases = parts.places(own_bias, Place(f"ffn_{role}_exps.bias", (count, outputs)))
        bias = Vector(count * outputs, biases)
        return Matrix(outputs, inputs, places | parts.places(packed, None), bias, count)

    norm = parts.norm("post_attention_layernorm", "post_attention_norm")
    router = parts.matrix("mlp.router", "ffn_gate_inp", count, has_bias=True)
    return replace(
        parts.experts(norm, count, config.num_experts_per_tok, size),
        activation="clipped_silu",
        router=replace(router, is_exact=True),
        gate=stack("gate", size, hidden),
        up=stack("up", size, hidden),
        down=stack("down", hidden, size),
    )


def read_gguf(file: GgufSettings) -> dict[str, Any]:
    return {
        "layer_types": name_layer_types(file.pattern(2)),
        "rope_parameters": file.rope(truncates=False),
        "sliding_window": file.size("attention.sliding_window"),
        "num_local_experts": file.size("expert_count"),
        "num_experts_per_tok": file.size("expert_used_count"),
        "intermediate_size": file.size("expert_feed_forward_length"),
    }


FAMILY = Family(
    "gpt-oss", {"gpt_oss": "GptOssForCausalLM"}, describe, {"gpt-oss": "gpt_oss"}, read_gguf
)
