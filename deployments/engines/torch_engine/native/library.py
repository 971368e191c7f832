"""One build of the C sources. c/api.h declares it, and a call into it releases the GIL."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from deployments.models.architecture import (
    Architecture,
    Experts,
    GatedDelta,
    LayerInput,
    Mlp,
    SelfAttention,
)

Pointer = Any  # to C memory, as cffi holds it


@cache
def declarations() -> Any:
    from cffi import FFI  # Here, so that a GPU machine can do without it.

    ffi = FFI()
    header = Path(__file__).with_name("c").joinpath("api.h").read_text()
    ffi.cdef(re.sub(r"^#(?!define).*", "", header, flags=re.MULTILINE))
    return ffi


class Library:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.ffi = declarations()
        # Its threads never end, so unloading it as Python exits would crash the process.
        self.c = self.ffi.dlopen(path, self.ffi.RTLD_NOW | self.ffi.RTLD_NODELETE)
        self.lanes: int = self.c.count_lanes()
        self.formats: dict[str, int] = self.ffi.typeof("Format").relements

    def fits(self, arch: Architecture) -> bool:
        heads, deltas = (
            [each.head_size for each in arch.parts(SelfAttention)],
            arch.parts(GatedDelta),
        )
        sizes = [arch.hidden_size, *heads]
        sizes += [size for each in deltas for size in (each.key_size, each.value_size)]
        gated: list[Mlp | Experts | LayerInput]
        gated = [*arch.parts(Mlp), *arch.parts(Experts), *arch.parts(LayerInput)]
        sizes += [each.gate.outputs for each in gated]
        return (
            max(heads) <= self.c.MAX_HEAD_SIZE
            and all(each.conv_width <= self.c.MAX_CONV_WIDTH for each in deltas)
            and not any(size % max(8, self.lanes) for size in sizes)
        )
