"""Lays weights out as c/product.c reads them.

A panel holds two vectors' worth of outputs for every input, so a product reads memory in order.
With 8 lanes, and w[output, input], memory runs like this:

    panel 0:  w[0:16, 0]   w[0:16, 1]   ...  w[0:16, last]
    panel 1:  w[16:32, 0]  w[16:32, 1]  ...  w[16:32, last]
"""

import contextlib
import mmap

import torch
import torch.nn.functional as F
from torch import Tensor

from deployments.engines.torch_engine.native import structs

_SLAB_BYTES = 256 << 20  # Pages that are never written take no memory.


class Packer:
    """Owns the memory behind every address that it returns."""

    def __init__(self, lanes: int, dtype: torch.dtype) -> None:
        self._lanes = lanes
        self._dtype = dtype
        self._owned: list[Tensor] = []
        self._free = torch.empty(0, dtype=torch.int16)

    def vector(self, values: Tensor) -> int:
        self._owned.append(values.to(torch.float32, copy=True).contiguous())
        return self._owned[-1].data_ptr()

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> structs.Matrix:
        """Pack [outputs, inputs]. Products with it have outputs up to a whole number of vectors."""
        lanes, (outputs, inputs) = self._lanes, weight.shape
        padding = -outputs % (4 * lanes)  # A tile may take two panels.
        weight = self._narrow(weight)
        bits = (F.pad(weight, (0, 0, 0, padding)) if padding else weight).view(torch.int16)
        panels = self._allocate(bits.numel())
        is_bfloat16 = weight.dtype == torch.bfloat16
        if is_bfloat16:  # Two inputs' weights share a lane.
            bits, panels = bits.view(torch.int32), panels.view(torch.int32)
        source = torch.unflatten(bits, 0, (-1, 2 * lanes)).transpose(1, 2)
        panels.view(source.shape).copy_(source)
        return structs.Matrix(
            panels=panels.data_ptr(),
            bias=None if bias is None else self.vector(F.pad(bias, (0, padding))),
            inputs=inputs,
            outputs=outputs + -outputs % lanes,
            is_bfloat16=is_bfloat16,
        )

    def interleave(self, gate: Tensor, up: Tensor) -> Tensor:
        """Join along the first axis, so that each panel holds some gates and what they scale."""
        halves = [torch.unflatten(half, 0, (-1, self._lanes)) for half in (gate, up)]
        return torch.stack(halves, dim=1).flatten(0, 2)

    def _narrow(self, weight: Tensor) -> Tensor:
        dtype = self._dtype
        if dtype == torch.float16 != weight.dtype:
            lowest, highest = weight.aminmax()
            if max(-float(lowest), float(highest)) > torch.finfo(dtype).max:
                dtype = torch.bfloat16
        return weight.to(dtype).contiguous()

    def _allocate(self, count: int) -> Tensor:
        """Matrices follow each other, so that prefetching runs on from one into the next."""
        if count > len(self._free):
            pages = mmap.mmap(-1, max(2 * count, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(pages, dtype=torch.int16)
            self._owned.append(self._free)
        taken, self._free = self._free[:count], self._free[count:]
        return taken
