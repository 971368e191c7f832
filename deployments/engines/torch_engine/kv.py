"""The KV tensors of one replica, in blocks."""

import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from deployments.engines.torch_engine.device import upload_indices


class PagedKV:
    """Keys and values for a group of layers. A token's row is `block * block_size + offset`.

    Blocks are reused without being cleared, so a reader must ask only for rows that were written.
    """

    def __init__(
        self,
        *,
        num_layers: int,
        num_kv_heads: int,
        head_size: int,
        num_blocks: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        if num_blocks < 1:
            raise ValueError(f"num_blocks must be at least 1, not {num_blocks}")
        if block_size < 1 or block_size & (block_size - 1):
            raise ValueError(f"block_size must be a power of two, not {block_size}")
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.num_kv_heads = num_kv_heads
        self.dtype = dtype
        self.device = device
        # A row holds a token's key heads and then its value heads, so one copy moves both.
        shape = (num_layers, num_blocks, block_size, 2 * num_kv_heads, head_size)
        self._blocks = lazy_zeros(shape, dtype, device)
        self._layers = self._blocks.flatten(1, 2).unbind()

    def rows(self, blocks: Sequence[int], start: int, end: int) -> Tensor:
        """Return, on the CPU, the rows of positions `start` to `end` under a block table."""
        size = self.block_size
        if end > len(blocks) * size:
            raise ValueError(f"{len(blocks)} blocks of {size} cannot hold {end} tokens")
        table = torch.tensor(blocks[start // size : -(-end // size)], dtype=torch.long)
        rows = (table[:, None] * size + torch.arange(size)).flatten()
        return rows[start % size :][: end - start]

    def write(self, layer: int, rows: Tensor, keys_and_values: Tensor) -> None:
        """Store [tokens, 2 * kv heads, head size], keys first."""
        self._layers[layer].index_copy_(0, rows, keys_and_values)

    def read(self, layer: int, rows: Tensor) -> Tensor:
        """Gather [tokens, 2 * kv heads, head size], keys first."""
        return self._layers[layer].index_select(0, rows)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy rows in all layers. All are read before any is written."""
        rows = self._blocks.flatten(1, 2)
        moved = rows.index_select(1, upload_indices(sources, self.device))
        rows.index_copy_(1, upload_indices(targets, self.device), moved)

    def heads(self, layer: int) -> Tensor:
        """View a layer, uncopied, as [rows * 2 * kv heads, head size]."""
        return self._layers[layer].flatten(0, 1)

    def address(
        self, num_layers: int, num_kv_heads: int, head_size: int, dtype: torch.dtype
    ) -> int:
        """Return where the rows start in main memory, for compiled code that expects this shape."""
        shape = (num_layers, self.num_blocks, self.block_size, 2 * num_kv_heads, head_size)
        if (self._blocks.shape, self.dtype, self.device.type) != (shape, dtype, "cpu"):
            raise ValueError(f"the KV cache is not of shape {shape} in {dtype} on the CPU")
        return self._blocks.data_ptr()

    def read_blocks(self, blocks: Sequence[int], out: Tensor | None = None) -> Tensor:
        """Copy whole blocks out, as [layers, blocks, block size, 2 * kv heads, head size]."""
        if out is None or out.device == self.device:
            return torch.index_select(self._blocks, 1, self._index(blocks), out=out)
        return out.copy_(self.read_blocks(blocks), non_blocking=True)

    def view_block(self, block: int) -> Tensor:
        """View a block, uncopied, as [layers, block size, 2 * kv heads, head size]."""
        return self._blocks[:, block]

    def view_bytes(self, memory: memoryview, num_blocks: int) -> Tensor:
        """View the start of `memory`, uncopied, in the shape of `read_blocks`."""
        shape = (self._blocks.shape[0], num_blocks, *self._blocks.shape[2:])
        return torch.frombuffer(memory, dtype=self.dtype, count=math.prod(shape)).view(shape)

    def write_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        """Copy in, from any device, what `read_blocks` returned."""
        shape = (self._blocks.shape[0], len(blocks), *self._blocks.shape[2:])
        if data.shape != shape or data.dtype != self.dtype:
            raise ValueError(
                f"expected KV of shape {shape} in {self.dtype}, "
                f"not {tuple(data.shape)} in {data.dtype}"
            )
        self._blocks.index_copy_(1, self._index(blocks), data.to(self.device))

    def _index(self, blocks: Sequence[int]) -> Tensor:
        # On CUDA a bad index would poison the whole process rather than raise.
        for block in blocks:
            if not 0 <= block < self.num_blocks:
                raise IndexError(f"block {block} is outside a cache of {self.num_blocks} blocks")
        return torch.tensor(blocks, dtype=torch.long, device=self.device)


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # Anonymous pages read as zeros, and take no memory until they are written.
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
