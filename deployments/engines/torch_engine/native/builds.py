"""Chooses, at run time, among the builds that setup.py made."""

import logging
from functools import cache
from importlib.util import find_spec

import torch

from deployments.engines.torch_engine.native.library import Library
from deployments.engines.torch_engine.native.trial import matches_torch
from deployments.models.architecture import Architecture

logger = logging.getLogger(__name__)

_AVX2 = ("avx2", "fma3", "f16c")
_AVX512 = (*_AVX2, "avx512_f", "avx512_bw")
BUILDS = {  # the fastest first, with what each needs of the CPU
    "avx512_bf16": (*_AVX512, "avx512_vnni", "avx512_bf16"),
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx_vnni": (*_AVX2, "avx_vnni"),
    "avx2": _AVX2,
    "neon": ("neon", "dot"),
}


def choose_library(
    arch: Architecture, device: torch.device, dtype: str, is_quantised: bool
) -> Library | None:
    """Return the best build for a model, or None if it should run on torch."""
    if device.type != "cpu" or dtype not in ("auto", "float16", "bfloat16"):
        return None
    features = torch.cpu.get_capabilities()
    if not is_quantised and features.get("amx_bf16") and dtype != "float16":
        return None  # oneDNN's matrix tiles prefill several times faster than any vector code.
    if not is_quantised and features.get("neon"):
        return None  # The kernels' KV dtype would change the fingerprint of stored chunks.
    reason = "this CPU lacks AVX2, or Arm's dot product"
    for name, needs in BUILDS.items():
        if all(features.get(need) for need in needs):
            library = load(name, is_quantised)
            if isinstance(library, str):
                reason = library
            elif library.fits(arch):
                return library
            else:
                reason = "they do not fit this model's sizes"
    _notify(reason)
    return None


@cache
def load(name: str, is_quantised: bool) -> Library | str:
    """Return a build that this CPU has the instructions for, or why it cannot be used."""
    spec = find_spec(f"{__package__}._{name}")
    if spec is None or spec.origin is None:
        return "they were not built; install a C compiler, and then warmslot again"
    try:
        library = Library(spec.origin)
        is_right = matches_torch(library, is_quantised)
    except (ImportError, OSError, AttributeError, ValueError) as error:
        return f"they cannot be loaded: {error}"
    if not is_right:
        logger.warning("The %s kernels gave wrong results in their trial, and are not used", name)
        return "they failed their trial"
    return library


@cache
def _notify(reason: str) -> None:
    logger.warning("Running on plain torch, which is slower than the compiled kernels: %s", reason)
