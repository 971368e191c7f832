"""The tensors of a GGUF model, mapped into memory one at a time."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from deployments.engines.torch_engine.model.quantised import Quantised
from deployments.startup.gguf_model.index import FLOAT_FORMATS, read_index

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufTensors:
    def __init__(self, model_dir: Path) -> None:
        self._index = read_index(model_dir)
        self.names = set(self._index.tensors)
        self.is_quantised = any(each not in FLOAT_FORMATS for each in self._index.formats)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._index.tensors[name].shape)

    def read(self, name: str) -> Tensor | Quantised:
        """Each has a mapping of its own, so its pages leave the process when it is dropped."""
        stored = self._index.tensors[name]
        file, shape = self._index.files[stored.shard], stored.shape
        # Copy-on-write, since torch wants memory that it could write to.
        data = np.asarray(np.memmap(file, np.uint8, "c", stored.offset, stored.num_bytes))
        if stored.format in _DTYPES:
            return torch.from_numpy(data).view(_DTYPES[stored.format]).view(shape)
        num_rows = math.prod(shape[:-1])
        return Quantised(stored.format, (num_rows, shape[-1]), data.reshape(num_rows, -1))
