"""Tries a build on a tiny model against the torch path, before it is trusted with a real one."""

import zlib

import torch
from torch import Tensor

from deployments.engines.scheduling.step import Span
from deployments.engines.torch_engine.kv import PagedKV
from deployments.engines.torch_engine.model.architecture import Architecture
from deployments.engines.torch_engine.model.linear import choose_kernel
from deployments.engines.torch_engine.model.llama import Model
from deployments.engines.torch_engine.model.quantised import Quantised, quantise
from deployments.engines.torch_engine.model.rope import Rope
from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.native.library import Library
from deployments.engines.torch_engine.native.llama import NativeModel
from deployments.protocol import Request

_CPU = torch.device("cpu")
_TOLERANCE = 0.05  # of the largest logit: enough for activations that are rounded to 8 bits
_TINY = Architecture(
    num_layers=2,
    num_heads=3,
    num_kv_heads=1,
    head_size=64,
    hidden_size=64,
    mlp_size=96,
    vocab_size=50,
    max_context=64,
    norm_eps=1e-5,
    rope=Rope(tuple(0.8**pair for pair in range(32)), 1.0),
    rotates=(True, False),
    windows=(None, None),
    qkv_bias=True,
    output_bias=False,
    mlp_bias=False,
    qk_norm=True,
    tied_head=False,
)


class _RandomWeights(Weights):
    def __init__(self, quantization: str | None) -> None:
        self.files, self.quantization, self._unread = [], quantization, {}

    def take(self, name: str, *shape: int) -> Tensor:
        stored = self.take_stored(name, *shape)
        return stored.dequantise() if isinstance(stored, Quantised) else stored

    def take_stored(self, name: str, *shape: int) -> Tensor | Quantised:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        mean = 1.0 if "norm" in name else 0.0
        weight = torch.normal(mean, 0.1, shape, generator=generator).bfloat16()
        if self.quantization and len(shape) == 2:
            return quantise(weight, self.quantization)
        return weight


@torch.inference_mode()
def matches_torch(library: Library, is_quantised: bool) -> bool:
    cases: list[tuple[str, str | None]] = [("float16", None), ("bfloat16", None)]
    if is_quantised:
        cases += [("float16", "Q8_0"), ("float16", "Q4_0")]
    for dtype, format in cases:
        reference = Model(_TINY, _RandomWeights(format), choose_kernel(_CPU, "float32"))
        expected = _run(reference, torch.float32, [(0, 48)])
        model = NativeModel(_TINY, _RandomWeights(format), dtype, library)
        logits = _run(model, model.kv_dtype, [(0, 40), (40, 41), (41, 44), (44, 48)])
        if not (logits - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            return False
    return True


def _run(model: Model | NativeModel, kv_dtype: torch.dtype, steps: list[tuple[int, int]]) -> Tensor:
    """Return the logits at every position."""
    kv = PagedKV(
        num_layers=_TINY.num_layers,
        num_kv_heads=_TINY.num_kv_heads,
        head_size=_TINY.head_size,
        num_blocks=3,
        block_size=16,
        dtype=kv_dtype,
        device=_CPU,
    )
    request, rows = Request("trial", [], [], 1), []
    for start, end in steps:
        tokens = list(range(start, end))
        span = Span(request, tokens, start, [2, 0, 1], samples=True, targets=tokens)
        rows.append(model.logits(model.forward([span], kv)))
    return torch.cat(rows)
