"""What this CPU can do at best, on torch's present number of threads."""

import platform
import timeit
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from deployments.engines.torch_engine.model.linear import choose_kernel

_SIZE = 1024


class Arithmetic(NamedTuple):
    """Operations a second."""

    products: float  # with a model's weights
    attention: float  # in 16-bit integers, at twice the rate of floats


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} ({torch.backends.cpu.get_cpu_capability()})"


def arithmetic(is_quantised: bool) -> Arithmetic:
    """Time large products on torch's best kernels.

    torch has no quick integer product without VNNI. But a vector holds four times as many bytes
    as floats, so no kernel could do better than that.
    """
    weight, x = torch.randn(2, _SIZE, _SIZE)
    seconds = {}
    for dtype in ("auto", "float32"):
        kernel = choose_kernel(torch.device("cpu"), dtype)
        seconds[dtype] = _best_seconds(partial(kernel.linear(weight), x.to(kernel.activations)), 10)
    products = seconds["float32"] / 4 if is_quantised else min(seconds.values())
    return Arithmetic(2 * _SIZE**3 / products, 2 * _SIZE**3 / (seconds["float32"] / 2))


def memory_rate() -> float:
    """Return the bytes a second at which torch reads more memory than any cache holds."""
    data = _large_matrix()
    reads = data.sum, partial(torch.mv, data, data[0])
    return data.nbytes / min(_best_seconds(read, 1) for read in reads)


@cache
def _large_matrix() -> Tensor:
    return torch.ones(1 << 14, 1 << 13)


def _best_seconds(work: Callable[[], object], rounds: int) -> float:
    return min(timeit.repeat(work, repeat=rounds, number=1))
