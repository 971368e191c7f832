"""`Model`'s interface, with one C call for the whole forward pass."""

import contextlib
import mmap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cache.groups import Kind
from deployments.engines.scheduling.step import Span
from deployments.engines.torch_engine.adapter_files import LowRank
from deployments.engines.torch_engine.batch import Batch, Batches
from deployments.engines.torch_engine.cache_tensors import CacheShape, CacheTensors
from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.native.library import Library, Pointer
from deployments.engines.torch_engine.native.lora import PackedAdapter, cut_pieces
from deployments.engines.torch_engine.native.plan import Plan
from deployments.engines.torch_engine.native.weights import PackedWeights
from deployments.models.architecture import Architecture, Matrix


class _Planned(NamedTuple):
    """Layers that agree in these share a plan."""

    kind: Kind
    window: int | None
    only_outputs: bool


class NativeModel:
    """Runs one step at a time."""

    kv_dtype = torch.float16

    def __init__(self, arch: Architecture, weights: Weights, dtype: str, library: Library) -> None:
        if not library.fits(arch):
            raise ValueError(f"the model's sizes do not fit vectors of {library.lanes} floats")
        self._arch, self._library = arch, library
        self._ffi, self._c = library.ffi, library.c
        self._weights = PackedWeights(arch, weights, dtype, library)
        self.dtype, self._model = self._weights.dtype, self._weights.model
        self._shape = shape = CacheShape(arch)
        slots = [(kind == "window", number) for kind, number in shape.slots]
        self._slots = self._ffi.new("Slot[]", slots)
        self._planned = [
            _Planned(slot.kind, layer.attention.window, index >= arch.last_writer)
            if layer.attention
            else None
            for index, (layer, slot) in enumerate(zip(arch.layers, shape.slots, strict=True))
        ]
        self._distinct = set(filter(None, self._planned))
        self._logits_size = arch.vocab_size + -arch.vocab_size % library.lanes
        self._scratch: Pointer = b""

    def prepare(self, updates: Mapping[Matrix, LowRank]) -> PackedAdapter:
        """Return an adapter for `forward`. Any thread may call this."""
        return PackedAdapter(updates, self._arch, self._library)

    def forward(
        self, spans: Sequence[Span], cache: CacheTensors, adapters: Mapping[str, PackedAdapter] = {}
    ) -> Tensor:
        """Write the spans' KV and state, and return the hidden state of each span's outputs."""
        arch, ffi = self._arch, self._ffi
        batches = Batches(spans, cache, arch.vocab_size)
        batch, block_size = batches.by_kind["full"], cache.kv["full"].block_size
        plans = self._plan(batches, block_size)
        structs = [plans[each].struct if each else ffi.NULL for each in self._planned]
        fields = {  # These own the arrays until the call has ended.
            "num_tokens": len(batch.tokens),
            "num_kept": len(batch.kept),
            "block_size": block_size,
            "threads": torch.get_num_threads(),
            "tokens": ffi.new("int[]", batch.tokens),
            "positions": ffi.new("int[]", batch.positions),
            "kept": ffi.from_buffer("int[]", batch.kept),
            "groups": [self._group(kind, each, cache) for kind, each in batches.by_kind.items()],
            "slots": self._slots,
            "plans": ffi.new("Plan *[]", structs),
        }
        if cache.states is not None:
            fields["states"] = ffi.cast("float *", cache.states.data_ptr())
            fields["page_size"] = cache.states.stride(0)
            fields["segments"] = ffi.new("Segment[]", batches.segments)
            fields["num_segments"] = len(batches.segments)
        if any(span.request.adapter for span in spans):
            for name, placed in ("pieces", batch.spans), ("kept_pieces", batch.outputs()):
                pieces = cut_pieces(placed, adapters, self._library)
                fields[name] = pieces, len(pieces)
        step = ffi.new("Step *", fields)
        hidden = np.empty((len(batch.kept), arch.hidden_size), np.float32)
        scratch = self._reserve(self._c.forward_scratch(self._model, step))
        self._c.forward(self._model, step, ffi.from_buffer("float[]", hidden), scratch)
        return torch.from_numpy(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        states = np.ascontiguousarray(hidden.numpy(), np.float32).reshape(
            -1, self._arch.hidden_size
        )
        rows = len(states)
        logits = np.empty((rows, self._logits_size), np.float32)
        source, target = (self._ffi.from_buffer("float[]", array) for array in (states, logits))
        scratch = self._reserve(self._c.logits_scratch(self._model, rows))
        self._c.logits(self._model, source, rows, target, scratch, torch.get_num_threads())
        return torch.from_numpy(logits[:, : self._arch.vocab_size])

    def _plan(self, batches: Batches, block_size: int) -> dict[_Planned, Plan]:
        plans: dict[_Planned, Plan] = {}
        for planned in self._distinct:
            batch, layer = batches.by_kind[planned.kind], self._shape.attention[planned.kind]
            # If no token is dropped, the layers before the last writer and after it are alike.
            own = (
                planned
                if len(batch.kept) < len(batch.tokens)
                else planned._replace(only_outputs=False)
            )
            if own not in plans:
                job_tokens = max(1, self._c.JOB_LANES * layer.num_kv_heads // layer.num_heads)
                plans[own] = Plan(batch, block_size, job_tokens, own.window, own.only_outputs)
            plans[planned] = plans[own]
        return plans

    def _group(self, kind: Kind, batch: Batch, cache: CacheTensors) -> dict[str, Any]:
        kv, (_, num_kv_heads, head_size) = cache.kv[kind], self._shape.attention[kind].heads
        address = kv.address(self._shape.counts[kind], num_kv_heads, head_size, self.kv_dtype)
        return {
            "kv": self._ffi.cast("half *", address),
            "layer_size": kv.num_blocks * kv.block_size * 2 * num_kv_heads * head_size,
            "blocks": self._ffi.from_buffer("int[]", batch.blocks),
            "rows": self._ffi.from_buffer("int[]", batch.rows),
        }

    def _reserve(self, size: int) -> Pointer:
        if size > len(self._scratch):
            pages = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE)  # Only what is used counts.
            with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._scratch = self._ffi.from_buffer(pages)
        return self._scratch
