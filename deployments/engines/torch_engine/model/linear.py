"""Weight products, on the fastest kernel that the device has for a dtype.

The packed CPU kernels are private to torch, so each is tried once on a small product before it is
trusted, and `F.linear` stands in for one that is missing.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]  # [tokens, inputs] -> [tokens, outputs]
Pack = Callable[[Tensor, Tensor | None], Linear]  # from a weight and its bias

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# oneDNN and torch keep half a megabyte for each shape of product, and every size of step is a new
# shape. Their default of 1024 lets a replica creep up by 600 MB, though a miss costs under 1 ms.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")


@dataclass(frozen=True, slots=True)
class Kernel:
    dtype: str  # of the stored weights
    activations: torch.dtype  # of each product's input and output, and of the KV
    device: torch.device
    pack: Pack

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        weight = weight.to(self.device, self.activations).contiguous()
        return self.pack(weight, None if bias is None else bias.to(weight))


def choose_kernel(device: torch.device, dtype: str) -> Kernel:
    if dtype == "auto":
        dtype = _fastest_dtype(device)
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be auto, {', '.join(DTYPES)}, not {dtype!r}")
    if device.type == "cpu":
        if dtype == "float16" and _works(_fbgemm, torch.float32):
            return Kernel(dtype, torch.float32, device, _fbgemm)
        if _works(_onednn, DTYPES[dtype]):
            return Kernel(dtype, DTYPES[dtype], device, _onednn)
    return Kernel(dtype, DTYPES[dtype], device, _plain)


def _fastest_dtype(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if _cpu_has_bfloat16() and _works(_onednn, torch.bfloat16):
        return "bfloat16"
    return "float16" if _works(_fbgemm, torch.float32) else "float32"


def _cpu_has_bfloat16() -> bool:
    # oneDNN accepts bfloat16 on any AVX-512 CPU, but only these instructions make it fast.
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _plain(weight: Tensor, bias: Tensor | None) -> Linear:
    return lambda x: F.linear(x, weight, bias)


def _onednn(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "")


def _fbgemm(weight: Tensor, bias: Tensor | None) -> Linear:
    """Keep weights in float16 and sum in float32: half the memory traffic, almost no error."""
    if weight.abs().max() > torch.finfo(torch.float16).max:  # FBGEMM would clip it.
        return _plain(weight, bias)
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    product = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: product(x, packed)


@cache
def _works(pack: Pack, dtype: torch.dtype) -> bool:
    weight = (torch.arange(16 * 32) % 5).view(16, 32).to(dtype)  # exact in every dtype
    x, bias = torch.ones(2, 32, dtype=dtype), torch.ones(16, dtype=dtype)
    try:
        return torch.equal(pack(weight, bias)(x), F.linear(x, weight, bias))
    except (AttributeError, RuntimeError, TypeError):
        return False
