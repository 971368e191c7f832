"""Plans a step for the Triton kernels: one launch a layer, and a second if keys are split."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from deployments.engines.scheduling.speculation.trees import paths
from deployments.engines.torch_engine.attention import kernels
from deployments.engines.torch_engine.batch import Batch, Placed
from deployments.engines.torch_engine.device import upload
from deployments.engines.torch_engine.kv import PagedKV
from deployments.models.architecture import Heads

_PROGRAMS_PER_MULTIPROCESSOR = 4  # Two run at once, and shorter jobs end more evenly.
_MIN_SPLIT_KEYS = 256  # Fewer are not worth a job.


class Job(NamedTuple):
    """The kernels read these fields by their order, as they do those of `Merge`."""

    first_row: int
    end_row: int
    first_key: int
    end_key: int
    table: int  # the offset of the block table
    partial: int = -1  # where the result goes, if the tile has other jobs too


class Merge(NamedTuple):
    first_row: int
    end_row: int
    first_partial: int
    end_partial: int


class PagedAttention:
    def __init__(self, heads: Heads, dtype: torch.dtype, num_multiprocessors: int) -> None:
        self.num_kv_heads, self.group = heads.num_kv_heads, heads.num_heads // heads.num_kv_heads
        self.head_size = heads.head_size
        self.width = max(16, triton.next_power_of_2(heads.head_size))  # the least that tl.dot takes
        # float32 has no tensor cores, so it would pay for the rows that a decode leaves empty.
        # Nor do many rows of the widest heads fit in the registers.
        self.tile_rows = 16 if dtype == torch.float32 or self.width > 256 else 64
        # Long heads are read fewer at a time, to fit the smaller GPUs' 99 KB of shared memory.
        self.tile_keys = min(64, max(16, 16_384 // (self.width * dtype.itemsize)))
        num_programs = _PROGRAMS_PER_MULTIPROCESSOR * num_multiprocessors
        self._num_jobs = triton.cdiv(num_programs, heads.num_kv_heads)  # that fill the GPU

    def plan(
        self, batch: Batch, spans: Sequence[Placed], kv: PagedKV, window: int | None
    ) -> "PagedPlan":
        visible = _visible_keys(batch, spans, window)
        firsts = visible[:, 0].tolist()
        jobs, merges = self._split([tile for each in spans for tile in self._tiles(each, firsts)])
        jobs.sort(key=lambda job: job.first_key - job.end_key)  # The longest start first.
        return PagedPlan(self, kv, batch.blocks, visible, jobs, merges)

    def _tiles(self, placed: Placed, firsts: list[int]) -> Iterator[Job]:
        """Cut a span's rows into tiles, each with all the keys that any of its rows may see."""
        group, end_token = self.group, placed.offset + placed.count
        for first_row in range(placed.offset * group, end_token * group, self.tile_rows):
            end_row = min(first_row + self.tile_rows, end_token * group)
            # Of a tree, the root sees furthest back.
            first_key = firsts[placed.offset if placed.span.drafts else first_row // group]
            num_later = end_token - 1 - (end_row - 1) // group
            yield Job(first_row, end_row, first_key, placed.end - num_later, placed.table)

    def _split(self, tiles: list[Job]) -> tuple[list[Job], list[Merge]]:
        """Split any tile that has more than its share of the keys, so that a few fill the GPU."""
        share = sum(tile.end_key - tile.first_key for tile in tiles) // self._num_jobs
        length = -(-max(share, _MIN_SPLIT_KEYS) // self.tile_keys) * self.tile_keys
        whole: list[Job] = []
        parts: list[Job] = []
        merges = []
        for tile in tiles:
            first_row, end_row, first_key, end_key, table, _ = tile
            starts = range(first_key, end_key, length)
            if len(starts) == 1:
                whole.append(tile)
                continue
            merges.append(Merge(first_row, end_row, len(parts), len(parts) + len(starts)))
            for start in starts:
                end = min(start + length, end_key)
                parts.append(Job(first_row, end_row, start, end, table, len(parts)))
        return whole + parts, merges


class PagedPlan:
    def __init__(
        self,
        backend: PagedAttention,
        kv: PagedKV,
        blocks: Sequence[int],
        visible: NDArray[np.int32],
        jobs: list[Job],
        merges: list[Merge],
    ) -> None:
        self._kv, self._tile_keys = kv, backend.tile_keys
        self._sizes = {
            "KV_HEADS": backend.num_kv_heads,
            "GROUP": backend.group,
            "HEAD_SIZE": backend.head_size,
            "WIDTH": backend.width,
            "ROWS": backend.tile_rows,
        }
        self._blocks, self._visible, self._jobs, self._merges = (
            upload(torch.from_numpy(np.asarray(table, np.int32)), kv.device)
            for table in (blocks, visible, jobs, merges)
        )
        shape = merges[-1].end_partial if merges else 0, kv.num_kv_heads, backend.tile_rows
        self._partials = torch.empty(*shape, backend.width, dtype=torch.float32, device=kv.device)
        self._scales = self._partials.new_empty(*shape, 2)

    def run(self, layer: int, queries: Tensor, sinks: Tensor | None = None) -> Tensor:
        kv, output = self._kv, queries.new_empty(queries.shape)
        results = self._partials, self._scales, sinks, output
        with torch.cuda.device_of(queries):  # Triton launches on the thread's current device.
            kernels.attend[len(self._jobs), kv.num_kv_heads](
                queries,
                queries.stride(0),
                kv.heads(layer),
                self._blocks,
                kv.block_size.bit_length() - 1,
                self._visible,
                self._jobs,
                *results,
                **self._sizes,
                KEYS=self._tile_keys,
            )
            if num_merges := len(self._merges):
                kernels.merge[num_merges, kv.num_kv_heads](self._merges, *results, **self._sizes)
        return output.flatten(1)


def _visible_keys(batch: Batch, spans: Sequence[Placed], window: int | None) -> NDArray[np.int32]:
    """Return `first`, `end` and `tree` for each query, as the kernel describes them."""
    positions = np.array(batch.positions, np.int64)
    if sum(placed.count for placed in spans) < len(positions):
        positions = positions[batch.kept]
    visible = np.zeros((len(positions), 3), np.int64)
    if window is not None:
        visible[:, 0] = np.maximum(0, positions + 1 - window)
    visible[:, 1] = positions + 1
    for placed in spans:
        if placed.span.drafts:
            nodes = visible[placed.offset : placed.offset + placed.count]
            nodes[:, 1], nodes[:, 2] = placed.span.start, paths(placed.span.parents, window)
    return visible.astype(np.int32)  # The last node's bit becomes the sign.
