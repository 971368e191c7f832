"""Copies between one rank's KV tensors and its shard of a frame."""

from collections.abc import Sequence

import torch
from torch import Tensor


class KVBlocks:
    """Indexes each layer by block, so its order in memory does not matter.

    A shard is [layers, blocks, kernel blocks, heads, tokens, content], whatever the layout.
    """

    def __init__(self, layers: Sequence[Tensor], num_blocks: int, rank: int) -> None:
        # An attention back end may cut each of vLLM's blocks into several of its own.
        self._layers = [_as_integers(layer).unflatten(0, (num_blocks, -1)) for layer in layers]
        self._rank = rank
        self.device = layers[0].device
        self.block_bytes = sum(layer[0].nbytes for layer in self._layers)

    def copy_out(self, blocks: Sequence[int], frame: memoryview) -> int:
        index, shard = torch.tensor(blocks, device=self.device), self._shard(frame, len(blocks))
        for layer, target in zip(self._layers, shard, strict=True):
            target.copy_(layer.index_select(0, index), non_blocking=True)
        return shard.nbytes

    def copy_in(self, blocks: Sequence[int], frame: memoryview, width: int, skip: int) -> None:
        """Fill `blocks` from a chunk of `width` blocks, leaving out its first `skip`."""
        index = torch.tensor(blocks, device=self.device)
        shard = self._shard(frame, width)[:, skip : skip + len(blocks)]
        for layer, source in zip(self._layers, shard, strict=True):
            layer.index_copy_(0, index, source.to(self.device, non_blocking=True))

    def _shard(self, frame: memoryview, width: int) -> Tensor:
        size, layer = width * self.block_bytes, self._layers[0]
        data = torch.frombuffer(frame[self._rank * size :][:size], dtype=layer.dtype)
        return data.view(len(self._layers), width, *layer.shape[1:])


def _as_integers(layer: Tensor) -> Tensor:
    """Indexing has no kernels for the 8-bit floats, and a copy needs only the bits."""
    return layer.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[layer.element_size()])
