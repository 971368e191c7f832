"""Maps one tensor of a GGUF file into memory, with its rows in transformers' order."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from deployments.engines.torch_engine.model.quantised import Quantised
from deployments.startup.gguf_model.index import StoredTensor

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def map_tensor(file: Path, stored: StoredTensor) -> Tensor | Quantised:
    """Each tensor has a mapping of its own, so its pages leave the process when it is dropped."""
    shape = stored.shape
    # Copy-on-write, since torch wants memory that it could write to.
    data = np.asarray(np.memmap(file, np.uint8, "c", stored.offset, stored.num_bytes))
    if stored.format in _DTYPES:
        tensor = torch.from_numpy(data).view(_DTYPES[stored.format]).view(shape)
    elif len(shape) == 1:
        tensor = Quantised(stored.format, (1, shape[0]), data[None]).dequantise()[0]
    else:
        blocks = data.reshape(shape[0], -1)
        blocks = blocks[_unpaired_rows(stored)] if stored.paired_heads else blocks
        return Quantised(stored.format, (shape[0], shape[1]), blocks)
    return tensor[_unpaired_rows(stored)] if stored.paired_heads else tensor


def _unpaired_rows(stored: StoredTensor) -> list[int]:
    """Return each head's even rows, and then its odd ones."""
    rows = torch.arange(stored.shape[0]).view(stored.paired_heads, -1, 2)
    return rows.transpose(1, 2).flatten().tolist()
