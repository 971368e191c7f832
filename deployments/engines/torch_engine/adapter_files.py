"""Reads an adapter's tensors, and only if they are those that the request's hashes stand for."""

import io
from typing import NamedTuple

import torch
from torch import Tensor

from deployments.config import Settings
from deployments.models.architecture import Architecture, Matrix
from deployments.models.lora import Target, find_targets
from deployments.models.peft_format import Stored, list_modules, parse_config, read_header
from deployments.protocol import Adapter
from deployments.startup.adapters import digest_of, open_adapter

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class LowRank(NamedTuple):
    """What an adapter adds to one product: b a x. Its scale is in b."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


def check_adapter(settings: Settings, name: str, arch: Architecture) -> None:
    """Raise a `ValueError` if it does not fit the model. This reads no tensor."""
    with open_adapter(settings, name) as (text, file):
        find_targets(arch, list_modules(parse_config(text), read_header(file)))


def read_updates(settings: Settings, adapter: Adapter, arch: Architecture) -> dict[Matrix, LowRank]:
    """Return float32 tensors, or raise a `ValueError` that names the adapter."""
    with open_adapter(settings, adapter.name) as (text, file):
        data = file.read()  # Once, so that what is hashed is what is used.
        if digest_of(text, io.BytesIO(data)) != adapter.digest:
            raise ValueError("its files have changed since the request came: try again")
        targets = find_targets(
            arch, list_modules(parse_config(text), read_header(io.BytesIO(data)))
        )
    return {target.matrix: _low_rank(target, memoryview(data)) for target in targets}


def _low_rank(target: Target, data: memoryview) -> LowRank:
    def read(stored: Stored) -> Tensor:
        own = bytearray(data[stored.start : stored.end])  # aligned, and writable as torch wants
        return torch.frombuffer(own, dtype=_DTYPES[stored.dtype]).view(stored.shape).float()

    b = read(target.module.b).mul_(target.module.scale)
    return LowRank(read(target.module.a), b[target.rows.indices()] if target.rows else b)
