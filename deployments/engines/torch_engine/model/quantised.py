"""A weight matrix in one of ggml's block formats.

`gguf` is imported where it is used, so that 16-bit models run without it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ROWS_AT_ONCE = 1024  # A whole embedding in float32 can take gigabytes.


@dataclass(frozen=True, slots=True)
class Quantised:
    format: str  # ggml's name for it, such as Q4_0
    shape: tuple[int, int]  # outputs, inputs
    blocks: NDArray[np.uint8]  # [outputs, the bytes of a row], as a GGUF file holds them

    def __getitem__(self, rows: slice | list[int]) -> "Quantised":
        blocks = self.blocks[rows]
        return Quantised(self.format, (len(blocks), self.shape[1]), blocks)

    def dequantise(self, dtype: torch.dtype = torch.float32) -> Tensor:
        import gguf

        kind, whole = gguf.GGMLQuantizationType[self.format], torch.empty(self.shape, dtype=dtype)
        for start in range(0, len(whole), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            whole[rows] = torch.from_numpy(gguf.dequantize(self.blocks[rows], kind))
        return whole


def quantise(weight: Tensor, format: str) -> Quantised:
    """Round as llama.cpp does. The inputs must be a whole number of blocks."""
    import gguf

    kind = gguf.GGMLQuantizationType[format]
    parts = weight.split(_ROWS_AT_ONCE)
    blocks = np.concatenate([gguf.quantize(part.float().numpy(), kind) for part in parts])
    return Quantised(format, (len(weight), weight.shape[1]), blocks)
