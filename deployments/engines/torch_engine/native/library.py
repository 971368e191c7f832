"""One build of the C sources. A call into it releases the GIL."""

from ctypes import CDLL, POINTER, c_int, c_void_p

from deployments.engines.torch_engine.model.architecture import Architecture
from deployments.engines.torch_engine.native import structs

_MAX_HEAD_SIZE = 256  # as in c/attention.h


class Library:
    def __init__(self, path: str) -> None:
        code = CDLL(path)
        self.lanes = c_int.in_dll(code, "lanes").value  # floats in a vector
        self.forward, self.logits, self.multiply = code.forward, code.logits, code.multiply
        self.forward.argtypes = POINTER(structs.Model), POINTER(structs.Step)
        self.logits.argtypes = POINTER(structs.Model), c_void_p, c_int, c_void_p, c_int
        self.multiply.argtypes = POINTER(structs.Matrix), c_void_p, c_int, c_void_p, c_int, c_int
        self.forward.restype = self.logits.restype = self.multiply.restype = None

    def fits(self, arch: Architecture) -> bool:
        sizes = arch.head_size, arch.hidden_size, arch.mlp_size
        return arch.head_size <= _MAX_HEAD_SIZE and not any(size % self.lanes for size in sizes)
