"""Rotary position embeddings: each pair of a head's elements turns at a frequency of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deployments.models.config import unsupported

# Types whose frequencies change with the sequence's length are left out: they spoil cached keys.
_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for the first so many pairs
    magnitude: float = 1.0  # YaRN also lengthens queries and keys.
    # Queries grow with their position, by 1 + growth * log(1 + position // period).
    growth: float = 0.0
    period: int = 1


def read_rope(
    config: Any,
    head_size: int,
    layer_type: str | None = None,
    divisors: Sequence[float] | None = None,
) -> Rope:
    """GGUF files store some kinds of scaling as `divisors` of the frequencies."""
    # Here, so that an ingress imports them only if it is the first to open a GGUF file.
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if (kind := parameters.get("rope_type")) not in _TYPES:
        raise unsupported(f"the RoPE type {kind!r}")
    if kind == "default":
        size = int(head_size * parameters.get("partial_rotary_factor", 1))
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        frequencies, magnitude = 1 / parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if not 0 < 2 * len(frequencies) <= head_size:
        raise unsupported(f"RoPE with {len(frequencies)} pairs on heads of {head_size}")
    if divisors:
        frequencies = frequencies / torch.tensor(divisors)
    return Rope(tuple(frequencies.tolist()), float(magnitude))


def max_context(config: Any) -> int:
    rope, limit = config.rope_parameters, config.max_position_embeddings
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings alone.
        limit = max(limit, rope["factor"] * rope["original_max_position_embeddings"])
    return int(limit)
