"""Attention over the paged KV, in plain torch: for CPUs, and for GPUs on which Triton fails.

Masked keys still enter torch's sums, where a NaN would survive its zero weight. A request therefore
only ever gathers rows that it wrote itself, even as padding.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from deployments.engines.scheduling.speculation.trees import depths
from deployments.engines.torch_engine.batch import Batch, Placed
from deployments.engines.torch_engine.device import upload, upload_indices
from deployments.engines.torch_engine.kv import PagedKV
from deployments.models.architecture import Heads

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module=__name__)

# A CPU wants each gather to stay in its cache; a GPU wants few launches.
_CPU_BATCH_KEYS, _GPU_BATCH_KEYS = 2048, 262_144
_CPU_TILE_QUERIES, _GPU_TILE_QUERIES = 64, 512
_SPARSE_BATCH_KEYS = 8192  # bounds the indices, of which each head has its own

# On recent GPUs torch prefers cuDNN's attention, which plans anew for each length of context.
torch.backends.cuda.enable_cudnn_sdp(False)


@dataclass(frozen=True, slots=True)
class Queries:
    """The last `count` tokens of a context."""

    offset: int  # of the first one in the flattened batch
    count: int
    context: Tensor  # the KV row of each position that any of them sees
    parents: Sequence[int]  # if the tokens are a tree, as in `Span`


class PlainAttention:
    def __init__(self, heads: Heads) -> None:
        self._group_size = heads.num_heads // heads.num_kv_heads

    def plan(
        self, batch: Batch, spans: Sequence[Placed], kv: PagedKV, window: int | None
    ) -> "PlainPlan":
        queries = []
        for placed in spans:
            first = 0 if window is None else max(0, placed.end - placed.count + 1 - window)
            context = kv.rows(placed.span.blocks, first, placed.end)
            queries.append(Queries(placed.offset, placed.count, context, placed.span.parents))
        return PlainPlan(kv, queries, window, self._group_size)


class PlainPlan:
    def __init__(
        self, kv: PagedKV, queries: Sequence[Queries], window: int | None, group_size: int
    ) -> None:
        singles = [q for q in queries if q.count == 1]
        in_place = _has_sparse_kernels(kv)
        gathered_keys = _CPU_BATCH_KEYS if kv.device.type == "cpu" else _GPU_BATCH_KEYS
        max_keys = _SPARSE_BATCH_KEYS if in_place else gathered_keys
        self._parts: list[_Singles | _SparseSingles | _Run] = [
            *(
                _SparseSingles(kv, batch, group_size) if in_place else _Singles(kv, batch)
                for batch in _similar_lengths(singles, max_keys)
            ),
            *(_Run(kv, q, window, group_size) for q in queries if q.count > 1),
        ]

    def run(self, layer: int, queries: Tensor, sinks: Tensor | None = None) -> Tensor:
        output = queries.new_empty(queries.shape)
        sinks = None if sinks is None else sinks.view(queries.shape[1:3])
        for part in self._parts:
            part.attend(layer, queries, sinks, output)
        return output.flatten(1)


class _Singles:
    """One query from each of several requests, padded to the first one's context."""

    def __init__(self, kv: PagedKV, batch: list[Queries]) -> None:
        self._kv = kv
        rows, padding = _pad(batch)
        self._rows = upload(rows.flatten(), kv.device)
        self._offsets = upload_indices([q.offset for q in batch], kv.device)
        self._mask = None
        if padding.any():
            self._mask = _additive(upload(padding[:, None, None], kv.device), kv.dtype)

    def attend(self, layer: int, queries: Tensor, sinks: Tensor | None, output: Tensor) -> None:
        queries = queries.index_select(0, self._offsets)
        gathered = self._kv.read(layer, self._rows).unflatten(0, (len(queries), -1))
        keys, values = gathered.transpose(1, 2).chunk(2, dim=1)
        # The heads that share a key head pose as its queries, so that it is read once.
        result = _attend(queries, keys, values, self._mask, sinks)
        output.index_copy_(0, self._offsets, result)


class _SparseSingles:
    """`_Singles` without the gather, which costs a CPU as much as the attention itself.

    Scores are a product with the whole cache, sampled at each head's own keys. The result is an
    embedding bag of its values, weighted by those scores.
    """

    def __init__(self, kv: PagedKV, batch: list[Queries], group_size: int) -> None:
        self._kv = kv
        self._offsets = torch.tensor([q.offset for q in batch])
        rows, padding = _pad(batch)
        kv_head = torch.arange(kv.num_kv_heads).repeat_interleave(group_size)
        keys = (rows[:, None] * (2 * kv.num_kv_heads) + kv_head[:, None]).flatten()
        self._values = keys + kv.num_kv_heads
        self._width = rows.shape[1]
        bounds = torch.arange(0, len(keys) + 1, self._width)
        self._starts = bounds[:-1]
        mask = _additive(padding, kv.dtype).repeat_interleave(len(kv_head), dim=0).flatten()
        shape = len(self._starts), len(kv.heads(0))
        # Columns are unsorted, and padding repeats one. The sampled product takes each singly.
        self._mask = torch.sparse_csr_tensor(bounds, keys, mask, shape, check_invariants=False)

    def attend(self, layer: int, queries: Tensor, sinks: Tensor | None, output: Tensor) -> None:
        queries, heads = queries.index_select(0, self._offsets), self._kv.heads(layer)
        scale = queries.shape[-1] ** -0.5
        scores = torch.sparse.sampled_addmm(self._mask, queries.flatten(0, 2), heads.T, alpha=scale)
        weights = _softmax(scores.values().view(*queries.shape[:3], self._width), sinks).flatten()
        result = F.embedding_bag(
            self._values, heads, self._starts, mode="sum", per_sample_weights=weights
        )
        output.index_copy_(0, self._offsets, result.view_as(queries))


