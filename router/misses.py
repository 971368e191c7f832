"""Why a token had to be computed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from cache.hashing import BlockHash, count_held

Cause = Literal["partial", "load_failed", "bypassed", "stale", "misrouted", "evicted", "new"]


@dataclass(frozen=True, slots=True)
class Prediction:
    """How many of a prompt's leading blocks the router took to be where."""

    here: int = 0
    elsewhere: int = 0
    ever: int = 0  # on some replica, now or within the horizon


@dataclass(frozen=True, slots=True)
class Lookup:
    """How far into a prompt, in blocks, the replica's own cache reached at admission."""

    available: int = 0  # on its device or in its tiers
    planned: int = 0  # what it set out to restore


def attribute(
    num_tokens: int, num_cached: int, lookup: Lookup, prediction: Prediction, block_size: int
) -> dict[Cause, int]:
    """Give each computed token the first cause that fits. Every cause covers a prefix."""
    reusable = (num_tokens - 1) // block_size
    reaches: list[tuple[Cause, int]] = [
        ("load_failed", lookup.planned),
        ("bypassed", lookup.available),
        ("stale", prediction.here),
        ("misrouted", prediction.elsewhere),
        ("evicted", prediction.ever),
        ("new", reusable),
    ]
    missed: dict[Cause, int] = {"partial": num_tokens - max(num_cached, reusable * block_size)}
    position = num_cached
    for cause, num_blocks in reaches:
        if (end := min(num_blocks, reusable) * block_size) > position:
            missed[cause], position = end - position, end
    return missed


class Evictions:
    """Remembers the last `horizon` to twice as many evicted blocks, in two generations."""

    def __init__(self, horizon: int = 250_000) -> None:
        self._horizon = horizon
        self._new: set[BlockHash] = set()
        self._old: set[BlockHash] = set()

    def __contains__(self, block: object) -> bool:
        return block in self._new or block in self._old

    def add(self, blocks: Iterable[BlockHash]) -> None:
        self._new.update(blocks)
        if len(self._new) > self._horizon:
            self._new, self._old = set(), self._new

    def clear(self) -> None:
        self._new, self._old = set(), set()

    def reach(self, prompt: Sequence[BlockHash], num_held: int, width: int) -> int:
        """Extend the blocks that are held somewhere by those that were. Tiers name only chunks."""
        num_chunks = count_held(prompt[width - 1 :: width], self, num_held // width)
        return count_held(prompt, self, max(num_held, num_chunks * width))
