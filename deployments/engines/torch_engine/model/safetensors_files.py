"""The tensors of a model's text part in safetensors files, also those stored as FP8 or MXFP4."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from deployments.engines.torch_engine.model.quantised import Quantised
from deployments.models.config import UnsupportedModelError
from deployments.models.places import text_name

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_FP8_BLOCK = 128
# RoPE's frequencies follow from the config, and scales are read with the weights that they scale.
_NOT_WEIGHTS = (
    "rotary_emb.inv_freq",
    "_proj_scales",
    "_scale_inv",
    *(f".{name}_scale" for name in ("weight", "activation", "input", "kv", "k", "v")),
)


class _Entry(NamedTuple):
    file: Path
    name: str  # as it is stored
    shape: tuple[int, ...]


class Safetensors:
    """Names are those of a text-only checkpoint."""

    def __init__(self, files: Sequence[Path]) -> None:
        entries = (entry for file in files for entry in _list(file))
        self._entries = {name: entry for entry in entries if (name := text_name(entry.name))}
        self.names = {name for name in self._entries if not name.endswith(_NOT_WEIGHTS)}
        self.is_quantised = any(name.endswith("_proj_blocks") for name in self.names)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entries[name].shape

    def read(self, name: str) -> Tensor | Quantised:
        tensor = self._load(name)
        if tensor.dtype == torch.uint8 and name.endswith("_proj_blocks"):
            return _from_mxfp4(tensor, self._load(name.removesuffix("blocks") + "scales"))
        if tensor.dtype == torch.float8_e4m3fn:
            # Despite their names, both kinds of scale multiply.
            suffix = "_scale" if f"{name}_scale" in self._entries else "_scale_inv"
            return _from_fp8(tensor, self._load(name + suffix))
        if tensor.dtype not in _FLOATS:
            raise UnsupportedModelError(f"the weight {name} has the unsupported {tensor.dtype}")
        return tensor

    def _load(self, name: str) -> Tensor:
        if name not in self._entries:
            raise UnsupportedModelError(f"the weight {name} is missing")
        with safe_open(self._entries[name].file, framework="pt") as tensors:
            tensor: Tensor = tensors.get_tensor(self._entries[name].name)
        return tensor


def _list(file: Path) -> list[_Entry]:
    try:
        with safe_open(file, framework="pt") as tensors:
            names = tensors.keys()
            return [
                _Entry(file, name, tuple(tensors.get_slice(name).get_shape())) for name in names
            ]
    except SafetensorError as error:
        raise UnsupportedModelError(f"cannot read {file}: {error}") from error


def _from_fp8(weight: Tensor, scales: Tensor) -> Tensor:
    """There is one scale for a matrix, for each of its rows, or for each square block of it."""
    if scales.numel() > 1 and scales.shape != (len(weight), 1):
        if scales.shape[-2:] != tuple(-(-size // _FP8_BLOCK) for size in weight.shape[-2:]):
            raise UnsupportedModelError(f"FP8 scales of shape {tuple(scales.shape)} do not fit")
        for axis in -2, -1:
            scales = scales.repeat_interleave(_FP8_BLOCK, axis).narrow(axis, 0, weight.shape[axis])
    return (weight.float() * scales).bfloat16()


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Quantised:
    """Here a byte holds two neighbours. In ggml's block it holds weights i and i + 16."""
    if scales.shape != blocks.shape[:-1] or scales.dtype != torch.uint8:
        raise UnsupportedModelError(f"MXFP4 scales of shape {tuple(scales.shape)} do not fit")
    first, second = blocks.chunk(2, dim=-1)
    even, odd = (first & 15) | (second << 4), (first >> 4) | (second & 240)
    joined = torch.cat([scales[..., None], torch.stack([even, odd], dim=-1).flatten(-2)], dim=-1)
    rows = joined.flatten(-2).flatten(0, -2)
    return Quantised("MXFP4", (len(rows), 32 * blocks.shape[-2]), rows.numpy())
