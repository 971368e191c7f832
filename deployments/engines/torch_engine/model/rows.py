"""The tokens of a step that still matter, and what all layers compute from their positions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cache.groups import Kind
from deployments.engines.scheduling.step import Span
from deployments.engines.torch_engine.attention.interface import Backend, Plan
from deployments.engines.torch_engine.batch import Batches
from deployments.engines.torch_engine.cache_tensors import CacheTensors
from deployments.engines.torch_engine.device import upload, upload_indices
from deployments.models.rope import Rope


class Rows:
    def __init__(
        self, spans: Sequence[Span], cache: CacheTensors, vocab_size: int, device: torch.device
    ) -> None:
        self.cache, self.batches, self._device = cache, Batches(spans, cache, vocab_size), device
        self.batch = self.batches.by_kind["full"]
        self.kv_rows = {k: upload_indices(b.rows, device) for k, b in self.batches.by_kind.items()}
        self.kept: Tensor | None = None  # set once the others are dropped
        self._positions = torch.tensor(self.batch.positions)
        self._rotations: dict[int, Tensor] = {}
        self._plans: dict[tuple[Kind, int | None], Plan] = {}

    def drop_others(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Go on with only the tokens that need logits, and return their rows of each tensor."""
        if len(self.batch.kept) == len(self.batch.tokens):
            return tensors
        self.kept = upload_indices(self.batch.kept, self._device)
        self._positions = self._positions[self.batch.kept.tolist()]
        self._rotations, self._plans = {}, {}
        return [tensor.index_select(0, self.kept) for tensor in tensors]

    def rotation(self, rope: Rope) -> Tensor:
        """Return cos + i sin of each pair's angle, as [tokens, 1, pairs]."""
        if id(rope) not in self._rotations:  # Hashing its frequencies in each layer would be slow.
            angles = self._positions[:, None, None] * torch.tensor(rope.frequencies)
            rotation = torch.complex(angles.cos(), angles.sin()) * rope.magnitude
            self._rotations[id(rope)] = upload(rotation, self._device)
        return self._rotations[id(rope)]

    def growth(self, rope: Rope) -> Tensor:
        """Return the factor on each token's queries, as [tokens, 1, 1]."""
        factors = 1 + rope.growth * torch.log1p(self._positions // rope.period)
        return upload(factors[:, None, None], self._device)

    def plan(self, backend: Backend, kind: Kind, window: int | None) -> Plan:
        if (kind, window) not in self._plans:
            batch = self.batches.by_kind[kind]
            spans = batch.spans if self.kept is None else batch.outputs()
            self._plans[kind, window] = backend.plan(batch, spans, self.cache.kv[kind], window)
        return self._plans[kind, window]
