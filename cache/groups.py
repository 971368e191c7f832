"""The kinds of KV that a model's layers keep, and the points at which a prompt can resume.

A full layer keeps every token, so it can go on from any prefix that it has. A windowed or a
recurrent layer keeps only *state*, which serves the one point at which it was taken. Points and
lengths here count blocks. A page is the run of blocks that an engine keeps or evicts as one.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import lcm
from typing import Literal, Self

from cache.hashing import BlockHash, count_held

Kind = Literal["full", "window", "recurrent"]


@dataclass(frozen=True, slots=True)
class KVGroup:
    """Layers that keep their KV in the same way."""

    kind: Kind
    page_size: int  # in tokens; a multiple of the block size
    window: int = 0  # the tokens that a query sees, its own among them
    page_bytes: int = 0  # in all its layers; only the ratios between groups matter

    @property
    def reach(self) -> int:
        """The pages of state that it takes to go on from a point."""
        return -(-(self.window - 1) // self.page_size) if self.kind == "window" else 1


@dataclass(frozen=True)
class KVLayout:
    """A model's groups, of which at most one is full."""

    block_size: int
    groups: tuple[KVGroup, ...]

    @classmethod
    def dense(cls, block_size: int) -> Self:
        return cls(block_size, (KVGroup("full", block_size),))

    @cached_property
    def step(self) -> int:
        """The distance between the points at which a page of every group ends."""
        return lcm(*(self.width(number) for number in range(len(self.groups))))

    @cached_property
    def full(self) -> int | None:
        """The number of the full group."""
        return next((n for n, group in enumerate(self.groups) if group.kind == "full"), None)

    @cached_property
    def stateful(self) -> tuple[int, ...]:
        """The numbers of the other groups."""
        return tuple(n for n, group in enumerate(self.groups) if group.kind != "full")

    @cached_property
    def resumes_anywhere(self) -> bool:
        return self.step == 1 and not self.stateful

    def width(self, number: int) -> int:
        """Count the blocks in a page of a group."""
        return self.groups[number].page_size // self.block_size

    def floor(self, num_blocks: int) -> int:
        return num_blocks // self.step * self.step

    def last_point(self, num_tokens: int) -> int:
        """Return the furthest that a prompt can resume. Its last token is always computed."""
        return self.floor((num_tokens - 1) // self.block_size)

    def page_key(self, number: int, hashes: Sequence[BlockHash], page: int) -> BlockHash:
        """Name a page by its last block, and a page of state also by its group."""
        last = hashes[(page + 1) * self.width(number) - 1]
        return last if number == self.full else bytes([number]) + last

    def state_pages(self, number: int, point: int) -> range:
        """Return the pages that a group with state needs to go on from a point."""
        end = point // self.width(number)
        return range(max(0, end - self.groups[number].reach), end)

    def state_keys(self, hashes: Sequence[BlockHash], point: int) -> list[BlockHash]:
        return [
            self.page_key(number, hashes, page)
            for number in self.stateful
            for page in self.state_pages(number, point)
        ]

    def state_bytes(self, point: int) -> int:
        groups = self.groups
        return sum(groups[n].page_bytes * len(self.state_pages(n, point)) for n in self.stateful)

    def count_full(
        self, hashes: Sequence[BlockHash], held: Container[BlockHash], start: int = 0
    ) -> int:
        """Count the leading blocks that the full layers have: all, if there are only others."""
        if self.stateful and self.full is None:
            return len(hashes)
        return count_held(hashes, held, start)

    def resume_point(
        self, hashes: Sequence[BlockHash], limit: int, has: Callable[[BlockHash], object]
    ) -> int:
        """Return the last point up to `limit` at which every group `has` its state."""
        point = self.floor(limit)
        while (gap := self._first_gap(hashes, point, has)) is not None:
            point = self.floor(gap)  # Every point in between needs the missing page too.
        return point

    def _first_gap(
        self, hashes: Sequence[BlockHash], point: int, has: Callable[[BlockHash], object]
    ) -> int | None:
        for number in self.stateful:
            for page in self.state_pages(number, point):
                if not has(self.page_key(number, hashes, page)):
                    return page * self.width(number)
        return None
