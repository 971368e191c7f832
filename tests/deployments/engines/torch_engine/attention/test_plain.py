"""What torch's own attention needs on a GPU, checked on meta tensors."""

import pytest
import torch
import torch.nn.functional as F

from deployments.engines.torch_engine.attention.plain import PlainAttention
from tests.deployments.engines.torch_engine.attention.steps import (
    heads,
    make_batch,
    make_kv,
    make_queries,
)


@pytest.mark.parametrize("window", [None, 1001])
def test_masks_start_at_16_bytes_and_cudnn_is_off(monkeypatch, window):
    calls = []

    def attend(queries, keys, values, mask):
        misalignment = mask.storage_offset() * mask.itemsize % 16
        calls.append((misalignment, torch.backends.cuda.cudnn_sdp_enabled()))
        return queries

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    arch = heads(4, 1, 64)
    kv = make_kv(arch, torch.bfloat16, "meta", 600)
    batch = make_batch(kv, [(0, 4093), (4093, 907), (30, 1), (20, 1), (9, 1, 0, 0)])
    queries = make_queries(arch, len(batch.tokens), kv.dtype, "meta")
    PlainAttention(arch).plan(batch, batch.spans, kv, window).run(0, queries)
    assert set(calls) == {(0, False)}
