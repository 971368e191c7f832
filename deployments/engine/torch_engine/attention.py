"""Attention over the paged KV, in plain torch.

A step's spans are planned once, and every layer then follows the plan. Masked keys still enter
torch's sums, where a NaN would survive its zero weight. A request therefore only ever gathers rows
that it wrote itself, even as padding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cache.paged import PagedKV

# A CPU wants each gather to stay in its cache; a GPU wants few launches.
_BATCH_KEYS = {"cpu": 2048, "cuda": 262_144}
_TILE_QUERIES = {"cpu": 64, "cuda": 512}


@dataclass(frozen=True, slots=True)
class Queries:
    """The last `count` tokens of a context."""

    offset: int  # of the first one in the flattened batch
    count: int
    context: Tensor  # the KV row of each position


class Attention:
    """The attention of one step, for all layers that have the same window."""

    def __init__(
        self, kv: PagedKV, queries: Sequence[Queries], window: int | None, group_size: int
    ) -> None:
        self._kv = kv
        singles = [_trim(q, window) for q in queries if q.count == 1]
        self._parts: list[_Singles | _Run] = [
            *(_Singles(kv, batch) for batch in _similar_lengths(singles, kv.device)),
            *(_Run(kv, _trim(q, window), window, group_size) for q in queries if q.count > 1),
        ]

    def __call__(self, layer: int, queries: Tensor) -> Tensor:
        """Attend with [tokens, kv heads, group, head size], once the layer's KV is written."""
        output = queries.new_empty(queries.shape)
        for part in self._parts:
            part.attend(queries, self._kv.read(layer, part.rows), output)
        return output.flatten(1)


class _Singles:
    """One query from each of several requests, padded to the first one's context."""

    def __init__(self, kv: PagedKV, batch: list[Queries]) -> None:
        lengths = [len(q.context) for q in batch]
        positions = torch.arange(lengths[0])
        rows = [q.context[positions.clamp(max=len(q.context) - 1)] for q in batch]
        self.rows = torch.cat(rows).to(kv.device)
        self._offsets = torch.tensor([q.offset for q in batch], device=kv.device)
        self._mask = None
        if lengths[-1] < lengths[0]:
            hidden = positions >= torch.tensor(lengths)[:, None, None, None]
            self._mask = _additive(hidden.to(kv.device), kv.dtype)

    def attend(self, queries: Tensor, gathered: Tensor, output: Tensor) -> None:
        queries = queries.index_select(0, self._offsets)
        keys, values = gathered.unflatten(0, (len(queries), -1)).transpose(1, 2).chunk(2, dim=1)
        # The heads that share a key head pose as its queries, so that it is read once.
        result = F.scaled_dot_product_attention(queries, keys, values, self._mask)
        output.index_copy_(0, self._offsets, result)


class _Run:
    """Consecutive queries of one request, in tiles that skip the keys ahead of them."""

    def __init__(self, kv: PagedKV, run: Queries, window: int | None, group_size: int) -> None:
        self.rows = run.context.to(kv.device)
        length = len(run.context)
        size = min(run.count, _TILE_QUERIES[kv.device.type])
        # The mask of a full tile at the context's end. Any other tile's is a corner of it.
        positions = torch.arange(length, device=kv.device)
        distance = positions[-size:, None] - positions
        hidden = (distance < 0) | (distance >= (window or length))
        mask = _additive(hidden, kv.dtype).repeat_interleave(group_size, dim=0)

        self._tiles: list[tuple[slice, slice, Tensor]] = []
        for first in range(0, run.count, size):
            count = min(size, run.count - first)
            end = length - run.count + first + count
            seen = min(end, (window or end) + count - 1)
            tokens = slice(run.offset + first, run.offset + first + count)
            self._tiles.append(
                (tokens, slice(end - seen, end), mask[-count * group_size :, -seen:])
            )

    def attend(self, queries: Tensor, gathered: Tensor, output: Tensor) -> None:
        keys, values = gathered.transpose(0, 1)[None].chunk(2, dim=1)
        for tokens, seen, mask in self._tiles:
            tile = queries[tokens].transpose(0, 1)  # [kv heads, tokens, group, head size]
            result = F.scaled_dot_product_attention(
                tile.flatten(1, 2)[None], keys[:, :, seen], values[:, :, seen], mask
            )
            output[tokens] = result[0].unflatten(1, tile.shape[1:3]).transpose(0, 1)


def _trim(queries: Queries, window: int | None) -> Queries:
    """Drop the context that even the first query cannot see."""
    if window is None:
        return queries
    return Queries(queries.offset, queries.count, queries.context[1 - window - queries.count :])


def _similar_lengths(singles: list[Queries], device: torch.device) -> Iterator[list[Queries]]:
    """Form batches, longest context first, in which padding at most doubles a request's work."""
    batch: list[Queries] = []
    for single in sorted(singles, key=lambda q: -len(q.context)):
        if batch:
            width = len(batch[0].context)
            is_full = width * (len(batch) + 1) > _BATCH_KEYS[device.type]
            if is_full or width > 2 * max(len(single.context), 64):
                yield batch
                batch = []
        batch.append(single)
    if batch:
        yield batch


def _additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    # torch would convert a boolean mask again in every layer.
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
