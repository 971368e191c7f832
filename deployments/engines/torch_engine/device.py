"""Copies between the host and the model's device.

The host queues a GPU's work and runs ahead of it. A blocking copy ends that lead, and torch makes
one for `torch.tensor(..., device=)` and for a list used as an index. A step uses these instead.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy of a CPU tensor, and do not wait for it."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # torch keeps the pinned copy until the GPU has read it.
    return tensor.to(device, non_blocking=True)


def upload_indices(indices: Sequence[int], device: torch.device) -> Tensor:
    # numpy reads a list several times faster than torch does.
    return upload(torch.from_numpy(np.array(indices, np.int64)), device)


def download(first: Tensor, *others: Tensor) -> list[Tensor]:
    """Copy to the CPU, and wait once. `first` must not be empty, or torch would skip the wait."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in others]
    return [first.cpu(), *copies]  # Copies end in order, so only the one queued last has to block.
