"""A model's packed weights, which all the replicas on a machine share."""

import hashlib
import json
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from deployments import startup
from deployments.engines import torch_engine
from deployments.engines.torch_engine.model.architecture import Architecture
from deployments.engines.torch_engine.model.rope import pair_up
from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.native.library import Library, Pointer
from deployments.engines.torch_engine.native.packing import PackedMatrix, Packer
from deployments.engines.torch_engine.native.sharing import SharedMemory

# The packages that read and pack weights, which may be upgraded while a server runs.
_READERS = [Path(package.__path__[0]) for package in (startup, torch_engine)]
# The fields of a struct in c/api.h. A number is a vector's offset.
Fields = dict[str, int | PackedMatrix]


class PackedWeights:
    """The file holds the weights, then a JSON index of them, and last the index's offset."""

    def __init__(self, arch: Architecture, weights: Weights, dtype: str, library: Library) -> None:
        self._ffi = library.ffi
        key = _key([*weights.files, library.path], arch, dtype, weights.quantization)
        self._memory = memory = SharedMemory(key, partial(_pack, arch, weights, dtype, library))
        start = int.from_bytes(memory.read(memory.size - 8, memory.size))
        index = json.loads(memory.read(start, memory.size - 8))
        self.dtype: str = index["dtype"]
        self.model = self._resolve(index["model"])
        self.layers = [self._resolve(layer) for layer in index["layers"]]

    def _resolve(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Turn offsets into addresses."""
        return {
            name: self._at(value)
            if isinstance(value, int)
            else [self._at(value[0]), self._at(value[1]), *value[2:]]
            for name, value in fields.items()
        }

    def _at(self, offset: int | None) -> Pointer:
        return self._ffi.cast("void *", 0 if offset is None else self._memory.address + offset)


def _key(files: list[Path], *settings: object) -> str:
    """Cover all that decides the packed bytes, without reading the weights."""
    code = sorted(file for package in _READERS for file in package.rglob("*.py"))
    states = [file.stat() for file in (*files, *code)]
    versions = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in states]
    return hashlib.sha256(repr((versions, settings)).encode()).hexdigest()


def _pack(
    arch: Architecture, weights: Weights, dtype: str, library: Library, file: IO[bytes]
) -> None:
    shape = arch.vocab_size, arch.hidden_size
    embedding = weights.take_stored("model.embed_tokens.weight", *shape)
    if dtype == "auto":  # A 16-bit checkpoint keeps its bits.
        is_bfloat16 = isinstance(embedding, Tensor) and embedding.dtype == torch.bfloat16
        dtype = "bfloat16" if is_bfloat16 else "float16"
    packer = Packer(library, dtype, file)
    layers = [_pack_layer(index, arch, weights, packer) for index in range(arch.num_layers)]
    model: Fields = {"norm": packer.vector(weights.take("model.norm.weight", arch.hidden_size))}
    if arch.tied_head and "lm_head.weight" not in weights:
        model["head"] = model["embedding"] = packer.matrix(embedding)
    else:
        model["head"] = packer.matrix(weights.take_stored("lm_head.weight", *shape))
        model["embedding"] = packer.matrix(embedding)
    model["frequencies"] = packer.vector(torch.tensor(arch.rope.frequencies))
    weights.refuse_leftovers()
    start = file.tell()
    file.write(json.dumps({"dtype": dtype, "model": model, "layers": layers}).encode())
    file.write(start.to_bytes(8))


def _pack_layer(index: int, arch: Architecture, weights: Weights, packer: Packer) -> Fields:
    hidden, size, mlp = arch.hidden_size, arch.head_size, arch.mlp_size
    q_size, kv_size = arch.num_heads * size, arch.num_kv_heads * size
    prefix = f"model.layers.{index}"

    def order(name: str, outputs: int) -> Tensor:
        rows = torch.arange(outputs)
        return pair_up(rows, size) if name.startswith(("self_attn.q_", "self_attn.k_")) else rows

    def norm(name: str, length: int) -> int:
        return packer.vector(weights.take(f"{prefix}.{name}.weight", length)[order(name, length)])

    def matrix(name: str, outputs: int, inputs: int, has_bias: bool) -> PackedMatrix:
        weight = weights.take_stored(f"{prefix}.{name}.weight", outputs, inputs)
        bias = weights.take(f"{prefix}.{name}.bias", outputs) if has_bias else None
        return packer.matrix(weight, bias, order(name, outputs))

    fields: Fields = {}
    if arch.qk_norm:
        fields["query_norm"] = norm("self_attn.q_norm", size)
        fields["key_norm"] = norm("self_attn.k_norm", size)
    return fields | {  # in the order that they are read
        "attention_norm": norm("input_layernorm", hidden),
        "query": matrix("self_attn.q_proj", q_size, hidden, arch.qkv_bias),
        "key": matrix("self_attn.k_proj", kv_size, hidden, arch.qkv_bias),
        "value": matrix("self_attn.v_proj", kv_size, hidden, arch.qkv_bias),
        "output": matrix("self_attn.o_proj", hidden, q_size, arch.output_bias),
        "mlp_norm": norm("post_attention_layernorm", hidden),
        "gate": matrix("mlp.gate_proj", mlp, hidden, arch.mlp_bias),
        "up": matrix("mlp.up_proj", mlp, hidden, arch.mlp_bias),
        "down": matrix("mlp.down_proj", hidden, mlp, arch.mlp_bias),
    }
