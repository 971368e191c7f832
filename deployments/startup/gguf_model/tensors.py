"""Finds a GGUF model's tensors in its shards, and checks them against its settings."""

from collections.abc import Sequence
from functools import cache

import gguf
import numpy as np

from deployments.models.architecture import Architecture, Matrix, Vector
from deployments.models.config import UnsupportedModelError
from deployments.models.places import Place
from deployments.startup.gguf_model.header import Header, damaged
from deployments.startup.gguf_model.index import StoredTensor

_ROPE_DIVISORS = "rope_freqs.weight"


def locate_tensors(shards: Sequence[Header], arch: Architecture) -> dict[str, StoredTensor]:
    numbers: dict[str, int] = {}
    for number, shard in enumerate(shards):
        for name in shard.tensors:
            if numbers.setdefault(name, number) != number:
                raise damaged(shard.path, f"an earlier shard has the tensor {name!r} too")
    tensors = {}
    weights: list[Matrix | Vector] = [*arch.parts(Matrix), *arch.parts(Vector)]
    for weight in weights:
        if not any(place.name in numbers for place in weight.places.gguf):
            name = weight.places.gguf[0].name
            raise UnsupportedModelError(f"{shards[0].path} lacks the tensor {name}")
        place = weight.places.find(numbers, is_gguf=True)
        shard = shards[number := numbers[place.name]]
        _check(shard, place)
        found = shard.tensors[place.name]
        tensors[place.name] = StoredTensor(
            number, found.offset, found.num_bytes, found.format, list(found.shape)
        )
    unused = *arch.unused, _ROPE_DIVISORS
    if unread := [name for name in numbers if name not in tensors and not name.startswith(unused)]:
        raise UnsupportedModelError(
            f"{shards[0].path} has tensors that the torch engine does not implement, "
            f"such as {min(unread)[:100]!r}"
        )
    return tensors


def rope_divisors(shards: Sequence[Header], head_size: int) -> list[float] | None:
    """Llama 3's scaling and Gemma 4's are stored as what each pair's frequency is divided by."""
    for shard in shards:
        if tensor := shard.tensors.get(_ROPE_DIVISORS):
            _check(shard, Place(_ROPE_DIVISORS, (head_size // 2,)))
            data = np.fromfile(shard.path, np.uint8, tensor.num_bytes, offset=tensor.offset)
            divisors = gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.format])
            if not (np.isfinite(divisors) & (divisors > 0)).all():
                raise damaged(shard.path, f"{_ROPE_DIVISORS} is not all positive numbers")
            return [float(divisor) for divisor in divisors]
    return None


def _check(shard: Header, place: Place) -> None:
    name, shape, tensor = place.name, place.shape, shard.tensors[place.name]
    if not place.fits(tensor.shape):
        raise damaged(
            shard.path,
            f"the tensor {name} has shape {tensor.shape}, but the settings imply {shape}",
        )
    if not _can_dequantise(tensor.format):
        raise UnsupportedModelError(
            f"the tensor {name} in {shard.path} has the type {tensor.format}, which is not "
            "implemented: use another file of this model, such as Q4_K_M or Q8_0"
        )


@cache
def _can_dequantise(format: str) -> bool:
    kind = gguf.GGMLQuantizationType[format]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
