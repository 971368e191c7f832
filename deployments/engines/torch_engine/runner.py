"""Runs the scheduler's steps on a model and its KV cache."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deployments.config import Settings
from deployments.engines.scheduling.step import Result, Span, Step
from deployments.engines.torch_engine.adapter_files import read_updates
from deployments.engines.torch_engine.batch import adapter_digest
from deployments.engines.torch_engine.cache_tensors import CacheShape, CacheTensors
from deployments.engines.torch_engine.device import upload_indices
from deployments.engines.torch_engine.kv import PagedKV
from deployments.engines.torch_engine.model.linear import choose_kernel
from deployments.engines.torch_engine.model.model import Model
from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.native.builds import choose_library
from deployments.engines.torch_engine.native.model import NativeModel
from deployments.engines.torch_engine.sampling.logprobs import score
from deployments.engines.torch_engine.sampling.processors import LogitsProcessor
from deployments.engines.torch_engine.sampling.sampler import Walk, sample
from deployments.models.registry import read_architecture
from deployments.protocol import Adapter, Logprob

_SCORED_AT_ONCE = 128  # A row of logits is as long as the vocabulary.


def resolve_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device must be auto, cpu or cuda, not {name!r}")
    if name != "cpu" and torch.cuda.is_available():
        # With its index, since each thread has its own current device.
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        raise ValueError("device is cuda, but torch finds no CUDA device")
    return torch.device("cpu")


class ModelRunner:
    """Load, `allocate`, and then `run` steps from one thread at a time."""

    cache: CacheTensors
    kv: PagedKV  # of the full layers

    def __init__(
        self,
        model_dir: Path,
        device: str = "auto",
        dtype: str = "auto",
        quantization: str | None = None,
    ) -> None:
        self.architecture = arch = read_architecture(model_dir)
        self.device = resolve_device(device)
        self._model: Model | NativeModel
        weights = Weights(arch, model_dir, quantization)
        if library := choose_library(arch, self.device, dtype, weights.is_quantised):
            self._model = NativeModel(arch, weights, dtype, library)
            self.dtype, self.kv_dtype = self._model.dtype, self._model.kv_dtype
        else:
            kernel = choose_kernel(self.device, dtype)
            self._model = Model(arch, weights, kernel)
            self.dtype, self.kv_dtype = kernel.dtype, kernel.activations
        self.cache_shape = CacheShape(arch)
        self.kv_bytes_per_token = self.cache_shape.bytes_per_token("full", self.kv_dtype)
        self.processors: dict[str, list[LogitsProcessor]] = {}  # by request id
        self.adapters: Mapping[str, Any] = {}  # from `load_adapter`, by digest

    def load_adapter(self, settings: Settings, adapter: Adapter) -> Any:
        """Another thread may call this while steps run."""
        return self._model.prepare(read_updates(settings, adapter, self.architecture))

    def allocate(self, num_blocks: int, block_size: int, state_pages: Sequence[int] = ()) -> None:
        """`state_pages` has a number for each group that has state."""
        pages = num_blocks, *state_pages
        self.cache = CacheTensors(self.cache_shape, pages, block_size, self.kv_dtype, self.device)
        self.kv = self.cache.kv["full"]

    @torch.inference_mode()
    def logits(self, step: Step) -> Tensor:
        """Compute the step's KV, and return a row of float32 logits for each span's outputs."""
        return self._logits_of(self._model.forward(step.spans, self.cache, self.adapters))

    @torch.inference_mode()
    def run(self, step: Step) -> list[Result]:
        """Return one result for each span, from one forward pass."""
        if not step.spans:
            return []
        results = [Result() for _ in step.spans]
        # An adapter's weights are read once for all of its spans that are neighbours.
        pairs = sorted(zip(step.spans, results, strict=True), key=lambda p: adapter_digest(p[0]))
        hidden = self._model.forward([span for span, _ in pairs], self.cache, self.adapters)
        rows: list[int] = []  # of `hidden`, to sample from
        walks, end = [], 0
        for span, result in pairs:
            start, end = end, end + span.num_outputs
            if span.targets:
                result.prompt_logprobs = self._score_prompt(span, hidden, start)
            if span.samples:
                processors = self.processors.get(span.request.id, ())
                walks.append(Walk(span, len(rows), processors, result))
                rows += range(end - 1 - len(span.drafts), end)
        if walks:
            if len(rows) < end:
                hidden = hidden.index_select(0, upload_indices(rows, self.device))
            sample(self._logits_of(hidden), walks)  # It waits for the device.
        elif self.device.type == "cuda":  # Or a step that samples nothing would seem to be free.
            torch.cuda.current_stream(self.device).synchronize()
        return results

    def _logits_of(self, hidden: Tensor) -> Tensor:
        logits, cap = self._model.logits(hidden), self.architecture.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _score_prompt(self, span: Span, hidden: Tensor, first_row: int) -> list[Logprob]:
        scores = []
        for start in range(0, len(span.targets), _SCORED_AT_ONCE):
            targets = span.targets[start : start + _SCORED_AT_ONCE]
            logits = self._logits_of(hidden[first_row + start :][: len(targets)])
            scores += score(logits, targets, span.request.logprobs or 0)
        return scores
