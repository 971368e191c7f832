"""The families that the torch engine runs."""

from pathlib import Path
from typing import Any

from deployments.models.architecture import Architecture
from deployments.models.config import UnsupportedModelError, read_config, unsupported
from deployments.models.families import (
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    ministral3,
    qwen3_5,
    qwen3_moe,
)
from deployments.models.family import Config, Family

FAMILIES = (
    llama.FAMILY,
    qwen3_moe.FAMILY,
    qwen3_5.FAMILY,
    gemma3.FAMILY,
    gemma4.FAMILY,
    ministral3.FAMILY,
    gpt_oss.FAMILY,
)
BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.classes}
BY_GGUF_NAME = {name: family for family in FAMILIES for name in family.gguf_types}

_QUANTISATIONS = ("fp8", "mxfp4")
_REFUSED_KEYS = {
    "quantization": "quantised weights",
    "auto_map": "custom model code",
    "rope_interleaved": "interleaved RoPE",
    "dual_chunk_attention_config": "dual chunk attention",
    "attn_logit_softcapping": "soft-capped attention",
}


def read_architecture(model_dir: Path) -> Architecture:
    """Read the config, and no weights. Raise `UnsupportedModelError` for what we cannot run."""
    from transformers import AutoConfig  # Here, since it imports torch.

    _check(read_config(model_dir / "config.json"))
    try:
        # transformers fills in each family's defaults and translates older spellings.
        config = _text_config(AutoConfig.from_pretrained(model_dir, trust_remote_code=False))
        arch = _family(config.model_type).describe(config)
    except UnsupportedModelError:
        raise
    except Exception as error:  # Its validators raise many types, and let some nonsense pass.
        reason = " ".join(str(error).split())[:500]
        raise UnsupportedModelError(f"config.json is not valid: {reason}") from error
    if not any(layer.attention for layer in arch.layers):
        raise unsupported("a model without attention layers")
    return arch


def _family(model_type: str) -> Family:
    if model_type not in BY_MODEL_TYPE:
        raise UnsupportedModelError(
            f"the torch engine does not implement the model type {model_type!r}: try engine=vllm. "
            f"It runs {', '.join(family.name for family in FAMILIES)}"
        )
    return BY_MODEL_TYPE[model_type]


def _text_config(whole: Config) -> Config:
    config = whole.get_text_config()
    config.tie_word_embeddings = config.tie_word_embeddings or whole.tie_word_embeddings
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or getattr(config, "is_causal", None) is False:
        raise unsupported("bidirectional attention (is_causal, use_bidirectional_attention)")
    return config


def _check(raw: dict[str, Any]) -> None:
    model_type, classes = str(raw.get("model_type")), raw.get("architectures")
    own = _family(model_type).classes[model_type]
    if classes and classes != [own]:
        raise unsupported(f"the architectures {classes}, but only {own}")
    text = raw.get("text_config")
    for part in (raw, text) if isinstance(text, dict) else (raw,):
        for key, feature in _REFUSED_KEYS.items():
            if part.get(key):
                raise unsupported(f"{feature} ({key})")
    if packing := raw.get("quantization_config"):
        method = packing.get("quant_method") if isinstance(packing, dict) else None
        if method not in _QUANTISATIONS:
            raise UnsupportedModelError(
                f"the torch engine does not read weights that are quantised by {method!r} "
                "(quantization_config): use a GGUF file, the 16-bit weights, or engine=vllm"
            )
