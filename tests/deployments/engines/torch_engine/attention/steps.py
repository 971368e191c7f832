"""Steps of attention alone, with no model around it."""

import random

import torch

from deployments.engines.scheduling.step import Span
from deployments.engines.torch_engine.batch import Batch
from deployments.engines.torch_engine.kv import PagedKV
from deployments.models.architecture import Heads
from deployments.protocol import Request

heads = Heads


def make_kv(arch, dtype, device, num_blocks, block_size=16):
    return PagedKV(
        num_layers=1,
        num_kv_heads=arch.num_kv_heads,
        head_size=arch.head_size,
        num_blocks=num_blocks,
        block_size=block_size,
        dtype=dtype,
        device=torch.device(device),
    )


def make_batch(kv, shapes, free=None):
    """Each shape is a span's start, its number of tokens, and its tree's parents if it has any."""
    free = list(free or range(kv.num_blocks))[1:]  # The first is where stray reads would land.
    random.Random(0).shuffle(free)
    spans = []
    for start, count, *parents in shapes:
        blocks = [free.pop() for _ in range(0, start + count + len(parents), kv.block_size)]
        request, drafts = Request("", [], [], 1), [0] * len(parents)
        spans.append(Span(request, [0] * count, start, blocks, True, (), drafts, parents))
    return Batch(spans, kv, 1)


def make_queries(arch, count, dtype, device):
    """They lie between keys and values, as the model leaves them."""
    shape = count, arch.num_heads + 2 * arch.num_kv_heads, arch.head_size
    projected = torch.empty(shape, dtype=dtype, device=device).normal_(0, 2)
    return projected[:, : arch.num_heads].unflatten(1, (arch.num_kv_heads, -1))
