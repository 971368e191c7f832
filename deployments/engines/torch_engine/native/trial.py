"""Tries a build on a tiny model against the torch path, before it is trusted with a real one."""

import io
import zlib

import numpy as np
import torch
from torch import Tensor

from deployments.engines.scheduling.step import Span
from deployments.engines.torch_engine.kv import PagedKV
from deployments.engines.torch_engine.model.architecture import Architecture
from deployments.engines.torch_engine.model.linear import choose_kernel
from deployments.engines.torch_engine.model.llama import Model
from deployments.engines.torch_engine.model.quantised import Quantised
from deployments.engines.torch_engine.model.rope import Rope
from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.native.library import Library
from deployments.engines.torch_engine.native.llama import NativeModel
from deployments.engines.torch_engine.native.packing import Packer
from deployments.protocol import Request

_CPU = torch.device("cpu")
_TOLERANCE = 0.03  # of the largest logit: enough for a build that rounds activations to bfloat16
_TINY = Architecture(
    num_layers=2,
    num_heads=3,
    num_kv_heads=1,
    head_size=64,
    hidden_size=48,
    mlp_size=80,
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
    def __init__(self) -> None:
        self.files, self.quantization, self.is_quantised, self._unread = [], None, False, {}

    def take_stored(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        mean = 1.0 if "norm" in name else 0.0
        return torch.normal(mean, 0.1, shape, generator=generator).bfloat16()


@torch.inference_mode()
def matches_torch(library: Library, is_quantised: bool) -> bool:
    reference = Model(_TINY, _RandomWeights(), choose_kernel(_CPU, "float32"))
    expected = _run(reference, torch.float32, [(0, 48)])
    for dtype in ("float16", "bfloat16"):
        model = NativeModel(_TINY, _RandomWeights(), dtype, library)
        logits = _run(model, model.kv_dtype, [(0, 40), (40, 41), (41, 44), (44, 48)])
        if not (logits - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            return False
    formats = [name for name, format in library.formats.items() if library.c.traits_of(format).bits]
    return not is_quantised or all(
        _multiplies(library, name, n) for name in formats for n in (1, 7)
    )


def _multiplies(library: Library, format: str, rows: int) -> bool:
    """Try random blocks of a quantised format, on rows that are whole bytes already."""
    ffi, traits = library.ffi, library.c.traits_of(library.formats[format])
    rng, (outputs, inputs) = np.random.default_rng(0), (32, 512)
    blocks = rng.integers(0, 256, (outputs, inputs // traits.inputs, traits.bytes), np.uint8)
    scales = rng.uniform(0.5, 1, (*blocks.shape[:2], traits.halves)).astype(np.float16)
    blocks[..., traits.halves_at : traits.halves_at + 2 * traits.halves] = scales.view(np.uint8)
    weight = Quantised(format, (outputs, inputs), blocks.reshape(outputs, -1))
    x = torch.from_numpy(rng.integers(-63, 64, (rows, inputs)).astype(np.float32))
    x[:, ::32], x[:, 1::32] = 127, 0

    file = io.BytesIO()
    packed = Packer(library, "float16", file).matrix(weight)
    panels = torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()  # torch aligns it.
    y = x.new_empty(rows, outputs)
    scratch = panels.new_empty(library.c.multiply_scratch(rows, inputs))
    panels_at, x_at, y_at, scratch_at = (
        ffi.cast("void *", each.data_ptr()) for each in (panels, x, y, scratch)
    )
    matrix = ffi.new("Matrix *", (panels_at, ffi.NULL, inputs, outputs, packed.format))
    product = ffi.new("Product[]", [(matrix, y_at, outputs, library.c.ASSIGN)])
    library.c.multiply(product, 1, x_at, rows, scratch_at, 1)
    expected = x @ weight.dequantise().T
    return bool((y - expected).abs().max() <= 1e-4 * expected.abs().max())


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
