"""Finds where the end of a text has been seen before."""

import sys
from array import array
from collections.abc import Sequence
from typing import NamedTuple

LONGEST_MATCH = 24
_MAX_OCCURRENCES = 12  # the latest ones
GAP = sys.maxunicode  # between two texts; no vocabulary is this large
_UTF_32 = "utf-32-le" if sys.byteorder == "little" else "utf-32-be"


class Occurrence(NamedTuple):
    text: Sequence[int]
    next: int  # the position of the token that followed
    length: int  # of the match before it


class SuffixIndex:
    """Keeps the tokens as the characters of a string too, in which Python searches at C's speed.

    A search through 100,000 tokens takes 30 microseconds. A table would be quicker still, but
    building one for such a prompt would stall every stream.
    """

    def __init__(self) -> None:
        self.text = array("I", [GAP, GAP])
        self._chars = chr(GAP) * 2

    def __len__(self) -> int:
        return len(self.text) - 2

    def extend(self, tokens: Sequence[int]) -> None:
        self.text += (added := array("I", tokens))
        self._chars += str(added, _UTF_32, "surrogatepass")

    def find(self, context: Sequence[int]) -> list[Occurrence]:
        """Return the latest places where the context's last two tokens were followed by another."""
        text, found = self.text, list[Occurrence]()
        longest = min(LONGEST_MATCH, len(context))
        pair, end = chr(context[-2]) + chr(context[-1]), len(text) - 1
        while len(found) < _MAX_OCCURRENCES and (at := self._chars.rfind(pair, 0, end)) >= 0:
            position, end = at + 2, at + 1
            length = 2
            while (
                length < min(longest, position)
                and text[position - length - 1] == context[-length - 1]
            ):
                length += 1
            found.append(Occurrence(text, position, length))
        return found[::-1]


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
