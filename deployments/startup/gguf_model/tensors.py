"""Gives a GGUF model's tensors transformers' names, and checks them against its settings."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import gguf
import numpy as np

from deployments.startup.gguf_model.header import Header, damaged
from deployments.startup.gguf_model.index import StoredTensor
from deployments.startup.model_config import UnsupportedModelError

_ROPE_DIVISORS = "rope_freqs.weight"
_PAIRED_FAMILIES = ("llama", "smollm3")


class _Expected(NamedTuple):
    gguf_name: str
    name: str
    shape: tuple[int, ...]
    paired_heads: int = 0


def locate_tensors(shards: Sequence[Header], config: dict[str, Any]) -> dict[str, StoredTensor]:
    unread: dict[str, int] = {}
    for number, shard in enumerate(shards):
        for name in shard.tensors:
            if unread.setdefault(name, number) != number:
                raise damaged(shard.path, f"an earlier shard has the tensor {name!r} too")
    unread.pop(_ROPE_DIVISORS, None)
    tensors = {}
    for gguf_name, name, shape, paired_heads in _expected(config):
        if gguf_name not in unread:
            raise UnsupportedModelError(f"{shards[0].path} lacks the tensor {gguf_name}")
        number = unread.pop(gguf_name)
        _check(shards[number], gguf_name, shape)
        found = shards[number].tensors[gguf_name]
        tensors[name] = StoredTensor(
            number, found.offset, found.num_bytes, found.format, list(shape), paired_heads
        )
    if unread:
        raise UnsupportedModelError(
            f"{shards[0].path} has tensors that the torch engine does not implement, "
            f"such as {min(unread)[:100]!r}"
        )
    return tensors


def rope_divisors(shards: Sequence[Header], head_size: int) -> list[float] | None:
    """Llama 3's scaling is stored as what each pair's frequency is divided by."""
    for shard in shards:
        if tensor := shard.tensors.get(_ROPE_DIVISORS):
            _check(shard, _ROPE_DIVISORS, (head_size // 2,))
            data = np.fromfile(shard.path, np.uint8, tensor.num_bytes, offset=tensor.offset)
            divisors = gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.format])
            if not (np.isfinite(divisors) & (divisors > 0)).all():
                raise damaged(shard.path, f"{_ROPE_DIVISORS} is not all positive numbers")
            return [float(divisor) for divisor in divisors]
    return None


def _expected(config: dict[str, Any]) -> Iterator[_Expected]:
    """One at a time, so that a damaged count of layers fails at the first that is missing."""
    hidden, words = config["hidden_size"], config["vocab_size"]
    yield _Expected("token_embd.weight", "model.embed_tokens.weight", (words, hidden))
    yield _Expected("output_norm.weight", "model.norm.weight", (hidden,))
    if not config["tie_word_embeddings"]:
        yield _Expected("output.weight", "lm_head.weight", (words, hidden))
    layer = list(_expected_in_layer(config))
    for number in range(config["num_hidden_layers"]):
        for gguf_name, name, shape, heads in layer:
            yield _Expected(
                f"blk.{number}.{gguf_name}", f"model.layers.{number}.{name}", shape, heads
            )


def _expected_in_layer(config: dict[str, Any]) -> Iterator[_Expected]:
    family, hidden, mlp = config["model_type"], config["hidden_size"], config["intermediate_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size, is_paired = config["head_dim"], family in _PAIRED_FAMILIES
    qkv_bias, mlp_bias = config["attention_bias"] or family == "qwen2", config["mlp_bias"]
    for gguf_name, name, shape, has_bias, rotated_heads in (
        ("attn_q", "self_attn.q_proj", (heads * size, hidden), qkv_bias, heads),
        ("attn_k", "self_attn.k_proj", (kv_heads * size, hidden), qkv_bias, kv_heads),
        ("attn_v", "self_attn.v_proj", (kv_heads * size, hidden), qkv_bias, 0),
        ("attn_output", "self_attn.o_proj", (hidden, heads * size), config["attention_bias"], 0),
        ("ffn_gate", "mlp.gate_proj", (mlp, hidden), mlp_bias, 0),
        ("ffn_up", "mlp.up_proj", (mlp, hidden), mlp_bias, 0),
        ("ffn_down", "mlp.down_proj", (hidden, mlp), mlp_bias, 0),
    ):
        paired_heads = rotated_heads if is_paired else 0
        yield _Expected(f"{gguf_name}.weight", f"{name}.weight", shape, paired_heads)
        if has_bias:
            yield _Expected(f"{gguf_name}.bias", f"{name}.bias", shape[:1], paired_heads)
    yield _Expected("attn_norm.weight", "input_layernorm.weight", (hidden,))
    yield _Expected("ffn_norm.weight", "post_attention_layernorm.weight", (hidden,))
    if family == "qwen3":
        yield _Expected("attn_q_norm.weight", "self_attn.q_norm.weight", (size,))
        yield _Expected("attn_k_norm.weight", "self_attn.k_norm.weight", (size,))


def _check(shard: Header, name: str, shape: tuple[int, ...]) -> None:
    tensor = shard.tensors[name]
    if tensor.shape != shape:
        raise damaged(
            shard.path,
            f"the tensor {name} has shape {tensor.shape}, but the settings imply {shape}",
        )
    if not _can_dequantise(tensor.format):
        raise UnsupportedModelError(
            f"the tensor {name} in {shard.path} has the type {tensor.format}, which is not "
            "implemented: use another file of this model, such as Q4_K_M or Q8_0"
        )


@cache
def _can_dequantise(format: str) -> bool:
    kind = gguf.GGMLQuantizationType[format]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
