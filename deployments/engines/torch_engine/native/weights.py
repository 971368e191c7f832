"""A model's packed weights, which all the replicas on a machine share."""

import hashlib
import json
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from deployments import models, startup
from deployments.engines import torch_engine
from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.native.library import Library
from deployments.engines.torch_engine.native.packing import Packer
from deployments.engines.torch_engine.native.sharing import SharedMemory
from deployments.models.architecture import Architecture, Matrix, Vector

# The packages that read and pack weights, which may be upgraded while a server runs.
_READERS = [Path(package.__path__[0]) for package in (models, startup, torch_engine)]
_ADDRESSES = ("values", "panels", "bias")


class PackedWeights:
    """The file holds the weights, then c/api.h's `Model` as JSON, and last the offset of that."""

    def __init__(self, arch: Architecture, weights: Weights, dtype: str, library: Library) -> None:
        self._ffi = ffi = library.ffi
        key = _key([*weights.files, library.path], arch, dtype, weights.quantization)
        self._memory = memory = SharedMemory(key, partial(_pack, arch, weights, dtype, library))
        start = int.from_bytes(memory.read(memory.size - 8, memory.size))
        index = json.loads(memory.read(start, memory.size - 8), object_hook=self._resolve)
        self.dtype: str = index["dtype"]
        self._layers = ffi.new("Layer[]", index["model"]["layers"])
        self.model = ffi.new("Model *", index["model"] | {"layers": self._layers})

    def _resolve(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Turn offsets into addresses."""
        for name in fields.keys() & _ADDRESSES:
            address = 0 if fields[name] is None else self._memory.address + fields[name]
            fields[name] = self._ffi.cast("void *", address)
        return fields


def _key(files: list[Path], *settings: object) -> str:
    """Cover all that decides the packed bytes, without reading the weights."""
    code = sorted(file for package in _READERS for file in package.rglob("*.py"))
    states = [file.stat() for file in (*files, *code)]
    versions = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in states]
    return hashlib.sha256(repr((versions, settings)).encode()).hexdigest()


def _pack(
    arch: Architecture, weights: Weights, dtype: str, library: Library, file: IO[bytes]
) -> None:
    if dtype == "auto":  # A 16-bit checkpoint keeps its bits.
        dtype = "bfloat16" if weights.stored_dtype(arch.embedding) == torch.bfloat16 else "float16"
    filler = _Filler(weights, Packer(library, dtype, file), arch)
    model = filler.fill(library.ffi.typeof("Model"), arch)
    start = file.tell()
    file.write(json.dumps({"dtype": dtype, "model": model}).encode())
    file.write(start.to_bytes(8))


class _Filler:
    """Fills each field of a C struct from the part of the architecture that has its name."""

    def __init__(self, weights: Weights, packer: Packer, arch: Architecture) -> None:
        self._weights, self._packer = weights, packer
        self._numbers = arch.matrix_numbers
        self._same = {arch.embedding: arch.head} if weights.has_tied_head else {}
        self._packed: dict[object, dict[str, Any]] = {}  # What several parts use is packed once.

    def fill(self, ctype: Any, part: Any) -> Any:
        if ctype.cname in ("Matrix", "Vector"):
            part = self._same.get(part, part)
            if part not in self._packed:
                self._packed[part] = self._pack(part)
            return self._packed[part]
        if ctype.kind == "struct":
            found = ((name, field.type, getattr(part, name)) for name, field in ctype.fields)
            return {name: self.fill(kind, each) for name, kind, each in found if each is not None}
        if ctype.kind == "pointer":
            return [self.fill(ctype.item, each) for each in part]
        return ctype.relements[part.upper()] if ctype.kind == "enum" else part

    def _pack(self, part: Matrix | Vector | tuple[float, ...]) -> dict[str, Any]:
        if isinstance(part, Matrix):
            biases = self._weights.vector(part.bias) if part.bias else None
            packed = self._packer.matrices(self._weights.stored(part), part.count, biases)
            return packed._asdict() | {"number": self._numbers[part]}
        values: Tensor = (
            self._weights.vector(part) if isinstance(part, Vector) else torch.tensor(part)
        )
        return {"values": self._packer.vector(values), "size": len(values)}
