"""`Model`'s interface, with one C call for the whole forward pass."""

import contextlib
import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deployments.engines.scheduling.step import Span
from deployments.engines.torch_engine.batch import Batch
from deployments.engines.torch_engine.kv import PagedKV
from deployments.engines.torch_engine.model.architecture import Architecture
from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.native.library import Library, Pointer
from deployments.engines.torch_engine.native.plan import Plan
from deployments.engines.torch_engine.native.weights import PackedWeights


class NativeModel:
    """Runs one step at a time."""

    kv_dtype = torch.float16

    def __init__(self, arch: Architecture, weights: Weights, dtype: str, library: Library) -> None:
        if not library.fits(arch):
            raise ValueError(f"the model's sizes do not fit vectors of {library.lanes} floats")
        self._arch = arch
        self._ffi, self._c = library.ffi, library.c
        self._weights = packed = PackedWeights(arch, weights, dtype, library)
        self.dtype = packed.dtype
        self._layers = self._ffi.new("Layer[]", packed.layers)
        for layer, rotates in zip(self._layers, arch.rotates, strict=True):
            layer.rotates = rotates
        sizes = "num_layers", "num_heads", "num_kv_heads", "head_size", "hidden_size", "norm_eps"
        fields = {name: getattr(arch, name) for name in sizes} | packed.model
        self._model = self._ffi.new("Model *", fields)
        self._model.layers, self._model.magnitude = self._layers, arch.rope.magnitude
        self._job_tokens = max(1, self._c.JOB_LANES * arch.num_kv_heads // arch.num_heads)
        self._logits_size = arch.vocab_size + -arch.vocab_size % library.lanes
        self._scratch: Pointer = b""

    def forward(self, spans: Sequence[Span], kv: PagedKV) -> Tensor:
        """Write the spans' KV, and return the hidden state of each span's outputs."""
        arch, ffi = self._arch, self._ffi
        batch = Batch(spans, kv, arch.vocab_size)
        body = {
            w: Plan(batch, kv.block_size, self._job_tokens, w, False)
            for w in set(arch.windows[:-1])
        }
        last = body.get(arch.windows[-1])
        if last is None or len(batch.kept) < len(batch.tokens):
            last = Plan(batch, kv.block_size, self._job_tokens, arch.windows[-1], True)
        address = kv.address(arch.num_layers, arch.num_kv_heads, arch.head_size, self.kv_dtype)
        fields = {  # These own the arrays until the call has ended.
            "num_tokens": len(batch.tokens),
            "block_size": kv.block_size,
            "threads": torch.get_num_threads(),
            "rows_per_layer": kv.num_blocks * kv.block_size,
            "kv": ffi.cast("half *", address),
            "tokens": ffi.new("int[]", batch.tokens),
            "positions": ffi.new("int[]", batch.positions),
            "blocks": ffi.from_buffer("int[]", batch.blocks),
            "rows": ffi.from_buffer("int[]", batch.rows),
            "kept": ffi.from_buffer("int[]", batch.kept),
            "plans": ffi.new(
                "Plan *[]", [*(body[w].struct for w in arch.windows[:-1]), last.struct]
            ),
        }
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

    def _reserve(self, size: int) -> Pointer:
        if size > len(self._scratch):
            pages = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE)  # Only what is used counts.
            with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._scratch = self._ffi.from_buffer(pages)
        return self._scratch
