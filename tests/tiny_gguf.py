"""GGUF files, written from a model's folder as llama.cpp's converter lays them out."""

import json
import os
from unittest.mock import patch

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from deployments.config import Settings
from deployments.startup.model_files import fetch_model

# For `build_tiny_model`: a row is a whole number of blocks, of 32 weights or of a K-quant's 256.
FOR_BLOCKS = {"intermediate_size": 96}
FOR_K_QUANTS = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
# gguf cannot quantise to these. Where a block has its float16 scales, and a size that suits each.
_K_SCALES = {
    "Q2_K": {80: 0.02, 82: 0.03},
    "Q3_K": {108: 0.003},
    "Q4_K": {0: 0.0005, 2: 0.004},
    "Q5_K": {0: 0.00025, 2: 0.004},
    "Q6_K": {208: 0.0001},
}


def random_blocks(format, shape, seed=0):
    """Return a K-quant matrix of random bits, whose weights are of a tiny model's size."""
    rng = np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    blocks = rng.integers(0, 256, (shape[0] * shape[1] // weights, size), np.uint8)
    for at, scale in _K_SCALES[format].items():
        scales = (scale * rng.uniform(0.5, 1, (len(blocks), 1))).astype(np.float16)
        blocks[:, at : at + 2] = scales.view(np.uint8)
    return blocks.reshape(shape[0], -1)


def write_gguf(path, folder, format="F32", *, metadata=None, tensors=None, **writer_options):
    """Write the model in `folder`, and return the file, or the first shard.

    `format` is that of the matrices, or a function from a matrix's GGUF name to its format. A
    K-quant's weights are random. `metadata` and `tensors` replace entries, and None removes one.
    A tensor is an array, or a pair of its blocks and their format.
    """
    config = AutoConfig.from_pretrained(folder)
    family = "llama" if config.model_type == "mistral" else config.model_type
    writer = gguf.GGUFWriter(path, family, **writer_options)
    entries = (
        _settings(config, family)
        | vocabulary(folder, config.vocab_size, config.bos_token_id, config.eos_token_id)
        | (metadata or {})
    )
    for key, value in entries.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    choose = format if callable(format) else lambda name: format
    stored = {
        name: _encode(weight, choose(name), seed) if weight.ndim == 2 else weight
        for seed, (name, weight) in enumerate(_weights(folder, config, family).items())
    }
    for name, tensor in (stored | (tensors or {})).items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def open_gguf(path):
    """Return the model's folder, from a cache beside the file and not the user's."""
    with patch.dict(os.environ, XDG_CACHE_HOME=str(path.parent / "cache")):
        return fetch_model(Settings(model=str(path)), weights=True)


def _encode(weight, format, seed):
    if format in _K_SCALES:
        return random_blocks(format, weight.shape, seed), format
    return gguf.quantize(weight, gguf.GGMLQuantizationType[format]), format


def _head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _settings(config, family):
    rope = config.rope_parameters
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": _head_size(config),
        "attention.value_length": _head_size(config),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
        }
    if family == "smollm3":
        settings["attention.rope_pattern"] = [bool(each) for each in config.no_rope_layers]
    return {f"{family}.{key}": value for key, value in settings.items()}


def vocabulary(folder, size, bos=1, eos=2):
    """Take SmolLM2's tokenizer if it is there. Else the words are single bytes, and "ab"."""
    if (folder / "tokenizer_config.json").is_file():
        own = json.loads((folder / "tokenizer.json").read_text())
        tokens = sorted(own["model"]["vocab"], key=own["model"]["vocab"].get)
        merges, num_special = own["model"]["merges"], len(own["added_tokens"])
        template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    else:
        tokens = ["<unk>", "<s>", "</s>", "ab", "Ġ", "Ċ"]
        tokens += sorted(set(ByteLevel.alphabet()) - set(tokens))
        tokens += [f"word{token}" for token in range(len(tokens), size)]
        tokens, merges, num_special = tokens[:size], ["a b"], 3
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3] * num_special + [1] * (len(tokens) - num_special),
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": bos,
        "tokenizer.ggml.eos_token_id": eos,
        "tokenizer.chat_template": template,
    }


def _weights(folder, config, family):
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names, size = gguf.get_tensor_name_map(kind, config.num_hidden_layers), _head_size(config)
    weights = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if family in ("llama", "smollm3") and (".q_proj" in name or ".k_proj" in name):
            heads = [torch.stack(head.chunk(2), dim=1).flatten(0, 1) for head in weight.split(size)]
            weight = torch.cat(heads)
        weights[names.get_name(name, (".weight", ".bias"))] = weight.float().numpy()
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        weights["rope_freqs.weight"] = (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy()
    return weights
