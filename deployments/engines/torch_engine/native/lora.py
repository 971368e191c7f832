"""Adapters as the kernels read them, and the pieces of a step that each applies to."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deployments.engines.torch_engine.adapter_files import LowRank
from deployments.engines.torch_engine.batch import Placed, adapter_runs
from deployments.engines.torch_engine.native.library import Library
from deployments.engines.torch_engine.native.packing import PackedMatrix, Packer
from deployments.models.architecture import Architecture, Matrix


class PackedAdapter:
    """c/api.h's `LowRank` for each matrix of the model, in 16 bits whatever the model's format."""

    def __init__(
        self, updates: Mapping[Matrix, LowRank], arch: Architecture, library: Library
    ) -> None:
        file, ffi = io.BytesIO(), library.ffi
        packer = Packer(library, "float16", file)

        def pack(a: Tensor, b: Tensor) -> tuple[PackedMatrix, PackedMatrix]:
            padding = -len(a) % library.lanes  # A product writes whole vectors.
            if padding:
                a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
            return packer.matrix(a), packer.matrix(b)

        packed = {matrix: pack(*update) for matrix, update in updates.items()}
        file.write(b"\0")  # torch refuses an empty buffer.
        self._memory = torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()  # aligned
        start = ffi.cast("char *", self._memory.data_ptr())
        self.updates = ffi.new("LowRank[]", len(arch.matrix_numbers))
        for matrix, pair in packed.items():
            structs = [(start + m.panels, ffi.NULL, m.inputs, m.outputs, m.format) for m in pair]
            self.updates[arch.matrix_numbers[matrix]] = structs


def cut_pieces(
    spans: Sequence[Placed], adapters: Mapping[str, PackedAdapter], library: Library
) -> Any:
    """Return c/api.h's `Piece`s for all the spans' tokens."""
    size, pieces = library.c.PIECE_ROWS, []
    for digest, first, end in adapter_runs(spans):
        updates = adapters[digest].updates if digest else library.ffi.NULL
        pieces += [(updates, start, min(size, end - start)) for start in range(first, end, size)]
    return library.ffi.new("Piece[]", pieces)
