"""Rotary position embeddings, as products of complex numbers.

Checkpoints pair element i of a head with element i + half. `pair_up` reorders the query and key
weights once so that the pairs are neighbours. That changes no dot product, and makes a rotation
one multiplication in place.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Types whose frequencies change with the sequence's length are left out: they spoil cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair
    magnitude: float  # YaRN also lengthens queries and keys

    def freqs_cis(self, positions: Tensor) -> Tensor:
        """Return cos + i sin of each pair's angle, as [tokens, 1, head size / 2]."""
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32, device=positions.device)
        angles = positions[:, None, None] * frequencies
        return torch.complex(angles.cos(), angles.sin()) * self.magnitude


def read_rope(config: Any, head_size: int) -> Rope:
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        frequencies, magnitude = 1 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    if divisors := getattr(config, "rope_divisors", None):  # A GGUF file's form of llama3.
        frequencies = frequencies / torch.tensor(divisors)
    return Rope(tuple(frequencies.tolist()), float(magnitude))


def pair_up(weight: Tensor, head_size: int) -> Tensor:
    """Interleave the two halves of each head along the first axis."""
    return torch.unflatten(weight, 0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def rotate_(heads: Tensor, freqs_cis: Tensor) -> None:
    """Rotate float32 [tokens, heads, head size] in place."""
    heads.view(torch.complex64).mul_(freqs_cis)
