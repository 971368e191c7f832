"""Lays weights out as the kernels read them.

A panel holds two vectors' worth of outputs, so that a lane is an output and a product reads memory
in order. The panel has one block after another, and a block's fields lie side by side for all the
outputs. With 8 lanes, and Q4_0's block of a scale and four 32-bit words, memory runs like this:

    panel 0, block 0:  scale[0:16]   word0[0:16]   word1[0:16]   word2[0:16]   word3[0:16]
    panel 0, block 1:  scale[0:16]   word0[0:16]   ...
    ...
    panel 1, block 0:  scale[16:32]  word0[16:32]  ...

F16's block is a single weight, and BF16's is one word with the weights of two inputs.
"""

import logging
from collections.abc import Iterable
from typing import IO, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from deployments.engines.torch_engine.model.linear import DTYPES
from deployments.engines.torch_engine.model.quantised import Quantised
from deployments.engines.torch_engine.native.library import Library
from deployments.models.config import UnsupportedModelError

logger = logging.getLogger(__name__)

_CACHE_LINE = 64
_ROWS_AT_ONCE = 1024  # bounds the copies that are made on the way


class PackedMatrix(NamedTuple):
    """c/api.h's `Matrix`, with offsets in the file for its addresses."""

    panels: int
    bias: int | None
    inputs: int
    outputs: int
    format: int
    count: int  # type: ignore[assignment]  # It hides the method of tuples.


class Packer:
    """Appends to a file. Matrices follow each other, so prefetching runs on into the next."""

    def __init__(self, library: Library, dtype: str, file: IO[bytes]) -> None:
        self._library = library
        self._dtype = DTYPES[dtype]
        self._file = file
        self._widened: set[str] = set()

    def vector(self, values: Tensor) -> int:
        offset = self._align()
        self._file.write(values.float().contiguous().numpy().data)
        return offset

    def matrix(self, weight: Tensor | Quantised, bias: Tensor | None = None) -> PackedMatrix:
        """Pack [outputs, inputs]."""
        return self.matrices([weight], 1, bias)

    def matrices(
        self, weights: Iterable[Tensor | Quantised], count: int, biases: Tensor | None
    ) -> PackedMatrix:
        """Pack a matrix for each of `count` experts."""
        bias_at, formats = None, set()
        if biases is not None:  # A tile may take two panels.
            biases = biases.view(count, -1)
            bias_at = self.vector(F.pad(biases, (0, -biases.shape[1] % (4 * self._library.lanes))))
        offset = self._align()
        for weight in weights:
            format, blocks = self._blocks_of(weight)
            formats.add(format)
            for start in range(0, len(blocks), _ROWS_AT_ONCE):
                self._file.write(self._interleave(blocks[start:][:_ROWS_AT_ONCE], format).data)
        if len(formats) > 1:
            raise UnsupportedModelError(
                "some experts' weights do not fit float16: set dtype=bfloat16"
            )
        return PackedMatrix(offset, bias_at, weight.shape[1], weight.shape[0], format, count)

    def _blocks_of(self, weight: Tensor | Quantised) -> tuple[int, NDArray[np.uint8]]:
        formats, dtype = self._library.formats, self._dtype
        if isinstance(weight, Quantised):
            if weight.format == "MXFP4":
                return formats["MXFP4"], _widen_scales(weight.blocks)
            if weight.format in formats:
                return formats[weight.format], weight.blocks
            if weight.format not in self._widened:
                logger.warning("No kernel reads %s, so those weights take 16 bits", weight.format)
                self._widened.add(weight.format)
            weight = weight.dequantise()
        if dtype == torch.float16 != weight.dtype:
            lowest, highest = weight.aminmax()
            if max(-float(lowest), float(highest)) > torch.finfo(dtype).max:
                dtype = torch.bfloat16
        blocks = weight.to(dtype).contiguous().view(torch.uint8).numpy()
        return formats["F16" if dtype == torch.float16 else "BF16"], blocks

    def _interleave(self, rows: NDArray[np.uint8], format: int) -> NDArray[np.uint8]:
        traits, panel = self._library.c.traits_of(format), 2 * self._library.lanes
        rows = np.pad(rows, [(0, -len(rows) % (2 * panel)), (0, 0)])
        blocks = rows.reshape(len(rows) // panel, panel, -1, traits.bytes)
        halves = slice(traits.halves_at, traits.halves_at + 2 * traits.halves)
        fields = []
        for part, kind in (blocks[..., halves], "u2"), (np.delete(blocks, halves, axis=3), "u4"):
            if part.size:  # [panels, outputs, blocks, fields] -> [panels, blocks, fields, outputs]
                moved = np.ascontiguousarray(part).view(kind).transpose(0, 2, 3, 1)
                fields.append(np.ascontiguousarray(moved).reshape(*moved.shape[:2], -1).view("u1"))
        return np.concatenate(fields, axis=2)

    def _align(self) -> int:
        self._file.write(bytes(-self._file.tell() % _CACHE_LINE))
        return self._file.tell()


def _widen_scales(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """An MXFP4 block begins with an exponent e. Write the scale 2 ** (e - 128) as a bfloat16."""
    blocks = rows.reshape(len(rows), -1, 17)
    scales = (np.maximum(blocks[..., :1], 1).astype(np.uint16) - 1) << 7
    return np.concatenate([scales.view(np.uint8), blocks[..., 1:]], axis=2).reshape(len(rows), -1)
