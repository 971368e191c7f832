"""One build of the C sources. c/api.h declares it, and a call into it releases the GIL."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from deployments.engines.torch_engine.model.architecture import Architecture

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
        self.c = self.ffi.dlopen(path)
        self.lanes: int = self.c.count_lanes()
        self.formats: dict[str, int] = self.ffi.typeof("Format").relements

    def fits(self, arch: Architecture) -> bool:
        sizes, unit = (arch.head_size, arch.hidden_size, arch.mlp_size), max(8, self.lanes)
        return arch.head_size <= self.c.MAX_HEAD_SIZE and not any(size % unit for size in sizes)
