"""Tries a build on a tiny model against the torch path, before it is trusted with a real one."""

import io
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from deployments.engines.scheduling.step import Span
from deployments.engines.torch_engine.cache_tensors import CacheShape, CacheTensors
from deployments.engines.torch_engine.model.linear import choose_kernel
from deployments.engines.torch_engine.model.model import Model
from deployments.engines.torch_engine.model.quantised import Quantised
from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.native.library import Library
from deployments.engines.torch_engine.native.model import NativeModel
from deployments.engines.torch_engine.native.packing import Packer
from deployments.models.architecture import Architecture, Heads, Layer, Matrix, Vector
from deployments.models.families.qwen3_5 import describe_delta
from deployments.models.parts import Parts
from deployments.models.rope import Rope
from deployments.protocol import Request

_CPU = torch.device("cpu")
_TOLERANCE = 0.03  # of the largest logit: enough for a build that rounds activations to bfloat16


@cache
def _tiny() -> Architecture:
    """Return a model with each kind of layer. Tokens take all experts, whatever the rounding."""
    config = SimpleNamespace(
        hidden_size=48,
        vocab_size=50,
        hidden_act="silu",
        rms_norm_eps=1e-5,
        tie_word_embeddings=False,
        max_position_embeddings=64,
        rope_parameters={},
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_conv_kernel_dim=4,
    )
    first, second, third = (Parts(config, index) for index in range(3))
    heads, norm = Heads(3, 1, 64), first.norm("norm", "")
    rope = Rope(tuple(0.8**pair for pair in range(32)))
    layers = [
        Layer(first.attention(heads, rope, None, qkv_bias=True, qk_norm=True), first.mlp(norm, 80)),
        Layer(describe_delta(second), experts=second.experts(norm, 3, 3, 32)),
        Layer(third.attention(heads, None, 20), replace(third.mlp(norm, 80), activation="gelu")),
    ]
    return Parts(config).model(layers)


class _RandomWeights(Weights):
    def __init__(self) -> None:
        self.files, self.quantization = [], None
        self.is_quantised = self.has_tied_head = False

    def vector(self, spec: Vector) -> Tensor:
        place = spec.places.safetensors[0]
        mean = 1.0 if "norm" in place.name else -1.0 if place.conversion == "minus exp" else 0.0
        return mean + _random(place.name, spec.size).float()

    def stored(self, spec: Matrix) -> Iterator[Tensor]:
        yield from _random(spec.places.safetensors[0].name, spec.count, spec.outputs, spec.inputs)


def _random(name: str, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.normal(0, 0.1, shape, generator=generator).bfloat16()


@torch.inference_mode()
def matches_torch(library: Library, is_quantised: bool) -> bool:
    reference = Model(_tiny(), _RandomWeights(), choose_kernel(_CPU, "float32"))
    expected = _run(reference, torch.float32, [(0, 48)])
    for dtype in ("float16", "bfloat16"):
        model = NativeModel(_tiny(), _RandomWeights(), dtype, library)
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
    if format == "MXFP4":  # As stored, its scale is one byte of exponent.
        blocks = blocks[..., 1:]
        blocks[..., 0] = rng.integers(126, 130, blocks.shape[:2])
    weight = Quantised(format, (outputs, inputs), blocks.reshape(outputs, -1))
    x = torch.from_numpy(rng.integers(-20, 21, (rows, inputs)).astype(np.float32))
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
    tensors = CacheTensors(CacheShape(_tiny()), (3, 3, len(steps)), 16, kv_dtype, _CPU)
    request, rows = Request("trial", [], [], 1), []
    for page, (start, end) in enumerate(steps):
        tokens = list(range(start, end))
        span = Span(request, tokens, start, [2, 0, 1], samples=True, targets=tokens)
        span.window_blocks, span.state = [1, 2, 0], page - 1 if page else None
        span.new_states = [(end, page)]
        rows.append(model.logits(model.forward([span], tensors)))
    return torch.cat(rows)
