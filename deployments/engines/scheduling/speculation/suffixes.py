"""Finds where the end of a text has been seen before."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

LONGEST_MATCH = 24
_MAX_OCCURRENCES = 12  # the latest ones
GAP = -1  # between two texts


class Occurrence(NamedTuple):
    text: list[int]
    next: int  # the position of the token that followed
    length: int  # of the match before it


class SuffixIndex:
    """Files each position under the two tokens before it."""

    def __init__(self) -> None:
        self.text = [GAP, GAP]
        self._positions: defaultdict[tuple[int, int], list[int]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self.text) - 2

    def extend(self, tokens: Iterable[int]) -> None:
        text = self.text
        for token in tokens:
            self._positions[text[-2], text[-1]].append(len(text))
            text.append(token)

    def find(self, context: Sequence[int]) -> list[Occurrence]:
        text, found = self.text, []
        longest = min(LONGEST_MATCH, len(context))
        for position in self._positions.get((context[-2], context[-1]), [])[-_MAX_OCCURRENCES:]:
            length = 2
            while (
                length < min(longest, position)
                and text[position - length - 1] == context[-length - 1]
            ):
                length += 1
            found.append(Occurrence(text, position, length))
        return found


class RecentOutputs:
    """The last `capacity` to twice as many tokens of finished answers, apart for each salt."""

    def __init__(self, capacity: int = 32_768) -> None:
        self._capacity = capacity
        self._size = 0
        self._new: dict[str, SuffixIndex] = {}
        self._old: dict[str, SuffixIndex] = {}

    def add(self, salt: str, tokens: Sequence[int]) -> None:
        if self._size > self._capacity:
            self._new, self._old, self._size = {}, self._new, 0
        self._new.setdefault(salt, SuffixIndex()).extend([*tokens[-self._capacity :], GAP])
        self._size += len(tokens) + 1

    def find(self, salt: str, context: Sequence[int]) -> list[Occurrence]:
        indexes = [generation[salt] for generation in (self._old, self._new) if salt in generation]
        return [occurrence for index in indexes for occurrence in index.find(context)]
