"""Ministral 3: as Mistral, with queries that grow beyond the context that it was trained on."""

from dataclasses import replace
from typing import Any

from deployments.models.architecture import Architecture, Layer
from deployments.models.family import Config, Family, GgufSettings
from deployments.models.parts import Parts, read_heads
from deployments.models.rope import read_rope


def describe(config: Config) -> Architecture:
    heads, layers = read_heads(config), []
    rope = read_rope(config, heads.head_size, divisors=getattr(config, "rope_divisors", None))
    if growth := config.rope_parameters.get("llama_4_scaling_beta"):
        period = max(1, config.rope_parameters["original_max_position_embeddings"])
        rope = replace(rope, growth=growth, period=period)
    for index in range(config.num_hidden_layers):
        parts = Parts(config, index, gguf_pairs_rows=True)
        norm = parts.norm("post_attention_layernorm", "ffn_norm")
        attention = parts.attention(heads, rope, config.sliding_window)
        layers.append(Layer(attention, parts.mlp(norm, config.intermediate_size)))
    return Parts(config).model(layers)


def read_gguf(file: GgufSettings) -> dict[str, Any]:
    rope = file.rope()
    if rope["rope_type"] == "yarn":
        rope["llama_4_scaling_beta"] = file.get("attention.temperature_scale", float, 0.0)
        if scale := file.get("rope.scaling.yarn_log_multiplier", float, 0.0):
            rope |= {"mscale": 1.0, "mscale_all_dim": scale}
    return {"intermediate_size": file.size("feed_forward_length"), "rope_parameters": rope}


FAMILY = Family(
    "Ministral 3",
    {"ministral3": "Ministral3ForCausalLM", "mistral3": "Mistral3ForConditionalGeneration"},
    describe,
    {"mistral3": "ministral3"},
    read_gguf,
)
