"""Reads a text that is still arriving.

Readers are generators that `yield` when they need more text. So none of them decides anything from
where a piece happens to end, and the result is the same however the text is cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

import regex

from deployments.api.chat.replies.markup import SLOTS, first_atom, pattern

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_LONGEST_MATCH = (
    2048  # `regex` takes time for all the text that it is given, even if it fails at once.
)


class Cursor:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text = text
        self.at = 0
        self.ended = ended
        self.may_rewind = False  # While it is set, no text is forgotten, so `at` keeps its meaning.
        self._num_forgotten = 0

    @property
    def num_read(self) -> int:
        return self._num_forgotten + self.at

    def peek(self) -> Reading[str]:
        """Return the next character, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def match(self, expected: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        """Pass over `expected` if it comes next."""
        while True:
            end = self.at + _LONGEST_MATCH
            is_final = self.ended or end <= len(self.text)
            if not (found := expected.match(self.text, self.at, end, partial=not is_final)):
                return None
            if is_final or not (found.partial or found.end() == len(self.text)):
                self.at = found.end()
                return found
            yield

    def emit_run(self, run: re.Pattern[str], emit: Emit) -> Reading[None]:
        """Pass over any number of some characters, as they come."""
        while found := run.match(self.text, self.at):
            self.at = found.end()
            emit(found[0])
            if self.at < len(self.text) or self.ended:
                return
            yield

    def skip(self, markup: str) -> Reading[regex.Match[str] | None]:
        return self.match(pattern(markup))

    def skip_exactly(self, text: str) -> Reading[bool]:
        while not self.text.startswith(text, self.at):
            if self.ended or not text.startswith(self.text[self.at : self.at + len(text)]):
                return False
            yield
        self.at += len(text)
        return True

    def skip_space(self) -> Reading[None]:
        return self.emit_run(_SPACE, lambda _: None)

    def skip_unless_cut(self, markup: str, least: str = "") -> Reading[bool]:
        """Pass over markup, or over as much of it as ends the text, if that has `least` in it."""
        if (yield from self.skip(markup)):
            return True
        is_near_end = self.ended and len(self.text) - self.at < _LONGEST_MATCH
        is_cut = is_near_end and pattern(markup).match(self.text, self.at, partial=True)
        if not (is_cut and pattern(least).match(self.text, self.at)):
            return False
        self.at = len(self.text)
        return True

    def look_ahead(self, reading: Reading[T]) -> Reading[T]:
        start = self.at
        found = yield from reading
        self.at = start
        return found

    def take_until(self, stop: re.Pattern[str]) -> str:
        """Return the text that has come, up to the first `stop`."""
        if self.at > len(self.text) // 2 and not self.may_rewind:
            self.text, self.at, self._num_forgotten = self.text[self.at :], 0, self.num_read
        found = stop.search(self.text, self.at)
        start, self.at = self.at, found.start() if found else len(self.text)
        return self.text[start : self.at]

    def emit_until(
        self, markups: Iterable[str], ends: Callable[[], Reading[bool]], emit: Emit
    ) -> Reading[tuple[bool, str]]:
        """Emit text until `ends`, which is tried wherever one of `markups` could begin.

        Return whether it did end so, and the white space before the end, which was not emitted.
        """
        initials, space = _beginnings(tuple(markups)), ""
        while True:
            run = self.take_until(initials)
            if words := run.rstrip():
                emit(space + words)
                space = ""
            space += run[len(words) :]
            if self.at < len(self.text):
                if (yield from ends()):
                    return True, space
                space, self.at = space + self.text[self.at], self.at + 1
                if not space[-1].isspace():
                    emit(space)
                    space = ""
            elif self.ended:
                return False, space
            else:
                yield


@lru_cache(maxsize=1024)
def _beginnings(markups: tuple[str, ...]) -> re.Pattern[str]:
    """Find the first atom of any of the markups, or as much of one as has come."""
    options = set()
    for atom in map(first_atom, markups):
        # Markup that is only white space, or begins with a slot, stands on a line of its own.
        first, *rest = map(re.escape, "\n" if atom in SLOTS else atom)
        options.add(first + "".join(rf"(?:{char}|\Z)" for char in rest))
    return re.compile("|".join(options) or "(?!)")
