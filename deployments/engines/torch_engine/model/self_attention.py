"""An attention layer, around the attention itself: its products, norms and RoPE, and its KV."""

import math

import torch
from torch import Tensor

from deployments.engines.torch_engine.attention.interface import Backend
from deployments.engines.torch_engine.cache_tensors import Slot
from deployments.engines.torch_engine.model.loader import Loader, Norm
from deployments.engines.torch_engine.model.rows import Rows
from deployments.models.architecture import SelfAttention


class AttentionMixer:
    def __init__(self, spec: SelfAttention, slot: Slot, backend: Backend, load: Loader) -> None:
        self._spec, self._slot, self._backend = spec, slot, backend
        self._num_kv_heads = spec.num_kv_heads if spec.key else 0  # that this layer computes
        self._norm = load.norm(spec.norm)
        self._project = load.linear(*filter(None, (spec.query, spec.key, spec.value, spec.gate)))
        self._output, self._post_norm = load.linear(spec.output), load.post_norm(spec.post_norm)
        self._sinks = load.vector(spec.sinks) if spec.sinks else None
        norms = (spec.query_norm, spec.num_heads), (spec.key_norm, spec.num_kv_heads)
        scales = [load.vector(norm).expand(count, -1) for norm, count in norms if norm]
        if spec.normalises_values and spec.key:
            scales.append(torch.ones_like(scales[-1]))
        self._num_normed = sum(map(len, scales))
        self._head_norm = Norm(torch.cat(scales), load.norm_eps) if scales else None

    def remember(self, hidden: Tensor, rows: Rows) -> Tensor:
        """Write the tokens' KV, and return [tokens, heads, head size]: queries, KV, then gates."""
        spec, (kind, number) = self._spec, self._slot
        heads = self._project(self._norm(hidden)).float().view(len(hidden), -1, spec.head_size)
        queries, end = heads[:, : spec.num_heads], spec.num_heads + self._num_kv_heads
        if self._head_norm:
            heads[:, : self._num_normed] = self._head_norm(heads[:, : self._num_normed])
        if spec.rope:
            rotation = rows.rotation(spec.rope)
            heads[:, :end, : 2 * rotation.shape[2]].view(torch.complex64).mul_(rotation)
            if spec.rope.growth:
                queries *= rows.growth(spec.rope)
        if not math.isclose(factor := spec.scale * spec.head_size**0.5, 1):
            queries *= factor  # The back ends scale scores as is usual.
        heads = heads.to(rows.cache.kv[kind].dtype)
        if spec.key:
            fresh = heads[:, spec.num_heads : end + self._num_kv_heads]
            rows.cache.kv[kind].write(number, rows.kv_rows[kind], fresh)
        return heads

    def answer(self, heads: Tensor, rows: Rows) -> Tensor:
        spec, (kind, number) = self._spec, self._slot
        queries = torch.unflatten(heads[:, : spec.num_heads], 1, (spec.num_kv_heads, -1))
        attended = rows.plan(self._backend, kind, spec.window).run(number, queries, self._sinks)
        if spec.gate:
            attended *= heads[:, -spec.num_heads :].flatten(1).sigmoid()
        return self._post_norm(self._output(attended))
