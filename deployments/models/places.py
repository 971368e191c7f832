"""Where a weight lies in a checkpoint, and how it is stored there."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from deployments.models.config import UnsupportedModelError

# A multimodal checkpoint has the text model under either of these prefixes.
_WRAPPED = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_NOT_TEXT = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|embedder)|embed_(vision|audio)|multi_modal_projector)\."
)


def text_name(name: str) -> str | None:
    """Return a tensor's name in a text-only checkpoint, or None if it is not for text."""
    name = _WRAPPED.sub("", name)
    return None if _NOT_TEXT.match(name) else name


@dataclass(frozen=True, slots=True)
class Rows:
    """Picks `count` runs of `size` rows, which begin at `start` and lie `stride` apart.

    Most checkpoints rotate row i of a head with row i + half. Of the first `rotated` rows of each
    run, those two are made neighbours. That changes no dot product, and simplifies RoPE.
    """

    size: int
    count: int = 1
    stride: int = 0
    start: int = 0
    rotated: int = 0

    def indices(self) -> list[int]:
        half = self.rotated // 2
        run = [row for first in range(half) for row in (first, first + half)]
        run += range(self.rotated, self.size)
        return [self.start + n * self.stride + row for n in range(self.count) for row in run]


# What to do to the stored values.
Conversion = Literal["none", "plus one", "minus exp", "transpose"]


@dataclass(frozen=True, slots=True)
class Place:
    name: str  # If each expert has a tensor of its own, `{expert}` stands for its number.
    shape: tuple[int, ...]  # as it is stored
    rows: Rows | None = None  # all of them, in their order, if None
    conversion: Conversion = "none"

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Converters drop axes of length 1 as they like."""
        return [n for n in shape if n != 1] == [n for n in self.shape if n != 1]


@dataclass(frozen=True, slots=True)
class Places:
    """The first that a checkpoint has is the one."""

    safetensors: tuple[Place, ...]
    gguf: tuple[Place, ...]

    def __or__(self, other: "Places") -> "Places":
        return Places(self.safetensors + other.safetensors, self.gguf + other.gguf)

    def find(self, names: Container[str], is_gguf: bool) -> Place:
        places = self.gguf if is_gguf else self.safetensors
        for place in places:
            if place.name.format(expert=0) in names:
                return place
        raise UnsupportedModelError(f"the weight {places[0].name.format(expert=0)} is missing")
