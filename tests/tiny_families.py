"""Tiny seeded models of each family beyond Llama's, with every option that its real models use."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.tiny_models import TINY

_COMMON = TINY | {"head_dim": 32, "intermediate_size": 96, "tie_word_embeddings": False}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "layer_types": [_LINEAR] * 3 + [_FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_GEMMA = {"num_hidden_layers": 6, "layer_types": [_SLIDING] * 5 + [_FULL], "sliding_window": 24}
_GEMMA4 = _GEMMA | {
    "model_type": "gemma4_text",
    "global_head_dim": 64,
    "vocab_size_per_layer_input": TINY["vocab_size"],
    "final_logit_softcapping": 3.0,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "qwen3-moe": _EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen3.5": _QWEN3_5,
    "qwen3.5-moe": _QWEN3_5
    | _EXPERTS
    | {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": 64,
        "layer_types": [_LINEAR, _FULL, _LINEAR, _LINEAR],
    },
    "gemma3": _GEMMA
    | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 32,
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            _FULL: {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        },
    },
    "gemma4-small": _GEMMA4
    | {
        "layer_types": [_SLIDING, _SLIDING, _FULL] * 2,
        "hidden_size_per_layer_input": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4-moe": _GEMMA4
    | {
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, _SLIDING, _FULL],
        "hidden_size_per_layer_input": 0,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "ministral3": {
        "model_type": "ministral3",
        "rope_parameters": _YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 4,
        "sliding_window": 24,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "rope_parameters": _YARN | {"truncate": False},
    },
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
WRAPPERS = {  # the `model_type` of a family's multimodal model, and its config for images
    "qwen3.5": (
        "qwen3_5",
        {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2},
    ),
    "gemma3": ("gemma3", _VISION),
    "gemma4-small": ("gemma4", _VISION | {"num_key_value_heads": 2, "position_embedding_size": 8}),
    "ministral3": ("mistral3", _VISION | {"model_type": "pixtral"}),
}


def build_family(folder, name, *, multimodal=False, save=None, **changes):
    """Write a config and weights, but no tokenizer, and return the folder."""
    text = _COMMON | CONFIGS[name] | changes
    if multimodal:
        wrapper, vision = WRAPPERS[name]
        config = AutoConfig.for_model(
            wrapper, text_config=text, vision_config=vision, tie_word_embeddings=False
        )
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text))
    generator = torch.Generator().manual_seed(0)
    for path, tensor in model.state_dict().items():
        tensor.normal_(*_spread(name, path, tensor), generator=generator)
    model.save_pretrained(folder, **save or {})
    return folder


def _spread(name, path, tensor):
    """Return a mean and a deviation at which a mistake in a tensor's use would show."""
    if path.endswith(("q_norm.weight", "k_norm.weight")) and name.startswith("gemma4"):
        return 0.6, 0.1  # Its scores are not scaled down, and sharp attention magnifies rounding.
    if "norm" in path or path.endswith(("scalar", "scale")):
        return tensor.mean().item(), 0.15  # Some are neutral at 0, others at 1.
    if path.endswith("A_log"):
        return -4.0, 1.0  # A slow decay, so that the state remembers a hundred tokens.
    if path.endswith("sinks"):
        return 2.0, 1.0
    if path.endswith("gate_up_proj_bias"):
        return 0.0, 3.0  # So that some values are clipped.
    if path.endswith("down_proj") and name == "gpt-oss":
        return 0.0, 0.03
    return 0.2 * path.endswith("conv1d.weight"), 0.15