class _Run:
    """One request's queries, a run or a tree, in tiles that skip the keys ahead of them."""

    def __init__(self, kv: PagedKV, run: Queries, window: int | None, group_size: int) -> None:
        self._kv = kv
        self._rows = upload(run.context, kv.device)
        length = len(run.context)
        size = min(run.count, _CPU_TILE_QUERIES if kv.device.type == "cpu" else _GPU_TILE_QUERIES)
        # The mask of a full tile at the context's end. Any other tile's is a corner of it.
        positions = torch.arange(length, device=kv.device)
        if run.parents:  # A tree is smaller than a tile.
            positions[-size:] = length - size + upload_indices(depths(run.parents), kv.device)
        distance = positions[-size:, None] - positions
        hidden = (distance < 0) | (distance >= (window or length))
        if run.parents:
            hidden[:, -size:] |= upload(_strangers(run.parents), kv.device)
        mask = _additive(hidden, kv.dtype).repeat_interleave(group_size, dim=0)

        self._tiles: list[tuple[slice, slice, Tensor]] = []
        for first in range(0, run.count, size):
            count = min(size, run.count - first)
            end = length - run.count + first + count
            seen = min(end, (window or end) + count - 1)
            tokens = slice(run.offset + first, run.offset + first + count)
            corner = mask[-count * group_size :, -seen:]
            # CUDA's kernels read 16 bytes at a time. torch mends a mask's strides, not its start.
            if not corner.is_cpu and corner.storage_offset() * corner.itemsize % 16:
                corner = corner.clone()
            self._tiles.append((tokens, slice(end - seen, end), corner))

    def attend(self, layer: int, queries: Tensor, sinks: Tensor | None, output: Tensor) -> None:
        keys, values = self._kv.read(layer, self._rows).transpose(0, 1)[None].chunk(2, dim=1)
        for tokens, seen, mask in self._tiles:
            tile = queries[tokens].transpose(0, 1)  # [kv heads, tokens, group, head size]
            each = None if sinks is None else sinks.repeat(1, tile.shape[1])
            result = _attend(
                tile.flatten(1, 2)[None], keys[:, :, seen], values[:, :, seen], mask, each
            )
            output[tokens] = result[0].unflatten(1, tile.shape[1:3]).transpose(0, 1)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, sinks: Tensor | None
) -> Tensor:
    """All are [batch, kv heads, rows, head size], and the sinks [kv heads, rows of the queries]."""
    if sinks is None:
        return F.scaled_dot_product_attention(queries, keys, values, mask)
    scores = queries.float() @ keys.float().mT * queries.shape[-1] ** -0.5
    return _softmax(scores if mask is None else scores + mask, sinks).to(values.dtype) @ values


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(dim=-1)
    return (scores - torch.logaddexp(scores.logsumexp(dim=-1), sinks)[..., None]).exp()


def _strangers(parents: Sequence[int]) -> Tensor:
    """Say for each node of a tree which others are not its ancestors."""
    related = torch.eye(len(parents) + 1, dtype=torch.bool)
    for node, parent in enumerate(parents, 1):
        related[node] |= related[parent]
    return ~related


def _has_sparse_kernels(kv: PagedKV) -> bool:
    return kv.device.type == "cpu" and kv.dtype == torch.float32


def _similar_lengths(singles: list[Queries], max_keys: int) -> Iterator[list[Queries]]:
    """Form batches, longest context first, in which padding at most doubles a request's work."""
    batch: list[Queries] = []
    for single in sorted(singles, key=lambda q: -len(q.context)):
        if batch:
            width = len(batch[0].context)
            is_full = width * (len(batch) + 1) > max_keys
            if is_full or width > 2 * max(len(single.context), 64):
                yield batch
                batch = []
        batch.append(single)
    if batch:
        yield batch


def _pad(batch: list[Queries]) -> tuple[Tensor, Tensor]:
    """Repeat each context's last row up to the first one's length, and say which are repeats."""
    positions = torch.arange(len(batch[0].context))
    rows = torch.stack([q.context[positions.clamp(max=len(q.context) - 1)] for q in batch])
    return rows, positions >= torch.tensor([len(q.context) for q in batch])[:, None]


def _additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    # torch would convert a boolean mask again in every layer.
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
