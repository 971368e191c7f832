"""Tries the Triton kernel against plain torch, before it is trusted with a model."""

import logging
import random

import torch

from deployments.engines.scheduling.step import Span
from deployments.engines.torch_engine.attention.interface import Backend
from deployments.engines.torch_engine.attention.plain import PlainAttention
from deployments.engines.torch_engine.batch import Batch
from deployments.engines.torch_engine.kv import PagedKV
from deployments.models.architecture import Heads
from deployments.protocol import Request

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_NUM_BLOCKS, _BLOCK_SIZE = 48, 16
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def choose_attention(
    heads: Heads, dtype: torch.dtype, device: torch.device, has_sinks: bool = False
) -> Backend:
    """Return the Triton kernel if it works here. The trial also compiles it for this model."""
    if device.type != "cuda":
        return PlainAttention(heads)
    try:
        return _try_triton(heads, dtype, device, has_sinks)
    except Exception as error:  # Triton may be missing, lack a C compiler, or fail to compile.
        logger.warning("Attention runs on plain torch, which is slower than Triton: %s", error)
        return PlainAttention(heads)


def _try_triton(heads: Heads, dtype: torch.dtype, device: torch.device, has_sinks: bool) -> Backend:
    from deployments.engines.torch_engine.attention.paged import PagedAttention

    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:  # Triton compiles for these, but without their tensor cores.
        raise RuntimeError("the kernel needs a GPU of compute capability 8.0 or later")
    paged = PagedAttention(heads, dtype, gpu.multi_processor_count)
    if not matches_torch(paged, heads, dtype, device, has_sinks):
        raise RuntimeError("the kernel gave wrong results in its trial")
    return paged


@torch.inference_mode()
def matches_torch(
    backend: Backend,
    heads: Heads,
    dtype: torch.dtype,
    device: torch.device,
    has_sinks: bool = False,
) -> bool:
    """Compare one step, with the model's heads and dtype, to float32 on the CPU."""
    spans, generator = _spans(), torch.Generator().manual_seed(0)
    exact_kv, kv = _empty_kv(heads, torch.float32, _CPU), _empty_kv(heads, dtype, device)
    batch = Batch(spans, kv, vocab_size=1)
    rows = torch.cat([kv.rows(placed.span.blocks, 0, placed.end) for placed in batch.spans])
    shape = len(rows), 2 * heads.num_kv_heads, heads.head_size
    keys_and_values = torch.randn(shape, generator=generator).to(dtype)
    exact_kv.write(0, rows, keys_and_values.float())
    kv.write(0, rows.to(device), keys_and_values.to(device))
    shape = len(batch.tokens), heads.num_heads, heads.head_size
    # Long queries give a few keys most of the weight, so that a wrong key shows.
    queries = 2 * torch.randn(shape, generator=generator).to(dtype)
    queries = queries.unflatten(1, (heads.num_kv_heads, -1))
    sinks = 3 + torch.randn(heads.num_heads, generator=generator) if has_sinks else None

    for window in (None, 21):
        plain = PlainAttention(heads).plan(batch, batch.spans, exact_kv, window)
        expected = plain.run(0, queries.float(), sinks)
        plan = backend.plan(batch, batch.spans, kv, window)
        output = plan.run(0, queries.to(device), None if sinks is None else sinks.to(device))
        if not (output.cpu() - expected).abs().max() <= _TOLERANCES[dtype] * expected.abs().max():
            return False
    return True


def _spans() -> list[Span]:
    """Return a prompt's second chunk, a decode long enough to be split, and a tree."""
    request = Request("trial", [], [], 1)
    free = list(range(1, _NUM_BLOCKS))  # Block 0 stays unwritten, since stray reads land there.
    random.Random(0).shuffle(free)
    return [
        Span(request, [0] * 70, 13, free[:6], True),
        Span(request, [0], 530, free[6:40], True),
        Span(request, [0], 62, free[40:], True, drafts=[0] * 5, parents=[0, 0, 1, 2, 3]),
    ]


def _empty_kv(heads: Heads, dtype: torch.dtype, device: torch.device) -> PagedKV:
    """Return one layer, full of NaN so that reading an unwritten row shows."""
    kv = PagedKV(
        num_layers=1,
        num_kv_heads=heads.num_kv_heads,
        head_size=heads.head_size,
        num_blocks=_NUM_BLOCKS,
        block_size=_BLOCK_SIZE,
        dtype=dtype,
        device=device,
    )
    kv.heads(0).fill_(torch.nan)
    return kv
